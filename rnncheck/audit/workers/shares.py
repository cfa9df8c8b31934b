"""Dividing an audit's rows among workers."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

import torch

from rnncheck import catalog
from rnncheck.audit.environment import takes_one_thread
from rnncheck.audit.plan import AuditPlan, Entry
from rnncheck.audit.preparation import Footprint, device_bytes, host_bytes, needed_bytes
from rnncheck.config.model import Config
from rnncheck.formats.modes import EAGER

_STEP_LOOPS = ("scan", "loop")
_BACKENDS = (*_STEP_LOOPS, "cudnn", "triton", "chunk", "log-scan")
"""All ours. Other people's code runs in the process where they can see it, and runs once."""
_FEWEST_STEPS = 20_000
"""Over all rows and draws. A smaller audit is over before workers would pay for their start."""
_CONTEXT_BYTES = 1 << 30
_WITH_THE_LONG_EPISODE = 1.25
"""Times the memory of the rollouts alone."""


@dataclass(frozen=True)
class Share:
    """Rows of one case. The worker that takes them computes the references that they need."""

    case: int
    rows: tuple[int, ...]
    """Places among the case's entries."""
    traces: bool = False
    """A row differentiates torch's scan."""
    part: Literal["all", "rollouts", "long episodes"] = "all"
    """`rollouts` is all but the long episodes."""


def allows_sharing(config: Config) -> bool:
    """Before it is resolved, a config may leave out what would forbid that."""
    return (
        set(config.matrix.backends or ()) <= set(_BACKENDS)
        and set(config.matrix.cells or ()) <= set(catalog.CELLS)
        and set(config.matrix.executions or ()) <= {EAGER.name}
        and config.run.collect is None
    )


def is_worth_sharing(layout: AuditPlan) -> bool:
    steps = sum(len(entries) * case.record.draws * case.record.steps for case, entries in layout.cases)
    return steps >= _FEWEST_STEPS


def _group(entry: Entry) -> Hashable:
    """Each step loop is a group. The other rows are too quick to pay for more than one reference."""
    if entry.asked.backend in _STEP_LOOPS and not entry.asked.state_dtype:
        with suppress(Exception):  # Its row will say why.
            if (implementation := entry.implement()).stepwise and not implementation.emulated:
                return implementation.same_as
    return None


def _in_groups(layout: AuditPlan, group_of: Callable[[Entry], Hashable]) -> list[Share]:
    shares = []
    for index, (_, entries) in enumerate(layout.cases):
        groups: dict[Hashable, list[int]] = {}
        for place, entry in enumerate(entries):
            groups.setdefault(group_of(entry), []).append(place)
        for places in groups.values():
            scans = any(entries[place].asked.backend == "scan" for place in places)
            shares.append(Share(index, tuple(places), traces=scans and layout.config.run.grad))
    return shares


def _with_long_episodes_apart(shares: list[Share], layout: AuditPlan) -> list[Share]:
    long = {
        index: Share(index, tuple(range(len(entries))), part="long episodes")
        for index, (case, entries) in enumerate(layout.cases)
        if case.long_episode
    }
    rollouts = [replace(share, part="rollouts") if share.case in long else share for share in shares]
    return [*rollouts, *long.values()]


def _needs(share: Share, layout: AuditPlan, device: torch.device) -> tuple[float, float]:
    """A worker's bytes on the host and on the GPU. It loads what this process has loaded."""
    import resource  # Windows has none, and no workers.

    case, grad = layout.cases[share.case][0], layout.config.run.grad
    if share.part == "long episodes" and case.long_episode:
        case, grad = case.long_episode, False
    record, loaded = case.record, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    sizes = {"batch": record.batch, "steps": case.call_steps, "draws": record.draws}
    on_host, on_gpu = needed_bytes(device, Footprint.of(case.network), **sizes, grad=grad)
    factor = _WITH_THE_LONG_EPISODE if share.part == "all" else 1
    return factor * on_host + loaded, factor * on_gpu + _CONTEXT_BYTES


def _how_many_fit(shares: Sequence[Share], layout: AuditPlan, device: torch.device) -> int:
    """At once, even if they are the largest."""
    needs = [_needs(share, layout, device) for share in shares]
    on_host, on_gpu = (sorted(each, reverse=True) for each in zip(*needs, strict=True))
    host_room = host_bytes() / 2  # That is all of the host's memory, and others need some.
    gpu_room = device_bytes(device) if device.type == "cuda" else float("inf")
    counts = range(len(shares) + 1)
    return max(n for n in counts if sum(on_host[:n]) <= host_room and sum(on_gpu[:n]) <= gpu_room)


def divide(layout: AuditPlan, device: torch.device, most: int) -> tuple[list[Share], int]:
    """The shares, and how many workers are to take them. There are none if fewer than two could work."""
    one_thread_each = all(takes_one_thread(device, case.record) for case, _ in layout.cases)
    if most < 2 or not (allows_sharing(layout.config) and one_thread_each):
        return [], 0
    groups, whole_cases = _in_groups(layout, _group), _in_groups(layout, lambda _: None)
    for shares in (_with_long_episodes_apart(groups, layout), groups, whole_cases):
        # Parts of a case each repeat its reference, which pays only if they all run at once.
        if (workers := min(most, _how_many_fit(shares, layout, device))) == len(shares):
            break
    return (shares, workers) if workers > 1 else ([], 0)
