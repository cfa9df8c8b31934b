"""Names for rows, no longer than their report needs."""

from collections.abc import Collection, Iterable

from rnncheck.schema.machine import Probed
from rnncheck.schema.report import Report
from rnncheck.schema.row import Key, Row, RowSpec
from rnncheck.text import grouped, listing

_PRODUCT_WORDS = {"ih": "input", "hh": "recurrent", "hr": "projection"}
_EMULATED = " (emulated)"
_WHOLES = {
    "backend": "all rows of",
    "mode": "all rows in",
    "cell": "all rows of",
    "workload": "all rows of the workload",
}
"""By a field of a row's key, the words for all the rows that have some of its values."""


def setting(row: RowSpec | Key | Probed) -> str:
    """A row's setting: `triton tf32`, the execution unless it is eager, and any state dtype."""
    execution = [] if row.execution == "eager" else [row.execution]
    state = [] if isinstance(row, Probed) or row.state_dtype is None else [f"{row.state_dtype}-state"]
    return " ".join([row.backend, row.mode, *execution, *state])


def product_name(name: str) -> str:
    """A product's name, such as `recurrent`. One of a user's cell goes by its weight's name."""
    return _PRODUCT_WORDS.get(name, name)


def product_title(name: str) -> str:
    return f"{product_name(name)} product"


def check_name(check: str) -> str:
    return check.replace("_", " ")


class Labels:
    """The names of a report's rows. "All rows" are those of `shown`, by default every one."""

    def __init__(self, report: Report, shown: Iterable[Row] | None = None) -> None:
        self._sweep = report.is_sweep
        self._shown = [row.key for row in (report.rows if shown is None else shown)]
        self._places = {row.place for row in report.rows}
        self._emulated = {row.key for row in report.rows if row.emulated}

    def place(self, workload: str, cell: str) -> str:
        return f"{workload} {cell}" if self._sweep else cell

    def row(self, key: Key) -> str:
        return f"{self.place(key.workload, key.cell)} {setting(key)}{_EMULATED * (key in self._emulated)}"

    def names(self, keys: Iterable[Key], marked: bool = True) -> list[str]:
        """A name for each row. A setting that is meant in every workload and cell is named once, alone."""
        emulated = self._emulated if marked else ()
        by_setting = grouped(dict.fromkeys(keys), lambda key: setting(key) + _EMULATED * (key in emulated))
        names = []
        for name, group in by_setting.items():
            places = [(key.workload, key.cell) for key in group]
            is_everywhere = set(places) == self._places
            names += [name] if is_everywhere else [f"{self.place(*place)} {name}" for place in places]
        return names

    def rows(self, keys: Iterable[Key], marked: bool = True) -> str:
        """Many rows in few words. `marked` says which are emulated."""
        keys = dict.fromkeys(keys)
        names = self.names(keys, marked)
        if len(names) > 2 and (whole := self._as_a_whole(keys)):
            return whole + " (emulated ones included)" * (marked and not self._emulated.isdisjoint(keys))
        return listing(names, most=3)

    def _as_a_whole(self, keys: Collection[Key]) -> str | None:
        """Such as `all rows of cudnn`, where `keys` are just those."""
        if all(key in keys for key in self._shown):
            return "all rows"
        for field, words in _WHOLES.items():
            values = dict.fromkeys(getattr(key, field) for key in keys)
            theirs = [key for key in self._shown if getattr(key, field) in values]
            if len(keys) > len(values) + 1 and all(key in keys for key in theirs):
                return f"{words} {listing(values, most=3)}"
        return None
