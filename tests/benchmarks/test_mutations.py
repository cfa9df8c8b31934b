"""A slice of the mutation benchmark: every backend once, with the modes taking turns."""

import pytest

from benchmarks.mutations.faults import FAULTS
from benchmarks.mutations.trials import MODES, SIZES, audit, false_alarm, miss
from benchmarks.mutations.unusual import UNUSUAL


@pytest.mark.parametrize(("number", "name"), list(enumerate(FAULTS)))
def test_a_planted_fault_fails_the_gate(number, name):
    assert miss(name, MODES[number % len(MODES)], seed=number) is None


@pytest.mark.parametrize(("number", "name"), list(enumerate(UNUSUAL)))
def test_an_unusual_backend_is_not_accused(number, name):
    assert false_alarm(name, seed=number) is None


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
    assert false_alarm(name, seed) is None


@pytest.mark.parametrize(
    ("name", "seed"), [("equations: a hard tanh", 1009), ("resets: ignored in a call of one step", 1007)]
)
def test_a_noisy_draw_hides_no_fault(name, seed):
    assert miss(name, "bf16", seed) is None


def test_a_baseline_sees_the_step_weights_gradient_behind_a_worse_one():
    assert miss("precision, against a baseline: backward products coarser", "bf16", seed=9) is None


def chaotic(fault, cell, mode, seed):
    options = {"regime": "chaotic", "cells": cell, "modes": mode, "seed": seed}
    return audit(FAULTS[fault].backend, SIZES | options)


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


@pytest.mark.parametrize("seed", range(3))
def test_a_brief_call_shows_the_gradient_that_chaos_hides(seed):
    assert chaotic("gradients: negated through the final state", "lstm", "bf16", seed).rows[0].wrong


def test_dropout_does_not_pass_as_the_noise_of_large_gates():
    assert chaotic("equations: dropout left on", "gru", "ieee", 0).gate.status != "pass"
