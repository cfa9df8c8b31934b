"""The streamed plan's matrix product, and the packing of W_hh that it reads."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from rnncheck.kernels.products import loaded_operand, multiply, operand, scale_of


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
    SPLITS: tl.constexpr = 1,
    PADDED: tl.constexpr = False,
) -> tl.tuple:
    """Multiply the K values behind each pointer in `vectors` [ROWS, 1] by each block of a hidden tile.

    With SPLITS, that many numbers in a row stand for one tile, and each for a part of its sums.
    """
    chunks: tl.constexpr = (K + CHUNK - 1) // CHUNK
    part: tl.constexpr = (chunks + SPLITS - 1) // SPLITS
    start = 0 if SPLITS == 1 else tile % SPLITS * part
    stop = chunks if SPLITS == 1 else tl.minimum(start + part, chunks)
    # One wide product is the fastest. Three blocks go as two and one, or PADDED with a block of zeros.
    span: tl.constexpr = 1 if BLOCKS == 1 else 4 if BLOCKS == 4 or PADDED else 2
    k = tl.arange(0, CHUNK)[None, :]
    totals = ()
    for first in tl.static_range(0, BLOCKS, span):
        totals += (tl.zeros([vectors.shape[0], UNITS * (span if first == 0 else 1)], tl.float32),)
    for chunk in range(start, stop):
        wanted = live if K % CHUNK == 0 else live & (chunk * CHUNK + k < K)
        left = loaded_operand(tl.load(vectors + chunk * CHUNK + k, wanted, 0.0), peak, FORMAT, ROUNDING)
        updated = ()
        for group in tl.static_range(len(totals)):
            block = (tl.cast(tile // SPLITS, tl.int64) * chunks + chunk) * BLOCKS + group * span
            here = block * (UNITS * CHUNK) + _offsets(totals[group].shape[1], UNITS, CHUNK, FORMAT)
            if span > BLOCKS:
                high = tl.load(packed.high + here, tl.arange(0, span * UNITS)[None, :] < BLOCKS * UNITS, 0.0)
            else:
                high = tl.load(packed.high + here)
            low = high if packed.low is None else tl.load(packed.low + here)
            # Both scales are the same for every chunk, so they wait for the end.
            updated += (multiply(left, (high, low, 1.0, high), totals[group], FORMAT, ROUNDING),)
        totals = updated
    blocks = ()
    for group in tl.static_range(len(totals)):
        blocks += blocks_of(totals[group], UNITS)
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
