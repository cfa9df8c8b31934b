"""A linear cell has no weights, so the arrays of its inputs file say which cell it is."""

from collections.abc import Sequence

from torch import Tensor

from rnncheck import limits
from rnncheck.cells.inputs import Tensors
from rnncheck.cells.matrix import RULES, MatrixState
from rnncheck.cells.network import Network
from rnncheck.loaders import recording
from rnncheck.loaders.contents import Contents, listing, shape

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
