"""How far rounding alone can move a row's results from float64's.

The allowance has a floor, which settles nearly every check. Only past it is the row's own noise measured,
and carried through the planted call by float64 twins that are rounded as coarsely.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from rnncheck.audit.blackbox import SHORT, BlackBox, wide
from rnncheck.audit.checks.calls import (
    GROSS,
    MARGIN,
    TOO_MUCH,
    CannotTell,
    CheckCall,
    CheckInputs,
    Deviation,
    final_errors,
    first_deviation,
    leaf_errors,
    output_errors,
    overall,
    so_far,
)
from rnncheck.audit.reference import FP32_UNIT, TF32_UNIT
from rnncheck.backends.emulation import QuantisedProducts
from rnncheck.backends.reference import run_plainly
from rnncheck.backends.runner import Result
from rnncheck.cells.inputs import LayerInputs, State
from rnncheck.cells.network import Network
from rnncheck.cells.protocol import Layer
from rnncheck.cells.stack import loop, run_stack
from rnncheck.formats.modes import Quantiser
from rnncheck.formats.rounding import StoredInt8

# Measuring a row's rounding noise, whatever else is wrong with it.
#
# A slight jitter of the weights and the inputs redraws rounding errors, and leaves the error of a fault
# nearly as it is. So the part of the error that changes is noise.


_NOISE_STEPS = 4
JITTERS = (2.0**-7, 2.0**-6)
_MOSTLY_NOISE = 1 / 3
"""A jitter redraws only some of a coarse format's roundings. Past this share, all of the error is noise."""
_FOLLOWS = 2
"""A fault's error follows the jitter about as the true results do, and at most so many times as far."""
_AS_USUAL, _OVER_OUTPUTS = 2, 4
_MOST_NOISE = 0.1
"""More than 8-bit formats make in a tame network. It is a fault, such as dropout left on."""


@dataclass(frozen=True)
class Noise:
    size: float
    """Relative to the outputs, or to a part of the final state."""
    error: float
    """The whole error, noise or not."""
    response: float
    """A twin's error, per unit of its rounding."""
    is_usual: bool
    """torch's own operators are about as far off in the row's dtype."""

    def unit_of(self, size: float) -> float:
        """The rounding that moves a twin by `size`. A power of two, so that rows share their twins."""
        return 2.0 ** round(math.log2(min(max(size / self.response, FP32_UNIT), 1.0)))


def _deviation(call: CheckCall, result: Result) -> list[Tensor]:
    pairs = zip((result.y, *result.state), (call.expected.y, *call.expected.state), strict=True)
    return [(wide(found).to(truth.device) - wide(truth)) / wide(truth).norm() for found, truth in pairs]


def _size(parts: list[Tensor]) -> float:
    return max(float(part.norm().nan_to_num(0, 0)) for part in parts)


def _redrawn(call: CheckCall, jittered: CheckCall, error: list[Tensor], other: list[Tensor]) -> float:
    """How much of `error` is noise, given the `other` one that the jittered call has."""
    changed = _size([a - b for a, b in zip(error, other, strict=True)]) / math.sqrt(2)
    followed = min(_FOLLOWS * _size(_deviation(call, jittered.expected)), _MOSTLY_NOISE) * _size(error)
    noise = max(changed - followed, 0.0)
    return max(changed, _size(error)) if noise > _MOSTLY_NOISE * _size(error) else noise


def measure_noise(
    call: CheckCall, run: Callable[[CheckCall], Result], plain: Iterable[Result], gate_size: float
) -> Noise:
    """`run` is the row's backend, and `plain` are torch's results in the row's dtypes."""
    error = _deviation(call, run(call))
    others = [(other, _deviation(other, run(other))) for other in map(call.jittered, JITTERS)]
    of_outputs, of_all = (
        max(_redrawn(call, other, error[parts], theirs[parts]) for other, theirs in others)
        for parts in (slice(1), slice(None))
    )
    # A state's rounding shows in the outputs too. What does not is no excuse for them.
    size = min(of_all, max(_OVER_OUTPUTS * of_outputs, JITTERS[0]))
    response = _size(_deviation(call, call.perturbed(TF32_UNIT))) / TF32_UNIT or 1.0
    # One twin may show little of what large gates do to a rounding.
    sensitivity = max(response / 2, gate_size, 1.0)
    return Noise(
        size=size if size <= _MOST_NOISE * sensitivity else 0.0,
        error=_size(error),
        response=response,
        is_usual=any(_size(error) <= _AS_USUAL * _size(_deviation(call, result)) for result in plain),
    )


def gradient_noise(
    call: CheckCall, run: Callable[[CheckCall], Result], forward_noise: float
) -> dict[str, float]:
    """By gradient, how much of its error is noise. What the forward pass does not share is no excuse.

    Two roundings that cost the outputs alike can cost a gradient very differently.
    """
    ours = run(call).grads
    errors = leaf_errors(call, ours)
    noise = dict.fromkeys(errors, 0.0)
    for other in map(call.jittered, JITTERS):
        theirs, truth = run(other).grads, other.expected.grads
        # Its error on the planted call is the difference of the two calls' errors.
        less_theirs = {
            name: (wide(ours[name]) - wide(theirs[name])).to(truth[name].device) + wide(truth[name])
            for name in errors
        }
        changed, moved = leaf_errors(call, less_theirs), leaf_errors(call, truth)
        for name, error in errors.items():
            noise[name] = max(noise[name], changed[name] / math.sqrt(2) - _FOLLOWS * moved[name] * error)
    return {name: min(size, _OVER_OUTPUTS * forward_noise) for name, size in noise.items()}


# What int8 may rightly do to a planted call.
#
# A floating-point twin rounds each value by its own size. In int8 the largest value of a call sets the step
# for all of them, in every row and at every time, and that may be any of the workload's inputs.


_COARSEST = Quantiser(weight_levels=127, data_bits=7)


def _extremes(check_inputs: CheckInputs) -> Tensor:
    """The smallest and the largest of the workload's inputs."""
    case = check_inputs.case
    inputs, starts = case.draws[0].inputs, range(0, case.record.steps, case.call_steps)
    each = torch.tensor([inputs.window(start, start + case.call_steps).x.aminmax() for start in starts])
    return torch.stack(each.aminmax())


def _int8_reference(
    call: CheckCall, quantiser: Quantiser, stored: StoredInt8, extremes: Tensor | None
) -> Result:
    def rollout(network: Network, feed: LayerInputs) -> tuple[Tensor, State]:
        recurrence, first_layers = network.recurrence, network.layers[: network.directions]

        def form(layer: Layer, part: LayerInputs) -> tuple[Tensor, State]:
            is_first = any(layer is first for first in first_layers)
            spans = (
                dict.fromkeys(recurrence.input_products, extremes)
                if is_first and extremes is not None
                else {}
            )
            names = recurrence.input_products + recurrence.step_products
            return loop(layer, part, QuantisedProducts(quantiser, stored, True, names, spans))

        return run_stack(form, network, feed)

    return call.keep(quantiser, lambda: run_plainly(rollout, call.network, call.feed, call.device))


def int8_references(box: BlackBox, check_inputs: CheckInputs, call: CheckCall) -> list[Result]:
    """Empty unless the row is int8. If its sums saturate on this CPU, those of a second twin do too."""
    if not box.request.mode.is_quantised:
        return []
    stored, extremes = (
        check_inputs.network.stored_int8,
        check_inputs.keep("extremes", lambda: _extremes(check_inputs)),
    )
    own = {arithmetic.quantiser for arithmetic in box.implementation.arithmetic.values()}
    saturating = [_int8_reference(call, each, stored, None) for each in own if each and each.saturates]
    return [_int8_reference(call, _COARSEST, StoredInt8(), extremes), *saturating]


_PERTURBED_ROWS, _MOST_PERTURBED_RUNS = 16, 6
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


def along_the_steps(call: CheckCall) -> Spread:
    return overall if call.network.bidirectional else so_far


class Tolerance:
    def __init__(self, box: BlackBox, check_inputs: CheckInputs, bits: int, dtypes: set[torch.dtype]) -> None:
        """`bits` is the coarsest mantissa that the row is set to, and `dtypes` are those it computes in."""
        self.box, self.check_inputs, self.dtypes = box, check_inputs, dtypes
        self.set_unit = 2.0 ** -(bits + 1)
        # Approximate activation functions are drift, so every row is allowed as much as TF32 loses.
        self.floor = MARGIN * max(TF32_UNIT, self.set_unit * check_inputs.gate_size)

    def is_blind(self, error: float) -> bool:
        """Whether rounding alone may cause too much, in a row that has this error on a planted call."""
        call = self.check_inputs.plain_call(min(SHORT, self.box.steps), carried=True)
        perturbed_runs = int8_references(self.box, self.check_inputs, call)
        rounding = max(
            (float(output_errors(call, perturbed)[0]) for perturbed in perturbed_runs), default=0.0
        )
        return self.is_too_noisy(error) or not self.floor + MARGIN * rounding < TOO_MUCH

    def is_too_noisy(self, error: float) -> bool:
        """Whether that is the row's own doing, and not its mode's or the workload's."""
        return error > self.floor and not self._margin * self.unusual_noise < TOO_MUCH

    @property
    def _margin(self) -> float:
        return _MARGIN_OF_8_BITS if self.unusual_noise > _NOISE_OF_8_BITS else MARGIN

    def run(self, call: CheckCall, feed: LayerInputs | None = None) -> Result:
        """The row's result for a planted call, or its forward pass for another feed to that network."""
        found = self.box.run(call.network, feed or call.feed, None if feed else call.cotangent)
        # A backend may hand out the same buffer on every call.
        grads = {name: grad.clone() for name, grad in found.grads.items()}
        return Result(found.y.clone(), tuple(part.clone() for part in found.state), grads)

    @cached_property
    def noises(self) -> list[Noise]:
        """From the initial state and then, unless the row is wrong from one, from a carried state."""
        calls = [
            self.check_inputs.plain_call(min(_NOISE_STEPS, self.box.steps), carried=c) for c in (False, True)
        ]
        fresh, carried = (
            measure_noise(call, self.run, self._plain_results(call), self.check_inputs.gate_size)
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

    def perturbed_runs(self, call: CheckCall, unit: float) -> list[Result]:
        # In a sensitive network a row's error lies along one direction, which a single twin may miss.
        count = min(max(_PERTURBED_ROWS // call.feed.batch, 1), _MOST_PERTURBED_RUNS)
        perturbed_runs = [call.perturbed(unit, seed) for seed in range(count)]
        if call.feed.steps > SHORT and unit < TF32_UNIT:  # Chaos amplifies what the floor allows, too.
            perturbed_runs.append(call.jittered(TF32_UNIT).expected)
        return [*perturbed_runs, *int8_references(self.box, self.check_inputs, call)]

    def _plain_results(self, call: CheckCall) -> Iterator[Result]:
        return (result for dtype in self.dtypes if (result := call.plain(dtype)) is not None)

    def allowed(self, call: CheckCall, measure: Measure, spread: Spread = overall) -> Tensor:
        """For each of the errors that `measure` gives."""
        errors = [
            measure(each) for each in (*self.perturbed_runs(call, self.unit), *self._plain_results(call))
        ]
        margin = self._margin if call.feed.steps <= SHORT else MARGIN
        return self.floor + margin * spread(torch.stack(errors).amax(0)).clamp(min=self.unusual_noise)

    def deviation(
        self, call: CheckCall, found: Result, measure: Measure, least: Tensor | float, spread: Spread
    ) -> Deviation | None:
        errors, least = measure(found), torch.as_tensor(least)
        if not first_deviation(errors, least.clamp(min=self.floor)):
            return None
        return first_deviation(errors, self.allowed(call, measure, spread).clamp(min=least))

    def output_deviation(self, call: CheckCall, found: Result) -> Deviation | None:
        least = GROSS * (torch.arange(call.feed.steps) >= SHORT)
        return self.deviation(
            call, found, lambda each: output_errors(call, each), least, along_the_steps(call)
        )

    def final_deviation(self, call: CheckCall, found: Result) -> Deviation | None:
        def measure(result: Result) -> Tensor:
            finals = final_errors(call.feed, result.state, call.expected.state)
            # A part may have few values, so the twin's outputs stand in where it was spared by chance.
            return finals if result is found else finals.clamp(min=output_errors(call, result).max())

        return self.deviation(call, found, measure, GROSS * (call.feed.steps > SHORT), overall)

    def gradient_deviation(
        self, call: CheckCall, found: Result, leaves: list[str]
    ) -> tuple[str, Deviation] | None:
        """The worst of `leaves` whose gradient is wrong."""

        def measure(result: Result) -> Tensor:
            errors = leaf_errors(call, result.grads)
            return torch.tensor([errors[leaf] for leaf in leaves], dtype=torch.float64).nan_to_num(
                math.inf, math.inf
            )

        errors, least = measure(found), GROSS * (call.feed.steps > SHORT)
        if not first_deviation(errors, max(self.floor, least)):
            return None
        perturbed_runs = [
            overall(measure(perturbed))
            for perturbed in self.perturbed_runs(call, self.unit)
            if perturbed.grads
        ]
        # Underflow and saturation hit some leaves alone, and must not blind the check to the others.
        rounding = torch.stack([*perturbed_runs, *map(measure, self._plain_results(call))]).amax(0)
        allowed = (self.floor + _GRADIENT_MARGIN * (rounding + self.unusual_noise)).clamp(min=least)
        if first_deviation(errors, allowed, _GRADIENT_TOO_MUCH):
            own = gradient_noise(call, self.run, max(each.size for each in self.noises))
            allowed = allowed.maximum(self.floor + _GRADIENT_MARGIN * torch.tensor([own[n] for n in leaves]))
        order = errors.argsort(descending=True)
        if deviation := first_deviation(errors[order], allowed[order], _GRADIENT_TOO_MUCH):
            return leaves[int(order[deviation.index])], deviation
        # An error that is far off clears the row only if underflow explains it, which the twins do not have.
        of_perturbed = self.floor + _GRADIENT_MARGIN * max(
            (float(perturbed.max()) for perturbed in perturbed_runs), default=0.0
        )
        if (errors > allowed).any() or _GRADIENT_TOO_MUCH / 2 < errors.max() <= of_perturbed:
            raise CannotTell
        return None
