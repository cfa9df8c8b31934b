"""A slice of the mutation benchmark."""

import json

import pytest

from benchmarks.mutations.faults import FAULTS
from benchmarks.mutations.trials import SIZES, SUITES, audit, run_trial
from tests.support import python

OF_LOGIC = [name for name in FAULTS if not name.startswith(("age", "precision"))]
OTHER_FAULTS = [name for name in SUITES["planted"] if name not in OF_LOGIC]


def trials(suite, names=None, every=1):
    return [(suite, seed, name) for seed, name in enumerate(names or SUITES[suite])][::every]


@pytest.mark.slow
@pytest.mark.parametrize(("suite", "seed", "name"), trials("planted", OF_LOGIC, 2))
def test_a_check_catches_a_fault_of_logic(suite, seed, name):
    outcome = run_trial(suite, seed, name, long_episode=False)
    assert (outcome.status, outcome.by_a_check) == ("fail", True)


@pytest.mark.slow
@pytest.mark.parametrize(("suite", "seed", "name"), trials("unusual", every=2) + trials("regressions"))
def test_no_unusual_backend_is_accused_and_a_baseline_catches_each_regression(suite, seed, name):
    assert run_trial(suite, seed, name, long_episode=False).problem is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suite", "seed", "name"), trials("planted", OTHER_FAULTS, 5) + trials("right", every=4)
)
def test_the_default_limit_tells_planted_from_right(suite, seed, name):
    assert run_trial(suite, seed, name).problem is None


@pytest.mark.slow
def test_the_command_streams_its_trials_and_sums_them_up(tmp_path):
    options = ["--seeds", 0, 1, "--only", "decay", "--processes", 1, "--out", tmp_path / "trials.jsonl"]
    done = python("-m", "benchmarks.mutations", *options)
    trials = [json.loads(line) for line in (tmp_path / "trials.jsonl").read_text().splitlines()]
    assert [trial["status"] for trial in trials] == ["fail", "pass"]
    assert done.returncode == 0 and "2 of 2 trials" in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "seed"),
    [
        pytest.param("int8 with a dynamic scale", 33, id="noise that lands in between"),
        pytest.param("fp8 with a dynamic scale", 72, id="large gates, from a carried state"),
        pytest.param("fp8 with a dynamic scale", 79, id="large gates, from any state"),
        pytest.param("the state rounded at random", 62, id="the gain of few units"),
        pytest.param("a dynamic scale that has a gradient", 198, id="much gradient through a scale"),
        pytest.param("operands rounded at random", 288, id="a step that amplifies the noise before it"),
        pytest.param("the state rounded at random", 237, id="one step that makes most of the error"),
        pytest.param("sums in another order in every call", 237, id="fp32 noise that one step amplifies"),
        pytest.param("fp8 with a dynamic scale", 197, id="rounding that costs a gradient more"),
        pytest.param("the state rounded at random", 1037, id="a dependence that does not show again"),
    ],
)
def test_unlucky_rounding_is_not_accused(name, seed):
    assert run_trial("unusual", seed, name, long_episode=False).problem is None


@pytest.mark.parametrize(
    ("name", "seed"), [("equations: a hard tanh", 1009), ("resets: ignored in a call of one step", 1007)]
)
def test_a_noisy_draw_hides_no_fault(name, seed):
    assert run_trial("planted", seed, name, modes="bf16", cells="gru", long_episode=False).by_a_check


@pytest.mark.slow
def test_a_baseline_sees_the_step_weights_gradient_behind_a_worse_one():
    name = "precision, against a baseline: backward products coarser"
    assert run_trial("regressions", 9, name, modes="bf16", cells="gru").problem is None


@pytest.mark.slow
def test_a_dead_unit_is_caught_though_it_is_small_enough_for_rounding():
    outcome = run_trial("planted", 9000913, "single places: the last unit zero", modes="bf16")
    assert (outcome.status, outcome.by_a_check) == ("fail", True)


def chaotic(fault, cell, mode, seed):
    options = {"regime": "chaotic", "cells": cell, "modes": mode, "seed": seed}
    return audit(FAULTS[fault].backend, SIZES | options)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("fault", "check"),
    [
        ("the final state: never written", "final_state"),
        ("single places: the last unit zero", "outliers"),
        ("gradients: negated through the final state", "state_gradients"),
    ],
)
def test_a_check_that_chaos_blinds_is_not_called_held(fault, check, seed):
    assert chaotic(fault, "gru", "bf16", seed).rows[0].checks[check] != "held"


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_brief_call_shows_the_gradient_that_chaos_hides(seed):
    assert chaotic("gradients: negated through the final state", "lstm", "bf16", seed).rows[0].wrong


@pytest.mark.slow
def test_dropout_does_not_pass_as_the_noise_of_large_gates():
    assert chaotic("equations: dropout left on", "gru", "ieee", 0).gate.status != "pass"
