"""What a file or an object holds, as one flat mapping from dotted names to tensors."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rnncheck import limits
from rnncheck.cells.gated import GRU, LSTM, PARAMETERS, RNN, Gates
from rnncheck.cells.inputs import is_continuous
from rnncheck.cells.network import Network
from rnncheck.cells.protocol import Layer
from rnncheck.errors import InputError, unknown_name

TOP_LEVEL = "(top level)"
ALREADY_INT8 = (
    "The weights are stored in int8, and the reference takes them as they are. What they lost when they "
    "were quantised is not measured: audit the float model for that."
)
IRREGULAR_LIST = "list with text, nulls or uneven rows"
CELL_BY_GATE_COUNT = {len(cell.gates): cell for cell in (GRU, LSTM, RNN)}
_MAX_ENTRIES = 5_000_000
"""The most entries in a source. Each counts once for every level of its nesting."""
_MAX_LISTED = 12
_MAX_AXES = 8


class Unusable(Exception):
    """The reason why a layer cannot be used, in words that follow its name."""


@dataclass(frozen=True)
class DiscoveredRNN:
    """An RNN in a source: its network, or the reason why it is refused."""

    name: str
    network: Network | None = None
    dtype: str | None = None
    """The dtype in which the source keeps its weights."""
    refused: str | None = None
    assumes_tanh: bool = False
    """Whether it is an Elman RNN whose nonlinearity the source does not give."""
    keys: tuple[str, ...] = ()
    """The state dict's keys of its parameters, if it was found by their names."""


@dataclass(frozen=True)
class Contents:
    """The entries of a source, by dotted name."""

    origin: str
    """The source as messages name it: a path, or words such as "the model"."""
    tensors: dict[str, Tensor] = field(default_factory=dict)
    others: dict[str, str] = field(default_factory=dict)
    """The type of each entry that is not an array of numbers."""
    integers: dict[str, int | list[int]] = field(default_factory=dict)
    """The values of those entries that are Python's integers, or lists of them."""
    texts: dict[str, str] = field(default_factory=dict)
    """The values of those that are strings."""
    declared: tuple[DiscoveredRNN, ...] = ()
    """The RNNs that the format itself marks as such, as ONNX does. Their weights are not in `tensors`."""
    notes: tuple[str, ...] = ()
    """The notes for every RNN that is found among the tensors."""
    graph: Any = None
    """The `Graph` of an ONNX file."""

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.origin}: {cause}")

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """A block whose errors, such as what a cell says of its arrays, get this source's name."""
        try:
            yield
        except InputError as error:
            raise self.error(str(error)) from None

    def cause_of(self, error: InputError) -> str:
        """The words of one of this source's errors, without its name."""
        return str(error).removeprefix(f"{self.origin}: ").removesuffix(".")

    def overview(self) -> str:
        others = (f"{label(name)} ({kind})" for name, kind in self.others.items())
        return f"It holds: {listing([*self.tensors, *others])}."

    def names(self) -> list[str]:
        """The names of all entries that are not None."""
        return [*self.tensors, *(key for key, kind in self.others.items() if kind != "NoneType")]

    def dtype(self, name: str) -> str:
        return str(self.tensors[name].dtype).removeprefix("torch.")

    def values(self, name: str, dtype: torch.dtype = torch.float32) -> Tensor:
        """An entry as a finite copy on the CPU. Only a floating-point or complex `dtype` may round it."""
        if name not in self.tensors:
            raise self.error(f"{label(name)} is of type {self.others[name]}, not an array of numbers.")
        tensor = self.tensors[name]
        if tensor.is_meta:
            raise self.error(f"{label(name)} is on the meta device and has no values.")
        if (tensor.is_complex() and not dtype.is_complex) or tensor.is_quantized or tensor.is_nested:
            raise self.error(f"{label(name)} is not a plain array of real numbers ({tensor.dtype}).")
        # A view with zero strides takes a few bytes in the file, whatever its shape.
        if (size := dtype.itemsize * tensor.numel()) > limits.FILE_BYTES:
            raise self.error(f"{label(name)} has shape {shape(tensor)}, {over_limit(size)}")
        with torch.inference_mode(False):
            dense = tensor.detach().to_dense()
            copy = dense.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
        if not (is_continuous(copy) or torch.equal(copy.double(), dense.cpu().double())):
            raise self.error(f"{label(name)} must hold values that {dtype} has, since the cell takes those.")
        finite = copy.isfinite()
        if not finite.all():
            first = np.unravel_index(int(finite.flatten().byte().argmin()), copy.shape)
            raise self.error(
                f"{label(name)} holds NaN, infinity or a value beyond fp32's range, "
                f"first at index {[int(i) for i in first]}."
            )
        return copy

    def whole_numbers(self, name: str) -> Tensor | None:
        """An entry as int64, or None if it holds anything but whole numbers."""
        with suppress(ValueError, RuntimeError):
            if name in self.integers:
                return torch.tensor(self.integers[name])
            return self.values(name, torch.int64)
        return None

    def choose(self, kind: str, names: Iterable[str], wanted: str) -> str:
        """The name that is `wanted`, or else the only one that contains it."""
        known = {label(name): name for name in names}
        part = wanted.strip()
        if label(part) in known:
            return known[label(part)]
        whole_words = re.compile(rf"(^|[./]){re.escape(part)}($|[./])", re.IGNORECASE)
        matches = [name for name in known if whole_words.search(name)]
        matches = matches or [name for name in known if part.lower() in name.lower()]
        if not matches:
            raise self.error(str(unknown_name(kind, wanted, known)))
        if len(matches) > 1:
            raise self.error(f"{wanted!r} matches more than one {kind}: {listing(matches)}. Name one.")
        return known[matches[0]]


def label(name: str) -> str:
    return name or TOP_LEVEL


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def shape(tensor: Tensor) -> list[int]:
    return list(tensor.shape)


def listing(names: Iterable[str]) -> str:
    shown = [label(name) for name in names]
    more = f" and {len(shown) - _MAX_LISTED} more" if len(shown) > _MAX_LISTED else ""
    return ", ".join(shown[:_MAX_LISTED]) + more


def over_limit(size: int) -> str:
    return f"which is {size:,} bytes; the limit is {limits.FILE_BYTES:,}."


def flatten(origin: str, tree: object, lists_are_arrays: bool = False) -> Contents:
    """The leaves of nested mappings and lists, each named by its path.

    In a source with no arrays, such as JSON, the lists of numbers are its arrays.
    """
    contents = Contents(origin)
    pending: list[tuple[str, object, tuple[object, ...]]] = [("", tree, ())]
    entries = 0
    while pending:
        name, node, above = pending.pop()
        if any(node is ancestor for ancestor in above):
            continue
        if lists_are_arrays and isinstance(node, list | tuple) and (node := _as_array(node)) is None:
            contents.others[name] = IRREGULAR_LIST
        elif children := _children(node):
            entries += len(children) * (1 + len(above))
            if entries > _MAX_ENTRIES:
                raise contents.error("it holds too many entries. Save the arrays that are needed alone.")
            path = (*above, node)
            pending += [(join(name, str(key)), child, path) for key, child in reversed(children)]
        elif (tensor := _tensor(node)) is None:
            contents.others[name] = _kind(node)
            if isinstance(node, str):
                contents.texts[name] = node
            elif isinstance(node, np.ndarray) and node.dtype.kind == "U" and node.size == 1:
                contents.texts[name] = node.item()
            elif isinstance(node, int):
                contents.integers[name] = node
            elif isinstance(node, list | tuple) and all(isinstance(item, int) for item in node):
                contents.integers[name] = list(node)
        elif contents.tensors.setdefault(name, tensor) is not tensor:
            raise contents.error(f"two entries are both called {name}.")
    return contents if contents.tensors or lists_are_arrays else flatten(origin, tree, lists_are_arrays=True)


def _as_array(items: Sequence[object]) -> object:
    """Nested lists of numbers as an array, or None if they make none. Lists of objects stay as they are."""
    first: Any = items
    sizes: list[int] = []
    while isinstance(first, list | tuple) and first and len(sizes) < _MAX_AXES:
        sizes.append(len(first))
        first = first[0]
    if not isinstance(first, int | float | str | None):
        return items
    if 8 * math.prod(sizes) <= limits.FILE_BYTES:
        with suppress(ValueError):
            if (array := np.array(items)).dtype.kind in "biuf":
                return array.astype(np.float64, copy=False)  # Many writers spell 1.0 as 1.
    return None


def _children(node: object) -> list[tuple[object, object]]:
    if isinstance(node, Mapping):
        return list(node.items())
    if isinstance(node, torch.ScriptObject) and node._has_method("__getstate__"):  # type: ignore[attr-defined]
        return list(unpacked(node).items())
    if isinstance(node, list | tuple) and not all(isinstance(item, int | float | str) for item in node):
        return list(enumerate(node))
    return []


def _tensor(node: object) -> Tensor | None:
    if isinstance(node, Tensor):
        return node
    if not isinstance(node, np.ndarray) or node.dtype.kind not in "biufc":
        return None
    # torch takes neither other byte orders, nor long doubles, nor negative strides.
    dtype = np.dtype(f"{node.dtype.kind}{min(node.itemsize, 16 if node.dtype.kind == 'c' else 8)}")
    array = np.require(node, dtype, ["C", "W", "A"])
    return torch.from_numpy(array if min(array.strides, default=0) >= 0 else array.copy())


def _kind(node: object) -> str:
    return f"numpy {node.dtype.name}" if isinstance(node, np.ndarray) else type(node).__name__


def unpacked(packed: Any) -> dict[str, Any]:
    """The entries of a quantised product or layer, which torch packs into an object in C++."""
    state = packed.__getstate__()
    if isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], str):
        state = state[0]  # Outside TorchScript, the name of the class is added.
    match state:
        case (Tensor() as weight, Tensor() | None as bias):
            return {"weight": weight, "bias": bias}
        case (str(), _, _, options, (ih, hh)):
            return {"ih": unpacked(ih), "hh": unpacked(hh), "reduce_range": any(options)}
    return {}


def check_sizes(input_size: int = 0, hidden: int = 0, layers: int = 1) -> None:
    if layers > limits.LAYERS:
        raise Unusable(f"it has {layers} layers, and the limit is {limits.LAYERS}")
    if hidden > limits.HIDDEN or input_size > limits.INPUT_SIZE:
        raise Unusable(
            f"its input and hidden sizes are {input_size} and {hidden}, "
            f"and the limits are {limits.INPUT_SIZE} and {limits.HIDDEN}"
        )


def checked_layer(cell: Gates, weights: Sequence[Tensor]) -> Layer:
    """The layer of two matrices and any two biases, in torch's order, if they fit each other."""
    shapes = [shape(weight) for weight in weights]
    input_size, hidden = (sizes[-1] if sizes else 0 for sizes in shapes[:2])
    check_sizes(input_size, hidden)
    rows = len(cell.gates) * hidden
    expected = [[rows, input_size], [rows, hidden], [rows], [rows]][: len(shapes)]
    if not (input_size and hidden) or shapes != expected:
        raise Unusable(f"its weights have the shapes {shapes}, which make no {cell.name.upper()}")
    for name, weight in zip(PARAMETERS, weights, strict=False):
        if not weight.isfinite().all():
            raise Unusable(f"its {name} holds NaN, infinity or a value beyond fp32's range")
    return cell.layer(*(weight.contiguous() for weight in weights))


Parts = dict[str, str]
"""The keys of a parameter that weight norm or pruning has split, by suffix. A plain one has the suffix ''."""

_PARAMETRIZED = re.compile(r"(^|\.)parametrizations\.(\w+)\.")
_WEIGHT_NORMS = (("_g", "_v"), (".original0", ".original1"))


def unwrapped(key: str) -> str:
    """A key without `parametrizations.`, such as `rnn.weight.original0`."""
    return _PARAMETRIZED.sub(r"\1\2.", key)


def shape_of(contents: Contents, parts: Parts) -> list[int]:
    """The parameter's shape. Raises `Unusable` if its parts do not make one."""
    for key in parts.values():
        if key not in contents.tensors:
            raise Unusable(f"{key} is of type {contents.others[key]}, not a tensor")
    tensors = {suffix: contents.tensors[key] for suffix, key in parts.items()}
    for suffix, tensor in tensors.items():
        if suffix != "_mask" and not tensor.is_floating_point():
            raise Unusable(f"{parts[suffix]} is {tensor.dtype}, and only float weights are supported")
    if set(parts) == {""}:
        return shape(tensors[""])
    if set(parts) == {"_orig", "_mask"} and tensors["_orig"].shape == tensors["_mask"].shape:
        return shape(tensors["_orig"])
    for g, v in _WEIGHT_NORMS:
        if set(parts) == {g, v} and _norm_axis(tensors[g], tensors[v]) is not None:
            return shape(tensors[v])
    raise Unusable(
        f"a weight is stored as {listing(parts.values())}, which is neither weight norm nor pruning. "
        "Remove the parametrization before saving"
    )


def value_of(contents: Contents, parts: Parts) -> Tensor:
    """The parameter in fp32, for parts that `shape_of` has accepted."""
    values = {suffix: contents.values(key) for suffix, key in parts.items()}
    if "" in values:
        return values[""]
    if "_mask" in values:
        value = values["_orig"] * values["_mask"]
    else:
        g, v = (values[suffix] for suffix in sorted(values))
        value = torch._weight_norm(v, g, _norm_axis(g, v) or 0)
    if not value.isfinite().all():
        raise contents.error(f"the weight made from {listing(parts.values())} holds NaN or infinity.")
    return value


def _norm_axis(g: Tensor, v: Tensor) -> int | None:
    """The `dim` that weight norm was given: the one axis that `g` keeps, or -1 for none."""
    if g.ndim == 0:
        return -1
    for axis in range(v.ndim):
        if shape(g) == [size if i == axis else 1 for i, size in enumerate(v.shape)]:
            return axis
    return None
