"""Checks of the forward pass, on calls with no resets."""

from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from rnncheck.audit.cases.blackbox import SHORT
from rnncheck.audit.cases.reference import TF32_UNIT
from rnncheck.audit.checks import mistakes
from rnncheck.audit.checks.bench import Bench
from rnncheck.audit.checks.excess import (
    GROSS,
    MARGIN,
    TOO_MUCH,
    Excess,
    final_errors,
    first_excess,
    output_errors,
)
from rnncheck.audit.checks.pairs import Pair
from rnncheck.audit.checks.verdict import (
    AFTER_WRONG_EQUATIONS,
    BLIND,
    HELD,
    NO_EFFECT,
    Verdict,
    not_checked,
    violated,
)
from rnncheck.audit.differences import place_errors, unit_errors
from rnncheck.backends.runner import Result
from rnncheck.recurrences.feed import along

_ENOUGH_VALUES = 256
"""With fewer outputs, a known mistake could fit a row's rounding errors by chance."""
_READS_AHEAD = not_checked("a bidirectional network reads ahead")


def with_cause(note: str, mistake: str | None) -> str:
    return f"{mistake}, so it is {note}" if mistake else note


def _unless_far_off(errors: Tensor) -> Verdict:
    """For errors that rounding could have caused. Past a size, so could any fault."""
    return HELD if errors.max() < TOO_MUCH else BLIND


def equations(bench: Bench) -> Verdict:
    """The outputs are those of the cell."""
    base, mistake = bench.base, None
    if bench.blind:
        return BLIND
    # In 16 bits a hard sigmoid is within the allowance, and is still told apart by what it fits.
    might_be_a_mistake = bench.error > MARGIN * TF32_UNIT and base.found.y.numel() >= _ENOUGH_VALUES
    if bench.steps <= SHORT and (base.excess or might_be_a_mistake):
        mistake = mistakes.name_mistake(
            mistakes.of_equations, base.planted, base.found.y, bench.referee.floor
        )
    if not (base.excess or mistake):
        return _unless_far_off(output_errors(base.planted, base.found))
    # A mistake that saturates gives one value everywhere, and so does a buffer that was never written.
    is_one_value = bool((base.found.y == base.found.y.flatten()[0]).all())
    how = f"{base.excess.index + 1}: {base.excess}" if base.excess else f"1: off by up to {bench.error:.1e}"
    return violated(with_cause(f"wrong from step {how}", None if is_one_value else mistake))


def initial_state(bench: Bench) -> Verdict:
    """A call goes on from the state that it is given."""
    if bench.base.excess:
        return AFTER_WRONG_EQUATIONS
    if (excess := bench.from_carried_state.excess) is None:
        return HELD if bench.state_matters else NO_EFFECT
    if not bench.stands_out(excess):
        return violated(f"wrong from step {excess.index + 1}: {excess}")
    same = torch.ones(bench.base.found.y.shape[:2], dtype=torch.bool)
    ignored = not Pair(bench.referee, bench.base.planted).excess(
        bench.base.found.y, bench.from_carried_state.found.y, same
    )
    note = f"wrong from step {excess.index + 1} when it is given a state that is not zero: {excess}"
    cause = "the initial state is ignored" if ignored else "the initial state is changed on the way in"
    is_comparable = bool(bench.base.found.y.isfinite().all())
    return violated(with_cause(note, cause if is_comparable else None), informs=not bench.usage.carried_state)


def final_state(bench: Bench) -> Verdict:
    """The final state belongs to the last step."""
    base = bench.base
    if base.excess or bench.blind:
        return AFTER_WRONG_EQUATIONS if base.excess else BLIND
    if excess := bench.referee.final_excess(base.planted, base.found):
        part = base.planted.network.recurrence.state[excess.index]
        return violated(f"wrong in the final {part.name} of a call of {bench.steps} steps: {excess}")
    return _unless_far_off(final_errors(base.planted.feed, base.found.state, base.planted.expected.state))


def split(bench: Bench) -> Verdict:
    """One call equals several with the state carried, cut on and off likely chunk boundaries."""
    planted, steps = bench.base.planted, bench.steps
    cuts = [cut for cut in ((1, 4) if steps <= SHORT else (16, 37, 64)) if cut < steps]
    if planted.network.bidirectional or not cuts:
        return _READS_AHEAD if cuts else not_checked("the workload's calls have one step")
    outputs: list[Tensor] = []
    state = None
    for start, stop in pairwise([0, *cuts, steps]):
        piece = bench.referee.run(planted, planted.feed.window(start, stop).starting_from(state))
        outputs, state = [*outputs, piece.y], piece.state
    same = torch.ones(planted.feed.batch, steps, dtype=torch.bool)
    if excess := Pair(bench.referee, planted).excess(
        bench.base.found.y, torch.cat(outputs, 1), same, reshaped=True
    ):
        note = (
            f"cut after steps {', '.join(map(str, cuts))} with the state carried, a call of {steps} steps "
            f"gives other outputs from step {excess.index + 1}: {excess}"
        )
        return violated(note, informs=not (bench.uses_its_state or bench.usage.carried_state))
    return HELD if bench.state_matters else NO_EFFECT


def _independence(bench: Bench, same: Tensor, *, other_states: bool = False) -> tuple[Excess | None, bool]:
    """How outputs change where `same` [B, T], if the other places get other inputs; and whether those do."""
    planted, found = bench.base.planted, bench.base.found
    feed = bench.material.altered(planted.feed, same)
    if other_states and bench.uses_its_state:
        parts = zip(feed.state, bench.material.state(1), strict=True)
        feed = replace(feed, state=tuple(torch.where(along(same[None, :, 0], a), a, b) for a, b in parts))
    return Pair(bench.referee, planted).dependence(found.y, feed, same)


def early_steps(bench: Bench) -> Tensor:
    """[B, T]. They end inside any chunk."""
    cut = (2 * bench.steps // 3) | 1
    return (torch.arange(bench.steps) < cut).expand(bench.base.planted.feed.batch, -1)


def causality(bench: Bench) -> Verdict:
    """Later inputs do not change earlier outputs."""
    if bench.material.network.bidirectional:
        return _READS_AHEAD
    same = early_steps(bench)
    excess, shows = _independence(bench, same)
    if excess:
        return violated(
            f"later inputs change earlier outputs: with other inputs after step {int(same[0].sum())}, "
            f"step {excess.index + 1} is {excess}"
        )
    return HELD if shows else NO_EFFECT


def alternate_rows(bench: Bench, parity: int) -> Tensor:
    return (torch.arange(bench.base.planted.feed.batch) % 2 == parity)[:, None].expand(-1, bench.steps)


def rows(bench: Bench) -> Verdict:
    """The rows of a batch do not affect each other."""
    if bench.base.planted.feed.batch == 1:
        return not_checked("the batch has one row")
    for parity in (0, 1):
        excess, shows = _independence(bench, alternate_rows(bench, parity), other_states=True)
        if excess:
            return violated(
                "rows affect each other: with other inputs and states in every other row, "
                f"step {excess.index + 1} of the rest is {excess}"
            )
    return HELD if shows else NO_EFFECT


def outliers(bench: Bench) -> Verdict:
    """No single row or unit is far outside the rest."""
    planted, found, referee = bench.base.planted, bench.base.found, bench.referee
    if bench.base.excess or bench.blind:
        return AFTER_WRONG_EQUATIONS if bench.base.excess else BLIND

    def by_row(result: Result) -> Tensor:
        return place_errors(result.y, planted.expected.y).amax(1)

    def by_unit(result: Result) -> Tensor:
        return unit_errors(result.y, planted.expected.y)

    of_rows, of_units = by_row(found), by_unit(found)
    for what, measure, errors in (("row", by_row, of_rows), ("unit", by_unit, of_units)):
        usual = max(GROSS, MARGIN * float(errors.median()))
        if first_excess(errors, usual) and (
            excess := first_excess(errors, referee.allowed(planted, measure).clamp(min=usual))
        ):
            return violated(f"wrong in {what} {excess.index + 1} alone, within {bench.steps} steps: {excess}")
    return _unless_far_off(torch.cat([of_rows, of_units]))
