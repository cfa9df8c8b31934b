"""Faults that the audit must catch, and differences that it must let pass."""

import pytest
import torch

from rnncheck import InputError
from rnncheck.formats import flags
from tests.backends import faults
from tests.support import audit, python


def one(function, **options):
    report = audit(backends={"mine": function}, **options)
    return report.rows[0], report.gate.exit_code


@pytest.mark.slow
@pytest.mark.parametrize("regime", ["default", "long-memory", "chaotic"])
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("dropped_carry", "from step 2"),
        ("ignores_initial_state", "from step 1"),
        ("swapped_gates", "from step 1"),
        ("late_reset", "around resets"),
        ("stale_final_state", "final h"),
        ("wrong_gradient", "wrong gradient"),
    ],
)
def test_a_wrong_computation_is_named_and_fails(name, words, regime):
    row, code = one(getattr(faults, name), regime=regime)
    assert words in row.wrong
    assert code == 1


@pytest.mark.slow
@pytest.mark.parametrize("function", [faults.right, faults.in_two_halves, faults.lstm()])
def test_right_backends_pass_whatever_their_bits(function):
    row, code = one(function, max_rel_error=1e-6, max_grad_error=1e-5)
    assert (code, row.wrong, row.mismatch, row.repeat_noise) == (0, None, None, 0)


@pytest.mark.slow
def test_truncation_is_drift_with_a_cause():
    row, code = one(faults.truncating, modes="tf32", hidden=64, batch=16)
    assert (row.products["ih"].rounding, row.products["hh"].rounding, row.products["hh"].bits) == (
        "exact",
        "truncate",
        10,
    )
    assert -7.4e-4 < row.products["hh"].shrink < -6.2e-4
    assert (code, row.wrong) == (0, None)
    assert "truncates to 10 bits" in one(faults.truncating)[0].mismatch


@pytest.mark.slow
@pytest.mark.parametrize("nearest", [False, True])
@pytest.mark.parametrize(("operand", "bits"), [("data", 4), ("weights", 7), ("data", 13), ("weights", 18)])
def test_the_probe_finds_any_width_on_either_operand(operand, bits, nearest):
    row, _ = one(faults.lstm(**{operand: faults.cut(bits, nearest)}), no_grad=True, steps=8)
    assert (row.products["hh"].rounding, row.products["hh"].bits) == (
        "nearest" if nearest else "truncate",
        bits,
    )
    assert (row.products["ih"].rounding, row.products["ih"].bits, row.wrong) == ("exact", 23, None)


def test_a_rounding_of_no_known_kind_is_called_unknown():
    def upward(t):
        return ((t.view(torch.int32) + 0x1FFF) & -0x2000).view(torch.float32)

    assert one(faults.lstm(data=upward), no_grad=True)[0].products["hh"].rounding == "unknown"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "before", "after"),
    [
        ("ieee", faults.lstm(), faults.rounding),
        ("tf32", faults.rounding, faults.truncating),
        ("tf32x3", faults.lstm(), faults.lstm(weights=faults.cut(10, True))),
        ("ieee", faults.lstm(), faults.lstm(product=faults.coarse_backward)),
    ],
    ids=["ieee-turned-tf32", "rounding-turned-truncation", "a-product-missing", "backward-only"],
)
def test_the_baseline_catches_a_regression(mode, before, after, tmp_path):
    one(before, modes=mode, json=tmp_path / "old.json")
    assert one(before, modes=mode, baseline=tmp_path / "old.json")[1] == 0
    assert one(after, modes=mode, baseline=tmp_path / "old.json")[1] == 1


@pytest.mark.slow
def test_plain_scan_fails_exactly_where_torch_loses_its_gradients():
    row, code = one(faults.plain_scan, cells="gru", max_grad_error=1e-4)
    assert row.rel_error < 1e-5
    assert (code, row.wrong is None) == ((1, False) if row.grad_rel_error > 0.1 else (0, True))
    if torch.__version__.startswith("2.11."):
        assert code == 1


def test_a_backend_that_changes_its_inputs_spoils_no_other_row():
    before = flags.effective()
    alone = audit(backends="loop", no_grad=True, draws=2).rows[0]
    after = audit(backends=[faults.vandal, "loop"], no_grad=True, draws=2).rows[1]
    assert after == alone
    assert flags.effective() == before


def test_noise_between_runs_is_reported():
    def jitter(t):
        return t + (t - t.detach()) * torch.randn_like(t) * 1e-4

    row, _ = one(faults.lstm(carry=jitter))
    assert row.repeat_noise == 0
    assert 1e-5 < row.grad_repeat_noise < 1e-2


def raising(error):
    def backend(*arguments):
        raise error

    return backend


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "status", "words"),
    [
        (raising(torch.OutOfMemoryError("CUDA out of memory")), "error", "out of memory"),
        (raising(SystemExit(0)), "error", "SystemExit"),
        (raising(NotImplementedError("no bf16 kernel")), "unsupported", "no bf16 kernel"),
        (lambda rnn, x, state, resets, mode: rnn(x)[0], "error", "(outputs, final_state)"),
        (lambda rnn, x, state, resets, mode: (rnn(x)[0][:1], state), "error", "shapes"),
        (lambda rnn, x, state, resets, mode: (rnn(x)[0].detach(), state), "error", "--no-grad"),
        (faults.lstm(carry=lambda t: t / 0), "nonfinite", "outputs"),
        (faults.lstm(data=lambda t: t + (t - t.detach()).sqrt()), "nonfinite", "gradient"),
    ],
)
def test_a_failure_costs_its_own_row_and_never_passes(function, status, words):
    report = audit(backends=[{"mine": function}, "loop"], max_rel_error=1e9)
    assert [row.status for row in report.rows] == [status, "ok"]
    assert words in report.rows[0].reason
    assert report.gate.exit_code in (1, 3)


@pytest.mark.slow
def test_a_function_is_found_in_the_working_directory(tmp_path):
    (tmp_path / "mine.py").write_text("from tests.backends.faults import late_reset as kernel\n")
    options = [
        "--backends=mine:kernel",
        "--modes=ieee",
        "--steps=64",
        "--cells=gru",
        "--no-timing",
        "--device=cpu",
    ]
    done = python("-P", "-m", "rnncheck", "compare", *options, cwd=tmp_path)
    assert done.returncode == 1, done.stderr
    assert "resets" in done.stdout


@pytest.mark.parametrize("name", ["no_such_module:f", "math:nothing", "math:pi"])
def test_a_function_that_cannot_be_loaded_is_bad_input(name):
    with pytest.raises(InputError, match=name):
        audit(backends=name)


@pytest.mark.gpu
def test_a_rounding_that_only_long_calls_have_is_found():
    def by_length(rnn, x, state, resets, mode):
        return faults.lstm()(rnn, faults.cut(10)(x) if x.shape[1] > 32 else x, state, resets, mode)

    row, _ = one(by_length, device="cuda", no_grad=True)
    assert (row.products["ih"].rounding, row.products["ih"].bits) == ("truncate", 10)
    assert row.products["ih"].shrink == pytest.approx(-3.5e-4, abs=1e-4)
