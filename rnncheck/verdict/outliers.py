"""Figures that are far out of line with the rest, which a limit on the error alone would miss."""

from collections.abc import Iterator
from typing import NamedTuple

from rnncheck.metrics import FP32_GRADE
from rnncheck.schema.row import Row
from rnncheck.text import Statement, factor, number
from rnncheck.verdict.accumulation import long_course
from rnncheck.verdict.bias import is_biased
from rnncheck.verdict.rows import Rows, grouped, place_of

# Times the outputs' error. Sound backends reach 2 in a final state or a row, and 10 in a gradient.
_FAR, _FAR_FOR_GRADIENTS = 10, 30
_FAR_FROM_PEERS = 30


class _Outlier(NamedTuple):
    row: Row
    what: str
    error: float


def _figures(rows: Rows, row: Row) -> Iterator[tuple[str, str, float | None, float]]:
    """(its kind, its name, the figure, how many times the outputs' error is far)"""
    for part, error in row.final_errors.items():
        yield "final", f"the final {part}", error, _FAR
    yield "row", "the worst row of the batch", row.worst_row_error, _FAR
    gradient = f"the gradient of {row.worst_grad}" if row.worst_grad else "a gradient"
    yield "gradient", gradient, row.grad_rel_error, _FAR_FOR_GRADIENTS
    if row.checks.get("state_gradients") == "held":
        yield "state gradient", "a gradient of the state", row.state_grad_error, _FAR_FOR_GRADIENTS
    if rows.long_episode_counts(row) and long_course(row) != "grows":  # Growth has a statement of its own.
        yield "long", "the long episode", row.long_rel_error, _FAR


def within_a_row(rows: Rows) -> Iterator[Statement]:
    by_kind: dict[str, list[_Outlier]] = {}
    for row in rows.stable:
        for kind, what, error, far in _figures(rows, row):
            if row.rel_error is not None and error and error > max(far * row.rel_error, 3 * FP32_GRADE):
                by_kind.setdefault(kind, []).append(_Outlier(row, what, error))
    for outliers in by_kind.values():
        row, what, error = max(outliers, key=lambda outlier: outlier.error)
        others = [outlier.row for outlier in outliers if outlier.row is not row]
        yield Statement(
            f"Out of line: in {rows.name(row)}, {what} is off by {number(error)}, where the outputs are off "
            f"by {number(row.rel_error)}."
            + (f" The like holds in {rows.names(others, 2)}." if others else "")
        )


def among_peers(rows: Rows) -> Iterator[Statement]:
    """A row that errs far more than another in its mode, where no other statement gives the cause."""
    measured = [row for row in rows.stable if row.rel_error and not row.mismatch]
    pairs = []
    for peers in grouped(measured, lambda r: (place_of(r), r.mode, r.execution, r.state_dtype)).values():
        best = min(peers, key=lambda row: row.rel_error or 0)
        far = max(_FAR_FROM_PEERS * (best.rel_error or 0), FP32_GRADE)
        pairs += [(row, best) for row in peers if (row.rel_error or 0) > far and not is_biased(rows, row)]
    if pairs:
        row, best = max(pairs, key=lambda pair: pair[0].rel_error or 0)
        others = [other for other, _ in pairs if other is not row]
        yield Statement(
            f"Out of line: {rows.name(row)} is off by {number(row.rel_error)}, which is "
            f"{factor((row.rel_error or 0) / (best.rel_error or 1))} times as much as {rows.name(best)}."
            + (f" The like holds for {rows.names(others, 2)}." if others else "")
        )


def repeat_noise(rows: Rows) -> Iterator[Statement]:
    if group := [row for row in rows.sound if row.repeat_noise or row.grad_repeat_noise]:
        sizes = {
            "outputs": max(row.repeat_noise or 0 for row in group),
            "gradients": max(row.grad_repeat_noise or 0 for row in group),
        }
        noisy = " and ".join(f"{name} by up to {number(size)}" for name, size in sizes.items() if size)
        yield Statement(f"Two identical runs differ in {rows.names(group)}: {noisy}.")
