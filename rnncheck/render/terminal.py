"""The report on a terminal."""

import io
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from rnncheck.render import overview
from rnncheck.render.tables import detail_tables, summary_tables
from rnncheck.schema.report import Conclusion, Report
from rnncheck.text import Table, printable
from rnncheck.verdict.recommend import error_budget
from rnncheck.verdict.rows import Rows

_COLOURS = {"fail": "bold red", "inconclusive": "bold yellow", "pass": "bold green", "none": "bold"}
_FEW_ROWS = 6
"""The most rows with which workloads share their tables, as the layers of one model do."""
_WIDEST_NAME = 24
"""The width beyond which a user's name wraps, to leave room for the numbers."""


def plain(report: Report, width: int = 100, details: bool = False) -> str:
    text = io.StringIO()
    show(report, Console(file=text, width=width, color_system=None, force_jupyter=False), details)
    return text.getvalue()


def show(report: Report, console: Console, details: bool = False) -> None:
    """The tables first, so that the verdict is what stays on the screen."""
    rows, workloads = Rows(report), overview.workloads(report)
    sizes = Counter(row.workload for row in rows.distinct(rows.named))
    are_joined = len(sizes) > 2 and max(sizes.values()) <= _FEW_ROWS and not details
    say(console, overview.machine(report, details), "bold")
    for names in [list(workloads)] if are_joined else [[name] for name in workloads]:
        for name in names:
            say(console, f"Workload {name}: {workloads[name]}")
        if episodes := overview.episodes(report, names):
            say(console, episodes)
        for table in summary_tables(rows, *names) + (detail_tables(rows, names[0]) if details else []):
            draw(table, console)
        console.print()
    say(console, "Verdict", "bold")
    _conclusions(console, report.verdict)
    console.print()
    _gate(report, console)


def show_gate(report: Report, console: Console) -> None:
    """The gate's outcome alone, and the advice if there is an error budget."""
    say(console, overview.machine(report, details=True))
    if error_budget(report.config.gate) is not None:
        advice = ("recommendation", "no_recommendation", "alternative")
        _conclusions(console, (conclusion for conclusion in report.verdict if conclusion.kind in advice))
    _gate(report, console)


def _conclusions(console: Console, conclusions: Iterable[Conclusion]) -> None:
    for conclusion in conclusions:
        say(console, conclusion.text, "bold" * (conclusion.kind == "recommendation"), "- ", "  ")
        for line in conclusion.code or ():
            # Left to the terminal to wrap, so that it can be pasted.
            console.print(Text("    " + printable(line), "cyan"), soft_wrap=True)


def _gate(report: Report, console: Console) -> None:
    headline, lines = overview.gate_outcome(report)
    say(console, headline, _COLOURS[overview.gate_status(report)])
    bullets(console, lines)


def say(console: Console, text: str, style: str = "", first: str = "", rest: str = "") -> None:
    """Print text, wrapped. `first` begins its first line, and `rest` each of the others."""
    for n, line in enumerate(Text(printable(text)).wrap(console, max(console.width - len(rest), 1))):
        console.print(Text((rest if n else first) + line.plain.rstrip(), style), soft_wrap=True)


def heading(console: Console, title: str) -> None:
    console.print()
    say(console, title, "bold")


def bullets(console: Console, lines: Iterable[str]) -> None:
    for line in lines:
        say(console, line, first="- ", rest="  ")


def draw(table: Table, console: Console, widest: int = _WIDEST_NAME) -> None:
    """Print a table, in several panels if it is too wide for one. A cell wraps beyond `widest`."""
    columns = {name: list(map(printable, cells)) for name, cells in {**table.keys, **table.values}.items()}
    headers = {name: [printable(line) for line in name.split("\n")] for name in columns}
    widths = {name: max(map(cell_len, [*headers[name], *cells])) for name, cells in columns.items()}
    widths = {name: min(width, widest) for name, width in widths.items()}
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
