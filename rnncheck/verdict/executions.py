"""What autocast, compile and vmap did to the arithmetic, from rows that differ in nothing else."""

from collections.abc import Iterator

from rnncheck import catalog
from rnncheck.formats.modes import MODES
from rnncheck.schema.row import Row
from rnncheck.text import Statement, listing, span
from rnncheck.verdict.rows import Rows

CLEARLY = 2.0
"""A ratio of errors that reordering alone does not reach."""
ALIKE = 1.5


def _pairs(rows: list[Row], first: str, second: str) -> list[tuple[Row, Row]]:
    by_key = {row.key: row for row in rows}
    others = ((row, by_key.get(row.key._replace(execution=second))) for row in rows if row.execution == first)
    return [(row, other) for row, other in others if other is not None]


def _above(high: float | None, low: float | None, ratio: float) -> bool:
    return high is not None and low is not None and high > ratio * low


def _names(rows: Rows, pairs: list[tuple[Row, Row]]) -> str:
    return rows.names(row for row, _ in pairs)


def _spans(pairs: list[tuple[Row, Row]], name: str) -> list[str]:
    """The range of a field on each side of the pairs."""
    return [span(getattr(row, name) for row in side) for side in zip(*pairs, strict=True)]


def weight_cache(rows: Rows) -> Iterator[Statement]:
    pairs = _pairs(rows.stable, "autocast", "autocast-nocache")
    if hit := [(a, b) for a, b in pairs if _above(a.grad_hh_error, b.grad_hh_error, CLEARLY)]:
        cached, uncached = _spans(hit, "grad_hh_error")
        yield Statement(
            f"Autocast's weight cache spoils the step's weight gradient in {_names(rows, hit)}: it is "
            f"off by {cached}, against {uncached} without it. The cached weight sums every step's gradient "
            "in 16 bits. Pass cache_enabled=False to torch.autocast."
        )
    compared = {row.key for row, _ in pairs}
    if suspects := [row for row in rows.stable if row.key not in compared and _suggests_the_cache(row)]:
        yield Statement(
            f"The step's weight gradient is off by {span(row.grad_hh_error for row in suspects)} in "
            f"{rows.names(suspects)}, and the outputs by {span(row.rel_error for row in suspects)}. "
            "The usual cause is autocast's weight cache, which sums every step's gradient in 16 bits. Pass "
            "cache_enabled=False to torch.autocast, and check with --executions autocast,autocast-nocache."
        )


def _suggests_the_cache(row: Row) -> bool:
    entry = catalog.BACKENDS.get(row.backend)
    multiplies_in_torch = entry is None or entry.flags == "cuda.matmul"
    # A bias is cached too, and its gradient may be the worst by a little.
    is_among_the_worst = not _above(row.grad_rel_error, row.grad_hh_error, ALIKE)
    is_far = _above(row.grad_hh_error, row.rel_error, CLEARLY)
    return row.execution == "autocast" and multiplies_in_torch and is_among_the_worst and is_far


def promotion(rows: Rows) -> Iterator[Statement]:
    narrow = [row for row in rows.stable if row.mode in MODES and MODES[row.mode].is_16_bit]
    hit = [(a, b) for a, b in _pairs(narrow, "compile", "eager") if _above(b.rel_error, a.rel_error, CLEARLY)]
    if not hit:
        return
    compiled, eager = _spans(hit, "rel_error")
    text = (
        "Compiled code keeps chains of pointwise operations in fp32, where eager rounds after each. "
        f"The error is {compiled} in {_names(rows, hit)}, against {eager} in eager: the two disagree, and "
        "the compiled one is nearer the truth. Inductor's emulate_precision_casts is meant to keep eager's "
        "roundings."
    )
    promoted = {b.key for _, b in hit}
    casts = [(a, b) for a, b in _pairs(narrow, "compile-casts", "eager") if b.key in promoted and a.rel_error]
    unlike = [
        (a, b)
        for a, b in casts
        if _above(a.rel_error, b.rel_error, ALIKE) or _above(b.rel_error, a.rel_error, ALIKE)
    ]
    for pairs, did in (
        ([pair for pair in casts if pair not in unlike], "restored"),
        (unlike, "did not restore"),
    ):
        if pairs:
            text += f" It {did} eager's error in {_names(rows, pairs)} ({_spans(pairs, 'rel_error')[0]})."
    yield Statement(text if casts else f"{text} Test it with --executions eager,compile,compile-casts.")


def vmap_dtype(rows: Rows) -> Iterator[Statement]:
    # vmap reaches a 16-bit mode through autocast, so the autocast row is the closer match.
    nearest = {a.key: (a, b) for name in ("eager", "autocast") for a, b in _pairs(rows.sound, "vmap", name)}
    hit = [(a, b) for a, b in nearest.values() if len({a.output_dtype, b.output_dtype} - {None}) == 2]
    if hit:
        mapped, plain = (listing(str(row.output_dtype) for row in side) for side in zip(*hit, strict=True))
        other = listing(b.execution for _, b in hit)
        yield Statement(
            f"The output is {mapped} under vmap, in {_names(rows, hit)}, but {plain} under {other}. "
            "Cast explicitly where the dtype matters."
        )


def vmap_error(rows: Rows) -> Iterator[Statement]:
    pairs = _pairs(rows.stable, "vmap", "autocast")
    if hit := [(a, b) for a, b in pairs if _above(b.rel_error, a.rel_error, CLEARLY)]:
        mapped, plain = _spans(hit, "rel_error")
        yield Statement(
            f"vmap changes what autocast does: the error is {mapped} in {_names(rows, hit)}, against "
            f"{plain} without vmap. A known cause is that a linear layer with a bias then returns fp32. "
            "Do not expect the two paths to agree."
        )
