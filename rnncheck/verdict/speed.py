"""Speeds against what people run today. The saved speed-ups are over the first timed row instead."""

from collections.abc import Iterable
from typing import Literal

from rnncheck import catalog
from rnncheck.gate.thresholds import step_time
from rnncheck.schema.row import Row

Pass = Literal["forward", "train"]
PASS_WORDS = {"forward": "forward", "train": "forward with backward"}

_AS_SHIPPED = "tf32"
"""torch lets cuDNN use TF32 unless it is told otherwise."""


def timed(rows: Iterable[Row]) -> list[Row]:
    return [row for row in rows if step_time(row, "forward")]


def common_pass(rows: Iterable[Row]) -> Pass:
    """The fullest pass that all of the timed `rows` have."""
    return "train" if all(step_time(row, "train") for row in timed(rows)) else "forward"


def yardstick(peers: Iterable[Row]) -> Row | None:
    """The incumbent among the rows of one workload and cell, or else the first that was timed."""

    def unlikeness(row: Row) -> tuple[bool, ...]:
        entry = catalog.BACKENDS.get(row.backend)
        if entry is None or not entry.is_incumbent:
            return (True,)
        return False, row.execution != "eager", row.mode != _AS_SHIPPED

    return min((row for row in timed(peers) if not row.wrong), key=unlikeness, default=None)


def speed(row: Row, over: Row | None, which: Pass) -> float | None:
    """How many times as fast as `over` the row is."""
    own, theirs = step_time(row, which), over and step_time(over, which)
    return theirs / own if own and theirs else None
