"""Drift against float64 and its trend, summed a segment at a time so that memory stays flat."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from rnncheck.audit.blackbox import ratio, relative_to_usual, wide
from rnncheck.audit.case import ages
from rnncheck.cells.inputs import LayerInputs, Tensors
from rnncheck.schema.figures import DriftFigures, LongEpisodeFigures, Trend

GROWING = 1.25
"""The ratio of late to early error past which it grows. A random walk gives 2, and level drift 1."""

_MIN_STEPS = 32
_SETTLED = 16
"""The age up to which the state is still filling, in any network."""
_RISEN, _LEVEL = 1.5, 0.85


@dataclass(frozen=True)
class Curve:
    """The error and the gain in windows that end at `steps`, each twice as long as the last."""

    steps: list[int]
    errors: list[float]
    gains: list[float]

    @property
    def growth(self) -> float | None:
        if self.steps[-1] < _MIN_STEPS or math.isnan(self.errors[-1] + self.errors[-3]):
            return None
        return ratio(self.errors[-1], self.errors[-3])

    @property
    def trend(self) -> Trend | None:
        return None if self.growth is None else "growing" if self.growth > GROWING else "flat"

    @property
    def levels_off_at(self) -> int | None:
        if self.trend != "flat":
            return None
        points = list(zip(self.steps, self.errors, strict=True))
        early, late = [error for step, error in points if step <= _SETTLED][-1], self.errors[-1]
        if not late > _RISEN * early:
            return None
        return next(step for step, error in points if step > _SETTLED and error >= _LEVEL * late)


# Student's t at 97.5%, by degrees of freedom.
_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)

# The sums that are kept, along the last axis: e², r², e·r, e and the number of values.
_EE, _RR, _ER, _E, _N = range(5)

_EARLY = range(9, 17)
"""The steps against which the long episode's growth is taken."""
_RARE = 0.01
"""The fraction of the steps that must reach an age, for it to be compared with the others."""


def student_t(freedom: int) -> float:
    return _T[freedom - 1] if freedom <= len(_T) else 1.96 + 2.37 / freedom + 3.1 / freedom**2


def ratio_interval(parts: Tensor, wholes: Tensor) -> float:
    """Half the 95% interval of Σparts / Σwholes over independent samples, by the delta method."""
    count, whole = len(parts), float(wholes.sum())
    residual = float((parts - ratio(float(parts.sum()), whole) * wholes).square().sum())
    return student_t(count - 1) * ratio(math.sqrt(residual * count / (count - 1)), whole)


def _error_and_gain(sums: Tensor) -> tuple[float, float]:
    ee, rr, er, _, count = sums.tolist()
    return (math.sqrt(ratio(ee, rr)), ratio(er, rr)) if count else (math.nan, math.nan)


def _curve(ends: list[int], windows: Tensor) -> Curve:
    errors, gains = zip(*map(_error_and_gain, windows), strict=True)
    return Curve(ends, list(errors), list(gains))


class Drift:
    """The sums of a rollout's errors by row, by step and by age, from which its figures follow."""

    def __init__(self, draws: int, batch: int, steps: int) -> None:
        self.ends = sorted({-(-steps >> halvings) for halvings in range(steps.bit_length() + 1)})
        self.by_row = torch.zeros(draws, batch, 5, dtype=torch.float64)
        self.by_step, self.by_age = torch.zeros(2, len(self.ends), 5, dtype=torch.float64)
        self.early = torch.zeros(5, dtype=torch.float64)
        self.final: dict[str, Tensor] = {}  # By state part: e² and r².
        self.age, self.oldest = torch.zeros(batch, dtype=torch.long), 1

    def add(self, draw: int, start: int, feed: LayerInputs, found: Tensor, expected: Tensor) -> Tensor:
        """Adds a segment, and returns the relative error [B, T] of each row at each step."""
        r = feed.judged(expected)
        e = feed.judged(found.to(r) - r)
        count = feed.judged(r.new_full((*r.shape[:2], 1), r.shape[2]))
        sums = torch.stack([part.sum(-1) for part in (e * e, r * r, e * r, e, count)], -1).cpu()
        self.by_row[draw] += sums.sum(1)

        ends, steps = torch.tensor(self.ends), torch.arange(start + 1, start + feed.steps + 1)
        self.by_step.index_add_(0, torch.bucketize(steps, ends), sums.sum(0))
        self.early += sums[:, (steps >= _EARLY.start) & (steps < _EARLY.stop)].sum((0, 1))
        age = ages(feed, self.age if start else torch.zeros_like(self.age))
        self.by_age.index_add_(0, torch.bucketize(age.flatten(), ends), sums.flatten(0, 1))
        self.age, self.oldest = age[:, -1], max(self.oldest, int((age * (sums[..., _N] > 0)).max()))
        return relative_to_usual(sums[..., _EE], sums[..., _RR])

    def add_final(self, feed: LayerInputs, found: Tensors, expected: Tensors) -> None:
        """The final state by part. Rows that end in padding have none to judge."""
        whole = torch.ones(feed.batch, dtype=torch.bool) if feed.valid is None else feed.valid[:, -1].cpu()
        for name, truth in expected.items() if whole.any() else ():
            y, r = (wide(part).cpu()[:, whole] for part in (found[name], truth))
            self.final[name] = self.final.get(name, 0) + torch.stack(
                [(y - r).square().sum(), r.square().sum()]
            )

    def _by_age(self) -> Curve:
        counts = self.by_age[:, _N]
        common = [n for n, count in enumerate(counts) if count >= _RARE * counts.sum()]
        kept = max(common, default=0) + 1
        return _curve([min(end, self.oldest) for end in self.ends[:kept]], self.by_age[:kept])

    def figures(self, interval_over: str) -> DriftFigures:
        total = self.by_row.sum((0, 1))
        rel_error, gain = _error_and_gain(total)
        count = float(total[_N])
        rms = math.sqrt(float(total[_RR]) / count)
        rows = self.by_row.flatten(0, 1)
        rows = rows[rows[:, _RR] > 0]
        by_step, by_age = _curve(self.ends, self.by_step), self._by_age()
        figures = DriftFigures(
            rel_error=rel_error,
            gain=gain,
            mean_error=ratio(float(total[_E]) / count, rms),
            worst_row_error=float((rows[:, _EE] / rows[:, _RR]).max().sqrt()) if len(rows) else rel_error,
            final_errors={name: math.sqrt(ratio(*sums.tolist())) for name, sums in self.final.items()},
            curve_steps=by_step.steps,
            curve_rel_error=list(by_step.errors),
            curve_gain=list(by_step.gains),
            age_steps=by_age.steps,
            age_rel_error=list(by_age.errors),
            age_gain=list(by_age.gains),
            growth=by_age.growth,
            trend=by_age.trend,
            levels_off_at=by_age.levels_off_at,
        )
        # Rows share one rounding of the weights, so they are independent only given those weights.
        samples = self.by_row.sum(1) if interval_over == "weights" else rows
        if interval_over != "none" and len(samples) > 1:
            figures.rel_error_ci = ratio(ratio_interval(samples[:, _EE], samples[:, _RR]), 2 * rel_error)
            figures.gain_ci = ratio_interval(samples[:, _ER], samples[:, _RR])
            figures.mean_error_ci = ratio(ratio_interval(samples[:, _E], samples[:, _N]), rms)
        return figures

    def of_long_episode(self) -> LongEpisodeFigures:
        curve = _curve(self.ends, self.by_step)
        has_early_steps = self.ends[-1] >= 2 * _EARLY[-1]
        return LongEpisodeFigures(
            long_rel_error=curve.errors[-1],
            long_gain=curve.gains[-1],
            long_growth=ratio(curve.errors[-1], _error_and_gain(self.early)[0]) if has_early_steps else None,
            long_trend=curve.trend,
            long_levels_off_at=curve.levels_off_at,
            long_curve_steps=curve.steps,
            long_curve_rel_error=list(curve.errors),
            long_curve_gain=list(curve.gains),
        )
