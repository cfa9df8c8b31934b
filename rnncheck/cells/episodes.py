"""A batch with resets as separate episodes, for code that knows nothing of resets."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from rnncheck.cells.inputs import LayerInputs, State, Stored, Tensors, along
from rnncheck.cells.stack import restart

Run = Callable[[Tensors, State], tuple[Tensor, State]]
"""From inputs [B, T, ...] and a state [B, ...] to the outputs and the final state."""


@dataclass(frozen=True)
class Sequences:
    """A feed's episodes, in the order in which they lie when its rows are joined end to end."""

    bounds: Tensor
    """[E + 1]: where each starts, and where the last ends. Kernels call this `cu_seqlens`."""
    initial: State
    """Parts of [E, ...]: the state that each starts from."""
    last: Tensor
    """[B]: the one that each row ends with."""

    @classmethod
    def of(cls, feed: LayerInputs) -> "Sequences":
        """The episodes of a feed for one layer."""
        given, device = tuple(part[0] for part in feed.state), feed.x.device
        if feed.resets is None:
            rows = torch.arange(feed.batch + 1, device=device)
            return cls(rows * feed.steps, given, rows[:-1])
        begins = feed.resets.clone()
        begins[:, 0] = True
        row, step = begins.nonzero(as_tuple=True)
        stored = (
            tuple(part[0, feed.stored.index[row, step]] for part in feed.stored.states)
            if feed.stored
            else None
        )
        initial = restart(tuple(part[row] for part in given), feed.resets[row, step], stored)
        bounds = torch.cat([row * feed.steps + step, row.new_full((1,), begins.numel())])
        return cls(bounds, initial, begins.sum(1).cumsum(0) - 1)


def by_sequence(run: Run, inputs: Tensors, feed: LayerInputs) -> tuple[Tensor, State]:
    """`run` with each episode as a row of its own, padded with zeros.

    Episodes of about the same length share a call, so that padding at most doubles the work. The final
    state is right only if inputs of zero leave a state as it is.
    """
    if feed.resets is None:
        y, final = run(inputs, tuple(part[0] for part in feed.state))
        return y, tuple(part[None] for part in final)
    sequences = Sequences.of(feed)
    joined = {name: values.flatten(0, 1) for name, values in inputs.items()}
    lengths = sequences.bounds.diff()
    size_class = torch.frexp(lengths.double() - 1).exponent
    outputs, places, finals, members = [], [], [], []
    for size in size_class.unique():
        own = (size_class == size).nonzero()[:, 0]
        steps = torch.arange(int(lengths[own].max()), device=own.device)
        inside = steps < lengths[own, None]
        place = torch.where(inside, sequences.bounds[own, None] + steps, 0)
        padded = {name: _zero_outside(inside, values[place]) for name, values in joined.items()}
        y, final = run(padded, tuple(part[own] for part in sequences.initial))
        outputs.append(y[inside])
        places.append(place[inside])
        finals.append(final)
        members.append(own)
    y = torch.cat(outputs)[torch.cat(places).argsort()].unflatten(0, (feed.batch, feed.steps))
    last = torch.cat(members).argsort()[sequences.last]
    return y, tuple(torch.cat(parts)[last][None] for parts in zip(*finals, strict=True))


def _zero_outside(inside: Tensor, values: Tensor) -> Tensor:
    return torch.where(along(inside, values), values, 0.0)


@dataclass(frozen=True)
class Episodes:
    """A batch packed as cuDNN takes it. Episodes are numbered longest first. A position is `b * T + t`."""

    batch_sizes: Tensor
    """On the CPU: how many episodes have a first step, a second, and so on."""
    slot: Tensor
    """[B·T]: where each position lies in the packed data."""
    start: Tensor
    """[E]: the position of each episode's first step."""
    length: Tensor
    first: Tensor
    """[B]: the episode that each row starts with."""
    last: Tensor
    steps: int

    @classmethod
    def split(cls, resets: Tensor) -> "Episodes":
        begins = resets.clone(memory_format=torch.contiguous_format)
        begins[:, 0] = True
        start = begins.flatten().nonzero()[:, 0]
        length = torch.diff(start, append=start.new_full((1,), begins.numel()))
        length, order = length.sort(descending=True, stable=True)
        in_order = begins.flatten().cumsum(0) - 1
        episode = order.argsort()[in_order]
        step = torch.arange(begins.numel(), device=resets.device) - start[in_order]
        sizes = torch.bincount(step)
        slot = (sizes.cumsum(0) - sizes)[step] + episode
        by_row = episode.view_as(begins)
        return cls(sizes.cpu(), slot, start[order], length, by_row[:, 0], by_row[:, -1], resets.shape[1])

    def pack(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, 1)
        return torch.empty_like(rows).index_copy(0, self.slot, rows)

    def unpack(self, data: Tensor) -> Tensor:
        return data.index_select(0, self.slot).unflatten(0, (-1, self.steps))

    def initial(self, state: State, stored: Stored | None, directions: int) -> State:
        """Each episode's own initial state, [L·D, E, H]. `state` has already met any reset at t=0."""
        parts = []
        for index, part in enumerate(state):
            each = part.new_zeros(part.shape[0], len(self.start), part.shape[2])
            for direction in range(directions):
                # Backwards, an episode is entered at the boundary that follows it.
                entry = self.start + self.length if direction else self.start
                own = slice(direction, None, directions)
                if stored is not None:
                    entries = stored.index.flatten()[entry % len(self.slot)]
                    each[own] = stored.states[index][own, entries]
                each[own, self.last if direction else self.first] = part[own]
            parts.append(each)
        return tuple(parts)

    def final(self, each: State, directions: int) -> State:
        """Each row's final state, from those of all episodes."""
        ends = (self.last, self.first)[:directions]
        return tuple(
            torch.stack([part[d::directions, end] for d, end in enumerate(ends)], 1).flatten(0, 1)
            for part in each
        )
