"""`compare_lm`: the audit of a language model's states, and its gate."""

import os
import re
import time
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch

from rnncheck import catalog
from rnncheck.audit.environment import choose_device, describe, isolated
from rnncheck.audit.run import Progress
from rnncheck.config.load import build_config
from rnncheck.config.model import Config, Gate, Matrix
from rnncheck.errors import InputError, unknown_name
from rnncheck.formats.flags import pinned
from rnncheck.gate import judge
from rnncheck.lm.decoding import Prefilled, sampled
from rnncheck.lm.measure import measure, workload_of
from rnncheck.lm.model import Subject, quiet_transformers
from rnncheck.render import formats
from rnncheck.report import Report
from rnncheck.verdict.language_model import kl_budget, smallest_within

_STEPS_PER_UPDATE = 16
STATE_DTYPES = ["fp32", "fp16", "bf16", "int16", "int8", "fp8"]
_MODES = {"fp32": "ieee", "bf16": "bf16", "fp16": "fp16"}
_OPTIONS = (
    *("state_every", "max_kl", "steps", "batch", "seed", "device", "name"),
    *("config", "thresholds", "baseline", "no_baseline", "baseline_ratio", "require_gpu"),
)


def compare_lm(
    model: Any,
    tokens: Any = None,
    *,
    prompt_tokens: int | None = None,
    state_dtypes: Any = None,
    text: str | Path | None = None,
    dtype: str | None = None,
    trust_remote_code: bool = False,
    **options: Any,
) -> Report:
    """Measure what each state dtype does to a model's next tokens, as `rnncheck lm` does. Prints nothing.

    `model` is a causal language model of transformers, which is copied and left as it was, or its folder or
    name. `tokens` is [B, T] token ids, of which the first `prompt_tokens` are prefilled in one call. Each
    later token is fed in a step of its own. `state_dtypes` may hold functions that return a state as it is
    read back. The other options are the command's, with underscores: `state_every`, `max_kl`, `json`.

    A failed gate raises nothing: see `report.gate`. Bad input raises `InputError`.
    """
    for name in options.keys() - {*_OPTIONS, *formats.FORMATS}:
        raise unknown_name("option", name, (*_OPTIONS, *formats.FORMATS))
    outputs = formats.OutputFiles.taken_from(options, *files_of(model), text)
    if formats.STDOUT in outputs.targets.values():
        raise InputError("compare_lm() prints nothing, so an output cannot be '-'. Give a file name.")
    with outputs:
        names, functions = _split_functions(state_dtypes)
        file = options.pop("config", None)
        config = build_config(file, state_dtypes=names, modes=mode_of(dtype), **options)
        outputs.check(config.gate.baseline)
        outputs.set_aside()
        path = None if text is None else os.fspath(text)
        subject = Subject(model, tokens, path, prompt_tokens, trust_remote_code, functions)
        return audit(config, subject, outputs.save)


def files_of(model: Any) -> list[str]:
    """The files in a model's folder that may be read, and so that no output may replace."""
    if not (isinstance(model, str | os.PathLike) and os.path.isdir(model)):
        return []
    is_the_models = re.compile(r"config|token|vocab|merges|\.(safetensors|bin|py|index\.json)$").search
    return [str(file) for file in Path(model).iterdir() if is_the_models(file.name)]


def mode_of(dtype: str | None) -> str:
    if (dtype or "fp32") not in _MODES:
        raise unknown_name("dtype", str(dtype), _MODES)
    return _MODES[dtype or "fp32"]


def _split_functions(given: Any) -> tuple[Any, dict[str, Callable[..., Any]]]:
    """The names for the matrix, and the callables behind some of them."""
    if given is None or isinstance(given, str):
        return given, {}
    names, functions = [], {}
    for item in given if isinstance(given, list | tuple) else [given]:
        name = item
        if callable(item):
            name = "own:" + re.sub(r"\W", "", getattr(item, "__name__", type(item).__name__))
            while name in functions:
                name += "_"
            functions[name] = item
        names.append(name)
    return names, functions


def _gate_of_a_search(report: Report) -> Gate:
    """The gate with `max_kl` on the format that was chosen, or on every narrow one if none is within it."""
    narrow, gate = [row for row in report.rows if row.state_dtype != "fp32"], report.config.gate
    chosen = smallest_within(narrow, kl_budget(report) or 0.0)
    held = {"state_dtype": [row.state_dtype for row in ([chosen] if chosen else narrow)]}
    thresholds = [
        each.model_copy(update=held) if each.limits.keys() == {"max_kl"} and not each.selectors else each
        for each in gate.thresholds
    ]
    return gate.model_copy(update={"thresholds": thresholds})


def _run(config: Config, subject: Subject, baseline: Any, progress: Progress) -> Report:
    began, on_auto = time.perf_counter(), config.run.device == "auto"
    device = choose_device(str(getattr(subject.model, "device", "auto")) if on_auto else config.run.device)
    created, environment = datetime.now(UTC).isoformat(timespec="seconds"), describe(device)
    with quiet_transformers(), isolated(device), pinned(tf32=False, third_party=True), torch.no_grad():
        progress(0, 1, "loading the model")
        (sizes,) = config.workloads
        model, tokens, prompt_tokens = subject.load(sizes, device)
        if (config.matrix.state_every or 1) > (steps := tokens.shape[1] - prompt_tokens):
            raise InputError(f"--state-every cannot exceed the number of decoded steps, which is {steps:,}.")
        if subject.is_sampled:
            tokens = sampled(model, tokens.shape, sizes.seed, progress)
        prefilled = Prefilled.of(model, tokens, prompt_tokens)
        workload = workload_of(subject, sizes, prefilled)
        report = Report(created=created, environment=environment, config=config, workloads=[workload])
        judge.check_plan(report, baseline)
        measure(report, subject, prefilled, progress)
    report.duration_s = time.perf_counter() - began
    return report


def audit(
    config: Config, subject: Subject, deliver: Callable[[Report], None], progress: Progress | None = None
) -> Report:
    """Audit, judge, and hand the report to `deliver`.

    `max_kl` holds every format that the user names. With none named, the run is a search, and passes if it
    finds a narrow format within the limit.
    """
    baseline, asked = judge.load_baseline(config.gate), config.matrix
    if len(config.workloads) > 1:
        raise InputError("a language model is one workload, and the config has several. Keep one.")
    matrix = Matrix(
        backends=["transformers"],
        modes=asked.modes,
        state_dtypes=asked.state_dtypes or STATE_DTYPES,
        state_every=asked.state_every,
    )
    workload = config.workloads[0].model_copy(update={"name": config.workloads[0].name or "default"})
    config = config.model_copy(update={"matrix": matrix, "workloads": [workload]})
    for name in filter(catalog.names_code, set(asked.state_dtypes or ()) - subject.functions.keys()):
        catalog.load_users(name, "state dtype")  # So that a wrong name is refused before the model loads.

    def now_and_then(done: int, total: int, label: str) -> None:
        if progress and done % _STEPS_PER_UPDATE == 0:
            progress(done, total, label)

    try:
        report = _run(config, subject, baseline, now_and_then)
    except torch.OutOfMemoryError as error:
        raise InputError("the run does not fit in the GPU's memory. Lower --batch or --steps.") from error
    if not asked.state_dtypes:
        report.config = config.model_copy(update={"gate": _gate_of_a_search(report)})
    report = report.judged(baseline)
    deliver(report)
    return report
