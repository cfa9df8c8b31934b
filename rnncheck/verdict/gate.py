"""The gate's outcome in words."""

from collections import defaultdict

from rnncheck.schema.labels import Labels
from rnncheck.schema.report import Report
from rnncheck.schema.row import Key
from rnncheck.text import count


def describe(report: Report) -> tuple[str, list[str]]:
    """A headline and its details. Every violation has a line of its own; like doubts share one."""
    outcome, gate = report.gate, report.config.gate
    if outcome is None:
        return "NOT JUDGED: `rnncheck gate` judges this report.", []
    labels = Labels(report)
    lines = []
    doubts: dict[str, list[Key]] = defaultdict(list)
    for finding in outcome.findings:
        if finding.key is None:
            lines.append(f"{finding.status}: {finding.message}.")
        elif finding.status == "fail":
            lines.append(f"fail: {labels.row(finding.key)}: {finding.message}.")
        else:
            doubts[finding.message].append(finding.key)
    violations = sum(finding.status == "fail" for finding in outcome.findings)
    lines += [f"inconclusive: {labels.rows(keys)}: {message}." for message, keys in doubts.items()]
    if outcome.differences:
        lines += [f"Changed since the baseline: {difference}" for difference in outcome.differences]
    elif gate.baseline is not None:
        lines.append("The baseline's versions, device and flags are the same as this run's.")

    if outcome.status == "fail":
        headline = f"FAIL: {count(violations, 'violation')}."
    elif outcome.status == "inconclusive":
        headline = "INCONCLUSIVE: no limit was found broken, but not everything could be judged."
    elif outcome.checks:
        headline = f"PASS: {count(outcome.checks, 'check')} held."
    else:
        headline = "NOT GATED: no threshold or baseline was set."
    return headline, lines + outcome.notes
