"""A worker's rows, from their references to their checks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from rnncheck.audit.case import Case
from rnncheck.audit.plan import Entry
from rnncheck.audit.rows.case_audit import CaseAudit
from rnncheck.audit.workers.crew import Line
from rnncheck.audit.workers.task import Task, importing
from rnncheck.audit.workers.turns import Turn
from rnncheck.backends.scan import load_tracer
from rnncheck.schema.report import Workload
from rnncheck.schema.row import Row


@dataclass(frozen=True)
class Running:
    label: str


@dataclass(frozen=True)
class Done:
    """A row, with what the reference has shown of its case."""

    case: int
    place: int
    record: Workload
    row: Row


@dataclass(frozen=True)
class RowsTask(Task):
    has_idle_cores: bool

    def work(self, line: Line, case: Case, entries: list[Entry]) -> None:
        share = self.share

        @contextmanager
        def alone() -> Iterator[None]:
            self.wait_for(Turn.ALONE, line)
            yield
            self.wait_for(Turn.SHARED, line)

        if share.part == "rollouts":
            case = replace(case, long_episode=None)
        audit = CaseAudit(case, self.resolved, self.device, lambda label: line.tell(Running(label)), alone)
        audit.prepare(entries)
        torch.cuda.empty_cache()  # The references take more memory than anything after them.
        if share.traces:
            self._load_tracer(line)
            self.wait_for(Turn.BRIEF, line)
        audit.time_all()
        if not share.traces:  # scan leaves thousands of small blocks, which are slow to free.
            torch.cuda.empty_cache()
        for place, row in zip(share.rows, audit.rows(), strict=True):
            if row.status == "error" or self.ran_out_of_memory():
                return  # The other workers may be to blame.
            line.tell(Done(share.case, place, audit.record, row))
            self.wait_for(Turn.SHARED, line)  # Lets in whoever waits to be alone.

    def _load_tracer(self, line: Line) -> None:
        """For seconds, in which others may be timed if this slows none of them."""
        if self.has_idle_cores:
            self.finish_launches()
            line.step_aside()
        with importing():
            load_tracer()
