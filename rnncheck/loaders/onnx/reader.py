"""Opens an ONNX file, and finds its RNNs."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx
from onnx import TensorProto, external_data_helper, inliner, numpy_helper

from rnncheck import limits
from rnncheck.errors import InputError
from rnncheck.loaders.contents import Contents, DiscoveredRNN, Unusable, flatten, over_limit
from rnncheck.loaders.onnx import nodes, written_out
from rnncheck.loaders.onnx.capture import Graph
from rnncheck.loaders.onnx.network import GraphNetwork
from rnncheck.loaders.onnx.nodes import Scope, scopes_of, tensors_of
from rnncheck.loaders.onnx.states import carried_from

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
        for cell in written_out.find_cells(scope):
            applications[cell.parameters, cell.gates].append(cell)
        for (parameters, _), cells in applications.items():
            add(written_out.name_of(cells[0]), partial(written_out.read_cell, cells), scope, list(parameters))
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
