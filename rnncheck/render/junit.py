"""The gate's outcome as JUnit XML: a test case for each row, and one for the report as a whole."""

from xml.etree import ElementTree as xml

from rnncheck.gate.judge import judged, load_baseline
from rnncheck.metrics import METRICS
from rnncheck.render.overview import gate_outcome
from rnncheck.schema.labels import setting
from rnncheck.schema.report import Finding, Report
from rnncheck.schema.row import Row
from rnncheck.text import grouped, number, printable


def _case(
    suite: xml.Element, group: str, name: str, findings: list[Finding], output: list[str]
) -> xml.Element:
    case = xml.SubElement(suite, "testcase", classname=printable(group), name=printable(name))
    if findings:
        # Inconclusive is an error, not a skip: CI systems show skips as green.
        failed = any(finding.status == "fail" for finding in findings)
        messages = [printable(finding.message) for finding in findings]
        tag, kind = ("failure", "violation") if failed else ("error", "inconclusive")
        xml.SubElement(case, tag, message=messages[0], type=kind).text = "\n".join(messages)
    if output:
        xml.SubElement(case, "system-out").text = "\n".join(map(printable, output))
    return case


def _figures(row: Row | None) -> list[str]:
    """The headline figures, and any other that a limit can hold."""
    figures = (metric.figures(row) for metric in METRICS.values() if metric.headline or metric.limit)
    return [
        f"{name} {number(value, 3)}" for each in figures for name, value in each.items() if value is not None
    ]


def render(report: Report) -> str:
    if report.gate is None:
        report = judged(report, load_baseline(report.config.gate))
    assert report.gate is not None
    by_row = grouped(report.gate.findings, lambda finding: finding.key)
    of_no_row = [finding for finding in report.gate.findings if finding.key is None]

    suite = xml.Element("testsuite", name="rnncheck", timestamp=printable(report.created))
    rows = {row.key: row for row in report.rows}
    for key in dict.fromkeys([*rows, *by_row]):
        row, findings = rows.get(key), by_row.get(key, [])
        name = setting(key) + (" (emulated)" if row and row.emulated else "")
        case = _case(suite, f"rnncheck.{key.workload}.{key.cell}", name, findings, _figures(row))
        if row and row.status != "ok" and not findings:
            case.insert(0, xml.Element("skipped", message=printable(f"{row.status}: {row.reason}")))
    headline, details = gate_outcome(report)
    verdict = [line for conclusion in report.verdict for line in (conclusion.text, *(conclusion.code or ()))]
    _case(suite, "rnncheck", "report", of_no_row, [headline, *details, *verdict])

    counts = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
    totals = {name: str(len(suite.findall(path))) for name, path in counts.items()}
    totals["time"] = f"{report.duration_s or 0:.3f}"
    suite.attrib.update(totals)
    del totals["skipped"]  # JUnit's schema has no such attribute on the root.
    root = xml.Element("testsuites", totals, name="rnncheck")
    root.append(suite)
    xml.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{xml.tostring(root, encoding="unicode")}\n'
