"""The rules on a model that is served: its stored state, prefill against decode, and int8 streams."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import dropwhile
from typing import NamedTuple

from rnncheck.formats.codecs import codec_of
from rnncheck.metrics import FP32_GRADE
from rnncheck.schema.labels import setting
from rnncheck.schema.row import Row
from rnncheck.text import count, grouped, listing, number, span
from rnncheck.verdict.drift import products_that
from rnncheck.verdict.recommend import error_budget
from rnncheck.verdict.rows import Claim, Rows, how_often

# The state's dtype

USUAL_BUDGET = 1e-2
"""The error that a state may add, where no budget is given. It is about three times what bf16 inputs cost."""

_CHANCE = 1.1
"""The factor by which flipped roundings alone move a window's error."""


def added_errors(row: Row, base: Row | None) -> list[tuple[int, float]]:
    """The error that storing the state adds to that of `base`, by the step at which each window ends.

    The two errors are independent, so their squares add. The first step reads no stored state.
    """
    added = []
    for curve in ("age", "long_curve"):
        own, others = row.curve(curve), base.curve(curve) if base else {}
        # The first windows are empty where a recorded prompt is not judged.
        for end, error in dropwhile(lambda window: window[1] is None, own.items()):
            rest = others.get(end) or 0.0
            if error is None:
                added.append((end, math.inf))
            elif end > 1:
                added.append((end, math.sqrt(error**2 - rest**2) if error > _CHANCE * rest else 0.0))
    return sorted(added)


def holds_for(row: Row, budget: float, base: Row | None = None) -> tuple[int, bool]:
    """The steps of an episode for which the state adds at most `budget`, and whether no more were run."""
    added = added_errors(row, base)
    beyond = next((end for end, error in added if error > budget), math.inf)
    held = max((end for end, _ in added if end < beyond), default=0)
    is_finite = row.status == "ok" and "long_rel_error" not in (*row.reasons, *row.not_finite)
    return held, beyond == math.inf and is_finite


class _States(NamedTuple):
    """Rows that differ in their state's dtype alone."""

    by_dtype: dict[str, Row]
    base: Row | None
    """The row whose error is not the state's: the one with an fp32 state, or else prefill in that mode."""

    def added(self, row: Row) -> float:
        """The most that the row's state adds to the error, at any age."""
        return max((error for _, error in added_errors(row, self.base)), default=0.0)


def _states(rows: Rows) -> Iterator[_States]:
    ran = [row for row in rows.named if row.status in ("ok", "nonfinite") and not row.wrong]
    steady = [row for row in ran if row.dynamics != "chaotic" and (row.age_steps or row.status != "ok")]
    stored = [row for row in steady if row.state_dtype]
    for key, group in grouped(stored, lambda row: row.key._replace(state_dtype=None)).items():
        by_dtype = {str(row.state_dtype): row for row in group}
        peers = (row for row in steady if row.place == group[0].place and row.mode == key.mode)
        prefills = (row for row in peers if row.state_dtype is None)
        yield _States(by_dtype, by_dtype.get("fp32") or min(prefills, key=rows.worst_error, default=None))


def _bytes(rows: Rows, row: Row) -> float:
    """The bytes of one value row of the stored state, with any scale. A user's function does not say."""
    workload = rows.report.workload_of(row)
    keys = workload.sizes.get("key_size", workload.hidden)
    return codec_of(str(row.state_dtype)).stored_bytes([keys]) or math.inf


def _lasting(rows: Rows, states: _States, budget: float) -> Row | None:
    """The best state that stays within `budget`: the fewest bytes, and then the least error."""
    passing = (row for row in states.by_dtype.values() if row.key not in rows.failed)
    fit = (row for row in passing if holds_for(row, budget, states.base)[1])
    return min(fit, key=lambda row: (_bytes(rows, row), states.added(row)), default=None)


def narrowest_state(rows: Rows) -> Iterator[Claim]:
    """The answer to --state-dtypes. Backends and modes that agree share a sentence."""
    given = error_budget(rows.report.config.gate)
    budget = USUAL_BUDGET if given is None else given
    answers, lifetimes, failing = defaultdict(list), defaultdict(list), []
    for states in _states(rows):
        best = _lasting(rows, states, budget)
        answers[best.state_dtype if best else None].append(states)
        for dtype, row in states.by_dtype.items():
            steps, holds = holds_for(row, budget, states.base)
            if not holds:
                lifetimes[dtype].append(steps)
                failing.append(row)

    for n, dtype in enumerate(filter(None, answers)):
        chosen = [(states.by_dtype[dtype], states) for states in answers[dtype]]
        stored = "the state in {dtype}" + (how_often(rows.report) if dtype != "fp32" else "")
        text = f"Store {stored}" + " (emulated)" * all(row.emulated for row, _ in chosen) + "."
        if len(answers) > 1:
            text = f"In {{where}}, store {stored}."
        if n == 0:
            text += " It is the smallest that" + " passes the gate and" * bool(rows.failed)
            text += " adds an error of at most {budget} in all {steps:steps} steps that were run"
            text += " (set your own limit with --error-budget)" * (given is None) + "."
        yield Claim(
            "recommendation",
            [row for row, _ in chosen],
            text,
            dtype=dtype,
            where=rows.labels.rows(row.key for row, _ in chosen).replace(f" {dtype}-state", ""),
            budget=budget,
            steps=[float(holds_for(row, budget, states.base)[0]) for row, states in chosen],
            added=[states.added(row) for row, states in chosen],
        )
    if unanswered := [row for states in answers.get(None, ()) for row in states.by_dtype.values()]:
        text = "No state will do in {rows}: each adds an error of more than {budget}"
        text += " or fails the gate." if rows.failed else ". Try a wider one."
        yield Claim("no_recommendation", unanswered, text, budget=budget)
    if failing:
        lives = listing(f"{span(steps, str)} steps in {dtype}" for dtype, steps in lifetimes.items())
        yield Claim("state", failing, "The state stays within that error for only {lives}.", lives=lives)


def underflow(rows: Rows) -> Iterator[Claim]:
    """States that lose most to their format's range. That is also the only way for fp16 to lose to bf16."""
    for states in _states(rows):
        for dtype, row in states.by_dtype.items():
            added, wider_range = states.added(row), states.by_dtype.get(dtype.replace("fp16", "bf16"), row)
            underflows = (row.state_underflow or 0) > 0.5 or added > states.added(wider_range) > 0
            if underflows and FP32_GRADE < added < math.inf:
                text = (
                    "The state underflows in {rows}, which adds an error of {added}: its values are too "
                    "small for that format. bf16 has fp32's range, and keeps them."
                )
                yield Claim("underflow", row, text, added=added)


def stochastic_rounding(rows: Rows) -> Iterator[Claim]:
    for states in _states(rows):
        for dtype, row in states.by_dtype.items():
            nearest = states.by_dtype.get(dtype.removesuffix("-sr"), row)
            if nearest is not row and nearest.status == row.status == "ok":
                text = "Stochastic rounding takes the error of {dtype} from {nearest} to {stochastic}."
                errors = {"nearest": rows.worst_error(nearest), "stochastic": rows.worst_error(row)}
                yield Claim("state", row, text, (), dtype=nearest.state_dtype, **errors)


# Linear recurrences

_STANDS_OUT = 10
"""How many times the row's usual error that of a corner must be, to be worth telling."""
_FP32_NOISE = 2e-7
_DOMAIN_MARGIN = 0.9


def _linear(rows: Rows) -> list[Row]:
    return [row for row in rows.distinct(rows.stable) if None not in (row.output_floor, row.rel_error)]


def invitation(rows: Rows) -> Iterator[Claim]:
    if _linear(rows) and not any(row.state_dtype for row in rows.named):
        text = "To learn how small the stored state may be, add --state-dtypes fp32,fp16,bf16."
        yield Claim("next_step", (), text)


def rounded_inputs(rows: Rows) -> Iterator[Claim]:
    for row in _linear(rows):
        inputs = defaultdict(list)
        for found, when in ((row.rounded_inputs, ""), (row.rounded_in_decode, " when it decodes")):
            for name, rounding in found.items():
                if rounding != "truncated tf32" or not products_that(row, "truncate"):  # That is its bias.
                    inputs[rounding + when].append(name)
        if inputs:
            passes = [
                f"{listing(names)} {'pass' if names[1:] else 'passes'} through {rounding}"
                for rounding, names in inputs.items()
            ]
            yield Claim("rounding", row, "In {rows}, beyond what the mode asks, {inputs}.", inputs=passes)
        if row.state_format and row.state_dtype is None:
            text = "The state that {rows} return{s/} is rounded to {format}."
            yield Claim("rounding", row, text, format=row.state_format)


def hard_corners(rows: Rows) -> Iterator[Claim]:
    """Hard corners whose error is far above that of the rollout, which is at least as long."""
    for row in _linear(rows):
        for corner, error in row.corner_errors.items():
            if error and error > _STANDS_OUT * max(row.rel_error or 0, _FP32_NOISE):
                text = "A model with {corner} would raise the error of {rows} from {usual} to {error}."
                mistake = row.corner_mistakes.get(corner)
                text += " The cause: {mistake}." * bool(mistake)
                values = {"corner": corner, "usual": row.rel_error, "error": error, "mistake": mistake}
                yield Claim("excess" if mistake else "corner", row, text, (), **values)


def overflow(rows: Rows) -> Iterator[Claim]:
    for row in rows.named:
        if row.overflow_log_decay is not None:
            text = (
                "{rows} overflow{s/} once the log decay of a step reaches {log_decay:decimal}. If that is "
                "outside {its/their} domain, give --min-log-decay {limit}."
            )
            # Among huge log decays, chance decides which ones overflow, so the limit keeps well away.
            margin = _DOMAIN_MARGIN if row.overflow_log_decay > -1e3 else 0.1
            limit = f"{margin * row.overflow_log_decay:.2g}"
            yield Claim("not_finite", row, text, log_decay=row.overflow_log_decay, limit=limit)


def prefill_and_decode(rows: Rows) -> Iterator[Claim]:
    if apart := [row for row in _linear(rows) if (row.prefill_decode_gap or 0) > FP32_GRADE]:
        row = max(apart, key=lambda row: row.prefill_decode_gap or 0)
        text = f"Prefill and decode differ by {'up to ' * (len(apart) > 1)}{{gap}}, in {{rows}}"
        text += "." if row.served_with == row.backend else " against {other}."
        yield Claim("serving", row, text, gap=row.prefill_decode_gap, other=row.served_with)


# Deployed models

_STREAM_TRENDS = {
    "growing": " The streamed error grows as the stream goes on.",
    "flat": " The streamed error does not keep growing.",
    None: "",
}


def streaming(rows: Rows) -> Iterator[Claim]:
    for row in rows.stable:
        # A row with no gap takes one step a call already.
        if row.stream_rel_error and row.rel_error and row.stream_gap:
            text = (
                "Fed frame by frame, {rows} {has/have} an error of {streamed}, against {error} in calls of "
                "up to {call}. The two differ by {gap}, because the inputs of a call share one scale."
            ) + _STREAM_TRENDS[row.stream_trend]
            errors = {"streamed": row.stream_rel_error, "error": row.rel_error, "gap": row.stream_gap}
            yield Claim("serving", row, text, (), call=count(row.whole_call_steps or 0, "step"), **errors)


def _harm(row: Row) -> float:
    """The largest of the errors that a layer may meet when it is served."""
    return max(row.rel_error or 0.0, row.stream_rel_error or 0.0)


def ranking(rows: Rows) -> Iterator[Claim]:
    """The RNNs of one file by their error, in the setting that is furthest from float64."""

    def module(row: Row) -> str:
        return rows.report.workload_of(row).module or ""

    by_file = grouped(filter(module, rows.named), lambda row: rows.report.workload_of(row).weights)
    for of_file in by_file.values():
        judged = [row for row in of_file if row.rel_error is not None and row in rows.stable]
        comparable = [each for each in grouped(judged, setting).values() if len(set(map(module, each))) > 1]
        if not comparable:
            continue
        layers = sorted(max(comparable, key=lambda group: max(map(_harm, group))), key=_harm, reverse=True)
        if _harm(layers[0]) <= FP32_GRADE:
            text = "All {count} RNNs keep fp32's accuracy in {rows}. To rank them, add:"
            yield Claim("ranking", layers, text, ["--backends torch-cpu --modes int8"], count=len(layers))
            continue
        left_out = [name for name in map(module, of_file) if name not in map(module, layers)]
        text = (
            "Keep {worst} in higher precision first: it loses most in {rows}. With no other layer rounded, "
            "the errors are {errors}."
        ) + " There is no such figure for {left_out}." * bool(left_out)
        errors = listing(f"{number(_harm(row))} in {module(row)}" for row in layers)
        yield Claim("ranking", layers, text, worst=module(layers[0]), errors=errors, left_out=left_out)
