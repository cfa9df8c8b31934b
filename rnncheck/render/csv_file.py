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


_FIRST_COLUMNS = """
workload cell backend mode execution projection status reason emulated ran note rel_error rel_error_ci
gain gain_ci mean_error mean_error_ci worst_row_error final_h_error final_c_error grad_rel_error
worst_grad grad_hh_error repeat_noise grad_repeat_noise curve_steps curve_rel_error curve_gain trend
growth dynamics wrong step_rel_error shrink_ih shrink_ih_ci shrink_hh shrink_hh_ci rounding_ih
rounding_hh bits_ih bits_hh output_dtype forward_dtype backward_dtype mismatch stepping_error policy_kl
ratio_spread changed_actions timed_steps forward_ms forward_spread forward_steps_per_s forward_speedup
forward_peak_bytes train_ms train_spread train_steps_per_s train_speedup train_peak_bytes speedup_over
compile_s
"""
"""Programs may read these by their position. The others follow them, and `complete` is the last."""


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
    columns = list(dict.fromkeys([*_FIRST_COLUMNS.split(), *flat_columns(report.rows), "complete"]))
    lines = [row.flat() | {"complete": report.complete} for row in report.rows]
    writer.writerow(columns)
    writer.writerows([_cell(line.get(name)) for name in columns] for line in lines)
    return text.getvalue()
