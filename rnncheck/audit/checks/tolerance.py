"""How far rounding alone can move a row's results from float64's.

The allowance has a floor, which settles nearly every check. Only past it is the row's own noise measured,
and carried through the call by perturbed references: float64 runs that are rounded as coarsely as the row.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from rnncheck.audit.blackbox import SHORT, BlackBox, wide
from rnncheck.audit.checks.calls import GROSS, CheckCall, CheckInputs
from rnncheck.audit.reference import FP32_UNIT, TF32_UNIT
from rnncheck.backends.emulation import QuantisedProducts
from rnncheck.backends.reference import run_plainly
from rnncheck.backends.runner import Cotangent, Result
from rnncheck.cells.inputs import LayerInputs, State
from rnncheck.cells.network import Network
from rnncheck.cells.protocol import Layer
from rnncheck.cells.stack import loop, run_stack
from rnncheck.errors import summary
from rnncheck.formats.modes import Quantiser
from rnncheck.formats.rounding import StoredInt8

MARGIN = 10
"""How many times the effect of rounding an error against float64 may be."""
TOO_MUCH = 0.5
"""The allowance from which a check can tell nothing, because rounding alone could hide a fault."""

_LIKELY_MULTIPLES = (1, 16, 64, 256)
"""The numbers that a kernel may need its length to be a multiple of."""
_NOISE_STEPS = 4
JITTERS = (2.0**-7, 2.0**-6)
"""The relative changes to weights and inputs by which noise is measured."""
_MOSTLY_NOISE = 1 / 3
"""The fraction of an error past which all of it is noise: a jitter redraws only some coarse roundings."""
_FOLLOWS = 2
"""How many times as far as the true results a fault's error may move under a jitter."""
_AS_USUAL, _OVER_OUTPUTS = 2, 4
_MOST_NOISE = 0.1
"""The noise past which it is a fault, such as dropout left on. 8-bit formats make less in a tame network."""
_COARSEST_INT8 = Quantiser(weight_levels=127, data_bits=7)
_PERTURBED_ROWS, _MOST_PERTURBED_RUNS = 16, 6
_GRADIENT_MARGIN, _GRADIENT_TOO_MUCH = 6, 0.8
"""The gradients' MARGIN and TOO_MUCH. Rounding is taken at their worst, and a missing one is off by 1."""
_NOISE_OF_8_BITS, _MARGIN_OF_8_BITS = 0.02, 5
"""The noise past which MARGIN would leave nothing to tell, and the margin that applies there."""
_FAULTY = 10
"""The ratio of the error from a carried state to that from a fresh one that is no longer rounding."""

Measure = Callable[[Result], Tensor]
"""A function from a result to its errors."""


class Refused(Exception):
    """The backend raised on a check's call. The message gives the call's length and the backend's error."""


class CannotTell(Exception):
    """A result is far off, but only where rounding alone could put it there."""


@dataclass(frozen=True)
class Deviation:
    """An error beyond its allowance, at the step, row or part that `index` counts."""

    index: int
    error: float
    allowed: float

    def __str__(self) -> str:
        size = f"off by {self.error:.1e}" if math.isfinite(self.error) else "not finite"
        return f"{size}, where rounding allows {self.allowed:.1e}"


def first_deviation(errors: Tensor, allowed: Tensor | float, too_much: float = TOO_MUCH) -> Deviation | None:
    """The first error beyond its allowance, of those whose allowance is below `too_much`."""
    allowed = torch.as_tensor(allowed, dtype=torch.float64).expand(errors.shape)
    over = (~(errors <= allowed) & (allowed < too_much)).nonzero()
    if not len(over):
        return None
    index = int(over[0])
    return Deviation(index, float(errors[index]), float(allowed[index]))


def worst_so_far(call: CheckCall, errors: Tensor) -> Tensor:
    """The largest of `errors` up to each step, or at any step where rounding carries both ways."""
    errors = errors.nan_to_num(math.inf, math.inf)
    return errors.max().expand(errors.shape) if call.network.bidirectional else errors.cummax(0).values


@dataclass(frozen=True)
class Noise:
    """A row's rounding noise on a short call, whatever else is wrong with the row."""

    size: float
    """The noise, relative to the outputs or to a part of the final state."""
    error: float
    """The whole error, noise or not."""
    response: float
    """The error of a perturbed reference, per unit of its rounding."""
    is_usual: bool
    """Whether torch's own operators are about as far off in the row's dtype."""

    def unit_of(self, size: float) -> float:
        """The rounding that moves the reference by `size`: a power of two, so that rows can share runs."""
        return 2.0 ** round(math.log2(min(max(size / self.response, FP32_UNIT), 1.0)))


def _differences(call: CheckCall, result: Result) -> list[Tensor]:
    """The differences from float64 in the outputs and in each part of the state, over their true norms."""
    pairs = zip((result.y, *result.state), (call.expected.y, *call.expected.state), strict=True)
    return [(wide(found).to(truth.device) - wide(truth)) / wide(truth).norm() for found, truth in pairs]


def _size(parts: list[Tensor]) -> float:
    return max(float(part.norm().nan_to_num(0, 0)) for part in parts)


def _noise_in(call: CheckCall, jittered: CheckCall, error: list[Tensor], other: list[Tensor]) -> float:
    """How much of `error` is noise, given the `other` one that the jittered call has."""
    changed = _size([a - b for a, b in zip(error, other, strict=True)]) / math.sqrt(2)
    followed = min(_FOLLOWS * _size(_differences(call, jittered.expected)), _MOSTLY_NOISE) * _size(error)
    noise = max(changed - followed, 0.0)
    return max(changed, _size(error)) if noise > _MOSTLY_NOISE * _size(error) else noise


def measure_noise(
    call: CheckCall, run: Callable[[CheckCall], Result], plain: Iterable[Result], gate_size: float
) -> Noise:
    """The noise of the backend `run`. `plain` are torch's results in the row's dtypes.

    A slight jitter of the weights and inputs redraws rounding errors, and leaves a fault's error nearly as
    it is. So the part of the error that changes is noise.
    """
    error = _differences(call, run(call))
    others = [(other, _differences(other, run(other))) for other in map(call.jittered, JITTERS)]
    of_outputs, of_all = (
        max(_noise_in(call, other, error[parts], theirs[parts]) for other, theirs in others)
        for parts in (slice(1), slice(None))
    )
    # A state's rounding shows in the outputs too. What does not is no excuse for them.
    size = min(of_all, max(_OVER_OUTPUTS * of_outputs, JITTERS[0]))
    response = _size(_differences(call, call.perturbed(TF32_UNIT))) / TF32_UNIT or 1.0
    # One perturbed run may show little of what large gates do to a rounding.
    sensitivity = max(response / 2, gate_size, 1.0)
    return Noise(
        size=size if size <= _MOST_NOISE * sensitivity else 0.0,
        error=_size(error),
        response=response,
        is_usual=any(_size(error) <= _AS_USUAL * _size(_differences(call, result)) for result in plain),
    )


def gradient_noise(
    call: CheckCall, run: Callable[[CheckCall], Result], forward_noise: float
) -> dict[str, float]:
    """The noise in each gradient, up to a few times that of the forward pass, or that of torch in bf16.

    Two roundings that cost the outputs alike can cost a gradient very differently. And a backward pass may be
    coarser than its forward pass, as when activations are saved in bf16. Noise beyond both is a fault.
    """
    ours = run(call).grads
    errors = call.gradient_errors(ours)
    noise = dict.fromkeys(errors, 0.0)
    for other in map(call.jittered, JITTERS):
        theirs, truth = run(other).grads, other.expected.grads
        # Its error on `call` is the difference of the two calls' errors.
        less_theirs = {
            name: (wide(ours[name]) - wide(theirs[name])).to(truth[name].device) + wide(truth[name])
            for name in errors
        }
        changed, moved = call.gradient_errors(less_theirs), call.gradient_errors(truth)
        for name, error in errors.items():
            noise[name] = max(noise[name], changed[name] / math.sqrt(2) - _FOLLOWS * moved[name] * error)
    in_bf16 = call.plain(torch.bfloat16)
    coarsest = max(call.gradient_errors(in_bf16.grads).values()) if in_bf16 else 0.0
    most = max(_OVER_OUTPUTS * forward_noise, coarsest)
    return {name: min(size, most) for name, size in noise.items()}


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
            spans: dict[str, Tensor] = {}
            if is_first and extremes is not None:
                spans = dict.fromkeys(recurrence.input_products, extremes)
            names = recurrence.input_products + recurrence.step_products
            return loop(layer, part, QuantisedProducts(quantiser, stored, True, names, spans))

        return run_stack(form, network, feed)

    return call.keep(quantiser, lambda: run_plainly(rollout, call.network, call.feed, call.device))


class Tolerance:
    """A row's backend, and the errors that its arithmetic allows it."""

    def __init__(self, box: BlackBox, check_inputs: CheckInputs, bits: int, dtypes: set[torch.dtype]) -> None:
        """`bits` is the coarsest mantissa that the row is set to, and `dtypes` are those it computes in."""
        self.box, self.check_inputs, self.dtypes = box, check_inputs, dtypes
        self.set_unit = 2.0 ** -(bits + 1)
        # Approximate activation functions are drift, so every row is allowed as much as TF32 loses.
        self.floor = MARGIN * max(TF32_UNIT, self.set_unit * check_inputs.gate_size)
        self.refusals: list[str] = []
        """The backend's errors at the lengths that `accepted_length` had to pass over."""
        self._results: dict[CheckCall, Result] = {}

    def is_inconclusive(self, error: float) -> bool:
        """Whether rounding alone may cause too much, in a row that has this error on a check's call."""
        call = self.check_inputs.plain_call(min(SHORT, self.box.steps), carried=True)
        in_int8 = self.int8_references(call)
        rounding = max((float(call.step_errors(each)[0]) for each in in_int8), default=0.0)
        return self.is_too_noisy(error) or not self.floor + MARGIN * rounding < TOO_MUCH

    def is_too_noisy(self, error: float) -> bool:
        """Whether the row's own noise could hide any fault, where its mode and the workload would not."""
        return error > self.floor and not self._margin * self.unusual_noise < TOO_MUCH

    @property
    def _margin(self) -> float:
        return _MARGIN_OF_8_BITS if self.unusual_noise > _NOISE_OF_8_BITS else MARGIN

    def run_on(self, network: Network, feed: LayerInputs, cotangent: Cotangent | None = None) -> Result:
        """A new run of the row's backend. Whatever that raises becomes `Refused`."""
        try:
            found = self.box.run(network, feed, cotangent)
        except (Exception, SystemExit) as error:
            raise Refused(f"a call of T={feed.steps} raised {summary(error)}") from error
        # A backend may hand out the same buffer on every call.
        grads = {name: grad.clone() for name, grad in found.grads.items()}
        return Result(found.y.clone(), tuple(part.clone() for part in found.state), grads)

    def run(self, call: CheckCall, feed: LayerInputs | None = None) -> Result:
        """A new run of `call`, or of the forward pass on another `feed` to the same network."""
        return self.run_on(call.network, feed or call.feed, None if feed else call.cotangent)

    def result(self, call: CheckCall) -> Result:
        """The row's result for `call`, from its first run."""
        if call not in self._results:
            self._results[call] = self.run(call)
        return self._results[call]

    def accepted_length(self, steps: int) -> int:
        """`steps` or, if the backend refuses that, the next likely length that it takes."""
        rounded_up = [-(-steps // multiple) * multiple for multiple in _LIKELY_MULTIPLES]
        for length in sorted({min(each, self.box.steps) for each in (*rounded_up, self.box.steps)}):
            try:
                self.result(self.check_inputs.plain_call(length, carried=self.box.takes_state))
            except Refused as refusal:
                self.refusals.append(str(refusal))
            else:
                return length
        return min(steps, self.box.steps)

    @cached_property
    def noises(self) -> list[Noise]:
        """The noise from the initial state and, unless the row is wrong from one, from a carried state."""
        steps = self.accepted_length(_NOISE_STEPS)

        def run(call: CheckCall) -> Result:
            found = self.result(call)
            return found if self.box.gives_state else replace(found, state=call.expected.state)

        def noise(*, carried: bool) -> Noise:
            call = self.check_inputs.plain_call(steps, carried=carried)
            return measure_noise(call, run, self._plain_results(call), self.check_inputs.gate_size)

        fresh = noise(carried=False)
        if self.box.takes_state and not (carried := noise(carried=True)).error > _FAULTY * fresh.error:
            return [fresh, carried]
        return [fresh]

    @property
    def unusual_noise(self) -> float:
        """The noise that torch's own operators in the row's dtype do not account for."""
        return max((each.size for each in self.noises if not each.is_usual), default=0.0)

    @cached_property
    def unit(self) -> float:
        """The rounding unit of the perturbed references."""
        unusual = [each for each in self.noises if not each.is_usual]
        units = [max(each.unit_of(each.size), min(each.unit_of(each.error), TF32_UNIT)) for each in unusual]
        return max([self.set_unit, *units])

    def perturbed_runs(self, call: CheckCall, unit: float) -> list[Result]:
        """The perturbed references for `call`."""
        # In a sensitive network a row's error lies along one direction, which a single run may miss.
        count = min(max(_PERTURBED_ROWS // call.feed.batch, 1), _MOST_PERTURBED_RUNS)
        perturbed_runs = [call.perturbed(unit, seed) for seed in range(count)]
        if call.feed.steps > SHORT and unit < TF32_UNIT:  # Chaos amplifies what the floor allows, too.
            perturbed_runs.append(call.jittered(TF32_UNIT).expected)
        return [*perturbed_runs, *self.int8_references(call)]

    def int8_references(self, call: CheckCall) -> list[Result]:
        """The results of right int8 implementations: none unless the row is int8, two if its sums saturate.

        A perturbed reference rounds each value by its own size. In int8 the largest value of a call sets the
        step for all of them, and that may be any of the workload's inputs.
        """
        if not self.box.request.mode.is_quantised:
            return []
        stored = self.check_inputs.network.stored_int8
        extremes = self.check_inputs.keep("extremes", lambda: _extremes(self.check_inputs))
        own = {arithmetic.quantiser for arithmetic in self.box.implementation.arithmetic.values()}
        saturating = [_int8_reference(call, each, stored, None) for each in own if each and each.saturates]
        return [_int8_reference(call, _COARSEST_INT8, StoredInt8(), extremes), *saturating]

    def _plain_results(self, call: CheckCall) -> Iterator[Result]:
        return (result for dtype in self.dtypes if (result := call.plain(dtype)) is not None)

    def allowed(self, call: CheckCall, measure: Measure, *, by_step: bool = False) -> Tensor:
        """The allowance for the errors that `measure` gives: one for all, unless they are those of steps."""
        references = (*self.perturbed_runs(call, self.unit), *self._plain_results(call))
        errors = torch.stack([measure(each) for each in references]).amax(0).nan_to_num(math.inf, math.inf)
        rounding = worst_so_far(call, errors) if by_step else errors.max().expand(errors.shape)
        margin = self._margin if call.feed.steps <= SHORT else MARGIN
        return self.floor + margin * rounding.clamp(min=self.unusual_noise)

    def deviation(
        self,
        call: CheckCall,
        found: Result,
        measure: Measure,
        least: Tensor | float,
        *,
        by_step: bool = False,
    ) -> Deviation | None:
        """The first of `found`'s errors that exceeds both its allowance and `least`."""
        errors, least = measure(found), torch.as_tensor(least)
        if not first_deviation(errors, least.clamp(min=self.floor)):
            return None
        return first_deviation(errors, self.allowed(call, measure, by_step=by_step).clamp(min=least))

    def output_deviation(self, call: CheckCall, found: Result) -> Deviation | None:
        least = GROSS * (torch.arange(call.feed.steps) >= SHORT)
        return self.deviation(call, found, call.step_errors, least, by_step=True)

    def final_deviation(self, call: CheckCall, found: Result) -> Deviation | None:
        def measure(result: Result) -> Tensor:
            finals = call.final_errors(result)
            # A part may have few values, so a reference's outputs stand in where it was spared by chance.
            return finals if result is found else finals.clamp(min=call.step_errors(result).max())

        return self.deviation(call, found, measure, GROSS * (call.feed.steps > SHORT))

    def gradient_deviation(
        self, call: CheckCall, found: Result, leaves: list[str]
    ) -> tuple[str, Deviation] | None:
        """The worst of `leaves` whose gradient is wrong."""

        def measure(result: Result) -> Tensor:
            errors = call.gradient_errors(result.grads)
            chosen = torch.tensor([errors[leaf] for leaf in leaves], dtype=torch.float64)
            return chosen.nan_to_num(math.inf, math.inf)

        errors, least = measure(found), GROSS * (call.feed.steps > SHORT)
        if not first_deviation(errors, max(self.floor, least)):
            return None
        with_gradients = [each for each in self.perturbed_runs(call, self.unit) if each.grads]
        perturbed = torch.stack([measure(each) for each in with_gradients]).max()
        # Underflow and saturation hit some leaves alone, and must not excuse the others.
        plain = map(measure, self._plain_results(call))
        rounding = torch.stack([perturbed.expand(errors.shape), *plain]).amax(0)
        allowed = (self.floor + _GRADIENT_MARGIN * (rounding + self.unusual_noise)).clamp(min=least)
        if first_deviation(errors, allowed, _GRADIENT_TOO_MUCH):
            own = gradient_noise(call, self.run, max(each.size for each in self.noises))
            allowed = allowed.maximum(self.floor + _GRADIENT_MARGIN * torch.tensor([own[n] for n in leaves]))
            if call.chunked:  # In any chunked form, the gradient of a steep gate is lost in sums that cancel.
                allowed = allowed.maximum(self.floor + _GRADIENT_MARGIN * measure(call.chunked))
        order = errors.argsort(descending=True)
        if deviation := first_deviation(errors[order], allowed[order], _GRADIENT_TOO_MUCH):
            return leaves[int(order[deviation.index])], deviation
        # An error that is far off clears the row only if underflow explains it, which float64 does not have.
        without_underflow = self.floor + _GRADIENT_MARGIN * float(perturbed)
        if (errors > allowed).any() or _GRADIENT_TOO_MUCH / 2 < errors.max() <= without_underflow:
            raise CannotTell
        return None
