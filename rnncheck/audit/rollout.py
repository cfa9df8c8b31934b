"""Running a backend along a case's reference, and summing its errors on the way."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from rnncheck.audit.blackbox import BlackBox, gradient_errors, ratio, relative_error, worst
from rnncheck.audit.case import Case
from rnncheck.audit.checks.rollout import FlaggedSegments
from rnncheck.audit.drift import Drift
from rnncheck.audit.linear import HeadErrors
from rnncheck.audit.plan import Entry
from rnncheck.audit.policy import SteppingGap
from rnncheck.audit.reference import ReferenceSegment
from rnncheck.audit.timing import RERUNS, Repeats, moves_the_error
from rnncheck.backends.cpu import frame_by_frame
from rnncheck.backends.protocol import Implementation, Unsupported
from rnncheck.backends.reference import reference
from rnncheck.backends.runner import Cotangent, Result
from rnncheck.cells.custom.flips import Flips
from rnncheck.cells.inputs import State
from rnncheck.cells.network import Network
from rnncheck.errors import summary
from rnncheck.metrics import held_figures
from rnncheck.schema.figures import DeployedFigures, DriftFigures, GradientFigures, RepeatFigures, Section
from rnncheck.schema.row import RowStatus, Status

_FAR_WORSE = 2


class Tally(Protocol):
    """A sum that is taken while the rollout runs, for figures that only some rows have."""

    def add(self, segment: ReferenceSegment, result: Result) -> None: ...

    def figures(self) -> Section: ...


class Streaming:
    """An int8 row's errors when it is fed frame by frame.

    A call's inputs have one scale, so a runtime that gets one step in each call rounds them otherwise.
    """

    def __init__(self, box: BlackBox, case: Case) -> None:
        rollout = partial(frame_by_frame, box.implementation.rollout)
        self.box, self.case = replace(box, implementation=replace(box.implementation, rollout=rollout)), case
        self.drift = Drift(case.record.draws, case.record.batch, case.record.steps)
        self.carried: State | None = None
        self.squared_gap = self.squared_size = 0.0

    def add(self, segment: ReferenceSegment, result: Result) -> None:
        """`result` is what the row gave for this segment in one call."""
        if segment.network.bidirectional:
            return
        feed, expected = segment.feed_after(self.carried), segment.expected.y
        found = self.box.run(segment.network, feed)
        self.carried = found.state
        self.drift.add(segment.draw, segment.start, feed, found.y, expected)
        self.squared_gap += float(feed.judged(found.y.double() - result.y).square().sum())
        self.squared_size += float(feed.judged(expected).square().sum())

    def figures(self) -> DeployedFigures:
        if self.carried is None:
            return DeployedFigures(reasons={"stream_rel_error": "a bidirectional RNN cannot be streamed"})
        drift = self.drift.figures("none")
        return DeployedFigures(
            stream_rel_error=drift.rel_error,
            stream_gain=drift.gain,
            stream_gap=math.sqrt(ratio(self.squared_gap, self.squared_size)),
            stream_trend=drift.trend,
            stream_growth=drift.growth,
            stream_curve_rel_error=drift.curve_rel_error,
            whole_call_steps=self.case.call_steps,
        )


Watch = Callable[[ReferenceSegment, Result, Tensor], None]
"""A function that is shown each segment, with the result and its errors [B, T]."""


def failure(error: BaseException) -> RowStatus:
    """The status of a row whose backend raised."""
    if isinstance(error, Unsupported):
        return RowStatus(status="unsupported", reason=str(error))
    shapes = [note for note in getattr(error, "__notes__", ()) if note.startswith("(in a call with")]
    status: Status = "unsupported" if isinstance(error, NotImplementedError) else "error"
    return RowStatus(status=status, reason=" ".join([summary(error), *shapes[-1:]]))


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

    def __init__(
        self, box: BlackBox, case: Case, tallies: Sequence[Tally] = (), watch: Watch | None = None
    ) -> None:
        self.box, self.case, self.tallies, self.watch = box, case, tallies, watch
        self.drift = Drift(case.record.draws, case.record.batch, case.record.steps)
        self.gradients = GradientFigures()
        self.flips = Flips()
        self.carried: State | None = None
        self.error: BaseException | None = None
        """The exception that the backend raised, which costs this row alone."""

    def take(self, segment: ReferenceSegment) -> None:
        """As `run`, but an exception is kept in `error`, and ends the rollout."""
        if self.error is not None:
            return
        try:
            self.run(segment)
        except (Exception, SystemExit) as error:
            self.error = error.with_traceback(None)

    def cotangent(self, segment: ReferenceSegment) -> Cotangent | None:
        return None if self.box.implementation.no_gradients else segment.cotangent

    def run(self, segment: ReferenceSegment) -> tuple[Result, Tensor]:
        """The backend's result, and its relative error [B, T] at each place."""
        if (why := self.box.implementation.no_final_state) and segment.start:
            raise Unsupported(f"the rollout takes several calls, and {why}")
        found = self.box.run(segment.network, segment.feed_after(self.carried), self.cotangent(segment))
        errors = self.add(*self._without_flips(segment, self._or_its_inference(segment, found)))
        self.carried = tuple(part.clone() for part in found.state)
        return found, errors

    def _or_its_inference(self, segment: ReferenceSegment, found: Result) -> Result:
        """`found`, with the outputs and state of a call without gradients if those are far worse.

        A user's backend may have another path for inference, which only later draws would take.
        """
        if not (found.grads and self.box.is_users and self.case.record.draws == 1):
            return found
        found = replace(found, y=found.y.clone(), state=tuple(part.clone() for part in found.state))
        inference = self.box.run(segment.network, segment.feed_after(self.carried))
        judged = segment.feed.judged
        usual, other = (relative_error(judged(r.y), judged(segment.expected.y)) for r in (found, inference))
        is_alike = other <= _FAR_WORSE * usual or not math.isfinite(usual)
        return found if is_alike else replace(found, y=inference.y, state=inference.state)

    def _without_flips(self, segment: ReferenceSegment, found: Result) -> tuple[ReferenceSegment, Result]:
        """Both, with the steps after a flipped choice neither judged nor differentiated."""
        network, resumed = segment.network, segment.feed.starting_from(segment.state)
        judged = self.flips.left_out(network, resumed, found, segment.expected, goes_on=segment.start > 0)
        if judged is resumed:
            return segment, found
        segment = replace(segment, feed=replace(segment.feed, valid=judged.valid))
        if (whole := self.cotangent(segment)) is None or whole.y is None:
            return segment, found
        cotangent = Cotangent(judged.judged(whole.y))
        expected = reference(network, resumed, resumed.x.device, cotangent)
        found = self.box.run(network, segment.feed_after(self.carried), cotangent)
        return replace(segment, expected=expected, cotangent=cotangent), found

    def add(self, segment: ReferenceSegment, found: Result) -> Tensor:
        """Adds a result to the sums, and returns its relative error [B, T] at each place."""
        feed, expected = segment.feed, segment.expected
        judged = feed.decoded() if self.box.request.state_dtype else feed
        errors = self.drift.add(segment.draw, segment.start, judged, found.y, expected.y)
        if segment.last and not self.box.implementation.no_final_state:
            names = [part.name for part in segment.network.recurrence.state]
            self.drift.add_final(feed, *(dict(zip(names, r.state, strict=True)) for r in (found, expected)))
        if found.grads:
            self.gradients = gradient_figures(found, segment)
        for tally in self.tallies:
            tally.add(segment, found)
        if self.watch:
            self.watch(segment, found, errors)
        return errors

    def sections(self) -> Iterator[Section]:
        yield self.drift.figures(self.case.record.interval_over)
        yield self.gradients
        yield from (tally.figures() for tally in self.tallies)


class RowAccumulator(DriftAccumulator):
    """A row's errors, with its repeats, its reruns, its long episode and the segments for the checks."""

    def __init__(self, entry: Entry, implementation: Implementation, case: Case, *, timed: bool) -> None:
        self.entry, self.flagged = entry, FlaggedSegments()
        self.untimed = entry.untimed_box(case)
        """The same row implemented anew, for experiments whose time does not count."""
        # A step loop that knows that it is not timed has a quicker way to the same bits.
        box = case.box(implementation, entry.request) if timed else entry.untimed_box(case)
        tallies: list[Tally] = [SteppingGap.of(box, case), HeadErrors(case.network)]
        tallies += [Streaming(box, case)] if box.request.mode.is_quantised else []
        super().__init__(box, case, tallies, self.flagged.watch)
        long, watch = case.long_episode, self.flagged.watch_long_episode
        self.long_episode = DriftAccumulator(entry.untimed_box(long), long, watch=watch) if long else None
        self.reruns: list[DriftAccumulator] = []
        self.output_dtype: str | None = None
        self.repeats: Repeats | None = None
        """The repeated calls. An emulated row has none."""

    def run(self, segment: ReferenceSegment) -> tuple[Result, Tensor]:
        if self.repeats is None and not self.box.implementation.emulated:
            self.repeats = Repeats(self.box, self.untimed, segment, self.cotangent(segment))
        if segment.cotangent is not None and (why := self.box.implementation.no_gradients):
            self.gradients = GradientFigures(reasons={"grad_rel_error": why})
        found, errors = super().run(segment)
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
        if self.flips.count:
            yield DriftFigures(flips=self.flips.count, flipped_steps=self.flips.fraction_left_out)
        if doubt := self.flips.doubt:
            yield Section(reasons={"wrong": doubt})
        if self.repeats is not None:
            yield self.repeats.noise
            yield self._rerun_figures()
        yield from super().sections()

    def _is_random(self, repeats: Repeats, errors: Tensor) -> bool:
        """Whether the row's errors differ between runs. `errors` are those of the first segment."""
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
