"""The row plan: one program per batch row, with all of W_hh in its registers.

Programs share nothing, so a step costs no trip to memory. A matrix-vector product cannot fill a tensor
core: it runs as fp32 multiply-adds on operands rounded as the mode rounds them.

A gate's weights are a [LANES, WIDTH, depth] tile. The summed index is spread over the first axis, which
is LANES neighbouring threads, and the last, which stays inside a thread.
"""

import triton
import triton.language as tl

from rnncheck.kernels import steps
from rnncheck.kernels.cells import cell_forward, joined, parted
from rnncheck.kernels.products import rounded
from rnncheck.kernels.steps import LOOKAHEAD, Backward, Forward


@triton.jit
def _load_weights(
    w_hh: tl.tensor,
    out_stride: tl.tensor,
    in_stride: tl.tensor,
    H: tl.constexpr,
    GATES: tl.constexpr,
    FORMAT: tl.constexpr,
    ROUNDING: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tuple:
    """W_hh, loaded into the registers of this program's threads.

    Triton lays threads along the axes in order of contiguity, so the hint below sets the layout.
    It cannot cause a wide load: the strides are unknown at compile time, and so is the alignment.
    """
    depth: tl.constexpr = WIDTH // LANES
    k = depth * tl.arange(0, LANES)[:, None, None] + tl.arange(0, depth)[None, None, :]
    unit = tl.arange(0, WIDTH)[None, :, None]
    weights = ()
    for gate in tl.static_range(GATES):
        pointer = tl.max_contiguous(w_hh + gate * H * H + unit * out_stride + k * in_stride, [4, 2, 1])
        w = tl.load(pointer, (unit < H) & (k < H), 0.0)
        weights += (rounded(w, FORMAT, ROUNDING),)
    return weights


@triton.jit
def _spread(vector: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """A vector along the summed index of the weights."""
    return tl.reshape(vector, [LANES, vector.shape[0] // LANES])[:, None, :]


@triton.jit
def _terms(weights: tl.tensor, vector: tl.tensor) -> tl.tensor:
    """The terms of each sum. The first joins a zero, as in `tl.dot`, or it might fuse into the second."""
    is_first = tl.arange(0, weights.shape[2]) == 0
    return tl.where(is_first, tl.fma(weights, vector, 0.0), weights * vector)


@triton.jit
def _lane_sums(terms: tl.tensor) -> tl.tensor:
    """Sum the last axis in order, so that every product joins by a fused multiply-add.

    `tl.sum` is a tree in Triton 3.8, which fuses only half. Picking the last running sum costs nothing.
    """
    depth: tl.constexpr = terms.shape[2]
    bits = tl.cumsum(terms, 2).to(tl.int32, bitcast=True)
    return tl.sum(tl.where(tl.arange(0, depth) == depth - 1, bits, 0), 2).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["layer", "B", "T", "save", "out_stride", "in_stride"])
def forward(
    io: Forward,
    out_stride: tl.tensor,
    in_stride: tl.tensor,
    layer: tl.tensor,
    B: tl.tensor,
    T: tl.tensor,
    save: tl.tensor,
    H: tl.constexpr,
    GATES: tl.constexpr,
    FORMAT: tl.constexpr,
    ROUNDING: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    at = steps.locate(io, layer, tl.program_id(0), tl.arange(0, WIDTH), B, T, H)
    weights = _load_weights(
        steps.own(io.w_hh, at.direction), out_stride, in_stride, H, GATES, FORMAT, ROUNDING, WIDTH, LANES
    )
    bias = steps.load_bias(io, at, H, GATES)
    h, c = steps.load_state(io.initial, at, H, GATES)
    h, c = steps.restart(at, steps.load_restart(io, at, 0, H, GATES), h, c)
    coming = steps.load_gates(io.gates, at, 0, H, GATES)
    for t in range(T):
        from_input = coming
        coming = steps.load_gates(io.gates, at, t + 1, H, GATES)
        order = steps.load_restart(io, at, t + 1, H, GATES)
        steps.warm_gates(io.gates, at, t + LOOKAHEAD, H, GATES)
        vector = _spread(rounded(h, FORMAT, ROUNDING), LANES)
        from_state = ()
        for gate in tl.static_range(GATES):
            from_state += (tl.sum(_lane_sums(_terms(weights[gate], vector)), 0),)
        step = cell_forward(from_input, from_state, bias, h, c, GATES)
        steps.put(io.entered + steps.offset(at, t, H), h, at.live & (save != 0))
        steps.record(io, at, t, save, step, H, GATES)
        h, c = steps.restart(at, order, step[0], step[1])
    steps.store_state(io.final, at, h, c, H, GATES)


@triton.jit(do_not_specialize=["layer", "B", "T", "out_stride", "in_stride"])
def backward(
    io: Backward,
    out_stride: tl.tensor,
    in_stride: tl.tensor,
    layer: tl.tensor,
    B: tl.tensor,
    T: tl.tensor,
    H: tl.constexpr,
    GATES: tl.constexpr,
    FORMAT: tl.constexpr,
    ROUNDING: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    at = steps.locate(io, layer, tl.program_id(0), tl.arange(0, WIDTH), B, T, H)
    weights = _load_weights(
        steps.own(io.w_hh, at.direction), out_stride, in_stride, H, GATES, FORMAT, ROUNDING, WIDTH, LANES
    )
    # Zeros in the layout of the sums. Without them, an LSTM's tanh(c) is computed in another, and moved.
    anchor = tl.sum(tl.sum(tl.where(T < 0, weights[0], 0.0), 2), 0)
    weights = joined(weights)
    dh, dc = steps.load_state(io.d_final, at, H, GATES)
    planes, direct, carried = steps.step_back(steps.load_saved(io, at, T - 1, H, GATES), dh, dc, GATES)
    for done in range(T):
        t = T - 1 - done
        reset = steps.load_reset(io.resets, at, t)
        saved = steps.load_saved(io, at, t - 1, H, GATES)
        steps.warm_saved(io, at, t - LOOKAHEAD, H, GATES)
        steps.store_planes(io, at, t, planes, H)
        # Joined, the gates pass through shared memory together, at the price of one pair of barriers.
        vectors = rounded(joined(planes[4 - GATES :]), FORMAT, ROUNDING)
        terms = parted(weights * tl.reshape(vectors, [LANES, 1, WIDTH // LANES, 2, 2]))
        partial = tl.zeros([LANES, WIDTH], tl.float32)
        for gate in tl.static_range(GATES):
            partial += _lane_sums(terms[gate])
        dh, dc = steps.cross_reset(io, at, t, reset, direct + tl.sum(partial, 0), carried, H, GATES)
        if GATES == 4:
            saved = (saved[0], saved[1] + anchor, saved[2], saved[3])
        planes, direct, carried = steps.step_back(saved, dh, dc, GATES)
    steps.store_state(io.d_initial, at, dh, dc, H, GATES)
