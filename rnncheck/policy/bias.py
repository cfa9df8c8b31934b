"""`bias_spread`: the part of the PPO ratio's spread that is a biased mismatch of collection and training.

Rounding noise changes whenever the weights move a little, and so averages out over the updates. A bias
stays. The two are told apart by running both arithmetics on jittered copies of the weights and inputs.

A jitter redraws the low bits of each value. Jitters come in mirrored pairs, on which rounding to nearest
errs in exactly opposite directions and truncation does not. What noise is left in a pair's mean is
independent between pairs, so it drops out of the products of different pairs.
"""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, Independent, Normal

from rnncheck.formats.modes import FP32

PAIRS = 4
_KEPT_BITS = 5
"""A jitter spans four steps of bf16, and two of any coarser format. Over less, the state moves too little to
be rounded afresh. Over much more, a long memory stops being the same network."""


def jitters(
    tensors: Sequence[Tensor], bits: int | Tensor, draws: torch.Generator, *, keep_exact: bool
) -> Iterator[list[Tensor]]:
    """`2 * PAIRS` jittered copies of `tensors`, with the two of each mirrored pair side by side.

    `bits` is the mantissa of the coarsest arithmetic. A tensor of them is broadcast against every tensor.
    """
    for _ in range(PAIRS):
        pairs = [mirrored(tensor, bits, draws, keep_exact=keep_exact) for tensor in tensors]
        yield [first for first, _ in pairs]
        yield [second for _, second in pairs]


def bias_variance(runs: Iterable[tuple[Distribution, Distribution]]) -> Tensor:
    """Each step's estimate of the squared bias in (ratio - 1), to first order.

    `runs` has collection's and training's policy for each of `jitters`, with the steps on the first axis.
    """
    gap = Gap()
    gaps = torch.stack([gap(old, new) for old, new in runs])
    pair_means = (gaps[0::2] + gaps[1::2]) / 2
    between_pairs = pair_means.sum(0).square() - pair_means.square().sum(0)
    return between_pairs.sum(-1) / (PAIRS * (PAIRS - 1))


def mirrored(
    values: Tensor, bits: int | Tensor, draws: torch.Generator, *, keep_exact: bool
) -> tuple[Tensor, Tensor]:
    """Two copies whose low mantissa bits are redrawn, so that they mirror each other in a grid point.

    Zeros and non-finite values stay. With `keep_exact` so do values that `bits` hold exactly, such as flags:
    no format ever rounds those inputs, whereas a weight leaves the grid at its next update.
    """
    if values.dtype != torch.float32:
        return values, values
    values = values.detach()
    dropped = FP32.bits - torch.as_tensor(bits, dtype=torch.int32, device=values.device)
    step = torch.ones_like(dropped) << dropped
    interval = (2 * step).clamp(min=1 << (FP32.bits - _KEPT_BITS))
    pattern = values.view(torch.int32)
    floor = pattern & -interval
    random = torch.randint(1 << FP32.bits, values.shape, generator=draws, device=draws.device)
    offset = (random.to(pattern) & (interval - 1)) | 1  # An odd offset is never a tie, nor on a grid.
    stays = (values == 0) | ~values.isfinite()
    if keep_exact:
        stays |= (pattern & (step - 1)) == 0
    first, second = (floor + offset).view(torch.float32), (floor + interval - offset).view(torch.float32)
    return torch.where(stays, values, first), torch.where(stays, values, second)


class Gap:
    """The signed mismatch of two distributions, [steps, parts]. Its squares sum to the ratio's variance."""

    def __init__(self) -> None:
        self.actions: Tensor | None = None

    def __call__(self, old: Distribution, new: Distribution) -> Tensor:
        parts = self._parts(old, new)
        return parts.reshape(len(parts), -1)

    def _parts(self, old: Distribution, new: Distribution) -> Tensor:
        if isinstance(old, Independent) and isinstance(new, Independent):
            return self._parts(old.base_dist, new.base_dist)
        if isinstance(old, Categorical) and isinstance(new, Categorical):
            before, after = old.logits.double().log_softmax(-1), new.logits.double().log_softmax(-1)
            # Differences of root probabilities stay finite where an action is masked.
            return 2 * ((after / 2).exp() - (before / 2).exp())
        if isinstance(old, Normal) and isinstance(new, Normal):
            shift = (new.loc.double() - old.loc) / old.scale
            widening = math.sqrt(2) * (new.scale.double() / old.scale).log()
            return torch.stack([shift, widening], -1)
        if self.actions is None:  # Every jitter must be judged on the same actions.
            self.actions = repeatable_sample(old)
        return new.log_prob(self.actions).double() - old.log_prob(self.actions)


def repeatable_sample(distribution: Distribution) -> Tensor:
    """The same draw every time. `sample` takes no generator, so torch's own are seeded and put back."""
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(0)
        if gpus:
            torch.cuda.manual_seed(0)
        return distribution.sample()
