"""The gate: pass, fail or inconclusive. Nothing passes by default."""

import os
from collections.abc import Collection
from typing import TypeVar

from pydantic import BaseModel

from rnncheck.config.model import Gate
from rnncheck.errors import InputError
from rnncheck.gate import baseline as baselines
from rnncheck.gate import thresholds
from rnncheck.gate.thresholds import Findings
from rnncheck.metrics import metric_of
from rnncheck.schema import json_file
from rnncheck.schema.report import Report, Workload
from rnncheck.schema.row import Key, Row
from rnncheck.text import count, listing

_Report = TypeVar("_Report", bound=Report)
_USUAL_LOG_DECAY = -1e4
_FOLLOWS = 10
"""Up to this many times the outputs' error, that of a final state, a head or a gradient follows from it."""


def load_baseline(gate: Gate) -> Report | None:
    if gate.baseline is not None:
        if not os.path.exists(gate.baseline):
            raise InputError(
                f"there is no baseline {gate.baseline}. Record one with `compare --no-baseline --json FILE`."
            )
        return json_file.load(gate.baseline, Report, "baseline")
    if gate.max_slowdown is not None:
        raise InputError("max_slowdown needs a baseline. Give --baseline, or --no-baseline to record one.")
    return None


def planned(report: Report) -> dict[Key, Row | None]:
    """Every row that the report's config asked for, and None for each that is absent."""
    matrix = report.config.matrix
    keys = [
        Key(workload.name, workload.cell, *setting)
        for workload in report.workloads
        for setting in matrix.settings(workload.backends, workload.modes)
    ]
    return dict.fromkeys(keys) | {row.key: row for row in report.rows}


def check_plan(report: Report, baseline: Report | None) -> None:
    """Refuse a gate that does not fit these rows. They need not have run yet."""
    if keys := planned(report):
        thresholds.check_matches(report.config.gate, keys)
    if baseline is not None:
        baselines.rows_of(baseline, report)


def judged(report: _Report, baseline: Report | None = None) -> _Report:
    """A copy of `report` with the outcome of the gate in its config."""
    check_plan(report, baseline)
    gate = report.config.gate
    findings = Findings()
    _judge_whole(report, findings)
    rows = {row.key: _with_gross_errors(row, thresholds.limits_on(row.key, gate)) for row in report.rows}
    olds = {} if baseline is None else baselines.rows_of(baseline, report)
    for key in planned(report) | olds:
        row, old, limits = rows.get(key), olds.get(key), thresholds.limits_on(key, gate)
        never_ran = old is not None and old.status == "unsupported" and (not row or row.status == old.status)
        if row and row.status == "unsupported" and row.is_builtin:
            limits -= {"max_excess"}  # That limit is the default, and is meant for whatever can run here.
        gated = bool(limits) or (baseline is not None and not never_ran)
        if row is None:
            if gated:
                findings.undecided(key, "the row is missing from this report")
        elif _can_be_judged(row, gated, gate, report.dynamics_of(row), findings):
            workload = report.workload_of(row)
            _judge_finite(row, workload, findings)
            thresholds.judge(row, report, rows, findings)
            comparable = baseline is not None and baselines.judge(row, old, workload, gate, findings)
            if comparable and gate.max_slowdown is not None:
                baselines.judge_speed(key, rows, olds, gate, findings)
    _judge_replays(report, findings)
    if emulated := {key for key in findings.decided if rows[key].emulated}:
        findings.notes.append(
            f"{len(emulated)} of the {count(len(set(findings.decided)), 'judged row')} "
            f"{'is' if len(emulated) == 1 else 'are'} emulated: predicted, not measured. "
            "--require-gpu makes such rows inconclusive."
        )
    outcome = findings.close(baselines.differences(baseline, report) if baseline else [])
    return report.model_copy(update={"rows": list(rows.values()), "gate": outcome})


def _with_gross_errors(row: Row, limits: Collection[str]) -> Row:
    """`row`, called wrong if it has a gross error with no cause that none of the user's `limits` decides."""
    if row.wrong not in (None, *row.unexplained.values()):  # A check has found it wrong already.
        return row

    def has_limit(figure: str) -> bool:
        return (metric := metric_of(figure)) is not None and metric.limit in limits

    def follows_from_the_outputs(figure: str) -> bool:
        size, outputs = row.flat().get(figure), row.rel_error or 0.0
        return has_limit("rel_error") and size is not None and size <= _FOLLOWS * outputs

    undecided = (
        words
        for figure, words in row.unexplained.items()
        if not (has_limit(figure) or follows_from_the_outputs(figure))
    )
    return row.model_copy(update={"wrong": next(undecided, None)})


def _is_a_librarys_far_limit(row: Row, figure: str) -> bool:
    """Whether a built-in backend overflows only on gates that few models have. Its user cannot mend that."""
    is_far = (row.overflow_log_decay or 0.0) < _USUAL_LOG_DECAY
    return is_far and figure == "corner_errors.huge log decays" and row.is_builtin


def _judge_finite(row: Row, workload: Workload, findings: Findings) -> None:
    for figure in row.not_finite if row.status == "ok" else ():
        metric = metric_of(figure)
        if row.overflows_rightly(figure):
            findings.notes.append(f"{figure} is not finite in {row.mode}, nor is a right implementation's.")
        elif _is_a_librarys_far_limit(row, figure):
            findings.notes.append(f"{row.backend} overflows from a log decay of {row.overflow_log_decay:g}.")
        elif metric and thresholds.is_chaotic(metric, row, workload):
            findings.undecided(row.key, f"{figure} is not finite, on a chaotic workload", figure)
        else:
            findings.fail(row.key, f"{figure} is not finite", figure)


def _judge_replays(report: Report, findings: Findings) -> None:
    """A training pass that does not replay its collection fails, on the program's own row if there is one."""
    for workload in report.workloads:
        if workload.program and (fault := workload.program.fault):
            own = (row.key for row in report.rows_of(workload) if row.own)
            findings.fail(next(own, None), fault.rstrip("."), "replay")


def _judge_whole(report: Report, findings: Findings) -> None:
    if not report.complete:
        findings.undecided(None, "the audit was interrupted, so the report is incomplete")
    if not report.rows:
        findings.undecided(None, "the report has no rows")
    elif not any(row.status == "ok" for row in report.rows):
        findings.undecided(None, "no row has the status ok")
    gate = report.config.gate
    tables: list[BaseModel] = [gate, *gate.thresholds]
    if unknown := [key for table in tables for key in table.model_extra or ()]:
        findings.undecided(None, f"this rnncheck does not know the gate's {listing(unknown)}: upgrade it")
    if gate.require_gpu and not report.environment.device.startswith("cuda"):
        findings.undecided(None, f"a GPU is required, and the audit ran on {report.environment.device}")


def _can_be_judged(row: Row, gated: bool, gate: Gate, dynamics: str | None, findings: Findings) -> bool:
    """Whether the row has figures to compare. If it has none, records what that means for the gate."""
    reason = f": {row.reason.rstrip('.')}" if row.reason else ""
    is_excused = not gated and any(map(row.overflows_rightly, row.not_finite))
    if row.wrong:
        findings.fail(row.key, f"wrong computation: {row.wrong.rstrip('.')}", "wrong")
    elif doubt := row.reasons.get("wrong"):
        findings.undecided(row.key, doubt, "wrong")
    if row.emulated and gate.require_gpu:
        findings.undecided(row.key, "emulated, where a GPU is required")
    elif row.status == "ok":
        return True
    elif row.status == "nonfinite" and dynamics == "stable" and not is_excused:
        findings.fail(row.key, f"not finite on a stable workload{reason}", "status", row.status, "ok")
    elif row.status == "nonfinite":
        findings.undecided(row.key, f"not finite{reason}", "status")
        return dynamics == "chaotic"  # There a gradient overflows, while single steps still tell.
    elif gated or row.status == "error":
        findings.undecided(row.key, f"did not run ({row.status}){reason}", "status")
    return False
