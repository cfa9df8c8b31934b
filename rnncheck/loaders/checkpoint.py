"""The RNNs in a checkpoint, found by the names and shapes of their weights."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from rnncheck.cells.gated import LSTM, PARAMETERS, RNN, RNN_RELU, Gates
from rnncheck.cells.inputs import is_continuous
from rnncheck.cells.network import Network
from rnncheck.errors import InputError
from rnncheck.loaders import recording
from rnncheck.loaders.containers import Source, read
from rnncheck.loaders.contents import (
    CELL_BY_GATE_COUNT,
    IRREGULAR_LIST,
    Contents,
    DiscoveredRNN,
    Parts,
    Unusable,
    check_sizes,
    join,
    label,
    listing,
    shape_of,
    unwrapped,
    value_of,
)
from rnncheck.loaders.head import describes_noise, find_linears
from rnncheck.loaders.linear_inputs import linear_feeds, linear_network
from rnncheck.loaders.live import checked_by_running, with_cell
from rnncheck.loaders.onnx.network import GraphNetwork, served_modes
from rnncheck.loaders.sequences import has_a_role

_KEY = re.compile(
    r"(?:(?P<prefix>.*)[./_:-])?(?P<kind>weight|w|bias|b)_?(?P<side>ih|hh|hr)"
    r"(?:_l?(?P<layer>\d{1,9}))?(?P<reverse>_reverse)?(?P<suffix>[._].*)?",
    re.IGNORECASE | re.DOTALL,
)
_OPTIMIZER = re.compile(r"(.*\.)?param_groups\.")
_EMBEDDING = re.compile(r"(^|[._/])(\w*embed\w*|embs?|lookup|wte)($|[._/\d])", re.IGNORECASE)
_PROFILER_COUNTERS = ("total_ops", "total_params")
"""The buffers that the profiler thop leaves in every module."""
_TANH_ASSUMED = (
    "A checkpoint does not say whether an Elman RNN uses tanh or relu. It was audited with tanh, "
    f"which is torch's default. If yours uses relu, pass --cells {RNN_RELU.name}."
)

_Slot = tuple[int, bool, str]
"""A parameter's place in an RNN: (layer, reverse, torch's name for it)."""
_FIRST_WEIGHTS = {(0, False, "weight_ih"), (0, False, "weight_hh")}


def load_network(source: Source, module: str | None = None, cells: Sequence[str] | None = None) -> Network:
    """The RNN called `module`, or the only one, from a path, a state dict, a module or a recording.

    `cells` are those that the user asked for. They settle an Elman RNN's nonlinearity, which no weight shows.
    """
    contents = read(source)
    if recording.is_recorded(contents) and (linear := linear_network(contents, module, cells)):
        return linear
    rnns = _required_rnns(source, contents)
    if module is None and len(rnns) > 1:
        names = ", ".join(map(label, rnns))
        raise contents.error(
            f"it holds {len(rnns)} RNNs: {names}. Pick one with --module, or pass --module all."
        )
    rnn = next(iter(rnns.values())) if module is None else rnns[contents.choose("RNN", rnns, module)]
    try:
        if rnn.network is None:
            raise Unusable(rnn.refused)
        if isinstance(source, torch.nn.Module) and rnn.keys:
            return checked_by_running(source, rnn.network, list(rnn.keys), chosen=module is not None)
    except Unusable as reason:
        raise contents.error(f"the RNN {label(rnn.name)} cannot be audited: {reason}.") from None
    if not rnn.assumes_tanh:
        return rnn.network
    asked_for = [elman for elman in (RNN, RNN_RELU) if elman.name in (cells or ())]
    if len(asked_for) == 1:
        return with_cell(rnn.network, asked_for[0])
    return replace(rnn.network, notes=(*rnn.network.notes, _TANH_ASSUMED))


def module_names(source: Source, inputs: Source | None = None) -> list[str]:
    """The names that `--module all` stands for. A graph's `inputs` leave out the branches not taken."""
    if recording.is_recorded(contents := read(source)) and linear_feeds(contents):
        return [label(name) for name in recording.feeds(contents)]
    rnns, given = _required_rnns(source, contents), None if inputs is None else read(inputs)
    reached = [
        name
        for name, rnn in rnns.items()
        if given is None or not isinstance(rnn.network, GraphNetwork) or rnn.network.is_reached_by(given)
    ]
    return [label(name) for name in reached or rnns]


def _required_rnns(source: Source, contents: Contents) -> dict[str, DiscoveredRNN]:
    if rnns := find_rnns(contents, is_live=isinstance(source, torch.nn.Module)):
        return {rnn.name: rnn for rnn in rnns}
    raise nothing_found(contents)


def nothing_found(contents: Contents) -> InputError:
    no_node = "it has no LSTM, GRU or RNN node, and " if contents.graph else ""
    return contents.error(
        f"no GRU or LSTM found: {no_node}no entry is named like weight_ih_l0, weight_hh or w_hh. "
        f"{recording.weights(contents).overview()} For a cell of your own, use rnncheck.as_cell."
    )


@dataclass
class _Group:
    """The entries whose names make them the parameters of one RNN."""

    scope: str
    """The start that their keys share, with its separator."""
    slots: dict[_Slot, Parts] = field(default_factory=dict)
    clash: str | None = None

    @property
    def keys(self) -> set[str]:
        return {key for parts in self.slots.values() for key in parts.values()}


def _groups(weights: Contents) -> dict[str, _Group]:
    groups: dict[str, _Group] = {}
    for key in weights.names():
        if (match := _KEY.fullmatch(unwrapped(key))) is None:
            continue
        group = groups.setdefault(match["prefix"] or "", _Group(match.string[: match.start("kind")]))
        parameter = f"{'weight' if match['kind'][0] in 'wW' else 'bias'}_{match['side'].lower()}"
        parts = group.slots.setdefault((int(match["layer"] or 0), bool(match["reverse"]), parameter), {})
        if (earlier := parts.setdefault(match["suffix"] or "", key)) != key:
            group.clash = f"{earlier} and {key} name the same weight"

    def holds_weights(group: _Group) -> bool:
        # An optimizer's moments or a table of statistics may be keyed by parameter name too.
        entries = (entry for parts in group.slots.values() for entry in parts.items())
        arrays = [end for end, key in entries if weights.others.get(key) in (None, IRREGULAR_LIST)]
        return any(not re.match(r"\.(?!original|\d)", suffix) for suffix in arrays)

    return {name: group for name, group in groups.items() if holds_weights(group)}


def find_rnns(contents: Contents, is_live: bool = False) -> list[DiscoveredRNN]:
    """Every RNN in a checkpoint or a recording, or with `is_live` in a module's state dict."""
    weights, found = recording.weights(contents), list(contents.declared)
    groups = _groups(weights)
    of_rnns = {key for group in groups.values() if group.slots.keys() >= _FIRST_WEIGHTS for key in group.keys}
    # Where no code is run, other parameters beside an RNN's are the only sign of other equations.
    by_names_alone = not (is_live or recording.is_recorded(contents))
    for name, group in groups.items():
        try:
            network, keys, dtype = _read_rnn(weights, name, group)
            traits, is_relu = recording.traits(contents, name), weights.integers.get(join(name, "is_relu"))
            is_elman = network.recurrence.name == RNN.name
            if traits:
                network = traits.given_to(network)
            elif is_elman and is_relu:
                network = with_cell(network, RNN_RELU)
            notes = _check_neighbours(weights, group, of_rnns, network) if by_names_alone else ()
            network = replace(network, notes=(*network.notes, *notes))
            assumes_tanh = is_elman and is_relu is None and not traits
            rnn = DiscoveredRNN(name, network, dtype, assumes_tanh=assumes_tanh, keys=keys)
        except Unusable as reason:
            no_node = "it is no ONNX node, and going by the names of its weights " if weights.graph else ""
            rnn = DiscoveredRNN(name, refused=f"{no_node}{reason}")
        except InputError as error:
            rnn = DiscoveredRNN(name, refused=contents.cause_of(error))
        found.append(rnn)
    return found


def _read_rnn(weights: Contents, name: str, group: _Group) -> tuple[Network, tuple[str, ...], str]:
    """The network, the state dict's keys of its parameters, and the dtype in which those are kept."""
    if group.clash:
        raise Unusable(group.clash)
    slots = group.slots
    depth = 1 + max(layer for layer, _, _ in slots)
    check_sizes(layers=depth)
    directions = (False, True) if any(reverse for _, reverse, _ in slots) else (False,)
    given = {parameter for _, _, parameter in slots}
    has_bias = any(parameter.startswith("bias") for parameter in given)
    parameters = [*PARAMETERS[: 4 if has_bias else 2], *(given & {"weight_hr"})]
    rows = [[(n, reverse, each) for each in parameters] for n in range(depth) for reverse in directions]
    cell = _cell_by_shapes(weights, slots, rows, len(directions))
    layers = tuple(cell.layer(*(value_of(weights, slots[slot]) for slot in row)) for row in rows)
    make = partial(GraphNetwork, graph=weights.graph, modes=served_modes(cell)) if weights.graph else Network
    keys = tuple(_plain_key(slots[slot]) for row in rows for slot in row)
    dtype = weights.dtype(max(slots[rows[0][1]].values()))
    return make(layers, len(directions) == 2, name, notes=weights.notes), keys, dtype


def _plain_key(parts: Parts) -> str:
    """The key of a parameter, had it not been stored in parts."""
    suffix, key = next(iter(parts.items()))
    return unwrapped(key).removesuffix(suffix)


def _cell_by_shapes(
    weights: Contents, slots: dict[_Slot, Parts], wanted: list[list[_Slot]], directions: int
) -> Gates:
    """The cell that the shapes call for, if `slots` are just those `wanted` and all fit each other."""
    shapes = {slot: shape_of(weights, parts) for slot, parts in slots.items()}
    key = {slot: max(parts.values()) for slot, parts in slots.items()}
    all_wanted = [slot for row in wanted for slot in row]
    if missing := [slot for slot in all_wanted if slot not in slots]:
        names = (f"{parameter}_l{layer}{'_reverse' * reverse}" for layer, reverse, parameter in missing)
        raise Unusable(f"it lacks {listing(names)}")
    if extra := [key[slot] for slot in slots if slot not in all_wanted]:
        raise Unusable(f"it also has {listing(extra)}, so its equations are not torch's")
    w_ih, w_hh = wanted[0][:2]
    is_projected = wanted[0][-1][2] == "weight_hr"
    reads_hidden = wanted[0][-1] if is_projected else w_hh
    for slot in (w_ih, w_hh, reads_hidden):
        if len(shapes[slot]) != 2 or 0 in shapes[slot]:
            raise Unusable(f"{key[slot]} has shape {shapes[slot]}, which is not a matrix")
    (rows, output), input_size, hidden = shapes[w_hh], shapes[w_ih][1], shapes[reads_hidden][1]
    if is_projected and (rows != len(LSTM.gates) * hidden or output >= hidden):
        raise Unusable(
            f"{key[w_hh]} and {key[reads_hidden]} have the shapes {shapes[w_hh]} and {shapes[reads_hidden]}, "
            "but a projected LSTM's are [4H, P] and [P, H], with P below H"
        )
    if rows % hidden or rows // hidden not in CELL_BY_GATE_COUNT:
        raise Unusable(
            f"{key[w_hh]} has shape {shapes[w_hh]}, but a GRU's is [3H, H], an LSTM's [4H, H] "
            "and an Elman RNN's [H, H]"
        )
    check_sizes(input_size, hidden)
    for slot, actual in shapes.items():
        width = output * directions if slot[0] else input_size
        matrices = {"weight_ih": [rows, width], "weight_hh": [rows, output], "weight_hr": [output, hidden]}
        if actual != (expected := matrices.get(slot[2], [rows])):
            raise Unusable(f"{key[slot]} has shape {actual}, but its other weights call for {expected}")
    return CELL_BY_GATE_COUNT[rows // hidden]


def _check_neighbours(
    weights: Contents, group: _Group, of_rnns: Collection[str], network: Network
) -> tuple[str, ...]:
    """The notes on the other tensors in the RNN's scope. Raises `Unusable` if one could be part of it.

    `of_rnns` are the keys of every RNN in the file.
    """
    own = group.keys
    inside = {
        key: tensor
        for key, tensor in weights.tensors.items()
        if key.startswith(group.scope) and key not in own and key.rpartition(".")[2] not in _PROFILER_COUNTERS
        if tensor.numel() > 1 or is_continuous(tensor)
    }
    unexplained, heads = list(inside), []
    # With no module of its own, the RNN shares its place with whatever else was saved.
    shares_its_place = not group.scope.endswith((".", "/"))
    if inside and shares_its_place:
        optimizers = tuple({m[1] or "" for key in weights.others if (m := _OPTIMIZER.match(key))})
        layers, hidden = find_linears(Contents(weights.origin, inside)), network.recurrence.width
        # A layer that is as wide as the gates or the state could feed them.
        heads = [h for h in layers if h.name and h.inputs == network.output_size and h.outputs % hidden]
        of_heads = {key for head in heads for key in (*head.weight.values(), *head.bias.values())}

        def is_explained(key: str) -> bool:
            is_integer = not is_continuous(inside[key]) and inside[key].dtype != torch.bool
            of_optimizer = key.startswith(tuple(f"{optimizer}state." for optimizer in optimizers))
            of_head = key in of_heads or (bool(heads) and describes_noise(key))
            return is_integer or of_optimizer or of_head or key in of_rnns or has_a_role(key)

        unexplained = [key for key in inside if not is_explained(key)]
    apart = [
        key
        for key in unexplained
        if _lies_apart(key.removeprefix(group.scope), inside[key].shape, network, shares_its_place)
    ]
    if unexplained := [key for key in unexplained if key not in apart]:
        raise Unusable(
            f"it also has {listing(unexplained)}, so its equations may not be torch's. Audit its code with "
            "rnncheck.as_cell, or remove what takes no part in the recurrence"
        )
    notes = {"follow the RNN": [head.name for head in heads], "come before or after the RNN": apart}
    return tuple(
        f"{listing(names)} was taken to {place}, not to be part of it."
        for place, names in notes.items()
        if names
    )


def _lies_apart(name: str, shape: torch.Size, network: Network, shares_its_place: bool) -> bool:
    """Whether a tensor's name or shape shows that it feeds neither the RNN's gates nor its state."""
    recurrence = network.recurrence
    if len(shape) == 2 and _EMBEDDING.search(name):
        return True
    input_size, most_gates = recurrence.inputs[0].size, len(LSTM.gates)
    fits_the_state = [size % recurrence.width == 0 or size == recurrence.output.size for size in shape]
    # A tensor with as few values or rows as there are gates could hold a gain for each.
    if not any(fits_the_state):
        return input_size in shape or (shares_its_place and shape.numel() > most_gates)
    is_table = len(shape) == 2 and shape[1] in (input_size, network.output_size)
    return shares_its_place and is_table and shape[0] > most_gates and not fits_the_state[0]
