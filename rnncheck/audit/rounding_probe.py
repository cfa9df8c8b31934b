"""Reading off how a backend rounds the operands of its two products.

The probe network's product is S·(1 + δ) - S·1, with δ carried by the operand under test. All that is left
is S·δ, as that operand's rounding leaves it. With δ at three quarters of bit m, a product that keeps m bits
and rounds to nearest sees a whole bit, one that truncates sees none, and one that truncates to m + 1 bits
sees half. The cell's output tells which.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor

from rnncheck.audit.blackbox import BlackBox
from rnncheck.precision.modes import FP32
from rnncheck.report.schema import ObservedRounding
from rnncheck.workload.cells import CELLS
from rnncheck.workload.feed import zero_state
from rnncheck.workload.network import Network

Which = Literal["ih", "hh"]

EXACT_BITS = 20
"""A product that keeps more bits than this is called exact. The three-product modes keep 22."""

_FEWEST_BITS = 2
_LARGEST_SCALE_BIT = 12  # S stays far inside fp16's range.
_FRACTIONS = (0.0, 0.5, 0.75, 1.0)
# A bit that fills the low part of a split operand, so that the split cannot also hold fp32's last bits.
_FILLER = 2.0**-12


@dataclass(frozen=True)
class Observed:
    rounding: ObservedRounding
    bits: int | None = None


UNKNOWN = Observed("unknown")


@dataclass(frozen=True)
class _Probe:
    box: BlackBox
    like: Network
    which: Which
    operand: Literal["data", "weights"]

    def _case(self, bit: int, fraction: float, filler: float) -> tuple[Network, Tensor, tuple[Tensor, ...]]:
        scale = 2.0 ** min(bit, _LARGEST_SCALE_BIT)
        tested = torch.tensor([1 + filler + fraction * 2.0**-bit, 1 + filler])
        data, weights = (tested, torch.ones(2)) if self.operand == "data" else (torch.ones(2), tested)
        layer = [torch.zeros_like(weight) for weight in self.like.weights[0]]
        network = Network(self.like.cell, (tuple(layer),))
        batch = self.box.request.shape.batch
        x, state = torch.zeros(batch, network.input_size), zero_state(network, batch)
        index = 0 if self.which == "ih" else 1
        matrix, vector = layer[index], (x, state[0][0])[index]
        used = min(2, matrix.shape[1])
        vector[:, :used] = (data / 2)[:used]
        matrix[:, :used] = (weights * torch.tensor([scale, -scale]))[:used]
        if used == 1 and len(layer) == 4:  # With one column, the bias has to cancel it.
            layer[2 + index] -= scale * (1 + filler) / 2
        return network, x, state

    def _exact(self, bit: int, fraction: float, filler: float) -> float:
        network, x, state = self._case(bit, fraction, filler)
        w_ih, w_hh, *biases = (weight.double() for weight in network.weights[0])
        b_ih, b_hh = biases or (0.0, 0.0)
        row = tuple(part[0, 0].double() for part in state)
        new = CELLS[network.cell].update(w_ih @ x[0].double() + b_ih, w_hh @ row[0] + b_hh, row)
        return float(new[0][-1])

    def seen(self, bit: int, fraction: float = 0.75, filler: float = 0.0) -> float | None:
        """How much of `bit` reached the output, in every row. None if the output fits no candidate."""
        found = self.box.first_step(*self._case(bit, fraction, filler))[:, -1]
        candidates = {f: self._exact(bit, f, filler) for f in (_FRACTIONS if fraction < 1 else (0.0, 1.0))}
        values = sorted(candidates.values())
        tolerance = min(high - low for low, high in pairwise(values)) / 3
        return next((f for f, y in candidates.items() if bool(((found - y).abs() < tolerance).all())), None)

    def observe(self) -> Observed:
        bit, seen = EXACT_BITS, self.seen(EXACT_BITS)
        if seen == 0.75:
            finer = range(FP32.bits, EXACT_BITS, -1)
            return Observed("exact", next((b for b in finer if self.seen(b, 1.0, _FILLER)), EXACT_BITS))
        if seen == 0:
            # Bisect for the last bit of which anything is seen.
            bit, seen, lost = _FEWEST_BITS - 1, None, EXACT_BITS
            while lost - bit > 1:
                middle = (bit + lost) // 2
                if (there := self.seen(middle)) == 0:
                    lost = middle
                else:
                    bit, seen = middle, there
        if seen == 1:
            return Observed("nearest", bit)
        return Observed("truncate", bit + 1) if seen == 0.5 else UNKNOWN


def observe(box: BlackBox, like: Network, which: Which) -> Observed:
    """The coarser treatment of the two operands of one product, at the sizes of `like`'s first layer."""
    both = [_Probe(box, like, which, operand).observe() for operand in ("data", "weights")]
    return min(both, key=lambda found: (found.bits or 0, found.rounding != "truncate"))
