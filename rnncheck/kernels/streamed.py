"""The streamed plan: every step is a tiled matrix product with the cell as its epilogue.

Weights and state stream through L2, so any size fits. The programs along the grid's first axis form a
team, which shares out the hidden units of ROWS batch rows and meets at a counter after each step. A
team of several needs a cooperative launch. A team of one waits for nobody.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from rnncheck.kernels import steps
from rnncheck.kernels.cells import advance
from rnncheck.kernels.products import multiply, operand
from rnncheck.kernels.steps import Backward, Forward, Place


class Packed(NamedTuple):
    """Weights as operands, cut in zero-padded tiles: [hidden tiles, chunks, blocks, UNITS, CHUNK]."""

    high: Any
    low: Any
    scale: Any  # lacks the last axis


@triton.jit
def _tile_offsets(FORMAT: tl.constexpr, UNITS: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    """A packed tile as [CHUNK, UNITS]. Tensor cores read along the summed axis, multiply-adds across it."""
    k = tl.arange(0, CHUNK)[:, None]
    unit = tl.arange(0, UNITS)[None, :]
    return k * UNITS + unit if FORMAT == "fp32" else unit * CHUNK + k


@triton.jit
def pack(
    w: tl.tensor,
    packed: Packed,
    UNIT_STRIDE: tl.constexpr,
    K_STRIDE: tl.constexpr,
    K: tl.constexpr,
    H: tl.constexpr,
    FORMAT: tl.constexpr,
    ROUNDING: tl.constexpr,
    UNITS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Pack blocks of H units by K. The grid is (hidden tiles, chunks, blocks)."""
    unit = tl.program_id(0).to(tl.int64) * UNITS + tl.arange(0, UNITS)[None, :]
    k = tl.program_id(1).to(tl.int64) * CHUNK + tl.arange(0, CHUNK)[:, None]
    w += (tl.program_id(2) * H + unit) * UNIT_STRIDE + k * K_STRIDE
    high, low, scale = operand(tl.load(w, (unit < H) & (k < K), 0.0), 0, FORMAT, ROUNDING)
    tile = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    tile = tile * tl.num_programs(2) + tl.program_id(2)
    here = tile * (UNITS * CHUNK) + _tile_offsets(FORMAT, UNITS, CHUNK)
    tl.store(packed.high + here, high)
    if ROUNDING == "split":
        tl.store(packed.low + here, low)
        if FORMAT == "fp16":
            tl.store(packed.scale + tile * UNITS + tl.arange(0, UNITS)[None, :], scale)


@triton.jit
def _products(
    vectors: tl.tensor,
    live: tl.tensor,
    packed: Packed,
    hidden_tile: tl.tensor,
    K: tl.constexpr,
    BLOCKS: tl.constexpr,
    FORMAT: tl.constexpr,
    ROUNDING: tl.constexpr,
    UNITS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tuple:
    """Multiply the K values behind each pointer in `vectors` [ROWS, 1] by each block of a hidden tile."""
    chunks: tl.constexpr = (K + CHUNK - 1) // CHUNK
    k = tl.arange(0, CHUNK)[None, :]
    totals = ()
    for _ in tl.static_range(BLOCKS):
        totals += (tl.zeros([vectors.shape[0], UNITS], tl.float32),)
    for chunk in range(chunks):
        wanted = live if K % CHUNK == 0 else live & (chunk * CHUNK + k < K)
        left = operand(tl.load(vectors + chunk * CHUNK + k, wanted, 0.0), 1, FORMAT, ROUNDING)
        updated = ()
        for block in tl.static_range(BLOCKS):
            tile = (tl.cast(hidden_tile, tl.int64) * chunks + chunk) * BLOCKS + block
            here = tile * (UNITS * CHUNK) + _tile_offsets(FORMAT, UNITS, CHUNK)
            high = tl.load(packed.high + here)
            low = tl.load(packed.low + here) if ROUNDING == "split" else high
            scale = 1.0
            if ROUNDING == "split" and FORMAT == "fp16":
                scale = tl.load(packed.scale + tile * UNITS + tl.arange(0, UNITS))[None, :]
            updated += (multiply(left, (high, low, scale), totals[block], FORMAT, ROUNDING),)
        totals = updated
    plain = ()
    for block in tl.static_range(BLOCKS):
        plain += (tl.split(tl.join(totals[block], totals[block]))[0],)
    return plain


@triton.jit
def _meet(counter: tl.tensor, meeting: tl.tensor) -> None:
    """Wait until the whole team has arrived for the `meeting`-th time, and see all that it has stored."""
    tl.debug_barrier()
    if tl.num_programs(0) > 1:
        tl.atomic_add(counter, 1, sem="release")
        while tl.atomic_add(counter, 0, sem="acquire") < tl.cast(meeting, tl.int64) * tl.num_programs(0):
            pass
        tl.debug_barrier()


@triton.jit
def _enter(
    io: Forward,
    at: Place,
    t: tl.tensor,
    save: tl.tensor,
    h: tl.tensor,
    c: tl.tensor,
    H: tl.constexpr,
    GATES: tl.constexpr,
) -> None:
    """Leave the state where step t will look for it: h in `entered`, c in `final`."""
    h, c = steps.restart(at, steps.load_restart(io, at, t, H, GATES), h, c)
    tl.store(io.entered + steps.offset(at, _slot(t, save), H), h, at.live & (t < at.T))
    tl.store(io.final + steps.offset(at, 0, H), h, at.live & (t == at.T))
    if GATES == 4:
        tl.store(io.final + steps.offset(at, 1, H), c, at.live)


@triton.jit
def _slot(t: tl.tensor, save: tl.tensor) -> tl.tensor:
    return tl.where(save != 0, t, t & 1)


@triton.jit(do_not_specialize=["first_row", "B", "T", "save"])
def forward(
    io: Forward,
    packed: Packed,
    counters: tl.tensor,
    first_row: tl.tensor,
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
) -> None:
    """`counters` is [teams, 16] of zeros: a cache line each."""
    tiles: tl.constexpr = (H + UNITS - 1) // UNITS
    row = first_row + tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    unit = tl.arange(0, UNITS)[None, :]
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        at = steps.locate(row, tile * UNITS + unit, B, T, H)
        h, c = steps.load_state(io.initial, at, H, GATES)
        _enter(io, at, 0, save, h, c, H, GATES)
    for t in range(T):
        _meet(counters + tl.program_id(1) * 16, t + 1)
        for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
            at = steps.locate(row, tile * UNITS + unit, B, T, H)
            lines = steps.locate(row, tile * UNITS + steps.line_starts(UNITS), B, T, H)
            steps.warm_gates(io.gates, lines, t, H, GATES)
            entered = io.entered + (_slot(t, save) * at.B + at.row) * H
            from_state = _products(entered, row < B, packed, tile, H, GATES, FORMAT, ROUNDING, UNITS, CHUNK)
            # A GRU needs its h, an LSTM its c.
            carried = entered + at.unit if GATES == 3 else io.final + steps.offset(at, 1, H)
            state = tl.load(carried, at.live, 0.0)
            from_input = steps.load_gates(io.gates, at, t, H, GATES)
            step = advance(from_input, from_state, steps.load_bias(io, at, H, GATES), state, state, GATES)
            _enter(io, at, t + 1, save, step[0], step[1], H, GATES)
            steps.record(io, at, t, save, step, H, GATES)


@triton.jit(do_not_specialize=["first_row", "B", "T"])
def backward(
    io: Backward,
    packed: Packed,
    counters: tl.tensor,
    first_row: tl.tensor,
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
    """Each round finishes step t+1 with its product, then starts step t. `d_initial` carries the state."""
    tiles: tl.constexpr = (H + UNITS - 1) // UNITS
    row = first_row + tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    unit = tl.arange(0, UNITS)[None, :]
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        at = steps.locate(row, tile * UNITS + unit, B, T, H)
        dh, dc = steps.load_state(io.d_final, at, H, GATES)
        planes, dh, dc = steps.step_back(steps.load_saved(io, at, T - 1, H, GATES), dh, dc, GATES)
        steps.store_planes(io, at, T - 1, planes, H)
        steps.store_state(io.d_initial, at, dh, dc, H, GATES)
    for done in range(T):
        t = T - 2 - done
        _meet(counters + tl.program_id(1) * 16, done + 1)
        for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
            at = steps.locate(row, tile * UNITS + unit, B, T, H)
            lines = steps.locate(row, tile * UNITS + steps.line_starts(UNITS), B, T, H)
            steps.warm_saved(io, lines, t, H, GATES)
            d_gates = io.d_gates + ((t + 1) * at.B + at.row) * (4 * H) + (4 - GATES) * H
            total = _products(d_gates, row < B, packed, tile, GATES * H, 1, FORMAT, ROUNDING, UNITS, CHUNK)
            dh, dc = steps.load_state(io.d_initial, at, H, GATES)
            dh = dh + total[0] if GATES == 3 else total[0]
            reset = steps.load_reset(io.resets, at, t + 1)
            saved = steps.load_saved(io, at, t, H, GATES)
            dh, dc = steps.cross_reset(io, at, t + 1, reset, dh, dc, H, GATES)
            planes, dh_before, dc_before = steps.step_back(saved, dh, dc, GATES)
            if t >= 0:
                steps.store_planes(io, at, t, planes, H)
            dh = tl.where(t >= 0, dh_before, dh)
            dc = tl.where(t >= 0, dc_before, dc)
            steps.store_state(io.d_initial, at, dh, dc, H, GATES)
