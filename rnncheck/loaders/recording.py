"""The recording and its file format, which the manual specifies.

Every version that was ever written must stay readable. tests/samples keeps a sample of each.
"""

import json
import os
from collections.abc import Callable
from dataclasses import asdict

import numpy as np
import torch

from rnncheck.atomic import replacing
from rnncheck.loaders.contents import Contents
from rnncheck.loaders.live import Traits

VERSION = 1
MARKER = "rnncheck_recording"
WEIGHTS = "weights/"
FEEDS = "feeds/"
TRAITS = "traits/"


class Recording:
    """What `rnncheck.capture` has seen. Save it, or pass it to `rnncheck.compare` as `weights`."""

    def __init__(self, collect: Callable[[], dict[str, np.ndarray]]) -> None:
        self._collect = collect

    def _arrays(self) -> dict[str, np.ndarray]:
        return {MARKER: np.array(VERSION), **self._collect()}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an .npz archive to exactly `path`, for `rnncheck compare --weights`."""
        arrays = self._arrays()
        with replacing(path) as file:
            np.savez_compressed(file, **arrays)  # type: ignore[arg-type]


def is_recorded(contents: Contents) -> bool:
    """Whether this is a recording. One that this release cannot read is refused."""
    if MARKER not in contents.tensors and MARKER not in contents.others:
        return False
    version = contents.values(MARKER)
    if version.numel() != 1 or version.item() < 1 or version.item() % 1:
        raise contents.error(f"the recording is damaged: {MARKER} is not a version number.")
    if version.item() > VERSION:
        raise contents.error(
            f"it is a recording of format version {version.item():.0f}, and this rnncheck reads up to "
            f"version {VERSION}. Upgrade rnncheck."
        )
    return True


def _under(contents: Contents, prefix: str, keep: Callable[[str], bool] = lambda _: True) -> Contents:
    def cut(entries: dict) -> dict:
        below = {key.removeprefix(prefix): value for key, value in entries.items() if key.startswith(prefix)}
        return {key: value for key, value in below.items() if keep(key)}

    return Contents(contents.origin, cut(contents.tensors), cut(contents.others))


def weights(contents: Contents) -> Contents:
    """A recording's state dict. Anything else is a checkpoint already."""
    return _under(contents, WEIGHTS) if is_recorded(contents) else contents


def traits_array(traits: Traits) -> np.ndarray:
    return np.frombuffer(json.dumps(asdict(traits)).encode(), np.uint8)


def traits(contents: Contents, name: str) -> Traits | None:
    """The traits of the RNN called `name`, if this is a recording that has them."""
    if not is_recorded(contents) or TRAITS + name not in contents.tensors:
        return None
    try:
        saved = json.loads(contents.values(TRAITS + name, torch.uint8).numpy().tobytes())
        return Traits(saved["cell"], saved["mode"], bool(saved["dropout"]))
    except (ValueError, KeyError, TypeError) as error:
        raise contents.error(f"the recording is damaged: {TRAITS}{name} cannot be read.") from error


def feeds(contents: Contents) -> dict[str, Contents]:
    """The arrays of an inputs file, for each recorded RNN."""
    names = dict.fromkeys(key.rpartition("/")[0] for key in _under(contents, FEEDS).tensors)
    return {name: _under(contents, f"{FEEDS}{name}/", lambda key: "/" not in key) for name in names}
