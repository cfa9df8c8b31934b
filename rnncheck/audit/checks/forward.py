"""Checks of the forward pass, on calls with no resets."""

from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from rnncheck.audit.blackbox import SHORT, place_errors, unit_errors
from rnncheck.audit.checks import mistakes
from rnncheck.audit.checks.calls import (
    GROSS,
    MARGIN,
    TOO_MUCH,
    final_errors,
    first_deviation,
    output_errors,
)
from rnncheck.audit.checks.context import (
    AFTER_WRONG_EQUATIONS,
    HELD,
    INCONCLUSIVE,
    NO_EFFECT,
    CheckContext,
    CheckResult,
    not_checked,
    violated,
)
from rnncheck.audit.checks.pairs import Dependence, Pair
from rnncheck.audit.reference import TF32_UNIT
from rnncheck.backends.runner import Result
from rnncheck.cells.inputs import along

_ENOUGH_VALUES = 256
"""The fewest outputs to name a mistake from. With fewer, a known one could fit rounding by chance."""
_READS_AHEAD = not_checked("a bidirectional network reads ahead")


def with_cause(note: str, mistake: str | None) -> str:
    return f"{mistake}, so it is {note}" if mistake else note


def _unless_far_off(errors: Tensor) -> CheckResult:
    """The outcome for errors within their allowance: held, unless they are as large as a fault's."""
    return HELD if errors.max() < TOO_MUCH else INCONCLUSIVE


def equations(context: CheckContext) -> CheckResult:
    """The outputs are those of the cell."""
    base, mistake = context.base, None
    if context.inconclusive:
        return INCONCLUSIVE
    # In 16 bits a hard sigmoid is within the allowance, and is still told apart by what it fits.
    might_be_a_mistake = context.error > MARGIN * TF32_UNIT and base.found.y.numel() >= _ENOUGH_VALUES
    if context.steps <= SHORT and (base.deviation or might_be_a_mistake):
        mistake = mistakes.name_mistake(
            mistakes.of_equations, base.call, base.found.y, context.tolerance.floor
        )
    if not (base.deviation or mistake):
        return _unless_far_off(output_errors(base.call, base.found))
    # A mistake that saturates gives one value everywhere, and so does a buffer that was never written.
    is_one_value = bool((base.found.y == base.found.y.flatten()[0]).all())
    if base.deviation:
        note = f"wrong from step {base.deviation.index + 1}: {base.deviation}"
    else:
        note = f"wrong from step 1: off by up to {context.error:.1e}"
    return violated(with_cause(note, None if is_one_value else mistake))


def initial_state(context: CheckContext) -> CheckResult:
    """A call goes on from the state that it is given."""
    if context.base.deviation:
        return AFTER_WRONG_EQUATIONS
    if (deviation := context.from_carried_state.deviation) is None:
        return HELD if context.state_matters else NO_EFFECT
    if not context.stands_out(deviation):
        return violated(f"wrong from step {deviation.index + 1}: {deviation}")
    same = torch.ones(context.base.found.y.shape[:2], dtype=torch.bool)
    ignored = not Pair(context.tolerance, context.base.call).deviation(
        context.base.found.y, context.from_carried_state.found.y, same
    )
    note = f"wrong from step {deviation.index + 1} when it is given a state that is not zero: {deviation}"
    carried = context.from_carried_state
    mistake = mistakes.name_mistake(
        mistakes.of_initial_states, carried.call, carried.found.y, context.tolerance.floor
    )
    cause = (
        "the initial state is ignored" if ignored else mistake or "the initial state is changed on the way in"
    )
    is_comparable = bool(context.base.found.y.isfinite().all())
    return violated(
        with_cause(note, cause if is_comparable else None), informs=not context.usage.carried_state
    )


def final_state(context: CheckContext) -> CheckResult:
    """The final state belongs to the last step."""
    base = context.base
    if base.deviation or context.inconclusive:
        return AFTER_WRONG_EQUATIONS if base.deviation else INCONCLUSIVE
    if deviation := context.tolerance.final_deviation(base.call, base.found):
        part = base.call.network.recurrence.state[deviation.index]
        note = f"wrong in the final {part.name} of a call of {context.steps} steps: {deviation}"
        return violated(
            with_cause(note, mistakes.name_final_mistake(base.found.state, base.call.expected.state))
        )
    return _unless_far_off(final_errors(base.call.feed, base.found.state, base.call.expected.state))


def split(context: CheckContext) -> CheckResult:
    """One call equals several with the state carried, cut on and off likely chunk boundaries."""
    call, steps = context.base.call, context.steps
    cuts = [cut for cut in ((1, 4) if steps <= 2 * SHORT else (16, 37, 64)) if cut < steps]
    if call.network.bidirectional or not cuts:
        return _READS_AHEAD if cuts else not_checked("the workload's calls have one step")
    outputs: list[Tensor] = []
    state = None
    for start, stop in pairwise([0, *cuts, steps]):
        piece = context.tolerance.run(call, call.feed.window(start, stop).starting_from(state))
        outputs, state = [*outputs, piece.y], piece.state
    same = torch.ones(call.feed.batch, steps, dtype=torch.bool)
    if deviation := Pair(context.tolerance, call).deviation(
        context.base.found.y, torch.cat(outputs, 1), same, reshaped=True
    ):
        note = (
            f"cut after steps {', '.join(map(str, cuts))} with the state carried, a call of {steps} steps "
            f"gives other outputs from step {deviation.index + 1}: {deviation}"
        )
        return violated(note, informs=not (context.uses_its_state or context.usage.carried_state))
    return HELD if context.state_matters else NO_EFFECT


def _dependence(context: CheckContext, same: Tensor, *, other_states: bool = False) -> Dependence:
    """How the outputs change where `same` [B, T], if the other places get other inputs."""
    call, found = context.base.call, context.base.found
    feed = context.check_inputs.altered(call.feed, same)
    if other_states and context.uses_its_state:
        parts = zip(feed.state, context.check_inputs.state(1), strict=True)
        feed = replace(feed, state=tuple(torch.where(along(same[None, :, 0], a), a, b) for a, b in parts))
    return Pair(context.tolerance, call).dependence(found.y, feed, same)


def early_steps(context: CheckContext) -> Tensor:
    """A mask [B, T] of the first two thirds of the steps. Their count is odd, so they end inside a chunk."""
    cut = (2 * context.steps // 3) | 1
    return (torch.arange(context.steps) < cut).expand(context.base.call.feed.batch, -1)


def causality(context: CheckContext) -> CheckResult:
    """Later inputs do not change earlier outputs."""
    if context.check_inputs.network.bidirectional:
        return _READS_AHEAD
    same = early_steps(context)
    found = _dependence(context, same)
    if deviation := found.deviation:
        return violated(
            f"later inputs change earlier outputs: with other inputs after step {int(same[0].sum())}, "
            f"step {deviation.index + 1} is {deviation}"
        )
    if not found.shows:
        return NO_EFFECT
    # A backend whose bits differ between identical calls shows nothing about later inputs.
    is_telling = found.same_bits or context.tolerance.run(context.base.call).y.equal(context.base.found.y)
    return replace(HELD, same_bits=found.same_bits if is_telling else None)


def alternate_rows(context: CheckContext, parity: int) -> Tensor:
    """A mask [B, T] of every other row."""
    return (torch.arange(context.base.call.feed.batch) % 2 == parity)[:, None].expand(-1, context.steps)


def rows(context: CheckContext) -> CheckResult:
    """The rows of a batch do not affect each other."""
    if context.base.call.feed.batch == 1:
        return not_checked("the batch has one row")
    for parity in (0, 1):
        found = _dependence(context, alternate_rows(context, parity), other_states=True)
        if deviation := found.deviation:
            return violated(
                "rows affect each other: with other inputs and states in every other row, "
                f"step {deviation.index + 1} of the rest is {deviation}"
            )
    return HELD if found.shows else NO_EFFECT


def outliers(context: CheckContext) -> CheckResult:
    """No single row or unit is far outside the rest."""
    call, found, tolerance = context.base.call, context.base.found, context.tolerance
    if context.base.deviation or context.inconclusive:
        return AFTER_WRONG_EQUATIONS if context.base.deviation else INCONCLUSIVE

    def by_row(result: Result) -> Tensor:
        return place_errors(result.y, call.expected.y).amax(1)

    def by_unit(result: Result) -> Tensor:
        return unit_errors(result.y, call.expected.y)

    of_rows, of_units = by_row(found), by_unit(found)
    for what, measure, errors in (("row", by_row, of_rows), ("unit", by_unit, of_units)):
        usual = max(GROSS, MARGIN * float(errors.median()))
        if first_deviation(errors, usual) and (
            deviation := first_deviation(errors, tolerance.allowed(call, measure).clamp(min=usual))
        ):
            return violated(
                f"wrong in {what} {deviation.index + 1} alone, within {context.steps} steps: {deviation}"
            )
    return _unless_far_off(torch.cat([of_rows, of_units]))
