"""A row is held to a plain implementation in its arithmetic, with no limit that anyone picked."""

from functools import cache

import pytest
import torch

from benchmarks.mutations.kernel import Kernel, rounded
from benchmarks.mutations.linear_kernel import LinearKernel
from rnncheck import as_backend, as_cell
from rnncheck.audit.rollout import DriftAccumulator
from rnncheck.metrics import DEFAULT_MAX_EXCESS
from tests.support import audit, by, own_audit

MATRIX = {"cells": "mamba2", "batch": 2, "heads": 2, "hidden": 8, "input_size": None, "reset_prob": 0}


def mamba2(store=lambda state, steps: state, log_decay=lambda g: g):
    """A right backend, unless an argument plants something."""

    def backend(module, x, state, resets, mode):
        q, k, v = (x[name].bfloat16().float() if mode == "bf16" else x[name] for name in "qkv")
        decays, outputs = log_decay(x["g"]).exp(), []
        for t in range(resets.shape[1]):
            kept = state * (decays[:, t] * ~resets[:, t, None])[..., None, None]
            state = store(kept + k[:, t, :, :, None] * v[:, t, :, None], resets.shape[1])
            outputs.append((state * q[:, t, :, :, None]).sum(-2))
        return torch.stack(outputs, 1), state

    return backend


@cache
def gated():
    backends = {
        "right": Kernel(),
        "exact": Kernel(wide=True, operand=lambda value, at: value),
        "bf16-operands": Kernel(operand=lambda value, at: rounded(value, 7)),
        "truncating": Kernel(operand=lambda value, at: rounded(value, min(at.bits, 10), "truncate")),
    }
    return audit(backends=backends, modes="ieee,tf32,bf16", batch=8, steps=32, no_grad=True)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["ieee", "tf32", "bf16"])
def test_a_right_backend_is_as_expected_and_a_better_one_below(mode):
    rows = by(gated(), "backend", "mode")
    right, exact = rows["right", mode], rows["exact", mode]
    assert right.expected_error == exact.expected_error == pytest.approx(right.rel_error, rel=0.3)
    assert 0.5 < right.excess < 1.5 and right.excess_cause is None
    assert exact.excess < (1.5 if mode == "ieee" else 0.01)


@pytest.mark.slow
def test_coarser_rounding_exceeds_the_limit_with_its_cause_and_is_not_wrong():
    rows = by(gated(), "backend", "mode")
    coarse = rows["bf16-operands", "ieee"]
    assert coarse.excess > 1000 and coarse.excess >= coarse.rel_error / max(coarse.expected_error, 2.0**-23)
    assert coarse.excess_cause == "the operands of the products are rounded to 7 bits"
    assert "truncated to 10 bits" in rows["truncating", "ieee"].excess_cause
    assert 1.5 < rows["truncating", "tf32"].excess < DEFAULT_MAX_EXCESS
    assert gated().gate.exit_code == 0


def test_expected_errors_are_torch_s_own():
    rnn, x = torch.nn.GRU(8, 16, batch_first=True), torch.randn(8, 32, 8)
    (row,) = own_audit(weights=rnn, inputs=x, backends="triton", modes="bf16", no_grad=True).rows
    with torch.no_grad():
        truth, found = rnn.double()(x.double())[0], rnn.bfloat16()(x.bfloat16())[0]
    assert row.expected_error == pytest.approx(float((found - truth).norm() / truth.norm()), rel=0.3)


def test_a_row_that_is_the_plain_implementation_runs_once_wherever_it_stands(monkeypatch):
    runs, run = [], DriftAccumulator.run
    monkeypatch.setattr(DriftAccumulator, "run", lambda self, part: runs.append(self) or run(self, part))
    triton, looped = audit(backends="triton,loop", modes="tf32", steps=16).rows
    assert len(runs) == 2
    assert (triton.expected_error, looped.excess) == (looped.rel_error, 1)
    (alone,) = audit(backends="triton", modes="tf32", steps=16).rows
    assert alone.expected == triton.expected


def test_an_error_that_begins_late_is_wrong_and_gets_its_step():
    late = Kernel(carry=lambda state, at: state * 0.999 if at.step >= 100 else state)
    report = audit(backends={"late": late}, long_episode=True, no_grad=True)
    (row,) = report.rows
    assert (row.excess_figure, row.excess_from_step, row.excess_cause) == ("long_rel_error", 97, None)
    assert list(row.unexplained) == ["long_rel_error"] and report.gate.status == "fail"


@pytest.mark.slow
def test_an_approximate_activation_is_named_and_not_wrong():
    approximate = Kernel(sigmoid=lambda x: x.sigmoid() - 2e-5)
    report = audit(backends={"mine": approximate}, steps=128, long_episode=True, no_grad=True)
    (row,) = report.rows
    assert row.long_rel_error > 1e-3 and "approximate" in row.excess_cause
    assert report.gate.exit_code == 0


@pytest.mark.slow
def test_a_linear_cell_allows_both_forms_and_tells_rounding_from_a_fault():
    backends = {
        "right": mamba2(),
        "clamped": mamba2(log_decay=lambda g: g.clamp(max=-1e-3)),
        "narrow-decode": mamba2(store=lambda state, steps: rounded(state, 7) if steps == 1 else state),
    }
    rows = by(audit(backends=[backends, "chunk"], **MATRIX, steps=256, no_grad=True), "backend")
    assert max(rows["right"].excess, rows["chunk"].excess) < 2
    assert {"decode_error", "handover_error", "worst_head_error"} <= rows["right"].expected.keys()
    assert all(f"corner_errors.{name}" in rows["right"].expected for name in rows["right"].corner_errors)
    assert "rel_error" in rows["clamped"].unexplained
    narrow = rows["narrow-decode"]
    assert narrow.excess_figure in ("decode_error", "handover_error") and narrow.decode_error > 1e-3
    assert narrow.excess_cause == "decode keeps the state in bf16" and not narrow.unexplained


@pytest.mark.slow
def test_a_bf16_state_over_a_thousand_steps_exceeds_the_limit_where_a_bf16_kernel_does_not():
    backends = {"right": mamba2(), "narrow": mamba2(store=lambda state, steps: rounded(state, 7))}
    right, narrow = audit(backends=backends, modes="bf16", **MATRIX, steps=1000, no_grad=True).rows
    assert right.excess < 1 and narrow.excess > DEFAULT_MAX_EXCESS
    assert narrow.excess_cause.startswith("the state is kept in bf16") and narrow.wrong is None


def test_a_state_dtype_that_was_asked_for_is_the_cause():
    report = audit(backends="loop", state_dtypes="fp32,bf16", no_grad=True, steps=16)
    wide, narrow = report.rows
    assert wide.excess < 2 and narrow.excess > 1000 and report.gate.exit_code == 0
    assert narrow.excess_cause == "the state is stored in bf16, as was asked"


def test_a_value_that_rounds_across_a_kink_is_no_excess():
    """The backend's first unit is a rounding away from the reference's, on the other side of the ReLU."""
    rnn = torch.nn.RNN(1, 16, nonlinearity="relu", bias=False, batch_first=True)
    x = torch.ones(8, 2, 1)
    with torch.no_grad():
        first = (x[:, 0] @ rnn.weight_ih_l0.T).relu().double()
        x[0, 1, 0] = -(first @ rnn.weight_hh_l0.T.double())[0, 0] / rnn.weight_ih_l0[0, 0]

    def off_by(sign):
        return lambda rnn, x, state, *_: rnn(x * torch.tensor([[1], [1 + sign * 2.0**-22]]), state)

    rows = own_audit(weights=rnn, inputs=x, backends={"up": off_by(1), "down": off_by(-1)}).rows
    assert max(row.grad_rel_error for row in rows) > 1e-3
    assert all(row.excess < DEFAULT_MAX_EXCESS for row in rows)


def test_chaos_leaves_only_the_long_episode_to_judge():
    report = audit(backends={"mine": Kernel()}, regime="chaotic", steps=200, long_episode=True, no_grad=True)
    (row,) = report.rows
    assert (row.dynamics, row.excess_figure, row.unexplained) == ("chaotic", "long_rel_error", {})
    assert row.expected["long_rel_error"] < 1e-6 and 0.5 < row.excess < 2


def test_a_cell_of_the_user_s_has_expected_errors():
    cell = torch.nn.GRUCell(4, 8)
    own = as_cell(cell, torch.randn(2, 4), torch.zeros(2, 8))
    rows = own_audit(cells=own, batch=4, steps=8, modes="ieee,tf32").rows
    assert [row.expected_error for row in rows] == [row.rel_error for row in rows]
    assert rows[1].expected_error > 100 * rows[0].expected_error


@pytest.mark.slow
def test_a_state_dtype_excuses_only_what_it_costs():
    backends = {"right": mamba2(), "clamped": mamba2(log_decay=lambda g: g.clamp(max=-1e-3))}
    right, clamped = audit(backends=backends, **MATRIX, steps=256, state_dtypes="fp16", no_grad=True).rows
    assert (right.unexplained, right.excess_cause) == ({}, "the state is stored in fp16, as was asked")
    assert clamped.wrong and clamped.excess_cause is None


def test_a_kernel_that_is_grossly_off_in_a_hard_corner_alone_is_wrong():
    kernel = mamba2(log_decay=lambda g: g.masked_fill(g < -15, 0))
    report = audit(backends={"mine": kernel}, **MATRIX, steps=16, no_grad=True)
    assert report.rows[0].excess < 2 and list(report.rows[0].unexplained) == ["corner_errors.steep decays"]
    assert report.gate.status == "fail"


@pytest.mark.slow
def test_a_bf16_state_in_a_bf16_delta_rule_is_not_hidden_by_the_rounding_of_the_inputs():
    def delta_rule(every_step):
        def kernel(q, k, v, g, beta, initial_state):
            state, outputs = initial_state, []
            for query, key, value, decay, rate in zip(
                *(x.float().unbind(1) for x in (q, k, v, g.exp(), beta)), strict=True
            ):
                state, key = state * decay[..., None, None], key[..., None]
                state = state + key * (rate[..., None] * (value - (state * key).sum(-2)))[:, :, None]
                state = state.to(v.dtype).float() if every_step else state
                outputs.append((state * query[..., None]).sum(-2))
            return torch.stack(outputs, 1).to(v.dtype), state.to(v.dtype).float()

        return as_backend(
            lambda q, k, v, g, beta, scale, initial_state: kernel(q * scale, k, v, g, beta, initial_state)
        )

    backends = {"stored": delta_rule(True), "returned": delta_rule(False)}
    sizes = MATRIX | {"cells": "gated-delta", "hidden": 32, "batch": 1, "steps": 1000}
    stored, returned = audit(backends=backends, modes="bf16", **sizes, no_grad=True).rows
    assert stored.rel_error < 2 * stored.expected_error
    assert returned.excess < DEFAULT_MAX_EXCESS < stored.excess and not stored.wrong
    assert stored.excess_cause.startswith("the state is kept in bf16 (the ratio leaves out")


def fla_style(kernel, mode):
    def function(q, k, v, g, beta, scale, initial_state):
        x = {"q": q.float() * scale, "k": k, "v": v, "g": g, "beta": beta}
        return kernel(None, x, initial_state, torch.zeros(q.shape[:2], dtype=torch.bool), mode)

    return function


def test_an_adapted_kernel_that_clamps_beta_is_wrong_and_told_so():
    clamped = LinearKernel(inputs=lambda x, at: x | {"beta": x["beta"].clamp(max=1)})
    kernels = {"right": LinearKernel(chunk=64), "clamped": clamped}
    backends = {name: as_backend(fla_style(kernel, "ieee")) for name, kernel in kernels.items()}
    right, wrong = audit(backends=backends, **MATRIX | {"cells": "gated-delta"}, steps=16, no_grad=True).rows
    assert right.wrong is None and wrong.wrong.endswith("because it clamps beta to 1")


@pytest.mark.slow
def test_a_bf16_state_in_decode_alone_is_not_hidden_by_the_rounding_of_the_inputs():
    narrow = LinearKernel(chunk=64, decode=LinearKernel(final=lambda state, at: state.bfloat16()))
    sizes = MATRIX | {"cells": "gated-delta", "hidden": 32, "batch": 1, "steps": 1024}
    (row,) = audit(backends={"mine": narrow}, modes="bf16", **sizes, no_grad=True).rows
    assert row.excess > DEFAULT_MAX_EXCESS and not row.wrong
    assert row.excess_cause.startswith("decode keeps the state in bf16")


def test_a_coarser_path_for_inference_is_measured_with_one_draw():
    kernel = Kernel(operand=lambda x, at: x if torch.is_grad_enabled() else rounded(x, 7))
    (row,) = audit(backends={"mine": kernel}, steps=16).rows
    assert row.excess > 100 and row.grad_rel_error < 1e-5 and (row.wrong, row.repeat_noise) == (None, 0)


def test_torch_s_own_not_implemented_error_is_a_crash():
    def crashes(rnn, x, *rest):
        return x.to("meta").cpu()

    def declines(*arguments):
        raise NotImplementedError("no such kernel")

    report = audit(backends=[crashes, declines, "loop"], steps=8, no_grad=True)
    assert [row.status for row in report.rows] == ["error", "unsupported", "ok"]
    assert "meta tensor" in report.rows[0].reason and report.gate.exit_code == 3
