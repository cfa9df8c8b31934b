"""A case: the networks and the inputs that every row of one cell gets."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor

from rnncheck.audit.cases.blackbox import BlackBox
from rnncheck.audit.cases.collection import Collector
from rnncheck.audit.cases.heads import Policy
from rnncheck.backends.protocol import Implementation, Request
from rnncheck.recurrences.feed import Feed
from rnncheck.recurrences.network import Network
from rnncheck.recurrences.synthetic import RandomInputs
from rnncheck.schema.report import Workload


@dataclass(frozen=True)
class Objects:
    """What only a Python caller can hand over, in place of files and names."""

    weights: Any = None
    inputs: Any = None
    head: Callable[..., Any] | None = None
    backends: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    cells: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Draw:
    network: Network
    inputs: RandomInputs | Feed


@dataclass(frozen=True)
class Census:
    weights_hash: str
    inputs_hash: str
    resets: int
    """Of the first draw, as are the episodes."""
    has_resets: bool
    """Whether any falls after step 0."""
    median_episode: int
    longest_episode: int


@dataclass(frozen=True)
class Case:
    """One cell's share of a workload."""

    record: Workload
    """As it is known before anything has run."""
    draws: tuple[Draw, ...]
    call_steps: int
    """Steps in each call to a backend. The state is carried from call to call."""
    seed: int
    census: Census | None = None
    """A long episode has none."""
    policy: Policy | None = None
    long_episode: "Case | None" = None
    known_stable: bool = False
    """Its weights are drawn so that it cannot be chaotic, and no twin has to show that."""
    collector: Collector = field(default_factory=Collector)

    @property
    def network(self) -> Network:
        """That of the first draw, on which the probes and the checks are made."""
        return self.draws[0].network

    @property
    def has_resets(self) -> bool:
        return self.census is not None and self.census.has_resets

    @property
    def streamed(self) -> bool:
        return self.call_steps < self.record.steps

    @cached_property
    def _first_resets(self) -> Tensor | None:
        return self.draws[0].inputs.window(0, self.call_steps).resets

    def box(self, implementation: Implementation, request: Request) -> BlackBox:
        return BlackBox(implementation, request, self._first_resets, self.call_steps)
