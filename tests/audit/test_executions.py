"""How the code is run changes its arithmetic."""

import pytest
import torch

from rnncheck.formats import flags
from rnncheck.render.terminal import plain
from tests.support import audit, by, drawn_module, own_audit


@pytest.mark.slow
def test_autocasts_weight_cache_ruins_long_gradients(device):
    executions = "autocast,autocast-nocache,func-grad"
    options = {"regime": "default", "cells": "gru", "hidden": 32, "steps": 2048, "reset_prob": 0}
    report = audit(**options, backends="loop", modes="bf16", executions=executions, device=device.type)
    cached, *others = report.rows
    assert cached.grad_hh_error == pytest.approx(5e-2, rel=0.4)
    assert [row.grad_hh_error for row in others] == pytest.approx([others[0].grad_hh_error] * 3, rel=0.02)
    assert others[0].grad_hh_error < cached.grad_hh_error / 4
    assert {(row.forward_dtype, row.backward_dtype, row.wrong) for row in report.rows} == {
        ("bfloat16", "bfloat16", None)
    }
    assert "cache_enabled=False" in " ".join(plain(report).split())


@pytest.mark.slow
def test_compiled_code_keeps_fp32_between_operations(device):
    rnn = drawn_module("gru", 8, 32, "long-memory")
    rnn.bias_ih_l0.data[32:64] += 2
    options = {
        "weights": rnn,
        "batch": 4,
        "steps": 512,
        "reset_prob": 0,
        "no_grad": True,
        "device": device.type,
    }
    report = own_audit(**options, backends="loop", modes="bf16", executions="eager,compile,compile-casts")
    eager, compiled, casts = report.rows
    assert compiled.rel_error < eager.rel_error / 4
    if device.type == "cuda" or torch.__version__ >= "2.13":
        assert casts.rel_error == pytest.approx(eager.rel_error, rel=0.1)
    assert {(row.forward_dtype, row.wrong) for row in report.rows} == {("bfloat16", None)}
    assert "emulate_precision_casts" in plain(report)


@pytest.mark.slow
def test_vmap_shows_the_dtypes_that_ran(device):
    rows = by(
        audit(backends="loop", modes="ieee,bf16", executions="eager,vmap", device=device.type),
        "mode",
        "execution",
    )
    assert rows["ieee", "vmap"].rel_error < 1e-6 and rows["ieee", "vmap"].backward_dtype == "float32"
    assert (rows["bf16", "vmap"].output_dtype, rows["bf16", "vmap"].forward_dtype) == ("float32", "bfloat16")
    assert rows["bf16", "eager"].output_dtype == "bfloat16"


@pytest.mark.slow
def test_what_is_not_supported_is_a_row_with_a_reason():
    report = audit(backends="scan,cudnn,triton", modes="ieee,bf16", executions="autocast,vmap", steps=8)
    ran = [(row.backend, row.mode, row.execution) for row in report.rows if row.status == "ok"]
    assert ran == [("scan", "bf16", "autocast")]
    assert all(row.status == "unsupported" and row.reason for row in report.rows if row.status != "ok")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "execution"),
    [("loop", "eager"), ("loop", "compile"), ("cudnn", "eager"), ("triton", "compile")],
)
def test_ieee_is_ieee_before_and_after_tf32_whatever_the_caller_set(backend, execution):
    options = {
        "backends": backend,
        "executions": execution,
        "device": "cuda",
        "batch": 64,
        "hidden": 256,
        "steps": 16,
    }
    with flags.pinned(tf32=False, third_party=True):
        torch.backends.fp32_precision = "tf32"
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        first, middle, last = (audit(**options, modes=mode).rows[0] for mode in ("ieee", "tf32", "ieee"))
    assert first.status == "ok", first.reason
    assert first.rel_error == last.rel_error < 1e-6 < 1e-5 < middle.rel_error
    assert max(first.grad_rel_error, last.grad_rel_error) < 1e-5 < middle.grad_rel_error
