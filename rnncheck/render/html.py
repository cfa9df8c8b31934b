"""The report as one page that needs no other file, script or network."""

import base64
from collections.abc import Callable, Mapping

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from rnncheck.render import plots
from rnncheck.render.details import detail_tables
from rnncheck.render.summary import summary_tables
from rnncheck.schema.report import Report
from rnncheck.text import printable
from rnncheck.verdict import gate, overview
from rnncheck.verdict.rows import Rows
from rnncheck.verdict.rules import verdict

_Plots = Mapping[str, Callable[[Rows, str, str], bytes | None]]
_LEADING_PLOTS: _Plots = {
    "Error against age, in the long episode": plots.long_episode,
    "Error against age, in the workload's episodes": plots.error_against_age,
    "Error against t, since this report has no curves by age": plots.error_against_t,
}
_OTHER_PLOTS: _Plots = {
    "The policy: the PPO ratio before any update": plots.policy_ratio,
    "Bias, with 95% intervals where there are any": plots.gain_with_intervals,
    "Error against speed, for measured rows": plots.error_against_speed,
}


def _drawn(titled: _Plots, rows: Rows, workload: str) -> list[tuple[str, str]]:
    images = ((title, plot(rows, workload, "svg")) for title, plot in titled.items())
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
    headline, details = gate.describe(report)
    rows, episodes = Rows(report), overview.episodes(report)
    environment = report.environment
    facts = environment.model_dump(exclude={"flags", "variables"}, exclude_none=True)
    decided = report.gate is not None and (report.gate.checks or report.gate.findings)
    return templates.get_template("page.html.j2").render(
        headline=headline,
        status=report.gate.status if report.gate and decided else "none",
        details=details,
        machine=overview.machine(report, details=True),
        created=report.created,
        verdict=verdict(report, details=True),
        workloads=[
            {
                "name": name,
                "description": description,
                "episodes": episodes[name],
                "leading_plots": _drawn(_LEADING_PLOTS, rows, name),
                "summary": summary_tables(rows, name),
                "other_plots": _drawn(_OTHER_PLOTS, rows, name),
                "details": detail_tables(rows, name),
            }
            for name, description in overview.workloads(report).items()
        ],
        facts=facts | environment.flags | environment.variables,
    )
