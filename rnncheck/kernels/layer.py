"""One recurrent layer on the kernels, with the shapes and checks that callers expect."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from rnncheck.kernels import operators, plans
from rnncheck.kernels.passes import Inputs
from rnncheck.precision.modes import Mode
from rnncheck.recurrences.feed import Feed, State
from rnncheck.recurrences.gated import CELLS
from rnncheck.recurrences.protocol import Layer


def run_time_major(
    cell: str,
    x: Tensor,
    weights: Sequence[Tensor],
    state: State,
    resets: Tensor | None,
    stored: State | None,
    *,
    mode: Mode | str,
    projection: Mode | str,
    batch_invariant: bool = False,
) -> tuple[Tensor, State]:
    """One layer in one direction on the kernels, for fp32 tensors.

    x is [T, B, I], `resets` [B, T] and `stored` [B, T, H]. The state may be [B, H] or [1, B, H], and comes
    back as it came.

    `mode.kernel` is the arithmetic of the recurrent product, forward and backward. `projection.library`
    is that of the input product and of the gradients of x and the weights, whatever torch's flags say.
    A name in place of a mode resolves each time that a pass runs, in compiled code too.
    With `batch_invariant`, a row's results have the same bits in any batch, and in calls of any length.
    Tests choose the launch plan with `plans.forced_plan`.
    """
    _check(cell, x, weights, state, resets, stored)
    hidden = weights[1].shape[1]
    if extra := plans.padded_hidden(hidden) - hidden:
        weights = [_with_more_units(w, hidden, extra) for w in weights]
        weights[1] = pad(weights[1], (0, extra))
        state = tuple(pad(part, (0, extra)) for part in state)
        stored = tuple(pad(part, (0, extra)) for part in stored or ())
    b_ih, b_hh = weights[2:] or (None, None)
    inputs = Inputs(
        x,
        weights[0],
        weights[1],
        b_ih,
        b_hh,
        state[0],
        state[1] if len(state) > 1 else None,
        torch.stack([part.transpose(0, 1) for part in stored]) if stored else None,
    )
    y, final = operators.apply(inputs, resets, mode, projection, batch_invariant)
    if extra:
        y = y[..., :hidden]
        final = tuple(part[..., :hidden].clone(memory_format=torch.contiguous_format) for part in final)
    return y, final


def run_layer(cell: str, x: Tensor, *arguments: Any, **options: Any) -> tuple[Tensor, State]:
    """`run_time_major`, with the batch first in x and in the outputs."""
    y, final = run_time_major(cell, x.transpose(0, 1), *arguments, **options)
    return y.transpose(0, 1), final


def kernel_form(
    layer: Layer, feed: Feed, *, mode: Mode | str, projection: Mode | str, batch_invariant: bool = False
) -> tuple[Tensor, State]:
    """`run_layer` as a `Form`."""
    stored = tuple(part[:, :, 0] for part in feed.stored.of_all_steps()) if feed.stored else None
    arguments = feed.x, tuple(layer.params.values()), feed.state, feed.resets, stored
    return run_layer(
        layer.recurrence.name, *arguments, mode=mode, projection=projection, batch_invariant=batch_invariant
    )


def _with_more_units(weight: Tensor, hidden: int, extra: int) -> Tensor:
    """Add units that nothing reads. They copy the last one: zeros times an infinite input are NaN."""
    gates = weight.unflatten(0, (-1, hidden))
    return torch.cat([gates, *[gates[:, -1:].detach()] * extra], 1).flatten(0, 1)


def _check(
    cell: str, x: Tensor, weights: Sequence[Tensor], state: State, resets: Tensor | None, stored: State | None
) -> None:
    """The kernels trust their arguments, so a wrong one must stop here."""
    (steps, batch, inputs), device = x.shape, x.device
    hidden, parts = weights[1].shape[1], len(CELLS[cell].state_names)
    width = len(CELLS[cell].gates) * hidden
    if steps == 0 or len(state) != parts or (stored and len(stored) != parts):
        raise ValueError(f"a {cell} layer needs at least one step, and a state of {parts} part(s)")

    def expect(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> None:
        if tensor.shape != shape or tensor.dtype != dtype or tensor.device != device:
            raise ValueError(
                f"{name} must be {dtype} {shape} on {device}, "
                f"but is {tensor.dtype} {tuple(tensor.shape)} on {tensor.device}"
            )

    expect("x", x, (steps, batch, inputs))
    for weight, shape in zip(weights, ((width, inputs), (width, hidden), (width,), (width,)), strict=False):
        expect("a weight", weight, shape)
    state_shape = (1, batch, hidden) if state[0].dim() == 3 else (batch, hidden)
    for part in state:
        expect("the state", part, state_shape)
    for part in stored or ():
        expect("the stored state", part, (batch, steps, hidden))
    if resets is not None:
        expect("resets", resets, (batch, steps), torch.bool)
