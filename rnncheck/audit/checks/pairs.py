"""Comparing two calls of one backend, which shows a dependence far below the error against float64."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from rnncheck.audit.blackbox import SHORT, place_errors, worst_gradient
from rnncheck.audit.checks.calls import CheckCall, interpolate
from rnncheck.audit.checks.tolerance import (
    MARGIN,
    TOO_MUCH,
    CannotTell,
    Deviation,
    Tolerance,
    first_deviation,
    worst_so_far,
)
from rnncheck.audit.reference import TF32_UNIT
from rnncheck.cells.inputs import LayerInputs

_PAIR_MARGIN = 6
"""The margin between two calls. It is less than against float64, since they share most of their rounding."""
_NARROW, _UNMISTAKABLE = 2, 5
"""Multiples of the allowance. Random rounding can reach the first by chance, and only a fault the second."""
_WORST_PLACE = 2
"""The noise of the worst row at a step, over that of all the outputs."""
_ENOUGH_TO_CORRELATE, _OPPOSED = 32, -0.7
"""The fewest values to take a cosine from, and the cosine below which a point lies between two others."""
_FIRST_STEPS = 2
_ON_THE_WAY = (0.5, 0.4)
"""The points tried between two calls. With few values, noise can land in between once, but seldom twice."""


@dataclass(frozen=True)
class Dependence:
    """What other inputs at some places did to the outputs."""

    deviation: Deviation | None
    """The change beyond rounding in the outputs that must stay as they were."""
    shows: bool
    """Whether the remaining outputs changed, without which the experiment tells nothing."""
    same_bits: bool
    """Whether the outputs that must stay kept every bit."""


@dataclass(frozen=True)
class Pair:
    """A check's call, to be compared with another call of the same backend."""

    tolerance: Tolerance
    call: CheckCall

    def _noise_and_unit(self) -> tuple[float, float]:
        """The row's noise in calls that start as this one does, and the rounding unit that it amounts to."""
        tolerance, feed = self.tolerance, self.call.feed
        carried = feed.resets is None and feed.state is tolerance.check_inputs.state()
        noises = tolerance.noises[-1:] if carried else tolerance.noises
        units = [
            max(each.unit_of(each.size), min(each.unit_of(each.error), tolerance.set_unit)) for each in noises
        ]
        return max(each.size for each in noises), max(units)

    def deviation(
        self, first: Tensor, second: Tensor, same: Tensor | bool = True, *, reshaped: bool = False
    ) -> Deviation | None:
        """The first step at which two outputs differ, of the places [B, T] where they must be the `same`.

        Calls of other shapes may get other kernels, and so are allowed what rounding to TF32 would cause.
        """
        tolerance, call = self.tolerance, self.call
        judged = first.isfinite().all(-1).cpu() & same
        by_place = torch.where(judged, place_errors(second, first.nan_to_num()), 0.0)
        gaps = by_place.nan_to_num(math.inf, math.inf).amax(0)
        least = max(MARGIN * TF32_UNIT, 2 * tolerance.set_unit) if reshaped else TF32_UNIT
        if not (gaps > least).any():
            return None
        noise, unit = self._noise_and_unit()
        perturbed_runs = tolerance.perturbed_runs(call, max(unit, tolerance.unit) if reshaped else unit)
        rounding = torch.cat([place_errors(each.y, call.expected.y) for each in perturbed_runs]).amax(0)
        allowed = least + _PAIR_MARGIN * worst_so_far(call, rounding).clamp(min=_WORST_PLACE * noise)
        if allowed[gaps > least].min() < TOO_MUCH:
            return first_deviation(gaps, allowed)
        if deviation := first_deviation(gaps, _UNMISTAKABLE * allowed, _UNMISTAKABLE):
            return deviation
        raise CannotTell

    def dependence(self, found: Tensor, other: LayerInputs, same: Tensor) -> Dependence:
        """How the outputs where `same` [B, T] depend on what `other` changes."""
        second = self.tolerance.run(self.call, other).y
        shows = bool((place_errors(second, found)[~same] > MARGIN * TF32_UNIT).any())
        same_bits = found[same].equal(second[same])
        deviation = self.deviation(found, second, same)
        if deviation and deviation.error < _NARROW * deviation.allowed:  # A leak shows in two more calls too.
            third, fourth = (self.tolerance.run(self.call, feed).y for feed in (self.call.feed, other))
            deviation = self.deviation(third, fourth, same)
        if deviation is None and not self.call.network.bidirectional and not same_bits:
            # A leak that is lost in rounding shows when what leaks is made larger.
            for scale in sorted({1, self.tolerance.check_inputs.largest_scale}):
                deviation = deviation or self._follows(found, other, same, scale)
            deviation = deviation or self._looks_ahead(found, other, same)
        return Dependence(deviation, shows, same_bits)

    def _looks_ahead(self, found: Tensor, other: LayerInputs, same: Tensor) -> Deviation | None:
        """A small dependence on the next steps, where `same` is the start of a short call.

        That moves the last of those steps in every row, each time alike. Noise and a shared scale would
        move the first steps too.
        """
        tolerance, call, step = self.tolerance, self.call, int(same[0].sum()) - 1
        is_the_start = bool(same[:, : step + 1].all()) and not same[:, step + 1 :].any()
        if not is_the_start or call.feed.steps > SHORT or found[:, 0].numel() < _ENOUGH_TO_CORRELATE:
            return None
        larger = interpolate(call.feed, other, tolerance.check_inputs.largest_scale)
        far = tolerance.run(call, larger).y
        gaps, allowed = place_errors(far, found), TF32_UNIT + tolerance.set_unit
        if step < _FIRST_STEPS or gaps[:, :_FIRST_STEPS].any() or not gaps[:, step].min() > allowed:
            return None
        repeats = tolerance.run(call).y.equal(found) and tolerance.run(call, larger).y.equal(far)
        return Deviation(step, float(gaps[:, step].max()), allowed) if repeats else None

    def _follows(self, found: Tensor, other: LayerInputs, same: Tensor, scale: float) -> Deviation | None:
        """A small leak, told from noise at the first step that differs.

        Of three calls along a line, the middle one's outputs lie between the others' under a leak. Under
        noise they lie anywhere, unless a dynamic scale moves so little that it changes no rounding.
        """
        tolerance, call = self.tolerance, self.call
        far_call = CheckCall(call.network, interpolate(call.feed, other, scale), call.device)
        far = tolerance.run(far_call).y
        gaps = torch.where(same, place_errors(far, found), 0.0)
        if not len(differing := (gaps.amax(0) > TF32_UNIT).nonzero()):
            return None
        step = int(differing[0])
        rows = gaps[:, step] > 0
        gap = float(gaps[rows, step].square().mean().sqrt())
        # The error of int8 sums that saturate follows a dynamic scale as smoothly as a leak would.
        rounding = [
            float(place_errors(in_int8.y, each.expected.y)[:, step].max())
            for each in (call, far_call)
            for in_int8 in tolerance.int8_references(each)
        ]
        allowed = TF32_UNIT + self._noise_and_unit()[0] + 2 * max([tolerance.unusual_noise, *rounding])
        if not gap > allowed or int(rows.sum()) * found.shape[-1] < _ENOUGH_TO_CORRELATE:
            return None

        def lands_between(part: float) -> bool:
            middle = tolerance.run(call, interpolate(call.feed, other, scale * part)).y
            back, on = ((y.double() - middle)[rows.to(y.device), step].flatten() for y in (found, far))
            return bool(torch.cosine_similarity(back, on, 0) < _OPPOSED)

        return Deviation(step, gap, allowed) if all(map(lands_between, _ON_THE_WAY)) else None

    def leak(self, leaked: float, *, shares_scales: bool) -> Deviation | None:
        """The deviation of a gradient that should be zero, and is the fraction `leaked` of the whole.

        Some can flow through a scale that a tensor's values share, and a long call may amplify that freely.
        """
        tolerance, call = self.tolerance, self.call
        if shares_scales and call.feed.steps > SHORT:
            return None
        rounding = worst_gradient(call.perturbed(tolerance.unit).grads, call.expected.grads)[1]
        allowed = MARGIN * max(rounding, self._noise_and_unit()[0]) if shares_scales else 2 * rounding
        return first_deviation(torch.tensor([leaked]), TF32_UNIT + allowed)
