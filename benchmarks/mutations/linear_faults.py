"""Backends for the linear cells that are each wrong in one way."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from benchmarks.mutations.hooks import (
    Hook,
    always,
    earlier,
    gradient,
    in_bf16,
    later,
    where,
    zero,
    zero_at,
    zero_from,
)
from benchmarks.mutations.kernel import rounded, straight_through, subjects
from benchmarks.mutations.linear_kernel import DELTA, MATRIX, Inputs, LinearKernel, decay_then_write

Change = Callable[[Tensor], Tensor]

FP32, HEADS = {"modes": "ieee"}, {"cells": MATRIX}
RESETS = {"reset_prob": 0.02}
OLD = {"steps": 256, "reset_prob": 0.0, "grad": False}
"""A workload whose long episode has 1,024 steps."""


def _input(name: str, change: Change, **more: Any) -> LinearKernel:
    return LinearKernel(inputs=lambda x, at: x | {name: change(x[name])}, **more)


def _in_decode(kernel: LinearKernel) -> LinearKernel:
    return LinearKernel(decode=kernel)


def _in_prefill(kernel: LinearKernel) -> LinearKernel:
    return replace(kernel, decode=LinearKernel())


def _in_one_head(axis: int, head: int, change: Change) -> Change:
    def changed(values: Tensor) -> Tensor:
        heads = list(values.unbind(axis))
        heads[head] = change(heads[head])
        return torch.stack(heads, axis)

    return changed


def _every(steps: int, change: Change) -> Hook:
    return where(lambda at: at.step % steps == steps - 1, change)


def _state_kept_in(change: Change) -> LinearKernel:
    return LinearKernel(carry=always(change), final=always(change))


def _decays_last(state: Tensor, keep: Tensor, now: Inputs) -> tuple[Tensor, Tensor]:
    state = keep * decay_then_write(state, torch.ones_like(keep), now)[1]
    return state, state


def _reads_first(state: Tensor, keep: Tensor, now: Inputs) -> tuple[Tensor, Tensor]:
    return keep * state, decay_then_write(state, keep, now)[1]


def _recalls_undecayed(state: Tensor, keep: Tensor, now: Inputs) -> tuple[Tensor, Tensor]:
    state = decay_then_write(state, torch.ones_like(keep), now)[1] + (keep - 1) * state
    return state, state


def _never_writes(state: Tensor, keep: Tensor, now: Inputs) -> tuple[Tensor, Tensor]:
    return decay_then_write(state, keep, now)[0], state


def _first_heads_gates(g: Tensor) -> Tensor:
    return torch.cat([g[:, :, :-1], g[:, :, :1]], 2)


def _decay_in_bf16(g: Tensor) -> Tensor:
    return in_bf16(g.exp())


_BY_KIND: dict[str, dict[str, tuple[Any, ...]]] = {
    "linear equations": {
        "the decay after the write": (LinearKernel(step=_decays_last),),
        "the read before the write": (LinearKernel(step=_reads_first),),
        "exp2 for exp": (LinearKernel(decay=torch.exp2),),
        "the gates a step late": (_input("g", later),),
        "q scaled twice": (_input("q", lambda q: q * q.shape[-1] ** -0.5), HEADS),
        "the delta against the undecayed state": (LinearKernel(step=_recalls_undecayed), {"cells": DELTA}),
        "beta through a second sigmoid": (_input("beta", torch.sigmoid), {"cells": DELTA}),
        "the last key feature dropped": (_input("k", zero_at(3, -1)), HEADS),
        "5% of the next step's value": (_input("v", lambda v: v + 0.05 * earlier(v)),),
    },
    "linear state and resets": {
        "prefill ignores its cached state": (_in_prefill(LinearKernel(initial=always(zero))),),
        "the state transposed": (
            LinearKernel(initial=always(lambda s: s.mT), final=always(lambda s: s.mT)),
            HEADS,
        ),
        "another row's initial state": (LinearKernel(initial=always(lambda s: s.roll(1, 0))),),
        "the final state zero after a partial chunk": (
            LinearKernel(chunk=16, final=where(lambda at: at.step > 16 and at.step % 16 > 0, zero)),
            HEADS,
        ),
        "the state dropped between chunks": (LinearKernel(chunk=64, carry=always(zero)), HEADS),
        "a chunk's last decay skipped": (
            LinearKernel(chunk=64, chunk_decay=lambda g: g[:, :, :-1].sum(2)),
            HEADS,
        ),
        "resets ignored": (LinearKernel(flags=always(torch.zeros_like)), RESETS),
        "resets a step late": (LinearKernel(flags=always(later)), RESETS),
        "a reset at a chunk's start ignored": (
            LinearKernel(chunk=64, flags=always(zero_at(1, 64))),
            HEADS | RESETS,
        ),
        "a reset as a log decay of -5": (
            LinearKernel(reset=lambda s, flag, at: torch.where(flag, s * 0.0067, s)),
            RESETS,
        ),
    },
    "linear gradients": {
        "none for the gates": (_input("g", lambda g: straight_through(0 * g, g)), {"grad": True}),
        "doubled for v": (_input("v", gradient(lambda grad: 2 * grad)), {"grad": True}),
        "the state detached between chunks": (
            LinearKernel(chunk=64, carry=always(Tensor.detach)),
            HEADS | {"grad": True},
        ),
        "negated for the initial state": (LinearKernel(initial=always(gradient(torch.neg))), {"grad": True}),
    },
    "linear age": {
        "log decays capped at -0.001": (_input("g", lambda g: g.clamp(max=-1e-3)), OLD),
        "decays through bf16": (LinearKernel(decay=_decay_in_bf16), OLD),
        "a bf16 state": (_state_kept_in(in_bf16), OLD),
        "an fp16 state": (_state_kept_in(lambda s: s.half().float()), OLD | FP32),
        "the state dropped at step 512": (LinearKernel(carry=_every(512, zero)), OLD),
        "outputs zero from step 1,000": (LinearKernel(outputs=always(zero_from(1000))), OLD),
        "not finite from step 900": (LinearKernel(carry=_every(900, lambda s: s / 0)), OLD),
    },
    "decode": {
        "ignores its cached state": (_in_decode(LinearKernel(initial=always(zero))),),
        "does not decay": (_in_decode(LinearKernel(decay=torch.ones_like)),),
        "reads before the write": (_in_decode(LinearKernel(step=_reads_first)),),
        "never stores its state": (_in_decode(LinearKernel(step=_never_writes)),),
        "ignores beta": (_in_decode(_input("beta", torch.ones_like)), {"cells": DELTA}),
        "ignores resets": (_in_decode(LinearKernel(flags=always(torch.zeros_like))), RESETS),
        "keeps a bf16 state": (_in_decode(_state_kept_in(in_bf16)), FP32),
        "takes its decays through bf16": (_in_decode(LinearKernel(decay=_decay_in_bf16)), FP32),
        "caps log decays at -0.001": (_in_decode(_input("g", lambda g: g.clamp(max=-1e-3))), OLD),
    },
    "one head": {
        "has another's gates": (_input("g", _first_heads_gates),),
        "is zero": (LinearKernel(outputs=always(zero_at(2, -1))),),
        "is 1% too large": (LinearKernel(outputs=always(_in_one_head(2, -1, lambda y: 1.01 * y))), FP32),
        "ignores its cached state": (LinearKernel(initial=always(zero_at(1, 0))),),
        "loses its state every 64 steps": (LinearKernel(carry=_every(64, zero_at(1, 0))),),
        "keeps a bf16 state": (_state_kept_in(_in_one_head(1, -1, in_bf16)), FP32),
        "is wrong in decode": (_in_decode(LinearKernel(initial=always(zero_at(1, 0)))),),
        "has no gradient for v": (_input("v", gradient(zero_at(2, -1))), {"grad": True}),
    },
    "linear precision": {
        "bf16 inputs in ieee": (LinearKernel(stored=always(in_bf16)), FP32),
        "bf16 operands in ieee": (LinearKernel(chunk=64, operand=lambda x, at: rounded(x, 7)), HEADS | FP32),
        "TF32 operands in ieee": (LinearKernel(chunk=64, operand=lambda x, at: rounded(x, 10)), HEADS | FP32),
        "gates in bf16": (_input("g", in_bf16), FP32),
        "a bf16 state between chunks": (LinearKernel(chunk=64, carry=always(in_bf16)), HEADS | FP32),
    },
}

LINEAR_FAULTS = subjects(_BY_KIND)
