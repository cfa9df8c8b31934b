"""What a row's outputs do to a policy, against the outputs with which experience was collected."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, Normal, kl_divergence

from rnncheck.audit.blackbox import BlackBox, ratio
from rnncheck.audit.case import Case
from rnncheck.audit.checks.context import RowContext
from rnncheck.audit.policy_head import Policy, valid_steps
from rnncheck.audit.reference import ReferenceSegment
from rnncheck.backends.runner import Result
from rnncheck.cells.inputs import LayerInputs, State, Stored
from rnncheck.cells.network import Network
from rnncheck.formats.modes import BF16
from rnncheck.policy.bias import bias_variance, jitters, repeatable_sample
from rnncheck.schema.figures import PolicyFigures

_NO_ACTIONS = dict.fromkeys(
    ("policy_kl", "ratio_spread", "bias_spread", "ratio_worst", "changed_actions"),
    "a value head has no actions",
)


def _per_step(values: Tensor) -> Tensor:
    """The sum over the independent parts of each step's action."""
    return values.reshape(len(values), -1).sum(1)


def _ratio_less_one(old: Distribution, new: Distribution, action: Tensor) -> Tensor:
    return _per_step(new.log_prob(action) - old.log_prob(action)).double().expm1()


def _ratio_variance(old: Distribution, new: Distribution) -> Tensor:
    """E[(new(a) / old(a) - 1)²] for a drawn from `old`: exact where it can be, else one sample a step."""
    if isinstance(old, Categorical) and isinstance(new, Categorical):
        terms = torch.where(old.probs > 0, old.probs * (new.logits - old.logits).expm1().square(), 0.0)
        return _per_step(terms.sum(-1).log1p()).expm1()
    if isinstance(old, Normal) and isinstance(new, Normal) and torch.equal(old.scale, new.scale):
        return _per_step(((new.loc - old.loc) / old.scale).square()).expm1()
    return _ratio_less_one(old, new, repeatable_sample(old)).square()


class _RelativeError:
    def __init__(self) -> None:
        self.error = self.size = 0.0

    def add(self, found: Tensor, expected: Tensor) -> None:
        self.error += float((found.double() - expected).square().sum())
        self.size += float(expected.double().square().sum())

    @property
    def value(self) -> float:
        return math.sqrt(ratio(self.error, self.size))


class SteppingGap:
    """Sums, over segments, of how far a row is from the path on which experience was collected."""

    def __init__(self, policy: Policy | None, collected_by: str | None = None) -> None:
        self.policy, self.collected_by = policy, collected_by
        self.outputs, self.values = _RelativeError(), _RelativeError()
        self.kl = self.variance = self.worst = 0.0
        self.changed: int | None = None
        self.steps = self.decisions = 0
        """`decisions` counts the steps at which the policy acted."""

    @classmethod
    def of(cls, box: BlackBox, case: Case) -> "SteppingGap":
        return cls(case.policy, case.collector.label)

    def add(self, segment: ReferenceSegment, result: Result) -> None:
        if segment.stepped is not None:
            self.add_outputs(result.y, segment.stepped, segment.feed.valid, segment.start)

    def add_outputs(self, found: Tensor, stepped: Tensor, valid: Tensor | None, start: int = 0) -> None:
        found = found.to(stepped.device)
        found_steps, stepped_steps = valid_steps(found, valid), valid_steps(stepped, valid)
        self.outputs.add(found_steps, stepped_steps)
        self.steps += len(found_steps)
        if self.policy is None or not len(found_steps) or not math.isfinite(self.outputs.error):
            return
        if self.policy.values is not None:
            self.values.add(self.policy.values(found_steps), self.policy.values(stepped_steps))
        old, new = (self.policy.distribution(y, valid, start) for y in (stepped, found))
        if old is not None and new is not None:
            self._add_actions(old, new)

    def _add_actions(self, old: Distribution, new: Distribution) -> None:
        divergences = kl_divergence(old, new).double()
        self.kl += float(divergences.sum())
        self.decisions += len(divergences)
        if math.isnan(self.kl):
            return
        self.variance += float(_ratio_variance(old, new).sum())
        self.worst = max(self.worst, float(_ratio_less_one(old, new, repeatable_sample(old)).abs().max()))
        if isinstance(old, Categorical) and isinstance(new, Categorical):
            differs = _per_step(old.logits.argmax(-1) != new.logits.argmax(-1))
            self.changed = (self.changed or 0) + int(differs.count_nonzero())

    def figures(self) -> PolicyFigures:
        if not self.steps:
            return PolicyFigures()
        figures = PolicyFigures(stepping_error=self.outputs.value, collected_by=self.collected_by)
        if self.policy is None or not math.isfinite(self.outputs.error):
            return figures
        figures.policy_part = self.policy.part
        if self.policy.values is not None:
            figures.value_error = self.values.value
        if not self.policy.has_actions:
            figures.reasons = _NO_ACTIONS
        elif self.decisions and not math.isnan(self.kl):
            figures.policy_kl = max(self.kl / self.decisions, 0.0)
            figures.ratio_spread = math.sqrt(self.variance / self.decisions)
            if not math.isfinite(self.variance):
                figures.reasons = {"ratio_spread": "the ratio is so far from 1 that its spread overflows"}
            figures.ratio_worst = self.worst
            figures.changed_actions = None if self.changed is None else self.changed / self.decisions
        return figures


_Run = Callable[[Network, LayerInputs], Result]

NEGLIGIBLE = 1e-6
"""A `ratio_spread` that is not worth eight more rollouts to split. All of it is counted as bias."""


def _jittered_networks(network: Network, bits: int, draws: torch.Generator) -> Iterator[Network]:
    def replaced(weights: Iterator[Tensor], name: str, value: Tensor) -> Tensor:
        jittered = next(weights)
        return value if name in network.recurrence.constants else jittered

    for weights in jitters(network.weights(), bits, draws, keep_exact=False):
        yield network.with_weights(partial(replaced, iter(weights)))


def _jittered_feeds(feed: LayerInputs, bits: int, draws: torch.Generator) -> Iterator[LayerInputs]:
    groups = tuple(feed.inputs.values()), feed.state, feed.stored.states if feed.stored else ()
    jittered = [jitters(group, bits, draws, keep_exact=True) for group in groups]
    for inputs, state, stored in zip(*jittered, strict=True):
        yield replace(
            feed,
            inputs=dict(zip(feed.inputs, inputs, strict=True)),
            state=tuple(state),
            stored=feed.stored and Stored(tuple(stored), feed.stored.index),
        )


def _policies(case: Case, run: _Run, bits: int) -> Iterator[list[Distribution]]:
    """The policy on every jitter, for each call's worth of steps. Every `run` meets the same jitters."""
    assert case.policy is not None
    inputs, draws = case.draws[0].inputs, torch.Generator().manual_seed(0)
    networks = list(_jittered_networks(case.network, bits, draws))
    states: list[State | None] = [None] * len(networks)
    for start in range(0, inputs.steps, case.call_steps):
        policies = []
        for n, feed in enumerate(_jittered_feeds(inputs.window(start, start + case.call_steps), bits, draws)):
            result = run(networks[n], feed.starting_from(states[n]))
            states[n] = tuple(part.clone() for part in result.state)
            if (policy := case.policy.distribution(result.y, feed.valid, start)) is not None:
                policies.append(policy)
        if policies:
            yield policies


def _collected(finished: RowContext, bits: int) -> Iterable[list[Distribution]]:
    """The collector's policies. They are kept for all the rows, unless the rollout is too long."""
    case = finished.case
    policies = _policies(case, partial(case.collector.run, device=finished.box.request.device), bits)
    if case.streamed:
        return policies
    return finished.check_inputs.keep((_collected, bits), lambda: list(policies))


def bias_figures(finished: RowContext) -> PolicyFigures | None:
    """A row's `bias_spread`, if it has a policy with actions."""
    row = finished.row
    if row.policy_kl is None:
        return None
    whole = math.inf if row.ratio_spread is None else row.ratio_spread
    if whole <= NEGLIGIBLE:
        return PolicyFigures(bias_spread=whole)
    bits = min([BF16.bits, *(product.bits for product in row.products.values() if product.bits)])
    total, steps = 0.0, 0
    trained = _policies(finished.case, finished.box.run, bits)
    for old, new in zip(_collected(finished, bits), trained, strict=True):
        variance = bias_variance(zip(old, new, strict=True))
        total, steps = total + float(variance.sum()), steps + len(variance)
    if not math.isfinite(total):
        reason = "the policy is not finite once its weights are jittered"
        return PolicyFigures(reasons={"bias_spread": reason})
    # This is a mean over jitters. The weights at hand may happen to round better than that.
    return PolicyFigures(bias_spread=min(math.sqrt(max(total / steps, 0.0)), whole))
