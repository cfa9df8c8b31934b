"""How a state may be stored between steps, as data. Imports no torch."""

from dataclasses import dataclass

from rnncheck.formats.modes import BF16, FP16, FP32, Format


@dataclass(frozen=True)
class StateDtype:
    format: Format
    stochastic: bool = False

    @property
    def name(self) -> str:
        return self.format.name + ("-sr" if self.stochastic else "")

    @property
    def is_narrow(self) -> bool:
        return self.format != FP32


STATE_DTYPES = {
    each.name: each
    for each in (
        StateDtype(FP32),
        StateDtype(FP16),
        StateDtype(BF16),
        StateDtype(FP16, stochastic=True),
        StateDtype(BF16, stochastic=True),
    )
}
