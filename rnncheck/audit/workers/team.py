"""Handing an audit's kernels and rows to a crew."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial

import torch

from rnncheck.audit.environment import cores
from rnncheck.audit.plan import AuditPlan
from rnncheck.audit.workers.crew import Crew, forked
from rnncheck.audit.workers.long_task import LongDone, LongTask
from rnncheck.audit.workers.precompile import Job, compile_with
from rnncheck.audit.workers.rows_task import Done, RowsTask, Running
from rnncheck.audit.workers.shares import allows_sharing, divide
from rnncheck.audit.workers.task import get_ready
from rnncheck.config.model import Config

_USUAL_WORKERS = 14
_LIKELY_TO_NEED_GRADIENTS = 6
"""The others compile or run long episodes, or are dismissed unused."""


def crew_for(config: Config, workers: int | None) -> AbstractContextManager[Crew]:
    size = min(cores(), _USUAL_WORKERS) if workers is None else workers
    numbers = range(size if size > 1 else 0)
    for_gradients = config.run.grad and allows_sharing(config)
    return forked([partial(get_ready, for_gradients and n < _LIKELY_TO_NEED_GRADIENTS) for n in numbers])


@dataclass
class Team:
    """A crew and its tasks. With no arguments there is none."""

    crew: Crew = field(default_factory=Crew)
    tasks: list[RowsTask] = field(default_factory=list)
    long_tasks: list[LongTask] = field(default_factory=list)
    at_once: int = 0

    @classmethod
    def of(cls, crew: Crew, config: Config, layout: AuditPlan, device: torch.device) -> "Team":
        """`config` is what `layout` was made from."""
        shares, at_once = divide(layout, device, len(crew))
        if device.type == "cuda":  # This takes them a second, in which their parent has other things to do.
            crew.begin(partial(torch.cuda.synchronize, device), at_once)
        importers_and_timed = min(sum(share.traces for share in shares) + 1, at_once)
        team, has_idle_cores = cls(crew, at_once=at_once), cores() >= 2 * importers_and_timed
        for share in shares:
            case, _ = layout.cases[share.case]
            facts = config, layout.config, device, share, case.record, case.fingerprint
            if share.part == "long episodes":
                team.long_tasks.append(LongTask(*facts))
            else:
                team.tasks.append(RowsTask(*facts, has_idle_cores))
        return team

    def compile(self, jobs: list[Job], say: Callable[[str], None]) -> list[Job]:
        """Gives back the jobs that it has no workers for."""
        if len(self.crew) < 2:
            return jobs
        compile_with(self.crew, jobs, say)
        return []

    def rows(self, say: Callable[[str], None]) -> Iterator[Done]:
        """As they come. If any are missing, the workers are gone by the end, and have left their memory."""
        self.crew.dismiss(keep=self.at_once)
        missing = sum(len(task.share.rows) for task in self.tasks)
        for done in self._whole_rows(say):
            yield done
            if not (missing := missing - 1):
                return
        self.crew.dismiss()
        self.crew.wait_for_the_dismissed()

    def _whole_rows(self, say: Callable[[str], None]) -> Iterator[Done]:
        """A row whose long episode is another worker's waits for that."""
        waiting: dict[int, list[Done]] = {task.share.case: [] for task in self.long_tasks}
        long: dict[int, LongDone] = {}
        for news in self.crew.run([*self.tasks, *self.long_tasks], self.at_once):
            if isinstance(news, Running):
                say(news.label)
            elif isinstance(news, LongDone):
                long[news.case] = news
            elif news.case in waiting:
                waiting[news.case].append(news)
            else:
                yield news
            for case, episodes in long.items():
                yield from filter(None, map(episodes.complete, waiting[case]))
                waiting[case].clear()
