"""Opens a source. A file's format is told by its first bytes, whatever its name ends in."""

import io
import math
import os
import re
import zipfile
from collections.abc import Collection, Mapping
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
from rnncheck.loaders.onnx.session import INSTALL
from rnncheck.loaders.recording import Recording
from rnncheck.loaders.torch_files import packed_entries, read_pickle, read_torchscript, with_packed_rnns

Source = str | os.PathLike[str] | Mapping | torch.nn.Module | torch.Tensor | np.ndarray | Recording

_FORMATS = "a file from torch.save, TorchScript, ONNX, .safetensors, .npz, .npy or a Stable-Baselines3 .zip"
_SB3_POLICY = "policy.pth"
_ONNX_START = re.compile(rb"\x08[\x03-\x3f][\x12\x1a\x22\x28\x32\x3a\x42]")
"""The field that holds an ONNX file's version, and then any later field. ONNX has no mark of its own."""

_CONVERT = "which is not read. Convert it to ONNX (pip install tf2onnx)"
_TF2ONNX = "python -m tf2onnx.convert --{} MODEL --output model.onnx"
_FROM_KERAS = (
    f'{_CONVERT}: keras.models.load_model(PATH).export("model.onnx", format="onnx") in Keras 3, '
    f"or {_TF2ONNX.format('keras')} in Keras 2"
)
_SAVED_MODEL = f"a TensorFlow SavedModel, {_CONVERT}: {_TF2ONNX.format('saved-model')}"
_UNREAD_BY_MARK = {
    (0, b"\x89HDF\r\n\x1a\n"): f"an HDF5 file, as Keras saves, {_FROM_KERAS}",
    (4, b"TFL3"): f"a TFLite model, {_CONVERT}: {_TF2ONNX.format('tflite')}",
    (
        4,
        b"ORTM",
    ): "in ONNX Runtime's own format, which is not read. Give the .onnx file that it was made from",
    (0, b"\x08\x01\x12"): _SAVED_MODEL,
    (0, b"version https://git-lfs"): "a Git LFS pointer. Fetch the file with `git lfs pull`",
}
"""What a file is and what to do about it, by the offset and the bytes of its mark."""
_UNREAD_BY_MEMBER = {"saved_model.pb": _SAVED_MODEL, "model.weights.h5": f"a Keras model, {_FROM_KERAS}"}
"""The same for a folder or a zip archive, by a file in it."""


def read(source: Source) -> Contents:
    """The entries of a file or an object."""
    return with_packed_rnns(_read(source))


def _read(source: Source) -> Contents:
    if isinstance(source, str | os.PathLike):
        return _read_path(os.fspath(source))
    if isinstance(source, Recording):
        return flatten("the recording", source._arrays())
    if isinstance(source, torch.nn.Module):
        return flatten("the model", weights_of(source) | packed_entries(source))
    if isinstance(source, Mapping):
        return flatten("the mapping", source)
    if isinstance(source, torch.Tensor | np.ndarray):
        return flatten("the array", source)
    raise InputError(
        f"cannot read an object of type {type(source).__name__}. "
        "Give a path, a torch module, a mapping of tensors, a tensor or a recording."
    )


def _read_path(origin: str) -> Contents:
    try:
        path = Path(origin).expanduser()
        size = path.stat().st_size
        if path.is_dir():
            _refuse_by_members(origin, os.listdir(path))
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
    if _ONNX_START.match(start):
        return _read_onnx(origin, path)
    if start.startswith(b"\x80"):
        if torch.serialization.MAGIC_NUMBER.to_bytes(10, "little") not in start:
            raise InputError(f"{origin}: it is a plain pickle, which is never loaded. Give {_FORMATS}.")
        return read_pickle(origin, file, zipped=False)
    raise InputError(f"{origin}: {'its format is not known' if start else 'it is empty'}. Give {_FORMATS}.")


def _refuse_by_members(origin: str, names: Collection[str]) -> None:
    for member, what in _UNREAD_BY_MEMBER.items():
        if member in names:
            raise InputError(f"{origin}: it is {what}.")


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
        _refuse_by_members(origin, leaves)
        if "constants.pkl" in leaves:
            return read_torchscript(origin, archive)
        if "data.pkl" in leaves:
            _check_sums(archive)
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


def _check_sums(archive: zipfile.ZipFile) -> None:
    """Verifies the checksums. torch does not, and would load a flipped bit as a weight."""
    for member in archive.infolist():
        if member.CRC:  # Zero when torch.save was told to compute none.
            with archive.open(member) as entry:
                while entry.read(1 << 20):
                    pass
