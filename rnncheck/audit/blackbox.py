"""A row's backend as something to experiment on."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rnncheck.backends.protocol import Plan, Request
from rnncheck.backends.runner import Outcome, Runner
from rnncheck.workload.feed import Feed
from rnncheck.workload.network import Network

SHORT = 8
"""Steps in which rounding has no time to build up."""

_PROJECTED_ROWS = 256


def planted_resets(batch: int, steps: int) -> Tensor:
    """A reset half-way along every other row."""
    resets = torch.zeros(batch, steps, dtype=torch.bool)
    resets[::2, steps // 2] = True
    return resets


@dataclass(frozen=True)
class BlackBox:
    plan: Plan
    request: Request
    steps: int
    """Of the audited workload."""

    def run(self, network: Network, feed: Feed, cotangent: Tensor | None = None) -> Outcome:
        return Runner(self.plan, self.request, network, feed).run(cotangent)

    @property
    def probe_steps(self) -> int:
        """Enough that the input product is a large matrix product, as in the rollout."""
        return min(self.steps, max(SHORT, _PROJECTED_ROWS // self.request.shape.batch))

    def first_step(self, network: Network, x: Tensor, state: tuple[Tensor, ...]) -> Tensor:
        """The output [B, H] of one step on x [B, I], in float64 on the CPU.

        The step opens a longer call, with resets if the workload has them, because libraries choose
        their kernels by the length and by whether the input is packed.
        """
        steps = self.probe_steps
        resets = planted_resets(len(x), steps) if self.request.shape.has_resets else None
        feed = Feed(x.unsqueeze(1).expand(-1, steps, -1), state, resets)
        return self.run(network, feed).y[:, 0].to("cpu", torch.float64)
