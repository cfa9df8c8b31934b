"""One backend on one case's stretches."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from rnncheck.audit.cases.blackbox import BlackBox
from rnncheck.audit.cases.case import Case
from rnncheck.audit.cases.reference import Stretch
from rnncheck.audit.checks.suspects import Suspects
from rnncheck.audit.differences import gradient_errors, worst
from rnncheck.audit.metrics.drift import Drift
from rnncheck.audit.metrics.repeats import RERUNS, Repeats, moves_the_error
from rnncheck.audit.metrics.timing import Effort
from rnncheck.audit.rows.extras import TALLIES
from rnncheck.backends.protocol import Unsupported
from rnncheck.backends.runner import Cotangent, Result
from rnncheck.errors import summary
from rnncheck.recurrences.feed import State
from rnncheck.recurrences.network import Network
from rnncheck.schema.drift import GradientFigures, RepeatFigures
from rnncheck.schema.row import Standing, error_figures
from rnncheck.schema.throughput import Throughput


def failure(error: BaseException) -> Standing:
    """The standing of a row whose backend raised."""
    if isinstance(error, Unsupported):
        return Standing(status="unsupported", reason=str(error))
    return Standing(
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


def gradient_figures(found: Result, stretch: Stretch) -> GradientFigures:
    errors = gradient_errors(found.grads, stretch.expected.grads)
    name, error = worst(errors)
    recurrent = {name: errors[name] for name in _step_weights(stretch.network)}
    return GradientFigures(
        grad_rel_error=error, worst_grad=name, grad_hh_error=worst(recurrent)[1] if recurrent else None
    )


@dataclass
class Follower:
    """Runs a backend along a case's stretches, which must come in order, and sums its drift."""

    box: BlackBox
    case: Case

    def __post_init__(self) -> None:
        record = self.case.record
        self.drift = Drift(record.draws, record.batch, record.steps)
        self.gradients = GradientFigures()
        self.carried: State | None = None
        self.error: BaseException | None = None
        """What the backend raised. That costs this row alone."""

    @contextmanager
    def _keeping_errors(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            self.error = error.with_traceback(None)

    def take(self, stretch: Stretch) -> None:
        if self.error is None:
            with self._keeping_errors():
                self._take(stretch)

    def _take(self, stretch: Stretch) -> None:
        self._run(stretch, None)

    def _run(self, stretch: Stretch, cotangent: Cotangent | None) -> tuple[Result, Tensor]:
        """The backend's result, and its relative error at each place."""
        feed, expected = stretch.feed_after(self.carried), stretch.expected
        found = self.box.run(stretch.network, feed, cotangent)
        self.carried = tuple(part.clone() for part in found.state)
        errors = self.drift.add(stretch.draw, stretch.start, feed, found.y, expected.y)
        if stretch.last:
            names = [part.name for part in stretch.network.recurrence.state]
            self.drift.add_final(feed, *(dict(zip(names, r.state, strict=True)) for r in (found, expected)))
        if found.grads:
            self.gradients = gradient_figures(found, stretch)
        return found, errors


@dataclass
class Measurement(Follower):
    """Also takes the gradients, the repeats and reruns, the tallies, and what the checks should look into."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.suspects = Suspects()
        self.tallies = [make(self.box, self.case) for make in TALLIES]
        self.reruns: list[Follower] = []
        self.output_dtype: str | None = None
        self.repeats: Repeats | None = None
        self.throughput = Throughput()

    def _cotangent(self, stretch: Stretch) -> Cotangent | None:
        return None if self.box.implementation.no_gradients else stretch.cotangent

    def _warm_up(self, first: Stretch) -> None:
        if self.repeats is None and not self.box.implementation.emulated:
            self.repeats = Repeats(self.box, first, self._cotangent(first))

    def warm_up(self, first: Stretch) -> None:
        """Ahead of the first `take`, which would do it too."""
        with self._keeping_errors():
            self._warm_up(first)

    def time(self, stretches: Iterator[Stretch], effort: Effort) -> None:
        """Takes as many of `stretches` as serve for timing, and makes the calls that it lacks then."""
        for stretch in stretches:
            self.take(stretch)
            if self.repeats is None or not self.repeats.wants_more_draws(effort):
                break
        if self.repeats is not None and self.error is None:
            with self._keeping_errors():
                self.throughput = self.repeats.timed(effort)

    def _take(self, stretch: Stretch) -> None:
        self._warm_up(stretch)
        cotangent = self._cotangent(stretch)
        if stretch.cotangent is not None and (why := self.box.implementation.no_gradients):
            self.gradients = GradientFigures(reasons={"grad_rel_error": why})
        found, errors = self._run(stretch, cotangent)
        self.suspects.watch(stretch, found, errors)
        for tally in self.tallies:
            tally.add(stretch, found)
        self.output_dtype = self.output_dtype or str(found.y.dtype).removeprefix("torch.")
        if self.repeats is not None:
            self.repeats.watch(stretch, found)
            if stretch.sensitivity.dynamics != "stable":  # No baseline judges its errors.
                self.reruns = []
            elif stretch is self.repeats.first and self._is_random(self.repeats, errors):
                self.reruns = [Follower(self.box, self.case) for _ in range(RERUNS)]
        for rerun in self.reruns:
            rerun._run(stretch, cotangent)

    def _is_random(self, repeats: Repeats, errors: Tensor) -> bool:
        """`errors` are those of the first stretch, at each place."""
        passes = [
            (repeats.noise.repeat_noise, float(errors.square().mean().sqrt())),
            (repeats.noise.grad_repeat_noise, self.gradients.grad_rel_error),
        ]
        amplification = repeats.first.sensitivity.amplification
        return any(moves_the_error(noise, error, amplification) for noise, error in passes)

    def rerun_figures(self) -> RepeatFigures:
        reruns: dict[str, list[float | None]] = {}
        for run in self.reruns:
            for name, value in error_figures(run.drift.figures("none"), run.gradients).items():
                if value is not None:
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
