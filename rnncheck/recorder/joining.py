"""An RNN's calls, joined into one batch of sequences that replays them all.

A call that carries on from an earlier one's final state extends that call's chain, so interleaved
rollouts stay whole. Chains of one batch size follow each other in time, with a reset between them.
Other batch sizes take further rows, padded to the longest.
"""

import copy
from bisect import bisect_right
from collections import deque
from dataclasses import dataclass, field
from itertools import accumulate, takewhile

import numpy as np

from rnncheck.recorder.calls import Call

_OPEN_CHAINS = 64


@dataclass(frozen=True)
class _Piece:
    """A call, without the states that are zero or that the replay arrives at by itself."""

    number: int
    """How many calls were joined before it."""
    x: np.ndarray
    resets: np.ndarray
    lengths: np.ndarray
    rows: np.ndarray
    begins: np.ndarray
    ends: np.ndarray
    entries: np.ndarray
    """The given states that episodes start from. `rows`, `begins` and `ends` say where each lies."""


@dataclass
class _Group:
    """The chains of one batch size."""

    chains: list[list[_Piece]] = field(default_factory=list)
    steps: int = 0
    open: deque[tuple[list[_Piece], np.ndarray]] = field(default_factory=lambda: deque(maxlen=_OPEN_CHAINS))
    """The chains that may yet go on, the latest first, each with its final state."""


class CallJoiner:
    """The calls of one RNN so far, within a cap on the size of their arrays."""

    def __init__(
        self, widths: dict[str, int], bidirectional: bool, max_bytes: int, by_reset: bool = False
    ) -> None:
        self.widths = widths
        """The width of each part of the state, by its name."""
        self.bidirectional = bidirectional
        self.max_bytes = max_bytes
        self.by_reset = by_reset
        """Whether stored states are kept for each reset, and not for each step. It needs one direction."""
        self.steps = 0
        """Steps of all rows, padding apart."""
        self.restored = 0
        """How many of them start from a given state that no earlier call ended in."""
        self.calls = 0
        self.longest_call = 0
        self.has_state = False
        """Whether any call started from a state other than zeros."""
        self._groups: dict[int, _Group] = {}

    def add(self, call: Call, spent: int = 0) -> bool:
        """Keep as many of the call's steps as fit beside `spent` bytes, and say whether that was all."""
        batch, steps = call.begins.shape
        group = self._groups.get(batch, _Group())
        place, continued = self._continuation(group, call)
        piece = _piece(self.calls, call, continued)
        restored = len(piece.rows)
        if not (group.chains or self.bidirectional):
            restored = int(np.count_nonzero(piece.begins))  # The others are the initial state.
        stores = bool(self.restored or restored)
        limit = self.max_bytes - spent
        room = bisect_right(range(1, steps + 1), limit, key=lambda n: self._size(call, n, stores))
        if room < steps:
            if room == 0 or self.bidirectional:
                return False
            call = call.first(room)
            piece = _piece(self.calls, call, continued)
        if place is None:
            chain: list[_Piece] = []
            group.chains.append(chain)
        else:
            chain = group.open[place][0]
            del group.open[place]
        chain.append(piece)
        if call.final is not None and not self.bidirectional:
            # The replay runs on through padding, so it does not end where a shorter row did.
            whole = (call.lengths == steps)[:, None, None]
            group.open.appendleft((chain, np.where(whole, call.final, np.nan)))
        group.steps += room
        self._groups[batch] = group
        self.steps += int(call.lengths.sum())
        self.restored += restored
        self.calls += 1
        self.longest_call = max(self.longest_call, steps)
        self.has_state |= bool(call.entries.any())
        return room == steps

    def _continuation(self, group: _Group, call: Call) -> tuple[int | None, np.ndarray]:
        """The open chain that the call carries on, and the rows in which it does."""
        starts = call.entries[call.begins.nonzero()[1] == 0]
        carried = starts.any((1, 2))
        for place, (_, final) in enumerate(group.open if carried.any() else ()):
            continued = carried & (starts == final).all((1, 2))
            if continued.any():
                return place, continued
        return None, np.zeros_like(carried)

    def _size(self, call: Call, steps: int, stores: bool) -> int:
        """The most that `arrays` would hold with `steps` more steps of this call."""
        lengths = {batch: group.steps for batch, group in self._groups.items()}
        lengths[len(call.x)] = lengths.get(len(call.x), 0) + steps
        state = call.entries[0].nbytes
        step = call.x[0, 0].nbytes + 2 + (state if stores and not self.by_reset else 0)
        size = sum(lengths) * (state + step * max(lengths.values()))
        if stores and self.by_reset:
            pieces = (piece for group in self._groups.values() for chain in group.chains for piece in chain)
            size += state * int(call.begins.sum() + sum(piece.resets.sum() for piece in pieces))
        return size

    def only(self, numbers: set[int]) -> "CallJoiner":
        """These calls alone. A chain ends before its first call that is not among them."""
        kept = copy.copy(self)
        kept._groups = {}
        for batch, group in self._groups.items():
            starts = (list(takewhile(lambda piece: piece.number in numbers, chain)) for chain in group.chains)
            if chains := [chain for chain in starts if chain]:
                kept._groups[batch] = _Group(chains, sum(p.x.shape[1] for chain in chains for p in chain))
        return kept if kept._groups else self

    def _placed(self) -> list[tuple[_Piece, int, int]]:
        """Each call with its first row and its first step in the joined batch."""
        placed, top = [], 0
        for batch, group in self._groups.items():
            offset = 0
            for piece in (piece for chain in group.chains for piece in chain):
                placed.append((piece, top, offset))
                offset += piece.x.shape[1]
            top += batch
        return placed

    def places(self, batch: int) -> dict[int, tuple[int, int]]:
        """The row and the step of each single step that has this batch size, by its number."""
        return {p.number: (top, step) for p, top, step in self._placed() if p.resets.shape == (batch, 1)}

    def arrays(self) -> dict[str, np.ndarray]:
        """The arrays of a batch-first inputs file."""
        placed, top = self._placed(), sum(self._groups)
        size = (top, max(group.steps for group in self._groups.values()))
        state = placed[0][0].entries.shape[1:]
        x = np.zeros((*size, placed[0][0].x.shape[2]), np.float32)
        valid = np.zeros(size, bool)
        # Indexed by boundary: 0 is where the forward direction starts, and T where the reverse one does.
        resets = np.zeros((top, size[1] + 1), bool)
        initial = np.zeros((top, *state), np.float32)
        restored: list[tuple[np.ndarray, np.ndarray, slice, np.ndarray]] = []

        def enter(rows: np.ndarray, at: np.ndarray, entries: np.ndarray, edge: int, slots: slice) -> None:
            outer = at == edge
            initial[rows[outer], slots] = entries[outer, slots]
            restored.append((rows[~outer], at[~outer], slots, entries[~outer, slots]))

        for piece, top, offset in placed:
            batch, steps = piece.resets.shape
            block = np.s_[top : top + batch, offset : offset + steps]
            x[block], resets[block] = piece.x, piece.resets
            valid[block] = np.arange(steps) < piece.lengths[:, None]
            forward = slice(None, None, 1 + self.bidirectional)
            enter(top + piece.rows, offset + piece.begins, piece.entries, 0, forward)
            if self.bidirectional:
                resets[top + np.arange(batch), offset + piece.lengths] = True
                enter(top + piece.rows, offset + piece.ends, piece.entries, size[1], slice(1, None, 2))
        resets[:, 0] = False

        stored = None
        if self.restored:
            marks = resets[:, :-1] if self.by_reset else np.ones(size, bool)
            entry = marks.cumsum().reshape(size) - 1
            table = np.zeros((marks.sum(), *state), np.float32)
            for rows, at, slots, entries in restored:
                table[entry[rows, at], slots] = entries
            stored = table if self.by_reset else table.reshape(*size, *state)

        arrays = {"inputs": x, "resets": resets[:, :-1], "valid": valid}
        for (part, width), stop in zip(self.widths.items(), accumulate(self.widths.values()), strict=True):
            arrays[f"{part}0"] = initial[..., stop - width : stop].swapaxes(0, 1)
            if stored is not None and stored.any():
                arrays[f"stored_{part}"] = stored[..., stop - width : stop]
        return arrays


def _piece(number: int, call: Call, continued: np.ndarray) -> _Piece:
    rows, begins = call.begins.nonzero()
    last = np.append(rows[1:] != rows[:-1], True)
    ends = np.where(last, call.lengths[rows], np.roll(begins, -1))
    resets = call.begins.copy()
    resets[:, 0] = ~continued
    given = resets[rows, begins] & call.entries.any((1, 2))
    episodes = rows[given], begins[given], ends[given], call.entries[given]
    return _Piece(number, call.x, resets, call.lengths, *episodes)
