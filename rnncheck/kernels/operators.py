"""A layer's forward and backward passes as torch operators: cuBLAS around the fused kernels.

Everything is time-major, and a state's parts are stacked. Modes go by name, and a preset resolves when
the operator runs.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from rnncheck.kernels import launch
from rnncheck.kernels.plans import Problem
from rnncheck.kernels.steps import Backward, Forward
from rnncheck.precision import flags
from rnncheck.precision.modes import Mode
from rnncheck.precision.resolve import resolve


def _dense(tensor: Any) -> Any:
    """Contiguous and aligned, as Triton would compile again for an odd address. None passes through."""
    if tensor is None or (tensor.is_contiguous() and tensor.data_ptr() % 16 == 0):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


@contextmanager
def _running(device: torch.device, projection: Mode) -> Iterator[None]:
    with (
        torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
        flags.pinned_cublas(tf32=projection.allows_tf32),
    ):
        yield


def _cast(tensor: Tensor, projection: Mode) -> Tensor:
    return tensor.to(getattr(torch, projection.library.format.dtype))


def _product(a: Tensor, b: Tensor, out: Tensor) -> Tensor:
    """a @ b into the fp32 tensor `out`. Autocast leaves calls with `out=` alone."""
    if a.dtype == torch.float32 or not a.is_cuda:
        return torch.mm(a.float(), b.float(), out=out)
    return torch.mm(a, b, torch.float32, out=out)


def _forward_outputs(x: Tensor, w_hh: Tensor, state: Tensor, save: bool) -> list[Tensor]:
    steps, batch, _ = x.shape
    width, hidden = w_hh.shape
    kept = steps if save else 0
    shapes = [(steps, batch, hidden), state.shape, (kept, batch, width), *[(kept, batch, hidden)] * 2]
    return [x.new_empty(shape) for shape in shapes]


@torch.library.custom_op("rnncheck::layer", mutates_args=())
def forward(
    x: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None,
    b_hh: Tensor | None,
    state: Tensor,
    resets: Tensor,
    stored: Tensor | None,
    mode: str,
    projection: str,
    save: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Time-major. Returns y and the final state, then what backward needs: empty unless `save`."""
    steps, batch, _ = x.shape
    width, hidden = w_hh.shape
    y, final, gates, extra, entered = _forward_outputs(x, w_hh, state, save)
    if batch == 0:
        return y, final, gates, extra, entered
    if save:
        work = (gates, extra, entered)
    else:
        scratch = x.new_empty((2, batch, hidden))
        work = (x.new_empty((steps, batch, width)), scratch, scratch)
    library = resolve(projection, x.device)
    with _running(x.device, library):
        _product(_cast(x.flatten(0, 1), library), _cast(w_ih, library).T, work[0].view(-1, width))
        inputs = (b_ih, b_hh, resets.view(torch.uint8), stored, state)
        io = Forward._make((*work, y, *map(_dense, inputs), final))
        problem = Problem(width // hidden, batch, hidden, resolve(mode, x.device).kernel, backward=False)
        launch.run(io, _dense(w_hh), problem, steps, int(save))
    return y, final, gates, extra, entered


@forward.register_fake
def _(x: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Any, b_hh: Any, state: Tensor, *rest: Any) -> Any:
    return tuple(_forward_outputs(x, w_hh, state, save=rest[-1]))


def _backward_outputs(
    x: Tensor, w_ih: Tensor, w_hh: Tensor, d_final: Tensor, wanted: list[bool]
) -> list[Tensor]:
    """Room for the gradients of x, both weights, both biases, the state and the stored states."""
    bias = w_hh.shape[:1]
    stored = (d_final.shape[0], x.shape[0], *d_final.shape[1:])
    shapes = (x.shape, w_ih.shape, w_hh.shape, bias, bias, d_final.shape, stored)
    return [x.new_empty(shape if want else (0,)) for shape, want in zip(shapes, wanted, strict=True)]


@torch.library.custom_op("rnncheck::layer_backward", mutates_args=())
def backward(
    dy: Tensor,
    d_final: Tensor,
    x: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    resets: Tensor,
    gates: Tensor,
    extra: Tensor,
    entered: Tensor,
    mode: str,
    projection: str,
    wanted: list[bool],
) -> list[Tensor]:
    steps, batch, _ = x.shape
    width, hidden = w_hh.shape
    results = _backward_outputs(x, w_ih, w_hh, d_final, wanted)
    if batch == 0:
        return [result.zero_() for result in results]
    dx, dw_ih, dw_hh, db_ih, db_hh, d_state, d_stored = (
        result if want else None for result, want in zip(results, wanted, strict=True)
    )
    d_gates = x.new_empty((steps * batch, 4 * hidden))
    library = resolve(projection, x.device)
    with _running(x.device, library):
        inputs = (gates, extra, entered, resets.view(torch.uint8), dy, d_final)
        d_initial = x.new_empty(d_final.shape) if d_state is None else d_state
        launch.run(
            Backward._make((*map(_dense, inputs), d_gates, d_stored, d_initial)),
            _dense(w_hh),
            Problem(width // hidden, batch, hidden, resolve(mode, x.device).kernel, backward=True),
            steps,
        )
        # A GRU's planes for the input product are torch's gates turned by one: see `cells.retreat`.
        turn = 4 * hidden - width
        if db_ih is not None or db_hh is not None:
            sums = d_gates.sum(0)
            if db_ih is not None:
                torch.cat([sums[turn:width], sums[:turn]], out=db_ih)
            if db_hh is not None:
                db_hh.copy_(sums[turn:])
        d_gates = _cast(d_gates, library)
        if dx is not None:
            turned = w_ih.roll(turn, 0) if turn else w_ih
            _product(d_gates[:, :width], _cast(turned, library), dx.flatten(0, 1))
        if dw_ih is not None:
            _product(d_gates[:, :width].T, _cast(x.flatten(0, 1), library), dw_ih)
            if turn:
                dw_ih.copy_(dw_ih.roll(-turn, 0))
        if dw_hh is not None:
            _product(d_gates[:, turn:].T, _cast(entered.flatten(0, 1), library), dw_hh)
    return results


@backward.register_fake
def _(dy: Tensor, d_final: Tensor, x: Tensor, w_ih: Tensor, w_hh: Tensor, *rest: Any) -> list[Tensor]:
    return _backward_outputs(x, w_ih, w_hh, d_final, wanted=rest[-1])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, w_ih, w_hh, _, _, state, resets, _, ctx.mode, ctx.projection, ctx.saved = inputs
    ctx.state_shape = state.shape
    ctx.save_for_backward(x, w_ih, w_hh, resets, *output[2:])
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dy: Tensor | None, d_final: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    if not ctx.saved:
        raise RuntimeError("rnncheck::layer ran with save=False, so it has no backward")
    if torch.is_grad_enabled():
        raise NotImplementedError(
            "rnncheck's kernels have no double backward, so create_graph=True is not supported"
        )
    saved = ctx.saved_tensors
    wanted = [*ctx.needs_input_grad[:6], ctx.needs_input_grad[7]]
    results = backward(
        torch.zeros_like(saved[-1]) if dy is None else dy,
        saved[-1].new_zeros(ctx.state_shape) if d_final is None else d_final,
        *saved,
        ctx.mode,
        ctx.projection,
        wanted,
    )
    *first, d_stored = (result if want else None for result, want in zip(results, wanted, strict=True))
    return *first, None, d_stored, None, None, None


forward.register_autograd(_differentiate, setup_context=_remember)
