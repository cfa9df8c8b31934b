"""The verdict on a linear recurrence: its state's dtype, its hard corners, and prefill against decode."""

import math
from collections.abc import Iterator

from rnncheck.formats.codecs import STATE_DTYPES
from rnncheck.metrics import FP32_GRADE
from rnncheck.schema.report import Report
from rnncheck.schema.row import Row
from rnncheck.text import listing, number, span
from rnncheck.verdict.recommend import error_budget
from rnncheck.verdict.rows import Rows, grouped, place_of

USUAL_BUDGET = 1e-2
"""For a state's dtype, where no budget is given. It is about three times what bf16 inputs cost."""

_STANDS_OUT = 10
"""A corner or a handover is told of when its error is this many times the row's usual one."""
_WORSE_HEAD = 2
_FP32_NOISE = 2e-7


def sentences(report: Report) -> list[str]:
    rows = Rows(report)
    linear = [row for row in rows.distinct(rows.stable) if row.output_floor is not None]
    return [
        *_cures(rows, linear),
        *_broken_corners(rows, linear),
        *_broken_handovers(rows, linear),
        *_rounded_inputs(rows, linear),
        *_state_dtypes(rows),
        *_stochastic_rounding(rows),
        *_prefill_and_decode(rows, linear),
        *_floor_and_heads(rows, linear),
        *_hard_corners(rows, linear),
        *_invitation(rows, linear),
    ]


def _usual_error(row: Row) -> float:
    return max(row.rel_error or 0, row.long_rel_error or 0, _FP32_NOISE)


def _truncates(row: Row) -> bool:
    return any(reading.rounding == "truncate" for reading in row.products.values())


def _cures(rows: Rows, linear: list[Row]) -> Iterator[str]:
    for cure, group in grouped(filter(_truncates, linear), lambda row: row.exact_products).items():
        yield f"No mode stops the truncation in {rows.names(group)}: {cure}."


def _broken_corners(rows: Rows, linear: list[Row]) -> Iterator[str]:
    def broken(row: Row) -> str:
        return listing(name for name, error in row.corner_errors.items() if error is None)

    for corners, group in grouped(linear, broken).items():
        yield (
            f"Not finite on planted {corners}: {rows.names(group)}. The workload's own gates do not go that "
            "far, but a trained model's may."
        )


def _hard_corners(rows: Rows, linear: list[Row]) -> Iterator[str]:
    """Against the rollout's own error, since a corner is no longer than that."""
    found = []
    for corner in dict.fromkeys(name for row in linear for name in row.corner_errors):
        errors = {row.key: row.corner_errors.get(corner) or 0 for row in linear}
        hurt = [row for row in linear if errors[row.key] > _STANDS_OUT * max(row.rel_error or 0, _FP32_NOISE)]
        if hurt:
            worst = span(errors[row.key] for row in hurt)
            usual = span(row.rel_error for row in hurt)
            found.append(f"planted {corner} raise the error of {rows.names(hurt, 3)} from {usual} to {worst}")
    if found:
        yield f"Apart from the workload, {'; '.join(found)}."


def _broken_handovers(rows: Rows, linear: list[Row]) -> Iterator[str]:
    def is_broken(row: Row) -> bool:
        either_half = _usual_error(row) + (row.prefill_decode_gap or 0)
        was_tried = row.prefill_decode_gap is not None
        return was_tried and (row.handover_error is None or row.handover_error > _STANDS_OUT * either_half)

    if group := list(filter(is_broken, linear)):
        off = span(row.handover_error or math.inf for row in group)
        yield (
            f"Decode after prefill is off by {off} in {rows.names(group)}, far more than either alone. "
            "Check that both keep the state in the same layout and scale."
        )


def _rounded_inputs(rows: Rows, linear: list[Row]) -> Iterator[str]:
    def words(row: Row) -> str:
        by_rounding: dict[str, list[str]] = {}
        for found, when in ((row.rounded_inputs, ""), (row.rounded_in_decode, " when it decodes")):
            for name, rounding in found.items():
                if rounding == "truncated tf32" and _truncates(row):
                    continue  # It is an operand, and the products have been told of.
                by_rounding.setdefault(rounding + when, []).append(name)
        return listing(
            f"{listing(names)} {'passes' if len(names) == 1 else 'pass'} through {rounding}"
            for rounding, names in by_rounding.items()
        )

    for found, group in grouped(linear, words).items():
        yield f"Rounded on the way in, beyond the mode, in {rows.names(group)}: {found}."
    unasked = [row for row in linear if row.state_dtype is None]
    for format, group in grouped(unasked, lambda row: row.state_format).items():
        yield f"The state that {rows.names(group)} returns is rounded to {format}."


def holds_for(row: Row, budget: float) -> tuple[int, bool]:
    """For how many steps of an episode the error stays within `budget`, and whether no more were run."""
    windows = sorted(
        [
            *zip(row.age_steps, row.age_rel_error, strict=True),
            *zip(row.long_curve_steps, row.long_curve_rel_error, strict=True),
        ],
        key=lambda window: window[0],
    )
    beyond = next((end for end, error in windows if error is None or error > budget), math.inf)
    held = max((end for end, _ in windows if end < beyond), default=0)
    return held, beyond == math.inf and row.status == "ok" and "long_rel_error" not in row.reasons


def _stored(rows: Rows) -> list[list[Row]]:
    """The rows that differ in their state's dtype alone, with the fewest bits first."""

    def width(row: Row) -> tuple[int, bool]:
        dtype = STATE_DTYPES[str(row.state_dtype)]
        return dtype.format.bits, dtype.stochastic

    judged = [
        row for row in rows.named if row.state_dtype in STATE_DTYPES and row.age_steps and not row.wrong
    ]
    steady = [row for row in judged if row.dynamics != "chaotic"]
    groups = grouped(steady, lambda row: (*place_of(row), row.backend, row.mode))
    return [sorted(group, key=width) for group in groups.values()]


def _subjects(rows: Rows, group: list[Row]) -> str:
    """The rows' names without their state's dtype."""
    names = (rows.name(row).replace(f" {row.state_dtype}-state", "") for row in group)
    return listing(names, 4)


def _choice(group: list[Row], budget: float) -> str:
    shorter = []
    for row in group:
        steps, is_all = holds_for(row, budget)
        if is_all:
            found = (
                f"{row.state_dtype} is the narrowest state that holds for all {steps:,} steps that were run"
            )
            break
        shorter.append(f"{row.state_dtype} for {steps:,} steps" if steps else f"{row.state_dtype} for none")
    else:
        found = "no state that was tried holds for all the steps that were run"
    return found + (
        f". Of the others, {listing(shorter).replace(' for ', ' holds for ', 1)}" if shorter else ""
    )


def _state_dtypes(rows: Rows) -> Iterator[str]:
    given = error_budget(rows.report.config.gate)
    budget = USUAL_BUDGET if given is None else given
    by_choice: dict[str, list[Row]] = {}
    for group in _stored(rows):
        by_choice.setdefault(_choice(group, budget), []).append(group[0])
    hint = " (set yours with --error-budget)" if given is None else ""
    for choice, group in by_choice.items():
        yield f"Within an error of {number(budget)}{hint}, in {_subjects(rows, group)}: {choice}."
        hint = ""


def _stochastic_rounding(rows: Rows) -> Iterator[str]:
    """Told once for each cell, on the backend and mode whose other errors are smallest."""

    def late(row: Row) -> str:
        is_long = row.long_rel_error is not None
        error, gain = (row.long_rel_error, row.long_gain) if is_long else (row.rel_error, row.gain)
        return f"{number(error)} (gain {number(gain)})"

    for groups in grouped([group[0] for group in _stored(rows)], place_of).values():
        chosen = min(groups, key=lambda row: row.rel_error or math.inf)
        group = next(group for group in _stored(rows) if group[0] is chosen)
        by_dtype = {str(row.state_dtype): row for row in group if row.status == "ok"}
        pairs = [
            f"of {nearest} from {late(by_dtype[nearest])} to {late(row)}"
            for name, row in by_dtype.items()
            if STATE_DTYPES[name].stochastic and (nearest := STATE_DTYPES[name].format.name) in by_dtype
        ]
        if pairs:
            which = "error" if chosen.long_rel_error is None else "long episode's error"
            yield f"In {_subjects(rows, [chosen])}, stochastic rounding takes the {which} {listing(pairs)}."


def _prefill_and_decode(rows: Rows, linear: list[Row]) -> Iterator[str]:
    if served := [row for row in linear if row.prefill_decode_gap]:
        row = max(served, key=lambda row: row.prefill_decode_gap or 0)
        other = "" if row.served_with == row.backend else f" with {row.served_with}"
        most = "most " if len(served) > 1 else ""
        yield (
            f"Prefill and decode differ {most}in {rows.name(row)}{other}: by "
            f"{number(row.prefill_decode_gap)}. Decode after prefill is off by {number(row.handover_error)}."
        )


def _floor_and_heads(rows: Rows, linear: list[Row]) -> Iterator[str]:
    said = []
    if narrow := [
        row for row in linear if row.output_dtype not in ("float32", "float64") and row.output_floor
    ]:
        best = min(narrow, key=lambda row: (row.rel_error or 0) / (row.output_floor or 1))
        said.append(
            f"Rounding the outputs to 16 bits alone costs {number(best.output_floor)}, and the nearest "
            f"to that floor is {rows.name(best)} with {number(best.rel_error)}."
        )
    if uneven := [
        row
        for row in linear
        if (row.worst_head_error or 0) > max(_WORSE_HEAD * (row.rel_error or 0), FP32_GRADE)
    ]:
        row = max(uneven, key=lambda row: row.worst_head_error or 0)
        said.append(
            f"In {rows.name(row)}, head {row.worst_head} is off by {number(row.worst_head_error)}, against "
            f"{number(row.rel_error)} for all heads."
        )
    if said:
        yield " ".join(said)


def _invitation(rows: Rows, linear: list[Row]) -> Iterator[str]:
    if linear and not rows.report.config.matrix.state_dtypes:
        yield f"To learn how narrow the stored state may be, add --state-dtypes {','.join(STATE_DTYPES)}."
