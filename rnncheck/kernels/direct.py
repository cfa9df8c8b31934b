"""Products of operands as they lie in memory, rounded on the way, and the kernels that stand in for cuBLAS.

They serve small and narrow layers, where launches cost more than arithmetic. The input product also serves
batch invariance: cuBLAS orders its sums by the shape of the call, and here they run from first to last.
"""

# mypy: disable-error-code="assignment, misc, var-annotated"
from typing import Any, NamedTuple

import triton
import triton.language as tl

from rnncheck.kernels.products import await_products, multiply, operand, peak_of, rounding_left, scale_of
from rnncheck.kernels.steps import own

INPUT_COLUMNS = tl.constexpr(32)
BIAS_TILE, _BIAS_ROWS = tl.constexpr(8), tl.constexpr(512)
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


class Parts(NamedTuple):
    """The buffers of the `add_parts` kernel. All but the first are results, as in `Gradients`."""

    parts: Any  # [D, parts, size]. In each part, the gradients of both biases, W_ih and W_hh lie end to end.
    dw_ih: Any
    dw_hh: Any
    db_ih: Any
    db_hh: Any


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
    LEFT_ROUNDED: tl.constexpr = False,
    RIGHT_ROUNDED: tl.constexpr = False,
) -> tl.tuple:
    """The dot products of the K values behind each pointer on the left with those of each of `rights`.

    The sums begin at zero, or at `starts`. The right side may be rounded already, and then the left too.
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
    # ptxas takes seconds to unroll a long loop of large tiles, for no gain. The grid's 1 hides its length.
    is_long: tl.constexpr = LEFT_ROUNDED and totals[0].numel >= 128 * 128 and K > 8 * CHUNK
    is_whole: tl.constexpr = is_long and K % CHUNK == 0
    for first in range(0, K * tl.num_programs(1) if is_long else K, CHUNK):
        across = first + tl.arange(0, CHUNK)[None, :]
        down = first + tl.arange(0, CHUNK)[:, None]
        if RIGHT_ROUNDED and not LEFT_ROUNDED:
            await_products(left.start.shape[0])
        wanted = left.live if is_whole else left.live & (across < K)
        rows = tl.load(left.start + across * left.stride, wanted, 0.0)
        data = _unscaled(rows, left_peaks, FORMAT, rounding_left(ROUNDING, LEFT_ROUNDED))
        updated = ()
        for index in tl.static_range(len(rights)):
            start, live, stride = rights[index]  # Inside a tuple, Triton 3.6 forgets their names.
            columns = tl.load(start + down * stride, live if is_whole else live & (down < K), 0.0)
            weights = _unscaled(columns, right_peaks[index], FORMAT, rounding_left(ROUNDING, RIGHT_ROUNDED))
            updated += (multiply(data, weights, totals[index], FORMAT, ROUNDING),)
        totals = updated
    results = ()
    for index in tl.static_range(len(rights)):
        total = totals[index]
        results += (total * scale_of(right_peaks[index]) * scale_of(left_peaks) if scaled else total,)
    return results


@triton.jit
def corner(number: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """The first row and column of a tile of a matrix, where tiles are numbered row by row."""
    across = (width + COLUMNS - 1) // COLUMNS
    return (number // across).to(tl.int64) * ROWS, number % across * COLUMNS


@triton.jit
def _tile(number: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    top, left = corner(number, width, ROWS, COLUMNS)
    return top + tl.arange(0, ROWS)[:, None], left + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def _own(by_direction: tl.tuple) -> tl.tensor:
    """The tensor of this program's direction, which is the grid's third axis."""
    return own(by_direction, tl.program_id(2))


@triton.jit
def _own_rows(buffer: tl.tensor, N: tl.tensor, width: tl.tensor) -> tl.tensor:
    """The start of this program's direction in a [D, N, width] buffer."""
    return buffer + tl.program_id(2).to(tl.int64) * N * width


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
def _plane_of(line: tl.tensor, period: tl.tensor, H: tl.constexpr, GATES: tl.constexpr) -> tl.tensor:
    """The place of a weight row's gradient in d_gates. The period is GATES·H for W_ih, and 4·H for W_hh."""
    return line if GATES == 4 else tl.where(line + H < period, line + H, line + H - period)


@triton.jit
def _weight_gradient(
    result: tl.tensor,
    d_gates: tl.tensor,
    data: tl.tensor,
    number: tl.tensor,
    N: tl.tensor,
    size: tl.tensor,
    period: tl.tensor,
    H: tl.constexpr,
    GATES: tl.constexpr,
    FORMAT: tl.constexpr,
    ROUNDING: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """A tile of d_gatesᵀ·data, for data [N, size]."""
    line, column = _tile(number, size, ROWS, COLUMNS)
    live = line < GATES * H
    planes = Vectors(d_gates + _plane_of(line, period, H, GATES), live, 4 * H)
    total = products(planes, (Vectors(data + column, column < size, size),), N, FORMAT, ROUNDING, CHUNK)[0]
    tl.store(result + line * size + column, total, live & (column < size))


@triton.jit
def _store_biases(
    db_ih: tl.tensor,
    db_hh: tl.tensor,
    line: tl.tensor,
    total: tl.tensor,
    H: tl.constexpr,
    GATES: tl.constexpr,
) -> None:
    """Store sums of the columns of d_gates as the biases' gradients, in torch's order."""
    turn: tl.constexpr = (4 - GATES) * H
    if db_ih is not None:
        tl.store(db_ih + (line + GATES * H - turn) % (GATES * H), total, line < GATES * H)
    if db_hh is not None:
        tl.store(db_hh + line - turn, total, (line >= turn) & (line < 4 * H))


@triton.jit
def _column_sums(
    matrix: tl.tensor, column: tl.tensor, N: tl.tensor, width: tl.tensor, ROWS: tl.constexpr
) -> tl.tensor:
    """The sums of some columns of a matrix [N, width], which is read ROWS rows at a time."""
    sums = tl.zeros([ROWS, column.shape[0]], tl.float32)
    for first in range(0, N, ROWS):
        row = first + tl.arange(0, ROWS)[:, None].to(tl.int64)
        sums += tl.load(matrix + row * width + column[None, :], (row < N) & (column[None, :] < width), 0.0)
    return tl.sum(sums, 0)


@triton.jit
def _input_gradient(
    io: Gradients,
    number: tl.tensor,
    N: tl.tensor,
    inputs: tl.tensor,
    H: tl.constexpr,
    GATES: tl.constexpr,
    FORMAT: tl.constexpr,
    ROUNDING: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    row, column = _tile(number, inputs, ROWS, INPUT_COLUMNS)
    both = tl.zeros([ROWS, INPUT_COLUMNS], tl.float32)
    for direction in range(len(io.w_ih)):
        d_gates = io.d_gates + (row + direction * N) * (4 * H)
        w_ih = own(io.w_ih, direction)
        total = tl.zeros_like(both)  # Apart, the directions have the bits that they have when traced.
        for first in range(0, GATES * H, CHUNK):
            across = first + tl.arange(0, CHUNK)[None, :]
            down = first + tl.arange(0, CHUNK)[:, None]
            plane = _plane_of(across, GATES * H, H, GATES)
            left = tl.load(d_gates + plane, (row < N) & (across < GATES * H), 0.0)
            right = tl.load(w_ih + down * inputs + column, (column < inputs) & (down < GATES * H), 0.0)
            total = add_product(left, right, total, FORMAT, ROUNDING)
        both += total
    tl.store(io.dx + row * inputs + column, both, (row < N) & (column < inputs))


@triton.jit(do_not_specialize=["N", "span", "inputs", "dx_end", "ih_end", "hh_end"])
def gradients(
    io: Gradients,
    parts: tl.tensor,
    N: tl.tensor,
    span: tl.tensor,
    inputs: tl.tensor,
    dx_end: tl.tensor,
    ih_end: tl.tensor,
    hh_end: tl.tensor,
    ALIGNED: tl.constexpr,
    H: tl.constexpr,
    GATES: tl.constexpr,
    FORMAT: tl.constexpr,
    ROUNDING: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
    INPUT_ROWS: tl.constexpr,
) -> None:
    """The gradients of x, W_ih, W_hh and the biases in one launch. Programs take tiles in that order.

    Given `parts`, the grid's second axis shares out the N rows, `span` to each, and `add_parts` must follow.
    One compiled kernel serves all the layers of a stack, since it knows only that ALIGNED divides `inputs`.
    """
    number, inputs = tl.program_id(0), inputs // ALIGNED * ALIGNED
    top = tl.program_id(1).to(tl.int64) * span
    rows, d_gates = tl.minimum(span, N - top).to(tl.int32), _own_rows(io.d_gates, N, 4 * H) + top * (4 * H)
    if parts is None:
        dw_ih, dw_hh = _own(io.dw_ih), _own(io.dw_hh)
        db_ih = None if io.db_ih is None else _own(io.db_ih)
        db_hh = None if io.db_hh is None else _own(io.db_hh)
    else:
        size = GATES * H * (2 + inputs + H)
        db_ih = _own_rows(parts, tl.num_programs(1), size) + tl.program_id(1) * size
        db_hh, dw_ih, dw_hh = db_ih + GATES * H, db_ih + GATES * H * 2, db_ih + GATES * H * (2 + inputs)
    if number < dx_end:
        if tl.program_id(2) == 0:
            tile = tl.program_id(1) * dx_end + number
            _input_gradient(io, tile, N, inputs, H, GATES, FORMAT, ROUNDING, INPUT_ROWS, CHUNK)
    elif number < ih_end:
        x, tile = io.x + top * inputs, number - dx_end
        _weight_gradient(
            dw_ih, d_gates, x, tile, rows, inputs, GATES * H, H, GATES, FORMAT, ROUNDING, ROWS, COLUMNS, CHUNK
        )
    elif number < hh_end:
        h, tile = _own_rows(io.entered, N, H) + top * H, number - ih_end
        _weight_gradient(
            dw_hh, d_gates, h, tile, rows, H, 4 * H, H, GATES, FORMAT, ROUNDING, ROWS, COLUMNS, CHUNK
        )
    else:
        line = (number - hh_end) * BIAS_TILE + tl.arange(0, BIAS_TILE)
        _store_biases(db_ih, db_hh, line, _column_sums(d_gates, line, rows, 4 * H, _BIAS_ROWS), H, GATES)


@triton.jit(do_not_specialize=["N"])
def fold(buffers: tl.tuple, N: tl.tensor, H: tl.constexpr, GATES: tl.constexpr, FORMAT: tl.constexpr) -> None:
    """The biases' gradients in parts of FOLD rows, and d_gates in 16 bits if `narrow` is given."""
    d_gates, narrow, parts = buffers
    block, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * FOLD + tl.arange(0, FOLD)
    sums = tl.zeros([32, FOLD], tl.float32)
    for first in tl.static_range(0, FOLD, 32):
        row = block * FOLD + first + tl.arange(0, 32)[:, None]
        here, live = row * (4 * H) + column[None, :], (row < N) & (column[None, :] < 4 * H)
        values = tl.load(_own_rows(d_gates, N, 4 * H) + here, live, 0.0)
        sums += values
        if narrow is not None:
            tl.store(_own_rows(narrow, N, 4 * H) + here, operand(values, 0, FORMAT, "nearest")[0], live)
    db_ih = _own_rows(parts, tl.num_programs(0), 2 * GATES * H) + block * (2 * GATES * H)
    _store_biases(db_ih, db_ih + GATES * H, column, tl.sum(sums, 0), H, GATES)


@triton.jit
def _store_share(
    result: tl.tuple, index: tl.tensor, total: tl.tensor, first: tl.tensor, stop: tl.tensor
) -> None:
    if result is not None:
        tl.store(_own(result) + index - first, total, (index >= first) & (index < stop))


@triton.jit(do_not_specialize=["count", "size", "inputs"])
def add_parts(
    io: Parts,
    count: tl.tensor,
    size: tl.tensor,
    inputs: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Add up `count` parts of the gradients in a fixed order, which atomic additions would not keep."""
    index = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    size = size // WIDTH * WIDTH  # This changes nothing, but tells Triton that the parts are aligned.
    total = _column_sums(_own_rows(io.parts, count, size), index, count, size, ROWS)
    _store_share(io.db_ih, index, total, 0, WIDTH)
    _store_share(io.db_hh, index, total, WIDTH, 2 * WIDTH)
    _store_share(io.dw_ih, index, total, 2 * WIDTH, (2 + inputs) * WIDTH)
    _store_share(io.dw_hh, index, total, (2 + inputs) * WIDTH, size)
