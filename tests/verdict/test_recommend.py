import pytest
import torch

import rnncheck
from rnncheck.formats import flags
from rnncheck.formats.modes import MODES
from rnncheck.verdict.recommend import within_budget, without_bias
from rnncheck.verdict.rows import Rows
from tests.reports import TF32, TRUNCATING, default_audit, judge, long_episode, report, row, timed


def recommendations(made):
    return list(within_budget(Rows(made)))


def unbiased(*rows, **more):
    return list(without_bias(Rows(report(*rows, **more))))


def test_with_no_budget_the_fastest_row_without_bias_is_set_against_cudnn():
    (statement,) = without_bias(Rows(default_audit()))
    assert "Fastest with no bias: triton tf32x3, 3.8 times as fast as cudnn tf32" in statement.text
    assert 'precision="tf32x3"' in statement.code[0]
    assert not list(without_bias(Rows(judge(default_audit(), error_budget=1))))


@pytest.mark.parametrize(
    "flaw",
    [
        TRUNCATING | {"gain": 0.0},
        {"gain": -3e-4},
        long_episode(1e-3, long_gain=9e-4),
        long_episode(5.6e-2, 12),
        {"wrong": "wrong"},
    ],
    ids=["truncates", "shrinks", "shrinks late", "drifts", "wrong"],
)
def test_a_faster_row_with_bias_or_drift_is_passed_over(flaw):
    slow = row("cudnn", **timed(10))
    assert "no bias: triton tf32," in unbiased(slow, row("triton", "tf32", 4e-4, **timed(1)))[0].text
    statements = unbiased(slow, row("scan", **timed(99)), row("triton", "tf32", 4e-4, **timed(1) | flaw))
    assert "no bias: cudnn ieee," in statements[0].text


def test_a_coarse_pick_comes_with_the_fastest_of_fp32s_accuracy():
    first, second = unbiased(row("cudnn", **timed(10)), row("triton", "bf16", 2e-3, **timed(1)))
    assert "triton bf16" in first.text
    assert "fp32's accuracy: cudnn ieee, 30.0 ms" in second.text


def test_a_row_that_cannot_train_does_not_take_the_place_of_one_that_can():
    forward_only = row("mine", **timed(1) | {"train_ms": None})
    training, serving = unbiased(row("cudnn", **timed(10)), row("triton", **timed(5)), forward_only)
    assert "triton ieee, 2.0 times as fast as cudnn ieee (forward with backward)" in training.text
    assert "mine ieee, 10 times as fast as cudnn ieee (forward)" in serving.text


def test_emulated_rows_are_never_called_fastest():
    rows = row("scan", **timed(9)), row("triton", "tf32", 1e-3, emulated=True, **TRUNCATING)
    (statement,) = unbiased(*rows, row("triton", "tf32x3", emulated=True))
    assert "triton tf32x3 (emulated)" in statement.text
    assert "A GPU run finds the fastest" in statement.text


def test_a_sweeps_recommendations_are_a_table():
    rows = [
        row(backend, workload=name, **timed(ms))
        for name, times in (("small", (1, 2)), ("wide", (8, 2)))
        for backend, ms in zip(("cudnn", "triton"), times, strict=True)
    ]
    table = unbiased(*rows)[0].table
    assert [line[:6] for line in table.cells] == [
        ["small", "lstm", "cudnn ieee", "train", "3.00", "-"],
        ["wide", "lstm", "triton ieee", "train", "6.00", "4.0x"],
    ]


@pytest.mark.parametrize(
    ("cell", "sizes"), [("my-cell", {}), ("rnn-relu", {}), ("lstm", {"projection": 8}), ("gla", {"heads": 4})]
)
def test_no_class_is_pasted_for_a_cell_that_is_not_that_class(cell, sizes):
    made = report(row("loop", "tf32", cell=cell, **TF32, **timed(1)), workload={"sizes": sizes})
    (statement,) = recommendations(judge(made, error_budget=1))
    assert statement.code == ('torch.set_float32_matmul_precision("high")',)


@pytest.mark.parametrize("mode", ["ieee", "tf32"])
@pytest.mark.parametrize("backend", ["scan", "cudnn"])
@pytest.mark.parametrize("level", ["highest", "high", "medium"])
def test_torchs_getters_still_work_after_the_pasted_flags(backend, mode, level):
    (statement,) = advice(row(backend, mode, **timed(1)), error_budget=1)
    with flags.pinned(tf32=True, third_party=True):
        torch.set_float32_matmul_precision(level)
        exec("\n".join(statement.code), {"torch": torch, "input_size": 3, "hidden_size": 4})
        torch.get_float32_matmul_precision()
        library = torch.backends.cudnn if backend == "cudnn" else torch.backends.cuda.matmul
        assert library.allow_tf32 == (mode == "tf32")


def advice(*rows, **options):
    return recommendations(judge(report(*rows), **options))


@pytest.mark.parametrize(
    ("budget", "pick"), [(1e-2, "triton tf32,"), (1e-3, "triton tf32x3"), (1e-6, "triton ieee")]
)
def test_the_fastest_row_within_the_budget_is_recommended(budget, pick):
    for option in ("error_budget", "max_rel_error"):
        (statement,) = recommendations(judge(default_audit(), **{option: budget}))
        assert f": {pick}" in statement.text


@pytest.mark.parametrize(
    "flaw",
    [{"emulated": True}, {"wrong": "wrong"}, {"dynamics": "chaotic"}, {"status": "error"}, {"gain": 0.5}],
    ids=str,
)
def test_a_faster_row_that_cannot_be_trusted_is_passed_over(flaw):
    (statement,) = advice(row("cudnn", **timed(10)), row(**timed(1) | flaw), error_budget=1e-5, max_gain=1e-3)
    assert ": cudnn ieee" in statement.text


def test_no_recommendation_says_why():
    assert advice(row(**timed(1))) == []
    assert "timed rows" in advice(row(), error_budget=1)[0].text
    assert "within 1.0e-9" in advice(row(**timed(1)), error_budget=1e-9)[0].text
    assert "chaotic" in advice(row(**timed(1), dynamics="chaotic"), error_budget=1)[0].text


def test_torchrls_settings_are_called_measured_only_for_its_own_rows():
    ours = row("triton", "tf32-rn", **timed(1))
    code = "\n".join(advice(ours, error_budget=1)[0].code)
    assert 'rnncheck.nn.LSTM(input_size, hidden_size, precision="tf32-rn")' in code
    assert "TorchRL has no tf32-rn" in code
    assert "is not this row" in code
    code = "\n".join(advice(ours, row("torchrl-pad", "tf32", **timed(9)), error_budget=1)[0].code)
    assert "as measured in the row torchrl-pad tf32" in code
    assert 'recurrent_backend="pad"' in code


def pasted(backend, mode, execution="eager"):
    """The names that the printed settings define, and torch's flags once they have run."""
    (statement,) = advice(row(backend, mode, execution=execution, **timed(1)), error_budget=1)
    names = {"torch": torch, "rnncheck": rnncheck, "input_size": 3, "hidden_size": 4}
    with flags.pinned(tf32=not MODES[mode].allows_tf32, third_party=True):
        torch.backends.fp32_precision = "ieee" if MODES[mode].allows_tf32 else "tf32"
        exec("\n".join(statement.code).replace('"cuda"', '"cpu"'), names)
        return names, flags.effective()


@pytest.mark.parametrize("mode", ["ieee", "tf32", "tf32x3", "tf32-rn"])
@pytest.mark.parametrize(("backend", "flag"), [("cudnn", "cudnn.rnn"), ("scan", "cuda.matmul")])
def test_pasted_settings_set_the_flag_that_the_backend_reads(backend, flag, mode):
    _, effective = pasted(backend, mode)
    assert effective[f"{flag}.fp32_precision"] == ("tf32" if mode in ("tf32", "tf32-rn") else "ieee")


def test_pasted_settings_reach_16_bits_as_the_row_did():
    assert pasted("cudnn", "bf16")[0]["rnn"].weight_hh_l0.dtype == torch.bfloat16
    assert pasted("loop", "bf16", "autocast-nocache")[0]["rnn"].weight_hh.dtype == torch.float32


@pytest.mark.parametrize(("backend", "twin"), [("cudnn", "pad"), ("scan", "scan"), ("triton", "triton")])
def test_torchrl_accepts_the_pasted_settings(backend, twin):
    modules = pytest.importorskip("torchrl.modules")
    if backend == "triton":
        pytest.importorskip("triton")
    names, _ = pasted(backend, "fp16x3")
    module = modules.LSTMModule(3, 4, in_key="x", out_key="y", **names["options"])
    assert module.recurrent_backend == twin
    assert names["rnn"].hidden_size == 4
