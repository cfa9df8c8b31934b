"""Ways to build a form that makes a mistake: with another step, other weights or another activation."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rnncheck.cells.inputs import LayerInputs, State, Tensors
from rnncheck.cells.protocol import Form, Layer
from rnncheck.cells.stack import loop, unroll


def with_step(step: Callable[[Layer, Tensors, State], tuple[Tensor, State]]) -> Form:
    def form(layer: Layer, feed: LayerInputs) -> tuple[Tensor, State]:
        return unroll(partial(step, layer), layer.recurrence.prepare(layer.params, feed.inputs), feed)

    return form


def with_inputs(changed: Callable[[Tensors], Tensors]) -> Form:
    """The form in which each step gets `changed(inputs)` in place of the inputs of those names."""

    def step(layer: Layer, now: Tensors, state: State) -> tuple[Tensor, State]:
        return layer.recurrence.step(layer.params, {**now, **changed(now)}, state)

    return with_step(step)


def with_layer(change: Callable[[Layer], Layer]) -> Form:
    return lambda layer, feed: loop(change(layer), feed)


def with_params(change: Callable[[str, Tensor], Tensor]) -> Form:
    return with_layer(
        lambda layer: Layer(layer.recurrence, {n: change(n, p) for n, p in layer.params.items()})
    )


def step_without(layer: Layer, now: Tensors, state: State, *names: str) -> tuple[Tensor, State]:
    """The right step, with zeros for the named inputs."""
    zeros = {name: torch.zeros_like(now[name]) for name in names}
    return layer.recurrence.step(layer.params, {**now, **zeros}, state)


def decays_last(gate: str, *writers: str) -> tuple[str, Form]:
    """A mistake in a linear cell that does not decay with a `gate` of zero, nor write with such `writers`."""

    def step(layer: Layer, now: Tensors, state: State) -> tuple[Tensor, State]:
        return step_without(layer, now, step_without(layer, now, state, gate)[1], *writers)

    return "it decays the state after the write", with_step(step)


def reads_first(*writers: str) -> tuple[str, Form]:
    """A mistake in a linear cell that does not write when these inputs are zero."""

    def step(layer: Layer, now: Tensors, state: State) -> tuple[Tensor, State]:
        return step_without(layer, now, state, *writers)[0], step_without(layer, now, state)[1]

    return "it reads the output before the write", with_step(step)


def swaps(first: str, second: str) -> tuple[str, Form]:
    return f"it swaps {first} and {second}", with_inputs(lambda now: {first: now[second], second: now[first]})


def scales_queries(key_size: int) -> tuple[str, Form]:
    scaled = with_inputs(lambda now: {"q": now["q"] * key_size**-0.5})
    return "it scales q, which is scaled already (pass scale=1)", scaled


class OtherActivation(TorchFunctionMode):
    """A context in which `function` stands in for one of torch's, such as its sigmoid."""

    def __init__(self, name: str, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.replaced = [getattr(home, name, None) for home in (torch, Tensor, torch.nn.functional)]
        self.function = function

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self.replaced:
            return self.function(args[0])
        return func(*args, **kwargs or {})

    def loop(self, layer: Layer, feed: LayerInputs) -> tuple[Tensor, State]:
        with self:
            return loop(layer, feed)
