"""A report's rows, sorted by how much can be said of them."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from rnncheck.gate.judge import dynamics
from rnncheck.schema.labels import Labels, setting
from rnncheck.schema.report import Report
from rnncheck.schema.row import Key, Row
from rnncheck.text import listing

Shared = TypeVar("Shared", bound=Hashable)

_AXES = {
    "backend": "every row of",
    "mode": "every row in",
    "cell": "every row of",
    "workload": "every row of the workload",
}
"""By each field, the words for all the rows that have some of its values."""


def grouped(rows: Iterable[Row], by: Callable[[Row], Shared | None]) -> dict[Shared, list[Row]]:
    """Rows by what they share. Those for which `by` gives nothing are left out."""
    groups = defaultdict(list)
    for row in rows:
        if shared := by(row):
            groups[shared].append(row)
    return dict(groups)


def place_of(row: Row) -> tuple[str, str]:
    return row.workload, row.cell


def _is_copy(row: Row, earlier: Row) -> bool:
    if (row.execution, row.state_dtype) != (earlier.execution, earlier.state_dtype):
        return False
    return row.same_as in (setting(earlier), f"{earlier.backend} {earlier.mode}")


def _originals(rows: Iterable[Row]) -> dict[Key, Row]:
    """For each row, the first that is the same computation. For most, that is the row itself."""
    originals: dict[Key, Row] = {}
    for peers in grouped(rows, place_of).values():
        for n, row in enumerate(peers):
            copied = (originals[earlier.key] for earlier in peers[:n] if _is_copy(row, earlier))
            originals[row.key] = next(copied, row)
    return originals


class Rows:
    def __init__(self, report: Report) -> None:
        self.report = report
        self.labels = Labels(report)
        self._unmarked = Labels(report, mark_emulated=False)
        self.originals = _originals(report.rows)
        self.named = [row for row in report.rows if self.originals[row.key].mode == row.mode]
        """All but those that are another row under a second mode's name."""
        self._aliases = grouped(self.named, lambda row: self.originals[row.key].key)
        self.sound = [row for row in self.named if self._is_sound(row)]
        """Those whose one-step figures stand."""
        self.stable = [row for row in self.sound if dynamics(report, row) != "chaotic"]
        """Those whose rollout figures stand too."""

    def _is_sound(self, row: Row) -> bool:
        overflowed_in_chaos = (row.status, dynamics(self.report, row)) == ("nonfinite", "chaotic")
        return not row.wrong and (row.status == "ok" or overflowed_in_chaos)

    def long_episode_counts(self, row: Row) -> bool:
        """Whether the row has a long episode whose figures chaos does not spoil."""
        return row.long_rel_error is not None and self.report.workload_of(row).long_dynamics != "chaotic"

    def distinct(self, rows: Iterable[Row]) -> list[Row]:
        """One row for each computation."""
        return [row for row in rows if self.originals[row.key] is row]

    def aliases(self, row: Row) -> list[Row]:
        """`row`, and the rows of other backends that are the same computation in the same mode."""
        return self._aliases[row.key]

    def name(self, row: Row) -> str:
        return self.labels.row(row.key)

    def unmarked_names(self, rows: Iterable[Row]) -> str:
        """Not marked as emulated: for notes under a table, which has marks, and where no figure is given."""
        return self._names(self._unmarked, rows, 4)

    def names(self, rows: Iterable[Row], most: int = 4) -> str:
        return self._names(self.labels, rows, most)

    def _names(self, labels: Labels, rows: Iterable[Row], most: int) -> str:
        keys = dict.fromkeys(row.key for row in rows)
        if len(keys) > 2 and all(row.key in keys for row in self.named):
            return "every row"
        for axis, words in _AXES.items():
            values = dict.fromkeys(getattr(key, axis) for key in keys)
            theirs = [row for row in self.named if getattr(row, axis) in values]
            is_shorter = len(labels.rows(keys, most)) > len(words) + len(listing(values))
            if is_shorter and len(keys) > len(values) + 1 and all(row.key in keys for row in theirs):
                marked = labels is self.labels and any(row.emulated for row in theirs)
                return f"{words} {listing(values, most)}" + " (emulated ones included)" * marked
        return labels.rows(keys, most)
