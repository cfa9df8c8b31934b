"""From a TOML file and options to one `Config`. Options override the file."""

import os
import reprlib
import tomllib
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from rnncheck import catalog, limits
from rnncheck.config.model import SAVED, Config, Gate, Matrix, Run, Threshold, UnknownKey, WorkloadConfig
from rnncheck.errors import InputError, unknown_name
from rnncheck.formats.codecs import STATE_DTYPES
from rnncheck.metrics import LIMITS
from rnncheck.text import flag


def read_limited(path: str | Path, kind: str) -> bytes:
    try:
        with Path(path).open("rb") as file:
            data = file.read(limits.TEXT_BYTES + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the {kind} {path}: {getattr(error, 'strerror', error)}.") from error
    if len(data) > limits.TEXT_BYTES:
        raise InputError(f"the {kind} {path} is larger than the limit of {limits.TEXT_BYTES >> 20} MiB.")
    return data


def place(location: tuple[int | str, ...]) -> str:
    """`workloads[2].batch`, counting from 1."""
    return "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")


def complaint(error: ValidationError) -> tuple[tuple[int | str, ...], str]:
    """Where the first problem is, and what it is."""
    first = error.errors()[0]
    if first["type"] == "value_error":
        return first["loc"], str(first["ctx"]["error"])
    if first["type"] == "missing":
        return first["loc"], "this field is missing."
    wanted = "should be a table of settings" if first["type"] == "model_type" else first["msg"]
    return first["loc"], f"{wanted.removeprefix('Input ')} (got {reprlib.repr(first['input'])})."


_SHORT_FORMS = {
    "no_grad": ("grad", False),
    "no_timing": ("timing", False),
    "no_long_episode": ("long_episode", False),
    "time_major": ("layout", "time-major"),
}
"""By flag, the setting that it stands for and the value that it gives."""
_SETTINGS = [name for table in (Matrix, WorkloadConfig, Run, Gate) for name in table.model_fields]
OPTIONS = (*_SETTINGS, *LIMITS, *_SHORT_FORMS, "no_baseline")

_TABLES: dict[tuple[str, ...], tuple[str, type[BaseModel]]] = {
    (): ("the top level", Config),
    ("workloads",): ("[[workloads]]", WorkloadConfig),
    ("matrix",): ("[matrix]", Matrix),
    ("run",): ("[run]", Run),
    ("gate",): ("[gate]", Gate),
    ("gate", "thresholds"): ("[[gate.thresholds]]", Threshold),
}
# The axes that may name a user's code: by option, the kind of name, the built-in ones, and the form of code.
_OPEN_AXES: dict[str, tuple[str, Collection[str], str]] = {
    "backends": ("backend", catalog.BACKENDS, "package.module:function"),
    "cells": ("cell", catalog.CELLS, "package.module:name"),
    "state_dtypes": ("state dtype", STATE_DTYPES, "package.module:function"),
}


def build_config(file: str | Path | None, *, own_names: Collection[str] = (), **options: Any) -> Config:
    """The config in `file`, if there is one, under `options`: the flags' names, with underscores.

    An option that is None is not set. `own_names` are those of backends and cells passed as objects.
    """
    config = override(Config() if file is None else read_config(file), **options)
    for axis, (kind, known, code) in _OPEN_AXES.items():
        for name in getattr(config.matrix, axis) or ():
            if name not in (*known, *own_names) and not catalog.names_code(name):
                raise unknown_name(kind, name.lower(), (*known, code))
    return config


def read_config(file: str | Path) -> Config:
    """The config in a file, with the paths that it names taken from the file's folder."""
    data = read_limited(file, "config")
    try:
        settings = tomllib.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid TOML: {error}.") from error
    if not settings:  # As a failed copy leaves it. Running on would gate nothing.
        raise InputError(f"{file} sets nothing. `rnncheck init` writes a config to start from.")
    try:
        config = Config.model_validate(settings)
    except ValidationError as error:
        location, problem = _problem(error)
        raise InputError(f"{file}: {place(location) + ': ' if location else ''}{problem}") from error

    _check_names(config, file)
    settings = config.model_dump()
    paths = [(workload, key) for workload in settings["workloads"] for key in ("weights", "inputs")]
    for table, key in [*paths, (settings["gate"], "baseline")]:
        if table[key] is not None:
            table[key] = str(Path(file).parent / os.path.expanduser(table[key]))
    return Config.model_validate(settings)


def _check_names(config: Config, file: str | Path) -> None:
    """Refuse a file that names code, or a cell or a backend that is not built in."""

    def refusal(key: str, name: str, option: str) -> InputError:
        why = f"{key} names code ({name!r}), which a config file may not run"
        return InputError(f"{file}: {why}. Pass it with {flag(option)}.")

    for axis, (kind, known, _) in _OPEN_AXES.items():
        for name in getattr(config.matrix, axis) or ():
            if ":" in name:
                raise refusal(f"matrix.{axis}", name, axis)
            if name not in known:
                raise InputError(f"{file}: matrix.{axis}: {unknown_name(kind, name.lower(), known)}")
    for workload in config.workloads:
        if workload.head and catalog.names_code(workload.head):
            raise refusal("head", workload.head, "head")


def override(config: Config, **options: Any) -> Config:
    """`config` under `options`. A workload option goes to every workload."""
    given = _spelled_out(options)
    if given.pop("no_baseline", False):
        if "baseline" in given:
            raise InputError("--baseline and --no-baseline contradict each other. Give one.")
        given = {"baseline": None, "max_slowdown": None} | given
    _overridden(Config(), given, context=None)  # Only `config` may hold names that are not known.
    return _overridden(config, given, SAVED)


def _overridden(config: Config, given: Mapping[str, Any], context: str | None) -> Config:
    settings = config.model_dump()
    gate = settings["gate"]
    for table in (*settings["workloads"], settings["matrix"], settings["run"], gate):
        table.update({name: value for name, value in given.items() if name in table})
    merged = _validated(settings, context)
    if limits := {name: given[name] for name in LIMITS if name in given}:
        # A limit given as an option holds for every row, in place of that limit wherever the file set it.
        kept = [
            threshold.model_dump(exclude=set(limits))
            for threshold in merged.gate.thresholds
            if threshold.limits.keys() - limits or threshold.model_extra
        ]
        gate["thresholds"] = [*kept, limits]
        merged = _validated(settings, context)
    return merged


def _spelled_out(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are set, with each short form turned into its setting."""
    for name in options:
        if name not in OPTIONS:
            raise unknown_name("option", name, OPTIONS)
    given = {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in options.items()
        if value is not None
    }
    for short, (name, value) in _SHORT_FORMS.items():
        if given.pop(short, False) and str(given.setdefault(name, value)).lower() != str(value).lower():
            raise InputError(f"{flag(short)} contradicts {name} {given[name]!r}. Give one.")
    return given


def _validated(settings: dict[str, Any], context: str | None) -> Config:
    try:
        return Config.model_validate(settings, context=context)
    except ValidationError as error:
        location, problem = _problem(error)
        where = flag(str(location[-1])) if location[-1] in OPTIONS else place(location)
        raise InputError(f"{where}: {problem}") from error


def _problem(error: ValidationError) -> tuple[tuple[int | str, ...], str]:
    """Like `complaint`, with a suggestion for a key that is unknown or in the wrong table."""
    first = error.errors()[0]
    if not isinstance(cause := first.get("ctx", {}).get("error"), UnknownKey):
        return complaint(error)
    location, key = first["loc"], str(cause)
    here = _TABLES[tuple(part for part in location if isinstance(part, str))][1].model_fields
    if not get_close_matches(key.lower(), here, cutoff=0.85):
        for title, model in _TABLES.values():
            if close := get_close_matches(key.lower(), model.model_fields, n=1, cutoff=0.85):
                return location, f"unknown key {key!r}. Did you mean {close[0]!r}, which belongs in {title}?"
    return location, str(unknown_name("key", key, here))
