"""Kernels in flash-linear-attention's convention, as their authors would write them in plain torch."""

import inspect
from itertools import pairwise

import torch

from rnncheck.backends.operators import parameters_of

CHUNK = 16


def step(q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False):
    """The gated delta rule for one token. Like a server's kernel, it updates the state in place."""
    assert q.shape[1] == 1
    state = (
        torch.zeros(*v[:, 0].shape[:2], k.shape[-1], v.shape[-1]) if initial_state is None else initial_state
    )
    query, key, value = (x[:, 0, :, None].float() for x in (q, k, v))
    state *= g[:, 0, :, None, None].exp()
    state += key.mT @ (beta[:, 0, :, None, None] * (value - key @ state))
    y = (scale or k.shape[-1] ** -0.5) * query @ state
    return y.transpose(1, 2).to(v.dtype), state if output_final_state else None


def _sequence(q, k, v, g, beta, state, carry):
    outputs = []
    chunks = (x.float().transpose(1, 2).split(CHUNK, 2) for x in (q, k, v, g[..., None], beta[..., None]))
    for number, (q, k, v, g, beta) in enumerate(zip(*chunks, strict=True)):
        state, total = carry(state) if number else state, g.cumsum(2)
        decays = (total - total.mT).tril().exp().tril()
        written = beta * (v - total.exp() * k @ state)
        v = torch.linalg.solve_triangular(beta * k @ k.mT * decays, written, upper=False, unitriangular=True)
        outputs.append(total.exp() * q @ state + q @ k.mT * decays @ v)
        state = total[:, :, -1:].exp() * state + (k * (total[:, :, -1:] - total).exp()).mT @ v
    return torch.cat(outputs, 2).transpose(1, 2), state


def chunked(
    q,
    k,
    v,
    g,
    beta,
    scale=None,
    initial_state=None,
    output_final_state=False,
    cu_seqlens=None,
    carry=torch.clone,
):
    """The gated delta rule in chunks, with every option. `carry` is a place to plant a fault."""
    assert q.dtype == k.dtype == v.dtype and g.dtype == torch.float32
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    inputs = (q.float() * (scale or k.shape[-1] ** -0.5), k, v, g, beta)
    bounds = [0, q.shape[1]] if cu_seqlens is None else cu_seqlens.tolist()
    if initial_state is None:
        initial_state = torch.zeros(len(q) * (len(bounds) - 1), v.shape[2], k.shape[-1], v.shape[-1])
    results = [
        _sequence(*(x[:, start:stop] for x in inputs), state, carry)
        for (start, stop), state in zip(pairwise(bounds), initial_state.split(len(q)), strict=True)
    ]
    outputs, finals = zip(*results, strict=True)
    return torch.cat(outputs, 1).to(v.dtype), torch.cat(finals) if output_final_state else None


def altered(kernel, without=(), before=lambda given: {}, after=lambda y, final: (y, final)):
    """`kernel` with fewer parameters, with the arguments that `before` gives, or with other results."""

    def changed(**given):
        return after(*kernel(**given | before(given)))

    kept = [each for name, each in parameters_of(kernel).items() if name not in without]
    changed.__signature__ = inspect.Signature(kept)
    return changed
