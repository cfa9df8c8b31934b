"""Products of operands as they lie in memory, rounded on the way, and the kernels that stand in for cuBLAS.

They serve small calls, where launches cost more than arithmetic. The input product also serves batch
invariance: cuBLAS orders its sums by the shape of the call, and here they always run from first to last.
"""

# mypy: disable-error-code="assignment, misc, var-annotated"
from typing import Any, NamedTuple

import triton
import triton.language as tl

from rnncheck.kernels.products import await_products, multiply, operand, peak_of, rounding_left, scale_of
from rnncheck.kernels.steps import own

# The sums of x's gradient are the longest, so its tiles are the smallest.
INPUT_ROWS, INPUT_COLUMNS = tl.constexpr(16), tl.constexpr(32)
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


class Folded(NamedTuple):
    """The buffers of the `fold` kernel."""

    d_gates: Any
    narrow: Any  # d_gates in 16 bits, or None
    parts: Any  # d_gates with every FOLD rows added up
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
    planes = Vectors(_own_rows(d_gates, N, 4 * H) + _plane_of(line, period, H, GATES), live, 4 * H)
    total = products(planes, (Vectors(data + column, column < size, size),), N, FORMAT, ROUNDING, CHUNK)[0]
    tl.store(result + line * size + column, total, live & (column < size))


@triton.jit
def _bias_gradients(
    io: tl.tuple, summands: tl.tensor, number: tl.tensor, N: tl.tensor, H: tl.constexpr, GATES: tl.constexpr
) -> None:
    """A tile of the biases' gradients, which are the column sums of `summands` [D, N, 4·H]."""
    line = number * BIAS_TILE + tl.arange(0, BIAS_TILE)
    start = _own_rows(summands, N, 4 * H) + line[None, :]
    sums = tl.zeros([_BIAS_ROWS, BIAS_TILE], tl.float32)
    for first in range(0, N, _BIAS_ROWS):
        row = first + tl.arange(0, _BIAS_ROWS)[:, None]
        sums += tl.load(start + row * (4 * H), (row < N) & (line[None, :] < 4 * H), 0.0)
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
    inputs: tl.tensor,
    H: tl.constexpr,
    GATES: tl.constexpr,
    FORMAT: tl.constexpr,
    ROUNDING: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    row, column = _tile(number, inputs, INPUT_ROWS, INPUT_COLUMNS)
    both = tl.zeros([INPUT_ROWS, INPUT_COLUMNS], tl.float32)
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


@triton.jit(do_not_specialize=["N", "inputs", "dx_end", "ih_end", "hh_end"])
def gradients(
    io: Gradients,
    N: tl.tensor,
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
) -> None:
    """The gradients of x, W_ih, W_hh and the biases in one launch. Programs take tiles in that order.

    One compiled kernel serves all the layers of a stack, since it knows only that ALIGNED divides `inputs`.
    """
    number, inputs = tl.program_id(0), inputs // ALIGNED * ALIGNED
    if number < dx_end:
        if tl.program_id(2) == 0:
            _input_gradient(io, number, N, inputs, H, GATES, FORMAT, ROUNDING, CHUNK)
    elif number < hh_end:
        is_input = number < ih_end
        result = tl.where(is_input, _own(io.dw_ih), _own(io.dw_hh))
        data = tl.where(is_input, io.x, _own_rows(io.entered, N, H))
        _weight_gradient(
            result, io.d_gates, data, number - tl.where(is_input, dx_end, ih_end), N,
            tl.where(is_input, inputs, H), tl.where(is_input, GATES * H, 4 * H),
            H, GATES, FORMAT, ROUNDING, ROWS, COLUMNS, CHUNK,
        )  # fmt: skip
    else:
        _bias_gradients(io, io.d_gates, number - hh_end, N, H, GATES)


@triton.jit(do_not_specialize=["N", "finishes"])
def fold(
    io: Folded, N: tl.tensor, finishes: tl.tensor, H: tl.constexpr, GATES: tl.constexpr, FORMAT: tl.constexpr
) -> None:
    """The biases' gradients as a tall column sum, in two launches of one kernel, which compiles sooner."""
    blocks = tl.cdiv(N, FOLD)
    if finishes != 0:
        _bias_gradients(io, io.parts, tl.program_id(0), blocks, H, GATES)
    else:
        block, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * FOLD + tl.arange(0, FOLD)
        sums = tl.zeros([32, FOLD], tl.float32)
        for first in tl.static_range(0, FOLD, 32):
            row = block * FOLD + first + tl.arange(0, 32)[:, None]
            here, live = row * (4 * H) + column[None, :], (row < N) & (column[None, :] < 4 * H)
            values = tl.load(_own_rows(io.d_gates, N, 4 * H) + here, live, 0.0)
            sums += values
            if io.narrow is not None:
                tl.store(
                    _own_rows(io.narrow, N, 4 * H) + here, operand(values, 0, FORMAT, "nearest")[0], live
                )
        tl.store(
            _own_rows(io.parts, blocks, 4 * H) + block * (4 * H) + column, tl.sum(sums, 0), column < 4 * H
        )
