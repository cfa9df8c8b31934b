"""`diff` on a terminal."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from rich.console import Console

from rnncheck.render import tables
from rnncheck.render.terminal import bullets, draw, say
from rnncheck.schema.labels import setting
from rnncheck.schema.report import Report
from rnncheck.schema.row import Row
from rnncheck.text import MISSING, Statement, Table, decimal, listing, number
from rnncheck.verdict import overview
from rnncheck.verdict.changes import Paired, differing, environment_facts, letter

_Figures = Mapping[str, tuple[str, Callable[[float | None], str]]]
"""By a column's name, its field and how that is shown."""

_TABLES: dict[str, _Figures] = {
    "Against float64": {
        "error": ("rel_error", number),
        "bias": ("gain", number),
        "gradient": ("grad_rel_error", number),
    },
    "The long episode": {"error": ("long_rel_error", number), "bias": ("long_gain", number)},
    "The policy": {"KL": ("policy_kl", number), "ratio spread": ("ratio_spread", number)},
    "Time, in ms": {"forward": ("forward_ms", decimal), "train": ("train_ms", decimal)},
}


def _facts(title: str, lines: Mapping[str, Sequence[str | None]]) -> Table:
    columns = zip(*lines.values(), strict=True)
    values = {letter(n): [value or MISSING for value in column] for n, column in enumerate(columns)}
    return Table(title, {"": list(lines)}, values)


def _workload_lines(paired: Paired) -> dict[str, Sequence[str | None]]:
    """A difference that every workload and cell has is given once."""
    workloads = paired.workloads()
    places = defaultdict(list)
    lines: dict[str, Sequence[str | None]] = {}
    for place, facts in workloads.items():
        if None in facts:
            lines[place] = [None if each is None else "audited" for each in facts]
        for name, values in differing(facts).items():
            places[name, tuple(values)].append(place)
    for (name, shared), where in places.items():
        lines[name if len(where) == len(workloads) else f"{name} ({listing(where, 3)})"] = shared
    return lines


def _cell(row: Row | None, field: str, show: Callable[[float | None], str]) -> str:
    if row is None:
        return MISSING
    if row.wrong or row.status != "ok":
        return tables.remark(row)
    value = getattr(row, field)
    return MISSING if value is None else show(value) + tables.mark(row)


def _figures(title: str, figures: _Figures, paired: Paired) -> Table:
    def has_any(line: list[Row | None]) -> bool:
        return any(getattr(row, field, None) is not None for row in line for field, _ in figures.values())

    lines = {key: line for key, line in paired.rows().items() if has_any(line)}
    keys = {
        "": [paired.place(key.workload, key.cell) for key in lines],
        "setting": [setting(key) for key in lines],
    }
    values = {
        f"{name}\n{letter(n)}": [_cell(line[n], field, show) for line in lines.values()]
        for name, (field, show) in figures.items()
        if any(getattr(row, field, None) is not None for line in lines.values() for row in line)
        for n in range(len(paired.reports))
    }
    shown = [row for line in lines.values() for row in line if has_any([row]) and row]
    return Table(title, keys, values, tables.mark_notes(shown))


def show(files: Sequence[str], reports: Sequence[Report], console: Console) -> None:
    for n, (file, report) in enumerate(zip(files, reports, strict=True)):
        whole = "" if report.complete else ", incomplete"
        say(
            console,
            f"{file} ({report.created}{whole}): {overview.machine(report)}",
            "",
            f"{letter(n)}: ",
            "   ",
        )
    paired = Paired(reports)
    environments = differing([environment_facts(report) for report in reports])
    for subject, lines in (("environments", environments), ("workloads", _workload_lines(paired))):
        if lines:
            draw(_facts(f"The {subject} differ", lines), console)
        else:
            console.print()
            say(console, f"The {subject} are the same.")
    for title, figures in _TABLES.items():
        if (table := _figures(title, figures, paired)).values:
            draw(table, console)
    console.print()
    say(console, "What changed", "bold")
    is_shared = any(sum(row is not None for row in line) > 1 for line in paired.rows().values())
    nothing = "No row that the reports share changed clearly." if is_shared else "The reports share no row."
    bullets(console, [Statement(text) for text in paired.changes() or [nothing]])
