"""Repeated calls, which give a row's throughput and the noise between its runs."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace

from rnncheck.audit.blackbox import BlackBox, relative_error, worst_gradient
from rnncheck.audit.reference import ReferenceSegment
from rnncheck.backends.runner import Cotangent, Result, Runner
from rnncheck.schema.figures import RepeatFigures, Throughput

QUICK = ((50, 0), (5, 50), (3, 400), (2, 800), (1, 2000))
"""The (calls, milliseconds in all) at the first of which timing stops. A gate cannot judge one sample."""
THOROUGH = ((100, 0), (9, 500), (5, 2000))
"""The same, where speed is gated."""

Effort = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Timing:
    """The milliseconds of some calls, and the last one's peak of memory."""

    samples: tuple[float, ...] = ()
    peak_bytes: int | None = None

    def with_sample(self, call: Result) -> "Timing":
        return Timing((*self.samples, call.ms), call.peak_bytes)

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    def suffices(self, effort: Effort) -> bool:
        return any(len(self.samples) >= calls and sum(self.samples) >= ms for calls, ms in effort)

    @property
    def spread(self) -> float | None:
        if len(self.samples) < 2:
            return None
        low, _, high = statistics.quantiles(self.samples, n=4, method="inclusive")
        return (high - low) / self.median


def throughput(forward: Timing, train: Timing | None, batch: int, steps: int, compile_s: float) -> Throughput:
    return Throughput(
        timed_steps=steps,
        compile_s=compile_s,
        forward_ms=forward.median,
        forward_spread=forward.spread,
        forward_steps_per_s=batch * steps / forward.median * 1e3,
        forward_peak_bytes=forward.peak_bytes,
        train_ms=train.median if train else None,
        train_spread=train.spread if train else None,
        train_steps_per_s=batch * steps / train.median * 1e3 if train else None,
        train_peak_bytes=train.peak_bytes if train else None,
    )


def topped_up(warm: Timing, call: Callable[[], Result], effort: Effort) -> Timing:
    """`warm`, with as many more calls as `effort` asks for."""
    while not warm.suffices(effort):
        warm = warm.with_sample(call())
    return warm


_WARM_UP_STEPS = 32
RERUNS = 4
"""The further rollouts of a row whose errors differ between runs. Where one sensitive step makes most of an
error, two runs can be ten times apart, so a baseline needs to see the spread."""
_FP32_NOISE = 1e-6
"""The difference between two runs that fp32 sums in another order can make."""
_FRACTION_OF_THE_ERROR = 1 / 8


def moves_the_error(noise: float | None, error: float | None, amplification: float) -> bool:
    """Whether the next run's error may be much larger or smaller, if two runs are `noise` apart.

    A sensitive network's errors lie along one direction, where two runs can be close by chance.
    """
    return (noise or 0.0) * max(amplification, 1.0) > max(
        _FP32_NOISE, _FRACTION_OF_THE_ERROR * (error or 0.0)
    )


def _again(first: Result, runner: Runner, cotangent: Cotangent | None) -> tuple[RepeatFigures, Result]:
    # A backend may hand out the same buffer on every call.
    y, grads = first.y.clone(), {name: grad.clone() for name, grad in first.grads.items()}
    second = runner.run(cotangent)
    grad_noise = worst_gradient(second.grads, grads)[1] if grads else None
    return RepeatFigures(repeat_noise=relative_error(second.y, y), grad_repeat_noise=grad_noise), second


class Repeats:
    """The times of a rollout's calls, and the further calls on its first segment that timing needs.

    A step loop takes seconds for a call, and its steps are the same at any length. So a few steps warm it
    up and show its noise, and every call of the rollout is a sample of its time. Anything else may compile
    for the whole call, so its first call of each kind is the warm-up.
    """

    def __init__(
        self, box: BlackBox, untimed: BlackBox, first: ReferenceSegment, cotangent: Cotangent | None
    ) -> None:
        """`untimed` is the same row for calls whose time does not count."""
        self.box, self.first, self.cotangent = box, first, cotangent
        self.noise = RepeatFigures()
        self.warm = {False: Timing(), True: Timing()}  # By whether the call had a backward pass.
        self.cold: dict[bool, float] = {}
        self.start_up_ms = 0.0
        if box.implementation.stepwise:
            quicker = replace(untimed, request=box.request) if box.is_our_step_loop else box
            runner = quicker.runner(first.network, first.feed.window(0, _WARM_UP_STEPS))
            short = cotangent and cotangent.first(_WARM_UP_STEPS)
            cold = runner.run(short)
            self.noise, second = _again(cold, runner, short)
            self.start_up_ms = max(cold.ms - second.ms, 0.0)

    def _runner(self) -> Runner:
        return self.box.runner(self.first.network, self.first.feed)

    def _sample(self, result: Result) -> None:
        train = bool(result.grads)
        self.warm[train] = self.warm[train].with_sample(result)

    def watch(self, segment: ReferenceSegment, result: Result) -> None:
        if self.box.implementation.stepwise:
            if not segment.start:
                self._sample(result)
            return
        self.cold.setdefault(bool(result.grads), result.ms)
        if segment is self.first:
            self.noise, second = _again(result, self._runner(), self.cotangent)
            self._sample(second)

    def timed(self, effort: Effort) -> Throughput:
        feed, cotangent = self.first.feed, self.cotangent
        runner, cold = self._runner(), dict(self.cold)
        if not self.box.implementation.stepwise and False not in cold:
            cold[False] = runner.run().ms
        calls = {False: runner.run} | ({} if cotangent is None else {True: lambda: runner.run(cotangent)})
        timings = {train: topped_up(self.warm[train], call, effort) for train, call in calls.items()}
        beyond_warm = sum(max(cold.get(train, 0.0) - timing.median, 0.0) for train, timing in timings.items())
        compile_s = (self.start_up_ms + beyond_warm) / 1e3
        return throughput(timings[False], timings.get(True), feed.batch, feed.steps, compile_s)
