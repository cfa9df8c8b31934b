"""The streamed plan's matrix product, and the packing of W_hh that it reads."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from rnncheck.kernels.cells import parted
from rnncheck.kernels.products import await_products, loaded_operand, multiply, opaque, operand, scale_of


class Packed(NamedTuple):
    """Blocks of H units by K, in zero-padded tiles: [hidden tiles, chunks, blocks, UNITS, CHUNK]."""

    high: Any
    low: Any  # None unless split
    peaks: Any  # [blocks·H], or None unless scaled


@triton.jit
def _offsets(
    WIDTH: tl.constexpr, UNITS: tl.constexpr, CHUNK: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tensor:
    """Packed blocks as [CHUNK, WIDTH]. Tensor cores read along the summed axis, multiply-adds across it."""
    k = tl.arange(0, CHUNK)[:, None]
    unit = tl.arange(0, WIDTH)[None, :]
    return (unit // UNITS * CHUNK + k) * UNITS + unit % UNITS if FORMAT == "fp32" else unit * CHUNK + k


@triton.jit
def pack(
    packed: Packed,
    w: tl.tensor,
    TRANSPOSED: tl.constexpr,
    H: tl.constexpr,
    GATES: tl.constexpr,
    FORMAT: tl.constexpr,
    ROUNDING: tl.constexpr,
    UNITS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Fill `high` and `low`. The grid is (hidden tiles, chunks, blocks)."""
    unit = tl.program_id(0).to(tl.int64) * UNITS + tl.arange(0, UNITS)[None, :]
    k = tl.program_id(1).to(tl.int64) * CHUNK + tl.arange(0, CHUNK)[:, None]
    line = tl.program_id(2) * H + unit
    peak = 0 if packed.peaks is None else tl.load(packed.peaks + line, unit < H, 0)
    pointer = w + line + k * H if TRANSPOSED else w + line * H + k
    values = tl.load(pointer, (unit < H) & (k < (GATES * H if TRANSPOSED else H)), 0.0)
    high, low, _, _ = operand(values, peak, FORMAT, ROUNDING)
    tile = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    here = (tile * tl.num_programs(2) + tl.program_id(2)) * (UNITS * CHUNK) + _offsets(
        UNITS, UNITS, CHUNK, FORMAT
    )
    tl.store(packed.high + here, high)
    if packed.low is not None:
        tl.store(packed.low + here, low)


@triton.jit
def _halves(x: tl.tensor) -> tl.tuple:
    return tl.split(tl.permute(tl.reshape(x, [x.shape[0], 2, x.shape[1] // 2]), [0, 2, 1]))


@triton.jit
def blocks_of(total: tl.tensor, UNITS: tl.constexpr) -> tl.tuple:
    """Cut an accumulator into blocks.

    Even a lone block passes through a split. Otherwise Triton computes the cell in the tensor cores'
    layout, and converts every value that it loads or stores.
    """
    if total.shape[1] == UNITS:
        blocks = (tl.split(tl.join(total, total))[0],)
    elif total.shape[1] == 2 * UNITS:
        blocks = _halves(total)
    else:
        low, high = _halves(total)
        blocks = _halves(low) + _halves(high)
    return blocks


@triton.jit
def products(
    vectors: tl.tensor,
    live: tl.tensor,
    peak: tl.tensor,
    packed: Packed,
    tile: tl.tensor,
    K: tl.constexpr,
    BLOCKS: tl.constexpr,
    FORMAT: tl.constexpr,
    ROUNDING: tl.constexpr,
    UNITS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tuple:
    """Multiply the K values behind each pointer in `vectors` [ROWS, 1] by each block of a hidden tile."""
    chunks: tl.constexpr = (K + CHUNK - 1) // CHUNK
    # One wide product is the fastest. Three blocks go as two and one.
    span: tl.constexpr = 2 if BLOCKS == 3 else BLOCKS
    k = tl.arange(0, CHUNK)[None, :]
    totals = ()
    for first in tl.static_range(0, BLOCKS, span):
        totals += (tl.zeros([vectors.shape[0], UNITS * (span if first == 0 else 1)], tl.float32),)
    for chunk in range(chunks):
        wanted = live if K % CHUNK == 0 else live & (chunk * CHUNK + k < K)
        if FORMAT != "fp32" and ROUNDING == "nearest":
            await_products(vectors.shape[0])
        left = loaded_operand(tl.load(vectors + chunk * CHUNK + k, wanted, 0.0), peak, FORMAT, ROUNDING)
        updated = ()
        for group in tl.static_range(len(totals)):
            block = (tl.cast(tile, tl.int64) * chunks + chunk) * BLOCKS + group * span
            here = block * (UNITS * CHUNK) + _offsets(totals[group].shape[1], UNITS, CHUNK, FORMAT)
            high = tl.load(packed.high + here)
            low = high if packed.low is None else tl.load(packed.low + here)
            # Both scales are the same for every chunk, so they wait for the end.
            updated += (multiply(left, (high, low, 1.0, high), totals[group], FORMAT, ROUNDING),)
        totals = updated
    blocks = ()
    for group in tl.static_range(len(totals)):
        blocks += blocks_of(totals[group], UNITS)
    return blocks


@triton.constexpr_function
def _chunks_per_split(terms: int, chunk: int, splits: int) -> int:
    return -(-terms // (chunk * splits))


@triton.jit
def _load_chunks(
    packed: Packed,
    tile: tl.tensor,
    first: tl.tensor,
    COUNT: tl.constexpr,
    K: tl.constexpr,
    BLOCKS: tl.constexpr,
    UNITS: tl.constexpr,
    CHUNK: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tl.tuple:
    """COUNT chunks of a tile's blocks, as [units, CHUNK]. Zeros pad three blocks, and chunks past the end."""
    chunks: tl.constexpr = (K + CHUNK - 1) // CHUNK
    size: tl.constexpr = BLOCKS * UNITS * CHUNK
    unit = tl.arange(0, UNITS * (4 if BLOCKS == 3 else BLOCKS))[:, None]
    start = packed.high + (tl.cast(tile // SPLITS, tl.int64) * chunks + first) * size
    pointer = start + (unit * CHUNK + tl.arange(0, CHUNK)[None, :])
    weights = ()
    for index in tl.static_range(COUNT):
        if BLOCKS == 3:
            weights += (tl.load(pointer + index * size, unit < BLOCKS * UNITS, 0.0),)
        elif chunks % SPLITS == 0:
            weights += (tl.load(pointer + index * size),)
        else:
            weights += (tl.load(pointer + index * size, first < chunks - index, 0.0),)
    return weights


@triton.jit
def hold(
    packed: Packed,
    K: tl.constexpr,
    BLOCKS: tl.constexpr,
    UNITS: tl.constexpr,
    CHUNK: tl.constexpr,
    SPLITS: tl.constexpr,
    HELD: tl.constexpr,
) -> tl.tuple:
    """The last HELD chunks of this program's one tile, which stay on chip."""
    stop = (tl.program_id(0) % SPLITS + 1) * _chunks_per_split(K, CHUNK, SPLITS)
    return _load_chunks(packed, tl.program_id(0), stop - HELD, HELD, K, BLOCKS, UNITS, CHUNK, SPLITS)


@triton.jit
def _load_terms(
    vectors: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    COUNT: tl.constexpr,
    K: tl.constexpr,
    CHUNK: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tl.tuple:
    """COUNT chunks of the vectors. They share their pointers, since Triton's time grows fast with each."""
    k = tl.arange(0, CHUNK)[None, :]
    pointer, terms = vectors + first * CHUNK + k, ()
    for index in tl.static_range(COUNT):
        wanted = live if K % (CHUNK * SPLITS) == 0 else live & (first * CHUNK + k < K - index * CHUNK)
        terms += (tl.load(pointer + index * CHUNK, wanted, 0.0),)
    return terms


@triton.jit
def _added(total: tl.tensor, terms: tl.tensor, weights: tl.tensor, LEFT: tl.constexpr) -> tl.tensor:
    left, right = (weights, terms) if LEFT else (terms, weights)
    return tl.dot(left, tl.trans(right), total, input_precision="tf32")


@triton.jit
def relayed_products(
    vectors: tl.tensor,
    live: tl.tensor,
    packed: Packed,
    held: tl.tuple,
    tile: tl.tensor,
    K: tl.constexpr,
    BLOCKS: tl.constexpr,
    UNITS: tl.constexpr,
    CHUNK: tl.constexpr,
    SPLITS: tl.constexpr,
    HELD: tl.constexpr,
    LEFT: tl.constexpr,
) -> tl.tuple:
    """`products`, for vectors that are rounded already.

    With SPLITS, that many numbers in a row stand for one tile, and each for a part of its sums.
    Hopper's fast products need 64 rows on the left, so with fewer rows the weights go on the LEFT.
    """
    part: tl.constexpr = _chunks_per_split(K, CHUNK, SPLITS)
    rows: tl.constexpr = vectors.shape[0]
    width: tl.constexpr = UNITS * (4 if BLOCKS == 3 else BLOCKS)
    start = tile % SPLITS * part
    last_terms = _load_terms(vectors, live, start + (part - HELD), HELD, K, CHUNK, SPLITS)
    total = tl.zeros([width, rows] if LEFT else [rows, width], tl.float32)
    for number in range(part - HELD):
        terms = _load_terms(vectors, live, start + number, 1, K, CHUNK, SPLITS)[0]
        weights = _load_chunks(packed, tile, start + number, 1, K, BLOCKS, UNITS, CHUNK, SPLITS)[0]
        total = _added(total, terms, weights, LEFT)
    # Otherwise Triton would wait for these loads before the loop, to put them in shared memory.
    arrived = ()
    for index in tl.static_range(HELD):
        arrived += (opaque(last_terms[index]),)
    for index in tl.static_range(HELD):
        total = _added(total, arrived[index], held[index], LEFT)
    if LEFT and BLOCKS > 1:
        blocks = parted(tl.permute(tl.reshape(total, [2, 2, UNITS, rows]), [3, 2, 0, 1]))
    else:
        blocks = blocks_of(tl.trans(total) if LEFT else total, UNITS)
    return blocks[:BLOCKS]


@triton.jit
def load_scales(packed: Packed, unit: tl.tensor, BLOCKS: tl.constexpr, H: tl.constexpr) -> tl.tuple:
    peaks = ()
    for block in tl.static_range(BLOCKS):
        peaks += (0 if packed.peaks is None else tl.load(packed.peaks + block * H + unit, unit < H, 0),)
    return peaks


@triton.jit
def unscale(blocks: tl.tuple, zeros: tl.tensor, peak: tl.tensor, peaks: tl.tuple, packed: Packed) -> tl.tuple:
    results = ()
    for block in tl.static_range(len(blocks)):
        result = blocks[block] + zeros
        if packed.peaks is not None:
            result = result * scale_of(peaks[block]) * scale_of(peak)
        results += (result,)
    return results
