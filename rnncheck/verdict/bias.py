"""Which rows are biased, by how much, and why."""

from collections.abc import Iterator

from rnncheck.formats.modes import BF16, FP16, TF32
from rnncheck.gate.judge import dynamics
from rnncheck.metrics import FP32_GRADE
from rnncheck.schema.explanation import HELPS
from rnncheck.schema.figures import ObservedRounding
from rnncheck.schema.labels import product_name, setting
from rnncheck.schema.row import Row
from rnncheck.text import Statement, listing, number, span
from rnncheck.verdict.rows import Rows, grouped, place_of
from rnncheck.verdict.settings import class_name, has_weights

# A gain is at most the error. Unbiased rounding of fixed weights leaves it a share of that by chance, and
# a larger share where one draw is all there is, as in the long episode.
_BIASED_SHARE, _BIASED_SHARE_OF_ONE_DRAW = 0.2, 0.5

_Products = tuple[tuple[str, int | None], ...]


def _products(row: Row, rounding: ObservedRounding) -> _Products:
    return tuple((name, read.bits) for name, read in row.products.items() if read.rounding == rounding)


def _stands_out(
    gain: float | None, interval: float | None, error: float | None, weighted: bool = True
) -> bool:
    if gain is None or error is None:
        return False
    share = _BIASED_SHARE_OF_ONE_DRAW if interval is None and weighted else _BIASED_SHARE
    return abs(gain) - (interval or 0) > max(FP32_GRADE, share * error)


def _rollout_is_biased(row: Row) -> bool:
    return _stands_out(row.gain, row.gain_ci, row.rel_error)


def is_biased(rows: Rows, row: Row) -> bool:
    """Whether a product truncates, or the outputs are too small or too large beyond chance."""
    weighted = has_weights(rows.report.workload_of(row))
    stands_out = _stands_out(row.long_gain, None, row.long_rel_error, weighted)
    long_is_biased = rows.long_episode_counts(row) and stands_out
    return bool(_products(row, "truncate")) or _rollout_is_biased(row) or long_is_biased


def _subject(products: _Products, one: str, several: str) -> str:
    """`the input and recurrent products truncate`"""
    names = listing((product_name(name) for name, _ in products), 3)
    return f"the {names} product {one}" if len(products) == 1 else f"the {names} products {several}"


def _to_bits(products: _Products) -> str:
    bits = listing(str(n) for _, n in products if n is not None)
    return f" to {bits} bits" if bits else ""


def _too(value: float) -> str:
    return f"too {'small' if value < 0 else 'large'} by {number(abs(value))}"


def _rounding_peer(rows: Rows, row: Row) -> Row | None:
    """The row that is most like `row`, but rounds where that truncates."""

    def widths(of: Row) -> object:
        bits = {name: read.bits for name, read in of.products.items()}
        return place_of(of), of.execution, of.state_dtype, of.output_dtype, bits

    peers = [
        peer
        for peer in rows.stable
        if peer.rel_error and widths(peer) == widths(row)
        if _products(peer, "nearest") and not _products(peer, "truncate")
    ]
    return min(peers, key=lambda peer: peer.backend != row.backend, default=None)


def _effect(rows: Rows, truncating: list[Row]) -> str:
    """What the truncation does to the rollout that it hurts most."""
    measured = [row for row in truncating if row.rel_error and dynamics(rows.report, row) != "chaotic"]
    if not measured:
        return ""
    row = max(measured, key=lambda row: row.rel_error or 0)
    where = "Over the rollout"
    if len({setting(other) for other in truncating}) > 1:
        where = f"In {rows.name(row)}"
    elif len(truncating) > 1:
        where = f"In {rows.labels.place(row.workload, row.cell)}"
    text = f" {where} the error is {number(row.rel_error)}"
    peer = _rounding_peer(rows, row)
    if peer is not None:
        text += f", against {number(peer.rel_error)} with rounding"
    if row.gain and abs(row.gain) > (row.gain_ci or 0):
        text += f", and the outputs are {_too(row.gain)}"
    if peer is not None and (peer.rel_error or 0) > HELPS * (row.rel_error or 0):
        text += ". Most of that error has another cause"
    return text + "."


def truncation(rows: Rows) -> Iterator[Statement]:
    for products, group in grouped(rows.sound, lambda row: _products(row, "truncate")).items():
        does = _subject(products, "truncates its operands", "truncate their operands")
        text = f"Biased: {rows.names(group)}, where {does}{_to_bits(products)}"
        shrinks = [row.products[name].shrink for row in group for name, _ in products]
        if losses := [-shrink for shrink in shrinks if shrink and shrink < 0]:
            text += f" and so shrink{'s' * (len(products) == 1)} by {span(losses)} at every step"
        our_kernels_round_it = {bits for _, bits in products} == {TF32.bits} and all(
            row.mode != "tf32-rn" and class_name(rows.report.workload_of(row)) for row in group
        )
        cure = "The mode tf32-rn rounds them, which" if our_kernels_round_it else "Rounding them to nearest"
        yield Statement(f"{text}.{_effect(rows, group)} {cure} removes the bias.")


def _likely_cause(row: Row) -> str:
    shrinks = {
        name: read.shrink
        for name, read in row.products.items()
        if read.shrink and abs(read.shrink) > max(10 * FP32_GRADE, 3 * (read.shrink_ci or 0))
    }
    if shrinks:
        products = tuple((name, None) for name in shrinks)
        return f"At every step, {_subject(products, 'has', 'have')} a shrink of {span(shrinks.values())}."
    if row.state_dtype not in (None, "fp32"):
        return f"No product was seen to cause it, but the state is stored in {row.state_dtype}."
    narrow = [f", but the outputs are in {f.name}" for f in (FP16, BF16) if f.dtype == row.output_dtype]
    return f"No product was seen to cause it{''.join(narrow)}."


def other_bias(rows: Rows) -> Iterator[Statement]:
    """Outputs that are too small or too large, though no product was seen to truncate."""
    group = [row for row in rows.stable if is_biased(rows, row) and not _products(row, "truncate")]
    if not group:
        return

    def gain(row: Row) -> float:
        return (row.gain if _rollout_is_biased(row) else row.long_gain) or 0.0

    row = max(group, key=lambda row: abs(gain(row)))
    when = "" if _rollout_is_biased(row) else " late in the long episode"
    where = f" in {rows.name(row)}" if len(group) > 1 else ""
    yield Statement(
        f"Biased: {rows.names(group)}. The outputs are {_too(gain(row))}{when}{where}. " + _likely_cause(row)
    )


def no_bias(rows: Rows) -> Iterator[Statement]:
    by_mode = grouped(rows.stable, lambda row: row.mode if row.rel_error is not None else None)
    if by_mode and not any(is_biased(rows, row) for row in rows.sound):
        levels = [f"{span(row.rel_error for row in group)} in {mode}" for mode, group in by_mode.items()]
        ran = [row for row in rows.named if row.status != "unsupported"]
        scope = "No row is" if len(rows.stable) == len(ran) else "No row that can be judged is"
        mark = ", emulated rows included" if any(row.emulated for row in rows.stable) else ""
        yield Statement(f"{scope} biased. The error is {listing(levels)}{mark}.")


def unusual_roundings(rows: Rows) -> Iterator[Statement]:
    for products, group in grouped(rows.sound, lambda row: _products(row, "stochastic")).items():
        yield Statement(
            f"In {rows.names(group)}, {_subject(products, 'rounds', 'round')} stochastically"
            f"{_to_bits(products)}. That adds noise and no bias, and two runs need not agree."
        )
    for products, group in grouped(rows.sound, lambda row: _products(row, "quantised")).items():
        yield Statement(
            f"In {rows.names(group)}, {_subject(products, 'is', 'are')} quantised: the operands become "
            "integers with a shared scale, so one large value costs the small ones their precision."
        )
