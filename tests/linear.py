"""Small linear recurrences, and feeds with every kind of reset."""

import torch

from rnncheck import catalog
from rnncheck.backends.protocol import Request
from rnncheck.backends.reference import reference
from rnncheck.backends.runner import Cotangent, Runner
from rnncheck.backends.user import find_backend
from rnncheck.cells.inputs import LayerInputs, Stored
from rnncheck.cells.network import RandomInputs, draw_network
from rnncheck.cells.protocol import Sizes
from rnncheck.formats.modes import MODES

CPU = torch.device("cpu")
MATRIX_CELLS = ("mamba2", "gla", "gated-delta", "kda")
LINEAR_CELLS = (*MATRIX_CELLS, "rwkv7", "mamba1")
SMALL = Sizes(input_size=5, hidden=6, heads=3, key_size=4)


def drawn(cell, batch=2, steps=150, sizes=SMALL, reset_prob=0.0, seed=0):
    network = draw_network(catalog.load(catalog.CELLS[cell]), sizes, 1, "slow", seed, 0)
    inputs = RandomInputs(
        network.recurrence, network.initial_state(batch), steps, reset_prob, seed, 0, "slow"
    )
    return network, inputs.window(0, steps)


def awkward(cell, stored=False, sizes=SMALL):
    """From a drawn state, with resets at both ends, twice in a row, and on and off a chunk's edge."""
    network, feed = drawn(cell, batch=3, sizes=sizes)
    generator = torch.Generator().manual_seed(0)
    shape = feed.state[0].shape
    resets = torch.zeros(3, 150, dtype=torch.bool)
    resets[0, [0, 64, 65, 149]] = resets[1, [7, 100]] = True
    table = Stored(
        (torch.randn(1, 5, *shape[2:], generator=generator),), torch.randint(5, (3, 150), generator=generator)
    )
    return network, LayerInputs(
        feed.inputs, (torch.randn(shape, generator=generator),), resets, table if stored else None
    )


def cotangent_for(network, feed):
    generator = torch.Generator().manual_seed(1)
    y = torch.randn(feed.batch, feed.steps, network.output_size, generator=generator)
    return Cotangent(y, (torch.randn(feed.state[0].shape, generator=generator),), of_initial_state=True)


def requested(backend, mode, network, feed, device=CPU, **options):
    request = Request(
        MODES[mode], MODES[mode], device, network, feed.batch, feed.resets is not None, **options
    )
    return find_backend(backend)(request), request


def run(backend, mode, network, feed, cotangent=None, device=CPU):
    return Runner(*requested(backend, mode, network, feed, device), network, feed).run(cotangent)


def distance(found, expected):
    return float((found.double() - expected.double()).norm() / expected.double().norm())


def errors(found, network, feed, cotangent=None):
    """Against the step in float64: of the outputs, the final state and each gradient."""
    expected = reference(network, feed, found.y.device, cotangent)
    gradients = {name: distance(found.grads[name], grad) for name, grad in expected.grads.items()}
    return {
        "y": distance(found.y, expected.y),
        "final": distance(found.state[0], expected.state[0]),
        **gradients,
    }
