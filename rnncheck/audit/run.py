"""Running every row of an audit."""

import time
from collections.abc import Callable
from datetime import UTC, datetime

import torch

from rnncheck.audit.case import Objects
from rnncheck.audit.compiling import Job, compiling, missing_kernels
from rnncheck.audit.environment import choose_device, describe, isolated, threads_for
from rnncheck.audit.measure import audit_case
from rnncheck.audit.plan import AuditPlan, plan_audit
from rnncheck.config.model import Config
from rnncheck.report import Report
from rnncheck.schema.labels import setting
from rnncheck.schema.row import Key, Row, RowStatus

Progress = Callable[[int, int, str], None]
"""A callback that gets the rows done, the rows in all, and what is running."""

_NOT_RUN = RowStatus(status="error", reason="not run")


class Interrupted(KeyboardInterrupt):
    """A Ctrl-C, with the rows that were finished."""

    def __init__(self, report: Report) -> None:
        super().__init__()
        self.report = report


def _with_compile_time(row: Row, jobs: dict[Key, Job]) -> Row:
    if row.compile_s is None or row.key not in jobs:
        return row
    return row.model_copy(update={"compile_s": row.compile_s + (jobs[row.key].seconds or 0.0)})


def _with_speedups(row: Row, earlier: list[Row]) -> Row:
    if not row.forward_ms:
        return row
    base = next(
        r for r in (*earlier, row) if (r.workload, r.cell) == (row.workload, row.cell) and r.forward_ms
    )
    speedups = {
        "speedup_over": setting(base),
        "forward_speedup": base.forward_ms and base.forward_ms / row.forward_ms,
        "train_speedup": base.train_ms and row.train_ms and base.train_ms / row.train_ms,
    }
    return row.model_copy(update=speedups)


def run_plan(
    plan: AuditPlan,
    device: torch.device,
    progress: Progress | None = None,
    before_rows: Callable[[Report], None] | None = None,
    workers: int | None = None,
) -> Report:
    """Run the rows of `plan`. The other arguments are as for `run_audit`."""
    began = time.perf_counter()
    planned = [Row.of(entry.asked, _NOT_RUN) for _, entries in plan.cases for entry in entries]
    report = Report(
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        environment=describe(device),
        config=plan.config,
        workloads=[case.record for case, _ in plan.cases],
    )
    if before_rows is not None:
        before_rows(report.model_copy(update={"rows": planned}))

    def say(label: str) -> None:
        if progress is not None:
            progress(len(report.rows), len(planned), label)

    try:
        jobs = missing_kernels(plan)
        with compiling(list(jobs.values()), workers, say) as wait_for_kernels:
            for index, (case, entries) in enumerate(plan.cases):
                with threads_for(device, case.record):
                    for workload, row in audit_case(case, entries, plan.config, say, wait_for_kernels):
                        report.workloads[index] = workload
                        report.rows.append(_with_speedups(_with_compile_time(row, jobs), report.rows))
    except KeyboardInterrupt:
        report.complete = False
        raise Interrupted(report) from None
    finally:
        report.duration_s = time.perf_counter() - began
    return report


def run_audit(
    config: Config,
    objects: Objects,
    progress: Progress | None = None,
    before_rows: Callable[[Report], None] | None = None,
    workers: int | None = None,
) -> Report:
    """Audit `config`. `before_rows` sees the planned report, and may refuse it, before anything runs.

    `workers` is the most processes that may compile kernels side by side. None leaves that to the cores.
    """
    device = choose_device(config.run.device)
    with isolated(device):
        return run_plan(plan_audit(config, objects, device), device, progress, before_rows, workers)
