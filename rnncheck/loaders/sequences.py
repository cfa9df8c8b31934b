"""The arrays of an inputs file: the role of each, by its name, and the layer's inputs that they make."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rnncheck import limits
from rnncheck.cells.inputs import LayerInputs, State, Stored, Tensors, is_continuous
from rnncheck.cells.network import Network
from rnncheck.cells.protocol import Part
from rnncheck.errors import InputError
from rnncheck.loaders.contents import IRREGULAR_LIST, Contents, listing, shape

_SOLE_INPUT = ("inputs", "input", "x")
_MARKS = {
    "starts": ("resets", "reset", "is_init", "is_first", "episode_start", "episode_starts"),
    "ends": (
        *("done", "dones", "terminated", "truncated", "next.done", "next.terminated", "next.truncated"),
        *("is_last", "is_terminal", "terminals", "terminations", "truncations", "timeouts"),
    ),
    "valid": ("valid",),
    "prefill": ("prefill",),
    "lengths": (
        *("lengths", "length", "lens", "input_lengths", "seq_len", "seq_lens", "seq_length", "seq_lengths"),
        *("sequence_lens", "sequence_length", "sequence_lengths"),
    ),
}
_TORCH_STATE = ("h", "c")
_LISTS = ("list", "tuple", "numpy object", IRREGULAR_LIST)
# To skip an entry with such a name could change the audit without a word.
_RISKY_NAME = re.compile(
    r"reset|init|start|first|done|termin|trunc|mask|valid|length|lens|pad|state|hidden|stored|carry"
    r"|(^|[._])len|len$|(^|\.)[hc]_?[0xn]?($|\.)"
)
_DATA_NAME = re.compile(r"action|reward|label|target|(^|[._])(acts?|rews?|y)$", re.IGNORECASE)
_MARKS_EPISODES = re.compile(r"step_?type|discount", re.IGNORECASE)
"""The names under which dm_env and TF-Agents mark episodes, with more values than two."""
_COUNTS_STEPS = re.compile(r"len|size|frames|steps|duration", re.IGNORECASE)

_Role = tuple[str, int]
"""A kind of entry, and which input or part of the state it is for."""


@dataclass(frozen=True)
class Roles:
    """The keys of the entries. `initial` and `stored` have those of the state's parts, in order."""

    inputs: list[str]
    initial: list[str]
    stored: list[str]
    starts: list[str]
    ends: list[str]
    valid: list[str]
    prefill: list[str]
    lengths: list[str]
    skipped: list[str]


def _initial_names(part: str) -> list[str]:
    return [f"{part}0", f"{part}_0", f"initial_{part}", *([f"{part}x"] if part in _TORCH_STATE else [])]


def _stored_names(part: str) -> list[str]:
    return [f"stored_{part}", f"recurrent_state_{part}"]


def _usual_initial(part: str) -> str:
    return f"{part}0" if len(part) == 1 else f"initial_{part}"


def _roles_by_name(inputs: Sequence[str], state: Sequence[str]) -> dict[str, _Role]:
    """The role of every known name. A recurrence's own names for its inputs and state win over any alias."""
    known: dict[str, _Role] = {name: (kind, 0) for kind, names in _MARKS.items() for name in names}
    known["recurrent_state"] = ("stored", 0)
    known |= {"initial_state": ("initial", 0), "stored_state": ("stored", 0)}
    if len(inputs) == 1:
        known |= dict.fromkeys(_SOLE_INPUT, ("inputs", 0))
    aliases = () if set(state) & set(_TORCH_STATE) else _TORCH_STATE[: len(state)]
    for index, part in (*enumerate(aliases), *enumerate(state)):
        for kind, names in (("initial", _initial_names(part)), ("stored", _stored_names(part))):
            known |= dict.fromkeys([*names, f"{kind}_state.{index}", f"{kind}_state.{part}"], (kind, index))
    for index, part in enumerate(inputs):
        known |= dict.fromkeys([part, f"inputs.{part}", f"x.{part}"], ("inputs", index))
    return {name.lower(): role for name, role in known.items()} | known


def has_a_role(key: str) -> bool:
    """Whether an inputs file for one of torch's RNNs could hold an entry of this name."""
    return key.lower() in _roles_by_name(["x"], _TORCH_STATE)


def roles_of(contents: Contents, inputs: Sequence[Part], state: Sequence[str]) -> Roles:
    """The entries' roles for a recurrence with these inputs and state parts.

    Other entries, such as rewards, are skipped if that is safe.
    """
    known = _roles_by_name([part.name for part in inputs], state)
    found: dict[_Role, list[str]] = defaultdict(list)
    unknown = []
    for key in contents.names():
        name = key.strip().lower()
        if role := known.get(key, known.get(name)):
            found[role].append(key)
        elif name.partition(".")[0] in known:
            raise contents.error(f"{key.partition('.')[0]} is a list or a mapping. Make it one array.")
        elif key in contents.tensors and not name.startswith("next."):
            unknown.append(key)
        elif contents.others.get(key) in _LISTS and _RISKY_NAME.search(name):
            raise _risky_name_error(contents, key, state)
    if len(inputs) == 1 and not found["inputs", 0]:
        found["inputs", 0] = [_unnamed_input(contents, unknown, inputs[0])]
        unknown.remove(found["inputs", 0][0])
    if missing := [part.name for index, part in enumerate(inputs) if not found["inputs", index]]:
        raise contents.error(
            f"no array is called {listing(missing)}. The cell takes {listing(part.name for part in inputs)}. "
            f"{contents.overview()}"
        )
    has_boundaries = found["starts", 0] or found["ends", 0]
    for key in unknown:
        tensor = contents.tensors[key]
        could_be_boundaries = not has_boundaries and _looks_like_flags(key, tensor)
        if could_be_boundaries or (tensor.ndim and _RISKY_NAME.search(key.lower())):
            raise _risky_name_error(contents, key, state)
    for (kind, _), keys in found.items():
        if len(keys) > 1 and kind not in ("starts", "ends"):
            raise contents.error(f"{listing(keys)} mean the same thing. Keep one.")
    return Roles(
        inputs=[found["inputs", index][0] for index in range(len(inputs))],
        initial=[key for index in range(len(state)) for key in found["initial", index]],
        stored=[key for index in range(len(state)) for key in found["stored", index]],
        skipped=unknown,
        **{kind: found[kind, 0] for kind in _MARKS},
    )


def _looks_like_flags(key: str, tensor: Tensor) -> bool:
    """Whether an array is bool, or marks some steps with a 0 under a name that does not explain that."""
    if tensor.dtype == torch.bool:
        return tensor.ndim > 1
    one_a_step = tensor.ndim >= 2 and tensor.shape[2:].numel() == 1
    if not one_a_step or tensor.is_sparse or tensor.is_meta or _DATA_NAME.search(key):
        return False
    nonzero = tensor[tensor != 0]
    has_zeros_too, is_uniform = 0 < len(nonzero) < tensor.numel(), bool((nonzero == nonzero[:1]).all())
    if _MARKS_EPISODES.search(key):
        return has_zeros_too or not is_uniform
    return has_zeros_too and is_uniform


def _unnamed_input(contents: Contents, unknown: list[str], part: Part) -> str:
    def could_be(key: str) -> bool:
        return contents.tensors[key].ndim == 2 + len(part.shape) and not _RISKY_NAME.search(key.lower())

    keys = [key for key in unknown if len(unknown) == 1 or could_be(key)]
    if len(keys) != 1:
        raise contents.error(
            f"no array is called inputs. Give that name to what the RNN is fed. {contents.overview()}"
        )
    return keys[0]


def _risky_name_error(contents: Contents, key: str, state: Sequence[str]) -> InputError:
    if len(state) == 1 and key.strip().lower() in (*_initial_names("c"), *_stored_names("c")):
        return contents.error(f"it holds {key}, but this cell has no cell state.")
    states = [*map(_usual_initial, state), *(_stored_names(part)[0] for part in state)]
    return contents.error(
        f"{key} looks like flags, lengths or a state, but that name has no meaning here. Remove it, or save "
        f"it as an array called resets, done, {', '.join(states)}, valid or lengths."
    )


def _after_zeros(states: State) -> State:
    """A table of states, with an entry of zeros put first."""
    return tuple(torch.cat([part.new_zeros(len(part), 1, *part.shape[2:]), part], 1) for part in states)


def stored_table(dense: State) -> Stored:
    """The table of stored states, from parts [B, T, N, ...]. All steps that hold zeros share one entry."""
    # By bytes, so that a negative zero is kept, and with it the hash that baselines hold.
    is_set = torch.stack([part.flatten(2).view(torch.uint8).amax(2) > 0 for part in dense]).any(0)
    if is_set.all():
        return Stored.of_every_step(dense)
    index = is_set.flatten().cumsum(0).view_as(is_set) * is_set
    return Stored(_after_zeros(tuple(part[is_set].transpose(0, 1) for part in dense)), index)


def ended_at(feed: LayerInputs, lengths: Tensor, bidirectional: bool) -> LayerInputs:
    """The inputs with each row as a packed sequence: no direction sees what follows its length."""
    steps = torch.arange(feed.steps)
    valid = steps < lengths[:, None]
    if valid.all():
        return feed
    feed = replace(feed, valid=valid if feed.valid is None else valid & feed.valid, lengths=lengths)
    if not bidirectional:
        return feed
    ends = steps == lengths[:, None]
    feed = replace(feed, resets=ends if feed.resets is None else ends | feed.resets)
    if feed.stored is None and not any(part.any() for part in feed.state):
        return feed
    # Coming out of its padding, the reverse direction is reset to the row's initial state.
    no_entries = tuple(part[:, :0] for part in feed.state)
    before = feed.stored or Stored(_after_zeros(no_entries), torch.zeros_like(ends, dtype=torch.int64))
    states = tuple(torch.cat(pair, 1) for pair in zip(before.states, feed.state, strict=True))
    own_entry = before.states[0].shape[1] + torch.arange(feed.batch)[:, None]
    return replace(feed, stored=Stored(states, torch.where(ends, own_entry, before.index)))


def implied_lengths(feed: LayerInputs, bidirectional: bool) -> Tensor | None:
    """The rows' lengths, if `valid` and the resets say just what those would."""
    if feed.valid is None or feed.stored is not None:
        return None
    lengths = feed.valid.sum(1)
    packed = ended_at(LayerInputs(feed.inputs, feed.state), lengths, bidirectional)

    def same(left: Tensor | None, right: Tensor | None) -> bool:
        return left is right if left is None or right is None else torch.equal(left, right)

    is_packed = same(packed.valid, feed.valid) and same(packed.resets, feed.resets) and packed.stored is None
    return lengths if is_packed and lengths.all() else None


def input_values(contents: Contents, key: str, part: Part, subject: str = "the inputs have") -> Tensor:
    """One input as it is in the file, if it has as many axes as `part` calls for."""
    values, rank = contents.values(key, part.dtype), 2 + len(part.shape)
    if values.ndim != rank or not values.numel():
        axes = ", ".join(["T", *(["I"] if rank == 3 else map(str, part.shape))])
        hint = f" For one sequence [{axes}], save {key or 'inputs'}[None]." if values.ndim == rank - 1 else ""
        raise contents.error(f"{subject} shape {shape(values)}, but must be [B, {axes}] and not empty.{hint}")
    if (features := values[0, 0].numel()) > limits.INPUT_SIZE:
        raise contents.error(f"{subject} {features} features, and the limit is {limits.INPUT_SIZE}.")
    return values


class FeedReader:
    """A reader of an inputs file for one network, which checks every array's shape against that."""

    def __init__(self, contents: Contents, network: Network, layout: str | None) -> None:
        self.contents, self.network, self.layout = contents, network, layout
        recurrence = network.recurrence
        state = [part.name for part in recurrence.state]
        self.roles = roles_of(contents, recurrence.inputs, state)
        self.refuse_partial_state(self.roles.initial, [_usual_initial(part) for part in state])
        self.refuse_partial_state(self.roles.stored, [_stored_names(part)[0] for part in state])
        self.first = self.first_input(self.roles.inputs[0], recurrence.inputs[0])
        """The first input as it is in the file. Every other array must agree with it."""
        self.batch, self.steps = shape(self.first)[:2][:: -1 if layout == "time-major" else 1]

    def feed(self) -> LayerInputs:
        if self.batch > limits.BATCH or self.steps > limits.STEPS:
            raise self.contents.error(
                f"it has {self.batch} sequences of {self.steps} steps, "
                f"and the limits are {limits.BATCH} and {limits.STEPS}."
            )
        first, *others = self.network.recurrence.inputs
        inputs = {first.name: self.batch_first(self.first)}
        for key, part in zip(self.roles.inputs[1:], others, strict=True):
            inputs[part.name] = self.per_step(key, list(part.shape), dtype=part.dtype)
        with self.contents.named_in_errors():  # Gates and keys may have been saved before their activation.
            self.network.recurrence.check_inputs(inputs)
        feed = self.with_states(inputs)
        for key in self.roles.valid:
            valid = self.flags(key)
            feed = replace(feed, valid=None if valid.all() else valid)
        for key in self.roles.prefill:
            feed = replace(feed, prefill=self.flags(key))
            if not feed.decoded().judged(torch.ones(self.batch, self.steps)).any():
                raise self.contents.error(
                    f"{key} marks every step as a prompt's, so none is decoded. Remove it."
                )
        for key in self.roles.lengths:
            feed = ended_at(feed, self.lengths(key), self.network.bidirectional)
        if feed.valid is not None and not feed.valid.any():
            raise self.contents.error("no step is valid, so there is nothing to judge.")
        if self.roles.lengths:
            return feed
        if not self.roles.valid:
            self.refuse_unnamed_lengths()
        return replace(feed, lengths=implied_lengths(feed, self.network.bidirectional))

    def refuse_partial_state(self, keys: list[str], names: list[str]) -> None:
        if 0 < len(keys) < len(names):
            needed = f"both {names[0]} and {names[1]}" if len(names) == 2 else f"all of {listing(names)}"
            raise self.contents.error(f"it holds {listing(keys)} alone, but the cell needs {needed}.")

    def with_states(self, inputs: Tensors) -> LayerInputs:
        if self.is_stored_by_reset():
            state, resets = self.initial_state(()), self.resets()
            return LayerInputs(inputs, state, resets, self.stored_by_reset(resets))
        stored = tuple(map(self.stored, self.roles.stored, self.network.recurrence.state))
        state, resets = self.initial_state(stored), self.resets()
        table = stored_table(stored) if stored and resets is not None else None
        return LayerInputs(inputs, state, resets, table)

    def is_stored_by_reset(self) -> bool:
        """Whether the file holds a state for each reset. A matrix state is too large for every step."""
        if not (self.roles.stored and self.network.recurrence.has_matrix_state):
            return False
        given = self.contents.tensors.get(self.roles.stored[0])
        return given is not None and given.ndim == 1 + len(self.network.recurrence.state[0].shape)

    def stored_by_reset(self, resets: Tensor | None) -> Stored | None:
        (key,), (part,) = self.roles.stored, self.network.recurrence.state
        states, wanted = self.contents.values(key), [0 if resets is None else int(resets.sum()), *part.shape]
        if shape(states) != wanted:
            raise self.contents.error(
                f"{key} has shape {shape(states)}, but must be {wanted}: one state for each reset."
            )
        if resets is None:
            return None
        return Stored((states[None],), (resets.flatten().cumsum(0) - 1).clamp(min=0).view_as(resets))

    def first_input(self, key: str, part: Part) -> Tensor:
        subject = "the inputs have" if len(self.roles.inputs) == 1 else f"{key} has"
        values = input_values(self.contents, key, part, subject)
        if values.shape[2:] != part.shape:
            found, wanted = (" x ".join(map(str, sizes)) for sizes in (values.shape[2:], part.shape))
            raise self.contents.error(
                f"{subject} shape {shape(values)}, so {found} features a step, "
                f"but the RNN takes {wanted}. Features go on the last axis."
            )
        return values

    def batch_first(self, tensor: Tensor) -> Tensor:
        return tensor.transpose(0, 1).contiguous() if self.layout == "time-major" else tensor

    def wrong_layout(self, evidence: str) -> InputError:
        if self.layout is not None:
            return self.contents.error(
                f"the inputs {shape(self.first)} were read as {self.layout}, but {evidence}."
            )
        return self.contents.error(
            f"the layout is ambiguous: the inputs {shape(self.first)} would be read as [B, T, I], "
            f"but {evidence}. Say which with --layout time-major or --layout batch-first."
        )

    def per_step(self, key: str, *tails: list[int], dtype: torch.dtype = torch.float32) -> Tensor:
        """An array that starts with the same two axes as the inputs and ends in one of `tails`."""
        tensor = self.contents.values(key, dtype)
        axes = shape(self.first)[:2]
        if any(shape(tensor) == [*axes, *tail] for tail in tails):
            return self.batch_first(tensor.reshape(*axes, *tails[0]))
        if shape(tensor)[:2] == axes[::-1] != axes:
            raise self.contents.error(
                f"the layout is ambiguous: the inputs are {shape(self.first)}, but {key} is {shape(tensor)}. "
                "Save both batch-first, or both time-major and pass --layout time-major."
            )
        raise self.contents.error(
            f"{key} has shape {shape(tensor)}, but must be {[*axes, *tails[0]]} "
            f"to go with {self.roles.inputs[0]} {shape(self.first)}."
        )

    def flags(self, key: str) -> Tensor:
        values = self.per_step(key, [], [1])
        odd = values[(values != 0) & (values != 1)]
        if odd.numel():
            raise self.contents.error(f"{key} must hold only true and false, or 0 and 1, but has {odd[0]:g}.")
        return values.bool()

    def resets(self) -> Tensor | None:
        starts = {key: self.flags(key) for key in self.roles.starts}
        ends = {key: self.flags(key).roll(1, 1) for key in self.roles.ends}
        for flags in ends.values():
            flags[:, 0] = False
        if not starts:
            after = torch.stack(list(ends.values())).any(0) if ends else None
            return after if after is not None and after.any() else None
        name, resets = next(iter(starts.items()))
        for key, flags in (starts | ends).items():
            # Starts may outnumber ends: a sampler that cuts an episode marks only the new start.
            if (flags & ~resets if key in ends else flags != resets).any():
                raise self.contents.error(
                    f"{name} and {key} disagree about where episodes begin. Check the layout, or keep one."
                )
        if self.layout is None and resets[0].all() and not resets[:, 0].all() and resets.shape[1] > 1:
            raise self.wrong_layout(f"all of {name}[0] is set, as at the first step of a time-major rollout")
        return resets if resets.any() else None

    def stored(self, key: str, part: Part) -> Tensor:
        count = len(self.network.layers)
        tails = [[count, *part.shape], *([list(part.shape)] if count == 1 else [])]
        return self.per_step(key, *tails, dtype=part.dtype)

    def initial_state(self, stored: State) -> State:
        if self.roles.initial:
            return tuple(map(self.initial, self.roles.initial, self.network.recurrence.state))
        if stored:  # As in TorchRL, the state stored for the first step is where a sequence starts.
            return tuple(part[:, 0].transpose(0, 1).contiguous() for part in stored)
        return self.network.initial_state(self.batch)

    def initial(self, key: str, part: Part) -> Tensor:
        given, count = self.contents.values(key, part.dtype), len(self.network.layers)
        state = given[None] if given.ndim == 1 + len(part.shape) else given
        wanted = [count, self.batch, *part.shape]
        if shape(state) == wanted:
            return state
        if shape(state) == [count, self.steps, *part.shape]:
            raise self.wrong_layout(f"{key} {shape(given)} is for a batch of {self.steps}")
        raise self.contents.error(
            f"{key} has shape {shape(given)}, but must be {wanted}: layers times directions, batch, "
            "and the size of one row's state."
        )

    def lengths(self, key: str) -> Tensor:
        given = self.contents.whole_numbers(key)
        if given is not None and given.ndim == 0 and given == self.steps:
            return given.expand(self.batch)
        if given is not None and shape(given) == [self.steps] != [self.batch]:
            raise self.wrong_layout(f"{key} is for a batch of {self.steps}")
        if given is None or not self.could_be_lengths(given):
            raise self.contents.error(f"{key} must be {self.batch} whole numbers from 1 to {self.steps}.")
        return given.flatten()

    def could_be_lengths(self, values: Tensor) -> bool:
        one_a_row = shape(values) in ([self.batch], [self.batch, 1]) or values.numel() == self.batch == 1
        return one_a_row and bool(((values >= 1) & (values <= self.steps)).all())

    def refuse_unnamed_lengths(self) -> None:
        """Refuses lengths under another name. If they were skipped, padding would be judged as data."""
        for key in [*self.roles.skipped, *self.contents.integers]:
            tensor = self.contents.tensors.get(key)
            if tensor is not None and tensor.numel() != self.batch:
                continue
            values = self.contents.whole_numbers(key)
            if values is None or not values.ndim or not self.could_be_lengths(values):
                continue
            reaches_the_end = values.max() == self.steps and (tensor is None or not is_continuous(tensor))
            if values.min() < self.steps and (reaches_the_end or _COUNTS_STEPS.search(key)):
                raise self.contents.error(
                    f"{key} looks like the lengths of the sequences. If it is, call it lengths. "
                    "If not, remove it."
                )
