"""Whose turn it is on the device.

Two processes that both launch kernels slow a step loop by 30% to 80%, and a baseline would keep that time.
So a timed call has the device to itself, and only work that is not timed runs side by side.
"""

from collections.abc import Hashable
from enum import Enum
from typing import Generic, TypeVar

_Worker = TypeVar("_Worker", bound=Hashable)


class Turn(Enum):
    SHARED = "shared"
    BRIEF = "brief"
    """Shared, by a worker that is about to ask to be alone. Meanwhile, no `SHARED` turn begins."""
    ALONE = "alone"


class Turns(Generic[_Worker]):
    """Those who wait to be alone go first, so that all the others then work at the same time."""

    def __init__(self) -> None:
        self._held: dict[_Worker, Turn] = {}
        self._asked: dict[_Worker, Turn] = {}

    def end(self, worker: _Worker) -> None:
        self._held.pop(worker, None)
        self._asked.pop(worker, None)

    def ask(self, worker: _Worker, turn: Turn) -> None:
        """Ends the turn that `worker` has."""
        self.end(worker)
        self._asked[worker] = turn

    def grant(self) -> dict[_Worker, Turn]:
        """The turns that begin now."""
        granted = {worker: self._asked.pop(worker) for worker in self._next()}
        self._held |= granted
        return granted

    def _next(self) -> list[_Worker]:
        if Turn.ALONE in self._held.values():
            return []
        if to_be_alone := self._asking_for(Turn.ALONE):
            return [] if self._held else to_be_alone[:1]
        return self._asking_for(Turn.BRIEF) if Turn.BRIEF in self._held.values() else list(self._asked)

    def _asking_for(self, wanted: Turn) -> list[_Worker]:
        return [worker for worker, turn in self._asked.items() if turn is wanted]
