import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close

import rnncheck
from rnncheck.errors import InputError
from rnncheck.loaders.checkpoint import load_network

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

H = 6


def subclass(base, forward, **options):
    """`forward(plain, ...)` gets torch's own forward first."""

    class Custom(base):
        def forward(self, *arguments):
            return forward(super().forward, *arguments)

    return Custom(3, H, **options)


def hooked(module, after=None, before=None):
    module.register_forward_hook(after) if after else module.register_forward_pre_hook(before)
    return module


class Handwritten(nn.Module):
    """An LSTM cell under torch's names."""

    def __init__(self, order=(0, 1, 2, 3), gate=torch.sigmoid, cell=lambda c: c):
        super().__init__()
        self.order, self.gate, self.cell = order, gate, cell
        self.weights = nn.ParameterDict(dict(nn.LSTMCell(3, H).named_parameters()))

    def forward(self, x, state):
        w = self.weights
        gates = (x @ w.weight_ih.T + w.bias_ih + state[0] @ w.weight_hh.T + w.bias_hh).chunk(4, 1)
        i, f, g, o = (gates[index] for index in self.order)
        c = self.cell(self.gate(f) * state[1] + self.gate(i) * g.tanh())
        h = self.gate(o) * c.tanh()
        return h, (h, c)


class WithLengths(nn.GRU):
    def forward(self, x, lengths, hx=None):
        y, final = super().forward(pack_padded_sequence(x, lengths), hx)
        return *pad_packed_sequence(y), final


class Around(nn.Module):
    def __init__(self, rnn, forward):
        super().__init__()
        self.rnn, self.norm, self.run = rnn, nn.LayerNorm(H), forward

    def forward(self, *arguments):
        return self.run(self, *arguments)


def normed_at_every_step(self, x):
    h = None
    for now in x.unbind(1):
        h = self.norm(self.rnn(now, h))
    return h[:, :, None]


def policy(self, x, h):
    h = self.rnn(x.tanh(), h)
    return self.norm(h), h


def with_own_forward():
    cell = nn.GRUCell(3, H)
    cell.forward = lambda x, h: h
    return cell


TORCHS = {
    "deep": lambda: nn.LSTM(3, H, 3, bidirectional=True, proj_size=2),
    "float64": lambda: nn.GRU(3, H, bias=False, batch_first=True).double(),
    "ours": lambda: rnncheck.nn.LSTM(3, H, 2, bidirectional=True),
    "a forward that passes through": lambda: subclass(nn.LSTM, lambda plain, x, h: plain(x, h)),
    "outputs alone": lambda: subclass(nn.GRU, lambda plain, x: plain(x)[0], num_layers=2),
    "the other layout": lambda: subclass(nn.GRU, lambda plain, x, h: plain(x.transpose(0, 1), h)[1]),
    "kept out of autocast": lambda: subclass(nn.GRUCell, lambda plain, x, h: plain(x.float(), h.float())),
    "lengths": lambda: WithLengths(3, H),
    "a hook that only looks": lambda: hooked(nn.GRU(3, H), lambda *_: None),
    "handwritten": Handwritten,
    "orthogonal": lambda: parametrizations.orthogonal(nn.GRUCell(3, H), "weight_hh"),
    "weight norm in bf16": lambda: parametrizations.weight_norm(nn.GRU(3, H), "weight_hh_l0").bfloat16(),
    "old weight norm": lambda: nn.utils.weight_norm(nn.LSTMCell(3, H), "weight_hh"),
    "pruned": lambda: prune.random_unstructured(nn.LSTM(3, H), "weight_ih_l0", 0.5),
    "scripted": lambda: torch.jit.script(nn.LSTM(3, H)),
    "traced": lambda: torch.jit.trace(nn.Sequential(nn.GRUCell(3, H)), torch.ones(2, 3)),
    "in a policy": lambda: Around(nn.GRUCell(3, H), policy),
    "under a norm": lambda: Around(nn.GRU(3, H), lambda self, x, h: self.norm(self.rnn(x, h)[0])),
    "as a decoder": lambda: Around(nn.GRU(3, H), lambda self, x, code: self.rnn(x, self.norm(code))[0]),
}
OTHERS = {
    "layer norm": lambda: subclass(nn.GRUCell, lambda plain, x, h: functional.layer_norm(plain(x, h), [H])),
    "a slight leak": lambda: subclass(nn.GRUCell, lambda plain, x, h: 0.99999 * plain(x, h)),
    "a state in bf16": lambda: subclass(nn.GRUCell, lambda plain, x, h: plain(x, h).bfloat16().float()),
    "scaled inputs": lambda: subclass(nn.LSTM, lambda plain, x, h=None: plain(2 * x, h)),
    "a call that cannot be guessed": lambda: subclass(nn.GRU, lambda plain, x, h, a, b: plain(x, h)),
    "a hook on the output": lambda: hooked(nn.RNNCell(3, H), lambda _, __, h: h / 2),
    "a hook that swaps h and c": lambda: hooked(nn.LSTMCell(3, H), lambda _, __, state: state[::-1]),
    "a hook on the input": lambda: hooked(nn.GRU(3, H), before=lambda _, given: (-given[0], *given[1:])),
    "a replaced forward": with_own_forward,
    "gate order": lambda: Handwritten(order=(0, 2, 1, 3)),
    "hard sigmoid": lambda: Handwritten(gate=functional.hardsigmoid),
    "a clipped cell": lambda: Handwritten(cell=lambda c: c.clamp(-50, 50)),
    "a wrapper that norms the state": lambda: Around(nn.GRUCell(3, H), lambda s, x, h: s.norm(s.rnn(x, h))),
    "a wrapper that decays it": lambda: Around(nn.GRUCell(3, H), lambda s, x, h: s.rnn(x, 0.9 * h)),
    "a wrapper that loops": lambda: Around(nn.GRUCell(3, H), normed_at_every_step),
}


@pytest.mark.parametrize("kind", TORCHS)
def test_modules_that_compute_torchs_equations(kind):
    network = load_network(TORCHS[kind]())
    assert network.recurrence.hidden == H and network.notes == ()


@pytest.mark.parametrize("kind", OTHERS)
@pytest.mark.parametrize("place", [lambda rnn: rnn, lambda rnn: nn.ModuleDict({"core": rnn})])
def test_modules_that_do_not(kind, place):
    with pytest.raises(InputError, match=r"cannot be audited.*rnncheck\.as_cell"):
        load_network(place(OTHERS[kind]()))


def test_an_rnn_that_is_named_is_audited_without_its_wrapper():
    network = load_network(OTHERS["a wrapper that norms the state"](), "rnn")
    assert "changes the RNN's state between steps" in network.notes[0]


@pytest.mark.parametrize("kind", [nn.RNN, nn.RNNCell])
@pytest.mark.parametrize(("nonlinearity", "cell"), [("tanh", "rnn"), ("relu", "rnn-relu")])
def test_a_live_elman_rnn_shows_its_nonlinearity(kind, nonlinearity, cell):
    network = load_network(kind(3, H, nonlinearity=nonlinearity))
    assert (network.recurrence.name, network.notes) == (cell, ())


@pytest.mark.parametrize(
    ("build", "mode"),
    [
        (lambda: rnncheck.nn.GRU(3, H, precision="bf16"), "bf16"),
        (lambda: nn.Sequential(rnncheck.nn.LSTM(3, H, precision="fast")), "fast"),
        (lambda: rnncheck.nn.GRU(3, H), None),
        (lambda: nn.LSTM(3, H).half(), "fp16"),
        (lambda: nn.GRUCell(3, H).bfloat16(), "bf16"),
        (lambda: nn.LSTM(3, H).half().state_dict(), None),
    ],
)
def test_a_modules_own_precision(build, mode):
    assert load_network(build()).mode == mode


class DroppedInputs(nn.GRU):
    def forward(self, x, hx=None):
        return super().forward(functional.dropout(x, 0.5, self.training), hx)


@pytest.mark.parametrize("build", [lambda: nn.GRU(3, H, 2, dropout=0.1).eval(), lambda: DroppedInputs(3, H)])
def test_dropout_is_off_and_said_to_be(build):
    (note,) = load_network(build()).notes
    assert "dropout" in note and "off" in note


class Restless(nn.GRUCell):
    calls = 0

    def forward(self, x, h=None):
        self.calls += 1
        self.bias_hh.data += 0 * (random.random() + np.random.rand() + torch.rand(1))
        return super().forward(x, h)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_module_and_generators_are_left_alone(mode):
    def generators():
        return random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist()

    model = Around(Restless(3, H), policy)
    weights, before = copy.deepcopy(model.state_dict()), generators()
    with mode():
        load_network(model)
    assert generators() == before and torch.get_default_dtype() == torch.float32
    assert model.rnn.calls == 0 and model.rnn.training and not model.rnn._forward_hooks
    assert_close(model.state_dict(), weights, rtol=0, atol=0)
