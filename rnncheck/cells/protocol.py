"""A recurrence: the one definition that the reference, the backends, emulation and the probes all run."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from rnncheck.cells.inputs import LayerInputs, State, Tensors, from_torch, to_torch

_Binding = TypeVar("_Binding")

Bilinear = Callable[[Tensor, Tensor], Tensor]
"""A function that is linear in each of its two operands, such as `torch.matmul` or a convolution."""


class Products:
    """The way a step takes its matrix products, each under a name. This one takes them as torch does.

    Emulation, the probes and `explain` hand the step a subclass, and so need no copy of its equations.
    """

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
    """Whether it stays fp32 in a 16-bit row, as log decays and matrix states do."""
    key_axis: int = -1
    """The axis of a state, counted from the end, whose values share one scale in a scaled state dtype."""
    narrowable: bool = True
    """Whether a state dtype applies to it. A normaliser or a stabiliser is stored as it was computed."""

    @property
    def size(self) -> int:
        """How many real numbers it holds."""
        return math.prod(self.shape) * (2 if self.dtype.is_complex else 1)


@dataclass(frozen=True)
class Layer:
    """One layer in one direction."""

    recurrence: "Recurrence"
    params: Tensors


Form = Callable[[Layer, LayerInputs], tuple[Tensor, State]]
"""A way to run one layer in one direction, on a feed whose states have N = 1."""

TorchForm = Callable[[Layer, LayerInputs, Products], tuple[Tensor, State]]
"""A `Form` in plain torch that takes its products through a `Products`, and so can be emulated."""

Mistakes = Iterable[tuple[str, Form]]
"""Known ways to get a cell wrong: each one in words, and the form that makes it."""


@dataclass(frozen=True)
class ParallelForm:
    """A `TorchForm` that takes many steps at once."""

    run: TorchForm
    products: tuple[str, ...] = ()
    """The names of the matrix products that it takes in place of steps."""
    chunk: int | None = None
    """How many steps it works on at once. None means all of them."""

    def __call__(self, layer: Layer, feed: LayerInputs, products: Products) -> tuple[Tensor, State]:
        return self.run(layer, feed, products)


class HardInputs(NamedTuple):
    """A hard corner: a layer and inputs [T, B, ...] on which fast forms are known to break."""

    layer: Layer
    inputs: Tensors
    judged: slice = slice(None)
    """The steps whose outputs must be accurate. The others need only be finite."""


_TIED_TO_THE_STEP = ("forms", "bindings", "known_mistakes", "to_module", "layers_of")


class Recurrence(ABC):
    """The equations and sizes of a layer. It holds no values, and computes in its arguments' dtype.

    Forms, bindings, known mistakes and torch's module each state the equations a second time. So a subclass
    never inherits them: it has only those that its own body defines.
    """

    def __init_subclass__(cls) -> None:
        for name in _TIED_TO_THE_STEP:
            if name not in vars(cls):
                setattr(cls, name, getattr(Recurrence, name))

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
    """Whether the step, with `PLAIN`, calls one of torch's operators for a whole RNN, as `torch.lstm`."""

    is_linear: bool = False
    """Whether the next state is linear in the last. Such a cell is served by prefill and then decode."""
    heads: int = 1
    """The number of independent heads, whose outputs lie one after another."""
    repeats: int = 1
    """The number of neighbouring heads whose q and k come as copies of each other."""
    log_inputs: Mapping[str, str] = {}
    """By the name of each input that is a logarithm, the name of what it is the logarithm of."""
    weights_are_inputs: bool = False
    """Whether its weights come with its inputs, in files and to a user's function, and stay fp32."""
    gate: str | None = None
    """The input to which the log decay is proportional, if there is one."""
    steepest_log_decay: float = -20.0
    """The steepest log decay that the probes and the ordinary corners plant."""

    def forms(self) -> Mapping[str, ParallelForm]:
        """The parallel forms, each by the name of the backend that runs it."""
        return {}

    def bindings(self) -> tuple[object, ...]:
        """The records that say how libraries run these equations, with one type of record for each."""
        return ()

    def binding(self, kind: type[_Binding]) -> _Binding | None:
        """The record of this type, or None if that library has no such cell."""
        return next((record for record in self.bindings() if type(record) is kind), None)

    def known_mistakes(self) -> Mistakes:
        """The mistakes that people have made in these equations in particular."""
        return ()

    def corners(
        self, params: Tensors, rng: np.random.Generator, steps: int, batch: int
    ) -> dict[str, HardInputs]:
        """The hard corners, by name."""
        return {}

    def with_log_decays(self, params: Tensors, inputs: Tensors, log_decays: Tensor) -> Tensors:
        """`inputs` with the `gate` that gives these log decays, where the state decays fastest."""
        raise NotImplementedError

    def bounded(self, params: Tensors, min_log_decay: float) -> "Recurrence":
        """The same equations, on a domain in which no log decay is below this."""
        raise NotImplementedError

    def in_domain(self, inputs: Tensors) -> Tensors:
        """The nearest inputs that its kernels accept. Every call to a backend gets those."""
        return inputs

    def check_inputs(self, inputs: Tensors) -> None:
        """Raise `InputError` for a user's inputs that cannot be meant, such as gates before a sigmoid."""
        return

    @property
    def has_matrix_state(self) -> bool:
        """Whether its state is so much larger than its output that none should be kept for every step."""
        return self.is_linear and any(len(part.shape) > 1 for part in self.state)

    @property
    def width(self) -> int:
        """The number of hidden units."""
        return self.output.size

    @property
    def sizes(self) -> Mapping[str, int]:
        """The sizes that only some cells have, for the report."""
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
        """The parameters that `step` reads."""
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
    key_heads: int | None = None
    repeats: int = 1


class CellFactory(ABC):
    """A built-in cell: a family of recurrences whose weights can be drawn at any size."""

    options: tuple[str, ...] = ("input_size",)
    """The workload options that it takes, among those that only some cells do."""
    arrays: tuple[str, ...] = ()
    """The names of the arrays that tell an inputs file of this cell, if such a file defines a whole layer."""

    def from_arrays(self, arrays: Tensors) -> Layer:
        """The layer that the `arrays` of an inputs file call for. Raises `InputError` if they fit none."""
        raise NotImplementedError

    @abstractmethod
    def draw_layer(self, rng: np.random.Generator, sizes: Sizes, regime: str) -> Layer:
        """A layer with fp32 weights. They are drawn by numpy, so a seed means the same on every device."""
