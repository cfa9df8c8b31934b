"""The recurrent states in a model's cache: finding them, and showing that the model goes on from them."""

import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from rnncheck.errors import InputError
from rnncheck.lm.model import Model

_Path = tuple[Any, ...]
"""The attributes, keys and indices that lead from a cache to one of its tensors."""

_OTHER_CACHES = re.compile("key|value|conv")
_DISTURBANCE = 1e4
_MOVED = 1e-4
"""A relative change that no rounding in fp32 causes."""


def _children(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else vars(value)


def _tensors(value: Any, path: _Path = ()) -> Iterator[tuple[_Path, Tensor]]:
    is_cache_or_layer = not path or (len(path) == 2 and path[0] == "layers")
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, list | tuple | dict) or (is_cache_or_layer and hasattr(value, "__dict__")):
        for key, child in _children(value).items():
            yield from _tensors(child, (*path, key))


def _is_recurrent(path: _Path, tensor: Tensor) -> bool:
    """Whether it is named so in transformers' own cache, or is a matrix for each head in any other."""
    if path[0] == "layers":
        return path[2] == "recurrent_states"
    return len(path) > 1 and tensor.ndim == 4 and not _OTHER_CACHES.search(path[0])


@dataclass(frozen=True)
class CachedState:
    """One recurrent state's place in a cache."""

    path: _Path
    shape: tuple[int, ...]
    """For one sequence."""
    key_axis: int

    @property
    def layer(self) -> str:
        return str(self.path[1])

    def of(self, cache: Any) -> Tensor:
        return reduce(lambda value, key: _children(value)[key], self.path, cache)


def find_states(model: Model, cache: Any) -> list[CachedState]:
    """In the order of the layers."""
    # State-space layers keep their keys last. Linear attention keeps [heads, keys, values].
    ssm_sizes = {getattr(module, "ssm_state_size", None) for module in model.module.modules()}
    states = [
        CachedState(
            path, tuple(state.shape[1:]), -1 if state.ndim < 4 or state.shape[-1] in ssm_sizes else -2
        )
        for path, state in _tensors(cache)
        if _is_recurrent(path, state)
    ]
    if states:
        return states
    is_recurrent = any(re.search("recurrent|rwkv", type(m).__name__, re.I) for m in model.module.modules())
    if is_recurrent or cache is None or not hasattr(cache, "layers"):
        raise InputError(
            f"{model.family} returns no cache with a recurrent state in it. If it has one, it keeps that "
            "elsewhere, where it cannot be stored in another format."
        )
    raise InputError(
        f"{model.family} has no recurrent layer: its cache holds only what attention and convolutions keep."
    )


def selected(cache: Any, rows: Tensor) -> Any:
    """A copy of `cache` with these of its sequences, which may repeat."""
    outside = {}
    for path, tensor in _tensors(cache):
        if path[0] != "layers" and tensor.ndim > 1:
            batch_axis = tensor.ndim - 2 if path == ("position_ids",) else 0  # Positions may have 3 axes.
            outside[id(tensor)] = tensor.index_select(batch_axis, rows)
    chosen = copy.deepcopy(cache, outside)
    for layer in getattr(chosen, "layers", ()):
        layer.reorder_cache(rows)
    return chosen


def _bytes_per_sequence(cache: Any, batch: int) -> float:
    return sum(tensor.nbytes for _, tensor in _tensors(cache)) / batch


def _moved(found: Tensor, expected: Tensor) -> bool:
    found, expected = found.float().nan_to_num(neginf=0), expected.float().nan_to_num(neginf=0)
    return bool((found - expected).abs().max() > _MOVED * expected.abs().max())


@dataclass(frozen=True)
class Reach:
    """Whether a model goes on from the states in its cache. If not, a KL of zero would be false."""

    unreached: list[str]
    """The layers whose cached state moves neither their next state nor the logits."""
    failure: str | None
    """Why nothing can be measured, if no state is carried on or none reaches the logits."""


@dataclass(frozen=True)
class Prefilled:
    """A model after the prompt. Its cache is only ever copied."""

    model: Model
    tokens: Tensor
    prompt_tokens: int
    cache: Any
    states: list[CachedState]

    @classmethod
    def of(cls, model: Model, tokens: Tensor, prompt_tokens: int) -> "Prefilled":
        call = model(tokens[:, :prompt_tokens])
        states = find_states(model, call.cache)
        if call.logits.isnan().any():
            raise InputError(
                f"the logits of {model.family} are not finite after the prompt, with an fp32 state."
            )
        if narrow := {state.of(call.cache).dtype for state in states} - {torch.float32}:
            raise InputError(f"{model.family} keeps its state in {narrow.pop()} here. Leave --dtype out.")
        return cls(model, tokens, prompt_tokens, call.cache, states)

    @property
    def steps(self) -> int:
        return self.tokens.shape[1] - self.prompt_tokens

    @property
    def layers(self) -> list[str]:
        return list(dict.fromkeys(state.layer for state in self.states))

    def reach(self) -> Reach:
        """One step in which each row but the first has a gross change to one of its states."""
        rows = self.tokens.new_zeros(1 + len(self.states))
        cache, generator = selected(self.cache, rows), torch.Generator(rows.device).manual_seed(0)
        for row, state in enumerate(self.states, 1):
            values = state.of(cache)[row]
            values += (
                _DISTURBANCE * values.abs().max() * torch.empty_like(values).normal_(generator=generator)
            )
        call = self.model(self.tokens[rows, self.prompt_tokens, None], cache, self.prompt_tokens)

        carried, read = set(), set()
        for row, state in enumerate(self.states, 1):
            before, after = state.of(self.cache), state.of(call.cache)
            if _moved(after[0], before[0]) and _moved(after[row], after[0]):
                carried.add(state.layer)
            if _moved(call.logits[row], call.logits[0]):
                read.add(state.layer)
        effect = "is not carried from step to step" if read else "does not change its logits"
        failure = (
            None if read and carried else f"what {self.model.family} caches as a recurrent state {effect}"
        )
        return Reach([layer for layer in self.layers if layer not in read | carried], failure)

    def final_cache_bytes(self) -> float:
        """The size of one sequence's whole cache after the last step, if it grows as it did in the prompt."""
        size = _bytes_per_sequence(self.cache, len(self.tokens))
        recurrent = sum(state.of(self.cache)[0].nbytes for state in self.states)
        return recurrent + (size - recurrent) * self.tokens.shape[1] / max(self.prompt_tokens, 64)
