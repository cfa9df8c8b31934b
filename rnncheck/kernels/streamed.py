"""The streamed plan: every step is a tiled matrix product with the cell as its epilogue.

The state streams through L2, and so do the weights that a program cannot hold, so any size fits. The
programs along the grid's first axis form a team, which shares out the hidden units of ROWS batch rows and
meets at a counter once per step. A team of several needs a cooperative launch. A team of one waits for
nobody.

Whatever does not depend on the others is loaded before the wait, and whatever they do not need is stored
after the arrival. A team's mail is a counter on a cache line of its own, then [2, ROWS] words for the
peak of each row, by which the fp16 split scales the next product.

Where the plan rounds ahead, the next product's operand goes round the two slots of `relay`, [2, B, K].
"""

import triton
import triton.language as tl

from rnncheck.kernels import steps
from rnncheck.kernels.cells import cell_forward
from rnncheck.kernels.products import operand, peak_of
from rnncheck.kernels.steps import Backward, Forward, Place
from rnncheck.kernels.tiles import Packed, hold, load_scales, products, relayed_products, unscale


@triton.constexpr_function
def _loads_early(elements_per_warp: int, operand_format: str) -> bool:
    """Whether a tile leaves enough registers to hold a step's inputs through its product."""
    return elements_per_warp <= (128 if operand_format == "fp32" else 256)


@triton.jit
def _arrive(mail: tl.tensor, tile: tl.tensor, TILES: tl.constexpr) -> None:
    """After this program's last tile, tell the team that what it has stored is there to read."""
    if tile + tl.num_programs(0) >= TILES:
        tl.debug_barrier()
        if tl.num_programs(0) > 1:
            tl.atomic_add(mail, 1, sem="release")


@triton.jit
def _wait(mail: tl.tensor, tile: tl.tensor, arrivals: tl.tensor) -> None:
    """Before this program's first tile, wait until the whole team has arrived so many times."""
    if (tile == tl.program_id(0)) & (tl.num_programs(0) > 1):
        while tl.atomic_add(mail, 0, sem="acquire") < tl.cast(arrivals, tl.int64) * tl.num_programs(0):
            pass
        tl.debug_barrier()


@triton.jit
def _peaks(mail: tl.tensor, number: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return mail + 16 + (number & 1) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def _post_peak(mail: tl.tensor, packed: Packed, number: tl.tensor, values: tl.tuple) -> None:
    """Publish each row's largest magnitude. The step's number, in the high half, outranks earlier ones."""
    if packed.peaks is not None:
        largest = tl.abs(values[0])
        for index in tl.static_range(1, len(values)):
            largest = tl.maximum(largest, tl.abs(values[index]))
        bid = (tl.cast(number, tl.int64) << 32) | peak_of(largest, 1)
        tl.atomic_max(_peaks(mail, number, largest.shape[0]), bid, sem="relaxed")


@triton.jit
def _read_peak(mail: tl.tensor, packed: Packed, number: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return (
        0 if packed.peaks is None else tl.load(_peaks(mail, number, ROWS), cache_modifier=".cg").to(tl.int32)
    )


@triton.jit
def _pass_on(
    relay: tl.tensor,
    at: Place,
    number: tl.tensor,
    values: tl.tuple,
    H: tl.constexpr,
    FORMAT: tl.constexpr,
    ROUNDING: tl.constexpr,
) -> None:
    if relay is not None:
        pointer = relay + steps.in_slot(at, number & 1, len(values) * H)
        for index in tl.static_range(len(values)):
            tl.store(pointer + index * H, operand(values[index], 0, FORMAT, ROUNDING)[0], at.live)


@triton.jit
def _slot(at: Place, t: tl.tensor, save: tl.tensor) -> tl.tensor:
    return tl.where(save != 0, steps.step_index(at, t), t & 1)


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
    tl.store(io.entered + steps.in_slot(at, _slot(at, t, save), H), h, at.live & (t < at.T))
    tl.store(io.final[0] + steps.in_state(at, H), h, at.live & (t == at.T))
    if GATES == 4:
        tl.store(io.final[1] + steps.in_state(at, H), c, at.live)


@triton.jit(do_not_specialize=["first_row", "layer", "B", "T", "save"])
def forward(
    io: Forward,
    packed: Packed,
    relay: tl.tensor,
    mail: tl.tensor,
    first_row: tl.tensor,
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
    WARPS: tl.constexpr,
    HELD: tl.constexpr,
    LEFT: tl.constexpr,
) -> None:
    tiles: tl.constexpr = (H + UNITS - 1) // UNITS
    early: tl.constexpr = _loads_early(ROWS * UNITS // WARPS, FORMAT)
    mail += tl.program_id(1).to(tl.int64) * (16 + 2 * ROWS)
    row = first_row + tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    unit = tl.arange(0, UNITS)[None, :]
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        at = steps.locate(io, layer, row, tile * UNITS + unit, B, T, H)
        h, c = steps.load_state(io.initial, at, H, GATES)
        h, c = steps.restart(at, steps.load_restart(io, at, 0, H, GATES), h, c)
        _enter(io, at, 0, save, h, c, H, GATES)
        _pass_on(relay, at, 0, (h,), H, FORMAT, ROUNDING)
        _post_peak(mail, packed, 0, (h,))
        _arrive(mail, tile, tiles)
    held = hold(packed, H, GATES, UNITS, CHUNK, 1, HELD)
    for t in range(T):
        for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
            at = steps.locate(io, layer, row, tile * UNITS + unit, B, T, H)
            lines = steps.at_units(at, tile * UNITS + steps.line_starts(UNITS), H)
            steps.warm_gates(io.gates, lines, t + 1 if early else t, H, GATES)
            entered = io.entered + (_slot(at, t, save) * at.B + at.row) * H
            # A GRU needs its h, an LSTM its c.
            carried = entered + at.unit if GATES == 3 else io.final[1] + steps.in_state(at, H)
            order = steps.load_restart(io, at, t + 1, H, GATES)
            if early:
                state = tl.load(carried, at.live, 0.0)
                from_input = steps.load_gates(io.gates, at, t, H, GATES)
                bias = steps.load_bias(io, at, H, GATES)
            _wait(mail, tile, t + 1)
            peak = _read_peak(mail, packed, t, ROWS)
            scales = load_scales(packed, at.unit, GATES, H)
            if relay is None:
                blocks = products(
                    entered, row < B, peak, packed, tile, H, GATES, FORMAT, ROUNDING, UNITS, CHUNK
                )
            else:
                relayed = relay + ((t & 1) * at.B + at.row) * H
                blocks = relayed_products(
                    relayed, row < B, packed, held, tile, H, GATES, UNITS, CHUNK, 1, HELD, LEFT
                )
            from_state = unscale(blocks, steps.anchor(io.y, at, H), peak, scales, packed)
            if not early:
                state = tl.load(carried, at.live, 0.0)
                from_input = steps.load_gates(io.gates, at, t, H, GATES)
                bias = steps.load_bias(io, at, H, GATES)
            step = cell_forward(from_input, from_state, bias, state, state, GATES)
            h, c = steps.restart(at, order, step[0], step[1])
            _enter(io, at, t + 1, save, h, c, H, GATES)
            _pass_on(relay, at, t + 1, (h,), H, FORMAT, ROUNDING)
            _post_peak(mail, packed, t + 1, (h,))
            _arrive(mail, tile, tiles)
            steps.record(io, at, t, save, step, H, GATES)


@triton.jit
def _summed(
    share: tl.tensor,
    shares: tl.tensor,
    mail: tl.tensor,
    at: Place,
    tile: tl.tensor,
    arrivals: tl.tensor,
    H: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    """Hand in this program's share of the sums of SPLITS tiles, and add up everybody's for its own tile."""
    wide: tl.constexpr = share.shape[1]
    theirs = steps.at_units(at, tile // SPLITS * wide + tl.arange(0, wide)[None, :], H)
    tl.store(shares + steps.in_slot(theirs, tile % SPLITS, H), share, theirs.live)
    _arrive(mail, tile, 0)
    _wait(mail, tile, arrivals)
    total = tl.zeros(at.live.shape, tl.float32)
    for part in tl.static_range(SPLITS):
        total += tl.load(shares + steps.in_slot(at, part, H), at.live, 0.0, cache_modifier=".cg")
    return total


@triton.jit(do_not_specialize=["first_row", "layer", "B", "T"])
def backward(
    io: Backward,
    packed: Packed,
    relay: tl.tensor,
    shares: tl.tensor,
    mail: tl.tensor,
    first_row: tl.tensor,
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
    WARPS: tl.constexpr,
    HELD: tl.constexpr,
    LEFT: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """The backward pass, in which `d_initial` carries the state.

    Each round finishes step t+1 with its product, then starts step t.

    These sums are GATES times as long as forward's, so a narrow tile reads much for little. With SPLITS, a
    program takes a part of the sums of that many tiles, and the team meets once more to add the parts up
    in `shares`, [SPLITS, B, H]. Every program then has exactly one tile.
    """
    wide: tl.constexpr = UNITS * SPLITS
    tiles: tl.constexpr = (H + wide - 1) // wide * SPLITS
    meetings: tl.constexpr = 1 if SPLITS == 1 else 2
    early: tl.constexpr = _loads_early(ROWS * UNITS // WARPS, FORMAT)
    mail += tl.program_id(1).to(tl.int64) * (16 + 2 * ROWS)
    row = first_row + tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    unit = tl.arange(0, UNITS)[None, :]
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        at = steps.locate(io, layer, row, tile * UNITS + unit, B, T, H)
        dh, dc = steps.load_state(io.d_final, at, H, GATES)
        planes, dh, dc = steps.step_back(steps.load_saved(io, at, T - 1, H, GATES), dh, dc, GATES)
        steps.store_planes(io, at, T - 1, planes, H)
        steps.store_state(io.d_initial, at, dh, dc, H, GATES)
        _pass_on(relay, at, 0, planes[4 - GATES :], H, FORMAT, ROUNDING)
        _post_peak(mail, packed, 0, planes[4 - GATES :])
        _arrive(mail, tile, tiles)
    held = hold(packed, GATES * H, 1, wide, CHUNK, SPLITS, HELD)
    for done in range(T):
        t = T - 2 - done
        for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
            at = steps.locate(io, layer, row, tile * UNITS + unit, B, T, H)
            lines = steps.at_units(at, tile * UNITS + steps.line_starts(UNITS), H)
            steps.warm_saved(io, lines, t - 1 if early else t, H, GATES)
            reset = steps.load_reset(io.resets, at, t + 1)
            if early:
                dh, dc = steps.load_state(io.d_initial, at, H, GATES)
                saved = steps.load_saved(io, at, t, H, GATES)
            _wait(mail, tile, meetings * done + 1)
            peak = _read_peak(mail, packed, done, ROWS)
            scales = load_scales(packed, at.unit, 1, H)
            if relay is None:
                d_gates = (
                    io.d_gates + (steps.step_index(at, t + 1) * at.B + at.row) * (4 * H) + (4 - GATES) * H
                )
                blocks = products(
                    d_gates, row < B, peak, packed, tile, GATES * H, 1, FORMAT, ROUNDING, UNITS, CHUNK
                )
            else:
                relayed = relay + ((done & 1) * at.B + at.row) * (GATES * H)
                blocks = relayed_products(
                    relayed, row < B, packed, held, tile, GATES * H, 1, wide, CHUNK, SPLITS, HELD, LEFT
                )
            if SPLITS > 1:
                blocks = (_summed(blocks[0], shares, mail, at, tile, meetings * (done + 1), H, SPLITS),)
            total = unscale(blocks, steps.anchor(io.dy, at, H), peak, scales, packed)
            if not early:
                dh, dc = steps.load_state(io.d_initial, at, H, GATES)
                saved = steps.load_saved(io, at, t, H, GATES)
            dh = dh + total[0] if GATES == 3 else total[0]
            dh, dc = steps.cross_reset(io, at, t + 1, reset, dh, dc, H, GATES)
            planes, dh_before, dc_before = steps.step_back(saved, dh, dc, GATES)
            _pass_on(relay, at, done + 1, planes[4 - GATES :], H, FORMAT, ROUNDING)
            if relay is None and t >= 0:
                steps.store_planes(io, at, t, planes, H)
            # Until the end, an LSTM's dh comes from the product alone.
            tl.store(
                io.d_initial[0] + steps.in_state(at, H),
                tl.where(t >= 0, dh_before, dh),
                at.live & ((t < 0) | (GATES == 3)),
            )
            if GATES == 4:
                tl.store(io.d_initial[1] + steps.in_state(at, H), tl.where(t >= 0, dc_before, dc), at.live)
            _post_peak(mail, packed, done + 1, planes[4 - GATES :])
            _arrive(mail, tile, tiles)
            if relay is not None and t >= 0:
                steps.store_planes(io, at, t, planes, H)
