"""Checks of episodes' boundaries: resets, and the padding after a row's end."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from rnncheck.audit.cases.blackbox import SHORT
from rnncheck.audit.checks import mistakes
from rnncheck.audit.checks.bench import Bench, Usage
from rnncheck.audit.checks.excess import CannotTell, final_errors, first_excess
from rnncheck.audit.checks.forward import with_cause
from rnncheck.audit.checks.material import Planted
from rnncheck.audit.checks.pairs import Pair
from rnncheck.audit.checks.verdict import HELD, NO_EFFECT, Verdict, not_checked, violated
from rnncheck.backends.protocol import Implementation
from rnncheck.backends.runner import Result
from rnncheck.recurrences.feed import Feed, Stored, is_continuous

# The first and the last step, twice in a row, and on and off the boundaries of likely chunks.
_PATTERNS = ((0, 3, 4, *range(8, 129, 8), -1), (2, 6, *range(15, 64, 8), 100, 127))
_LANES = 2 * len(_PATTERNS)
_LARGE = 128.0

NO_LENGTHS = "the function has no `lengths` parameter, so its final state runs through the padding"


@dataclass(frozen=True)
class Episodes:
    """A planted call with resets. Every other episode is watched."""

    planted: Planted
    watched: Tensor
    """[B, T]"""
    key: tuple[object, ...]


def planted_episodes(bench: Bench) -> Iterator[Episodes]:
    """Each pattern with either half of its episodes watched, in as many calls as the batch needs."""
    material, base, steps = bench.material, bench.base.planted.feed, bench.steps
    patterns = torch.zeros(len(_PATTERNS), steps, dtype=torch.bool)
    for marks, pattern in zip(patterns, _PATTERNS, strict=True):
        marks[[t for t in pattern if t < steps]] = True
    # A user's function is shown resets only where there are no stored states.
    for stored in {False, bench.usage.stored_states}:
        for first in range(0, _LANES, base.batch):
            lanes = (first + torch.arange(base.batch)) % _LANES
            resets = patterns[lanes % len(_PATTERNS)]
            watched = (resets.cumsum(1) + lanes[:, None] // len(_PATTERNS)) % 2 == 1
            index = (torch.arange(base.batch)[:, None] + torch.arange(steps)) % base.batch
            feed = partial(
                replace, base, resets=resets, stored=Stored(material.state(1), index) if stored else None
            )
            key = ("resets", steps, bench.uses_its_state, stored, first)
            yield Episodes(material.plant(key, feed), watched, key)


def _against_float64(bench: Bench, planted: Planted, found: Result) -> str | None:
    referee = bench.referee
    if excess := referee.output_excess(planted, found):
        where = f"step {excess.index + 1} of {bench.steps}"
    elif not referee.final_excess(bench.base.planted, bench.base.found) and (
        excess := referee.final_excess(planted, found)
    ):
        where = f"the final {planted.network.recurrence.state[excess.index].name}"
    else:
        return None
    if not bench.stands_out(excess):
        return None
    mistake = mistakes.name_mistake(mistakes.of_resets, planted, found.y, referee.floor)
    return with_cause(f"wrong around resets, though right without them: {where} is {excess}", mistake)


def _from_a_large_state(bench: Bench, steps: int) -> str | None:
    """A leak that is lost in 16 bits' rounding shows if the state that leaks is large."""
    planted = bench.material.plain_call(steps, carried=False)
    base = planted.feed
    if planted.network.bidirectional or planted.network.recurrence.reset_state(1) is not None:
        return None
    first = (torch.arange(base.steps) == 0).expand(base.batch, -1)
    state = bench.material.state()
    large = tuple(p * (_LARGE / p.abs().max()) if is_continuous(p) and p.any() else p for p in state)
    small, big = (bench.referee.run(planted, Feed(base.inputs, each, first)).y for each in (state, large))
    if excess := Pair(bench.referee, planted).excess(small, big, torch.ones_like(first)):
        where = "a call of one step" if steps == 1 else "step 1"
        return f"wrong around resets: a state of size {_LARGE:.0f} shows after one, and {where} is {excess}"
    return None


def _in_a_single_step(bench: Bench) -> str | None:
    """A single step often has a kernel of its own."""
    try:
        return _from_a_large_state(bench, 1)
    except CannotTell:
        raise
    except Exception:  # The split check reports that.
        return None


def resets(bench: Bench) -> Verdict:
    """A reset erases the past, in every layer and direction."""
    referee, note = bench.referee, None
    for episodes in planted_episodes(bench):
        planted, found = episodes.planted, referee.run(episodes.planted)
        note = None if bench.base.excess else _against_float64(bench, planted, found)
        if note is None:
            other = bench.material.altered(planted.feed, episodes.watched)
            if excess := Pair(referee, planted).dependence(found.y, other, episodes.watched)[0]:
                note = (
                    "wrong around resets: with other inputs in every other episode, "
                    f"step {excess.index + 1} of the rest is {excess}"
                )
        if note:
            break
    if note is None and bench.steps <= SHORT:
        note = _from_a_large_state(bench, bench.steps)
        note = note or _in_a_single_step(bench)
    if (
        note
        and bench.material.network.bidirectional
        and runs_through_padding(referee.box.implementation, bench.usage)
    ):
        note += ". The end of a padded row is a reset too, unless the function has a `lengths` parameter"
    if note:
        return violated(note, informs=not bench.usage.resets)
    return HELD if bench.state_matters else NO_EFFECT


def _ended_states(bench: Bench, feed: Feed, found: Result) -> str | None:
    """Each row's final state, against that of a call which ends where the row does."""
    assert feed.lengths is not None
    for length in feed.lengths.unique().tolist():
        key = ("ended", bench.steps, length)
        ended = bench.material.plant(key, partial(Feed(feed.inputs, feed.state).window, 0, length))
        these = replace(feed, valid=(feed.lengths == length)[:, None])

        def measure(result: Result, these: Feed = these, ended: Planted = ended) -> torch.Tensor:
            return final_errors(these, result.state, ended.expected.state)

        if first_excess(measure(found), bench.referee.floor) and (
            excess := first_excess(measure(found), bench.referee.allowed(ended, measure))
        ):
            part = ended.network.recurrence.state[excess.index].name
            return f"the final {part} of a row of {length} steps, padded to {feed.steps}, is {excess}"
    return None


def padded(bench: Bench, lengths: Tensor) -> Feed:
    """As an inputs file with lengths is read: a reverse direction meets a reset at each row's end."""
    material, steps = bench.material, torch.arange(bench.steps)
    ends = steps == lengths[:, None] if material.network.bidirectional else None
    feed = material.plain_call(bench.steps, carried=False).feed
    return replace(feed, resets=ends, valid=steps < lengths[:, None], lengths=lengths)


def runs_through_padding(implementation: Implementation, usage: Usage) -> bool:
    return usage.padding and implementation.is_function and not implementation.takes_lengths


def padding(bench: Bench) -> Verdict:
    """Padding reaches no output and no final state."""
    referee, implementation = bench.referee, bench.referee.box.implementation
    choices = torch.tensor([bench.steps // 2 + 1, bench.steps, 1, bench.steps - 1]).clamp(1, bench.steps)
    lengths = choices[torch.arange(bench.material.case.record.batch) % len(choices)]
    planted = bench.material.plant(("padded", bench.steps), partial(padded, bench, lengths))
    feed, found = planted.feed, referee.run(planted)
    assert feed.valid is not None
    excess, shows = Pair(referee, planted).dependence(
        found.y, bench.material.altered(feed, feed.valid), feed.valid
    )
    note = None
    if excess:
        note = f"with other values in it, step {excess.index + 1} is {excess}"
    elif implementation.takes_lengths and not bench.base.excess:
        excess = referee.output_excess(planted, found)
        note = f"step {excess.index + 1} is {excess}" if excess else _ended_states(bench, feed, found)
    if note:
        return violated(f"wrong around padding: {note}", informs=not bench.usage.padding)
    if implementation.takes_lengths:
        return HELD
    if runs_through_padding(implementation, bench.usage):
        return not_checked(NO_LENGTHS)
    return Verdict("held", "in the outputs: it is not told the rows' lengths") if shows else NO_EFFECT
