import math

import numpy as np
import pytest
import torch

from rnncheck.audit import drift
from rnncheck.audit.drift import Curve
from rnncheck.cells.inputs import LayerInputs
from tests.support import audit, own_audit


def test_drift_is_its_definition_however_the_rollout_is_cut():
    generator = torch.Generator().manual_seed(0)
    r = torch.randn(3, 40, 5, generator=generator, dtype=torch.float64)
    e = -0.01 * r + 1e-3 * torch.randn(r.shape, generator=generator) * torch.arange(40.0)[:, None]
    sums = drift.Drift(1, 3, 40)
    for start in range(0, 40, 7):
        part = slice(start, start + 7)
        sums.add(0, start, LayerInputs({"x": r[:, part]}, ()), (r + e)[:, part], r[:, part])
    found = sums.figures("none")
    assert found.rel_error == pytest.approx(float(e.norm() / r.norm()))
    assert found.gain == pytest.approx(float((e * r).sum() / (r * r).sum()))
    assert found.mean_error == pytest.approx(float(e.mean() / r.square().mean().sqrt()))
    assert found.worst_row_error == pytest.approx(
        max(float(a.norm() / b.norm()) for a, b in zip(e, r, strict=True))
    )
    assert found.curve_steps == [1, 2, 3, 5, 10, 20, 40]
    assert found.curve_rel_error[-1] == pytest.approx(float(e[:, 20:].norm() / r[:, 20:].norm()))
    assert (found.trend, found.gain_ci) == ("growing", None)


@pytest.mark.parametrize("samples", [2, 4, 30])
def test_intervals_cover_the_truth_95_times_in_100(samples):
    draws = torch.randn(2000, samples, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    covered = [abs(float(d.mean())) <= drift.ratio_interval(d, torch.ones_like(d)) for d in draws]
    assert np.mean(covered) == pytest.approx(0.95, abs=0.015)


@pytest.mark.slow
def test_intervals_over_weight_draws_do_not_call_rounding_biased():
    rows = [
        audit(backends="triton", modes="tf32-rn", draws=4, seed=s, no_grad=True, steps=16).rows[0]
        for s in range(40)
    ]
    # Two are expected, and more than six come once in 300 times. Intervals over rows would give 16.
    assert sum(abs(row.gain) > row.gain_ci for row in rows) <= 6


def test_padding_is_not_judged():
    sums, valid = drift.Drift(1, 1, 2), torch.tensor([[True, False]])
    sums.add(
        0,
        0,
        LayerInputs({"x": torch.ones(1, 2, 1)}, (), valid=valid),
        torch.tensor([[[1.5], [math.nan]]]),
        torch.ones(1, 2, 1).double(),
    )
    assert sums.figures("none").rel_error == 0.5


@pytest.mark.parametrize("seed", range(5))
def test_curves_by_age_are_their_definition_however_the_rollout_is_cut(seed):
    generator = torch.Generator().manual_seed(seed)
    resets = torch.rand(5, 64, generator=generator) < 0.08
    ages = torch.zeros(5, 64)
    for t in range(64):
        ages[:, t] = torch.where(resets[:, t], 0, ages[:, t - 1] if t else 0) + 1
    r = torch.randn(5, 64, 3, generator=generator, dtype=torch.float64)
    e = 1e-3 * r * ages[..., None]
    sums, feed = drift.Drift(1, 5, 64), LayerInputs({"x": r}, (), resets)
    for start in range(0, 64, 3 + seed):
        part = slice(start, start + 3 + seed)
        sums.add(0, start, feed.window(part.start, part.stop), (r + e)[:, part], r[:, part])
    found = sums.figures("none")
    for low, high, error in zip([0, *found.age_steps], found.age_steps, found.age_rel_error, strict=False):
        inside = (ages > low) & (ages <= high)
        assert error == pytest.approx(float(e[inside].norm() / r[inside].norm()))


@pytest.mark.parametrize(
    ("error", "trend", "levels_off_at"),
    [(math.sqrt, "growing", None), (lambda t: min(t, 128), "flat", 128), (lambda t: min(t, 4), "flat", None)],
)
def test_growing_levelling_off_and_flat_are_told_apart(error, trend, levels_off_at):
    steps = [2**n for n in range(13)]
    curve = Curve(steps, list(map(error, steps)), [0.0] * 13)
    assert (curve.trend, curve.levels_off_at) == (trend, levels_off_at)


def test_resets_at_staggered_times_do_not_hide_growth():
    weights = torch.nn.LSTM(8, 16, batch_first=True)
    weights.bias_hh_l0.data[16:32] += 7
    weights.bias_hh_l0.data[:16] -= 5
    resets = (torch.arange(1024) + 16 * torch.arange(16)[:, None]) % 256 == 0
    inputs = {"inputs": torch.randn(16, 1024, 8), "resets": resets}
    report = own_audit(weights=weights, inputs=inputs, backends="loop", modes="bf16", grad=False)
    (row,), (workload,) = report.rows, report.workloads
    assert row.curve_rel_error[-1] < 1.25 * row.curve_rel_error[-2]
    assert (row.trend, row.age_steps[-1], workload.median_episode, workload.longest_episode) == (
        "growing",
        256,
        256,
        256,
    )


def test_episodes_that_are_too_short_have_no_trend():
    assert audit(backends="loop", reset_prob=0.5, steps=128, no_grad=True).rows[0].trend is None
