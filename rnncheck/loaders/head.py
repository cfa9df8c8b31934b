"""A policy's head, where that is one linear layer of a checkpoint."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from torch import Tensor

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
from rnncheck.policy.names import is_value_head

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
_USE_A_CALLABLE = "Pass the whole head as a callable: rnncheck.compare(..., head=function)."


@dataclass(frozen=True)
class Linear:
    """A linear layer or a 1x1 convolution in a checkpoint."""

    name: str
    inputs: int
    outputs: int
    weight: Parts = field(repr=False)
    bias: Parts = field(repr=False)


def load_head(source: Source, name: str) -> LinearHead:
    """The linear layer called `name`, with the `log_std` that belongs to it if there is one."""
    contents = recording.weights(read(source))
    layers = {layer.name: layer for layer in find_linears(contents)}
    if not layers:
        raise contents.error(f"it holds no linear layer, so there is no head called {name!r}.")
    layer = layers[contents.choose("linear layer", layers, name)]
    try:
        log_std = log_std_of(contents, layer)
    except Unusable as reason:
        raise contents.error(f"{label(layer.name)} cannot be the head: {reason}. {_USE_A_CALLABLE}") from None
    spread: Tensor | None = None
    if log_std is not None:
        spread = contents.values(log_std).flatten().expand(layer.outputs).contiguous()
    weight = value_of(contents, layer.weight).flatten(1)
    return LinearHead(layer.name, weight, value_of(contents, layer.bias) if layer.bias else None, spread)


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


def log_std_of(contents: Contents, layer: Linear) -> str | None:
    """The key of the layer's log standard deviation. Raises `Unusable` if the layer is not a whole head."""
    parent, _, leaf = layer.name.rpartition(".")
    if leaf in _SB3_HIDDEN:
        hidden = join(parent, _SB3_HIDDEN[leaf])
        if any(key.startswith(hidden) for key in contents.tensors):
            raise Unusable(f"{hidden.rstrip('.')} lies between the RNN and it")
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
