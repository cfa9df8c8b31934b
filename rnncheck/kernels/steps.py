"""What one time step reads and writes. Every plan goes through these functions.

Buffers are contiguous and time-major. S is the number of state parts, D that of directions, and L that of
layers. A `Place` is the part of a [B, H] state that a program is working on, in whatever shape its plan
likes. Plans count steps in the order in which they run, and never learn that the second direction starts
from the end of the sequence.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from rnncheck.kernels.cells import cell_backward
from rnncheck.kernels.products import INTERPRETED

# How many steps ahead the plans ask for their inputs. A step is shorter than a trip to device memory.
LOOKAHEAD = tl.constexpr(6)


class Forward(NamedTuple):
    gates: Any  # [D, T, B, GATES·H]: x·W_ihᵀ, overwritten by the gates when saving for backward
    extra: Any  # [D, T, B, H], written when saving
    entered: Any  # [D, T, B, H] when saving, else [2, B, H] of scratch: the h that goes into each step
    y: Any  # [T, B, D·H]
    w_hh: Any  # D tensors
    b_ih: Any  # D tensors of [GATES·H], or None
    b_hh: Any
    resets: Any  # [B, T] bytes, or None
    stored: Any  # [S, T, B, H] or None. Only a lone layer of one direction has them.
    initial: Any  # S tensors of [L·D, B, H]
    final: Any  # S tensors of [L·D, B, H]


class Backward(NamedTuple):
    gates: Any
    extra: Any
    entered: Any
    dy: Any  # [T, B, D·H]
    d_gates: Any  # [D, T, B, 4·H], in the planes of `cells.cell_backward`
    w_hh: Any
    resets: Any
    d_final: Any  # S tensors of [L·D, B, H]
    d_stored: Any  # [S, T, B, H] or None
    d_initial: Any  # S tensors of [L·D, B, H]


class Place(NamedTuple):
    row: Any  # int64, so that every offset is
    unit: Any
    live: Any  # false in the padding
    B: Any
    T: Any
    layer: Any  # along the first axis of the state
    direction: Any


@triton.jit
def locate(
    io: tl.tuple,
    layer: tl.tensor,
    row: tl.tensor,
    unit: tl.tensor,
    B: tl.tensor,
    T: tl.tensor,
    H: tl.constexpr,
) -> Place:
    """`layer` counts directions too. A grid with a third axis takes the next one as well."""
    layer += tl.program_id(2)
    direction = 0 if len(io.w_hh) == 1 else layer & 1
    return Place(row.to(tl.int64), unit, (row < B) & (unit < H), B.to(tl.int64), T, layer, direction)


@triton.jit
def at_units(at: Place, unit: tl.tensor, H: tl.constexpr) -> Place:
    """Other units of the same rows."""
    return Place(at.row, unit, (at.row < at.B) & (unit < H), at.B, at.T, at.layer, at.direction)


@triton.jit
def own(by_direction: tl.tuple, direction: tl.tensor) -> tl.tensor:
    """The tensor of one direction."""
    return tl.where(direction == 0, by_direction[0], by_direction[len(by_direction) - 1])


@triton.jit
def time(at: Place, t: tl.tensor) -> tl.tensor:
    """Where step t lies in the sequence."""
    return tl.where(at.direction == 0, t, at.T - 1 - t)


@triton.jit
def step_index(at: Place, t: tl.tensor) -> tl.tensor:
    """Where step t lies along the first two axes of a [D, T, ...] buffer."""
    return at.direction * at.T + time(at, t)


@triton.jit
def in_slot(at: Place, index: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Where `at` lies in one entry of a [..., B, WIDTH] buffer."""
    return index * at.B * WIDTH + (at.row * WIDTH + at.unit)


@triton.jit
def offset(at: Place, t: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Where `at` lies in step t of a [D, T, B, WIDTH] buffer."""
    return in_slot(at, step_index(at, t), WIDTH)


@triton.jit
def in_state(at: Place, H: tl.constexpr) -> tl.tensor:
    return in_slot(at, at.layer, H)


@triton.jit
def _in_output(io: tl.tuple, at: Place, t: tl.tensor, H: tl.constexpr) -> tl.tensor:
    """Where `at` lies in step t of y, which has the directions side by side."""
    return in_slot(at, time(at, t), len(io.w_hh) * H) + at.direction * H


@triton.jit
def _within(at: Place, t: tl.tensor) -> tl.tensor:
    return (t >= 0) & (t < at.T)


@triton.jit
def _warm(pointer: tl.tensor) -> None:
    if not INTERPRETED:
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointer], tl.int32, False, 1)


@triton.jit
def put(pointer: tl.tensor, value: tl.tensor, live: tl.tensor) -> None:
    """`tl.store`, but a vector goes out from the threads that hold it, not by way of shared memory."""
    if INTERPRETED or len(value.shape) > 1:
        tl.store(pointer, value, live)
    else:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p st.global.f32 [$1], $2; }",
            "=r,l,f,r",
            [pointer.to(tl.int64), value, live.to(tl.int32)],
            tl.int32,
            False,
            1,
        )


@triton.jit
def line_starts(UNITS: tl.constexpr) -> tl.tensor:
    """One unit in every 64 bytes of a wide tile, which is all that a prefetch needs."""
    return 16 * tl.arange(0, (UNITS + 15) // 16)[None, :]


@triton.jit
def _nearby(at: Place, t: tl.tensor, H: tl.constexpr) -> tl.tuple:
    """`at` and t moved inside the buffers, as a prefetch has no mask."""
    row, unit = tl.minimum(at.row, at.B - 1), tl.minimum(at.unit, H - 1)
    return Place(row, unit, at.live, at.B, at.T, at.layer, at.direction), tl.minimum(
        tl.maximum(t, 0), at.T - 1
    )


@triton.jit
def anchor(buffer: tl.tensor, at: Place, H: tl.constexpr) -> tl.tensor:
    """Zeros from a load that never happens. They give a product's result the layout of loads and stores."""
    return tl.load(buffer + in_slot(at, 0, H), at.live & (at.T < 0), 0.0)


@triton.jit
def anchored(gates: tl.tuple, zeros: tl.tensor) -> tl.tuple:
    return gates[0] + zeros, gates[1] + zeros, gates[2] + zeros, gates[3] + zeros


@triton.jit
def load_state(state: tl.tuple, at: Place, H: tl.constexpr, GATES: tl.constexpr) -> tl.tuple:
    h = tl.load(state[0] + in_state(at, H), at.live, 0.0)
    c = tl.load(state[1] + in_state(at, H), at.live, 0.0) if GATES == 4 else tl.zeros_like(h)
    return h, c


@triton.jit
def store_state(
    state: tl.tuple, at: Place, h: tl.tensor, c: tl.tensor, H: tl.constexpr, GATES: tl.constexpr
) -> None:
    tl.store(state[0] + in_state(at, H), h, at.live)
    if GATES == 4:
        tl.store(state[1] + in_state(at, H), c, at.live)


@triton.jit
def load_bias(io: Forward, at: Place, H: tl.constexpr, GATES: tl.constexpr) -> tl.tuple:
    """The biases as `cells.cell_forward` takes them."""
    if io.b_ih is None:
        zero = tl.zeros(at.unit.shape, tl.float32)
        bias = (zero, zero, zero, zero)
    else:
        bias = ()
        for gate in tl.static_range(GATES):
            b_ih = tl.load(own(io.b_ih, at.direction) + gate * H + at.unit, at.unit < H, 0.0)
            b_hh = tl.load(own(io.b_hh, at.direction) + gate * H + at.unit, at.unit < H, 0.0)
            if GATES == 3 and gate == 2:
                bias += (b_ih, b_hh)
            else:
                bias += (b_ih + b_hh,)
    return bias


@triton.jit
def load_gates(gates: tl.tensor, at: Place, t: tl.tensor, H: tl.constexpr, GATES: tl.constexpr) -> tl.tuple:
    pointer = gates + offset(at, t, GATES * H)
    live = at.live & _within(at, t)
    third = tl.load(pointer + 2 * H, live, 0.0)
    fourth = tl.load(pointer + 3 * H, live, 0.0) if GATES == 4 else third
    return tl.load(pointer, live, 0.0), tl.load(pointer + H, live, 0.0), third, fourth


@triton.jit
def warm_gates(gates: tl.tensor, at: Place, t: tl.tensor, H: tl.constexpr, GATES: tl.constexpr) -> None:
    """Bring step t into L2."""
    inside, step = _nearby(at, t, H)
    for gate in tl.static_range(GATES):
        _warm(gates + offset(inside, step, GATES * H) + gate * H)


@triton.jit
def load_reset(resets: tl.tensor, at: Place, t: tl.tensor) -> tl.tensor:
    """Whether a boundary lies before step t. The second direction meets each one from its other side."""
    if resets is None:
        reset = tl.zeros(at.row.shape, tl.uint8)
    else:
        live = (at.row < at.B) & (t >= at.direction) & (t < at.T)
        reset = tl.load(resets + at.row * at.T + time(at, t) + at.direction, live, 0)
    return reset


@triton.jit
def load_restart(io: Forward, at: Place, t: tl.tensor, H: tl.constexpr, GATES: tl.constexpr) -> tl.tuple:
    """Which rows restart before step t, and from what h and c."""
    h = tl.zeros(at.live.shape, tl.float32)
    c = h
    if io.stored is not None:
        live = at.live & _within(at, t)
        pointer = io.stored + offset(at, t, H)
        h = tl.load(pointer, live, 0.0)
        if GATES == 4:
            c = tl.load(pointer + at.T * at.B * H, live, 0.0)
    return load_reset(io.resets, at, t), h, c


@triton.jit
def restart(at: Place, order: tl.tuple, h: tl.tensor, c: tl.tensor) -> tl.tuple:
    """Carry out `load_restart`'s order. The padding restarts at every step, which keeps it at zero."""
    fresh = (order[0] != 0) | ~at.live
    return tl.where(fresh, order[1], h), tl.where(fresh, order[2], c)


@triton.jit
def record(
    io: Forward,
    at: Place,
    t: tl.tensor,
    save: tl.tensor,
    step: tl.tuple,
    H: tl.constexpr,
    GATES: tl.constexpr,
) -> None:
    """Store what `cells.cell_forward` returned."""
    put(io.y + _in_output(io, at, t, H), step[0], at.live)
    saving = at.live & (save != 0)
    for gate in tl.static_range(GATES):
        put(io.gates + offset(at, t, GATES * H) + gate * H, step[2][gate], saving)
    put(io.extra + offset(at, t, H), step[3], saving)


@triton.jit
def load_saved(io: Backward, at: Place, t: tl.tensor, H: tl.constexpr, GATES: tl.constexpr) -> tl.tuple:
    """All that `step_back` reads of step t."""
    live = at.live & _within(at, t)
    here = offset(at, t, H)
    extra = tl.load(io.extra + here, live, 0.0)
    entered = tl.load(io.entered + here, live, 0.0) if GATES == 3 else extra
    gates = load_gates(io.gates, at, t, H, GATES)
    return gates, extra, entered, tl.load(io.dy + _in_output(io, at, t, H), live, 0.0)


@triton.jit
def warm_saved(io: Backward, at: Place, t: tl.tensor, H: tl.constexpr, GATES: tl.constexpr) -> None:
    warm_gates(io.gates, at, t, H, GATES)
    inside, step = _nearby(at, t, H)
    here = offset(inside, step, H)
    _warm(io.extra + here)
    _warm(io.dy + _in_output(io, inside, step, H))
    if GATES == 3:
        _warm(io.entered + here)


@triton.jit
def step_back(saved: tl.tuple, dh: tl.tensor, dc: tl.tensor, GATES: tl.constexpr) -> tl.tuple:
    return cell_backward(saved[0], saved[1], saved[2], dh + saved[3], dc, GATES)


@triton.jit
def store_planes(io: Backward, at: Place, t: tl.tensor, planes: tl.tuple, H: tl.constexpr) -> None:
    for plane in tl.static_range(4):
        put(io.d_gates + offset(at, t, 4 * H) + plane * H, planes[plane], at.live)


@triton.jit
def cross_reset(
    io: Backward,
    at: Place,
    t: tl.tensor,
    reset: tl.tensor,
    dh: tl.tensor,
    dc: tl.tensor,
    H: tl.constexpr,
    GATES: tl.constexpr,
) -> tl.tuple:
    """Take gradients across the boundary before step t. At a reset they go to the stored state instead."""
    if io.d_stored is not None:
        live = at.live & _within(at, t)
        pointer = io.d_stored + offset(at, t, H)
        put(pointer, tl.where(reset != 0, dh, 0.0), live)
        if GATES == 4:
            put(pointer + at.T * at.B * H, tl.where(reset != 0, dc, 0.0), live)
    cut = (reset != 0) | ~at.live
    return tl.where(cut, 0.0, dh), tl.where(cut, 0.0, dc)
