"""Probes that round a weight or an input beforehand, and look for results that keep every bit.

Bits that a backend drops can be dropped beforehand without changing a single bit of its results. That shows
how it rounds, with no knowledge of the cell around it.
"""

import itertools
from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from rnncheck.audit.blackbox import BlackBox
from rnncheck.audit.probes.crafted import EXACT_BITS, UNKNOWN, unknown
from rnncheck.backends.protocol import Unsupported
from rnncheck.backends.reference import reference
from rnncheck.backends.runner import Result
from rnncheck.cells.inputs import LayerInputs, Tensors, as_real
from rnncheck.cells.network import Network
from rnncheck.cells.protocol import Recurrence
from rnncheck.formats.modes import BF16, FP16, FP32, TF32, Arithmetic, Rounding
from rnncheck.formats.rounding import round_to
from rnncheck.schema.figures import INPUT_ROUNDINGS, ProductReading

_ROUNDINGS: tuple[Literal["nearest", "truncate"], ...] = ("nearest", "truncate")
_FEWEST_BITS = 2
_REFILLS = 4
_TELLING_RESULTS = 16
"""The results that one bit fewer of a weight must change, or they may be too coarse to show its bits."""

_STEPS, _ROWS = 40, 4
_TELLING_OUTPUTS = 32
"""The outputs that an input's rounding would have changed, had the backend not made it, for a finding."""
_COARSE = Arithmetic(replace(BF16, dtype="float32", bits=_FEWEST_BITS), "nearest")


@dataclass(eq=False)
class PreRoundingProbe:
    """One call to a network of one layer, which is compared with the same call on rounded values."""

    box: BlackBox
    network: Network
    feed: LayerInputs

    @cached_property
    def found(self) -> Result:
        return self.box.run(self.network, self.feed)

    @cached_property
    def truth(self) -> Result:
        return reference(self.network, self.feed, self.box.request.device)

    @cached_property
    def again(self) -> Result:
        return self.box.run(self.network, self.feed)

    def with_weight(self, name: str, weight: Tensor) -> "PreRoundingProbe":
        return replace(
            self, network=self.network.with_weights(lambda other, w: weight if other == name else w)
        )

    def with_input(self, name: str, rounding: Arithmetic) -> "PreRoundingProbe":
        inputs = with_rounded(self.network.recurrence, self.feed.inputs, name, rounding)
        return replace(self, feed=replace(self.feed, inputs=inputs))


def _changes(left: Result, right: Result) -> int:
    """How many of the outputs and the final state's values differ."""
    pairs = zip((left.y, *left.state), (right.y, *right.state), strict=True)
    return sum(int((as_real(a).nan_to_num() != as_real(b).nan_to_num()).sum()) for a, b in pairs)


def _with_sticky_bit(weight: Tensor, bits: int) -> Tensor:
    """`weight` cut to `bits`, the last of which is set if anything was cut. Coarser roundings stay equal."""
    pattern, dropped = as_real(weight).contiguous().view(torch.int32), FP32.bits - bits
    kept = pattern & -(1 << dropped)
    cut = (kept | (kept != pattern).int() << dropped).view(torch.float32)
    return torch.view_as_complex(cut) if weight.is_complex() else cut


def _rounded(weight: Tensor, rounding: Rounding, bits: int) -> Tensor:
    return round_to(weight, replace(TF32, bits=bits), rounding)


def _refilled(weight: Tensor, seed: int) -> Tensor:
    """`weight` with other low bits in each value."""
    return weight * (1 + torch.rand(weight.shape, generator=torch.Generator().manual_seed(seed)) / 64)


def _is_ambiguous(weight: Tensor, rounding: Rounding, bits: int) -> bool:
    """Whether another format happens to give the same values, as it may for a weight that has few."""
    rounded = _rounded(weight, rounding, bits)
    others = set(itertools.product(_ROUNDINGS, (bits, bits + 1))) - {(rounding, bits)}
    return any(_rounded(weight, *other).equal(rounded) for other in others)


def observe_weight(probe: PreRoundingProbe, product: str) -> ProductReading:
    """How a product rounds its weight: the fewest bits that it needs, and what becomes of the rest."""
    if (name := probe.network.recurrence.product_weights.get(product)) is None:
        return unknown("it has no weight for the probe to round")
    if _changes(probe.found, probe.again):
        return unknown("two equal calls give different results")
    weight = probe.network.layers[0].params[name]
    if not weight.any():
        return unknown("its weight is zero")
    refilled = (probe.with_weight(name, _refilled(weight, seed)) for seed in range(_REFILLS))
    readings = (_read_weight(each, name) for each in itertools.chain([probe], refilled))
    return next(filter(None, readings), unknown("its weight has too few values"))


def _read_weight(probe: PreRoundingProbe, name: str) -> ProductReading | None:
    """None if the weight's low bits cannot tell, as when it was saved in 16 bits or drawn on a grid."""
    weight = probe.network.layers[0].params[name]
    if _with_sticky_bit(weight, EXACT_BITS + 2).equal(weight):
        return None

    def changes(other: Tensor) -> int:
        return _changes(probe.with_weight(name, other).found, probe.found)

    def suffice(bits: int) -> bool:
        return not changes(_with_sticky_bit(weight, bits))

    if not suffice(EXACT_BITS + 2):
        return ProductReading(rounding="exact", bits=FP32.bits)
    needed = bisect_left(range(EXACT_BITS + 2), True, _FEWEST_BITS, key=suffice)
    # A weight with few values may need fewer bits by chance, so finer formats are tried too.
    widths = range(max(needed - 2, _FEWEST_BITS), min(needed + 1, EXACT_BITS + 1))
    for bits, rounding in itertools.product(widths, _ROUNDINGS):
        rounded, coarser = (_rounded(weight, rounding, n) for n in (bits, bits - 1))
        if changes(rounded) or changes(coarser) < _TELLING_RESULTS:
            continue
        if _is_ambiguous(weight, rounding, bits):
            return None
        if not _changes(probe.with_weight(name, rounded).truth, probe.truth):  # As before an argmax.
            return unknown("it only feeds a choice, which hides its rounding")
        return ProductReading(rounding=rounding, bits=bits)
    return UNKNOWN


def with_rounded(recurrence: Recurrence, inputs: Tensors, name: str, rounding: Arithmetic) -> Tensors:
    """`inputs` with one of them rounded. `name` may also be what an input is the logarithm of."""
    if name in inputs:
        return {**inputs, name: round_to(inputs[name], rounding.format, rounding.rounding)}
    log = next(log for log, meaning in recurrence.log_inputs.items() if meaning == name)
    rounded = round_to(inputs[log].exp(), rounding.format, rounding.rounding)
    return {**inputs, log: rounded.clamp(min=torch.finfo(rounded.dtype).tiny).log()}


def input_probe(box: BlackBox, like: Network) -> PreRoundingProbe:
    """A probe of a linear cell, with decays far from 0 and from 1, and a state that every format holds."""
    network, rows, rng = like.first_layer(), min(box.request.batch, _ROWS), np.random.default_rng(0)
    recurrence, state = network.recurrence, network.initial_state(rows)
    drawn = recurrence.draw_inputs(rng, _STEPS, rows, None)
    inputs = {name: x + x.sign() * 2.0**FP16.min_exponent for name, x in drawn.items()}  # No subnormals.
    steepest = max(-1.0, recurrence.steepest_log_decay)
    for name in recurrence.log_inputs:
        inputs[name] = torch.from_numpy(steepest * rng.uniform(0.05, 1, inputs[name].shape)).float()
    if box.takes_state:
        state = tuple(torch.from_numpy(rng.integers(-64, 65, part.shape) / 64).float() for part in state)
    return PreRoundingProbe(box, network, LayerInputs(inputs, state).rearranged(lambda x: x.transpose(0, 1)))


def rounded_inputs(probe: PreRoundingProbe) -> dict[str, str]:
    """The format that each input passes through, unless the mode is meant to round it so."""
    usual, recurrence = probe.found, probe.network.recurrence
    # With a stochastic state, only the first step repeats bit for bit.
    steady_steps = int((probe.again.y == usual.y).all(2).all(0).cumprod(0).sum())
    if not steady_steps:
        raise Unsupported("two runs of the backend differ from their first step")

    def changed_outputs(left: Result, right: Result) -> int:
        return int(torch.ne(*(each.y[:, :steady_steps].to(usual.y.dtype) for each in (left, right))).sum())

    def passes_through(name: str, rounding: Arithmetic) -> bool:
        rounded = probe.with_input(name, rounding)
        # An input may reach the outputs through one product, and the state through another.
        changes = _changes if steady_steps == _STEPS else changed_outputs
        if changes(rounded.found, usual) or changed_outputs(rounded.truth, probe.truth) < _TELLING_OUTPUTS:
            return False
        # An input that is ignored would seem to be rounded too.
        return changed_outputs(probe.with_input(name, _COARSE).found, usual) > 0

    mode_bits = probe.box.request.mode.library.format.bits
    follow_the_mode = [part.name for part in recurrence.inputs if not part.keep_fp32]
    found = {}
    for name in [*probe.feed.inputs, *recurrence.log_inputs.values()]:
        label = next((label for label, each in INPUT_ROUNDINGS.items() if passes_through(name, each)), None)
        if label and not (name in follow_the_mode and INPUT_ROUNDINGS[label].format.bits == mode_bits):
            found[name] = label
    return found


def state_format(probe: PreRoundingProbe) -> str | None:
    """The 16-bit format that holds all of the final state's largest part, if one does."""
    state = max(probe.found.state, key=torch.numel).float()
    if state.unique().numel() < _TELLING_OUTPUTS // 4:
        return None
    return next((f.name for f in (BF16, FP16) if torch.equal(round_to(state, f, "nearest"), state)), None)
