"""The rows as CSV, one column per field or per entry of a map."""

import csv
import io
import json

import pandas as pd

from rnncheck.schema.report import Report
from rnncheck.schema.row import Row, flat_columns
from rnncheck.text import printable


def frame_of(report: Report) -> pd.DataFrame:
    frame = pd.DataFrame([row.flat() for row in report.rows], columns=flat_columns(report.rows))
    # A column of nothing but None would otherwise not be numeric.
    floats = [name for name, field in Row.model_fields.items() if field.annotation == float | None]
    return frame.astype(dict.fromkeys(floats, "float64"))


def _cell(value: object) -> object:
    if isinstance(value, list):
        return json.dumps(value)
    if isinstance(value, str):
        text = printable(value)
        # A spreadsheet runs text that starts like a formula, unless an apostrophe comes first.
        return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text
    return value


def render(report: Report) -> str:
    text = io.StringIO()
    # All text is quoted, so a spreadsheet that splits at semicolons finds no formula inside a name either.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    columns = [*flat_columns(report.rows), "complete"]
    lines = [row.flat() | {"complete": report.complete} for row in report.rows]
    writer.writerow(columns)
    writer.writerows([_cell(line.get(name)) for name in columns] for line in lines)
    return text.getvalue()
