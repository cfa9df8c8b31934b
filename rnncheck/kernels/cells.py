"""The GRU and LSTM equations and their derivatives, in device code.

GATES names the cell: 3 is a GRU and 4 an LSTM. Gates travel as tuples of four and the state as (h, c).
A GRU passes placeholders for what it lacks, and the compiler drops them.

The forward step spells out each fused multiply-add. That leaves the compiler no choice, so the step has
the same bits in every kernel.
"""

import triton
import triton.language as tl


@triton.jit
def joined(gates: tl.tuple) -> tl.tensor:
    """Three or four tiles as one, with two more axes. The compiler drops the repeat that pads three."""
    return tl.join(tl.join(gates[0], gates[2]), tl.join(gates[1], gates[len(gates) - 1]))


@triton.jit
def parted(tile: tl.tensor) -> tl.tuple:
    even, odd = tl.split(tile)
    gate0, gate2 = tl.split(even)
    gate1, gate3 = tl.split(odd)
    return gate0, gate1, gate2, gate3


@triton.jit
def _reciprocal(x: tl.tensor) -> tl.tensor:
    """1/x for x in [1, 2]. The Newton step removes the hardware's bias, which a forget gate would pile up."""
    root = tl.math.rsqrt(x)
    guess = root * root
    return tl.fma(guess, tl.fma(-x, guess, 1.0), guess)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    small = tl.exp2(tl.abs(x) * -1.4426950408889634)
    return _reciprocal(1.0 + small) * tl.where(x < 0, small, 1.0)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Without branches. Near zero the exponential form cancels, so a fitted polynomial takes over."""
    small = tl.exp2(tl.abs(x) * -2.8853900817779268)
    far = tl.fma(-2.0 * small, _reciprocal(1.0 + small), 1.0)
    s = x * x
    series = tl.fma(tl.fma(s, -0.0057040425, 0.020637862), s, -0.053739157)
    series = tl.fma(tl.fma(series, s, 0.13331431), s, -0.3333328)
    return tl.where(tl.abs(x) < 0.625, tl.fma(x * s, series, x), tl.where(x < 0, -far, far))


@triton.jit
def cell_forward(
    from_input: tl.tuple,
    from_state: tl.tuple,
    bias: tl.tuple,
    h: tl.tensor,
    c: tl.tensor,
    GATES: tl.constexpr,
) -> tl.tuple:
    """One step: the next h and c, and what `cell_backward` needs (the gates and one extra value).

    `bias` holds b_ih + b_hh, except for a GRU's new gate: its b_ih is third and its b_hh fourth.
    """
    first = sigmoid(from_input[0] + bias[0] + from_state[0])
    keep = sigmoid(from_input[1] + bias[1] + from_state[1])
    if GATES == 3:
        extra = from_state[2] + bias[3]
        new = tanh(tl.fma(first, extra, from_input[2] + bias[2]))
        read = new
        h = tl.fma(keep, h - new, new)
    else:
        extra = c
        new = tanh(from_input[2] + bias[2] + from_state[2])
        read = sigmoid(from_input[3] + bias[3] + from_state[3])
        c = tl.fma(keep, c, first * new)
        h = read * tanh(c)
    return h, c, (first, keep, new, read), extra


@triton.jit
def cell_backward(
    gates: tl.tuple, extra: tl.tensor, entered: tl.tensor, dh: tl.tensor, dc: tl.tensor, GATES: tl.constexpr
) -> tl.tuple:
    """One step back, from the gradients of the state that left it. `entered` is the h that went in.

    Returns four planes of gate gradients, and what reaches h and c without passing through W_hh.
    The last GATES planes belong to the recurrent product, in torch's order. The first GATES belong to
    the input product, which for a GRU makes the order (new, reset, update).
    """
    first, keep, new, read = gates
    if GATES == 3:
        d_new = dh * ((1.0 - keep) * (1.0 - new * new))
        d_first = d_new * (extra * first * (1.0 - first))
        d_keep = dh * ((entered - new) * keep * (1.0 - keep))
        planes = (d_new, d_first, d_keep, d_new * first)
        dh = dh * keep
    else:
        squashed = tanh(tl.fma(keep, extra, first * new))
        dc += dh * (read * (1.0 - squashed * squashed))
        planes = (
            dc * (new * first * (1.0 - first)),
            dc * (extra * keep * (1.0 - keep)),
            dc * (first * (1.0 - new * new)),
            dh * (squashed * read * (1.0 - read)),
        )
        dh = tl.zeros_like(dh)
        dc = dc * keep
    return planes, dh, dc
