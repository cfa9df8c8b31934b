"""The calls of torch's, TorchRL's and our RNNs, read into one layout and joined into one batch.

Everything is copied to numpy at once, where autograd, autocast and inference mode do not reach.
"""

import copy
from bisect import bisect_right
from collections import deque
from dataclasses import dataclass, field, replace
from itertools import accumulate, takewhile
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from rnncheck.cells.inputs import from_torch
from rnncheck.loaders.live import Recurrent, cell_of


class NotRecorded(Exception):
    """Why a call is left out of the recording."""


@dataclass(frozen=True)
class Call:
    """One call of an RNN. A state here is [layers · directions, width], with h and c side by side."""

    x: np.ndarray
    """[B, T, I]"""
    begins: np.ndarray
    """Bool [B, T]: where an episode begins, which is at step 0 and at each reset."""
    entries: np.ndarray
    """One state for each episode, in the order of `begins.nonzero()`: what each direction enters it with."""
    lengths: np.ndarray
    """[B]. Later steps are padding."""
    final: np.ndarray | None = None
    """One state for each row, after its last step."""
    y: np.ndarray | None = None
    """[B, T, H]: the outputs."""

    @property
    def start(self) -> np.ndarray:
        """One state for each row, before its first step."""
        return self.entries[self.begins.nonzero()[1] == 0]

    def first(self, steps: int) -> "Call":
        """The first steps alone, of a call that runs in one direction."""
        kept = self.begins.nonzero()[1] < steps
        x = self.x[:, :steps].copy()
        return Call(x, self.begins[:, :steps], self.entries[kept], np.minimum(self.lengths, steps))


class Returned(NamedTuple):
    """The tensors that a call gave to the program."""

    y: Tensor
    state: tuple[Tensor, ...] = ()
    time_major: bool = False
    packed: bool = False
    torchrl: Any = None
    """TorchRL's module, if that was what the program called."""


def array(tensor: Tensor) -> np.ndarray:
    """A copy in fp32."""
    return tensor.detach().to("cpu", torch.float32).numpy().copy()


def directions(rnn: Recurrent) -> int:
    return 2 if getattr(rnn, "bidirectional", False) else 1


def _depth(rnn: Recurrent) -> int:
    return getattr(rnn, "num_layers", 1) * directions(rnn)


def state_widths(rnn: Recurrent) -> dict[str, int]:
    widths = {"h": getattr(rnn, "proj_size", 0) or rnn.hidden_size, "c": rnn.hidden_size}
    return {part: widths[part] for part in cell_of(rnn).state_names}


def _rows(rnn: Recurrent, state: Any) -> np.ndarray:
    """torch's state, of a module or a cell, batched or not, as [B, L·D, W]."""
    parts = [array(part).reshape(_depth(rnn), -1, part.shape[-1]) for part in from_torch(state)]
    return np.concatenate(parts, -1).swapaxes(0, 1)


def whole_rows(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A call's `begins` and `lengths`, if each row is one episode with no padding."""
    begins = np.zeros(x.shape[:2], bool)
    begins[:, 0] = True
    return begins, np.full(len(x), x.shape[1])


def module_call(rnn: Recurrent, args: tuple, kwargs: dict[str, Any], output: Any) -> tuple[Call, Returned]:
    """A finished call of torch's modules or cells, TorchRL's plain ones, or `rnncheck.nn`'s."""
    given = dict(zip(("input", "hx", "mask"), args, strict=False)) | kwargs
    if given.get("mask") is not None:
        raise NotRecorded("they pass a mask")
    sequence = given["input"] if "input" in given else given["x"]
    cell = isinstance(rnn, torch.nn.RNNCellBase)

    def batch_first(values: np.ndarray) -> np.ndarray:
        if cell:
            return values.reshape(-1, 1, values.shape[-1])
        if values.ndim == 2:
            return values[None]
        return values if rnn.batch_first else values.swapaxes(0, 1)

    state = from_torch(output if cell else output[1])
    outputs: Any = state[0] if cell else output[0]
    if isinstance(sequence, PackedSequence):
        with torch.no_grad():
            padded, sizes = pad_packed_sequence(sequence, batch_first=True)
            x, y = array(padded), array(pad_packed_sequence(outputs, batch_first=True)[0])
        returned = Returned(outputs.data, state, packed=True)
        begins, lengths = whole_rows(x)[0], sizes.numpy()
    else:
        x, y = batch_first(array(sequence)), batch_first(array(outputs))
        returned = Returned(outputs, state, time_major=not cell and not rnn.batch_first)
        begins, lengths = whole_rows(x)
    if not x.size:
        raise NotRecorded("their batch is empty")
    final = _rows(rnn, state)
    start = np.zeros_like(final) if given.get("hx") is None else _rows(rnn, given["hx"])
    if given.get("resets") is None:
        return Call(x, begins, start, lengths, final, y), returned

    resets = batch_first(array(given["resets"])[..., None])[..., 0] != 0
    begins |= resets
    rows, steps = begins.nonzero()
    entries = np.zeros((len(rows), *start.shape[1:]), np.float32)
    # `hx` reaches the first episode that each direction meets. A reset at step 0 is behind the reverse one.
    first, last, stride = ~resets[rows, steps], np.append(rows[1:] != rows[:-1], True), directions(rnn)
    entries[first, ::stride] = start[rows[first], ::stride]
    if stride == 2:
        entries[last, 1::2] = start[:, 1::2]
    return Call(x, begins, entries, lengths, final, y), returned


def torchrl_inner(module: torch.nn.Module) -> torch.nn.RNNBase | None:
    """The RNN that holds the weights, if `module` is TorchRL's LSTMModule or GRUModule."""
    for kind in type(module).__mro__:
        if kind.__module__.startswith("torchrl.") and kind.__name__ in ("LSTMModule", "GRUModule"):
            # A subclass with its own forward may feed the RNN anything.
            plain = type(module).forward is getattr(kind, "forward", None)
            return getattr(module, kind.__name__.removesuffix("Module").lower()) if plain else None
    return None


def torchrl_call(module: Any, rnn: torch.nn.RNNBase, data: Any) -> Call:
    """A call that is about to start: the module may overwrite its inputs in the tensordict."""
    steps = data.shape[-1] if module.recurrent_mode else 1
    x = array(data.get(module.in_keys[0])).reshape(-1, steps, rnn.input_size)
    is_init = array(data.get("is_init")).reshape(-1, steps) != 0
    begins, lengths = whole_rows(x)
    begins |= is_init

    def stored(key: Any, width: int) -> np.ndarray:
        if (part := data.get(key, None)) is None:
            return np.zeros((begins.sum(), _depth(rnn), width), np.float32)
        marks = torch.from_numpy(begins).to(part.device)
        return array(part.detach().reshape(-1, steps, _depth(rnn), width)[marks])

    entries = np.concatenate(list(map(stored, module.in_keys[1:], state_widths(rnn).values())), -1)
    # Stepping resets to zeros. On a sequence, TorchRL resets to the state that is stored for the step.
    if not module.recurrent_mode:
        entries[is_init[:, 0]] = 0
    return Call(x, begins, entries, lengths)


def torchrl_finished(module: Any, rnn: torch.nn.RNNBase, call: Call, data: Any) -> tuple[Call, Returned]:
    """The same call once it has ended, with its outputs and its final state."""
    # `out_keys` shrinks under `select_out_keys`, while `out_keys_source` stays whole.
    outputs, *states = map(data.get, module.out_keys_source[: 3 if rnn.mode == "LSTM" else 2])
    shape = (*call.begins.shape, _depth(rnn), -1)
    parts = [array(part.detach().reshape(shape)[:, -1]) for part in states]
    y = array(outputs).reshape(*call.begins.shape, -1)
    return replace(call, final=np.concatenate(parts, -1), y=y), Returned(outputs, torchrl=module)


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
    """An RNN's calls as one batch of sequences that replays them all, within a cap on its size.

    A call that carries on from an earlier one's final state extends that call's chain, so interleaved
    rollouts stay whole. Chains of one batch size follow each other in time, with a reset between them.
    Other batch sizes take further rows, padded to the longest.
    """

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
        start = call.start
        carried = start.any((1, 2))
        for place, (_, final) in enumerate(group.open if carried.any() else ()):
            continued = carried & (start == final).all((1, 2))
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
