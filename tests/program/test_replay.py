"""Small PPO loops in the styles of public code, right and with planted faults."""

import copy
import itertools
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.distributions import Normal
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence, pad_sequence

import rnncheck
from rnncheck.loaders import recording as recorded
from rnncheck.loaders.containers import read
from tests.policies import QUICK

pytestmark = pytest.mark.filterwarnings("ignore:rnncheck.capture")

ENVS, STEPS, HIDDEN = 6, 16, 8
STYLES = ["stepwise", "padded", "padded steps", "packed", "single steps"]


@dataclass
class Loop:
    """One round of PPO, from states that an earlier round left."""

    style: str = "stepwise"
    fault: str | None = None
    observations: str = "continuous"
    normaliser: float = 0.0
    autocast: bool = False
    collects_with_gradients: bool = False
    collects_with: str = "itself"
    dropout: float = 0.0
    recomputes: bool = False
    first_state: float = 0.0

    def __post_init__(self):
        self.rnn = nn.GRU(12, HIDDEN, 2, dropout=self.dropout)
        self.encoder = nn.Linear(4, 12)
        self.collector = self.rnn if self.collects_with == "itself" else copy.deepcopy(self.rnn)
        self.model = nn.ModuleList([self.encoder, self.rnn, self.collector])
        self.obs = torch.randn(STEPS, ENVS, 4)
        if self.observations == "discrete":  # Inputs repeat, and a zero is no sign of padding.
            self.obs = (self.obs > 1).float()
        if self.observations == "two values":  # Every step has both.
            self.obs = (1.0 + torch.rand(STEPS, ENVS).argsort(1) % 2)[..., None].expand(-1, -1, 4)
        self.done = torch.rand(STEPS, ENVS) < 0.15
        self.done[0], self.done[5, :] = False, torch.arange(ENVS) % 2 == 0

    def collect(self):
        self.before, state = [], torch.randn(2, ENVS, HIDDEN).tanh()
        self.model.eval()
        with torch.set_grad_enabled(self.collects_with_gradients):
            for t in range(STEPS):
                self.before.append(
                    state := state.detach().masked_fill(self.done[t, :, None], self.first_state)
                )
                x = self.obs[t] + self.normaliser * (1 - t / (STEPS - 1))
                state = self.collector(self.encoder(x)[None], state)[1]
        self.before, self.last = torch.stack(self.before), state.detach()

    def outputs(self, envs):
        obs, done, before = self.obs[:, envs], self.done[:, envs], self.before[:, :, envs]
        if self.fault == "swapped":
            obs, done = (part.transpose(0, 1).reshape(part.shape) for part in (obs, done))
        if self.fault == "shuffled":
            obs = obs[torch.randperm(STEPS)]
        shift = {"late": 1, "early": -1}.get(self.fault, 0)
        done = done.roll(shift, 0) & (self.fault != "no reset")
        done[0] = False
        before = before * ~done[:, None, :, None] * (self.fault != "zero")
        if self.fault == "stale":
            before[0] = self.last[:, envs]
        if self.style == "single steps":
            order = torch.randperm(done.numel())
            states = before.transpose(0, 1).flatten(1, 2)[:, order]
            return self.rnn(self.encoder(obs.flatten(0, 1)[order]).float()[None], states)[0]
        if self.style == "stepwise":
            state, outputs = before[0], []
            for x, ends in zip(self.encoder(obs).float(), done, strict=True):
                y, state = self.rnn(x[None], state * ~ends[:, None])
                outputs.append(y)
            return torch.cat(outputs)
        cuts = [[0, *done[:, env].nonzero()[:, 0].tolist(), STEPS] for env in range(len(envs))]
        spans = [(env, *span) for env, each in enumerate(cuts) for span in itertools.pairwise(each)]
        episodes = [obs[start:stop, env] for env, start, stop in spans]
        state = torch.stack([before[start, :, env] for env, start, _ in spans], 1)
        if self.style == "packed":
            packed = pack_sequence([self.encoder(each).float() for each in episodes], enforce_sorted=False)
            return pad_packed_sequence(self.rnn(packed, state)[0])[0]
        mask = pad_sequence([torch.ones(len(each), dtype=torch.bool) for each in episodes])
        x = self.encoder(pad_sequence(episodes)).float()
        if self.style == "padded":
            return self.rnn(x, state)[0][mask]
        if self.style == "unmasked":
            return self.rnn(x, state)[0]
        return torch.stack([(state := self.rnn(now[None], state)[1])[-1] for now in x])[mask]

    def record(self, **options):
        with rnncheck.capture(self.model, **options) as recording:
            self.collect()
            if self.recomputes:
                with torch.no_grad():
                    self.outputs(torch.arange(ENVS))
            self.model.train()
            for _ in range(2):
                with torch.autocast("cpu", enabled=self.autocast):
                    self.outputs(torch.randperm(ENVS)[:4]).square().sum().backward()
                for weight in self.rnn.parameters():
                    weight.data -= 0.01 * weight.grad
        return recording

    def replay(self, **options):
        contents = read(self.record(**options))
        (name,) = recorded.feeds(contents)
        return recorded.program(contents, name).replay


@pytest.mark.slow
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("observations", ["continuous", "discrete"])
@pytest.mark.parametrize("autocast", [False, True])
def test_right_code_raises_no_alarm(style, observations, autocast):
    for _ in range(2):
        replay = Loop(style, observations=observations, autocast=autocast).replay()
        assert replay.result in ("same", "rounding") and replay.text is None
        assert replay.steps == 4 * STEPS
        assert 1e-4 < replay.gap < 3e-2 if autocast else replay.gap < 1e-6


CAUSES = {
    "swapped": ("swapped_axes", "batch and time"),
    "shuffled": (None, ""),
    "stale": ("stale_state", "stale"),
    "zero": ("zero_state", "zero state"),
    "late": ("reset", "one step late"),
    "early": ("reset", "one step early"),
    "no reset": ("reset", "carries it on"),
}


@pytest.mark.slow
@pytest.mark.parametrize("style", ["stepwise", "padded"])
@pytest.mark.parametrize("fault", CAUSES)
@pytest.mark.parametrize("autocast", [False, True])
def test_a_fault_is_named(style, fault, autocast):
    loop = Loop(style, fault, autocast=autocast)
    replay, (cause, words) = loop.replay(), CAUSES[fault]
    assert replay.result == "different" and replay.is_fault
    assert cause in (None, replay.cause) and words in replay.text
    if fault in ("stale", "zero"):
        assert replay.step == 0
    elif fault in ("late", "no reset"):
        assert loop.done[replay.step, replay.row]


@pytest.mark.parametrize("fault", CAUSES)
def test_a_fault_is_found_among_discrete_observations(fault):
    assert Loop(fault=fault, observations="discrete").replay().text.endswith("order of the axes.")


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("size", [1e-3, 3e-2, 0.3, 3])
def test_a_running_normaliser_is_named_and_is_no_fault(style, size):
    replay = Loop(style, normaliser=size).replay()
    assert (replay.result, replay.cause, replay.is_fault) == ("different", "inputs", False)


@pytest.mark.parametrize("fault", ["swapped", "stale", "zero"])
def test_a_normaliser_hides_no_fault(fault):
    assert Loop(fault=fault, normaliser=1e-2).replay().cause == CAUSES[fault][0]


@pytest.mark.parametrize("observations", ["continuous", "discrete"])
@pytest.mark.parametrize("fault", [None, "swapped", "stale", "no reset"])
def test_a_second_pass_without_gradients_is_not_taken_for_collection(observations, fault):
    assert Loop(fault=fault, observations=observations, recomputes=True).replay().is_fault == bool(fault)


def test_a_missed_reset_to_a_learned_state():
    assert Loop(fault="no reset", first_state=0.5).replay().cause == "reset"


def test_a_normaliser_that_moves_the_first_steps_far_hides_no_stale_state():
    assert Loop(fault="stale", normaliser=1.0).replay().cause == "stale_state"


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("observations", ["discrete", "two values"])
def test_a_normaliser_on_discrete_observations_is_no_fault(style, observations):
    replay = Loop(style, observations=observations, normaliser=0.1).replay()
    assert replay.cause == "inputs" and "not checked" in replay.text


@pytest.mark.parametrize("observations", ["continuous", "discrete"])
def test_padding_that_the_loss_covers_is_no_changed_input(observations):
    assert Loop("unmasked", observations=observations).replay().result != "different"


def test_dropout_in_the_rnn_is_a_fault():
    replay = Loop(dropout=0.2).replay()
    assert replay.is_fault and "dropout" in replay.text


@pytest.mark.parametrize("options", [{"collects_with_gradients": True}, {"collects_with": "a copy"}])
def test_the_phases_are_found_however_collection_runs(options):
    assert Loop(**options).replay().result != "different"
    assert Loop(fault="stale", **options).replay().cause == "stale_state"


def test_a_collection_that_is_cut_short_raises_no_alarm():
    whole, cut = Loop().replay(), Loop().replay(max_bytes=12_000)
    assert cut.result != "different" and 0 < cut.steps < whole.steps


def test_the_recorded_ratio_is_the_one_that_the_program_has():
    model = nn.ModuleDict({"rnn": nn.GRUCell(3, 8), "head": nn.Linear(8, 2)})
    x, means = torch.randn(10, 4, 3), []
    with rnncheck.capture(model) as recording:
        for shift in (0.0, 0.01):
            with torch.set_grad_enabled(bool(shift)):
                state = None
                policies = [Normal(model.head(state := model.rnn(now + shift, state)), 0.5) for now in x]
            means.append(torch.stack([policy.mean for policy in policies]))
        means[1].sum().backward()
    by_hand = ((means[1] - means[0]) / 0.5).square().sum(-1).mean().sqrt().item()
    replay = recorded.program(read(recording), "rnn").replay
    assert replay.cause == "inputs" and replay.ratio_spread == pytest.approx(by_hand, rel=1e-3)


def test_the_same_calls_give_the_same_bits():
    rnn, x = nn.LSTMCell(3, 4), torch.randn(8, 2, 3)
    with rnncheck.capture(rnn) as recording:
        for with_grad in (False, True):
            with torch.set_grad_enabled(with_grad):
                state = None
                for now in x:
                    state = rnn(now, state)
        state[0].sum().backward()
    replay = recorded.program(read(recording), "").replay
    assert (replay.result, replay.gap, replay.steps) == ("same", 0, 16)
    assert "began from zeros" in replay.text


@pytest.mark.parametrize("lost", [[], [2, 3]])
def test_every_row_of_a_packed_batch_of_equal_lengths_is_compared(lost):
    rnn, x, start = nn.GRU(3, 8), torch.randn(8, 4, 3), torch.randn(1, 4, 8)
    with rnncheck.capture(rnn) as recording:
        state = start
        with torch.no_grad():
            for now in x:
                _, state = rnn(now[None], state)
        start[:, lost] = 0
        y, _ = pad_packed_sequence(rnn(pack_padded_sequence(x, [8] * 4), start)[0])
        y[:4].sum().backward()
    assert recorded.program(read(recording), "").replay.cause == ("zero_state" if lost else None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_program_in_float64_is_told_that_its_row_is_fp32(dtype):
    rnn = nn.GRU(3, 4, dtype=dtype)
    with rnncheck.capture(rnn) as recording:
        rnn(torch.randn(8, 2, 3, dtype=dtype))
    (workload,) = rnncheck.compare(
        weights=recording, **QUICK | {"backends": "loop", "modes": "ieee"}
    ).workloads
    assert any("runs in float64" in note for note in workload.notes) == (dtype == torch.float64)


def test_the_audit_has_the_collection_alone_and_fails_a_fault_of_logic():
    options = QUICK | {"backends": "torch-cpu", "modes": "ieee", "max_rel_error": 1e-4}
    faulty, changed = (
        rnncheck.compare(weights=Loop(**each).record(), **options)
        for each in ({"fault": "stale"}, {"normaliser": 0.1})
    )
    for report in (faulty, changed):
        (workload,) = report.workloads
        assert (workload.batch, workload.steps, workload.replay) == (ENVS, STEPS, "different")
    (finding,) = faulty.gate.findings
    assert (faulty.gate.status, finding.metric, finding.key) == ("fail", "replay", faulty.rows[0].key)
    assert faulty.verdict[0].values["cause"] == "stale_state" and "step 0" in faulty.verdict[0].text
    assert changed.gate.status == "pass"
    assert [each.kind for each in changed.verdict[:2]] == ["own_setting", "replay"]
    assert "inputs changed" in changed.verdict[1].text
