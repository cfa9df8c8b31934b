"""Probes that round a weight or an input beforehand, and look for results that keep every bit."""

import itertools
from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from rnncheck.audit.blackbox import BlackBox
from rnncheck.audit.probes.crafted import EXACT_BITS, UNKNOWN, Observed
from rnncheck.backends.protocol import Unsupported
from rnncheck.backends.reference import reference
from rnncheck.backends.runner import Result
from rnncheck.cells.inputs import LayerInputs, Tensors, as_real
from rnncheck.cells.linear import LinearRecurrence
from rnncheck.cells.network import Network
from rnncheck.cells.protocol import Recurrence
from rnncheck.formats.modes import BF16, FP16, FP32, TF32, Arithmetic, Rounding
from rnncheck.formats.rounding import round_to
from rnncheck.schema.figures import INPUT_ROUNDINGS

# Reading off how a product rounds its weight, with no knowledge of the cell around it.
#
# Bits that a product drops can be dropped beforehand without changing a single bit of its results. So the
# probe finds the fewest bits that the weight needs, and then whether the rest are rounded or cut off.


_ROUNDINGS: tuple[Literal["nearest", "truncate"], ...] = ("nearest", "truncate")
_FEWEST_BITS = 2
_REFILLS = 4
_TELLING_CHANGES = 16
"""If one bit fewer changes fewer results than this, they may be too coarse to show the weight's bits."""


def _with_sticky_bit(weight: Tensor, bits: int) -> Tensor:
    """Cut to `bits`, with the last one set if anything was cut. Rounding to fewer bits stays as it was."""
    pattern, dropped = as_real(weight).contiguous().view(torch.int32), FP32.bits - bits
    kept = pattern & -(1 << dropped)
    cut = (kept | (kept != pattern).int() << dropped).view(torch.float32)
    return torch.view_as_complex(cut) if weight.is_complex() else cut


def _rounded(weight: Tensor, rounding: Rounding, bits: int) -> Tensor:
    return round_to(weight, replace(TF32, bits=bits), rounding)


def _refilled(weight: Tensor, seed: int) -> Tensor:
    """With other low bits in each value."""
    return weight * (1 + torch.rand(weight.shape, generator=torch.Generator().manual_seed(seed)) / 64)


def _is_ambiguous(weight: Tensor, rounding: Rounding, bits: int) -> bool:
    """Whether another format happens to give the same values, as it may for a weight that has few."""
    rounded = _rounded(weight, rounding, bits)
    others = set(itertools.product(_ROUNDINGS, (bits, bits + 1))) - {(rounding, bits)}
    return any(_rounded(weight, *other).equal(rounded) for other in others)


def _values(result: Result) -> Tensor:
    return torch.cat([as_real(part).flatten().double().nan_to_num() for part in (result.y, *result.state)])


@dataclass(eq=False)
class PreRoundingProbe:
    box: BlackBox
    network: Network
    """Of one layer."""
    feed: LayerInputs

    def _results(self, network: Network) -> Tensor:
        return _values(self.box.run(network, self.feed))

    @cached_property
    def _usual(self) -> Tensor:
        return self._results(self.network)

    @cached_property
    def _repeats(self) -> bool:
        return self._usual.equal(self._results(self.network))

    def _with(self, name: str, weight: Tensor) -> Network:
        return self.network.with_weights(lambda other, value: weight if other == name else value)

    def _changes(self, name: str, weight: Tensor) -> int:
        return int((self._results(self._with(name, weight)) != self._usual).sum())

    def _changes_the_truth(self, name: str, weight: Tensor) -> bool:
        """A product that only feeds a choice, such as an argmax, needs few bits in any arithmetic."""
        before, after = (
            _values(reference(network, self.feed, self.box.request.device))
            for network in (self.network, self._with(name, weight))
        )
        return not before.equal(after)

    def observe(self, product: str) -> Observed:
        if (name := self.network.recurrence.product_weights.get(product)) is None:
            return Observed("unknown", reason="it has no weight for the probe to round")
        if not self._repeats:
            return Observed("unknown", reason="two equal calls give different results")
        weight = self.network.layers[0].params[name]
        if not weight.any():
            return Observed("unknown", reason="its weight is zero")
        refilled = (replace(self, network=self._with(name, _refilled(weight, n))) for n in range(_REFILLS))
        readings = (probe._read(name) for probe in itertools.chain([self], refilled))
        return next(filter(None, readings), Observed("unknown", reason="its weight has too few values"))

    def _read(self, name: str) -> Observed | None:
        """None if the weight's low bits cannot tell, as when it was saved in 16 bits or drawn on a grid."""
        weight = self.network.layers[0].params[name]
        if _with_sticky_bit(weight, EXACT_BITS + 2).equal(weight):
            return None

        def suffice(bits: int) -> bool:
            return not self._changes(name, _with_sticky_bit(weight, bits))

        if not suffice(EXACT_BITS + 2):
            return Observed("exact", FP32.bits)
        needed = bisect_left(range(EXACT_BITS + 2), True, _FEWEST_BITS, key=suffice)
        # A weight with few values may need fewer bits by chance, so finer formats are tried too.
        widths = range(max(needed - 2, _FEWEST_BITS), min(needed + 1, EXACT_BITS + 1))
        for bits, rounding in itertools.product(widths, _ROUNDINGS):
            rounded, coarser = (_rounded(weight, rounding, n) for n in (bits, bits - 1))
            if self._changes(name, rounded) or self._changes(name, coarser) < _TELLING_CHANGES:
                continue
            if _is_ambiguous(weight, rounding, bits):
                return None
            if not self._changes_the_truth(name, rounded):
                return Observed("unknown", reason="it only feeds a choice, which hides its rounding")
            return Observed(rounding, bits)
        return UNKNOWN


_STEPS, _ROWS = 40, 4
_TELLING = 32
"""A finding needs so many outputs that the rounding would have changed, had the backend not made it."""
_COARSE = Arithmetic(replace(BF16, dtype="float32", bits=2), "nearest")


def with_rounded(recurrence: Recurrence, inputs: Tensors, name: str, rounding: Arithmetic) -> Tensors:
    """`name` is that of an input, or of what an input is the logarithm of."""
    if name in inputs:
        return {**inputs, name: round_to(inputs[name], rounding.format, rounding.rounding)}
    assert isinstance(recurrence, LinearRecurrence)
    log = next(log for log, meaning in recurrence.log_inputs.items() if meaning == name)
    rounded = round_to(inputs[log].exp(), rounding.format, rounding.rounding)
    return {**inputs, log: rounded.clamp(min=torch.finfo(rounded.dtype).tiny).log()}


def _planted(network: Network, rows: int) -> LayerInputs:
    """With decays that are far from 0 and from 1, and a state that every format holds exactly."""
    recurrence, rng = network.recurrence, np.random.default_rng(0)
    assert isinstance(recurrence, LinearRecurrence)
    drawn = recurrence.draw_inputs(rng, _STEPS, rows, None)
    inputs = {name: x + x.sign() * 2.0**FP16.min_exponent for name, x in drawn.items()}  # No subnormals.
    for name in recurrence.log_inputs:
        inputs[name] = torch.from_numpy(-rng.uniform(0.05, 1, inputs[name].shape)).float()
    state = tuple(
        torch.from_numpy(rng.integers(-64, 65, s.shape) / 64).float() for s in network.initial_state(rows)
    )
    return LayerInputs(inputs, state).rearranged(lambda values: values.transpose(0, 1))


class InputProbe:
    def __init__(self, box: BlackBox, network: Network) -> None:
        assert isinstance(network.recurrence, LinearRecurrence)
        self.box, self.network, self.recurrence = box, network.first_layer(), network.recurrence
        self.feed = _planted(self.network, min(box.request.batch, _ROWS))
        self.plain = self._run(self.feed.inputs)

    def _run(self, inputs: Tensors) -> Result:
        return self.box.run(self.network, replace(self.feed, inputs=inputs))

    @cached_property
    def steady_steps(self) -> int:
        """How many of the first steps repeat bit for bit. With a stochastic state, only the first does."""
        return int((self._run(self.feed.inputs).y == self.plain.y).all(2).all(0).cumprod(0).sum())

    def _changes(self, left: Tensor, right: Tensor) -> int:
        steady = (outputs[:, : self.steady_steps].to(self.plain.y.dtype) for outputs in (left, right))
        return int(torch.ne(*steady).sum())

    def _is_unchanged(self, found: Result) -> bool:
        """An input may reach the outputs through one product, and the state through another."""
        if self.steady_steps == _STEPS and not torch.equal(found.state[0], self.plain.state[0]):
            return False
        return not self._changes(found.y, self.plain.y)

    def _passes_through(self, name: str, rounding: Arithmetic) -> bool:
        inputs = with_rounded(self.recurrence, self.feed.inputs, name, rounding)
        if not self._is_unchanged(self._run(inputs)):
            return False
        feeds, device = (self.feed, replace(self.feed, inputs=inputs)), self.box.request.device
        if self._changes(*(reference(self.network, feed, device).y for feed in feeds)) < _TELLING:
            return False
        # An input that is ignored would seem to be rounded too.
        coarse = with_rounded(self.recurrence, self.feed.inputs, name, _COARSE)
        return self._changes(self._run(coarse).y, self.plain.y) > 0

    def rounded_inputs(self) -> dict[str, str]:
        """Beyond the mode: it is meant to round the inputs that are not kept in fp32."""
        if not self.steady_steps:
            raise Unsupported("two runs of the backend differ from their first step")
        mode = self.box.request.mode.library.format
        follow_the_mode = [part.name for part in self.recurrence.inputs if not part.keep_fp32]
        found = {}
        for name in [*self.feed.inputs, *self.recurrence.log_inputs.values()]:
            labels = (label for label, each in INPUT_ROUNDINGS.items() if self._passes_through(name, each))
            label = next(labels, None)
            if label and not (name in follow_the_mode and INPUT_ROUNDINGS[label].format.bits == mode.bits):
                found[name] = label
        return found

    def state_format(self) -> str | None:
        state = self.plain.state[0].float()
        if state.unique().numel() < _TELLING // 4:
            return None
        return next((f.name for f in (BF16, FP16) if torch.equal(round_to(state, f, "nearest"), state)), None)
