"""Which array of an inputs file plays which role, going by its name."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from rnncheck.cells.protocol import Part
from rnncheck.errors import InputError
from rnncheck.loaders.contents import Contents, listing

_SOLE_INPUT = ("inputs", "input", "x")
_MARKS = {
    "starts": ("resets", "reset", "is_init", "is_first", "episode_start", "episode_starts"),
    "ends": ("done", "dones", "terminated", "truncated", "next.done", "next.terminated", "next.truncated"),
    "valid": ("valid",),
    "lengths": (
        *("lengths", "length", "lens", "input_lengths", "seq_len", "seq_lens", "seq_length", "seq_lengths"),
        *("sequence_lens", "sequence_length", "sequence_lengths"),
    ),
}
_TORCH_STATE = ("h", "c")
# To skip an entry with such a name could change the audit without a word.
_SUSPECT = re.compile(
    r"reset|init|start|first|done|termin|trunc|mask|valid|length|lens|pad|state|hidden|stored|carry"
    r"|(^|[._])len|len$|(^|\.)[hc]_?[0xn]?($|\.)"
)

_Role = tuple[str, int]
"""A kind of entry, and which input or part of the state it is for."""


@dataclass(frozen=True)
class Roles:
    """The keys of the entries. `initial` and `stored` have one for each part of the state, or none."""

    inputs: list[str]
    initial: list[str]
    stored: list[str]
    starts: list[str]
    ends: list[str]
    valid: list[str]
    lengths: list[str]
    skipped: list[str]


def _initial_names(part: str) -> list[str]:
    return [f"{part}0", f"{part}_0", f"initial_{part}", *([f"{part}x"] if part in _TORCH_STATE else [])]


def _stored_names(part: str) -> list[str]:
    return [f"stored_{part}", f"recurrent_state_{part}"]


def _roles_by_name(inputs: Sequence[str], state: Sequence[str]) -> dict[str, _Role]:
    """Later names win, so that what a recurrence calls its own inputs and state comes before any alias."""
    known: dict[str, _Role] = {name: (kind, 0) for kind, names in _MARKS.items() for name in names}
    known["recurrent_state"] = ("stored", 0)
    known |= {"initial_state": ("initial", 0), "stored_state": ("stored", 0)}
    if len(inputs) == 1:
        known |= dict.fromkeys(_SOLE_INPUT, ("inputs", 0))
    aliases = () if set(state) & set(_TORCH_STATE) else _TORCH_STATE[: len(state)]
    for index, part in (*enumerate(aliases), *enumerate(state)):
        known |= dict.fromkeys([*_initial_names(part), f"initial_state.{index}"], ("initial", index))
        known |= dict.fromkeys([*_stored_names(part), f"stored_state.{index}"], ("stored", index))
    for index, part in enumerate(inputs):
        known |= dict.fromkeys([part, f"inputs.{part}", f"x.{part}"], ("inputs", index))
    return {name.lower(): role for name, role in known.items()} | known


def has_a_role(key: str) -> bool:
    """Whether an inputs file for one of torch's RNNs could hold an entry of this name."""
    return key.lower() in _roles_by_name(["x"], _TORCH_STATE)


def roles_of(contents: Contents, inputs: Sequence[Part], state: Sequence[str], whole: bool = True) -> Roles:
    """For a recurrence with these inputs and state parts, of which a state must have all if `whole`.

    Other entries, such as rewards, are skipped if that is safe.
    """
    known = _roles_by_name([part.name for part in inputs], state)
    found: dict[_Role, list[str]] = defaultdict(list)
    unknown = []
    for key in [*contents.tensors, *(key for key, kind in contents.others.items() if kind != "NoneType")]:
        name = key.strip().lower()
        if role := known.get(key, known.get(name)):
            found[role].append(key)
        elif name.partition(".")[0] in known:
            raise contents.error(f"{key.partition('.')[0]} is a list or a mapping. Make it one array.")
        elif key in contents.tensors and not name.startswith("next."):
            unknown.append(key)
        elif contents.others.get(key) in ("list", "tuple", "numpy object") and _SUSPECT.search(name):
            raise _suspect(contents, key, state)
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
        could_be_boundaries = tensor.dtype == torch.bool and tensor.ndim > 1 and not has_boundaries
        if could_be_boundaries or (tensor.ndim and _SUSPECT.search(key.lower())):
            raise _suspect(contents, key, state)
    for (kind, _), keys in found.items():
        if len(keys) > 1 and kind not in ("starts", "ends"):
            raise contents.error(f"{listing(keys)} mean the same thing. Keep one.")

    def whole_state(kind: str, names: list[str]) -> list[str]:
        keys = [key for index in range(len(state)) for key in found[kind, index]]
        if whole and 0 < len(keys) < len(state):
            needed = f"both {names[0]} and {names[1]}" if len(state) == 2 else f"all of {listing(names)}"
            raise contents.error(f"it holds {listing(keys)} alone, but the cell needs {needed}.")
        return keys

    return Roles(
        inputs=[found["inputs", index][0] for index in range(len(inputs))],
        initial=whole_state("initial", [_usual_initial(part) for part in state]),
        stored=whole_state("stored", [_stored_names(part)[0] for part in state]),
        skipped=unknown,
        **{kind: found[kind, 0] for kind in _MARKS},
    )


def _usual_initial(part: str) -> str:
    return f"{part}0" if len(part) == 1 else f"initial_{part}"


def _unnamed_input(contents: Contents, unknown: list[str], part: Part) -> str:
    def could_be(key: str) -> bool:
        return contents.tensors[key].ndim == 2 + len(part.shape) and not _SUSPECT.search(key.lower())

    keys = [key for key in unknown if len(unknown) == 1 or could_be(key)]
    if len(keys) != 1:
        raise contents.error(
            f"no array is called inputs. Give that name to what the RNN is fed. {contents.overview()}"
        )
    return keys[0]


def _suspect(contents: Contents, key: str, state: Sequence[str]) -> InputError:
    if len(state) == 1 and key.strip().lower() in (*_initial_names("c"), *_stored_names("c")):
        return contents.error(f"it holds {key}, but this cell has no cell state.")
    states = [*map(_usual_initial, state), *(_stored_names(part)[0] for part in state)]
    return contents.error(
        f"{key} looks like flags, lengths or a state, but that name has no meaning here. Remove it, or save "
        f"it as an array called resets, done, {', '.join(states)}, valid or lengths."
    )
