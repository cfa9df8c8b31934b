"""From a source and its options to a case: drawing, loading and sizing, before anything runs."""

from dataclasses import replace
from typing import Any, Literal

import torch

from rnncheck.audit.cases.case import Case, Census, Draw, Objects
from rnncheck.audit.cases.census import take_census
from rnncheck.audit.cases.heads import policy_of
from rnncheck.audit.cases.memory import Footprint, check_fits
from rnncheck.audit.cases.sources import Source, label
from rnncheck.config.defaults import SIZES
from rnncheck.config.model import Run
from rnncheck.errors import InputError
from rnncheck.files.head import load_head
from rnncheck.files.inputs import input_width, is_recording, load_feed
from rnncheck.recurrences.feed import Feed, along
from rnncheck.recurrences.network import Network
from rnncheck.recurrences.protocol import Sizes
from rnncheck.recurrences.synthetic import RandomInputs, draw_network
from rnncheck.schema.report import Workload

LONG_EPISODE = 4
"""Times the workload's steps."""
_LONG_REGIME = "slow"


class _Preparation:
    def __init__(self, source: Source, config: Any, run: Run, device: torch.device) -> None:
        """`config` is a `WorkloadConfig` with its defaults filled in."""
        self.source, self.config, self.run, self.device = source, config, run, device

    def call_steps(self, footprint: Footprint, batch: int, steps: int, bidirectional: bool) -> int:
        """The length of a call to a backend. Refuses a workload that does not fit in memory."""
        if not (self.run.grad or bidirectional):
            steps = min(steps, SIZES[self.device.type]["steps"])
        check_fits(
            self.device, footprint, batch=batch, steps=steps, draws=self.config.draws, grad=self.run.grad
        )
        return steps

    def network(self, regime: str, draw: int) -> Network:
        source, config = self.source, self.config
        if isinstance(source.network, Network):
            return source.network
        width = config.input_size or input_width(source.inputs)
        sizes = Sizes(width, config.hidden, config.heads, config.key_size)
        # Before any weight is drawn. A file's own batch and length are checked once it has been read.
        footprint = Footprint.before_drawing(sizes, config.layers * (1 + config.bidirectional))
        self.call_steps(footprint, config.batch or 1, config.steps or 1, config.bidirectional)
        return draw_network(
            source.network, sizes, config.layers, regime, config.seed, draw, config.bidirectional
        )

    def drawn_inputs(self, network: Network, draw: int) -> RandomInputs:
        config, state = self.config, network.initial_state(self.config.batch)
        return RandomInputs(
            network.recurrence, state, config.steps, config.reset_prob, config.seed, draw, config.regime
        )

    def own_inputs(self, network: Network) -> Feed:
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
        call_steps = steps if network.bidirectional else case.call_steps
        return Case(record, (Draw(network, inputs),), call_steps, case.seed, known_stable=regime is not None)

    def case(self, head: Any, census: Census | None) -> Case:
        source, config = self.source, self.config
        networks = [self.network(config.regime, draw) for draw in range(config.draws)]
        network, own = networks[0], isinstance(source.network, Network)
        feed = None if source.inputs is None else self.own_inputs(network)
        batch, steps = (feed.batch, feed.steps) if feed else (config.batch, config.steps)
        call_steps = self.call_steps(Footprint.of(network), batch, steps, network.bidirectional)
        draws = tuple(Draw(each, feed or self.drawn_inputs(each, n)) for n, each in enumerate(networks))

        interval_over: Literal["weights", "inputs", "none"] = "none"
        draws_weights = not own and bool(network.weights())
        if (1 if draws_weights else batch) * config.draws > 1:
            interval_over = "weights" if draws_weights else "inputs"
        census, recurrence = census or take_census(draws), network.recurrence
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
            resets=census.resets,
            median_episode=census.median_episode,
            longest_episode=census.longest_episode,
            regime=config.regime,
            weights=label(source.weights),
            module=network.name or None,
            inputs=label(source.inputs),
            head=head if isinstance(head, str) else getattr(head, "name", None) or label(head),
            draws=config.draws,
            interval_over=interval_over,
            weights_hash=census.weights_hash,
            inputs_hash=census.inputs_hash,
            long_steps=LONG_EPISODE * steps if self.run.long_episode and feed is None else None,
            notes=list(network.notes),
        )
        policy = policy_of(head, network, source.weights)
        case = Case(record, draws, call_steps, config.seed, census, policy)
        return replace(case, long_episode=self.long_episode(case)) if record.long_steps else case


def prepare(
    source: Source,
    config: Any,
    run: Run,
    objects: Objects,
    device: torch.device,
    census: Census | None = None,
) -> Case:
    """`config` is a named `WorkloadConfig` that has `source`'s defaults. `census` spares taking it again."""
    head = config.head if objects.head is None else objects.head
    if isinstance(head, str) and source.weights is not None:
        head = load_head(source.weights, head)
    return _Preparation(source, config, run, device).case(head, census)
