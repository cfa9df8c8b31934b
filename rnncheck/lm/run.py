"""One audit of a language model, from what the user named to the report."""

import hashlib
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from rnncheck import catalog
from rnncheck.audit.environment import choose_device, describe, isolated
from rnncheck.config.model import Config, WorkloadConfig
from rnncheck.errors import InputError
from rnncheck.formats.codecs import codec_of
from rnncheck.formats.flags import pinned
from rnncheck.formats.modes import MODES
from rnncheck.lm import measure, text
from rnncheck.lm.cache import Prefilled
from rnncheck.lm.model import Model, quiet_transformers, reading
from rnncheck.lm.trials import Decoder, Tick
from rnncheck.report import Report
from rnncheck.schema.language_model import LanguageModel
from rnncheck.schema.report import Workload
from rnncheck.schema.row import RowSpec
from rnncheck.text import listing
from rnncheck.verdict.language_model import kl_budget

PROMPT_TOKENS, STEPS = 256, 512
_MOST_TOKENS = 1 << 24
_CELL = "lm"
_TICK_EVERY = 16

Progress = Callable[[int, int, str], None]


@dataclass(frozen=True)
class Subject:
    """What is audited, as far as no config holds it."""

    model: Any
    """A folder, a name on the hub, or a model of transformers."""
    tokens: Any = None
    text: str | None = None
    prompt_tokens: int | None = None
    trust_remote_code: bool = False
    functions: Mapping[str, Callable[[Tensor], Tensor]] = field(default_factory=dict)
    """The state dtypes that were given as callables, by name."""

    def __post_init__(self) -> None:
        prompt = self.prompt_tokens
        if prompt is not None and not (isinstance(prompt, Integral) and prompt > 0):
            raise InputError(f"--prompt-tokens must be a whole number from 1 up, not {prompt!r}.")
        if self.tokens is not None and self.text is not None:
            raise InputError("give tokens or text, not both.")
        is_a_path = self.is_named and (os.path.isabs(self.name) or self.name.startswith("."))
        if is_a_path and not os.path.isdir(self.name):
            raise InputError(
                f"there is no folder {self.name}. Give a model's folder, or its name on the hub."
            )

    @property
    def is_named(self) -> bool:
        return isinstance(self.model, str | os.PathLike)

    @property
    def name(self) -> str:
        if self.is_named:
            return os.path.expanduser(self.model)
        return getattr(self.model, "name_or_path", "") or f"<{type(self.model).__name__}>"


def _tokens(transformers: Any, subject: Subject, sizes: WorkloadConfig) -> tuple[Tensor | None, int]:
    """The tokens, unless the model is to sample them, and how many of each sequence are its prompt."""
    if subject.tokens is not None:
        tokens = text.given_tokens(subject.tokens)
        prompt = int(subject.prompt_tokens or 0) or min(PROMPT_TOKENS, max(tokens.shape[1] // 2, 1))
        if tokens.shape[1] < prompt + (sizes.steps or 1):
            raise InputError(
                f"the text is too short: its sequences have {tokens.shape[1]:,} tokens, and a prompt of "
                f"{prompt:,} must leave {sizes.steps or 1:,} to decode."
            )
        return tokens[: sizes.batch, : sizes.steps and prompt + sizes.steps], prompt
    prompt = int(subject.prompt_tokens or PROMPT_TOKENS)
    if (total := (sizes.batch or text.SEQUENCES) * (prompt + (sizes.steps or STEPS))) > _MOST_TOKENS:
        raise InputError(f"that is {total:,} tokens in all, and the limit is {_MOST_TOKENS:,}.")
    if subject.text is None:
        return None, prompt
    words = text.read_text(subject.text)
    with reading(f"the tokenizer of {subject.name}"):
        trust = subject.trust_remote_code
        tokenizer = transformers.AutoTokenizer.from_pretrained(subject.name, trust_remote_code=trust)
    return text.tokenised(words, tokenizer, prompt + (sizes.steps or STEPS), sizes.batch), prompt


def _workload(subject: Subject, sizes: WorkloadConfig, model: Model, prefilled: Prefilled) -> Workload:
    tokens, is_sampled = prefilled.tokens, subject.tokens is None and subject.text is None
    # Sampled text goes by its seed, since on another machine one rounding can change a token.
    identity = (prefilled.prompt_tokens, sizes.seed if is_sampled else tokens.tolist())
    return Workload(
        name=str(sizes.name),
        cell=_CELL,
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
            sampled=is_sampled,
        ),
    )


def _prefill(
    subject: Subject, config: Config, device: torch.device, transformers: Any, ticker: Callable[[str], Tick]
) -> Prefilled:
    sizes = config.workloads[0]
    tokens, prompt = _tokens(transformers, subject, sizes)
    if subject.is_named:
        model = Model.load(transformers, subject.name, device, subject.trust_remote_code)
    else:
        model = Model.copy_of(subject.model, device)
    if tokens is None:
        Prefilled.of(model, torch.zeros(1, 2, dtype=torch.long, device=device), 2)  # To refuse a model early.
        length = prompt + (sizes.steps or STEPS)
        tokens = text.sampled(model, sizes.batch or text.SEQUENCES, length, sizes.seed, ticker("sampling"))
    if not 0 <= tokens.min() <= tokens.max() < model.vocabulary:
        raise InputError(
            f"the token ids run from {tokens.min()} to {tokens.max()}, "
            f"and the model knows only {model.vocabulary:,} tokens."
        )
    return Prefilled.of(model, tokens.to(device), prompt)


def _measure(report: Report, subject: Subject, in_fp32: Prefilled, ticker: Callable[[str], Tick]) -> None:
    """Adds the rows to `report`, and the yardsticks and the plan to its workload."""
    matrix, (workload,), model = report.config.matrix, report.workloads, in_fp32.model
    names, (mode,), record = matrix.state_dtypes or [], matrix.modes or ["ieee"], workload.language_model
    assert record is not None
    reach = in_fp32.reach()
    decoder = stepped = Decoder(in_fp32, matrix.state_every or 1, subject.functions)
    if MODES[mode].is_16_bit:
        stepped.run([], ticker("decoding in fp32"))
        narrow = model.in_dtype(getattr(torch, MODES[mode].library.format.dtype))
        prefilled = Prefilled.of(narrow, in_fp32.tokens, in_fp32.prompt_tokens)
        decoder = Decoder(prefilled, stepped.every, subject.functions)
    codecs = [] if reach.failure else [codec_of(name) for name in names]
    decoder.run(measure.trials_for(decoder, codecs), ticker("decoding"))

    ticker("the text in one call, in fp32 and bf16")(0, 1)
    yardsticks = measure.Yardsticks.of(model, stepped)
    wrong = yardsticks.disagreement(model.device)
    if reach.failure and not wrong:  # If the paths differ too, decode has lost its state, which is a finding.
        raise InputError(f"{reach.failure}. So there is no state here whose format could be measured.")
    workload.floor_kl, record.path_kl = yardsticks.floor_kl, measure.finite(yardsticks.path_kl.mean())
    record.perplexity = measure.finite(torch.tensor(decoder.outcomes[decoder.reference].surprise).exp())
    if yardsticks.no_floor:
        workload.notes.append(f"There is no floor_kl: {yardsticks.no_floor}.")
    if reach.unreached:
        workload.notes.append(
            f"Changing the cached state of layer {listing(reach.unreached)} changes nothing. Such a layer "
            "forgets at once, or does not go on from the cache, and then the figures leave it out."
        )

    shared = {"workload": workload.name, "cell": _CELL, "backend": "transformers", "mode": mode}
    for name in names:
        spec = RowSpec.model_validate(shared | {"state_dtype": name, "state_every": matrix.state_every})
        report.rows.append(measure.row_of(decoder, spec, reach, wrong))
    if not wrong and (budget := kl_budget(report)) is not None:
        record.plan = measure.plan_by_layer(decoder, report.rows, budget, ticker("decoding a plan by layer"))


def run_audit(
    config: Config, subject: Subject, progress: Progress | None, before_rows: Callable[[Report], None]
) -> Report:
    """Audit under a config that names the rows. `before_rows` sees the planned report, and may refuse it."""

    def ticker(label: str) -> Tick:
        return lambda done, total: (
            progress(done, total, label) if progress and not done % _TICK_EVERY else None
        )

    for name in config.matrix.state_dtypes or ():
        if catalog.names_code(name) and name not in subject.functions:
            catalog.load_users(name, "state dtype")  # So that a wrong name is refused before the model loads.
    began, on_auto = time.perf_counter(), config.run.device == "auto"
    device = choose_device(str(getattr(subject.model, "device", "auto")) if on_auto else config.run.device)
    created, environment = datetime.now(UTC).isoformat(timespec="seconds"), describe(device)
    try:
        with (
            quiet_transformers() as transformers,
            isolated(device),
            pinned(tf32=False, third_party=True),
            torch.no_grad(),
        ):
            ticker("loading the model")(0, 1)
            prefilled = _prefill(subject, config, device, transformers, ticker)
            workload = _workload(subject, config.workloads[0], prefilled.model, prefilled)
            report = Report(created=created, environment=environment, config=config, workloads=[workload])
            before_rows(report)
            _measure(report, subject, prefilled, ticker)
    except torch.OutOfMemoryError as error:
        raise InputError(
            f"the run does not fit in the memory of {device}. Lower --batch or --steps."
        ) from error
    report.duration_s = time.perf_counter() - began
    return report
