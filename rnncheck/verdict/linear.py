from rnncheck.schema.report import Report
from rnncheck.verdict.serving import holds_for  # noqa: F401


def sentences(report: Report) -> list[str]:
    return [conclusion.text for conclusion in report.verdict]
