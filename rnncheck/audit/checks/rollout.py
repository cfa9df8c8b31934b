"""Checks on the rollout's own calls, for faults that short ones do not show.

Rounding builds up slowly, and a fault strikes at one step. So a suspect step is replayed: the row runs up
to it, and float64 takes that one step from the row's own state. Whatever had built up is then left out.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor

from rnncheck.audit.cases.reference import TF32_UNIT, Stretch
from rnncheck.audit.checks.excess import GROSS, TOO_MUCH, CannotTell, Excess, final_errors, first_excess
from rnncheck.audit.checks.gradients import wrong_gradient
from rnncheck.audit.checks.material import Planted
from rnncheck.audit.checks.referee import Referee, along_the_steps
from rnncheck.audit.checks.suspects import Suspects, before_the_horizon
from rnncheck.audit.checks.verdict import BLIND, HELD, Verdict, violated
from rnncheck.audit.differences import place_errors
from rnncheck.backends.runner import Result
from rnncheck.recurrences.feed import Feed, cast

_REPLAY_MARGIN = 4
"""Times the difference between the row's two runs just before the step, as the step amplifies it."""


@dataclass(frozen=True)
class _Replay:
    output: Excess | None
    """Its index is a row of the batch."""
    final: Excess | None
    faithful: bool
    """The shorter run followed the whole one, so a step that is right is really right."""
    blind: bool
    """The step is far off, but amplifies the difference between the row's runs too much to tell why."""


@dataclass(eq=False)
class _Call:
    """A suspect stretch, run again from the reference's state."""

    referee: Referee
    stretch: Stretch
    backward: bool = False

    @cached_property
    def planted(self) -> Planted:
        stretch = self.stretch
        feed, cotangent = (
            stretch.feed.starting_from(stretch.state),
            stretch.cotangent if self.backward else None,
        )
        planted = Planted(stretch.network, feed, self.referee.material.device, cotangent)
        planted.expected = stretch.expected
        return planted

    @cached_property
    def found(self) -> Result:
        return self.referee.run(self.planted)

    def growth(self, step: int, start: int) -> Tensor:
        """By row, how many times larger a difference from before `start` is after `step`. At least 1.

        The step at which an error jumps is often the one at which the network is most sensitive.
        """
        planted, judged = self.planted, self.planted.feed.judged
        twins = self.referee.twins(planted, self.referee.unit)
        errors = torch.stack([place_errors(judged(twin.y), judged(planted.expected.y)) for twin in twins])
        return (errors[..., step] / errors[..., start - 1]).nan_to_num(1.0, 1.0).amax(0).clamp(min=1.0)

    def replay(self, step: int, start: int) -> _Replay:
        """float64 takes over from the row at `start`, and goes on to the end of `step`."""
        referee, whole, feed = self.referee, self.found, self.planted.feed
        state, parted = feed.state, 0.0
        if start:
            before = referee.run(self.planted, feed.window(0, start))
            state = tuple(cast(part, torch.float64) for part in before.state)
            judged = feed.window(start - 1, start).judged
            parted = float(
                place_errors(judged(before.y[:, -1:]), judged(whole.y[:, start - 1 : start])).max()
            )
        last = Planted(
            self.planted.network, feed.window(start, step + 1).starting_from(state), self.planted.device
        )

        def outputs(y: Tensor) -> Tensor:
            # Beside the rollout's other steps, so that one whose outputs are near zero is held to their size.
            size = last.expected.y.square().sum(-1).clamp(min=self.planted.expected.y.square().sum(-1).mean())
            return (last.feed.judged(y - last.expected.y).square().sum(-1) / size).sqrt()[:, -1].cpu()

        def finals(result: Result) -> Tensor:
            return final_errors(last.feed, result.state, last.expected.state)

        slack = _REPLAY_MARGIN * parted
        errors, allowed = outputs(whole.y[:, start : step + 1]), referee.allowed(last, lambda r: outputs(r.y))
        output, final, blind = first_excess(errors, allowed + slack), None, False
        if output and slack:
            slacks = slack * self.growth(step, start)
            blind = bool(allowed[output.index] + slacks[output.index] >= TOO_MUCH)
            output, slack = first_excess(errors, allowed + slacks), float(slacks.max())
        if step + 1 == feed.steps:
            noise = final_errors(feed, referee.run(self.planted).state, whole.state).clamp(max=GROSS)
            final = first_excess(
                finals(whole), referee.allowed(last, finals) + slack + _REPLAY_MARGIN * noise
            )
        return _Replay(output, final, slack < referee.floor, blind)


def outliers(referee: Referee, suspects: Suspects) -> Verdict:
    """No step of the rollout is far outside the rest."""
    if (stretch := suspects.outputs) is None:
        return HELD
    call, feed, blind = _Call(referee, stretch), stretch.feed, False
    if not stretch.network.bidirectional:
        errors = place_errors(feed.judged(call.found.y), feed.judged(stretch.expected.y))
        errors = errors[:, before_the_horizon(stretch)]
        step = int(errors.diff(prepend=errors[:, :1] * 0).amax(0).argmax())
        # From a step earlier too: a fault between two steps may already be in the state that a call returns.
        for start in (step, step - 1) if step else (0,):
            replay = call.replay(step, start)
            if excess := replay.output:
                where = f"step {stretch.start + step + 1} of the rollout, in row {excess.index + 1}"
                return violated(f"wrong at {where}, though taken from its own state: {excess}")
            blind |= replay.blind
        if replay.faithful and not blind and referee.unit >= TF32_UNIT:
            return HELD  # Rounding this coarse can tip a sensitive network onto another path.
    if excess := referee.output_excess(call.planted, call.found):
        return violated(f"wrong from step {stretch.start + excess.index + 1} of the rollout: {excess}")

    def by_step(result: Result) -> Tensor:
        return place_errors(feed.judged(result.y), feed.judged(stretch.expected.y)).amax(0)

    if excess := referee.excess(call.planted, call.found, by_step, GROSS, along_the_steps(call.planted)):
        return violated(
            f"wrong at step {stretch.start + excess.index + 1} of the rollout, in one row: {excess}"
        )
    return BLIND if blind else HELD


def final_state(referee: Referee, suspects: Suspects) -> Verdict:
    """The final state of a call of the full length belongs to its last step."""
    if (stretch := suspects.final_state) is None:
        return HELD
    call, steps = _Call(referee, stretch), stretch.feed.steps
    if stretch.network.bidirectional:
        excess = referee.final_excess(call.planted, call.found)
    else:
        replay = call.replay(steps - 1, steps - 1)
        if (excess := replay.final) is None and replay.output:
            return violated(
                f"the final state of a call of {steps - 1} steps does not lead to step {steps}, "
                f"which is {replay.output}"
            )
    if excess is None:
        return HELD
    part = stretch.network.recurrence.state[excess.index]
    return violated(f"wrong in the final {part.name} of a call of {steps} steps: {excess}")


def gradients(referee: Referee, suspects: Suspects) -> Verdict:
    if suspects.gradients is None:
        return HELD
    call = _Call(referee, suspects.gradients, backward=True)
    with suppress(CannotTell):  # The planted calls' verdict stands.
        if note := wrong_gradient(referee, call.planted, call.found):
            return violated(note)
    return HELD


def batch_invariant(referee: Referee, suspects: Suspects) -> bool | None:
    """Whether the first outputs have the same bits in single steps, and in fewer rows."""
    if suspects.opening is None or suspects.opening[0].network.bidirectional:
        return None
    stretch, outputs = suspects.opening
    opening = stretch.feed.window(0, outputs.shape[1])

    def agrees(feed: Feed, cuts: range) -> bool:
        state = None
        for start, stop in pairwise([*cuts, feed.steps]):
            window = feed.window(start, stop)
            found = referee.box.run(stretch.network, window.starting_from(state))
            if not window.judged(found.y).equal(window.judged(outputs[: feed.batch, start:stop])):
                return False
            state = found.state
        return True

    # Other batch sizes come last, since they may compile, and most backends have differed by then.
    single_steps, one_call = range(opening.steps), range(1)
    trials = [
        (opening, single_steps),
        (opening.rows(1), single_steps),
        (opening.rows(opening.batch // 2 + 1), one_call),
    ]
    return all(agrees(*trial) for trial in trials)
