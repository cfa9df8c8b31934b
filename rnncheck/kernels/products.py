"""Each mode's recurrent product, in device code.

FORMAT is "fp32", "tf32", "fp16" or "bf16". ROUNDING is "exact", "truncate", "nearest" or "split".
An operand is a tuple (high, low, scale). Only a split uses `low`, and only an fp16 split uses `scale`.
"""

import triton
import triton.language as tl

# The interpreter has no inline assembly, ignores `input_precision` and gets bf16 wrong.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _nearest(x: tl.tensor, DROPPED: tl.constexpr) -> tl.tensor:
    """Round away the low mantissa bits, ties to even. The carry would turn some NaNs into zeros."""
    bits = x.to(tl.int32, bitcast=True)
    bits = (bits + ((1 << (DROPPED - 1)) - 1) + ((bits >> DROPPED) & 1)) & -(1 << DROPPED)
    return tl.where(x == x, bits.to(tl.float32, bitcast=True), x)


@triton.jit
def rounded(x: tl.tensor, FORMAT: tl.constexpr, ROUNDING: tl.constexpr) -> tl.tensor:
    """The value that a product sees in place of x, as fp32. Either split keeps two parts of 11 bits."""
    if ROUNDING == "truncate":
        x = (x.to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)
    elif ROUNDING == "split":
        high = _nearest(x, 13)
        x = high + _nearest(x - high, 13)
    elif FORMAT == "tf32":
        x = _nearest(x, 13)
    elif FORMAT == "bf16":
        x = _nearest(x, 16)
    elif FORMAT == "fp16":
        x = x.to(tl.float16).to(tl.float32)
    return x


@triton.jit
def operand(x: tl.tensor, AXIS: tl.constexpr, FORMAT: tl.constexpr, ROUNDING: tl.constexpr) -> tl.tuple:
    """An fp32 tile as `multiply` takes it. AXIS is the one that the product sums over."""
    high = x
    low = x
    scale = 1.0
    if ROUNDING == "split" and FORMAT == "fp16":
        # A power of two brings each vector's largest entry to [2^14, 2^15), the top of fp16's range.
        largest = tl.max(x.to(tl.int32, bitcast=True) & 0x7F800000, AXIS, keep_dims=True)
        exponent = tl.maximum(largest - (14 << 23), 1 << 23)
        scale = exponent.to(tl.float32, bitcast=True)
        scaled = x * ((254 << 23) - exponent).to(tl.float32, bitcast=True)
        high = scaled.to(tl.float16)
        low = ((scaled - high.to(tl.float32)) * 2048.0).to(tl.float16)
    elif ROUNDING == "split":
        high = _nearest(x, 13)
        low = _nearest(x - high, 13)
    elif FORMAT == "fp16":
        high = x.to(tl.float16)
    elif FORMAT == "bf16" and not INTERPRETED:
        high = x.to(tl.bfloat16)
    elif ROUNDING == "nearest" or INTERPRETED:
        high = rounded(x, FORMAT, ROUNDING)
    return high, low, scale


@triton.jit
def multiply(
    left: tl.tuple, right: tl.tuple, total: tl.tensor, FORMAT: tl.constexpr, ROUNDING: tl.constexpr
) -> tl.tensor:
    """total + left @ right.

    Tensor cores cut their running sum toward zero. A split is accurate enough for that to show, so its
    products start from zero, the small ones apart from the large, and join `total` by fp32 additions.
    """
    if ROUNDING == "split":
        small = tl.dot(left[1], right[0], input_precision="tf32")
        small = tl.dot(left[0], right[1], small, input_precision="tf32")
        large = tl.dot(left[0], right[0], input_precision="tf32")
        if FORMAT == "fp16":
            total = tl.fma(tl.fma(small, 1.0 / 2048.0, large) * left[2], right[2], total)
        else:
            # Triton would fold a plain addition into the dot's accumulator.
            total += tl.fma(small, 1.0, large)
    elif FORMAT == "fp32":
        total = tl.dot(left[0], right[0], total, input_precision="ieee")
    else:
        total = tl.dot(left[0], right[0], total, input_precision="tf32")
    return total
