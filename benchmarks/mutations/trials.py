"""One audit of one backend."""

import random
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

import rnncheck
from benchmarks.mutations.faults import FAULTS, PRECISION
from benchmarks.mutations.kernel import MODE_BITS, NOISE, Kernel
from benchmarks.mutations.unusual import RANDOM, UNUSUAL

MODES = tuple(MODE_BITS)
SIZES = {"batch": 4, "steps": 48, "hidden": 16, "input_size": 8, "draws": 1}


class Outcome(NamedTuple):
    false_alarm: str | None
    """What the backend was accused of."""
    inconclusive: bool
    """On a stable workload. On a chaotic one, a baseline always is."""


def audit(backend: Callable[..., Any], options: dict[str, Any]) -> Any:
    if options.get("padded"):
        torch.manual_seed(options["seed"])
        weights = getattr(torch.nn, options["cells"].upper())(8, 16, batch_first=True)
        inputs = {"inputs": torch.randn(4, 24, 8), "lengths": torch.tensor([24, 15, 9, 3])}
        options = {"weights": weights, "inputs": inputs, "modes": options["modes"]}
    return rnncheck.compare(
        backends={"mine": backend}, device="cpu", timing=False, long_episode=False, **options
    )


def _against_a_baseline(
    before: Callable[..., Any], after: Callable[..., Any], options: dict[str, Any]
) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        audit(before, options).save(path := Path(folder, "baseline.json"))
        return audit(after, options | {"baseline": path})


def miss(name: str, mode: str, seed: int) -> str | None:
    """What the gate said, unless it failed the fault. A fault of logic gets no limit and no baseline."""
    NOISE.manual_seed(seed)
    torch.manual_seed(seed)
    fault = FAULTS[name]
    options = SIZES | {"cells": ("lstm", "gru")[seed % 2], "modes": mode, "seed": seed} | fault.options
    if fault.kind == PRECISION:
        report = _against_a_baseline(Kernel(), fault.backend, options)
    else:
        report = audit(fault.backend, options)
    return None if report.gate.status == "fail" else f"{report.gate.status} ({report.rows[0].reason})"


def _any_workload(seed: int) -> dict[str, Any]:
    rng = random.Random(seed)
    return SIZES | {
        "seed": seed,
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


def outcome(name: str, seed: int) -> Outcome:
    """Of a backend that is right, on a workload of the seed's choosing."""
    NOISE.manual_seed(seed)
    subject = UNUSUAL[name]
    options = _any_workload(seed) | subject.options
    if subject.kind == RANDOM:
        report = _against_a_baseline(subject.backend, subject.backend, options)
    else:
        report = audit(subject.backend, options)
    (row,) = report.rows
    accusations = [finding.message for finding in report.gate.findings if finding.status == "fail"]
    accusations += [f"{row.status}: {row.reason}"] if row.status != "ok" else []
    return Outcome(
        f"{accusations[0]} {options}" if accusations else None,
        report.gate.status == "inconclusive" and row.dynamics == "stable",
    )


def false_alarm(name: str, seed: int) -> str | None:
    return outcome(name, seed).false_alarm
