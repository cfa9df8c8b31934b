"""The float64 answer to a workload, and how sensitive the workload is to rounding."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from rnncheck.audit.drift import judged
from rnncheck.audit.subject import Subject
from rnncheck.backends.reference import reference, stepping, twin_of
from rnncheck.backends.runner import Outcome
from rnncheck.workload.cells import State
from rnncheck.workload.feed import Feed
from rnncheck.workload.network import Network
from rnncheck.workload.synthetic import draw_cotangent

FP32_UNIT = 2.0**-24

CHAOS = 1000
"""An amplification past this turns one TF32 rounding into an error as large as the outputs."""

_LARGEST_GRADIENT = 1e12


@dataclass(frozen=True)
class Segment:
    """One call's worth of one draw, on the audit's device."""

    draw: int
    start: int
    last: bool
    network: Network
    feed: Feed
    """Its state is the one before step 0 of the draw."""
    expected: Outcome
    cotangent: Tensor | None
    """Gradients are audited on the first draw."""
    stepped: Tensor | None
    """The outputs of fp32 stepping, on the first draw of a network that can be stepped."""

    def feed_after(self, carried: State | None) -> Feed:
        """The feed for a backend whose last call ended in `carried`."""
        return self.feed.starting_from(carried) if self.start and carried else self.feed


def _continued(feed: Feed, previous: Outcome | None) -> Feed:
    return feed if previous is None else feed.starting_from(previous.state)


class Truth:
    """Produces a subject's segments, and meanwhile fills in its record's dynamics."""

    def __init__(self, subject: Subject, device: torch.device, grad: bool) -> None:
        self.subject, self.device, self.grad = subject, device, grad
        self.finite = True
        self.exploded = False
        """The true gradients are so large that a rollout which has parted from the reference may overflow."""

    def segments(self) -> Iterator[Segment]:
        subject, device = self.subject, self.device
        for index, draw in enumerate(subject.draws):
            network, steps = draw.network, draw.inputs.steps
            twin = twin_of(network, FP32_UNIT)
            expected = perturbed = stepped = None
            for start in range(0, steps, subject.chunk):
                feed = draw.inputs.window(start, start + subject.chunk).copy(device)
                cotangent = None
                if self.grad and not index:
                    shape = (feed.batch, feed.steps, network.directions * network.hidden)
                    cotangent = judged(draw_cotangent(shape, subject.seed).to(device), feed)
                expected = reference(network, _continued(feed, expected), device, cotangent)
                perturbed = reference(twin, _continued(feed, perturbed), device)
                self._watch(start, judged(expected.y, feed), judged(perturbed.y, feed))
                if cotangent is not None and self._explodes(expected):
                    self.exploded, cotangent = True, None
                if not index and not network.bidirectional:
                    stepped = stepping(network, _continued(feed, stepped), device)
                y = None if stepped is None else stepped.y
                last = start + feed.steps == steps
                yield Segment(index, start, last, network, feed, expected, cotangent, y)

    def _explodes(self, expected: Outcome) -> bool:
        tame = all(bool(grad.abs().max() < _LARGEST_GRADIENT) for grad in expected.grads.values())
        return self.subject.record.dynamics == "chaotic" and not tame

    def _watch(self, start: int, expected: Tensor, perturbed: Tensor) -> None:
        record = self.subject.record
        self.finite = self.finite and bool(expected.isfinite().all() & perturbed.isfinite().all())
        if not self.finite:
            record.dynamics = record.amplification = record.horizon = None
            return
        # Against the usual size of the outputs: one step at which they are all near zero proves nothing.
        scale = expected.square().sum((0, 2))
        scale = torch.maximum(scale, scale.mean()).clamp(min=torch.finfo(scale.dtype).tiny)
        growth = ((perturbed - expected).square().sum((0, 2)) / scale).sqrt() / FP32_UNIT
        record.amplification = max(record.amplification or 0.0, float(growth.max()))
        if len(parted := (growth > CHAOS).nonzero()):
            step = start + int(parted[0]) + 1
            record.horizon = min(record.horizon or step, step)
        record.dynamics = "stable" if record.horizon is None else "chaotic"
