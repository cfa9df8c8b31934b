"""Backends that are as accurate as their mode allows, or more so, each in its own way."""

import copy
import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from benchmarks.mutations.faults import row_by_row
from benchmarks.mutations.kernel import Kernel, Place, rounded, same, subjects
from benchmarks.mutations.linear_kernel import ADDITIVE, MATRIX, Inputs, LinearKernel, decay_then_write
from benchmarks.mutations.unusual import in_chunks, padded_batch, reordered

HEADS, NARROW = {"cells": MATRIX}, {"modes": ["tf32", "bf16"]}
FUSED = Kernel(wide=True, operand=lambda x, at: rounded(x, at.bits))
"""A kernel that rounds only its products' operands."""


def _torchs_own(dtype: torch.dtype | None) -> Any:
    """torch's module in `dtype`, or with None in the mode's."""

    def backend(rnn: Any, x: Tensor, state: Any, resets: Tensor, mode: str) -> Any:
        narrow = dtype or (torch.bfloat16 if mode == "bf16" else torch.float32)
        weights = {name: weight.to(narrow) for name, weight in rnn.named_parameters()}
        state = tuple(part.to(narrow) for part in state) if isinstance(state, tuple) else state.to(narrow)
        return torch.func.functional_call(copy.deepcopy(rnn), weights, (x.to(narrow), state))

    return backend


def _keys_reversed(x: Inputs, at: Place) -> Inputs:
    return {name: values if name in ("v", "beta") else values.flip(3) for name, values in x.items()}


def _adds_its_change(state: Tensor, keep: Tensor, now: Inputs) -> tuple[Tensor, Tensor]:
    """The step with `keep` - 1 in place of `keep`, which is more accurate for decays near 1."""
    state = state + decay_then_write(state, keep, now)[1]
    return state, state


def _flipped_keys(state: Tensor, at: Place) -> Tensor:
    return state.flip(2)


RIGHT = subjects(
    {
        "GRU or LSTM": {
            "a plain loop": (Kernel(),),
            "a fused kernel": (FUSED,),
            "fp32 in every mode": (Kernel(wide=True, operand=same),),
            "torch's own module": (_torchs_own(None), {"reset_prob": 0.0}),
            "torch's own module in float64": (_torchs_own(torch.float64), {"reset_prob": 0.0}),
            "operands rounded at random": (
                replace(FUSED, operand=lambda x, at: rounded(x, at.bits, "stochastic")),
                NARROW,
            ),
            "sums in another order in every call": (Kernel(product=reordered),),
            "sigmoid by its formula": (replace(FUSED, sigmoid=lambda x: 1 / (1 + (-x).exp())),),
            "sigmoid through tanh": (replace(FUSED, sigmoid=lambda x: 0.5 + 0.5 * (x / 2).tanh()),),
            "chunks of 16 steps": (in_chunks(16), {"bidirectional": False}),
            "one row at a time": (row_by_row, {"batch": 2, "steps": 24}),
            "the batch padded to 8 rows": (padded_batch,),
        },
        "linear": {
            "a fused step kernel": (LinearKernel(),),
            "fp32 in every mode": (LinearKernel(stored=same, operand=same),),
            "float64 inside": (LinearKernel(dtype=torch.float64),),
            "decays through exp2": (LinearKernel(decay=lambda g: (g * math.log2(math.e)).exp2()),),
            "decays through expm1": (
                LinearKernel(decay=torch.expm1, step=_adds_its_change),
                {"cells": ADDITIVE},
            ),
            "sums over the keys reversed": (
                LinearKernel(inputs=_keys_reversed, initial=_flipped_keys, final=_flipped_keys),
            ),
            "an associative scan": (LinearKernel(scan=True), {"cells": ADDITIVE}),
            "chunks of 16": (LinearKernel(chunk=16), HEADS),
            "chunks of 64": (LinearKernel(chunk=64), HEADS),
            "chunks of 128": (LinearKernel(chunk=128), HEADS),
            "chunks with fp32 products": (LinearKernel(chunk=64, operand=same), HEADS | NARROW),
            "chunks of 32, and a step kernel for decode": (
                LinearKernel(chunk=32, decode=LinearKernel()),
                HEADS,
            ),
            "a scan, and a step kernel for decode": (
                LinearKernel(scan=True, decode=LinearKernel()),
                {"cells": ADDITIVE},
            ),
        },
    }
)
