"""Running a backend along a case's reference, and summing its errors on the way."""

import math
from collections.abc import Callable, Iterator
from typing import Protocol

import torch
from torch import Tensor

from rnncheck.audit.blackbox import BlackBox, gradient_errors, worst
from rnncheck.audit.case import Case
from rnncheck.audit.checks.rollout import FlaggedSegments
from rnncheck.audit.drift import Drift
from rnncheck.audit.linear import HeadErrors
from rnncheck.audit.policy import SteppingGap
from rnncheck.audit.reference import ReferenceSegment
from rnncheck.audit.streaming import Streaming
from rnncheck.audit.timing import RERUNS, Repeats, moves_the_error
from rnncheck.backends.protocol import Unsupported
from rnncheck.backends.runner import Cotangent, Result
from rnncheck.cells.inputs import State
from rnncheck.cells.network import Network
from rnncheck.errors import summary
from rnncheck.metrics import held_figures
from rnncheck.schema.figures import GradientFigures, RepeatFigures, Section
from rnncheck.schema.row import RowStatus


class Tally(Protocol):
    """A sum that is taken while the rollout runs, for figures that only some rows have."""

    def add(self, segment: ReferenceSegment, result: Result) -> None: ...

    def figures(self) -> Section: ...


Tallies = tuple[Callable[[BlackBox, Case], Tally], ...]
TALLIES: Tallies = (SteppingGap.of, Streaming, HeadErrors)


def failure(error: BaseException) -> RowStatus:
    """The status of a row whose backend raised."""
    if isinstance(error, Unsupported):
        return RowStatus(status="unsupported", reason=str(error))
    return RowStatus(
        status="unsupported" if isinstance(error, NotImplementedError) else "error", reason=summary(error)
    )


def _step_weights(network: Network) -> set[str]:
    """The names, in the network's module, of the weights of the products inside a step."""
    placed = network.placed(torch.device("cpu"))
    assert placed.module is not None
    weights = [
        layer.params[name]
        for layer in placed.layers
        for product, name in layer.recurrence.product_weights.items()
        if product in layer.recurrence.step_products
    ]
    return {name for name, value in placed.module.named_parameters() if any(value is w for w in weights)}


def gradient_figures(found: Result, segment: ReferenceSegment) -> GradientFigures:
    errors = gradient_errors(found.grads, segment.expected.grads)
    name, error = worst(errors)
    recurrent = {name: errors[name] for name in _step_weights(segment.network)}
    return GradientFigures(
        grad_rel_error=error, worst_grad=name, grad_hh_error=worst(recurrent)[1] if recurrent else None
    )


class DriftAccumulator:
    """A backend's errors, summed over a case's segments in their order."""

    def __init__(self, box: BlackBox, case: Case, tallies: Tallies = ()) -> None:
        self.tallies = [make(box, case) for make in tallies]
        self.box, self.case, record = box, case, case.record
        self.drift = Drift(record.draws, record.batch, record.steps)
        self.gradients = GradientFigures()
        self.carried: State | None = None
        self.error: BaseException | None = None
        """What the backend raised. That costs this row alone."""

    def take(self, segment: ReferenceSegment) -> None:
        if self.error is not None:
            return
        # On a GPU, backward has a thread of its own, which Ctrl-C cannot reach while a kernel is tuned.
        with torch.autograd.set_multithreading_enabled(not self.box.implementation.slow_start):
            try:
                self.run(segment)
            except (Exception, SystemExit) as error:
                self.error = error.with_traceback(None)

    def cotangent(self, segment: ReferenceSegment) -> Cotangent | None:
        return None if self.box.implementation.no_gradients else segment.cotangent

    def run(self, segment: ReferenceSegment) -> tuple[Result, Tensor]:
        """The backend's result, and its relative error [B, T] at each place."""
        feed, expected = segment.feed_after(self.carried), segment.expected
        found = self.box.run(segment.network, feed, self.cotangent(segment))
        self.carried = tuple(part.clone() for part in found.state)
        judged = feed.decoded() if self.box.request.state_dtype else feed
        errors = self.drift.add(segment.draw, segment.start, judged, found.y, expected.y)
        if segment.last:
            names = [part.name for part in segment.network.recurrence.state]
            self.drift.add_final(feed, *(dict(zip(names, r.state, strict=True)) for r in (found, expected)))
        if found.grads:
            self.gradients = gradient_figures(found, segment)
        for tally in self.tallies:
            tally.add(segment, found)
        return found, errors

    def sections(self) -> Iterator[Section]:
        yield self.drift.figures(self.case.record.interval_over)
        yield self.gradients
        yield from (tally.figures() for tally in self.tallies)


class RowAccumulator(DriftAccumulator):
    """A row's errors, with its repeats and reruns, and the segments for the checks to replay."""

    def __init__(self, box: BlackBox, untimed: BlackBox, case: Case) -> None:
        """`untimed` is the same row implemented anew, for experiments whose time does not count."""
        super().__init__(box, case, TALLIES)
        self.untimed = untimed
        self.flagged = FlaggedSegments()
        self.reruns: list[DriftAccumulator] = []
        self.output_dtype: str | None = None
        self.repeats: Repeats | None = None
        """None for an emulated row."""

    def run(self, segment: ReferenceSegment) -> tuple[Result, Tensor]:
        if self.repeats is None and not self.box.implementation.emulated:
            self.repeats = Repeats(self.box, self.untimed, segment, self.cotangent(segment))
        if segment.cotangent is not None and (why := self.box.implementation.no_gradients):
            self.gradients = GradientFigures(reasons={"grad_rel_error": why})
        found, errors = super().run(segment)
        self.flagged.watch(segment, found, errors)
        self.output_dtype = self.output_dtype or str(found.y.dtype).removeprefix("torch.")
        if self.repeats is not None:
            self.repeats.watch(segment, found)
            if segment.sensitivity.dynamics != "stable":  # No baseline judges its errors.
                self.reruns = []
            elif segment is self.repeats.first and self._is_random(self.repeats, errors):
                self.reruns = [DriftAccumulator(self.box, self.case) for _ in range(RERUNS)]
        for rerun in self.reruns:
            rerun.run(segment)
        return found, errors

    def sections(self) -> Iterator[Section]:
        if self.repeats is not None:
            yield self.repeats.noise
            yield self._rerun_figures()
        yield from super().sections()

    def _is_random(self, repeats: Repeats, errors: Tensor) -> bool:
        """`errors` are those of the first segment, at each place."""
        passes = [
            (repeats.noise.repeat_noise, float(errors.square().mean().sqrt())),
            (repeats.noise.grad_repeat_noise, self.gradients.grad_rel_error),
        ]
        amplification = repeats.first.sensitivity.amplification
        return any(moves_the_error(noise, error, amplification) for noise, error in passes)

    def _rerun_figures(self) -> RepeatFigures:
        reruns: dict[str, list[float | None]] = {}
        for run in self.reruns:
            for name, value in held_figures(run.drift.figures("none"), run.gradients).items():
                reruns.setdefault(name, []).append(value)
        return RepeatFigures(reruns=reruns)

    def not_finite(self) -> str | None:
        """The first thing whose error is NaN or infinite, in any run."""
        errors = []
        for run in (self, *self.reruns):
            drift, gradients = run.drift.figures("none"), run.gradients
            errors += [
                ("the outputs", drift.rel_error),
                *((f"the final {part}", error) for part, error in drift.final_errors.items()),
                (f"the gradient of {gradients.worst_grad}", gradients.grad_rel_error),
            ]
        return next((what for what, error in errors if not math.isfinite(error or 0.0)), None)
