"""int8 rows from end to end: the probe, the checks, streaming, `explain` and `--module all`."""

import pytest
import torch
from torch import nn

import rnncheck
from rnncheck.audit.explain.blame import explain
from rnncheck.config.model import Config
from rnncheck.errors import InputError
from tests.deployed import error, quantised, saturates
from tests.support import python

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")
QUICK = {"device": "cpu", "no_timing": True, "no_grad": True, "no_long_episode": True}
DRAWN = {"batch": 4, "steps": 48, "hidden": 8, "input_size": 8, "draws": 1}


def audit(**options):
    return rnncheck.compare(**{"backends": "torch-cpu", "modes": "int8", **QUICK, **options})


def seeded(kind, *sizes, **options):
    torch.manual_seed(0)
    return kind(*sizes, batch_first=True, **options)


def words(report):
    return " ".join(conclusion.text for conclusion in report.verdict)


@pytest.mark.parametrize(("backend", "bits"), [("torch-cpu", 7), ("onnxruntime", 8)])
def test_ordinary_int8_error_is_drift_and_its_products_are_read(backend, bits):
    pytest.importorskip(backend.removesuffix("-cpu"))
    if saturates(backend):
        pytest.skip("this CPU's int8 sums overflow")
    (row,) = audit(cells="lstm", backends=backend, no_grad=False, reset_prob=0.05, **DRAWN).rows
    assert (row.status, row.wrong, row.mismatch, row.emulated, row.ran) == ("ok", None, None, False, "int8")
    assert {(read.rounding, read.bits) for read in row.products.values()} == {("quantised", bits)}
    assert row.checks["equations"] == "held" and "violated" not in row.checks.values()
    assert 1e-3 < row.rel_error < 5e-2
    assert row.grad_rel_error is None and "no backward" in row.reasons["grad_rel_error"]


@pytest.mark.parametrize("spike", [30, 3000])
def test_one_large_input_coarsens_its_call_and_is_no_wrong_computation(spike):
    x = torch.randn(4, 64, 8, generator=torch.Generator().manual_seed(0))
    x[0, 50, 0] = spike
    (row,) = audit(weights=seeded(nn.GRU, 8, 8), inputs=x).rows
    assert (row.status, row.wrong) == ("ok", None) and "violated" not in row.checks.values()
    assert row.stream_rel_error < row.rel_error / 2
    assert row.checks["equations"] == ("held" if spike == 30 else "not checked")


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.RNNCell])
def test_a_quantised_cell_has_the_arithmetic_that_it_is_taken_to_have(kind):
    (row,) = audit(weights=quantised(kind(8, 8)), batch=2, steps=12).rows
    assert (row.wrong, row.mismatch, row.products["hh"].bits, row.stream_gap) == (None, None, 7, 0)


def users_int8(fault=None):
    def backend(module, x, state, resets, mode):
        small, outputs = quantised(module), []
        for t in range(x.shape[1]):
            if fault != "resets":
                state = state * ~resets[:, t, None]
            y, state = small(x[:, t : t + 1].flip(0) if fault == "rows" else x[:, t : t + 1], state)
            outputs.append(y)
        return torch.cat(outputs, 1), state

    return {"mine": backend}


@pytest.mark.slow
@pytest.mark.parametrize("fault", [None, "resets", "rows"])
def test_a_fault_is_still_caught_in_int8(fault):
    (row,) = audit(cells="gru", backends=users_int8(fault), reset_prob=0.1, **DRAWN | {"steps": 12}).rows
    assert bool(row.wrong) == bool(fault)
    assert fault or (row.products["hh"].rounding, row.mismatch) == ("quantised", None)


def test_int8_in_place_of_fp32_and_the_reverse_are_mismatches():
    sizes = DRAWN | {"steps": 8, "reset_prob": 0, "cells": "gru"}
    (row,) = audit(backends=users_int8(), modes="ieee", **sizes).rows
    assert "quantises to 7 bits, where fp32 was set" in row.mismatch
    (row,) = audit(backends={"plain": lambda module, x, state, resets, mode: module(x, state)}, **sizes).rows
    assert "keeps fp32 operands, where int8 was set" in row.mismatch


def test_streaming_is_what_torch_gives_frame_by_frame():
    module = seeded(nn.LSTM, 8, 8)
    x = torch.randn(2, 40, 8) * torch.linspace(0.1, 3, 40)[:, None]
    report = audit(weights=module, inputs=x, modes="ieee,int8")
    small, state, frames = quantised(module), None, []
    for frame in x.split(1, 1):
        y, state = small(frame, state)
        frames.append(y)
    streamed, whole, truth = torch.cat(frames, 1), small(x)[0], module.double()(x.double())[0].detach()
    exact, row = report.rows
    assert row.rel_error == pytest.approx(error(whole, truth))
    assert row.stream_rel_error == pytest.approx(error(streamed, truth))
    assert row.stream_gap == pytest.approx(float((streamed - whole).norm() / truth.norm()), rel=1e-5)
    assert exact.stream_rel_error is None and "Fed frame by frame" in words(report)


def test_a_bidirectional_rnn_is_not_streamed():
    (row,) = audit(cells="gru", bidirectional=True, **DRAWN | {"steps": 12}).rows
    assert row.status == "ok" and "bidirectional" in row.reasons["stream_rel_error"]


@pytest.mark.slow
@pytest.mark.parametrize("culprit", ["weights", "activations"])
def test_explain_names_the_operand_that_has_the_outlier(tmp_path, culprit):
    module, x = seeded(nn.LSTM, 8, 8), torch.randn(2, 32, 8)
    with torch.no_grad():
        module.weight_ih_l0[:, 0], x[..., 0] = 0, 0
        if culprit == "weights":
            module.weight_ih_l0[0, 0] = 10
        else:
            x[0, 0, 0] = 50
    torch.save(module.state_dict(), tmp_path / "weights.pt")
    torch.save(x, tmp_path / "x.pt")
    workload = {"weights": str(tmp_path / "weights.pt"), "inputs": str(tmp_path / "x.pt")}
    matrix = {"backends": ["torch-cpu"], "modes": ["int8"]}
    _, (found,) = explain(Config(workloads=[workload], matrix=matrix, run={"device": "cpu"}))
    assert found.blamed.startswith(culprit)
    assert found.total.rel_error == pytest.approx(found.row.rel_error, rel=0.02)
    assert ("its own scale" in found.remedy[0]) == (culprit == "weights")


@pytest.mark.slow
def test_every_module_is_audited_and_the_most_fragile_is_first():
    layers = {name: seeded(nn.GRU, 8, 8) for name in ("first", "fragile", "last")}
    with torch.no_grad():
        layers["fragile"].weight_ih_l0[0, 0] = 8
    report = audit(weights=nn.ModuleDict(layers).state_dict(), module="all", batch=2, steps=16)
    assert [(workload.name, workload.module) for workload in report.workloads] == [(n, n) for n in layers]
    (ranking,) = [conclusion for conclusion in report.verdict if conclusion.kind == "ranking"]
    assert ranking.values["worst"] == ranking.rows[0].workload == "fragile" and len(ranking.rows) == 3


def test_our_modules_refuse_int8():
    with pytest.raises(InputError, match="cannot be int8"):
        rnncheck.nn.GRU(4, 4, precision="int8")


def test_a_stored_state_is_not_taken_for_a_products_rounding():
    report = audit(cells="gru", modes="ieee", state_dtypes="fp16,bf16-sr", **DRAWN | {"steps": 8})
    assert {
        (row.products["ih"].rounding, row.products["hh"].rounding, row.mismatch) for row in report.rows
    } == {("exact", "unknown", None)}


@pytest.mark.gpu
def test_the_runtimes_give_the_same_rows_when_the_audit_is_on_a_gpu():
    options = DRAWN | {"cells": "lstm", "modes": "ieee,int8", "no_grad": False, "reset_prob": 0.05}
    on_cpu, on_gpu = (audit(device=device, **options).rows for device in ("cpu", "cuda"))
    for near, far in zip(on_cpu, on_gpu, strict=True):
        assert (far.status, far.wrong, far.mismatch) == ("ok", None, None) and "--device cpu" in far.note
        assert far.rel_error == pytest.approx(near.rel_error, rel=1e-3)


WITHOUT_VNNI = """
import sys, torch
from rnncheck.audit.explain.blame import explain
from rnncheck.config.model import Config
from tests.deployed import quantised

torch.manual_seed(0)
small = quantised(torch.nn.LSTM(8, 8))
small.version = 1  # Which gives the data all 8 bits, as ONNX Runtime does.
small.set_weight_bias(small.get_weight() | small.get_bias())
torch.save(small.state_dict(), sys.argv[1])
workload = {"weights": sys.argv[1], "batch": 4, "steps": 16}
_, (found,) = explain(Config(workloads=[workload], run={"device": "cpu", "long_episode": False}))
if "no VNNI" in (found.row.note or ""):
    print(found.row.wrong, found.blamed, round(found.total.rel_error / found.row.rel_error, 2))
"""


@pytest.mark.slow
def test_sums_that_saturate_are_drift_and_are_explained(tmp_path):
    pytest.importorskip("torch.ao.quantization")
    old_cpu = {"FBGEMM_ENABLE_INSTRUCTIONS": "AVX2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
    result = python("-c", WITHOUT_VNNI, str(tmp_path / "cell.pt"), **old_cpu)
    assert result.returncode == 0, result.stderr
    if not result.stdout:
        pytest.skip("this CPU's sums cannot be made to saturate")
    assert result.stdout.strip() == "None sums' saturation 1.0"
