"""Small networks, feeds and runs for the tests of deployed models."""

import warnings
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from rnncheck import catalog
from rnncheck.backends.protocol import Request
from rnncheck.backends.runner import Runner
from rnncheck.backends.user import find_backend
from rnncheck.cells.inputs import LayerInputs, Stored
from rnncheck.cells.network import draw_network
from rnncheck.cells.protocol import Sizes
from rnncheck.formats.modes import MODES

CPU = torch.device("cpu")


def drawn(cell, depth=1, bidirectional=False):
    return draw_network(catalog.load(catalog.CELLS[cell]), Sizes(5, 8), depth, "default", 0, 0, bidirectional)


def feed_for(network, batch=3, steps=12, resets=None):
    """From a random state. `resets` is None, "zeros" or "stored"."""
    generator = torch.Generator().manual_seed(1)

    def noise(*shape):
        return torch.rand(shape, generator=generator) - 0.5

    state = tuple(noise(*part.shape) for part in network.initial_state(batch))
    marks = None if resets is None else noise(batch, steps) > 0.3
    if marks is not None:
        marks[0, 0] = True
    dense = tuple(noise(batch, steps, *part[:, 0].shape) for part in state)
    stored = Stored.of_every_step(dense) if resets == "stored" else None
    return LayerInputs(
        {"x": 4 * noise(batch, steps, network.recurrence.inputs[0].size)}, state, marks, stored
    )


def _request(mode, network):
    return Request(MODES[mode], MODES[mode], CPU, network, 3)


def implementation_of(backend, mode, network):
    return find_backend(backend)(_request(mode, network))


def run(backend, mode, network, feed, cotangent=None):
    implementation = implementation_of(backend, mode, network)
    return Runner(implementation, _request(mode, network), network, feed).run(cotangent)


def error(found, expected):
    found, expected = torch.as_tensor(found).detach().double(), torch.as_tensor(expected).detach().double()
    assert found.shape == expected.shape
    return float((found - expected).norm() / expected.norm())


def quantised(module, **options):
    """`module` through torch's own `quantize_dynamic`, which replaces only a model's children."""
    quantization = pytest.importorskip("torch.ao.quantization")
    with warnings.catch_warnings(action="ignore"):
        return quantization.quantize_dynamic(torch.nn.Sequential(module), **options)[0]


def saturates(backend):
    return implementation_of(backend, "int8", drawn("lstm")).arithmetic["hh"].quantiser.saturates


def silero_file(name):
    """The package is not imported, since that would set torch's thread count."""
    if (spec := find_spec("silero_vad")) is None:
        pytest.skip("needs silero-vad")
    return Path(spec.origin).parent / "data" / name
