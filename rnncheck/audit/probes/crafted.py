"""Probes that read a product's rounding from crafted weights.

A probe unit's product is S·(1 + δ) - S·1, with δ carried by the operand under test. All that is left is
S·δ, as that operand's rounding leaves it. With δ at three quarters of bit m, a product that keeps m bits
and rounds to nearest sees a whole bit, one that truncates sees none, and one that truncates to m + 1 bits
sees half. The unit's output tells which.

One call holds many cases: case j has its weights in unit j and its data at every j-th place, which is a
row of the state or a step of a row of the input. The gate that keeps the old state is shut throughout.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from rnncheck.audit.blackbox import BlackBox
from rnncheck.cells.gated import Gates
from rnncheck.cells.network import Network
from rnncheck.cells.protocol import Layer
from rnncheck.formats.modes import FP32
from rnncheck.schema.figures import ProductReading

EXACT_BITS = 20
"""A product that keeps more bits than this is called exact. The three-product modes keep 22."""


def unknown(reason: str) -> ProductReading:
    return ProductReading(rounding="unknown", reason=reason)


UNKNOWN = unknown("its rounding is of no kind that the probe knows")


_COARSE = range(2, EXACT_BITS + 1)
_FINE = range(EXACT_BITS + 1, FP32.bits + 1)
_LARGEST_SCALE_BIT = 12  # S stays far inside fp16's range.
_REPEATS = 32
_SHUT = -128.0
# A bit that fills the low part of a split operand, so that the split cannot also hold fp32's last bits.
_FILLER = 2.0**-12


class _Case(NamedTuple):
    operand: str
    bit: int

    @property
    def scale(self) -> float:
        return 2.0 ** min(self.bit, _LARGEST_SCALE_BIT)

    @property
    def base(self) -> float:
        return 1 + _FILLER * (self.bit in _FINE)

    @property
    def sent(self) -> float:
        """The part of the bit that the operand carries. Past fp32's last bits, a quarter would be lost."""
        return 1.0 if self.bit in _FINE else 0.75

    @property
    def candidates(self) -> tuple[float, ...]:
        return (0.0, 1.0) if self.bit in _FINE else (0.0, 0.5, 0.75, 1.0)

    def pair(self, operand: str) -> list[float]:
        return [self.base + self.sent * 2.0**-self.bit, self.base] if operand == self.operand else [1.0, 1.0]


_OPERANDS = ("data", "weights")
_CASES = [_Case(operand, bit) for operand in _OPERANDS for bit in (*_COARSE, *_FINE)]


@dataclass(frozen=True)
class CraftedWeightProbe:
    """A probe of one product of a GRU or an LSTM, at the sizes of `like`'s first layer."""

    box: BlackBox
    cell: Gates
    like: Network
    product: str

    @property
    def _of_inputs(self) -> bool:
        return self.product in self.like.recurrence.input_products

    def _network(self, cases: list[_Case]) -> Network:
        first, keep = self.like.layers[0], self.cell.keep_gate
        params = {name: torch.zeros_like(weight) for name, weight in first.params.items()}
        by_gate = (len(self.cell.gates), -1)
        matrix = params[f"weight_{self.product}"].unflatten(0, by_gate)  # [gate, unit, column]
        scales = torch.tensor([case.scale for case in cases])
        pairs = torch.tensor([case.pair("weights") for case in cases]) * torch.stack([scales, -scales], 1)
        matrix[:, : len(cases), :2] = pairs[:, : matrix.shape[2]]
        matrix[keep] = 0
        matrix[keep, :, 0] = _SHUT
        # With no second column, the bias has to cancel the first.
        if matrix.shape[2] == 1 and (bias := params.get(f"bias_{self.product}")) is not None:
            bias = bias.view(by_gate)
            bias[:, : len(cases)] = -scales * torch.tensor([case.base for case in cases]) / 2
            bias[keep] = 0
        return Network((Layer(first.recurrence, params),))

    def _exact_output(self, product: Tensor) -> Tensor:
        gates = product.unsqueeze(-1).repeat(1, len(self.cell.gates))
        gates[:, self.cell.keep_gate] = _SHUT / 2
        products = (gates, torch.zeros_like(gates))[:: 1 if self._of_inputs else -1]
        state = (torch.zeros_like(gates[:, :1]),) * len(self.cell.state_names)
        return self.cell.update(products[0], products[1], state)[0][:, 0]

    def _candidates(self, case: _Case) -> tuple[list[float], float]:
        """The output for each of the case's candidates, and how near to one an output must be."""
        product = torch.tensor(case.candidates, dtype=torch.float64) * case.scale * 2.0 ** -(case.bit + 1)
        outputs = self._exact_output(product).tolist()
        return outputs, min(high - low for low, high in pairwise(outputs)) / 3

    def _decode(self, case: _Case, found: float) -> float | None:
        """How much of the case's bit reached the output. None if the output fits no candidate."""
        outputs, tolerance = self._candidates(case)
        fits = (part for part, y in zip(case.candidates, outputs, strict=True) if abs(found - y) < tolerance)
        return next(fits, None)

    def _outputs(self, cases: list[_Case], places: int) -> Tensor:
        """The output at each place. Case j has every len(cases)-th place from j on."""
        box, recurrence = self.box, self.like.recurrence
        network, batch, device = self._network(cases), box.request.batch, box.request.device
        width = recurrence.inputs[0].size
        which_case = torch.arange(places, device=device) % len(cases)
        data = torch.zeros(places, width if self._of_inputs else recurrence.width, device=device)
        pairs = torch.tensor([case.pair("data") for case in cases], device=device) / 2
        data[:, :2] = pairs[which_case, : data.shape[1]]
        state = network.initial_state(batch)
        if self._of_inputs:
            y = box.outputs(network, {"x": data.view(batch, -1, width)}, state).flatten(0, 1)
        else:
            x = torch.zeros(batch, width)
            y = box.first_step(network, {"x": x}, (data[None], *state[1:]), box.short_steps)
        return y.gather(1, which_case.to(y.device)[:, None]).flatten().to("cpu", torch.float64)

    def _run(self, cases: list[_Case]) -> Iterator[Tensor]:
        """Each case's outputs, at its places."""
        places = self.box.request.batch * (self.box.whole_steps if self._of_inputs else 1)
        size = min(places, self.like.recurrence.width)
        for start in range(0, len(cases), size):
            together = cases[start : start + size]
            outputs = self._outputs(together, places)
            yield from (outputs[j :: len(together)] for j in range(len(together)))

    def _varies(self, case: _Case) -> bool:
        outputs = torch.stack([places[0] for places in self._run([case] * _REPEATS)])
        return bool(outputs.max() - outputs.min() > self._candidates(case)[1])

    def _at_random(self, operand: str, seen: dict[int, float | None]) -> ProductReading | None:
        """The first case that an operand does not hold whole is a tie, which only chance breaks both ways."""
        tie = next((bit for bit in _COARSE if seen[bit] != 0.75), None)
        if tie is None or not self.box.implementation.third_party or not self._varies(_Case(operand, tie)):
            return None
        while tie - 1 in _COARSE and self._varies(_Case(operand, tie - 1)):  # It looked whole by chance.
            tie -= 1
        return ProductReading(rounding="stochastic", bits=tie + 1)

    def observe(self) -> ProductReading:
        """The coarser treatment of the two operands."""
        outputs, both = zip(_CASES, self._run(_CASES), strict=True), []
        arrived = {case: self._decode(case, float(places.median())) for case, places in outputs}
        for operand in _OPERANDS:
            seen = {case.bit: part for case, part in arrived.items() if case.operand == operand}
            both.append(self._at_random(operand, seen) or _rounding(seen))
        return min(both, key=lambda found: (found.bits or 0, found.rounding == "nearest"))


def _rounding(seen: dict[int, float | None]) -> ProductReading:
    if seen[EXACT_BITS] == 0.75:
        bits = max((bit for bit in _FINE if seen[bit]), default=EXACT_BITS)
        return ProductReading(rounding="exact", bits=bits)
    last = max((bit for bit in _COARSE if seen[bit] != 0), default=None)
    if last is not None and seen[last] == 1:
        return ProductReading(rounding="nearest", bits=last)
    if last is not None and seen[last] == 0.5:
        return ProductReading(rounding="truncate", bits=last + 1)
    return UNKNOWN


_BITS = range(4, 13)
_WEIGHT = 2.0 ** _BITS[0]
# The last unit is watched. In the recurrent product it must be neither of the two that hold the data.
_LEAST_WIDTH = {"ih": 2, "hh": 3}


def _output(box: BlackBox, network: Network, product: str, small: float, large: float) -> Tensor:
    batch = box.request.batch
    x, state = torch.zeros(batch, network.recurrence.inputs[0].size), network.initial_state(batch)
    data = x if product == "ih" else state[0][0]
    data[:, 0], data[:, 1] = small, large
    return box.first_step(network, {"x": x}, state, box.short_steps)[:, -1]


def observe_quantised(box: BlackBox, like: Network, product: str) -> ProductReading | None:
    """The bits of a product of torch's cells. None unless it is quantised, or is set to be and is too narrow.

    A floating-point operand keeps a small value whatever stands beside it. A dynamically quantised one loses
    it once a large value shares its scale, even one that meets only weights of zero. The smallest value that
    survives beside a 1 gives the bits.
    """
    network = like.first_layer().with_weights(lambda _, weight: torch.zeros_like(weight))
    matrix = network.layers[0].params[f"weight_{product}"]
    if matrix.shape[1] < _LEAST_WIDTH[product]:
        is_set = box.request.mode.is_quantised
        return unknown("too narrow to probe for int8") if is_set else None
    matrix[:, 0] = _WEIGHT
    without = _output(box, network, product, 0.0, 1.0)

    def survives(bit: int, beside: float) -> bool:
        """Three quarters of a bit are rounded up if that bit is kept, and down if it is not."""
        return not torch.equal(_output(box, network, product, 0.75 * 2.0**-bit, beside), without)

    if survives(_BITS[-1], beside=1.0) or not survives(_BITS[-1], beside=0.0):
        return None
    return ProductReading(rounding="quantised", bits=next(b for b in _BITS if not survives(b, 1.0)) - 1)
