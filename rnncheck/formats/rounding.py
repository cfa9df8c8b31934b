"""Rounding fp32 values: to a narrower float format, stochastically, or to scaled integers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rnncheck.formats.codecs import StateCodec
from rnncheck.formats.modes import FP32, TF32, Arithmetic, Format, Quantiser, Rounding

_EXPONENT = 0x7F800000
_SMALLEST_SCALE = torch.finfo(torch.float32).tiny
_INT16 = torch.iinfo(torch.int16)
_TERMS_AT_ONCE = 1 << 22


def round_to(x: Tensor, format: Format, rounding: Rounding) -> Tensor:
    """The fp32 tensor `x` with each value moved onto `format`'s grid.

    "nearest" breaks ties to even and overflows to infinity. "truncate" goes toward zero. NaN stays NaN,
    and subnormals are kept.
    """
    dropped = FP32.bits - format.bits
    if rounding == "exact" or not dropped:
        return x
    if x.is_complex():
        return torch.view_as_complex(round_to(torch.view_as_real(x.resolve_conj()), format, rounding))
    if format.dtype != FP32.dtype and rounding == "nearest":
        return x.to(getattr(torch, format.dtype)).float()
    if format.min_exponent != FP32.min_exponent:
        raise NotImplementedError(f"no hardware truncates to {format.name}")
    # Emulation rounds a small tensor at every step, and numpy's operators take a fifth of the time to start.
    if type(x) is Tensor and x.is_cpu and x.ndim:
        values = x.numpy(force=True)
        rounded = _cut(values.view(np.int32), dropped, rounding).view(np.float32)
        np.copyto(rounded, values, where=np.isnan(values))
        return torch.from_numpy(rounded)
    return torch.where(x.isnan(), x, _cut(x.view(torch.int32), dropped, rounding).view(torch.float32))


def _cut(bits: Any, dropped: int, rounding: Rounding) -> Any:
    if rounding == "nearest":
        bits = bits + ((bits >> dropped) & 1) + ((1 << (dropped - 1)) - 1)
    return bits & -(1 << dropped)


def operand(x: Tensor, arithmetic: Arithmetic) -> tuple[Tensor, ...]:
    """What a product sees of `x`: one part, or a high and a low one."""
    if arithmetic.products == 1:
        return (round_to(x, arithmetic.format, arithmetic.rounding),)
    # An fp16 split is scaled into range, which leaves fp16's mantissa with fp32's exponents: TF32's grid.
    high = round_to(x, TF32, "nearest")
    # A TF32 low part goes to the tensor core uncut, and an fp16 one through a conversion.
    return high, round_to(x - high, TF32, "truncate" if arithmetic.format == TF32 else "nearest")


def round_stochastically(x: Tensor, format: Format, generator: torch.Generator) -> Tensor:
    """The fp32 tensor `x` on the grid of a narrow `format`, subnormals included.

    A value on the grid stays as it is. NaN stays NaN, and one past the format's range becomes infinite.
    """
    binade = (x.view(torch.int32) & _EXPONENT).view(torch.float32)
    spacing = binade.clamp(2.0**format.min_exponent, 2.0**FP32.max_exponent) * 2.0**-format.bits
    in_spacings = x / spacing
    below = in_spacings.floor()
    goes_up = torch.rand(x.shape, generator=generator, device=x.device) < in_spacings - below
    return ((below + goes_up) * spacing).to(getattr(torch, format.dtype)).float()


def round_trip(x: Tensor, codec: StateCodec, key_axis: int, generator: torch.Generator) -> Tensor:
    """The fp32 state `x` as it is read back once `codec` has stored it. What is not finite stays so."""
    if codec.scaled_to is None:
        return _onto_grid(x, codec, generator)
    scale = (x.abs().amax(key_axis, keepdim=True) / codec.scaled_to).clamp_min(_SMALLEST_SCALE)
    return _onto_grid((x / scale).clamp(-codec.scaled_to, codec.scaled_to), codec, generator) * scale


def _onto_grid(x: Tensor, codec: StateCodec, generator: torch.Generator) -> Tensor:
    if codec.stochastic:
        return round_stochastically(x, codec.format, generator)
    return x.round() if codec.is_integer else round_to(x, codec.format, "nearest")


# The integers of an int8 matrix product.


@dataclass(frozen=True, eq=False)
class Integers:
    """A matrix as (values - zero_point) · scale."""

    values: Tensor
    """[rows, columns]: int8 for a weight, and unsigned whole numbers in fp32 for data."""
    scale: Tensor
    """fp32 [1] or [rows]"""
    zero_point: Tensor
    """Shaped like `scale`."""

    def real(self) -> Tensor:
        return (self.values.float() - self.zero_point[:, None]) * self.scale[:, None]


@dataclass(frozen=True)
class StoredInt8:
    """The choices that an already quantised file has made."""

    weights: tuple[Integers, ...] = ()
    full_range: bool = False
    """Whether it is in torch's oldest form, which gives the data all 8 bits and keeps none spare."""
    stepwise: bool = False
    """Whether it is one of torch's cells, which takes one step a call."""


def quantise_weight(weight: Tensor, quantiser: Quantiser, stored: StoredInt8) -> Integers:
    """The file's own integers if `weight` was made from them, or else new, symmetric ones."""
    weight = weight.detach().to("cpu", torch.float32)
    for integers in stored.weights:
        if integers.values.shape == weight.shape and torch.equal(integers.real(), weight):
            return integers
    largest = weight.abs().amax(1 if quantiser.per_row else (0, 1), keepdim=True)
    scale = (largest / quantiser.weight_levels).clamp_min(_SMALLEST_SCALE)
    levels = weight * scale.reciprocal() if quantiser.by_reciprocal else weight / scale
    values = levels.round().clamp(-128, 127).to(torch.int8)
    return Integers(values, scale[:, 0], torch.zeros(len(scale), dtype=torch.int8))


def quantise_data(data: Tensor, quantiser: Quantiser, others: Tensor | None = None) -> Integers:
    """`data` as a matrix, on the nearest of 2^bits levels that span its values, zero and any `others`."""
    top = 2**quantiser.data_bits - 1
    spanned = data if others is None else torch.cat([data.flatten(), others.to(data)])
    low, high = spanned.min().clamp_max(0), spanned.max().clamp_min(0)
    scale = ((high - low) / top).clamp_min(_SMALLEST_SCALE).reshape(1)
    zero_point = (-low / scale).round()
    return Integers(((data.flatten(0, -2) / scale).round() + zero_point).clamp(0, top), scale, zero_point)


def lost_to_saturation(data: Integers, weight: Integers) -> Tensor:
    """What is added to data·weightᵀ when each two neighbouring terms are summed in a saturating int16."""

    def in_pairs(values: Tensor) -> Tensor:
        return torch.nn.functional.pad(values.to(data.values), (0, values.shape[1] % 2)).unflatten(1, (-1, 2))

    weight_pairs, lost = in_pairs(weight.values), []
    for rows in in_pairs(data.values).split(max(1, _TERMS_AT_ONCE // weight.values.numel())):
        sums = torch.einsum("npk,opk->pno", rows, weight_pairs)
        lost.append((sums.clamp(_INT16.min, _INT16.max) - sums).sum(0))
    return torch.cat(lost) * data.scale * weight.scale.to(data.scale)
