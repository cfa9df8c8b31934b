"""What a rule reads, `Rows`, and what it gives, a `Claim`."""

from collections.abc import Iterable, Sequence
from typing import Literal

from rnncheck import catalog
from rnncheck.schema.labels import Labels, setting
from rnncheck.schema.report import Report
from rnncheck.schema.row import Key, Row
from rnncheck.text import grouped

# The gravest first, which is the verdict's order. Within a kind, the order is that of the rules.
Kind = Literal[
    # What must be known before any advice is taken.
    "incomplete",
    "wrong",
    "own_setting",
    "replay",
    "crashed",
    "not_finite",
    "excess",
    "chaos",
    "mismatch",
    "harmful",
    "large_error",
    "accurate",
    # What to do.
    "recommendation",
    "no_recommendation",
    "alternative",
    # Why.
    "underflow",
    "state",
    "biased",
    "explained_excess",
    "violated_check",
    "largest_error",
    "growth",
    "unbiased",
    "execution",
    "rounding",
    "corner",
    "serving",
    "ranking",
    "policy",
    # What the figures cover, and what to run next.
    "remark",
    "not_measured",
    "checks",
    "next_step",
]


class Claim:
    """What a rule finds in one row or in several, before it is worded.

    `text` is a template. `{rows}` names the rows, `{is/are}` agrees with that name, and any other field is
    one of `values`: text, an integer, a float, a row, or a list of one of those. A float is shown as
    `7.4e-4`, unless its field ends in `:factor`, `:decimal`, `:percent` or `:steps`. A user's text belongs in
    `values`, never in the template.

    Claims that differ only in their rows and their floats become one conclusion, which gives the range.
    """

    def __init__(
        self, kind: Kind, about: Row | Iterable[Row], text: str, code: Sequence[str] = (), **values: object
    ) -> None:
        self.kind, self.text, self.code, self.values = kind, text, tuple(code), values
        self.rows = [about] if isinstance(about, Row) else list(about)


def by_place(rows: Iterable[Row]) -> dict[tuple[str, str], list[Row]]:
    """Rows by their workload and cell."""
    return grouped(rows, lambda row: row.place)


def how_often(report: Report) -> str:
    """Words such as `, every 16 steps`, which advice on a state needs unless it was stored at every step."""
    every = report.config.matrix.state_every or 1
    return f", every {every} steps" if every > 1 else ""


def _is_copy(row: Row, earlier: Row) -> bool:
    """Whether `row` needs no line of its own. The user's own setting always has one."""
    if row.own or (row.execution, row.state_dtype) != (earlier.execution, earlier.state_dtype):
        return False
    return row.same_as in (setting(earlier), f"{earlier.backend} {earlier.mode}")


def _originals(rows: Iterable[Row]) -> dict[Key, Row]:
    """The first row that is the same computation, by each row's key. For most, that is the row itself."""
    originals: dict[Key, Row] = {}
    for peers in by_place(rows).values():
        for n, row in enumerate(peers):
            copied = (originals[earlier.key] for earlier in peers[:n] if _is_copy(row, earlier))
            originals[row.key] = next(copied, row)
    return originals


class Rows:
    """A report's rows, sorted by how much can be said of them."""

    def __init__(self, report: Report) -> None:
        self.report = report
        self.of_a_language_model = any(workload.language_model for workload in report.workloads)
        self.originals = _originals(report.rows)
        self.named = [row for row in report.rows if self.originals[row.key].mode == row.mode]
        """The rows but for those that are another row under a second mode's name."""
        self.sound = [row for row in self.named if self._is_sound(row)]
        """The rows that ran and are not wrong, so that their one-step figures mean something."""
        self.stable = [row for row in self.sound if report.dynamics_of(row) != "chaotic"]
        """The sound rows that are not chaotic, so that their rollout's figures do too."""
        findings = report.gate.findings if report.gate else ()
        self.failed = {finding.key for finding in findings if finding.status == "fail"}
        """The keys of those that fail the gate."""
        self.labels = Labels(report, self.named)
        self._aliases = grouped(self.named, lambda row: self.originals[row.key].key)

    def _is_sound(self, row: Row) -> bool:
        overflowed_in_chaos = (row.status, self.report.dynamics_of(row)) == ("nonfinite", "chaotic")
        return not row.wrong and (row.status == "ok" or overflowed_in_chaos)

    def long_episode_counts(self, row: Row) -> bool:
        """Whether the row has a long episode whose figures chaos does not spoil."""
        return row.long_rel_error is not None and self.report.workload_of(row).long_dynamics != "chaotic"

    def worst_error(self, row: Row) -> float:
        """The larger of the rollout's error and the long episode's."""
        return max(row.rel_error or 0.0, (self.long_episode_counts(row) and row.long_rel_error) or 0.0)

    def places(self, rows: Iterable[Row]) -> list[str]:
        """The names of their workloads and cells."""
        return [self.labels.place(*row.place) for row in rows]

    def distinct(self, rows: Iterable[Row]) -> list[Row]:
        """One row for each computation."""
        return [row for row in rows if self.originals[row.key] is row]

    def aliases(self, row: Row) -> list[Row]:
        """`row`, and the rows of other backends that are the same computation in the same mode."""
        return self._aliases[row.key]


# Speeds are given against what people run today. The saved speed-ups are over the first timed row instead.

PASS_WORDS = {"forward": "forward", "train": "forward with backward"}

_AS_SHIPPED = "tf32"
"""The mode of an untouched torch, which lets cuDNN use TF32."""


def timed(rows: Iterable[Row]) -> list[Row]:
    return [row for row in rows if row.step_time("forward")]


def is_incumbent(row: Row) -> bool:
    return row.is_builtin and catalog.BACKENDS[row.backend].is_incumbent


def yardstick(peers: Iterable[Row]) -> Row | None:
    """The incumbent among the rows of one workload and cell, or else the first that was timed."""

    def unlikeness(row: Row) -> tuple[bool, ...]:
        return (False, row.execution != "eager", row.mode != _AS_SHIPPED) if is_incumbent(row) else (True,)

    return min((row for row in timed(peers) if not row.wrong), key=unlikeness, default=None)
