"""What each check says. That every fault is caught at all is tested in tests/benchmarks/test_mutations.py."""

import pytest
import torch

from benchmarks.mutations.faults import FAULTS, row_by_row
from benchmarks.mutations.kernel import Kernel, rounded
from benchmarks.mutations.unusual import UNUSUAL
from rnncheck.audit.checks.suite import CHECKS
from tests.support import audit, own_audit


def one(backend, **options):
    report = audit(backends={"mine": backend}, **options)
    return report.rows[0], report


def said(report):
    return " ".join(str(report).split())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "check", "words"),
    [
        ("equations: gates in Keras's order", "equations", "order update, reset, new"),
        ("equations: gates in ONNX's order", "equations", "order input, output, forget, cell"),
        ("equations: the reset gate before the product", "equations", "reset gate before"),
        ("equations: Keras's hard sigmoid", "equations", "hard sigmoid"),
        ("equations: no recurrent bias", "equations", "leaves out bias_hh"),
        ("the carried state: the initial state ignored", "initial_state", "initial state is ignored"),
        ("the carried state: the state halved every 32 steps", "split", "with the state carried"),
        ("the final state: zero where the length is a multiple of 32", "final_state", "160 steps"),
        ("resets: ignored", "resets", "resets are ignored"),
        ("resets: a step late", "resets", "a step late"),
        ("resets: c not reset", "resets", "c is not reset"),
        ("resets: ignored at the last step", "resets", "at the last step"),
        ("resets: 1% of the state leaks through", "resets", "a state of size"),
        ("independence and padding: 5% of the next step's input", "causality", "later inputs"),
        ("independence and padding: outputs centred over the batch", "rows", "rows affect each other"),
        ("single places: one row of step 200 zero", "outliers", "step 200 of the rollout, in row 1"),
        ("gradients: flowing through resets", "reset_gradients", "around resets"),
        ("gradients: halved through the final c", "state_gradients", "through the final c"),
    ],
)
def test_a_fault_violates_its_own_check_and_is_named_in_bf16(fault, check, words):
    row, report = one(FAULTS[fault].backend, modes="bf16", **FAULTS[fault].options)
    assert (row.checks[check], report.gate.exit_code) == ("violated", 1)
    assert words in row.check_notes[check] and words in row.wrong


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["ieee", "bf16"])
def test_a_right_backend_holds_every_check(mode):
    row, _ = one(Kernel(), modes=mode, layers=2)
    assert row.checks == dict.fromkeys(CHECKS, "held")


def test_what_the_workload_never_does_informs_and_fails_nothing():
    row, report = one(lambda rnn, x, *_: rnn(x), reset_prob=0, max_rel_error=1e-5, long_episode=True)
    assert (report.gate.status, row.wrong) == ("pass", None)
    assert {"initial_state", "resets"} <= set(row.informing_checks)
    assert row.step_rel_error is None and "initial state" in said(report)
    assert row.long_rel_error < 1e-5  # The long episode is one call, and needs no carried state.


@pytest.mark.slow
def test_a_detached_final_state_is_named_and_fails_only_its_own_limit():
    detached = UNUSUAL["a detached final state"].backend
    row, report = one(detached, max_grad_error=1e-5)
    assert (report.gate.status, row.state_grad_error) == ("pass", 1.0) and "detached" in said(report)
    assert one(detached, max_state_grad_error=1e-3)[1].gate.status == "fail"
    assert one(Kernel(), max_state_grad_error=1e-5)[1].gate.status == "pass"


def test_what_cannot_be_checked_says_why():
    def asserts_no_resets(rnn, x, state, resets, mode):
        assert not resets.any(), "no resets, please"
        return rnn(x, state)

    row, report = one(asserts_no_resets, reset_prob=0, batch=1, no_grad=True)
    unchecked = {name for name, status in row.checks.items() if status == "not checked"}
    assert unchecked == {"rows", "resets", "gradients", "reset_gradients", "state_gradients"}
    assert "no resets, please" in row.check_notes["resets"] and "not checked" in said(report).lower()


def test_a_final_state_that_may_have_run_through_padding_never_passes_its_limit():
    inputs = {"inputs": torch.randn(4, 24, 8), "lengths": torch.tensor([24, 15, 9, 3])}
    options = {"weights": torch.nn.LSTM(8, 16, batch_first=True), "inputs": inputs, "max_final_error": 1e-4}
    without, told = (own_audit(backends={"mine": each}, **options) for each in (Kernel(), row_by_row))
    assert (without.gate.status, without.rows[0].checks["padding"]) == ("inconclusive", "not checked")
    assert (told.gate.status, told.rows[0].checks["padding"]) == ("pass", "held")


@pytest.mark.slow
@pytest.mark.parametrize("bits", [7, 10])
@pytest.mark.parametrize("cell", ["gru", "lstm"])
def test_stochastic_rounding_is_a_reading_of_its_own(cell, bits):
    row, _ = one(Kernel(operand=lambda x, at: rounded(x, bits, "stochastic")), cells=cell, no_grad=True)
    assert {(each.rounding, each.bits) for each in row.products.values()} == {("stochastic", bits)}
    assert row.wrong is None


@pytest.mark.slow
def test_a_cell_state_that_sticks_in_fp16_is_drift_and_is_mentioned():
    rnn = torch.nn.LSTM(1, 8, batch_first=True)
    with torch.no_grad():
        rnn.weight_hh_l0.zero_()
        rnn.bias_ih_l0.copy_(torch.tensor([6.0, 14.0, 1.0, 0.0]).repeat_interleave(8))
    inputs, sticking = torch.randn(2, 4096, 1), UNUSUAL["c in fp16"].backend
    report = own_audit(weights=rnn, inputs=inputs, backends={"mine": sticking}, no_grad=True)
    (row,) = report.rows
    assert row.wrong is None and row.rel_error < 1e-3 < 0.2 < row.final_errors["c"]
    assert "final c" in said(report)


@pytest.mark.slow
def test_gradients_that_vanish_in_fp16_and_gates_that_saturate_accuse_no_one():
    deep = audit(backends="loop", modes="fp16", cells="gru", layers=6, steps=16, reset_prob=None)
    weights, inputs = torch.nn.LSTM(8, 16, batch_first=True), torch.randn(4, 32, 8) * 1e6
    saturated = own_audit(weights=weights, inputs=inputs, backends={"mine": Kernel()})
    assert [report.rows[0].wrong for report in (deep, saturated)] == [None, None]


@pytest.mark.slow
def test_batch_invariance_is_measured():
    def one_value_at_a_time(rnn, x, state, resets, mode):
        outputs = []
        for t in range(x.shape[1]):
            y, state = row_by_row(rnn, x[:, t : t + 1].clone(), state, resets[:, t : t + 1], mode)
            outputs.append(y)
        return torch.cat(outputs, 1), state

    scaled_together = UNUSUAL["int8 with a dynamic scale"].backend
    rows = [one(each, no_grad=True, steps=8)[0] for each in (one_value_at_a_time, scaled_together)]
    assert [row.batch_invariant for row in rows] == [True, False]
    assert audit(backends="triton", steps=8, no_grad=True).rows[0].batch_invariant is None


def test_a_crash_on_planted_resets_is_inconclusive_if_the_workload_has_resets():
    def fragile(rnn, x, state, resets, mode):
        assert not resets[:, 0].any(), "an empty first piece"
        return Kernel()(rnn, x, state, resets, mode)

    codes = [one(fragile, reset_prob=each, seed=1)[1].gate.exit_code for each in (0.01, 0)]
    assert codes == [3, 0]


@pytest.mark.slow
def test_activations_that_are_saved_in_bf16_are_drift():
    options = {"batch": 2, "steps": 40, "hidden": 4, "reset_prob": 0.03, "seed": 88309}
    row, report = one(UNUSUAL["activations saved in bf16"].backend, **options)
    assert (report.gate.status, row.checks["gradients"]) == ("pass", "held")
    assert row.rel_error < 1e-5 and row.grad_rel_error > 1e-3


def test_a_jump_late_in_the_long_episode_is_wrong_in_bf16_with_no_limit():
    dropped = FAULTS["age: the state dropped at step 128"].backend
    row, report = one(dropped, modes="bf16", cells="gru", long_episode=True, no_grad=True)
    assert report.gate.exit_code == 1 and "step 129 of the long episode" in row.wrong


def test_noise_hides_no_fault():
    def noisy(y, at):
        return y * (1 + 0.05 * torch.randn_like(y))

    assert one(Kernel(outputs=noisy, flags=lambda resets, at: resets & False))[1].gate.exit_code == 1


def test_a_mistake_that_fits_only_roughly_is_not_named():
    row, _ = one(Kernel(carry=lambda s, at: s * (at.part == 0)))
    assert row.wrong.startswith("wrong from step 2")


def gated_attention(decay=torch.exp, reset_decay=-torch.inf):
    def backend(module, x, state, resets, mode):
        outputs = []
        for t in range(resets.shape[1]):
            q, k, v, g = (x[name][:, t] for name in "qkvg")
            kept = decay(torch.where(resets[:, t, None], reset_decay, g))
            state = kept[..., None, None] * state + k[..., None] * v[..., None, :]
            outputs.append((q[..., None] * state).sum(-2).to(torch.bfloat16 if mode == "bf16" else q.dtype))
        return torch.stack(outputs, 1), state

    return backend


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["ieee", "bf16"])
def test_a_linear_cells_planted_inputs_keep_their_range_and_show_a_wrong_decay(mode):
    options = {"cells": "mamba2", "input_size": None, "modes": mode, "no_grad": True}
    assert one(gated_attention(reset_decay=-20), **options)[0].wrong is None
    assert "wrong from step" in one(gated_attention(torch.exp2), **options)[0].wrong
