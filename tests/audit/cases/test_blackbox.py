import pytest
import torch

from rnncheck.audit.blackbox import BlackBox
from rnncheck.backends.protocol import Request
from rnncheck.backends.user import find_backend
from rnncheck.cells.inputs import LayerInputs
from rnncheck.formats.modes import MODES
from tests.support import case


@pytest.mark.parametrize("backend", ["loop", "scan"])
@pytest.mark.parametrize("cell", ["gru", "lstm"])
def test_first_steps_that_share_a_call_are_those_of_separate_calls(cell, backend, device):
    network, steps = case(cell)[0], 160
    starts = [
        LayerInputs(feed.inputs, feed.state) for feed in (case(cell, steps=1, seed=n)[1] for n in range(8))
    ]
    request = Request(MODES["ieee"], MODES["ieee"], device, network, 3, True, timed=False)
    box = BlackBox(find_backend(backend)(request), request, None, steps)
    separate = [box.first_step(network, {"x": feed.x[:, 0]}, feed.state, steps) for feed in starts]
    torch.testing.assert_close(box.first_steps(network, starts, steps), separate, rtol=0, atol=2e-7)
