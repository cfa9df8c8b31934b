"""A sample that rounding flips is left out of the errors, and a fault that looks like one is not."""

from dataclasses import replace

import pytest
import torch

import rnncheck
from rnncheck.cells.custom.flips import Flips
from rnncheck.cells.inputs import LayerInputs
from rnncheck.cells.network import Network
from rnncheck.cells.stack import loop
from tests.cells.custom.steps import dreamer
from tests.support import CPU


class Rollout:
    def __init__(self, network, feed, dtype=torch.float64):
        (layer,) = network.placed(CPU, dtype).layers
        with torch.no_grad():
            self.y, self.state = loop(layer, network.place(feed, CPU, dtype))


def near_tie_at(step):
    """A cell that adds a sign to its state, and inputs in which row 1 has one that fp32 cannot tell."""
    cell = rnncheck.as_cell(
        lambda x, h: 0.5 * h + torch.sin(x["value"]) + (x["a"] > x["b"]),
        {"value": torch.randn(2, 8), "a": torch.randn(2, 1), "b": torch.randn(2, 1)},
        torch.zeros(2, 8),
    )
    inputs = {name: torch.randn(3, 60, *x.shape[1:]).double() for name, x in cell.example_inputs.items()}
    inputs["a"][1, step], inputs["b"][1, step] = 1 + 1e-9, 1
    network = Network(cell.layers_of(cell.module))
    return network, LayerInputs(inputs, network.initial_state(3))


@pytest.mark.parametrize("step", [0, 1, 20, 59])
def test_the_steps_after_a_flip_are_left_out_until_the_rollouts_meet(step):
    network, feed = near_tie_at(step)
    found, expected, flips = Rollout(network, feed, torch.float32), Rollout(network, feed), Flips()
    judged = flips.left_out(network, feed, found, expected, goes_on=False)
    left_out = (~judged.valid).nonzero().tolist()
    assert flips.count == 1 and left_out == [[1, step + n] for n in range(len(left_out))]
    assert len(left_out) < 28  # The difference halves at every step.
    assert judged.judged(found.y - expected.y).abs().max() < 2e-6


def test_a_flip_is_followed_into_the_next_call():
    network, feed = near_tie_at(28)
    flips, ours, true = Flips(), None, None
    for start in (0, 30):
        part = feed.window(start, start + 30)
        found = Rollout(network, part.starting_from(ours), torch.float32)
        expected = Rollout(network, resumed := part.starting_from(true))
        judged = flips.left_out(network, resumed, found, expected, goes_on=start > 0)
        assert judged.judged(found.y - expected.y).abs().max() < 2e-6
        ours, true = found.state, expected.state
    assert flips.count == 1


@pytest.mark.parametrize("fault", ["a choice that was no tie", "not finite"])
def test_a_fault_is_no_flip(fault):
    network, feed = near_tie_at(20)
    faulty = feed.copy(CPU)
    if fault == "not finite":
        faulty.inputs["value"][1, 22] = torch.nan
    else:
        faulty.inputs["a"][0, 40], faulty.inputs["b"][0, 40] = (
            feed.inputs["b"][0, 40],
            feed.inputs["a"][0, 40],
        )
    found, expected = Rollout(network, faulty, torch.float32), Rollout(network, feed)
    judged = Flips().left_out(network, feed, found, expected, goes_on=False)
    assert not judged.judged(found.y - expected.y).abs().max() < 0.5


@pytest.mark.parametrize("fault", ["a reset is ignored", "an overflow"])
def test_a_flip_excuses_nothing_that_it_cannot_cause(fault):
    network, feed = near_tie_at(20)
    found = Rollout(network, feed, torch.float32)
    if fault == "an overflow":
        found.y[1, 22:] *= 1e4
    else:
        feed = replace(feed, resets=torch.zeros(3, 60, dtype=torch.bool))
        feed.resets[1, 22] = True
    judged = Flips().left_out(network, feed, found, Rollout(network, feed), goes_on=False)
    assert judged.valid[1, 20:23].tolist() == [False, False, True]


def test_steps_that_are_left_out_of_every_row_are_a_doubt():
    network, feed = near_tie_at(20)
    for rows, is_in_doubt in ((3, False), (1, True)):
        feed = replace(feed, inputs={name: x[1:2] if rows == 1 else x for name, x in feed.inputs.items()})
        feed, flips = feed.rows(rows), Flips()
        flips.left_out(
            network, feed, Rollout(network, feed, torch.float32), Rollout(network, feed), goes_on=False
        )
        assert (flips.count, bool(flips.doubt)) == (1, is_in_doubt)


@pytest.mark.slow
def test_a_fault_that_begins_after_every_row_has_flipped_does_not_pass():
    def counter(x, count):
        return count + x["value"] + (x["a"] > x["b"])

    def late_fault(module, x, state, resets, mode):
        outputs = []
        for t in range(resets.shape[1]):
            state = module({name: values[:, t].bfloat16() for name, values in x.items()}, state)
            outputs.append(state * (1 if t < 24 else 0.5))
        return torch.stack(outputs, 1), state

    inputs = {"value": torch.randn(2, 32, 8), "a": -torch.rand(2, 32, 1), "b": torch.ones(2, 32, 1)}
    inputs["a"][:, 4] = 1.001  # In bf16 that is a tie, and the count never forgets it.
    cell = rnncheck.as_cell(counter, {name: x[:, 0] for name, x in inputs.items()}, torch.zeros(2, 8))
    options = {"inputs": inputs, "max_rel_error": 0.02, "device": "cpu"}
    options |= {"timing": False, "long_episode": False, "grad": False}
    report = rnncheck.compare(cells=cell, backends=late_fault, modes="bf16", **options)
    assert report.rows[0].rel_error < 0.02 and report.gate.status == "inconclusive"
    assert any("would go unseen" in conclusion.text for conclusion in report.verdict)


@pytest.mark.slow
def test_an_audit_names_flipped_samples_and_still_catches_a_fault():
    def forgetful(module, x, state, resets, mode):
        outputs = []
        for t in range(resets.shape[1]):
            y, state = module({name: values[:, t] for name, values in x.items()}, state)
            state["deter"] = state["deter"] * (0.5 if t == 70 else 1)
            outputs.append(y)
        return torch.stack(outputs, 1), state

    cell = rnncheck.as_cell(*dreamer(hidden=32, groups=16, classes=8))
    options = {"cells": cell, "batch": 8, "steps": 96, "reset_prob": 0, "max_excess": 10, "device": "cpu"}
    options |= {"timing": False, "long_episode": False}
    report = rnncheck.compare(backends="loop", modes="tf32", **options)
    (tf32,) = report.rows
    assert (report.gate.status, report.workloads[0].dynamics) == ("pass", "stable")
    assert tf32.flips and tf32.rel_error < 1e-3 and tf32.grad_rel_error < 2e-3
    assert any("flipped" in conclusion.text for conclusion in report.verdict)
    assert rnncheck.compare(backends=forgetful, modes="ieee", grad=False, **options).gate.status == "fail"
