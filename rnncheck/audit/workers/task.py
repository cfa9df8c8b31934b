"""What a worker does with its share."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from rnncheck.audit.cases.case import Objects
from rnncheck.audit.cases.matrix import lay_out
from rnncheck.audit.environment import isolated, threads_for
from rnncheck.audit.rows.case_audit import CaseAudit
from rnncheck.audit.workers.crew import Line
from rnncheck.audit.workers.shares import Share
from rnncheck.audit.workers.turns import Turn
from rnncheck.backends.forms.scan import load_tracer
from rnncheck.config.model import Config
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
class Task:
    """The worker lays the audit out for itself. Rows that it does not send are left to its parent."""

    config: Config
    """As it was asked for."""
    device: torch.device
    share: Share
    record: Workload
    """The parent's, whose hashes show that the worker has the same weights and inputs."""
    traces: bool
    """A row differentiates torch's scan."""
    has_idle_cores: bool

    def __call__(self, line: Line) -> None:
        if not self.has_idle_cores:
            line.wait_for(Turn.SHARED)
        if self.traces:  # Imports, for seconds. They need no turn if they slow nobody.
            gc.disable()
            load_tracer()
            gc.freeze()
            gc.enable()
        line.wait_for(Turn.SHARED)
        with isolated(self.device):
            self._audit(line)
            gc.collect()
            torch.cuda.empty_cache()

    def _audit(self, line: Line) -> None:
        layout = lay_out(self.config, Objects(), self.device)
        case, entries = layout.cases[self.share.case]
        if case.record != self.record:
            return

        def wait_for(turn: Turn) -> None:
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
            line.wait_for(turn)

        @contextmanager
        def alone() -> Iterator[None]:
            wait_for(Turn.ALONE)
            yield
            wait_for(Turn.SHARED)

        audit = CaseAudit(case, layout.config, self.device, lambda label: line.tell(Running(label)), alone)
        with threads_for(self.device, case.record):
            rows = audit.rows([entries[place] for place in self.share.rows], timing_first=True)
            for place, row in zip(self.share.rows, rows, strict=True):
                if row.status == "error" or self._ran_out_of_memory():
                    return  # The other workers may be to blame.
                line.tell(Done(self.share.case, place, audit.record, row))
                wait_for(Turn.SHARED)  # Lets in whoever waits to be alone.

    def _ran_out_of_memory(self) -> bool:
        """Also where a check or the long episode has caught that, and gone on without its figure."""
        return self.device.type == "cuda" and torch.cuda.memory_stats(self.device)["num_ooms"] > 0
