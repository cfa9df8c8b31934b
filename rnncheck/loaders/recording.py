"""The recording and its file format, which docs/reference.md specifies.

Every version that was ever written must stay readable. tests/samples keeps a sample of each.
"""

import json
import os
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, TypeVar

import numpy as np
import torch

from rnncheck.atomic import replacing
from rnncheck.loaders.contents import Contents, label, listing
from rnncheck.loaders.live import Traits
from rnncheck.policy.heads import Action, HeadGraph, Node
from rnncheck.schema.report import Program

VERSION = 2
MARKER = "rnncheck_recording"
WEIGHTS = "weights/"
FEEDS = "feeds/"
TRAITS = "traits/"
PROGRAMS = "programs/"
LAYERS = "layers/"
HEADS = "heads/"

_Value = TypeVar("_Value")


class Recording:
    """What `rnncheck.capture` has seen. Save it, or pass it to `rnncheck.compare` as `weights`."""

    def __init__(self, collect: Callable[[], dict[str, np.ndarray]]) -> None:
        self._collect = collect
        self.name: str | None = None
        """What reports call it, such as the script that it comes from."""

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Recording":
        """A recording that this release has just saved, read whole."""
        with np.load(path) as archive:
            arrays = dict(archive)
        return cls(lambda: arrays)

    def programs(self) -> dict[str, Program]:
        """How the program ran each RNN, by its name."""
        saved = _under(self._collect(), PROGRAMS)
        return {name: Program.model_validate_json(text.tobytes()) for name, text in saved.items()}

    def with_programs(self, programs: dict[str, Program]) -> "Recording":
        arrays = dict(self._collect())
        for name, program in programs.items():
            arrays |= program_arrays(name, program)
        return Recording(lambda: arrays)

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


def _under(entries: dict[str, _Value], prefix: str) -> dict[str, _Value]:
    """The entries whose keys start with `prefix`, by the rest of their keys."""
    return {key.removeprefix(prefix): value for key, value in entries.items() if key.startswith(prefix)}


def weights(contents: Contents) -> Contents:
    """A recording's state dict. Anything else is a checkpoint already."""
    if not is_recorded(contents):
        return contents
    return Contents(contents.origin, _under(contents.tensors, WEIGHTS), _under(contents.others, WEIGHTS))


def _as_json(value: Any) -> np.ndarray:
    return np.frombuffer(json.dumps(value, separators=(",", ":")).encode(), np.uint8)


def _from_json(contents: Contents, key: str, build: Callable[[Any], _Value]) -> _Value | None:
    """What `build` makes of the JSON under `key`, if this is a recording that has it."""
    if not is_recorded(contents) or key not in contents.tensors:
        return None
    try:
        return build(json.loads(contents.values(key, torch.uint8).numpy().tobytes()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise contents.error(f"the recording is damaged: {key} cannot be read.") from error


def traits_array(traits: Traits) -> np.ndarray:
    return _as_json(asdict(traits))


def traits(contents: Contents, name: str) -> Traits | None:
    """The traits of the RNN called `name`."""
    return _from_json(contents, TRAITS + name, lambda t: Traits(t["cell"], t["mode"], bool(t["dropout"])))


def program_arrays(name: str, program: Program) -> dict[str, np.ndarray]:
    return {PROGRAMS + name: _as_json(program.model_dump(exclude_defaults=True))}


def program(contents: Contents, name: str) -> Program | None:
    """How the program ran the RNN called `name`. Version 1 does not say."""
    return _from_json(contents, PROGRAMS + name, Program.model_validate)


def head_arrays(name: str, graph: HeadGraph | None, layers: dict[str, bool]) -> dict[str, np.ndarray]:
    arrays = {LAYERS + name: _as_json(layers)} if layers else {}
    if graph is not None:
        tensors = {f"constant{number}": value for number, value in graph.constants.items()}
        tensors |= {f"varying{number}": value for number, value in graph.varying.items()}
        for key, value in (tensors | {"places": graph.places}).items():
            arrays[f"{HEADS}{name}/{key}"] = (value.float() if value.is_floating_point() else value).numpy()
        arrays[f"{HEADS}{name}/graph"] = _as_json([graph.shape, graph.nodes, graph.actions])
    return arrays


def head(contents: Contents, name: str) -> HeadGraph | None:
    """What the program computed between the RNN called `name` and its distribution over actions."""
    own = _under(contents.tensors, f"{HEADS}{name}/")

    def numbered(kind: str) -> dict[int, torch.Tensor]:
        return {int(number): value for number, value in _under(own, kind).items()}

    def build(saved: Any) -> HeadGraph:
        shape, nodes, actions = saved
        nodes, actions = [Node(*node) for node in nodes], [Action(*action) for action in actions]
        return HeadGraph(shape, nodes, actions, numbered("constant"), numbered("varying"), own["places"])

    return _from_json(contents, f"{HEADS}{name}/graph", build)


def layers(contents: Contents, name: str) -> dict[str, bool]:
    """The linear layers that this RNN's output was seen to reach, and whether each was the only one."""
    return _from_json(contents, LAYERS + name, dict) or {}


def name_for(contents: Contents, name: str) -> str:
    """The recorded name of an RNN, to which a checkpoint may have given a longer or shorter prefix."""
    names = list(feeds(contents))

    def shared_tail(other: str) -> int:
        pairs = zip(reversed(name.split(".")), reversed(other.split(".")), strict=False)
        return [*(mine == theirs for mine, theirs in pairs), False].index(False)

    best = max(map(shared_tail, names), default=0)
    matches = [name] if name in names else [other for other in names if shared_tail(other) == best]
    if len(matches) != 1:
        raise contents.error(f"it has inputs for {listing(names) or 'no RNN'}, but none for {label(name)}.")
    return matches[0]


def feeds(contents: Contents) -> dict[str, Contents]:
    """The arrays of an inputs file for each recorded RNN, by its name. Anything else is one such file."""
    if not is_recorded(contents):
        return {"": contents}

    def of(name: str, entries: dict[str, _Value]) -> dict[str, _Value]:
        return {key: value for key, value in _under(entries, f"{FEEDS}{name}/").items() if "/" not in key}

    names = dict.fromkeys(key.rpartition("/")[0] for key in _under(contents.tensors, FEEDS))
    return {
        name: Contents(contents.origin, of(name, contents.tensors), of(name, contents.others))
        for name in names
    }
