"""A user's backend for torch's GRU and LSTM, with a place to change every part of it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

State = tuple[Tensor, ...]
MODE_BITS = {"ieee": 23, "tf32": 10, "bf16": 7}
NOISE = torch.Generator()
"""The generator of the backends that are random. Each trial seeds it."""


def same(value: Any, *_: Any) -> Any:
    return value


def straight_through(value: Tensor, changed: Tensor) -> Tensor:
    """`changed`, with the gradient of `value`."""
    return changed.detach().to(value.dtype) + (value - value.detach())


def rounded(value: Tensor, bits: int, rounding: str = "nearest") -> Tensor:
    """`value` with this many mantissa bits. Gradients pass straight through."""
    if bits >= 23:
        return value
    pattern, step = value.detach().float().contiguous().view(torch.int32), 1 << (23 - bits)
    if rounding == "stochastic":
        pattern = pattern + torch.randint(step, pattern.shape, dtype=torch.int32, generator=NOISE)
    elif rounding == "nearest":
        pattern = pattern + step // 2
    return straight_through(value, (pattern & -step).view(torch.float32))


def with_gradient(value: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    value = value.clone()
    if value.requires_grad:
        value.register_hook(lambda grad: None if grad is None else change(grad))
    return value


@dataclass(frozen=True)
class Place:
    """Where a hook is called."""

    bits: int
    """The mantissa bits of the row's mode."""
    layer: int = 0
    reverse: bool = False
    step: int = 0
    part: int = 0


def _set_operand(value: Tensor, at: Place) -> Tensor:
    return rounded(value, at.bits) if at.bits == MODE_BITS["tf32"] else value


@dataclass(frozen=True)
class Kernel:
    """Unchanged it is right: fp32, TF32 operands or bf16 throughout, as the mode says.

    Each hook gets a value and the `Place`, and returns what is used instead.
    """

    inputs: Callable[..., Tensor] = same
    weights: Callable[..., list[Tensor]] = same
    operand: Callable[..., Tensor] = _set_operand
    product: Callable[..., Tensor] = same
    flags: Callable[..., Tensor] = same
    """The resets [B, T], in the order in which the direction meets them."""
    reset: Callable[..., Tensor] = lambda part, flag, at: part * ~flag
    initial: Callable[..., Tensor] = same
    carry: Callable[..., Tensor] = same
    """Each part of the state, after a step has given its output."""
    outputs: Callable[..., Tensor] = same
    final: Callable[..., Tensor] = same
    sigmoid: Callable[[Tensor], Tensor] = torch.sigmoid
    tanh: Callable[[Tensor], Tensor] = torch.tanh
    reset_first: bool = False
    stale_final: bool = False
    wide: bool = False
    """Whether everything stays fp32 in bf16 too."""

    def _step(self, gates: Tensor, state: State, w_hh: Tensor, b_hh: Tensor, at: Place) -> State:
        def recurrent(h: Tensor) -> Tensor:
            return self.product(linear(self.operand(h, at), w_hh, b_hh), at)

        if len(state) == 2:
            write, forget, new, read = (gates + recurrent(state[0])).chunk(4, -1)
            c = self.sigmoid(forget) * state[1] + self.sigmoid(write) * self.tanh(new)
            return self.sigmoid(read) * self.tanh(c), c
        (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = (
            gates.chunk(3, -1),
            recurrent(state[0]).chunk(3, -1),
        )
        reset = self.sigmoid(x_reset + h_reset)
        new = self.tanh(
            x_new + (recurrent(reset * state[0]).chunk(3, -1)[2] if self.reset_first else reset * h_new)
        )
        return (new + self.sigmoid(x_keep + h_keep) * (state[0] - new),)

    def _direction(
        self, x: Tensor, weights: Any, state: State, resets: Tensor, at: Place
    ) -> tuple[Tensor, State]:
        def by_part(hook: Callable[..., Tensor], state: State, step: int, *more: Tensor) -> State:
            places = (Place(at.bits, at.layer, at.reverse, step, part) for part in range(len(state)))
            return (
                state
                if hook is same
                else tuple(hook(s, *more, p) for s, p in zip(state, places, strict=True))
            )

        w_ih, w_hh, b_ih, b_hh = self.weights([weight.to(x.dtype) for weight in weights], at)
        if at.reverse:
            x, resets = x.flip(1), torch.cat([torch.zeros_like(resets[:, :1]), resets[:, 1:].flip(1)], 1)
        all_gates = linear(self.operand(self.inputs(x, at), at), self.operand(w_ih, at), b_ih)
        w_hh, flags = self.operand(w_hh, at), self.flags(resets, at)
        state, outputs, has_reset = by_part(self.initial, state, 0), [], flags.any(0).tolist()
        for step, gates in enumerate(all_gates.unbind(1)):
            before = by_part(self.reset, state, step, flags[:, step, None]) if has_reset[step] else state
            after = self._step(gates, before, w_hh, b_hh, at)
            outputs.append(after[0])
            state = by_part(self.carry, after, step) if step + 1 < x.shape[1] else after
        y = self.outputs(torch.stack(outputs, 1), at)
        return y.flip(1) if at.reverse else y, by_part(
            self.final, before if self.stale_final else state, x.shape[1]
        )

    def __call__(self, rnn: Any, x: Tensor, state: Any, resets: Tensor, mode: str) -> tuple[Tensor, Any]:
        dtype = torch.bfloat16 if mode == "bf16" and not self.wide else torch.float32
        parts = [part.to(dtype) for part in (state if isinstance(state, tuple) else (state,))]
        x, finals, directions = x.to(dtype), [], 1 + rnn.bidirectional
        for layer in range(rnn.num_layers):
            outputs = []
            for index in range(layer * directions, (layer + 1) * directions):
                at = Place(MODE_BITS[mode], layer, index % directions == 1)
                y, final = self._direction(
                    x, rnn.all_weights[index], tuple(p[index] for p in parts), resets, at
                )
                outputs.append(y)
                finals.append(final)
            x = torch.cat(outputs, -1)
        stacked = tuple(map(torch.stack, zip(*finals, strict=True)))
        return x, stacked if isinstance(state, tuple) else stacked[0]


@dataclass(frozen=True)
class Subject:
    """A backend, and the options of the workload on which it is tried."""

    kind: str
    backend: Callable[..., Any]
    options: dict[str, Any]
    """Options of `rnncheck.compare`. From a list, each trial picks one value."""


def subjects(by_kind: dict[str, dict[str, tuple[Any, ...]]]) -> dict[str, Subject]:
    """The subjects by "kind: name", from a table of backends that are each perhaps followed by options."""
    return {
        f"{kind}: {name}": Subject(kind, backend, options[0] if options else {})
        for kind, table in by_kind.items()
        for name, (backend, *options) in table.items()
    }
