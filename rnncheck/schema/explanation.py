"""What `explain` finds for a row."""

from dataclasses import dataclass, field

from rnncheck.metrics import FP32_GRADE
from rnncheck.schema.row import Row

HELPS = 0.75
"""A change helps when it leaves at most this share of the error."""

# The model explains a measurement that is within this factor of it. Near fp32's own noise, the order of
# the sums and the activation functions move an error by more.
_AGREES, _AGREES_AT_FP32 = 1.25, 2.0


@dataclass(frozen=True)
class Score:
    rel_error: float
    gain: float
    grad_rel_error: float | None


@dataclass(frozen=True)
class Window:
    """Errors on the first rows and steps, where the sums are modelled bit for bit."""

    rows: int
    steps: int
    arch: str
    measured: float | None
    with_accumulator: float
    without_accumulator: float


@dataclass(frozen=True)
class SigmoidBias:
    bias: float
    """The mean relative error of the gate that keeps the state, where that is near 1."""
    long_rel_error: float
    """What that alone causes in the long episode."""


def agrees(measured: float, emulated: float) -> bool:
    factor = _AGREES_AT_FP32 if max(measured, emulated) < FP32_GRADE else _AGREES
    return measured <= emulated * factor and emulated <= measured * factor


@dataclass(frozen=True)
class Explanation:
    row: Row
    total: Score | None = None
    """Emulated, with every source on. None when the row cannot be explained."""
    left: dict[str, Score] = field(default_factory=dict)
    """By source, what removing it leaves."""
    window: Window | None = None
    blamed: str | None = None
    remedy: tuple[str, Score] | None = None
    sigmoid: SigmoidBias | None = None

    @property
    def explained(self) -> bool | None:
        """Whether the model accounts for the measured error. None when nothing was measured."""
        if self.total is None or self.row.emulated or self.row.rel_error is None:
            return None
        if agrees(self.row.rel_error, self.total.rel_error):
            return True
        window = self.window
        if window is None or window.measured is None or self.blamed in self.left:
            return False
        return agrees(window.measured, window.with_accumulator)
