"""The report on a terminal."""

import io
from collections import Counter
from itertools import pairwise

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from rnncheck.render.details import detail_tables
from rnncheck.render.summary import joint_tables, summary_tables
from rnncheck.schema.report import Report
from rnncheck.text import Statement, Table, printable
from rnncheck.verdict import gate, overview
from rnncheck.verdict.recommend import within_budget
from rnncheck.verdict.rows import Rows
from rnncheck.verdict.rules import verdict

_COLOURS = {"fail": "bold red", "inconclusive": "bold yellow", "pass": "bold green"}
_FEW_ROWS = 6
"""Workloads of no more rows share their tables, as the layers of one model do."""
_WIDEST_NAME = 24
"""Beyond this, a user's name wraps, to leave room for the numbers."""


def plain(report: Report, width: int = 100, details: bool = False) -> str:
    text = io.StringIO()
    show(report, Console(file=text, width=width, color_system=None, force_jupyter=False), details)
    return text.getvalue()


def _each_workload(rows: Rows, console: Console, details: bool) -> None:
    episodes = overview.episodes(rows.report)
    for n, (name, description) in enumerate(overview.workloads(rows.report).items()):
        if n:
            console.print()
        say(console, f"Workload {name}: {description}")
        if episodes[name]:
            say(console, episodes[name])
        for table in summary_tables(rows, name) + (detail_tables(rows, name) if details else []):
            draw(table, console)


def _all_workloads(rows: Rows, console: Console) -> None:
    for name, description in overview.workloads(rows.report).items():
        say(console, f"Workload {name}: {description}")
    if episodes := overview.episodes_of(rows.report.workloads):
        say(console, episodes)
    for table in joint_tables(rows):
        draw(table, console)


def show(report: Report, console: Console, details: bool = False) -> None:
    rows = Rows(report)
    say(console, overview.machine(report, details), "bold")
    sizes = Counter(row.workload for row in rows.distinct(rows.named))
    if len(sizes) > 2 and max(sizes.values()) <= _FEW_ROWS and not details:
        _all_workloads(rows, console)
    else:
        _each_workload(rows, console, details)
    console.print()
    say(console, "Verdict", "bold")
    bullets(console, verdict(report, details))
    console.print()
    _gate(report, console)


def show_gate(report: Report, console: Console) -> None:
    """The gate's outcome alone, and the recommendation if there is an error budget."""
    say(console, overview.machine(report, details=True))
    bullets(console, list(within_budget(Rows(report))))
    _gate(report, console)


def _gate(report: Report, console: Console) -> None:
    headline, lines = gate.describe(report)
    decided = report.gate is not None and (report.gate.checks or report.gate.findings)
    say(console, headline, _COLOURS[report.gate.status] if report.gate and decided else "bold")
    bullets(console, [Statement(line) for line in lines])


def say(console: Console, text: str, style: str = "", first: str = "", rest: str = "") -> None:
    for n, line in enumerate(Text(printable(text)).wrap(console, max(console.width - len(rest), 1))):
        console.print(Text((rest if n else first) + line.plain.rstrip(), style), soft_wrap=True)


def bullets(console: Console, statements: list[Statement]) -> None:
    for statement in statements:
        say(console, statement.text, first="- ", rest="  ")
        for line in statement.code:
            # Left to the terminal to wrap, so that it can be pasted.
            console.print(Text("    " + printable(line), "cyan"), soft_wrap=True)
        if statement.table is not None:
            draw(statement.table, console)
            console.print()


def draw(table: Table, console: Console) -> None:
    columns = {
        name: [printable(cell) for cell in part[name]] for part in (table.keys, table.values) for name in part
    }
    headers = {name: [printable(line) for line in name.split("\n")] for name in columns}
    widths = {name: max(map(cell_len, [*headers[name], *cells])) for name, cells in columns.items()}
    widths = {name: min(width, _WIDEST_NAME) for name, width in widths.items()}
    keys, values = list(table.keys), list(table.values)
    gap, panels = min(
        ((gap, _panels(keys, values, widths, gap, console.width)) for gap in (2, 1)),
        key=lambda layout: len(layout[1]),
    )
    for n, panel in enumerate(panels):
        console.print()
        if title := table.title + (" (continued)" if n else ""):
            say(console, title.strip(), "bold")
        grid = Grid(box=None, padding=(0, 0, 0, gap), pad_edge=False, header_style="dim")
        # A fixed width: on a terminal too narrow for even one column, lines wrap and lose nothing.
        grid.width = sum(widths[name] + gap for name in (*keys, *panel)) - gap
        for name in (*keys, *panel):
            grid.add_column(
                Text("\n".join(headers[name])),
                justify="left" if name in keys else "right",
                max_width=widths[name],
                overflow="fold",
            )
        for cells in zip(*(columns[name] for name in (*keys, *panel)), strict=True):
            grid.add_row(*map(Text, cells))
        console.print(grid, crop=False)
    for note in table.notes:
        say(console, note, "dim")


def _panels(
    keys: list[str], values: list[str], widths: dict[str, int], gap: int, room: int
) -> list[list[str]]:
    """The value columns, in as few even groups as fit beside the keys. No number is ever cut short."""
    room -= sum(widths[name] + gap for name in keys) - gap
    for parts in range(1, len(values)):
        cuts = [len(values) * n // parts for n in range(parts + 1)]
        panels = [values[start:stop] for start, stop in pairwise(cuts)]
        if all(sum(widths[name] + gap for name in panel) <= room for panel in panels):
            return panels
    return [[name] for name in values] or [[]]
