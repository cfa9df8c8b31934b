"""Running every row of an audit."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime

import torch

from rnncheck.audit.case import Objects
from rnncheck.audit.environment import choose_device, describe, isolated, one_thread, threads_for
from rnncheck.audit.plan import AuditPlan, plan_audit
from rnncheck.audit.rows.case_audit import CaseAudit
from rnncheck.audit.workers.precompile import Job, compiling
from rnncheck.audit.workers.rows_task import Done
from rnncheck.audit.workers.shares import is_worth_sharing
from rnncheck.audit.workers.team import Team, crew_for
from rnncheck.config.model import Config
from rnncheck.report import Report
from rnncheck.schema.labels import setting
from rnncheck.schema.row import Key, Row, RowStatus

__all__ = ["Interrupted", "Objects", "run_audit", "run_plan"]

Progress = Callable[[int, int, str], None]
"""(rows done, rows in all, what is running)"""

_NO_OBJECTS = Objects()
_NOT_RUN = RowStatus(status="error", reason="not run")


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with the rows that were finished."""

    def __init__(self, report: Report) -> None:
        super().__init__()
        self.report = report


def _compile_jobs(layout: AuditPlan) -> dict[Key, Job]:
    """For the rows whose kernels are not in Triton's cache."""
    jobs: dict[Key, Job] = {}
    for case, entries in layout.cases:
        for entry in entries:
            if entry.compiles_kernels:
                with suppress(Exception):  # Its row will say why.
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


def _rows(
    layout: AuditPlan, device: torch.device, team: Team, say: Callable[[str], None], wait: Callable[[], None]
) -> Generator[Done, None, None]:
    """The team's, and then all that it has left. `wait` is for the compilers."""
    left = {(index, place) for index, (_, rows) in enumerate(layout.cases) for place in range(len(rows))}
    for done in team.rows(say):
        left.remove((done.case, done.place))
        yield done
    for task in team.tasks:  # A row may be the same run as an earlier one, so a share is done as a whole.
        rows = {(task.share.case, place) for place in task.share.rows}
        if rows & left:
            left |= rows

    @contextmanager
    def alone() -> Iterator[None]:
        wait()
        yield

    for index, (case, entries) in enumerate(layout.cases):
        if places := [place for place in range(len(entries)) if (index, place) in left]:
            audit = CaseAudit(case, layout.config, device, say, alone)
            with threads_for(device, case.record):
                audit.prepare([entries[place] for place in places])
                for place, row in zip(places, audit.rows(), strict=True):
                    yield Done(index, place, audit.record, row)


def run_plan(
    layout: AuditPlan,
    device: torch.device,
    progress: Progress | None = None,
    before_rows: Callable[[Report], None] | None = None,
    team: Team | None = None,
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
    finished: dict[tuple[int, int], Row] = {}

    def say(label: str) -> None:
        if progress is not None:
            progress(len(finished), len(planned), label)

    try:
        jobs, team = _compile_jobs(layout), team or Team()
        with (
            compiling(team.compile(list(jobs.values()), say), say) as wait_for_compilers,
            closing(_rows(layout, device, team, say, wait_for_compilers)) as rows,
        ):
            for done in rows:
                # An unsupported row's share may have run no reference, and must not erase what others found.
                known = {name: value for name, value in done.record if value is not None}
                report.workloads[done.case] = report.workloads[done.case].model_copy(update=known)
                finished[done.case, done.place] = _with_compile_time(done.row, jobs)
    except KeyboardInterrupt:
        report.complete = False
        raise Interrupted(report) from None
    finally:
        for index, place in sorted(finished):
            row = finished[index, place].model_copy(update={"dynamics": report.workloads[index].dynamics})
            report.rows.append(_with_speedups(row, report.rows))
        report.duration_s = time.perf_counter() - began
    return report


def run_audit(
    config: Config,
    *,
    objects: Objects = _NO_OBJECTS,
    progress: Progress | None = None,
    before_rows: Callable[[Report], None] | None = None,
    workers: int | None = 1,
) -> Report:
    """Audit `config`. `before_rows` sees the planned report, and may refuse it, before anything runs.

    `workers` is the most processes that may run rows, and None leaves that to the cores and the audit's
    size. Any but 1 is for a process that has done nothing with torch yet, and has no `objects`.
    """
    with crew_for(config, workers) as crew:
        device = choose_device(config.run.device)
        with isolated(device):
            with one_thread(len(crew) > 0):  # The workers are busy, and threads would wait for each other.
                layout = plan_audit(config, objects, device)
            shared = workers is not None or is_worth_sharing(layout)
            team = Team.of(crew, config, layout, device) if shared else Team(crew)
            return run_plan(layout, device, progress, before_rows, team)
