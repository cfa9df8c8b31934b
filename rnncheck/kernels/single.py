"""The single plan, for calls of one step: one launch, with the input product inside.

A program takes ROWS batch rows and UNITS hidden units. Nobody waits. Only for large steps does a launch go
before, which rounds the operands. Where the weights outweigh the batch, it rounds only x and h. The weights
are then the left operand, which tensor cores take from registers, so each is read once and rounded there.
Resets restore zeros: a call with stored states takes another plan.
"""

# mypy: disable-error-code="assignment, misc"
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra import cuda

from rnncheck.kernels import plans, steps
from rnncheck.kernels.cells import cell_forward
from rnncheck.kernels.direct import Vectors, add_product, corner, products
from rnncheck.kernels.products import INTERPRETED, operand
from rnncheck.kernels.steps import Backward, Forward
from rnncheck.kernels.tiles import blocks_of

ROUNDED_AT_ONCE = tl.constexpr(4096)
FP32_CHUNK = tl.constexpr(plans.FP32_CHUNK)


class Operands(NamedTuple):
    x: Any
    w_ih: Any
    h: Any  # of all layers as given, and of one when rounded
    w_hh: Any


@triton.jit
def _round_into(
    target: tl.tensor,
    source: tl.tensor,
    size: tl.tensor,
    number: tl.tensor,
    FORMAT: tl.constexpr,
    ROUNDING: tl.constexpr,
) -> tl.tensor:
    """Round the block with this number, if `source` has one. Returns its number counted from their end."""
    blocks = (size + ROUNDED_AT_ONCE - 1) // ROUNDED_AT_ONCE
    if (number >= 0) & (number < blocks):
        index = number * ROUNDED_AT_ONCE + tl.arange(0, ROUNDED_AT_ONCE)
        values = tl.load(source + index, index < size, 0.0)
        tl.store(target + index, operand(values, 0, FORMAT, ROUNDING)[0], index < size)
    return number - blocks


@triton.jit(do_not_specialize=["layer", "B"])
def round_operands(
    rounded: Operands,
    given: Operands,
    layer: tl.tensor,
    B: tl.tensor,
    H: tl.constexpr,
    GATES: tl.constexpr,
    FORMAT: tl.constexpr,
    ROUNDING: tl.constexpr,
    INPUTS: tl.constexpr,
    INPUT_FORMAT: tl.constexpr,
    INPUT_ROUNDING: tl.constexpr,
) -> None:
    """Round x, h, W_ih and W_hh into memory, a block in each program. The grid may end after h."""
    if not INTERPRETED:
        cuda.gdc_launch_dependents()  # `forward` may start now, and waits for the results itself.
    number, rows = tl.program_id(0).to(tl.int64), B.to(tl.int64)
    number = _round_into(rounded.x, given.x, rows * INPUTS, number, INPUT_FORMAT, INPUT_ROUNDING)
    number = _round_into(rounded.h, given.h + rows * layer * H, rows * H, number, FORMAT, ROUNDING)
    number = _round_into(rounded.w_ih, given.w_ih, GATES * H * INPUTS, number, INPUT_FORMAT, INPUT_ROUNDING)
    _round_into(rounded.w_hh, given.w_hh, GATES * H * H, number, FORMAT, ROUNDING)


@triton.jit
def _gate_lines(
    weights: tl.tensor,
    left: tl.tensor,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    K: tl.constexpr,
    H: tl.constexpr,
    GATES: tl.constexpr,
    UNITS: tl.constexpr,
    PIECE: tl.constexpr,
) -> Vectors:
    """The rows of a weight for the units from `left` on: piece by piece, COUNT gates from the FIRST on."""
    column = tl.arange(0, COUNT * UNITS)[None, :]
    gate = FIRST + column // PIECE % COUNT
    unit = left + column // (COUNT * PIECE) * PIECE + column % PIECE
    return Vectors(weights + (gate * H + unit).to(tl.int64) * K, (gate < GATES) & (unit < H), 1)


@triton.jit
def _gate_products(
    data: tl.tensor,
    weights: tl.tensor,
    at: steps.Place,
    left: tl.tensor,
    K: tl.constexpr,
    H: tl.constexpr,
    GATES: tl.constexpr,
    FORMAT: tl.constexpr,
    ROUNDING: tl.constexpr,
    UNITS: tl.constexpr,
    PIECE: tl.constexpr,
    CHUNK: tl.constexpr,
    ROUNDED: tl.constexpr,
    LEFT: tl.constexpr,
    starts: tl.tuple = None,
) -> tl.tuple:
    """The products of all gates for a tile.

    One wide product is the fastest. In a large tile, a GRU's padding would cost more than a second one.
    """
    if GATES == 3 and at.row.shape[0] >= 64 and not LEFT:
        lines = (_gate_lines(weights, left, 0, 2, K, H, GATES, UNITS, PIECE),)
        lines += (_gate_lines(weights, left, 2, 1, K, H, GATES, UNITS, PIECE),)
    else:
        lines = (_gate_lines(weights, left, 0, 4, K, H, GATES, UNITS, PIECE),)
    rows = Vectors(data + at.row * K, at.row < at.B, 1)
    if LEFT:
        tall, wide = _transposed(lines[0]), (_transposed(rows),)
        totals = (tl.trans(products(tall, wide, K, FORMAT, ROUNDING, CHUNK, RIGHT_ROUNDED=ROUNDED)[0]),)
    else:
        totals = products(rows, lines, K, FORMAT, ROUNDING, CHUNK, starts, ROUNDED, ROUNDED)
    return totals


@triton.jit
def _transposed(vectors: tl.tuple) -> Vectors:
    return Vectors(tl.trans(vectors[0]), tl.trans(vectors[1]), 1)


@triton.jit
def _piece(totals: tl.tuple, index: tl.constexpr, COUNT: tl.constexpr) -> tl.tuple:
    """One of the COUNT pieces of each of a tile's sums."""
    pieces = ()
    for each in tl.static_range(len(totals)):
        total = totals[each]
        pieces += (total if COUNT == 1 else blocks_of(total, total.shape[1] // COUNT)[index],)
    return pieces


@triton.jit
def _by_gate(totals: tl.tuple, zeros: tl.tensor) -> tl.tuple:
    gates = ()
    for index in tl.static_range(len(totals)):
        gates += blocks_of(totals[index], zeros.shape[1])
    return steps.anchored((gates[0], gates[1], gates[2], gates[len(gates) - 1]), zeros)


@triton.jit
def _load_cell(
    io: Forward, at: steps.Place, save: tl.tensor, H: tl.constexpr, GATES: tl.constexpr
) -> tl.tuple:
    """h, c and the biases. An LSTM's cell needs h only to save it."""
    h = tl.load(io.initial[0] + steps.in_state(at, H), at.live & ((save != 0) | (GATES == 3)), 0.0)
    return h, steps.load_state(io.initial, at, H, GATES)[1], steps.load_bias(io, at, H, GATES)


@triton.jit
def _finish(
    io: Forward,
    at: steps.Place,
    save: tl.tensor,
    order: tl.tuple,
    loaded: tl.tuple,
    of_input: tl.tuple,
    of_state: tl.tuple,
    H: tl.constexpr,
    GATES: tl.constexpr,
    JOINS_INPUT: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    """The cell for PIECES pieces from `at` on. `loaded` is what `_load_cell` gave for a lone one, or None."""
    for piece in tl.static_range(PIECES):
        here = steps.at_units(at, at.unit + piece * at.unit.shape[1], H)
        h, c, bias = _load_cell(io, here, save, H, GATES) if loaded is None else loaded
        zeros = steps.anchor(io.y, here, H)
        from_input = _by_gate(_piece(of_input, piece, PIECES), zeros)
        from_state = _by_gate(_piece(of_state, piece, PIECES), zeros)
        if JOINS_INPUT:
            from_state = (0.0, 0.0, from_state[2] if GATES == 3 else 0.0, 0.0)
        h, c = steps.restart(here, order, h, c)
        steps.put(io.entered + steps.offset(here, 0, H), h, here.live & (save != 0))
        step = cell_forward(from_input, from_state, bias, h, c, GATES)
        steps.record(io, here, 0, save, step, H, GATES)
        steps.store_state(io.final, here, step[0], step[1], H, GATES)


@triton.jit(do_not_specialize=["layer", "B", "T", "save"])
def forward(
    io: Forward,
    operands: Operands,
    layer: tl.tensor,
    B: tl.tensor,
    T: tl.tensor,
    save: tl.tensor,
    H: tl.constexpr,
    GATES: tl.constexpr,
    FORMAT: tl.constexpr,
    ROUNDING: tl.constexpr,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
    CHUNK: tl.constexpr,
    INPUTS: tl.constexpr,
    INPUT_FORMAT: tl.constexpr,
    INPUT_ROUNDING: tl.constexpr,
    ROUNDED: tl.constexpr,
    JOINS_INPUT: tl.constexpr,
    LEFT: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    """The forward pass. A large tile finishes PIECE units at a time, since all at once would spill."""
    top, left = corner(tl.program_id(0), H, ROWS, UNITS)
    row, unit = top + tl.arange(0, ROWS)[:, None], left + tl.arange(0, PIECE)[None, :]
    at = steps.locate(io, layer, row, unit, B, T, H)
    x, w_ih, state, w_hh = operands
    if ROUNDED and not INTERPRETED:
        cuda.gdc_wait()
    loaded = None
    if not ROUNDED:  # A large tile has no registers to hold these through its products.
        loaded = _load_cell(io, at, save, H, GATES)
        state += at.layer * at.B * H
    order = steps.load_restart(io, at, 0, H, GATES)
    unreset = _gate_products(
        state, w_hh, at, left, H, H, GATES, FORMAT, ROUNDING, UNITS, PIECE, CHUNK, ROUNDED, LEFT
    )
    of_state = ()
    for index in tl.static_range(len(unreset)):
        of_state += (tl.where(order[0] != 0, 0.0, unreset[index]),)
    starts = None
    if JOINS_INPUT:  # A GRU's new gate needs the two apart.
        starts = (of_state[0], tl.zeros_like(of_state[1])) if GATES == 3 else of_state
    chunk: tl.constexpr = FP32_CHUNK if INPUT_FORMAT == "fp32" else CHUNK
    of_input = _gate_products(
        x, w_ih, at, left, INPUTS, H, GATES, INPUT_FORMAT, INPUT_ROUNDING, UNITS, PIECE, chunk, ROUNDED, LEFT,
        starts,
    )  # fmt: skip

    if UNITS // PIECE <= 2:
        _finish(io, at, save, order, loaded, of_input, of_state, H, GATES, JOINS_INPUT, UNITS // PIECE)
    else:  # Four pieces in a row take Triton over a second to compile, and a loop over four is 6% slower.
        inputs, states = _piece(of_input, 0, 2), _piece(of_state, 0, 2)
        later_inputs, later_states = _piece(of_input, 1, 2), _piece(of_state, 1, 2)
        for half in range(2):
            here = steps.at_units(at, unit + half * (UNITS // 2), H)
            _finish(io, here, save, order, None, inputs, states, H, GATES, JOINS_INPUT, 2)
            inputs, states = later_inputs, later_states


@triton.jit
def _step_back(io: Backward, at: steps.Place, H: tl.constexpr, GATES: tl.constexpr) -> tl.tuple:
    dh, dc = steps.load_state(io.d_final, at, H, GATES)
    return steps.step_back(steps.load_saved(io, at, 0, H, GATES), dh, dc, GATES)


@triton.jit(do_not_specialize=["summed", "layer", "B", "T"])
def backward(
    io: Backward,
    summed: tl.tensor,
    layer: tl.tensor,
    B: tl.tensor,
    T: tl.tensor,
    H: tl.constexpr,
    GATES: tl.constexpr,
    FORMAT: tl.constexpr,
    ROUNDING: tl.constexpr,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """The backward pass of one step.

    The product needs the gates' gradients of all units. A program computes them rather than wait for them.
    `summed` is H, or 0 if nobody wants the gradient of the initial h, which is all that the product gives.
    """
    top, left = corner(tl.program_id(0), H, ROWS, UNITS)
    row = top + tl.arange(0, ROWS)[:, None]
    at = steps.locate(io, layer, row, left + tl.arange(0, UNITS)[None, :], B, T, H)
    planes, dh, dc = _step_back(io, at, H, GATES)
    steps.store_planes(io, at, 0, planes, H)
    total, w_hh = tl.zeros([ROWS, UNITS], tl.float32), steps.own(io.w_hh, at.direction)
    for first in range(0, summed, CHUNK):
        others = _step_back(io, steps.at_units(at, first + tl.arange(0, CHUNK)[None, :], H), H, GATES)[0]
        unit = first + tl.arange(0, CHUNK)[:, None]
        for gate in tl.static_range(GATES):
            weights = tl.load(w_hh + (gate * H + unit) * H + at.unit, (unit < H) & (at.unit < H), 0.0)
            total = add_product(others[4 - GATES + gate], weights, total, FORMAT, ROUNDING)
    dh += blocks_of(total, UNITS)[0]
    dh, dc = steps.cross_reset(io, at, 0, steps.load_reset(io.resets, at, 0), dh, dc, H, GATES)
    steps.store_state(io.d_initial, at, dh, dc, H, GATES)
