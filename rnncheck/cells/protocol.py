"""A recurrence: the one definition that the reference, the backends, emulation and the probes all run."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rnncheck.cells.inputs import State, Tensors, from_torch, to_torch

# How a step takes its matrix products.
#
# Each product has a name and goes through a `Products`. Emulation, the probes and `explain` hand the step
# a subclass, and so need no copy of its equations.


Bilinear = Callable[[Tensor, Tensor], Tensor]
"""A function that is linear in each of its two operands, such as `torch.matmul` or a convolution."""


class Products:
    """Takes every product as torch does."""

    def linear(self, name: str, data: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return torch.nn.functional.linear(data, weight, bias)

    def apply(self, name: str, function: Bilinear, data: Tensor, weight: Tensor) -> Tensor:
        """Any other product. Where neither operand is a weight, `weight` is simply the second."""
        return function(data, weight)


PLAIN = Products()


@dataclass(frozen=True)
class Part:
    """An input, a part of the state, or the output."""

    name: str
    shape: tuple[int, ...]
    """Without the axes for the batch and the steps."""
    dtype: torch.dtype = torch.float32
    keep_fp32: bool = False
    """It stays fp32 in a 16-bit row, as log decays and matrix states do."""

    @property
    def size(self) -> int:
        """How many real numbers it holds."""
        return math.prod(self.shape) * (2 if self.dtype.is_complex else 1)


@dataclass(frozen=True)
class Layer:
    """One layer in one direction."""

    recurrence: "Recurrence"
    params: Tensors


class Recurrence(ABC):
    """The equations and sizes of a layer. It holds no values, and computes in its arguments' dtype."""

    name: str
    inputs: tuple[Part, ...]
    state: tuple[Part, ...]
    output: Part

    input_products: tuple[str, ...] = ()
    """The names of the products in `prepare`."""
    step_products: tuple[str, ...] = ()
    """The names of the products in `step`."""
    product_weights: Mapping[str, str] = {}
    """By product, the parameter that is its operand. A product of two computed values has none."""
    linear_weights: tuple[str, ...] = ()
    """The parameters that `step` uses only as the weight of `Products.linear`, in whatever layout."""
    constants: tuple[str, ...] = ()
    """The parameters that are not trained, such as masks."""
    unseen_product: str | None = None
    """An operation that takes a product past `Products`, which can then not be emulated."""
    calls_rnn_operator: bool = False
    """With `PLAIN`, the step calls one of torch's operators for a whole RNN, such as `torch.lstm`."""

    @property
    def width(self) -> int:
        """Its hidden units."""
        return self.output.size

    @property
    def sizes(self) -> Mapping[str, int]:
        """Those that only some cells have, for the report."""
        return {}

    def gate_size(self, params: Tensors, input_size: float) -> float | None:
        """About how large its gates' inputs are for inputs of this root mean square, if that is known."""
        return None

    def prepare(self, params: Tensors, inputs: Tensors, products: Products = PLAIN) -> Tensors:
        """The work that needs no state, and so can be done for all steps at once."""
        return inputs

    @abstractmethod
    def step(
        self, params: Tensors, now: Tensors, state: State, products: Products = PLAIN
    ) -> tuple[Tensor, State]:
        """The output and the next state, from one step of what `prepare` gave."""

    def step_params(self, params: Tensors) -> Tensors:
        """Those of `params` that `step` reads."""
        return params

    def reset_state(self, batch: int) -> State | None:
        """What a rollout starts from and a reset restores. None means zeros."""
        return None

    def draw_inputs(self, rng: np.random.Generator, steps: int, batch: int, regime: str | None) -> Tensors:
        """Inputs that suit the recurrence, each [T, B, ...]. `regime` is None with the user's weights."""
        shapes = {part.name: (steps, batch, *part.shape) for part in self.inputs}
        return {
            name: torch.from_numpy(rng.standard_normal(s, dtype=np.float32)) for name, s in shapes.items()
        }

    # How a user's backend sees a network of this recurrence.

    def to_module(self, layers: tuple[Layer, ...], bidirectional: bool) -> torch.nn.Module:
        """A new module with parameters of the right shapes, whose values the caller then sets."""
        return _Layers(layers)

    def layers_of(self, module: Any) -> tuple[Layer, ...]:
        """The layers of a module that `to_module` made, with the module's own tensors as parameters."""
        return tuple(
            Layer(recurrence, {name: getattr(module, f"{name}_l{number}") for name in names})
            for number, (recurrence, names) in enumerate(module.layout)
        )

    def user_inputs(self, inputs: Tensors) -> Any:
        return dict(inputs) if len(inputs) > 1 else inputs[self.inputs[0].name]

    def user_state(self, state: State) -> Any:
        """A feed's state as a user's backend gets it: with no axis for the layers if there is only one."""
        return to_torch(tuple(part[0] if len(part) == 1 else part for part in state))

    def from_user(self, outputs: Any, state: Any) -> tuple[Tensor, State]:
        """What a user's backend returned, in a feed's layout."""
        parts = from_torch(state)
        lacks_layers = parts[0].ndim == 1 + len(self.state[0].shape)
        return outputs, tuple(part[None] for part in parts) if lacks_layers else parts


class _Layers(torch.nn.Module):
    """Holds parameters under torch's names for those of an RNN, such as `weight_l0`."""

    def __init__(self, layers: tuple[Layer, ...]) -> None:
        super().__init__()
        self.layout = [(layer.recurrence, tuple(layer.params)) for layer in layers]
        for number, layer in enumerate(layers):
            for name, value in layer.params.items():
                self.register_parameter(f"{name}_l{number}", torch.nn.Parameter(torch.empty_like(value)))


@dataclass(frozen=True)
class Sizes:
    """What a workload's options say of a network that is to be drawn."""

    input_size: int
    hidden: int
    heads: int | None = None
    key_size: int | None = None


class CellFactory(ABC):
    """A built-in cell: a family of recurrences whose weights can be drawn at any size."""

    @abstractmethod
    def draw_layer(self, rng: np.random.Generator, sizes: Sizes, regime: str) -> Layer:
        """A layer with fp32 weights. They are drawn by numpy, so a seed means the same on every device."""
