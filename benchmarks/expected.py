"""Each row's excess over a plain implementation with its cause, and what the expected errors cost.

python benchmarks/expected.py                      # the default audit, init's config and the linear cells
python benchmarks/expected.py default mamba2 --keep reports
"""

import argparse
import time
from importlib.resources import files
from pathlib import Path
from typing import Any
from unittest import mock

import rnncheck
from rnncheck import catalog
from rnncheck.audit import measure
from rnncheck.metrics import DEFAULT_MAX_EXCESS

LINEAR = ("mamba2", "gla", "gated-delta", "kda", "mamba1", "rwkv7", "min-gru")


def torch_backends(cell: str) -> list[str]:
    return [name for name in catalog.CELLS[cell].backends if not name.startswith("fla-")]


AUDITS: dict[str, dict[str, Any]] = {
    "default": {},
    "init": {"config": str(files("rnncheck.config") / "starter.toml")},
    **{cell: {"cells": cell, "backends": torch_backends(cell), "timing": False} for cell in LINEAR},
}


def audit(options: dict[str, Any]) -> tuple[rnncheck.Report, float]:
    """The report, and the seconds that went to expected errors and not to rows that ran ahead for them."""
    seconds, add_expected = 0.0, measure._with_expected

    def timed(measured: Any, expectations: Any, stand_in: Any) -> Any:
        nonlocal seconds

        def untimed(plain: Any) -> Any:
            nonlocal seconds
            seconds += time.perf_counter()
            row = stand_in(plain)
            seconds -= time.perf_counter()
            return row

        seconds -= time.perf_counter()
        row = add_expected(measured, expectations, untimed)
        seconds += time.perf_counter()
        return row

    with mock.patch.object(measure, "_with_expected", timed):
        return rnncheck.compare(**options), seconds


def show(report: rnncheck.Report) -> None:
    for row in report.rows:
        if row.same_as or row.status == "unsupported":
            continue
        name = f"{row.cell} {row.backend} {row.mode}" + " (emulated)" * row.emulated
        if row.excess is None:
            print(f"  {name:40} {row.status}: {row.reason or row.reasons.get('excess')}")
            continue
        mark = "OVER" if row.excess > DEFAULT_MAX_EXCESS else ""
        why = row.wrong or row.excess_cause or ""
        figures = f"{row.rel_error:.1e} / {row.expected_error:.1e} {row.excess:8.1f} {mark:4}"
        print(f"  {name:40} {figures} {row.excess_figure:20} {why}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("audits", nargs="*", help=f"any of {', '.join(AUDITS)}")
    parser.add_argument("--keep", type=Path, help="a folder for the reports")
    options = parser.parse_args()
    for name in options.audits or AUDITS:
        report, seconds = audit(AUDITS[name])
        assert report.gate is not None and report.duration_s is not None
        share = seconds / (report.duration_s - seconds)
        print(
            f"{name} on {report.environment.gpu or 'the CPU'}: exit code {report.gate.exit_code}, "
            f"{report.duration_s:.1f} s, to which the expected errors add {share:.1%}"
        )
        show(report)
        if options.keep:
            options.keep.mkdir(parents=True, exist_ok=True)
            report.save(options.keep / f"{name}.json")


if __name__ == "__main__":
    main()
