"""Finds the RNNs in a checkpoint by the names and shapes of their weights."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import torch

from rnncheck.cells.gated import CELLS, GRU, LSTM, PARAMETERS, RNN, RNN_RELU
from rnncheck.cells.inputs import is_continuous
from rnncheck.cells.network import Network
from rnncheck.loaders import recording
from rnncheck.loaders.arrays import has_a_role
from rnncheck.loaders.containers import Source, read
from rnncheck.loaders.contents import (
    Contents,
    DiscoveredRNN,
    Parts,
    Unusable,
    check_sizes,
    label,
    listing,
    served_modes,
    shape_of,
    unwrapped,
    value_of,
)
from rnncheck.loaders.equations import checked_by_running
from rnncheck.loaders.head import describes_noise, find_linears
from rnncheck.loaders.inputs import is_recording
from rnncheck.loaders.linear_inputs import linear_feeds, linear_network
from rnncheck.loaders.live import with_cell
from rnncheck.loaders.onnx.network import GraphNetwork

_COUNTERS = ("total_ops", "total_params")
"""The profiler thop leaves these in every module."""
_OPTIMIZER = re.compile(r"(.*\.)?param_groups\.")


def check_neighbours(
    contents: Contents, scope: str, own: Collection[str], of_rnns: Collection[str], hidden: int, outputs: int
) -> tuple[str, ...]:
    """Raises `Unusable` if a tensor whose key starts with `scope` is not explained. Returns notes.

    `own` are the RNN's keys, and `of_rnns` those of every RNN in the file.
    """
    inside = {
        key: tensor
        for key, tensor in contents.tensors.items()
        if key.startswith(scope) and key not in own and key.rpartition(".")[2] not in _COUNTERS
        if tensor.numel() > 1 or is_continuous(tensor)
    }
    unexplained, heads = list(inside), []
    # With no module of its own, the RNN shares its place with whatever else was saved.
    if inside and not scope.endswith((".", "/")):
        optimizers = tuple({m[1] or "" for key in contents.others if (m := _OPTIMIZER.match(key))})
        layers = find_linears(Contents(contents.origin, inside))
        # A layer that is as wide as the gates or the state could feed them.
        heads = [h for h in layers if h.name and h.inputs == outputs and h.outputs % hidden]
        of_heads = {key for head in heads for key in (*head.weight.values(), *head.bias.values())}

        def is_explained(key: str) -> bool:
            is_integer = not is_continuous(inside[key]) and inside[key].dtype != torch.bool
            of_optimizer = key.startswith(tuple(f"{optimizer}state." for optimizer in optimizers))
            of_head = key in of_heads or (bool(heads) and describes_noise(key))
            return is_integer or of_optimizer or of_head or key in of_rnns or has_a_role(key)

        unexplained = [key for key in inside if not is_explained(key)]
    if unexplained:
        raise Unusable(
            f"it also has {listing(unexplained)}, so its equations may not be torch's. Audit its code with "
            "rnncheck.as_cell, or remove what takes no part in the recurrence"
        )
    if not heads:
        return ()
    return (f"{listing(head.name for head in heads)} was taken to follow the RNN, not to be part of it.",)


_KEY = re.compile(
    r"(?:(?P<prefix>.*)[./_:-])?(?P<kind>weight|w|bias|b)_?(?P<side>ih|hh|hr)"
    r"(?:_l?(?P<layer>\d{1,9}))?(?P<reverse>_reverse)?(?P<suffix>[._].*)?",
    re.IGNORECASE | re.DOTALL,
)
_CELL_BY_GATES = {len(cell.gates): cell.name for cell in (GRU, LSTM, RNN)}
_TANH_ASSUMED = (
    "A checkpoint does not say whether an Elman RNN uses tanh or relu. It was audited with tanh, "
    f"which is torch's default. If yours uses relu, pass --cells {RNN_RELU.name}."
)

_Slot = tuple[int, bool, str]
"""(layer, reverse, torch's name for the parameter)"""
_FIRST_WEIGHTS = {(0, False, "weight_ih"), (0, False, "weight_hh")}


@dataclass(frozen=True)
class Found:
    """An RNN in a checkpoint. A refused one has a name and a reason alone."""

    name: str
    refused: str | None = None
    cell: str | None = None
    input_size: int | None = None
    hidden: int | None = None
    layers: int | None = None
    directions: int | None = None
    bias: bool | None = None
    dtype: str | None = None
    projection: int | None = None
    notes: tuple[str, ...] = ()
    parts: tuple[tuple[Parts, ...], ...] = field(default=(), repr=False)
    defined: DiscoveredRNN | None = field(default=None, repr=False)
    """In place of `parts`, if the file's format defines it."""


def _rnns_of(source: Source) -> tuple[Contents, Contents, dict[str, Found]]:
    """All that `source` holds, the weights in that, and the RNNs among those."""
    whole = read(source)
    contents = recording.weights(whole)
    was_run = isinstance(source, torch.nn.Module) or recording.is_recorded(whole)
    found = {rnn.name: rnn for rnn in find_rnns(contents, by_names_alone=not was_run)}
    if not found:
        raise contents.error(nothing_found(contents))
    return whole, contents, found


def module_names(source: Source, inputs: Source | None = None) -> list[str]:
    """What `--module all` stands for. A graph's `inputs` leave out the branches that they do not take."""
    if is_recording(source) and linear_feeds(whole := read(source)):
        return [label(name) for name in recording.feeds(whole)]
    _, _, found = _rnns_of(source)
    given = None if inputs is None else read(inputs)

    def is_reached(rnn: Found) -> bool:
        network = rnn.defined and rnn.defined.network
        return given is None or not isinstance(network, GraphNetwork) or network.is_reached_by(given)

    return [label(name) for name in [name for name, rnn in found.items() if is_reached(rnn)] or found]


def load_network(source: Source, module: str | None = None, cells: Sequence[str] | None = None) -> Network:
    """The RNN called `module`, or the only one, from a path, a state dict, a module or a recording.

    `cells` are those that the user asked for. They settle an Elman RNN's nonlinearity, which no weight shows.
    """
    if is_recording(source) and (linear := linear_network(read(source), module, cells)):
        return linear
    whole, contents, found = _rnns_of(source)
    if module is None and len(found) > 1:
        names = ", ".join(map(label, found))
        raise contents.error(
            f"it holds {len(found)} RNNs: {names}. Pick one with --module, or pass --module all."
        )
    name = next(iter(found)) if module is None else contents.choose("RNN", found, module)
    network = network_of(contents, found[name], cells)
    if found[name].defined:
        return network
    if not isinstance(source, torch.nn.Module):
        traits = recording.traits(whole, name)
        return network if traits is None else traits.given_to(network)
    keys = [_plain_key(parts) for layer in found[name].parts for parts in layer]
    try:
        return checked_by_running(source, network, keys, chosen=module is not None)
    except Unusable as reason:
        raise contents.error(f"the RNN {label(name)} cannot be audited: {reason}.") from None


def _plain_key(parts: Parts) -> str:
    """The key of a parameter, had it not been stored in parts."""
    suffix, key = next(iter(parts.items()))
    return unwrapped(key).removesuffix(suffix)


def network_of(contents: Contents, rnn: Found, cells: Sequence[str] | None = None) -> Network:
    if rnn.cell is None:
        raise contents.error(f"the RNN {label(rnn.name)} cannot be audited: {rnn.refused}.")
    if rnn.defined and rnn.defined.network:
        network, assumes_tanh = rnn.defined.network, rnn.defined.assumes_tanh
    else:
        cell = CELLS[rnn.cell]
        layers = tuple(cell.layer(*(value_of(contents, parts) for parts in layer)) for layer in rnn.parts)
        network = Network(layers, rnn.directions == 2, rnn.name, notes=(*contents.notes, *rnn.notes))
        assumes_tanh = cell is RNN
        if contents.backends:
            network = replace(network, backends=contents.backends, modes=served_modes(cell, is_int8=False))
    if not assumes_tanh:
        return network
    named = [elman for elman in (RNN, RNN_RELU) if elman.name in (cells or ())]
    if len(named) == 1:
        return with_cell(network, named[0])
    return replace(network, notes=(*network.notes, _TANH_ASSUMED))


def _described(defined: DiscoveredRNN) -> Found:
    if (network := defined.network) is None:
        return Found(defined.name, defined.refused)
    return Found(
        defined.name,
        cell=network.recurrence.name,
        input_size=network.recurrence.inputs[0].size,
        hidden=network.recurrence.output.size,
        layers=network.depth,
        directions=network.directions,
        bias="bias_ih" in network.layers[0].params,
        dtype=defined.dtype,
        defined=defined,
    )


def nothing_found(contents: Contents) -> str:
    no_node = "it has no LSTM, GRU or RNN node, and " if contents.backends else ""
    return (
        f"no GRU or LSTM found: {no_node}no entry is named like weight_ih_l0, weight_hh or w_hh. "
        f"{contents.overview()} For a cell of your own, use rnncheck.as_cell."
    )


def find_rnns(contents: Contents, by_names_alone: bool = True) -> list[Found]:
    """With `by_names_alone`, no code was run, so an RNN that has other parameters too is refused."""
    groups: dict[str, dict[_Slot, Parts]] = defaultdict(lambda: defaultdict(dict))
    refusals = {}
    keys = [*contents.tensors, *(key for key, kind in contents.others.items() if kind != "NoneType")]
    scopes = {}
    for key in keys:
        match = _KEY.fullmatch(unwrapped(key))
        if match is None:
            continue
        name = match["prefix"] or ""
        scopes[name] = match.string[: match.start("kind")]
        parameter = f"{'weight' if match['kind'][0] in 'wW' else 'bias'}_{match['side'].lower()}"
        parts = groups[name][int(match["layer"] or 0), bool(match["reverse"]), parameter]
        if (twin := parts.setdefault(match["suffix"] or "", key)) != key:
            refusals[name] = f"{twin} and {key} name the same weight"
    keys_of = {
        name: {key for parts in slots.values() for key in parts.values()} for name, slots in groups.items()
    }
    whole = [name for name, slots in groups.items() if slots.keys() >= _FIRST_WEIGHTS]
    of_whole_rnns = {key for name in whole for key in keys_of[name]}
    found = list(map(_described, contents.defined))
    for name, slots in groups.items():
        # An optimizer's moments or a table of statistics may be keyed by parameter name too.
        used = [(suffix, key) for parts in slots.values() for suffix, key in parts.items()]
        if all(key in contents.others or re.match(r"\.(?!original|\d)", suffix) for suffix, key in used):
            continue
        try:
            if name in refusals:
                raise Unusable(refusals[name])
            rnn = _describe(contents, name, dict(slots))
            if by_names_alone:
                assert rnn.hidden and rnn.directions
                widths = rnn.hidden, (rnn.projection or rnn.hidden) * rnn.directions
                notes = check_neighbours(contents, scopes[name], keys_of[name], of_whole_rnns, *widths)
                rnn = replace(rnn, notes=notes)
            found.append(rnn)
        except Unusable as reason:
            no_node = (
                "it is no ONNX node, and going by the names of its weights " if contents.backends else ""
            )
            found.append(Found(name, refused=f"{no_node}{reason}"))
    return found


def _spelled(slot: _Slot) -> str:
    layer, reverse, parameter = slot
    return f"{parameter}_l{layer}{'_reverse' if reverse else ''}"


def _describe(contents: Contents, name: str, slots: dict[_Slot, Parts]) -> Found:
    layers = 1 + max(layer for layer, _, _ in slots)
    check_sizes(0, 0, layers)
    directions = (False, True) if any(reverse for _, reverse, _ in slots) else (False,)
    bias = any(parameter.startswith("bias") for _, _, parameter in slots)
    projected = any(parameter == "weight_hr" for _, _, parameter in slots)
    parameters = [*PARAMETERS[: 4 if bias else 2], *(["weight_hr"] if projected else [])]
    order = [
        [(layer, reverse, parameter) for parameter in parameters]
        for layer in range(layers)
        for reverse in directions
    ]
    shapes = {slot: shape_of(contents, parts) for slot, parts in slots.items()}
    if missing := [_spelled(slot) for row in order for slot in row if slot not in slots]:
        raise Unusable(f"it lacks {listing(missing)}")

    def key(slot: _Slot) -> str:
        return max(slots[slot].values())

    if extra := [key(slot) for slot in slots if slot[2] not in parameters]:
        raise Unusable(f"it also has {listing(extra)}, so its equations are not torch's")
    w_ih, w_hh = order[0][:2]
    reads_hidden = order[0][-1] if projected else w_hh
    for slot in (w_ih, w_hh, reads_hidden):
        if len(shapes[slot]) != 2 or 0 in shapes[slot]:
            raise Unusable(f"{key(slot)} has shape {shapes[slot]}, which is not a matrix")
    (rows, output), input_size, hidden = shapes[w_hh], shapes[w_ih][1], shapes[reads_hidden][1]
    if projected and (rows != len(LSTM.gates) * hidden or output >= hidden):
        raise Unusable(
            f"{key(w_hh)} and {key(reads_hidden)} have the shapes {shapes[w_hh]} and {shapes[reads_hidden]}, "
            "but a projected LSTM's are [4H, P] and [P, H], with P below H"
        )
    if rows % hidden or rows // hidden not in _CELL_BY_GATES:
        raise Unusable(
            f"{key(w_hh)} has shape {shapes[w_hh]}, but a GRU's is [3H, H], an LSTM's [4H, H] "
            "and an Elman RNN's [H, H]"
        )
    check_sizes(input_size, hidden)
    for slot, actual in shapes.items():
        width = output * len(directions) if slot[0] else input_size
        matrices = {"weight_ih": [rows, width], "weight_hh": [rows, output], "weight_hr": [output, hidden]}
        expected = matrices.get(slot[2], [rows])
        if actual != expected:
            raise Unusable(f"{key(slot)} has shape {actual}, but its other weights call for {expected}")
    return Found(
        name,
        cell=_CELL_BY_GATES[rows // hidden],
        input_size=input_size,
        hidden=hidden,
        layers=layers,
        directions=len(directions),
        bias=bias,
        dtype=str(contents.tensors[key(w_hh)].dtype).removeprefix("torch."),
        projection=output if projected else None,
        parts=tuple(tuple(slots[slot] for slot in row) for row in order),
    )
