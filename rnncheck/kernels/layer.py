"""One recurrent layer as a pair of torch operators: cuBLAS around the fused kernels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from rnncheck.kernels import launch, plans
from rnncheck.kernels.plans import Problem
from rnncheck.kernels.steps import Backward, Forward
from rnncheck.precision import flags
from rnncheck.precision.modes import MODES, Mode
from rnncheck.workload.cells import CELLS, State
from rnncheck.workload.stack import biases


def run_layer(
    cell: str,
    x: Tensor,
    weights: Sequence[Tensor],
    state: State,
    resets: Tensor | None,
    stored: State | None,
    *,
    mode: Mode,
    projection: Mode,
) -> tuple[Tensor, State]:
    """A `workload.stack.Layer` on the kernels, for fp32 tensors.

    `mode.kernel` is the arithmetic of the recurrent product, forward and backward. `projection.library`
    is that of the input product and of the gradients of x and the weights, whatever torch's flags say.
    """
    _check(cell, x, weights, state, resets, stored)
    tensors = (x, *weights, *state, *(stored or ()))
    if resets is None:
        resets = x.new_zeros(x.shape[:2], dtype=torch.bool)
    y, final, *_ = _forward(
        x.transpose(0, 1),
        weights[0],
        weights[1],
        *biases(weights),
        torch.stack(state),
        resets,
        torch.stack([part.transpose(0, 1) for part in stored]) if stored else None,
        mode.name,
        projection.name,
        torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors),
    )
    return y.transpose(0, 1), tuple(final[part] for part in range(len(state)))


def describe(cell: str, batch: int, hidden: int, mode: Mode, device: torch.device | str) -> str:
    """The launch plans for a shape, in a few words."""
    limits = plans.limits_of(torch.device(device))
    forward, backward = (
        str(plans.choose(Problem(CELLS[cell].gates, batch, hidden, mode.kernel, back), limits))
        for back in (False, True)
    )
    return forward if forward == backward else f"{forward}, backward {backward}"


def _check(
    cell: str, x: Tensor, weights: Sequence[Tensor], state: State, resets: Tensor | None, stored: State | None
) -> None:
    """The kernels trust their arguments, so a wrong one must stop here."""
    batch, steps, inputs = x.shape
    hidden, parts = weights[1].shape[1], CELLS[cell].states
    width = CELLS[cell].gates * hidden
    if steps == 0 or len(state) != parts or (stored and len(stored) != parts):
        raise ValueError(f"a {cell} layer needs at least one step, and a state of {parts} part(s)")
    shapes = ((width, inputs), (width, hidden), (width,), (width,))
    expected = [
        ("x", x, (batch, steps, inputs), torch.float32),
        *(("a weight", w, shapes[index], torch.float32) for index, w in enumerate(weights)),
        *(("the state", part, (batch, hidden), torch.float32) for part in state),
        *(("the stored state", part, (batch, steps, hidden), torch.float32) for part in stored or ()),
        *([] if resets is None else [("resets", resets, (batch, steps), torch.bool)]),
    ]
    for name, tensor, shape, dtype in expected:
        if tensor.shape != shape or tensor.dtype != dtype or tensor.device != x.device:
            raise ValueError(
                f"{name} must be {dtype} {shape} on {x.device}, "
                f"but is {tensor.dtype} {tuple(tensor.shape)} on {tensor.device}"
            )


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
def _forward(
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
    library = MODES[projection]
    with _running(x.device, library):
        _product(_cast(x.flatten(0, 1), library), _cast(w_ih, library).T, work[0].view(-1, width))
        inputs = (b_ih, b_hh, resets.view(torch.uint8), stored, state)
        io = Forward._make((*work, y, *map(_dense, inputs), final))
        problem = Problem(width // hidden, batch, hidden, MODES[mode].kernel, backward=False)
        launch.run(io, _dense(w_hh), problem, steps, int(save))
    return y, final, gates, extra, entered


@_forward.register_fake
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
def _backward(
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
    library = MODES[projection]
    with _running(x.device, library):
        inputs = (gates, extra, entered, resets.view(torch.uint8), dy, d_final)
        d_initial = x.new_empty(d_final.shape) if d_state is None else d_state
        launch.run(
            Backward._make((*map(_dense, inputs), d_gates, d_stored, d_initial)),
            _dense(w_hh),
            Problem(width // hidden, batch, hidden, MODES[mode].kernel, backward=True),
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


@_backward.register_fake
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
    saved = ctx.saved_tensors
    entered = saved[-1]
    wanted = [*ctx.needs_input_grad[:6], ctx.needs_input_grad[7]]
    results = _backward(
        torch.zeros_like(entered) if dy is None else dy,
        entered.new_zeros(ctx.state_shape) if d_final is None else d_final,
        *saved,
        ctx.mode,
        ctx.projection,
        wanted,
    )
    *first, d_stored = (result if want else None for result, want in zip(results, wanted, strict=True))
    return *first, None, d_stored, None, None, None


def _refuse(ctx: Any, *gradients: Any) -> None:
    raise NotImplementedError("rnncheck's kernels have no double backward. Use torch.nn.GRU or LSTM for it.")


_forward.register_autograd(_differentiate, setup_context=_remember)
_backward.register_autograd(_refuse)
