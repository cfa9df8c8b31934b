import copy
import io
import pickletools
import random
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close

import rnncheck
from rnncheck.errors import InputError
from rnncheck.loaders.checkpoint import load_network
from rnncheck.loaders.head import load_head
from rnncheck.loaders.inputs import input_width, is_recording, load_feed

pytestmark = pytest.mark.filterwarnings("error:rnncheck.capture. left out")

SAMPLE = Path(__file__).parents[1] / "samples/recording_v1.npz"
RELU, PROJECTED = partial(nn.RNN, nonlinearity="relu"), partial(nn.LSTM, proj_size=2)


def opened(recording, module=None):
    network = load_network(recording, module)
    return network, load_feed(recording, network, None)


def each(state, change):
    return change(state) if isinstance(state, torch.Tensor) else tuple(map(change, state))


def random_state(rnn, batch):
    parts = torch.randn(2, rnn.num_layers * (1 + rnn.bidirectional), batch, rnn.hidden_size)
    return (parts[0, ..., : rnn.proj_size or None], parts[1]) if rnn.mode == "LSTM" else parts[0]


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.GRUCell, nn.LSTMCell, nn.RNN, nn.RNNCell])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_stepping_becomes_one_rollout_with_resets(tmp_path, replay, kind, mode):
    rnn, x, resets = kind(3, 4), torch.randn(5, 20, 3), torch.rand(5, 20) < 0.2
    resets[:, 0], resets[:, 9] = False, True
    buffer, state, outputs = torch.empty(5, 3), None, []
    with mode(), rnncheck.capture(rnn) as recording:
        for t in range(20):
            buffer.copy_(x[:, t])
            if t:
                state = each(state, (~resets[:, t, None]).mul)
            state = rnn(buffer, state) if isinstance(rnn, nn.RNNCellBase) else rnn(buffer[None], hx=state)[1]
            outputs.append((state if isinstance(state, torch.Tensor) else state[0]).reshape(5, 4))
    recording.save(tmp_path / "rollout")
    network, feed = opened(tmp_path / "rollout")
    assert torch.equal(feed.x, x) and torch.equal(feed.resets, resets)
    assert feed.stored is None and feed.valid is None
    assert_close(replay(network, feed), torch.stack(outputs, 1))
    assert is_recording(recording) and is_recording(tmp_path / "rollout") and input_width(recording) == 3


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:rnncheck.capture. (most steps|all)", "ignore:LSTM with projections")
@pytest.mark.parametrize("seed", range(60))
def test_any_mix_of_calls_replays_what_the_model_output(replay, seed):
    draw = random.Random(seed)
    options = {name: draw.random() < 0.5 for name in ("bias", "batch_first", "bidirectional")}
    rnn = draw.choice([nn.GRU, nn.LSTM, RELU, PROJECTED])(2, 3, draw.randint(1, 3), **options)
    finals, inputs, outputs = {1: [], 2: [], 4: []}, [], []
    with rnncheck.capture(rnn) as recording:
        for _ in range(draw.randint(1, 12)):
            batch, steps = draw.choice(list(finals)), draw.choice([1, 1, 2, 5])
            x, lengths = torch.randn(batch, steps, 2), torch.full((batch,), steps)
            state = draw.choice([None, random_state(rnn, batch), *finals[batch][-3:]])
            if state is not None and draw.random() < 0.5:
                state = each(state, (torch.rand(batch, 1) < 0.6).mul)
            if draw.random() < 0.3:
                lengths = torch.randint(1, steps + 1, (batch,))
                y, final = rnn(pack_padded_sequence(x, lengths, True, enforce_sorted=False), state)
                y = pad_packed_sequence(y, True, total_length=steps)[0]
            elif batch == 1 and draw.random() < 0.5:
                y, final = rnn(x[0], None if state is None else each(state, lambda part: part[:, 0]))
                y, final = y[None], each(final, lambda part: part[:, None])
            else:
                y, final = rnn(x if rnn.batch_first else x.transpose(0, 1), state)
                y = y if rnn.batch_first else y.transpose(0, 1)
            finals[batch].append(final)
            real = torch.arange(steps) < lengths[:, None]
            inputs.append(x[real])
            outputs.append(y[real])
    network, feed = opened(recording)
    valid = torch.ones(feed.batch, feed.steps, dtype=torch.bool) if feed.valid is None else feed.valid
    # Each step is known by its input, wherever the recording has put it.
    theirs, ours = torch.cat(inputs)[:, 0].argsort(), feed.x[valid][:, 0].argsort()
    assert torch.equal(feed.x[valid][ours], torch.cat(inputs)[theirs])
    assert_close(replay(network, feed)[valid][ours], torch.cat(outputs)[theirs])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_rnnchecks_own_modules_with_their_resets(replay, seed):
    draw = random.Random(seed)
    options = {name: draw.random() < 0.5 for name in ("batch_first", "bidirectional")}
    rnn = draw.choice([rnncheck.nn.GRU, rnncheck.nn.LSTM])(2, 3, 2, **options)
    state, outputs = random_state(rnn, 5), []

    def laid_out(tensor):
        return tensor if rnn.batch_first else tensor.transpose(0, 1)

    with rnncheck.capture(rnn) as recording:
        for steps in (5, 1, 4):
            x, resets = laid_out(torch.randn(5, steps, 2)), laid_out(torch.rand(5, steps) < 0.3)
            y, state = rnn(x=x, hx=state, resets=resets)
            outputs.append(laid_out(y))
    network, feed = opened(recording)
    assert_close(replay(network, feed), torch.cat(outputs, 1))
    assert (feed.stored is not None) == rnn.bidirectional


def test_interleaved_rollouts_stay_whole():
    cell, x, states = nn.GRUCell(3, 4), torch.randn(2, 5, 10, 3), [None, None]
    with rnncheck.capture(cell) as recording:
        for t in range(10):
            states = [cell(x[player, :, t], states[player]) for player in range(2)]
    feed = opened(recording)[1]
    assert torch.equal(feed.x, torch.cat(list(x), 1))
    assert feed.resets.any(0).nonzero().tolist() == [[10]]


def test_a_state_that_is_altered_between_steps_is_replayed_and_reported(replay):
    cell, state, outputs = nn.GRUCell(3, 4), torch.zeros(2, 4), []
    with pytest.warns(UserWarning, match="will not see error build up"), rnncheck.capture(cell) as recording:
        for x in torch.randn(10, 2, 3):
            state = cell(x, state / 2)
            outputs.append(state)
    assert_close(replay(*opened(recording)), torch.stack(outputs, 1))


@pytest.mark.parametrize("state", [None, torch.zeros(2, 4)])
def test_a_loop_that_forgets_its_state_is_reported(state):
    cell = nn.GRUCell(3, 4)
    with pytest.warns(UserWarning, match="all 10 calls .* start from zeros"), rnncheck.capture(cell):
        for x in torch.randn(10, 2, 3):
            cell(x, state)


@pytest.mark.filterwarnings("error:rnncheck.capture")
def test_whole_sequences_from_zeros_are_not_reported():
    rnn = nn.GRU(3, 4)
    with rnncheck.capture(rnn) as recording:
        for x in torch.randn(10, 20, 2, 3):
            rnn(x)
    assert opened(recording)[1].steps == 200


@pytest.mark.parametrize("bidirectional", [False, True])
def test_a_packed_call_has_lengths(bidirectional):
    rnn, lengths = nn.GRU(3, 4, bidirectional=bidirectional), torch.tensor([2, 5, 3])
    with rnncheck.capture(rnn) as recording:
        rnn(pack_padded_sequence(torch.randn(5, 3, 3), lengths, enforce_sorted=False))
    assert torch.equal(opened(recording)[1].lengths, lengths)


def test_a_recording_keeps_what_the_weights_do_not_show(tmp_path):
    model = nn.ModuleDict(
        {
            "relu": nn.RNNCell(3, 4, nonlinearity="relu"),
            "own": rnncheck.nn.GRU(3, 4, 2, dropout=0.1, precision="bf16"),
        }
    )
    with rnncheck.capture(model) as recording:
        for rnn in model.values():
            rnn(torch.randn(2, 3))
    recording.save(path := tmp_path / "r.npz")
    relu, own = (load_network(path, name) for name in model)
    assert (relu.recurrence.name, relu.mode, relu.notes) == ("rnn-relu", None, ())
    assert own.mode == "bf16" and "dropout" in own.notes[0]
    np.savez(path, **{**np.load(path), "traits/own": np.frombuffer(b'{"cell": 1', np.uint8)})
    with pytest.raises(InputError, match="recording is damaged"):
        load_network(path, "own")


def test_autocast_is_no_reset():
    cell, state, x = nn.GRUCell(3, 4), None, torch.randn(2, 6, 3).bfloat16()
    with torch.autocast("cpu"), rnncheck.capture(cell) as recording:
        for t in range(6):
            state = cell(x[:, t], state)
    network, feed = opened(recording)
    assert torch.equal(feed.x, x.float()) and feed.resets is None
    assert torch.equal(network.weights()[1], cell.weight_hh)


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(3, 5)
        self.core = nn.LSTM(5, 4, 2, batch_first=True, dropout=0.5)
        self.mean = nn.Linear(4, 2)
        self.log_std = nn.Parameter(torch.randn(2))

    def forward(self, x):
        return self.mean(self.core(self.encoder(x))[0])


def test_training_is_unchanged_and_only_the_first_weights_are_recorded(replay):
    def train(policy):
        torch.manual_seed(1)
        for x in torch.randn(3, 2, 6, 3):
            policy.zero_grad()
            policy(x).square().sum().backward()
            for parameter in (*policy.core.parameters(), *policy.mean.parameters()):
                parameter.data -= 0.1 * parameter.grad
        return policy.state_dict(), torch.get_rng_state()

    untrained = Policy()
    policy = copy.deepcopy(untrained)
    warns = pytest.warns(UserWarning, match=r"2 call\(s\) of core: the weights had changed")
    with warns, rnncheck.capture(policy) as recording:
        watched = train(policy)
    assert_close(watched, train(copy.deepcopy(untrained)), rtol=0, atol=0)
    network, feed = opened(recording)
    head = load_head(recording, "mean")
    assert_close(
        replay(network, feed) @ head.weight.T + head.bias, untrained.mean(untrained.eval().core(feed.x)[0])
    )
    assert torch.equal(head.log_std, untrained.log_std)


def test_a_parametrized_weight_is_recorded_as_it_was_used(replay):
    def build():
        torch.manual_seed(1)
        return nn.utils.parametrizations.spectral_norm(nn.GRU(3, 4), "weight_hh_l0")

    rnn, twin, x = build(), build(), torch.randn(6, 2, 3)
    with rnncheck.capture(rnn) as recording:
        y = rnn(x)[0]
    twin(x)
    assert_close(rnn.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert_close(replay(*opened(recording)), y.transpose(0, 1))


def test_an_exception_keeps_the_calls_before_it_and_leaves_no_hook():
    policy, x = Policy(), torch.randn(2, 6, 3)
    with pytest.raises(RuntimeError, match="input_size"), rnncheck.capture(policy) as recording:
        policy(x)
        policy.core(x)
    policy(x)
    assert opened(recording)[1].steps == 6
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in policy.modules())


def test_copies_made_inside_the_block_record_nothing_and_need_no_rnncheck():
    rnn, x, file = nn.GRU(3, 4), torch.randn(6, 2, 3), io.BytesIO()
    with rnncheck.capture(rnn) as recording:
        y = rnn(x)[0]
        torch.save(rnn, file)
        file.seek(0)
        for twin in (copy.deepcopy(rnn), torch.load(file, weights_only=False)):
            assert torch.equal(twin(x)[0], y)
    assert opened(recording)[1].steps == 6
    pickled = zipfile.ZipFile(file).read("archive/data.pkl")
    assert not any("rnncheck" in str(argument) for _, argument, _ in pickletools.genops(pickled))


@pytest.mark.parametrize("max_bytes", [2_000, 5_000, 20_000])
@pytest.mark.parametrize("chunk", [1, 7, 400])
def test_the_cap_keeps_the_start_of_the_rollout(tmp_path, replay, max_bytes, chunk):
    model = nn.ModuleDict({"rnn": nn.LSTM(3, 4), "big": nn.Linear(100, 100), "head": nn.Linear(4, 2)})
    x, state, outputs = torch.randn(400, 5, 3), random_state(model["rnn"], 5), []
    with (
        pytest.warns(UserWarning, match="max_bytes"),
        rnncheck.capture(model, max_bytes=max_bytes) as recording,
    ):
        for part in x.split(chunk):
            y, state = model["rnn"](part, state)
            outputs.append(y)
    recording.save(tmp_path / "r.npz")
    assert 0.9 * max_bytes < sum(array.nbytes for array in np.load(tmp_path / "r.npz").values()) <= max_bytes
    network, feed = opened(recording)
    assert_close(replay(network, feed), torch.cat(outputs)[: feed.steps].transpose(0, 1))
    assert torch.equal(load_head(recording, "head").weight, model["head"].weight)


def test_several_rnns_and_a_checkpoint_with_another_prefix():
    model = nn.ModuleDict({name: nn.GRU(3, 4) for name in ("actor", "critic", "unused")})
    x = torch.randn(2, 6, 1, 3)
    with rnncheck.capture(model) as recording:
        model["actor"](x[0])
        model["critic"](x[1])
    checkpoint = {"state_dict": {"module": model.state_dict()}}
    assert torch.equal(load_feed(recording, load_network(checkpoint, "critic"), None).x[0], x[1, :, 0])
    with pytest.raises(InputError, match=r"inputs for actor, critic, but none for .*unused"):
        load_feed(recording, load_network(checkpoint, "unused"), None)
    with pytest.raises(InputError, match="2 RNNs: actor, critic"):
        load_network(recording, None)


def test_compiled_code_is_recorded(replay):
    policy, x = Policy().eval(), torch.randn(2, 6, 3)
    compiled = torch.compile(policy, backend="eager")
    with rnncheck.capture(compiled) as recording:
        y = compiled(x)
    assert torch.equal(compiled(x), y)
    assert_close(policy.mean(replay(*opened(recording))), y)


def test_a_torch_func_transform_runs_and_is_reported():
    cell, x = nn.GRUCell(3, 4), torch.randn(2, 3)
    gradient = torch.func.grad(lambda x: cell(x).sum())
    with pytest.warns(UserWarning, match="torch.func"), rnncheck.capture(cell):
        watched = gradient(x)
    assert torch.equal(watched, gradient(x))


class Doubled(nn.GRU):
    def forward(self, x, hx=None):
        return super().forward(2 * x, hx)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Linear(1, 1), "no GRU or LSTM"),
        (Doubled(1, 2), "Doubled has its own forward.*as_cell"),
        ({}, "not dict"),
    ],
)
def test_what_cannot_be_recorded_is_refused_at_once(model, message):
    with pytest.raises(InputError, match=message), rnncheck.capture(model):
        pytest.fail("the block ran")


def test_an_empty_recording_is_not_saved(tmp_path):
    with rnncheck.capture(nn.GRU(1, 2)) as recording:
        pass
    with pytest.raises(InputError, match="No call was seen"):
        recording.save(tmp_path / "r.npz")
    assert not list(tmp_path.iterdir())


def test_a_version_1_recording_opens_forever(replay):
    """The sample is never regenerated. The file beside it holds what its model output at the valid steps."""
    network, feed = opened(SAMPLE, "core")
    head = load_head(SAMPLE, "mean")
    assert feed.stored is not None and feed.resets is not None and head.log_std is not None
    means = replay(network, feed)[feed.valid] @ head.weight.T + head.bias
    assert_close(means, torch.from_numpy(np.load(SAMPLE.with_name("recording_v1_means.npy"))))


def test_a_version_2_recording_opens_forever():
    """The sample is never regenerated. Its masked policy trained under autocast, from a stale state."""
    options = {"backends": "loop", "modes": "bf16", "executions": "autocast", "timing": False, "grad": False}
    report = rnncheck.compare(weights=SAMPLE.with_name("recording_v2.npz"), device="cpu", **options)
    (workload,), (row,) = report.workloads, report.rows
    assert (workload.head, workload.program.replay.cause, row.own) == ("recorded", "stale_state", True)
    assert 1e-4 < row.ratio_spread < 1e-2


def test_a_newer_recording_is_refused(tmp_path):
    np.savez(tmp_path / "r.npz", **{**np.load(SAMPLE), "rnncheck_recording": 3})
    assert is_recording(tmp_path / "r.npz")
    for read in (input_width, lambda path: load_network(path, None), lambda path: load_head(path, "mean")):
        with pytest.raises(InputError, match=r"r\.npz: .*version 3.*Upgrade rnncheck"):
            read(tmp_path / "r.npz")
