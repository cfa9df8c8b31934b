"""The audit and its gate, from Python."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from rnncheck import catalog
from rnncheck.config.load import OPTIONS, build_config
from rnncheck.config.model import Config
from rnncheck.errors import InputError, unknown_name
from rnncheck.gate import judge
from rnncheck.render import formats
from rnncheck.report import Report


def compare(**options: Any) -> Report:
    """Run an audit and judge it, as `rnncheck compare` does. Prints nothing.

    Options are the command's, with underscores: `compare(modes="ieee, tf32", max_rel_error=1e-3)`. Beyond
    file names, `weights` takes a module or a state dict; `inputs` a tensor, an array, a mapping or a
    recording; `head` a callable; `backends` callables, in a list or in a dict by name; and `cells` what
    `as_cell` returns, alone, in a list or in a dict by name.
    `thresholds` takes a list of dicts, as `[[gate.thresholds]]` in a config does.

    A failed gate raises nothing: see `report.gate`. Bad input raises `InputError`. After Ctrl-C, the
    `KeyboardInterrupt` has the finished rows as its `report`.
    """
    outputs = formats.OutputFiles.taken_from(options)
    if formats.STDOUT in outputs.targets.values():
        raise InputError("compare() prints nothing, so an output cannot be '-'. Give a file name.")
    with outputs:
        config, objects = _config_and_objects(options)
        outputs.check(*files_read(config))
        outputs.set_aside()
        return audit(config, outputs.save, objects)


def _config_and_objects(options: dict[str, Any]) -> tuple[Config, dict[str, Any]]:
    """The settings among `options`, and apart from them the Python objects, which no config can hold."""
    known = (*OPTIONS, "config", *formats.FORMATS)
    for name in options:
        if name not in known:
            raise unknown_name("option", name, known)
    file = options.pop("config", None)
    objects = {
        name: options.pop(name)
        for name in ("weights", "inputs", "head")
        if not isinstance(options.get(name), str | os.PathLike | None)
    }
    options["backends"], functions = _split_backends(options.get("backends"))
    options["cells"], own_cells = _split_cells(options.get("cells"))
    config = build_config(file, own_names=[*functions, *own_cells], **options)
    # An object overrides the config's file as a file name would.
    workloads = [workload.model_copy(update=dict.fromkeys(objects)) for workload in config.workloads]
    objects |= {"backends": functions, "cells": own_cells}
    return config.model_copy(update={"workloads": workloads}), objects


def _split_backends(given: Any) -> tuple[Any, dict[str, Callable[..., Any]]]:
    """The names for the matrix, and the callables behind those that are not built in."""
    if given is None or isinstance(given, str):
        return given, {}
    names, functions = [], {}
    for item in given if isinstance(given, list | tuple) else [given]:
        if isinstance(item, str):
            names.append(item)
            continue
        named = item if isinstance(item, Mapping) else {getattr(item, "__name__", type(item).__name__): item}
        for name, function in named.items():
            if not callable(function):
                raise InputError(f"backends takes names and callables, not {type(function).__name__}.")
            if not isinstance(name, str) or name.split() != [name] or "," in name:
                raise InputError(f"a backend's name is one word with no comma, which {name!r} is not.")
            if name.lower() in catalog.BACKENDS or name in functions:
                raise InputError(f"the backend name {name!r} is taken. Name yours: backends={{'mine': ...}}.")
            names.append(name)
            functions[name] = function
    return names, functions


def _split_cells(given: Any) -> tuple[Any, dict[str, Any]]:
    """The names for the matrix, and the cells behind those that are not built in."""
    if given is None or isinstance(given, str):
        return given, {}
    names: list[str] = []
    cells: dict[str, Any] = {}
    for item in given if isinstance(given, list | tuple) else [given]:
        if isinstance(item, str):
            names.append(item)
            continue
        named = item if isinstance(item, Mapping) else {getattr(item, "name", type(item).__name__): item}
        for wanted, cell in named.items():
            name = "-".join(re.split(r"[\s,:]+", str(wanted).strip().lower()))
            while name in catalog.CELLS or name in cells:
                name = f"own-{name}"
            names.append(name)
            cells[name] = cell
    return names, cells


def files_read(config: Config) -> list[str | None]:
    """The files that an audit with these settings reads, a model's external data included."""
    files = [config.gate.baseline]
    if sources := {path for w in config.workloads for path in (w.weights, w.inputs) if path}:
        from rnncheck.loaders.containers import files_of

        files += [file for source in sources for file in files_of(source)]
    return files


def audit(
    config: Config,
    deliver: Callable[[Report], None],
    objects: Mapping[str, Any] | None = None,
    progress: Callable[[int, int, str], None] | None = None,
    workers: int | None = None,
) -> Report:
    """Audit, judge, and hand the report to `deliver`. After Ctrl-C, that gets the rows that finished.

    `workers` is the command's `--workers`.
    """
    baseline = judge.load_baseline(config.gate)

    from rnncheck.audit.case import Objects
    from rnncheck.audit.run import Interrupted, run_audit

    try:
        report = run_audit(
            config,
            objects=Objects(**(objects or {})),
            progress=progress,
            before_rows=lambda plan: judge.check_plan(plan, baseline),
            workers=workers,
        )
    except Interrupted as interruption:
        interruption.report = interruption.report.judged(baseline)
        deliver(interruption.report)
        raise
    report = report.judged(baseline)
    deliver(report)
    return report
