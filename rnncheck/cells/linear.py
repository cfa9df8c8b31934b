"""What the linear recurrences have beyond a step."""

from abc import abstractmethod
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from rnncheck.cells.inputs import Tensors
from rnncheck.cells.protocol import Layer, Recurrence
from rnncheck.errors import InputError

LONGEST_MEMORY = 4096
"""In steps: how long the slowest head takes to decay by a factor of e."""

STEEPEST_LOG_DECAY = -20.0

NEAR_ONE, STEEP, CORRELATED = "decays near 1", "steep decays", "correlated keys"

_SHORTEST_MEMORY = {"default": 1, "slow": 1, "long-memory": 256}


class LinearRecurrence(Recurrence):
    heads: int = 1
    """The output is that of so many independent heads, one after another."""

    log_inputs: Mapping[str, str] = {}
    """By the name of each input that is a logarithm, the name of what it is the logarithm of."""

    @abstractmethod
    def corners(
        self, params: Tensors, rng: np.random.Generator, steps: int, batch: int
    ) -> dict[str, tuple[Layer, Tensors]]:
        """By name, the gates on which fast forms break: a layer, and its inputs as [T, B, ...]."""


def memories(count: int, regime: str | None) -> np.ndarray:
    """`count` time constants in steps, from the longest down, evenly spread in their logarithm."""
    if regime is not None and regime not in _SHORTEST_MEMORY:
        raise InputError(
            f"a linear recurrence has no {regime} regime: its regimes are {', '.join(_SHORTEST_MEMORY)}."
        )
    return np.geomspace(LONGEST_MEMORY, _SHORTEST_MEMORY[regime or "default"], count)


def in_fp32(values: np.ndarray) -> Tensor:
    return torch.from_numpy(values.astype(np.float32))
