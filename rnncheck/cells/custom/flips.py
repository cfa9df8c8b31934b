"""The places at which a cell's discrete choice, such as a sample, fell otherwise than in float64.

Any rounding flips a choice that is nearly a tie. The two rollouts then differ for a while, and both are
right, so that difference is not drift. A jump in the error counts as a flip only if float64 makes the same
jump when its values are moved by about as much as the error before it.

A fault can hide in the steps that are left out, and only the other rows then show it. So where too many steps
are left out of every row, the backend is in doubt.
"""

from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from rnncheck.cells.inputs import LayerInputs, State, along, as_real, is_continuous
from rnncheck.cells.network import Network
from rnncheck.cells.stack import loop

_JUMP, _REJOINED = 4, 2.5
"""The multiples of the earlier error at which rollouts have parted, and at which they have met again."""
_FARTHEST = 4
"""The multiple of float64's largest output beyond which no flip explains an error."""
_MOST_UNSEEN = 0.1
"""The fraction of the steps that may be left out of every row."""
_REPLAYED_STEPS = 3
"""The steps that are run again up to a jump, since a choice may reach the outputs late."""
_NUDGES = torch.logspace(0, 6, 64, base=2, dtype=torch.float64)
"""The sizes of the trial nudges, as multiples of the earlier error."""
_NUDGED_FRACTION = 1 / 4
"""The fraction of the values that a trial nudges. With all, other choices would flip too."""
_MATCH = 0.75
"""The part of a jump that float64's own may leave unexplained, as when two choices flipped at once."""
_VALUES_AT_ONCE = 1 << 20


class Outcome(Protocol):
    """A rollout's outputs [B, T, ...] and its final state."""

    @property
    def y(self) -> Tensor: ...
    @property
    def state(self) -> State: ...


class Flips:
    """The flips of one backend's rollouts, which are given a call at a time."""

    def __init__(self) -> None:
        self.count = 0
        self._left_out: list[Tensor] = []
        """For each call, the fraction of the rows that each step is left out of."""
        self._parted_at = torch.zeros(0)
        """For each row that has not yet met float64 again, the error before its flip. Or else 0."""

    @property
    def fraction_left_out(self) -> float:
        return float(torch.cat(self._left_out).mean())

    @property
    def doubt(self) -> str | None:
        """The reason why the steps that were judged cannot vouch for the backend, if they cannot."""
        unseen = float((torch.cat(self._left_out) == 1).double().mean()) if self.count else 0.0
        if unseen <= _MOST_UNSEEN:
            return None
        return (
            f"at {unseen:.0%} of the steps every row followed a flipped discrete choice, "
            "so a fault there would go unseen. Use a larger batch, or more resets"
        )

    def left_out(
        self, network: Network, feed: LayerInputs, found: Outcome, expected: Outcome, *, goes_on: bool
    ) -> LayerInputs:
        """The feed, with the steps that follow a flip not judged. Its state must be float64's."""
        if not getattr(network.recurrence, "makes_choices", False) or len(found.state) != len(expected.state):
            return feed
        (y, final), (true_y, true_final) = (_as_vectors(each.y, each.state) for each in (found, expected))
        y_error, final_error = feed.judged(y.to(true_y) - true_y), final.to(true_final) - true_final
        sizes = feed.judged(true_y).norm(dim=-1).cpu()
        usual_size = sizes.square().mean().sqrt()
        errors = y_error.norm(dim=-1).cpu() / usual_size
        is_bounded = errors <= _FARTHEST * sizes.max() / usual_size
        resets = torch.zeros_like(is_bounded) if feed.resets is None else feed.resets.cpu()
        earlier = _earlier_errors(errors, resets)
        # A choice in the last step may show in the final state alone.
        in_final = (final_error.norm(dim=-1) / true_final.square().sum(-1).mean().sqrt()).nan_to_num(0).cpu()
        errors[:, -1] = errors[:, -1].maximum(in_final)
        jumps = errors > _JUMP * earlier
        is_flip = torch.zeros_like(jumps)
        if jumps.any():
            is_flip[jumps] = _are_flips(network, feed, jumps.nonzero(), earlier[jumps], y_error, final_error)
            is_flip[:, :-1] |= jumps[:, :-1] & is_flip[:, 1:]  # A replay covers the step before, too.

        parted = torch.zeros_like(is_flip)
        level = self._parted_at if goes_on else errors.new_zeros(feed.batch)
        for t in range(feed.steps):
            stays_apart = is_bounded[:, t] & (errors[:, t] > _REJOINED * level) & ~resets[:, t]
            level = torch.where(stays_apart, level, 0)
            begins = is_flip[:, t] & (level == 0)
            level = torch.where(begins, earlier[:, t], level)
            parted[:, t], self.count = level > 0, self.count + int(begins.sum())
        self._parted_at = level
        valid = torch.ones_like(parted) if feed.valid is None else feed.valid.cpu()
        self._left_out.append(((parted & valid).sum(0).double() / valid.sum(0))[valid.any(0)])
        return replace(feed, valid=(valid & ~parted).to(feed.x.device)) if parted.any() else feed


def _as_vectors(y: Tensor, state: State) -> tuple[Tensor, Tensor]:
    """The outputs as [B, T, values], and the final state as [B, values]."""
    parts = [as_real(part[0]).reshape(len(y), -1).double() for part in state]
    return as_real(y).reshape(*y.shape[:2], -1).double(), torch.cat(parts, 1)


def _earlier_errors(errors: Tensor, resets: Tensor) -> Tensor:
    """[B, T]: each row's least error shortly before each step, and no less than a first step's usual one."""
    floor = max(float(errors[:, 0].median()), torch.finfo(torch.float32).eps)
    padded = torch.nn.functional.pad(errors[:, :-1], (_REPLAYED_STEPS, 0))
    return padded.unfold(1, _REPLAYED_STEPS, 1).amin(-1).masked_fill(resets, 0).clamp(min=floor)


@torch.no_grad()
def _are_flips(
    network: Network, feed: LayerInputs, places: Tensor, sizes: Tensor, y_error: Tensor, final_error: Tensor
) -> Tensor:
    """Whether the error at each (row, step) is a jump that float64 makes too, under a nudge of that size."""
    device, length = feed.x.device, min(_REPLAYED_STEPS, feed.steps)
    (layer,) = network.placed(device, torch.float64).layers
    feed = network.place(network.with_reset_states(feed), device, torch.float64)
    rows, steps = places.to(device).unbind(1)
    starts = (steps + 1 - length).clamp(min=0)

    state = feed.state
    entered = tuple(part[:, rows] for part in state)
    for t in range(1, int(starts.max()) + 1):
        state = loop(layer, feed.window(t - 1, t).starting_from(state))[1]
        for kept, part in zip(entered, state, strict=True):
            kept[:, starts == t] = part[:, rows[starts == t]].to(kept.dtype)

    generator, verdicts = torch.Generator(device).manual_seed(0), []
    at_once = max(1, _VALUES_AT_ONCE // (len(_NUDGES) * (y_error.shape[2] + final_error.shape[1])))
    for some in torch.arange(len(places), device=device).split(at_once):
        each = some.repeat_interleave(len(_NUDGES))
        window = starts[each, None] + torch.arange(length, device=device)
        replay = _gathered(feed, rows[each, None], window).starting_from(tuple(p[:, each] for p in entered))
        is_last = (steps[each] == feed.steps - 1)[:, None]
        nudges = (sizes.to(device)[some, None] * _NUDGES.to(device)).flatten()
        seen = []
        for nudged in _nudged_both_ways(replay, nudges, generator):
            y, final = _as_vectors(*loop(layer, nudged))
            seen.append(torch.cat([y[range(len(y)), steps[each] - starts[each]], final * is_last], 1))
        # Opposite nudges cancel in whatever is smooth, and leave the jump.
        jump = seen[0] + seen[2] - 2 * seen[1]
        error = torch.cat([y_error[rows[each], steps[each]], final_error[rows[each]] * is_last], 1)
        matches = (error - jump).norm(dim=1) < _MATCH * error.norm(dim=1)
        verdicts.append(matches.view(len(some), -1).any(1))
    return torch.cat(verdicts).cpu()


def _gathered(feed: LayerInputs, rows: Tensor, steps: Tensor) -> LayerInputs:
    return replace(feed, lengths=None).rearranged(lambda values: values[rows, steps])


def _nudged_both_ways(feed: LayerInputs, sizes: Tensor, generator: torch.Generator) -> list[LayerInputs]:
    """The feed with each row's inputs and state moved by its size one way, not at all, and the other way."""
    values = [*feed.inputs.values(), *(part[0] for part in feed.state)]
    drawn = [torch.rand(2, *v.shape, generator=generator, device=v.device) for v in values]
    noises = [(2 * size - 1) * (pick < _NUDGED_FRACTION) for size, pick in drawn]
    feeds = []
    for sign in (1, 0, -1):
        moved = [
            v * (1 + sign * along(sizes, v) * noise) if is_continuous(v) else v
            for v, noise in zip(values, noises, strict=True)
        ]
        state = tuple(part[None] for part in moved[len(feed.inputs) :])
        feeds.append(replace(feed, inputs=dict(zip(feed.inputs, moved, strict=False)), state=state))
    return feeds
