"""Steps as users write them. Each entry builds `(step, x, state)` in the default dtype."""

from collections import namedtuple
from functools import partial

import torch
from torch import nn
from torch.distributions import Categorical, Independent, Normal
from torch.nn import functional
from torch.nn.utils import parametrizations, prune

B, X, H = 2, 3, 4
Memory = namedtuple("Memory", "matrix count")


def plain(step, parts=1):
    state = tuple(torch.zeros(B, H) for _ in range(parts))
    return step, torch.randn(B, X), state if parts > 1 else state[0]


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.gates, self.norm = nn.Linear(X + H, 2 * H), nn.LayerNorm(2 * H)
        self.unused = nn.Linear(1, 1)
        self.leak = torch.linspace(0.5, 0.9, H)
        self.order = nn.Parameter(torch.arange(H).flip(0), requires_grad=False)

    def forward(self, x, h):
        keep, new = self.norm(self.gates(torch.cat([x, h], 1))).chunk(2, 1)
        return self.leak * keep.sigmoid() * h[:, self.order] + new.tanh()


class Policy(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.embed, self.see = nn.Embedding(5, X), nn.Conv2d(1, X, 2)
        self.core, self.out, self.head = nn.LSTM(X, H, 2, batch_first=True), nn.Linear(H, 3), head

    def forward(self, x, state):
        features = self.embed(x["token"]) + self.see(x["image"]).mean((2, 3))
        y, state = self.core(features[:, None], tuple(part.transpose(0, 1).contiguous() for part in state))
        return self.head(self.out(y[:, 0])), tuple(part.transpose(0, 1) for part in state)


def policy(head):
    x = {"token": torch.tensor([0, 4]), "image": torch.rand(B, 1, 3, 3)}
    return Policy(head), x, (torch.zeros(B, 2, H), torch.zeros(B, 2, H))


def closure():
    cell, norm = nn.GRUCell(X, H), nn.LayerNorm(H)
    return plain(lambda x, h: norm(cell(x, h)))


def loose_tensors():
    mix, weights = torch.randn(H, H, requires_grad=True), [torch.randn(X, H)]
    return plain(lambda x, h: torch.tanh(x @ weights[0] + 0.3 * (mix @ h.T).T))


def method():
    return plain(Normed().forward)


def attention(x, state):
    matrix = x["decay"][:, None, None] * state.matrix + x["k"][:, :, None] * x["v"][:, None]
    return torch.einsum("bk,bkv->bv", x["k"], matrix), Memory(matrix, state.count + 1)


def no_weights():
    x = {"k": torch.randn(B, X), "v": torch.randn(B, H), "decay": torch.tensor([0.5, 0.9])}
    return attention, x, Memory(torch.zeros(B, X, H), torch.zeros(B, dtype=torch.int64))


class Spinning(nn.Module):
    def __init__(self):
        super().__init__()
        self.turn = nn.Parameter(0.9 * torch.exp(1j * torch.randn(H)))
        self.write = nn.Parameter(torch.complex(*torch.randn(2, X, H)))

    def forward(self, x, state):
        return self.turn * state + x @ self.write


def complex_state():
    return Spinning(), torch.complex(*torch.randn(2, B, X)), torch.complex(*torch.zeros(2, B, H))


def learned_start():
    return nn.GRUCell(X, H), torch.randn(B, X), torch.randn(1, H).expand(B, H)


def scalar_state():
    return (lambda x, total: (x * total[:, None], 0.9 * total + x.sum(1))), torch.randn(B, X), torch.ones(B)


def tied():
    first, second = nn.Linear(H, H), nn.Linear(H, H)
    second.weight = first.weight
    return plain(lambda x, h: second(first(h).tanh() + functional.pad(x, (0, H - X))))


class Dreamer(nn.Module):
    """A state-space model whose state is a dict, and which samples with noise that it is given."""

    def __init__(self, hidden=16, groups=4, classes=4):
        super().__init__()
        self.core, self.prior = nn.GRUCell(X + groups * classes, hidden), nn.Linear(hidden, groups * classes)
        self.shape = groups, classes

    def forward(self, x, state):
        deter = self.core(torch.cat([x["action"], state["stoch"].flatten(1)], 1), state["deter"])
        logits = 8 * self.prior(deter).unflatten(1, self.shape)
        chosen = functional.one_hot((logits + x["noise"]).argmax(-1), self.shape[1]).to(deter.dtype)
        probs = logits.softmax(-1)
        return deter, {"stoch": chosen + probs - probs.detach(), "deter": deter}


def dreamer(**sizes):
    step = Dreamer(**sizes)
    x = {"action": torch.randn(B, X), "noise": torch.randn(B, *step.shape)}
    return step, x, {"deter": torch.zeros(B, step.core.hidden_size), "stoch": torch.zeros(B, *step.shape)}


STEPS = {
    "gru": lambda: plain(nn.GRUCell(X, H)),
    "lstm": lambda: plain(nn.LSTMCell(X, H), 2),
    "normed": lambda: plain(Normed()),
    "closure": closure,
    "method": method,
    "partial": lambda: plain(partial(lambda cell, x, h: cell(x, h), nn.RNNCell(X, H))),
    "loose-tensors": loose_tensors,
    "tied": tied,
    "no-weights": no_weights,
    "complex": complex_state,
    "learned-start": learned_start,
    "scalar-state": scalar_state,
    "weight-norm": lambda: plain(parametrizations.weight_norm(nn.GRUCell(X, H), "weight_hh")),
    "pruned": lambda: plain(prune.l1_unstructured(nn.GRUCell(X, H), "weight_hh", 0.5)),
    "categorical": lambda: policy(lambda logits: [Categorical(logits=logits)]),
    "gaussian": lambda: policy(lambda y: Independent(Normal(y, y.exp()), 1)),
    "several-outputs": lambda: policy(lambda y: {"logits": y, "action": y.argmax(1), "value": y.sum(1)}),
}
