"""What a worker does with its share."""

import gc
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from rnncheck.audit.cases.matrix import lay_out_again
from rnncheck.audit.environment import isolated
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


@contextmanager
def _importing() -> Iterator[None]:
    """Imports make objects that stay, and looking through them for garbage takes much of their time."""
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


def get_ready(for_gradients: bool) -> None:
    """The first backward pass of a process imports for seconds, which can begin before it has a task."""
    if for_gradients:
        with _importing():
            importlib.import_module("torch.fx.experimental.symbolic_shapes")


def start_cuda(device: torch.device, line: Line) -> None:
    """A task. For several workers this takes a second, in which their parent has other things to do."""
    torch.cuda.synchronize(device)


@dataclass(frozen=True)
class Task:
    """The worker lays its case out for itself. Rows that it does not send are left to its parent."""

    asked: Config
    resolved: Config
    device: torch.device
    share: Share
    record: Workload
    traces: bool
    """A row differentiates torch's scan."""
    has_idle_cores: bool

    def __call__(self, line: Line) -> None:
        line.wait_for(Turn.SHARED)
        line.wait_until_ready()
        torch.set_num_threads(1)
        if self.device.type == "cuda":  # An earlier task may have run out of memory.
            torch.cuda.reset_accumulated_memory_stats(self.device)
        with isolated(self.device):
            self._audit(line)
            gc.collect()
            torch.cuda.empty_cache()

    def _audit(self, line: Line) -> None:
        device, share = self.device, self.share
        case, entries = lay_out_again(self.asked, share.case, self.record, self.resolved.matrix, device)

        def wait_for(turn: Turn) -> None:
            self._finish_launches()
            line.wait_for(turn)

        @contextmanager
        def alone() -> Iterator[None]:
            wait_for(Turn.ALONE)
            yield
            wait_for(Turn.SHARED)

        audit = CaseAudit(case, self.resolved, device, lambda label: line.tell(Running(label)), alone)
        audit.prepare([entries[place] for place in share.rows])
        torch.cuda.empty_cache()  # The references take more memory than anything after them.
        if self.traces:
            self._load_tracer(line)
            wait_for(Turn.BRIEF)
        audit.time_all()
        if not self.traces:  # scan leaves thousands of small blocks, which are slow to free.
            torch.cuda.empty_cache()
        for place, row in zip(share.rows, audit.rows(), strict=True):
            if row.status == "error" or self._ran_out_of_memory():
                return  # The other workers may be to blame.
            line.tell(Done(share.case, place, audit.record, row))
            wait_for(Turn.SHARED)  # Lets in whoever waits to be alone.

    def _load_tracer(self, line: Line) -> None:
        """For seconds, in which others may be timed if this slows none of them."""
        if self.has_idle_cores:
            self._finish_launches()
            line.step_aside()
        with _importing():
            load_tracer()

    def _finish_launches(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def _ran_out_of_memory(self) -> bool:
        """Also where a check or the long episode has caught that, and gone on without its figure."""
        return self.device.type == "cuda" and torch.cuda.memory_stats(self.device)["num_ooms"] > 0
