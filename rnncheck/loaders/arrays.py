"""Which array of an inputs file plays which role, going by its name."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rnncheck import limits
from rnncheck.cells.inputs import Tensors
from rnncheck.cells.matrix import RULES, MatrixState
from rnncheck.cells.network import Network
from rnncheck.cells.protocol import Part
from rnncheck.errors import InputError
from rnncheck.loaders import recording
from rnncheck.loaders.contents import Contents, listing, shape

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


_NEEDED = ("q", "k", "v", "g")
_LARGEST_WRITE = 2.1
"""2, and what rounding a unit key to bf16 can add."""


def _by_name(contents: Contents) -> dict[str, Tensor]:
    return {
        key.strip().lower().removeprefix("inputs.").removeprefix("x."): tensor
        for key, tensor in contents.tensors.items()
    }


def linear_feeds(contents: Contents) -> dict[str, Contents]:
    """By the name of its layer, each set of such inputs in a recording or an inputs file."""
    feeds = recording.feeds(contents) if recording.is_recorded(contents) else {"": contents}
    return {name: feed for name, feed in feeds.items() if _by_name(feed).keys() >= set(_NEEDED[:3])}


def linear_network(contents: Contents, module: str | None, cells: Sequence[str] | None) -> Network | None:
    """The recurrence of the layer called `module`, or of the only one. None if another kind is meant."""
    feeds = linear_feeds(contents)
    if not recording.is_recorded(contents):
        is_asked_for = cells and set(cells) <= RULES.keys()
        is_meant = is_asked_for or (feeds and (not cells or RULES.keys() & set(cells)))
        return network_for(contents, "", cells) if is_meant else None
    if not feeds:
        return None
    names = list(recording.feeds(contents))
    if module is None and len(names) > 1:
        raise contents.error(
            f"it holds {len(names)} layers: {listing(names)}. Pick one with --module, or all."
        )
    name = names[0] if module is None else contents.choose("layer", names, module)
    return network_for(feeds[name], name, cells) if name in feeds else None


def network_for(contents: Contents, name: str, cells: Sequence[str] | None = None) -> Network:
    """What the arrays' names and shapes call for, which must be among `cells` if any are given."""
    arrays = _by_name(contents)
    if missing := [key for key in _NEEDED if key not in arrays]:
        raise contents.error(
            f"no array is called {listing(missing)}. A linear cell takes q, k, v and the log decay g, "
            f"and a delta rule beta too. {contents.overview()}"
        )
    for key, last in (("q", "K"), ("k", "K"), ("v", "V")):
        if arrays[key].ndim != 4 or not arrays[key].numel():
            raise contents.error(f"{key} has shape {shape(arrays[key])}, but must be [B, T, heads, {last}].")
    q, v, g = shape(arrays["q"]), shape(arrays["v"]), shape(arrays["g"])
    if q[:2] == v[:2] and q[2] != v[2]:
        raise contents.error(
            f"q {q} and v {v} differ in their number of heads. The axes are [B, T, heads, ...]. "
            "Where heads share queries and keys, repeat those for each head with repeat_interleave."
        )
    if g not in (q, q[:3]):
        raise contents.error(
            f"g has shape {g}, but must be {q[:3]}, or {q} for a decay by key, to go with q."
        )
    if q[2] > limits.HEADS or max(q[3], v[3]) > limits.HIDDEN:
        raise contents.error(
            f"it has {q[2]} heads of {q[3]} by {v[3]}, and the limits are {limits.HEADS} and {limits.HIDDEN}."
        )
    traits = (g == q, "beta" in arrays)
    rule = next(rule for rule in RULES.values() if (rule.decays_by_key, rule.delta) == traits)
    if cells and rule.name not in cells:
        decay = "for each key" if rule.decays_by_key else "for each head"
        raise contents.error(
            f"it holds a decay {decay} and {'a' if rule.delta else 'no'} beta, so these are inputs of "
            f"{rule.name}, not of {listing(cells)}. Leave --cells out."
        )
    return Network((rule.layer(q[2], q[3], v[3]),), name=name)


def check_gates(contents: Contents, recurrence: MatrixState, inputs: Tensors) -> None:
    """Refuse gates and keys that were saved before their activation, or in another form."""
    if (largest := float(inputs["g"].max())) > 0:
        is_decay = inputs["g"].min() >= 0 and largest <= 1
        hint = (
            "It looks like the decay itself: save its log." if is_decay else "Save it after its activation."
        )
        raise contents.error(
            f"g is the natural log of the decay, so it cannot be positive, but reaches {largest:.3g}. {hint}"
        )
    # Up to 2, since some models let a write flip the state's sign.
    if recurrence.rule.delta and not 0 <= inputs["beta"].min() <= inputs["beta"].max() <= 2:
        low, high = float(inputs["beta"].min()), float(inputs["beta"].max())
        raise contents.error(
            f"beta runs from {low:.3g} to {high:.3g}, but must lie from 0 to 2. Save it after its sigmoid."
        )
    if recurrence.rule.delta:
        writes = inputs["beta"] * inputs["k"].square().sum(-1)
        if (usual := float(writes.median())) > _LARGEST_WRITE:
            raise contents.error(
                f"beta times the keys' squared length is typically {usual:.3g}, and past 2 a delta rule's "
                "state explodes. Save q and k after their L2 norm, which kernels often apply inside."
            )
