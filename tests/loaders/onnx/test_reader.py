"""What is read from an ONNX file computes what ONNX Runtime computes from that file."""

import random
import sys

import numpy as np
import pytest
import torch

from rnncheck import limits
from rnncheck.backends.protocol import Unsupported
from rnncheck.backends.reference import reference
from rnncheck.errors import InputError
from rnncheck.loaders.checkpoint import load_network, module_names
from rnncheck.loaders.containers import files_of
from rnncheck.loaders.inputs import load_feed
from rnncheck.loaders.inventory import inventory
from tests.deployed import CPU, error, run
from tests.loaders.onnx.graphs import (
    FLOAT,
    HIDDEN,
    SEQUENCE,
    WIDTH,
    batch_first,
    node,
    noise,
    onnx,
    rnn,
    save,
    session,
    value,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore")
X = 2 * noise(9, 2, WIDTH)


def audited(path, backend=None, mode="ieee"):
    """The outputs for X, in the order of the file's own steps."""
    network = load_network(path)
    feed = load_feed({"inputs": X.swapaxes(0, 1)}, network)
    y = (run(backend, mode, network, feed) if backend else reference(network, feed, CPU)).y
    return y.flip(1) if network.backwards else y


def expected(path):
    return batch_first(session(path).run(None, {"x": X})[0])


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("kind", "attributes", "cell"),
    [
        ("LSTM", {}, "lstm"),
        ("GRU", {"linear_before_reset": 1}, "gru"),
        ("GRU", {}, "gru-reset-first"),
        ("RNN", {}, "rnn"),
        ("RNN", {"activations": ["Relu"]}, "rnn-relu"),
    ],
)
def test_every_cell_in_every_direction(tmp_path, kind, attributes, cell, direction):
    count = 2 if direction == "bidirectional" else 1
    attributes = {key: given * count if key == "activations" else given for key, given in attributes.items()}
    path = save(tmp_path, [rnn(kind, direction=direction, **attributes)], weights(kind, count))
    assert inventory(path)["rnns"][0]["cell"] == cell
    assert error(audited(path), expected(path)) < 2e-6
    assert error(audited(path, "onnxruntime"), expected(path)) < 1e-7
    network = load_network(path)
    assert network.backends == ("onnxruntime",)
    assert network.modes == (("ieee", "int8") if kind == "LSTM" else ("ieee",))
    assert bool(network.notes) == (direction == "reverse")


def stored_as(form, folder):
    given = weights("LSTM")
    if form == "no bias":
        return save(folder, [rnn(inputs="x,W,R")], given)
    if form == "zero peepholes":
        return save(folder, [rnn(inputs="x,W,R,B,,,,P")], given | {"P": np.zeros((1, 3 * HIDDEN), "f")})
    if form == "external":
        return save(folder, [rnn()], given, save_as_external_data=True, location="data.bin", size_threshold=0)
    if form == "constants":
        nodes = [
            node("Constant", "", name, value=onnx.numpy_helper.from_array(w)) for name, w in given.items()
        ]
        return save(folder, [*nodes, rnn()], {})
    if form == "float16":
        nodes = [node("Cast", f"{name}16", name, to=FLOAT) for name in given]
        return save(folder, [*nodes, rnn()], {f"{name}16": w.astype("f2") for name, w in given.items()})
    if form == "int8":
        nodes = [node("DequantizeLinear", f"{name}8,scale", name) for name in given]
        stored = {f"{name}8": (100 * w).astype("i1") for name, w in given.items()}
        return save(folder, [*nodes, rnn()], stored | {"scale": np.float32(0.01)})
    given["Rt"] = given.pop("R").swapaxes(1, 2)
    return save(folder, [node("Transpose", "Rt", "R", perm=[0, 2, 1]), rnn()], given)


@pytest.mark.parametrize(
    "form", ["no bias", "zero peepholes", "external", "constants", "float16", "int8", "transposed"]
)
def test_weights_however_they_are_stored(tmp_path, form):
    path = stored_as(form, tmp_path)
    assert error(audited(path), expected(path)) < 2e-6
    assert inventory(path)["rnns"][0]["dtype"] == (form if form in ("float16", "int8") else "float32")


def test_a_graph_that_is_fp16_throughout(tmp_path):
    half = onnx.TensorProto.FLOAT16
    stored = {name: w.astype("f2") for name, w in weights("LSTM").items()}
    path = save(tmp_path, [rnn()], stored, [value("x", ["T", "B", WIDTH], half)], [value("y", None, half)])
    network = load_network(path)
    found = reference(network, load_feed({"x": X}, network), CPU).y
    assert error(found, batch_first(session(path).run(None, {"x": X.astype("f2")})[0])) < 1e-3


@pytest.mark.parametrize("direction", ["forward", "bidirectional"])
@pytest.mark.parametrize("options", [{}, {"per_channel": True}, {"reduce_range": True}])
def test_int8_is_that_of_onnx_runtimes_quantiser(tmp_path, direction, options):
    from onnxruntime.quantization import quantize_dynamic

    path = save(tmp_path, [rnn(direction=direction)], weights("LSTM", 1 if direction == "forward" else 2))
    quantize_dynamic(path, small := tmp_path / "int8.onnx", **options)
    assert error(audited(small, "onnxruntime", "int8"), expected(small)) < 1e-7
    assert inventory(small)["rnns"][0]["dtype"] == "int8"
    assert "stored in int8" in load_network(small).notes[0]
    assert 1e-4 < error(audited(small), audited(path)) < 3e-2
    if not options:
        assert error(audited(path, "onnxruntime", "int8"), expected(small)) < 1e-7


class Cell(torch.nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, x, state):
        parts = self.cell(x, tuple(state)) if len(state) == 2 else [self.cell(x, state[0])]
        return parts[0], torch.stack(list(parts))


def exported_cell(folder, cell, parts):
    path, example = folder / "cell.onnx", (torch.ones(2, cell.input_size), torch.ones(parts, 2, HIDDEN))
    names = {"input_names": ["frame", "state"], "output_names": ["y", "state_out"]}
    torch.onnx.export(Cell(cell), example, path, dynamo=False, **names)
    return path


def streamed(path, frames):
    runtime, state, outputs = session(path), np.zeros((2, 2, HIDDEN), "f"), []
    for frame in frames:
        y, state = runtime.run(None, {"frame": frame, "state": state})
        outputs.append(y)
    return np.stack(outputs, 1)


def test_torchs_export_of_an_lstm_cell(tmp_path):
    path = exported_cell(tmp_path, torch.nn.LSTMCell(WIDTH, HIDDEN), 2)
    network = load_network(path)
    assert error(reference(network, load_feed({"frame": X}, network), CPU).y, streamed(path, X)) < 2e-6


def test_a_cell_with_no_node_is_found_by_its_names_and_says_so(tmp_path):
    cell = torch.nn.GRUCell(WIDTH, HIDDEN)
    network = load_network(exported_cell(tmp_path, cell, 1))
    assert all(map(torch.equal, network.weights(), cell.parameters()))
    assert "equations were not checked" in network.notes[0]
    assert network.backends == ("onnxruntime",)


@pytest.mark.parametrize(
    ("options", "changed", "cause"),
    [
        ({"clip": 3.0}, {}, "clip=3"),
        ({"input_forget": 1}, {}, "input_forget"),
        ({"activations": ["HardSigmoid", "Tanh", "Tanh"]}, {}, "HardSigmoid"),
        ({"inputs": "x,W,R,B,,,,P"}, {"P": noise(1, 3 * HIDDEN)}, "peepholes"),
        ({"inputs": "x,x,R"}, {}, "W is not stored"),
        ({"inputs": "x"}, {}, "W is not stored"),
        ({"direction": "bidirectional"}, {}, "for 2 direction"),
        ({"direction": "sideways"}, {}, "sideways"),
        ({"hidden_size": 5}, {}, "hidden_size is 5"),
        ({"hidden_size": limits.HIDDEN + 1}, {}, "limits are"),
        ({}, {"R": noise(1, 15, HIDDEN)}, "make no LSTM"),
        ({}, {"R": noise(1)}, "make no LSTM"),
        ({}, {"B": noise(1, 7)}, "make no LSTM"),
        ({}, {"R": noise(1, 16, HIDDEN) * np.inf}, "NaN, infinity"),
    ],
)
def test_what_is_not_modelled_is_refused_by_name(tmp_path, options, changed, cause):
    path = save(tmp_path, [rnn(**options)], weights("LSTM") | changed)
    with pytest.raises(InputError, match=f"rnn cannot be audited: .*{cause}"):
        load_network(path)
    assert cause in inventory(path)["rnns"][0]["refused"]


@pytest.mark.parametrize("clip", [np.inf, float(np.finfo("f").max), 1e6])
def test_a_clip_that_changes_nothing(tmp_path, clip):
    path = save(tmp_path, [rnn(clip=clip)], weights("LSTM"))
    assert error(audited(path), expected(path)) < 2e-6


def test_a_relu_is_changed_by_any_finite_clip(tmp_path):
    with pytest.raises(InputError, match="clips"):
        load_network(save(tmp_path, [rnn("RNN", activations=["Relu"], clip=1e6)], weights("RNN")))


def test_the_files_of_a_model_include_its_external_data(tmp_path):
    path = stored_as("external", tmp_path)
    assert files_of(path) == [str(path), str(tmp_path / "data.bin")]
    assert files_of(tmp_path / "missing") == [str(tmp_path / "missing")]


def test_nodes_without_names_get_distinct_ones(tmp_path):
    nodes = [rnn(name="", outputs=output) for output in "yz"]
    assert module_names(save(tmp_path, nodes, weights("LSTM"))) == ["LSTM", "LSTM#2"]


def test_a_node_inside_a_local_function(tmp_path):
    path = save(tmp_path, [node("Layer", "x,W,R,B", "y", domain="own")], weights("LSTM"))
    model = onnx.load(path)
    body = onnx.helper.make_function("own", "Layer", list("xWRB"), ["y"], [rnn()], model.opset_import)
    model.functions.append(body)
    model.opset_import.append(onnx.helper.make_opsetid("own", 1))
    onnx.save(model, path)
    assert error(audited(path), expected(path)) < 2e-6


@pytest.mark.parametrize("location", ["../data.bin", "absolute", "link"])
def test_external_data_outside_the_folder_is_not_read(tmp_path, location):
    (folder := tmp_path / "model").mkdir()
    path = stored_as("external", folder)
    (folder / "data.bin").rename(outside := tmp_path / "data.bin")
    with pytest.raises(InputError, match=r"data\.bin, is missing"):
        load_network(path)
    (folder / "link").symlink_to(outside)
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = str(outside) if location == "absolute" else location
    path.write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="outside the model's folder"):
        load_network(path)


def test_external_data_is_checked_and_counts_towards_the_limit(tmp_path, monkeypatch):
    path, data = stored_as("external", tmp_path), tmp_path / "data.bin"
    with monkeypatch.context() as patch, pytest.raises(InputError, match="too large a model"):
        patch.setattr(limits, "FILE_BYTES", path.stat().st_size + data.stat().st_size - 1)
        load_network(path)
    data.write_bytes(data.read_bytes()[:-8])
    with pytest.raises(InputError, match="damaged or incomplete"):
        load_network(path)


def test_a_damaged_file_gets_an_input_error(tmp_path):
    path = save(tmp_path, [rnn()], weights("LSTM"))
    whole, rng = path.read_bytes(), random.Random(0)
    for cut in range(3, len(whole), 37):
        path.write_bytes(whole[:cut])
        with pytest.raises(InputError, match="damaged or incomplete"):
            load_network(path)
    refused = 0
    for _ in range(100):
        spoilt = bytearray(whole)
        spoilt[rng.randrange(110)] = rng.randrange(256)
        path.write_bytes(spoilt)
        try:
            assert load_network(path).recurrence.name == "lstm"
        except InputError:
            refused += 1
    assert refused > 30


def test_a_graph_with_no_rnn_says_so(tmp_path):
    with pytest.raises(InputError, match="no LSTM, GRU or RNN node"):
        load_network(save(tmp_path, [node("Relu", "x", "y")], {}, [SEQUENCE]))


def test_without_the_extra_the_error_names_it(tmp_path, monkeypatch):
    path = save(tmp_path, [rnn()], weights("LSTM"))
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(InputError, match="pip install onnx onnxruntime"):
        load_network(path)


@pytest.mark.parametrize("fault", ["layout", "float64"])
def test_onnx_runtimes_row_is_unsupported_if_it_cannot_run_the_file(tmp_path, fault):
    if fault == "layout":
        path = save(tmp_path, [rnn(layout=1)], weights("LSTM"))
    else:
        x, y = (value(name, None, onnx.TensorProto.DOUBLE) for name in "xy")
        path = save(
            tmp_path, [rnn()], {name: w.astype("f8") for name, w in weights("LSTM").items()}, [x], [y]
        )
    with pytest.raises(Exception, match=r"layout|double"):
        session(path).run(None, {"x": X.astype("f8")})
    with pytest.raises(Unsupported, match="cannot run this file"):
        audited(path, "onnxruntime")
