"""From a model and its tokens to rows: each format, each layer alone, a plan by layer, and two yardsticks."""

import hashlib
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from rnncheck.audit.drift import Curve, ratio_interval
from rnncheck.audit.run import Progress
from rnncheck.config.model import WorkloadConfig
from rnncheck.errors import InputError
from rnncheck.formats.codecs import WIDE, StateCodec, codec_of
from rnncheck.formats.modes import MODES
from rnncheck.lm.decoding import Decoder, Outcome, Prefilled, Reach, Trial, in_one_call, kl_between
from rnncheck.lm.model import Model, Subject
from rnncheck.report import Report
from rnncheck.schema.figures import (
    CheckFigures,
    DriftFigures,
    LanguageModel,
    LayerPlan,
    LinearFigures,
    TokenFigures,
    Trend,
)
from rnncheck.schema.report import Workload
from rnncheck.schema.row import Row, RowSpec, RowStatus
from rnncheck.text import listing, number
from rnncheck.verdict.language_model import kl_budget, smallest_within

_PATHS_IN_FP32, _PATHS_IN_TF32 = 1e-3, 1e-1
"""The largest KL between a model's two paths, as a share of `floor_kl`. fp32's rounding gives up to 1e-6."""
_USUAL_FLOOR, _SMALLEST_FAULT = 1e-4, 1e-10
_TF32_KERNELS = ("fla", "mamba_ssm")


def _finite(value: float | Tensor) -> float | None:
    return float(value) if math.isfinite(value) else None


@dataclass(frozen=True)
class Yardsticks:
    """The KL that bf16 costs anyway, and that between one call and prefill followed by steps."""

    floor_kl: float | None
    no_floor: str | None
    path_kl: Tensor
    """[B, steps]"""

    @classmethod
    def of(cls, model: Model, stepped: Decoder) -> "Yardsticks":
        """`stepped` has decoded the text with `model`, in fp32."""
        text = stepped.prefilled.tokens, stepped.prefilled.prompt_tokens
        whole = in_one_call(model, *text)
        path_kl = kl_between(model, whole, model, stepped.hidden)
        try:
            narrow = model.in_dtype(torch.bfloat16)
            floor = _finite(kl_between(model, whole, narrow, in_one_call(narrow, *text)).mean())
        except InputError as error:
            return cls(None, f"in bf16, {error}", path_kl)
        return cls(floor, "in bf16, the logits are not finite" if floor is None else None, path_kl)

    def disagreement(self, device: torch.device) -> str | None:
        """How the two paths differ, if rounding does not explain it."""
        has_kernels = device.type == "cuda" and any(name in sys.modules for name in _TF32_KERNELS)
        share = _PATHS_IN_TF32 if has_kernels else _PATHS_IN_FP32
        allowed = max(share * (self.floor_kl or _USUAL_FLOOR), _SMALLEST_FAULT)
        # The median, since rounding alone may send a token of one sequence to another expert.
        if (usual := float(self.path_kl.mean(1).quantile(0.5))) <= allowed:
            return None
        size = f"by a KL of {number(usual)}" if math.isfinite(usual) else "in that one is not finite"
        return (
            f"in fp32, one call and prefill followed by steps differ {size}, "
            f"where rounding allows {number(allowed)}"
        )


def _narrowest(codecs: Sequence[StateCodec]) -> list[StateCodec]:
    """Those with the fewest bytes for a value, and users' functions, which may have fewer still."""
    narrow = [codec for codec in codecs if codec.is_narrow]
    fewest = min((codec.value_bytes for codec in narrow if codec.value_bytes), default=None)
    return [codec for codec in narrow if codec.value_bytes in (fewest, None)]


def _trials_for(decoder: Decoder, codecs: Sequence[StateCodec]) -> list[Trial]:
    """Each format, the same without its limit of range, and the narrowest in each layer alone."""
    ranges = filter(None, (codec.with_full_range for codec in codecs))
    alone = (decoder.mixed(c, [layer]) for c in _narrowest(codecs) for layer in decoder.prefilled.layers)
    return [*map(decoder.uniform, [*codecs, *ranges]), *alone]


def _windows(kl: Tensor) -> dict[int, Tensor]:
    """The KLs in windows of steps that double in length, by each window's last step."""
    steps = kl.shape[1]
    ends = sorted({-(-steps >> halvings) for halvings in range(steps.bit_length() + 1)})
    return {end: kl[:, start:end] for start, end in pairwise([0, *ends])}


def _trend(kl: Tensor) -> Trend | None:
    """The trend of the median step, since one hard passage can outweigh all others in the mean."""
    windows = _windows(kl)
    medians = [float(window.median()) for window in windows.values()]
    return Curve(list(windows), medians, []).trend if kl.any() else None


def _token_figures(outcome: Outcome, reference: Outcome) -> TokenFigures:
    kl = outcome.kl
    means = {end: float(window.mean()) for end, window in _windows(kl).items()}
    figures = TokenFigures(logit_kl=float(kl.mean()), kl_curve_steps=[*means], kl_curve=[*means.values()])
    if not kl.isfinite().all():
        return figures
    sequence, step = divmod(int(kl.argmax()), kl.shape[1])
    figures.worst_kl, figures.worst_kl_at = float(kl.max()), (sequence, step + 1) if kl.any() else None
    figures.p99_kl = float(kl.flatten().kthvalue(math.ceil(0.99 * kl.numel())).values)
    figures.changed_tokens = outcome.changed_tokens
    if math.isfinite(reference.surprise):
        figures.perplexity_change = float(torch.tensor(outcome.surprise - reference.surprise).expm1())
    if len(kl) > 1:
        figures.logit_kl_ci = ratio_interval(kl.mean(1), torch.ones(len(kl)))
    return figures


def _row_of(decoder: Decoder, spec: RowSpec, reach: Reach, wrong: str | None) -> Row:
    status = RowStatus(status="ok", dynamics="stable")  # The tokens are given, so no choice is fed back.
    if reach.failure:
        return Row.of(spec, status, CheckFigures(wrong=wrong, reasons={"logit_kl": reach.failure}))
    codec, outcomes = codec_of(str(spec.state_dtype)), decoder.outcomes
    outcome = outcomes[decoder.uniform(codec)]
    figures, cause = _token_figures(outcome, outcomes[decoder.reference]), LinearFigures()
    figures.state_bytes = decoder.state_bytes(decoder.uniform(codec))
    if codec.is_function:
        figures.reasons = {"state_bytes": "a function does not say how many bytes it would store"}
    alone = {layer: outcomes.get(decoder.mixed(codec, [layer])) for layer in decoder.prefilled.layers}
    if codec.is_narrow:
        figures.layer_kl = {
            layer: None if layer in reach.unreached else float(each.kl.mean())
            for layer, each in alone.items()
            if each
        }

    kl = float(outcome.kl.mean())
    if codec.with_full_range:
        in_range = float(outcomes[decoder.uniform(codec.with_full_range)].kl.mean())
        figures.state_overflows = math.isfinite(in_range) and not math.isfinite(kl)
        if math.isfinite(kl):
            cause.state_underflow = 1 - in_range / kl if kl > in_range else 0.0
    if not math.isfinite(kl):
        step = int(outcome.kl.isfinite().all(0).int().argmin()) + 1
        why = f", since the state saturates {codec.format.name}'s range" if figures.state_overflows else ""
        status.status, status.reason = "nonfinite", f"the KL is not finite at decoded step {step}{why}"
    return Row.of(
        spec, status, DriftFigures(trend=_trend(outcome.kl)), figures, cause, CheckFigures(wrong=wrong)
    )


def _candidates(decoder: Decoder, row: Row, others: Row | None, budget: float) -> list[Trial]:
    """Plans that keep the row's format in most layers, about as many as its layers' KLs add up for."""
    by_layer = {layer: math.inf if kl is None else kl for layer, kl in row.layer_kl.items()}
    layers = sorted(by_layer, key=by_layer.__getitem__)
    sums = accumulate(by_layer[layer] for layer in layers)
    fitting = sum(total <= budget for total in sums)
    codec, wider = codec_of(str(row.state_dtype)), codec_of(str(others.state_dtype)) if others else WIDE
    counts = range(max(fitting - 2, math.ceil(len(layers) / 2)), min(fitting + 1, len(layers)))
    return [decoder.mixed(codec, layers[:count], wider) for count in counts]


def _plan_by_layer(
    decoder: Decoder, rows: Sequence[Row], budget: float, progress: Progress
) -> LayerPlan | None:
    """The smallest mix of two formats that a run shows within `budget`, if it beats every single format."""
    best = smallest_within(rows, budget)

    def size(trial: Trial) -> float:
        return decoder.state_bytes(trial) or math.inf

    to_beat = size(decoder.uniform(codec_of(str(best.state_dtype)) if best else WIDE))
    trials = [t for row in rows for t in _candidates(decoder, row, best, budget) if size(t) < to_beat]
    if not trials:
        return None
    decoder.run(trials, progress, "decoding a plan by layer")
    kl = {trial: float(decoder.outcomes[trial].kl.mean()) for trial in trials}
    held = [trial for trial in trials if kl[trial] <= budget]
    if not held:
        return None
    chosen = min(held, key=lambda trial: (size(trial), kl[trial]))
    return LayerPlan(
        state_dtypes={layer: c.name for layer, c in zip(decoder.prefilled.layers, chosen, strict=True)},
        state_bytes=int(size(chosen)),
        logit_kl=kl[chosen],
        changed_tokens=decoder.outcomes[chosen].changed_tokens,
        growing=_trend(decoder.outcomes[chosen].kl) == "growing",
    )


def workload_of(subject: Subject, sizes: WorkloadConfig, prefilled: Prefilled) -> Workload:
    model, tokens = prefilled.model, prefilled.tokens
    # Sampled text goes by its seed, since on another machine one rounding can change a token.
    identity = (prefilled.prompt_tokens, sizes.seed if subject.is_sampled else tokens.tolist())
    return Workload(
        name=str(sizes.name),
        cell="lm",
        batch=len(tokens),
        steps=prefilled.steps,
        input_size=model.vocabulary,
        hidden=model.width,
        layers=len(prefilled.layers),
        resets=0,
        weights=subject.name,
        inputs=subject.text,
        draws=1,
        interval_over="inputs" if len(tokens) > 1 else "none",
        weights_hash=model.fingerprint(),
        inputs_hash=hashlib.sha256(repr(identity).encode()).hexdigest(),
        language_model=LanguageModel(
            family=model.family,
            parameters=model.module.num_parameters(),
            prompt_tokens=prefilled.prompt_tokens,
            sampled=subject.is_sampled,
        ),
    )


def measure(report: Report, subject: Subject, in_fp32: Prefilled, progress: Progress) -> None:
    """Adds the rows to `report`, and the yardsticks and the plan to its workload."""
    matrix, (workload,), model = report.config.matrix, report.workloads, in_fp32.model
    names, (mode,), record = matrix.state_dtypes or [], matrix.modes or ["ieee"], workload.language_model
    assert record is not None
    reach = in_fp32.reach()
    decoder = stepped = Decoder(in_fp32, matrix.state_every or 1, subject.functions)
    if MODES[mode].is_16_bit:
        stepped.run([], progress, "decoding in fp32")
        narrow = model.in_dtype(getattr(torch, MODES[mode].library.format.dtype))
        prefilled = Prefilled.of(narrow, in_fp32.tokens, in_fp32.prompt_tokens)
        decoder = Decoder(prefilled, stepped.every, subject.functions)
    codecs = [] if reach.failure else [codec_of(name) for name in names]
    decoder.run(_trials_for(decoder, codecs), progress, "decoding")

    progress(0, 1, "the text in one call, in fp32 and bf16")
    yardsticks = Yardsticks.of(model, stepped)
    wrong = yardsticks.disagreement(model.device)
    if reach.failure and not wrong:  # If the paths differ too, decode has lost its state, which is a finding.
        raise InputError(f"{reach.failure}. So there is no state here whose format could be measured.")
    workload.floor_kl, record.path_kl = yardsticks.floor_kl, _finite(yardsticks.path_kl.mean())
    record.perplexity = _finite(torch.tensor(decoder.outcomes[decoder.reference].surprise).exp())
    if yardsticks.no_floor:
        workload.notes.append(f"There is no floor_kl: {yardsticks.no_floor}.")
    if reach.unreached:
        workload.notes.append(
            f"Changing the cached state of layer {listing(reach.unreached)} changes nothing. Such a layer "
            "forgets at once, or does not go on from the cache, and then the figures leave it out."
        )

    shared = {"workload": workload.name, "cell": workload.cell, "backend": "transformers", "mode": mode}
    for name in names:
        spec = RowSpec.model_validate(shared | {"state_dtype": name, "state_every": matrix.state_every})
        report.rows.append(_row_of(decoder, spec, reach, wrong))
    if not wrong and (budget := kl_budget(report)) is not None:
        record.plan = _plan_by_layer(decoder, report.rows, budget, progress)
