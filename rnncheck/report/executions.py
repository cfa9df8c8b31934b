"""What autocast, compile and vmap did to the arithmetic, from rows that differ in nothing else."""

from collections.abc import Iterator

from rnncheck.precision.modes import MODES
from rnncheck.report.labels import Labels
from rnncheck.report.schema import Row
from rnncheck.report.text import Statement, listing, span

CLEARLY = 2.0
"""A ratio of errors that reordering alone does not reach."""
ALIKE = 1.5


def _pairs(rows: list[Row], first: str, second: str) -> list[tuple[Row, Row]]:
    by_key = {row.key: row for row in rows}
    others = ((row, by_key.get(row.key._replace(execution=second))) for row in rows if row.execution == first)
    return [(row, other) for row, other in others if other is not None]


def _above(high: float | None, low: float | None, ratio: float) -> bool:
    return high is not None and low is not None and high > ratio * low


def _names(labels: Labels, rows: Iterator[Row]) -> str:
    return labels.rows(row.key for row in rows)


def weight_cache(stable: list[Row], labels: Labels) -> Iterator[Statement]:
    pairs = _pairs(stable, "autocast", "autocast-nocache")
    if hit := [(a, b) for a, b in pairs if _above(a.grad_rel_error, b.grad_rel_error, CLEARLY)]:
        yield Statement(
            f"Autocast's weight cache spoils the gradients of {_names(labels, (a for a, _ in hit))}: they are "
            f"off by {span(a.grad_rel_error for a, _ in hit)}, against {span(b.grad_rel_error for _, b in hit)} "
            "without it. The cached weight sums every step's gradient in 16 bits. "
            "Pass cache_enabled=False to torch.autocast."
        )


def promotion(stable: list[Row], labels: Labels) -> Iterator[Statement]:
    narrow = [row for row in stable if row.mode in MODES and MODES[row.mode].is_16_bit]
    hit = [(a, b) for a, b in _pairs(narrow, "compile", "eager") if _above(b.rel_error, a.rel_error, CLEARLY)]
    if not hit:
        return
    text = (
        f"Compiled code keeps chains of pointwise operations in fp32, where eager rounds after each: "
        f"{_names(labels, (a for a, _ in hit))} is {span(a.rel_error for a, _ in hit)} from float64, and eager "
        f"is {span(b.rel_error for _, b in hit)}. So the two disagree, and the compiled one is nearer the truth. "
    )
    eager = [b for _, b in hit]
    casts = [(a, b) for a, b in _pairs(narrow, "compile-casts", "eager") if b in eager and a.rel_error]
    unlike = [
        a
        for a, b in casts
        if _above(a.rel_error, b.rel_error, ALIKE) or _above(b.rel_error, a.rel_error, ALIKE)
    ]
    restored = [a for a, _ in casts if a not in unlike]
    text += "Inductor's emulate_precision_casts is meant to keep eager's roundings."
    if not casts:
        text += " Test it with --executions eager,compile,compile-casts."
    for rows, did in ((restored, "restored"), (unlike, "did not restore")):
        if rows:
            text += f" It {did} eager's error in {_names(labels, iter(rows))} ({span(r.rel_error for r in rows)})."
    yield Statement(text)


def vmap_dtype(sound: list[Row], labels: Labels) -> Iterator[Statement]:
    # vmap runs under autocast, so the autocast row is the closer match.
    nearest = {a.key: (a, b) for name in ("eager", "autocast") for a, b in _pairs(sound, "vmap", name)}
    for name, what in (("output_dtype", "The output"), ("forward_dtype", "The forward products")):
        hit = [
            (a, b)
            for a, b in nearest.values()
            if getattr(a, name) and getattr(b, name) and getattr(a, name) != getattr(b, name)
        ]
        if hit:
            yield Statement(
                f"{what} changed dtype under vmap: {listing(getattr(a, name) for a, _ in hit)} in "
                f"{_names(labels, (a for a, _ in hit))}, against {listing(getattr(b, name) for _, b in hit)} "
                f"under {listing(b.execution for _, b in hit)}. Cast explicitly where the dtype matters."
            )
            return
