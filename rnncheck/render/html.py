"""The report as one page that needs no other file, script or network."""

import base64

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from rnncheck.render import overview, plots, tables
from rnncheck.schema.report import Report
from rnncheck.text import printable
from rnncheck.verdict.rows import Rows


def _as_svg(plot: plots.Plot, rows: Rows, workload: str) -> str:
    """The plot in base64, for a data URL. Empty if it has nothing to show."""
    return base64.b64encode(plot(rows, workload, "svg") or b"").decode()


def render(report: Report) -> str:
    templates = Environment(
        loader=PackageLoader("rnncheck", "render"),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(value),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["as_svg"] = _as_svg
    rows, environment = Rows(report), report.environment
    facts = environment.model_dump(exclude={"flags", "variables", "unrecorded"}, exclude_none=True)
    facts |= environment.flags | environment.variables
    page = templates.get_template("page.html.j2")
    return page.render(report=report, rows=rows, facts=facts, overview=overview, tables=tables, plots=plots)
