"""What the tables of rows share: the columns that name a row, their notes, and figures as text."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from rnncheck.schema.labels import setting
from rnncheck.schema.row import Row
from rnncheck.text import MISSING, Columns, Table, factor, filled, listing, number, sentence
from rnncheck.verdict.accumulation import Course
from rnncheck.verdict.rows import Rows, grouped

Shown = Mapping[str, Callable[[Row], str]]
"""By a column's name, what it shows of a row."""

_INTERVALS = {"weights": "draws of the weights", "inputs": "the inputs only"}


def mark(row: Row) -> str:
    return "*" * row.emulated + "†" * row.upper_bound


def mark_notes(marked: Iterable[Row]) -> list[str]:
    marks = "".join(map(mark, marked))
    notes = ["* emulated: a prediction for an H100, not a measurement."] * ("*" in marks)
    notes += ["† an upper bound."] * ("†" in marks)
    return [" ".join(notes)] if notes else []


def key_columns(rows: Rows, lines: Sequence[Row]) -> dict[str, list[str]]:
    is_sweep = len({row.workload for row in lines}) > 1
    keys = {
        **({"workload": [row.workload for row in lines]} if is_sweep else {}),
        "cell": [row.cell for row in lines],
        "backend": [",".join(alias.backend + mark(alias) for alias in rows.aliases(row)) for row in lines],
        "mode": [row.mode for row in lines],
    }
    if any(row.execution != "eager" for row in lines):
        keys["execution"] = [row.execution for row in lines]
    if any(row.state_dtype for row in lines):
        keys["state"] = [row.state_dtype or MISSING for row in lines]
    return keys


def columns(lines: Sequence[Row], shown: Shown) -> Columns:
    return filled({name: [show(row) for row in lines] for name, show in shown.items()})


def table(title: str, rows: Rows, lines: Sequence[Row], shown: Shown, notes: Iterable[str] = ()) -> Table:
    """A line for each of `lines`, which are distinct computations. Empty columns are left out."""
    marked = [alias for row in lines for alias in rows.aliases(row)]
    return Table(title, key_columns(rows, lines), columns(lines, shown), [*notes, *mark_notes(marked)])


def interval_note(rows: Rows, lines: Iterable[Row]) -> str:
    kinds = [rows.report.workload_of(row).interval_over for row in lines if row.gain_ci is not None]
    covered = listing(_INTERVALS[kind] for kind in kinds if kind in _INTERVALS)
    return f"± is a 95% interval over {covered}." if covered else ""


def copy_notes(rows: Rows, workloads: Collection[str]) -> list[str]:
    """Which rows have no line, since they are another under a second mode's name."""

    def stand_in(row: Row) -> str | None:
        original = rows.originals[row.key]
        if row.workload not in workloads or original.mode == row.mode:
            return None
        has_its_backend = row.backend in [alias.backend for alias in rows.aliases(original)]
        return original.mode if has_its_backend else setting(original)

    return [
        f"Shown once, being the same computation as {name}: {listing(map(setting, copies))}."
        for name, copies in grouped(rows.report.rows, stand_in).items()
    ]


def row_notes(rows: Rows, noted: Iterable[Row]) -> list[str]:
    by_note = defaultdict(list)
    for row in noted:
        for note in row.notes:
            by_note[note].append(row)
    return [f"{rows.unmarked_names(group)}: {sentence(note)}" for note, group in by_note.items()]


def word(value: object) -> str:
    return MISSING if value is None else str(value)


def with_interval(value: float | None, half_width: float | None) -> str:
    return number(value) + ("" if value is None or half_width is None else f"±{number(half_width, 1)}")


def times(ratio: float | None) -> str:
    return MISSING if ratio is None else f"{factor(ratio)}x"


def remark(row: Row) -> str:
    if row.wrong:
        return "wrong"
    return row.status if row.status != "ok" else "chaotic" if row.dynamics == "chaotic" else MISSING


def trend(course: Course, growth: float | None, levels_off_at: int | None) -> str:
    if course == "grows":
        return f"grows {times(growth)}" if growth else "grows"
    return {"levels off": f"level at {levels_off_at}", "flat": "flat", "unknown": "too short"}[course]
