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
    "kernels": {"backends": "cudnn,triton"},  # On a GPU, none of these rows is a plain implementation.
    "init": {"config": str(files("rnncheck.config") / "starter.toml")},
    **{cell: {"cells": cell, "backends": torch_backends(cell), "timing": False} for cell in LINEAR},
}


def audit(options: dict[str, Any]) -> tuple[rnncheck.Report, float, int]:
    """The report, the seconds that its expected errors took, and how many plain implementations they ran.

    A row that is itself a plain implementation runs for its own sake, so its time is not counted.
    """
    seconds, plain_runs, add_expected = 0.0, 0, measure._with_expected

    def timed(measured: Any, expectations: Any, stand_in: Any) -> Any:
        nonlocal seconds

        def counted(plain: Any) -> Any:
            nonlocal seconds, plain_runs
            seconds += time.perf_counter()
            row = stand_in(plain)
            seconds -= time.perf_counter()
            plain_runs += row is None
            return row

        seconds -= time.perf_counter()
        row = add_expected(measured, expectations, counted)
        seconds += time.perf_counter()
        return row

    with mock.patch.object(measure, "_with_expected", timed):
        return rnncheck.compare(**options), seconds, plain_runs


def seconds_with_and_without(options: dict[str, Any]) -> tuple[float | None, float | None]:
    """The durations of two more audits, the second with no expected errors. Both find everything loaded."""
    whole = rnncheck.compare(**options).duration_s
    with mock.patch.object(measure, "_with_expected", lambda measured, *_: measured.row):
        return whole, rnncheck.compare(**options).duration_s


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
    parser.add_argument("--beside", action="store_true", help="also time it with no expected errors")
    options = parser.parse_args()
    for name in options.audits or AUDITS:
        report, seconds, plain_runs = audit(AUDITS[name])
        assert report.gate is not None and report.duration_s is not None
        print(
            f"{name} on {report.environment.gpu or 'the CPU'}: exit code {report.gate.exit_code} after "
            f"{report.duration_s:.1f} s. The expected errors took {seconds:.2f} s, which adds "
            f"{seconds / (report.duration_s - seconds):.1%}, and {plain_runs} runs that were no row's."
        )
        if options.beside:
            whole, without = seconds_with_and_without(AUDITS[name])
            print(f"  Again, {whole:.1f} s. With no expected errors, {without:.1f} s.")
        show(report)
        if options.keep:
            options.keep.mkdir(parents=True, exist_ok=True)
            report.save(options.keep / f"{name}.json")


if __name__ == "__main__":
    main()
