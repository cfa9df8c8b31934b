"""Handing an audit's kernels and rows to a crew."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial

import torch

from rnncheck.audit.cases.matrix import Layout
from rnncheck.audit.environment import cores
from rnncheck.audit.workers.crew import Crew, forked
from rnncheck.audit.workers.precompile import Job, compile_with
from rnncheck.audit.workers.shares import allows_sharing, divide
from rnncheck.audit.workers.task import Done, Running, Task, get_ready, start_cuda
from rnncheck.config.model import Config

_USUAL_WORKERS = 14
_LIKELY_TO_RUN_ROWS = 8
"""The others are there to compile, and are mostly dismissed unused."""


def crew_for(config: Config, workers: int | None) -> AbstractContextManager[Crew]:
    size = min(cores(), _USUAL_WORKERS) if workers is None else workers
    numbers = range(size if size > 1 else 0)
    for_gradients = config.run.grad and allows_sharing(config)
    return forked([partial(get_ready, for_gradients and n < _LIKELY_TO_RUN_ROWS) for n in numbers])


@dataclass
class Team:
    """A crew and its tasks. With no arguments there is none."""

    crew: Crew = field(default_factory=Crew)
    tasks: list[Task] = field(default_factory=list)
    at_once: int = 0

    @classmethod
    def of(cls, crew: Crew, config: Config, layout: Layout, device: torch.device) -> "Team":
        """`config` is what `layout` was made from."""
        shares, at_once = divide(layout, device, len(crew))
        tasks, has_idle_cores = [], cores() >= 2 * at_once
        for share in shares:
            case, entries = layout.cases[share.case]
            scans = any(entries[place].asked.backend == "scan" for place in share.rows)
            traces = scans and config.run.grad
            tasks.append(Task(config, layout.config, device, share, case.record, traces, has_idle_cores))
        if device.type == "cuda":
            crew.begin(partial(start_cuda, device), at_once)
        return cls(crew, tasks, at_once)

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
        for news in self.crew.run(self.tasks, self.at_once):
            if isinstance(news, Running):
                say(news.label)
            else:
                yield news
                if not (missing := missing - 1):
                    return
        self.crew.dismiss()
        self.crew.wait_for_the_dismissed()
