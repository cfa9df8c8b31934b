"""Single steps from the reference's own states, where nothing has had time to accumulate or cancel."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from rnncheck.audit.blackbox import BlackBox
from rnncheck.audit.drift import relative_error
from rnncheck.backends.reference import reference
from rnncheck.workload.cells import CELLS, State
from rnncheck.workload.feed import Feed
from rnncheck.workload.network import Network
from rnncheck.workload.stack import biases

_SAMPLES, _SPAN = 8, 256
_NUDGE = 1e-6


@dataclass(frozen=True)
class OneStep:
    """Sampled steps of a network's first layer, with float64's answer to each."""

    network: Network
    starts: list[tuple[Tensor, State]]
    expected: Tensor
    slopes: Tensor
    """[values, 2]: the outputs' derivatives by the scale of the input and of the recurrent product."""

    @classmethod
    def sample(cls, whole: Network, feed: Feed, device: torch.device) -> "OneStep":
        network = whole.first_layer()
        stored = feed.stored and tuple(part[:, :, :1] for part in feed.stored)
        feed = Feed(feed.x, tuple(part[:1] for part in feed.state), feed.resets, stored)
        stride = max(1, min(feed.steps, _SPAN) // _SAMPLES)
        starts, state = [], feed.state
        for start in range(0, min(feed.steps, stride * _SAMPLES), stride):
            state = reference(network, feed.window(start, start + stride).starting_from(state), device).state
            x = feed.x[:, (start + stride) % feed.steps]
            starts.append((x.cpu(), tuple(part.to("cpu", torch.float32) for part in state)))

        weights = [weight.double() for weight in network.weights[0]]
        b_ih, b_hh = biases(weights)
        x = torch.cat([x for x, _ in starts]).double()
        state = tuple(torch.cat(parts, 1)[0].double() for parts in zip(*(s for _, s in starts), strict=True))

        def step(ih: float, hh: float) -> Tensor:
            products = linear(x * ih, weights[0], b_ih), linear(state[0] * hh, weights[1], b_hh)
            return CELLS[network.cell].update(*products, state)[0].flatten()

        up, down = 1 + _NUDGE, 1 - _NUDGE
        slopes = torch.stack([step(up, 1) - step(down, 1), step(1, up) - step(1, down)], 1) / (2 * _NUDGE)
        return cls(network, starts, step(1, 1), slopes)

    def fields(self, box: BlackBox) -> dict[str, Any]:
        """The one-step error, and the shrink of each product that best explains it."""
        found = torch.cat([box.first_step(self.network, *start) for start in self.starts]).flatten()
        fields: dict[str, Any] = {"step_rel_error": relative_error(found, self.expected)}
        sizes = self.slopes.norm(dim=0)
        if self.slopes.isfinite().all():
            # A product that does not move the outputs has no shrink to find.
            live = sizes > _NUDGE * self.expected.norm()
            fit = (
                torch.linalg.pinv(self.slopes[:, live] / sizes[live]) @ (found - self.expected) / sizes[live]
            )
            names = [name for name, moves in zip(("shrink_ih", "shrink_hh"), live, strict=True) if moves]
            fields |= dict(zip(names, fit.tolist(), strict=True))
        return fields
