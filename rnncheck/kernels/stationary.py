"""The stationary plan: each program keeps the weights of UNITS hidden units on chip, for ROWS batch rows.

The programs that share those rows form a team, and exchange one message each per step. Forward, that is
a program's slice of h. Backward, it is its units' contribution to all of dh, which the receivers add up
in a fixed order. Either way a program multiplies by the same slice of W_hh.

A message word holds a value, and a tag for the step that it belongs to. It arrives whole, so a receiver
polls the data itself and needs no fence, and no value can be mistaken for "not yet". Two slots are enough:
nobody can send message n+2 before everybody has sent n+1, and so has read n. A word has 64 bits, or 32 if
the value is a rounded operand, whose low 13 bits are free for the tag.

Programs wait for each other, so the launch must be cooperative. The weights are the left operand, as
tensor cores take a right operand only 8 wide.
"""

import triton
import triton.language as tl

from rnncheck.kernels import steps
from rnncheck.kernels.cells import cell_forward, joined, parted
from rnncheck.kernels.products import INTERPRETED, multiply, opaque, operand, peak_of, rounding_left
from rnncheck.kernels.steps import LOOKAHEAD, Backward, Forward

_TAG = tl.constexpr(0x1FFF)


@triton.jit
def _team() -> tl.tensor:
    return tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)


@triton.jit
def _send(pointer: tl.tensor, value: tl.tensor, number: tl.tensor) -> None:
    bits = value.to(tl.int32, bitcast=True)
    is_short: tl.constexpr = pointer.dtype.element_ty == tl.int32
    word = (bits & ~_TAG.value if is_short else bits.to(tl.int64) << 32) | (tl.cast(number, tl.int32) & _TAG)
    if INTERPRETED:
        tl.store(pointer, word)
    else:
        store: tl.constexpr = (
            "st.relaxed.gpu.global.b32 [$1], $2;" if is_short else "st.relaxed.gpu.global.b64 [$1], $2;"
        )
        tl.inline_asm_elementwise(
            store, "=r,l,r" if is_short else "=r,l,l", [pointer, word], tl.int32, False, 1
        )


@triton.jit
def _send_state(
    pointer: tl.tensor, h: tl.tensor, number: tl.tensor, FORMAT: tl.constexpr, ROUNDING: tl.constexpr
) -> None:
    _send(pointer, h if ROUNDING == "split" else operand(h, 0, FORMAT, ROUNDING)[0].to(tl.float32), number)


@triton.jit
def _receive(pointer: tl.tensor, wanted: tl.tuple, number: tl.tensor, STRIDE: tl.constexpr) -> tl.tuple:
    """Wait for one tile per mask in `wanted`, STRIDE words apart. Masked values are zero."""
    values = ()
    for _ in tl.static_range(len(wanted)):
        values += (tl.zeros(pointer.shape, tl.float32),)
    tag = tl.cast(number, tl.int32) & _TAG
    is_late = tag | 1
    while is_late != 0:
        fresh = ()
        differences = tl.zeros(pointer.shape, tl.int32)
        for tile in tl.static_range(len(wanted)):
            word = tl.load(pointer + tile * STRIDE, wanted[tile], tag, volatile=True)
            differences |= word.to(tl.int32) ^ tag
            bits = word & ~_TAG.value if word.dtype == tl.int32 else (word >> 32).to(tl.int32)
            fresh += (bits.to(tl.float32, bitcast=True),)
        values = fresh
        is_late = tl.max(tl.reshape(differences & _TAG, [differences.numel], can_reorder=True))
    return values


@triton.jit
def _load_weights(
    w_hh: tl.tensor,
    stride: tl.tensor,
    TRANSPOSED: tl.constexpr,
    H: tl.constexpr,
    GATES: tl.constexpr,
    FORMAT: tl.constexpr,
    ROUNDING: tl.constexpr,
    UNITS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tuple:
    """This program's rows of W_hh with the gates interleaved, as operands of CHUNK columns each."""
    line = tl.arange(0, 4 * UNITS)[:, None]
    column = tl.arange(0, CHUNK)[None, :]
    gate = line % 4
    unit = tl.program_id(0) * UNITS + line // 4
    weights = ()
    for first in tl.static_range(0, H, CHUNK):
        live = (gate < GATES) & (unit < H) & (first + column < H)
        pointer = w_hh + (gate * H + unit) * stride + first + column
        if TRANSPOSED:
            # Shared memory takes its order from the load, and must be read along the summed axis.
            # The hint cannot cause a wide load, as `stride` and so the alignment are unknown.
            w = tl.trans(tl.load(tl.max_contiguous(pointer, [2, 1]), live, 0.0))
        else:
            w = tl.load(pointer, live, 0.0)
        weights += (operand(w, peak_of(w, 1), FORMAT, ROUNDING),)
    return weights


@triton.jit(do_not_specialize=["first_row", "layer", "B", "T", "save"])
def forward(
    io: Forward,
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
) -> None:
    """The forward pass. `mail` is [teams, 2, ROWS, padded H] of zeros."""
    padded: tl.constexpr = (H + UNITS - 1) // UNITS * UNITS
    slot: tl.constexpr = ROWS * padded
    rounding: tl.constexpr = rounding_left(ROUNDING, ROUNDING != "split")
    row = tl.arange(0, ROWS)[:, None]
    unit = tl.program_id(0) * UNITS + tl.arange(0, UNITS)[None, :]
    at = steps.locate(io, layer, first_row + tl.program_id(1) * ROWS + row, unit, B, T, H)
    k = tl.arange(0, CHUNK)[None, :]
    mail += _team() * 2 * slot + row * padded
    wanted = ()
    for first in tl.static_range(0, H, CHUNK):
        wanted += (first + k < padded,)

    weights = _load_weights(
        steps.own(io.w_hh, at.direction), H, False, H, GATES, FORMAT, ROUNDING, UNITS, CHUNK
    )
    bias = steps.load_bias(io, at, H, GATES)
    h, c = steps.load_state(io.initial, at, H, GATES)
    h, c = steps.restart(at, steps.load_restart(io, at, 0, H, GATES), h, c)
    _send_state(mail + unit, h, 1, FORMAT, ROUNDING)
    for t in range(T):
        from_input = steps.load_gates(io.gates, at, t, H, GATES)
        order = steps.load_restart(io, at, t + 1, H, GATES)
        steps.warm_gates(io.gates, at, t + LOOKAHEAD, H, GATES)
        chunks = _receive(mail + (t & 1) * slot + k, wanted, t + 1, CHUNK)
        operands = ()
        for chunk in tl.static_range(len(chunks)):
            right = tl.trans(chunks[chunk])
            operands += (operand(right, peak_of(right, 0), FORMAT, rounding),)
        total = tl.zeros([4 * UNITS, ROWS], tl.float32)
        for chunk in tl.static_range(len(chunks)):
            total = multiply(weights[chunk], operands[chunk], total, FORMAT, ROUNDING)
        from_state = parted(tl.reshape(tl.trans(total), [ROWS, UNITS, 2, 2]))
        step = cell_forward(from_input, from_state, bias, h, c, GATES)
        entered = h
        h, c = steps.restart(at, order, step[0], step[1])
        _send_state(mail + (~t & 1) * slot + unit, h, t + 2, FORMAT, ROUNDING)
        steps.put(io.entered + steps.offset(at, t, H), entered, at.live & (save != 0))
        steps.record(io, at, t, save, step, H, GATES)
    steps.store_state(io.final, at, h, c, H, GATES)


@triton.jit(do_not_specialize=["stride", "mail", "first_row", "layer", "B", "T"])
def backward(
    io: Backward,
    stride: tl.tensor,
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
) -> None:
    """The backward pass. `mail` is [teams, 2, senders, ROWS, padded H] of zeros."""
    senders: tl.constexpr = (H + UNITS - 1) // UNITS
    padded: tl.constexpr = (H + CHUNK - 1) // CHUNK * CHUNK
    letter: tl.constexpr = ROWS * padded
    slot: tl.constexpr = senders * letter
    row = tl.arange(0, ROWS)[:, None]
    unit = tl.program_id(0) * UNITS + tl.arange(0, UNITS)[None, :]
    at = steps.locate(io, layer, first_row + tl.program_id(1) * ROWS + row, unit, B, T, H)
    mail += _team() * 2 * slot
    outbox = mail + tl.program_id(0) * letter + tl.trans(row) * padded + tl.arange(0, CHUNK)[:, None]
    inbox = mail + row * padded + unit
    wanted = ()
    for _ in tl.static_range(senders):
        wanted += (tl.full([1, 1], 1, tl.int1),)

    weights = _load_weights(
        steps.own(io.w_hh, at.direction), stride, True, H, GATES, FORMAT, ROUNDING, UNITS, CHUNK
    )
    dh, dc = steps.load_state(io.d_final, at, H, GATES)
    saved = steps.load_saved(io, at, T - 1, H, GATES)
    for done in range(T):
        t = T - 1 - done
        planes, dh, dc = steps.step_back(saved, dh, dc, GATES)
        mixed = joined((planes[1], planes[2], planes[3], tl.zeros_like(dh)) if GATES == 3 else planes)
        right = tl.trans(tl.reshape(opaque(mixed), [ROWS, 4 * UNITS]))
        d_gates = operand(right, peak_of(right, 0), FORMAT, ROUNDING)
        shares = ()
        for chunk in tl.static_range(len(weights)):
            shares += (
                multiply(weights[chunk], d_gates, tl.zeros([CHUNK, ROWS], tl.float32), FORMAT, ROUNDING),
            )
        for chunk in tl.static_range(len(weights)):
            _send(outbox + (done & 1) * slot + chunk * CHUNK, shares[chunk], done + 1)
        steps.store_planes(io, at, t, planes, H)
        saved = steps.load_saved(io, at, t - 1, H, GATES)
        reset = steps.load_reset(io.resets, at, t)
        steps.warm_saved(io, at, t - LOOKAHEAD, H, GATES)
        received = _receive(inbox + (done & 1) * slot, wanted, done + 1, letter)
        total = received[0]
        for sender in tl.static_range(1, senders):
            total += received[sender]
        dh, dc = steps.cross_reset(io, at, t, reset, dh + total, dc, H, GATES)
    steps.store_state(io.d_initial, at, dh, dc, H, GATES)
