"""A case, which is the networks and inputs that all rows of one cell get, and its fingerprint."""

import hashlib
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from rnncheck import catalog
from rnncheck.audit.blackbox import BlackBox
from rnncheck.audit.policy_head import Policy
from rnncheck.backends.decoding import Storage, step_by_step
from rnncheck.backends.protocol import Implementation, Request
from rnncheck.backends.reference import stepping
from rnncheck.backends.runner import Result, Runner
from rnncheck.backends.user import find_backend
from rnncheck.cells.inputs import LayerInputs, as_real
from rnncheck.cells.network import BLOCK, Network, RandomInputs
from rnncheck.errors import InputError, summary
from rnncheck.formats.codecs import WIDE
from rnncheck.formats.modes import EAGER, EXECUTIONS, MODES
from rnncheck.schema.report import Workload


@dataclass(frozen=True)
class Collector:
    """The way in which a policy's experience is collected, one step at a time."""

    run: Callable[..., Result] = stepping
    """A function of a network, a feed and `device`."""
    label: str | None = None
    """The setting that collects, or None for fp32 stepping."""


def find_collector(
    setting: str, like: Request, projection: str | None, functions: Mapping[str, Callable[..., Any]]
) -> Collector:
    """The collector of a backend, a mode and perhaps an execution. `like` is any row's request."""
    name, mode, execution = [*setting.split(), EAGER.name][:3]
    modes = MODES[mode], MODES[projection or mode]
    request = Request(*modes, like.device, like.network, like.batch, execution=EXECUTIONS[execution])

    def refusal(reason: str) -> InputError:
        return InputError(f'--collect "{setting}" cannot run: {reason.rstrip(".")}.')

    if request.network.bidirectional:
        raise refusal("a bidirectional network cannot take one step at a time")
    if request.execution.needs_16_bits and not request.mode.is_16_bit:
        raise refusal(f"{execution} needs the mode fp16 or bf16")
    entry = catalog.BACKENDS.get(name)
    backend = find_backend((entry and entry.collects_with) or name, functions)
    try:
        implementation = backend(request)
    except Exception as error:
        raise refusal(summary(error)) from error
    by_step = step_by_step(implementation, Storage.on(request.device, WIDE))

    def run(network: Network, feed: LayerInputs, device: torch.device) -> Result:
        try:
            return Runner(by_step, request, network, feed).run()
        except (Exception, SystemExit) as error:
            raise refusal(summary(error)) from error

    return Collector(run, f"{setting} (emulated)" if implementation.emulated else setting)


@dataclass(frozen=True)
class Objects:
    """The objects that a Python caller hands over in place of files and names."""

    weights: Any = None
    inputs: Any = None
    head: Callable[..., Any] | None = None
    backends: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    cells: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Draw:
    """One network with its inputs. Several show how much a figure varies."""

    network: Network
    inputs: RandomInputs | LayerInputs


@dataclass(frozen=True)
class Case:
    """The networks and inputs that one cell has in a workload."""

    record: Workload
    """The report's entry for it, as far as that is known before anything has run."""
    draws: tuple[Draw, ...]
    call_steps: int
    """The steps in each call to a backend. The state is carried from call to call."""
    seed: int
    has_resets: bool = False
    """Whether any falls after step 0."""
    policy: Policy | None = None
    long_episode: "Case | None" = None
    known_stable: bool = False
    """Whether its weights are drawn so that it cannot be chaotic, which spares the perturbed reference."""
    collector: Collector = field(default_factory=Collector)

    @property
    def network(self) -> Network:
        """The first draw's network, on which the probes and the checks are made."""
        return self.draws[0].network

    @property
    def streamed(self) -> bool:
        """Whether the rollout is cut into several calls, because one would not fit in memory."""
        return self.call_steps < self.record.steps

    @cached_property
    def _first_resets(self) -> Tensor | None:
        inputs = self.draws[0].inputs
        if isinstance(inputs, RandomInputs) and not inputs.reset_prob:  # Nothing need be drawn.
            return None
        return inputs.window(0, self.call_steps).resets

    def box(self, implementation: Implementation, request: Request) -> BlackBox:
        return BlackBox(implementation, request, self._first_resets, self.call_steps)


_DENSE_BYTES = 1 << 30
"""The size of a block of stored states up to which they are hashed as one for every step."""
_DRAWN_TOGETHER = 8 * BLOCK


def _hash(digest: "hashlib._Hash", tensors: Iterable[Tensor | None]) -> None:
    for tensor in tensors:
        digest.update(b"-" if tensor is None else str(tuple(tensor.shape)).encode())
        if tensor is not None:
            digest.update(as_real(tensor.detach()).contiguous().numpy().data)


def _stored_states(block: LayerInputs) -> Sequence[Tensor]:
    if block.stored is None:
        return ()
    if block.steps * sum(part.nbytes for part in block.state) <= _DENSE_BYTES:
        return block.stored.of_all_steps()
    used = block.stored.without_unused()
    return used.index, *used.states


def ages(feed: LayerInputs, before: Tensor) -> Tensor:
    """The number [B, T] of each step in its episode, from 1. `before` [B] is that of the step before."""
    steps = torch.arange(1, feed.steps + 1)
    if (resets := feed.episode_resets()) is None:
        return before[:, None] + steps
    starts = torch.where(resets.cpu(), steps - 1, -before[:, None])
    return steps - starts.cummax(1).values


class _Episodes:
    """The episodes' lengths, taken a block at a time. Padding is no part of an episode."""

    def __init__(self, batch: int) -> None:
        self.age = torch.zeros(batch, dtype=torch.long)
        self.judged = torch.zeros(batch, dtype=torch.long)
        """The age of each row's last valid step in its present episode."""
        self.ended: list[int] = []

    def add(self, block: LayerInputs) -> None:
        age = ages(block, self.age)
        number = (age == 1).cumsum(1)
        lengths = torch.zeros(block.batch, block.steps + 1, dtype=torch.long)
        lengths[:, 0] = self.judged
        lengths.scatter_reduce_(1, number, age if block.valid is None else age * block.valid, "amax")
        self.age, self.judged = age[:, -1], lengths.gather(1, number[:, -1:])[:, 0]
        lengths.scatter_(1, number[:, -1:], 0)
        self.ended += lengths[lengths > 0].tolist()

    def lengths(self) -> list[int]:
        """The length of every episode so far, the unfinished ones included."""
        return self.ended + self.judged[self.judged > 0].tolist()


def _blocks(inputs: RandomInputs | LayerInputs) -> Iterator[tuple[int, LayerInputs]]:
    """The blocks, each with its first step. Those of one window are drawn side by side."""
    for start in range(0, inputs.steps, _DRAWN_TOGETHER):
        window = inputs.window(start, start + _DRAWN_TOGETHER)
        for offset in range(0, window.steps, BLOCK):
            yield start + offset, window.window(offset, offset + BLOCK)


def take_fingerprint(draws: Sequence[Draw]) -> tuple[dict[str, Any], bool]:
    """The fields of `Workload` that identify these draws, and whether any reset falls after step 0."""
    weights, inputs, episodes = hashlib.sha256(), hashlib.sha256(), _Episodes(draws[0].inputs.batch)
    resets, has_resets = 0, False
    for index, draw in enumerate(draws):
        _hash(weights, draw.network.weights())
        _hash(inputs, draw.inputs.state)
        for start, block in _blocks(draw.inputs):
            _hash(inputs, [*block.inputs.values(), block.resets, block.valid, *_stored_states(block)])
            if not index:
                episodes.add(block)
            if block.resets is not None:
                resets += 0 if index else int(block.resets.sum())
                has_resets |= bool(block.resets[:, 0 if start else 1 :].any())
    lengths = episodes.lengths() or [0]
    fields = {
        "weights_hash": weights.hexdigest(),
        "inputs_hash": inputs.hexdigest(),
        "resets": resets,
        "median_episode": statistics.median_low(lengths),
        "longest_episode": max(lengths),
    }
    return fields, has_resets
