"""Products of operands as they lie in memory, rounded on the way, and the kernels that stand in for cuBLAS.

They serve small calls, where launches cost more than arithmetic. The input product also serves batch
invariance: cuBLAS orders its sums by the shape of the call, and here they always run from first to last.
"""

# mypy: disable-error-code="assignment, misc, var-annotated"
from typing import Any, NamedTuple

import triton
import triton.language as tl

from rnncheck.kernels.products import multiply, operand, peak_of, scale_of

# The sums of x's gradient are the longest, so its tiles are the smallest.
INPUT_ROWS, INPUT_COLUMNS = tl.constexpr(16), tl.constexpr(32)
BIAS_TILE = tl.constexpr(32)
FOLD = tl.constexpr(128)


class Vectors(NamedTuple):
    """One side of a product: a column of pointers on the left, and a row of them on the right."""

    start: Any
    live: Any
    stride: Any  # along the summed axis


class Projection(NamedTuple):
    x: Any  # [N, I], for N = T·B
    w_ih: Any  # one for each direction
    gates: Any  # [D, N, WIDTH]


class Gradients(NamedTuple):
    """The buffers of the `gradients` kernel. The last five are results, and None where unwanted.

    The weights and their gradients come as one tensor for each direction.
    """

    d_gates: Any  # [D, N, 4·H], in the planes of `cells.cell_backward`
    x: Any
    entered: Any
    w_ih: Any
    dx: Any = None
    dw_ih: Any = None
    dw_hh: Any = None
    db_ih: Any = None
    db_hh: Any = None


class Folded(NamedTuple):
    sums: Any  # d_gates with every FOLD rows added up
    narrow: Any  # d_gates in 16 bits, or None


@triton.jit
def add_product(
    left: tl.tensor, right: tl.tensor, total: tl.tensor, FORMAT: tl.constexpr, ROUNDING: tl.constexpr
) -> tl.tensor:
    rows = operand(left, peak_of(left, 1), FORMAT, ROUNDING)
    return multiply(rows, operand(right, peak_of(right, 0), FORMAT, ROUNDING), total, FORMAT, ROUNDING)


@triton.jit
def _peaks(vectors: tl.tuple, K: tl.tensor, AXIS: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    start, live, stride = vectors
    peaks = tl.zeros(start.shape, tl.int32)
    for first in range(0, K, CHUNK):
        k = first + tl.expand_dims(tl.arange(0, CHUNK), 1 - AXIS)
        peaks = tl.maximum(peaks, peak_of(tl.load(start + k * stride, live & (k < K), 0.0), AXIS))
    return peaks


@triton.jit
def _unscaled(x: tl.tensor, peak: tl.tensor, FORMAT: tl.constexpr, ROUNDING: tl.constexpr) -> tl.tuple:
    high, low, _, twin = operand(x, peak, FORMAT, ROUNDING)
    return high, low, 1.0, twin


@triton.jit
def products(
    left: Vectors,
    rights: tl.tuple,
    K: tl.tensor,
    FORMAT: tl.constexpr,
    ROUNDING: tl.constexpr,
    CHUNK: tl.constexpr,
    starts: tl.tuple = None,
) -> tl.tuple:
    """The dot products of the K values behind each pointer on the left with those of each of `rights`.

    The sums begin at zero, or at `starts`.
    An fp16 split scales whole vectors, as the streamed plan does, and so has that plan's bits.
    """
    scaled: tl.constexpr = FORMAT == "fp16" and ROUNDING == "split"
    left_peaks = _peaks(left, K, 1, 4 * CHUNK) if scaled else 0
    totals, right_peaks = (), ()
    for index in tl.static_range(len(rights)):
        right_peaks += (_peaks(rights[index], K, 0, 2 * CHUNK) if scaled else 0,)
        totals += (tl.zeros([left.start.shape[0], rights[index][0].shape[1]], tl.float32),)
    if starts is not None:
        totals = starts
    for first in range(0, K, CHUNK):
        across = first + tl.arange(0, CHUNK)[None, :]
        down = first + tl.arange(0, CHUNK)[:, None]
        rows = tl.load(left.start + across * left.stride, left.live & (across < K), 0.0)
        data = _unscaled(rows, left_peaks, FORMAT, ROUNDING)
        updated = ()
        for index in tl.static_range(len(rights)):
            start, live, stride = rights[index]  # Inside a tuple, Triton 3.6 forgets their names.
            columns = tl.load(start + down * stride, live & (down < K), 0.0)
            weights = _unscaled(columns, right_peaks[index], FORMAT, ROUNDING)
            updated += (multiply(data, weights, totals[index], FORMAT, ROUNDING),)
        totals = updated
    results = ()
    for index in tl.static_range(len(rights)):
        total = totals[index]
        results += (total * scale_of(right_peaks[index]) * scale_of(left_peaks) if scaled else total,)
    return results


@triton.jit
def corner(number: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """The first row and column of a tile of a matrix, where tiles are numbered row by row."""
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    return (number // across).to(tl.int64) * ROWS, number % across * COLUMNS


@triton.jit
def _tile(number: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    top, left = corner(number, WIDTH, ROWS, COLUMNS)
    return top + tl.arange(0, ROWS)[:, None], left + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def _own(by_direction: tl.tuple) -> tl.tensor:
    """The tensor of this program's direction, which is the grid's third axis."""
    return tl.where(tl.program_id(2) == 0, by_direction[0], by_direction[len(by_direction) - 1])


@triton.jit
def _own_rows(buffer: tl.tensor, N: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """The start of this program's direction in a [D, N, WIDTH] buffer."""
    return buffer + tl.program_id(2).to(tl.int64) * N * WIDTH


@triton.jit(do_not_specialize=["N"])
def project(
    io: Projection,
    N: tl.tensor,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    FORMAT: tl.constexpr,
    ROUNDING: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    """A tile of the input product. With TRANSPOSED, `io.w_ih` is [I, WIDTH], which suits multiply-adds."""
    row, line = _tile(tl.program_id(0), WIDTH, ROWS, COLUMNS)
    x = Vectors(io.x + row * INPUTS, row < N, 1)
    w_ih = _own(io.w_ih)
    if TRANSPOSED:
        weights = Vectors(w_ih + line, line < WIDTH, WIDTH)
    else:
        weights = Vectors(w_ih + line.to(tl.int64) * INPUTS, line < WIDTH, 1)
    total = products(x, (weights,), INPUTS, FORMAT, ROUNDING, CHUNK)[0]
    tl.store(_own_rows(io.gates, N, WIDTH) + row * WIDTH + line, total, (row < N) & (line < WIDTH))


@triton.jit
def _weight_gradient(
    results: tl.tuple,
    d_gates: tl.tensor,
    data: tl.tensor,
    number: tl.tensor,
    N: tl.tensor,
    SIZE: tl.constexpr,
    PERIOD: tl.constexpr,
    H: tl.constexpr,
    GATES: tl.constexpr,
    FORMAT: tl.constexpr,
    ROUNDING: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """A tile of d_gatesᵀ·data, for data [N, SIZE]."""
    if results is not None:
        line, column = _tile(number, SIZE, ROWS, COLUMNS)
        live = line < GATES * H
        planes = Vectors(_own_rows(d_gates, N, 4 * H) + _plane_of(line, PERIOD, H, GATES), live, 4 * H)
        columns = Vectors(data + column, column < SIZE, SIZE)
        total = products(planes, (columns,), N, FORMAT, ROUNDING, CHUNK)[0]
        tl.store(_own(results) + line * SIZE + column, total, live & (column < SIZE))


@triton.jit
def _plane_of(line: tl.tensor, PERIOD: tl.constexpr, H: tl.constexpr, GATES: tl.constexpr) -> tl.tensor:
    """The place of a weight row's gradient in d_gates. PERIOD is GATES·H for W_ih, and 4·H for W_hh."""
    return line if GATES == 4 else (line + H) % PERIOD


@triton.jit
def _bias_gradients(
    io: Gradients, line: tl.tensor, N: tl.tensor, H: tl.constexpr, GATES: tl.constexpr
) -> None:
    """Store the biases' gradients at `line`, which counts through all four planes."""
    d_gates = _own_rows(io.d_gates, N, 4 * H)
    sums = tl.zeros([128, line.shape[0]], tl.float32)
    for first in range(0, N, 128):
        row = first + tl.arange(0, 128)[:, None]
        sums += tl.load(d_gates + row * (4 * H) + line[None, :], (row < N) & (line[None, :] < 4 * H), 0.0)
    total = tl.sum(sums, 0)
    turn: tl.constexpr = (4 - GATES) * H
    if io.db_ih is not None:
        tl.store(_own(io.db_ih) + (line + GATES * H - turn) % (GATES * H), total, line < GATES * H)
    if io.db_hh is not None:
        tl.store(_own(io.db_hh) + line - turn, total, (line >= turn) & (line < 4 * H))


@triton.jit
def _input_gradient(
    io: Gradients,
    number: tl.tensor,
    N: tl.tensor,
    INPUTS: tl.constexpr,
    H: tl.constexpr,
    GATES: tl.constexpr,
    FORMAT: tl.constexpr,
    ROUNDING: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    if io.dx is not None:
        row, column = _tile(number, INPUTS, INPUT_ROWS, INPUT_COLUMNS)
        total = tl.zeros([INPUT_ROWS, INPUT_COLUMNS], tl.float32)
        for direction in tl.static_range(len(io.w_ih)):
            d_gates, w_ih = io.d_gates + (row + direction * N) * (4 * H), io.w_ih[direction]
            for first in range(0, GATES * H, CHUNK):
                across = first + tl.arange(0, CHUNK)[None, :]
                down = first + tl.arange(0, CHUNK)[:, None]
                plane = _plane_of(across, GATES * H, H, GATES)
                left = tl.load(d_gates + plane, (row < N) & (across < GATES * H), 0.0)
                right = tl.load(w_ih + down * INPUTS + column, (column < INPUTS) & (down < GATES * H), 0.0)
                total = add_product(left, right, total, FORMAT, ROUNDING)
        tl.store(io.dx + row * INPUTS + column, total, (row < N) & (column < INPUTS))


@triton.jit(do_not_specialize=["N", "dx_end", "ih_end", "hh_end"])
def gradients(
    io: Gradients,
    N: tl.tensor,
    dx_end: tl.tensor,
    ih_end: tl.tensor,
    hh_end: tl.tensor,
    INPUTS: tl.constexpr,
    H: tl.constexpr,
    GATES: tl.constexpr,
    FORMAT: tl.constexpr,
    ROUNDING: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """The gradients of x, W_ih, W_hh and the biases in one launch. Programs take tiles in that order."""
    number = tl.program_id(0)
    if number < dx_end:
        if tl.program_id(2) == 0:
            _input_gradient(io, number, N, INPUTS, H, GATES, FORMAT, ROUNDING, CHUNK)
    elif number < ih_end:
        _weight_gradient(
            io.dw_ih, io.d_gates, io.x, number - dx_end, N,
            INPUTS, GATES * H, H, GATES, FORMAT, ROUNDING, ROWS, COLUMNS, CHUNK,
        )  # fmt: skip
    elif number < hh_end:
        entered = None if io.entered is None else _own_rows(io.entered, N, H)
        _weight_gradient(
            io.dw_hh, io.d_gates, entered, number - ih_end, N,
            H, 4 * H, H, GATES, FORMAT, ROUNDING, ROWS, COLUMNS, CHUNK,
        )  # fmt: skip
    else:
        _bias_gradients(io, (number - hh_end) * BIAS_TILE + tl.arange(0, BIAS_TILE), N, H, GATES)


@triton.jit(do_not_specialize=["N"])
def fold(io: Folded, d_gates: tl.tensor, N: tl.tensor, WIDTH: tl.constexpr, FORMAT: tl.constexpr) -> None:
    """The first round of a tall column sum, which `gradients` then finishes."""
    block = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * FOLD + tl.arange(0, FOLD)
    sums = tl.zeros([32, FOLD], tl.float32)
    for first in tl.static_range(0, FOLD, 32):
        row = block * FOLD + first + tl.arange(0, 32)[:, None]
        here, live = row * WIDTH + column[None, :], (row < N) & (column[None, :] < WIDTH)
        values = tl.load(_own_rows(d_gates, N, WIDTH) + here, live, 0.0)
        sums += values
        if io.narrow is not None:
            tl.store(_own_rows(io.narrow, N, WIDTH) + here, operand(values, 0, FORMAT, "nearest")[0], live)
    tl.store(
        _own_rows(io.sums, tl.num_programs(0), WIDTH) + block * WIDTH + column,
        tl.sum(sums, 0),
        column < WIDTH,
    )
