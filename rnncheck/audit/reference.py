"""The float64 answer to a case, and how sensitive the case is to rounding."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from rnncheck.audit.blackbox import SHORT, step_errors
from rnncheck.audit.case import Case
from rnncheck.backends.reference import perturbed_reference, reference
from rnncheck.backends.runner import Cotangent, Result
from rnncheck.cells.custom.flips import Flips
from rnncheck.cells.inputs import LayerInputs, State
from rnncheck.cells.network import Network, draw_cotangent
from rnncheck.config.model import SIZES
from rnncheck.schema.row import Dynamics

FP32_UNIT, TF32_UNIT = 2.0**-24, 2.0**-11

CHAOS = 1000
"""The amplification that turns one TF32 rounding into an error as large as the outputs."""

PARTED = 0.1
"""The error at which a rollout has left the reference for another path."""
_SATURATING = 100
_LARGEST_GRADIENT = 1e12


@dataclass(frozen=True)
class Sensitivity:
    """A case's sensitivity to rounding, as its reference and the perturbed ones show it up to some step."""

    finite: bool = True
    silent: bool = True
    """Whether every output is zero, so that no relative error exists."""
    amplification: float = 0.0
    horizon: int | None = None
    exploded: bool = False
    """Whether the true gradients are so large that a rollout which has left the reference may overflow."""

    @property
    def dynamics(self) -> Dynamics | None:
        if self.silent or not self.finite:
            return None
        return "stable" if self.horizon is None else "chaotic"

    def with_outputs(self, expected: Tensor) -> "Sensitivity":
        finite = self.finite and bool(expected.isfinite().all())
        return replace(self, finite=finite, silent=self.silent and not expected.any())

    def with_perturbed(self, start: int, unit: float, expected: Tensor, perturbed: Tensor) -> "Sensitivity":
        if not (self.finite and perturbed.isfinite().all()):
            return replace(self, finite=False)
        errors, horizon = step_errors(perturbed, expected), self.horizon
        if len(parted := (errors > min(CHAOS * unit, PARTED)).nonzero()):
            step = start + int(parted[0]) + 1
            horizon = min(horizon or step, step)
        return replace(
            self, amplification=max(self.amplification, float(errors.max()) / unit), horizon=horizon
        )

    def with_gradients(self, expected: Result) -> "Sensitivity":
        tame = all(bool(grad.abs().max() < _LARGEST_GRADIENT) for grad in expected.grads.values())
        return replace(self, exploded=self.dynamics == "chaotic" and not tame)


@dataclass(frozen=True)
class ReferenceSegment:
    """The part of a draw that a backend gets in one call, on the audit's device, with float64's answer."""

    draw: int
    start: int
    last: bool
    network: Network
    feed: LayerInputs
    """The inputs, with the state from before step 0 of the draw."""
    state: State | None
    """The reference's state before this segment, unless it is a draw's first."""
    expected: Result
    cotangent: Cotangent | None
    """The direction of the gradients, which are audited on the first draw."""
    stepped: Tensor | None
    """The collector's outputs, on the first draw of a network that can be stepped."""
    sensitivity: Sensitivity
    """The case's sensitivity, up to the end of this segment."""

    def feed_after(self, carried: State | None) -> LayerInputs:
        """The feed for a backend whose last call ended in `carried`."""
        return self.feed.starting_from(carried if self.start else None)


def _perturbation_units(case: Case, network: Network, feed: LayerInputs) -> tuple[float, ...]:
    if case.known_stable:
        return ()
    # Saturated gates ignore an fp32 rounding, and are flipped by a TF32 one.
    size = network.gate_size(feed)
    return (FP32_UNIT,) if size is not None and size <= _SATURATING else (FP32_UNIT, TF32_UNIT)


def _collected(case: Case, network: Network, feed: LayerInputs, device: torch.device) -> Result:
    """The result of the case's collector, which takes one step at a time."""
    try:
        return case.collector.run(network, feed, device)
    except Exception:
        reference(network, feed, device)  # If the inputs are to blame, this fails too, and says so.
        raise


def _in_pieces(
    run: Callable[..., Result], network: Network, feed: LayerInputs, device: torch.device
) -> Result:
    """The forward pass `run`, in calls short enough that its float64 gates take little memory."""
    size = feed.steps if network.bidirectional else SIZES[device.type]["steps"]
    pieces = [run(network, feed.window(0, size), device)]
    for start in range(size, feed.steps, size):
        pieces.append(run(network, feed.window(start, start + size).starting_from(pieces[-1].state), device))
    return Result(torch.cat([piece.y for piece in pieces], 1), pieces[-1].state) if pieces[1:] else pieces[0]


def segments(
    case: Case, device: torch.device, *, grad: bool, stepped: bool = True
) -> Iterator[ReferenceSegment]:
    """The reference, a call at a time. Nothing is kept between the calls but the states."""
    sensitivity = Sensitivity()
    for index, draw in enumerate(case.draws):
        network, steps = draw.network, draw.inputs.steps
        perturbed_states: dict[float, State | None] = dict.fromkeys(
            _perturbation_units(case, network, draw.inputs.window(0, SHORT))
        )
        flips = {unit: Flips() for unit in perturbed_states}
        state = stepped_state = None
        for start in range(0, steps, case.call_steps):
            feed = draw.inputs.window(start, start + case.call_steps).copy(device)
            cotangent = collected = None
            with ThreadPoolExecutor(1) as pool:  # Drawing takes as long as stepping, and needs no lock.
                shape = (feed.batch, feed.steps, network.output_size)
                drawing = pool.submit(draw_cotangent, shape, case.seed) if grad and not index else None
                if stepped and not index and not network.bidirectional:
                    result = _collected(case, network, feed.starting_from(stepped_state), device)
                    collected, stepped_state = result.y, result.state
            if drawing is not None:
                cotangent, drawing = Cotangent(feed.judged(drawing.result().to(device))), None
            resumed = feed.starting_from(state)
            if cotangent is None:
                expected = _in_pieces(reference, network, resumed, device)
            else:
                expected = reference(network, resumed, device, cotangent)
            outputs = feed.judged(expected.y)
            sensitivity = sensitivity.with_outputs(outputs)
            for unit, perturbed_state in perturbed_states.items():
                run = partial(perturbed_reference, unit=unit)
                perturbed = _in_pieces(run, network, feed.starting_from(perturbed_state), device)
                perturbed_states[unit] = perturbed.state
                judged = flips[unit].left_out(network, resumed, perturbed, expected, goes_on=start > 0).judged
                sensitivity = sensitivity.with_perturbed(start, unit, judged(outputs), judged(perturbed.y))
            if cotangent is not None and (sensitivity := sensitivity.with_gradients(expected)).exploded:
                cotangent = None
            last = start + feed.steps == steps
            yield ReferenceSegment(
                index, start, last, network, feed, state, expected, cotangent, collected, sensitivity
            )
            state = expected.state


class Reference:
    """A case's segments, for any number of passes. Those of a streamed case are computed anew in each."""

    def __init__(
        self, case: Case, device: torch.device, *, grad: bool = False, is_long: bool = False
    ) -> None:
        self.case, self.is_long, self.sensitivity = case, is_long, Sensitivity()
        self._segments = partial(segments, case, device, grad=grad, stepped=not is_long)
        self._kept = None if case.streamed else list(self._computed())

    def _computed(self) -> Iterator[ReferenceSegment]:
        for segment in self._segments():
            self.sensitivity = segment.sensitivity
            yield segment
            if not segment.last:  # Each replayed loop leaves a pool of memory that nothing else can use.
                torch.cuda.empty_cache()

    def gives(self, figure: str) -> bool:
        """Whether this figure is measured against it: a rollout's, or a long episode's."""
        return self.is_long == figure.startswith("long_")

    def __iter__(self) -> Iterator[ReferenceSegment]:
        return self._computed() if self._kept is None else iter(self._kept)
