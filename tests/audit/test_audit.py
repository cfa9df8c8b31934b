import weakref

import pytest
import torch

from rnncheck import InputError
from rnncheck.audit import drift
from rnncheck.config.model import SIZES
from tests.backends import faults
from tests.support import audit, by, drawn_module, own_audit


def test_a_seed_means_the_same_everywhere(device):
    record = audit(backends="loop", device=device.type, steps=8).workloads[0]
    assert (record.weights_hash[:12], record.inputs_hash[:12]) == ("696a27817512", "900bbc672caf")
    other = audit(backends="loop", steps=8, seed=1).workloads[0]
    assert other.weights_hash != record.weights_hash and other.inputs_hash != record.inputs_hash


def test_streaming_changes_no_figure_and_keeps_no_past(monkeypatch):
    options = {"backends": [faults.lstm(), "triton"], "modes": "tf32", "no_grad": True, "steps": 100}
    whole = audit(**options)
    monkeypatch.setitem(SIZES["cpu"], "steps", 16)
    monkeypatch.setattr("rnncheck.audit.preparation.fits_easily", lambda *_, **__: False)
    alive, most, lengths = weakref.WeakValueDictionary(), [], []
    add = drift.Drift.add

    def watched(self, draw, start, feed, found, expected):
        alive.update({id(t): t for t in (found, expected, feed.x)})
        most.append(len(alive))
        lengths.append(feed.steps)
        return add(self, draw, start, feed, found, expected)

    monkeypatch.setattr(drift.Drift, "add", watched)
    streamed = audit(**options)
    assert max(lengths) == streamed.workloads[0].call_steps == 13 and max(most) <= 6
    assert whole.workloads[0].call_steps is None and "13 steps in each" in streamed.workloads[0].notes[0]
    assert streamed.workloads[0].inputs_hash == whole.workloads[0].inputs_hash
    for a, b in zip(whole.rows, streamed.rows, strict=True):
        assert (b.rel_error, b.final_errors["c"]) == pytest.approx(
            (a.rel_error, a.final_errors["c"]), rel=0.05
        )


def test_with_no_gpu_rows_are_emulated_untimed_and_say_what_ran():
    rows = by(audit(modes="ieee,tf32,tf32x3", no_timing=False, no_grad=True), "backend", "mode")
    assert {key for key, row in rows.items() if not row.emulated} == {("scan", "ieee"), ("scan", "tf32x3")}
    assert all((row.forward_ms is None) == row.emulated for row in rows.values())
    assert rows["cudnn", "tf32x3"].ran == "fp32" and "fp32 ran" in rows["scan", "tf32x3"].note
    assert [rows[b, "tf32"].products["hh"].rounding for b in ("scan", "cudnn", "triton")] == [
        "nearest",
        "nearest",
        "truncate",
    ]
    assert not any(row.wrong or row.mismatch for row in rows.values())


@pytest.mark.slow
def test_the_speech_model_drifts_as_on_an_h100(shared, device):
    files = {"weights": shared / "data/silero_lstm.safetensors", "inputs": shared / "data/speech.npz"}
    report = own_audit(
        **files, backends="triton,cudnn", modes="tf32,tf32-rn", device=device.type, no_grad=True
    )
    rows = by(report, "backend", "mode")
    errors = [rows[key].rel_error for key in [("triton", "tf32"), ("triton", "tf32-rn"), ("cudnn", "tf32")]]
    assert errors == pytest.approx([7.42e-4, 4.01e-4, 2.51e-4], rel=0.03)
    assert report.workloads[0].interval_over == "inputs"


@pytest.mark.slow
@pytest.mark.parametrize("cell", ["gru", "lstm"])
def test_chaos_is_inconclusive_and_one_step_figures_stand(cell):
    report = audit(
        cells=cell,
        backends="loop,triton",
        modes="ieee,tf32,bf16",
        regime="chaotic",
        steps=200,
        hidden=32,
        reset_prob=0,
        max_rel_error=1e-2,
    )
    assert report.gate.exit_code == 3
    assert 5 < report.workloads[0].horizon < 100
    assert {(row.status, row.dynamics, row.wrong) for row in report.rows} == {("ok", "chaotic", None)}
    # Chaos gives each machine other states to sample, so the shrink takes enough rows for a narrow interval.
    many = {"cells": cell, "regime": "chaotic", "steps": 200, "hidden": 32, "batch": 192, "reset_prob": 0}
    reading = audit(backends="triton", modes="tf32", no_grad=True, **many).rows[0].products["hh"]
    # Weights lose 3.5e-4. A GRU's saturated states lie just under 1, where truncation takes only 2.4e-4.
    # An LSTM's output gate spreads some of them out, which lose 3.5e-4 too, so it lies between the two sums.
    expected = {"gru": -5.9e-4, "lstm": -6.45e-4}[cell]
    assert reading.shrink == pytest.approx(expected, abs=5e-5) and reading.shrink_ci < 3e-5
    assert report.rows[0].rel_error > 0.1 > 1e-6 > report.rows[0].step_rel_error


@pytest.mark.slow
@pytest.mark.parametrize("scale", [30, 1e3, 1e6, 1e38])
@pytest.mark.parametrize("cell", ["gru", "lstm"])
def test_huge_weights_get_no_backend_blamed(cell, scale):
    rnn = drawn_module(cell, 8, 16, "default")
    weights = {name: weight.detach() * scale for name, weight in rnn.named_parameters()}
    report = own_audit(weights=weights, batch=4, steps=64, backends="loop,triton", modes="ieee,tf32,fp16")
    assert not any(row.wrong or row.status == "error" for row in report.rows)
    assert report.gate.exit_code != 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "sizes",
    [
        {"batch": 1, "steps": 1},
        {"hidden": 1, "input_size": 1, "steps": 2},
        {"hidden": 2, "layers": 3},
        {"reset_prob": 1.0},
    ],
    ids=str,
)
def test_edge_sizes_raise_no_false_alarm(sizes):
    report = audit(
        cells="gru,lstm", backends="loop,triton", modes="ieee,tf32-rn,bf16", **{"steps": 12, **sizes}
    )
    assert {(row.status, row.wrong) for row in report.rows} == {("ok", None)}
    assert {row.products["hh"].bits for row in report.rows if row.backend == "triton"} == {23, 10, 7}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch": 1 << 20, "steps": 1 << 20, "hidden": 1 << 14}, "GiB.*--no-grad"),
        ({"device": "tpu"}, "unknown device"),
        ({"device": "cuda:99"}, "cuda:99"),
        ({"module": "rnn"}, "--module needs --weights"),
        ({"weights": torch.nn.LSTM(3, 4)}, "cannot be set, since --weights"),
        ({"inputs": torch.ones(2, 3, 4)}, "cannot be set, since --inputs"),
    ],
)
def test_what_cannot_run_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        audit(**options)


def test_a_module_in_eval_is_audited_with_gradients_and_left_alone():
    rnn = torch.nn.GRU(3, 4, 2, dropout=0.5, bidirectional=True).eval().requires_grad_(False)
    threads, state = torch.get_num_threads(), torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        row = own_audit(weights=rnn, batch=2, steps=20, backends="loop").rows[0]
    assert 0 < row.grad_rel_error < 1e-5 and row.stepping_error is None
    assert not rnn.training and all(p.grad is None and not p.requires_grad for p in rnn.parameters())
    assert torch.get_num_threads() == threads and torch.equal(torch.get_rng_state(), state)


def test_the_error_of_a_backend_that_refuses_a_length_gives_that_length():
    def whole_chunks_only(rnn, x, state, resets, mode):
        assert x.shape[1] % 64 == 0

    (row,) = audit(backends=[whole_chunks_only]).rows
    assert row.status == "error" and row.reason.endswith("(in a call with B=4 and T=48)")
