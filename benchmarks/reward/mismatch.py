"""`ratio_spread` and `bias_spread` of trained agents, each on a rollout of its own."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, kl_divergence

from benchmarks.reward.agents import Agents
from benchmarks.reward.cells import State
from benchmarks.reward.layer import Weights
from benchmarks.reward.rollouts import Batch
from benchmarks.reward.tasks import Task
from rnncheck.policy.bias import bias_variance, jitters

Layer = Callable[[Weights, Tensor, State, Tensor], Tensor]
"""From the weights, x, the state and `keep`, to the outputs."""


class Subjects(NamedTuple):
    """Agents, and what their recurrent layer met in one rollout."""

    agents: Agents
    x: Tensor
    state: State
    keep: Tensor

    @classmethod
    @torch.no_grad()
    def of(cls, agents: Agents, batch: Batch) -> "Subjects":
        frozen = Agents(*(parameter.detach().clone() for parameter in agents))
        return cls(frozen, frozen.encode(batch.observations), batch.state, batch.keep)

    def pick(self, index: Tensor) -> "Subjects":
        agents = Agents(*(parameter[index] for parameter in self.agents))
        return Subjects(agents, self.x[index], tuple(part[index] for part in self.state), self.keep[index])


def policy(
    task: Task, subjects: Subjects, layer: Layer, weights: Sequence[Tensor], inputs: Sequence[Tensor]
) -> Distribution:
    x, *state = inputs
    return subjects.agents.distribution(task, layer(Weights(*weights), x, tuple(state), subjects.keep))


@torch.no_grad()
def ratio_spread(task: Task, subjects: Subjects, train: Layer, collect: Layer) -> Tensor:
    """The root of E[(ratio - 1)²], exact over the actions, as the audit defines it."""
    given = subjects.agents.layer, (subjects.x, *subjects.state)
    old, new = (policy(task, subjects, layer, *given) for layer in (collect, train))
    if isinstance(old, Categorical) and isinstance(new, Categorical):
        variance = (old.probs * (new.logits - old.logits).expm1().square()).sum(-1)
    else:
        variance = ((new.mean - old.mean) / old.stddev).square().sum(-1).expm1()
    return variance.view(len(subjects.x), -1).mean(1).sqrt().cpu()


@torch.no_grad()
def kl_spread(task: Task, subjects: Subjects, train: Layer, collect: Layer) -> Tensor:
    """The root of twice the KL divergence: `ratio_spread` to first order, without its heavy tail."""
    given = subjects.agents.layer, (subjects.x, *subjects.state)
    old, new = (policy(task, subjects, layer, *given) for layer in (collect, train))
    by_step = kl_divergence(old, new).view(*subjects.x.shape[:2], -1).sum(2)
    return (2 * by_step.mean(1)).clamp(min=0).sqrt().cpu()


@torch.no_grad()
def bias_spread(task: Task, subjects: Subjects, train: Layer, collect: Layer, bits: int | Tensor) -> Tensor:
    draws = torch.Generator(subjects.x.device).manual_seed(0)
    weights = jitters(subjects.agents.layer, bits, draws, keep_exact=False)
    inputs = jitters((subjects.x, *subjects.state), bits, draws, keep_exact=True)
    variance = bias_variance(
        (policy(task, subjects, collect, *given), policy(task, subjects, train, *given))
        for given in zip(weights, inputs, strict=True)
    )
    mean = variance.view(len(subjects.x), -1).mean(1)  # Noise can leave it just below zero.
    return torch.where(mean.isfinite(), mean.clamp(min=0).sqrt(), torch.nan).cpu()
