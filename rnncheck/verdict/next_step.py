"""The command that a reader should run next."""

import shlex
from collections.abc import Iterator
from pathlib import PurePath

from rnncheck import catalog
from rnncheck.config.model import DRAWN, SIZES
from rnncheck.metrics import FP32_GRADE
from rnncheck.schema.report import Report
from rnncheck.schema.row import Row
from rnncheck.text import Statement
from rnncheck.verdict.bias import is_biased
from rnncheck.verdict.rows import Rows
from rnncheck.verdict.settings import class_name, has_weights

_NOT_FOR_EXPLAIN = {"name", "head", "draws"}


def next_step(rows: Rows) -> Iterator[Statement]:
    workloads = rows.report.workloads
    drawn = bool(rows.stable) and all(workload.regime for workload in workloads)
    caveat = "These weights are drawn: give --weights to audit yours. " if drawn else ""
    if drawn and not any(map(has_weights, workloads)):
        caveat = "These gates and keys are drawn: give --inputs to audit yours. "
    candidates = [
        row
        for row in rows.stable
        if row.backend in catalog.BACKENDS
        and row.execution == "eager"
        and max(row.rel_error or 0, row.long_rel_error or 0) > FP32_GRADE
    ]
    if not candidates:
        if caveat:
            yield Statement(caveat.strip())
        return
    row = max(candidates, key=lambda row: (is_biased(rows, row), row.rel_error or 0))
    if command := explain_command(rows.report, row):
        yield Statement(f"{caveat}To see which rounding is to blame:", (command,))
    else:
        yield Statement(
            f"{caveat}To see which rounding causes the error of {rows.name(row)}, run rnncheck explain. It "
            "takes weights and inputs as files, and your own cell as --cells package.module:name."
        )


def explain_command(report: Report, row: Row) -> str | None:
    """The command that explains `row`, or None if it ran on Python objects that no command can name."""
    ran = report.workload_of(row)
    asked = next((workload for workload in report.config.workloads if workload.name == row.workload), None)
    named = (name for name in report.config.matrix.cells or [row.cell] if name.lower() == row.cell)
    cell = next(named, row.cell)
    if asked is None or not (ran.weights or cell in catalog.CELLS or catalog.names_code(cell)):
        return None
    files = {PurePath(path).name for path in (asked.weights, asked.inputs) if path}
    if {ran.weights, ran.inputs} - {None} - files:
        return None

    device = report.environment.device.partition(":")[0]
    usual = {**SIZES.get(device, {}), **DRAWN}
    if cell in catalog.CELLS and not ran.weights:
        usual |= catalog.CELLS[cell].defaults.get(device, {})
    workload = asked.model_dump(
        exclude=_NOT_FOR_EXPLAIN | set(asked.model_extra or ()), exclude_defaults=True
    )
    options = {
        # Weights tell a GRU from an LSTM, but not tanh from relu.
        "cells": None if ran.weights and class_name(ran) else cell,
        "backends": row.backend,
        "modes": row.mode,
        "state_dtypes": row.state_dtype,
        "projection": row.projection,
        **{name: value for name, value in workload.items() if value != usual.get(name)},
        "device": None if report.config.run.device == "auto" else report.config.run.device,
        "no_grad": None if report.config.run.grad else True,
    }
    words = ["rnncheck", "explain"]
    for name, value in options.items():
        if value is not None:
            words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return shlex.join(words)
