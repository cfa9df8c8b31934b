"""The audit's plan: from a config to the sources of weights and inputs, and the rows to run."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from rnncheck import catalog
from rnncheck.audit.blackbox import BlackBox
from rnncheck.audit.case import Case, Objects, find_collector
from rnncheck.audit.environment import threads_for
from rnncheck.audit.policy_program import with_own_collector, with_own_setting
from rnncheck.audit.preparation import find_sources, for_each_module, prepare
from rnncheck.backends.decoding import decoding
from rnncheck.backends.kernel import KernelBackend
from rnncheck.backends.protocol import Backend, Implementation, Request, Unsupported
from rnncheck.backends.user import find_backend
from rnncheck.config.model import Config, Matrix, WorkloadConfig
from rnncheck.errors import InputError
from rnncheck.formats.flags import resolve
from rnncheck.formats.modes import EAGER, EXECUTIONS, IEEE, MODES
from rnncheck.schema.labels import setting
from rnncheck.schema.row import RowSpec


@dataclass(frozen=True)
class Entry:
    """A row, before it runs."""

    asked: RowSpec
    backend: Backend
    request: Request

    @property
    def label(self) -> str:
        return f"{self.asked.cell} {setting(self.asked)}"

    def implement(self, case: Case | None = None) -> Implementation:
        """The implementation for the row's own case, or for another such as its long episode."""
        request = self.request_for(case) if case else self.request
        if request.execution.needs_16_bits and not request.mode.is_16_bit:
            raise Unsupported(f"{request.execution.name} needs the mode fp16 or bf16")
        implementation = self.backend(request)
        return (
            decoding(implementation, request, request.state_dtype) if request.state_dtype else implementation
        )

    def identity(self, implementation: Implementation) -> Hashable:
        """The key in which rows agree that are one computation."""
        same_as = implementation.same_as
        return self.label if same_as is None else (same_as, self.asked.execution)

    def untimed_box(self, case: Case) -> BlackBox:
        """The row implemented anew for `case`, since backends pick kernels by whether there are resets."""
        return case.box(self.implement(case), self.request_for(case))

    def request_for(self, case: Case) -> Request:
        """The row's request for untimed calls on `case`."""
        return replace(
            self.request,
            network=case.network,
            batch=case.record.batch,
            has_resets=case.has_resets,
            timed=False,
        )


@dataclass(frozen=True)
class AuditPlan:
    """Every case of an audit, with its rows."""

    config: Config
    """The config with every default filled in."""
    cases: list[tuple[Case, list[Entry]]]


def _distinct(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))


def _with_record(case: Case, **fields: Any) -> Case:
    return replace(case, record=case.record.model_copy(update=fields))


def _with_axes(case: Case, matrix: Matrix, device: torch.device) -> Case:
    """`case`, with the backends and the modes of its rows in its record."""
    network, usual = case.network, catalog.CELLS.get(case.record.cell, catalog.CUSTOM_CELL)
    backends, modes = network.backends or usual.backends, usual.modes
    if case.record.program and case.record.program.from_run:  # scan takes longer than all the rest.
        backends = tuple("loop" if name == "scan" else name for name in backends)
    if network.backends and not matrix.backends:
        modes = network.modes or modes
    if matrix.executions != [EAGER.name]:
        # Executions differ where 16 bits are in play, and only the step loop supports them all.
        backends, modes = ("loop",), ("bf16",)
    names = matrix.modes or ([network.mode] if network.mode else modes)
    resolved = _distinct(resolve(name, device).name for name in names)
    return _with_record(case, backends=list(matrix.backends or backends), modes=resolved)


def _without_refused_fp32(case: Case, config: Config, objects: Objects, device: torch.device) -> Case:
    """`case`, with only its 16-bit default modes if every backend is a kernel that refuses fp32."""
    record, notes = case.record, list(case.record.notes)
    in_16_bits = [name for name in record.modes or () if MODES[name].is_16_bit]
    if config.matrix.modes or not in_16_bits:
        return case
    request = Request(IEEE, IEEE, device, case.network, record.batch, grad=config.run.grad)
    for name in record.backends or ():
        backend = find_backend(name, objects.backends)
        with threads_for(device, record):
            refusal = backend.refusal_of(request) if isinstance(backend, KernelBackend) else None
        if refusal is None:
            return case
        notes.append(f"{name} refuses fp32 inputs ({refusal}), so it is audited in 16 bits only")
    return _with_record(case, modes=in_16_bits, notes=notes)


def _entries(
    case: Case, matrix: Matrix, given: Config, objects: Objects, device: torch.device
) -> list[Entry]:
    """The rows of a case. `matrix` is resolved, and `given` is as the user wrote it."""
    record, entries = case.record, []
    settings = matrix.settings(record.backends, record.modes)
    if matrix.state_dtypes and not any(state_dtype for *_, state_dtype in settings):
        raise InputError("--state-dtypes needs a backend that takes one step at a time, such as loop.")
    if matrix.state_every and not matrix.state_dtypes:
        raise InputError("--state-every needs --state-dtypes, which say how the state is stored.")
    if (matrix.state_every or 1) > case.call_steps:
        raise InputError(f"--state-every cannot exceed the {case.call_steps:,} steps of one call.")
    for name in filter(catalog.names_code, matrix.state_dtypes or ()):
        catalog.load_users(name, "state dtype")  # So that a wrong name is refused before anything runs.
    settings, own = with_own_setting(record, settings, given.matrix)
    for backend, mode, execution, state_dtype in settings:
        is_own = (backend, mode, execution, state_dtype) == own
        projection = None if is_own else matrix.projection
        asked = RowSpec(
            workload=record.name,
            cell=record.cell,
            backend=backend,
            mode=mode,
            execution=execution,
            projection=projection,
            state_dtype=state_dtype,
            state_every=matrix.state_every if state_dtype else None,
            own=is_own,
        )
        modes = MODES[mode], MODES[projection or mode]
        request = Request(
            *modes, device, case.network, record.batch, case.has_resets, EXECUTIONS[execution], state_dtype
        )
        request = replace(request, state_every=asked.state_every or 1, grad=given.run.grad)
        entries.append(Entry(asked, find_backend(backend, objects.backends), request))
    return entries


def _named(workloads: list[WorkloadConfig]) -> list[WorkloadConfig]:
    taken, named = {workload.name for workload in workloads}, []
    for number, workload in enumerate(workloads, 1):
        name = "default" if len(workloads) == 1 else f"workload-{number}"
        while name in taken:
            name += "'"
        named.append(workload if workload.name else workload.model_copy(update={"name": name}))
    return named


def _common_options(configs: Sequence[WorkloadConfig]) -> WorkloadConfig:
    """The options that a workload's cells agree on. Each may have defaults of its own."""
    first, *others = configs
    differing = [name for name, value in first if any(getattr(other, name) != value for other in others)]
    return first.model_copy(update=dict.fromkeys(differing))


def plan_audit(config: Config, objects: Objects, device: torch.device) -> AuditPlan:
    """Load and check everything that the audit needs, and run nothing."""
    matrix = config.matrix
    projection = matrix.projection and resolve(matrix.projection, device).name
    matrix = matrix.model_copy(
        update={"executions": matrix.executions or [EAGER.name], "projection": projection}
    )
    cells, workloads, cases = matrix.cells, [], []
    asked = [each for given in config.workloads for each in for_each_module(given, cells, objects)]
    for workload in _named(asked):
        sources = find_sources(workload, cells, objects)
        filled_in = [source.with_defaults(workload, device) for source in sources]
        workloads.append(_common_options(filled_in))
        for source, options in zip(sources, filled_in, strict=True):
            case = _with_axes(prepare(source, options, config.run, objects, device), matrix, device)
            cases.append(_without_refused_fp32(case, config, objects, device))

    axes = {
        "backends": _distinct(name for case in cases for name in case.record.backends or ()),
        "modes": _distinct(name for case in cases for name in case.record.modes or ()),
    }
    matrix = matrix.model_copy(update={"cells": _distinct(case.record.cell for case in cases), **axes})
    planned = []
    for case in cases:
        # A record keeps an axis only where it differs from the whole audit's.
        case = _with_record(case, **{axis: None for axis in axes if getattr(case.record, axis) == axes[axis]})
        entries = _entries(case, matrix, config, objects, device)
        if collect := config.run.collect:
            collector = find_collector(collect, entries[0].request, projection, objects.backends)
            case = replace(case, collector=collector)
        else:
            case = with_own_collector(case, entries[0].request)
        planned.append((case, entries))
    return AuditPlan(config.model_copy(update={"workloads": workloads, "matrix": matrix}), planned)
