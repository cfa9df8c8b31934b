"""The report as one page that needs no other file, script or network."""

import base64
from collections.abc import Iterable

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from rnncheck.render import overview, plots
from rnncheck.render.tables import detail_tables, summary_tables
from rnncheck.schema.report import Report
from rnncheck.text import printable
from rnncheck.verdict.rows import Rows


def _drawn(wanted: Iterable[plots.Plot], rows: Rows, workload: str) -> list[tuple[str, str]]:
    images = ((plot.title, plot(rows, workload, "svg")) for plot in wanted)
    return [(title, base64.b64encode(image).decode()) for title, image in images if image]


def render(report: Report) -> str:
    templates = Environment(
        loader=PackageLoader("rnncheck", "render"),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(value),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    headline, details = overview.gate_outcome(report)
    rows, environment = Rows(report), report.environment
    facts = environment.model_dump(exclude={"flags", "variables", "unrecorded"}, exclude_none=True)
    return templates.get_template("page.html.j2").render(
        title="A language model's stored states" if rows.of_a_language_model else None,
        headline=headline,
        status=overview.gate_status(report),
        details=details,
        machine=overview.machine(report, details=True),
        created=report.created,
        verdict=report.verdict,
        workloads=[
            {
                "name": name,
                "description": description,
                "episodes": overview.episodes(report, [name]),
                "leading_plots": _drawn(plots.LEADING, rows, name),
                "summary": summary_tables(rows, name),
                "other_plots": _drawn(plots.OTHERS, rows, name),
                "details": detail_tables(rows, name),
            }
            for name, description in overview.workloads(report).items()
        ],
        facts=facts | environment.flags | environment.variables,
    )
