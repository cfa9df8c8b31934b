"""Whether the error builds up as an episode gets older."""

from collections.abc import Iterator
from typing import Literal

from rnncheck.metrics import FP32_GRADE
from rnncheck.schema.figures import Trend
from rnncheck.schema.row import Row
from rnncheck.text import Statement, count, factor, listing, number, span
from rnncheck.verdict.rows import Rows, grouped

Course = Literal["grows", "levels off", "flat", "unknown"]


def _course(trend: Trend | None, levels_off_at: int | None) -> Course:
    if trend is None:
        return "unknown"
    return "grows" if trend == "growing" else "levels off" if levels_off_at else "flat"


def course(row: Row) -> Course:
    return _course(row.trend, row.levels_off_at)


def long_course(row: Row) -> Course:
    return _course(row.long_trend, row.long_levels_off_at)


def _levels_off(steps: list[int | None]) -> str:
    return f"rises and then levels off at about step {span(steps, str)}"


def _joined(clauses: list[str]) -> str:
    return ", and ".join(filter(None, [", ".join(clauses[:-1]), clauses[-1]]))


def _everywhere_else(rows: Rows, courses: dict[Course, list[Row]], name: Course) -> str:
    """Where the last of the courses is seen, which need not be spelt out if it is all that is left."""
    if courses.keys() == {name}:
        return "" if len(courses[name]) == 1 else " in every row"
    return f" in {rows.names(courses[name], 2)}" if "unknown" in courses else " elsewhere"


def _in_the_rollout(rows: Rows) -> Iterator[Statement]:
    measured = [row for row in rows.stable if row.rel_error is not None]
    courses = grouped(measured, course)
    clauses, more = [], ""
    if growing := courses.get("grows"):
        growing.sort(key=lambda row: row.rel_error or 0, reverse=True)
        most = max(row.growth or 0 for row in growing)
        by = f", by up to {factor(most)} times as the age goes up fourfold" if most else ""
        clauses.append(f"grows in {rows.names(growing, 2)}{by}")
        if (growing[0].rel_error or 0) <= FP32_GRADE:
            more += " That growth stays within fp32's accuracy."
        if any(row.long_rel_error is None and not rows.report.workload_of(row).inputs for row in growing):
            more += " Audit episodes as long as yours."
    if levelling := courses.get("levels off"):
        where = rows.names(rows.distinct(levelling), 2)
        clauses.append(f"{_levels_off([row.levels_off_at for row in levelling])} in {where}")
    if "flat" in courses:
        clauses.append("is flat" + _everywhere_else(rows, courses, "flat"))
    if unknown := courses.get("unknown"):
        where = f" in {rows.names(unknown, 2)}" if clauses else ""
        more += f" The episodes are too short to know whether the error grows{where}."
    if any(row.trend and not row.age_steps and rows.report.workload_of(row).resets for row in measured):
        more += " This report has no curves by age, so resets may hide growth: run the audit again."
    text = f"Within the workload's episodes the error {_joined(clauses)}." if clauses else ""
    if text or more:
        yield Statement((text + more).strip())


def _long_growth(rows: Rows, row: Row) -> str:
    times = f"{factor(row.long_growth)} times, " if row.long_growth else ""
    return f"{times}to {number(row.long_rel_error)}, in {rows.name(row)}"


def _in_the_long_episode(rows: Rows) -> Iterator[Statement]:
    measured = [row for row in rows.sound if rows.long_episode_counts(row)]
    courses = grouped(measured, long_course)
    clauses, text = [], ""
    if growing := courses.get("grows"):
        largest = max(growing, key=lambda row: row.long_rel_error or 0)
        beyond_fp32 = [row for row in growing if (row.long_rel_error or 0) > FP32_GRADE]
        steepest = max(beyond_fp32, key=lambda row: row.long_growth or 0, default=largest)
        examples = [_long_growth(rows, row) for row in (largest, steepest)]
        lines, among = len(rows.distinct(growing)), len(rows.distinct(measured))
        share = f" in {lines} of {among} rows:" if lines > len(set(examples)) else ""
        text = f"Over the long episode the error grows{share} {listing(examples)}."
        text += "" if beyond_fp32 else " That is still fp32's accuracy."
    if levelling := courses.get("levels off"):
        distinct = rows.distinct(levelling)  # The table says which they are.
        where = rows.names(distinct) if len(distinct) <= 2 else count(len(distinct), "row")
        clauses.append(f"{_levels_off([row.long_levels_off_at for row in levelling])} in {where}")
    if "flat" in courses:
        clauses.append("is flat" + _everywhere_else(rows, courses, "flat"))
    if clauses:
        text += f" {'It' if text else 'Over the long episode the error'} {_joined(clauses)}."
    if "unknown" in courses:
        text += " The long episode is too short to know whether the error grows: raise --steps."
    if text:
        yield Statement(text.strip())


def with_age(rows: Rows) -> Iterator[Statement]:
    def is_flat_throughout(row: Row) -> bool:
        return rows.long_episode_counts(row) and course(row) == long_course(row) == "flat"

    if rows.stable and rows.stable == rows.sound and all(map(is_flat_throughout, rows.stable)):
        yield Statement("The error is flat, within the workload's episodes and over the long episode too.")
    else:
        yield from _in_the_rollout(rows)
        yield from _in_the_long_episode(rows)
