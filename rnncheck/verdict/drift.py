"""The rules on a row's error: whether it is biased, how it builds up, and what an execution does to it."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

from rnncheck import catalog
from rnncheck.formats.modes import BF16, FP16, MODES, TF32
from rnncheck.metrics import FP32_GRADE
from rnncheck.schema.explanation import HELPS
from rnncheck.schema.figures import ObservedRounding, Trend
from rnncheck.schema.labels import product_name
from rnncheck.schema.row import Row
from rnncheck.text import grouped, listing
from rnncheck.verdict.rows import Claim, Rows
from rnncheck.verdict.snippets import class_name

LARGE_ERROR = 2e-2
"""An error that leads the verdict, and that no row is recommended with. bf16 products cost under half."""

# Bias

# A gain is at most the error. Unbiased rounding of fixed weights leaves it a share of that by chance, and
# a larger share where one draw is all there is, as in the long episode.
_BIASED_SHARE, _BIASED_SHARE_OF_ONE_DRAW = 0.2, 0.5


def products_that(row: Row, rounding: ObservedRounding) -> tuple[str, ...]:
    return tuple(name for name, read in row.products.items() if read.rounding == rounding)


def _title(products: Sequence[str]) -> str:
    """The products' name in a sentence, such as `the input and recurrent products`."""
    return f"the {listing(map(product_name, products), 3)} product{'s' * (len(products) > 1)}"


def _to_bits(group: list[Row], products: Sequence[str]) -> str:
    bits = listing(str(bits) for row in group for name in products if (bits := row.products[name].bits))
    return f" to {bits} bits" if bits else ""


def _stands_out(gain: float | None, interval: float | None, error: float | None, share: float) -> bool:
    return bool(gain and error and abs(gain) - (interval or 0) > max(FP32_GRADE, share * error))


def _rollout_is_biased(row: Row) -> bool:
    share = _BIASED_SHARE_OF_ONE_DRAW if row.gain_ci is None else _BIASED_SHARE
    return _stands_out(row.gain, row.gain_ci, row.rel_error, share)


def is_biased(rows: Rows, row: Row) -> bool:
    """Whether a product truncates, or the outputs are too small or too large beyond chance."""
    share = _BIASED_SHARE_OF_ONE_DRAW if rows.report.workload_of(row).has_weights else _BIASED_SHARE
    is_late = rows.long_episode_counts(row) and _stands_out(row.long_gain, 0, row.long_rel_error, share)
    return bool(products_that(row, "truncate")) or _rollout_is_biased(row) or is_late


def _error_with_rounding(rows: Rows, row: Row) -> float | None:
    """The error of the row that is most like `row`, but rounds where that truncates."""

    def widths(of: Row) -> object:
        bits = {name: read.bits for name, read in of.products.items()}
        return of.place, of.execution, of.state_dtype, of.output_dtype, bits

    alike = (peer for peer in rows.stable if peer.rel_error and widths(peer) == widths(row))
    peers = [peer for peer in alike if products_that(peer, "nearest") and not products_that(peer, "truncate")]
    return min(peers, key=lambda peer: peer.backend != row.backend).rel_error if peers else None


def truncation(rows: Rows) -> Iterator[Claim]:
    """Products that truncate. No direction is given, since the gates can turn it round in the outputs."""
    for products, group in grouped(rows.sound, lambda row: products_that(row, "truncate")).items():
        shrinks = [abs(shrink) for row in group for name in products if (shrink := row.products[name].shrink)]
        text = "{rows} {is/are} biased: the operands of {products} are truncated{bits}, not rounded"
        text += ", so every step errs the same way" + ", by {shrink}" * bool(shrinks) + "."

        measured = [row for row in rows.stable if row in group and row.rel_error]
        worst = max(measured, key=lambda row: row.rel_error or 0, default=None)
        error, rounded = (worst.rel_error, _error_with_rounding(rows, worst)) if worst else (None, None)
        if error and rounded:
            text += " In {worst} the" if len(group) > 1 else " The"
            text += " error is {error}, against {with_rounding} with rounding."
            text += " Most of it has another cause." * (rounded > HELPS * error)

        in_tf32 = all(row.products[name].bits == TF32.bits for row in group for name in products)
        our_kernels_run_it = all(class_name(rows.report.workload_of(row)) for row in group)
        cures = [row.exact_products for row in group if row.exact_products]
        if cures:
            text += " No mode stops that: {cure}."
        elif in_tf32 and our_kernels_run_it and not any(row.mode == "tf32-rn" for row in rows.named):
            text += " If you need TF32's speed, the mode tf32-rn rounds instead."
        yield Claim(
            "biased",
            group,
            text,
            products=_title(products),
            bits=_to_bits(group, products),
            shrink=shrinks,
            worst=worst,
            error=error,
            with_rounding=rounded,
            cure=cures,
        )


def _likely_cause(row: Row) -> str:
    shrinking = [
        name
        for name, read in row.products.items()
        if read.shrink and abs(read.shrink) > max(10 * FP32_GRADE, 3 * (read.shrink_ci or 0))
    ]
    if shrinking:
        return f"Every step errs the same way in {_title(shrinking)}"
    if row.state_dtype not in (None, "fp32"):
        return f"The likely cause is that the state is stored in {row.state_dtype}"
    narrow = [f", but the outputs are in {f.name}" for f in (FP16, BF16) if f.dtype == row.output_dtype]
    return f"No product was seen to cause it{''.join(narrow)}"


def other_bias(rows: Rows) -> Iterator[Claim]:
    """Outputs that are too small or too large, though no product was seen to truncate."""

    def gain(row: Row) -> float:
        return (row.gain if _rollout_is_biased(row) else row.long_gain) or 0.0

    if group := [row for row in rows.stable if is_biased(rows, row) and not products_that(row, "truncate")]:
        worst = max(group, key=lambda row: abs(gain(row)))
        text = "{rows} {is/are} biased" + (". In {worst} the" if len(group) > 1 else ": the")
        text += " outputs are too {side} by {size}"
        text += " late in the long episode" * (not _rollout_is_biased(worst)) + ". {cause}."
        side, size = "small" if gain(worst) < 0 else "large", abs(gain(worst))
        yield Claim("biased", group, text, worst=worst, side=side, size=size, cause=_likely_cause(worst))


def no_bias(rows: Rows) -> Iterator[Claim]:
    judged = [row for row in rows.stable if row.rel_error is not None]
    if judged and not any(is_biased(rows, row) for row in rows.sound):
        ran = [row for row in rows.named if row.status != "unsupported"]
        scope = "No row" if len(judged) == len(ran) else "No row that can be judged"
        yield Claim("unbiased", judged, scope + " is biased: the errors do not lean one way.")


def unusual_roundings(rows: Rows) -> Iterator[Claim]:
    for row in rows.sound:
        if products := products_that(row, "stochastic"):
            text = "In {rows}, the operands of {products} are rounded stochastically{bits}: noise, not bias."
            yield Claim("rounding", row, text, products=_title(products), bits=_to_bits([row], products))
        if products := products_that(row, "quantised"):
            text = (
                "In {rows}, the operands of {products} are quantised: they become integers with a shared "
                "scale, so one large value costs the small ones their precision."
            )
            yield Claim("rounding", row, text, products=_title(products))
    if noisy := [row for row in rows.sound if row.repeat_noise or row.grad_repeat_noise]:
        noise = {
            "outputs": max(row.repeat_noise or 0.0 for row in noisy),
            "gradients": max(row.grad_repeat_noise or 0.0 for row in noisy),
        }
        sizes = listing(f"{name} by up to {{{name}}}" for name, size in noise.items() if size)
        yield Claim("remark", noisy, f"Two identical runs differ in {{rows}}: {sizes}.", (), **noise)


# Accumulation

_SETTLED = 16
"""The step by which every rounding has reached the outputs. What comes before is no growth."""
_RISES, _STEADY, _JUMPS = 1.15, 3, 10
"""Ratios of errors: the least that is growth, and between neighbouring windows, a steady rise and a jump."""


class Course(NamedTuple):
    """The shape of an error's curve against the episode's age."""

    shape: Literal["grows", "jumps", "levels off", "flat", "too short"]
    step: int | None = None
    """The step from which it grows, after which it jumps, or at which it levels off."""
    times: float | None = None


def _course(curve: dict[int, float | None], trend: Trend | None, levels_off_at: int | None) -> Course | None:
    if not curve:
        return None
    points = [(step, error) for step, error in curve.items() if error and step >= _SETTLED]
    last_rise = 1.0
    for (step, before), (_, after) in pairwise(points):
        if after / before > _JUMPS and last_rise < _STEADY:  # In a steep climb, no one window is a jump.
            return Course("jumps", step, after / before)
        last_rise = after / before
    if trend is None:
        return Course("too short")
    if levels_off_at and levels_off_at < max(curve):
        return Course("levels off", levels_off_at)
    if points and (trend == "growing" or levels_off_at):
        for step, error in (points[0], min(points, key=lambda point: point[1])):  # It may dip at first.
            if (times := points[-1][1] / error) > _RISES:
                return Course("grows", step, times)
    return Course("flat")


def course(row: Row) -> Course | None:
    """The course within the workload's own episodes. None if the row has no such curve."""
    return _course(row.curve("age"), row.trend, row.levels_off_at)


def long_course(row: Row) -> Course | None:
    return _course(row.curve("long_curve"), row.long_trend, row.long_levels_off_at)


class _Episode(NamedTuple):
    """A row's error and its course, in the rollout or in the long episode."""

    row: Row
    error: float
    course: Course | None
    is_long: bool


_COURSE_WORDS = {
    "grows": " It has grown {times:factor} times since step {step}, and is still growing.",
    "jumps": " It jumps {times:factor} times after step {step}.",
    "levels off": " It levels off at about step {step}.",
    "flat": " It does not grow as an episode goes on.",
    "too short": " The episodes are too short to know whether it grows.",
}


def _largest(rows: Rows, worst: _Episode) -> Claim:
    row, error, found, is_long = worst
    workload, is_large = rows.report.workload_of(row), error > LARGE_ERROR
    text = f"The largest error is {'{error:percent}' if is_large else '{error}'}, in {{rows}}"
    text += ", late in the long episode" * is_long + "."
    text += _COURSE_WORDS[found.shape] if found else ""
    if error <= FP32_GRADE:
        text += " That is within fp32's accuracy."
    elif found and found.shape == "grows" and not (workload.long_steps or workload.inputs or is_long):
        text += " Audit episodes as long as yours."
    values = found._asdict() if found else {}
    return Claim("large_error" if is_large else "largest_error", row, text, error=error, **values)


def accumulation(rows: Rows) -> Iterator[Claim]:
    """The largest error and its course, and then the other rows whose error builds up beyond fp32's."""
    episodes = [_Episode(r, r.rel_error, course(r), False) for r in rows.stable if r.rel_error is not None]
    episodes += [
        _Episode(row, row.long_rel_error or 0.0, long_course(row), True)
        for row in rows.sound
        if rows.long_episode_counts(row)
    ]
    if not episodes:
        return
    worst = max(episodes, key=lambda episode: episode.error)
    longest = {episode.row.key: episode for episode in episodes}
    # Only a row's longest episode can show that its error stops growing.
    is_telling = longest[worst.row.key] is worst or bool(worst.course and worst.course.times)
    yield _largest(rows, worst if is_telling else worst._replace(course=None))

    others = [each for each in longest.values() if each.error > FP32_GRADE and each is not worst]
    others = [each for each in others if rows.originals[each.row.key] is each.row]
    growing = []
    for row, error, found, _ in others:
        if found and found.shape == "jumps":
            text = "In {rows} the error jumps {times:factor} times after step {step}, and ends at {error}."
            yield Claim("growth", row, text, error=error, **found._asdict())
        elif found and found.shape == "grows" and not (is_telling and row is worst.row):
            growing.append((found.times or 0.0, error, row))
    if growing:
        times, error, row = max(growing, key=lambda each: each[0])
        among = f"in {{count}} {'other ' * is_telling}rows, most steeply " if growing[1:] else ""
        text = f"The error grows as an episode goes on {among}in {{steepest}}: "
        text += "{times:factor} times, to {error}."
        about = [row for _, _, row in growing]
        yield Claim("growth", about, text, count=len(about), steepest=row, times=times, error=error)


# Executions, from rows that differ in nothing else

_CLEARLY, _ALIKE = 2.0, 1.5
"""Ratios of errors: one that reordering alone does not reach, and one that it stays within."""


def _pairs(rows: list[Row], first: str, second: str) -> list[tuple[Row, Row]]:
    by_key = {row.key: row for row in rows}
    others = ((row, by_key.get(row.key._replace(execution=second))) for row in rows if row.execution == first)
    return [(row, other) for row, other in others if other is not None]


def _above(high: float | None, low: float | None, ratio: float) -> bool:
    return high is not None and low is not None and high > ratio * low


def _suggests_the_cache(row: Row) -> bool:
    entry = catalog.BACKENDS.get(row.backend)
    multiplies_in_torch = entry is None or entry.flags == "cuda.matmul"
    # A bias is cached too, and its gradient may be the worst by a little.
    is_among_the_worst = not _above(row.grad_rel_error, row.grad_hh_error, _ALIKE)
    return multiplies_in_torch and is_among_the_worst and _above(row.grad_hh_error, row.rel_error, _CLEARLY)


def weight_cache(rows: Rows) -> Iterator[Claim]:
    uncached = {row.key: other for row, other in _pairs(rows.stable, "autocast", "autocast-nocache")}
    advice = (
        "Pass cache_enabled=False to torch.autocast. Its weight cache sums every step's gradient in 16 bits, "
        "and in {rows} the step's weight gradient is off by {error}"
    )
    for row in (row for row in rows.stable if row.execution == "autocast"):
        other = uncached.get(row.key)
        if other and _above(row.grad_hh_error, other.grad_hh_error, _CLEARLY):
            text = advice + ", against {uncached} without the cache."
            yield Claim("execution", row, text, error=row.grad_hh_error, uncached=other.grad_hh_error)
        elif not other and _suggests_the_cache(row):
            text = advice + ". Confirm that cause with --executions autocast,autocast-nocache."
            yield Claim("execution", row, text, error=row.grad_hh_error)


def promotion(rows: Rows) -> Iterator[Claim]:
    narrow = [row for row in rows.stable if row.mode in MODES and MODES[row.mode].is_16_bit]
    with_casts = {eager.key: row.rel_error for row, eager in _pairs(narrow, "compile-casts", "eager")}
    for row, eager in _pairs(narrow, "compile", "eager"):
        if not _above(eager.rel_error, row.rel_error, _CLEARLY):
            continue
        text = (
            "Compiled code is nearer the truth than eager, and so disagrees with it: the error is {error} in "
            "{rows}, against {eager}. It keeps chains of pointwise operations in fp32, where eager rounds "
            "after each. Inductor's emulate_precision_casts {outcome}"
        )
        outcome, casts = "is meant to keep eager's roundings", with_casts.get(eager.key)
        if casts is not None:
            differs = _above(casts, eager.rel_error, _ALIKE) or _above(eager.rel_error, casts, _ALIKE)
            outcome = f"{'did not restore' if differs else 'restored'} eager's error"
        text += ": test it with --executions eager,compile,compile-casts." if casts is None else " ({casts})."
        errors = {"error": row.rel_error, "eager": eager.rel_error, "casts": casts}
        yield Claim("execution", row, text, (), outcome=outcome, **errors)


def vmap(rows: Rows) -> Iterator[Claim]:
    # vmap reaches a 16-bit mode through autocast, so the autocast row is the closer match.
    nearest = {a.key: (a, b) for name in ("eager", "autocast") for a, b in _pairs(rows.sound, "vmap", name)}
    for row, other in nearest.values():
        if len({row.output_dtype, other.output_dtype} - {None}) == 2:
            text = "The output is {dtype} in {rows}, but {plain} under {other}. Cast it where that matters."
            dtypes = {"dtype": row.output_dtype, "plain": other.output_dtype}
            yield Claim("execution", row, text, (), other=other.execution, **dtypes)
    for row, other in _pairs(rows.stable, "vmap", "autocast"):
        if _above(other.rel_error, row.rel_error, _CLEARLY):
            text = (
                "vmap changes what autocast does: the error is {error} in {rows}, against {plain} without "
                "vmap. A known cause is that a linear layer with a bias then returns fp32."
            )
            yield Claim("execution", row, text, error=row.rel_error, plain=other.rel_error)
