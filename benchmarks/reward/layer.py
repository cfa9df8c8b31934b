"""A recurrent layer for many agents at once, with each product rounded as rnncheck's kernels round it.

Sequences are [agents, steps * rows, features], so that a product over all steps is one `bmm`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.reward.cells import Cell, State
from benchmarks.reward.fusing import fused
from benchmarks.reward.grids import Grids, onto


class Weights(NamedTuple):
    input: Tensor
    """[agents, inputs, gates * hidden]"""
    recurrent: Tensor
    bias: Tensor


def project(x: Tensor, w_input: Tensor, bias: Tensor, grids: Grids) -> Tensor:
    """The input product. `w_input` is already rounded."""
    return onto(x, grids.library) @ w_input + bias


def step(
    cell: Cell, grids: Grids, from_input: Tensor, w_recurrent: Tensor, state: State, keep: Tensor
) -> tuple[State, Tensor]:
    """The next state and the recurrent product. `w_recurrent` is already rounded. `keep` is 0 at a reset."""
    entered = tuple(part * keep for part in state)
    from_state = onto(entered[0], grids.recurrent) @ w_recurrent
    return tuple(
        onto(part, grids.state) for part in cell.cell_forward(from_input, from_state, entered)
    ), from_state


def rounded(weights: Weights, grids: Grids) -> Weights:
    w_input, w_recurrent, bias = (weight.detach() for weight in weights)
    return Weights(onto(w_input, grids.library), onto(w_recurrent, grids.recurrent), bias)


class _Step(NamedTuple):
    """What the backward pass needs of one step."""

    from_input: Tensor
    from_state: Tensor
    state: State
    keep: Tensor


@fused
def _step_back(
    cell: Cell, grids: Grids, saved: _Step, w_recurrent: Tensor, dy: Tensor, d_next: State
) -> tuple[Tensor, Tensor, Tensor, State]:
    """The gradients of both products, the h that entered, and the state's gradient."""
    entered = tuple(part * saved.keep for part in saved.state)
    d_next = (d_next[0] + dy, *d_next[1:])
    d_input, d_recurrent, direct = cell.cell_backward(saved.from_input, saved.from_state, entered, d_next)
    dh = direct[0] + onto(d_recurrent, grids.recurrent) @ w_recurrent.mT
    d_state = tuple(part * saved.keep for part in (dh, *direct[1:]))
    return d_input, onto(d_recurrent, grids.library), onto(entered[0], grids.library), d_state


@fused
def _project_back(x: Tensor, w_input: Tensor, d_input: Tensor, grids: Grids) -> tuple[Tensor, Tensor, Tensor]:
    d_rounded = onto(d_input, grids.library)
    return d_rounded @ w_input.mT, onto(x, grids.library).mT @ d_rounded, d_input.sum(1, keepdim=True)


_project, _step = fused(project), fused(step)


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cell: Cell, grids: Grids, state: State, keep: Tensor, *learned: Tensor) -> Tensor:
        x, weights = learned[0].detach(), rounded(Weights(*learned[1:]), grids)
        rows = state[0].shape[1]
        from_inputs = _project(x, weights.input, weights.bias, grids)
        saved, outputs = [], []
        for from_input, kept in zip(from_inputs.split(rows, 1), keep.split(rows, 1), strict=True):
            following, from_state = _step(cell, grids, from_input, weights.recurrent, state, kept)
            saved.append(_Step(from_input, from_state, state, kept))
            state = following
            outputs.append(state[0])
        ctx.kept = cell, grids, x, weights, saved
        return torch.cat(outputs, 1)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        cell, grids, x, weights, saved = ctx.kept
        del ctx.kept
        d_state = tuple(torch.zeros_like(part) for part in saved[0].state)
        found = []
        for dy_step in reversed(dy.contiguous().chunk(len(saved), 1)):
            *of_step, d_state = _step_back(cell, grids, saved.pop(), weights.recurrent, dy_step, d_state)
            found.append(of_step)
        d_input, d_recurrent, entered = (torch.cat(steps[::-1], 1) for steps in zip(*found, strict=True))
        del found
        dx, dw_input, d_bias = _project_back(x, weights.input, d_input, grids)
        return None, None, None, None, dx, dw_input, entered.mT @ d_recurrent, d_bias


def unroll(cell: Cell, grids: Grids, weights: Weights, x: Tensor, state: State, keep: Tensor) -> Tensor:
    """Every step's output. Gradients reach x and the weights, and pass straight through the rounding."""
    outputs: Tensor = _Layer.apply(cell, grids, state, keep, x, *weights)
    return outputs
