"""Rounding a batch of agents, each in its own arithmetic, in one pass."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.reward.arms import Arm
from rnncheck.formats.modes import FP32, Arithmetic


class Grids(NamedTuple):
    """An `Arm`'s three arithmetics for each agent, in the form that `onto` takes."""

    recurrent: Tensor
    library: Tensor
    state: Tensor


def grids_of(arms: Sequence[Arm], device: torch.device) -> Grids:
    def grid(arithmetics: list[Arithmetic]) -> Tensor:
        columns = torch.tensor([_constants(arithmetic) for arithmetic in arithmetics], dtype=torch.int32).T
        return columns.contiguous().view(3, -1, 1, 1).to(device)

    return Grids(*(grid([getattr(arm, part) for arm in arms]) for part in Grids._fields))


def _constants(arithmetic: Arithmetic) -> tuple[int, int, int]:
    step = 1 << (FP32.bits - arithmetic.format.bits)
    if arithmetic.rounding == "nearest":
        return -step, step // 2 - 1, step
    return -step, 0, 0


def onto(x: Tensor, grid: Tensor) -> Tensor:
    """`rnncheck.formats.rounding.round_to` for finite x [agents, ·, ·]."""
    kept, under_half, last_kept_bit = grid
    bits = x.view(torch.int32)
    tie_to_even = ((bits & last_kept_bit) != 0).int()
    return ((bits + under_half + tie_to_even) & kept).view(torch.float32)
