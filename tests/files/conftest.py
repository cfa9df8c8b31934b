import pytest
import torch

from rnncheck.workload.stack import loop_layer, run_stack


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


@pytest.fixture
def replay():
    """(network, feed) -> the outputs of every step, as an audit would compute them."""

    def run(network, feed):
        arguments = (network.cell, network.weights, feed.x, feed.state, feed.resets, feed.stored)
        return run_stack(loop_layer, *arguments, bidirectional=network.bidirectional)[0]

    return run
