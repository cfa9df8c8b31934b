"""Small ONNX models, built node by node, and ONNX Runtime as their oracle."""

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
helper, FLOAT = onnx.helper, onnx.TensorProto.FLOAT

WIDTH, HIDDEN = 3, 4
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).uniform(-1, 1, shape).astype(np.float32)


def weights(kind, directions=1):
    rows = GATES[kind] * HIDDEN
    shapes = {"W": (rows, WIDTH), "R": (rows, HIDDEN), "B": (2 * rows,)}
    return {name: noise(directions, *shape) for name, shape in shapes.items()}


def value(name, shape=None, dtype=FLOAT):
    return helper.make_tensor_value_info(name, dtype, shape)


def node(kind, inputs, outputs, **attributes):
    """`inputs` and `outputs` are names joined by commas."""
    return helper.make_node(kind, inputs.split(",") if inputs else [], outputs.split(","), **attributes)


def rnn(kind="LSTM", inputs="x,W,R,B", outputs="y", **attributes):
    return node(kind, inputs, outputs, **{"hidden_size": HIDDEN, "name": "rnn", **attributes})


def graph(nodes, inputs, outputs, stored=None):
    tensors = [
        onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in (stored or {}).items()
    ]
    return helper.make_graph(nodes, "graph", inputs, outputs, tensors)


SEQUENCE = value("x", ["T", "B", WIDTH])


def save(folder, nodes, stored, inputs=(SEQUENCE,), outputs=("y",), **options):
    outputs = [value(each) if isinstance(each, str) else each for each in outputs]
    whole = graph(nodes, list(inputs), outputs, stored)
    model = helper.make_model(whole, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, path := folder / "model.onnx", **options)
    return path


def session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(path, options)


def batch_first(y):
    """A node's Y, [T, directions, B, H], as [B, T, features]."""
    return y.transpose(2, 0, 1, 3).reshape(y.shape[2], len(y), -1)
