"""Work that is not timed waits for a GPU only where it must."""

import pytest
import torch

from rnncheck import catalog
from rnncheck.backends.protocol import Implementation, Request
from rnncheck.backends.runner import Runner
from rnncheck.cells.inputs import LayerInputs
from rnncheck.cells.network import draw_network
from rnncheck.cells.protocol import Sizes
from rnncheck.formats.modes import IEEE

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda")
BUSY_CYCLES = 200_000_000


@pytest.fixture
def network():
    return draw_network(catalog.load(catalog.CELLS["gru"]), Sizes(8, 16, None, None), 1, "default", 0, 0)


@pytest.fixture
def feed(network):
    return LayerInputs({"x": torch.randn(4, 5, 8, generator=torch.manual_seed(0))}, network.initial_state(4))


def test_a_busy_gpu_gets_the_values_that_were_sent_though_they_have_changed_since(network, feed):
    sources = [feed.x, *network.weights()]
    before = [source.clone() for source in sources]
    torch.cuda._sleep(BUSY_CYCLES)
    torch.cuda.set_sync_debug_mode("error")
    try:
        sent = [feed.copy(GPU).x, *network.placed(GPU, torch.float64).weights()]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for source in sources:
        source.zero_()
    for found, expected in zip(sent, before, strict=True):
        assert found.cpu().float().equal(expected)


def test_a_users_backend_is_waited_for_though_it_leaves_work_on_a_stream_of_its_own(network, feed):
    def rollout(network, feed):
        y, own = torch.zeros(4, 5, 16, device=GPU), torch.cuda.Stream()
        own.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(own):
            torch.cuda._sleep(BUSY_CYCLES)
            y.fill_(1)
        return y, feed.state

    request = Request(IEEE, IEEE, GPU, network, feed.batch, timed=False)
    assert Runner(Implementation(rollout, third_party=True), request, network, feed).run().y.cpu().all()
