"""Whether the rows compute the right thing, and what could not be checked."""

from collections.abc import Iterator

from rnncheck.schema.figures import CheckStatus
from rnncheck.schema.row import Row
from rnncheck.text import Statement, count, listing, number, sentence
from rnncheck.verdict.rows import Rows, grouped

_DETACHED = 0.5
"""A gradient that is absent is off by 1."""


def check_name(check: str) -> str:
    return check.replace("_", " ")


def _with_status(row: Row, status: CheckStatus) -> tuple[str, ...]:
    return tuple(check for check, found in row.checks.items() if found == status)


def wrong(rows: Rows) -> Iterator[Statement]:
    for group in grouped(rows.named, lambda row: row.backend if row.wrong else None).values():
        example = ":" if len({row.wrong for row in group}) == 1 else f". In {rows.name(group[0])}:"
        text = (
            f"A wrong computation, not drift, in {rows.names(group)}{example} {sentence(str(group[0].wrong))}"
        )
        violated = listing(check_name(check) for row in group for check in _with_status(row, "violated"))
        yield Statement(f"{text} Checks violated: {violated}." if violated else text)


def _is_detached(row: Row) -> bool:
    return "state_gradients" in row.informing_checks and (row.state_grad_error or 0) > _DETACHED


def informing(rows: Rows) -> Iterator[Statement]:
    """Violations that fail nothing. The first one's note stands for the rest, which often follow from it."""

    def violated(row: Row) -> tuple[str, ...]:
        told_apart = ["state_gradients"] * _is_detached(row)
        return tuple(check for check in _with_status(row, "violated") if check not in told_apart)

    for checks, group in grouped((row for row in rows.named if not row.wrong), violated).items():
        names = listing(map(check_name, checks))
        note = group[0].check_notes.get(checks[0])
        yield Statement(
            f"The {names} {'check is' if len(checks) == 1 else 'checks are'} violated in {rows.names(group)}"
            + (f": {sentence(note)}" if note else ".")
            + " This workload does not depend on that, so it does not fail the gate."
        )


def detached_state(rows: Rows) -> Iterator[Statement]:
    def note_of(row: Row) -> str:
        return (
            row.check_notes.get("state_gradients") or f"its gradient is off by {number(row.state_grad_error)}"
        )

    detached = [row for row in rows.named if not row.wrong and _is_detached(row)]
    for note, group in grouped(detached, note_of).items():
        yield Statement(
            f"The state is detached in {rows.names(group)}: {sentence(note)} Truncated backpropagation does "
            "that on purpose, so it fails only --max-state-grad-error."
        )


def coverage(rows: Rows) -> Iterator[Statement]:
    checked = [row for row in rows.named if row.checks]
    if not checked:
        return
    held = {check for row in checked for check in _with_status(row, "held")}
    is_clean = not any(row.wrong or _with_status(row, "violated") for row in rows.named)
    sentences = []
    if is_clean and held:
        sentences.append(f"{count(len(held), 'check')} of the computation held.")

    nowhere = [c for c in _with_status(checked[0], "not checked") if all(_skips(row, c) for row in checked)]
    gaps = [listing(map(check_name, nowhere))] if nowhere else []
    by_gap = grouped(checked, lambda row: tuple(c for c in row.checks if _skips(row, c) and c not in nowhere))
    gaps += [
        f"{listing(map(check_name, checks))} in {rows.unmarked_names(group)}"
        for checks, group in by_gap.items()
    ]
    if gaps:
        sentences.append(f"Not checked: {'; '.join(gaps)} (--details says why).")
    if sentences:
        yield Statement(" ".join(sentences))


def _skips(row: Row, check: str) -> bool:
    return row.checks.get(check) == "not checked"
