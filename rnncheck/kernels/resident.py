"""The resident plan: one program keeps all of W_hh on chip, and takes ROWS batch rows through tensor cores.

As in the row plan, programs share nothing. As in the stationary plan, the weights are the left operand.
"""

# mypy: disable-error-code="assignment"
import triton
import triton.language as tl

from rnncheck.kernels import steps
from rnncheck.kernels.cells import cell_forward, joined, parted
from rnncheck.kernels.products import multiply, opaque, operand
from rnncheck.kernels.steps import LOOKAHEAD, Backward, Forward, anchored


@triton.jit
def _in_registers(w: tl.tensor) -> tl.tensor:
    """w, as the result of a product. Triton keeps only such an operand in registers."""
    zeros = tl.zeros([w.shape[0], 16], tl.float16)
    # A detour through fp32 takes a fifth longer to compile, but tensor cores have no sums in bf16.
    sums: tl.constexpr = tl.float16 if w.dtype == tl.float16 else tl.float32
    return tl.dot(zeros, tl.trans(zeros), w.to(sums), out_dtype=sums).to(w.dtype)


@triton.jit
def _load_weights(
    weight: tl.tensor,
    stride: tl.tensor,
    TRANSPOSED: tl.constexpr,
    H: tl.constexpr,
    GATES: tl.constexpr,
    FORMAT: tl.constexpr,
    ROUNDING: tl.constexpr,
    UNITS: tl.constexpr,
    PINNED: tl.constexpr,
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tuple:
    """One operand for each gate of a [GATES·H, K] weight.

    The hint for the transposed load is that of the stationary plan.
    """
    unit = tl.arange(0, UNITS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    live = (unit < H) & (column < K)
    weights = ()
    for gate in tl.static_range(GATES):
        pointer = weight + (gate * H + unit) * stride + column
        if TRANSPOSED:
            w = tl.trans(tl.load(tl.max_contiguous(pointer, [2, 1]), live, 0.0))
        else:
            w = tl.load(pointer, live, 0.0)
        w = operand(w, 0, FORMAT, ROUNDING)[0]
        weights += (_in_registers(w) if gate < PINNED else w,)
    return weights


@triton.jit
def _right(values: tl.tensor, FORMAT: tl.constexpr, ROUNDING: tl.constexpr) -> tl.tuple:
    right = tl.trans(opaque(values))
    return operand(right, 0, FORMAT, ROUNDING)


@triton.jit
def _load_input(
    x: tl.tensor, at: steps.Place, t: tl.tensor, INPUTS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    features = steps.at_units(at, tl.arange(0, COLUMNS)[None, :], INPUTS)
    return tl.load(x + steps.in_slot(features, steps.time(at, t), INPUTS), features.live & (t < at.T), 0.0)


@triton.jit(do_not_specialize=["layer", "B", "T", "save"])
def forward(
    io: Forward,
    x: tl.tensor,
    w_ih: tl.tuple,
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
    PINNED: tl.constexpr,
    INPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INPUT_ROUNDING: tl.constexpr,
) -> None:
    """The forward pass. Given x, it keeps W_ih on chip too, and the input product joins the same sums."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    at = steps.locate(io, layer, row, tl.arange(0, UNITS)[None, :], B, T, H)
    lines = steps.at_units(at, steps.line_starts(UNITS), H)
    weights = _load_weights(
        steps.own(io.w_hh, at.direction), H, False, H, GATES, FORMAT, ROUNDING, UNITS, PINNED, H, UNITS
    )
    if x is not None:
        input_weights = _load_weights(
            steps.own(w_ih, at.direction),
            INPUTS,
            False,
            H,
            GATES,
            FORMAT,
            INPUT_ROUNDING,
            UNITS,
            0,
            INPUTS,
            COLUMNS,
        )
        coming = _load_input(x, at, 0, INPUTS, COLUMNS)
    bias = steps.load_bias(io, at, H, GATES)
    h, c = steps.load_state(io.initial, at, H, GATES)
    h, c = steps.restart(at, steps.load_restart(io, at, 0, H, GATES), h, c)
    for t in range(T):
        order = steps.load_restart(io, at, t + 1, H, GATES)
        if x is None:
            from_input = steps.load_gates(io.gates, at, t, H, GATES)
            steps.warm_gates(io.gates, lines, t + LOOKAHEAD // 2, H, GATES)
        else:
            features = _right(coming, FORMAT, INPUT_ROUNDING)
            coming = _load_input(x, at, t + 1, INPUTS, COLUMNS)
        state = _right(h, FORMAT, ROUNDING)
        totals, zeros = (), tl.zeros([UNITS, ROWS], tl.float32)
        for gate in tl.static_range(GATES):
            total = multiply((weights[gate],), state, zeros, FORMAT, ROUNDING)
            if x is not None:
                if GATES == 3 and gate == 2:  # A GRU's new gate needs the two apart.
                    totals += (tl.trans(multiply((input_weights[gate],), features, zeros, FORMAT, ROUNDING)),)
                else:
                    total = multiply((input_weights[gate],), features, total, FORMAT, ROUNDING)
            totals += (tl.trans(total),)
        sums = anchored(parted(joined(totals)), steps.anchor(io.y, at, H))
        if x is None:
            step = cell_forward(from_input, sums, bias, h, c, GATES)
        else:
            step = cell_forward(sums, (0.0, 0.0, sums[3] if GATES == 3 else 0.0, 0.0), bias, h, c, GATES)
        steps.put(io.entered + steps.offset(at, t, H), h, at.live & (save != 0))
        steps.record(io, at, t, save, step, H, GATES)
        h, c = steps.restart(at, order, step[0], step[1])
    steps.store_state(io.final, at, h, c, H, GATES)


@triton.jit(do_not_specialize=["stride", "layer", "B", "T"])
def backward(
    io: Backward,
    stride: tl.tensor,
    layer: tl.tensor,
    B: tl.tensor,
    T: tl.tensor,
    H: tl.constexpr,
    GATES: tl.constexpr,
    FORMAT: tl.constexpr,
    ROUNDING: tl.constexpr,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
    PINNED: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    at = steps.locate(io, layer, row, tl.arange(0, UNITS)[None, :], B, T, H)
    lines = steps.at_units(at, steps.line_starts(UNITS), H)
    weights = _load_weights(
        steps.own(io.w_hh, at.direction), stride, True, H, GATES, FORMAT, ROUNDING, UNITS, PINNED, H, UNITS
    )
    dh, dc = steps.load_state(io.d_final, at, H, GATES)
    saved = steps.load_saved(io, at, T - 1, H, GATES)
    for done in range(T):
        t = T - 1 - done
        planes, dh, dc = steps.step_back(saved, dh, dc, GATES)
        steps.store_planes(io, at, t, planes, H)
        saved = steps.load_saved(io, at, t - 1, H, GATES)
        reset = steps.load_reset(io.resets, at, t)
        steps.warm_saved(io, lines, t - LOOKAHEAD // 2, H, GATES)
        d_gates = ()
        for gate in tl.static_range(GATES):
            d_gates += (_right(planes[4 - GATES + gate], FORMAT, ROUNDING),)
        total = tl.zeros([UNITS, ROWS], tl.float32)
        for gate in tl.static_range(GATES):
            total = multiply((weights[gate],), d_gates[gate], total, FORMAT, ROUNDING)
        total = tl.split(tl.join(tl.trans(total), tl.trans(total)))[0] + steps.anchor(io.dy, at, H)
        dh, dc = steps.cross_reset(io, at, t, reset, dh + total, dc, H, GATES)
    steps.store_state(io.d_initial, at, dh, dc, H, GATES)
