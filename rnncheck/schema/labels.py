"""Names for rows, no longer than their report needs."""

from collections import defaultdict
from collections.abc import Iterable

from rnncheck.schema.machine import Probed
from rnncheck.schema.report import Report
from rnncheck.schema.row import Key, RowSpec
from rnncheck.text import listing

_PRODUCT_WORDS = {"ih": "input", "hh": "recurrent", "hr": "projection"}


def setting(row: RowSpec | Key | Probed) -> str:
    """`triton tf32`, the execution unless it is eager, and how the state is stored if that was set."""
    execution = [] if row.execution == "eager" else [row.execution]
    state = [] if isinstance(row, Probed) or row.state_dtype is None else [f"{row.state_dtype}-state"]
    return " ".join([row.backend, row.mode, *execution, *state])


def product_name(name: str) -> str:
    """`recurrent`. A product of a user's cell goes by its weight's name."""
    return _PRODUCT_WORDS.get(name, name)


def product_title(name: str) -> str:
    return f"{product_name(name)} product"


class Labels:
    def __init__(self, report: Report, mark_emulated: bool = True) -> None:
        self._sweep = len({workload.name for workload in report.workloads}) > 1
        self._keys = {row.key for row in report.rows}
        self._places = {(row.workload, row.cell) for row in report.rows}
        self._emulated = {row.key for row in report.rows if row.emulated and mark_emulated}

    def place(self, workload: str, cell: str) -> str:
        return f"{workload} {cell}" if self._sweep else cell

    def row(self, key: Key) -> str:
        mark = " (emulated)" if key in self._emulated else ""
        return f"{self.place(key.workload, key.cell)} {setting(key)}{mark}"

    def rows(self, keys: Iterable[Key], most: int = 4) -> str:
        """Many rows in few words. A setting that is meant in every workload and cell is named alone."""
        keys = dict.fromkeys(keys)
        if len(keys) > most and keys.keys() == self._keys:
            return f"all {len(keys)} rows" + (f" ({len(self._emulated)} emulated)" if self._emulated else "")
        by_setting = defaultdict(list)
        for key in keys:
            by_setting[setting(key), key in self._emulated].append(key)
        names = []
        for (name, emulated), group in by_setting.items():
            if {(key.workload, key.cell) for key in group} == self._places:
                names.append(name + (" (emulated)" if emulated else ""))
            else:
                names += [self.row(key) for key in group]
        return listing(names, most)
