"""A network, which is layers of a cell with their weights, and how one is drawn at random with its inputs."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rnncheck.cells.inputs import LayerInputs, State, Stored, as_real, cast, sent
from rnncheck.cells.protocol import CellFactory, Layer, Part, Recurrence, Sizes
from rnncheck.errors import InputError
from rnncheck.formats.rounding import StoredInt8


@dataclass(frozen=True)
class Network:
    layers: tuple[Layer, ...]
    """In the order of torch's `all_weights`: each layer's forward direction, then its reverse one."""
    bidirectional: bool = False
    name: str = ""
    """Where it sits in its checkpoint or model."""
    mode: str | None = None
    """The precision mode that its owner runs it in, if it has one of its own."""
    notes: tuple[str, ...] = ()
    """How what is audited may differ from what its owner runs."""
    module: torch.nn.Module | None = None
    """Once it is placed on a device, the module whose tensors the layers hold."""
    backends: tuple[str, ...] = ()
    """The backends that its file is made for, which are audited unless others are asked for."""
    modes: tuple[str, ...] = ()
    """The modes that go with `backends`, where they are the default."""
    stored_int8: StoredInt8 = field(default_factory=StoredInt8)

    @property
    def recurrence(self) -> Recurrence:
        """The first layer's recurrence. Later ones differ from it in the width of their input alone."""
        return self.layers[0].recurrence

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def depth(self) -> int:
        return len(self.layers) // self.directions

    @property
    def output_size(self) -> int:
        """The real numbers that a step gives for each row."""
        return self.directions * self.recurrence.output.size

    def weights(self) -> list[Tensor]:
        return [value for layer in self.layers for value in layer.params.values()]

    def with_weights(self, change: Callable[[str, Tensor], Tensor]) -> "Network":
        """With `change(name, value)` in place of each parameter."""
        layers = tuple(
            Layer(layer.recurrence, {name: change(name, value) for name, value in layer.params.items()})
            for layer in self.layers
        )
        return replace(self, layers=layers, module=None)

    def bounded(self, min_log_decay: float | None) -> "Network":
        """A network on the domain in which no log decay is below this, if its cell has such a gate."""
        if min_log_decay is None or self.recurrence.gate is None:
            return self
        layers = (
            Layer(each.recurrence.bounded(each.params, min_log_decay), each.params) for each in self.layers
        )
        return replace(self, layers=tuple(layers))

    def gate_size(self, feed: LayerInputs) -> float | None:
        """About how large the gates' inputs are, and so how much one rounding moves them."""
        sizes, first = [1.0], float(as_real(feed.x).double().square().mean().sqrt())
        for index, layer in enumerate(self.layers):
            size = layer.recurrence.gate_size(layer.params, first if index < self.directions else 1.0)
            if size is None:
                return None
            sizes.append(size)
        return max(sizes)

    def first_layer(self) -> "Network":
        return replace(self, layers=self.layers[:1], bidirectional=False, module=None)

    def initial_state(self, batch: int) -> State:
        zeros = tuple(torch.zeros(batch, *part.shape, dtype=part.dtype) for part in self.recurrence.state)
        state = self.recurrence.reset_state(batch) or zeros
        return tuple(part.expand(len(self.layers), *part.shape).contiguous() for part in state)

    def with_reset_states(self, feed: LayerInputs) -> LayerInputs:
        """`feed` with what its resets restore spelled out, unless that is zeros."""
        if feed.resets is None or feed.stored or self.recurrence.reset_state(1) is None:
            return feed
        rows = torch.arange(feed.batch)[:, None].expand(feed.resets.shape)
        return replace(feed, stored=Stored(self.initial_state(feed.batch), rows))

    def placed(self, device: torch.device, dtype: torch.dtype = torch.float32) -> "Network":
        """A copy that lives in a new module."""
        if self.recurrence.weights_are_inputs:
            dtype = torch.promote_types(dtype, torch.float32)
        module = self.recurrence.to_module(self.layers, self.bidirectional)
        module._apply(lambda tensor: sent(cast(tensor, dtype), device))
        placed = self.held_by(module)
        with torch.no_grad():
            for target, source in zip(placed.weights(), self.weights(), strict=True):
                target.copy_(source, non_blocking=target.is_cuda)
        return placed

    def held_by(self, module: torch.nn.Module) -> "Network":
        """With the tensors that `module` has at this moment."""
        return replace(self, layers=self.recurrence.layers_of(module), module=module)

    def place(
        self, feed: LayerInputs, device: torch.device, dtype: torch.dtype = torch.float32
    ) -> LayerInputs:
        """A copy of `feed` as this network takes it when it runs in `dtype`."""
        wide = torch.promote_types(dtype, torch.float32)

        def converted(part: Part, values: Tensor) -> Tensor:
            return cast(values, wide if part.keep_fp32 else dtype)

        def converted_state(state: State) -> State:
            return tuple(map(converted, self.recurrence.state, state))

        feed = feed.copy(device)
        inputs = {part.name: converted(part, feed.inputs[part.name]) for part in self.recurrence.inputs}
        stored = feed.stored and Stored(converted_state(feed.stored.states), feed.stored.index)
        inputs = dict(self.recurrence.in_domain(inputs))
        return replace(feed, inputs=inputs, state=converted_state(feed.state), stored=stored)


@dataclass(frozen=True)
class LinearHead:
    """A policy's last layer: logits, or with `log_std` the mean of a Gaussian."""

    name: str
    weight: Tensor
    """[actions, features]"""
    bias: Tensor | None = None
    log_std: Tensor | None = None


BLOCK = 256
"""Inputs are drawn in blocks of this many steps, so that any window can be made without the rest."""

_WEIGHTS, _INPUTS, _RESETS, _COTANGENT = range(4)


def draw_network(
    cell: CellFactory,
    sizes: Sizes,
    depth: int,
    regime: str,
    seed: int,
    draw: int,
    bidirectional: bool = False,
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

    def _block(self, number: int, stop: int) -> LayerInputs:
        steps = min(BLOCK, stop - number * BLOCK)
        for_inputs, for_resets = (
            np.random.default_rng([self.seed, stream, self.draw, number]) for stream in (_INPUTS, _RESETS)
        )
        # Several inputs share one stream, so each gets the same values only from a block of one length.
        drawn = steps if len(self.recurrence.inputs) == 1 else min(BLOCK, self.steps - number * BLOCK)
        inputs = self.recurrence.draw_inputs(for_inputs, drawn, self.batch, self.regime)
        resets = torch.from_numpy(for_resets.random((steps, self.batch)) < self.reset_prob)
        time_major = LayerInputs(self.recurrence.in_domain(inputs), self.state, resets)
        return time_major.rearranged(lambda values: values[:steps].transpose(0, 1))

    def window(self, start: int, stop: int) -> LayerInputs:
        stop = min(stop, self.steps)
        numbers = range(start // BLOCK, -(-stop // BLOCK))
        with ThreadPoolExecutor() as pool:  # numpy draws without the interpreter's lock.
            blocks = list((pool.map if len(numbers) > 1 else map)(partial(self._block, stop=stop), numbers))

        def joined(pieces: list[Tensor]) -> Tensor:
            return torch.cat(pieces, 1)[:, start % BLOCK :]

        inputs = {name: joined([block.inputs[name] for block in blocks]) for name in blocks[0].inputs}
        resets = joined([block.resets for block in blocks if block.resets is not None])
        return LayerInputs(inputs, self.state, resets if self.reset_prob else None)


def draw_cotangent(shape: tuple[int, ...], seed: int) -> Tensor:
    rng = np.random.default_rng([seed, _COTANGENT])
    return torch.from_numpy(rng.standard_normal(shape, dtype=np.float32))
