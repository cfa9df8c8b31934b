"""A user's backend for every linear cell, in three forms, with a place to change every part of it.

Each cell is taken as heads that hold a matrix:   S = exp(g) S + b (aᵀS) + k uᵀ;   y = Sᵀq,
where u is v, or beta (v - Sᵀk) in the delta rules, and only RWKV-7 has a and b.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, logsigmoid, pad

from benchmarks.mutations.kernel import MODE_BITS, Place, rounded, same

MATRIX = ["mamba2", "gla", "gated-delta", "kda", "rwkv7"]
DELTA = ["gated-delta", "kda"]
ADDITIVE = ["mamba2", "gla", "mamba1", "min-gru"]
"""The cells whose step only decays the state and adds to it."""
LINEAR = [*MATRIX, "mamba1", "min-gru"]

Inputs = dict[str, Tensor]


def in_mode(value: Tensor, at: Place) -> Tensor:
    """`value` as a product's operand."""
    return rounded(value, at.bits)


def _stored(value: Tensor, at: Place) -> Tensor:
    """`value` as a tensor between kernels."""
    return value.bfloat16().to(value.dtype) if at.bits == MODE_BITS["bf16"] else value


def decay_then_write(state: Tensor, keep: Tensor, now: Inputs) -> tuple[Tensor, Tensor]:
    """The right step: the state that the output reads, and the next one."""
    key, value, decayed = now["k"][..., None], now["v"], keep * state
    if "beta" in now:
        value = now["beta"][..., None] * (value - (decayed * key).sum(-2))
    if "a" in now:
        decayed = decayed + now["b"][..., None] * (state * now["a"][..., None]).sum(-2, keepdim=True)
    state = decayed + key * value[..., None, :]
    return state, state


def _pair_decays(later: Tensor, earlier: Tensor, mask: Tensor) -> Tensor:
    """exp(later[t] - earlier[s]) where `mask`, and else 0, as [B, heads, t, s, keys]."""
    gaps = later[..., :, None, :] - earlier[..., None, :, :]
    return gaps.masked_fill(~mask[..., None], -torch.inf).exp()


@dataclass(frozen=True)
class LinearKernel:
    """Unchanged it is a right fused kernel: fp32 inside, and in bf16 with bf16 inputs and outputs.

    Each hook gets a value and the `Place`, and returns what is used instead.
    """

    chunk: int | None = None
    """The steps in a chunk, or None for one step at a time."""
    scan: bool = False
    """Whether it is an associative scan, which only the `ADDITIVE` cells have."""
    decode: "LinearKernel | None" = None
    """The kernel for calls of one step, if that is another one."""
    dtype: torch.dtype = torch.float32
    stored: Callable[..., Tensor] = _stored
    operand: Callable[..., Tensor] = in_mode
    inputs: Callable[..., Inputs] = same
    """The hook on q, k, v, g and the rest, each [B, T, heads, ...]."""
    decay: Callable[[Tensor], Tensor] = torch.exp
    step: Callable[..., tuple[Tensor, Tensor]] = decay_then_write
    flags: Callable[..., Tensor] = same
    reset: Callable[..., Tensor] = lambda state, flag, at: state * ~flag
    initial: Callable[..., Tensor] = same
    """The hook on the state [B, heads, K, V], as are `carry` and `final`."""
    carry: Callable[..., Tensor] = same
    """The hook after each step or chunk but the last. Its `Place` has that step."""
    chunk_decay: Callable[[Tensor], Tensor] = lambda g: g.sum(2)
    """The log decay over a whole chunk, from its gates [B, heads, steps, keys]."""
    outputs: Callable[..., Tensor] = same
    """The hook on the outputs [B, T, heads, V]."""
    final: Callable[..., Tensor] = same

    def _as_heads(self, module: Any, x: Any, at: Place) -> Inputs:
        if isinstance(x, Tensor):  # minGRU: each unit is a head of one value.
            data, weight = (self.operand(each, at).to(self.dtype) for each in (x, module.weight_ih_l0))
            gates = self.stored(linear(data, weight, module.bias_ih_l0.to(self.dtype)), at)
            update, candidate = gates[..., None].chunk(2, -2)
            positive = torch.where(candidate >= 0, candidate + 0.5, candidate.sigmoid())
            ones = torch.ones_like(update)
            return {"q": ones, "k": ones, "v": update.sigmoid() * positive, "g": logsigmoid(-update)}
        x = {name: values.to(self.dtype) for name, values in x.items()}
        x = {name: v if name in ("g", "beta", "dt") else self.stored(v, at) for name, v in x.items()}
        if "dt" in x:  # Mamba: each channel is a head of one value.
            dt = x["dt"][..., None]
            q, k = (x[name][:, :, None].expand(-1, -1, dt.shape[2], -1) for name in "CB")
            return {"q": q, "k": k, "v": dt * x["x"][..., None], "g": dt * module.A_l0}
        return x | {"g": x["g"].reshape(*x["g"].shape[:3], -1)}

    def _by_step(self, x: Inputs, state: Tensor, flags: Tensor, at: Place) -> tuple[Tensor, Tensor]:
        x = x | {"g": self.decay(x["g"])[..., None]}
        steps, has_reset, read = flags.shape[1], flags.any(0).tolist(), []
        for step, values in enumerate(zip(*(each.unbind(1) for each in x.values()), strict=True)):
            now, place = dict(zip(x, values, strict=True)), Place(at.bits, step=step)
            if has_reset[step]:
                state = self.reset(state, flags[:, step, None, None, None], place)
            seen, state = self.step(state, now["g"], now)
            read.append(seen)
            state = self.carry(state, place) if step + 1 < steps else state
        return (torch.stack(read, 1) * x["q"][..., None]).sum(-2), state

    def _by_scan(self, x: Inputs, state: Tensor, flags: Tensor, at: Place) -> tuple[Tensor, Tensor]:
        keep = self.decay(x["g"])[..., None] * ~flags[..., None, None, None]
        add, reach = x["k"][..., None] * x["v"][..., None, :], 1
        while reach < flags.shape[1]:
            before = (0, 0, 0, 0, 0, 0, reach, -reach)
            keep, add, reach = keep * pad(keep, before, value=1), add + keep * pad(add, before), 2 * reach
        states = keep * state[:, None] + add
        return (states * x["q"][..., None]).sum(-2), states[:, -1]

    def _one_chunk(self, x: Inputs, state: Tensor, flags: Tensor, at: Place) -> tuple[Tensor, Tensor]:
        """`x` are [B, heads, steps, ...]."""

        def times(left: Tensor, right: Tensor) -> Tensor:
            return self.operand(left, at) @ self.operand(right, at)

        def scores(left: Tensor, right: Tensor, decays: Tensor) -> Tensor:
            if decays.shape[-1] == 1:
                return times(left, right.mT) * decays[..., 0]
            return (self.operand(left, at)[..., None, :] * decays * self.operand(right, at)[:, :, None]).sum(
                -1
            )

        def solved(lower: Tensor, right: Tensor) -> Tensor:
            return torch.linalg.solve_triangular(lower, right, upper=False, unitriangular=True)

        q, k, v = (x[name] for name in "qkv")
        episode, sums = flags.cumsum(1)[:, None], x["g"].cumsum(2)
        together = (episode[..., None] == episode[..., None, :]).tril()
        decays, goes_on = _pair_decays(sums, sums, together), (episode == 0)[..., None]
        from_start, to_end = sums.exp() * goes_on, decays[:, :, -1]
        if "beta" in x:
            beta = x["beta"][..., None]
            v = solved(beta * scores(k, k, decays), beta * (v - times(k * from_start, state)))
        writes = [(k, v)]
        if "a" in x:  # It reads the state from before its own step's decay.
            before = pad(sums, (0, 0, 1, -1))
            earlier = _pair_decays(before, sums, together.tril(-1))
            known = times(x["a"] * before.exp() * goes_on, state) + times(scores(x["a"], k, earlier), v)
            writes.append((x["b"], solved(-scores(x["a"], x["b"], earlier), known)))
        y = times(q * from_start, state) + sum(times(scores(q, key, decays), u) for key, u in writes)
        kept = (self.chunk_decay(x["g"]).exp() * goes_on[:, :, -1])[..., None] * state
        return y, kept + sum(times((key * to_end).mT, u) for key, u in writes)

    def _by_chunk(self, x: Inputs, state: Tensor, flags: Tensor, at: Place) -> tuple[Tensor, Tensor]:
        assert self.chunk is not None
        outputs = []
        for start in range(0, flags.shape[1], self.chunk):
            steps = slice(start, start + self.chunk)
            state = self.carry(state, Place(at.bits, step=start - 1)) if start else state
            part = {name: values[:, steps].transpose(1, 2) for name, values in x.items()}
            y, state = self._one_chunk(part, state, flags[:, steps], at)
            outputs.append(y)
        return torch.cat(outputs, 2).transpose(1, 2), state

    def __call__(
        self, module: Any, x: Any, state: Tensor, resets: Tensor, mode: str
    ) -> tuple[Tensor, Tensor]:
        if self.decode and resets.shape[1] == 1:
            return self.decode(module, x, state, resets, mode)
        at, end = Place(MODE_BITS[mode]), Place(MODE_BITS[mode], step=resets.shape[1])
        inputs = self.inputs(self._as_heads(module, x, at), at)
        matrices = state.to(self.dtype).reshape(len(state), *inputs["k"].shape[2:], -1)
        form = self._by_scan if self.scan else self._by_chunk if self.chunk else self._by_step
        y, final = form(inputs, self.initial(matrices, at), self.flags(resets, at), at)
        y = self.outputs(y, at).float()
        is_16_bit = mode == "bf16" and self.stored is _stored
        y = y if isinstance(x, dict) and "q" in x else y.flatten(2)
        return y.bfloat16() if is_16_bit else y, self.final(final, end).float().reshape(state.shape)
