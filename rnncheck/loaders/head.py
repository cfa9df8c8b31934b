"""A policy's head, where that is one linear layer of a checkpoint."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from rnncheck.cells.network import LinearHead
from rnncheck.loaders import recording
from rnncheck.loaders.containers import Source, read
from rnncheck.loaders.contents import (
    Contents,
    Parts,
    Unusable,
    join,
    label,
    listing,
    shape,
    shape_of,
    unwrapped,
    value_of,
)
from rnncheck.policy.heads import is_value_head, role_of

_KEY = re.compile(
    r"(?:(?P<name>.*)[./])?(?P<kind>weight|bias)(?P<suffix>_(?:g|v|u|orig|mask)|\.original\d?)?", re.DOTALL
)
_LOG_STD = r"\w*log_?(?:std|sigma)\w*"
_STD_OR_ITS_LOG = r"(?:action_|act_|learned_)?(?:std|stddev|sigma)(?:_param)?"
# The parameter may sit in a small module of its own, as in `dist.logstd._bias`.
_NOISE = re.compile(
    rf"(?P<scope>.*?[./])??(?:{_LOG_STD}|(?P<vague>{_STD_OR_ITS_LOG}))(?:(?P<layer>[./]weight)|[./]\w+)?",
    re.IGNORECASE,
)
_Q_VALUES = re.compile(r"(^|[._])q($|[._])", re.IGNORECASE)
# Stable-Baselines3's layers between the LSTM and each of its heads.
_SB3_HIDDEN = {"action_net": "mlp_extractor.policy_net.", "value_net": "mlp_extractor.value_net."}
_INPUT_WEIGHT = re.compile(r"w(eight)?_?ih(_l?0)?([._].*)?$", re.IGNORECASE)
_GIVE_THE_WHOLE = (
    "Record the real head with `rnncheck run`, or give it as a callable: --head package.module:function."
)


@dataclass(frozen=True)
class Linear:
    """A linear layer or a 1x1 convolution in a checkpoint."""

    name: str
    inputs: int
    outputs: int
    weight: Parts = field(repr=False)
    bias: Parts = field(repr=False)


def load_head(source: Source, name: str, rnn: str | None = None) -> LinearHead:
    """The linear layer called `name`, with any `log_std`. It must be the whole head of the RNN `rnn`."""
    whole = read(source)
    contents = recording.weights(whole)
    layer = choose_linear(contents, name)
    try:
        log_std = log_std_of(contents, layer, _was_seen_alone(whole, layer, rnn))
    except Unusable as reason:
        raise contents.error(f"{label(layer.name)} cannot be the head: {reason}. {_GIVE_THE_WHOLE}") from None
    weight = value_of(contents, layer.weight).flatten(1)
    bias = value_of(contents, layer.bias) if layer.bias else None
    spread = (
        None if log_std is None else contents.values(log_std).flatten().expand(layer.outputs).contiguous()
    )
    return LinearHead(layer.name, weight, bias, spread)


def _was_seen_alone(whole: Contents, layer: Linear, rnn: str | None) -> bool:
    """Whether a recording shows `layer` to be all of the RNN's head. Raises `Unusable` if it shows not."""
    seen = {other: recording.layers(whole, other).get(layer.name) for other in recording.feeds(whole)}
    is_alone = seen.get(rnn or "")
    if is_alone is False:
        raise Unusable("the recorded program has other operations between the RNN and its actions")
    if rnn in seen and is_alone is None and (reads := [other for other in seen if seen[other]]):
        raise Unusable(f"it reads the output of {label(reads[0])}")
    return bool(is_alone)


def choose_linear(contents: Contents, name: str) -> Linear:
    """The linear layer that is called `name`, or else the only one whose name contains it."""
    layers = {layer.name: layer for layer in find_linears(contents)}
    if not layers:
        raise contents.error(f"it holds no linear layer, so there is no head called {name!r}.")
    return layers[contents.choose("linear layer", layers, name)]


def find_linears(contents: Contents) -> list[Linear]:
    groups: dict[str, dict[str, Parts]] = defaultdict(lambda: {"weight": {}, "bias": {}})
    for key in contents.tensors:
        if match := _KEY.fullmatch(unwrapped(key)):
            groups[match["name"] or ""][match["kind"]][match["suffix"] or ""] = key
    layers = []
    for name, parts in groups.items():
        try:
            size = shape_of(contents, parts["weight"])
            fits = not parts["bias"] or shape_of(contents, parts["bias"]) == size[:1]
        except Unusable:
            continue
        if fits and len(size) >= 2 and min(size) > 0 and set(size[2:]) <= {1}:
            layers.append(Linear(name, size[1], size[0], parts["weight"], parts["bias"]))
    return layers


def _reached(sizes: set[int], steps: list[tuple[int, int]]) -> set[int]:
    """The widths that chains of layers lead to from `sizes`. Each step goes from one width to another."""
    more = sizes | {end for start, end in steps if start in sizes}
    return sizes if more == sizes else _reached(more, steps)


def _neighbours(contents: Contents, layer: Linear) -> list[Linear]:
    """The layers that could lie between the RNN and the actions, besides `layer`. A norm counts as one."""
    keys = list(contents.tensors)
    first_rnn = next((n for n, key in enumerate(keys) if _INPUT_WEIGHT.search(key)), 0)
    earlier = set() if keys == sorted(keys) else set(keys[:first_rnn])
    norms = [
        Linear(key.removesuffix(".weight"), layer.inputs, layer.inputs, {"": key}, {})
        for key, tensor in contents.tensors.items()
        if key.endswith(".weight") and shape(tensor) == [layer.inputs]
    ]
    role = role_of(layer.name, layer.outputs) or "actor"
    others = [
        other
        for other in find_linears(contents) + norms
        if other.name != layer.name and role_of(other.name, other.outputs) in (None, role)
    ]
    # An encoder leads to the RNN's input. It was defined before the RNN, or cannot take the RNN's output.
    rnn_inputs = {
        size for key in keys if _INPUT_WEIGHT.search(key) for size in shape(contents.tensors[key])[1:]
    }
    leading_in = _reached(rnn_inputs, [(other.outputs, other.inputs) for other in others])
    others = [o for o in others if o.outputs not in leading_in or earlier.isdisjoint(o.weight.values())]
    after_rnn = _reached({layer.inputs}, [(other.inputs, other.outputs) for other in others])
    return [other for other in others if other.inputs in after_rnn or other.outputs not in leading_in]


def _check_alone(contents: Contents, layer: Linear) -> None:
    """Raises `Unusable` unless the names and shapes leave no room for another layer before or after it."""
    parent, _, leaf = layer.name.rpartition(".")
    if leaf in _SB3_HIDDEN:
        hidden = join(parent, _SB3_HIDDEN[leaf])
        if any(key.startswith(hidden) for key in contents.tensors):
            raise Unusable(f"{hidden.rstrip('.')} lies between the RNN and it")
    inside = [key for key in contents.tensors if key.startswith(join(parent, ""))]
    if leaf.isdigit() and not any(map(_INPUT_WEIGHT.search, inside)):
        places = {key.removeprefix(join(parent, "")).partition(".")[0] for key in inside}
        if leaf != "0" or sum(map(str.isdigit, places)) > 1:
            raise Unusable(f"it is only one of the layers in {label(parent)}")
    for other in _neighbours(contents, layer):
        if other.outputs == layer.inputs:
            raise Unusable(f"{other.name} may lie between the RNN and it")
        if other.inputs == layer.outputs:
            raise Unusable(f"{other.name} may follow it")


def log_std_of(contents: Contents, layer: Linear, was_seen: bool = False) -> str | None:
    """The key of the layer's log standard deviation. Raises `Unusable` if the layer is not a whole head.

    `was_seen` says that the program was seen to have no other layer before or after it.
    """
    if not was_seen:
        _check_alone(contents, layer)
    if is_value_head(layer.name, layer.outputs) or _Q_VALUES.search(layer.name):
        return None
    near: dict[int, list[str]] = defaultdict(list)
    vague: list[str] = []
    for key, tensor in contents.tensors.items():
        match = _NOISE.fullmatch(key)
        if match is None or not f"{layer.name}.".startswith(scope := match["scope"] or ""):
            continue
        if match["layer"] and shape(tensor)[:1] == [layer.outputs]:
            raise Unusable(f"its standard deviation comes from a layer, {key}")
        if not match["layer"] and _could_be_noise(shape(tensor), layer):
            (vague if match["vague"] else near[len(scope)]).append(key)
    if vague and not near:
        raise Unusable(f"{vague[0]} could be its standard deviation or the logarithm of that")
    if not near:
        return None
    keys = near[max(near)]
    if len(keys) > 1:
        raise Unusable(f"any of {listing(keys)} could be its standard deviation")
    if contents.tensors[keys[0]].numel() not in (1, layer.outputs):
        raise Unusable(f"its noise depends on the state ({keys[0]} is {shape(contents.tensors[keys[0]])})")
    return keys[0]


def _could_be_noise(size: list[int], layer: Linear) -> bool:
    """Whether a tensor of this size has one value, one for each output, or some for each input."""
    columns = [layer.outputs, 1], [layer.inputs, 1]
    return set(size) <= {1} or size[-1] == layer.outputs or size in columns


def is_hidden(layer: Linear) -> bool:
    """Whether the layer is known to have others after it."""
    return any(hidden in layer.name for hidden in _SB3_HIDDEN.values())


def describes_noise(key: str) -> bool:
    return _NOISE.fullmatch(key) is not None
