"""Sizes of differences."""

import math
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from rnncheck.recurrences.feed import as_real

_NO_GRADIENT = 1e-12
"""A true gradient this far below the largest is float64's own rounding of a zero."""


def ratio(part: float, whole: float) -> float:
    """part / whole, where nothing out of nothing is no error."""
    return part / whole if whole else 0.0 if part == 0 else math.inf


def wide(values: Tensor) -> Tensor:
    return as_real(values).double()


def _norms(found: Tensor, expected: Tensor) -> Tensor:
    """Of the difference and of `expected`, to be read in one go: on a shared GPU, each read is a wait."""
    expected = wide(expected)
    return torch.stack([(wide(found).to(expected) - expected).norm(), expected.norm()])


def relative_error(found: Tensor, expected: Tensor) -> float:
    return ratio(*_norms(found, expected).tolist())


def relative_to_usual(squared_errors: Tensor, squared_sizes: Tensor) -> Tensor:
    """Relative errors of parts of a whole. A part that is near zero is held to the parts' usual size."""
    scale = torch.maximum(squared_sizes, squared_sizes.mean()).clamp(min=torch.finfo(torch.float64).tiny)
    return (squared_errors / scale).sqrt()


def _errors_summed_over(axes: tuple[int, ...], found: Tensor, expected: Tensor) -> Tensor:
    expected = wide(expected).reshape(*expected.shape[:2], -1)
    difference = wide(found).to(expected).reshape(expected.shape) - expected
    return relative_to_usual(difference.square().sum(axes), expected.square().sum(axes)).cpu()


# Each takes values [B, T, ...].
step_errors = partial(_errors_summed_over, (0, 2))
place_errors = partial(_errors_summed_over, (2,))
unit_errors = partial(_errors_summed_over, (0, 1))


def gradient_errors(found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> dict[str, float]:
    """A gradient that is zero in truth, as that of a bias before a norm is, is held to the largest one."""
    if not expected:
        return {}
    norms = torch.stack([_norms(found[name], grad) for name, grad in expected.items()]).tolist()
    largest = max(size for _, size in norms)
    return {
        name: ratio(difference, largest if size <= _NO_GRADIENT * largest else size)
        for name, (difference, size) in zip(expected, norms, strict=True)
    }


def worst(errors: Mapping[str, float]) -> tuple[str, float]:
    """NaN counts as the largest."""
    return max(errors.items(), key=lambda item: math.inf if math.isnan(item[1]) else item[1])


def worst_gradient(found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> tuple[str, float]:
    return worst(gradient_errors(found, expected))
