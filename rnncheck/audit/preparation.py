"""From a workload's options to a case: finding, drawing and loading its weights and inputs."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch

from rnncheck import catalog
from rnncheck.audit.case import Case, Draw, Objects, take_fingerprint
from rnncheck.audit.policy_head import policy_of
from rnncheck.audit.policy_program import default_modules, find_head, with_program
from rnncheck.cells.custom.cell import CustomCell
from rnncheck.cells.inputs import LayerInputs, along
from rnncheck.cells.network import Network, RandomInputs, draw_network
from rnncheck.cells.protocol import CellFactory, Layer, Sizes
from rnncheck.config.model import DRAWN, SIZES, Run, WorkloadConfig
from rnncheck.errors import InputError
from rnncheck.loaders.checkpoint import load_network, module_names
from rnncheck.loaders.containers import read
from rnncheck.loaders.inputs import input_width, is_recording, load_feed
from rnncheck.loaders.linear_inputs import linear_network
from rnncheck.loaders.recording import Recording
from rnncheck.schema.report import Workload

_CELL_SIZES = ("input_size", "heads", "key_size", "key_heads")
_SET_BY_WEIGHTS = ("hidden", "layers", "regime", "bidirectional", *_CELL_SIZES)
_SET_BY_INPUTS = ("input_size", "batch", "steps", "reset_prob")
_DRAWS = 3
_EVERY_MODULE = "all"


@dataclass(frozen=True)
class Source:
    """A cell of a workload, before anything is drawn."""

    cell: str
    network: Network | CellFactory
    """The user's, or the built-in cell to draw one of."""
    weights: Any
    """The file or the object that --weights gave, if any."""
    inputs: Any
    """A file or an object. None where they are to be drawn."""

    def with_defaults(self, config: WorkloadConfig, device: torch.device) -> WorkloadConfig:
        """`config` with every option set that this source leaves open. Any other that is set is refused."""
        defaults: dict[str, Any] = {**SIZES[device.type], **DRAWN}
        deciders: dict[str, str] = {}
        if isinstance(self.network, CellFactory):
            defaults |= {"draws": _DRAWS, **catalog.CELLS[self.cell].defaults.get(device.type, {})}
        else:
            defaults["draws"] = 1
            unweighted = "--inputs" if self.cell in catalog.CELLS else "your cell"
            deciders = dict.fromkeys(_SET_BY_WEIGHTS, unweighted if self.weights is None else "--weights")
        if self.inputs is not None:
            deciders = dict.fromkeys(_SET_BY_INPUTS, "--inputs") | deciders
        given = config.model_dump(exclude_defaults=True)
        for name, decider in deciders.items():
            if name in given:
                raise InputError(f"--{name.replace('_', '-')} cannot be set, since {decider} decides it.")
        if isinstance(self.network, Network) and self.inputs is not None and given.get("draws", 1) > 1:
            raise InputError("--draws has nothing to draw when both the weights and --inputs are given.")
        return config.model_copy(update={n: v for n, v in defaults.items() if n not in {*given, *deciders}})


def label(source: Any) -> str | None:
    """A file's name without its folder, or an object's type."""
    if source is None:
        return None
    if isinstance(source, Recording) and source.name:
        return source.name
    return Path(source).name if isinstance(source, str | Path) else f"<{type(source).__name__}>"


def _cell(name: str, objects: Objects) -> Network | CellFactory:
    if name in catalog.CELLS:
        return catalog.load(catalog.CELLS[name])
    cell = objects.cells[name] if name in objects.cells else catalog.load_users(name, "cell")
    if not isinstance(cell, CustomCell):
        raise InputError(
            f"the cell {name!r} is a {type(cell).__name__}. "
            "Make it a cell with rnncheck.as_cell(step, x, state)."
        )
    return Network((Layer(cell, cell.params),), mode=cell.mode, notes=cell.notes)


def _has_own_cell(cells: Sequence[str] | None) -> bool:
    return any(name not in catalog.CELLS for name in cells or ())


def _weights_and_inputs(
    config: WorkloadConfig, cells: Sequence[str] | None, objects: Objects
) -> tuple[Any, Any]:
    """A recording that is given as either is both."""
    weights = config.weights if objects.weights is None else objects.weights
    inputs = config.inputs if objects.inputs is None else objects.inputs
    only = weights if inputs is None else inputs if weights is None else None
    if only is not None and not _has_own_cell(cells) and is_recording(only):
        return only, only
    return weights, inputs


def for_each_module(
    config: WorkloadConfig, cells: Sequence[str] | None, objects: Objects
) -> list[WorkloadConfig]:
    """`config` alone, or with `--module all` a workload for each RNN, named after it."""
    weights, inputs = _weights_and_inputs(config, cells, objects)
    names = []
    if config.module is None:
        names = default_modules(weights, has_head=(config.head, objects.head) != (None, None))
    elif config.module.strip().lower() == _EVERY_MODULE and weights is not None:
        names = module_names(weights, inputs)
    prefix = f"{config.name} " if config.name else ""
    return [config.model_copy(update={"name": prefix + name, "module": name}) for name in names] or [config]


def _refuse_unused_options(config: WorkloadConfig, sources: list[Source], options: Sequence[str]) -> None:
    """Refuse each of these options that is set, and that none of the sources' cells takes."""
    cells = [source.cell for source in sources]
    for option in filter(lambda name: getattr(config, name), options):
        takers = [name for name, entry in catalog.CELLS.items() if option in catalog.load(entry).options]
        if not set(cells) & set(takers):
            flag = f"--{option.replace('_', '-')}"
            raise InputError(f"{cells[0]} has no {flag}, which is for the cells {', '.join(takers)}.")


def find_sources(config: WorkloadConfig, cells: Sequence[str] | None, objects: Objects) -> list[Source]:
    """The source of each of a workload's cells."""
    sources = _sources(config, cells, objects)
    _refuse_unused_options(config, sources, ["min_log_decay"])
    return sources


def _sources(config: WorkloadConfig, cells: Sequence[str] | None, objects: Objects) -> list[Source]:
    weights, inputs = _weights_and_inputs(config, cells, objects)
    has_own_cell = _has_own_cell(cells)
    if inputs is None and config.layout is not None:
        raise InputError("--layout needs --inputs.")
    if weights is None:
        needs_weights = config.head is not None and not catalog.names_code(config.head)
        if config.module is not None or (needs_weights and not has_own_cell):
            raise InputError(f"--{'head' if config.module is None else 'module'} needs --weights.")
        if inputs is not None and (linear := linear_network(read(inputs), None, cells)):
            return [Source(linear.recurrence.name, linear, None, inputs)]
        found = [Source(name, _cell(name, objects), None, inputs) for name in cells or catalog.DEFAULT_CELLS]
        if not has_own_cell:
            _refuse_unused_options(config, found, _CELL_SIZES)
        return found
    if has_own_cell:
        raise InputError("--weights cannot be set, since your cell has its own. Load them before as_cell.")
    network = load_network(weights, config.module, cells)
    cell = network.recurrence.name
    if cells is not None and cell not in cells:
        raise InputError(f"the weights are of a {cell.upper()}, which --cells {','.join(cells)} leaves out.")
    return [Source(cell, network, weights, inputs)]


# float64 values alive for each hidden unit of each step, rounded up from an LSTM's reference rollout.
_VALUES_WITH_GRAD, _VALUES_WITHOUT = 24, 14
_STATES_PER_STEP = 4  # Backward keeps those of √T steps.
_GRAPH_BYTES_PER_STEP = 16_000
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def host_bytes() -> float:
    if not hasattr(os, "sysconf"):
        return float("inf")
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else "max"
    return min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), float(limit.replace("max", "inf")))


def device_bytes(device: torch.device) -> int:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


@dataclass(frozen=True)
class Footprint:
    """A network's sizes, in real numbers."""

    inputs: int
    width: int
    layers: int
    """The number of layers, in which each direction counts."""
    weights: int
    state: int = 0

    @classmethod
    def of(cls, network: Network) -> "Footprint":
        recurrence, weights = network.recurrence, sum(weight.numel() for weight in network.weights())
        inputs, state = (sum(part.size for part in parts) for parts in (recurrence.inputs, recurrence.state))
        return cls(inputs, max(recurrence.width, recurrence.output.size), len(network.layers), weights, state)

    @classmethod
    def before_drawing(cls, sizes: Sizes, layers: int) -> "Footprint":
        """The footprint of an LSTM, which has the most weights."""
        weights = 4 * sizes.hidden * (sizes.input_size + sizes.hidden * (2 * layers - 1))
        return cls(sizes.input_size, sizes.hidden, layers, weights)


def needed_bytes(
    device: torch.device, size: Footprint, *, batch: int, steps: int, draws: int, grad: bool
) -> tuple[float, float]:
    """The memory needed on the host and on the GPU. `steps` are those of one call."""
    values = _VALUES_WITH_GRAD * size.layers if grad else _VALUES_WITHOUT
    per_step = size.width * (values + draws) + size.inputs * (4.5 + draws / 2)  # Draws are kept in fp32.
    states = size.state * size.layers * _STATES_PER_STEP * (math.isqrt(steps) if grad else 1)
    working = 8 * (batch * (steps * per_step + states) + 6 * size.weights)
    graph = grad * steps * size.layers * _GRAPH_BYTES_PER_STEP
    host = 4 * draws * size.weights + 8 * batch * steps * size.inputs + graph
    return (host, working) if device.type == "cuda" else (host + working, 0.0)


def fits_easily(device: torch.device, size: Footprint, steps: int, *, batch: int, draws: int) -> bool:
    """Whether forward calls of this length leave half of the memory free."""
    on_host, on_gpu = needed_bytes(device, size, batch=batch, steps=steps, draws=draws, grad=False)
    # Of all the GPU's memory, so that what else runs on it seldom changes the calls.
    gpu_room = min(torch.cuda.mem_get_info(device)[1] / 2, device_bytes(device)) if on_gpu else 0
    return on_host <= host_bytes() / 2 and on_gpu <= gpu_room


def check_fits(
    device: torch.device, size: Footprint, *, batch: int, steps: int, draws: int, grad: bool
) -> None:
    on_host, on_gpu = needed_bytes(device, size, batch=batch, steps=steps, draws=draws, grad=grad)
    needs = [("memory", on_host, host_bytes())]
    if device.type == "cuda":
        needs.append(("GPU memory", on_gpu, device_bytes(device)))
    for kind, needed, available in needs:
        if needed > available:
            also = ", or add --no-grad, which cuts the rollout into calls that fit" if grad else ""
            raise InputError(
                f"this workload needs about {needed / 2**30:,.1f} GiB of {kind} for its float64 reference, "
                f"and {available / 2**30:,.1f} GiB are available. Make it smaller{also}."
            )


LONG_EPISODE = 4
"""The long episode's length, in multiples of the workload's steps."""
_LONG_REGIME = "slow"


def _cut_note(what: str, steps: int, call_steps: int) -> list[str]:
    note = f"{what} does not fit in memory as one call, so backends get {call_steps:,} steps in each"
    return [note] if call_steps < steps else []


class _Preparation:
    """The steps from one source to its case."""

    def __init__(self, source: Source, config: Any, run: Run, device: torch.device) -> None:
        """`config` is a `WorkloadConfig` with its defaults filled in."""
        self.source, self.config, self.run, self.device = source, config, run, device

    def call_steps(self, size: Footprint, batch: int, steps: int, draws: int, *, grad: bool) -> int:
        """The length of a call to a backend: all the steps, unless they would fill half of the memory.

        Only a forward pass in one direction can be cut. Any other workload that does not fit is refused.
        """
        network = self.source.network
        is_bidirectional = (network if isinstance(network, Network) else self.config).bidirectional
        fits = partial(fits_easily, self.device, size, batch=batch, draws=draws)
        while not (grad or is_bidirectional) and steps > SIZES[self.device.type]["steps"] and not fits(steps):
            steps = -(-steps // 2)
        check_fits(self.device, size, batch=batch, steps=steps, draws=draws, grad=grad)
        return steps

    def network(self, regime: str, draw: int) -> Network:
        source, config = self.source, self.config
        if isinstance(source.network, Network):
            return source.network.bounded(config.min_log_decay)
        width = config.input_size or input_width(source.inputs)
        sizes = Sizes(width, config.hidden, config.heads, config.key_size, config.key_heads)
        # Before any weight is drawn. A file's own batch and length are checked once it has been read.
        footprint = Footprint.before_drawing(sizes, config.layers * (1 + config.bidirectional))
        self.call_steps(footprint, config.batch or 1, config.steps or 1, config.draws, grad=self.run.grad)
        return draw_network(
            source.network, sizes, config.layers, regime, config.seed, draw, config.bidirectional
        ).bounded(config.min_log_decay)

    def drawn_inputs(self, network: Network, draw: int) -> RandomInputs:
        config, state = self.config, network.initial_state(self.config.batch)
        return RandomInputs(
            network.recurrence, state, config.steps, config.reset_prob, config.seed, draw, config.regime
        )

    def own_inputs(self, network: Network) -> LayerInputs:
        source, layout = self.source, self.config.layout
        feed = load_feed(source.inputs, network, layout)
        time_major = isinstance(source.weights, torch.nn.RNNBase) and not source.weights.batch_first
        if time_major and layout is None and feed.batch > feed.steps and not is_recording(source.inputs):
            raise InputError(
                f"the module is time-major, and inputs of {list(feed.x.shape)} could be too. "
                'Say layout="time-major" or layout="batch-first".'
            )
        if feed.valid is None or network.bidirectional:
            return feed
        # Padding after a row's last valid step reaches nothing that is judged, unless it overflows.
        reaches = feed.valid.flip(1).cumsum(1).flip(1) > 0
        return replace(feed, inputs={name: x * along(reaches, x) for name, x in feed.inputs.items()})

    def long_episode(self, case: Case) -> Case:
        network, record = self.network(_LONG_REGIME, 0), case.record
        steps, regime = LONG_EPISODE * record.steps, record.regime and _LONG_REGIME
        inputs = replace(self.drawn_inputs(network, 0), steps=steps, reset_prob=0.0, regime=regime)
        record = record.model_copy(update={"steps": steps, "draws": 1, "resets": 0, "regime": regime})
        call_steps = self.call_steps(Footprint.of(network), record.batch, steps, 1, grad=False)
        return Case(record, (Draw(network, inputs),), call_steps, case.seed, known_stable=regime is not None)

    def case(self, head: Any) -> Case:
        source, config = self.source, self.config
        networks = [self.network(config.regime, draw) for draw in range(config.draws)]
        network, own = networks[0], isinstance(source.network, Network)
        feed = None if source.inputs is None else self.own_inputs(network)
        batch, steps = (feed.batch, feed.steps) if feed else (config.batch, config.steps)
        call_steps = self.call_steps(Footprint.of(network), batch, steps, config.draws, grad=self.run.grad)
        draws = tuple(Draw(each, feed or self.drawn_inputs(each, n)) for n, each in enumerate(networks))

        interval_over: Literal["weights", "inputs", "none"] = "none"
        draws_weights = not own and bool(network.weights())
        if (1 if draws_weights else batch) * config.draws > 1:
            interval_over = "weights" if draws_weights else "inputs"
        (fingerprint, has_resets), recurrence = take_fingerprint(draws), network.recurrence
        record = Workload(
            name=config.name,
            cell=source.cell,
            batch=batch,
            steps=steps,
            input_size=sum(part.size for part in recurrence.inputs),
            hidden=recurrence.width,
            layers=network.depth,
            bidirectional=network.bidirectional,
            sizes=dict(recurrence.sizes),
            regime=config.regime,
            weights=label(source.weights),
            module=network.name or None,
            inputs=label(source.inputs),
            head=head if isinstance(head, str) else getattr(head, "name", None) or label(head),
            draws=config.draws,
            interval_over=interval_over,
            long_steps=LONG_EPISODE * steps if self.run.long_episode and feed is None else None,
            call_steps=call_steps if call_steps < steps else None,
            notes=[*network.notes, *_cut_note("the rollout", steps, call_steps)],
            **fingerprint,
        )
        policy = policy_of(head, network, source.weights)
        case = Case(record, draws, call_steps, config.seed, has_resets, policy)
        if not record.long_steps:
            return case
        long = self.long_episode(case)
        record.long_call_steps = long.call_steps if long.streamed else None
        record.notes = [*record.notes, *_cut_note("the long episode", record.long_steps, long.call_steps)]
        return replace(case, long_episode=long)


def prepare(source: Source, config: Any, run: Run, objects: Objects, device: torch.device) -> Case:
    """The case of `source`. `config` is a named `WorkloadConfig` that has its defaults."""
    head = config.head if objects.head is None else objects.head
    preparation = _Preparation(source, config, run, device)
    if source.weights is None or not isinstance(source.network, Network):
        return preparation.case(head)
    head = find_head(head, source.network, source.weights, source.inputs)
    return with_program(preparation.case(head), source.weights, source.inputs)
