"""The table of formats in which a state may be stored between steps. Imports no torch.

A new format is one entry of `STATE_DTYPES`. `rounding.round_trip` applies an entry to a tensor.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rnncheck.formats.modes import BF16, FP16, FP32, Format

E4M3 = Format("fp8", 3, -6, 8, "float8_e4m3fn")
# Integers are evenly spaced, as subnormals are. So they are a format whose normal numbers are out of reach.
WHOLE_16 = Format("int16", 15, 15, 15, "int16")
WHOLE_8 = Format("int8", 7, 7, 7, "int8")

FP32_BYTES = 4
_PEAK_OVER_TYPICAL = 4
"""About how many times a row's largest magnitude exceeds its typical one."""


@dataclass(frozen=True)
class StateCodec:
    """A way to store a state and to read it back."""

    name: str
    format: Format
    """The grid that values are rounded to."""
    value_bytes: int | None
    """None for a user's function, whose storage is unknown."""
    scaled_to: float | None = None
    """What the largest magnitude over the keys maps to, by an fp32 scale for each head and value row."""
    stochastic: bool = False

    @property
    def is_function(self) -> bool:
        return self.value_bytes is None

    @property
    def is_narrow(self) -> bool:
        return self.is_function or self.format != FP32

    @property
    def is_integer(self) -> bool:
        return self.format.dtype.startswith("int")

    @property
    def noise(self) -> float:
        """The largest relative error of a typical value in one round trip to nearest."""
        return 2.0 ** -(self.format.bits + 1) * (_PEAK_OVER_TYPICAL if self.is_integer else 1)

    @property
    def bits(self) -> int:
        """The mantissa bits of a float format with the same noise."""
        return round(-math.log2(self.noise)) - 1

    @property
    def with_full_range(self) -> "StateCodec | None":
        """The same bits with fp32's exponents, which tell what the range costs. None if it has no limit."""
        if self.is_integer or self.format.min_exponent == FP32.min_exponent:
            return None
        grid = replace(FP32, name=f"{self.format.name} with fp32's range", bits=self.format.bits)
        return StateCodec(f"{self.name} with fp32's range", grid, FP32_BYTES, self.scaled_to, self.stochastic)

    def stored_bytes(self, shape: Sequence[int], key_axis: int = -1) -> int | None:
        """The size of a state of this shape, scales included."""
        if self.value_bytes is None:
            return None
        values = math.prod(shape)
        scales = values // shape[key_axis] if self.scaled_to else 0
        return values * self.value_bytes + scales * FP32_BYTES


WIDE = StateCodec("fp32", FP32, FP32_BYTES)
_NARROW = (
    StateCodec("fp16", FP16, 2),
    StateCodec("bf16", BF16, 2),
    StateCodec("int16", WHOLE_16, 2, scaled_to=32767),
    StateCodec("int8", WHOLE_8, 1, scaled_to=127),
    StateCodec("fp8", E4M3, 1, scaled_to=448),
)
_STOCHASTIC = tuple(replace(codec, name=f"{codec.name}-sr", stochastic=True) for codec in _NARROW)
STATE_DTYPES = {codec.name: codec for codec in (WIDE, *_NARROW, *_STOCHASTIC)}


def codec_of(name: str) -> StateCodec:
    """The codec of a state dtype. A name outside the table is that of a user's function."""
    return STATE_DTYPES.get(name) or StateCodec(name, FP32, None)
