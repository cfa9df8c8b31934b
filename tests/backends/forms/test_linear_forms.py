"""Every parallel form is the step: in float64, with resets, stored states and gradients."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from rnncheck.backends.protocol import Unsupported
from rnncheck.backends.reference import run_plainly
from rnncheck.cells.episodes import Sequences, by_sequence
from rnncheck.cells.inputs import LayerInputs
from rnncheck.cells.network import Network
from rnncheck.cells.protocol import PLAIN
from rnncheck.cells.stack import run_stack
from tests.linear import CPU, MATRIX_CELLS, awkward, cotangent_for, drawn, errors, requested, run

FORMS = [
    *((cell, "chunk") for cell in MATRIX_CELLS),
    *(("min-gru", b) for b in ("scan", "log-scan", "chunk")),
]


def worst_in_float64(backend, network, feed, with_gradients=True):
    form = requested(backend, "ieee", network, feed)[0].form
    cotangent = cotangent_for(network, feed) if with_gradients else None
    rollout = partial(run_stack, partial(form, products=PLAIN))
    found = run_plainly(rollout, network, feed, CPU, cotangent, torch.float64)
    return np.max(list(errors(found, network, feed, cotangent).values()))


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize(("cell", "backend"), FORMS)
def test_a_form_equals_the_step(cell, backend, stored):
    assert worst_in_float64(backend, *awkward(cell, stored)) < 1e-12


@pytest.mark.parametrize(("cell", "backend"), FORMS)
def test_a_form_equals_the_step_at_any_length_and_with_any_resets(cell, backend):
    rng = np.random.default_rng(0)
    for seed, steps in enumerate([1, 2, 63, 64, 65, *rng.integers(3, 140, 3).tolist()]):
        reset_prob = [0.0, 0.03, 0.5, 1.0][seed % 4]
        network, feed = drawn(cell, int(rng.integers(1, 4)), steps, reset_prob=reset_prob, seed=seed)
        feed = replace(feed, state=(torch.ones_like(feed.state[0]),))
        assert worst_in_float64(backend, network, feed, with_gradients=False) < 1e-12


@pytest.mark.parametrize(("cell", "backend"), FORMS)
def test_a_form_equals_the_step_in_the_hard_corners(cell, backend):
    network, feed = drawn(cell)
    corners = network.recurrence.corners(network.layers[0].params, np.random.default_rng(0), 80, 2)
    for layer, inputs in corners.values():
        hard = LayerInputs(inputs, feed.state).rearranged(lambda values: values.transpose(0, 1))
        assert worst_in_float64(backend, Network((layer,)), hard, with_gradients=False) < 1e-12


@pytest.mark.parametrize(("cell", "backend"), FORMS)
def test_each_mode_errs_by_its_own_rounding(cell, backend):
    network, feed = awkward(cell)
    error = {
        mode: errors(run(backend, mode, network, feed), network, feed)["y"]
        for mode in ("ieee", "tf32", "bf16")
    }
    assert error["ieee"] < 1e-5 < error["tf32"] < 1e-3 < error["bf16"] < 1e-2


@pytest.mark.parametrize(("cell", "backend"), FORMS)
def test_fp32_gradients_on_each_device(cell, backend, device):
    network, feed = awkward(cell, stored=True)
    cotangent = cotangent_for(network, feed)
    found = errors(run(backend, "ieee", network, feed, cotangent, device), network, feed, cotangent)
    assert all(error < 1e-3 for error in found.values()) and found["y"] < 1e-5


@pytest.mark.parametrize(("cell", "backend"), [("gru", "chunk"), ("gru", "log-scan"), ("kda", "log-scan")])
def test_a_form_declines_a_cell_that_lacks_it(cell, backend):
    with pytest.raises(Unsupported):
        requested(backend, "ieee", *drawn(cell))


def test_there_is_one_state_for_each_episode_and_padding_at_most_doubles_the_work():
    _, feed = drawn("mamba2", batch=2, steps=300)
    resets = torch.zeros(2, 300, dtype=torch.bool)
    resets[0, 1:200] = True
    feed, places = replace(feed, resets=resets), []

    def count(inputs, state):
        places.append(inputs["v"].shape[:2].numel())
        return inputs["v"], state

    assert torch.equal(by_sequence(count, feed.inputs, feed)[0], feed.inputs["v"])
    assert len(Sequences.of(feed).initial) == 201
    assert sum(places) <= 2 * 600
