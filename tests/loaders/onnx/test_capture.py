"""An RNN that is fed by running its graph gives the outputs that it gives inside that graph."""

import numpy as np
import pytest
import torch

from rnncheck.backends.reference import reference
from rnncheck.errors import InputError
from rnncheck.loaders.checkpoint import load_network, module_names
from rnncheck.loaders.inputs import load_feed
from rnncheck.loaders.inventory import inventory
from tests.deployed import CPU, error, run, silero_file
from tests.loaders.onnx.graphs import (
    HIDDEN,
    SEQUENCE,
    WIDTH,
    batch_first,
    graph,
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
BOOL, INT32, INT64 = onnx.TensorProto.BOOL, onnx.TensorProto.INT32, onnx.TensorProto.INT64
FRONT = node("Sin", "x", "features")
CALLS = 3 * noise(5, 2, 3, WIDTH)  # Five calls of two steps and three rows.


def audited(path, arrays, module=None):
    network = load_network(path, module)
    feed = load_feed(arrays, network)
    return feed.judged(reference(network, feed, CPU).y), feed


def streaming_model(folder, state="h0", renewed="hn"):
    layer = rnn("GRU", f"features,W,R,B,,{state}", f"y,{renewed}")
    inputs = [SEQUENCE, value(state, [1, "B", HIDDEN])]
    return save(folder, [FRONT, layer], weights("GRU"), inputs, ["y", renewed])


@pytest.mark.parametrize("names", [("h0", "hn"), ("cache", "cache_out"), ("input_3", "stack_2")])
@pytest.mark.parametrize("start", [None, noise(1, 3, HIDDEN)])
def test_a_state_is_carried_from_call_to_call(tmp_path, names, start):
    path = streaming_model(tmp_path, *names)
    y, feed = audited(path, {"x": CALLS} | ({} if start is None else {names[0]: start}))
    whole = {"x": np.concatenate(CALLS), names[0]: np.zeros((1, 3, HIDDEN), "f") if start is None else start}
    assert error(y, batch_first(session(path).run(None, whole)[0])) < 2e-6
    assert feed.resets is None


def pairs_of(path):
    return {
        each["name"]: each["carried_from"] for each in inventory(path)["graph_inputs"] if each["carried_from"]
    }


def test_states_are_paired_by_the_graph_where_names_mislead(tmp_path):
    state = ["B", HIDDEN]
    nodes = [
        node("Unsqueeze", "input_2,axis", "h"),
        node("Unsqueeze", "input_3,axis", "unmasked"),
        node("Mul", "keep,unmasked", "c"),
        rnn("LSTM", "input_1,W,R,B,,h,c", "y,hn,cn"),
        node("Squeeze", "cn,axis", "output_2"),
        node("Squeeze", "hn,axis", "output_3"),
        node("Sin", "input_1", "output_1"),
    ]
    inputs = [value("input_1", ["T", "B", WIDTH]), value("input_2", state), value("input_3", state)]
    outputs = [value("output_1", ["T", "B", WIDTH]), value("output_2", state), value("output_3", state)]
    path = save(tmp_path, nodes, weights("LSTM") | {"axis": [0], "keep": np.float32(1)}, inputs, outputs)
    assert pairs_of(path) == {"input_2": "output_3", "input_3": "output_2"}
    zeros = np.zeros((3, HIDDEN), "f")
    final = session(path).run(None, {"input_1": np.concatenate(CALLS), "input_2": zeros, "input_3": zeros})[2]
    assert error(audited(path, {"input_1": CALLS})[0][:, -1], final) < 2e-6


@pytest.mark.parametrize(
    ("output", "carried"),
    [
        (value("memo_out", [2, WIDTH]), True),
        (value("memo_out", [1, WIDTH]), False),
        (value("memo_out", [2, WIDTH, 1]), False),
        (value("memo_out", [2, WIDTH], INT64), False),
    ],
)
def test_a_namesake_must_have_the_inputs_shape_and_dtype(tmp_path, output, carried):
    nodes = [rnn(), node("Sin", "memo", "memo_out")]
    path = save(tmp_path, nodes, weights("LSTM"), [SEQUENCE, value("memo", [2, WIDTH])], ["y", output])
    assert pairs_of(path) == ({"memo": "memo_out"} if carried else {})


def test_the_only_data_is_not_carried_from_its_namesake(tmp_path):
    path = save(tmp_path, [rnn(), node("Sin", "x", "x_out")], weights("LSTM"), outputs=["y", "x_out"])
    assert pairs_of(path) == {}


def hidden_pair(folder):
    """The state passes through arithmetic on its way out, and its two names have nothing in common."""
    nodes = [rnn("GRU", "x,W,R,B,,memory", "y,final"), node("Max", "final,final", "other")]
    outputs = [value("y", [None] * 4), "other"]
    return save(folder, nodes, weights("GRU"), [SEQUENCE, value("memory", [1, "B", HIDDEN])], outputs)


def test_the_user_can_name_a_pair(tmp_path):
    path = hidden_pair(tmp_path)
    np.savez(tmp_path / "x.npz", x=CALLS, carry="memory = other")
    whole = {"x": np.concatenate(CALLS), "memory": np.zeros((1, 3, HIDDEN), "f")}
    assert error(audited(path, tmp_path / "x.npz")[0], batch_first(session(path).run(None, whole)[0])) < 2e-6


@pytest.mark.parametrize(
    ("carry", "cause"),
    [
        (None, 'also takes memory.*carry="INPUT=OUTPUT'),
        ("memory=", "also takes memory"),
        ("memory=hn", "not INPUT=OUTPUT.*gives y, other"),
        ("memory=y", "another shape or dtype"),
        (["memory=other"], "one string"),
    ],
)
def test_a_missing_or_wrong_pair_names_its_cause(tmp_path, carry, cause):
    with pytest.raises(InputError, match=cause):
        audited(hidden_pair(tmp_path), {"x": CALLS, "carry": carry})


def test_recorded_states_show_where_a_row_starts_anew(tmp_path):
    path = streaming_model(tmp_path, "memory", "unrelated")
    runtime, states, outputs = session(path), [noise(1, 3, HIDDEN)], []
    for call, x in enumerate(CALLS):
        y, state = runtime.run(None, {"x": x, "memory": states[-1]})
        if call in (0, 2):
            state[:, call] = call / 4
        states.append(state)
        outputs.append(y)
    y, feed = audited(path, {"x": CALLS, "memory": np.stack(states[:-1])})
    assert error(y, batch_first(np.concatenate(outputs))) < 2e-6
    assert feed.resets.nonzero().tolist() == [[0, 2], [2, 6]]


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_lengths_and_an_initial_state_reach_either_direction(tmp_path, direction):
    count, lengths = 2 if direction == "bidirectional" else 1, np.array([6, 2, 4], "i4")
    layer = rnn("LSTM", "features,W,R,B,n,h,c", direction=direction)
    stored = weights("LSTM", count) | {"h": noise(count, 3, HIDDEN), "c": noise(count, 3, HIDDEN, seed=1)}
    path = save(tmp_path, [FRONT, layer], stored, [SEQUENCE, value("n", ["B"], INT32)])
    arrays = {"x": noise(6, 3, WIDTH), "n": lengths}
    y, _ = audited(path, arrays)
    expected = batch_first(session(path).run(None, arrays)[0])
    for row, length in enumerate(lengths):
        found = y[row, :length].flip(0) if direction == "reverse" else y[row, :length]
        assert error(found, expected[row, :length]) < 2e-6
    assert "initial state in the file is not zero" in load_network(path).notes[-1]


def test_a_reverse_node_meets_a_reset_from_its_other_side(tmp_path):
    path = save(tmp_path, [rnn(direction="reverse")], weights("LSTM"))
    x = noise(7, 1, WIDTH)
    y, _ = audited(path, {"inputs": x.swapaxes(0, 1), "resets": np.arange(7)[None] == 2})
    episodes = [session(path).run(None, {"x": part})[0] for part in (x[:2], x[2:])]
    assert error(y.flip(1), batch_first(np.concatenate(episodes))) < 2e-6


def test_calls_that_carry_nothing_are_rows(tmp_path):
    path = save(tmp_path, [FRONT, rnn(inputs="features,W,R,B")], weights("LSTM"))
    expected = [batch_first(session(path).run(None, {"x": x})[0]) for x in CALLS]
    assert error(audited(path, {"x": CALLS})[0], np.concatenate(expected)) < 2e-6


def test_a_node_in_a_branch(tmp_path):
    def branch(name, kind):
        own = rnn(kind, outputs=name, name=name, inputs="features,W,R,B")
        return graph([own], [], [value(name)], weights(kind))

    choice = node("If", "flag", "y", then_branch=branch("yes", "LSTM"), else_branch=branch("no", "GRU"))
    path = save(tmp_path, [FRONT, choice], {}, [SEQUENCE, value("flag", [], BOOL)])
    arrays = {"x": CALLS[0], "flag": np.array(True)}
    assert error(audited(path, arrays, "yes")[0], batch_first(session(path).run(None, arrays)[0])) < 2e-6
    with pytest.raises(InputError, match="does not take the branch that holds no"):
        audited(path, arrays, "no")
    assert sorted(module_names(path)) == ["no", "yes"]
    assert module_names(path, arrays) == ["yes"]


@pytest.mark.parametrize("kind", ["Loop", "Scan"])
def test_a_node_in_a_loop(tmp_path, kind):
    layer, state = rnn("GRU", "part,W,R,B,,h", "out,next"), value("h", [1, 3, HIDDEN])
    if kind == "Scan":
        body = graph([layer], [state, value("part")], [value("next"), value("out")])
        loop = node(kind, "zeros,x", "last,y", body=body, num_scan_inputs=1, scan_output_axes=[0])
    else:
        nodes = [node("Gather", "x,i", "part"), layer, node("Identity", "go", "on")]
        inputs = [value("i", [], INT64), value("go", [], BOOL), state]
        body = graph(nodes, inputs, [value("on", [], BOOL), value("next"), value("out")])
        loop = node(kind, "count,,zeros", "last,y", body=body)
    stored = weights("GRU") | {"zeros": np.zeros((1, 3, HIDDEN), "f"), "count": np.int64(len(CALLS))}
    path = save(tmp_path, [loop], stored, [value("x", CALLS.shape)])
    expected = np.concatenate(session(path).run(None, {"x": CALLS})[0])
    assert error(audited(path, {"x": CALLS})[0], batch_first(expected)) < 2e-6


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": CALLS, "h": noise(1, 3, HIDDEN)}, "no input called h. It takes x, h0"),
        ({"h0": noise(1, 3, HIDDEN)}, "also takes x"),
        ({"x": CALLS, "h0": noise(4, 1, 3, HIDDEN)}, "x for 5, h0 for 4"),
        ({"frames": noise(2, 3, 9)}, "graph's inputs, call them x, h0"),
        ({"x": CALLS[:0]}, "x is empty"),
        ({"x": noise(2, 3, 9)}, r"cannot run the graph on .*x \[2, 3, 9\]"),
        ({"x": CALLS * np.inf}, "NaN, infinity"),
        ({"x": CALLS[0, :1]}, "Stack a stream's frames"),
    ],
)
def test_bad_graph_inputs_name_their_cause(tmp_path, arrays, cause):
    with pytest.raises(InputError, match=cause):
        audited(streaming_model(tmp_path), arrays)


def test_every_gru_of_gtcrn_gives_what_it_gives_in_the_graph(tmp_path, shared):
    path = shared / "data/gtcrn.onnx"
    model = onnx.load(path)
    outputs = {each.name: each.output[0] for each in model.graph.node if each.op_type == "GRU"}
    model.graph.output.extend(map(value, outputs.values()))
    runtime, frames, seen = session(model.SerializeToString()), noise(6, 1, 257, 1, 2), []
    caches = {given.name: np.zeros(given.shape, "f") for given in runtime.get_inputs()[1:]}
    for mix in frames:
        results = runtime.run(
            [*(f"{name}_out" for name in caches), *outputs.values()], {"mix": mix, **caches}
        )
        caches = dict(zip(caches, results, strict=False))
        seen.append(results[len(caches) :])
    assert module_names(path) == list(outputs) and len(outputs) == 14
    for name, calls in zip(outputs, zip(*seen, strict=True), strict=True):
        # The bidirectional ones run along the frequencies of one frame.
        expected = np.concatenate([batch_first(y) for y in calls], 0 if calls[0].shape[1] == 2 else 1)
        assert error(audited(path, {"mix": frames}, name)[0], expected) < 2e-6


def silero_states(path, frames, rate):
    runtime, state, states = session(path), np.zeros((2, 1, 128), "f"), []
    for frame in frames:
        _, state = runtime.run(None, {"input": frame, "state": state, "sr": np.array(rate)})
        states.append(state[0])
    return np.stack(states, 1)


@pytest.mark.parametrize(
    ("name", "rate", "width"),
    [
        ("silero_vad.onnx", 16000, 576),
        ("silero_vad.onnx", 8000, 288),
        ("silero_vad_16k_op15.onnx", 16000, 576),
    ],
)
def test_sileros_streaming_graphs(name, rate, width):
    path, frames = silero_file(name), noise(20, 1, width) / 4
    (module,) = module_names(path, arrays := {"input": frames, "sr": rate})
    assert error(audited(path, arrays, module)[0], silero_states(path, frames, rate)) < 1e-5


def test_sileros_sequence_graph():
    path, zeros = silero_file("silero_vad_16k_sequence.onnx"), np.zeros((1, 1, 128), "f")
    frames = noise(20, 576) / 4
    final = session(path).run(None, {"input": frames, "h": zeros, "c": zeros})[1]
    assert error(audited(path, {"input": frames.reshape(4, 5, 576)})[0][:, -1], final[0]) < 1e-5


def test_int8_frame_by_frame_is_what_quantising_sileros_written_out_cell_gives(tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    path, frames = silero_file("silero_vad_16k_op15.onnx"), noise(8, 1, 576) / 4
    quantize_dynamic(path, small := tmp_path / "int8.onnx", op_types_to_quantize=["MatMul"])
    for source in (path, small):
        network = load_network(source)
        feed, state, outputs = load_feed({"input": frames, "sr": 16000}, network), None, []
        for t in range(feed.steps):
            result = run("onnxruntime", "int8", network, feed.window(t, t + 1).starting_from(state))
            state = result.state
            outputs.append(result.y)
        assert error(torch.cat(outputs, 1), silero_states(small, frames, 16000)) < 1e-5
