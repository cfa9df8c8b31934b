"""Telling a wrong computation from rounding, on a few steps in which rounding cannot build up."""

from dataclasses import replace

import torch
from torch import Tensor

from rnncheck.audit.blackbox import SHORT, BlackBox, planted_resets
from rnncheck.audit.drift import relative_error, worst_gradient
from rnncheck.backends.reference import reference, twin_of
from rnncheck.precision.modes import TF32
from rnncheck.workload.feed import Feed
from rnncheck.workload.network import Network

_MARGIN = 10
"""How many times its share of rounding an error may be."""


def short_feed(feed: Feed, has_resets: bool) -> Feed:
    """The first inputs of `feed`, from a state that is not zero, and with resets if it has any."""
    generator = torch.Generator().manual_seed(0)

    def noise(like: Tensor) -> Tensor:
        return torch.rand(like.shape, generator=generator) - 0.5

    feed = feed.window(0, SHORT)
    resets = planted_resets(feed.batch, feed.steps) if has_resets else None
    stored = tuple(map(noise, feed.stored)) if has_resets and feed.stored else None
    return Feed(feed.x, tuple(map(noise, feed.state)), resets, stored)


def _gate_size(network: Network, feed: Feed) -> float:
    """About how large the gates' inputs are, and so how much one rounding moves them."""
    sizes = [1.0]
    for index, (w_ih, w_hh, *_) in enumerate(network.weights):
        x = float(feed.x.double().square().mean()) if index < network.directions else 1.0
        sizes.append(float((w_ih.double().square().sum(1) * x + w_hh.double().square().sum(1)).mean().sqrt()))
    return max(sizes)


def _off(found: float, allowed: float) -> str:
    return f"off by {found:.1e}, where rounding allows {allowed:.1e}"


class Referee:
    """Judges one backend, allowing for operands of `bits` mantissa bits, or TF32's if that is fewer."""

    def __init__(self, box: BlackBox, network: Network, feed: Feed, bits: int) -> None:
        self.box, self.network = box, network
        self.feed = short_feed(feed, box.request.shape.has_resets)
        unit = 2.0 ** -(min(bits, TF32.bits) + 1)
        self.twin = twin_of(network, unit)
        self.floor = unit * _gate_size(network, self.feed)

    def _allowed(self, twin_error: float) -> float:
        return _MARGIN * (self.floor + twin_error)

    def _forward_fault(self, feed: Feed) -> tuple[str, str] | None:
        """Where the forward pass first goes wrong, and by how much."""
        device = self.box.request.device
        found = self.box.run(self.network, feed)
        expected, perturbed = reference(self.network, feed, device), reference(self.twin, feed, device)
        places = [f"from step {t + 1}" for t in range(feed.steps)] + ["in the final h", "in the final c"]
        series = ([*outcome.y.unbind(1), *outcome.state] for outcome in (found, expected, perturbed))
        twin_error = 0.0
        for place, y, r, twin in zip(places, *series, strict=False):
            twin_error = max(twin_error, relative_error(twin, r))
            if (error := relative_error(y, r)) > self._allowed(twin_error) and y.isfinite().all():
                return place, _off(error, self._allowed(twin_error))
        return None

    def forward_fault(self) -> str | None:
        if (fault := self._forward_fault(self.feed)) is None:
            return None
        place, size = fault
        if self.feed.resets is not None and not self._forward_fault(replace(self.feed, resets=None)):
            place = "around resets, though right without them"
        return f"wrong {place}: {size}"

    def gradient_fault(self, rollout_error: float) -> str | None:
        if rollout_error <= self._allowed(0.0):
            return None
        device, feed = self.box.request.device, self.feed
        shape = (feed.batch, feed.steps, self.network.directions * self.network.hidden)
        cotangent = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)
        expected = reference(self.network, feed, device, cotangent).grads
        allowed = self._allowed(
            worst_gradient(reference(self.twin, feed, device, cotangent).grads, expected)[1]
        )
        found = self.box.run(self.network, feed, cotangent).grads
        name, error = worst_gradient(found, expected)
        if error > allowed and found[name].isfinite().all():
            return f"wrong gradient of {name} within {feed.steps} steps: {_off(error, allowed)}"
        return None
