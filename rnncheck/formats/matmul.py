"""Matrix products as a GPU takes them: rounded operands, and a bit-exact model of tensor cores' sums."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from rnncheck.errors import InputError, unknown_name
from rnncheck.formats.modes import EXACT, FLOAT_MODES, FP32, TF32, Arithmetic, Format
from rnncheck.formats.rounding import operand


@dataclass(frozen=True)
class TensorCore:
    tf32_block: int
    """Products summed at once. 16-bit operands go twice as many."""
    fraction_bits: int
    """Bits kept below the largest exponent of a block."""
    exponent_floor: int


ARCHITECTURES = {
    "sm80": TensorCore(4, 24, -132),
    "sm90": TensorCore(8, 25, -133),
    "sm100": TensorCore(8, 25, -133),
}
_DOT_MODES = {name: mode.kernel for name, mode in FLOAT_MODES.items() if mode.kernel.seen_as[0] != "exact"}

_NO_PART = -10_000  # The exponent of a zero: below any floor, also when added to another.
_TERMS_AT_ONCE = 1 << 22


def _exponents(x: Tensor, floor: int) -> Tensor:
    return torch.where(x == 0, _NO_PART, (torch.frexp(x).exponent - 1).clamp(min=floor))


def _cut_to_fp32(x: Tensor) -> Tensor:
    """The sums cut toward zero to fp32, as float64. A sum past fp32's range becomes infinite."""
    unit = _power_of_two(_exponents(x, FP32.min_exponent).clamp(FP32.min_exponent, 900) - FP32.bits)
    return ((x / unit).trunc() * unit).float().double()


def _power_of_two(exponent: Tensor) -> Tensor:
    # From its bits: pow and exp2 are not exact on every device.
    return ((exponent.long() + 1023) << 52).view(torch.float64)


def _sum_blocks(a: Tensor, b: Tensor, total: Tensor, format: Format, core: TensorCore) -> Tensor:
    block = core.tf32_block * (1 if format == TF32 else 2)
    # float64 holds every product, and every sum of cut terms, exactly. The axes are [..., M, K, N].
    a, b, total = a.double().unsqueeze(-1), b.double().unsqueeze(-3), total.double()
    parts = (a, b, _exponents(a, format.min_exponent), _exponents(b, format.min_exponent))
    for left, right, left_exp, right_exp in zip(*(part.split(block, -2) for part in parts), strict=True):
        top = torch.maximum((left_exp + right_exp).amax(-2), _exponents(total, FP32.min_exponent))
        unit = _power_of_two(top.clamp(core.exponent_floor, 900) - core.fraction_bits)
        units = (left * right / unit.unsqueeze(-2)).trunc().sum(-2) + (total / unit).trunc()
        total = _cut_to_fp32(units * unit) + 0.0  # The hardware has no negative zero for a sum.
    return total.float()


def accumulate(a: Tensor, b: Tensor, c: Tensor | None, format: Format, core: TensorCore) -> Tensor:
    """a @ b + c as `core` sums it, for operands that are already rounded."""
    shape = (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    total = a.new_zeros(shape) if c is None else c.expand(shape)
    if not total.numel() or not a.shape[-1]:
        return total.clone()
    rows = max(1, _TERMS_AT_ONCE // (2 * core.tf32_block * total[..., 0, :].numel()))
    pieces = zip(a.split(rows, -2), total.split(rows, -2), strict=True)
    return torch.cat([_sum_blocks(left, b, start, format, core) for left, start in pieces], -2)


def emulated_dot(a: Tensor, b: Tensor, c: Tensor | None = None, *, mode: str, arch: str = "sm90") -> Tensor:
    """`a @ b + c` with the very bits that a tensor core gives, computed on any device.

    a is [..., M, K], b is [..., K, N] and c broadcasts to [..., M, N]; all are fp32, as is the result.
    `mode` says how the operands are cut first: "tf32" truncates, as `tl.dot` does; "tf32-rn", "fp16" and
    "bf16" round to nearest even. `arch` is "sm80", "sm90" or "sm100". Infinities and NaN propagate as in
    IEEE arithmetic. The result carries no gradient.
    """
    mode, arch = str(mode).strip().lower(), str(arch).strip().lower().replace("_", "")
    if mode not in _DOT_MODES:
        raise unknown_name("single-product mode", mode, _DOT_MODES)
    if arch not in ARCHITECTURES:
        raise unknown_name("architecture", arch, ARCHITECTURES)
    given = {"a": a, "b": b} | ({} if c is None else {"c": c})
    for name, tensor in given.items():
        if not isinstance(tensor, Tensor) or tensor.dtype != torch.float32:
            found = getattr(tensor, "dtype", type(tensor).__name__)
            raise InputError(f"{name} must be a torch.float32 tensor, not {found}.")
    shapes = ", ".join(f"{name} is {list(tensor.shape)}" for name, tensor in given.items())
    misfit = InputError(f"a @ b + c needs [..., M, K], [..., K, N] and [..., M, N], but {shapes}.")
    if a.ndim < 2 or b.ndim < 2 or a.shape[-1] != b.shape[-2]:
        raise misfit
    try:
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        c = None if c is None else c.detach().expand(*batch, a.shape[-2], b.shape[-1])
    except RuntimeError:
        raise misfit from None
    arithmetic = _DOT_MODES[mode]
    (left,), (right,) = operand(a.detach(), arithmetic), operand(b.detach(), arithmetic)
    return accumulate(left, right, c, arithmetic.format, ARCHITECTURES[arch])


_Parts = tuple[Tensor, ...]

_SPLIT_TERMS = 128
"""The most terms after which the split modes start a new tensor-core sum."""


@dataclass(frozen=True)
class Product:
    """The arithmetic of data·weightsᵀ and of its two backward products."""

    data: Arithmetic = EXACT
    weights: Arithmetic = EXACT
    data_grad: Arithmetic = EXACT
    weight_grad: Arithmetic = EXACT
    accumulator: tuple[Format, TensorCore] | None = None
    """The tensor core that sums the forward product. None sums in plain fp32, which is far quicker."""

    @classmethod
    def all_in(cls, arithmetic: Arithmetic) -> "Product":
        return cls(arithmetic, arithmetic, arithmetic, arithmetic)


_PLAIN = Product()


def _on_tensor_core(format: Format, core: TensorCore, is_split: bool, left: Tensor, right: Tensor) -> Tensor:
    terms = _SPLIT_TERMS if is_split else left.shape[1]
    pieces = zip(left.split(terms, 1), right.split(terms), strict=True)
    return torch.stack([accumulate(*piece, None, format, core) for piece in pieces]).sum(0)


def _summed(dot: Callable[[Tensor, Tensor], Tensor], a: _Parts, b: _Parts) -> Tensor:
    """All products of the two operands' parts, but for low times low."""
    large = dot(a[0], b[0])
    if len(a) == len(b) == 1:
        return large
    small = [dot(low, b[0]) for low in a[1:]] + [dot(a[0], low) for low in b[1:]]
    return large + sum(small[1:], small[0])


class _Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, data: Tensor, weight: Tensor, layer: "RoundedLinear") -> Tensor:
        ctx.save_for_backward(data)
        ctx.layer = layer
        return layer.times(data)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:  # type: ignore[override]
        product: Product = ctx.layer.product
        for_data = operand(grad, product.data_grad)
        same = product.weight_grad == product.data_grad
        for_weight = for_data if same else operand(grad, product.weight_grad)
        data = operand(ctx.saved_tensors[0], product.weight_grad)
        return (
            _summed(torch.mm, for_data, ctx.layer.backward_parts),
            _summed(torch.mm, tuple(part.T for part in for_weight), data),
            None,
        )


class RoundedLinear:
    """`linear(data, weight, bias)` in `product`'s arithmetic. The weight is rounded once for all calls."""

    def __init__(self, weight: Tensor, product: Product) -> None:
        self.weight, self.product = weight, product
        self.is_plain = product == _PLAIN
        self.dot: Callable[[Tensor, Tensor], Tensor] = torch.mm
        if product.accumulator is not None:
            self.dot = partial(_on_tensor_core, *product.accumulator, product.data.products > 1)
        matrix = torch.atleast_2d(weight.detach())
        self.forward_parts = tuple(part.T for part in operand(matrix, product.weights))
        self.backward_parts = operand(matrix, product.data_grad)

    def __call__(self, data: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.is_plain:
            return linear(data, self.weight, bias)
        if data.is_complex() or self.weight.ndim != 2:
            result = rounded_product(linear, data, self.weight, self.product)
        elif data.ndim != 2:
            result = self(data.reshape(-1, data.shape[-1])).view(*data.shape[:-1], -1)
        elif torch.is_grad_enabled():
            result = _Rounded.apply(data, self.weight, self)
        else:
            result = self.times(data)
        return result if bias is None else result + bias

    def times(self, data: Tensor) -> Tensor:
        return _summed(self.dot, operand(data, self.product.data), self.forward_parts)


class _RoundedBilinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Any, product: Product, data: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(data, weight)
        ctx.function, ctx.product = function, product
        return _summed(function, operand(data, product.data), operand(weight, product.weights))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        data, weight = ctx.saved_tensors

        def by_data(cotangent: Tensor, other: Tensor) -> Tensor:
            return _transposed(lambda x: ctx.function(x, other), data, cotangent)

        def by_weight(cotangent: Tensor, other: Tensor) -> Tensor:
            return _transposed(lambda x: ctx.function(other, x), weight, cotangent)

        wanted = ((by_data, weight, ctx.product.data_grad), (by_weight, data, ctx.product.weight_grad))
        grads = [
            _summed(by, operand(grad, arithmetic), operand(other, arithmetic)) if needed else None
            for (by, other, arithmetic), needed in zip(wanted, ctx.needs_input_grad[2:], strict=True)
        ]
        return None, None, *grads


def _transposed(function: Callable[[Tensor], Tensor], like: Tensor, cotangent: Tensor) -> Tensor:
    """The transpose of a linear function, applied to `cotangent`."""
    with torch.enable_grad():
        leaf = like.detach().requires_grad_()
        return torch.autograd.grad(function(leaf), leaf, cotangent)[0]


def rounded_product(
    function: Callable[[Tensor, Tensor], Tensor], data: Tensor, weight: Tensor, product: Product
) -> Tensor:
    """Any function that is linear in each operand, in `product`'s arithmetic with sums in plain fp32."""
    if product == _PLAIN:
        return function(data, weight)
    return _RoundedBilinear.apply(function, product, data, weight)
