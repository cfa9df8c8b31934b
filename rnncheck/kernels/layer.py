"""One recurrent layer on the kernels: its shapes and checks, and its two passes under autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import TransformType
from torch.autograd import forward_ad
from torch.nn.functional import pad

from rnncheck.cells.gated import CELLS
from rnncheck.cells.inputs import LayerInputs, State
from rnncheck.cells.protocol import Layer
from rnncheck.formats.flags import resolve
from rnncheck.formats.modes import FLOAT_MODES, Mode, float_mode_name
from rnncheck.kernels import passes, plans
from rnncheck.kernels.passes import Inputs

# The two passes under autograd: as torch operators for whoever traces, and directly for eager code.
#
# A Python operator's dispatch takes longer than a short rollout, which is why eager code goes around it.
# Operators take modes by name, so a preset resolves each time that one runs. They cannot return None:
# an empty tensor stands for it.


_INPUTS = len(Inputs._fields)


def apply(
    inputs: Inputs, resets: Tensor | None, mode: Mode | str, projection: Mode | str, invariant: bool
) -> tuple[Tensor, State]:
    """`passes.forward`, differentiable."""
    x = inputs.x
    save = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs)
    if not torch.compiler.is_compiling():
        _refuse_other_derivatives(inputs)
    if _is_traced(x):
        names = (m if isinstance(m, str) else m.name for m in (mode, projection))
        resets = x.new_zeros((x.shape[1], x.shape[0]), dtype=torch.bool) if resets is None else resets
        y, h, c, *_ = forward(*inputs, resets, *names, save, invariant)
        return y, (h,) if inputs.c is None else (h, c)
    modes = _resolved(mode, projection, x.device)
    if not save:
        return passes.forward(inputs, resets, *modes, False, invariant)[:2]
    y, *final = _Eager.apply(*inputs, resets, *modes, invariant)
    return y, tuple(final)


def _unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"rnncheck's kernels have no {what}. To swap back to torch's modules, call rnncheck.nn.unswap(model)."
    )


def _refuse_other_derivatives(inputs: Inputs) -> None:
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


def _is_traced(x: Tensor) -> bool:
    return (
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def _remember(ctx: Any, inputs: Inputs, resets: Tensor | None, modes: tuple[Any, ...], buffers: Any) -> None:
    ctx.modes, ctx.parts, ctx.state_shape = modes, 1 if inputs.c is None else 2, inputs.h.shape
    ctx.save_for_backward(inputs.x, inputs.w_ih, inputs.w_hh, resets, *buffers)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, gradients: tuple[Any, ...], run: Callable[..., Inputs]) -> tuple[Any, ...]:
    """The layer's gradients for autograd, from a `run` that takes the arguments of `passes.backward`."""
    if torch.is_grad_enabled():
        raise _unsupported("double backward, so create_graph must be False")
    if any(g is not None and torch._C._functorch.is_legacy_batchedtensor(g) for g in gradients):
        raise _unsupported("batched backward, so is_grads_batched must be False")
    # The derivative of an operation such as `sgn` is a tensor of zeros that has no memory.
    gradients = tuple(None if g is None or g._is_zerotensor() else g for g in gradients)
    saved, dy, d_final = ctx.saved_tensors, gradients[0], gradients[1 : 1 + ctx.parts]
    entered = saved[-1]
    if entered.dim() == 1:
        raise RuntimeError("this layer was traced without gradients, so it saved nothing for backward")
    if any(part is None for part in d_final):
        zeros = entered.new_zeros(ctx.state_shape)
        d_final = tuple(zeros if part is None else part for part in d_final)
    wanted = Inputs(*ctx.needs_input_grad[:_INPUTS])
    found = run(torch.zeros_like(entered) if dy is None else dy, d_final, saved, *ctx.modes, wanted)
    return *found, *[None] * (len(ctx.needs_input_grad) - _INPUTS)


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        *tensors, resets, mode, projection, invariant = arguments
        inputs = Inputs(*tensors)
        y, final, buffers = passes.forward(inputs, resets, mode, projection, True, invariant)
        _remember(ctx, inputs, resets, (mode, projection), buffers)
        return y, *final

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        return _differentiate(ctx, gradients, passes.backward)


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
    inputs = Inputs(x, w_ih, w_hh, b_ih, b_hh, h, c, stored)
    y, final, buffers = passes.forward(
        inputs, resets, *_resolved(mode, projection, x.device), save, invariant
    )
    gates, extra, entered = buffers or (x.new_empty((0,)) for _ in range(3))
    return y, final[0], x.new_empty((0,)) if c is None else final[1], gates, extra, entered


@forward.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    inputs, (_, _, _, save, *_) = Inputs(*arguments[:_INPUTS]), arguments[_INPUTS:]
    size = inputs.x.shape[:2]
    width, hidden = inputs.w_hh.shape
    buffers = [(*size, width), (*size, hidden), (*size, hidden)] if save else [(0,)] * 3
    shapes = [(*size, hidden), inputs.h.shape, (0,) if inputs.c is None else inputs.h.shape, *buffers]
    return tuple(inputs.x.new_empty(shape) for shape in shapes)


@torch.library.custom_op("rnncheck::layer_backward", mutates_args=())
def backward(
    dy: Tensor, d_final: list[Tensor], saved: list[Tensor], mode: str, projection: str, wanted: list[bool]
) -> list[Tensor]:
    """The wanted gradients alone, in the order of `Inputs`."""
    modes = _resolved(mode, projection, dy.device)
    found = passes.backward(dy, tuple(d_final), tuple(saved), *modes, Inputs(*wanted))
    return [gradient for gradient in found if gradient is not None]


@backward.register_fake
def _(dy: Tensor, d_final: list[Tensor], saved: list[Tensor], *rest: Any) -> list[Tensor]:
    x, w_ih, w_hh = (tensor.shape for tensor in saved[:3])
    state = d_final[0].shape
    shapes = Inputs(x, w_ih, w_hh, w_hh[:1], w_hh[:1], state, state, (len(d_final), *dy.shape))
    return [dy.new_empty(shape) for shape, want in zip(shapes, rest[-1], strict=True) if want]


def _by_operator(
    dy: Tensor, d_final: State, saved: State, mode: str, projection: str, wanted: Inputs
) -> Inputs:
    found = iter(backward(dy, list(d_final), list(saved), mode, projection, list(wanted)))
    return Inputs(*(next(found) if want else None for want in wanted))


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, resets, mode, projection, _, _ = inputs
    _remember(ctx, Inputs(*tensors), resets, (mode, projection), output[3:])
    ctx.mark_non_differentiable(*output[1 + ctx.parts :])


forward.register_autograd(lambda ctx, *found: _differentiate(ctx, found, _by_operator), setup_context=_setup)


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
    y, final = apply(inputs, resets, mode, projection, batch_invariant)
    if extra:
        y = y[..., :hidden]
        final = tuple(part[..., :hidden].clone(memory_format=torch.contiguous_format) for part in final)
    return y, final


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


def _with_more_units(weight: Tensor, hidden: int, extra: int) -> Tensor:
    """Add units that nothing reads. They copy the last one: zeros times an infinite input are NaN."""
    gates = weight.unflatten(0, (-1, hidden))
    return torch.cat([gates, *[gates[:, -1:].detach()] * extra], 1).flatten(0, 1)


def _check(
    cell: str, x: Tensor, weights: Sequence[Tensor], state: State, resets: Tensor | None, stored: State | None
) -> None:
    """Raise on any wrong argument, since the kernels trust theirs."""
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
