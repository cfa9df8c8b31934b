"""A network: layers of a recurrence, with their weights."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from rnncheck.numerics.quantisation import StoredInt8
from rnncheck.recurrences.feed import Feed, State, Stored, as_real, cast, sent
from rnncheck.recurrences.protocol import Layer, Part, Recurrence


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
    """Those that its file is made for, which are audited unless others are asked for."""
    modes: tuple[str, ...] = ()
    """Those that go with `backends`, where they are the default."""
    stored_int8: StoredInt8 = field(default_factory=StoredInt8)

    @property
    def recurrence(self) -> Recurrence:
        """The first layer's. Later ones differ from it in the width of their input alone."""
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

    def gate_size(self, feed: Feed) -> float | None:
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

    def with_reset_states(self, feed: Feed) -> Feed:
        """`feed` with what its resets restore spelled out, unless that is zeros."""
        if feed.resets is None or feed.stored or self.recurrence.reset_state(1) is None:
            return feed
        rows = torch.arange(feed.batch)[:, None].expand(feed.resets.shape)
        return replace(feed, stored=Stored(self.initial_state(feed.batch), rows))

    def placed(self, device: torch.device, dtype: torch.dtype = torch.float32) -> "Network":
        """A copy that lives in a new module."""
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

    def place(self, feed: Feed, device: torch.device, dtype: torch.dtype = torch.float32) -> Feed:
        """A copy of `feed` as this network takes it when it runs in `dtype`."""
        wide = torch.promote_types(dtype, torch.float32)

        def converted(part: Part, values: Tensor) -> Tensor:
            return cast(values, wide if part.keep_fp32 else dtype)

        def converted_state(state: State) -> State:
            return tuple(map(converted, self.recurrence.state, state))

        feed = feed.copy(device)
        inputs = {part.name: converted(part, feed.inputs[part.name]) for part in self.recurrence.inputs}
        stored = feed.stored and Stored(converted_state(feed.stored.states), feed.stored.index)
        return replace(feed, inputs=inputs, state=converted_state(feed.state), stored=stored)


@dataclass(frozen=True)
class LinearHead:
    """A policy's last layer: logits, or with `log_std` the mean of a Gaussian."""

    name: str
    weight: Tensor
    """[actions, features]"""
    bias: Tensor | None = None
    log_std: Tensor | None = None
