"""Throughput: the median of warm calls, and what the first call took beyond that."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

from rnncheck.backends.runner import Result
from rnncheck.config.model import Gate
from rnncheck.schema.throughput import Throughput

# Timing stops at the first of these (calls, milliseconds in all) that is reached.
QUICK = ((50, 0), (5, 50), (3, 400), (2, 800), (1, 2000))
"""A gate cannot judge a saved time that has one sample, so fewer calls would change its verdicts."""
THOROUGH = ((100, 0), (9, 500), (5, 2000))
"""For when speed is gated."""

Effort = tuple[tuple[int, int], ...]


def effort_for(gate: Gate) -> Effort:
    return THOROUGH if gate.judges_speed else QUICK


@dataclass(frozen=True)
class Timing:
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
