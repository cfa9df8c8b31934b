"""`torch-cpu` and `onnxruntime`, against float64 and against what each runtime's own quantiser makes."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import rnncheck
from rnncheck import catalog
from rnncheck.backends.emulation import QuantisedProducts
from rnncheck.backends.protocol import Unsupported
from rnncheck.backends.reference import reference, run_plainly
from rnncheck.backends.runner import Cotangent
from rnncheck.cells.gated import network_of
from rnncheck.cells.inputs import LayerInputs, to_torch
from rnncheck.cells.stack import run_stack
from tests.deployed import CPU, drawn, error, feed_for, implementation_of, quantised, run

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


@pytest.fixture(params=["torch-cpu", "onnxruntime"])
def backend(request):
    if request.param == "onnxruntime":
        pytest.importorskip("onnxruntime")
    return request.param


@pytest.mark.parametrize("cell", ["gru", "lstm", "rnn", "rnn-relu", "gru-reset-first"])
@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("resets", [None, "zeros", "stored"])
def test_fp32_is_the_reference_with_resets_and_a_given_state(backend, cell, bidirectional, resets):
    network = drawn(cell, depth=2, bidirectional=bidirectional)
    feed = feed_for(network, resets=resets)
    if (backend, cell) == ("torch-cpu", "gru-reset-first"):
        with pytest.raises(Unsupported, match="only for its own"):
            run(backend, "ieee", network, feed)
        return
    found, expected = run(backend, "ieee", network, feed), reference(network, feed, CPU)
    for ours, truth in zip((found.y, *found.state), (expected.y, *expected.state), strict=True):
        assert error(ours, truth) < 2e-6


@pytest.mark.parametrize("cell", ["gru", "lstm"])
def test_torch_has_gradients_through_resets(cell):
    network = drawn(cell, bidirectional=True)
    feed = feed_for(network, resets="zeros")
    cotangent = Cotangent(torch.ones(feed.batch, feed.steps, network.output_size))
    found, expected = (
        run("torch-cpu", "ieee", network, feed, cotangent),
        reference(network, feed, CPU, cotangent),
    )
    assert max(error(found.grads[name], grad) for name, grad in expected.grads.items()) < 1e-5


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_a_row_says_when_onednn_did_not_run():
    assert implementation_of("torch-cpu", "ieee", drawn("lstm")).notes == ()
    assert "no oneDNN kernel" in implementation_of("torch-cpu", "ieee", drawn("gru")).notes[0]


@pytest.mark.parametrize("kind", [torch.nn.GRU, torch.nn.LSTM])
def test_torchs_int8_is_that_of_quantize_dynamic(kind):
    torch.manual_seed(0)
    module = kind(5, 8, 2, batch_first=True, bidirectional=True)
    network = network_of(module)
    feed = feed_for(network)
    expected, _ = quantised(module)(feed.x, to_torch(feed.state))
    assert torch.equal(run("torch-cpu", "int8", network, feed).y, expected)
    assert error(expected, reference(network, feed, CPU).y) > 1e-3


@pytest.mark.parametrize("resets", [None, "zeros"])
def test_the_model_of_int8_gives_the_runtimes_outputs(backend, resets):
    network = drawn("lstm", bidirectional=True)
    feed = feed_for(network, resets=resets)
    implementation = implementation_of(backend, "int8", network)
    real = run(backend, "int8", network, feed).y

    def modelled(quantiser):
        def form(layer, part):
            return implementation.form(
                layer, part, QuantisedProducts(quantiser, network.stored_int8, True, ("ih", "hh"))
            )

        return run_plainly(partial(run_stack, form), network, feed, CPU).y

    quantiser = implementation.arithmetic["hh"].quantiser
    assert error(modelled(quantiser), real) < 1e-5
    assert error(modelled(replace(quantiser, data_bits=15 - quantiser.data_bits)), real) > 1e-3


def test_int8_takes_a_matrix_and_inputs_of_zeros(backend):
    network = drawn("lstm").with_weights(lambda name, weight: weight * (name != "weight_hh"))
    feed = LayerInputs({"x": torch.zeros(2, 4, 5)}, network.initial_state(2))
    assert error(run(backend, "int8", network, feed).y, reference(network, feed, CPU).y) < 2e-6


@pytest.mark.parametrize(
    ("name", "cell", "mode", "reason"),
    [
        ("onnxruntime", "gru", "int8", "leaves GRU nodes in fp32"),
        ("onnxruntime", "lstm", "fp16", "no fp16"),
        ("onnxruntime", "lstm", "tf32", "a GPU's"),
        ("torch-cpu", "rnn", "int8", "int8 only for"),
        ("torch-cpu", "gru", "fp16x3", "a GPU's"),
        *[(name, "lstm", "int8", "int8") for name, entry in catalog.BACKENDS.items() if not entry.has_int8],
    ],
)
def test_what_a_backend_lacks_is_unsupported(name, cell, mode, reason):
    with pytest.raises(Unsupported, match=reason):
        implementation_of(name, mode, drawn(cell))


def test_a_torch_without_quantisation_is_unsupported(monkeypatch):
    monkeypatch.delattr(torch, "_make_per_tensor_quantized_tensor")
    with pytest.raises(Unsupported, match="no dynamic quantisation"):
        implementation_of("torch-cpu", "int8", drawn("gru"))


@pytest.mark.skipif("qnnpack" not in torch.backends.quantized.supported_engines, reason="needs qnnpack")
def test_arms_engine_runs_and_uses_all_eight_bits(monkeypatch):
    monkeypatch.setattr(torch.backends.quantized, "engine", "qnnpack")
    sizes = {"batch": 2, "steps": 16, "hidden": 8, "input_size": 4, "draws": 1, "long_episode": False}
    (row,) = rnncheck.compare(
        cells="lstm", backends="torch-cpu", modes="int8", device="cpu", timing=False, **sizes
    ).rows
    assert (row.status, row.wrong, row.mismatch) == ("ok", None, None)
    assert {reading.bits for reading in row.products.values()} == {8}
