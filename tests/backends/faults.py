"""Users' backends, one right and the others each with a planted fault."""

import torch
from torch.nn.functional import linear

from rnncheck.cells.inputs import from_torch, to_torch


def right(rnn, x, state, resets, mode):
    outputs, state = [], from_torch(state)
    for t in range(x.shape[1]):
        y, state = rnn(x[:, t : t + 1], to_torch(tuple(s * ~resets[None, :, t, None] for s in state)))
        state = from_torch(state)
        outputs.append(y)
    return torch.cat(outputs, 1), to_torch(state)


def lstm(*, gates=(0, 1, 2, 3), data=None, weights=None, carry=None, product=linear):
    """A one-layer LSTM, with hooks on its recurrent operands and on the state that it carries."""
    data, weights, carry = (hook or (lambda t: t) for hook in (data, weights, carry))

    def backend(rnn, x, state, resets, mode):
        w_ih, w_hh, b_ih, b_hh = rnn.all_weights[0]
        (h, c), outputs = (part[0] for part in state), []
        for t in range(x.shape[1]):
            h, c = (part * ~resets[:, t, None] for part in (h, c))
            parts = (linear(x[:, t], w_ih, b_ih) + product(data(h), weights(w_hh)) + b_hh).chunk(4, -1)
            i, f, g, o = (parts[index] for index in gates)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            outputs.append(o.sigmoid() * c.tanh())
            h, c = carry(outputs[-1]), carry(c)
        return torch.stack(outputs, 1), (h[None], c[None])

    return backend


def cut(bits, nearest=False):
    """Keeps `bits` of the mantissa, and lets gradients through."""

    def hook(t):
        raw = t.detach().view(torch.int32) + (1 << (22 - bits) if nearest else 0)
        return (raw & -(1 << (23 - bits))).view(torch.float32) + (t - t.detach())

    return hook


def coarse_backward(h, w):
    coarse = linear(cut(10)(h), cut(10)(w))
    return linear(h, w).detach() + (coarse - coarse.detach())


dropped_carry = lstm(carry=torch.zeros_like)
swapped_gates = lstm(gates=(1, 0, 2, 3))
wrong_gradient = lstm(carry=torch.detach)
truncating = lstm(data=cut(10), weights=cut(10))
rounding = lstm(data=cut(10, True), weights=cut(10, True))


def late_reset(rnn, x, state, resets, mode):
    return right(rnn, x, state, torch.cat([torch.zeros_like(resets[:, :1]), resets[:, :-1]], 1), mode)


def ignores_initial_state(rnn, x, state, resets, mode):
    return right(rnn, x, to_torch(tuple(map(torch.zeros_like, from_torch(state)))), resets, mode)


def stale_final_state(rnn, x, state, resets, mode):
    return right(rnn, x, state, resets, mode)[0], state


def vandal(rnn, x, state, resets, mode):
    result = right(rnn, x.clone(), state, resets.clone(), mode)
    for tensor in (x, *from_torch(state), *rnn.parameters()):
        tensor.data.fill_(7)
    resets.fill_(True)
    torch.backends.cuda.matmul.allow_tf32 = True
    return result


def in_two_halves(rnn, x, state, resets, mode):
    halves = zip(x.chunk(2), zip(*(s.chunk(2, 1) for s in state), strict=True), resets.chunk(2), strict=True)
    outputs, finals = zip(*(right(rnn, *half, mode) for half in halves), strict=True)
    return torch.cat(outputs), tuple(torch.cat(parts, 1) for parts in zip(*finals, strict=True))


def plain_scan(rnn, x, state, resets, mode):
    """A GRU on torch's scan, with nothing done about torch 2.11's lost gradients."""
    from torch._higher_order_ops.scan import scan_op

    def step(h, x, reset, *weights):
        h = torch.where(reset, 0.0, h)
        (xr, xz, xn), (hr, hz, hn) = (linear(v, *weights[i::2]).chunk(3, -1) for i, v in enumerate((x, h)))
        h = torch.lerp((xn + (xr + hr).sigmoid() * hn).tanh(), h, (xz + hz).sigmoid())
        return [h, h.clone()]

    steps = [x.transpose(0, 1).contiguous(), resets.T[..., None].contiguous()]
    h, y = scan_op(step, [state[0].clone()], steps, tuple(rnn.all_weights[0]))
    return y.transpose(0, 1), h[None]


def every_16_steps(change):
    """Right for 16 steps at a time, with `change` applied to the state in between."""

    def backend(rnn, x, state, resets, mode):
        outputs = []
        for part, marks in zip(x.split(16, 1), resets.split(16, 1), strict=True):
            y, state = right(rnn, part, tuple(map(change, state)) if outputs else state, marks, mode)
            outputs.append(y)
        return torch.cat(outputs, 1), state

    return backend


def ignores_resets(rnn, x, state, resets, mode):
    return rnn(x, state)


def nan_from_a_state(rnn, x, state, resets, mode):
    y, final = right(rnn, x, state, resets, mode)
    return y * (float("nan") if state[0].any() else 1), final
