"""A step loop that is not timed is replayed from a CUDA graph, and must give the same results."""

import pytest
import torch

from rnncheck import catalog
from rnncheck.backends import reference
from rnncheck.cells.network import RandomInputs, draw_network
from rnncheck.cells.protocol import Sizes
from rnncheck.cells.stack import loop
from tests.support import CPU


@pytest.mark.parametrize("reset_prob", [0, 0.05])
@pytest.mark.parametrize("cell", ["lstm", "min-gru", "kda", "mamba1", "rwkv7"])
def test_a_replayed_loop_is_the_step_loop(cell, reset_prob, device, monkeypatch):
    if device == CPU:  # It has no graphs, so this leaves the passing of the windows to test.
        monkeypatch.setattr(reference, "_can_replay", lambda *_: True)
        monkeypatch.setattr(reference, "replayed", lambda window, *arguments: window(*arguments))
    network = draw_network(catalog.load(catalog.CELLS[cell]), Sizes(4, 8), 1, "default", 0, 0)
    inputs = RandomInputs(network.recurrence, network.initial_state(2), 150, reset_prob, 0, 0)
    (layer,), feed = network.placed(device).layers, network.place(inputs.window(0, 150), device)
    with torch.no_grad():
        assert reference._can_replay(layer, feed)
        torch.testing.assert_close(reference.untimed_loop(loop, layer, feed), loop(layer, feed))
