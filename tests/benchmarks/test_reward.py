import contextlib
import json
import math
import pickle
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.reward import analysis, kernels, prediction
from benchmarks.reward.__main__ import toy
from benchmarks.reward.agents import ENCODED, HIDDEN, Agents, untrained
from benchmarks.reward.arms import ARMS, FP32_ARM
from benchmarks.reward.cells import GRU, LSTM
from benchmarks.reward.grids import grids_of, onto
from benchmarks.reward.layer import Weights, unroll
from benchmarks.reward.losses import pair_up
from benchmarks.reward.mismatch import Subjects, bias_spread, ratio_spread
from benchmarks.reward.ppo import Cohort
from benchmarks.reward.run import run_task
from benchmarks.reward.tables import tables
from benchmarks.reward.tasks import RECALL, TASKS, VIGIL
from rnncheck.formats.rounding import round_to
from tests.policies import rows_of

ROOT = Path(__file__).parents[2]
CPU = torch.device("cpu")
BY_NAME = {arm.name: arm for arm in ARMS}
STEPS, ROWS = 6, 3


def cut(x, arithmetic):
    return round_to(x.contiguous(), arithmetic.format, arithmetic.rounding)


class Product(torch.autograd.Function):
    """x @ w on rounded operands. The weights' gradient has an arithmetic of its own."""

    @staticmethod
    def forward(ctx, x, w, arithmetic, for_weights):
        ctx.kept = x.detach(), w.detach(), arithmetic, for_weights
        return cut(x, arithmetic) @ cut(w, arithmetic)

    @staticmethod
    def backward(ctx, d):
        x, w, arithmetic, for_weights = ctx.kept
        dx = cut(d, arithmetic) @ cut(w, arithmetic).mT
        return dx, cut(x, for_weights).mT @ cut(d, for_weights), None, None


def by_autograd(cell, arm, weights, x, state, keep):
    from_inputs = Product.apply(x, weights.input, arm.library, arm.library) + weights.bias
    outputs = []
    for from_input, kept in zip(from_inputs.split(ROWS, 1), keep.split(ROWS, 1), strict=True):
        state = tuple(part * kept for part in state)
        from_state = Product.apply(state[0], weights.recurrent, arm.recurrent, arm.library)
        state = cell.cell_forward(from_input, from_state, state)
        state = tuple(part + (cut(part.detach(), arm.state) - part.detach()) for part in state)
        outputs.append(state[0])
    return torch.cat(outputs, 1)


def drawn(cell):
    torch.manual_seed(0)
    weights = Weights(*(torch.randn(1, rows, cell.gates * HIDDEN) / 4 for rows in (ENCODED, HIDDEN, 1)))
    state = tuple(torch.randn(1, ROWS, HIDDEN) for _ in range(cell.parts))
    keep = (torch.rand(1, STEPS * ROWS, 1) > 0.2).float()
    return weights, torch.randn(1, STEPS * ROWS, ENCODED), state, keep


def test_each_arm_rounds_as_rnncheck_does():
    torch.manual_seed(0)
    ties = (torch.arange(1 << 12, dtype=torch.int32) << 12) + 0x3F800000
    x = torch.cat([torch.randn(4096), ties.view(torch.float32), torch.zeros(1)]).expand(len(ARMS), 1, -1)
    for part, grid in grids_of(ARMS, CPU)._asdict().items():
        expected = torch.stack([cut(x[0], getattr(arm, part)) for arm in ARMS])
        assert torch.equal(onto(x, grid), expected)


@pytest.mark.parametrize("cell", [GRU, LSTM], ids=lambda cell: cell.name)
@pytest.mark.parametrize("name", ["fp32", "tf32", "bf16-state", "truncate-5"])
def test_the_backward_pass_is_autograds(cell, name):
    weights, x, state, keep = drawn(cell)
    learned = [tensor.requires_grad_() for tensor in (x, *weights)]
    found = unroll(cell, grids_of([BY_NAME[name]], CPU), weights, x, state, keep)
    expected = by_autograd(cell, BY_NAME[name], weights, x, state, keep)
    assert torch.equal(found, expected)
    dy = torch.randn_like(found)
    for ours, theirs in zip(*(torch.autograd.grad(y, learned, dy) for y in (found, expected)), strict=True):
        # An fp32 difference can tip a rounding. Leaving out one of tf32's roundings gives 2e-4 or more.
        assert (ours - theirs).norm() / theirs.norm() < (1e-6 if name == "fp32" else 5e-5)


@pytest.mark.parametrize("cell", [GRU, LSTM], ids=lambda cell: cell.name)
def test_the_fp32_arm_is_the_real_layer(cell):
    given = drawn(cell)
    emulated = unroll(cell, grids_of([FP32_ARM], CPU), *given)
    torch.testing.assert_close(emulated, kernels.real_layer(cell, "ieee", CPU)(*given))


def test_the_comparison_with_kernels_can_tell_them_apart(device):
    """A CPU has no kernels, so there the "real" layer is plain fp32."""
    cohort = Cohort(toy(RECALL), [replace(FP32_ARM, share=1)], device)
    found = kernels.compare(cohort.task, Subjects.of(cohort.agents, cohort.collect()[0][0]))["tf32"]
    quotient = found["kernel_ratio_spread"] / found["emulated_ratio_spread"]
    assert quotient.tolist() == pytest.approx([float(device.type == "cuda")] * 2, abs=0.1)


@pytest.mark.slow
def test_agents_learn_and_seeds_are_paired():
    task = replace(RECALL, observe=lambda world, age, _: torch.cat([world, 0 * age], -1))
    task = replace(task, seeds=2, iterations=20, window=4, episode=4, learning_rate=(1e-2, 1e-2))
    cohort = Cohort(task, [replace(FP32_ARM, share=1)] * 2, CPU)
    rewards = cohort.train(seed=1)
    assert rewards[0].max() < 0.4 and rewards[-1].min() > 0.8
    assert torch.equal(rewards[:, :2], rewards[:, 2:])
    assert not torch.equal(rewards[:, 0], rewards[:, 1])
    assert torch.equal(cohort.train(seed=1), rewards)


@pytest.mark.slow
def test_the_study_runs_at_toy_size(tmp_path, monkeypatch):
    monkeypatch.setattr(prediction, "RESAMPLES", 20)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    for task in TASKS.values():
        run_task(toy(task), tmp_path, math.inf, contextlib.nullcontext())
    summary = analysis.summarise(tmp_path)
    for task in summary["tasks"].values():
        arms = task["arms"]
        assert arms["truncate-5"]["bias_spread"] > 10 * arms["tf32"]["bias_spread"] > 0
        assert arms["truncate-5 matched"]["ratio_spread"] == arms["truncate-5 matched"]["bias_spread"] == 0
    assert "| `tf32-rn` |" in tables(summary)


def test_a_loss_is_paired_by_round_and_seed():
    late = torch.tensor([[1.0, 5.0, 0.9], [3.0, 7.0, 2.7]])
    raw = {"arms": ["fp32", "fp32", "other"], "rounds": [{"late": row, "whole": row} for row in late]}
    np.testing.assert_allclose(pair_up(raw)["other"].lost(), [0.05, 0.15], rtol=1e-5)
    late[0, 2] = math.nan
    with pytest.raises(ValueError, match="not finite"):
        pair_up(raw)


def test_the_page_shows_the_results_that_were_kept():
    page = (ROOT / "benchmarks/reward/README.md").read_text(encoding="utf-8")
    summary = json.loads((ROOT / "benchmarks/reward/summary.json").read_text())
    tasks, losses, _, predictions, bands, _ = tables(summary).split("\n\n")
    for table in (tasks, losses, predictions, bands):
        assert table in page


def test_a_run_goes_on_from_its_saved_rounds(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    for rounds in (1, 2):
        run_task(replace(toy(RECALL), rounds=rounds), tmp_path, math.inf, contextlib.nullcontext())
    first, second = torch.load(tmp_path / "recall.pt")["rounds"]
    assert not torch.equal(first["late"], second["late"])
    with pytest.raises(ValueError, match="another size"):
        run_task(replace(toy(RECALL), iterations=3), tmp_path, math.inf, contextlib.nullcontext())


def test_a_task_is_the_same_in_a_worker_process():
    def biases(task):
        torch.manual_seed(0)
        return untrained(task, 1, CPU).bias

    assert torch.equal(biases(pickle.loads(pickle.dumps(VIGIL))), biases(VIGIL))


@pytest.mark.slow
def test_an_audit_measures_an_agent_as_the_study_does():
    """So the study's yardstick applies to an audit's figures."""
    task = replace(RECALL, seeds=1, iterations=10, window=32, episode=32)
    cohort = Cohort(task, [replace(FP32_ARM, share=1)], CPU)
    cohort.train(seed=0)
    subjects = Subjects.of(cohort.agents, cohort.collect()[0][0])
    layers = [partial(unroll, GRU, grids_of([BY_NAME[name]], CPU)) for name in ("tf32", "fp32")]

    agent = Agents(*(parameter[0] for parameter in subjects.agents))
    weights = {
        "gru.weight_ih_l0": agent.input.T,
        "gru.weight_hh_l0": agent.recurrent.T,
        "gru.bias_ih_l0": agent.bias[0],
        "gru.bias_hh_l0": 0 * agent.bias[0],
        "actor.weight": agent.head[:, :-1].T,
        "actor.bias": agent.head_bias[0, :-1],
    }
    x = subjects.x.view(task.window, -1, ENCODED).transpose(0, 1)
    row = rows_of(weights=weights, inputs={"x": x}, modes="tf32")["tf32"]
    assert row.ratio_spread == pytest.approx(float(ratio_spread(task, subjects, *layers)), rel=0.01)
    assert row.bias_spread == pytest.approx(float(bias_spread(task, subjects, *layers, 7)), rel=0.1)
