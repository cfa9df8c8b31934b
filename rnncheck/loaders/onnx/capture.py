"""An ONNX file's graph, which is run on an inputs file to record what reaches its RNNs."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, helper, numpy_helper

from rnncheck import limits
from rnncheck.errors import summary
from rnncheck.loaders.contents import Contents, flatten, listing, over_limit
from rnncheck.loaders.onnx.network import RNNS_OWN, GraphNetwork, Place, Site, open_session
from rnncheck.loaders.onnx.states import dims_of, fits, subgraphs_of

Arrays = dict[str, np.ndarray]

_CARRY = "carry"
"""The name of the entry in which a user pairs a graph's inputs with its outputs."""
_NAME_IT = f'For a state, name the output that is its next value, in an entry {_CARRY}="INPUT=OUTPUT, ...".'
_OR_ITS_OWN = f"Or give what the RNN itself is fed, as an array called {RNNS_OWN}."
_SAME_STATE = 1e-4
"""The tolerance within which two states are one. The user's may come from another runtime."""


def _dtype(value: ValueInfoProto) -> np.dtype:
    return helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)


def _array(contents: Contents, value: ValueInfoProto) -> np.ndarray:
    dtype = _dtype(value)
    if dtype.kind not in "biu":
        return contents.values(value.name).numpy().astype(dtype, copy=False)
    numbers = contents.whole_numbers(value.name)
    if numbers is None:
        raise contents.error(f"{value.name} must hold whole numbers, since the graph takes it as {dtype}.")
    return numbers.to(torch.int64).numpy().astype(dtype)


def _has_call_axis(array: np.ndarray, value: ValueInfoProto) -> bool:
    return value.type.tensor_type.HasField("shape") and array.ndim == len(dims_of(value)) + 1


def _named_pairs(graph: "Graph", contents: Contents) -> dict[str, str]:
    """The outputs that the user has named as inputs' next values. `INPUT=` says that one has none."""
    inputs, outputs = graph.inputs, {value.name: value for value in graph.model.graph.output}
    if _CARRY in contents.names() and _CARRY not in (*inputs, *contents.texts):
        raise contents.error(f"{_CARRY} must be one string. {_NAME_IT}")
    pairs = {}
    for pair in filter(str.strip, contents.texts.get(_CARRY, "").split(",")):
        name, equals, output = map(str.strip, pair.partition("="))
        if not equals or name not in inputs or (output and output not in outputs):
            raise contents.error(
                f"{_CARRY} has {pair.strip()!r}, which is not INPUT=OUTPUT. "
                f"The graph takes {listing(inputs)}, and gives {listing(outputs)}."
            )
        if output and not fits(outputs[output], inputs[name]):
            raise contents.error(f"{name} cannot be carried from {output}, which has another shape or dtype.")
        pairs[name] = output
    return pairs


def _zeros(declared: dict[str, ValueInfoProto], name: str, given: Arrays) -> np.ndarray:
    """A first state. A size that the graph leaves open is an input's of that name, or the batch."""
    sizes = {
        dim.dim_param: size
        for other, array in given.items()
        for dim, size in zip(dims_of(declared[other]), array.shape, strict=False)
        if dim.dim_param
    }
    batch = next((len(array) for array in given.values() if array.ndim), 1)
    shape = [dim.dim_value or sizes.get(dim.dim_param, batch) for dim in dims_of(declared[name])]
    return np.zeros(shape, _dtype(declared[name]))


def _calls(graph: "Graph", contents: Contents) -> tuple[Arrays, Arrays, dict[str, str]]:
    """The first call's inputs, those with an entry for each call, and the output that carries each state.

    An array with one axis more than the graph takes has an entry for each call. Others are used in all of
    them, unless an output is their next value.
    """
    declared = graph.inputs
    if unknown := [name for name in contents.names() if name not in (*declared, _CARRY)]:
        raise contents.error(
            f"the graph has no input called {listing(unknown)}. It takes {listing(graph.needed)}."
        )
    given = {name: _array(contents, value) for name, value in declared.items() if name in contents.names()}
    stacked = {name: array for name, array in given.items() if _has_call_axis(array, declared[name])}
    if empty := [name for name, array in stacked.items() if not len(array)]:
        raise contents.error(f"{listing(empty)} is empty.")
    each = {name: array for name, array in stacked.items() if len(array) > 1}
    if len({len(array) for array in each.values()}) > 1:
        counts = [f"{name} for {len(array)}" for name, array in each.items()]
        raise contents.error(f"the arrays are for different numbers of calls: {listing(counts)}.")
    pairs = graph.carried_from | _named_pairs(graph, contents)
    carried = {name: output for name, output in pairs.items() if output and name not in each}
    absent = [name for name in graph.needed if name not in given]
    if missing := [name for name in absent if name not in carried]:
        raise contents.error(f"the graph also takes {listing(missing)}. Add that. {_NAME_IT} {_OR_ITS_OWN}")
    first = given | {name: array[0, ...] for name, array in stacked.items()}
    return {name: _zeros(declared, name, first) for name in absent} | first, each, carried


def _run(graph: "Graph", contents: Contents, wanted: dict[str, tuple[Place, str]]) -> Iterator[Arrays]:
    """The `wanted` values in each call of the graph. Each is given by its place and its name there."""
    now, each, carried = _calls(graph, contents)
    model, outputs = deepcopy(graph.model), [*wanted, *carried.values()]
    for name, (place, value) in wanted.items():
        _expose(model.graph, place, value, name)
    try:
        session = open_session(model)
        for call in range(max(map(len, each.values()), default=1)):
            now |= {name: array[call, ...] for name, array in each.items()}
            results = dict(zip(outputs, session.run(outputs, now), strict=True))
            now |= {name: results[output] for name, output in carried.items()}
            yield results
    except Exception as error:  # ONNX Runtime's errors have no common type.
        shapes = listing(f"{name} {list(array.shape)}" for name, array in now.items())
        raise contents.error(
            f"ONNX Runtime cannot run the graph on {shapes} ({summary(error)}). Give each input in the shape "
            f"that the graph takes, or with a new first axis for the calls. {_OR_ITS_OWN}"
        ) from error


def _expose(graph: GraphProto, place: Place, value: str, name: str) -> None:
    """Make `value`, which lies in the subgraph at `place`, an fp32 output of `graph` called `name`.

    A loop adds an axis for its iterations. The branch that is not taken gives an empty array.
    """
    graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))
    if not place:
        graph.node.append(helper.make_node("Cast", [value], [name], to=TensorProto.FLOAT))
        return
    index, entered = place[0]
    node = graph.node[index]
    node.output.append(name)
    for attribute in node.attribute:
        if attribute.name in ("scan_output_axes", "scan_output_directions"):
            attribute.ints.append(0)
    for attribute_name, inner in subgraphs_of(node).items():
        inner_name = f"{name} in {attribute_name}"
        if attribute_name == entered:
            _expose(inner, place[1:], value, inner_name)
        else:
            empty = numpy_helper.from_array(np.zeros(0, np.float32))
            inner.node.append(helper.make_node("Constant", [], [inner_name], value=empty))
            inner.output.append(helper.make_tensor_value_info(inner_name, TensorProto.FLOAT, None))


def _output_name(site: Site, value: str) -> str:
    return f"{value} at {site.place}"


@dataclass(frozen=True)
class _Application:
    """One run of the RNN."""

    x: np.ndarray
    """[B, T, I]"""
    lengths: np.ndarray
    start: np.ndarray
    """[parts, directions, B, H]"""
    final: np.ndarray


def _applications(site: Site, results: Arrays) -> Iterator[_Application]:
    def stacked(value: str) -> np.ndarray:
        """[runs, steps or directions, B, features]"""
        array = results[_output_name(site, value)]
        if site.one_step:
            return array.reshape(-1, 1, *array.shape[-2:])
        array = array.reshape(-1, *array.shape[-3:])
        return array.swapaxes(1, 2) if site.batch_first else array

    if not results[_output_name(site, site.x)].size:
        return
    inputs, finals = stacked(site.x), np.stack([stacked(value) for value in site.final], 1)
    starts = np.zeros_like(finals)
    for part, value in enumerate(site.start):
        if value:
            starts[:, part] = stacked(value)
    runs, steps, batch = inputs.shape[:3]
    lengths = np.full((runs, batch), steps)
    if site.lengths:
        lengths = results[_output_name(site, site.lengths)].reshape(runs, batch).astype(int)
    yield from map(_Application, inputs.swapaxes(1, 2), lengths, starts, finals)


class _Joiner:
    """The RNN's runs as one batch: long sequences if they take up each other's state, or else rows."""

    def __init__(self, can_carry: bool) -> None:
        self.can_carry = can_carry
        self.inputs: list[np.ndarray] = []
        self.lengths: list[np.ndarray] = []
        self.starts: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        """The rows that do not go on from the run before, and the run's state, by run that has any."""
        self.is_stream, self.size = False, 0
        self.final = np.zeros(0)

    def add(self, run: _Application) -> None:
        batch = len(run.x)
        goes_on = np.zeros(batch, bool)
        if self.final.shape == run.start.shape and self.can_carry and run.start.any():
            goes_on = np.isclose(run.start, self.final, _SAME_STATE, _SAME_STATE).all((0, 1, 3))
        if not goes_on.all():
            self.starts[len(self.inputs)] = ~goes_on, run.start
        self.is_stream |= bool(goes_on.any())
        self.inputs.append(run.x)
        self.lengths.append(run.lengths)
        self.final, self.size = run.final, self.size + run.x.nbytes

    def as_rows(self, parts: list[str]) -> Arrays:
        steps = max(x.shape[1] for x in self.inputs)
        inputs = np.concatenate([np.pad(x, [(0, 0), (0, steps - x.shape[1]), (0, 0)]) for x in self.inputs])
        start = np.concatenate([start for _, start in self.starts.values()], 2)
        states = {f"{name}0": values for name, values in zip(parts, start, strict=True)}
        return {"inputs": inputs, "lengths": np.concatenate(self.lengths), **states}

    def as_stream(self, parts: list[str]) -> Arrays:
        inputs, first = np.concatenate(self.inputs, 1), self.starts[0][1]
        offsets = np.cumsum([0, *(x.shape[1] for x in self.inputs)])
        resets = np.zeros(inputs.shape[:2], bool)
        stored = np.zeros((len(parts), *resets.shape, 1, first.shape[-1]), np.float32)
        for run, (rows, start) in self.starts.items():
            if run:
                resets[:, offsets[run]] = rows
                stored[:, rows, offsets[run], 0] = start[:, 0, rows]
        arrays = {"inputs": inputs, "resets": resets}
        arrays |= {f"{name}0": values for name, values in zip(parts, first, strict=True)}
        if stored.any():
            arrays |= {f"stored_{name}": values for name, values in zip(parts, stored, strict=True)}
        return arrays

    def is_even(self) -> bool:
        """Whether every run has the same rows, and none of them is padded."""
        pairs = zip(self.inputs, self.lengths, strict=True)
        return all(len(x) == len(self.inputs[0]) and (lengths == x.shape[1]).all() for x, lengths in pairs)


class Graph:
    """An ONNX file, as its RNNs share it."""

    def __init__(self, path: Path, model: ModelProto) -> None:
        self.path, self.model = path, model
        self.inputs = {value.name: value for value in model.graph.input}
        stored = {tensor.name for tensor in model.graph.initializer}
        self.needed = {name: value for name, value in self.inputs.items() if name not in stored}
        """The inputs for which the file stores no default."""
        self.carried_from: dict[str, str] = {}
        """The output that is the next value of each input that is a state."""

    def described_inputs(self) -> list[dict[str, Any]]:
        return [
            {
                "name": name,
                "shape": [dim.dim_value or dim.dim_param or "?" for dim in dims_of(value)],
                "dtype": _dtype(value).name if value.type.tensor_type.elem_type else None,
                "carried_from": self.carried_from.get(name),
            }
            for name, value in self.needed.items()
        ]

    def applications(self, sites: tuple[Site, ...], contents: Contents) -> Iterator[_Application]:
        """Every run of the RNN at these sites, when the graph is run on `contents`."""
        wanted = {
            _output_name(site, value): (site.place, value)
            for site in sites
            for value in (site.x, site.lengths, *site.start, *site.final)
            if value
        }
        for results in _run(self, contents, wanted):
            for site in sites:
                yield from _applications(site, results)

    def inputs_of(self, rnn: GraphNetwork, contents: Contents) -> Contents:
        """The arrays of an inputs file for `rnn`, from running the graph on `contents`."""
        joiner = _Joiner(can_carry=not (rnn.bidirectional or rnn.backwards))
        for run in self.applications(rnn.sites, contents):
            joiner.add(run)
            if joiner.size > limits.FILE_BYTES:
                raise contents.error(f"{rnn.name} is fed too much data, {over_limit(joiner.size)}")
        if not joiner.inputs:
            raise contents.error(
                f"with these inputs, the graph does not take the branch that holds {rnn.name}."
            )
        if joiner.is_stream and not joiner.is_even():
            raise contents.error(
                f"{rnn.name} carries its state between calls with padding or with other rows."
            )
        parts = [part.name for part in rnn.recurrence.state]
        arrays = joiner.as_stream(parts) if joiner.is_stream else joiner.as_rows(parts)
        if arrays["inputs"].shape[1] == 1:
            raise contents.error(
                f"{rnn.name} never took a step from its own last state. Stack a stream's frames along a "
                f"new first axis. {_NAME_IT}"
            )
        return flatten(f"{contents.origin}, as it reaches {rnn.name}", arrays)
