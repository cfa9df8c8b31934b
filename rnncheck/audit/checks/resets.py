"""Checks of episodes' boundaries: resets, and the padding after a row's end."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from rnncheck.audit.blackbox import SHORT
from rnncheck.audit.checks import mistakes
from rnncheck.audit.checks.calls import CheckCall, Refused, final_errors, first_deviation
from rnncheck.audit.checks.context import (
    HELD,
    NO_EFFECT,
    CheckContext,
    CheckResult,
    Usage,
    not_checked,
    violated,
)
from rnncheck.audit.checks.forward import with_cause
from rnncheck.audit.checks.pairs import Pair
from rnncheck.backends.protocol import Implementation
from rnncheck.backends.runner import Result
from rnncheck.cells.inputs import LayerInputs, Stored, is_continuous

# The first and the last step, twice in a row, and on and off the boundaries of likely chunks.
_PATTERNS = ((0, 3, 4, *range(8, 129, 8), -1), (2, 6, *range(15, 64, 8), 100, 127))
_LANES = 2 * len(_PATTERNS)
_LARGE = 128.0

_HELD_IN_THE_OUTPUTS = CheckResult("held", "in the outputs: it is not told the rows' lengths")
NO_LENGTHS = "the function has no `lengths` parameter, so its final state runs through the padding"


@dataclass(frozen=True)
class Episodes:
    """A call with resets, in which every other episode is watched."""

    call: CheckCall
    watched: Tensor
    """A mask [B, T]."""
    key: tuple[object, ...]


def calls_with_resets(context: CheckContext) -> Iterator[Episodes]:
    """The calls that cover each pattern of resets, with either half of its episodes watched."""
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
            feed = partial(
                replace, base, resets=resets, stored=Stored(check_inputs.state(1), index) if stored else None
            )
            key = ("resets", steps, context.uses_its_state, stored, first)
            yield Episodes(check_inputs.call(key, feed), watched, key)


def _against_float64(context: CheckContext, call: CheckCall, found: Result) -> str | None:
    """The note on a result that is wrong with resets, and right without them."""
    tolerance = context.tolerance
    if deviation := tolerance.output_deviation(call, found):
        where = f"step {deviation.index + 1} of {context.steps}"
    elif not tolerance.gives_state or tolerance.final_deviation(context.base.call, context.base.found):
        return None
    elif deviation := tolerance.final_deviation(call, found):
        where = f"the final {call.network.recurrence.state[deviation.index].name}"
    else:
        return None
    if not context.stands_out(deviation):
        return None
    mistake = mistakes.name_mistake(mistakes.of_resets, call, found.y, tolerance.floor)
    return with_cause(f"wrong around resets, though right without them: {where} is {deviation}", mistake)


def _from_a_large_state(context: CheckContext, steps: int) -> str | None:
    """The note on a large state that shows after a reset. A usual one's leak is lost in 16 bits' rounding."""
    call = context.check_inputs.plain_call(steps, carried=False)
    base = call.feed
    if call.network.bidirectional or call.network.recurrence.reset_state(1) is not None:
        return None
    first = (torch.arange(base.steps) == 0).expand(base.batch, -1)
    state = context.check_inputs.state()
    large = tuple(p * (_LARGE / p.abs().max()) if is_continuous(p) and p.any() else p for p in state)
    small, big = (
        context.tolerance.run(call, LayerInputs(base.inputs, each, first)).y for each in (state, large)
    )
    if deviation := Pair(context.tolerance, call).deviation(small, big, torch.ones_like(first)):
        where = "a call of one step" if steps == 1 else "step 1"
        return (
            f"wrong around resets: a state of size {_LARGE:.0f} shows after one, and {where} is {deviation}"
        )
    return None


def _in_a_single_step(context: CheckContext) -> str | None:
    """The same in a call of one step, which often has a kernel of its own."""
    try:
        return _from_a_large_state(context, 1)
    except Refused:  # The split check reports that.
        return None


def resets(context: CheckContext) -> CheckResult:
    """A reset erases the past, in every layer and direction."""
    tolerance, note = context.tolerance, None
    for episodes in calls_with_resets(context):
        call, found = episodes.call, tolerance.run(episodes.call)
        note = None if context.base.deviation else _against_float64(context, call, found)
        if note is None:
            other = context.check_inputs.altered(call.feed, episodes.watched)
            if deviation := Pair(tolerance, call).dependence(found.y, other, episodes.watched).deviation:
                note = (
                    "wrong around resets: with other inputs in every other episode, "
                    f"step {deviation.index + 1} of the rest is {deviation}"
                )
        if note:
            break
    if note is None and context.steps <= SHORT and tolerance.takes_state:
        note = _from_a_large_state(context, context.steps)
        note = note or _in_a_single_step(context)
    if not note:
        return HELD if context.state_matters else NO_EFFECT
    reads_ahead = context.check_inputs.network.bidirectional
    if reads_ahead and runs_through_padding(tolerance.box.implementation, context.usage):
        note += ". The end of a padded row is a reset too, unless the function has a `lengths` parameter"
    return violated(note, informs=not context.usage.resets)


def _ended_states(context: CheckContext, feed: LayerInputs, found: Result) -> str | None:
    """The note on a padded row whose final state is not that of a call which ends with the row."""
    assert feed.lengths is not None
    for length in feed.lengths.unique().tolist():
        key = ("ended", context.steps, length)
        ended = context.check_inputs.call(
            key, partial(LayerInputs(feed.inputs, feed.state).window, 0, length)
        )
        these = replace(feed, valid=(feed.lengths == length)[:, None])

        def measure(result: Result, these: LayerInputs = these, ended: CheckCall = ended) -> torch.Tensor:
            return final_errors(these, result.state, ended.expected.state)

        if first_deviation(measure(found), context.tolerance.floor) and (
            deviation := first_deviation(measure(found), context.tolerance.allowed(ended, measure))
        ):
            part = ended.network.recurrence.state[deviation.index].name
            return f"the final {part} of a row of {length} steps, padded to {feed.steps}, is {deviation}"
    return None


def padded(context: CheckContext, lengths: Tensor) -> LayerInputs:
    """Inputs with these lengths. As with an inputs file, a reverse direction meets a reset at a row's end."""
    check_inputs, steps = context.check_inputs, torch.arange(context.steps)
    ends = steps == lengths[:, None] if check_inputs.network.bidirectional else None
    feed = check_inputs.plain_call(context.steps, carried=False).feed
    return replace(feed, resets=ends, valid=steps < lengths[:, None], lengths=lengths)


def runs_through_padding(implementation: Implementation, usage: Usage) -> bool:
    """Whether the workload is padded and the user's function cannot be told the lengths."""
    return usage.padding and implementation.is_function and not implementation.takes_lengths


def padding(context: CheckContext) -> CheckResult:
    """Padding reaches no output and no final state."""
    tolerance, implementation = context.tolerance, context.tolerance.box.implementation
    steps = context.steps
    if steps > SHORT and not (implementation.takes_lengths or context.check_inputs.network.bidirectional):
        return not_checked(
            NO_LENGTHS
        )  # To such a backend padding is later inputs, which causality has tried.
    choices = torch.tensor([steps // 2 + 1, steps, 1, steps - 1]).clamp(1, steps)
    lengths = choices[torch.arange(context.check_inputs.case.record.batch) % len(choices)]
    call = context.check_inputs.call(("padded", context.steps), partial(padded, context, lengths))
    feed, found = call.feed, tolerance.run(call)
    assert feed.valid is not None
    other, note = context.check_inputs.altered(feed, feed.valid), None
    dependence = Pair(tolerance, call).dependence(found.y, other, feed.valid)
    if deviation := dependence.deviation:
        note = f"with other values in it, step {deviation.index + 1} is {deviation}"
    elif implementation.takes_lengths and not context.base.deviation:
        deviation = tolerance.output_deviation(call, found)
        note = (
            f"step {deviation.index + 1} is {deviation}" if deviation else _ended_states(context, feed, found)
        )
    if note:
        return violated(f"wrong around padding: {note}", informs=not context.usage.padding)
    if implementation.takes_lengths:
        return HELD
    if runs_through_padding(implementation, context.usage):
        return not_checked(NO_LENGTHS)
    return _HELD_IN_THE_OUTPUTS if dependence.shows else NO_EFFECT
