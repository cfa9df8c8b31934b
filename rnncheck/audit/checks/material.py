"""What the checks plant, and float64's answers to it, which all the rows of a case share."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from rnncheck.audit.cases.blackbox import SHORT
from rnncheck.audit.cases.case import Case
from rnncheck.backends.forms.frugal import frugal_loop
from rnncheck.backends.reference import noisy_twin, nudged, reference, run_plainly
from rnncheck.backends.runner import Cotangent, Result
from rnncheck.recurrences.feed import Feed, State, Tensors, along, as_real, cast, is_continuous
from rnncheck.recurrences.network import Network
from rnncheck.recurrences.stack import run_stack
from rnncheck.recurrences.synthetic import RandomInputs

_Kept = TypeVar("_Kept")

_SEED = 0x5EED
_WARM_UP = 32
_QUICK_REGIME = "default"
_ENLARGED = 8
_FRAMES = 1024
"""Of the user's steps, how many the planted ones are picked from."""


@dataclass(eq=False)
class _Keeper:
    _kept: dict[Hashable, Any] = field(default_factory=dict, init=False)

    def keep(self, key: Hashable, make: Callable[[], _Kept]) -> _Kept:
        if key not in self._kept:
            self._kept[key] = make()
        return self._kept[key]


@dataclass(eq=False)
class Planted(_Keeper):
    """One call. Each answer is computed when a row first needs it."""

    network: Network
    feed: Feed
    device: torch.device
    cotangent: Cotangent | None = None

    @cached_property
    def expected(self) -> Result:
        return reference(self.network, self.feed, self.device, self.cotangent)

    def twin(self, unit: float, seed: int = 0) -> Result:
        run = partial(noisy_twin, self.network, self.feed, self.device, unit, self.cotangent, seed)
        return self.keep((unit, seed), run)

    def plain(self, dtype: torch.dtype) -> Result | None:
        """torch's own operators in `dtype`, which show its underflow and saturation. None if they lack it."""

        def run() -> Result | None:
            rollout = partial(run_stack, frugal_loop)
            try:
                return run_plainly(rollout, self.network, self.feed, self.device, self.cotangent, dtype)
            except RuntimeError:
                return None

        return self.keep(dtype, run)

    def jittered(self, size: float) -> "Planted":
        """With the weights and the inputs moved by up to `size`, so that they round afresh."""

        def make() -> Planted:
            generator, constants = torch.Generator().manual_seed(_SEED), self.network.recurrence.constants

            def moved(values: Tensor) -> Tensor:
                return cast(nudged(values, size, generator), torch.float32)

            network = self.network.with_weights(lambda name, w: w if name in constants else moved(w))
            inputs = {name: moved(values) for name, values in self.feed.inputs.items()}
            return Planted(network, replace(self.feed, inputs=inputs), self.device, self.cotangent)

        return self.keep(("jittered", size), make)


@dataclass(eq=False)
class Material(_Keeper):
    """Two unrelated sets of inputs and states that suit a case's network, and owe nothing to its seed."""

    case: Case
    device: torch.device

    @property
    def network(self) -> Network:
        return self.case.network

    def inputs(self, steps: int, which: int = 0) -> Tensors:
        """`which` numbers a set. Those of any other number are unrelated."""
        return self.keep(("inputs", steps, which), lambda: self._new_inputs(steps, which))

    def _new_inputs(self, steps: int, number: int) -> Tensors:
        given = self.case.draws[0].inputs
        if isinstance(given, RandomInputs):
            # Where the inputs hold the decays, only quick ones show in a few steps.
            regime = given.regime and (_QUICK_REGIME if steps <= SHORT else given.regime)
            return replace(given, steps=steps, seed=_SEED, draw=number, regime=regime).window(0, steps).inputs
        # The user's own steps, shuffled: a backend may be calibrated to their range.
        frames = given.window(0, _FRAMES)
        usable = torch.ones(frames.batch, frames.steps) if frames.valid is None else frames.valid.float()
        generator = torch.Generator().manual_seed(_SEED + number)
        picks = torch.multinomial(usable.flatten() + 1e-20, given.batch * steps, True, generator=generator)
        return {name: x.flatten(0, 1)[picks].unflatten(0, (-1, steps)) for name, x in frames.inputs.items()}

    @cached_property
    def initial_state(self) -> State:
        return self.network.initial_state(self.case.record.batch)

    def state(self, which: int = 0) -> State:
        """One that the network reaches by itself, so that it keeps whatever its parts must keep."""

        def reach() -> State:
            feed = Feed(self.inputs(_WARM_UP, 2 + which), self.initial_state)
            return tuple(
                cast(p, torch.float32).cpu() for p in reference(self.network, feed, self.device).state
            )

        return self.keep(("state", which), reach)

    def plant(
        self, key: Hashable, feed: Callable[[], Feed], cotangent: Callable[[], Cotangent] | None = None
    ) -> Planted:
        """`key` must tell this call from every other one that a row may plant."""
        return self.keep(key, lambda: Planted(self.network, feed(), self.device, cotangent and cotangent()))

    def plain_call(self, steps: int, *, carried: bool) -> Planted:
        """With no resets, from the initial state or from one that an earlier call has left."""
        return self.plant(
            ("plain", steps, carried),
            lambda: Feed(self.inputs(steps), self.state() if carried else self.initial_state),
        )

    def altered(self, feed: Feed, kept: Tensor) -> Feed:
        """`feed` with other inputs wherever `kept` [B, T] is false."""
        others = self.inputs(feed.steps, 1)
        return replace(
            feed, inputs={n: torch.where(along(kept, x), x, others[n]) for n, x in feed.inputs.items()}
        )

    @cached_property
    def furthest(self) -> int:
        """How far `towards` may go. Gates, decays and keys have ranges that they must keep to."""
        x, *others = self.inputs(SHORT).values()
        return _ENLARGED if not others and x.is_floating_point() and x.min() < 0 < x.max() else 1

    @cached_property
    def gate_size(self) -> float:
        return self.network.gate_size(self.plain_call(SHORT, carried=False).feed) or 1.0

    def direction(self, steps: int) -> Tensor:
        """A cotangent for the outputs."""
        shape = self.case.record.batch, steps, self.network.output_size
        return self.keep(("direction", steps), lambda: _normal(shape, 0))

    def state_direction(self) -> tuple[Tensor | None, ...]:
        parts = enumerate(self.initial_state, 1)
        return tuple(_normal(as_real(part).shape, n) if is_continuous(part) else None for n, part in parts)


def towards(first: Feed, second: Feed, share: float) -> Feed:
    """That share of the way from one feed to the other. Past 1 it goes beyond."""

    def moved(a: Tensor, b: Tensor) -> Tensor:
        return a + share * (b - a) if is_continuous(a) else a

    inputs = {name: moved(values, second.inputs[name]) for name, values in first.inputs.items()}
    return replace(first, inputs=inputs, state=tuple(map(moved, first.state, second.state)))


def _normal(shape: tuple[int, ...], number: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(_SEED + number))
