"""How far a row is from float64, and how that builds up. A `_ci` is half the width of a 95% interval."""

from typing import Literal

from rnncheck.schema.section import Section

Trend = Literal["flat", "growing"]


class DriftFigures(Section):
    rel_error: float | None = None
    rel_error_ci: float | None = None
    gain: float | None = None
    gain_ci: float | None = None
    mean_error: float | None = None
    """Mean signed error over the reference's root mean square."""
    mean_error_ci: float | None = None
    worst_row_error: float | None = None
    final_errors: dict[str, float | None] = {}
    """By state part."""

    # One point for each window of steps, which ends at `curve_steps[i]`. Windows double in length.
    curve_steps: list[int] = []
    curve_rel_error: list[float | None] = []
    curve_gain: list[float | None] = []
    # The same by age: the steps since the last reset.
    age_steps: list[int] = []
    age_rel_error: list[float | None] = []
    age_gain: list[float | None] = []
    trend: Trend | None = None
    """Whether the error still grows at the oldest ages. None when the episodes are too short to know."""
    growth: float | None = None
    """Error in the oldest window of ages, over the error two windows earlier."""
    levels_off_at: int | None = None
    """The age at which an error that rose at first, and is then flat, has stopped rising."""


class GradientFigures(Section):
    grad_rel_error: float | None = None
    worst_grad: str | None = None
    """The gradient that has `grad_rel_error`, e.g. `weight_hh_l0` or `x`."""
    grad_hh_error: float | None = None
    """The worst error among the gradients of the step's own weights, which sum over every step."""


class RepeatFigures(Section):
    repeat_noise: float | None = None
    """Relative difference of the outputs of two identical runs."""
    grad_repeat_noise: float | None = None
    reruns: dict[str, list[float | None]] = {}
    """By figure, its values in further runs. Only a row whose noise moves its errors has any."""


class LongEpisodeFigures(Section):
    """Forward only and with no resets, on slow units or on the user's weights."""

    long_rel_error: float | None = None
    """Over the episode's last half, as is `long_gain`."""
    long_gain: float | None = None
    long_growth: float | None = None
    """`long_rel_error` over the error of steps 9 to 16."""
    long_trend: Trend | None = None
    long_levels_off_at: int | None = None
    long_curve_steps: list[int] = []
    long_curve_rel_error: list[float | None] = []
    long_curve_gain: list[float | None] = []
