"""What all workers do with a share, whichever part of its rows it is for."""

import gc
import importlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from rnncheck.audit.case import Case, WorkloadFingerprint
from rnncheck.audit.environment import isolated
from rnncheck.audit.plan import Entry, lay_out_again
from rnncheck.audit.workers.crew import Line
from rnncheck.audit.workers.precompile import start_hashing_triton
from rnncheck.audit.workers.shares import Share
from rnncheck.audit.workers.turns import Turn
from rnncheck.config.model import Config
from rnncheck.schema.report import Workload


@contextmanager
def importing() -> Iterator[None]:
    """Imports make objects that stay, and looking through them for garbage takes much of their time."""
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


def get_ready(for_gradients: bool) -> None:
    """The first backward pass of a process imports for seconds, which can begin before it has a task."""
    if for_gradients:
        with importing():
            importlib.import_module("torch.fx.experimental.symbolic_shapes")


@dataclass(frozen=True)
class Task(ABC):
    """The worker lays its case out for itself. Rows that it does not send are left to its parent."""

    asked: Config
    resolved: Config
    device: torch.device
    share: Share
    record: Workload
    fingerprint: WorkloadFingerprint | None

    def __call__(self, line: Line) -> None:
        line.wait_for(Turn.SHARED)
        line.wait_until_ready()
        torch.set_num_threads(1)
        with isolated(self.device):
            if self.device.type == "cuda":  # An earlier task may have run out of memory.
                torch.cuda.reset_accumulated_memory_stats(self.device)
            case, entries = self._lay_out()
            if any(entry.compiles_kernels for entry in entries):
                start_hashing_triton()
            self.work(line, case, entries)
            gc.collect()
            torch.cuda.empty_cache()

    @abstractmethod
    def work(self, line: Line, case: Case, entries: list[Entry]) -> None:
        """`entries` are the share's."""

    def _lay_out(self) -> tuple[Case, list[Entry]]:
        share, matrix = self.share, self.resolved.matrix
        case, entries = lay_out_again(
            self.asked, share.case, self.record, self.fingerprint, matrix, self.device
        )
        return case, [entries[place] for place in share.rows]

    def wait_for(self, turn: Turn, line: Line) -> None:
        self.finish_launches()
        line.wait_for(turn)

    def finish_launches(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def ran_out_of_memory(self) -> bool:
        """Also where a check or the long episode has caught that, and gone on without its figure."""
        return self.device.type == "cuda" and torch.cuda.memory_stats(self.device)["num_ooms"] > 0
