"""How far rounding alone can move one row's results from float64's.

The allowance has a floor, which settles nearly every check. Only past it is the row's own noise measured,
and carried through the planted call by float64 twins that are rounded as coarsely.
"""

import math
from collections.abc import Callable, Iterator
from functools import cached_property

import torch
from torch import Tensor

from rnncheck.audit.cases.blackbox import SHORT, BlackBox
from rnncheck.audit.cases.reference import TF32_UNIT
from rnncheck.audit.checks import noise
from rnncheck.audit.checks.excess import (
    GROSS,
    MARGIN,
    TOO_MUCH,
    CannotTell,
    Excess,
    final_errors,
    first_excess,
    leaf_errors,
    output_errors,
    overall,
    so_far,
)
from rnncheck.audit.checks.int8_twin import int8_twins
from rnncheck.audit.checks.material import Material, Planted
from rnncheck.backends.runner import Result
from rnncheck.recurrences.feed import Feed

_TWIN_ROWS, _MOST_TWINS = 16, 6
_GRADIENT_MARGIN, _GRADIENT_TOO_MUCH = 6, 0.8
"""A gradient's rounding is taken at the worst leaf and step already, and a missing one is off by 1."""
_NOISE_OF_8_BITS, _MARGIN_OF_8_BITS = 0.02, 5
"""Past this noise the usual margin would leave nothing to tell, even in a few steps."""
_FAULTY = 10
"""From a carried state, an error this many times that from a fresh one is no rounding."""

Measure = Callable[[Result], Tensor]
"""A result's errors."""
Spread = Callable[[Tensor], Tensor]
"""Says which errors share their allowance."""


def along_the_steps(planted: Planted) -> Spread:
    return overall if planted.network.bidirectional else so_far


class Referee:
    def __init__(self, box: BlackBox, material: Material, bits: int, dtypes: set[torch.dtype]) -> None:
        """`bits` is the coarsest mantissa that the row is set to, and `dtypes` are those it computes in."""
        self.box, self.material, self.dtypes = box, material, dtypes
        self.set_unit = 2.0 ** -(bits + 1)
        # Approximate activation functions are drift, so every row is allowed as much as TF32 loses.
        self.floor = MARGIN * max(TF32_UNIT, self.set_unit * material.gate_size)

    def is_blind(self, error: float) -> bool:
        """Whether rounding alone may cause too much, in a row that has this error on a planted call."""
        planted = self.material.plain_call(min(SHORT, self.box.steps), carried=True)
        twins = int8_twins(self.box, self.material, planted)
        rounding = max((float(output_errors(planted, twin)[0]) for twin in twins), default=0.0)
        return self.is_too_noisy(error) or not self.floor + MARGIN * rounding < TOO_MUCH

    def is_too_noisy(self, error: float) -> bool:
        """Whether that is the row's own doing, and not its mode's or the workload's."""
        return error > self.floor and not self._margin * self.unusual_noise < TOO_MUCH

    @property
    def _margin(self) -> float:
        return _MARGIN_OF_8_BITS if self.unusual_noise > _NOISE_OF_8_BITS else MARGIN

    def run(self, planted: Planted, feed: Feed | None = None) -> Result:
        """The row's result for a planted call, or its forward pass for another feed to that network."""
        found = self.box.run(planted.network, feed or planted.feed, None if feed else planted.cotangent)
        # A backend may hand out the same buffer on every call.
        grads = {name: grad.clone() for name, grad in found.grads.items()}
        return Result(found.y.clone(), tuple(part.clone() for part in found.state), grads)

    @cached_property
    def noises(self) -> list[noise.Noise]:
        """From the initial state and then, unless the row is wrong from one, from a carried state."""
        calls = [self.material.plain_call(min(noise.STEPS, self.box.steps), carried=c) for c in (False, True)]
        fresh, carried = (
            noise.measure_noise(call, self.run, self._plain_results(call), self.material.gate_size)
            for call in calls
        )
        return [fresh] if carried.error > _FAULTY * fresh.error else [fresh, carried]

    @property
    def unusual_noise(self) -> float:
        """That which torch's own operators in the row's dtype do not account for."""
        return max((each.size for each in self.noises if not each.is_usual), default=0.0)

    @cached_property
    def unit(self) -> float:
        """The rounding of the twins."""
        unusual = [each for each in self.noises if not each.is_usual]
        units = [max(each.unit_of(each.size), min(each.unit_of(each.error), TF32_UNIT)) for each in unusual]
        return max([self.set_unit, *units])

    def twins(self, planted: Planted, unit: float) -> list[Result]:
        # In a sensitive network a row's error lies along one direction, which a single twin may miss.
        count = min(max(_TWIN_ROWS // planted.feed.batch, 1), _MOST_TWINS)
        twins = [planted.twin(unit, seed) for seed in range(count)]
        if planted.feed.steps > SHORT and unit < TF32_UNIT:  # Chaos amplifies what the floor allows, too.
            twins.append(planted.jittered(TF32_UNIT).expected)
        return [*twins, *int8_twins(self.box, self.material, planted)]

    def _plain_results(self, planted: Planted) -> Iterator[Result]:
        return (result for dtype in self.dtypes if (result := planted.plain(dtype)) is not None)

    def allowed(self, planted: Planted, measure: Measure, spread: Spread = overall) -> Tensor:
        """For each of the errors that `measure` gives."""
        errors = [measure(each) for each in (*self.twins(planted, self.unit), *self._plain_results(planted))]
        margin = self._margin if planted.feed.steps <= SHORT else MARGIN
        return self.floor + margin * spread(torch.stack(errors).amax(0)).clamp(min=self.unusual_noise)

    def excess(
        self, planted: Planted, found: Result, measure: Measure, least: Tensor | float, spread: Spread
    ) -> Excess | None:
        errors, least = measure(found), torch.as_tensor(least)
        if not first_excess(errors, least.clamp(min=self.floor)):
            return None
        return first_excess(errors, self.allowed(planted, measure, spread).clamp(min=least))

    def output_excess(self, planted: Planted, found: Result) -> Excess | None:
        least = GROSS * (torch.arange(planted.feed.steps) >= SHORT)
        return self.excess(
            planted, found, lambda each: output_errors(planted, each), least, along_the_steps(planted)
        )

    def final_excess(self, planted: Planted, found: Result) -> Excess | None:
        def measure(result: Result) -> Tensor:
            finals = final_errors(planted.feed, result.state, planted.expected.state)
            # A part may have few values, so the twin's outputs stand in where it was spared by chance.
            return finals if result is found else finals.clamp(min=output_errors(planted, result).max())

        return self.excess(planted, found, measure, GROSS * (planted.feed.steps > SHORT), overall)

    def gradient_excess(
        self, planted: Planted, found: Result, leaves: list[str]
    ) -> tuple[str, Excess] | None:
        """The worst of `leaves` whose gradient is wrong."""

        def measure(result: Result) -> Tensor:
            errors = leaf_errors(planted, result.grads)
            return torch.tensor([errors[leaf] for leaf in leaves], dtype=torch.float64).nan_to_num(
                math.inf, math.inf
            )

        errors, least = measure(found), GROSS * (planted.feed.steps > SHORT)
        if not first_excess(errors, max(self.floor, least)):
            return None
        twins = [overall(measure(twin)) for twin in self.twins(planted, self.unit) if twin.grads]
        # Underflow and saturation hit some leaves alone, and must not blind the check to the others.
        rounding = torch.stack([*twins, *map(measure, self._plain_results(planted))]).amax(0)
        allowed = (self.floor + _GRADIENT_MARGIN * (rounding + self.unusual_noise)).clamp(min=least)
        if first_excess(errors, allowed, _GRADIENT_TOO_MUCH):
            own = noise.gradient_noise(planted, self.run, max(each.size for each in self.noises))
            allowed = allowed.maximum(self.floor + _GRADIENT_MARGIN * torch.tensor([own[n] for n in leaves]))
        order = errors.argsort(descending=True)
        if excess := first_excess(errors[order], allowed[order], _GRADIENT_TOO_MUCH):
            return leaves[int(order[excess.index])], excess
        # An error that is far off clears the row only if underflow explains it, which the twins do not have.
        of_twins = self.floor + _GRADIENT_MARGIN * max((float(twin.max()) for twin in twins), default=0.0)
        if (errors > allowed).any() or _GRADIENT_TOO_MUCH / 2 < errors.max() <= of_twins:
            raise CannotTell
        return None
