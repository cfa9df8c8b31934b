"""Mamba-1's and RWKV-7's steps in float64, against their libraries' plain references."""

import inspect
import runpy
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from rnncheck.backends.reference import reference
from tests.linear import CPU, awkward, cotangent_for, distance, drawn


@pytest.fixture(autouse=True)
def without_casts_to_fp32(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)


def assert_same(network, feed, oracle):
    """`oracle` takes the weights and inputs by name, and returns the outputs and the final state."""
    cotangent = cotangent_for(network, feed)
    expected = reference(network, feed, CPU, cotangent)
    leaves = {n: x.double().requires_grad_() for n, x in {**network.layers[0].params, **feed.inputs}.items()}
    y, final = oracle(**leaves)
    ((y.flatten(2) * cotangent.y).sum() + (final * cotangent.state[0][0]).sum()).backward()
    assert distance(y.detach().flatten(2), expected.y) < 1e-13
    assert distance(final.detach(), expected.state[0][0]) < 1e-13
    for name, leaf in leaves.items():
        assert distance(leaf.grad, expected.grads["A_l0" if name == "A" else name]) < 1e-12


def test_mamba1_is_transformers_selective_scan():
    scan = inspect.unwrap(
        pytest.importorskip("transformers.models.mamba.modeling_mamba").mamba_selective_scan
    )

    def oracle(**given):
        x, dt, b, c = (given[name].mT for name in ("x", "dt", "B", "C"))
        y, final = scan(x, dt, given["A"], b, c, return_last_state=True)
        return y.mT, final

    assert_same(*drawn("mamba1", steps=70), oracle)


def test_rwkv7_is_flas_plain_recurrence():
    if (fla := find_spec("fla")) is None:
        pytest.skip("needs fla-core")
    # By its path, since importing fla's operators needs a GPU's driver.
    path = Path(fla.submodule_search_locations[0], "ops/generalized_delta_rule/dplr/naive.py")
    recurrence = runpy.run_path(str(path))["dplr_recurrence"]
    network, feed = drawn("rwkv7", batch=3, steps=70)
    feed = feed.starting_from(awkward("rwkv7")[1].state)

    def oracle(**given):
        q, k, v, a, b, g = (given[name].transpose(1, 2) for name in "qkvabg")
        y, final = recurrence(q * q.shape[-1] ** 0.5, k, v, a, b, g, feed.state[0][0].double())
        return y.transpose(1, 2), final

    assert_same(network, feed, oracle)
