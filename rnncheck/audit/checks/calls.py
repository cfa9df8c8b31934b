"""The calls that checks make, float64's answers to them, and a row's errors on them."""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from rnncheck.audit.blackbox import SHORT, gradient_errors, relative_error, step_errors
from rnncheck.audit.case import Case
from rnncheck.backends.reference import noisy_reference, perturbed_values, reference, run_plainly
from rnncheck.backends.runner import Cotangent, Result
from rnncheck.cells.inputs import LayerInputs, State, Tensors, along, as_real, cast, is_continuous
from rnncheck.cells.network import Network, RandomInputs
from rnncheck.cells.stack import checkpointed_loop, run_stack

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
class CheckCall(_Keeper):
    """One call. Each answer is computed when a row first needs it."""

    network: Network
    feed: LayerInputs
    device: torch.device
    cotangent: Cotangent | None = None

    @cached_property
    def expected(self) -> Result:
        return reference(self.network, self.feed, self.device, self.cotangent)

    def perturbed(self, unit: float, seed: int = 0) -> Result:
        run = partial(noisy_reference, self.network, self.feed, self.device, unit, self.cotangent, seed)
        return self.keep((unit, seed), run)

    def plain(self, dtype: torch.dtype) -> Result | None:
        """torch's own operators in `dtype`, which show its underflow and saturation. None if they lack it."""

        def run() -> Result | None:
            rollout = partial(run_stack, checkpointed_loop)
            try:
                return run_plainly(rollout, self.network, self.feed, self.device, self.cotangent, dtype)
            except RuntimeError:
                return None

        return self.keep(dtype, run)

    def jittered(self, size: float) -> "CheckCall":
        """With the weights and the inputs moved by up to `size`, so that they round afresh."""

        def make() -> CheckCall:
            generator, constants = torch.Generator().manual_seed(_SEED), self.network.recurrence.constants

            def moved(values: Tensor) -> Tensor:
                return cast(perturbed_values(values, size, generator), torch.float32)

            network = self.network.with_weights(lambda name, w: w if name in constants else moved(w))
            inputs = {name: moved(values) for name, values in self.feed.inputs.items()}
            return CheckCall(network, replace(self.feed, inputs=inputs), self.device, self.cotangent)

        return self.keep(("jittered", size), make)


@dataclass(eq=False)
class CheckInputs(_Keeper):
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
            feed = LayerInputs(self.inputs(_WARM_UP, 2 + which), self.initial_state)
            return tuple(
                cast(p, torch.float32).cpu() for p in reference(self.network, feed, self.device).state
            )

        return self.keep(("state", which), reach)

    def plant(
        self, key: Hashable, feed: Callable[[], LayerInputs], cotangent: Callable[[], Cotangent] | None = None
    ) -> CheckCall:
        """`key` must tell this call from every other one that a row may plant."""
        return self.keep(key, lambda: CheckCall(self.network, feed(), self.device, cotangent and cotangent()))

    def plain_call(self, steps: int, *, carried: bool) -> CheckCall:
        """With no resets, from the initial state or from one that an earlier call has left."""
        return self.plant(
            ("plain", steps, carried),
            lambda: LayerInputs(self.inputs(steps), self.state() if carried else self.initial_state),
        )

    def altered(self, feed: LayerInputs, kept: Tensor) -> LayerInputs:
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


def towards(first: LayerInputs, second: LayerInputs, share: float) -> LayerInputs:
    """That share of the way from one feed to the other. Past 1 it goes beyond."""

    def moved(a: Tensor, b: Tensor) -> Tensor:
        return a + share * (b - a) if is_continuous(a) else a

    inputs = {name: moved(values, second.inputs[name]) for name, values in first.inputs.items()}
    return replace(first, inputs=inputs, state=tuple(map(moved, first.state, second.state)))


def _normal(shape: tuple[int, ...], number: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(_SEED + number))


MARGIN = 10
"""How many times its share of rounding an error against float64 may be."""
TOO_MUCH = 0.5
"""Where rounding alone may cause this much, nothing can be told from it."""
GROSS = 0.05
"""Past the first steps, a smaller error against float64 is always called drift."""


class CannotTell(Exception):
    """A result is far off, but only where rounding alone could put it there."""


@dataclass(frozen=True)
class Deviation:
    index: int
    error: float
    allowed: float

    def __str__(self) -> str:
        size = f"off by {self.error:.1e}" if math.isfinite(self.error) else "not finite"
        return f"{size}, where rounding allows {self.allowed:.1e}"


def first_deviation(errors: Tensor, allowed: Tensor | float, too_much: float = TOO_MUCH) -> Deviation | None:
    allowed = torch.as_tensor(allowed, dtype=torch.float64).expand(errors.shape)
    over = (~(errors <= allowed) & (allowed < too_much)).nonzero()
    return Deviation(at := int(over[0]), float(errors[at]), float(allowed[at])) if len(over) else None


def so_far(errors: Tensor) -> Tensor:
    """By step, the largest error up to it."""
    return errors.nan_to_num(math.inf, math.inf).cummax(0).values


def overall(errors: Tensor) -> Tensor:
    return so_far(errors)[-1].expand(errors.shape)


def output_errors(call: CheckCall, result: Result) -> Tensor:
    """By step."""
    return step_errors(call.feed.judged(result.y), call.feed.judged(call.expected.y))


def final_errors(feed: LayerInputs, found: State, expected: State) -> Tensor:
    """By part, without the rows that end in padding."""
    whole = slice(None) if feed.valid is None else feed.valid[:, -1].cpu()
    errors = [relative_error(a[:, whole], b[:, whole]) for a, b in zip(found, expected, strict=True)]
    return torch.tensor(errors, dtype=torch.float64)


def leaf_errors(call: CheckCall, found: Mapping[str, Tensor]) -> dict[str, float]:
    """By gradient. That of an input counts at its worst step."""
    expected = call.expected.grads
    errors = gradient_errors(found, expected)
    for name in call.feed.inputs.keys() & errors.keys():
        if expected[name].any() and not math.isnan(errors[name]):
            errors[name] = max(errors[name], float(step_errors(found[name], expected[name]).max()))
    return errors
