"""The calls that checks make, float64's answers to them, and a backend's errors on them."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from rnncheck.audit.blackbox import SHORT, gradient_errors, place_errors, relative_error, step_errors
from rnncheck.audit.case import Case
from rnncheck.audit.reference import ReferenceSegment
from rnncheck.backends.reference import noisy_reference, perturbed_values, reference, run_plainly
from rnncheck.backends.runner import Cotangent, Result
from rnncheck.cells.inputs import LayerInputs, State, Tensors, along, as_real, cast, is_continuous
from rnncheck.cells.network import Network, RandomInputs
from rnncheck.cells.protocol import PLAIN
from rnncheck.cells.stack import checkpointed_loop, run_stack

GROSS = 0.05
"""The error below which, past the first steps, a check always sees drift and no fault."""

_SEED = 0x5EED
_WARM_UP_STEPS = 32
_QUICK_REGIME = "default"
_LARGEST_SCALE = 8
_SAMPLED_STEPS = 1024
"""How many of the user's own steps the checks' inputs are picked from."""

_Kept = TypeVar("_Kept")


@dataclass(eq=False)
class _Cache:
    _kept: dict[Hashable, Any] = field(default_factory=dict, init=False)

    def keep(self, key: Hashable, make: Callable[[], _Kept]) -> _Kept:
        """The value under `key`, made on first use."""
        if key not in self._kept:
            self._kept[key] = make()
        return self._kept[key]


@dataclass(eq=False)
class CheckCall(_Cache):
    """A call that a check makes, with the reference's answers. Each is computed once, when first needed."""

    network: Network
    feed: LayerInputs
    device: torch.device
    cotangent: Cotangent | None = None

    @classmethod
    def of(cls, segment: ReferenceSegment, cotangent: Cotangent | None = None) -> "CheckCall":
        """A segment of the rollout as a call from the reference's state, whose answer is known already."""
        feed = segment.feed.starting_from(segment.state)
        call = cls(segment.network, feed, feed.x.device, cotangent)
        call.expected = segment.expected
        return call

    def variant(
        self, key: Hashable, feed: LayerInputs | None = None, cotangent: Cotangent | None = None
    ) -> "CheckCall":
        """This call with another feed or a loss. All rows share it, so `key` must tell it from any other."""
        return self.keep(key, lambda: CheckCall(self.network, feed or self.feed, self.device, cotangent))

    @cached_property
    def expected(self) -> Result:
        return reference(self.network, self.feed, self.device, self.cotangent)

    def perturbed(self, unit: float, seed: int = 0) -> Result:
        """The float64 result with its weights, inputs and states each moved by a rounding of `unit`."""
        run = partial(noisy_reference, self.network, self.feed, self.device, unit, self.cotangent, seed)
        return self.keep((unit, seed), run)

    def plain(self, dtype: torch.dtype) -> Result | None:
        """The result of torch's own operators in `dtype`, with its underflow. None if they lack `dtype`."""

        def run() -> Result | None:
            rollout = partial(run_stack, checkpointed_loop)
            try:
                return run_plainly(rollout, self.network, self.feed, self.device, self.cotangent, dtype)
            except RuntimeError:
                return None

        return self.keep(dtype, run)

    @cached_property
    def chunked(self) -> Result | None:
        """The result of the cell's chunked form in fp32, if it has one."""
        if (form := self.network.recurrence.forms().get("chunk")) is None:
            return None
        rollout = partial(run_stack, partial(form, products=PLAIN))
        return run_plainly(rollout, self.network, self.feed, self.device, self.cotangent)

    def jittered(self, size: float) -> "CheckCall":
        """This call with its weights and inputs moved by up to `size`, so that they round afresh."""

        def make() -> CheckCall:
            generator, constants = torch.Generator().manual_seed(_SEED), self.network.recurrence.constants

            def moved(values: Tensor) -> Tensor:
                return cast(perturbed_values(values, size, generator), torch.float32)

            network = self.network.with_weights(lambda name, w: w if name in constants else moved(w))
            inputs = {name: moved(values) for name, values in self.feed.inputs.items()}
            return CheckCall(network, replace(self.feed, inputs=inputs), self.device, self.cotangent)

        return self.keep(("jittered", size), make)

    def step_errors(self, result: Result) -> Tensor:
        """The relative error of the outputs at each step."""
        return step_errors(self.feed.judged(result.y), self.feed.judged(self.expected.y))

    def place_errors(self, result: Result) -> Tensor:
        """The relative error [B, T] of the outputs in each row at each step."""
        return place_errors(self.feed.judged(result.y), self.feed.judged(self.expected.y))

    def final_errors(self, result: Result) -> Tensor:
        """The relative error of each part of the final state."""
        return final_errors(self.feed, result.state, self.expected.state)

    def gradient_errors(self, found: Tensors) -> dict[str, float]:
        """The relative error of each gradient. An input's counts at its worst step."""
        expected = self.expected.grads
        errors = gradient_errors(found, expected)
        for name in self.feed.inputs.keys() & errors.keys():
            if expected[name].any() and not math.isnan(errors[name]):
                errors[name] = max(errors[name], float(step_errors(found[name], expected[name]).max()))
        return errors


@dataclass(eq=False)
class CheckInputs(_Cache):
    """The inputs, states and calls that a case's rows share. They suit its network and ignore its seed."""

    case: Case
    device: torch.device

    @property
    def network(self) -> Network:
        return self.case.network

    def inputs(self, steps: int, which: int = 0) -> Tensors:
        """A set of inputs. Sets with different values of `which` are unrelated."""
        return self.keep(("inputs", steps, which), lambda: self._new_inputs(steps, which))

    def _new_inputs(self, steps: int, number: int) -> Tensors:
        given = self.case.draws[0].inputs
        if isinstance(given, RandomInputs):
            # Where the inputs hold the decays, only quick ones show in a few steps.
            regime = given.regime and (_QUICK_REGIME if steps <= SHORT else given.regime)
            return replace(given, steps=steps, seed=_SEED, draw=number, regime=regime).window(0, steps).inputs
        # The user's own steps, shuffled: a backend may be calibrated to their range.
        frames = given.window(0, _SAMPLED_STEPS)
        usable = torch.ones(frames.batch, frames.steps) if frames.valid is None else frames.valid.float()
        generator = torch.Generator().manual_seed(_SEED + number)
        picks = torch.multinomial(usable.flatten() + 1e-20, given.batch * steps, True, generator=generator)
        return {name: x.flatten(0, 1)[picks].unflatten(0, (-1, steps)) for name, x in frames.inputs.items()}

    @cached_property
    def initial_state(self) -> State:
        return self.network.initial_state(self.case.record.batch)

    def state(self, which: int = 0) -> State:
        """A state that the network reaches by itself, and so a valid one."""

        def reach() -> State:
            feed = LayerInputs(self.inputs(_WARM_UP_STEPS, 2 + which), self.initial_state)
            final = reference(self.network, feed, self.device).state
            return tuple(cast(part, torch.float32).cpu() for part in final)

        return self.keep(("state", which), reach)

    def plain_call(self, steps: int, *, carried: bool) -> CheckCall:
        """A call with no resets, from the initial state or from one that an earlier call has left."""
        feed = LayerInputs(self.inputs(steps), self.state() if carried else self.initial_state)
        return self.keep(("plain", steps, carried), lambda: CheckCall(self.network, feed, self.device))

    def altered(self, feed: LayerInputs, kept: Tensor) -> LayerInputs:
        """`feed` with other inputs wherever `kept` [B, T] is false."""
        others = self.inputs(feed.steps, 1)
        return replace(
            feed, inputs={n: torch.where(along(kept, x), x, others[n]) for n, x in feed.inputs.items()}
        )

    @cached_property
    def largest_scale(self) -> int:
        """How far `interpolate` may go. Gates, decays and keys must stay within their ranges."""
        x, *others = self.inputs(SHORT).values()
        return _LARGEST_SCALE if not others and x.is_floating_point() and x.min() < 0 < x.max() else 1

    @cached_property
    def gate_size(self) -> float:
        return self.network.gate_size(self.plain_call(SHORT, carried=False).feed) or 1.0

    def output_cotangent(self, steps: int) -> Tensor:
        shape = self.case.record.batch, steps, self.network.output_size
        return self.keep(("cotangent", steps), lambda: _normal(shape, 0))

    def state_cotangent(self) -> tuple[Tensor | None, ...]:
        parts = enumerate(self.initial_state, 1)
        return tuple(_normal(as_real(part).shape, n) if is_continuous(part) else None for n, part in parts)


def interpolate(first: LayerInputs, second: LayerInputs, weight: float) -> LayerInputs:
    """The inputs and state at `weight` of the way from `first` to `second`. Past 1 it extrapolates."""

    def moved(a: Tensor, b: Tensor) -> Tensor:
        return a + weight * (b - a) if is_continuous(a) else a

    inputs = {name: moved(values, second.inputs[name]) for name, values in first.inputs.items()}
    return replace(first, inputs=inputs, state=tuple(map(moved, first.state, second.state)))


def _normal(shape: tuple[int, ...], number: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(_SEED + number))


def final_errors(feed: LayerInputs, found: State, expected: State) -> Tensor:
    """The relative error of each part of the final state, without the rows that end in padding."""
    whole = slice(None) if feed.valid is None else feed.valid[:, -1].cpu()
    errors = [relative_error(a[:, whole], b[:, whole]) for a, b in zip(found, expected, strict=True)]
    return torch.tensor(errors, dtype=torch.float64)
