"""A stack's forward and backward passes: buffers and cuBLAS around the fused kernels. No autograd here.

All layers and directions are one call, since small ones take the host longer than they take the GPU. For the
same reason `new_empty` gets its sizes one by one, which torch parses in half the time of a shape.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rnncheck.cells.inputs import State
from rnncheck.formats import flags
from rnncheck.formats.modes import EXACT, Mode
from rnncheck.kernels import compiled, launch, padding, plans, schedules
from rnncheck.kernels.direct import Gradients, Projection
from rnncheck.kernels.launch import Pass, Source
from rnncheck.kernels.schedules import Settings, Sizes, Stage
from rnncheck.kernels.steps import Backward, Forward

_STAY = nullcontext()
_REHEARSED: set[int] = set()


class Inputs(NamedTuple):
    """All that has a gradient, time-major. The gradients come back in this form too, None where unwanted."""

    x: Any = None
    h: Any = None
    c: Any = None
    stored: Any = None
    """The parts of the stored state, stacked: [S, T, B, H]."""
    weights: tuple[Any, ...] = ()
    """W_ih, W_hh and any two biases of each layer and direction, in torch's order."""


def dense(tensors: Iterable[Any]) -> list[Any]:
    """The tensors, contiguous and aligned: Triton compiles again for an odd address. None passes through."""
    return [
        tensor
        if tensor is None or (tensor.is_contiguous() and tensor.data_ptr() % 16 == 0)
        else tensor.clone(memory_format=torch.contiguous_format)
        for tensor in tensors
    ]


def _on(device: torch.device) -> AbstractContextManager[Any]:
    """A block in which the device is current. Triton launches there, wherever the tensors are."""
    is_current = device.index is None or device.index == torch.cuda.current_device()
    return _STAY if is_current else torch.cuda.device(device)


def _rehearse(kernels: int, device: torch.device, run: Callable[..., Any], *arguments: Any) -> None:
    """Before a schedule's first pass, compile its kernels all at once. A CUDA graph must not record that."""
    _REHEARSED.add(kernels)
    if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
        compiled.rehearse(lambda: run(*arguments), device)


def _of_layer(weights: tuple[Any, ...], layer: int, settings: Settings) -> tuple[Any, ...]:
    """A layer's W_ih, W_hh, b_ih and b_hh: each as a tuple by direction, or None."""
    size = len(weights) // settings.layers
    own = weights[layer * size : (layer + 1) * size]
    count = size // settings.directions
    return own[0::count], own[1::count], *((own[2::4], own[3::4]) if count == 4 else (None, None))


def _resized(
    inputs: Inputs, outputs: Sequence[Tensor], settings: Settings, old: Sizes, new: Sizes
) -> tuple[Inputs, list[Tensor]]:
    """Copies of `inputs`, and of `outputs` such as y and the final state, for a stack of other sizes."""
    x, h, c, stored, weights = inputs
    features, units = (old.inputs, new.inputs), (old.hidden, new.hidden)
    copies = [
        padding.of_vectors(x, *features),
        *[padding.of_vectors(each, *units) for each in (h, c, stored, *outputs)],
    ]
    per_direction = len(weights) // (settings.layers * settings.directions)
    for index, weight in enumerate(weights):
        is_w_ih, in_first_layer = index % per_direction == 0, index < per_direction * settings.directions
        reads_x = is_w_ih and in_first_layer
        copies.append(padding.of_weight(weight, *units, *(features if reads_x else units)))
    x, h, c, stored, *rest = launch.resize(copies)
    return Inputs(x, h, c, stored, tuple(rest[len(outputs) :])), rest[: len(outputs)]


def _cast(tensor: Tensor, projection: Mode) -> Tensor:
    return tensor.to(getattr(torch, projection.library.format.dtype)) if projection.is_16_bit else tensor


def _product(a: Tensor, b: Tensor, result: Tensor, add: bool = False) -> Tensor:
    """a @ b in fp32, stored in `result` or added to it. Autocast leaves calls with `out=` alone."""
    operands: tuple[Any, ...] = (a, b)
    if a.dtype != torch.float32:
        operands = (a, b, torch.float32) if a.is_cuda else (a.float(), b.float())
    return torch.addmm(result, *operands, out=result) if add else torch.mm(*operands, out=result)


def _input_product(x: Tensor, w_ih: tuple[Tensor, ...], stage: Stage, projection: Mode) -> Tensor:
    steps, batch, inputs = x.shape
    rows = steps * batch
    gates = x.new_empty(len(w_ih) * rows, stage.problem.gates * stage.problem.hidden)
    if stage.products:
        launch.project(Projection(x, w_ih, gates), stage.problem, rows, projection.library, stage.products)
        return gates
    flat = _cast(x.view(rows, inputs), projection)
    with flags.pinned_cublas(tf32=projection.allows_tf32):
        for weight, result in zip(w_ih, (gates,) if len(w_ih) == 1 else gates.tensor_split(2), strict=True):
            _product(flat, _cast(weight, projection).t(), result)
    return gates


def _bytes(resets: Tensor | None) -> Tensor | None:
    return None if resets is None else dense([resets])[0].view(torch.uint8)


def forward(
    inputs: Inputs, resets: Tensor | None, settings: Settings, save: bool
) -> tuple[Tensor, State, list[Any]]:
    """y, the final state, and with `save` the buffers that `backward` needs. `resets` is [B, T].

    A layer has three buffers. Its input and the mask of its dropout go before them, except in the first.
    """
    x, h, c, stored, *weights = dense((*inputs[:4], *inputs.weights))
    inputs, device = Inputs(x, h, c, stored, tuple(weights)), x.device
    given, padded, stages, kernels = schedules.of_pass(
        x.shape, weights[1].shape, settings, plans.limits_of(device), plans.forced, stored is not None
    )
    with _on(device):
        if kernels not in _REHEARSED:  # Dropout would use up random numbers.
            _rehearse(kernels, device, forward, inputs, resets, settings._replace(dropout=0.0), save)
        if padded == given:
            return _forward(inputs, _bytes(resets), settings, stages, save)
        inputs, _ = _resized(inputs, (), settings, given, padded)
        y, final, buffers = _forward(inputs, _bytes(resets), settings, stages, save)
        _, (y, *parts) = _resized(Inputs(), (y, *final), settings, padded, given)
    return y, tuple(parts), buffers


def _forward(
    inputs: Inputs, resets: Tensor | None, settings: Settings, stages: Sequence[Stage], save: bool
) -> tuple[Tensor, State, list[Any]]:
    x, h, c, stored, weights = inputs
    _, projection, _, _, directions, dropout = settings
    (steps, batch, _), state = x.shape, h.shape
    initial = (h,) if c is None else (h, c)
    final = tuple([x.new_empty(*state) for _ in initial])
    rows, hidden = directions * steps * batch, state[-1]
    buffers: list[Any] = []
    for layer, stage in enumerate(stages):
        problem, plan, _ = stage
        if layer:
            x, mask = torch.native_dropout(x, dropout, True) if dropout else (x, None)
            buffers += (x, mask) if save else ()
        w_ih, w_hh, b_ih, b_hh = _of_layer(weights, layer, settings)
        # y stands in for any buffer that the kernel does not touch.
        y = gates = extra = entered = x.new_empty(steps, batch, directions * hidden)
        source = Source(x, w_ih, projection.library) if plan.kind == "single" or plan.joins_input else None
        if source is None:
            gates = _input_product(x, w_ih, stage, projection)
        elif save:
            gates = x.new_empty(rows, problem.gates * hidden)
        if save:
            extra, entered = x.new_empty(rows, hidden), x.new_empty(rows, hidden)
            buffers += gates, extra, entered
        elif source is None:
            entered = x.new_empty(2 * batch, hidden)
        io = Forward(gates, extra, entered, y, w_hh, b_ih, b_hh, resets, stored, initial, final)
        launch.run(Pass(io, problem, (layer * directions, batch, steps, int(save)), source), plan)
        x = y
        del io  # Without `save`, the next layer can have the gates' memory.
    return y, final, buffers


def backward(
    dy: Tensor,
    d_final: State,
    x: Tensor,
    weights: Sequence[Any],
    resets: Tensor | None,
    buffers: Sequence[Any],
    settings: Settings,
    wanted: Inputs,
) -> Inputs:
    """The gradients of the inputs that `wanted` marks, and maybe of some more."""
    x, *weights = dense((x, *weights))
    inputs, seeds, device = Inputs(x, weights=tuple(weights)), dense((dy, *d_final)), x.device
    limits = plans.limits_of(device)
    given, padded, stages, kernels = schedules.of_pass(
        x.shape, weights[1].shape, settings, limits, plans.forced, wanted.stored, True, wanted.h
    )
    with _on(device):
        if kernels not in _REHEARSED:
            _rehearse(kernels, device, backward, dy, d_final, x, weights, resets, buffers, settings, wanted)
        if padded == given:
            return _backward(inputs, seeds, _bytes(resets), buffers, settings, stages, wanted)
        inputs, seeds = _resized(inputs, seeds, settings, given, padded)
        found = _backward(inputs, seeds, _bytes(resets), buffers, settings, stages, wanted)
        return _resized(found, (), settings, padded, given)[0]


def _backward(
    given: Inputs,
    seeds: list[Tensor],
    resets: Tensor | None,
    buffers: Sequence[Any],
    settings: Settings,
    stages: Sequence[Stage],
    wanted: Inputs,
) -> Inputs:
    _, projection, _, layers, directions, dropout = settings
    dy, d_final = seeds[0], tuple(seeds[1:])
    (steps, batch, _), state = dy.shape, d_final[0].shape
    d_initial, hidden = tuple([dy.new_empty(*state) for _ in d_final]), state[-1]
    d_stored = dy.new_empty(len(d_final), steps, batch, hidden) if wanted.stored else None
    d_gates = dy.new_empty(directions, steps * batch, 4 * hidden)
    saved = [given.x, None, *dense(buffers)]  # Five for each layer.
    size = len(given.weights) // layers
    d_weights: list[Any] = [None] * len(given.weights)
    for layer in reversed(range(layers)):
        x, mask, gates, extra, entered = saved[5 * layer : 5 * layer + 5]
        w_ih, w_hh, _, _ = _of_layer(given.weights, layer, settings)
        problem, plan, _ = stage = stages[layer]
        io = Backward(gates, extra, entered, dy, d_gates, w_hh, resets, d_final, d_stored, d_initial)
        launch.run(Pass(io, problem, (layer * directions, batch, steps)), plan)
        start = layer * size
        # Nothing below needs a gradient if those layers are frozen.
        goes_on = wanted.x or (layer > 0 and (wanted.h or wanted.c or any(wanted.weights[:start])))
        marks = _of_layer(wanted.weights, layer, settings)
        dy, *found = _gradients((d_gates, x, entered, w_ih), stage, projection, goes_on, marks)
        for kind, by_direction in enumerate(found):
            if by_direction:
                d_weights[start + kind : start + size : size // directions] = by_direction
        if not goes_on:
            break
        if mask is not None:
            dy = torch.ops.aten.native_dropout_backward(dy, mask, 1 / (1 - dropout) if dropout < 1 else 0.0)
    dh, dc = d_initial[0] if wanted.h else None, d_initial[-1] if wanted.c else None
    return Inputs(dy, dh, dc, d_stored, tuple(d_weights))


def _gradients(
    operands: tuple[Any, ...], stage: Stage, projection: Mode, wants_x: bool, marks: tuple[Any, ...]
) -> tuple[Any, ...]:
    """The gradient of x, and by direction those of W_ih, W_hh and both biases, if `marks` wants either's."""
    x, problem = operands[1], stage.problem
    (steps, batch, inputs), width = x.shape, problem.gates * problem.hidden
    results: list[Any] = [x.new_empty(steps, batch, inputs) if wants_x else None]
    for shape, wanted in zip(
        [(width, inputs), (width, problem.hidden), (width,), (width,)], marks, strict=True
    ):
        results.append(tuple([x.new_empty(*shape) for _ in wanted]) if wanted and any(wanted) else None)
    io = Gradients(*operands, *results)
    if stage.products:
        launch.gradients(io, problem, steps * batch, projection.library, stage.products)
        return io[4:]
    return _gradients_by_cublas(io, projection)[4:]


def _gradients_by_cublas(io: Gradients, projection: Mode) -> Gradients:
    d_gates, (width, inputs) = io.d_gates, io.w_ih[0].shape
    directions, rows, planes = d_gates.shape
    if rows == 0:
        for bias in (*(io.db_ih or ()), *(io.db_hh or ())):
            bias.zero_()
    elif io.db_ih or io.db_hh:
        d_gates = launch.fold(io, projection.library)
    # A GRU's planes for the input product are torch's gates turned by one: see `cells.cell_backward`.
    turn = planes - width
    x = _cast(io.x.view(rows, inputs), projection) if io.dw_ih else None
    entered = _cast(io.entered, projection) if io.dw_hh else None
    dx = None if io.dx is None else io.dx.view(rows, inputs)
    with flags.pinned_cublas(tf32=projection.allows_tf32):
        for direction, own in enumerate(_cast(d_gates, projection).unbind()):
            d_input, d_recurrent = (own[:, :width], own[:, turn:]) if turn else (own, own)
            if entered is not None:
                own_rows = entered if directions == 1 else entered[direction * rows : (direction + 1) * rows]
                _product(d_recurrent.t(), own_rows, io.dw_hh[direction])
            if x is not None:
                _product(d_input.t(), x, io.dw_ih[direction])
            if dx is not None:
                w_ih = io.w_ih[direction].roll(turn, 0) if turn else io.w_ih[direction]
                if inputs <= 32 and width >= 1024 and projection.library == EXACT:
                    # For so narrow an fp32 operand in row order, cuBLAS picks a tile that is half empty.
                    w_ih = w_ih.T.contiguous().T
                _product(d_input, _cast(w_ih, projection), dx, add=direction > 0)
    return io._replace(dw_ih=tuple([each.roll(-turn, 0) for each in io.dw_ih])) if turn and io.dw_ih else io
