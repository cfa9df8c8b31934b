"""Small changes to a value, from which faults are put together."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.mutations.kernel import Place, with_gradient

Hook = Callable[..., Any]
"""A function of a value and its `Place`."""


def where(condition: Callable[[Place], bool], change: Callable[[Tensor], Tensor]) -> Hook:
    return lambda value, at: change(value) if condition(at) else value


def zero(value: Tensor) -> Tensor:
    return value * 0


def zero_at(axis: int, index: int) -> Callable[[Tensor], Tensor]:
    """A change that zeroes one index of an axis, if the axis is that long."""

    def change(values: Tensor) -> Tensor:
        size = values.shape[axis]
        return values.index_fill(axis, torch.tensor([index % size]), 0) if index < size else values

    return change


def zero_from(step: int) -> Callable[[Tensor], Tensor]:
    """A change that zeroes values [B, T, ...] from this step on."""
    return lambda values: torch.cat([values[:, :step], 0 * values[:, step:]], 1)


def always(change: Callable[[Tensor], Tensor]) -> Hook:
    return lambda value, at: change(value)


def later(values: Tensor) -> Tensor:
    """`values` a step later."""
    return torch.cat([torch.zeros_like(values[:, :1]), values[:, :-1]], 1)


def earlier(values: Tensor) -> Tensor:
    return later(values.flip(1)).flip(1)


def gradient(change: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda value: with_gradient(value, change)


def in_bf16(value: Tensor) -> Tensor:
    return value.bfloat16().to(value.dtype)
