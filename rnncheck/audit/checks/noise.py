"""Measuring a row's rounding noise, whatever else is wrong with it.

A slight jitter of the weights and the inputs redraws rounding errors, and leaves the error of a fault nearly
as it is. So the part of the error that changes is noise.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch import Tensor

from rnncheck.audit.cases.reference import FP32_UNIT, TF32_UNIT
from rnncheck.audit.checks.excess import leaf_errors
from rnncheck.audit.checks.material import Planted
from rnncheck.audit.differences import wide
from rnncheck.backends.runner import Result

STEPS = 4
JITTERS = (2.0**-7, 2.0**-6)
_MOSTLY_NOISE = 1 / 3
"""A jitter redraws only some of a coarse format's roundings. Past this share, all of the error is noise."""
_FOLLOWS = 2
"""A fault's error follows the jitter about as the true results do, and at most so many times as far."""
_AS_USUAL, _OVER_OUTPUTS = 2, 4
_MOST_NOISE = 0.1
"""More than 8-bit formats make in a tame network. It is a fault, such as dropout left on."""


@dataclass(frozen=True)
class Noise:
    size: float
    """Relative to the outputs, or to a part of the final state."""
    error: float
    """The whole error, noise or not."""
    response: float
    """A twin's error, per unit of its rounding."""
    is_usual: bool
    """torch's own operators are about as far off in the row's dtype."""

    def unit_of(self, size: float) -> float:
        """The rounding that moves a twin by `size`. A power of two, so that rows share their twins."""
        return 2.0 ** round(math.log2(min(max(size / self.response, FP32_UNIT), 1.0)))


def _deviation(planted: Planted, result: Result) -> list[Tensor]:
    pairs = zip((result.y, *result.state), (planted.expected.y, *planted.expected.state), strict=True)
    return [(wide(found).to(truth.device) - wide(truth)) / wide(truth).norm() for found, truth in pairs]


def _size(parts: list[Tensor]) -> float:
    return max(float(part.norm().nan_to_num(0, 0)) for part in parts)


def _redrawn(planted: Planted, jittered: Planted, error: list[Tensor], other: list[Tensor]) -> float:
    """How much of `error` is noise, given the `other` one that the jittered call has."""
    changed = _size([a - b for a, b in zip(error, other, strict=True)]) / math.sqrt(2)
    followed = min(_FOLLOWS * _size(_deviation(planted, jittered.expected)), _MOSTLY_NOISE) * _size(error)
    noise = max(changed - followed, 0.0)
    return max(changed, _size(error)) if noise > _MOSTLY_NOISE * _size(error) else noise


def measure_noise(
    planted: Planted, run: Callable[[Planted], Result], plain: Iterable[Result], gate_size: float
) -> Noise:
    """`run` is the row's backend, and `plain` are torch's results in the row's dtypes."""
    error = _deviation(planted, run(planted))
    others = [(other, _deviation(other, run(other))) for other in map(planted.jittered, JITTERS)]
    of_outputs, of_all = (
        max(_redrawn(planted, other, error[parts], theirs[parts]) for other, theirs in others)
        for parts in (slice(1), slice(None))
    )
    # A state's rounding shows in the outputs too. What does not is no excuse for them.
    size = min(of_all, max(_OVER_OUTPUTS * of_outputs, JITTERS[0]))
    response = _size(_deviation(planted, planted.twin(TF32_UNIT))) / TF32_UNIT or 1.0
    # One twin may show little of what large gates do to a rounding.
    sensitivity = max(response / 2, gate_size, 1.0)
    return Noise(
        size=size if size <= _MOST_NOISE * sensitivity else 0.0,
        error=_size(error),
        response=response,
        is_usual=any(_size(error) <= _AS_USUAL * _size(_deviation(planted, result)) for result in plain),
    )


def gradient_noise(
    planted: Planted, run: Callable[[Planted], Result], forward_noise: float
) -> dict[str, float]:
    """By gradient, how much of its error is noise. What the forward pass does not share is no excuse.

    Two roundings that cost the outputs alike can cost a gradient very differently.
    """
    ours = run(planted).grads
    errors = leaf_errors(planted, ours)
    noise = dict.fromkeys(errors, 0.0)
    for other in map(planted.jittered, JITTERS):
        theirs, truth = run(other).grads, other.expected.grads
        # Its error on the planted call is the difference of the two calls' errors.
        less_theirs = {
            name: (wide(ours[name]) - wide(theirs[name])).to(truth[name].device) + wide(truth[name])
            for name in errors
        }
        changed, moved = leaf_errors(planted, less_theirs), leaf_errors(planted, truth)
        for name, error in errors.items():
            noise[name] = max(noise[name], changed[name] / math.sqrt(2) - _FOLLOWS * moved[name] * error)
    return {name: min(size, _OVER_OUTPUTS * forward_noise) for name, size in noise.items()}
