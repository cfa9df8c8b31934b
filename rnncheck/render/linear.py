"""The tables of a linear recurrence's own figures."""

from functools import partial

from rnncheck.render import tables
from rnncheck.schema.row import Row
from rnncheck.text import MISSING, Table, number
from rnncheck.verdict.rows import Rows


def serving(rows: Rows, lines: list[Row]) -> Table:
    shown: tables.Shown = {
        "output\nfloor": lambda row: number(row.output_floor),
        "worst\nhead": lambda row: tables.word(row.worst_head),
        "its\nerror": lambda row: number(row.worst_head_error),
        "prefill\n- decode": lambda row: number(row.prefill_decode_gap),
        "prefill,\nthen decode": lambda row: number(row.handover_error),
    }
    note = (
        "The floor is what rounding the true outputs costs. The last two columns are over the second half "
        "of the steps: the distance between prefill and decode, and decode's error from prefill's state."
    )
    lines = [row for row in lines if row.output_floor is not None]
    return tables.table("Heads, prefill and decode", rows, lines, shown, [note])


def corners(rows: Rows, lines: list[Row]) -> Table:
    def error(corner: str, row: Row) -> str:
        if corner not in row.corner_errors:
            return MISSING
        return "not finite" if row.corner_errors[corner] is None else number(row.corner_errors[corner])

    lines = [row for row in lines if row.corner_errors]
    names = dict.fromkeys(name for row in lines for name in row.corner_errors)
    shown = {name.replace(" ", "\n", 1): partial(error, name) for name in names}
    note = "The error on planted gates and keys. No other figure includes them."
    return tables.table("Hard corners", rows, lines, shown, [note])
