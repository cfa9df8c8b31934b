"""A row's backend as something to experiment on, and the sizes of differences in its results."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from rnncheck.backends.protocol import Implementation, Request
from rnncheck.backends.runner import Cotangent, Result, Runner
from rnncheck.cells.inputs import LayerInputs, State, Stored, Tensors, as_real
from rnncheck.cells.network import Network
from rnncheck.cells.stack import Rollout
from rnncheck.errors import is_raised_on_purpose, summary
from rnncheck.formats.modes import EAGER, IEEE

_NO_GRADIENT = 1e-12
"""A true gradient this far below the largest is float64's own rounding of a zero."""


def ratio(part: float, whole: float) -> float:
    """The quotient part / whole, which is 0 where both are."""
    return part / whole if whole else 0.0 if part == 0 else math.inf


def wide(values: Tensor) -> Tensor:
    return as_real(values).double()


def _norms(found: Tensor, expected: Tensor) -> Tensor:
    """The norms of the difference and of `expected`, in one tensor, since each read from a GPU waits."""
    expected = wide(expected)
    return torch.stack([(wide(found).to(expected) - expected).norm(), expected.norm()])


def relative_error(found: Tensor, expected: Tensor) -> float:
    return ratio(*_norms(found, expected).tolist())


def relative_to_usual(squared_errors: Tensor, squared_sizes: Tensor) -> Tensor:
    """The relative errors of a whole's parts. A part that is near zero is held to their usual size."""
    scale = torch.maximum(squared_sizes, squared_sizes.mean()).clamp(min=torch.finfo(torch.float64).tiny)
    return (squared_errors / scale).sqrt()


def _errors_summed_over(axes: tuple[int, ...], found: Tensor, expected: Tensor) -> Tensor:
    expected = wide(expected).reshape(*expected.shape[:2], -1)
    difference = wide(found).to(expected).reshape(expected.shape) - expected
    return relative_to_usual(difference.square().sum(axes), expected.square().sum(axes)).cpu()


# Each takes values [B, T, ...].
step_errors = partial(_errors_summed_over, (0, 2))
place_errors = partial(_errors_summed_over, (2,))
unit_errors = partial(_errors_summed_over, (0, 1))


def gradient_errors(found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> dict[str, float]:
    """The relative error of each gradient. One that is zero in truth is held to the largest one's size."""
    if not expected:
        return {}
    norms = torch.stack([_norms(found[name], grad) for name, grad in expected.items()]).tolist()
    largest = max(size for _, size in norms)
    return {
        name: ratio(difference, largest if size <= _NO_GRADIENT * largest else size)
        for name, (difference, size) in zip(expected, norms, strict=True)
    }


def worst(errors: Mapping[str, float]) -> tuple[str, float]:
    """The name and the size of the largest error. NaN counts as the largest."""
    return max(errors.items(), key=lambda item: math.inf if math.isnan(item[1]) else item[1])


def worst_gradient(found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> tuple[str, float]:
    return worst(gradient_errors(found, expected))


SHORT = 8
"""The number of steps in which rounding has no time to build up."""


@dataclass(frozen=True)
class BlackBox:
    """A row's backend, to be called on any network and feed.

    Libraries choose kernels by a call's shape, so an experiment must have the shape that it speaks for.
    The recurrent product has B rows, in a call of any length. The input product has B·T, and cuBLAS may
    take TF32 for many rows and not for few.
    """

    implementation: Implementation
    request: Request
    resets: Tensor | None
    """The resets of the rollout's first call."""
    steps: int
    """The length of that call."""
    _last: list[Network] = field(default_factory=list, init=False, compare=False)

    def runner(self, network: Network, feed: LayerInputs) -> Runner:
        # Our own code leaves its weights alone, so its calls can share one copy.
        if not self.implementation.third_party:
            if not self._last or self._last[0] is not network:
                self._last[:] = network, network.placed(self.request.device, self.implementation.dtype)
            network = self._last[1]
        return Runner(self.implementation, self.request, network, feed)

    def run(self, network: Network, feed: LayerInputs, cotangent: Cotangent | None = None) -> Result:
        try:
            return self.runner(network, feed).run(cotangent)
        except Exception as error:
            if self.implementation.third_party:  # A kernel's refusal of a shape often does not name it.
                error.add_note(f"(in a call with B={feed.batch} and T={feed.steps})")
            if self.is_users and isinstance(error, NotImplementedError) and not is_raised_on_purpose(error):
                raise RuntimeError(summary(error)) from error
            raise

    def in_float64(self, rollout: Rollout) -> "BlackBox":
        """A box for the same calls, in which `rollout` runs in float64 in place of the backend."""
        request = replace(self.request, mode=IEEE, projection=IEEE, execution=EAGER, state_dtype=None)
        return replace(self, implementation=Implementation(rollout, dtype=torch.float64), request=request)

    @property
    def takes_state(self) -> bool:
        return not self.implementation.no_initial_state

    @property
    def gives_state(self) -> bool:
        return not self.implementation.no_final_state

    @property
    def is_users(self) -> bool:
        """Whether the backend is a user's function, or a linear kernel of which nothing is known."""
        implementation = self.implementation
        return implementation.is_function or (implementation.is_opaque and self.request.recurrence.is_linear)

    @property
    def is_our_step_loop(self) -> bool:
        """Whether it is a step loop of ours, whose steps depend only on their inputs and their state."""
        implementation = self.implementation
        return implementation.stepwise and not (implementation.third_party or self.request.state_dtype)

    @property
    def short_steps(self) -> int:
        return min(self.steps, SHORT)

    @property
    def whole_steps(self) -> int:
        """The length at which the input product is the rollout's. On a CPU, any length will do."""
        return self.steps if self.request.on_gpu else self.short_steps

    def like_the_rollout(self, inputs: Tensors, state: State) -> LayerInputs:
        """A feed that is packed as the rollout is, and has no reset at step 0."""
        feed, resets = LayerInputs(inputs, state), None
        if self.resets is not None and feed.steps == self.steps:
            resets = self.resets.index_fill(1, self.resets.new_zeros(1, dtype=torch.long), False)
        elif self.request.has_resets:
            resets = torch.zeros(feed.batch, feed.steps, dtype=torch.bool)
            resets[::2, feed.steps // 2] = feed.steps > 1
        return LayerInputs(inputs, state, resets)

    def outputs(self, network: Network, inputs: Tensors, state: State) -> Tensor:
        return self.run(network, self.like_the_rollout(inputs, state)).y

    def first_step(self, network: Network, now: Tensors, state: State, steps: int) -> Tensor:
        """The output [B, features], in float64 on the CPU, of a step that opens a call of `steps`."""
        moved = {name: values.to(self.request.device).unsqueeze(1) for name, values in now.items()}
        repeated = {name: values.expand(-1, steps, *values.shape[2:]) for name, values in moved.items()}
        return self.outputs(network, repeated, state)[:, 0].to("cpu", torch.float64)

    def first_steps(self, network: Network, starts: list[LayerInputs], steps: int) -> list[Tensor]:
        """The result of `first_step` for each of these feeds of one step.

        In a step loop of ours, a step is the same wherever it stands, and a long call is slow. So there they
        share one call, in which resets put their states in.
        """
        if not self.is_our_step_loop or steps <= max(len(starts), SHORT):
            nows = [{name: values[:, 0] for name, values in feed.inputs.items()} for feed in starts]
            return [
                self.first_step(network, now, feed.state, steps)
                for now, feed in zip(nows, starts, strict=True)
            ]
        first, device = starts[0], self.request.device
        start_at = torch.arange(steps) % len(starts)
        inputs = {
            name: torch.cat([feed.inputs[name] for feed in starts], 1).to(device)[:, start_at]
            for name in first.inputs
        }
        states = tuple(torch.cat(parts, 1) for parts in zip(*(feed.state for feed in starts), strict=True))
        entries = start_at * first.batch + torch.arange(first.batch)[:, None]
        resets = torch.ones(first.batch, steps, dtype=torch.bool)
        y = self.run(network, LayerInputs(inputs, first.state, resets, Stored(states, entries))).y
        return list(y[:, : len(starts)].to("cpu", torch.float64).unbind(1))
