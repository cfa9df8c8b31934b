"""Number formats, precision modes and executions, as data. Imports no torch."""

from dataclasses import dataclass
from typing import Literal

from rnncheck.errors import InputError, unknown_name

Rounding = Literal["exact", "nearest", "truncate", "quantised"]


@dataclass(frozen=True)
class Format:
    """A binary floating-point format with subnormals and infinities."""

    name: str
    bits: int
    """Stored mantissa bits."""
    min_exponent: int
    """Exponent of the smallest normal number."""
    max_exponent: int
    dtype: str
    """Name of the torch dtype that holds it."""


FP32 = Format("fp32", 23, -126, 127, "float32")
TF32 = Format("tf32", 10, -126, 127, "float32")
FP16 = Format("fp16", 10, -14, 15, "float16")
BF16 = Format("bf16", 7, -126, 127, "bfloat16")
INT8 = Format("int8", 8, 0, 0, "float32")
"""Integers times a scale that a whole tensor shares. Between the products everything is fp32."""


@dataclass(frozen=True)
class Quantiser:
    """How a runtime turns the operands of a product into integers."""

    weight_levels: float
    """A matrix's largest magnitude, in steps of its scale."""
    data_bits: int
    """The bits over which the data's range is spread. That range is measured anew for each product."""
    by_reciprocal: bool = False
    """Whether weights are multiplied by the scale's reciprocal, which settles ties unlike dividing."""
    per_row: bool = False
    """Whether each row of a weight has a scale of its own."""
    saturates: bool = False
    """Whether neighbouring terms are added in 16 bits first, as on x86 without VNNI, and may not fit."""


@dataclass(frozen=True)
class Arithmetic:
    """How one matrix product treats its fp32 operands. Sums are kept in fp32."""

    format: Format
    rounding: Rounding
    products: int = 1
    """The number of products. With 3, operands split into high and low, and low times low is left out."""
    quantiser: Quantiser | None = None
    """The quantiser of an int8 product, if it is known."""

    @property
    def seen_as(self) -> tuple[Rounding, int]:
        """The rounding and mantissa bits that a probe should find. A split counts as exact."""
        if self.quantiser is not None:
            return self.rounding, self.quantiser.data_bits
        return ("exact", FP32.bits) if self.products > 1 else (self.rounding, self.format.bits)

    @property
    def label(self) -> str:
        return self.format.name + (f"x{self.products}" if self.products > 1 else "")


EXACT = Arithmetic(FP32, "exact")
TF32_NEAREST = Arithmetic(TF32, "nearest")
QUANTISED = Arithmetic(INT8, "quantised")


@dataclass(frozen=True)
class Mode:
    name: str
    kernel: Arithmetic
    """The recurrent product of the Triton kernels, forward and backward."""
    library: Arithmetic
    """Every product that cuBLAS or cuDNN computes."""

    @property
    def allows_tf32(self) -> bool:
        return self.library.format == TF32

    @property
    def is_16_bit(self) -> bool:
        return self.library.format.dtype != FP32.dtype

    @property
    def is_quantised(self) -> bool:
        return self.library.format == INT8


FLOAT_MODES = {
    mode.name: mode
    for mode in (
        Mode("ieee", EXACT, EXACT),
        Mode("tf32", Arithmetic(TF32, "truncate"), TF32_NEAREST),
        Mode("tf32x3", Arithmetic(TF32, "nearest", 3), EXACT),
        Mode("tf32-rn", TF32_NEAREST, TF32_NEAREST),
        Mode("fp16x3", Arithmetic(FP16, "nearest", 3), EXACT),
        Mode("fp16", Arithmetic(FP16, "nearest"), Arithmetic(FP16, "nearest")),
        Mode("bf16", Arithmetic(BF16, "nearest"), Arithmetic(BF16, "nearest")),
    )
}
"""The modes that a GPU runs, and so those of our kernels."""
MODES = {**FLOAT_MODES, "int8": Mode("int8", QUANTISED, QUANTISED)}
IEEE = MODES["ieee"]
TORCHRL_MODES = ("ieee", "tf32", "tf32x3")

# What a preset means on a GPU that has TF32. Everywhere else it means ieee.
PRESETS = {"fast": "tf32", "high-prec": "tf32x3"}
MODE_NAMES = (*MODES, *PRESETS, "auto")
_ALIASES = {"fp32": "ieee"}


def mode_name(text: str, kind: str = "mode") -> str:
    """A mode or preset as a user typed it, in its one spelling."""
    name = str(text).strip().lower()
    name = _ALIASES.get(name, name)
    if name not in MODE_NAMES:
        raise unknown_name(kind, name, MODE_NAMES)
    return name


def float_mode_name(text: str, kind: str = "mode") -> str:
    """`mode_name`, for what only our kernels or a GPU's libraries will run."""
    name = mode_name(text, kind)
    if name in MODES and MODES[name].is_quantised:
        raise InputError(
            f"the {kind} cannot be {name}, which only the backends torch-cpu and onnxruntime have. "
            f"Choose from: {', '.join(FLOAT_MODES)}."
        )
    return name


def mode_of_dtype(dtype: str) -> str | None:
    """The mode that stands for a 16-bit dtype, such as `torch.bfloat16`."""
    return next((f.name for f in (FP16, BF16) if f.dtype == dtype.removeprefix("torch.")), None)


@dataclass(frozen=True)
class Execution:
    name: str
    autocasts: bool = False
    """Whether a 16-bit mode is reached through autocast, instead of by casting the module."""
    weight_cache: bool = True
    compiled: bool = False
    keeps_casts: bool = False
    transform: Literal["grad", "vmap"] | None = None
    autocast_outside: bool = False

    @property
    def needs_16_bits(self) -> bool:
        return self.autocasts and self.transform is None


EXECUTIONS = {
    execution.name: execution
    for execution in (
        Execution("eager"),
        Execution("autocast", autocasts=True),
        Execution("autocast-nocache", autocasts=True, weight_cache=False),
        Execution("compile", compiled=True),
        Execution("compile-casts", compiled=True, keeps_casts=True),
        Execution("func-grad-inside", autocasts=True, transform="grad"),
        Execution("func-grad-outside", autocasts=True, transform="grad", autocast_outside=True),
        Execution("vmap", autocasts=True, transform="vmap"),
    )
}
EAGER = EXECUTIONS["eager"]
UNTRANSFORMED = [name for name, execution in EXECUTIONS.items() if execution.transform is None]
UNCOMPILED = [name for name in UNTRANSFORMED if not EXECUTIONS[name].compiled]
