"""`explain` on a terminal."""

from dataclasses import replace

from rich.console import Console

from rnncheck.render.terminal import bullets, draw, say
from rnncheck.schema.explanation import Explanation, Score
from rnncheck.schema.labels import Labels
from rnncheck.schema.report import Report
from rnncheck.schema.row import Row
from rnncheck.text import MISSING, Statement, Table, number
from rnncheck.verdict import overview
from rnncheck.verdict.explanation import sentences, share


def _table(title: str, explanation: Explanation, total: Score) -> Table:
    row = explanation.row
    lines = {"emulated, all sources": total}
    if not row.emulated and row.rel_error is not None and row.gain is not None:
        lines = {"measured": Score(row.rel_error, row.gain, row.grad_rel_error), **lines}
    wholes = len(lines)
    lines |= {f"- {name}" if name[0] != " " else name: s for name, s in explanation.left.items()}
    scores = list(lines.values())
    values = {
        "relative\nerror": [number(s.rel_error, 3) for s in scores],
        "left": [MISSING] * wholes + [share(s.rel_error, total.rel_error) for s in scores[wholes:]],
        "gain": [number(s.gain) for s in scores],
    }
    if total.grad_rel_error is not None:
        values["gradient\nerror"] = [number(s.grad_rel_error) for s in scores]
    return Table(title, {"": list(lines)}, values)


def _nameless(explanation: Explanation) -> Explanation:
    """Rows of one cell that are equal once their names are gone are told once."""
    row: Row = explanation.row.model_copy(
        update=dict.fromkeys(("backend", "mode", "ran", "same_as", "upper_bound", "note", "mismatch"))
    )
    return replace(explanation, row=row)


def show(report: Report, explanations: list[Explanation], console: Console) -> None:
    say(console, overview.machine(report), "bold")
    for name, description in overview.workloads(report).items():
        say(console, f"Workload {name}: {description}")
    say(
        console,
        "Errors do not add, so each line after a - shows what removing one source would leave.",
        "dim",
    )
    labels, pending = Labels(report), explanations
    while pending:
        first = pending[0]
        title = ", ".join(labels.row(e.row.key) for e in pending if _nameless(e) == _nameless(first))
        pending = [e for e in pending if _nameless(e) != _nameless(first)]
        if first.total is None:
            console.print()
            say(console, title, "bold")
        else:
            draw(_table(title, first, first.total), console)
        bullets(console, [Statement(sentence) for sentence in sentences(first)])
