"""transformers' torch paths, which we did not write, against our step."""

from functools import partial
from importlib import import_module
from pathlib import Path

import pytest

from rnncheck.backends.decoding import decoding
from rnncheck.backends.protocol import Unsupported
from rnncheck.backends.runner import Runner
from rnncheck.backends.transformers import _torch_path
from rnncheck.cells.linear import TransformersPaths
from tests.linear import awkward, cotangent_for, drawn, errors, requested, run

pytest.importorskip("transformers")
each_cell = pytest.mark.parametrize("cell", ["mamba2", "gated-delta", "mamba1"])


@pytest.mark.slow
@each_cell
def test_prefill_is_our_step(cell, device):
    network, feed = awkward(cell, stored=True)
    cotangent = cotangent_for(network, feed)
    in_mode = partial(run, "transformers", network=network, feed=feed, cotangent=cotangent, device=device)
    assert all(error < 1e-5 for error in errors(in_mode("ieee"), network, feed, cotangent).values())
    assert 1e-3 < errors(in_mode("bf16"), network, feed)["y"] < 1e-2


@each_cell
def test_decode_is_our_step(cell, device):
    network, feed = awkward(cell, stored=True)
    implementation, request = requested("transformers", "ieee", network, feed, device)
    found = Runner(decoding(implementation, request, "fp32"), request, network, feed).run()
    assert all(error < 1e-6 for error in errors(found, network, feed).values())


@each_cell
def test_no_wrapper_is_left_that_could_run_another_kernel(cell):
    paths = drawn(cell)[0].recurrence.binding(TransformersPaths)
    module = import_module(f"transformers.models.{paths.model}.modeling_{paths.model}")
    for name, _ in (paths.prefill, paths.decode):
        assert "/transformers/models/" in Path(_torch_path(module, name).__code__.co_filename).as_posix()


def test_it_declines_the_cells_that_transformers_lacks():
    with pytest.raises(Unsupported, match="bound to gla"):
        requested("transformers", "ieee", *drawn("gla"))
