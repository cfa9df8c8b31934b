"""Rewrite the generated parts of reference.md from the metric table and the schema's docstrings.

python docs/generate.py
"""

import ast
import inspect
import re
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path

from pydantic import BaseModel

from rnncheck.metrics import METRICS, Metric
from rnncheck.schema.figures import ProductReading
from rnncheck.schema.report import Conclusion, Environment, Finding, GateResult, Report, Workload
from rnncheck.schema.row import Row

PAGE = Path(__file__).with_name("reference.md")
RECORDS: dict[str, type[BaseModel]] = {
    "Top level": Report,
    "`environment`": Environment,
    "`workloads`": Workload,
    "`rows`": Row,
    "`rows.products`": ProductReading,
    "`verdict`": Conclusion,
    "`gate`": GateResult,
    "`gate.findings`": Finding,
}


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    first, *rest = (f"| {' | '.join(cells)} |" for cells in (header, *rows))
    return "\n".join([first, "|---" * len(header) + "|", *rest])


def metric_row(metric: Metric) -> list[str]:
    limit = f"`{metric.limit}`" if metric.limit else ""
    return [f"`{metric.field}`", metric.meaning, limit]


def metric_section() -> str:
    metrics = METRICS.values()
    not_held = ", ".join(f"`{each.field}`" for each in metrics if not each.baseline)
    short = ", ".join(f"`{each.field}`" for each in metrics if each.measured_on == "short calls")
    paragraphs = (
        table(("Field", "Meaning", "Limit"), map(metric_row, metrics)),
        f"A baseline holds all of these but {not_held}.",
        f"On a [chaotic](method.md#chaos) workload, only these errors are judged: {short}.",
    )
    return "\n\n".join(paragraphs)


def docstrings(record: type[BaseModel]) -> dict[str, str]:
    """By field, the string that follows it in the source of the record or of a base class."""
    found = {}
    for base in record.__mro__:
        if base.__module__.startswith("rnncheck."):
            for field, after in pairwise(ast.parse(inspect.getsource(base)).body[0].body):
                if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                    found[field.target.id] = re.sub(
                        r"\bNone\b", "`null`", " ".join(after.value.value.split())
                    )
    return found


def field_section(heading: str, record: type[BaseModel]) -> str:
    """A list of the documented fields, and then the names of those that nothing mentions."""
    metrics = {metric.field.removesuffix(".*") for metric in METRICS.values()} if record is Row else set()
    names = [name for name in record.model_fields if name not in metrics]
    meanings = docstrings(record)
    described = "\n".join(f"- `{name}`: {meanings[name]}" for name in names if name in meanings)
    others = ["the [metrics](#metrics)"] if metrics else []
    others += [f"`{name}`" for name in names if f"`{name}`" not in described]
    return f"### {heading}\n\n{described}" + (f"\n\nIt also has {', '.join(others)}." if others else "")


def refreshed(page: str) -> str:
    """The page with today's text between each pair of markers."""
    parts = {
        "metrics": metric_section(),
        "fields": "\n\n".join(field_section(*item) for item in RECORDS.items()),
    }
    for name, text in parts.items():
        start, end = f"<!-- generated: {name} -->", "<!-- end -->"
        before, rest = page.split(start)
        page = f"{before}{start}\n\n{text}\n\n{rest[rest.index(end) :]}"
    return page


if __name__ == "__main__":
    PAGE.write_text(refreshed(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
