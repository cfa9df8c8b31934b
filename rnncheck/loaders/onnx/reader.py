"""Opening an ONNX file and finding its RNNs, also those that are written out in products and gates."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import onnx
import torch
from onnx import NodeProto, TensorProto, external_data_helper, inliner, numpy_helper
from torch import Tensor

from rnncheck import limits
from rnncheck.cells.gated import LSTM, OPERATORS, Operator
from rnncheck.errors import InputError
from rnncheck.formats.rounding import Integers
from rnncheck.loaders.contents import Contents, DiscoveredRNN, Unusable, checked_layer, flatten, over_limit
from rnncheck.loaders.onnx import nodes
from rnncheck.loaders.onnx.capture import Graph
from rnncheck.loaders.onnx.network import GraphNetwork, Site
from rnncheck.loaders.onnx.nodes import Scope, attributes_of, integers_of, scopes_of, served, tensors_of
from rnncheck.loaders.onnx.states import carried_from

# An LSTM cell that is written out in products and gates, as torch exports `nn.LSTMCell`.
#
# It is recognised by its equations, going back from `h = sigmoid(o) * tanh(c)`.


_TORCH_NAME = re.compile(r"(?P<module>.*?)\.?weight_(?P<side>ih|hh)")


@dataclass(frozen=True)
class _Product:
    """data·weight + bias, by the names of the graph's values."""

    data: str
    weight: str
    bias: str = ""
    transposed: bool = True
    """Whether the weight is [inputs, gates]."""
    scale: str = ""
    zero_point: str = ""


@dataclass(frozen=True)
class WrittenOut:
    """One application of such a cell."""

    scope: Scope
    split: NodeProto
    operator: Operator
    """ONNX's LSTM, with its gates in the order of the split's outputs."""
    products: tuple[_Product, _Product]
    old_c: str
    final: tuple[str, str]

    @property
    def parameters(self) -> tuple[str, ...]:
        return tuple(
            name for each in self.products for name in (each.weight, each.bias, each.scale, each.zero_point)
        )


def _operands(scope: Scope, value: str, operator: str) -> list[tuple[str, str]]:
    """The two operands in either order, or nothing if another operator gives `value`."""
    node = scope.maker(value, operator)
    return [] if node is None else [(node.input[0], node.input[1]), (node.input[1], node.input[0])]


def _argument(scope: Scope, value: str, function: str) -> str:
    node = scope.maker(value, function)
    return "" if node is None else node.input[0]


def _int8_product(scope: Scope, value: str) -> Iterator[_Product]:
    """The product that ONNX Runtime's `quantize_dynamic` makes of a MatMul."""
    for sums, scales in _operands(scope, value, "Mul"):
        product = scope.maker(_argument(scope, sums, "Cast"), "MatMulInteger")
        quantise = product and scope.maker(product.input[0], "DynamicQuantizeLinear")
        for data_scale, scale in _operands(scope, scales, "Mul"):
            if product and quantise and len(product.input) == 4 and data_scale == quantise.output[1]:
                yield _Product(quantise.input[0], product.input[1], scale=scale, zero_point=product.input[3])


def _product(scope: Scope, value: str) -> _Product | None:
    if node := scope.maker(value, "Gemm"):
        options = attributes_of(node)
        if options.get("transA") or (options.get("alpha", 1), options.get("beta", 1)) != (1, 1):
            return None
        return _Product(node.input[0], node.input[1], "".join(node.input[2:]), not options.get("transB"))
    if node := scope.maker(value, "MatMul"):
        return _Product(node.input[0], node.input[1])
    for unbiased, bias in _operands(scope, value, "Add"):
        if bias in scope.fixed and (product := _product(scope, unbiased)) and not product.bias:
            return replace(product, bias=bias)
    return next(_int8_product(scope, value), None)


def _cell_updates(scope: Scope, c: str) -> Iterator[tuple[str, str, str, str]]:
    """Each reading of `c` as sigmoid(f) * old_c + sigmoid(i) * tanh(g), as (i, f, g, old_c)."""
    for kept, written in _operands(scope, c, "Add"):
        for forget, old_c in _operands(scope, kept, "Mul"):
            for write, new in _operands(scope, written, "Mul"):
                i, f = (_argument(scope, gate, "Sigmoid") for gate in (write, forget))
                yield i, f, _argument(scope, new, "Tanh"), old_c


def find_cells(scope: Scope) -> Iterator[WrittenOut]:
    for h in (value for node in scope.graph.node for value in node.output):
        for read, squashed in _operands(scope, h, "Mul"):
            o, c = _argument(scope, read, "Sigmoid"), _argument(scope, squashed, "Tanh")
            if (split := scope.maker(o, "Split")) is None or attributes_of(split).get("axis") not in (1, -1):
                continue
            products = [_product(scope, term) for term, _ in _operands(scope, split.input[0], "Add")]
            for i, f, g, old_c in _cell_updates(scope, c):
                if sorted((i, f, g, o)) == sorted(split.output) and products and products[0] and products[1]:
                    gate_of = dict(zip((i, f, g, o), LSTM.gates, strict=True))
                    operator = replace(OPERATORS[LSTM], gates=tuple(gate_of[value] for value in split.output))
                    yield WrittenOut(scope, split, operator, (products[0], products[1]), old_c, (h, c))


def name_of(cell: WrittenOut) -> str:
    """The name of the cell's module in torch, if the weights have kept that."""
    match = _TORCH_NAME.match(cell.products[0].weight)
    return (match and match["module"]) or cell.split.name or cell.final[0]


@dataclass(frozen=True)
class _Side:
    """The values of one of the two products, with the gates in torch's order."""

    weight: Tensor
    bias: Tensor
    dtype: str
    integers: Integers | None
    named: str | None
    """`ih` or `hh`, if the weight's name says so."""


def _side(cell: WrittenOut, product: _Product) -> _Side:
    scope, operator, integers = cell.scope, cell.operator, None
    stored = scope.constant(product.weight, "weight")
    weight = operator.from_onnx(stored.values.t() if product.transposed else stored.values)
    if product.scale:
        scale, zero_point = (scope.constant(name, "scale") for name in (product.scale, product.zero_point))
        integers = integers_of(stored, scale, zero_point, operator)
        weight = integers.real()
    bias = scope.constant(product.bias, "bias").values.flatten() if product.bias else torch.zeros(len(weight))
    match = _TORCH_NAME.match(product.weight)
    return _Side(weight, operator.from_onnx(bias), stored.dtype, integers, match and match["side"])


def read_cell(applications: list[WrittenOut], name: str) -> DiscoveredRNN:
    """The RNN that the graph applies at all these places, with the same weights."""
    cell = applications[0]
    sides = [_side(cell, product) for product in cell.products]
    could_be_hh = [len(side.weight) == 4 * side.weight.shape[-1] and side.named != "ih" for side in sides]
    if all(could_be_hh):
        could_be_hh = [side.named == "hh" for side in sides]
    if sum(could_be_hh) != 1:
        raise Unusable(
            "it is written out as two products, and no name or shape tells which is the recurrent one"
        )
    hh = could_be_hh.index(True)
    ih = 1 - hh
    layer = checked_layer(LSTM, [sides[ih].weight, sides[hh].weight, sides[ih].bias, sides[hh].bias])

    def site(each: WrittenOut) -> Site:
        start = (each.products[hh].data, each.old_c)
        return Site(each.scope.place, each.products[ih].data, start, each.final, one_step=True)

    network = GraphNetwork((layer,), name=name, sites=tuple(map(site, applications)))
    integers = [side.integers for side in sides if side.integers]
    return served(cell.scope, network, LSTM, sides[hh].dtype, integers)


_BY_NAMES = (
    "The RNN is no ONNX node, and was found by the names of its weights. Its equations were not checked, "
    "and are taken to be torch's."
)


def _load_external_data(origin: str, path: Path, tensors: list[TensorProto]) -> None:
    folder, size = path.parent.resolve(), path.stat().st_size
    for tensor in tensors:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        file = (folder / location).resolve()
        if not file.is_relative_to(folder):
            raise InputError(
                f"{origin}: its external data, {location}, lies outside the model's folder, and is not read. "
                "Save the model with its data beside it."
            )
        if not file.is_file():
            raise InputError(f"{origin}: its external data, {location}, is missing. Put it beside the model.")
        size += int(entries.get("length") or file.stat().st_size - int(entries.get("offset") or 0))
    if size > limits.FILE_BYTES:
        raise InputError(f"{origin}: too large a model with its external data, {over_limit(size)}")
    for tensor in tensors:
        external_data_helper.load_external_data_for_tensor(tensor, str(folder))
        tensor.data_location = TensorProto.DEFAULT
        del tensor.external_data[:]


def _parsed(path: Path) -> Graph:
    model = onnx.load_model_from_string(path.read_bytes())
    # The operator sets come last in the file, and a cut between two fields would otherwise go unnoticed.
    if not (model.HasField("graph") and model.opset_import):
        raise EOFError("an ONNX model has a graph and names its operator sets")
    return Graph(path.absolute(), inliner.inline_local_functions(model) if model.functions else model)


def _external_tensors(scopes: list[Scope]) -> list[TensorProto]:
    tensors = [
        tensor for each in scopes for tensor in (*each.graph.initializer, *tensors_of(each.graph.node))
    ]
    return list(filter(external_data_helper.uses_external_data, tensors))


def external_files(path: Path) -> set[Path]:
    """The files that hold a model's external data."""
    entries = (
        entry for tensor in _external_tensors(scopes_of(_parsed(path))) for entry in tensor.external_data
    )
    return {path.parent / entry.value for entry in entries if entry.key == "location"}


def _find(scopes: list[Scope]) -> tuple[list[DiscoveredRNN], set[str]]:
    """The RNNs, and the initializers that they are made from."""
    found: dict[str, DiscoveredRNN] = {}
    used: set[str] = set()

    def add(wanted: str, read: Callable[[str], DiscoveredRNN], scope: Scope, parameters: list[str]) -> None:
        name, number = wanted, 1
        while name in found:
            number += 1
            name = f"{wanted}#{number}"
        try:
            found[name] = read(name)
        except Unusable as reason:
            found[name] = DiscoveredRNN(name, refused=str(reason))
        used.update(tensor.name for value in parameters for tensor in scope.origins(value)[1])

    for scope in scopes:
        for node in filter(nodes.is_recurrent, scope.graph.node):
            add(node.name or node.op_type, partial(nodes.read_node, scope, node), scope, node.input[1:])
        applications = defaultdict(list)
        for cell in find_cells(scope):
            applications[cell.parameters, cell.operator].append(cell)
        for (parameters, _), cells in applications.items():
            add(name_of(cells[0]), partial(read_cell, cells), scope, list(parameters))
    return list(found.values()), used


def read_onnx(origin: str, path: Path) -> Contents:
    scopes = scopes_of(graph := _parsed(path))
    _load_external_data(origin, path, _external_tensors(scopes))
    rnns, used = _find(scopes)
    sites = [rnn.network.sites for rnn in rnns if isinstance(rnn.network, GraphNetwork)]
    graph.carried_from = carried_from(graph.model.graph, list(graph.needed.values()), sites)
    rest = {
        tensor.name: numpy_helper.to_array(tensor)
        for scope in scopes
        for tensor in scope.graph.initializer
        if tensor.name not in used
    }
    return replace(flatten(origin, rest), declared=tuple(rnns), notes=(_BY_NAMES,), graph=graph)
