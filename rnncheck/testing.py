"""The gate as an assertion, for a test suite."""

from typing import Any

from rnncheck.api import compare
from rnncheck.config.load import build_config
from rnncheck.config.model import LIMIT_NAMES
from rnncheck.metrics import DEFAULT_MAX_EXCESS
from rnncheck.render.overview import gate_outcome
from rnncheck.report import Report
from rnncheck.text import printable

__all__ = ["assert_no_drift"]


def assert_no_drift(weights: Any = None, inputs: Any = None, **options: Any) -> Report:
    """Run `rnncheck.compare`, and raise `AssertionError` unless its gate passes. Returns the report.

    An inconclusive gate raises too. With no limit and no baseline, each row's errors are held to those of a
    plain, right implementation, by the default `max_excess`. Rows are timed only if a speed is gated or
    `timing=True` is passed.
    """
    __tracebackhide__ = True
    names = (*LIMIT_NAMES, "thresholds", "baseline", "no_baseline", "max_slowdown")
    gate = build_config(
        options.get("config"), **{name: options[name] for name in names if name in options}
    ).gate
    if not gate.thresholds and gate.baseline is None:
        options["max_excess"] = DEFAULT_MAX_EXCESS
    if not gate.judges_speed:
        options.setdefault("timing", False)

    report = compare(weights=weights, inputs=inputs, **options)
    if report.gate is None or report.gate.status != "pass":
        headline, lines = gate_outcome(report)
        kinds = ("excess", "explained_excess", "not_finite")
        causes = [each.text for each in report.verdict if each.kind in kinds]
        raise AssertionError("\n  ".join(map(printable, [headline, *lines, *causes])))
    return report
