"""Workloads and faults on which an audit could pass, or blame, in error."""

import math

import pytest
import torch

from rnncheck import InputError
from tests.backends import faults
from tests.support import audit, drawn_module, own_audit

RNN = drawn_module("lstm", 8, 16, "long-memory")
X = torch.randn(4, 64, 8, generator=torch.Generator().manual_seed(0))


def fed(inputs, weights=RNN, **options):
    return own_audit(weights=weights, inputs=inputs, layout="batch-first", **{"backends": "loop", **options})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "words"),
    [
        (faults.every_16_steps(torch.zeros_like), "from step 17"),
        (faults.every_16_steps(torch.detach), "wrong gradient"),
        (faults.nan_from_a_state, "not finite"),
    ],
)
def test_a_fault_that_the_first_steps_do_not_show_is_still_wrong(function, words, device):
    report = audit(backends={"mine": function}, device=device.type)
    assert words in report.rows[0].wrong
    assert report.gate.exit_code == 1


@pytest.mark.slow
@pytest.mark.parametrize("stored", [False, True])
def test_ignored_resets_are_found_at_step_0_and_behind_stored_states(stored):
    resets, states = torch.zeros(4, 64, dtype=torch.bool), {"h0": torch.ones(4, 16), "c0": torch.ones(4, 16)}
    resets[:, 9 if stored else 0] = True
    if stored:
        states = {"stored_h": torch.ones(4, 64, 1, 16), "stored_c": torch.ones(4, 64, 1, 16)}
    (row,) = fed({"inputs": X, "resets": resets, **states}, backends=[faults.ignores_resets]).rows
    assert "around resets" in row.wrong
    assert ("from each reset" in (row.note or "")) == stored


def spoiled_slow_gru(spoil, mode):
    """Here some mistakes have far larger outputs than the cell, and some saturate at 0 or 1."""

    def spoiled(rnn, x, state, resets, mode):
        y, final = faults.right(rnn, x, state, resets, mode)
        return spoil(y), final

    slow = drawn_module("gru", 8, 32, "long-memory")
    slow.bias_ih_l0.data[32:64] += 2
    return fed(X, weights=slow, backends=[spoiled], modes=mode).rows[0]


GARBAGE = {
    "a large unit": lambda y: y.index_fill(-1, torch.tensor([3]), 1e2),
    "a huge unit": lambda y: y.index_fill(-1, torch.tensor([3]), 1e30),
    "zeros": lambda y: y * 0,
    "ones": lambda y: y * 0 + 1,
    "infinity": lambda y: y + math.inf,
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", GARBAGE)
@pytest.mark.parametrize("mode", ["ieee", "bf16"])
def test_garbage_is_not_taken_for_a_known_mistake(kind, mode):
    row = spoiled_slow_gru(GARBAGE[kind], mode)
    assert row.check_notes["equations"].startswith("wrong from step 1")
    assert not any("so it is" in note for note in row.check_notes.values())


@pytest.mark.slow
@pytest.mark.parametrize("factor", [-1, 0.3, 2])
def test_far_off_outputs_never_hold_the_equations(factor):
    """From a zero state, bf16's rounding of these gates could itself cause such an error."""
    row = spoiled_slow_gru(lambda y: y * factor, "bf16")
    assert row.wrong and row.checks["equations"] != "held"


@pytest.mark.slow
def test_large_inputs_hide_no_fault_in_silence():
    def zeros(rnn, x, state, resets, mode):
        y, final = faults.right(rnn, x, state, resets, mode)
        return y * 0, final

    exact, coarse = fed(X * 255, backends=[zeros], modes="ieee,bf16").rows
    assert exact.wrong
    assert "would not be noticed" in coarse.note


@pytest.mark.slow
@pytest.mark.parametrize(("inputs", "weights"), [(1, 1000), (1e-6, 1)])
def test_sizes_far_from_one_fail_no_right_backend(inputs, weights):
    scaled = {name: weight.detach() * weights for name, weight in RNN.named_parameters()}
    limit = {"max_rel_error": 1e-2} if inputs >= 1 else {}
    report = fed(X * inputs, scaled, backends="loop,triton", modes="ieee,tf32,fp16", **limit)
    assert report.gate.exit_code == (3 if limit else 0)


def test_inputs_past_fp16s_range_are_called_not_finite_in_fp16_alone():
    report = fed(X * 1e5, modes="ieee,fp16")
    assert [(row.status, row.wrong) for row in report.rows] == [("ok", None), ("nonfinite", None)]
    assert "fp16's range" in report.rows[1].reason


def test_an_all_zero_reference_passes_nothing():
    report = fed(X * 0, torch.nn.LSTM(8, 4, bias=False), max_rel_error=1)
    assert "all zero" in report.rows[0].reason and report.gate.exit_code == 3


def test_a_head_that_gives_nan_passes_nothing():
    report = fed(X, head=lambda y: y * (math.nan if y.any() else 1), max_changed_actions=0)
    assert report.rows[0].changed_actions is None and report.gate.exit_code == 3


def test_what_padding_holds_changes_no_figure(device):
    def row(fill, lengths):
        padded = X.masked_fill((torch.arange(64) >= lengths[:, None])[..., None], fill)
        return fed({"inputs": padded, "lengths": lengths}, modes="fp16", device=device.type).rows[0]

    lengths = torch.tensor([64, 5, 14, 9])
    assert row(0, lengths) == row(1e5, lengths)
    short = row(0, lengths.clamp(max=14))
    assert (short.status, short.curve_rel_error[-1], short.trend, short.final_errors) == (
        "ok",
        None,
        None,
        {},
    )


def test_a_time_major_module_with_inputs_that_could_be_either_is_refused():
    with pytest.raises(InputError, match="layout"):
        own_audit(weights=torch.nn.GRU(8, 4), inputs=X.transpose(0, 1))


@pytest.mark.slow
def test_int8_sums_that_saturate_under_a_dynamic_scale_are_no_leak():
    pytest.importorskip("onnxruntime")
    options = {"backends": "onnxruntime", "modes": "int8", "batch": 8, "hidden": 32, "input_size": 32}
    (row,) = audit(**options, regime="slow", steps=16).rows
    assert (row.wrong, row.checks["causality"]) == (None, "held")
