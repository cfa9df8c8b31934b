"""The arithmetics that agents train in."""

from dataclasses import dataclass, replace

from rnncheck.formats.modes import BF16, EXACT, MODES, TF32, TF32_NEAREST, Arithmetic, Rounding


@dataclass(frozen=True)
class Arm:
    name: str
    share: int
    """Its seeds, relative to the other arms'."""
    recurrent: Arithmetic = EXACT
    """The recurrent product, forward and backward."""
    library: Arithmetic = EXACT
    """The input product, and the gradients of the input and of the weights."""
    state: Arithmetic = EXACT
    """How the state is stored between steps."""
    matched: bool = False
    """Whether it collects in this arithmetic too. Otherwise it collects in fp32."""


def _mode(name: str, share: int) -> Arm:
    return Arm(name, share, MODES[name].kernel, MODES[name].library)


def _control(rounding: Rounding, bits: int, share: int) -> Arm:
    """The `tf32` arm with another recurrent product."""
    recurrent = Arithmetic(replace(TF32, name=f"{bits}-bit", bits=bits), rounding)
    return Arm(f"{rounding}-{bits}", share, recurrent, TF32_NEAREST)


def _matched(arm: Arm, share: int) -> Arm:
    return replace(arm, name=f"{arm.name} matched", share=share, matched=True)


FP32_ARM = Arm("fp32", 8)
KERNEL_ARMS = (_mode("tf32", 8), _mode("tf32-rn", 8), _mode("bf16", 2))
_BF16_STATE = replace(_mode("bf16", 2), name="bf16-state", state=Arithmetic(BF16, "nearest"))

ARMS = (
    FP32_ARM,
    *KERNEL_ARMS,
    _BF16_STATE,
    _control("truncate", 9, 3),
    _control("truncate", 8, 2),
    _control("truncate", 7, 1),
    _control("truncate", 6, 1),
    _control("truncate", 5, 1),
    _control("nearest", 5, 1),
    _control("nearest", 4, 1),
    _control("nearest", 3, 1),
    _matched(KERNEL_ARMS[0], 4),
    _matched(_control("truncate", 5, 1), 1),
    _matched(_BF16_STATE, 1),
)
