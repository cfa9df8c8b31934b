"""`compare_lm`: the audit of a language model's states, and its gate."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rnncheck.config.load import build_config
from rnncheck.config.model import Config, Gate, Matrix
from rnncheck.errors import InputError, unknown_name
from rnncheck.gate import judge
from rnncheck.render import formats
from rnncheck.report import Report
from rnncheck.verdict.language_model import kl_budget, smallest_within

if TYPE_CHECKING:
    from rnncheck.lm.run import Progress, Subject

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
    from rnncheck.lm.run import Subject

    for name in options.keys() - {*_OPTIONS, *formats.FORMATS}:
        raise unknown_name("option", name, (*_OPTIONS, *formats.FORMATS))
    targets = {name: path for name in formats.FORMATS if (path := options.pop(name, None)) is not None}
    if formats.STDOUT in targets.values():
        raise InputError("compare_lm() prints nothing, so an output cannot be '-'. Give a file name.")
    with formats.OutputFiles(targets) as outputs:
        outputs.check(*files_of(model), text, options.get("config"), options.get("baseline"))
        names, functions = _split_functions(state_dtypes)
        file = options.pop("config", None)
        config = build_config(file, state_dtypes=names, modes=mode_of(dtype), **options)
        outputs.check(config.gate.baseline)
        path = None if text is None else os.fspath(text)
        return audit(
            config, Subject(model, tokens, path, prompt_tokens, trust_remote_code, functions), outputs.save
        )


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


def audit(
    config: Config, subject: "Subject", deliver: Callable[[Report], None], progress: "Progress | None" = None
) -> Report:
    """Audit, judge, and hand the report to `deliver`.

    `max_kl` holds every format that the user names. With none named, the run is a search, and passes if it
    finds a narrow format within the limit.
    """
    from rnncheck.lm.run import run_audit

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

    report = run_audit(config, subject, progress, lambda plan: judge.check_plan(plan, baseline))
    if not asked.state_dtypes:
        report.config = config.model_copy(update={"gate": _gate_of_a_search(report)})
    report = report.judged(baseline)
    deliver(report)
    return report
