"""Throughput: repeated calls after a first one, whose extra time is counted as compiling."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rnncheck.backends.runner import Outcome

# Timing stops at the first of these (calls, milliseconds in all) that is reached.
_ENOUGH = ((50, 0), (5, 200), (3, 600), (2, 2000))

# A first call that is this slow, and no slower than a warm one by this factor, compiled nothing.
_SLOW_MS, _SAME = 200, 1.25


@dataclass(frozen=True)
class Timing:
    samples: list[float]
    first_ms: float
    peak_bytes: int | None

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def compile_s(self) -> float:
        return max(self.first_ms - self.median, 0.0) / 1e3

    def fields(self, prefix: str, row_steps: int) -> dict[str, Any]:
        low, _, high = statistics.quantiles(self.samples, n=4, method="inclusive")
        return {
            f"{prefix}_ms": self.median,
            f"{prefix}_spread": (high - low) / self.median,
            f"{prefix}_steps_per_s": row_steps / self.median * 1e3,
            f"{prefix}_peak_bytes": self.peak_bytes,
        }


def time_calls(call: Callable[[], Outcome], first_ms: float, second: Outcome) -> Timing:
    samples = [second.ms]
    if _SLOW_MS < first_ms <= _SAME * second.ms:
        samples.append(first_ms)
    while not any(len(samples) >= calls and sum(samples) >= ms for calls, ms in _ENOUGH):
        samples.append(call().ms)
    return Timing(samples, first_ms, second.peak_bytes)
