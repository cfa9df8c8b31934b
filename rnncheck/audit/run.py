"""Running every row of an audit."""

import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime

import torch

from rnncheck.audit.cases.case import Objects
from rnncheck.audit.cases.matrix import Layout, lay_out
from rnncheck.audit.environment import choose_device, describe, isolated, threads_for
from rnncheck.audit.precompile import Job, compiling
from rnncheck.audit.rows.case_audit import CaseAudit
from rnncheck.config.model import Config
from rnncheck.report import Report
from rnncheck.schema.labels import setting
from rnncheck.schema.row import Key, Row, Standing

__all__ = ["Interrupted", "Objects", "run_audit", "run_layout"]

Progress = Callable[[int, int, str], None]
"""(rows done, rows in all, what is running)"""

_NO_OBJECTS = Objects()
_NOT_RUN = Standing(status="error", reason="not run")


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with the rows that were finished."""

    def __init__(self, report: Report) -> None:
        super().__init__()
        self.report = report


def _compile_jobs(layout: Layout) -> dict[Key, Job]:
    """For the rows whose kernels are not in Triton's cache."""
    jobs: dict[Key, Job] = {}
    for case, entries in layout.cases:
        for entry in entries:
            with suppress(Exception):  # Its row will say why.
                if entry.request.on_gpu and entry.implement().compiles_kernels:
                    job = Job(entry.asked.backend, entry.request, case.call_steps, layout.config.run.grad)
                    jobs |= {entry.asked.key: job} if job.seconds is None else {}
    return jobs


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


def run_layout(
    layout: Layout,
    device: torch.device,
    progress: Progress | None = None,
    before_rows: Callable[[Report], None] | None = None,
) -> Report:
    began = time.perf_counter()
    planned = [Row.of(entry.asked, _NOT_RUN) for _, entries in layout.cases for entry in entries]
    report = Report(
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        environment=describe(device),
        config=layout.config,
        workloads=[case.record for case, _ in layout.cases],
    )
    if before_rows is not None:
        before_rows(report.model_copy(update={"rows": planned}))

    def say(label: str) -> None:
        if progress is not None:
            progress(len(report.rows), len(planned), label)

    try:
        jobs = _compile_jobs(layout)
        with compiling(list(jobs.values()), say) as wait_for_compilers:
            for index, (case, entries) in enumerate(layout.cases):
                audit = CaseAudit(case, layout.config, device, say, wait_for_compilers)
                with threads_for(device, case.record):
                    for row in audit.rows(entries):
                        report.workloads[index] = audit.record
                        report.rows.append(_with_speedups(_with_compile_time(row, jobs), report.rows))
    except KeyboardInterrupt:
        report.complete = False
        raise Interrupted(report) from None
    finally:
        report.duration_s = time.perf_counter() - began
    return report


def run_audit(
    config: Config,
    *,
    objects: Objects = _NO_OBJECTS,
    progress: Progress | None = None,
    before_rows: Callable[[Report], None] | None = None,
) -> Report:
    """Audit `config`. `before_rows` sees the planned report, and may refuse it, before anything runs."""
    device = choose_device(config.run.device)
    with isolated(device):
        return run_layout(lay_out(config, objects, device), device, progress, before_rows)
