"""The chunked form in plain torch: matrix products within a chunk of steps, and a loop over the chunks.

These layers train and prefill in this form. Gates, sums and the state are never narrower than fp32.
"""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from rnncheck.backends import parallel_scan
from rnncheck.backends.emulation import ArithmeticModel, predicted
from rnncheck.backends.protocol import Implementation, Request, Unsupported, substitution, with_one_mode
from rnncheck.cells.episodes import by_sequence
from rnncheck.cells.inputs import LayerInputs, State, Tensors
from rnncheck.cells.matrix import MatrixState
from rnncheck.cells.min_gru import MinGru
from rnncheck.cells.protocol import Bilinear, Layer, Products
from rnncheck.cells.stack import run_stack
from rnncheck.formats.matmul import Product
from rnncheck.formats.modes import UNCOMPILED

CHUNK = 64
_NEAR = 16
"""Kernels score steps within a block of this size apart from the rest, where decays differ by key."""

SCORES, NEAR_SCORES, SOLVED_KEYS, SOLVED_VALUES = "scores", "near scores", "solved keys", "solved values"
RECALL, WRITE, READ, MIX = "recall", "write", "read", "mix"


def product_names(recurrence: MatrixState) -> tuple[str, ...]:
    near = (NEAR_SCORES,) if recurrence.rule.decays_by_key else ()
    delta = (SOLVED_KEYS, SOLVED_VALUES, RECALL) if recurrence.rule.delta else ()
    return (WRITE, *delta, SCORES, *near, READ, MIX)


@dataclass(frozen=True)
class _Chunks:
    """Tensors here are [B, heads, chunks, steps in a chunk, features]."""

    recurrence: MatrixState
    products: Products

    def times(self, name: str, left: Tensor, right: Tensor) -> Tensor:
        return self.products.apply(name, torch.matmul, left, right).to(left.dtype)

    def scores(self, rows: Tensor, keys: Tensor, decayed: Tensor) -> Tensor:
        """Σ rows[i] · keys[j] · exp(decayed[i] - decayed[j]) where j ≤ i, and zero elsewhere."""
        if self.recurrence.rule.decays_by_key:
            return self._scores_by_key(rows, keys, decayed)
        size = rows.shape[-2]
        later = torch.ones(size, size, dtype=torch.bool, device=rows.device).triu(1)
        return self.times(SCORES, rows, keys.mT) * (decayed - decayed.mT).masked_fill(later, -torch.inf).exp()

    def _scores_by_key(self, rows: Tensor, keys: Tensor, decayed: Tensor) -> Tensor:
        """Blocks on the diagonal are joined in pairs until one is left.

        The decay from one block to the next is split where they meet, so no exponent is ever positive.
        """
        blocks = (rows * keys).sum(-1)[..., None, None]
        while blocks.shape[-3] > 1:
            size = blocks.shape[-1]
            (_, late_rows), (early_keys, _), (early, late) = (
                values.unflatten(-2, (-1, 2, size)).unbind(-3) for values in (rows, keys, decayed)
            )
            meeting = late[..., :1, :]
            across = self.times(
                NEAR_SCORES if size < _NEAR else SCORES,
                late_rows * (late - meeting).exp(),
                (early_keys * (meeting - early).exp()).mT,
            )
            first, second = blocks.unflatten(-3, (-1, 2)).unbind(-3)
            blocks = torch.cat([pad(first, (0, size)), torch.cat([across, second], -1)], -2)
        return blocks.squeeze(-3)

    def solved(self, k: Tensor, v: Tensor, beta: Tensor, decayed: Tensor) -> tuple[Tensor, Tensor]:
        """Keys and values such that a chunk's delta writes are `values - keys @ state` at its first state."""
        overlaps = beta * self.scores(k, k, decayed)
        identity = torch.eye(k.shape[-2], dtype=k.dtype, device=k.device)
        inverse = torch.linalg.solve_triangular(overlaps, identity, upper=False, unitriangular=True)
        keys = self.times(SOLVED_KEYS, inverse, beta * k * decayed.exp())
        return keys, self.times(SOLVED_VALUES, inverse, beta * v)

    def run(self, inputs: Tensors, state: Tensor) -> tuple[Tensor, Tensor]:
        rule, steps, narrow = self.recurrence.rule, inputs["v"].shape[1], inputs["v"].dtype
        size = min(CHUNK, 1 << (steps - 1).bit_length())

        def in_chunks(values: Tensor) -> Tensor:
            by_head = values.to(state.dtype).transpose(1, 2)
            return pad(by_head, (0, 0, 0, -steps % size)).unflatten(2, (-1, size))

        q, k, v = (in_chunks(inputs[name]) for name in "qkv")
        decayed = in_chunks(self.recurrence.log_decays(inputs)).cumsum(-2)
        at_end = decayed[..., -1:, :]
        to_end, kept = (at_end - decayed).exp(), at_end.exp().mT
        recalling: tuple[Tensor, ...] = ()
        if rule.delta:
            keys, values = self.solved(k, v, in_chunks(inputs["beta"].unsqueeze(-1)), decayed)
            recalling, v = keys.unbind(2), values.to(narrow).to(state.dtype)

        # A head's one decay is applied outside the products that take q and k, as kernels apply it.
        states, writes = [], []
        chunks = zip(k.unbind(2), v.unbind(2), to_end.unbind(2), kept.unbind(2), strict=True)
        for number, (key, written, fading, keep) in enumerate(chunks):
            if recalling:
                written = written - self.times(RECALL, recalling[number], state)
            states.append(state)
            writes.append(written)
            key, written = (key * fading, written) if rule.decays_by_key else (key, written * fading)
            state = keep * state + self.times(WRITE, key.mT, written)

        if rule.decays_by_key:
            y = self.times(READ, q * decayed.exp(), torch.stack(states, 2))
        else:
            y = self.times(READ, q, torch.stack(states, 2)) * decayed.exp()
        y = y + self.times(MIX, self.scores(q, k, decayed), torch.stack(writes, 2))
        return y.flatten(2, 3)[:, :, :steps].transpose(1, 2).to(narrow), state


def chunked(layer: Layer, feed: LayerInputs, products: Products) -> tuple[Tensor, State]:
    """Each episode starts a chunk of its own, as in a kernel that takes packed sequences."""
    assert isinstance(layer.recurrence, MatrixState)
    return by_sequence(_Chunks(layer.recurrence, products).run, feed.inputs, feed)


@dataclass(frozen=True)
class _InDtype(Products):
    dtype: torch.dtype

    def apply(self, name: str, function: Bilinear, data: Tensor, weight: Tensor) -> Tensor:
        return function(data.to(self.dtype), weight.to(self.dtype))


def implement(request: Request) -> Implementation:
    mode, recurrence = request.mode, request.recurrence
    if isinstance(recurrence, MinGru):
        return parallel_scan.in_chunks(request, CHUNK)
    if not isinstance(recurrence, MatrixState):
        raise Unsupported("only a linear recurrence can be taken in chunks")
    request.need_execution(UNCOMPILED, "the chunked form is audited eagerly")
    request.need_hardware(mode.library)
    arithmetic = dict.fromkeys(product_names(recurrence), mode.library)
    if mode.allows_tf32 and not request.on_gpu:
        model = ArithmeticModel.of(dict.fromkeys(arithmetic, Product.all_in(mode.library)))
        found = predicted(request, model, arithmetic, form=chunked)
    else:
        found = Implementation(
            partial(run_stack, partial(chunked, products=_InDtype(request.dtype))),
            arithmetic,
            request.dtype,
            mode.allows_tf32,
            substitution(mode),
            form=chunked,
            same_as=("chunk", mode.library),
        )
    return with_one_mode(replace(found, chunk=CHUNK), request)
