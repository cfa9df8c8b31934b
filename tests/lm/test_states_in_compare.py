"""The same formats in `compare`, on one layer."""

import pytest

import rnncheck
from tests.linear import drawn
from tests.reports import found

QUICK = {"backends": "loop", "no_timing": True, "no_grad": True, "no_long_episode": True, "device": "cpu"}
SMALL = {"cells": "gated-delta", "batch": 2, "steps": 48, "hidden": 8, "draws": 1}


def chosen(report):
    return found(report, "recommendation")[0].rows[0].state_dtype


@pytest.mark.slow
def test_a_tiny_state_underflows_in_fp16_and_in_no_scaled_format():
    inputs = dict(drawn("mamba2", steps=48)[1].inputs)
    inputs["v"] = inputs["v"] * 1e-7
    report = rnncheck.compare(inputs=inputs, modes="ieee", state_dtypes="fp16,bf16,int16", **QUICK)
    fp16, bf16, int16 = report.rows
    assert fp16.rel_error > 10 * bf16.rel_error > 100 * int16.rel_error and fp16.state_underflow > 0.99
    assert [key.state_dtype for key in found(report, "underflow")[0].rows] == ["fp16"]
    assert chosen(report) == "bf16"


@pytest.mark.slow
def test_a_state_is_judged_by_what_it_adds_to_the_modes_error():
    report = rnncheck.compare(modes="bf16", state_dtypes="fp32,int16", error_budget=1e-3, **SMALL, **QUICK)
    assert report.rows[0].rel_error > 1e-3 and chosen(report) == "int16"


@pytest.mark.slow
def test_storing_less_often_costs_less_and_its_random_rounding_is_no_fault():
    options = {"modes": "ieee", "state_dtypes": "int8-sr", **SMALL, **QUICK}
    (often,), (seldom,) = (rnncheck.compare(state_every=every, **options).rows for every in (1, 16))
    assert 0 < seldom.rel_error < often.rel_error / 2 and seldom.state_every == 16
    assert not (often.wrong or seldom.wrong)
