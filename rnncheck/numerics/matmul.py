"""A linear layer whose operands are rounded as a GPU would round them, forward and backward."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rnncheck.numerics.rounding import operand
from rnncheck.numerics.tensor_core import TensorCore, accumulate
from rnncheck.precision.modes import EXACT, Arithmetic, Format

_Parts = tuple[Tensor, ...]

_SPLIT_TERMS = 128
"""The split modes start a new tensor-core sum after at most this many terms."""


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


def _multiply(a: _Parts, b: _Parts, accumulator: tuple[Format, TensorCore] | None = None) -> Tensor:
    def dot(left: Tensor, right: Tensor) -> Tensor:
        if accumulator is None:
            return left @ right
        terms = _SPLIT_TERMS if len(a) > 1 else left.shape[1]
        pieces = zip(left.split(terms, 1), right.split(terms), strict=True)
        return torch.stack([accumulate(*piece, None, *accumulator) for piece in pieces]).sum(0)

    small = [dot(low, b[0]) for low in a[1:]] + [dot(a[0], low) for low in b[1:]]
    large = dot(a[0], b[0])
    return large + sum(small[1:], small[0]) if small else large


class _Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, data: Tensor, weight: Tensor, layer: "RoundedLinear") -> Tensor:
        ctx.save_for_backward(data)
        ctx.layer = layer
        return _multiply(operand(data, layer.product.data), layer.forward_parts, layer.product.accumulator)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:  # type: ignore[override]
        product: Product = ctx.layer.product
        for_data = operand(grad, product.data_grad)
        same = product.weight_grad == product.data_grad
        for_weight = for_data if same else operand(grad, product.weight_grad)
        data = operand(ctx.saved_tensors[0], product.weight_grad)
        return (
            _multiply(for_data, ctx.layer.backward_parts),
            _multiply(tuple(part.T for part in for_weight), data),
            None,
        )


class RoundedLinear:
    """`linear(data, weight, bias)` in `product`'s arithmetic. The weight is rounded once for all calls."""

    def __init__(self, weight: Tensor, bias: Tensor | None, product: Product) -> None:
        self.weight, self.bias, self.product = weight, bias, product
        self.forward_parts = tuple(part.T for part in operand(weight.detach(), product.weights))
        self.backward_parts = operand(weight.detach(), product.data_grad)

    def __call__(self, data: Tensor) -> Tensor:
        if self.product == _PLAIN:
            return torch.nn.functional.linear(data, self.weight, self.bias)
        if data.ndim > 2:
            return self(data.flatten(0, -2)).unflatten(0, data.shape[:-1])
        result: Tensor = _Rounded.apply(data, self.weight, self)
        return result if self.bias is None else result + self.bias


_PLAIN = Product()
