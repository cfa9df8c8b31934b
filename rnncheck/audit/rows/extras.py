"""Figures that only some cells, backends or workloads have. A new kind is a file and one line here."""

from collections.abc import Callable
from typing import Protocol

from rnncheck.audit.blackbox import BlackBox
from rnncheck.audit.case import Case
from rnncheck.audit.finished import RowContext
from rnncheck.audit.linear import LINEAR_STAGES, HeadErrors
from rnncheck.audit.policy import SteppingGap, bias_figures
from rnncheck.audit.reference import ReferenceSegment
from rnncheck.audit.streaming import Streaming
from rnncheck.backends.runner import Result
from rnncheck.schema.figures import Section


class Tally(Protocol):
    """Sums something while the rollout runs."""

    def add(self, segment: ReferenceSegment, result: Result) -> None: ...

    def figures(self) -> Section: ...


Stage = Callable[[RowContext], Section | None]
"""Runs after the rollout, and returns None where it does not apply. If it raises, the status is `error`."""

TALLIES: tuple[Callable[[BlackBox, Case], Tally], ...] = (SteppingGap.of, Streaming, HeadErrors)
STAGES: tuple[Stage, ...] = (bias_figures, *LINEAR_STAGES)
