"""Checks of the forward pass: on plain calls, around resets, and around padding."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from rnncheck.audit.blackbox import SHORT, unit_errors
from rnncheck.audit.checks import mistakes
from rnncheck.audit.checks.calls import GROSS, CheckCall, final_errors
from rnncheck.audit.checks.context import (
    HELD,
    INCONCLUSIVE,
    NO_EFFECT,
    CheckContext,
    CheckResult,
    not_checked,
    violated,
)
from rnncheck.audit.checks.pairs import Dependence, Pair
from rnncheck.audit.checks.tolerance import MARGIN, TOO_MUCH, Refused
from rnncheck.audit.reference import TF32_UNIT
from rnncheck.backends.runner import Result
from rnncheck.cells.inputs import LayerInputs, State, Stored, along, is_continuous
from rnncheck.cells.network import Network
from rnncheck.cells.stack import in_calls

_ENOUGH_VALUES = 256
"""The fewest outputs to name a mistake from. With fewer, a known one could fit rounding by chance."""
_WRONG_ALREADY = not_checked("the outputs are wrong already")
_READS_AHEAD = not_checked("a bidirectional network reads ahead")
# The first and the last step, twice in a row, and on and off the boundaries of likely chunks.
_PATTERNS = ((0, 3, 4, *range(8, 129, 8), -1), (2, 6, *range(15, 64, 8), 100, 127))
_LANES = 2 * len(_PATTERNS)
_LARGE_STATE = 128.0

_HELD_IN_THE_OUTPUTS = CheckResult("held", "in the outputs: it is not told the rows' lengths")
NO_LENGTHS = "the function has no `lengths` parameter, so its final state runs through the padding"


def _with_cause(note: str, mistake: str | None) -> str:
    return f"{mistake}, so it is {note}" if mistake else note


def _unless_far_off(errors: Tensor) -> CheckResult:
    """The outcome for errors within their allowance: held, unless they are as large as a fault's."""
    return HELD if errors.max() < TOO_MUCH else INCONCLUSIVE


def equations(context: CheckContext) -> CheckResult:
    """The outputs are those of the cell."""
    base, tolerance, mistake = context.base, context.tolerance, None
    if context.inconclusive:
        return INCONCLUSIVE
    # In 16 bits a hard sigmoid is within the allowance, and is still told apart by what it fits.
    might_be_a_mistake = context.error > MARGIN * TF32_UNIT and base.found.y.numel() >= _ENOUGH_VALUES
    if context.steps <= SHORT and (base.deviation or might_be_a_mistake):
        mistake = mistakes.name_mistake(mistakes.of_equations, base.call, base.found.y, tolerance.floor)
    if not (base.deviation or mistake):
        return _unless_far_off(base.call.step_errors(base.found))
    # A mistake that saturates gives one value everywhere, and so does a buffer that was never written.
    is_one_value = bool((base.found.y == base.found.y.flatten()[0]).all())
    if base.deviation:
        note = f"wrong from step {base.deviation.index + 1}: {base.deviation}"
    else:
        note = f"wrong from step 1: off by up to {context.error:.1e}"
    return violated(_with_cause(note, None if is_one_value else mistake))


def initial_state(context: CheckContext) -> CheckResult:
    """A call goes on from the state that it is given."""
    tolerance, base, carried = context.tolerance, context.base, context.from_carried_state
    if base.deviation:
        return _WRONG_ALREADY
    if (deviation := carried.deviation) is None:
        return context.held_if_state_matters
    if not context.stands_out(deviation):
        return violated(f"wrong from step {deviation.index + 1}: {deviation}")
    is_ignored = not Pair(tolerance, base.call).deviation(base.found.y, carried.found.y)
    note = f"wrong from step {deviation.index + 1} when it is given a state that is not zero: {deviation}"
    mistake = mistakes.name_mistake(
        mistakes.of_initial_states, carried.call, carried.found.y, tolerance.floor
    )
    cause = (
        "the initial state is ignored"
        if is_ignored
        else mistake or "the initial state is changed on the way in"
    )
    if base.found.y.isfinite().all():  # Or else the two calls cannot be compared.
        note = _with_cause(note, cause)
    return violated(note, informs=not context.usage.carried_state)


def final_state(context: CheckContext) -> CheckResult:
    """The final state belongs to the last step."""
    base = context.base
    if base.deviation or context.inconclusive:
        return _WRONG_ALREADY if base.deviation else INCONCLUSIVE
    if deviation := context.tolerance.final_deviation(base.call, base.found):
        part = base.call.network.recurrence.state[deviation.index]
        note = f"wrong in the final {part.name} of a call of {context.steps} steps: {deviation}"
        mistake = mistakes.name_final_mistake(base.found.state, base.call.expected.state)
        return violated(_with_cause(note, mistake))
    return _unless_far_off(base.call.final_errors(base.found))


def split(context: CheckContext) -> CheckResult:
    """One call equals several with the state carried, cut on and off likely chunk boundaries."""
    tolerance, call, steps = context.tolerance, context.base.call, context.steps
    cuts = [cut for cut in ((1, 4) if steps <= 2 * SHORT else (16, 37, 64)) if cut < steps]
    if call.network.bidirectional or not cuts:
        return _READS_AHEAD if cuts else not_checked("the workload's calls have one step")

    def run(network: Network, feed: LayerInputs) -> tuple[Tensor, State]:
        piece = tolerance.run_on(network, feed)
        return piece.y, piece.state

    in_pieces, _ = in_calls(run, call.network, call.feed, cuts)
    if deviation := Pair(tolerance, call).deviation(context.base.found.y, in_pieces, reshaped=True):
        note = (
            f"cut after steps {', '.join(map(str, cuts))} with the state carried, a call of {steps} steps "
            f"gives other outputs from step {deviation.index + 1}: {deviation}"
        )
        return violated(note, informs=not (context.uses_its_state or context.usage.carried_state))
    return context.held_if_state_matters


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
        return _WRONG_ALREADY if context.base.deviation else INCONCLUSIVE

    def by_row(result: Result) -> Tensor:
        return call.place_errors(result).amax(1)

    def by_unit(result: Result) -> Tensor:
        return unit_errors(result.y, call.expected.y)

    of_rows, of_units = by_row(found), by_unit(found)
    for what, measure, errors in (("row", by_row, of_rows), ("unit", by_unit, of_units)):
        usual = max(GROSS, MARGIN * float(errors.median()))
        if deviation := tolerance.deviation(call, found, measure, usual):
            where = f"{what} {deviation.index + 1}"
            return violated(f"wrong in {where} alone, within {context.steps} steps: {deviation}")
    # In 16 bits, a small unit may be within its allowance even if it was never written.
    ours, truth = (result.y.cpu().flatten(0, 1) != 0 for result in (found, call.expected))
    is_dead = (~ours.any(0) & truth.all(0)).flatten()
    if len(dead := (is_dead & (of_units > max(GROSS, MARGIN * float(of_units.median())))).nonzero()):
        return violated(f"unit {int(dead[0]) + 1} is zero in every row, for all {context.steps} steps")
    return _unless_far_off(torch.cat([of_rows, of_units]))


def calls_with_resets(context: CheckContext) -> Iterator[tuple[CheckCall, Tensor]]:
    """The calls that cover each pattern of resets, each with a mask [B, T] of every other episode."""
    check_inputs, base, steps = context.check_inputs, context.base.call.feed, context.steps
    patterns = torch.zeros(len(_PATTERNS), steps, dtype=torch.bool)
    for marks, pattern in zip(patterns, _PATTERNS, strict=True):
        marks[[t for t in pattern if t < steps]] = True
    # A user's function is shown resets only where there are no stored states.
    for stored in {False, context.usage.stored_states}:
        for first in range(0, _LANES, base.batch):
            lanes = (first + torch.arange(base.batch)) % _LANES
            resets = patterns[lanes % len(_PATTERNS)]
            watched = (resets.cumsum(1) + lanes[:, None] // len(_PATTERNS)) % 2 == 1
            index = (torch.arange(base.batch)[:, None] + torch.arange(steps)) % base.batch
            states = Stored(check_inputs.state(1), index) if stored else None
            feed = replace(base, resets=resets, stored=states)
            yield context.base.call.variant(("resets", stored, first), feed), watched


def _against_float64(context: CheckContext, call: CheckCall, found: Result) -> str | None:
    """The note on a result that is wrong with resets, and right without them."""
    tolerance = context.tolerance
    if deviation := tolerance.output_deviation(call, found):
        where = f"step {deviation.index + 1} of {context.steps}"
    elif not tolerance.box.gives_state or tolerance.final_deviation(context.base.call, context.base.found):
        return None
    elif deviation := tolerance.final_deviation(call, found):
        where = f"the final {call.network.recurrence.state[deviation.index].name}"
    else:
        return None
    if not context.stands_out(deviation):
        return None
    mistake = mistakes.name_mistake(mistakes.of_resets, call, found.y, tolerance.floor)
    return _with_cause(f"wrong around resets, though right without them: {where} is {deviation}", mistake)


def _from_a_large_state(context: CheckContext, steps: int) -> str | None:
    """The note on a large state that shows after a reset. A usual one's leak is lost in 16 bits' rounding."""
    tolerance, call = context.tolerance, context.check_inputs.plain_call(steps, carried=False)
    base = call.feed
    if call.network.bidirectional or call.network.recurrence.reset_state(1) is not None:
        return None
    first = (torch.arange(base.steps) == 0).expand(base.batch, -1)
    state = context.check_inputs.state()
    large = tuple(p * (_LARGE_STATE / p.abs().max()) if is_continuous(p) and p.any() else p for p in state)
    small, big = (tolerance.run(call, LayerInputs(base.inputs, each, first)).y for each in (state, large))
    if deviation := Pair(tolerance, call).deviation(small, big):
        where = "a call of one step" if steps == 1 else "step 1"
        leak = f"a state of size {_LARGE_STATE:.0f} shows after one"
        return f"wrong around resets: {leak}, and {where} is {deviation}"
    return None


def _reset_fault(context: CheckContext) -> str | None:
    """The note on the first experiment in which a reset goes wrong."""
    tolerance = context.tolerance
    for call, watched in calls_with_resets(context):
        found = tolerance.run(call)
        if not context.base.deviation and (note := _against_float64(context, call, found)):
            return note
        other = context.check_inputs.altered(call.feed, watched)
        if deviation := Pair(tolerance, call).dependence(found.y, other, watched).deviation:
            return (
                "wrong around resets: with other inputs in every other episode, "
                f"step {deviation.index + 1} of the rest is {deviation}"
            )
    if context.steps > SHORT or not tolerance.box.takes_state:
        return None
    if note := _from_a_large_state(context, context.steps):
        return note
    try:
        return _from_a_large_state(context, 1)  # A call of one step often has a kernel of its own.
    except Refused:  # The split check reports that.
        return None


def resets(context: CheckContext) -> CheckResult:
    """A reset erases the past, in every layer and direction."""
    if (note := _reset_fault(context)) is None:
        return context.held_if_state_matters
    if context.check_inputs.network.bidirectional and runs_through_padding(context):
        note += ". The end of a padded row is a reset too, unless the function has a `lengths` parameter"
    return violated(note, informs=not context.usage.resets)


def _ended_states(context: CheckContext, feed: LayerInputs, found: Result) -> str | None:
    """The note on a padded row whose final state is not that of a call which ends with the row."""
    assert feed.lengths is not None
    whole = context.check_inputs.plain_call(context.steps, carried=False)
    for length in feed.lengths.unique().tolist():
        ended = whole.variant(("ended", length), whole.feed.window(0, length))
        these = replace(feed, valid=(feed.lengths == length)[:, None])

        def measure(result: Result, these: LayerInputs = these, ended: CheckCall = ended) -> Tensor:
            return final_errors(these, result.state, ended.expected.state)

        if deviation := context.tolerance.deviation(ended, found, measure, 0.0):
            part = ended.network.recurrence.state[deviation.index].name
            return f"the final {part} of a row of {length} steps, padded to {feed.steps}, is {deviation}"
    return None


def padded(call: CheckCall, lengths: Tensor) -> LayerInputs:
    """Inputs with these lengths. As with an inputs file, a reverse direction meets a reset at a row's end."""
    steps = torch.arange(call.feed.steps)
    ends = steps == lengths[:, None] if call.network.bidirectional else None
    return replace(call.feed, resets=ends, valid=steps < lengths[:, None], lengths=lengths)


def runs_through_padding(context: CheckContext) -> bool:
    """Whether the workload is padded and the user's function cannot be told the lengths."""
    implementation = context.tolerance.box.implementation
    return context.usage.padding and implementation.is_function and not implementation.takes_lengths


def padding(context: CheckContext) -> CheckResult:
    """Padding reaches no output and no final state."""
    tolerance, steps = context.tolerance, context.steps
    takes_lengths = tolerance.box.implementation.takes_lengths
    if steps > SHORT and not (takes_lengths or context.check_inputs.network.bidirectional):
        # To such a backend padding is later inputs, which causality has tried.
        return not_checked(NO_LENGTHS)
    choices = torch.tensor([steps // 2 + 1, steps, 1, steps - 1]).clamp(1, steps)
    whole = context.check_inputs.plain_call(steps, carried=False)
    call = whole.variant("padded", padded(whole, choices[torch.arange(whole.feed.batch) % len(choices)]))
    feed, found = call.feed, tolerance.run(call)
    assert feed.valid is not None
    other, note = context.check_inputs.altered(feed, feed.valid), None
    dependence = Pair(tolerance, call).dependence(found.y, other, feed.valid)
    if deviation := dependence.deviation:
        note = f"with other values in it, step {deviation.index + 1} is {deviation}"
    elif takes_lengths and not context.base.deviation:
        deviation = tolerance.output_deviation(call, found)
        note = (
            f"step {deviation.index + 1} is {deviation}" if deviation else _ended_states(context, feed, found)
        )
    if note:
        return violated(f"wrong around padding: {note}", informs=not context.usage.padding)
    if takes_lengths:
        return HELD
    if runs_through_padding(context):
        return not_checked(NO_LENGTHS)
    return _HELD_IN_THE_OUTPUTS if dependence.shows else NO_EFFECT
