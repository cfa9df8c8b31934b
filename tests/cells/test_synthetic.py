import torch

from rnncheck.cells.gated import GRU, Gated
from rnncheck.cells.network import RandomInputs


def test_any_stretch_of_random_inputs_is_the_same_however_it_is_asked_for():
    inputs = RandomInputs(Gated(GRU, 4, 2), (torch.zeros(1, 3, 2),), 700, 0.1, seed=5, draw=1)
    whole = inputs.window(0, 700)
    for start, stop in [(0, 1), (255, 257), (300, 9999)]:
        part = inputs.window(start, stop)
        assert torch.equal(part.x, whole.x[:, start:stop])
        assert torch.equal(part.resets, whole.resets[:, start:stop])
