"""Backends that compute the right thing in an unusual way, often more coarsely than their mode.

A limit on `excess` may fail them. With no limit, nothing may.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from benchmarks.mutations.faults import row_by_row
from benchmarks.mutations.hooks import always, gradient, in_bf16
from benchmarks.mutations.kernel import NOISE, Kernel, Place, Subject, rounded, straight_through
from benchmarks.mutations.linear_kernel import MATRIX, LinearKernel

RANDOM = "random"
"""The kind of those that are also held to a baseline of their own."""


def _in_int8(value: Tensor, at: Place) -> Tensor:
    scale = value.detach().abs().max().float().clamp(min=1e-30) / 127
    return straight_through(value, (value / scale).round() * scale)


def _in_fp8(value: Tensor, at: Place) -> Tensor:
    scale = value.detach().abs().max().float().clamp(min=1e-30) / 448
    return straight_through(value, (value / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale)


def _by_a_power_of_two(value: Tensor, at: Place) -> Tensor:
    scale = 2 ** (value.detach().abs().max().float().clamp(min=1e-30).log2().ceil() - 9)
    return straight_through(value, (value / scale).round() * scale)


def _through_its_scale(value: Tensor, at: Place) -> Tensor:
    """int8 whose scale is not detached, so a little gradient flows between any two values."""
    scale = value.abs().max().clamp(min=1e-12) / 127
    return straight_through(value / scale, (value / scale).round()) * scale


def reordered(product: Tensor, at: Place) -> Tensor:
    """`product` as atomics sum it, with another rounding in every call."""
    return product * (1 + 2.0**-23 * torch.randint(-2, 3, product.shape, generator=NOISE)).to(product.dtype)


def in_chunks(size: int) -> Callable[..., Any]:
    def backend(rnn: Any, x: Tensor, state: Any, resets: Tensor, mode: str) -> Any:
        outputs = []
        for part, marks in zip(x.split(size, 1), resets.split(size, 1), strict=True):
            y, state = Kernel()(rnn, part, state, marks, mode)
            outputs.append(y)
        return torch.cat(outputs, 1), state

    return backend


def padded_batch(rnn: Any, x: Tensor, state: Any, resets: Tensor, mode: str) -> Any:
    extra, parts = -len(x) % 8, state if isinstance(state, tuple) else (state,)
    padded = tuple(pad(part, (0, 0, 0, extra), value=0.5) for part in parts)
    y, final = Kernel()(rnn, pad(x, (0, 0, 0, 0, 0, extra)), padded, pad(resets, (0, 0, 0, extra)), mode)
    return y[: len(x)], tuple(part[:, : len(x)] for part in final)


def _coarser_when_long(rnn: Any, x: Tensor, state: Any, resets: Tensor, mode: str) -> Any:
    """A backend that takes TF32 for large products alone, as cuBLAS does."""
    kernel = Kernel(operand=lambda value, at: rounded(value, 10)) if x.shape[1] > 32 else Kernel()
    return kernel(rnn, x, state, resets, mode)


def _torchs_own(rnn: Any, x: Tensor, state: Any, resets: Tensor, mode: str) -> Any:
    return rnn(x, state)


def _without_a_state(rnn: Any, x: Tensor, state: Any, resets: Tensor, mode: str) -> Any:
    return rnn(x)


def _rational_tanh(x: Tensor) -> Tensor:
    """A tanh that is off by up to 1e-4."""
    near = x.float().clamp(-4.97, 4.97)
    square = near * near
    value = near * (135135 + square * (17325 + square * (378 + square)))
    return straight_through(x.tanh(), value / (135135 + square * (62370 + square * (3150 + square * 28))))


def _from_saved(x: Tensor, function: Callable[..., Tensor], slope: Callable[..., Tensor]) -> Tensor:
    """`function(x)`, whose derivative is the `slope` at its result in bf16."""
    y = function(x.detach())
    return straight_through(x * slope(in_bf16(y)), y)


def _at_most_ten(at: Place) -> int:
    return min(at.bits, 10)


WIDE, NO_RESETS = Kernel(wide=True), {"reset_prob": 0.0}

_SUBJECTS: dict[str, tuple[Any, ...]] = {
    "operands rounded at random": (
        RANDOM,
        replace(WIDE, operand=lambda x, at: rounded(x, _at_most_ten(at), "stochastic")),
    ),
    "the state rounded at random": (
        RANDOM,
        replace(WIDE, carry=lambda s, at: rounded(s, _at_most_ten(at), "stochastic")),
    ),
    "sums in another order in every call": (RANDOM, Kernel(product=reordered)),
    "int8 with a dynamic scale": ("", replace(WIDE, operand=_in_int8)),
    "fp8 with a dynamic scale": ("", replace(WIDE, operand=_in_fp8)),
    "a shared power-of-two scale": ("", replace(WIDE, operand=_by_a_power_of_two)),
    "a dynamic scale that has a gradient": ("", replace(WIDE, operand=_through_its_scale)),
    "truncated operands": ("", replace(WIDE, operand=lambda x, at: rounded(x, _at_most_ten(at), "truncate"))),
    "a truncated state": ("", replace(WIDE, carry=lambda s, at: rounded(s, _at_most_ten(at), "truncate"))),
    "c in fp16": ("", replace(WIDE, carry=lambda s, at: straight_through(s, s.half()) if at.part else s)),
    "approximate activations": (
        "",
        Kernel(tanh=_rational_tanh, sigmoid=lambda x: (1 + _rational_tanh(x / 2)) / 2),
    ),
    "TF32 in long calls alone": ("", _coarser_when_long),
    "chunks of 16 steps": ("", in_chunks(16), {"bidirectional": False}),
    "one row at a time, with lengths": ("", row_by_row, {"steps": 24}),
    "the batch padded to 8 rows": ("", padded_batch),
    "a detached final state": ("", Kernel(final=lambda s, at: s.detach())),
    "no resets, where there are none": ("", _torchs_own, NO_RESETS),
    "no state input, where none is carried": ("", _without_a_state, NO_RESETS),
    "activations saved in bf16": (
        "",
        Kernel(
            tanh=lambda x: _from_saved(x, torch.tanh, lambda y: 1 - y * y),
            sigmoid=lambda x: _from_saved(x, torch.sigmoid, lambda y: y * (1 - y)),
        ),
    ),
    "gradients in bf16": ("", Kernel(product=always(gradient(in_bf16)), carry=always(gradient(in_bf16)))),
    "linear chunks with truncated TF32": (
        "",
        LinearKernel(chunk=64, operand=lambda x, at: rounded(x, _at_most_ten(at), "truncate")),
        {"cells": MATRIX},
    ),
    "a linear state in bf16": ("", LinearKernel(carry=always(in_bf16), final=always(in_bf16))),
    "a linear state in bf16 between chunks": (
        "",
        LinearKernel(chunk=16, carry=always(in_bf16)),
        {"cells": MATRIX},
    ),
    "a linear state in bf16 in decode": ("", LinearKernel(decode=LinearKernel(final=always(in_bf16)))),
    "linear decays through bf16": ("", LinearKernel(decay=lambda g: in_bf16(g.exp()))),
}

UNUSUAL = {
    name: Subject(kind, backend, more[0] if more else {})
    for name, (kind, backend, *more) in _SUBJECTS.items()
}
