"""A user's module as a `Recurrence`, and the distributions that its step may return."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import (
    Bernoulli,
    Beta,
    Categorical,
    Distribution,
    Independent,
    MultivariateNormal,
    Normal,
    OneHotCategorical,
    TanhTransform,
    TransformedDistribution,
)

from rnncheck.cells.custom.interception import Intercepted, Renamed, kept_wide
from rnncheck.cells.custom.ownership import copied
from rnncheck.cells.inputs import State, Tensors, as_real, is_continuous
from rnncheck.cells.protocol import PLAIN, Layer, Part, Products, Recurrence
from rnncheck.errors import InputError, summary

IMPOSSIBLE = -1e4
"""The log-probability of a masked action."""
_MASKED = 1.0
"""A masked action's mark among the outputs, which a huge number would drown. No log-probability is 1."""


def masks_marked(log_probs: Tensor) -> Tensor:
    return torch.where(log_probs < IMPOSSIBLE / 2, _MASKED, log_probs)


def _categorical(values: Tensor) -> Distribution:
    return Categorical(logits=torch.where(values > _MASKED / 2, IMPOSSIBLE, values), validate_args=False)


@dataclass(frozen=True)
class Family:
    """A kind of distribution: how to get its parameters as one tensor, and how to rebuild it from that."""

    values: Callable[[Any], Tensor]
    rebuilt: Callable[[Tensor], Distribution]


CATEGORICAL = Family(lambda found: masks_marked(found.logits), _categorical)
_BERNOULLI = Family(lambda found: found.logits, lambda v: Bernoulli(logits=v, validate_args=False))
DISCRETE = {CATEGORICAL, _BERNOULLI}

_FAMILIES = {
    Categorical: CATEGORICAL,
    OneHotCategorical: CATEGORICAL,
    Bernoulli: _BERNOULLI,
    Normal: Family(
        lambda found: torch.stack([found.loc, found.scale], -1),
        lambda v: Normal(v[..., 0], v[..., 1], validate_args=False),
    ),
    Beta: Family(
        lambda found: torch.stack([found.concentration1, found.concentration0], -1),
        lambda v: Beta(v[..., 0], v[..., 1], validate_args=False),
    ),
    MultivariateNormal: Family(
        lambda found: torch.cat([found.loc[..., None], found.scale_tril], -1),
        lambda v: MultivariateNormal(v[..., 0], scale_tril=v[..., 1:], validate_args=False),
    ),
}


def unwrapped(distribution: Distribution) -> Distribution:
    """The distribution inside `Independent` and a tanh squash, which change no ratio of probabilities."""
    if isinstance(distribution, Independent):
        return unwrapped(distribution.base_dist)
    if isinstance(distribution, TransformedDistribution) and all(
        isinstance(transform, TanhTransform) for transform in distribution.transforms
    ):
        return unwrapped(distribution.base_dist)
    return distribution


def family_of(distribution: Distribution) -> Family:
    for kind, family in _FAMILIES.items():
        if isinstance(unwrapped(distribution), kind):
            return family
    raise InputError(
        f"the step returns a {type(distribution).__name__}, which is none of "
        f"{', '.join(kind.__name__ for kind in _FAMILIES)}. Return its parameters, and pass a function that "
        "makes the distribution from them as head=."
    )


def values_of(distribution: Distribution) -> Tensor:
    return family_of(distribution).values(unwrapped(distribution))


def tensors_of(module: torch.nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def output_values(output: Any, leading_axes: int) -> Tensor:
    """A step's output as one tensor. Several are joined, and a distribution gives its parameters."""
    if isinstance(output, Tensor):
        return output
    if isinstance(output, Distribution):
        return values_of(output)
    if not isinstance(output, Mapping | tuple | list):
        raise TypeError(f"the output is a {type(output).__name__}, not tensors or distributions")
    items = output.values() if isinstance(output, Mapping) else output
    parts = [as_real(output_values(item, leading_axes)) for item in items if item is not None]
    # A choice, such as an argmax, has no small error.
    measured = filter(is_continuous, parts)
    return torch.cat([part.reshape(*part.shape[:leading_axes], -1) for part in measured], -1)


def _drawn_like(example: Tensor, rng: np.random.Generator, size: tuple[int, int]) -> Tensor:
    shape = (*size, *example.shape[1:])
    if example.is_complex():
        return torch.view_as_complex(_drawn_like(as_real(example), rng, size))
    low, high = example.min().item(), example.max().item()
    if not example.is_floating_point():
        return torch.from_numpy(rng.integers(int(low), int(high), shape, endpoint=True)).to(example.dtype)
    if low == high:  # An example of zeros or ones gives a shape and no more.
        return torch.from_numpy(rng.standard_normal(shape, dtype=np.float32))
    if ((example == 0) | (example == 1)).all():  # A mask.
        return torch.from_numpy(rng.random(shape) < example.mean().item()).float()
    if low >= 0 or high <= 0:  # Such as a gate or a log decay, which must keep to its range.
        return low + (high - low) * torch.from_numpy(rng.random(shape, dtype=np.float32))
    return example.mean() + example.std() * torch.from_numpy(rng.standard_normal(shape, dtype=np.float32))


@contextmanager
def _failure_as_bad_input(how: str) -> Iterator[None]:
    """Turns a step's failure into an `InputError`. Trials miss some, such as a token past the vocabulary."""
    try:
        yield
    except (torch.OutOfMemoryError, NotImplementedError):
        raise
    except (LookupError, ValueError, RuntimeError, AssertionError) as error:
        raise InputError(f"the step fails on these inputs {how}: {summary(error)}") from error


@contextmanager
def _without_cudnns_upkeep(module: torch.nn.Module) -> Iterator[None]:
    """Turns off two methods of torch's RNNs while their products are intercepted.

    They refuse 16-bit inputs beside fp32 weights, which is how emulation hands them over. On a GPU they also
    lay new weights out for cuDNN, which scan cannot trace.
    """
    rnns = [inner for inner in module.modules() if isinstance(inner, torch.nn.RNNBase)]
    skipped = dict.fromkeys(("check_input", "flatten_parameters"), lambda *_: None)
    for rnn in rnns:
        vars(rnn).update(skipped)
    try:
        yield
    finally:
        for rnn, name in product(rnns, skipped):
            del vars(rnn)[name]


@dataclass(frozen=True)
class Convention:
    """The form of the arguments and the results of a user's step."""

    inputs_in_dict: bool
    state_form: Any
    """The example state's dicts, tuples and lists, around the names of its parts."""
    separate_output: bool = False
    distributions: tuple[Family, ...] = ()
    """The kinds of distribution among its outputs."""

    def state(self, parts: State) -> Any:
        """The parts in the form that the step takes."""
        return _filled(self.state_form, list(parts))

    def parts(self, state: Any) -> State:
        """The parts of a state that the step or a backend has returned, in the example's order."""
        return tuple(_picked(self.state_form, state))


def form_of(state: Any, name: str = "") -> Any:
    """A state with the name of each part in its place: its key or field, or else `state` and its number."""
    prefix = f"{name}." if name else ""
    if isinstance(state, Mapping):
        return {key: form_of(value, f"{prefix}{key}") for key, value in state.items()}
    if not isinstance(state, tuple | list):
        return name or "state"
    numbered = [f"{name or 'state'}{n if len(state) > 1 else ''}" for n in range(len(state))]
    names = [prefix + field for field in getattr(state, "_fields", ())] or numbered
    return _like(state, list(map(form_of, state, names)))


def _like(sequence: Any, items: list[Any]) -> Any:
    return type(sequence)(*items) if hasattr(sequence, "_fields") else type(sequence)(items)


def _filled(form: Any, parts: list[Tensor]) -> Any:
    if isinstance(form, dict):
        return {key: _filled(inner, parts) for key, inner in form.items()}
    return parts.pop(0) if isinstance(form, str) else _like(form, [_filled(inner, parts) for inner in form])


def _picked(form: Any, state: Any) -> list[Any]:
    if isinstance(form, dict) and isinstance(state, Mapping) and set(form) == set(state.keys()):
        return [part for key, inner in form.items() for part in _picked(inner, state[key])]
    if not isinstance(state, tuple | list):
        return [state]
    if isinstance(form, tuple | list) and len(form) == len(state):
        return [part for inner, item in zip(form, state, strict=True) for part in _picked(inner, item)]
    return list(state)


@dataclass(frozen=True, eq=False)
class CustomCell(Recurrence):
    """A user's step as a cell, which `rnncheck.as_cell` makes. Pass it to `rnncheck.compare` as `cells`."""

    name: str
    module: torch.nn.Module
    params: Tensors
    """The module's own tensors."""
    convention: Convention
    example_inputs: Tensors
    example_state: State
    inputs: tuple[Part, ...]
    state: tuple[Part, ...]
    output: Part
    mode: str | None = None
    """The precision that the user's module had, if that was 16 bits."""
    notes: tuple[str, ...] = ()
    """The remarks that a reader of its figures needs."""
    sites: tuple[tuple[str, bool], ...] = ()
    """The step's products in order, each as its name and whether its weight is the first operand."""
    unseen_product: str | None = None
    makes_choices: bool = False
    """Whether the step makes a discrete choice, as with `argmax`."""
    calls_rnn_operator: bool = False

    def __post_init__(self) -> None:
        names = tuple(dict.fromkeys(name for name, _ in self.sites))
        object.__setattr__(self, "step_products", names)
        object.__setattr__(self, "product_weights", {name: name for name in names if name in self.params})
        object.__setattr__(self, "constants", tuple(name for name, _ in self.module.named_buffers()))

    def __repr__(self) -> str:
        return f"<cell {self.name}>"

    def call(self, params: Tensors, now: Tensors, state: State) -> Any:
        arguments = self.user_inputs(now), self.convention.state(state)
        if params is self.params:
            return self.module(*arguments)
        return torch.func.functional_call(self.module, dict(params), arguments)

    def step(
        self, params: Tensors, now: Tensors, state: State, products: Products = PLAIN
    ) -> tuple[Tensor, State]:
        continuous = (v for v in (*state, *now.values(), *params.values()) if is_continuous(v))
        wide = all(values.dtype in (torch.float64, torch.complex128) for values in continuous)
        unchecked = self.convention.distributions and not torch.compiler.is_compiling()
        if products is PLAIN and not wide and not unchecked:
            return self._output_and_state(self.call(params, now, state))
        with ExitStack() as modes:
            if wide or products is not PLAIN:
                modes.enter_context(
                    _failure_as_bad_input("in float64" if wide else "with its products intercepted")
                )
            if products is not PLAIN:
                modes.enter_context(Intercepted(Renamed(products, self.sites)))
                if self.calls_rnn_operator:
                    modes.enter_context(_without_cudnns_upkeep(self.module))
            if unchecked:  # Its checks would raise on a row that diverges, and scan cannot trace them.
                modes.callback(Distribution.set_default_validate_args, Distribution._validate_args)
                Distribution.set_default_validate_args(False)
            if wide:
                modes.enter_context(kept_wide())
            return self._output_and_state(self.call(params, now, state))

    def _output_and_state(self, result: Any) -> tuple[Tensor, State]:
        if self.convention.separate_output:
            return output_values(result[0], 1), self.convention.parts(result[1])
        state = self.convention.parts(result)
        return state[0], state

    def reset_state(self, batch: int) -> State | None:
        """The example's rows, repeated as often as the batch needs."""
        if not any(part.any() for part in self.example_state):
            return None
        return tuple(part[torch.arange(batch) % len(part)] for part in self.example_state)

    def draw_inputs(self, rng: np.random.Generator, steps: int, batch: int, regime: str | None) -> Tensors:
        return {
            name: _drawn_like(example, rng, (steps, batch)) for name, example in self.example_inputs.items()
        }

    def to_module(self, layers: tuple[Layer, ...], bidirectional: bool) -> torch.nn.Module:
        return copied(self.module, lambda tensor: tensor.detach().clone())

    def layers_of(self, module: Any) -> tuple[Layer, ...]:
        params = tensors_of(module)
        return (Layer(replace(self, module=module, params=params), params),)

    def user_inputs(self, inputs: Tensors) -> Any:
        return dict(inputs) if self.convention.inputs_in_dict else inputs["x"]

    def user_state(self, state: State) -> Any:
        return self.convention.state(tuple(part[0] for part in state))

    def from_user(self, outputs: Any, state: Any) -> tuple[Tensor, State]:
        if isinstance(outputs, Tensor) and set(self.convention.distributions) == {CATEGORICAL}:
            outputs = masks_marked(outputs)  # A backend may give the log-probabilities themselves.
        return output_values(outputs, 2), tuple(part[None] for part in self.convention.parts(state))
