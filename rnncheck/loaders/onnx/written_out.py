"""An LSTM cell that is written out in products and gates, as torch exports `nn.LSTMCell`.

It is recognised by its equations, going back from `h = sigmoid(o) * tanh(c)`.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from onnx import NodeProto
from torch import Tensor

from rnncheck.cells.gated import LSTM
from rnncheck.formats.rounding import Integers
from rnncheck.loaders.contents import DiscoveredRNN, Unusable, checked_layer
from rnncheck.loaders.onnx.network import GraphNetwork, Site
from rnncheck.loaders.onnx.nodes import Scope, attributes_of, integers_of, served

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
    gates: tuple[int, ...]
    """The places, among the split's outputs, of the input, forget, cell and output gates."""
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
                    gates = tuple(map(list(split.output).index, (i, f, g, o)))
                    yield WrittenOut(scope, split, gates, (products[0], products[1]), old_c, (h, c))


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
    def in_torchs_order(rows: Tensor) -> Tensor:
        return rows if len(rows) == 1 else torch.cat([rows.tensor_split(4)[gate] for gate in cell.gates])

    scope, integers = cell.scope, None
    stored = scope.constant(product.weight, "weight")
    weight = in_torchs_order(stored.values.t() if product.transposed else stored.values)
    if product.scale:
        scale, zero_point = (
            scope.constant(name, "scale").values for name in (product.scale, product.zero_point)
        )
        found = integers_of(stored, scale, zero_point)
        integers = Integers(*map(in_torchs_order, (found.values, found.scale, found.zero_point)))
        weight = integers.real()
    bias = scope.constant(product.bias, "bias").values.flatten() if product.bias else torch.zeros(len(weight))
    match = _TORCH_NAME.match(product.weight)
    return _Side(weight, in_torchs_order(bias), stored.dtype, integers, match and match["side"])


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
    return served(
        cell.scope, network, LSTM, sides[hh].dtype, [side.integers for side in sides if side.integers]
    )
