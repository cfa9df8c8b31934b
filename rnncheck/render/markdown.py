"""The report as GitHub-flavoured Markdown, for a job summary."""

import re

from rnncheck.render import overview
from rnncheck.render.tables import detail_tables, summary_tables
from rnncheck.schema.report import Report
from rnncheck.text import Table, printable
from rnncheck.verdict.rows import Rows

# Markup, and then what GitHub would turn into a link or an emoji.
_INLINE = re.compile(r"[\\`*\[\]<>|&~$@#]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.")
_BLOCK_START = re.compile(r"^(\d*)([-+=.)])(?!\d)")


def _escape(text: str) -> str:
    return _BLOCK_START.sub(r"\1\\\2", _INLINE.sub(r"\\\g<0>", printable(text).strip()))


def _table(table: Table) -> list[str]:
    rule = [":--"] * len(table.keys) + ["--:"] * len(table.values)
    rows = [[_escape(cell) if cell != "-" else cell for cell in row] for row in (table.headers, *table.cells)]
    lines = [f"| {' | '.join(row)} |" for row in (rows[0], rule, *rows[1:])]
    return [*lines, "", *(line for note in table.notes for line in (_escape(note), ""))]


def render(report: Report) -> str:
    headline, details = overview.gate_outcome(report)
    lines = [f"## rnncheck: {_escape(headline)}", "", _escape(overview.machine(report, details=True)), ""]
    if details:
        lines += [*(f"- {_escape(detail)}" for detail in details), ""]

    lines += ["### Verdict", ""]
    for conclusion in report.verdict:
        lines.append(f"- {_escape(conclusion.text)}")
        if conclusion.code:
            # An indented block: unlike a fence, nothing in it can end it.
            lines += ["", *(" " * 6 + printable(line) for line in conclusion.code), ""]
    lines.append("")

    rows = Rows(report)
    for name, description in overview.workloads(report).items():
        episodes = overview.episodes(report, [name])
        lines += [f"### Workload {_escape(name)}", "", _escape(f"{description}. {episodes}"), ""]
        for table in summary_tables(rows, name):
            lines += [f"#### {_escape(table.title)}", "", *_table(table)]
        for table in detail_tables(rows, name):
            lines += [f"<details><summary>{table.title}</summary>", "", *_table(table), "</details>", ""]
    return "\n".join(lines)
