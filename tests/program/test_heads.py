"""The recorded head against the program's own, and named layers that are not the whole head."""

import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Bernoulli, Beta, Categorical, MultivariateNormal, Normal, kl_divergence

import rnncheck
from rnncheck.loaders.head import load_head
from tests.policies import QUICK

ENVS, STEPS = 4, 12


def masked_in_place(logits, allowed):
    logits[~allowed] = -torch.inf
    return logits


HEADS = {
    "three layers and a Gaussian": lambda p, y, x: [Normal(p.mlp(y), p.log_std.exp())],
    "a width from the state": lambda p, y, x: [
        Normal(p.mlp(y).tanh(), (nn.functional.softplus(p.last(y)) ** 2 + 1e-6).sqrt())
    ],
    "the observation too": lambda p, y, x: [Categorical(logits=p.wide(torch.cat([y, x], -1)))],
    "a mask": lambda p, y, x: [Categorical(logits=p.mlp(y).masked_fill(x[:, :4] > x[:, :1], -1e8))],
    "a mask in place": lambda p, y, x: [Categorical(logits=masked_in_place(p.mlp(y), x[:, :4] <= x[:, :1]))],
    "probabilities": lambda p, y, x: [Categorical(probs=(p.last(p.norm(y) + y) / 0.5).softmax(-1))],
    "two choices": lambda p, y, x: [
        Categorical(logits=part) for part in p.wide(torch.cat([x, y], 1)).split([2, 3], 1)
    ],
    "buttons": lambda p, y, x: [Bernoulli(logits=p.last(y.relu()))],
    "a Beta": lambda p, y, x: [Beta(*(1 + p.mlp(y).exp()).chunk(2, -1))],
    "correlated": lambda p, y, x: [MultivariateNormal(p.last(y), torch.eye(4, dtype=y.dtype) + 0.5)],
}


class Policy(nn.Module):
    def __init__(self, cell=nn.GRU, layers=1):
        super().__init__()
        self.rnn = cell(5, 8) if "Cell" in cell.__name__ else cell(5, 8, layers)
        self.mlp = nn.Sequential(nn.Linear(8, 8), nn.ELU(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4))
        self.last, self.wide, self.norm = nn.Linear(8, 4), nn.Linear(13, 5), nn.LayerNorm(8)
        self.log_std, self.critic = nn.Parameter(-torch.rand(4)), nn.Linear(8, 1)
        self.x = torch.randn(STEPS, ENVS, 5)

    def record(self, head, read=lambda y, state: y[0], mode=torch.no_grad):
        self.outputs, state = [], None
        with rnncheck.capture(self) as recording, mode():
            for x in self.x:
                if isinstance(self.rnn, nn.RNNCellBase):
                    y = (state := self.rnn(x, state))[0]
                else:
                    y, state = self.rnn(x[None], state)
                    y = read(y, state)
                self.outputs.append(y.clone())
                self.critic(y)
                for distribution in head(self, y, x):
                    distribution.log_prob(distribution.sample())
        return recording

    def kl_by_hand(self, head):
        self.double()
        steps = zip((y.double() for y in self.outputs), self.x.double(), strict=True)
        pairs = (zip(head(self, y, x), head(self, SHRINK * y, x), strict=True) for y, x in steps)
        return sum(kl_divergence(*pair).sum().item() for each in pairs for pair in each) / (ENVS * STEPS)


SHRINK = 1 - 2**-8


def shrunk(rnn, x, state, resets, mode):
    y, state = rnn(x, state)
    return SHRINK * y, state


@pytest.fixture
def audit(monkeypatch):
    monkeypatch.setattr("rnncheck.audit.policy.NEGLIGIBLE", 1.0)  # The split into bias has its own tests.
    return lambda weights, **options: rnncheck.compare(
        weights=weights, **QUICK | {"backends": shrunk, "modes": "bf16"} | options
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", HEADS)
def test_the_figure_is_that_of_the_programs_own_head(audit, tmp_path, name):
    policy = Policy()
    policy.record(HEADS[name]).save(tmp_path / "r.npz")
    report = audit(tmp_path / "r.npz")
    assert report.workloads[0].head == "recorded"
    assert report.rows[0].policy_kl == pytest.approx(policy.kl_by_hand(HEADS[name]), rel=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cell", "layers", "read"),
    [
        (nn.GRU, 1, lambda y, h: h.squeeze(0)),
        (nn.LSTM, 2, lambda y, state: state[0][-1]),
        (nn.LSTMCell, 1, None),
        (rnncheck.nn.LSTMCell, 1, None),
    ],
)
def test_a_head_that_reads_the_state(audit, cell, layers, read):
    policy, head = Policy(cell, layers), HEADS["three layers and a Gaussian"]
    row = audit(policy.record(head, read, torch.inference_mode)).rows[0]
    assert row.policy_kl == pytest.approx(policy.kl_by_hand(head), rel=2e-3)


def test_only_the_choice_that_is_drawn_from_counts(audit):
    def with_a_spare(p, y, x):
        Categorical(logits=p.mlp(y)).entropy()
        return HEADS["a mask"](p, y, x)

    policy = Policy()
    row = audit(policy.record(with_a_spare)).rows[0]
    assert row.policy_kl == pytest.approx(policy.kl_by_hand(HEADS["a mask"]), rel=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("head", "read", "reason"),
    [
        (lambda p, y, x: [Normal(nn.functional.dropout(y), 1.0)], None, "dropout"),
        (lambda p, y, x: [Normal(y + torch.from_numpy(y.numpy() ** 2), 1.0)], None, "outside torch"),
        (lambda p, y, x: [Normal(y, 1.0), Categorical(logits=p.last(y))], None, "several kinds"),
        (lambda p, y, x: [Normal(y, 1.0)], lambda y, state: y[0] + state[1][0], "cell state"),
    ],
)
def test_a_head_that_cannot_be_replayed_gives_a_reason_and_no_figure(audit, head, read, reason):
    recording = Policy(nn.LSTM).record(head, *filter(None, [read]))
    report = audit(recording, backends="loop,torch-cpu", modes="ieee")
    assert all(row.policy_kl is None for row in report.rows)
    assert report.verdict[0].kind == "own_setting" and reason in report.verdict[0].text


def test_following_the_head_changes_no_bit_and_leaves_no_mode():
    def outcome(policy):
        return torch.stack(policy.outputs), torch.get_rng_state()

    torch.manual_seed(1)
    policy = Policy()
    with torch.device("cpu"):
        policy.record(HEADS["a mask in place"])
    watched = outcome(policy)
    torch.manual_seed(1)
    policy, state = Policy(), None
    policy.outputs = []
    for x in policy.x:
        y, state = policy.rnn(x[None], state)
        policy.outputs.append(y[0])
        HEADS["a mask in place"](policy, y[0], x)[0].sample()
    assert all(map(torch.equal, watched, outcome(policy)))
    assert torch._C._len_torch_function_stack() == 0


def test_attention_keeps_its_fast_path_and_so_its_bits():
    model = nn.ModuleList([nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), nn.GRUCell(8, 4)]).eval()
    x = torch.randn(3, 5, 8)
    with torch.no_grad():
        plain = model[0](x)
        with rnncheck.capture(model):
            model[1](plain[:, 0])
            assert torch.equal(model[0](x), plain)


def test_a_greedy_evaluation_beforehand_does_not_lose_the_head(audit):
    model, x = nn.GRUCell(3, 4), torch.randn(12, 2, 3)
    with rnncheck.capture(model) as recording, torch.no_grad():
        for now in x:
            model(now).argmax(-1)
        state = None
        for now in x:
            Categorical(logits=(state := model(now, state))).sample()
    assert audit(recording, backends="loop").rows[0].policy_kl > 0


def test_a_layer_of_the_recorded_head_gives_the_true_figure(audit):
    policy, head = Policy(), HEADS["three layers and a Gaussian"]
    row = audit(policy.record(head), head="mlp.4").rows[0]
    assert row.policy_kl == pytest.approx(policy.kl_by_hand(head), rel=2e-3)


def test_a_layer_after_an_activation_is_refused_once_that_has_been_seen(audit):
    model = nn.ModuleDict({"rnn": nn.GRU(5, 8), "pi": nn.Linear(8, 3), "vf": nn.Linear(8, 1)})
    with rnncheck.capture(model) as recording:
        y = model.rnn(torch.randn(6, 2, 5))[0]
        model.pi(y.relu()), model.vf(y.flatten(0, 1))
    assert load_head(recording, "vf", "rnn").name == "vf"
    with pytest.raises(rnncheck.InputError, match="other operations between"):
        audit(recording, head="pi")


@pytest.mark.parametrize(
    ("layers", "head", "refusal"),
    [
        ({"mlp": nn.Sequential(nn.Linear(8, 8), nn.ELU(), nn.Linear(8, 3))}, "mlp.2", "only one of"),
        ({"mlp": nn.Sequential(nn.Linear(8, 6), nn.ELU(), nn.Linear(6, 3))}, "mlp.0", "only one of"),
        ({"mlp": nn.Sequential(nn.Tanh(), nn.Linear(8, 3))}, "mlp.1", "only one of"),
        ({"fc": nn.Linear(8, 8), "pi": nn.Linear(8, 3)}, "pi", "fc may lie between"),
        ({"a": nn.Linear(8, 7), "b": nn.Linear(7, 8), "pi": nn.Linear(8, 3)}, "pi", "b may lie between"),
        ({"ln": nn.LayerNorm(8), "pi": nn.Linear(8, 3)}, "pi", "ln may lie between"),
        ({"fc": nn.Linear(8, 6), "pi": nn.Linear(6, 3)}, "fc", "pi may follow"),
        ({"pi": nn.Linear(8, 4), "critic": nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1))}, "pi", None),
        ({"pi": nn.Sequential(nn.Linear(8, 4), nn.Softmax(-1))}, "pi.0", None),
    ],
)
def test_a_checkpoints_layer_must_be_the_whole_head(layers, head, refusal):
    encoder = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 8))
    weights = nn.ModuleDict({"encoder": encoder, "rnn": nn.GRU(8, 8), **layers}).state_dict()
    if refusal is None:
        assert load_head(weights, head).name == head
    else:
        with pytest.raises(rnncheck.InputError, match=f"{refusal}.*rnncheck run"):
            load_head(weights, head)


def tempered(y):
    return Categorical(logits=3 * y)


def test_a_head_by_the_name_of_its_function(audit):
    policy = Policy()
    report = audit(policy.record(HEADS["a mask"]), head=f"{__name__}:tempered")
    assert report.workloads[0].head.endswith(":tempered")
    assert report.rows[0].policy_kl == pytest.approx(
        policy.kl_by_hand(lambda p, y, x: [tempered(y)]), rel=1e-2
    )


@pytest.mark.parametrize("function", ["torch.load", "torch.from_file", "torch.Tensor.apply_", "os.system"])
def test_a_recording_calls_only_tensor_operations(audit, tmp_path, function):
    Policy().record(HEADS["buttons"]).save(path := tmp_path / "r.npz")
    arrays = dict(np.load(path))
    shape, nodes, actions = json.loads(arrays["heads/rnn/graph"].tobytes())
    nodes[0][0] = function
    arrays["heads/rnn/graph"] = np.frombuffer(json.dumps([shape, nodes, actions]).encode(), np.uint8)
    np.savez(path, **arrays)
    with pytest.raises(rnncheck.InputError, match="damaged"):
        audit(path)


def test_new_weights_with_an_old_recording_get_a_note(audit):
    policy = Policy()
    recording = policy.record(HEADS["buttons"])
    same = audit(policy.rnn.state_dict(), inputs=recording)
    assert same.workloads[0].notes == [] and same.rows[0].policy_kl > 0
    newer = audit(Policy().rnn.state_dict(), inputs=recording)
    assert "not the weights" in newer.workloads[0].notes[0] and newer.rows[0].policy_kl is None
    assert "not the weights" in " ".join(str(newer).split())
