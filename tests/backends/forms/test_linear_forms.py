"""Every parallel form is the step: in float64, with resets, stored states and gradients."""

import copy
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from rnncheck import catalog
from rnncheck.backends.protocol import Unsupported
from rnncheck.backends.reference import reference, run_plainly
from rnncheck.cells.episodes import Sequences, by_sequence
from rnncheck.cells.inputs import LayerInputs
from rnncheck.cells.network import Network
from rnncheck.cells.protocol import PLAIN, Layer
from rnncheck.cells.stack import run_stack
from tests.linear import CPU, LINEAR_CELLS, awkward, cotangent_for, distance, drawn, errors, requested, run

FORMS = [
    *((cell, "chunk") for cell in LINEAR_CELLS),
    *(("min-gru", b) for b in ("scan", "log-scan", "chunk")),
]


def worst_in_float64(backend, network, feed, with_gradients=True):
    form = requested(backend, "ieee", network, feed)[0].form
    cotangent = cotangent_for(network, feed) if with_gradients else None
    rollout = partial(run_stack, partial(form, products=PLAIN))
    found = run_plainly(rollout, network, feed, CPU, cotangent, torch.float64)
    return np.max(list(errors(found, network, feed, cotangent).values()))


@pytest.mark.slow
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
    for layer, inputs, _ in corners.values():
        hard = LayerInputs(inputs, feed.state).rearranged(lambda values: values.transpose(0, 1))
        assert worst_in_float64(backend, Network((layer,)), hard, with_gradients=False) < 1e-12


@pytest.mark.parametrize(("cell", "backend"), [form for form in FORMS if form[0] != "mamba1"])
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
    assert len(Sequences.of(feed).initial[0]) == 201
    assert sum(places) <= 2 * 600


def test_episodes_carry_every_part_of_a_state():
    x, resets = torch.ones(2, 5, 1), torch.zeros(2, 5, dtype=torch.bool)
    resets[0, 3] = True
    feed = LayerInputs({"x": x}, (torch.full((1, 2, 1), 10.0), torch.full((1, 2, 2, 2), 20.0)), resets)

    def count(inputs, state):
        steps = inputs["x"].sum(1)
        return inputs["x"], (state[0] + steps, state[1] + steps[..., None])

    first, second = by_sequence(count, feed.inputs, feed)[1]
    assert first.flatten().tolist() == [2, 15] and second[0, :, 1, 1].tolist() == [2, 25]


@pytest.mark.parametrize("cell", catalog.CELLS)
def test_no_backend_runs_the_old_equations_for_a_subclass_with_another_step(cell):
    network, feed = drawn(cell, steps=5)
    parent = network.recurrence

    class Doubled(type(parent)):
        def step(self, params, now, state, products=PLAIN):
            y, state = super().step(params, now, state, products)
            return 2 * y, state

    other = copy.copy(parent)
    other.__class__ = Doubled
    changed = Network((Layer(other, network.layers[0].params),))
    assert not (other.forms() or other.bindings() or other.known_mistakes())
    expected = 2 * reference(network, feed, CPU).y
    assert distance(reference(changed, feed, CPU).y, expected) < 1e-12
    for backend in catalog.BACKENDS.keys() - {"loop", "scan"}:
        with pytest.raises(Unsupported):
            requested(backend, "bf16" if "fla" in backend else "ieee", changed, feed)
    assert requested("scan", "ieee", changed, feed)[0].stepwise
    assert distance(run("loop", "ieee", changed, feed).y, expected) < 1e-6
