"""Checks on the rollout's own calls, for faults that short ones do not show.

Rounding builds up slowly, and a fault strikes at one step. So a flagged step is replayed: the row runs up
to it, and float64 takes that one step from the row's own state. Whatever had built up is then left out.
"""

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor

from rnncheck.audit.blackbox import SHORT, gradient_errors, place_errors, step_errors
from rnncheck.audit.checks.calls import GROSS, CheckCall, final_errors
from rnncheck.audit.checks.context import HELD, INCONCLUSIVE, CheckResult, violated
from rnncheck.audit.checks.gradients import wrong_gradient
from rnncheck.audit.checks.tolerance import (
    MARGIN,
    TOO_MUCH,
    CannotTell,
    Deviation,
    Tolerance,
    first_deviation,
)
from rnncheck.audit.reference import TF32_UNIT, ReferenceSegment
from rnncheck.backends.runner import Result
from rnncheck.cells.inputs import LayerInputs, cast

_STANDS_OUT = 20
_FINAL_STANDS_OUT = 4
_REPLAY_MARGIN = 4
"""The multiple of the difference between a row's two runs, just before a step, that the step is allowed."""


def before_the_horizon(segment: ReferenceSegment) -> slice:
    """The segment's steps that chaos does not excuse."""
    horizon = segment.sensitivity.horizon
    return slice(None if horizon is None else max(horizon - 1 - segment.start, 0))


def _jumps(errors: Tensor) -> Tensor:
    """The largest rise at each step of any row's error [B, T]."""
    return errors.diff(prepend=errors[:, :1] * 0).amax(0)


class FlaggedSegments:
    """The first segments of a rollout whose outputs, final state or gradients call for a closer look."""

    def __init__(self) -> None:
        self.outputs: ReferenceSegment | None = None
        self.final_state: ReferenceSegment | None = None
        self.gradients: ReferenceSegment | None = None
        self.long_episode: ReferenceSegment | None = None
        self.gradient_error = math.inf
        """The largest error of a gradient, also at any one step. Infinite unless the rollout could tell."""
        self.opening: tuple[ReferenceSegment, Tensor] | None = None
        """The rollout's first segment, and the row's first outputs."""

    def watch(self, segment: ReferenceSegment, found: Result, errors: Tensor) -> None:
        """Flags `segment` if its errors stand out. `errors` [B, T] are those of the outputs."""
        self.opening = self.opening or (segment, found.y[:, :SHORT].clone())
        if segment.sensitivity.dynamics is None or not errors.isfinite().all():
            return  # The row's status says so.
        chaotic = segment.sensitivity.dynamics == "chaotic"
        early = errors[:, before_the_horizon(segment)]
        if self.outputs is None and early.numel():
            usual = float(early[early > 0].median().nan_to_num())
            if early.max() > min(GROSS, max(_STANDS_OUT * usual, MARGIN * TF32_UNIT)):
                self.outputs = segment
        if self.final_state is None:
            worst = final_errors(segment.feed, found.state, segment.expected.state).max()
            if chaotic or worst > max(MARGIN * TF32_UNIT, _FINAL_STANDS_OUT * float(errors[:, -1].mean())):
                self.final_state = segment
        if found.grads and not chaotic:
            expected = segment.expected.grads
            sizes = list(gradient_errors(found.grads, expected).values())
            inputs = segment.feed.inputs.keys() & expected.keys()
            sizes += [float(step_errors(found.grads[name], expected[name]).max()) for name in inputs]
            self.gradient_error = max(sizes) if all(map(math.isfinite, sizes)) else math.inf
            if GROSS < self.gradient_error < math.inf:
                self.gradients = segment

    def watch_long_episode(self, segment: ReferenceSegment, found: Result, errors: Tensor) -> None:
        """Flags `segment` if its error jumps. On slow units, rounding alone builds up to any size."""
        is_judged = segment.sensitivity.dynamics == "stable" and errors.isfinite().all()
        if self.long_episode is None and is_judged and _jumps(errors).max() > GROSS:
            self.long_episode = segment


@dataclass(frozen=True)
class _Replay:
    """What float64 found when it took a step from the backend's own state."""

    output: Deviation | None
    """The wrong output, whose index is a row of the batch."""
    final: Deviation | None
    faithful: bool
    """Whether the shorter run followed the whole one, so a step that is right is really right."""
    inconclusive: bool
    """Whether the step is far off, but amplifies the difference between two runs too much to tell why."""


class _Rerun:
    """A flagged segment, run again from the reference's state."""

    def __init__(self, tolerance: Tolerance, segment: ReferenceSegment) -> None:
        self.tolerance, self.segment, self.call = tolerance, segment, CheckCall.of(segment)

    @cached_property
    def found(self) -> Result:
        return self.tolerance.run(self.call)

    def growth(self, step: int, start: int) -> Tensor:
        """The factor, at least 1, by which each row amplifies a difference from before `start` to `step`.

        The step at which an error jumps is often the one at which the network is most sensitive.
        """
        perturbed_runs = self.tolerance.perturbed_runs(self.call, self.tolerance.unit)
        errors = torch.stack([self.call.place_errors(perturbed) for perturbed in perturbed_runs])
        return (errors[..., step] / errors[..., start - 1]).nan_to_num(1.0, 1.0).amax(0).clamp(min=1.0)

    def replay(self, step: int, start: int) -> _Replay:
        """The replay in which float64 takes over from the backend at `start`, and goes on through `step`."""
        tolerance, whole, feed = self.tolerance, self.found, self.call.feed
        state, parted = feed.state, 0.0
        if start:
            before = tolerance.run(self.call, feed.window(0, start))
            state = tuple(cast(part, torch.float64) for part in before.state)
            judged = feed.window(start - 1, start).judged
            gaps = place_errors(judged(before.y[:, -1:]), judged(whole.y[:, start - 1 : start]))
            parted = float(gaps.max())
        window = feed.window(start, step + 1).starting_from(state)
        last = CheckCall(self.call.network, window, self.call.device)

        def outputs(y: Tensor) -> Tensor:
            # Beside the rollout's other steps, so that one whose outputs are near zero is held to their size.
            size = last.expected.y.square().sum(-1).clamp(min=self.call.expected.y.square().sum(-1).mean())
            return (last.feed.judged(y - last.expected.y).square().sum(-1) / size).sqrt()[:, -1].cpu()

        slack = _REPLAY_MARGIN * parted
        errors = outputs(whole.y[:, start : step + 1])
        allowed = tolerance.allowed(last, lambda result: outputs(result.y))
        output, final, inconclusive = first_deviation(errors, allowed + slack), None, False
        if output and slack:
            slacks = slack * self.growth(step, start)
            inconclusive = bool(allowed[output.index] + slacks[output.index] >= TOO_MUCH)
            output, slack = first_deviation(errors, allowed + slacks), float(slacks.max())
        if step + 1 == feed.steps:
            noise = final_errors(feed, tolerance.run(self.call).state, whole.state).clamp(max=GROSS)
            allowed = tolerance.allowed(last, last.final_errors) + slack + _REPLAY_MARGIN * noise
            final = first_deviation(last.final_errors(whole), allowed)
        return _Replay(output, final, slack < tolerance.floor, inconclusive)


def _replay_the_largest_jump(rerun: _Rerun, place: str) -> CheckResult | None:
    """The outcome of replaying the step at which the error rises most. None if no replay can tell."""
    tolerance, segment = rerun.tolerance, rerun.segment
    # A replay takes calls of any length, and their final states.
    if segment.network.bidirectional or tolerance.refusals or not tolerance.box.gives_state:
        return None
    errors = rerun.call.place_errors(rerun.found)
    step, inconclusive = int(_jumps(errors[:, before_the_horizon(segment)]).argmax()), False
    # From a step earlier too: a fault between two steps may already be in the state that a call returns.
    for start in (step, step - 1) if step else (0,):
        replay = rerun.replay(step, start)
        if deviation := replay.output:
            where = f"step {segment.start + step + 1} of {place}, in row {deviation.index + 1}"
            return violated(f"wrong at {where}, though taken from its own state: {deviation}")
        inconclusive |= replay.inconclusive
    return INCONCLUSIVE if inconclusive else HELD if replay.faithful else None


def outliers(tolerance: Tolerance, flagged: FlaggedSegments) -> CheckResult:
    """No step of the rollout or of the long episode is far outside the rest."""
    outcome = _outliers_in(tolerance, flagged.outputs) if flagged.outputs else HELD
    request = tolerance.box.request
    # A narrow state and int8 have ranges, which slow units may rightly leave.
    if flagged.long_episode and not (outcome.fails or request.state_dtype or request.mode.is_quantised):
        late = _replay_the_largest_jump(_Rerun(tolerance, flagged.long_episode), "the long episode")
        return late if late and late.fails else outcome
    return outcome


def _outliers_in(tolerance: Tolerance, segment: ReferenceSegment) -> CheckResult:
    rerun = _Rerun(tolerance, segment)
    replayed = _replay_the_largest_jump(rerun, "the rollout")
    if replayed and replayed.fails:
        return replayed
    if replayed == HELD and tolerance.unit >= TF32_UNIT:
        return HELD  # Rounding this coarse can tip a sensitive network onto another path.
    if deviation := tolerance.output_deviation(rerun.call, rerun.found):
        return violated(f"wrong from step {segment.start + deviation.index + 1} of the rollout: {deviation}")

    def worst_row(result: Result) -> Tensor:
        return rerun.call.place_errors(result).amax(0)

    if deviation := tolerance.deviation(rerun.call, rerun.found, worst_row, GROSS, by_step=True):
        step = segment.start + deviation.index + 1
        return violated(f"wrong at step {step} of the rollout, in one row: {deviation}")
    return replayed or HELD


def final_state(tolerance: Tolerance, flagged: FlaggedSegments) -> CheckResult:
    """The final state of a call of the full length belongs to its last step."""
    if (segment := flagged.final_state) is None:
        return HELD
    rerun, steps = _Rerun(tolerance, segment), segment.feed.steps
    if segment.network.bidirectional:
        deviation = tolerance.final_deviation(rerun.call, rerun.found)
    else:
        replay = rerun.replay(steps - 1, steps - 1)
        if (deviation := replay.final) is None and replay.output:
            return violated(
                f"the final state of a call of {steps - 1} steps does not lead to step {steps}, "
                f"which is {replay.output}"
            )
    if deviation is None:
        return HELD
    part = segment.network.recurrence.state[deviation.index]
    return violated(f"wrong in the final {part.name} of a call of {steps} steps: {deviation}")


def gradients(tolerance: Tolerance, flagged: FlaggedSegments) -> CheckResult:
    """The gradients of a call of the full length are right."""
    if flagged.gradients is None:
        return HELD
    call = CheckCall.of(flagged.gradients, flagged.gradients.cotangent)
    with suppress(CannotTell):  # The outcome of the short calls stands.
        if note := wrong_gradient(tolerance, call, tolerance.run(call)):
            return violated(note)
    return HELD


def batch_invariant(tolerance: Tolerance, flagged: FlaggedSegments) -> bool | None:
    """Whether the first outputs have the same bits in single steps, and in fewer rows."""
    if flagged.opening is None or flagged.opening[0].network.bidirectional:
        return None
    if not (tolerance.box.takes_state and tolerance.box.gives_state):
        return None
    segment, outputs = flagged.opening
    opening = segment.feed.window(0, outputs.shape[1])

    def agrees(feed: LayerInputs, cuts: range) -> bool:
        state = None
        for start, stop in pairwise([*cuts, feed.steps]):
            window = feed.window(start, stop)
            found = tolerance.run_on(segment.network, window.starting_from(state))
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
