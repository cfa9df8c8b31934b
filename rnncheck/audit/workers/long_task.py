"""A case's long episodes in a worker of their own, so that their reference runs once."""

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from rnncheck.audit.case import Case
from rnncheck.audit.plan import Entry
from rnncheck.audit.rows.diagnosis import ignores_its_state
from rnncheck.audit.rows.long_episode import LongEpisode
from rnncheck.audit.rows.measure import DriftAccumulator
from rnncheck.audit.workers.crew import Line
from rnncheck.audit.workers.rows_task import Done
from rnncheck.audit.workers.task import Task
from rnncheck.audit.workers.turns import Turn
from rnncheck.schema.figures import LongEpisodeFigures
from rnncheck.schema.row import Dynamics, Row


@dataclass(frozen=True)
class LongDone:
    case: int
    dynamics: Dynamics | None
    figures: dict[int, LongEpisodeFigures]
    """By the row's place."""

    def complete(self, done: Done) -> Done | None:
        """The row with its long episode. None if only running it again as a whole gives that."""
        if done.row.status == "unsupported":
            return done
        if done.place not in self.figures or ignores_its_state(done.row):
            return None
        record = done.record.model_copy(update={"long_dynamics": self.dynamics})
        return replace(done, record=record, row=Row.of(done.row, self.figures[done.place]))


class LongTask(Task):
    def work(self, line: Line, case: Case, entries: list[Entry]) -> None:
        assert case.long_episode is not None
        long = LongEpisode(case.long_episode, self.device)
        followers: dict[Hashable, DriftAccumulator] = {}
        by_place: dict[int, DriftAccumulator] = {}
        for place, entry in zip(self.share.rows, entries, strict=True):
            with suppress(Exception):  # Its row will say why.
                if (key := entry.identity(entry.implement())) not in followers:
                    followers[key] = long.follower(entry)
                by_place[place] = followers[key]
        for segment in long.segments() if followers else ():
            for follower in followers.values():
                follower.take(segment)
                self.wait_for(Turn.SHARED, line)  # Lets in whoever waits to be alone.
            torch.cuda.empty_cache()  # Each replayed loop leaves a pool that nothing else can use.
        if not self.ran_out_of_memory():
            figures = {place: long.figures(follower) for place, follower in by_place.items()}
            line.tell(LongDone(self.share.case, long.sensitivity.dynamics, figures))
