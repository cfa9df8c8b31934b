"""GRU and LSTM backends that are each wrong in one way."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import dropout, hardsigmoid, hardtanh, pad, softsign

from benchmarks.mutations.hooks import (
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
from benchmarks.mutations.kernel import Kernel, Place, rounded, straight_through, subjects, with_gradient

PRECISION = "precision, against a baseline"
"""The kind of the faults that are too small for any limit but a baseline."""
FP32, FP32_STATE = {"modes": "ieee"}, {"modes": ["ieee", "tf32"]}
LSTM, GRU = {"cells": "lstm"}, {"cells": "gru"}
DEEP, BOTH_WAYS, LONG = {"layers": 2}, {"bidirectional": True}, {"steps": 300, "reset_prob": 0.0}


def _gate_order(*order: int) -> Kernel:
    return Kernel(
        weights=lambda ws, at: [w.unflatten(0, (len(order), -1))[list(order)].flatten(0, 1) for w in ws]
    )


def _weight(index: int, change: Callable[[Tensor], Tensor]) -> Kernel:
    return Kernel(weights=lambda ws, at: [change(w) if n == index else w for n, w in enumerate(ws)])


def _gate(number: int, count: int, change: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda w: torch.cat(
        [change(rows) if n == number else rows for n, rows in enumerate(w.chunk(count))]
    )


def _every(steps: int, change: Callable[[Tensor], Tensor]) -> Kernel:
    return Kernel(carry=where(lambda at: at.step % steps == steps - 1, change))


def _ignores_lengths(rnn: Any, x: Tensor, state: Any, resets: Tensor, mode: str, lengths: Any) -> Any:
    return Kernel()(rnn, x, state, resets, mode)


def _single_steps_ignore_resets(rnn: Any, x: Tensor, state: Any, resets: Tensor, mode: str) -> Any:
    return Kernel()(rnn, x, state, resets & (x.shape[1] > 1), mode)


def _after_each_chunk(steps: int, change: Callable[[Tensor], Tensor]) -> Kernel:
    """The kernel of `_every`, in which a call that ends with a chunk returns the changed state."""
    return replace(_every(steps, change), final=where(lambda at: at.step % steps == 0, change))


def _ends_a_step_late(rnn: Any, x: Tensor, state: Any, resets: Tensor, mode: str, lengths: Any) -> Any:
    return row_by_row(rnn, x, state, resets, mode, None if lengths is None else lengths + 1)


def _gradient_enters_late(rnn: Any, x: Tensor, state: Any, resets: Tensor, mode: str, lengths: Any) -> Any:
    (y, right), (_, late) = (row_by_row(rnn, x, state, resets, mode, each) for each in (lengths, None))
    return y, tuple(map(straight_through, late, right))


def row_by_row(rnn: Any, x: Tensor, state: Any, resets: Tensor, mode: str, lengths: Any = None) -> Any:
    """A right backend that takes each row in a call of its own, up to its length."""
    parts, outputs, finals = state if isinstance(state, tuple) else (state,), [], []
    for row, end in enumerate([x.shape[1]] * len(x) if lengths is None else lengths.tolist()):
        own = slice(row, row + 1)
        y, final = Kernel()(rnn, x[own, :end], tuple(p[:, own] for p in parts), resets[own, :end], mode)
        outputs.append(pad(y, (0, 0, 0, x.shape[1] - y.shape[1])))
        finals.append(final)
    return torch.cat(outputs), tuple(torch.cat(part, 1) for part in zip(*finals, strict=True))


def _not_finite_near_one(x: Tensor) -> Tensor:
    return torch.where(x.sigmoid() > 0.998, torch.nan, x.sigmoid())


def _coarser(at: Place, by: int) -> int:
    return min(at.bits, 13) - by


PADDED = {"padded": True}

_BY_KIND: dict[str, dict[str, tuple[Any, ...]]] = {
    "equations": {
        "the input and forget gates swapped": (_gate_order(1, 0, 2, 3), LSTM),
        "gates in ONNX's order": (_gate_order(0, 2, 3, 1), LSTM),
        "gates in Keras's order": (_gate_order(1, 0, 2), GRU),
        "the reset gate before the product": (Kernel(reset_first=True), GRU),
        "Keras's hard sigmoid": (Kernel(sigmoid=lambda x: (0.2 * x + 0.5).clamp(0, 1)),),
        "torch's hard sigmoid": (Kernel(sigmoid=hardsigmoid),),
        "a hard tanh": (Kernel(tanh=hardtanh),),
        "softsign for tanh": (Kernel(tanh=softsign),),
        "no input bias": (_weight(2, zero),),
        "no recurrent bias": (_weight(3, zero),),
        "1 added to the forget bias": (_weight(2, _gate(1, 4, lambda b: b + 1)), LSTM),
        "1 minus the update gate": (Kernel(weights=lambda ws, at: [*map(_gate(1, 3, torch.neg), ws)]), GRU),
        "each gate's W_hh transposed": (
            _weight(1, lambda w: w.unflatten(0, (-1, w.shape[1])).mT.flatten(0, 1)),
        ),
        "the last input feature dropped": (Kernel(inputs=always(zero_at(2, -1))),),
        "dropout left on": (Kernel(outputs=always(lambda y: dropout(y, 0.1))),),
        "outputs a step late": (Kernel(outputs=always(later)),),
        "the reverse direction not flipped back": (
            Kernel(outputs=where(lambda at: at.reverse, lambda y: y.flip(1))),
            BOTH_WAYS,
        ),
    },
    "the carried state": {
        "the initial state ignored": (Kernel(initial=always(zero)),),
        "the initial c ignored": (Kernel(initial=where(lambda at: at.part == 1, zero)), LSTM),
        "a random initial state": (Kernel(initial=always(torch.randn_like)),),
        "the initial state halved": (Kernel(initial=always(lambda s: s / 2)),),
        "another row's initial state": (Kernel(initial=always(lambda s: s.roll(1, 0))),),
        "the second layer's initial state ignored": (
            Kernel(initial=where(lambda at: at.layer == 1, zero)),
            DEEP,
        ),
        "the state dropped every 16 steps": (_every(16, zero),),
        "the state dropped every 64 steps": (_every(64, zero), LONG),
        "the state dropped every 256 steps": (_every(256, zero), LONG),
        "the same, with slow units": (_every(256, zero), LONG | {"regime": "slow"}),
        "the state dropped after every 256th step": (_after_each_chunk(256, zero), LONG),
        "the state halved every 32 steps": (_every(32, lambda s: s / 2),),
    },
    "the final state": {
        "zero": (Kernel(final=always(zero)),),
        "never written": (Kernel(final=always(torch.randn_like)),),
        "a step old": (Kernel(stale_final=True),),
        "c through tanh": (Kernel(final=where(lambda at: at.part == 1, torch.tanh)), LSTM),
        "another row's": (Kernel(final=always(lambda s: s.roll(1, 0))),),
        "zero after long calls": (Kernel(final=where(lambda at: at.step > 200, zero)), LONG),
        "zero where the length is a multiple of 32": (
            Kernel(final=where(lambda at: at.step % 32 == 0, zero)),
            {"steps": 160},
        ),
        "the reverse direction's zero": (Kernel(final=where(lambda at: at.reverse, zero)), BOTH_WAYS),
    },
    "resets": {
        "ignored": (Kernel(flags=always(torch.zeros_like)),),
        "ignored at the first step": (Kernel(flags=always(zero_at(1, 0))),),
        "ignored at the last step": (Kernel(flags=always(zero_at(1, -1))),),
        "ignored at step 32": (Kernel(flags=always(zero_at(1, 31))),),
        "ignored at step 65": (Kernel(flags=always(zero_at(1, 64))), {"steps": 80}),
        "ignored in a call of one step": (_single_steps_ignore_resets,),
        "ignored in the last row": (Kernel(flags=always(zero_at(0, -1))),),
        "the second of two in a row ignored": (Kernel(flags=always(lambda r: r & ~later(r))),),
        "only each row's first": (Kernel(flags=always(lambda r: r & (r.cumsum(1) == 1))),),
        "a step late": (Kernel(flags=always(later)),),
        "a step early": (Kernel(flags=always(earlier)),),
        "applied to every row": (Kernel(flags=always(lambda r: r.any(0).expand_as(r))),),
        "c not reset": (Kernel(reset=lambda s, r, at: s if at.part else s * ~r), LSTM),
        "h not reset": (Kernel(reset=lambda s, r, at: s * ~r if at.part else s), LSTM),
        "1% of the state leaks through": (Kernel(reset=lambda s, r, at: torch.where(r, s * 0.01, s)),),
        "ignored in the second layer": (
            Kernel(flags=where(lambda at: at.layer == 1, torch.zeros_like)),
            DEEP,
        ),
        "a step late in the reverse direction": (
            Kernel(flags=where(lambda at: at.reverse, later)),
            BOTH_WAYS,
        ),
    },
    "independence and padding": {
        "5% of the next step's input": (Kernel(inputs=always(lambda x: x + 0.05 * earlier(x))),),
        "3% of the next step's output": (Kernel(outputs=always(lambda y: y + 0.03 * earlier(y))),),
        "inputs centred over time": (Kernel(inputs=always(lambda x: x - x.mean(1, keepdim=True))),),
        "5% of the next row's state": (Kernel(carry=always(lambda s: s + 0.05 * s.roll(1, 0))),),
        "outputs centred over the batch": (Kernel(outputs=always(lambda y: y - y.mean(0))),),
        "lengths taken and ignored": (_ignores_lengths, PADDED),
        "one step of padding run": (_ends_a_step_late, PADDED),
    },
    "single places": {
        "step 200's outputs zero": (Kernel(outputs=always(zero_at(1, 199))), LONG),
        "one row of step 200 zero": (
            Kernel(outputs=always(lambda y: torch.cat([zero_at(1, 199)(y[:1]), y[1:]]))),
            LONG,
        ),
        "the last row zero": (Kernel(outputs=always(zero_at(0, -1))), {"batch": 33}),
        "the last unit zero": (Kernel(outputs=always(zero_at(2, -1))), {"hidden": 129}),
        "dead from step 5 on a chaotic workload": (
            Kernel(carry=where(lambda at: at.step >= 3, zero)),
            {"regime": "chaotic"},
        ),
    },
    "gradients": {
        "the state detached at every step": (Kernel(carry=always(Tensor.detach)),),
        "the state detached every 32 steps": (_every(32, Tensor.detach),),
        "the state detached every 256 steps": (_every(256, Tensor.detach), LONG),
        "flowing through resets": (Kernel(reset=lambda s, r, at: s - (s * r).detach()),),
        "cut in every row at one row's reset": (Kernel(reset=lambda s, r, at: s.detach() * ~r),),
        "none for W_hh": (_weight(1, Tensor.detach),),
        "none for the inputs": (Kernel(inputs=always(Tensor.detach)),),
        "doubled for a bias": (_weight(3, gradient(lambda g: 2 * g)),),
        "the inputs' a step late": (Kernel(inputs=always(gradient(later))),),
        "negated through the final state": (Kernel(final=always(gradient(torch.neg))),),
        "halved through the final c": (
            Kernel(final=where(lambda at: at.part == 1, gradient(lambda g: g / 2))),
            LSTM,
        ),
        "negated for the initial state": (Kernel(initial=always(gradient(torch.neg))),),
        "a padded row's final state's enters at the last step": (_gradient_enters_late, PADDED),
        "tanh's left out": (Kernel(tanh=lambda x: straight_through(x, x.tanh())),),
    },
    "age": {
        "the forget gate capped at 0.995": (Kernel(sigmoid=lambda x: x.sigmoid().clamp(max=0.995)), FP32),
        "gates above 0.998 not finite": (Kernel(sigmoid=_not_finite_near_one), FP32_STATE),
        "outputs zero from step 100": (Kernel(outputs=always(zero_from(100))),),
        "the state dropped at step 128": (Kernel(carry=where(lambda at: at.step == 127, zero)),),
        "c clipped to 3": (Kernel(carry=always(lambda s: s.clamp(-3, 3))), LSTM | FP32_STATE),
    },
    "precision": {
        "bf16 operands in ieee": (Kernel(operand=lambda x, at: rounded(x, 7)), FP32),
        "bf16 operands in tf32": (Kernel(operand=lambda x, at: rounded(x, 7)), {"modes": "tf32"}),
        "TF32 operands in ieee": (Kernel(operand=lambda x, at: rounded(x, 10)), FP32),
        "a bf16 state": (Kernel(carry=always(in_bf16)), FP32_STATE),
        "a bf16 final state": (Kernel(final=always(in_bf16)), FP32),
        "backward products in bf16": (Kernel(product=always(gradient(in_bf16))), FP32),
    },
    PRECISION: {
        "operands two bits coarser": (Kernel(operand=lambda x, at: rounded(x, _coarser(at, 2))),),
        "operands truncated": (Kernel(operand=lambda x, at: rounded(x, _coarser(at, 1), "truncate")),),
        "the state stored two bits coarser": (Kernel(carry=lambda s, at: rounded(s, _coarser(at, 2))),),
        "the state truncated": (Kernel(carry=lambda s, at: rounded(s, _coarser(at, 1), "truncate")),),
        "outputs shrunk by one step of the format": (
            Kernel(outputs=lambda y, at: y * (1 - 2.0 ** -_coarser(at, 0))),
        ),
        "the final state four bits coarser": (
            Kernel(final=lambda s, at: rounded(s, _coarser(at, 4), "truncate")),
        ),
        "backward products coarser": (
            Kernel(product=lambda p, at: with_gradient(p, lambda g: rounded(g, _coarser(at, 4), "truncate"))),
        ),
    },
}

FAULTS = subjects(_BY_KIND)
