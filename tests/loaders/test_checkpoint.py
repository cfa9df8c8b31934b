import argparse
import collections
import copy
import dataclasses
import datetime
import enum
import functools
import json
import pathlib
import random

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

from rnncheck.errors import InputError
from rnncheck.loaders.checkpoint import load_network


def assert_computes_like(network, rnn):
    x = torch.randn(2, 5, rnn.input_size)
    expected = rnn(x)[0] if rnn.batch_first else rnn(x.transpose(0, 1))[0].transpose(0, 1)
    assert_close(network.placed(torch.device("cpu")).module(x)[0], expected)


def save_npz(state, path):
    with path.open("wb") as file:
        np.savez_compressed(file, **{key: value.numpy() for key, value in state.items()})


SAVERS = {
    "torch": torch.save,
    "torch-before-1.6": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "numpy-in-torch": lambda state, path: torch.save({k: v.numpy() for k, v in state.items()}, path),
    "safetensors": save_file,
    "npz": save_npz,
}


KINDS = [nn.GRU, nn.LSTM, nn.RNN, functools.partial(nn.LSTM, proj_size=2)]


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize("seed", range(8))
def test_any_stack_in_any_container_computes_what_torch_does(tmp_path, saver, seed):
    draw = random.Random(seed)
    rnn = KINDS[seed % len(KINDS)](
        draw.randint(1, 6),
        draw.randint(3, 6),
        draw.choice([1, 2, 11]),
        bias=draw.random() < 0.5,
        bidirectional=draw.random() < 0.5,
    )
    prefix = draw.choice(["", "module._orig_mod.core.", "agent/rnn/", "lstm_", "réseau 1."])
    entries = [(prefix + key, value) for key, value in rnn.state_dict().items()]
    draw.shuffle(entries)
    SAVERS[saver](dict(entries), tmp_path / "no suffix")
    network = load_network(tmp_path / "no suffix", None)
    assert network.name == prefix[:-1]
    assert_computes_like(network, rnn)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize("saver", ["torch", "safetensors"])
def test_float_dtypes(tmp_path, dtype, saver):
    state = {key: value.to(dtype) for key, value in nn.GRU(3, 4).state_dict().items()}
    SAVERS[saver](state, tmp_path / "w")
    assert_close(
        load_network(tmp_path / "w", None).weights(), [v.float() for v in state.values()], rtol=0, atol=0
    )


@pytest.mark.parametrize("save", [torch.save, lambda state, path: np.savez(path, **state)])
def test_big_endian_and_fortran_ordered_arrays(tmp_path, save):
    rnn = nn.LSTM(3, 4)
    save(
        {k: np.asfortranarray(v.numpy().astype(">f8")) for k, v in rnn.state_dict().items()},
        tmp_path / "w.npz",
    )
    assert_computes_like(load_network(tmp_path / "w.npz", None), rnn)


def test_saved_from_a_gpu(tmp_path, monkeypatch):
    rnn = nn.GRU(3, 4)
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    torch.save(rnn.state_dict(), tmp_path / "w.pt")
    assert b"cuda:3" in (tmp_path / "w.pt").read_bytes()
    assert_computes_like(load_network(tmp_path / "w.pt", None), rnn)


@pytest.mark.parametrize("kind", [nn.GRUCell, nn.LSTMCell])
@pytest.mark.parametrize("short", [False, True])
def test_cells(kind, short):
    cell, x = kind(3, 4), torch.randn(2, 3)
    state = cell.state_dict()
    if short:
        state = {key.replace("weight", "w").replace("bias", "b"): value for key, value in state.items()}
    expected = cell(x) if kind is nn.GRUCell else cell(x)[0]
    assert_close(load_network(state, None).placed(torch.device("cpu")).module(x[:, None])[0][:, 0], expected)


@dataclasses.dataclass
class Settings:
    rate: float = 0.1


class Stage(enum.Enum):
    FIT = "fit"


class AttributeDict(dict):
    pass


def test_extras_beside_the_weights(tmp_path):
    rnn = nn.LSTM(3, 4)
    optimizer = torch.optim.Adam(rnn.parameters())
    rnn(torch.randn(2, 1, 3))[0].sum().backward()
    optimizer.step()
    checkpoint = {
        "runs": [{"best": (None, AttributeDict(rnn.state_dict()))}],
        "optimizer": optimizer.state_dict(),
        "moments": {name: optimizer.state[value] for name, value in rnn.named_parameters()},
        "args": argparse.Namespace(out=pathlib.Path("runs"), act=torch.nn.functional.relu, loss=nn.MSELoss()),
        "numpy": [np.float64(1), np.int32(2), np.random.get_state(), np.array([{}, "a"]), np.array(["a"])],
        "python": [
            Settings(),
            Stage.FIT,
            datetime.datetime(2020, 1, 1),
            {1},
            range(3),
            b"",
            random.getstate(),
        ],
        "history": collections.defaultdict(list, reward=collections.deque([1.0, 2.0], maxlen=5)),
    }
    checkpoint["self"] = checkpoint
    torch.save(checkpoint, tmp_path / "w.ckpt")
    allowed = torch.serialization.get_safe_globals()
    network = load_network(tmp_path / "w.ckpt", None)
    assert network.name == "runs.0.best.1"
    assert_computes_like(network, rnn)
    assert set(torch.serialization.get_safe_globals()) == set(allowed)


REPARAMETRIZE = {
    "weight_norm": lambda rnn: parametrizations.weight_norm(rnn, "weight_hh_l0"),
    "weight_norm-dim1": lambda rnn: parametrizations.weight_norm(rnn, "weight_hh_l0", dim=1),
    "weight_norm-whole": lambda rnn: parametrizations.weight_norm(rnn, "weight_ih_l0", dim=None),
    "old-weight_norm": lambda rnn: nn.utils.weight_norm(rnn, "weight_hh_l0"),
    "pruning": lambda rnn: prune.l1_unstructured(rnn, "weight_hh_l0", 0.5),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("how", REPARAMETRIZE)
def test_weights_that_are_stored_in_parts(how):
    rnn = nn.GRU(4, 4)
    REPARAMETRIZE[how](rnn)
    with torch.no_grad():
        for parameter in rnn.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    for network in [load_network({"rnn": rnn.state_dict()}, None), load_network(rnn, None)]:
        assert_computes_like(network, rnn)


def test_a_live_module_is_left_as_it_was():
    model = nn.ModuleDict({"rnn": parametrizations.spectral_norm(nn.GRU(3, 4), "weight_hh_l0")})
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    network = load_network(model, None)
    assert model.training and torch.equal(torch.get_rng_state(), random_state)
    assert_computes_like(network, model["rnn"].eval())
    for weight in network.weights():
        weight.zero_()
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_choosing_among_several():
    model = nn.ModuleDict({"actor": nn.GRU(1, 2), "actor2": nn.GRU(1, 3), "critic_lstm": nn.LSTM(1, 4)})
    state = {"state_dict": model.state_dict()}
    assert [
        load_network(state, part).recurrence.hidden for part in ("actor", "state_dict.actor2", " CRIT")
    ] == [2, 3, 4]
    with pytest.raises(InputError, match=r"3 RNNs: state_dict.actor, .*actor2, .*critic_lstm. .*--module"):
        load_network(state, None)
    with pytest.raises(InputError, match="more than one RNN"):
        load_network(state, "act")
    with pytest.raises(InputError, match="unknown RNN 'encoder'"):
        load_network(state, "encoder")


def test_a_refused_rnn_is_never_passed_over_for_its_neighbour():
    model = nn.ModuleDict({"old": nn.GRU(1, 1, 33), "new": nn.GRU(1, 3)})
    with pytest.raises(InputError, match="2 RNNs"):
        load_network(model, None)
    assert load_network(model, "new").recurrence.hidden == 3


def changed(rnn, **changes):
    state = rnn.state_dict() | changes
    return {key: value for key, value in state.items() if value is not None}


REFUSED = {
    "neither weight norm": lambda: parametrizations.orthogonal(nn.GRU(3, 4), "weight_hh_l0").state_dict(),
    "weight_hh_l0_scale": lambda: changed(nn.GRU(3, 4), weight_hh_l0_scale=torch.ones(1)),
    "only float": lambda: changed(nn.GRU(3, 4), weight_hh_l0=torch.ones(12, 4, dtype=torch.int8)),
    "of type list": lambda: changed(nn.GRU(3, 4, bias=False), bias_ih_l0=[0.0] * 12),
    "layer_norm.weight": lambda: changed(nn.LSTMCell(3, 4), **{"layer_norm.weight": torch.ones(4)}),
    "also has bias": lambda: changed(nn.LSTMCell(3, 4, bias=False), bias=torch.ones(16)),
    "also has gamma, so.*as_cell": lambda: changed(nn.GRUCell(3, 4), gamma=torch.ones(())),
    "also has n_ih.weight": lambda: changed(nn.LSTMCell(3, 4), n_ih=nn.LayerNorm(16).state_dict()),
    "also has mix.weight": lambda: changed(nn.GRUCell(3, 4), mix=nn.Linear(4, 4).state_dict()),
    "also has core.skip.weight": lambda: {
        "core": changed(nn.GRUCell(3, 4), skip=nn.Linear(4, 1).state_dict())
    },
    "also has core.order": lambda: {"core": changed(nn.GRUCell(3, 4), order=torch.arange(4))},
    "also has bias_hr": lambda: changed(nn.LSTM(3, 4, proj_size=2), bias_hr_l0=torch.ones(2)),
    "a projected LSTM's are": lambda: changed(nn.GRU(3, 4), weight_hr_l0=torch.ones(2, 4)),
    "name the same weight": lambda: changed(nn.GRUCell(3, 4), w_hh=torch.ones(12, 4)),
    r"\[4, 12\], but a GRU's": lambda: changed(nn.GRU(3, 4), weight_hh_l0=torch.ones(4, 12)),
    r"call for \[12, 4\]": lambda: changed(nn.GRU(3, 4, 2), weight_ih_l1=torch.ones(12, 3)),
    r"bias_hh_l0 holds NaN.* \[0\]": lambda: changed(nn.GRU(3, 4), bias_hh_l0=torch.full((12,), torch.nan)),
    "beyond fp32": lambda: changed(nn.GRU(3, 4), bias_hh_l0=torch.full((12,), 1e300, dtype=torch.float64)),
    "meta device": lambda: nn.GRU(3, 4, device="meta").state_dict(),
    "the limit is 32": lambda: nn.GRU(1, 1, 33).state_dict(),
    "no GRU or LSTM found.*weight, bias": lambda: nn.Linear(3, 4).state_dict(),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals_name_the_file_and_the_cause(tmp_path, message):
    torch.save(REFUSED[message](), tmp_path / "w.pt")
    with pytest.raises(InputError, match=rf"w\.pt: .*{message}"):
        load_network(tmp_path / "w.pt", None)


def test_what_lies_beside_an_rnn_is_not_inside_it():
    rnn, head = nn.GRU(3, 4), nn.Linear(4, 2)
    optimizer = torch.optim.Adam(rnn.parameters())
    rnn(torch.randn(2, 1, 3))[0].sum().backward()
    optimizer.step()
    beside = {
        "optimizer": optimizer.state_dict(),
        "rng": torch.get_rng_state(),
        "inputs": torch.ones(1, 2, 3),
    }
    assert load_network(rnn.state_dict() | beside).notes == ()
    assert load_network({"rnn": rnn.state_dict(), "rnn_norm": nn.LayerNorm(4).state_dict()}).notes == ()
    with_head = load_network(rnn.state_dict() | {"pi": head.state_dict(), "log_std": torch.zeros(2)})
    assert "pi was taken to follow the RNN" in with_head.notes[0]


@pytest.mark.parametrize(
    ("prefix", "width", "beside"),
    [
        ("enc_", 6, {"enc_emb": (29, 6)}),
        ("enc_", 8, {"enc_emb": (256, 8), "fc_w": (74, 8)}),
        ("", 8, {"table": (29, 8), "fc_w": (74, 8), "fc_b": (74,)}),
        ("", 6, {"mean": (6,), "front.weight": (6, 30), "conv.weight": (5, 1, 3)}),
        ("enc.", 8, {"enc.embedding.weight": (16, 8)}),
    ],
)
def test_what_comes_before_or_after_an_rnn_gets_a_note(prefix, width, beside):
    rnn = nn.GRU(width, 8)
    state = {prefix + key: value for key, value in rnn.state_dict().items()}
    network = load_network(state | {key: torch.randn(shape) for key, shape in beside.items()})
    assert_computes_like(network, rnn)
    assert next(iter(beside)) in network.notes[0] and "not to be part of it" in network.notes[0]


@pytest.mark.parametrize("shape", [(8,), (3, 8), (4,), (32, 6), (8, 8), (6, 32), ()])
def test_what_could_feed_the_gates_is_still_refused(shape):
    with pytest.raises(InputError, match="also has enc_extra, so"):
        load_network(
            {f"enc_{key}": value for key, value in nn.LSTMCell(6, 8).state_dict().items()}
            | {"enc_emb": torch.ones(29, 6), "enc_extra": torch.ones(shape)}
        )


@pytest.mark.parametrize("encoding", [None, "utf-8", "utf-8-sig", "utf-16"])
def test_a_state_dict_of_lists(tmp_path, encoding):
    rnn = nn.LSTM(1, 4)
    nn.init.zeros_(rnn.bias_hh_l0)
    lists = {f"rec.{key}": value.tolist() for key, value in rnn.state_dict().items()}
    source = {"model_data": {"unit_type": "LSTM"}, "state_dict": lists | {"rec.bias_hh_l0": [0] * 16}}
    if encoding:
        (tmp_path / "model.json").write_text("\r\n" + json.dumps(source, indent=1), encoding)
    assert_computes_like(load_network(tmp_path / "model.json" if encoding else source), rnn)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"w_ih": [[1]], "w_hh": [[1]], "w_hh": [[2]]}', "both called w_hh"),
        ('{"w_ih": [[1]], "w_hh": [[NaN]]}', "w_hh holds NaN"),
        ('{"w_ih": [[1], [1, 2]], "w_hh": [[1]]}', "w_ih is of type list with .* uneven rows"),
        ('{"w_ih": [[null]], "w_hh": [["1"]]}', "w_ih is of type list with text, nulls"),
        ('{"w_ih": [[1]], "w_hh": [[1', "damaged or incomplete.*line 1"),
    ],
)
def test_bad_json_names_its_cause(tmp_path, text, message):
    (tmp_path / "model.json").write_text(text)
    with pytest.raises(InputError, match=message):
        load_network(tmp_path / "model.json")


@pytest.mark.parametrize(
    ("cells", "nonlinearity", "assumed"),
    [(None, "tanh", True), (["rnn"], "tanh", False), (["gru", "rnn-relu"], "relu", False)],
)
def test_an_elman_checkpoint_does_not_tell_its_nonlinearity(cells, nonlinearity, assumed):
    rnn = nn.RNN(3, 4, 2, nonlinearity)
    network = load_network(rnn.state_dict(), None, cells)
    assert_computes_like(network, rnn)
    assert any("--cells rnn-relu" in note for note in network.notes) == assumed


def test_no_missing_tensor_goes_unnoticed():
    rnn = nn.LSTM(3, 4, 2, bidirectional=True)
    for key in rnn.state_dict():
        with pytest.raises(InputError, match=rf"lacks {key}\.$"):
            load_network(changed(rnn, **{key: None}), None)


@pytest.mark.parametrize(
    ("file", "name", "cell"),
    [
        ("bidirectional_gru.pt", "", "gru"),
        ("ddp_compiled.pt", "module._orig_mod.rnn", "gru"),
        ("gru_cell.pt", "", "gru"),
        ("lightning.ckpt", "state_dict.m.rnn", "gru"),
        ("lightning_namespace.ckpt", "state_dict.m.rnn", "gru"),
        ("lstm_projection.pt", "", "lstm"),
        ("numpy_scalar.pth", "model.rnn", "gru"),
        ("torchrl_sequential.pt", "module.1.lstm", "lstm"),
        ("weight_norm.pt", "rnn", "gru"),
    ],
)
def test_checkpoints_saved_by_other_libraries(shared, file, name, cell):
    network = load_network(shared / "checkpoints" / file, None)
    assert (
        network.name,
        network.recurrence.name,
        network.recurrence.inputs[0].size,
        network.recurrence.hidden,
    ) == (name, cell, 4, 8)
