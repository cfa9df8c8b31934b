"""The study's emulated arithmetic beside rnncheck's real kernels, on trained agents."""

from functools import partial

import torch
from torch import Tensor

import rnncheck
from benchmarks.reward.agents import ENCODED, HIDDEN
from benchmarks.reward.arms import FP32_ARM, KERNEL_ARMS
from benchmarks.reward.cells import LSTM, Cell, State
from benchmarks.reward.grids import grids_of
from benchmarks.reward.layer import Weights, unroll
from benchmarks.reward.mismatch import Layer, Subjects, bias_spread, ratio_spread
from benchmarks.reward.tasks import Task
from rnncheck.formats.modes import BF16


def real_layer(cell: Cell, precision: str, device: torch.device) -> Layer:
    module = getattr(rnncheck.nn, cell.name)(ENCODED, HIDDEN, precision=precision, device=device)

    @torch.no_grad()
    def layer(weights: Weights, x: Tensor, state: State, keep: Tensor) -> Tensor:
        rows, outputs = state[0].shape[1], []
        module.bias_hh_l0.zero_()
        for agent in range(len(x)):
            module.weight_ih_l0.copy_(weights.input[agent].T)
            module.weight_hh_l0.copy_(weights.recurrent[agent].T)
            module.bias_ih_l0.copy_(weights.bias[agent, 0])
            initial = tuple(part[agent, None] for part in state)
            steps, resets = x[agent].view(-1, rows, ENCODED), keep[agent].view(-1, rows) == 0
            y, _ = module(steps, initial if cell == LSTM else initial[0], resets=resets)
            outputs.append(y.flatten(0, 1))
        return torch.stack(outputs)

    return layer


def compare(task: Task, subjects: Subjects) -> dict[str, dict[str, Tensor]]:
    """For each mode, each agent's mismatch with fp32, and the spread between the kernel and its emulation."""
    device, count = subjects.x.device, len(subjects.x)
    emulated_fp32 = partial(unroll, task.cell, grids_of([FP32_ARM] * count, device))
    real_fp32 = real_layer(task.cell, "ieee", device)
    found = {}
    with torch.compiler.set_stance("force_eager"):  # A few agents are not worth compiling again for.
        for arm in KERNEL_ARMS:
            emulated = partial(unroll, task.cell, grids_of([arm] * count, device))
            real = real_layer(task.cell, arm.name, device)
            found[arm.name] = {
                "emulated_ratio_spread": ratio_spread(task, subjects, emulated, emulated_fp32),
                "kernel_ratio_spread": ratio_spread(task, subjects, real, real_fp32),
                "emulated_bias_spread": bias_spread(task, subjects, emulated, emulated_fp32, BF16.bits),
                "kernel_bias_spread": bias_spread(task, subjects, real, real_fp32, BF16.bits),
                "between": ratio_spread(task, subjects, real, emulated),
            }
    return found
