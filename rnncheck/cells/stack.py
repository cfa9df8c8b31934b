"""Step loops: from a cell's step to a whole rollout, with resets, directions and layers."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from rnncheck.cells.inputs import LayerInputs, State, Stored, Tensors, along
from rnncheck.cells.network import Network
from rnncheck.cells.protocol import PLAIN, Form, Layer, Products

Rollout = Callable[[Network, LayerInputs], tuple[Tensor, State]]
"""Runs a network on a feed: the outputs [B, T, ...] of every step, and the final state."""

Step = Callable[[Tensors, State], tuple[Tensor, State]]


def restart(state: State, reset: Tensor, stored: State | None) -> State:
    """`state` with the rows that `reset` marks replaced by `stored`, or by zeros.

    `reset` matches the first axes of the state's parts.
    """
    if stored:
        return tuple(torch.where(along(reset, old), new, old) for new, old in zip(stored, state, strict=True))
    return tuple(torch.where(along(reset, part), _zero(part), part) for part in state)


def _zero(like: Tensor) -> float | bool:
    # Of no wider a kind than `like`, which would otherwise be promoted.
    return 0.0 if like.is_floating_point() else False


class Outputs:
    """The steps' outputs, stacked a group at a time.

    Small tensors that outlive large states would keep glibc from using the states' memory again.
    """

    _GROUP = 128

    def __init__(self) -> None:
        self._groups: list[Tensor] = []
        self._latest: list[Tensor] = []

    def append(self, y: Tensor) -> None:
        if len(self._latest) == self._GROUP:
            self._groups.append(torch.stack(self._latest, 1))
            self._latest = []
        self._latest.append(y)

    def stacked(self) -> Tensor:
        """[B, T, ...]"""
        last = torch.stack(self._latest, 1)
        return torch.cat([*self._groups, last], 1) if self._groups else last


def unroll(
    step: Step, inputs: Tensors, feed: LayerInputs, *, look_ahead: bool = False
) -> tuple[Tensor, State]:
    """Apply `step` along the time axis of `inputs`, from the state and with the resets of `feed`.

    `look_ahead` masks only the steps at which some row resets. That is quicker, and cannot be traced.
    """
    # unbind, not indexing: the backward of T slices would fill T whole tensors.
    steps = zip(*(values.unbind(1) for values in inputs.values()), strict=True)
    marks = None if feed.resets is None else feed.resets.unsqueeze(-1).unbind(1)
    masked = feed.resets.any(0).tolist() if look_ahead and feed.resets is not None else None
    state = tuple(part[0] for part in feed.state)
    outputs = Outputs()
    for t, now in enumerate(steps):
        if marks is not None and (masked is None or masked[t]):
            stored = None if feed.stored is None else tuple(part[0] for part in feed.stored.at(t))
            state = restart_rows(state, marks[t], stored)
        y, state = step(dict(zip(inputs, now, strict=True)), state)
        outputs.append(y)
    return outputs.stacked(), tuple(part[None] for part in state)


def restart_rows(state: State, reset: Tensor, stored: State | None) -> State:
    """`restart` for `reset` [B, 1], which fits the usual [B, H] with no further operation."""
    return restart(state, reset if all(part.ndim > 1 for part in state) else reset[:, 0], stored)


def loop(
    layer: Layer, feed: LayerInputs, products: Products = PLAIN, *, look_ahead: bool = False
) -> tuple[Tensor, State]:
    """The plainest `Form`: whatever needs no state for all steps at once, and then a Python loop."""
    recurrence, params = layer.recurrence, layer.params
    prepared = recurrence.prepare(params, feed.inputs, products)
    return unroll(
        lambda now, state: recurrence.step(params, now, state, products),
        prepared,
        feed,
        look_ahead=look_ahead,
    )


def _reversed(feed: LayerInputs) -> LayerInputs:
    """The feed of a pass from the last step to the first, which meets each boundary from its other side."""

    def boundaries(marks: Tensor) -> Tensor:
        return torch.cat([torch.zeros_like(marks[:, :1]), marks[:, 1:].flip(1)], 1)

    return LayerInputs(
        {name: values.flip(1) for name, values in feed.inputs.items()},
        feed.state,
        None if feed.resets is None else boundaries(feed.resets),
        None if feed.stored is None else Stored(feed.stored.states, boundaries(feed.stored.index)),
    )


def _side_by_side(y: Tensor, other: Tensor) -> Tensor:
    """Joined along the last axis. Outputs that are time-major in memory stay so, which saves two copies."""
    if y.stride(0) >= y.stride(1):
        return torch.cat([y, other], -1)
    return torch.cat([y.transpose(0, 1), other.transpose(0, 1)], -1).transpose(0, 1)


def run_stack(form: Form, network: Network, feed: LayerInputs, dropout: float = 0.0) -> tuple[Tensor, State]:
    return run_layers(form, network.layers, network.bidirectional, feed, dropout)


def run_layers(
    form: Form, layers: Sequence[Layer], bidirectional: bool, feed: LayerInputs, dropout: float = 0.0
) -> tuple[Tensor, State]:
    """Run every layer and direction in `form`.

    A reset at t is a boundary between steps t-1 and t. Either direction replaces its state on crossing it,
    so nothing passes from one episode into another.
    """
    if len(layers) == 1:
        return form(layers[0], feed)
    finals = []
    for first in range(0, len(layers), 2 if bidirectional else 1):
        y, final = form(layers[first], feed.layer(first))
        finals.append(final)
        if bidirectional:
            backwards, final = form(layers[first + 1], _reversed(feed.layer(first + 1)))
            finals.append(final)
            y = _side_by_side(y, backwards.flip(1))
        if dropout and len(finals) < len(layers):
            y = torch.nn.functional.dropout(y, dropout)
        feed = LayerInputs({"x": y}, feed.state, feed.resets, feed.stored)
    return y, tuple(torch.cat(parts) for parts in zip(*finals, strict=True))


def in_calls(
    rollout: Rollout, network: Network, feed: LayerInputs, cuts: Iterable[int]
) -> tuple[Tensor, State]:
    """Run a network of one direction in several calls, which start at `cuts`, with the state carried."""
    outputs, state = [], feed.state
    for start, stop in pairwise(sorted({0, *cuts, feed.steps})):
        y, final = rollout(network, replace(feed.window(start, stop), state=state))
        state = tuple(part.to(given.dtype) for part, given in zip(final, feed.state, strict=True))
        outputs.append(y)
    return torch.cat(outputs, 1), final


def between_resets(call: Rollout, network: Network, feed: LayerInputs) -> tuple[Tensor, State]:
    """End a call wherever any row has a reset, and start the next from the state that this leaves."""
    if feed.resets is None or not feed.resets.any():
        return call(network, feed)
    if network.bidirectional:  # A state can be carried from call to call in one direction only.
        return run_stack(lambda layer, part: between_resets(call, Network((layer,)), part), network, feed)

    def restarted(network: Network, part: LayerInputs) -> tuple[Tensor, State]:
        assert part.resets is not None
        state = restart(part.state, part.resets[None, :, 0], part.stored.at(0) if part.stored else None)
        return call(network, LayerInputs(part.inputs, tuple(each.contiguous() for each in state)))

    return in_calls(restarted, network, feed, feed.resets.any(0).nonzero()[:, 0].tolist())


_STATE_BYTES_TO_KEEP = 64 << 20


class _Recomputed(torch.autograd.Function):
    """A checkpoint that, unlike torch's, records no graph in forward.

    The graph's small nodes would lie between the freed states, and keep glibc from using that memory again.
    """

    @staticmethod
    def forward(ctx: Any, function: Callable[..., State], *operands: Tensor) -> State:
        ctx.function = function
        ctx.save_for_backward(*operands)
        return function(*operands)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[1:]
        operands = [
            x.detach().requires_grad_(need) for x, need in zip(ctx.saved_tensors, needed, strict=True)
        ]
        with torch.enable_grad():
            pairs = [
                pair for pair in zip(ctx.function(*operands), grads, strict=True) if pair[0].requires_grad
            ]
        results, directions = zip(*pairs, strict=True)
        leaves = [x for x in operands if x.requires_grad]
        found = iter(torch.autograd.grad(results, leaves, directions, allow_unused=True))
        return None, *(next(found) if need else None for need in needed)


def _flat_loop(layer: Layer, marks: LayerInputs, products: Products, *operands: Tensor) -> State:
    """`operands` are the parameters, the inputs and the state. `marks` has the resets."""
    remaining = iter(operands)
    params, inputs = ({name: next(remaining) for name in names} for names in (layer.params, marks.inputs))
    feed = replace(marks, inputs=inputs, state=tuple(remaining))
    y, final = loop(Layer(layer.recurrence, params), feed, products)
    return y, *final


def checkpointed_loop(layer: Layer, feed: LayerInputs, products: Products = PLAIN) -> tuple[Tensor, State]:
    """`loop`, which keeps about 2√T states for backward and computes the others again."""
    is_small = feed.steps * sum(part.nbytes for part in feed.state) < _STATE_BYTES_TO_KEEP
    if is_small or not torch.is_grad_enabled():
        return loop(layer, feed, products)
    size, outputs, state = math.isqrt(feed.steps), [], feed.state
    # split, not slices: the backward of each slice would fill a whole tensor.
    pieces = zip(*(values.split(size, 1) for values in feed.inputs.values()), strict=True)
    for start, inputs in zip(range(0, feed.steps, size), pieces, strict=True):
        run = partial(_flat_loop, layer, feed.window(start, start + size), products)
        y, *final = _Recomputed.apply(run, *layer.params.values(), *inputs, *state)
        outputs.append(y)
        state = tuple(final)
    return torch.cat(outputs, 1), state
