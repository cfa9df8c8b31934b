import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close

from rnncheck.cells.custom.wrap import as_cell
from rnncheck.cells.gated import network_of
from rnncheck.cells.network import Network
from rnncheck.errors import InputError
from rnncheck.loaders.checkpoint import load_network
from rnncheck.loaders.inputs import input_width, load_feed

B, T, FEATURES, H = 3, 7, 2, 4


@pytest.fixture
def lstm():
    return network_of(nn.LSTM(FEATURES, H))


@pytest.fixture
def x():
    return torch.randn(B, T, FEATURES)


def flags(*places):
    marks = torch.zeros(B, T, dtype=torch.bool)
    for place in places:
        marks[place] = True
    return marks


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("x.npy", lambda x, path: np.save(path, x.double().numpy())),
        ("x.npz", lambda x, path: np.savez(path, x.numpy())),
        ("x.npz", lambda x, path: np.savez(path, obs=x, rewards=x[..., 0], note="run 1")),
        ("x.pt", lambda x, path: torch.save(x.clone().requires_grad_(), path)),
        ("x.pt", lambda x, path: torch.save({"Inputs": x.numpy(), "resets": None, "targets": x + 1}, path)),
        ("x.safetensors", lambda x, path: save_file({"inputs": x, "done": flags()}, path)),
    ],
)
def test_inputs_alone(tmp_path, lstm, x, name, save):
    save(x, tmp_path / name)
    feed = load_feed(tmp_path / name, lstm, None)
    assert torch.equal(feed.x, x) and not feed.x.requires_grad
    assert_close(feed.state, (torch.zeros(1, B, H),) * 2)
    assert (feed.resets, feed.stored, feed.valid) == (None, None, None)
    assert input_width(tmp_path / name) == FEATURES


def test_the_callers_arrays_are_not_shared(lstm, x):
    backwards = x.numpy()[:, ::-1]
    feed = load_feed(backwards, lstm, None)
    assert torch.equal(feed.x, x.flip(1))
    load_feed(x, lstm, None).x.zero_()
    assert x.all()


@pytest.mark.parametrize("layout", [None, "batch-first", "time-major"])
@pytest.mark.parametrize("form", [lambda m: m, lambda m: m.float(), lambda m: m.long()[..., None]])
@pytest.mark.parametrize(
    "marks",
    [
        {"resets": flags((0, 3), (2, 6))},
        {"is_init": flags((0, 3), (2, 6)), "done": flags(), "next.done": flags((0, 2))},
        {"episode_start": flags((0, 3), (2, 6))},
        {"done": flags((0, 2), (2, 5), (1, 6))},
        {"is_last": flags((0, 2), (2, 5))},
        {"terminated": flags((0, 2)), "truncated": flags((2, 5))},
    ],
    ids="+".join,
)
def test_flags_before_and_after_the_step(lstm, x, marks, form, layout):
    arrays = {"inputs": x} | {name: form(values) for name, values in marks.items()}
    if layout == "time-major":
        arrays = {name: values.transpose(0, 1) for name, values in arrays.items()}
    feed = load_feed(arrays, lstm, layout)
    assert torch.equal(feed.x, x)
    assert torch.equal(feed.resets, flags((0, 3), (2, 6)))


@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("given_state", [False, True])
def test_lengths_mean_what_packing_does(replay, x, bidirectional, given_state):
    rnn = nn.LSTM(FEATURES, H, 2, batch_first=True, bidirectional=bidirectional)
    state = tuple(torch.randn(2, 4 if bidirectional else 2, B, H)) if given_state else None
    lengths = torch.tensor([2, T, 5])
    packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    expected = pad_packed_sequence(rnn(packed, state)[0], batch_first=True)[0]
    arrays = {"inputs": x, "lengths": lengths} | dict(zip(("h0", "c0"), state or (), strict=False))
    feed = load_feed(arrays, network_of(rnn), None)
    assert_close(replay(network_of(rnn), feed) * feed.valid[..., None], expected)


def test_a_torchrl_batch_replays_as_torchrl_runs_it(replay, x):
    modules, tensordict = pytest.importorskip("torchrl.modules"), pytest.importorskip("tensordict")
    module = modules.LSTMModule(FEATURES, H, 2, in_key="observation", out_key="y")
    arrays = {"observation": x, "is_init": flags((0, 0), (0, 3), (2, 6))[..., None]}
    arrays |= {f"recurrent_state_{part}": torch.randn(B, T, 2, H) for part in "hc"}
    with modules.set_recurrent_mode(True):
        batch = module(tensordict.TensorDict(arrays, [B, T]))
    network = load_network(module, None)
    assert_close(replay(network, load_feed(batch.exclude("y").to_dict(), network, None)), batch["y"])


STATE = torch.zeros(1, B, H)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"inputs": torch.ones(B, T, 5)}, "5 features a step, but the RNN takes 2"),
        ({"inputs": torch.ones(T, FEATURES)}, r"save inputs\[None\]"),
        ({"inputs": torch.ones(B, 0, FEATURES)}, "not empty"),
        ({"inputs": torch.full((B, T, FEATURES), torch.inf)}, r"inputs holds NaN, inf.*\[0, 0, 0\]"),
        ({"inputs": torch.ones(B, T, FEATURES, dtype=torch.cfloat)}, "real numbers"),
        ({"inputs": [torch.ones(T, FEATURES)] * B}, "inputs is a list"),
        (
            {"inputs": None, "a": torch.ones(B, T, FEATURES), "b": torch.ones(B, T, FEATURES)},
            "no array is called",
        ),
        ({"x": torch.ones(B, T, FEATURES)}, "mean the same"),
        ({"resets": flags().T}, "ambiguous.*time-major"),
        ({"resets": flags(0)}, "ambiguous.*first step of a time-major"),
        (
            {"h0": torch.ones(1, T, H), "c0": torch.ones(1, T, H)},
            "ambiguous.*batch of 7.*--layout time-major",
        ),
        ({"lengths": torch.ones(T)}, "ambiguous"),
        ({"resets": flags()[:, 1:]}, r"must be \[3, 7\]"),
        ({"resets": flags((0, 1)) * 0.5}, "has 0.5"),
        ({"resets": flags().tolist()}, "resets is a list"),
        ({"resets": flags((0, 3)), "done": flags((0, 3))}, "resets and done disagree"),
        ({"reset_flags": flags().float()}, "reset_flags looks like flags"),
        ({"new_episode": flags()}, "new_episode looks like flags"),
        ({"boundary": flags((0, 2)).float()}, "boundary looks like flags"),
        ({"cont": (~flags((0, 2))).long()[..., None]}, "cont looks like flags"),
        ({"obs_len": [1, 2, 3]}, "obs_len looks like"),
        ({"n": torch.tensor([T, 2, 3])}, "n looks like the lengths"),
        ({"num_frames": [4, 2, 3]}, "num_frames looks like the lengths"),
        ({"seq_len": 4}, "seq_len must be 3 whole numbers"),
        ({"seq_len": torch.tensor([1.5, 2, 3])}, "seq_len must be 3 whole numbers"),
        ({"state": STATE}, "state looks like"),
        ({"state": (STATE, STATE)}, "state.0 looks like"),
        ({"h0": STATE}, "needs both h0 and c0"),
        ({"h0": STATE.transpose(0, 1), "c0": STATE}, r"must be \[1, 3, 4\]"),
        ({"lengths": torch.tensor([1, 2, T + 1])}, "from 1 to 7"),
        ({"valid": flags()}, "nothing to judge"),
    ],
)
def test_refusals_name_the_file_and_the_cause(tmp_path, lstm, x, more, message):
    torch.save({"inputs": x} | more, tmp_path / "x.pt")
    with pytest.raises(InputError, match=rf"x\.pt: .*{message}"):
        load_feed(tmp_path / "x.pt", lstm, None)


def test_binary_actions_and_rewards_are_not_flags(lstm, x):
    binary = flags((0, 2)).float()
    assert load_feed({"inputs": x, "actions": binary.long(), "reward": binary}, lstm).resets is None


def test_inputs_in_json(tmp_path, lstm, x):
    (tmp_path / "x.json").write_text(json.dumps({"inputs": x.tolist(), "done": flags((0, 2)).tolist()}))
    feed = load_feed(tmp_path / "x.json", lstm)
    assert torch.equal(feed.x, x) and torch.equal(feed.resets, flags((0, 3)))


def test_a_stated_layout_settles_what_only_looks_odd(lstm, x):
    assert torch.equal(load_feed({"inputs": x, "resets": flags(0)}, lstm, "batch-first").resets, flags(0))
    with pytest.raises(InputError, match="read as time-major, but h0"):
        load_feed({"inputs": x, "h0": STATE, "c0": STATE}, lstm, "time-major")
    with pytest.raises(InputError, match="Did you mean 'time-major'"):
        load_feed(x, lstm, "time_major")


def test_an_lstms_state_is_not_fed_to_a_gru(x):
    with pytest.raises(InputError, match="no cell state"):
        load_feed({"inputs": x, "h0": STATE, "c0": STATE}, network_of(nn.GRU(FEATURES, H)), None)


@pytest.mark.parametrize(
    "given",
    [
        {"seq_len": torch.tensor([2, T, 5])},
        {"seq_lens": [2, T, 5]},
        {"valid": torch.arange(T) < torch.tensor([[2], [T], [5]])},
    ],
    ids="".join,
)
def test_other_ways_to_give_lengths(lstm, x, given):
    feed = load_feed({"inputs": x} | given, lstm)
    assert feed.lengths.tolist() == feed.valid.sum(1).tolist() == [2, T, 5]


@pytest.mark.parametrize(
    "more", [{"seq_len": T}, {"labels": torch.tensor([1, 0, 2])}, {"valid": ~flags((0, 0))}]
)
def test_what_gives_no_lengths(lstm, x, more):
    assert load_feed({"inputs": x} | more, lstm).lengths is None


def test_stored_states_cost_memory_only_where_the_file_has_one(x):
    stored = torch.zeros(B, T, 1, H)
    stored[0, 3], stored[2, 1] = torch.randn(H), -0.0
    feed = load_feed(
        {"inputs": x, "resets": flags((0, 3)), "stored_h": stored}, network_of(nn.GRU(FEATURES, H))
    )
    assert feed.stored.states[0].shape == (1, 3, H)
    assert feed.stored.of_all_steps()[0].numpy().tobytes() == stored.numpy().tobytes()


@pytest.fixture
def several():
    """A network with inputs and state parts of several ranks and dtypes, and arrays for it."""

    def step(x, state):
        matrix = state[0] + x["K"] * x["token"][:, None, None] * x["mask"][:, None, None]
        return matrix, state[1] * x["z"]

    arrays = {
        "K": torch.randn(B, T, 2, 3),
        "token": torch.randint(1 << 24, 1 << 25, (B, T)),
        "z": torch.randn(B, T, 5, dtype=torch.cfloat),
        "mask": flags((0, 1)),
    }
    state = torch.randn(B, 2, 3), torch.randn(B, 5, dtype=torch.cfloat)
    cell = as_cell(step, {name: values[:, 0] for name, values in arrays.items()}, state)
    return Network(cell.layers_of(cell.module)), arrays, state


@pytest.mark.parametrize("layout", [None, "time-major"])
@pytest.mark.parametrize("names", [("initial_state0", "initial_state1"), ("h0", "c0")])
def test_several_inputs_by_their_names(tmp_path, several, layout, names):
    network, arrays, state = several
    saved = {name: values.transpose(0, 1) if layout else values for name, values in reversed(arrays.items())}
    np.savez(tmp_path / "x.npz", **saved, **dict(zip(names, state, strict=True)))
    feed = load_feed(tmp_path / "x.npz", network, layout)
    assert list(feed.inputs) == list(arrays)
    assert_close((feed.inputs, feed.state), (arrays, [part[None] for part in state]), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"z": None}, "no array is called z. The cell takes K, token, z, mask"),
        ({"K": torch.ones(B, T, 3, 2)}, "K has shape .* 3 x 2 features a step, but the RNN takes 2 x 3"),
        ({"z": torch.ones(B, T + 1, 5)}, r"z has shape \[3, 8, 5\], but must be \[3, 7, 5\] to go with K"),
        ({"token": torch.full((B, T), 0.5)}, "token must hold values that torch.int64 has"),
        ({"initial_state": [torch.ones(B, 2, 3)]}, "needs both initial_state0 and initial_state1"),
    ],
)
def test_several_inputs_that_disagree(several, more, message):
    network, arrays, _ = several
    with pytest.raises(InputError, match=message):
        load_feed(arrays | more, network)


def test_speech(shared):
    network = load_network(shared / "data/silero_lstm.safetensors", None)
    feed = load_feed(shared / "data/speech.npz", network, None)
    assert np.array_equal(feed.x, np.load(shared / "data/speech.npz")["inputs"])


@pytest.mark.parametrize(
    ("name", "usual", "marked"),
    [("discount", 0.99, [0]), ("gammas", 0.99, [0]), ("step_type", 1, [2, 0]), ("step_type", 1, [2])],
)
def test_episode_marks_of_other_values_than_0_and_1_are_not_skipped(name, usual, marked):
    network, marks = load_network(torch.nn.GRU(4, 8)), torch.full((3, 12), usual)
    arrays = {"inputs": torch.ones(3, 12, 4), name: marks}
    assert load_feed(arrays, network).resets is None
    marks[1, 5 : 5 + len(marked)] = torch.tensor(marked)
    with pytest.raises(InputError, match=f"{name} looks like flags"):
        load_feed(arrays, network)
    assert load_feed(arrays | {"done": marks != usual}, network).resets.any()
