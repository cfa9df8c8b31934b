"""What a recording adds to an audit: the program's head, its own row and its collector."""

from dataclasses import replace
from typing import Any

import torch

from rnncheck import catalog
from rnncheck.audit.case import Case, find_collector
from rnncheck.backends.protocol import Request
from rnncheck.cells.network import Network
from rnncheck.config.model import Matrix
from rnncheck.errors import InputError
from rnncheck.formats.modes import EXECUTIONS, MODES
from rnncheck.loaders import recording
from rnncheck.loaders.checkpoint import load_network
from rnncheck.loaders.containers import read
from rnncheck.loaders.contents import Contents, label, value_of
from rnncheck.loaders.head import choose_linear, load_head
from rnncheck.loaders.inputs import is_recording
from rnncheck.policy.heads import HeadGraph
from rnncheck.schema.report import Workload

RowSetting = tuple[str, str, str, str | None]
"""A backend, a mode, an execution and a state dtype."""

_OTHER_WEIGHTS = (
    "These are not the weights that the recording was made with. Its inputs, states and head belong to the "
    "earlier policy: record again to audit this one as it runs."
)
_IN_FLOAT64 = (
    "The program runs in float64, which has no row. The row that is marked as yours runs its weights and "
    "inputs in fp32, so it shows what fp32 would cost."
)
_PLAIN_FP32 = [("torch-cpu", "ieee", "eager"), ("loop", "ieee", "eager")]


def default_modules(weights: Any, has_head: bool) -> list[str]:
    """The RNNs to audit where `rnncheck run` recorded several: all, or those that a given head is for."""
    if not is_recording(weights):
        return []
    contents = read(weights)
    programs = {name: recording.program(contents, name) for name in recording.feeds(contents)}
    names = [name for name, program in programs.items() if program and program.from_run]
    wanted = [name for name in names if not has_head or recording.head(contents, name)]
    return list(map(label, wanted)) if len(names) > 1 else []


def _was_recorded_with(network: Network, recorded: Contents, name: str) -> bool:
    """Whether `network` has the weights with which the RNN called `name` was recorded."""
    own = network.weights()
    others = load_network(recorded, label(name)).weights() if own else []
    return len(own) == len(others) and all(map(torch.equal, own, others))


def _is_part_of(graph: HeadGraph, recorded: Contents, layer: str) -> bool:
    """Whether `layer` names a linear layer within the recorded head."""
    weights = recording.weights(recorded)
    try:
        weight = value_of(weights, choose_linear(weights, layer).weight)
    except InputError:
        return False
    return any(constant.equal(weight) for constant in graph.constants.values())


def find_head(head: Any, network: Network, weights: Any, inputs: Any) -> Any:
    """`head` as `policy_of` takes it. The recorded head stands in for none, and for a layer of itself."""
    is_layer = isinstance(head, str) and not catalog.names_code(head)
    if (head is None or is_layer) and is_recording(inputs):
        recorded = read(inputs)
        name = recording.name_for(recorded, network.name)
        is_same_policy = weights is inputs or _was_recorded_with(network, recorded, name)
        graph = recording.head(recorded, name) if is_same_policy else None
        if graph is not None and (head is None or _is_part_of(graph, recorded, head)):
            return graph
    return load_head(weights, head, network.name) if is_layer else head


def with_program(case: Case, weights: Any, inputs: Any) -> Case:
    """`case` with what its recording says of the program, if its inputs are a recording."""
    if not is_recording(inputs):
        return case
    recorded, notes = read(inputs), list(case.record.notes)
    name = recording.name_for(recorded, case.network.name)
    if weights is not inputs and not _was_recorded_with(case.network, recorded, name):
        notes.append(_OTHER_WEIGHTS)
    program = recording.program(recorded, name)
    for setting in filter(None, (program.collection, program.training) if program else ()):
        is_known = setting.backend in catalog.BACKENDS and setting.mode in MODES
        if not (is_known and setting.execution in EXECUTIONS):
            raise recorded.error(f"this rnncheck does not know the recorded setting {setting.name!r}.")
    if program and program.own and program.own.dtype == "float64":
        notes.append(_IN_FLOAT64)
    replay = program and program.replay and program.replay.result
    record = case.record.model_copy(update={"program": program, "replay": replay, "notes": notes})
    return replace(case, record=record)


def with_own_setting(
    workload: Workload, settings: list[RowSetting], given: Matrix
) -> tuple[list[RowSetting], RowSetting | None]:
    """The settings of a workload's rows, and the program's own among them.

    After `rnncheck run` that one always runs, and first. Otherwise it is added if no rows were chosen.
    """
    program = workload.program
    if program is None or program.own is None:
        return settings, None
    own = (*program.own.row, None)
    is_chosen = given.backends or given.modes or given.executions or given.state_dtypes or given.projection
    if program.from_run:
        return list(dict.fromkeys([own, *settings])), own
    if is_chosen:
        return settings, None if given.projection else own
    return list(dict.fromkeys([*settings, own])), own


def with_own_collector(case: Case, like: Request) -> Case:
    """`case`, collected as its program collected before it trained."""
    program = case.record.program
    if not (program and program.collection and program.training) or case.network.bidirectional:
        return case
    if program.collection.row in _PLAIN_FP32 and not program.from_run:
        return case
    try:
        return replace(case, collector=find_collector(program.collection.name, like, None, {}))
    except InputError as error:
        notes = [*case.record.notes, f"fp32 stands in for the program's collection, since {error}"]
        return replace(case, record=case.record.model_copy(update={"notes": notes}))
