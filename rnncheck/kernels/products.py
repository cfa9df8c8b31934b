"""Each mode's recurrent product, in device code.

FORMAT is "fp32", "tf32", "fp16" or "bf16". ROUNDING is "exact", "truncate", "nearest" or "split".
With "fp32", "nearest" keeps what a split would, as one number.
An operand is a tuple (high, low, scale, twin). Only a split uses `low` and `twin`, which equals `high`.
Only an fp16 split uses `scale`.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

# The interpreter has no inline assembly, ignores `input_precision` and gets bf16 wrong.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _nearest(x: tl.tensor, DROPPED: tl.constexpr) -> tl.tensor:
    """Round away the low mantissa bits, ties to even. The carry would turn some NaNs into zeros."""
    bits = x.to(tl.int32, bitcast=True)
    bits = (bits + ((1 << (DROPPED - 1)) - 1) + ((bits >> DROPPED) & 1)) & -(1 << DROPPED)
    return tl.where(x == x, bits.to(tl.float32, bitcast=True), x)


@triton.jit
def _nearest_tf32(x: tl.tensor) -> tl.tensor:
    """One instruction since Hopper. It leaves the dropped bits undefined, which a tensor core ignores."""
    if not INTERPRETED and cuda_capability_geq(9):
        x = tl.inline_asm_elementwise("cvt.rn.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    else:
        x = _nearest(x, 13)
    return x


@triton.jit
def _truncated(x: tl.tensor) -> tl.tensor:
    return (x.to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)


@triton.jit
def rounded(x: tl.tensor, FORMAT: tl.constexpr, ROUNDING: tl.constexpr) -> tl.tensor:
    """The value that a product sees in place of x, as fp32. Either split keeps two parts of 11 bits."""
    if ROUNDING == "truncate":
        x = _truncated(x)
    elif ROUNDING == "split" or (FORMAT == "fp32" and ROUNDING == "nearest"):
        high = _truncated(_nearest_tf32(x))
        x = high + _truncated(_nearest_tf32(x - high))
    elif FORMAT == "tf32":
        x = _truncated(_nearest_tf32(x))
    elif FORMAT == "bf16":
        x = _nearest(x, 16)
    elif FORMAT == "fp16":
        x = x.to(tl.float16).to(tl.float32)
    return x


@triton.jit
def opaque(x: tl.tensor) -> tl.tensor:
    """x, its origin hidden. Triton takes a joined operand for packed data, and gives up wide loads for it."""
    if not INTERPRETED:
        x = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, 32 // x.dtype.primitive_bitwidth
        )
    return x


@triton.jit
def peak_of(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """The largest magnitude along an axis, as its bits: they order as integers, NaN included."""
    return tl.max(x.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF, AXIS, keep_dims=True)


@triton.jit
def scale_of(peak: tl.tensor) -> tl.tensor:
    """The power of two that divides `peak` into [2^14, 2^15), the top of fp16's range."""
    return tl.maximum((peak & 0x7F800000) - (14 << 23), 1 << 23).to(tl.float32, bitcast=True)


@triton.jit
def operand(x: tl.tensor, peak: tl.tensor, FORMAT: tl.constexpr, ROUNDING: tl.constexpr) -> tl.tuple:
    """An fp32 tile as `multiply` takes it. Only an fp16 split reads `peak`, taken along the summed axis."""
    high = x
    low = x
    scale = 1.0
    if ROUNDING == "split" and FORMAT == "fp16":
        scale = scale_of(peak)
        scaled = x * ((254 << 23) - scale.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
        high = scaled.to(tl.float16)
        low = ((scaled - high.to(tl.float32)) * 2048.0).to(tl.float16)
    elif ROUNDING == "split":
        high = _truncated(_nearest_tf32(x))
        low = _nearest_tf32(x - high)
    elif FORMAT == "fp16":
        high = x.to(tl.float16)
    elif INTERPRETED or FORMAT == "fp32":
        high = rounded(x, FORMAT, ROUNDING)
    elif FORMAT == "bf16":
        high = x.to(tl.bfloat16)
    elif ROUNDING == "nearest":
        high = _nearest_tf32(x)
    return high, low, scale, high


@triton.constexpr_function
def rounding_left(rounding: str, rounded_ahead: bool) -> str:
    """What remains to be done to an operand. Truncation is free, and changes none that is rounded."""
    return "truncate" if rounded_ahead else rounding


@triton.jit
def loaded_operand(x: tl.tensor, peak: tl.tensor, FORMAT: tl.constexpr, ROUNDING: tl.constexpr) -> tl.tuple:
    """`operand` without its scale, for a left tile that a pipelined loop has just loaded.

    Triton 3.8 keeps such a tile in registers only for products that share no work, and sends it through
    shared memory again for the others. So each product of a split starts from a copy. ptxas merges them.
    """
    high, low, _, twin = operand(x, peak, FORMAT, ROUNDING)
    if ROUNDING == "split" and not INTERPRETED:
        first = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
        second = tl.inline_asm_elementwise("mov.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
        high, twin = operand(first, peak, FORMAT, ROUNDING)[0], operand(second, peak, FORMAT, ROUNDING)[0]
    return high, low, 1.0, twin


@triton.jit
def await_products(ROWS: tl.constexpr) -> None:
    """Wait until Hopper's tensor cores have read their operands, before a loop loads its next left tile.

    They read a tile of 64 rows or more from its registers late, and ptxas before 13.3 reuses those too soon.
    """
    if not INTERPRETED and ROWS >= 64 and cuda_capability_geq(9) and not cuda_capability_geq(10):
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0;", "=r", [], tl.int32, False, 1)


@triton.jit
def multiply(
    left: tl.tuple, right: tl.tuple, total: tl.tensor, FORMAT: tl.constexpr, ROUNDING: tl.constexpr
) -> tl.tensor:
    """total + left @ right.

    Tensor cores cut their running sum toward zero. A split is accurate enough for that to show, so its
    products start from zero, the small ones first, and join `total` by an fp32 addition.
    """
    if ROUNDING == "split":
        small = tl.dot(left[1], right[0], input_precision="tf32")
        small = tl.dot(left[0], right[1], small, input_precision="tf32")
        if FORMAT == "fp16":
            small *= 1.0 / 2048.0
        whole = tl.dot(left[3], right[0], small, input_precision="tf32")
        total = tl.fma(whole * left[2], right[2], total)
    elif FORMAT == "fp32" and left[0].shape[1] > 16:
        # One chain of additions would lose accuracy as it grows. Triton would fold a plain sum into one.
        total = tl.fma(tl.dot(left[0], right[0], input_precision="ieee"), 1.0, total)
    elif FORMAT == "fp32":
        total = tl.dot(left[0], right[0], total, input_precision="ieee")
    else:
        total = tl.dot(left[0], right[0], total, input_precision="tf32")
    return total
