"""TorchScript archives and torch's quantised modules, against torch running them."""

import re
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

from rnncheck.backends.reference import reference
from rnncheck.cells.inputs import from_torch, to_torch
from rnncheck.errors import InputError
from rnncheck.loaders.checkpoint import load_network, module_names
from rnncheck.loaders.inputs import load_feed
from rnncheck.loaders.inventory import inventory
from tests.deployed import CPU, error, feed_for, quantised, run, silero_file

pytestmark = pytest.mark.filterwarnings("ignore")

MODULES = {
    "stack": lambda: nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True),
    "two layers": lambda: nn.GRU(3, 4, 2, batch_first=True),
    "both ways": lambda: nn.GRU(3, 4, batch_first=True, bidirectional=True),
    "lstm cell": lambda: nn.LSTMCell(3, 4),
    "gru cell": lambda: nn.GRUCell(3, 4),
    "elman cell": lambda: nn.RNNCell(3, 4),
}


@pytest.fixture(params=MODULES)
def module(request):
    torch.manual_seed(0)
    return MODULES[request.param]()


def outputs_of(module, feed):
    if hasattr(module, "num_layers"):
        return module(feed.x, to_torch(feed.state))[0]
    states = [to_torch(tuple(part[0] for part in feed.state))]
    for x in feed.x.unbind(1):
        states.append(module(x, states[-1]))
    return torch.stack([from_torch(state)[0] for state in states[1:]], 1)


@pytest.mark.parametrize("how", ["script", "trace"])
def test_a_torchscript_archive(tmp_path, module, how):
    example = torch.ones(2, 5, 3) if hasattr(module, "num_layers") else torch.ones(2, 3)
    scripted = torch.jit.script(module) if how == "script" else torch.jit.trace(module, example)
    scripted.save(path := tmp_path / "model.pt")
    network = load_network(path)
    feed = feed_for(network)
    assert error(reference(network, feed, CPU).y, outputs_of(module, feed)) < 1e-6
    assert "equations cannot be checked" in network.notes[0]


@pytest.mark.parametrize("how", ["script", "trace"])
@pytest.mark.parametrize("kind", [nn.RNN, nn.RNNCell])
def test_an_archive_tells_each_elman_rnns_nonlinearity(tmp_path, kind, how):
    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.relu, self.tanh = kind(3, 4, nonlinearity="relu"), kind(3, 4)

        def forward(self, x):
            return self.relu(x), self.tanh(x)

    scripted = torch.jit.script(Both()) if how == "script" else torch.jit.trace(Both(), torch.ones(2, 3))
    scripted.save(path := tmp_path / "model.pt")
    networks = [load_network(path, name) for name in ("relu", "tanh")]
    assert [network.recurrence.name for network in networks] == ["rnn-relu", "rnn"]
    assert not any("audited with tanh" in note for network in networks for note in network.notes)


def test_the_advice_for_an_exported_program_gives_its_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rnn = nn.GRU(3, 4)
    torch.export.save(torch.export.export(rnn, (torch.ones(2, 1, 3),)), "model.pt2")
    with pytest.raises(InputError, match=r"torch\.export") as refusal:
        load_network("model.pt2")
    exec(
        str(refusal.value).partition("its weights: ")[2].removesuffix("."),
        {"torch": torch, "PATH": "model.pt2"},
    )
    assert all(map(torch.equal, load_network("weights.pt").weights(), rnn.parameters()))


def test_an_archives_code_is_not_read(tmp_path):
    torch.jit.script(nn.GRUCell(3, 4)).save(path := tmp_path / "model.pt")
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(spoilt := tmp_path / "spoilt.pt", "w") as target:
        for name in source.namelist():
            target.writestr(name, b"not code" if "/code/" in name else source.read(name))
    assert all(map(torch.equal, load_network(spoilt).weights(), load_network(path).weights()))


def test_a_frozen_archive(tmp_path, module):
    torch.jit.freeze(torch.jit.script(nn.Sequential(module).eval())).save(path := tmp_path / "model.pt")
    feed = feed_for(network := load_network(path))
    assert error(reference(network, feed, CPU).y, outputs_of(module, feed)) < 1e-6


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.RNN(3, 4, 2, "relu", bias=False, batch_first=True),
        lambda: nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True, proj_size=2),
    ],
)
def test_a_frozen_archive_keeps_a_relu_and_a_projection(tmp_path, make):
    torch.jit.freeze(torch.jit.script(nn.Sequential(module := make()).eval())).save(path := tmp_path / "m.pt")
    feed = feed_for(network := load_network(path))
    assert error(reference(network, feed, CPU).y, outputs_of(module, feed)) < 1e-6
    assert len(network.notes) == 1 and "equations cannot be checked" in network.notes[0]


def test_a_frozen_archive_with_no_rnn_operator_says_what_it_is(tmp_path):
    traced = torch.jit.trace(nn.GRUCell(3, 4).eval(), torch.ones(2, 3))
    torch.jit.freeze(traced).save(path := tmp_path / "model.pt")
    with pytest.raises(InputError, match="frozen TorchScript"):
        load_network(path)


def test_sileros_archive():
    path = silero_file("silero_vad.jit")
    model = torch.jit.load(path)
    for name, inner in zip(module_names(path), (model._model, model._model_8k), strict=True):
        network = load_network(path, name)
        feed = feed_for(network)
        assert error(reference(network, feed, CPU).y, outputs_of(inner.decoder.rnn, feed)) < 2e-6


def given_as(form, module, folder):
    model, path = nn.ModuleDict({"rnn": module}), folder / "model.pt"
    if form == "file":
        torch.save({"model": model.state_dict()}, path)
    elif form == "torchscript":
        torch.jit.script(model).save(path)
    return {"module": model, "state dict": model.state_dict()}.get(form, path)


@pytest.mark.parametrize("form", ["module", "state dict", "file", "torchscript"])
def test_a_quantised_rnn_runs_as_torch_runs_it(tmp_path, module, form):
    small = quantised(module)
    network = load_network(given_as(form, small, tmp_path))
    feed = feed_for(network)
    assert torch.equal(run("torch-cpu", "int8", network, feed).y, outputs_of(small, feed))
    assert 1e-4 < error(reference(network, feed, CPU).y, outputs_of(module, feed)) < 2e-2
    assert network.backends == ("torch-cpu",) and "stored in int8" in network.notes[0]


@pytest.mark.parametrize("form", ["file", "torchscript"])
def test_each_of_many_quantised_layers_of_one_shape_keeps_its_own_weights(tmp_path, form):
    small = quantised(nn.LSTM(4, 4, 16))
    found, expected = (load_network(source).weights() for source in (given_as(form, small, tmp_path), small))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_scale_for_each_row_is_kept():
    per_channel = pytest.importorskip("torch.ao.quantization").per_channel_dynamic_qconfig
    small = quantised(MODULES["stack"](), qconfig_spec={nn.LSTM: per_channel})
    network = load_network(small)
    feed = feed_for(network)
    assert len(network.stored_int8.weights[0].scale) == 16
    assert torch.equal(run("torch-cpu", "int8", network, feed).y, outputs_of(small, feed))


def test_weights_that_were_packed_as_fp16(tmp_path, module):
    small = quantised(module, dtype=torch.float16)
    path = given_as("file", small, tmp_path)
    feed = feed_for(network := load_network(path))
    assert error(reference(network, feed, CPU).y, outputs_of(small, feed)) < 1e-6
    assert inventory(path)["rnns"][0]["dtype"] == "float16"


@pytest.mark.parametrize("options", [{"num_layers": 2}, {"bidirectional": True}])
def test_layers_and_directions_of_one_width_are_never_guessed(tmp_path, options):
    small = quantised(nn.GRU(4, 4, **options))
    for form in ("module", "torchscript"):
        assert load_network(given_as(form, small, tmp_path)).bidirectional == small.bidirectional
    with pytest.raises(InputError, match="two layers from one bidirectional"):
        load_network(small.state_dict())


def test_a_quantised_elman_cells_nonlinearity():
    small = quantised(nn.RNNCell(3, 4, nonlinearity="relu"))
    assert load_network(small).recurrence.name == "rnn-relu"
    assert "audited with tanh" in load_network(small.state_dict()).notes[-1]
    assert load_network(small.state_dict(), cells=["rnn-relu"]).recurrence.name == "rnn-relu"


def test_keras_and_tensorflow_files_say_how_to_convert_them(tmp_path):
    (tmp_path / "model.h5").write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(64) + b"model_config")
    (tmp_path / "weights.h5").write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(64))
    (tmp_path / "model.tflite").write_bytes(b"\x1c\0\0\0TFL3" + bytes(64))
    (tmp_path / "saved_model.pb").write_bytes(b"\x08\x01\x12" + bytes(64))
    with zipfile.ZipFile(tmp_path / "model.keras", "w") as archive:
        archive.writestr("config.json", "{}")
        archive.writestr("model.weights.h5", b"")
    kinds = {"model.h5": "Keras", "model.keras": "Keras", "model.tflite": "TFLite", "": "SavedModel"}
    for name, kind in (kinds | {"saved_model.pb": "SavedModel", "weights.h5": "code is needed"}).items():
        with pytest.raises(InputError, match=f"{kind}.*tf2onnx"):
            load_network(tmp_path / name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["model.keras", "model.h5", "model.weights.h5"])
@pytest.mark.parametrize(("kind", "made"), [("LSTM", "model.onnx"), ("GRU", "gru.npz")])
def test_the_keras_advice_gives_a_file_that_computes_what_keras_does(tmp_path, monkeypatch, name, kind, made):
    pytest.importorskip("tf2onnx")
    keras = pytest.importorskip("keras")
    monkeypatch.chdir(tmp_path)
    layer = getattr(keras.layers, kind)(4, return_sequences=True, bias_initializer="random_normal")
    model, x = keras.Sequential([keras.Input((5, 3)), layer]), torch.randn(2, 5, 3).numpy()
    (model.save_weights if "weights" in name else model.save)(name)
    with pytest.raises(InputError) as refusal:
        load_network(name)
    load, export, save = re.findall("`(.*?)`", str(refusal.value))
    given = {"keras": keras, "np": np, "PATH": name, "EXAMPLE_INPUT": x, "model": model, "layer": layer}
    exec(f"{load}; {export if kind == 'LSTM' else save}", given)
    network = load_network(made)
    assert error(reference(network, load_feed(x, network), CPU).y, np.array(model(x))) < 1e-6
