"""A layer's forward and backward passes: buffers and cuBLAS around the fused kernels. No autograd here."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rnncheck.cells.inputs import State
from rnncheck.formats import flags
from rnncheck.formats.modes import EXACT, Mode
from rnncheck.kernels import launch, plans
from rnncheck.kernels.direct import Gradients, Projection
from rnncheck.kernels.launch import Pass
from rnncheck.kernels.plans import Problem
from rnncheck.kernels.single import Operands
from rnncheck.kernels.steps import Backward, Forward

_STAY = nullcontext()


class Inputs(NamedTuple):
    """All that has a gradient, time-major. The gradients come back in this form too, None where unwanted."""

    x: Any
    w_ih: Any
    w_hh: Any
    b_ih: Any
    b_hh: Any
    h: Any
    c: Any
    stored: Any
    """The parts of the stored state, stacked: [S, T, B, H]."""


def _dense(tensor: Any) -> Any:
    """The tensor, contiguous and aligned: Triton compiles again for an odd address. None passes through."""
    if tensor is None or (tensor.is_contiguous() and tensor.data_ptr() % 16 == 0):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _on(device: torch.device) -> AbstractContextManager[Any]:
    """A block in which the device is current. Triton launches there, wherever the tensors are."""
    is_current = device.index is None or device.index == torch.cuda.current_device()
    return _STAY if is_current else torch.cuda.device(device)


def _cast(tensor: Tensor, projection: Mode) -> Tensor:
    return tensor.to(getattr(torch, projection.library.format.dtype)) if projection.is_16_bit else tensor


def _product(a: Tensor, b: Tensor, shape: tuple[int, ...]) -> Tensor:
    """a @ b in fp32. Autocast leaves calls with `out=` alone."""
    result = a.new_empty(shape, dtype=torch.float32)
    flat = result if len(shape) == 2 else result.flatten(0, -2)
    if a.dtype == torch.float32:
        torch.mm(a, b, out=flat)
    elif a.is_cuda:
        torch.mm(a, b, torch.float32, out=flat)
    else:
        torch.mm(a.float(), b.float(), out=flat)
    return result


def _input_product(x: Tensor, w_ih: Tensor, problem: Problem, projection: Mode) -> Tensor:
    steps, batch, inputs = x.shape
    shape = (steps, batch, w_ih.shape[0])
    plan = plans.for_input_product(problem, steps, inputs, projection.library, plans.limits_of(x.device))
    if plan is None:
        with flags.pinned_cublas(tf32=projection.allows_tf32):
            return _product(_cast(x.flatten(0, 1), projection), _cast(w_ih, projection).T, shape)
    gates = x.new_empty(shape)
    launch.project(Projection(_dense(x), _dense(w_ih), gates), projection.library, plan)
    return gates


def _bytes(resets: Tensor | None) -> Tensor | None:
    return None if resets is None else _dense(resets).view(torch.uint8)


def forward(
    inputs: Inputs, resets: Tensor | None, mode: Mode, projection: Mode, save: bool, invariant: bool
) -> tuple[Tensor, State, tuple[Tensor, ...]]:
    """y, the final state, and with `save` the three buffers that `backward` needs. `resets` is [B, T]."""
    x, device = inputs.x, inputs.x.device
    steps, batch, _ = x.shape
    width, hidden = inputs.w_hh.shape
    one_step = steps == 1 and inputs.stored is None
    mixed = projection.library.format != mode.kernel.format
    arithmetic = plans.for_any_batch(mode.kernel, hidden) if invariant else mode.kernel
    problem = Problem(width // hidden, batch, hidden, arithmetic, False, one_step, invariant, True, mixed)
    plan = plans.choose(problem, plans.limits_of(device))
    initial = (_dense(inputs.h),) if inputs.c is None else (_dense(inputs.h), _dense(inputs.c))
    final = tuple([x.new_empty(part.shape) for part in initial])
    given = (_dense(inputs.b_ih), _dense(inputs.b_hh), _bytes(resets), _dense(inputs.stored), initial, final)
    w_hh, scalars = _dense(inputs.w_hh), (batch, steps, int(save))
    with _on(device):
        if plan.kind == "single":
            y = x.new_empty((1, batch, hidden))
            # Without `save` the kernel touches none of the three, so y can stand in.
            gates, extra, entered = (
                [x.new_empty((1, batch, n)) for n in (width, hidden, hidden)] if save else [y] * 3
            )
            work = Pass(Forward(gates, extra, entered, y, *given), w_hh, problem, scalars)
            launch.step(
                work, plan, Operands(_dense(x), _dense(inputs.w_ih), initial[0], w_hh), projection.library
            )
        else:
            gates = _input_product(x, inputs.w_ih, problem, projection)
            y = x.new_empty((steps, batch, hidden))
            entered = x.new_empty((steps if save else 2, batch, hidden))
            extra = x.new_empty(entered.shape) if save else entered
            launch.run(Pass(Forward(gates, extra, entered, y, *given), w_hh, problem, scalars), plan)
    return y, final, (gates, extra, entered) if save else ()


def backward(
    dy: Tensor, d_final: State, saved: tuple[Any, ...], mode: Mode, projection: Mode, wanted: Inputs
) -> Inputs:
    """The gradients of the inputs that `wanted` marks.

    `saved` is x, both weights, the resets and `forward`'s buffers.
    """
    x, w_ih, w_hh, resets, gates, extra, entered = saved
    (steps, batch, inputs), device = x.shape, x.device
    width, hidden = w_hh.shape
    d_gates = x.new_empty((steps * batch, 4 * hidden))
    d_initial = tuple([x.new_empty(part.shape) for part in d_final])
    d_stored = x.new_empty((len(d_final), steps, batch, hidden)) if wanted.stored else None
    entered = _dense(entered)
    given = (_dense(gates), _dense(extra), entered, _bytes(resets), _dense(dy), tuple(map(_dense, d_final)))
    one_step = steps == 1 and not wanted.stored
    problem = Problem(
        width // hidden, batch, hidden, mode.kernel, True, one_step, False, wanted.h or not one_step
    )
    with _on(device):
        work = Pass(Backward(*given, d_gates, d_stored, d_initial), _dense(w_hh), problem, (batch, steps))
        launch.run(work, plans.choose(problem, plans.limits_of(device)))
        if plan := plans.for_gradients(problem, steps, inputs):
            shapes = (x.shape, w_ih.shape, w_hh.shape, (width,), (width,))
            found = [
                x.new_empty(shape) if want else None for shape, want in zip(shapes, wanted, strict=False)
            ]
            io = Gradients(d_gates, _dense(x), entered, _dense(w_ih), *found)
            launch.gradients(io, projection.library, plan)
        else:
            found = _gradients_by_cublas(d_gates, x, entered, w_ih, projection, wanted)
    dh, dc = d_initial[0] if wanted.h else None, d_initial[-1] if wanted.c else None
    return Inputs._make((*found, dh, dc, d_stored))


def _gradients_by_cublas(
    d_gates: Tensor, x: Tensor, entered: Tensor, w_ih: Tensor, projection: Mode, wanted: Inputs
) -> list[Tensor | None]:
    """The gradients of x, both weights and both biases."""
    width, hidden = w_ih.shape[0], entered.shape[2]
    # A GRU's planes for the input product are torch's gates turned by one: see `cells.cell_backward`.
    turn = 4 * hidden - width

    def turned(tensor: Tensor, by: int) -> Tensor:
        return tensor.roll(by, 0) if by else tensor

    dx = dw_ih = dw_hh = db_ih = db_hh = None
    if not len(d_gates):
        db_ih, db_hh = [x.new_zeros((width,)) if want else None for want in (wanted.b_ih, wanted.b_hh)]
    elif wanted.b_ih or wanted.b_hh:
        db_ih, db_hh = [x.new_empty((width,)) if want else None for want in (wanted.b_ih, wanted.b_hh)]
        sums, narrow = launch.fold(d_gates, projection.library)
        io = Gradients(sums, None, None, _dense(w_ih), None, None, None, db_ih, db_hh)
        launch.gradients(io, projection.library, plans.GRADIENTS)
        d_gates = d_gates if narrow is None else narrow
    d_gates = _cast(d_gates, projection)
    d_input, d_recurrent = (d_gates[:, :width], d_gates[:, turn:]) if turn else (d_gates, d_gates)
    with flags.pinned_cublas(tf32=projection.allows_tf32):
        if wanted.w_hh:
            dw_hh = _product(d_recurrent.T, _cast(entered.flatten(0, 1), projection), (width, hidden))
        if wanted.w_ih:
            dw_ih = turned(_product(d_input.T, _cast(x.flatten(0, 1), projection), w_ih.shape), -turn)
        if wanted.x:
            w_ih = turned(w_ih, turn)
            if w_ih.shape[1] <= 32 and width >= 1024 and projection.library == EXACT:
                # For so narrow an fp32 operand in row order, cuBLAS picks a tile that is half empty.
                w_ih = w_ih.T.contiguous().T
            dx = _product(d_input, _cast(w_ih, projection), x.shape)
    return [dx, dw_ih, dw_hh, db_ih, db_hh]
