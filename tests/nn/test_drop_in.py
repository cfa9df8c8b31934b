"""What a program written for torch's modules expects of ours."""

import copy
import io
import pickle
import random
import subprocess
import sys

import pytest
import torch
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves

from rnncheck import InputError, nn
from rnncheck.cells.inputs import from_torch
from tests.nn.test_modules import (
    INPUTS,
    assert_alike,
    assert_equal,
    cells,
    devices,
    outcome,
    pair,
    random_state,
)


def strides(result):
    """Of the axes that are longer than one. The others' strides mean nothing."""
    tensors = (result[0], *from_torch(result[1]))
    return [[t.stride(axis) for axis in range(t.dim()) if t.shape[axis] > 1] for t in tensors]


@devices
def test_outputs_have_torchs_strides(device):
    draw = random.Random(0)
    for _ in range(24):
        options = {name: draw.random() < 0.5 for name in ("batch_first", "bidirectional")}
        options["num_layers"] = draw.choice([1, 2])
        theirs = draw.choice([torch.nn.GRU, torch.nn.LSTM])(3, 131, **options, device=device)
        ours = nn.swap(copy.deepcopy(theirs))
        x = torch.randn(*draw.choice([(9, 2), (2, 9), (9,)]), 3, device=device)
        extra = draw.choice([{}, {"resets": x[..., 0] > 1}, {"mask": x[..., 0] < 1}])
        assert strides(ours(x, **extra)) == strides(theirs(x)), (ours, x.shape, list(extra))


@devices
def test_the_sequence_has_two_names_and_resets_any_dtype(device):
    ours, _ = pair("GRU", device)
    x = torch.randn(4, 2, INPUTS, device=device)
    resets = x[..., 0] > 0
    expected = ours(x, resets=resets)
    assert not torch.equal(expected[0], ours(x)[0])
    for dtype in (torch.float32, torch.bfloat16, torch.int64, torch.uint8):
        assert_equal(ours(input=x, hx=None, resets=resets.to(dtype)), expected)
    assert_equal(ours(x=x, resets=resets), expected)
    for call in (ours, lambda: ours(x, x=x)):
        with pytest.raises(TypeError, match="once"):
            call()


@cells
def test_a_cpu_gives_torchs_own_bits(cell):
    theirs = getattr(torch.nn, cell)(3, 21, 2, bidirectional=True, dropout=0.3)
    ours, x = nn.swap(copy.deepcopy(theirs)), torch.randn(7, 3, 3)
    for given in (x, pack_padded_sequence(x, [2, 7, 4], enforce_sorted=False)):
        torch.manual_seed(0)
        expected = theirs(given)
        torch.manual_seed(0)
        y, final = ours(given)
        assert_equal((y.data, final), (expected[0].data, expected[1]))


@cells
def test_a_few_resets_on_a_cpu_match_the_episodes_run_apart(cell):
    ours, theirs = pair(cell, "cpu", num_layers=2)
    x, state = torch.randn(20, 1, INPUTS), random_state(ours, 1)
    resets = (torch.arange(20) == 11)[:, None]

    def apart(x, hx):
        y, final = theirs(x[11:])
        return torch.cat([theirs(x[:11], hx)[0], y]), final

    found = outcome(ours, x, state, lambda x, hx: ours(x, hx, resets=resets))
    assert_alike(found, outcome(theirs, x, state, apart))


@devices
@cells
def test_masked_steps_are_skipped_whatever_they_hold(cell, device):
    ours, theirs = pair(cell, device, num_layers=2, bidirectional=True)
    mask = torch.tensor([[1, 1, 1, 0, 0], [0, 1, 0, 1, 1], [0, 0, 0, 0, 0]]).T.bool()
    x, state = torch.randn(5, 3, INPUTS).masked_fill(~mask[..., None], torch.nan), random_state(ours, 3)

    def row_by_row(x, hx):
        y, finals = x.new_zeros(5, 3, 2 * theirs.hidden_size), []
        for row, kept in enumerate(mask.T):
            final = tuple(part[:, row] for part in from_torch(hx))
            if kept.any():
                y[kept, row], final = theirs(x[kept, row], final if cell == "LSTM" else final[0])
            finals.append(from_torch(final))
        return y, tuple(torch.stack(parts, 1) for parts in zip(*finals, strict=True))

    found = outcome(ours, x, state, lambda x, hx: ours(x, hx, mask=mask.to(device)))
    assert_alike(found, outcome(theirs, x, state, row_by_row))


@pytest.mark.slow
def test_a_cpu_module_compiles_whole_and_takes_torchs_transforms():
    ours, _ = pair("LSTM", "cpu")
    x = torch.randn(2, 3, INPUTS)
    expected = ours(x)[0]
    torch.testing.assert_close(torch.compile(ours, fullgraph=True, backend="eager")(x)[0], expected)
    torch.testing.assert_close(torch.vmap(lambda row: ours(row)[0], 1, 1)(x), expected)
    torch.testing.assert_close(torch.func.jvp(lambda x: ours(x)[0], (x,), (x,))[0], expected)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.rest = (
            torch.nn.LSTM(3, 2, bidirectional=True),
            torch.nn.ModuleList([torch.nn.GRU(4, 5, 2)]),
        )

    def forward(self, x):
        return self.rest[0](self.lstm(x)[0])[0]


@devices
def test_an_optimizer_made_before_the_swap_trains_on(device):
    theirs = Model().double().to(device)
    ours, x, calls = copy.deepcopy(theirs), torch.randn(6, 2, 3, device=device).double(), []
    optimizers = [torch.optim.SGD(model.parameters(), 0.1, momentum=0.9) for model in (ours, theirs)]
    ours.lstm.register_forward_hook(lambda module, *_: calls.append(type(module)))
    for change in (lambda model: model, nn.swap, nn.unswap):
        assert change(ours) is ours
        for model, optimizer in zip((ours, theirs), optimizers, strict=True):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            optimizer.step()
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert calls == [torch.nn.LSTM, nn.LSTM, torch.nn.LSTM]
    assert vars(ours.lstm).keys() == vars(theirs.lstm).keys()


def test_swap_sets_the_options_and_a_saved_model_keeps_them():
    model = nn.swap(nn.swap(Model()), precision="bf16", batch_invariant=True)
    loaded = pickle.loads(pickle.dumps(model))
    assert repr(loaded.rest[0]) == "GRU(4, 5, num_layers=2, precision='bf16', batch_invariant=True)"
    assert_equal(loaded(torch.ones(2, 1, 3)), model(torch.ones(2, 1, 3)))
    del model.lstm.batch_invariant  # As the first release saved it.
    assert pickle.loads(pickle.dumps(model)).lstm.batch_invariant is False


def test_a_parametrized_weight_survives_both_ways():
    rnn, x = parametrizations.weight_norm(torch.nn.GRU(3, 4), "weight_hh_l0"), torch.randn(5, 2, 3)
    expected = rnn(x)
    assert isinstance(nn.swap(rnn), nn.GRU)
    assert_equal(rnn(x), expected)
    assert not isinstance(nn.unswap(rnn), nn.GRU)
    assert_equal(rnn(x), expected)


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (torch.nn.LSTM(3, 4, proj_size=2), "left 0 as it is: it has a projection"),
        (type("Mine", (torch.nn.GRU,), {})(3, 4), "its class is .*Mine"),
        (torch.nn.RNN(3, 4), "not a plain GRU or LSTM"),
        (torch.nn.RNNCell(3, 4), "not a plain GRU or LSTM"),
        (torch.nn.Linear(3, 4), "found no"),
    ],
)
def test_what_cannot_be_swapped_is_named_and_left(part, message):
    kind = type(part)
    with pytest.warns(UserWarning, match=message):
        nn.swap(torch.nn.Sequential(part))
    assert type(part) is kind


def test_a_bad_swap_changes_nothing():
    model = Model()
    with pytest.raises(InputError, match="unknown precision"):
        nn.swap(model, precision="tf23")
    with pytest.raises(InputError, match="must be a torch"):
        nn.swap(model.state_dict())
    assert type(model.lstm) is torch.nn.LSTM


@pytest.mark.parametrize("name", ["GRU", "LSTM", "GRUCell", "LSTMCell"])
def test_ours_are_instances_of_torchs_classes(name):
    torchs = getattr(torch.nn, name)
    for ours in (nn.swap(torchs(3, 4)), getattr(nn, name)(3, 4, precision="bf16")):
        assert isinstance(ours, torchs) and type(ours) is getattr(nn, name)
        assert type(nn.unswap(ours)) is torchs and vars(ours).keys() == vars(torchs(3, 4)).keys()


@pytest.mark.slow
def test_the_import_leaves_dynamo_alone_and_an_unpickled_layer_compiles():
    program = """
import pickle, sys, torch
from torch._dynamo.variables.builder import VariableBuilder
before = VariableBuilder.wrap_module
import rnncheck.nn
rnncheck.nn.GRUCell(2, 2)
assert VariableBuilder.wrap_module is before
torch.compile(pickle.load(sys.stdin.buffer), fullgraph=True, backend="eager")(torch.ones(2, 1, 2))
"""
    subprocess.run([sys.executable, "-c", program], input=pickle.dumps(nn.GRU(2, 2)), check=True)


def test_compile_still_leaves_torchs_own_rnns_alone():
    x = torch.randn(2, 1, 3)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="RNN, GRU"):
        torch.compile(Model(), fullgraph=True, backend="eager")(x)
    assert not torch._dynamo.config.allow_rnn


def test_resets_are_not_taken_by_position():
    with pytest.raises(TypeError, match="by name"):
        nn.GRU(3, 4)(torch.ones(2, 1, 3), None, torch.ones(2, 1))


@devices
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("shape", [(5, 2, 3), (5, 3)])
def test_a_scripted_model_is_torchs_and_the_original_stays_ours(device, shape):
    theirs, x = Model().double().to(device), torch.randn(shape, device=device).double()
    model, saved = nn.swap(copy.deepcopy(theirs)), io.BytesIO()
    torch.jit.save(torch.jit.script(model), saved)
    saved.seek(0)
    torch.testing.assert_close(torch.jit.load(saved)(x), theirs(x))
    assert type(model.lstm) is nn.LSTM


class Exporter(torch.nn.Module):
    """In the shape of rsl_rl's: it copies the RNN, and goes by the name of its class."""

    def __init__(self, rnn):
        super().__init__()
        self.rnn = copy.deepcopy(rnn).cpu()
        self.forward = {"lstm": self.forward_lstm, "gru": self.forward_gru}[type(self.rnn).__name__.lower()]

    def forward_lstm(self, x, h, c):
        y, (h, c) = self.rnn(x.unsqueeze(0), (h, c))
        return y.squeeze(0), h, c

    def forward_gru(self, x, h):
        y, h = self.rnn(x.unsqueeze(0), h)
        return y.squeeze(0), h


def exported(module, example):
    """The outputs of `module`'s ONNX file from the older exporter."""
    runtime, saved = pytest.importorskip("onnxruntime"), io.BytesIO()
    torch.onnx.export(module, example, saved, dynamo=False)
    session = runtime.InferenceSession(saved.getvalue())
    given = {each.name: x.numpy() for each, x in zip(session.get_inputs(), tree_leaves(example), strict=True)}
    return list(map(torch.from_numpy, session.run(None, given)))


@devices
@cells
@pytest.mark.filterwarnings("ignore")
def test_an_exporter_that_copies_the_rnn_and_reads_its_class_name(cell, device):
    theirs = getattr(torch.nn, cell)(3, 4, 2)
    exporter = Exporter(nn.swap(copy.deepcopy(theirs).to(device), precision="tf32-rn"))
    example = (torch.randn(1, 3), *torch.randn(2 if cell == "LSTM" else 1, 2, 1, 4))
    expected = Exporter(theirs)(*example)
    assert_equal(torch.jit.script(exporter)(*example), expected)
    torch.testing.assert_close(exported(exporter, example), expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["GRU", "LSTM", "GRUCell", "LSTMCell"])
def test_a_bare_module_through_the_older_exporter(name):
    theirs, x = getattr(torch.nn, name)(3, 4).eval(), torch.randn(5, 3)
    x = x if "Cell" in name else x[:, None]
    torch.testing.assert_close(exported(nn.swap(copy.deepcopy(theirs)), (x,)), tree_leaves(theirs(x)))


@pytest.mark.slow
@devices
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_export_gives_rnn_nodes_with_a_free_length(dynamo, device):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    theirs = Model().eval()
    model = nn.swap(copy.deepcopy(theirs), batch_invariant=True).to(device)
    example, saved = (torch.randn(3, 2, 3, device=device),), io.BytesIO()
    if dynamo:
        pytest.importorskip("onnxscript")
        program = torch.onnx.export(model, example, dynamic_shapes=({0: "T"},), verbose=False)
        graph = program.model_proto
    else:
        torch.onnx.export(
            model, example, saved, input_names=["x"], dynamic_axes={"x": {0: "T"}}, dynamo=False
        )
        graph = onnx.load_from_string(saved.getvalue())
    assert [node.op_type for node in graph.graph.node if node.op_type in ("LSTM", "GRU")] == [
        "LSTM",
        "GRU",
        "GRU",
    ]
    x = torch.randn(11, 2, 3)
    (y,) = runtime.InferenceSession(graph.SerializeToString()).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(y), theirs(x))
