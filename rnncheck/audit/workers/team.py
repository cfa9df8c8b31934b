"""Handing an audit's rows to a crew."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

from rnncheck.audit.cases.matrix import Layout
from rnncheck.audit.environment import cores
from rnncheck.audit.workers.crew import Crew, Shift
from rnncheck.audit.workers.shares import Share, divide
from rnncheck.audit.workers.task import AwaitsKernels, Done, Running, Task
from rnncheck.config.model import Config


@dataclass
class Team:
    """Workers at work on their shares. With no arguments there are none."""

    crew: Crew = field(default_factory=Crew)
    shares: list[Share] = field(default_factory=list)
    shift: Shift = field(default_factory=lambda: Shift([], []))

    @classmethod
    def start(cls, crew: Crew, config: Config, layout: Layout, device: torch.device) -> "Team":
        """`config` is what `layout` was made from."""
        shares, workers = divide(layout, device, len(crew))
        crew.dismiss(keep=workers)
        tasks = []
        for share in shares:
            case, entries = layout.cases[share.case]
            scans = any(entries[place].asked.backend == "scan" for place in share.rows)
            traces = scans and config.run.grad
            idle_cores = cores() >= 2 * workers
            tasks.append(Task(config, layout.config, device, share, case.record, traces, idle_cores))
        return cls(crew, shares, crew.start(tasks))

    def rows(self, say: Callable[[str], None], wait_for_compilers: Callable[[], None]) -> Iterator[Done]:
        """As they come. The workers are gone after the last."""
        for news in self.shift.news():
            if isinstance(news, Running):
                say(news.label)
            elif isinstance(news, AwaitsKernels):
                wait_for_compilers()
            else:
                yield news
        self.crew.dismiss()
