"""Inputs files of the linear cells."""

import pytest
import torch

from rnncheck.errors import InputError
from rnncheck.loaders.containers import read
from rnncheck.loaders.inputs import load_feed
from rnncheck.loaders.linear_inputs import linear_network
from tests.linear import LINEAR_CELLS, awkward, drawn


def opened(arrays, cells=None):
    network = linear_network(read(arrays), None, cells)
    return network, load_feed(arrays, network)


@pytest.mark.parametrize("cell", LINEAR_CELLS)
def test_the_arrays_say_which_cell_it_is(cell, replay):
    network, feed = awkward(cell, stored=True)
    by_reset = feed.stored.states[0][0, feed.stored.index[feed.resets]]
    found = opened(
        {
            **network.layers[0].params,
            **feed.inputs,
            "initial_state": feed.state[0][0],
            "resets": feed.resets,
            "stored_state": by_reset,
        }
    )
    assert found[0].recurrence.name == cell
    assert torch.equal(replay(*found), replay(network, feed))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("g", lambda g: g.exp(), "cannot be positive.*save its log"),
        ("g", lambda g: g + 0.5, "cannot be positive.*after its activation"),
        ("g", lambda g: g[..., :2], r"g has shape \[2, 9, 2\], but must be \[2, 9, 3\]"),
        ("g", None, "no array is called g"),
        ("beta", torch.logit, "after its sigmoid"),
        ("beta", lambda beta: beta[:, :5], r"beta has shape \[2, 5, 3\]"),
        ("beta", None, "inputs of mamba2, not of gated-delta"),
        ("k", lambda k: k[..., :3], r"k has shape \[2, 9, 3, 3\], but must be \[2, 9, 3, 4\]"),
        ("k", lambda k: 5 * k, "after their L2 norm"),
        ("q", lambda q: q.flatten(2), r"must be \[B, T, heads, K\]"),
        ("v", lambda v: v[:, :, :2], "3 heads, which do not divide the 2"),
        ("v", lambda v: v[:1], r"v has shape \[1, 9, 3, 6\]"),
        ("S0", lambda state: state.mT, "S0 has shape"),
        ("stored_S", lambda states: states[:1], "one state for each reset"),
    ],
)
def test_a_bad_array_is_named(name, change, message):
    _, feed = drawn("gated-delta", steps=9)
    resets = (torch.arange(9) == 4).expand(2, 9)
    arrays = {**feed.inputs, "S0": feed.state[0][0], "stored_S": feed.state[0][0], "resets": resets}
    given = arrays.pop(name)
    with pytest.raises(InputError, match=message):
        opened(arrays | ({name: change(given)} if change else {}), ["gated-delta"])


def test_other_inputs_are_left_to_other_cells():
    assert linear_network(read({"inputs": torch.ones(2, 3, 4)}), None, ["min-gru"]) is None


@pytest.mark.parametrize(
    ("cell", "name", "change", "message"),
    [
        ("mamba1", "A", torch.neg, r"Save -exp\(A_log\)"),
        ("mamba1", "A", torch.flatten, r"must be \[D, N\]"),
        ("mamba1", "A", None, "no array is called A"),
        ("mamba1", "dt", torch.log, "after its softplus"),
        ("mamba1", "B", lambda b: b[..., :2], "B has shape"),
        ("rwkv7", "g", torch.exp, "save its log"),
        ("rwkv7", "a", torch.neg, "minus the unit key"),
        ("rwkv7", "b", lambda b: b[..., :2], "b has shape"),
    ],
)
def test_a_bad_array_of_another_cell_is_named(cell, name, change, message):
    network, feed = drawn(cell, steps=9)
    arrays = {**network.layers[0].params, **feed.inputs}
    given = arrays.pop(name)
    with pytest.raises(InputError, match=message):
        opened(arrays | ({name: change(given)} if change else {}))
