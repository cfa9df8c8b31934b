"""The report as JSON: the one format that is read back."""

import copy
import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from rnncheck.config.load import complaint, place, read_limited
from rnncheck.errors import InputError
from rnncheck.schema.migration import migrated
from rnncheck.schema.report import SCHEMA_VERSION, Report

_Report = TypeVar("_Report", bound=Report)


def render(report: Report) -> str:
    return json.dumps(report.model_dump(mode="json"), indent=1, allow_nan=False) + "\n"


def load(path: str | Path, model: type[_Report], kind: str = "report") -> _Report:
    data = read_limited(path, kind)
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"the {kind} {path} is cut short or is not JSON ({error}). Save it again with --json."
        ) from error

    version = fields.get("schema_version") if isinstance(fields, dict) else None
    if not isinstance(version, int | float) or not version >= 1:
        raise InputError(f"{path} is not an rnncheck report: it has no valid schema_version.")
    if version > SCHEMA_VERSION:
        raise InputError(
            f"the {kind} {path} has schema version {version}, and this rnncheck reads up to version "
            f"{SCHEMA_VERSION}. Upgrade rnncheck."
        )
    try:
        if "rows" not in fields:
            raise InputError("rows: this field is missing.")
        report = model.model_validate(_upgraded(fields))
        _check_rows(report)
    except ValidationError as error:
        location, problem = complaint(error)
        raise InputError(f"the {kind} {path} is damaged: {place(location)}: {problem}") from error
    except InputError as error:
        raise InputError(f"the {kind} {path} is damaged: {error}") from error
    return report


def _upgraded(fields: dict[str, Any]) -> dict[str, Any]:
    try:
        return migrated(copy.deepcopy(fields))
    except (AttributeError, LookupError, TypeError):
        return fields  # It is damaged, and validation says where.


def _check_rows(report: Report) -> None:
    workloads = {(workload.name, workload.cell) for workload in report.workloads}
    seen = set()
    for n, row in enumerate(report.rows, 1):
        if row.key in seen:
            raise InputError(f"rows[{n}] repeats an earlier row ({' '.join(filter(None, row.key))}).")
        seen.add(row.key)
        if row.place not in workloads:
            raise InputError(f"rows[{n}] is of a workload that is not listed ({row.workload} {row.cell}).")
        for curve in ("curve", "age", "long_curve"):
            if len({len(getattr(row, f"{curve}_{axis}")) for axis in ("steps", "rel_error", "gain")}) > 1:
                raise InputError(f"the curves of rows[{n}] differ in length.")
