"""A layer's inputs: the sequences, the initial state, resets and padding."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

Tensors = Mapping[str, Tensor]

State = tuple[Tensor, ...]
"""One tensor for each part. A step has them as [B, ...], and a feed as [N, B, ...], where N counts layers
times directions."""


def is_continuous(tensor: Tensor) -> bool:
    """Whether it can be rounded and differentiated, unlike a token, a flag or a counter."""
    return tensor.is_floating_point() or tensor.is_complex()


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor` at the precision of the real `dtype`. Complex values have no 16-bit form, and stay at 32."""
    if tensor.dtype == dtype:
        return tensor
    if tensor.is_complex():
        return tensor.to(torch.complex128 if dtype == torch.float64 else torch.complex64)
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def sent(tensor: Tensor, device: torch.device, **options: Any) -> Tensor:
    """As `Tensor.to`. A copy to a GPU is not waited for, since all that uses it is queued behind it."""
    return tensor.to(device, non_blocking=device.type == "cuda", **options)


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def along(flags: Tensor, tensor: Tensor) -> Tensor:
    """`flags`, which match the first axes of `tensor`, shaped to broadcast over the rest."""
    missing = tensor.ndim - flags.ndim
    return flags[(..., *[None] * missing)] if missing else flags


def from_torch(state: Tensor | State) -> State:
    return (state,) if isinstance(state, Tensor) else tuple(state)


def to_torch(state: State) -> Tensor | State:
    """A state as torch's modules take it: one of a single part is a bare tensor."""
    return state[0] if len(state) == 1 else state


@dataclass(frozen=True)
class Stored:
    """The states that resets restore, as a table, so that memory need not grow with the steps."""

    states: State
    """Each part is [N, E, ...], for E entries."""
    index: Tensor
    """[B, T]: the entry that a reset at that place restores."""

    @classmethod
    def of_every_step(cls, dense: State) -> "Stored":
        """From parts of shape [B, T, N, ...]."""
        batch, steps = dense[0].shape[:2]
        index = torch.arange(batch * steps, device=dense[0].device).view(batch, steps)
        return cls(tuple(part.flatten(0, 1).transpose(0, 1) for part in dense), index)

    def at(self, t: int) -> State:
        return tuple(part[:, self.index[:, t]] for part in self.states)

    def of_all_steps(self) -> State:
        """As parts of shape [B, T, N, ...]."""
        return tuple(part.transpose(0, 1)[self.index] for part in self.states)

    def without_unused(self) -> "Stored":
        used, index = self.index.unique(return_inverse=True)
        return Stored(tuple(part[:, used.to(part.device)] for part in self.states), index)


@dataclass(frozen=True)
class LayerInputs:
    inputs: Tensors
    """By name, each [B, T, ...]."""
    state: State
    """Before the first step."""
    resets: Tensor | None = None
    """Bool [B, T]: the state is replaced before these steps. None when there is no reset."""
    stored: Stored | None = None
    """What replaces it, if not the recurrence's initial state."""
    valid: Tensor | None = None
    """Bool [B, T]: false on padding, which is run but not judged. None when there is none."""
    lengths: Tensor | None = None
    """[B], where each row is one sequence with padding after its end."""
    prefill: Tensor | None = None
    """Bool [B, T]: true on the steps of a prompt, between which no state is stored. None without prompts."""

    @property
    def x(self) -> Tensor:
        """The first input, which for most recurrences is the only one."""
        return next(iter(self.inputs.values()))

    @property
    def batch(self) -> int:
        return self.x.shape[0]

    @property
    def steps(self) -> int:
        return self.x.shape[1]

    def rearranged(self, change: Callable[[Tensor], Tensor]) -> "LayerInputs":
        """With `change` applied to everything that is laid out as [B, T, ...]."""
        return LayerInputs(
            {name: change(values) for name, values in self.inputs.items()},
            self.state,
            None if self.resets is None else change(self.resets),
            None if self.stored is None else Stored(self.stored.states, change(self.stored.index)),
            None if self.valid is None else change(self.valid),
            self.lengths,
            None if self.prefill is None else change(self.prefill),
        )

    def window(self, start: int, stop: int) -> "LayerInputs":
        """These steps alone. The state stays the one before step 0: replace it to carry on."""
        part = self.rearranged(lambda values: values[:, start:stop])
        if self.lengths is None:
            return part
        # A row that has already ended keeps one step of padding, since no sequence may be empty.
        return replace(part, lengths=(self.lengths - start).clamp(1, part.steps))

    def rows(self, count: int) -> "LayerInputs":
        lengths = None if self.lengths is None else self.lengths[:count]
        state = tuple(part[:, :count] for part in self.state)
        return replace(self.rearranged(lambda values: values[:count]), state=state, lengths=lengths)

    def layer(self, index: int) -> "LayerInputs":
        """With the states of one layer and direction alone, so that N is 1."""

        def own(state: State) -> State:
            return tuple(part[index : index + 1] for part in state)

        stored = None if self.stored is None else Stored(own(self.stored.states), self.stored.index)
        return LayerInputs(self.inputs, own(self.state), self.resets, stored, self.valid, self.lengths)

    def starting_from(self, state: State | None) -> "LayerInputs":
        """To carry on from an earlier call's final state. None means that there was no such call."""
        return self if state is None else replace(self, state=state)

    def copy(self, device: torch.device) -> "LayerInputs":
        """A contiguous copy that shares nothing with this feed."""

        def move(tensor: Tensor) -> Tensor:
            return sent(tensor.detach(), device, copy=True, memory_format=torch.contiguous_format)

        moved = self.rearranged(move)
        stored = moved.stored and moved.stored.without_unused()
        return replace(
            moved,
            state=tuple(map(move, self.state)),
            stored=stored and Stored(tuple(map(move, stored.states)), stored.index),
            lengths=None if self.lengths is None else move(self.lengths),
        )

    def episode_resets(self) -> Tensor | None:
        """`resets`, without those that only keep a row's padding from its reverse direction."""
        if self.resets is None or self.lengths is None:
            return self.resets
        return self.resets & (torch.arange(self.steps, device=self.resets.device) < self.lengths[:, None])

    def decoded(self) -> "LayerInputs":
        """With the steps of prompts left unjudged, since no stored state has reached them."""
        if self.prefill is None:
            return self
        return replace(self, valid=~self.prefill if self.valid is None else self.valid & ~self.prefill)

    def judged(self, values: Tensor) -> Tensor:
        """`values` [B, T, ...] with zeros on padding."""
        if self.valid is None:
            return values
        return torch.where(along(self.valid.to(values.device), values), values, 0.0)
