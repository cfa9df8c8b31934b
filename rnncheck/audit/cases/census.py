"""One pass over a case's draws: the hashes by which a baseline knows them, and their episodes."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from rnncheck.audit.cases.case import Census, Draw
from rnncheck.recurrences.feed import Feed, as_real
from rnncheck.recurrences.synthetic import BLOCK, RandomInputs

_DENSE_BYTES = 1 << 30
"""Stored states are hashed as one for every step, unless a block of them would be larger than this."""
_DRAWN_TOGETHER = 8 * BLOCK


class _Digest:
    def __init__(self, tensors: Iterable[Tensor | None] = ()) -> None:
        self.sha = hashlib.sha256()
        self.add(tensors)

    def add(self, tensors: Iterable[Tensor | None]) -> None:
        for tensor in tensors:
            self.sha.update(b"-" if tensor is None else str(tuple(tensor.shape)).encode())
            if tensor is not None:
                self.sha.update(as_real(tensor.detach()).contiguous().numpy().data)


def _stored_states(block: Feed) -> Sequence[Tensor]:
    if block.stored is None:
        return ()
    if block.steps * sum(part.nbytes for part in block.state) <= _DENSE_BYTES:
        return block.stored.of_all_steps()
    used = block.stored.without_unused()
    return used.index, *used.states


def ages(feed: Feed, before: Tensor) -> Tensor:
    """[B, T] on the CPU: each step's number in its episode, from 1. `before` [B] is the last step's."""
    steps = torch.arange(1, feed.steps + 1)
    if (resets := feed.episode_resets()) is None:
        return before[:, None] + steps
    starts = torch.where(resets.cpu(), steps - 1, -before[:, None])
    return steps - starts.cummax(1).values


class _Episodes:
    """Counts the episodes' lengths, a block at a time. Padding is no part of an episode."""

    def __init__(self, batch: int) -> None:
        self.age = torch.zeros(batch, dtype=torch.long)
        self.judged = torch.zeros(batch, dtype=torch.long)
        """The age of each row's last valid step in its present episode."""
        self.ended: Counter[int] = Counter()

    def add(self, block: Feed) -> None:
        age = ages(block, self.age)
        number = (age == 1).cumsum(1)
        lengths = torch.zeros(block.batch, block.steps + 1, dtype=torch.long)
        lengths[:, 0] = self.judged
        lengths.scatter_reduce_(1, number, age if block.valid is None else age * block.valid, "amax")
        self.age, self.judged = age[:, -1], lengths.gather(1, number[:, -1:])[:, 0]
        lengths.scatter_(1, number[:, -1:], 0)
        self.ended.update(lengths[lengths > 0].tolist())

    def median_and_longest(self) -> tuple[int, int]:
        counts = self.ended + Counter(self.judged[self.judged > 0].tolist()) or Counter([0])
        lengths, shorter = sorted(counts), 0
        for length in lengths:
            if 2 * (shorter := shorter + counts[length]) >= counts.total():
                break
        return length, lengths[-1]


def _blocks(inputs: RandomInputs | Feed) -> Iterator[tuple[int, Feed]]:
    """Each with its first step. Those of one window are drawn side by side."""
    for start in range(0, inputs.steps, _DRAWN_TOGETHER):
        window = inputs.window(start, start + _DRAWN_TOGETHER)
        for offset in range(0, window.steps, BLOCK):
            yield start + offset, window.window(offset, offset + BLOCK)


def take_census(draws: Sequence[Draw]) -> Census:
    inputs, episodes = _Digest(), _Episodes(draws[0].inputs.batch)
    resets, has_resets = 0, False
    for index, draw in enumerate(draws):
        inputs.add(draw.inputs.state)
        for start, block in _blocks(draw.inputs):
            inputs.add([*block.inputs.values(), block.resets, block.valid, *_stored_states(block)])
            if not index:
                episodes.add(block)
            if block.resets is not None:
                resets += 0 if index else int(block.resets.sum())
                has_resets |= bool(block.resets[:, 0 if start else 1 :].any())
    weights = _Digest(weight for draw in draws for weight in draw.network.weights())
    hashes = weights.sha.hexdigest(), inputs.sha.hexdigest()
    return Census(*hashes, resets, has_resets, *episodes.median_and_longest())
