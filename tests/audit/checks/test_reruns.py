"""Rows that differ between runs: which are run again, and what their noise must not hide."""

from dataclasses import replace

import pytest
import torch

from benchmarks.mutations.kernel import NOISE, Kernel, rounded, with_gradient
from benchmarks.mutations.unusual import UNUSUAL
from rnncheck.audit.timing import RERUNS
from rnncheck.report import Report
from tests.support import audit

RANDOM = UNUSUAL["operands rounded at random"].backend
ATOMICS = UNUSUAL["sums in another order in every call"].backend


@pytest.fixture(autouse=True)
def seeded():
    NOISE.manual_seed(0)


def one(backend, **options):
    return audit(backends={"mine": backend}, **{"steps": 24} | options)


def random_backward(bits):
    return Kernel(product=lambda p, at: with_gradient(p, lambda grad: rounded(grad, bits, "stochastic")))


@pytest.mark.parametrize("mode", ["ieee", "tf32"])
def test_noise_at_the_level_of_fp32_costs_no_reruns(mode):
    (row,) = one(ATOMICS, modes=mode).rows
    assert row.repeat_noise > 0
    assert row.reruns == {}


@pytest.mark.slow
def test_repeatable_and_chaotic_rows_are_not_rerun():
    assert one(Kernel(), modes="bf16").rows[0].reruns == {}
    (row,) = one(RANDOM, regime="chaotic", steps=96, hidden=32, no_grad=True).rows
    assert (row.dynamics, row.reruns) == ("chaotic", {})


def test_a_random_rows_reruns_cover_every_draw_and_are_saved(tmp_path):
    report = one(RANDOM, draws=2, json=tmp_path / "report.json")
    (row,) = Report.load(tmp_path / "report.json").rows
    assert row.reruns == report.rows[0].reruns
    for name in ("rel_error", "gain", "worst_row_error", "final_errors.c", "grad_rel_error", "grad_hh_error"):
        assert len({row.flat()[name], *row.reruns[name]}) == 1 + RERUNS
    assert row.reruns["rel_error"] == pytest.approx([row.rel_error] * RERUNS, rel=0.5)


@pytest.mark.slow
def test_a_baseline_catches_coarser_random_rounding_in_the_backward_pass_alone(tmp_path):
    (row,) = one(random_backward(10), json=tmp_path / "old.json").rows
    assert (row.repeat_noise, len(row.reruns["grad_rel_error"])) == (0, RERUNS)
    assert one(random_backward(10), baseline=tmp_path / "old.json").gate.status == "pass"
    assert one(random_backward(8), baseline=tmp_path / "old.json").gate.status == "fail"


def test_a_nan_in_a_rerun_counts():
    whole_calls = []

    def outputs(y, at):
        whole_calls.extend([y] if y.shape[1] == 24 else [])
        return y * torch.nan if len(whole_calls) == 4 and y.shape[1] == 24 else y

    (row,) = one(replace(RANDOM, outputs=outputs)).rows
    assert (row.status, row.rel_error is None) == ("nonfinite", False)


@pytest.mark.slow
def test_noise_does_not_hide_a_fault_late_in_the_rollout():
    faulty = replace(RANDOM, carry=lambda state, at: state * (at.step != 139))
    assert "of the rollout" in one(faulty, steps=150, no_grad=True).rows[0].wrong


@pytest.mark.slow
@pytest.mark.parametrize("name", ["operands rounded at random", "int8 with a dynamic scale"])
def test_noise_in_the_outputs_does_not_excuse_dropout_in_the_gradients(name):
    def dropped(grad):
        return 2 * grad * (torch.rand(grad.shape, generator=NOISE) < 0.5)

    faulty = replace(UNUSUAL[name].backend, outputs=lambda y, at: with_gradient(y, dropped))
    assert "wrong gradient" in one(faulty).rows[0].wrong
