"""What the probes must find on an H100 or H200, knowing nothing of the backends."""

import json

import pytest
import torch

from rnncheck.formats.modes import FLOAT_MODES
from tests.support import audit, by, own_audit, python

pytestmark = pytest.mark.gpu


def on_gpu(**options):
    """With wide inputs unless told otherwise: for narrow ones, cuBLAS takes TF32 only at some sizes."""
    report = audit(
        **{"device": "cuda", "batch": 64, "hidden": 256, "input_size": 256, "steps": 256, **options}
    )
    assert all(row.status == "ok" and not row.emulated and not row.wrong for row in report.rows), [
        (row.backend, row.mode, row.reason, row.wrong) for row in report.rows
    ]
    return report


@pytest.mark.parametrize("cell", ["gru", "lstm"])
def test_triton_truncates_cublas_rounds_and_tf32_rn_closes_the_gap(cell):
    rows = by(on_gpu(cells=cell, backends="loop,triton", modes="tf32,tf32-rn"), "backend", "mode")
    loop, plain, cured = rows["loop", "tf32"], rows["triton", "tf32"], rows["triton", "tf32-rn"]
    assert [(row.products["hh"].rounding, row.products["hh"].bits) for row in (loop, plain, cured)] == [
        ("nearest", 10),
        ("truncate", 10),
        ("nearest", 10),
    ]
    assert -7.4e-4 < plain.products["hh"].shrink < -6.2e-4
    assert max(abs(cured.products["hh"].shrink), abs(loop.products["hh"].shrink)) < 5e-5
    assert cured.rel_error == pytest.approx(loop.rel_error, rel=0.1)


@pytest.mark.parametrize(("batch", "steps"), [(64, 8), (16, 128), (64, 1024)])
def test_the_input_product_is_probed_at_the_rollouts_own_size(batch, steps):
    options = {"cells": "gru,lstm", "input_size": 32, "batch": batch, "steps": steps, "no_grad": True}
    for row in on_gpu(**options, backends="loop,triton", modes="ieee", projection="tf32").rows:
        assert row.products["ih"].rounding == ("nearest" if row.rel_error > 1e-5 else "exact")
        assert (row.step_rel_error > 1e-5) == (row.rel_error > 1e-5)


@pytest.mark.parametrize(("hidden", "rounding"), [(128, "exact"), (256, "nearest")])
def test_cudnn_ignores_tf32_in_a_small_recurrent_product(hidden, rounding):
    (row,) = on_gpu(backends="cudnn", modes="tf32", hidden=hidden, reset_prob=0).rows
    assert (row.products["ih"].rounding, row.products["hh"].rounding) == ("nearest", rounding)
    assert (row.mismatch is None) == (rounding == "nearest")


def test_cudnn_runs_fp16_under_bf16_autocast():
    cast, auto = on_gpu(backends="cudnn", modes="bf16", executions="eager,autocast").rows
    assert (cast.output_dtype, cast.products["hh"].bits, cast.mismatch) == ("bfloat16", 7, None)
    assert (auto.output_dtype, auto.forward_dtype, auto.backward_dtype, auto.products["hh"].bits) == (
        "float16",
    ) * 3 + (10,)
    assert "float16 came out" in auto.mismatch


def test_the_override_variable_is_seen_through():
    options = [
        "--backends=loop,cudnn,triton",
        "--modes=tf32",
        "--cells=lstm",
        "--steps=16",
        "--input-size=256",
        "--no-grad",
        "--no-timing",
    ]
    done = python("-m", "rnncheck", "compare", *options, "--json=-", NVIDIA_TF32_OVERRIDE="0")
    rows = json.loads(done.stdout)["rows"]
    assert [tuple(each["rounding"] for each in row["products"].values()) for row in rows] == [
        ("exact", "exact")
    ] * 2 + [("exact", "truncate")]
    assert all(row["mismatch"] for row in rows)
    assert "NVIDIA_TF32_OVERRIDE" in done.stderr


@pytest.mark.parametrize("backend", ["scan", "triton"])
def test_the_projection_has_a_mode_of_its_own(backend):
    (inner,) = on_gpu(backends=backend, modes="tf32", projection="ieee", steps=16).rows
    (outer,) = on_gpu(backends=backend, modes="ieee", projection="tf32", steps=16).rows
    assert [(row.products["ih"].bits, row.products["hh"].bits, row.mismatch) for row in (inner, outer)] == [
        (23, 10, None),
        (10, 23, None),
    ]


@pytest.mark.parametrize("cell", ["gru", "lstm"])
@pytest.mark.parametrize("backend", ["triton", "loop"])
def test_emulation_predicts_the_gpu_within_a_tenth(backend, cell):
    options = {
        "cells": cell,
        "backends": backend,
        "modes": "tf32,tf32-rn,fp16,bf16",
        "batch": 16,
        "hidden": 64,
        "steps": 128,
    }
    measured, predicted = on_gpu(**options).rows, audit(**options, input_size=256).rows
    assert [row.rel_error for row in predicted] == pytest.approx([row.rel_error for row in measured], rel=0.1)
    if backend == "triton":
        assert [r.grad_rel_error for r in predicted] == pytest.approx(
            [r.grad_rel_error for r in measured], rel=0.1
        )


def test_running_out_of_memory_costs_one_row():
    def greedy(rnn, x, state, resets, mode):
        return x.new_empty(1 << 40), state

    report = own_audit(backends=[greedy, "cudnn"], device="cuda", steps=32, cells="gru", no_timing=False)
    lost, kept = report.rows
    assert "OutOfMemoryError" in lost.reason
    assert 0 < kept.forward_ms < kept.train_ms and 0 < kept.forward_peak_bytes < kept.train_peak_bytes


@pytest.fixture
def calls_are_cut(monkeypatch):
    """As where memory is short: a forward rollout of 2,048 times a power of two comes in calls of 2,048."""
    monkeypatch.setattr("rnncheck.audit.preparation.fits_easily", lambda *_, **__: False)


def test_memory_does_not_grow_with_a_rollout_that_is_cut(monkeypatch, calls_are_cut):
    def peak(steps):
        torch.cuda.reset_peak_memory_stats()
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "reset_peak_memory_stats", lambda device: None)
            on_gpu(backends="triton", cells="gru", no_grad=True, steps=steps, batch=16, hidden=64)
        return torch.cuda.max_memory_allocated()

    # From the third chunk on, three are alive: the first, for timing, the last and the next.
    assert peak(4 * 2048) * 1.05 > peak(16 * 2048)


def test_replayed_steps_give_their_memory_back_along_a_rollout(calls_are_cut):
    def segments_of_graphs(steps):
        torch.cuda.empty_cache()
        on_gpu(backends="cudnn", cells="gru", no_grad=True, steps=steps, batch=16, hidden=64, draws=1)
        return sum(any(segment["segment_pool_id"]) for segment in torch.cuda.memory_snapshot())

    assert segments_of_graphs(16 * 2048) <= segments_of_graphs(4 * 2048)


@pytest.mark.parametrize("cell", ["gru", "lstm"])
@pytest.mark.parametrize("backend", ["scan", "loop", "cudnn", "triton"])
def test_every_backend_holds_every_check_in_every_mode(backend, cell):
    for row in on_gpu(cells=cell, backends=backend, modes=list(FLOAT_MODES), steps=160, input_size=32).rows:
        assert set(row.checks.values()) == {"held"}, (row.mode, row.check_notes)


def test_emulation_predicts_the_block_grus_tf32_error_within_a_tenth():
    options = {"cells": "examples.block_gru:cell", "modes": "tf32", "batch": 16, "steps": 128}
    measured, predicted = (own_audit(**options, device=device).rows[0] for device in ("cuda", "cpu"))
    print(
        "block GRU",
        measured.rel_error,
        predicted.rel_error,
        measured.grad_rel_error,
        predicted.grad_rel_error,
    )
    assert (measured.emulated, predicted.emulated) == (False, True)
    assert predicted.rel_error == pytest.approx(measured.rel_error, rel=0.1)


def test_single_steps_are_measured_in_a_batch_of_thousands():
    sizes = {"batch": 4096, "steps": 8, "input_size": 32}
    (row,) = on_gpu(cells="gru", backends="triton", modes="tf32", no_grad=True, **sizes).rows
    assert -7.4e-4 < row.products["hh"].shrink < -6.2e-4
