"""A user's own function as a backend, and finding any backend by its name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rnncheck import catalog
from rnncheck.backends.kernel import KernelBackend, as_backend
from rnncheck.backends.operators import names_q_k_and_v, parameters_of
from rnncheck.backends.protocol import Backend, Implementation, Request, Unsupported
from rnncheck.backends.runner import compiled
from rnncheck.cells.inputs import LayerInputs, State
from rnncheck.cells.network import Network
from rnncheck.cells.stack import between_resets
from rnncheck.errors import InputError

Function = Callable[..., Any]


@dataclass(frozen=True)
class _Caller:
    function: Function
    mode: str
    takes_lengths: bool

    def call(self, network: Network, feed: LayerInputs) -> tuple[Tensor, State]:
        recurrence, resets = network.recurrence, feed.resets
        if resets is None:
            resets = torch.zeros(feed.batch, feed.steps, dtype=torch.bool, device=feed.x.device)
        # Copies, not leaves: autograd would refuse a function that writes to its arguments.
        inputs = {**feed.inputs, **(network.layers[0].params if recurrence.weights_are_inputs else {})}
        x = recurrence.user_inputs({name: values.clone() for name, values in inputs.items()})
        state = recurrence.user_state(tuple(part.clone() for part in feed.state))
        options = {"lengths": feed.lengths} if self.takes_lengths else {}
        result = self.function(network.module, x, state, resets, self.mode, **options)
        if not (isinstance(result, tuple | list) and len(result) == 2 and result[1] is not None):
            raise ValueError("a backend must return (outputs, final_state)")
        return recurrence.from_user(*result)

    def rollout(self, network: Network, feed: LayerInputs) -> tuple[Tensor, State]:
        if self.takes_lengths and feed.lengths is not None and (resets := feed.episode_resets()) is not None:
            feed = replace(feed, resets=resets, stored=feed.stored if resets.any() else None)
        if feed.stored is None or feed.resets is None:
            return self.call(network, feed)
        if network.bidirectional:
            raise Unsupported("stored states cannot be handed to a bidirectional function")
        # The function has no argument for stored states, so it is called from each reset to the next.
        return between_resets(self.call, network, feed)


def implement_function(function: Function, request: Request) -> Implementation:
    takes_lengths = "lengths" in parameters_of(function)
    caller = _Caller(compiled(request.execution, function), request.mode.name, takes_lengths)
    # The projection is the function's own business, but the flags that it finds are ours to set.
    projection = request.projection
    return Implementation(
        caller.rollout,
        request.arithmetic(projection.library, request.mode.kernel),
        tf32=projection.allows_tf32,
        chunk=None,
        takes_lengths=takes_lengths,
        is_function=True,
        third_party=True,
    )


def _without_int8(backend: Backend, request: Request) -> Implementation:
    if request.mode.is_quantised or request.projection.is_quantised:
        others = " and ".join(name for name, entry in catalog.BACKENDS.items() if entry.has_int8)
        raise Unsupported(f"only {others} have int8")
    return backend(request)


def find_backend(name: str, functions: Mapping[str, Callable[..., Any]] | None = None) -> Backend:
    """One of the caller's `functions`, a backend of ours, or `package.module:function`."""
    if name in catalog.BACKENDS:
        entry = catalog.BACKENDS[name]
        return catalog.load(entry) if entry.has_int8 else partial(_without_int8, catalog.load(entry))
    function = functions[name] if functions and name in functions else catalog.load_users(name, "backend")
    if not callable(function):
        raise InputError(f"the backend {name!r} is a {type(function).__name__}, not a function.")
    if isinstance(function, KernelBackend):
        return function
    return as_backend(function) if names_q_k_and_v(function) else partial(implement_function, function)
