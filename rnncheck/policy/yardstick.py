"""Where a `bias_spread` stands against the study in benchmarks/reward. A test holds these to its results."""

from typing import Literal, NamedTuple

LIMIT = 5e-3
"""The limit to gate on: under half of where harm began."""
HARM_BEGAN = 0.01386
"""The least `bias_spread` of any arithmetic that cost reward."""
HARMLESS_NOISE = 0.05708
"""The largest `ratio_spread` that the study met with a `bias_spread` below `HARM_BEGAN`."""

Place = Literal["below", "near", "harmful"]


class Band(NamedTuple):
    """The study's cases, each an arithmetic on a task, from this `bias_spread` up to the next band's."""

    start: float
    cases: int
    harmed: int
    most_lost: float
    """The largest loss, as a fraction of the reward."""


BANDS = (
    Band(1e-2, 8, 4, 0.07677),
    Band(3e-2, 8, 7, 0.4856),
    Band(1e-1, 1, 1, 0.4356),
    Band(3e-1, 2, 2, 0.9744),
)


def place_of(bias_spread: float) -> Place:
    if bias_spread <= LIMIT:
        return "below"
    return "near" if bias_spread < HARM_BEGAN else "harmful"


def band_of(bias_spread: float) -> Band:
    """The band of a figure whose place is `harmful`."""
    return max(band for band in BANDS if band.start <= bias_spread)
