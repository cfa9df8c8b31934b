"""A streaming graph's states: the output that is the next value of each input."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from onnx import GraphProto, NodeProto, TensorShapeProto, ValueInfoProto

from rnncheck.loaders.onnx.network import Site

_MOVES = {
    **dict.fromkeys(("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze"), slice(1)),
    **dict.fromkeys(("Transpose", "Slice", "Gather", "Split", "Expand", "Tile"), slice(1)),
    "Concat": slice(None),
    "ScatterND": slice(0, 3, 2),
}
"""The operators that only move values, each with the operands whose values those are."""
_MASKS = {"Mul": slice(None), "Where": slice(1, None)}
"""The operators with which a graph resets a state before the RNN gets it."""
_SIDE_WORDS = ("new", "next", "prev", "past", "present", "initial", "final", "in", "out", "input", "output")


def subgraphs_of(node: NodeProto) -> dict[str, GraphProto]:
    return {attribute.name: attribute.g for attribute in node.attribute if attribute.HasField("g")}


def dims_of(value: ValueInfoProto) -> Sequence[TensorShapeProto.Dimension]:
    return value.type.tensor_type.shape.dim


def _sources(graph: GraphProto, operators: dict[str, slice]) -> dict[str, list[str]]:
    """The values that each value is taken from, by one of `operators` or across the border of a subgraph."""
    sources: dict[str, list[str]] = defaultdict(list)
    for node in graph.node:
        for output in node.output:
            sources[output] += node.input[operators.get(node.op_type, slice(0))]
        for inner in subgraphs_of(node).values():
            results = inner.output[1:] if node.op_type == "Loop" else inner.output
            for output, result in zip(node.output, results, strict=False):
                sources[output].append(result.name)
            for parameter, argument in zip(inner.input, node.input, strict=False):
                sources[parameter.name].append(argument)
            for value, names in _sources(inner, operators).items():
                sources[value] += names
    return sources


def _ancestry(values: Iterable[str], sources: dict[str, list[str]]) -> set[str]:
    """These values, and all that they are taken from."""
    found, pending = set(), list(values)
    while pending:
        if (value := pending.pop()) and value not in found:
            found.add(value)
            pending += sources.get(value, ())
    return found


def _stem(name: str) -> str:
    """The part that both names of a state share, as `h0` and `hn` do, or `cache` and `cache_out`."""
    words = [word for word in re.split(r"[\W_]+", name.lower()) if word not in _SIDE_WORDS]
    stem = re.sub(r"[0n]$", "", "".join(words))
    return "" if stem.isdigit() else stem  # Exporters number inputs and outputs apart.


def fits(output: ValueInfoProto, value: ValueInfoProto) -> bool:
    """Whether `output` could be fed to the input `value`, as far as their dtypes and shapes are declared."""
    left, right = output.type.tensor_type, value.type.tensor_type
    if not (left.HasField("shape") and right.HasField("shape")):
        return left.elem_type == right.elem_type
    sizes = [(a.dim_value, b.dim_value) for a, b in zip(left.shape.dim, right.shape.dim, strict=False)]
    same_kind = left.elem_type == right.elem_type and len(left.shape.dim) == len(right.shape.dim)
    return same_kind and all(a == b or min(a, b) <= 0 for a, b in sizes)


def carried_from(
    graph: GraphProto, inputs: list[ValueInfoProto], rnns: list[tuple[Site, ...]]
) -> dict[str, str]:
    """The output that is the next value of each input that is a state. `rnns` has the sites of every RNN.

    An input that starts an RNN goes with the output that the same RNN ends in. Any other, such as a
    convolution's cache, goes with an output that shifts it along, or else with one of the same name.
    """
    moves, moves_and_masks = _sources(graph, _MOVES), _sources(graph, _MOVES | _MASKS)
    parts = [
        ([site.start[part] for site in sites], {site.final[part] for site in sites})
        for sites in rnns
        for part in range(len(sites[0].final))
    ]
    starters = [_ancestry(starts, moves_and_masks) for starts, _ in parts]
    ancestry = {output.name: _ancestry([output.name], moves) for output in graph.output}
    ended_in = {name: [bool(finals & values) for _, finals in parts] for name, values in ancestry.items()}

    of_rnns, others = {}, {}
    for value in inputs:
        started = [value.name in values for values in starters]
        outputs = [output.name for output in graph.output if fits(output, value)]
        namesakes = [name for name in outputs if _stem(name) == _stem(value.name) != ""]
        finals = [name for name in outputs if any(started) and ended_in[name] == started]
        shifted = [name for name in outputs if not any(started) and value.name in ancestry[name]]
        if finals:
            of_rnns[value.name] = next((name for name in finals if name in namesakes), finals[-1])
        elif len(candidates := shifted or namesakes) == 1 and not any(ended_in[candidates[0]]):
            others[value.name] = candidates[0]
    # Some input must bring new data, whatever it is called: `audio_in` is not carried from `audio_out`.
    return of_rnns if len(of_rnns | others) == len(inputs) else of_rnns | others
