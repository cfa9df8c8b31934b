"""A model's graphs, and their LSTM, GRU and RNN nodes."""

import math
from collections import ChainMap, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper
from torch import Tensor

from rnncheck.cells.gated import (
    GRU,
    OPERATORS,
    QUANTISED_LSTM,
    RNN_RELU,
    RUNTIME_DOMAIN,
    Gates,
    Operator,
    from_gru,
)
from rnncheck.errors import summary
from rnncheck.formats.rounding import Integers, StoredInt8
from rnncheck.loaders.contents import ALREADY_INT8, DiscoveredRNN, Unusable, check_sizes, checked_layer
from rnncheck.loaders.onnx.capture import Graph
from rnncheck.loaders.onnx.network import GraphNetwork, Place, Site, open_session, served_modes
from rnncheck.loaders.onnx.states import subgraphs_of

_FIRST_IR_WITHOUT_INITIALIZER_INPUTS = 4
_OPERANDS = (
    *("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P"),
    *("W_scale", "W_zero_point", "R_scale", "R_zero_point"),
)
_DIRECTIONS = {b"forward": 1, b"reverse": 1, b"bidirectional": 2}
_SATURATED = 1000
"""An argument past which the sigmoid and tanh are constant, even in float64."""
_BACKWARDS = "The RNN runs from the last step to the first, so its steps are counted from the end."
_OWN_START = (
    "The initial state in the file is not zero, and is used only if --inputs holds the graph's inputs."
)


def attributes_of(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def tensors_of(nodes: Sequence[NodeProto]) -> list[TensorProto]:
    return [attribute.t for node in nodes for attribute in node.attribute if attribute.HasField("t")]


@dataclass(frozen=True)
class Constant:
    """A value of the graph in fp32, and the dtype of the largest stored tensor that it is made from."""

    values: Tensor
    dtype: str


class Scope:
    """A graph, which also sees the values of those around it."""

    def __init__(self, file: Graph, graph: GraphProto, place: Place, outer: "Scope | None") -> None:
        self.file, self.graph, self.place = file, graph, place
        self.stored: ChainMap[str, TensorProto] = outer.stored.new_child() if outer else ChainMap()
        self.makers: ChainMap[str, NodeProto] = outer.makers.new_child() if outer else ChainMap()
        self.fixed: set[str] = set(outer.fixed) if outer else {""}
        self.stored.update({tensor.name: tensor for tensor in graph.initializer})
        self.fixed -= {value.name for value in graph.input}
        self.fixed |= {tensor.name for tensor in graph.initializer}
        for node in graph.node:
            self.makers.update(dict.fromkeys(filter(None, node.output), node))
            is_pure = not (subgraphs_of(node) or node.op_type.startswith("Random"))
            if is_pure and self.fixed.issuperset(node.input):
                self.fixed.update(node.output)

    def and_inner(self) -> Iterator["Scope"]:
        yield self
        for index, node in enumerate(self.graph.node):
            for name, graph in subgraphs_of(node).items():
                yield from Scope(self.file, graph, (*self.place, (index, name)), self).and_inner()

    def maker(self, value: str, operator: str) -> NodeProto | None:
        """The node that gives `value`, if it is an `operator`."""
        node = self.makers.get(value)
        return node if node is not None and node.op_type == operator else None

    def origins(self, value: str) -> tuple[list[NodeProto], list[TensorProto]]:
        """The nodes, in the order in which they run, and the initializers that a fixed value comes from."""
        nodes: dict[str, NodeProto] = {}
        tensors: dict[str, TensorProto] = {}

        def visit(name: str) -> None:
            if name in self.stored:
                tensors[name] = self.stored[name]
            elif name and (node := self.makers[name]).output[0] not in nodes:
                for operand in node.input:
                    visit(operand)
                nodes[node.output[0]] = node

        if value in self.fixed:
            visit(value)
        return list(nodes.values()), list(tensors.values())

    def constant(self, value: str, what: str) -> Constant:
        if not value or value not in self.fixed:
            raise Unusable(f"its {what} is not stored in the file, but given or computed when the graph runs")
        nodes, tensors = self.origins(value)
        largest = max([*tensors, *tensors_of(nodes)], key=lambda tensor: np.prod(tensor.dims), default=None)
        dtype = helper.tensor_dtype_to_np_dtype(TensorProto.FLOAT if largest is None else largest.data_type)
        values = self._computed(value, nodes, tensors, what) if nodes else numpy_helper.to_array(tensors[0])
        with np.errstate(over="ignore"):
            return Constant(torch.from_numpy(values.astype(np.float32)), dtype.name)

    def _computed(
        self, value: str, nodes: list[NodeProto], tensors: list[TensorProto], what: str
    ) -> np.ndarray:
        """A fixed value that nodes compute: exporters slice, transpose, cast and dequantise weights so."""
        result = helper.make_tensor_value_info(f"{value} in fp32", TensorProto.FLOAT, None)
        cast = helper.make_node("Cast", [value], [result.name], to=TensorProto.FLOAT)
        part = helper.make_model(
            helper.make_graph([*nodes, cast], "constant", [], [result], tensors),
            opset_imports=self.file.model.opset_import,
            ir_version=max(self.file.model.ir_version, _FIRST_IR_WITHOUT_INITIALIZER_INPUTS),
        )
        try:
            return open_session(part).run(None, {})[0]
        except Exception as error:  # ONNX Runtime's errors have no common type.
            raise Unusable(f"ONNX Runtime cannot compute its {what} ({summary(error)})") from error


def scopes_of(file: Graph) -> list[Scope]:
    return list(Scope(file, file.model.graph, (), None).and_inner())


def is_recurrent(node: NodeProto) -> bool:
    if node.domain == RUNTIME_DOMAIN:
        return node.op_type == QUANTISED_LSTM
    return node.domain in ("", "ai.onnx") and any(node.op_type == each.name for each in OPERATORS.values())


def _operator(node: NodeProto, attributes: dict[str, Any], directions: int) -> Operator:
    kind = "LSTM" if node.op_type == QUANTISED_LSTM else node.op_type
    candidates = [operator for operator in OPERATORS.values() if operator.name == kind]
    given = [name.decode(errors="replace") for name in attributes.get("activations", ())]
    if not given:
        return candidates[0]
    for operator in candidates:
        wanted = [name.lower() for name in operator.activations * directions]
        # An RNN's default lists two, and exporters write that out for one direction too.
        if [name.lower() for name in given[: len(wanted)]] == wanted:
            return operator
    known = " or ".join(", ".join(operator.activations) for operator in candidates)
    raise Unusable(f"its activations are {', '.join(given)}, and only {known} are modelled")


def _refuse_other_equations(scope: Scope, cell: Gates, attributes: dict[str, Any], peepholes: str) -> None:
    harmless_clip = torch.finfo(torch.float32).max if cell is RNN_RELU else _SATURATED
    if not attributes.get("clip", math.inf) >= harmless_clip:
        raise Unusable(f"it clips its gates' inputs (clip={attributes['clip']:g}), which is not modelled")
    if attributes.get("input_forget"):
        raise Unusable("it couples its input and forget gates (input_forget=1), which is not modelled")
    if peepholes and (peepholes not in scope.fixed or scope.constant(peepholes, "P").values.any()):
        raise Unusable("it has peepholes (the input P), which are not modelled")


def integers_of(matrix: Constant, scale: Constant, zero_point: Constant, operator: Operator) -> Integers:
    """The integers of a matrix that ONNX Runtime keeps transposed, signed or not, in `operator`'s order."""
    if matrix.values.ndim != 2 or scale.values.numel() not in (1, matrix.values.shape[1]):
        raise Unusable("its int8 weights and their scales do not fit each other")
    offset = 128 if matrix.dtype == "uint8" else 0
    scales, zero_points = torch.broadcast_tensors(scale.values.flatten(), zero_point.values.flatten())
    parts = (matrix.values.T - offset).to(torch.int8), scales, (zero_points - offset).to(torch.int8)
    return Integers(*map(operator.from_onnx, parts))


def _site(scope: Scope, node: NodeProto, operands: dict[str, str], parts: int, batch_first: bool) -> Site:
    """The node's site. Its final state gets a name, if the graph had no use for it."""
    node.output.extend([""] * (1 + parts - len(node.output)))
    for index in range(1, 1 + parts):
        node.output[index] = node.output[index] or f"final state {index} of {'+'.join(node.output)}"
    start = (operands["initial_h"], operands["initial_c"])[:parts]
    final = tuple(node.output[1:])
    return Site(scope.place, operands["X"], start, final, operands["sequence_lens"], batch_first=batch_first)


def _weights(
    scope: Scope, operands: dict[str, str], operator: Operator, directions: int, is_quantised: bool
) -> tuple[list[list[Tensor]], str, list[Integers]]:
    """A node's parameters in torch's order, each by direction; their dtype; and any int8 matrices."""

    def by_direction(name: str) -> list[Constant]:
        whole = scope.constant(operands[name], name)
        if whole.values.shape[:1] != (directions,):
            raise Unusable(f"its {name} has shape {list(whole.values.shape)}, for {directions} direction(s)")
        return [Constant(values, whole.dtype) for values in whole.values]

    weights, integers = [], []
    for name in ("W", "R"):
        matrices = by_direction(name)
        if is_quantised:
            parts = zip(
                matrices, by_direction(f"{name}_scale"), by_direction(f"{name}_zero_point"), strict=True
            )
            stored = [integers_of(*each, operator) for each in parts]
            weights.append([each.real() for each in stored])
            integers += stored
        else:
            weights.append([operator.from_onnx(matrix.values) for matrix in matrices])
    if operands["B"]:
        halves = [bias.values.flatten().tensor_split(2) for bias in by_direction("B")]
        weights += [[operator.from_onnx(half[side]) for half in halves] for side in range(2)]
    return weights, "int8" if is_quantised else matrices[0].dtype, integers


def read_node(scope: Scope, node: NodeProto, name: str) -> DiscoveredRNN:
    """The RNN of an LSTM, GRU or RNN node."""
    attributes, operands = attributes_of(node), defaultdict(str, zip(_OPERANDS, node.input, strict=False))
    direction = attributes.get("direction", b"forward")
    if direction not in _DIRECTIONS:
        raise Unusable(f"its direction is {direction!r}, which ONNX does not define")
    count = _DIRECTIONS[direction]
    operator = _operator(node, attributes, count)
    _refuse_other_equations(scope, operator.cell, attributes, operands["P"])
    check_sizes(hidden=attributes.get("hidden_size", 0))

    weights, dtype, integers = _weights(scope, operands, operator, count, node.op_type == QUANTISED_LSTM)
    layers = tuple(checked_layer(operator.cell, own) for own in zip(*weights, strict=True))
    if (hidden := layers[0].recurrence.output.size) != attributes.get("hidden_size", hidden):
        raise Unusable(f"its hidden_size is {attributes['hidden_size']}, but its weights are for {hidden}")
    if operator.cell is GRU and not attributes.get("linear_before_reset"):
        layers = tuple(map(from_gru, layers))

    site = _site(scope, node, operands, len(operator.cell.state_names), bool(attributes.get("layout")))
    own_start = any(
        v and v in scope.fixed and scope.constant(v, "initial state").values.any() for v in site.start
    )
    backwards, in_float64 = direction == b"reverse", dtype == "float64" and operands["R"] in scope.stored
    notes = (_BACKWARDS,) * backwards + (_OWN_START,) * own_start
    network = GraphNetwork(
        layers, count == 2, name, notes=notes, in_float64=in_float64, sites=(site,), backwards=backwards
    )
    return served(scope, network, operator.cell, dtype, integers)


def served(
    scope: Scope, network: GraphNetwork, cell: Gates, dtype: str, integers: Sequence[Integers]
) -> DiscoveredRNN:
    """The RNN, with the modes that ONNX Runtime has for it, and any int8 weights as the file stores them."""
    network = replace(
        network,
        notes=(ALREADY_INT8,) * dtype.endswith("int8") + network.notes,
        graph=scope.file,
        modes=("int8",) if integers else served_modes(cell),
        stored_int8=StoredInt8(tuple(integers)),
    )
    return DiscoveredRNN(network.name, network, dtype)
