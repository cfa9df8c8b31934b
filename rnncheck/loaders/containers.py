"""The reader of every source. A file's format is told by its first bytes, whatever its name ends in."""

import io
import json
import math
import mmap
import os
import re
import zipfile
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import IO

import numpy as np
import torch
from safetensors.torch import load_file

from rnncheck import limits
from rnncheck.errors import InputError, summary
from rnncheck.loaders.contents import Contents, flatten, listing, over_limit
from rnncheck.loaders.live import weights_of
from rnncheck.loaders.onnx.network import INSTALL
from rnncheck.loaders.recording import Recording
from rnncheck.loaders.torch_files import packed_entries, read_pickle, read_torchscript, with_packed_rnns

Source = str | os.PathLike[str] | Mapping | torch.nn.Module | torch.Tensor | np.ndarray | Recording | Contents

_FORMATS = (
    "a file from torch.save, TorchScript, ONNX, .safetensors, .npz, .npy, JSON or a Stable-Baselines3 .zip"
)
_SB3_POLICY = "policy.pth"
_ONNX_START = re.compile(rb"\x08[\x03-\x3f][\x12\x1a\x22\x28\x32\x3a\x42]")
"""The field that holds an ONNX file's version, and then any later field. ONNX has no mark of its own."""
_JSON_START = re.compile(rb"[\xef\xbb\xbf\xff\xfe\0\s]*[\[{]")
_HDF5_START = b"\x89HDF\r\n\x1a\n"

_CONVERT = "which is not read. Convert it to ONNX (pip install tf2onnx)"
_TF2ONNX = "python -m tf2onnx.convert --{} MODEL --output model.onnx"
_KERAS_EXPORT = (
    "convert it to ONNX on Keras 3's TensorFlow backend (pip install tf2onnx): "
    '`model(EXAMPLE_INPUT); model.export("model.onnx", format="onnx")`. That makes a loop of a GRU, so save '
    "a GRU layer's weights instead: `w, u, b = layer.get_weights(); n = layer.units; "
    "i = np.r_[n:2*n, :n, 2*n:3*n]; "
    "np.savez('gru.npz', w_ih=w.T[i], w_hh=u.T[i], b_ih=b[0, i], b_hh=b[1, i])`"
)
_KERAS_MODEL = (
    "a Keras model, which is not read. Load it with `model = keras.models.load_model(PATH, compile=False)`, "
    f"and {_KERAS_EXPORT}. In Keras 2: {_TF2ONNX.format('keras')}"
)
_KERAS_WEIGHTS = (
    "an HDF5 file with no model in it, as Keras's save_weights writes, so the model's code is needed. "
    f"Build the model, call `model.load_weights(PATH)`, and {_KERAS_EXPORT}"
)
_SAVED_MODEL = f"a TensorFlow SavedModel, {_CONVERT}: {_TF2ONNX.format('saved-model')}"
_EXPORTED_PROGRAM = (
    "a program from torch.export, which is not read, since loading one can run code. If you trust it, save "
    'its weights: torch.save(torch.export.load(PATH).state_dict, "weights.pt")'
)
_ORT_FORMAT = "in ONNX Runtime's own format, which is not read. Give the .onnx file that it was made from"
_UNREAD_BY_MARK = {
    (4, b"TFL3"): f"a TFLite model, {_CONVERT}: {_TF2ONNX.format('tflite')}",
    (4, b"ORTM"): _ORT_FORMAT,
    (0, b"\x08\x01\x12"): _SAVED_MODEL,
    (0, b"version https://git-lfs"): "a Git LFS pointer. Fetch the file with `git lfs pull`",
}
"""What a file is and what to do about it, by the offset and the bytes of its mark."""
_UNREAD_BY_MEMBER = {
    "saved_model.pb": _SAVED_MODEL,
    "model.weights.h5": _KERAS_MODEL,
    **dict.fromkeys(("archive_format", "serialized_exported_program.json"), _EXPORTED_PROGRAM),
}
"""The same for a zip archive, by a file in it."""


def read(source: Source) -> Contents:
    """The entries of a file or an object. Pass them on as the source, and the file is not read again."""
    if isinstance(source, Contents):
        return source
    if isinstance(source, str | os.PathLike):
        contents = _read_path(os.fspath(source))
    elif isinstance(source, Recording):
        contents = flatten("the recording", source._arrays())
    elif isinstance(source, torch.nn.Module):
        contents = flatten("the model", weights_of(source) | packed_entries(source))
    elif isinstance(source, Mapping | torch.Tensor | np.ndarray):
        contents = flatten("the mapping" if isinstance(source, Mapping) else "the array", source)
    else:
        raise InputError(
            f"cannot read an object of type {type(source).__name__}. "
            "Give a path, a torch module, a mapping of tensors, a tensor or a recording."
        )
    return with_packed_rnns(contents)


def files_of(source: str | os.PathLike[str]) -> list[str]:
    """Every file that reading the source at this path opens: itself, and an ONNX model's external data."""
    files = [path := Path(os.path.expanduser(source))]
    with suppress(Exception):  # Reading it will say what is wrong.
        if path.is_file():
            with path.open("rb") as file:
                is_onnx = _ONNX_START.match(file.read(3))
            if is_onnx and path.stat().st_size <= limits.FILE_BYTES:
                from rnncheck.loaders.onnx.reader import external_files

                files += sorted(external_files(path))
    return list(map(str, files))


def _read_path(origin: str) -> Contents:
    try:
        path = Path(os.path.expanduser(origin))
        size = path.stat().st_size
        if (path / "saved_model.pb").is_file():
            raise InputError(f"{origin}: it is {_SAVED_MODEL}.")
        if not path.is_file():
            raise InputError(f"{origin}: it is not a regular file. Give {_FORMATS}.")
        if size > limits.FILE_BYTES:
            raise InputError(f"{origin}: too large a file, {over_limit(size)}")
        with path.open("rb") as file:
            found = _read_file(origin, path, file)
        return found if isinstance(found, Contents) else flatten(origin, found)
    except InputError:
        raise
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"cannot read {origin}: {error.strerror}.") from error
    except Exception as error:
        # What torch, numpy, zipfile, onnx and safetensors raise on damaged bytes has no common type.
        raise InputError(f"{origin}: the file is damaged or incomplete ({summary(error)}).") from error


def _read_file(origin: str, path: Path, file: IO[bytes]) -> object:
    start = file.read(64)
    file.seek(0)
    if start.startswith(np.lib.format.MAGIC_PREFIX):
        return _read_npy(origin, file, limits.FILE_BYTES)
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _read_zip(origin, file)
    if start[4:9] == b"\0\0\0\0{":
        return load_file(path)
    for (offset, mark), what in _UNREAD_BY_MARK.items():
        if start.startswith(mark, offset):
            raise InputError(f"{origin}: it is {what}.")
    if start.startswith(_HDF5_START):
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as whole:
            has_model = whole.find(b"model_config") >= 0
        raise InputError(f"{origin}: it is {_KERAS_MODEL if has_model else _KERAS_WEIGHTS}.")
    if _JSON_START.match(start):
        return _read_json(origin, file)
    if _ONNX_START.match(start):
        return _read_onnx(origin, path)
    if start.startswith(b"\x80"):
        if torch.serialization.MAGIC_NUMBER.to_bytes(10, "little") not in start:
            raise InputError(f"{origin}: it is a plain pickle, which is never loaded. Give {_FORMATS}.")
        return read_pickle(origin, file, zipped=False)
    raise InputError(f"{origin}: {'its format is not known' if start else 'it is empty'}. Give {_FORMATS}.")


def _read_json(origin: str, file: IO[bytes]) -> Contents:
    def without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
        if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
            raise InputError(f"{origin}: two entries are both called {repeated[0]}.")
        return dict(pairs)

    if len(text := file.read(limits.TEXT_BYTES + 1)) > limits.TEXT_BYTES:
        raise InputError(f"{origin}: JSON is read up to {limits.TEXT_BYTES >> 20} MiB. Save it as an .npz.")
    return flatten(origin, json.loads(text, object_pairs_hook=without_repeats), lists_are_arrays=True)


def _read_onnx(origin: str, path: Path) -> Contents:
    try:
        import_module("onnxruntime")
        from rnncheck.loaders.onnx.reader import read_onnx
    except ImportError as error:
        raise InputError(f"{origin}: reading an ONNX file needs: {INSTALL} ({summary(error)}).") from error
    return read_onnx(origin, path)


def _read_npy(origin: str, file: IO[bytes], allowed: int) -> np.ndarray:
    npy = np.lib.format
    header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = header(file)
    if dtype.hasobject:
        return np.empty(0, object)  # A pickle: it is listed by its type and never opened.
    size = math.prod(shape) * dtype.itemsize
    if size > limits.FILE_BYTES:
        raise InputError(f"{origin}: an array has shape {list(shape)}, {over_limit(size)}")
    if size > allowed:
        raise EOFError(f"an array of shape {list(shape)} has too few bytes")
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def _read_zip(origin: str, file: IO[bytes], *, inner: bool = False) -> object:
    with zipfile.ZipFile(file) as archive:
        members = [m for m in archive.infolist() if not (m.is_dir() or m.filename.startswith("__MACOSX/"))]
        names = [member.filename for member in members]
        size = sum(member.file_size for member in members)
        if size > limits.FILE_BYTES:
            raise InputError(f"{origin}: it unpacks to too much data, {over_limit(size)}")
        if len(set(names)) < len(names):
            raise InputError(f"{origin}: the archive has two members of the same name.")
        leaves = [name.rpartition("/")[2] for name in names]
        for member_name, what in _UNREAD_BY_MEMBER.items():
            if member_name in leaves:
                raise InputError(f"{origin}: it is {what}.")
        _check_archive(archive)
        if "constants.pkl" in leaves:
            return read_torchscript(origin, archive)
        if "data.pkl" in leaves:
            file.seek(0)
            return read_pickle(origin, file, zipped=True)
        if leaves.count(_SB3_POLICY) == 1 and not inner:
            policy = io.BytesIO(archive.read(names[leaves.index(_SB3_POLICY)]))
            return _read_zip(origin, policy, inner=True)
        if not all(name.endswith(".npy") for name in names):
            raise InputError(f"{origin}: it is a zip archive of {listing(names)}. Give {_FORMATS}.")
        arrays = {}
        for member in members:
            with archive.open(member) as entry:
                arrays[member.filename.removesuffix(".npy")] = _read_npy(origin, entry, member.file_size)
        return arrays


def _check_archive(archive: zipfile.ZipFile) -> None:
    """Raises on damage that torch, numpy and zipfile would read past, and so lose or change a weight."""
    for member in archive.infolist():
        if b"PK\x01\x02" in member.extra + member.comment:
            raise zipfile.BadZipFile("an entry of its directory runs into the next")
        if member.CRC:  # Zero when torch.save was told to compute none.
            with archive.open(member) as entry:
                while entry.read(1 << 20):
                    pass
