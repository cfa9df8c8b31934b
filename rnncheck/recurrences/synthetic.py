"""Random networks and inputs. They are drawn by numpy, so a seed means the same on every device."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rnncheck.errors import InputError
from rnncheck.recurrences.feed import Feed, State
from rnncheck.recurrences.network import Network
from rnncheck.recurrences.protocol import Drawable, Layer, Recurrence, Sizes

BLOCK = 256
"""Inputs are drawn in blocks of this many steps, so that any stretch can be made without the rest."""

_WEIGHTS, _INPUTS, _RESETS, _COTANGENT = range(4)


def draw_network(
    cell: Drawable, sizes: Sizes, depth: int, regime: str, seed: int, draw: int, bidirectional: bool = False
) -> Network:
    rng, directions = np.random.default_rng([seed, _WEIGHTS, draw]), 2 if bidirectional else 1
    layers: list[Layer] = []
    for _ in range(depth):
        if layers and len((first := layers[0].recurrence).inputs) > 1:
            raise InputError(
                f"{first.name} takes several inputs and gives one output, so --layers must be 1."
            )
        layers += [cell.draw_layer(rng, sizes, regime) for _ in range(directions)]
        sizes = replace(sizes, input_size=directions * layers[-1].recurrence.output.size)
    return Network(tuple(layers), bidirectional)


@dataclass(frozen=True)
class RandomInputs:
    """A recurrence's own kind of inputs, with a reset before each step at a fixed probability."""

    recurrence: Recurrence
    state: State
    steps: int
    reset_prob: float
    seed: int
    draw: int
    regime: str | None = None

    @property
    def batch(self) -> int:
        return self.state[0].shape[1]

    def _block(self, number: int, stop: int) -> Feed:
        steps = min(BLOCK, stop - number * BLOCK)
        for_inputs, for_resets = (
            np.random.default_rng([self.seed, stream, self.draw, number]) for stream in (_INPUTS, _RESETS)
        )
        # Several inputs share one stream, so each gets the same values only from a block of one length.
        drawn = steps if len(self.recurrence.inputs) == 1 else min(BLOCK, self.steps - number * BLOCK)
        inputs = self.recurrence.draw_inputs(for_inputs, drawn, self.batch, self.regime)
        resets = torch.from_numpy(for_resets.random((steps, self.batch)) < self.reset_prob)
        return Feed(inputs, self.state, resets).rearranged(lambda values: values[:steps].transpose(0, 1))

    def window(self, start: int, stop: int) -> Feed:
        stop = min(stop, self.steps)
        numbers = range(start // BLOCK, -(-stop // BLOCK))
        with ThreadPoolExecutor() as pool:  # numpy draws without the interpreter's lock.
            blocks = list((pool.map if len(numbers) > 1 else map)(partial(self._block, stop=stop), numbers))

        def joined(pieces: list[Tensor]) -> Tensor:
            return torch.cat(pieces, 1)[:, start % BLOCK :]

        inputs = {name: joined([block.inputs[name] for block in blocks]) for name in blocks[0].inputs}
        resets = joined([block.resets for block in blocks if block.resets is not None])
        return Feed(inputs, self.state, resets if self.reset_prob else None)


def draw_cotangent(shape: tuple[int, ...], seed: int) -> Tensor:
    return torch.from_numpy(
        np.random.default_rng([seed, _COTANGENT]).standard_normal(shape, dtype=np.float32)
    )
