"""From a TOML file and options to one `Config`. Options override the file."""

import os
import re
import tomllib
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from rnncheck.config.model import (
    BACKEND_NAMES,
    LIMIT_NAMES,
    Config,
    Gate,
    Matrix,
    Run,
    Threshold,
    WorkloadConfig,
)
from rnncheck.config.reading import complaint, place, read_limited
from rnncheck.errors import InputError, unknown_name

_LIMIT_OPTIONS = tuple(name for name in LIMIT_NAMES if name.startswith("max_"))
_GATE_OPTIONS = tuple(name for name in Gate.model_fields if name != "thresholds")
OPTIONS = (
    *Matrix.model_fields,
    *WorkloadConfig.model_fields,
    *Run.model_fields,
    *_LIMIT_OPTIONS,
    *_GATE_OPTIONS,
    *("thresholds", "no_grad", "no_timing", "no_baseline", "time_major"),
)

_TABLES: dict[tuple[str, ...], tuple[str, type[BaseModel]]] = {
    (): ("the top level", Config),
    ("workloads",): ("[[workloads]]", WorkloadConfig),
    ("matrix",): ("[matrix]", Matrix),
    ("run",): ("[run]", Run),
    ("gate",): ("[gate]", Gate),
    ("gate", "thresholds"): ("[[gate.thresholds]]", Threshold),
}
_FUNCTION = re.compile(r"[\w.]+:[\w.]+")


def build_config(file: str | Path | None, *, own_backends: Collection[str] = (), **options: Any) -> Config:
    """The config in `file`, if there is one, under `options`: the flags' names, with underscores.

    An option that is None is not set. `own_backends` names the backends that are passed as callables.
    """
    config = override(Config() if file is None else read_config(file), **options)
    if options.get("backends") is not None:
        for name in config.matrix.backends or ():
            if name not in (*BACKEND_NAMES, *own_backends) and not _FUNCTION.fullmatch(name):
                raise unknown_name("backend", name.lower(), (*BACKEND_NAMES, "package.module:function"))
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

    for name in config.matrix.backends or ():
        if ":" in name:
            raise InputError(
                f"{file}: matrix.backends names code ({name!r}), which a config file may not run. "
                "Pass it with --backends."
            )
        if name not in BACKEND_NAMES:
            raise InputError(f"{file}: {unknown_name('backend', name.lower(), BACKEND_NAMES)}")

    settings = config.model_dump()
    paths = [(workload, key) for workload in settings["workloads"] for key in ("weights", "inputs")]
    for table, key in [*paths, (settings["gate"], "baseline")]:
        if table[key] is not None:
            table[key] = str(Path(file).parent / os.path.expanduser(table[key]))
    return Config.model_validate(settings)


def override(config: Config, **options: Any) -> Config:
    """`config` under `options`. A workload option goes to every workload."""
    given = _spelled_out(options)
    settings = config.model_dump()
    gate = settings["gate"]
    if given.pop("no_baseline", False):
        if "baseline" in given:
            raise InputError("--baseline and --no-baseline contradict each other. Give one.")
        gate.update(baseline=None, max_slowdown=None)

    for table in (*settings["workloads"], settings["matrix"], settings["run"], gate):
        table.update({name: value for name, value in given.items() if name in table})
    merged = _validated(settings)
    if limits := {name: given[name] for name in _LIMIT_OPTIONS if name in given}:
        # A limit given as an option holds for every row, in place of that limit wherever the file set it.
        kept = [
            threshold.model_dump(exclude=set(limits))
            for threshold in merged.gate.thresholds
            if threshold.limits.keys() - limits
        ]
        gate["thresholds"] = [*kept, limits]
        merged = _validated(settings)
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
    short_forms = (
        ("no_grad", "grad", False),
        ("no_timing", "timing", False),
        ("time_major", "layout", "time-major"),
    )
    for short, name, value in short_forms:
        if given.pop(short, False) and str(given.setdefault(name, value)).lower() != str(value).lower():
            raise InputError(f"{_flag(short)} contradicts {name} {given[name]!r}. Give one.")
    return given


def _flag(name: int | str) -> str:
    return "--" + str(name).replace("_", "-")


def _validated(settings: dict[str, Any]) -> Config:
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        location, problem = _problem(error)
        where = _flag(location[-1]) if location[-1] in OPTIONS else place(location)
        raise InputError(f"{where}: {problem}") from error


def _problem(error: ValidationError) -> tuple[tuple[int | str, ...], str]:
    """Like `complaint`, with a suggestion for a key that is unknown or in the wrong table."""
    first = error.errors()[0]
    if first["type"] != "extra_forbidden":
        return complaint(error)
    location, key = first["loc"][:-1], str(first["loc"][-1])
    here = _TABLES[tuple(part for part in location if isinstance(part, str))][1].model_fields
    if not get_close_matches(key.lower(), here, cutoff=0.85):
        for title, model in _TABLES.values():
            if close := get_close_matches(key.lower(), model.model_fields, n=1, cutoff=0.85):
                return location, f"unknown key {key!r}. Did you mean {close[0]!r}, which belongs in {title}?"
    return location, str(unknown_name("key", key, here))
