"""torch's own files: `torch.save`, TorchScript and quantised modules. Their code is never run.

They go through torch's restricted unpickler, with an inert stand-in for every class or function that it does
not know. So nothing that a file names is imported or called, and a config beside the weights does no harm.
"""

import io
import pickle
import re
import warnings
import zipfile
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from rnncheck.cells.gated import BY_TORCH_MODE, LSTM, PARAMETERS, RNN, RNN_RELU, Gates
from rnncheck.cells.network import Network
from rnncheck.cells.protocol import Layer
from rnncheck.errors import InputError
from rnncheck.formats.rounding import Integers, StoredInt8
from rnncheck.loaders.contents import (
    ALREADY_INT8,
    CELL_BY_GATE_COUNT,
    Contents,
    DiscoveredRNN,
    Unusable,
    check_sizes,
    checked_layer,
    flatten,
    join,
    unpacked,
)

EXPORT = 'torch.save(model.state_dict(), "weights.pt")'

_NUMPY_ARRAYS = {"numpy.core.multiarray._reconstruct", "numpy._core.multiarray._reconstruct"}
# torch cannot list the names in a file of its format from before 1.6, so these are always offered.
_USUAL = _NUMPY_ARRAYS | {
    "argparse.Namespace",
    "numpy.core.multiarray.scalar",
    "numpy._core.multiarray.scalar",
    "numpy.dtype",
    "numpy.ndarray",
    "torch.ScriptObject",
}
_CODE = re.compile(
    r"(os|posix|nt|sys|subprocess|shutil|runpy|importlib|_?io)\.|builtins\.(eval|exec|compile|open|__import__)$"
)
_SCRIPTED_ELMAN = re.compile(r"(?P<file>__torch__\.torch\..*modules\.rnn\b.*)\.(?P<name>RNN|RNNCell)")
_CLASS = "__class__"
"""The entry that is added to such a module, for the name of its class."""


class _StandIn:
    """What takes an object's place. It keeps the arguments and the state that the object would get."""

    arguments: tuple[Any, ...] = ()
    state: Any = None
    attributes: dict[str, object] | None = None

    def __new__(cls, *arguments: object) -> "_StandIn":
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __setstate__(self, state: object) -> None:
        self.state = state
        self.attributes = state if isinstance(state, dict) else None


class _Array(_StandIn):
    """A stand-in for a numpy array."""

    def array(self) -> np.ndarray | None:
        """The array, if it holds numbers."""
        _, shape, kind, fortran, data = self.state
        if not isinstance(data, bytes):
            return None
        dtype = np.dtype(kind.arguments[0]).newbyteorder(kind.state[1])
        if dtype.kind not in "biufc":
            return None
        return np.frombuffer(data, dtype).reshape(shape, order="F" if fortran else "C")


class _Packed(_StandIn):
    """A stand-in for one of torch's objects in C++."""

    def __getstate__(self) -> object:
        return self.state

    def __setstate__(self, state: object) -> None:
        self.state = state
        self.attributes = unpacked(self)


def _stand_in(origin: str, name: str) -> type:
    """The class that the unpickler is given for the class or function of this name."""

    def giving(result: Callable[..., object]) -> type:
        return type(name, (), {"__new__": lambda _, *arguments: result(*arguments)})

    def refuse(*_: object) -> None:
        raise _refusal(origin, "a pickled module")

    if name.startswith("torch.nn.modules.rnn."):  # A config may name the class, and make no instance.
        return giving(refuse)
    if name == "torch.ScriptObject" or name.startswith("__torch__.torch.classes."):
        return type(name, (_Packed,), {})
    if name.startswith("torch.jit._pickle."):  # These only say what type a list or a dict has.
        return giving(lambda value, *tag: value)
    if name in _NUMPY_ARRAYS:
        return type("ndarray", (_Array,), {})
    if name == "tensordict._reductions._make_td":
        return giving(lambda kind, state: state["_tensordict"])
    # The unpickler fills only plain dicts and lists, so their subclasses become those.
    if name.lower().endswith("dict") and not name.startswith(("tensordict.", "__torch__.")):
        return giving(lambda *_: OrderedDict())
    if name == "collections.deque":
        return giving(lambda *_: [])
    return type(name, (_StandIn,), {})


def _decoded(node: object, done: dict[int, object]) -> object:
    """A copy of `node` in which a stand-in has become an array, or a dict of its attributes.

    `done` goes by id, so the tree must keep each of its nodes alive.
    """
    if id(node) in done:
        return done[id(node)]
    entries = node.attributes if isinstance(node, _StandIn) else node
    if isinstance(node, _Array):
        array = node.array()
        done[id(node)] = node if array is None else array
    elif isinstance(entries, dict) and entries:
        mapping: dict[object, object] = {}
        done[id(node)] = mapping
        for place, (key, value) in enumerate(entries.items()):
            if isinstance(key, _StandIn):  # Such as a member of an enum, whose own name is not known.
                key = f"{type(key).__name__.rpartition('.')[2]}#{place}"
            mapping[key] = _decoded(value, done)
        if _SCRIPTED_ELMAN.fullmatch(type(node).__name__):
            mapping[_CLASS] = type(node).__name__
    elif isinstance(node, list | tuple):
        items: list[object] = []
        done[id(node)] = items
        items.extend(_decoded(item, done) for item in node)
    return done.get(id(node), node)


def _refusal(origin: str, what: str) -> InputError:
    return InputError(
        f"{origin}: it holds {what}, and loading that would run code. Export the weights alone: {EXPORT}"
    )


@contextmanager
def _without_the_callers_numpy() -> Iterator[None]:
    """Hides numpy's real classes, if the caller has allowed them: torch would mix them with the stand-ins."""
    allowed = torch.serialization.get_safe_globals()

    def home(entry: Any) -> str:
        return entry[1] if isinstance(entry, tuple) else entry.__module__

    others = [entry for entry in allowed if not home(entry).startswith("numpy")]
    torch.serialization.clear_safe_globals()
    try:
        torch.serialization.add_safe_globals(others)
        yield
    finally:
        torch.serialization.add_safe_globals(allowed)


def read_pickle(origin: str, file: IO[bytes], *, zipped: bool) -> object:
    with warnings.catch_warnings(), _without_the_callers_numpy():
        warnings.simplefilter("ignore")
        try:
            names = set(torch.serialization.get_unsafe_globals_in_checkpoint(file)) if zipped else set()
            if calls := sorted(filter(_CODE.match, names)):
                raise _refusal(origin, f"a call to {calls[0]}")
            file.seek(0)
            stand_ins: list[Any] = [(_stand_in(origin, name), name) for name in names | _USUAL]
            with torch.serialization.safe_globals(stand_ins):
                tree = torch.load(file, map_location="cpu", weights_only=True, mmap=False)
        except pickle.UnpicklingError as error:
            raise _explained(origin, str(error)) from error
    if isinstance(tree, _StandIn) and "_modules" in (tree.attributes or ()):
        raise _refusal(origin, "a pickled module")
    return _decoded(tree, {})


def _explained(origin: str, message: str) -> InputError:
    """Our error in place of torch's, which advises switching the restriction off."""
    if found := re.search(r"GLOBAL (\S+)", message):
        return _refusal(origin, f"a pickled {found[1]}")
    if "Unsupported operand" in message:
        cause = "it is damaged, or was not written by torch.save with its default pickle protocol"
    else:
        cause = "it holds objects that cannot be read without running their code"
    return InputError(f"{origin}: {cause}. Save the tensors alone, as in: {EXPORT}")


# TorchScript

_UNCHECKED = (
    "A TorchScript archive's code is never run. So the RNN's equations cannot be checked, "
    "and are taken to be torch's."
)
_SECOND_LIST = re.compile(r"(^|\.)_flat_weights\.\d+$")
"""The keys under which a scripted RNN lists its parameters once more."""

# Freezing turns the weights into numbered constants, and only the code's text says whose they are.
_CONSTANTS = r"CONSTANTS\.c\d+(?:, CONSTANTS\.c\d+)*"
_OPERATOR = r"torch\.(?P<kind>lstm|gru|rnn_tanh|rnn_relu)"
_LIST = re.compile(rf"\s*(?P<name>\w+) = (?P<weights>\[{_CONSTANTS}\])")
_CELL_CALL = re.compile(rf"{_OPERATOR}_cell\(.*?, (?P<weights>{_CONSTANTS})(?:, None)*\)")
_MODULE_CALL = re.compile(
    rf"{_OPERATOR}\(.*, (?P<weights>\w+|\[{_CONSTANTS}\]), (?:True|False), (?P<depth>\d+), [\d.e-]+, "
    r"(?:True|False), (?P<bidirectional>True|False)"
)


def _pickled(origin: str, archive: zipfile.ZipFile, part: str) -> Contents:
    """An archive's `data` or its `constants`. Taken alone, either is a file of `torch.save`."""
    members = re.compile(rf"[^/]+/({part}\.pkl|{part}/[^/]+|version|\.data/version|byteorder)")
    copy = io.BytesIO()
    with zipfile.ZipFile(copy, "w") as alone:
        for match in filter(None, map(members.fullmatch, archive.namelist())):
            alone.writestr(f"model/{match[1].replace(part, 'data', 1)}", archive.read(match[0]))
    copy.seek(0)
    return flatten(origin, read_pickle(origin, copy, zipped=True))


def _frozen_calls(code: str) -> Iterator[tuple[Gates, tuple[str, ...], int, int]]:
    """The calls of RNNs on constants, as (cell, the constants' numbers, depth, directions)."""
    lists = {}
    for line in code.splitlines():
        if match := _LIST.fullmatch(line):
            lists[match["name"]] = match["weights"]
        elif match := _CELL_CALL.search(line) or _MODULE_CALL.search(line):
            numbers = re.findall(r"CONSTANTS\.c(\d+)", lists.get(match["weights"], match["weights"]))
            options = match.groupdict()
            depth = int(options.get("depth", 1))
            directions = 2 if options.get("bidirectional") == "True" else 1
            if numbers:
                yield BY_TORCH_MODE[match["kind"].upper()], tuple(numbers), depth, directions


def _frozen_entries(origin: str, archive: zipfile.ZipFile) -> Contents:
    """The constants that RNNs are called on, under the names that a module would have for them."""
    code = "\n".join(archive.read(name).decode() for name in archive.namelist() if name.endswith(".py"))
    calls, seen, entries = dict.fromkeys(_frozen_calls(code)), Counter[str](), Contents(origin)
    constants = _pickled(origin, archive, "constants").tensors if calls else {}
    for cell, numbers, depth, directions in calls:
        seen[cell.name] += 1
        name, each = f"frozen.{cell.name}{seen[cell.name]}", len(numbers) // (depth * directions)
        parameters = [*PARAMETERS[: 4 if each >= 4 else 2], *PARAMETERS[4:] * (each % 2)]
        for index, number in enumerate(numbers):
            layer, is_reverse = divmod(index // each, directions)
            key = f"{name}.{parameters[index % each]}_l{layer}{'_reverse' * is_reverse}"
            entries.tensors[key] = constants[number]
        entries.integers[f"{name}.is_relu"] = cell is RNN_RELU
    return entries


def _relu_settings(archive: zipfile.ZipFile, contents: Contents) -> Iterator[tuple[str, bool]]:
    """An entry `is_relu` for each of torch's Elman modules. Only the text of its class's code tells."""
    for key, text in contents.texts.items():
        if not (key.endswith(_CLASS) and (kind := _SCRIPTED_ELMAN.fullmatch(text))):
            continue
        file = f"/code/{kind['file'].replace('.', '/')}.py"
        code = "".join(archive.read(name).decode() for name in archive.namelist() if name.endswith(file))
        body = code.partition(f"class {kind['name']}(")[2].partition("\nclass ")[0]
        if len(called := set(re.findall(r"(?:torch\.|rnn_)(relu|tanh)", body))) == 1:
            yield f"{key.removesuffix(_CLASS)}is_relu", called == {"relu"}


def read_torchscript(origin: str, archive: zipfile.ZipFile) -> Contents:
    contents, frozen = _pickled(origin, archive, "data"), _frozen_entries(origin, archive)
    if not (contents.tensors or frozen.tensors) and any("/constants/" in name for name in archive.namelist()):
        raise contents.error(
            "it is a frozen TorchScript archive, and calls none of torch's RNNs on its constants. "
            "Give the model as it was before torch.jit.freeze."
        )
    tensors = {key: tensor for key, tensor in contents.tensors.items() if not _SECOND_LIST.search(key)}
    integers = contents.integers | frozen.integers | dict(_relu_settings(archive, contents))
    return replace(contents, tensors=tensors | frozen.tensors, integers=integers, notes=(_UNCHECKED,))


# Quantised modules

_KEY = re.compile(
    r"(?:(?P<name>.*)\.)?(?:_all_weight_values\.(?P<layer>\d{1,9})\.param\.|_packed_weight_)"
    r"(?P<side>ih|hh)\.(?P<kind>weight|bias)",
    re.DOTALL,
)
_PACKED_ATTRIBUTES = ("param", "_packed_weight_ih", "_packed_weight_hh")

_Entries = dict[tuple[str, str], Tensor]
"""A layer's tensors, by side and kind."""


def packed_entries(model: torch.nn.Module) -> dict[str, Any]:
    """The entries of a live model's quantised RNNs, which its state dict has only in part."""
    entries: dict[str, Any] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for attribute in _PACKED_ATTRIBUTES:
            if isinstance(packed := getattr(module, attribute, None), torch.ScriptObject):
                entries[join(path, attribute)] = packed
        if hasattr(module, "_all_weight_values"):
            entries[join(path, "bidirectional")] = getattr(module, "bidirectional", None)
        if hasattr(module, "_packed_weight_hh") and hasattr(module, "nonlinearity"):
            entries[join(path, "is_relu")] = module.nonlinearity == "relu"
    return entries


def _integers(weight: Tensor) -> Integers:
    if weight.dtype != torch.qint8 or weight.ndim != 2:
        raise Unusable(f"a weight is {weight.dtype} {list(weight.shape)}, and not a matrix of qint8")
    if weight.qscheme() == torch.per_tensor_affine:
        scale, zero_point = torch.tensor([weight.q_scale()]), torch.tensor([weight.q_zero_point()])
    else:
        scale, zero_point = weight.q_per_channel_scales(), weight.q_per_channel_zero_points()
    return Integers(weight.int_repr(), scale.float(), zero_point.to(torch.int8))


def _packed_layer(entries: _Entries, is_relu: bool) -> tuple[Layer, list[Integers]]:
    if not entries.keys() >= {("ih", "weight"), ("hh", "weight")}:
        raise Unusable("a layer lacks one of its two matrices")
    stored = [entries[side, "weight"] for side in ("ih", "hh")]
    integers = [_integers(weight) for weight in stored if stored[1].is_quantized]
    matrices = [each.real() for each in integers] or [weight.float() for weight in stored]
    rows, hidden = matrices[1].shape
    cell = CELL_BY_GATE_COUNT.get(rows // max(hidden, 1), LSTM)
    biases = [entries.get((side, "bias"), torch.zeros(rows)).detach().float() for side in ("ih", "hh")]
    return checked_layer(RNN_RELU if cell is RNN and is_relu else cell, [*matrices, *biases]), integers


def _stacked(name: str, layers: list[Layer], bidirectional: object) -> Network:
    """The network of layers and directions that are listed in one row. `bidirectional` is None if unknown."""
    first, widths = layers[0].recurrence, [layer.recurrence.inputs[0].size for layer in layers]

    def fits(directions: int) -> bool:
        expected = [widths[0]] * directions + [directions * first.output.size] * (len(layers) - directions)
        return widths == expected and not len(layers) % directions

    possible = [count for count in (1, 2) if fits(count) and bidirectional in (None, count == 2)]
    if not possible or any(layer.recurrence.state != first.state for layer in layers):
        raise Unusable(f"its layers, which take {widths} features, do not fit each other")
    if len(possible) > 1:
        raise Unusable(
            "its state dict does not tell two layers from one bidirectional layer. Give the module itself to "
            "rnncheck.compare, or save it with torch.jit.script(model).save(path)"
        )
    check_sizes(layers=len(layers) // possible[0])
    return Network(tuple(layers), possible == [2], name)


def _packed_rnn(contents: Contents, name: str, by_layer: dict[str | None, _Entries]) -> DiscoveredRNN:
    def setting(key: str) -> object:
        return contents.integers.get(join(name, key))

    is_cell = None in by_layer
    numbers = [None] if is_cell else [str(number) for number in range(len(by_layer))]
    found = [_packed_layer(by_layer.get(number, {}), bool(setting("is_relu"))) for number in numbers]
    network = _stacked(name, [layer for layer, _ in found], setting("bidirectional"))
    network = replace(network, backends=("torch-cpu",), modes=("ieee",))
    assumes_tanh = network.recurrence.name == RNN.name and setting("is_relu") is None
    if not (integers := tuple(one for _, each in found for one in each)):
        return DiscoveredRNN(name, network, "float16", assumes_tanh=assumes_tanh)
    full_range = not (is_cell or setting("_all_weight_values.0.param.reduce_range"))
    stored = StoredInt8(integers, full_range, is_cell)
    network = replace(network, notes=(ALREADY_INT8,), modes=("int8",), stored_int8=stored)
    return DiscoveredRNN(name, network, "int8", assumes_tanh=assumes_tanh)


def with_packed_rnns(contents: Contents) -> Contents:
    """The same contents, with each quantised RNN declared in place of its tensors."""
    groups: dict[str, dict[str | None, _Entries]] = defaultdict(lambda: defaultdict(dict))
    rest = {}
    for key, tensor in contents.tensors.items():
        if match := _KEY.fullmatch(key):
            groups[match["name"] or ""][match["layer"]][match["side"], match["kind"]] = tensor
        else:
            rest[key] = tensor
    rnns = []
    for name, by_layer in groups.items():
        for side in ("ih", "hh"):  # A cell has its biases once more, outside the packed objects.
            rest.pop(join(name, f"bias_{side}"), None)
        try:
            rnns.append(_packed_rnn(contents, name, by_layer))
        except Unusable as reason:
            rnns.append(DiscoveredRNN(name, refused=str(reason)))
    others = {key: kind for key, kind in contents.others.items() if not _KEY.fullmatch(key)}
    return replace(contents, tensors=rest, others=others, declared=(*contents.declared, *rnns))
