"""A trial: one audit of one backend, on a workload that its seed picks."""

import random
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import rnncheck
from benchmarks.mutations.faults import FAULTS, PRECISION
from benchmarks.mutations.kernel import MODE_BITS, NOISE, Kernel, Subject
from benchmarks.mutations.linear_faults import LINEAR_FAULTS
from benchmarks.mutations.linear_kernel import LINEAR, MATRIX, LinearKernel
from benchmarks.mutations.right import RIGHT
from benchmarks.mutations.unusual import RANDOM, UNUSUAL
from rnncheck.metrics import DEFAULT_MAX_EXCESS

Options = dict[str, Any]

MODES = tuple(MODE_BITS)
SIZES = {"batch": 4, "steps": 48, "hidden": 16, "input_size": 8, "draws": 1}

SUITES = {
    "planted": {name: each for name, each in FAULTS.items() if each.kind != PRECISION} | LINEAR_FAULTS,
    "right": RIGHT,
    "unusual": UNUSUAL,
    "regressions": {name: each for name, each in FAULTS.items() if each.kind == PRECISION},
}
"""The backends of each suite. `planted` must fail `assert_no_drift` with no limit, and `right` must pass it.
`unusual` must not fail an audit with no limit at all, and `regressions` must fail against a baseline."""

# From each list a trial picks one value. A subject's own options come after these.
_GATED = SIZES | {"cells": ["gru", "lstm"], "modes": list(MODES)}
_ANY_GATED = _GATED | {
    "batch": [1, 3, 4, 8],
    "steps": [5, 24, 48, 48, 140],
    "hidden": [4, 16, 32],
    "layers": [1, 1, 1, 2],
    "bidirectional": [False] * 6 + [True],
    "reset_prob": [0.0, 0.02, 0.1],
    "regime": ["default", "long-memory", "slow"],
}
_LINEAR = {
    "cells": LINEAR,
    "modes": list(MODES),
    "batch": 2,
    "steps": 80,
    "heads": [2, 4],
    "hidden": [8, 16],
    "draws": 1,
    "reset_prob": [0.0, 0.02],
    "regime": ["default", "long-memory"],
    "grad": [False, True],
}
_ANY_LINEAR = _LINEAR | {
    "batch": [1, 2, 4],
    "steps": [7, 24, 80, 80, 256],
    "heads": [1, 2, 4],
    "hidden": [4, 8, 16],
}


@dataclass(frozen=True)
class Outcome:
    """What the gate made of a trial."""

    suite: str
    name: str
    seed: int
    options: Options
    problem: str | None
    """The miss or the false alarm in words, if there was one."""
    status: str
    """The gate's."""
    by_a_check: bool = False
    """Whether a check of the computation found the backend wrong."""
    gross: bool = False
    """Whether an error was gross and had no cause, which fails with no limit at all."""
    excess: float | None = None
    figure: str | None = None
    """The figure that has the excess."""
    ratios: dict[str, float] | None = None
    """Each error over the expected one."""
    seconds: float = 0.0


def audit(backend: Callable[..., Any], options: Options) -> rnncheck.Report:
    options = {"long_episode": False} | options
    if options.pop("padded", False):
        weights = getattr(torch.nn, options["cells"].upper())(8, 16, batch_first=True)
        inputs = {"inputs": torch.randn(4, 24, 8), "lengths": torch.tensor([24, 15, 9, 3])}
        kept = {name: options[name] for name in ("modes", "max_excess") if name in options}
        options = {"weights": weights, "inputs": inputs, **kept}
    return rnncheck.compare(backends={"mine": backend}, device="cpu", timing=False, **options)


def _against_a_baseline(
    before: Callable[..., Any], after: Callable[..., Any], options: Options
) -> rnncheck.Report:
    with tempfile.TemporaryDirectory() as folder:
        audit(before, options).save(path := Path(folder, "baseline.json"))
        return audit(after, options | {"baseline": path})


def _unusual_workload(seed: int) -> Options:
    rng = random.Random(seed)
    return SIZES | {
        "modes": MODES[seed % len(MODES)],
        "cells": rng.choice(["gru", "lstm"]),
        "batch": rng.choice([1, 3, 4, 8]),
        "steps": rng.choice([5, 24, 48, 48, 140]),
        "hidden": rng.choice([4, 16, 32]),
        "layers": rng.choice([1, 1, 1, 2]),
        "bidirectional": rng.random() < 0.15,
        "reset_prob": rng.choice([0.0, 0.02, 0.1]),
        "regime": rng.choice(["default", "long-memory", "long-memory", "slow", "slow", "chaotic"]),
    }


def _workload(suite: str, subject: Subject, seed: int, fixed: Options) -> Options:
    if isinstance(subject.backend, LinearKernel):
        choices = _LINEAR if suite == "planted" else _ANY_LINEAR
    elif suite == "unusual":
        choices = _unusual_workload(seed)
    else:
        choices = _ANY_GATED if suite == "right" else _GATED
    rng, choices = random.Random(seed), choices | subject.options | fixed
    options = {
        name: rng.choice(value) if isinstance(value, list) else value for name, value in choices.items()
    }
    if options["cells"] not in MATRIX:
        options.pop("heads", None)
    return options | {"seed": seed}


def _report(suite: str, subject: Subject, options: Options) -> rnncheck.Report:
    if suite in ("planted", "right"):  # As `assert_no_drift` judges with no limit.
        return audit(subject.backend, {"long_episode": True, "max_excess": DEFAULT_MAX_EXCESS} | options)
    if suite == "regressions":
        return _against_a_baseline(Kernel(), subject.backend, options)
    if subject.kind == RANDOM:
        return _against_a_baseline(subject.backend, subject.backend, options)
    return audit(subject.backend, {"long_episode": True} | options)


def _problem(suite: str, report: rnncheck.Report) -> str | None:
    (row,), gate = report.rows, report.gate
    assert gate is not None
    messages = [finding.message for finding in gate.findings if finding.status == gate.status != "pass"]
    if suite == "right":
        as_it_should = gate.status == "pass"
    elif suite == "unusual":  # On a chaotic workload, an inconclusive gate is the right answer.
        as_it_should = gate.status != "fail" and row.status == "ok"
    else:
        as_it_should = gate.status == "fail"
    return None if as_it_should else "; ".join([gate.status, *messages[:2]])


def run_trial(suite: str, seed: int, name: str | None = None, **fixed: Any) -> Outcome:
    """The trial of the backend `name`. By default the seeds go through the suite's backends in turn."""
    name = name or list(SUITES[suite])[seed % len(SUITES[suite])]
    subject, began = SUITES[suite][name], time.process_time()
    options = _workload(suite, subject, seed, fixed)
    NOISE.manual_seed(seed)
    torch.manual_seed(seed)
    try:
        report = _report(suite, subject, options)
    except Exception as error:
        return Outcome(suite, name, seed, options, f"the audit raised {error!r}", "raised")
    (row,), figures = report.rows, report.rows[0].flat()
    assert report.gate is not None
    return Outcome(
        suite,
        name,
        seed,
        options,
        _problem(suite, report),
        report.gate.status,
        by_a_check=any(s == "violated" and c not in row.informing_checks for c, s in row.checks.items()),
        gross=bool(row.unexplained),
        excess=row.excess,
        figure=row.excess_figure,
        ratios={n: figures[n] / size for n, size in row.expected.items() if size and figures.get(n)},
        seconds=time.process_time() - began,
    )
