import pytest
import torch

from rnncheck.backends import reference
from tests.support import case


@pytest.mark.gpu
@pytest.mark.parametrize(("cell", "layers", "resets"), [("gru", 1, 0.05), ("lstm", 2, 0.05), ("lstm", 1, 0)])
def test_stepping_has_the_same_bits_when_a_gpu_replays_it(cell, layers, resets, monkeypatch):
    network, feed, _ = case(cell, batch=4, hidden=16, steps=170, layers=layers, resets=resets)
    gpu = torch.device("cuda", 0)
    replayed = reference.stepping(network, feed, gpu)
    monkeypatch.setattr(reference, "torch_operator", lambda recurrence: None)
    plain = reference.stepping(network, feed, gpu)
    torch.testing.assert_close((replayed.y, replayed.state), (plain.y, plain.state), rtol=0, atol=0)
