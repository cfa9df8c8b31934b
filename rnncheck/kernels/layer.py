"""Recurrent layers on the kernels: their checks, and their two passes under autograd.

Whoever traces gets a torch operator for each layer and direction. Eager code goes around it, since a Python
operator's dispatch takes longer than a short rollout. Operators take modes by name, so a preset resolves
each time that one runs. They cannot return None: an empty tensor stands for it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import TransformType
from torch.autograd import forward_ad

from rnncheck.cells.gated import CELLS
from rnncheck.cells.inputs import LayerInputs, State
from rnncheck.cells.protocol import Layer
from rnncheck.formats.flags import resolve
from rnncheck.formats.modes import FLOAT_MODES, Mode, float_mode_name
from rnncheck.kernels import passes, plans
from rnncheck.kernels.passes import Inputs
from rnncheck.kernels.schedules import Settings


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
    layers: int = 1,
    directions: int = 1,
    dropout: float = 0.0,
) -> tuple[Tensor, State]:
    """A stack on the kernels, for fp32 tensors, with its weights in torch's order.

    x is [T, B, I], `resets` [B, T] and the state [layers·directions, B, H]. A lone layer of one direction
    may have a state of [B, H], may have `stored` states of [B, T, H], and may be traced.

    `mode` and `projection` are those of `Settings`, and hold whatever torch's flags say. A name in place of
    a mode resolves each time that a pass runs, in compiled code too. With `batch_invariant`, a row's results
    have the same bits in any batch, and in calls of any length.
    Tests choose the launch plan with `plans.forced_plan`.
    """
    _check(cell, x, weights, state, resets, stored, layers, directions)
    h, c = state[0], state[1] if len(state) > 1 else None
    stacked = torch.stack([part.transpose(0, 1) for part in stored]) if stored else None
    tensors = x, h, c, stacked, *weights
    save = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)
    if not torch.compiler.is_compiling():
        _refuse_other_derivatives(tensors)
    if _is_traced(x):
        if layers * directions > 1:
            raise ValueError("a stack must be traced layer by layer")
        names = (m if isinstance(m, str) else m.name for m in (mode, projection))
        resets = x.new_zeros((x.shape[1], x.shape[0]), dtype=torch.bool) if resets is None else resets
        w_ih, w_hh, b_ih, b_hh = (*weights, None, None)[:4]
        y, *final = forward(x, w_ih, w_hh, b_ih, b_hh, h, c, stacked, resets, *names, save, batch_invariant)
        return y, tuple(final[: len(state)])
    settings = Settings(*_resolved(mode, projection, x.device), batch_invariant, layers, directions, dropout)
    if not save:
        return passes.forward(Inputs(x, h, c, stacked, tuple(weights)), resets, settings, False)[:2]
    y, *final = _Eager.apply(settings, resets, *tensors)
    return y, tuple(final)


def _unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"rnncheck's kernels have no {what}. To swap back to torch's modules, call rnncheck.nn.unswap(model)."
    )


def _refuse_other_derivatives(inputs: Sequence[Tensor | None]) -> None:
    if torch._C._are_functorch_transforms_active():
        levels = torch._C._functorch.get_interpreter_stack()
        if any(level.key() in (TransformType.Grad, TransformType.Jvp) for level in levels):
            raise _unsupported("rules for the derivatives of torch.func")
    elif forward_ad._current_level >= 0 and any(
        t is not None and forward_ad.unpack_dual(t).tangent is not None for t in inputs
    ):
        raise _unsupported("forward-mode derivative")


def _resolved(mode: Mode | str, projection: Mode | str, device: torch.device) -> tuple[Mode, Mode]:
    first = _concrete(mode, device)
    return first, first if projection is mode else _concrete(projection, device)


def _concrete(mode: Mode | str, device: torch.device) -> Mode:
    if not isinstance(mode, str):
        return mode
    return FLOAT_MODES.get(mode) or FLOAT_MODES[float_mode_name(resolve(mode, device).name, "precision")]


def takes_stack(x: Tensor, hidden: int, directions: int, batch_invariant: bool) -> bool:
    """Whether a stack may be one call. If not, each layer and direction must be a call of its own."""
    # In one call, padding would lie between the directions' outputs, and regroup the next layer's sums.
    regroups = batch_invariant and directions > 1 and plans.padded_hidden(hidden) != hidden
    return not (regroups or _is_traced(x))


def _is_traced(x: Tensor) -> bool:
    return (
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def _seeds(ctx: Any, gradients: Sequence[Any], like: Tensor) -> tuple[Tensor, State]:
    """The gradients of y and of the final state, with zeros for those that autograd left out."""
    if torch.is_grad_enabled():
        raise _unsupported("double backward, so create_graph must be False")
    if any(g is not None and torch._C._functorch.is_legacy_batchedtensor(g) for g in gradients):
        raise _unsupported("batched backward, so is_grads_batched must be False")
    # The derivative of an operation such as `sgn` is a tensor of zeros that has no memory.
    dy, *d_final = [None if g is None or g._is_zerotensor() else g for g in gradients]
    y_shape, state_shape = ctx.shapes
    zeros = like.new_zeros(*state_shape) if d_final[0] is None or d_final[-1] is None else None
    return like.new_zeros(*y_shape) if dy is None else dy, tuple([zeros if g is None else g for g in d_final])  # type: ignore[misc]


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: Settings, resets: Tensor | None, *tensors: Any) -> tuple[Tensor, ...]:
        x, h, c, stored, *weights = tensors
        (x,) = passes.dense([x])  # One copy serves both passes.
        y, final, buffers = passes.forward(Inputs(x, h, c, stored, tuple(weights)), resets, settings, True)
        ctx.settings, ctx.shapes = settings, (y.shape, h.shape)
        matrices = [weight if weight.dim() == 2 else None for weight in weights]
        ctx.save_for_backward(x, resets, *matrices, *buffers)
        ctx.set_materialize_grads(False)
        return y, *final

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        x, resets, *saved = ctx.saved_tensors
        wanted = Inputs._make((*ctx.needs_input_grad[2:6], ctx.needs_input_grad[6:]))
        weights, buffers = saved[: len(wanted.weights)], saved[len(wanted.weights) :]
        found = passes.backward(*_seeds(ctx, gradients, x), x, weights, resets, buffers, ctx.settings, wanted)
        return None, None, *found[:-1], *found.weights


@torch.library.custom_op("rnncheck::layer", mutates_args=())
def forward(
    x: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None,
    b_hh: Tensor | None,
    h: Tensor,
    c: Tensor | None,
    stored: Tensor | None,
    resets: Tensor,
    mode: str,
    projection: str,
    save: bool,
    invariant: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """y, the final h and c, and the three buffers that backward needs."""
    inputs = Inputs(x, h, c, stored, (w_ih, w_hh) if b_ih is None else (w_ih, w_hh, b_ih, b_hh))
    settings = Settings(*_resolved(mode, projection, x.device), invariant)
    y, final, buffers = passes.forward(inputs, resets, settings, save)
    gates, extra, entered = buffers or (x.new_empty((0,)) for _ in range(3))
    return y, final[0], x.new_empty((0,)) if c is None else final[1], gates, extra, entered


@forward.register_fake
def _(x: Tensor, w_ih: Tensor, w_hh: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    _, _, h, c, _, _, _, _, save, *_ = rest
    (steps, batch, _), (width, hidden) = x.shape, w_hh.shape
    buffers = [
        (steps * batch, planes * plans.padded_hidden(hidden, steps)) for planes in (width // hidden, 1, 1)
    ]
    shapes = [
        (steps, batch, hidden),
        h.shape,
        (0,) if c is None else h.shape,
        *(buffers if save else [(0,)] * 3),
    ]
    return tuple(x.new_empty(shape) for shape in shapes)


@torch.library.custom_op("rnncheck::layer_backward", mutates_args=())
def backward(
    dy: Tensor, d_final: list[Tensor], saved: list[Tensor], mode: str, projection: str, wanted: list[bool]
) -> list[Tensor]:
    """The wanted gradients alone, in the order of `forward`'s arguments."""
    x, w_ih, w_hh, resets, *buffers = saved
    settings = Settings(*_resolved(mode, projection, dy.device))
    of_x, *of_weights, of_h, of_c, of_stored = wanted
    marks = Inputs(of_x, of_h, of_c, of_stored, tuple(of_weights))
    found = passes.backward(dy, tuple(d_final), x, (w_ih, w_hh, None, None), resets, buffers, settings, marks)
    return [each for each in (found.x, *found.weights, found.h, found.c, found.stored) if each is not None]


@backward.register_fake
def _(dy: Tensor, d_final: list[Tensor], saved: list[Tensor], *rest: Any) -> list[Tensor]:
    x, w_ih, w_hh = (tensor.shape for tensor in saved[:3])
    state = d_final[0].shape
    shapes = x, w_ih, w_hh, w_hh[:1], w_hh[:1], state, state, (len(d_final), *dy.shape)
    return [dy.new_empty(shape) for shape, want in zip(shapes, rest[-1], strict=True) if want]


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, w_ih, w_hh, _, _, h, c, _, resets, mode, projection, _, _ = inputs
    ctx.modes, ctx.parts, ctx.shapes = (mode, projection), 1 if c is None else 2, (output[0].shape, h.shape)
    ctx.save_for_backward(x, w_ih, w_hh, resets, *output[3:])
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[1 + ctx.parts :])


def _differentiate(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
    saved, wanted = ctx.saved_tensors, ctx.needs_input_grad
    dy, d_final = _seeds(ctx, gradients[: 1 + ctx.parts], saved[0])
    if saved[-1].dim() == 1:
        raise RuntimeError("this layer was traced without gradients, so it saved nothing for backward")
    found = iter(backward(dy, list(d_final), list(saved), *ctx.modes, list(wanted[:8])))
    return tuple(next(found) if want else None for want in wanted)


forward.register_autograd(_differentiate, setup_context=_setup)


def run_layer(cell: str, x: Tensor, *arguments: Any, **options: Any) -> tuple[Tensor, State]:
    """`run_time_major`, with the batch first in x and in the outputs."""
    y, final = run_time_major(cell, x.transpose(0, 1), *arguments, **options)
    return y.transpose(0, 1), final


def kernel_form(
    layer: Layer,
    feed: LayerInputs,
    *,
    mode: Mode | str,
    projection: Mode | str,
    batch_invariant: bool = False,
) -> tuple[Tensor, State]:
    """`run_layer` as a `Form`."""
    stored = tuple(part[:, :, 0] for part in feed.stored.of_all_steps()) if feed.stored else None
    arguments = feed.x, tuple(layer.params.values()), feed.state, feed.resets, stored
    return run_layer(
        layer.recurrence.name, *arguments, mode=mode, projection=projection, batch_invariant=batch_invariant
    )


def _check(
    cell: str,
    x: Tensor,
    weights: Sequence[Tensor],
    state: State,
    resets: Tensor | None,
    stored: State | None,
    layers: int,
    directions: int,
) -> None:
    """Raise on any wrong argument, since the kernels trust theirs."""
    (steps, batch, inputs), device, dtype, definition = x.shape, x.device, torch.float32, CELLS[cell]
    hidden, parts = weights[1].shape[1], len(definition.state_names)
    width, count = len(definition.gates) * hidden, layers * directions
    if steps == 0 or len(state) != parts or (stored and len(stored) != parts):
        raise ValueError(f"a {cell} layer needs at least one step, and a state of {parts} part(s)")
    others = [(width, hidden), (width,), (width,)] if len(weights) == 4 * count else [(width, hidden)]
    upper = [(width, directions * hidden), *others] * (count - directions)
    for weight, shape in zip(weights, [(width, inputs), *others] * directions + upper, strict=True):
        _expect("a weight", weight, shape, dtype, device)
    _expect("x", x, (steps, batch, inputs), dtype, device)
    is_bare = count == 1 and state[0].dim() == 2
    for part in state:
        _expect("the state", part, (batch, hidden) if is_bare else (count, batch, hidden), dtype, device)
    for part in stored or ():
        _expect("the stored state", part, (batch, steps, hidden), dtype, device)
    if resets is not None:
        _expect("resets", resets, (batch, steps), torch.bool, device)


def _expect(
    name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    if tensor.shape != shape or tensor.dtype != dtype or tensor.device != device:
        raise ValueError(
            f"{name} must be {dtype} {shape} on {device}, "
            f"but is {tensor.dtype} {tuple(tensor.shape)} on {tensor.device}"
        )
