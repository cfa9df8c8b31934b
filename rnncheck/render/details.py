"""The tables behind `--details`: every figure of every distinct row."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from rnncheck.render import linear, tables
from rnncheck.render.summary import long_trend, rollout_trend
from rnncheck.schema.figures import ProductReading
from rnncheck.schema.labels import product_name
from rnncheck.schema.row import Key, Row
from rnncheck.text import MISSING, Table, decimal, filled, listing, number, sentence
from rnncheck.verdict.checks import check_name
from rnncheck.verdict.rows import Rows
from rnncheck.verdict.speed import timed

_CHECK_WORDS = {"held": "held", "violated": "VIOLATED", "not checked": "no"}
_NOISY_SHRINK = 2e-4
"""An interval that is shown, since such noise, as from 16-bit outputs, could pass for TF32's truncation."""


def detail_tables(rows: Rows, workload: str) -> list[Table]:
    lines = rows.distinct(row for row in rows.named if row.workload == workload)
    of_errors = (_drift, _by_age, _long_episode, linear.serving, linear.corners)
    makers = (*of_errors, _arithmetic, _products, _checks, _timing)
    made = [make(rows, lines) for make in makers] if lines else []
    return [table for table in made if table.values]


def _grouped_notes(rows: Rows, notes: Sequence[tuple[Row, str, str]]) -> list[str]:
    """From (row, what it is about, its words), one line for the rows that say the same of the same things."""
    subjects: dict[tuple[Key, str], list[str]] = defaultdict(list)
    for row, about, words in notes:
        subjects[row.key, words].append(about)
    noted: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for (key, words), abouts in subjects.items():
        noted[listing(abouts, 6), words] += rows.aliases(rows.originals[key])
    return [
        f"{about}, in {rows.unmarked_names(group)}: {sentence(words)}"
        for (about, words), group in noted.items()
    ]


def _drift(rows: Rows, lines: list[Row]) -> Table:
    def final(part: str, row: Row) -> str:
        return number(row.final_errors.get(part))

    state_parts = dict.fromkeys(part for row in lines for part in row.final_errors)
    shown: tables.Shown = {
        "relative\nerror": lambda row: tables.with_interval(row.rel_error, row.rel_error_ci),
        "mean signed\nerror": lambda row: tables.with_interval(row.mean_error, row.mean_error_ci),
        "worst\nrow": lambda row: number(row.worst_row_error),
        **{f"final\n{part}": partial(final, part) for part in state_parts},
        "against\nstepping": lambda row: number(row.stepping_error),
        "worst\ngradient": lambda row: tables.word(row.worst_grad),
        "step weights'\ngradient": lambda row: number(row.grad_hh_error),
        "state\ngradient": lambda row: number(row.state_grad_error),
    }
    reasons = [(row, f"No {field}", why) for row in lines for field, why in row.reasons.items()]
    return tables.table("Drift from float64", rows, lines, shown, _grouped_notes(rows, reasons))


def _curve_columns(lines: list[Row], curve: str, axis: str) -> tables.Shown:
    """Error and gain in three windows. `curve` is the prefix of a row's fields."""

    def point(figure: str, end: int, row: Row) -> str:
        ends, values = (getattr(row, f"{curve}_{name}") for name in ("steps", figure))
        return number(dict(zip(ends, values, strict=True)).get(end))

    all_ends = [getattr(row, f"{curve}_steps") for row in lines]
    picked = sorted({ends[max(0, len(ends) - back)] for ends in all_ends if ends for back in (7, 4, 1)})
    return {
        f"{title}\n{axis}{end}": partial(point, figure, end)
        for title, figure in (("error", "rel_error"), ("gain", "gain"))
        for end in picked
    }


def _by_age(rows: Rows, lines: list[Row]) -> Table:
    lines = [row for row in lines if row.status == "ok" and (row.age_steps or row.curve_steps)]
    has_ages = any(row.age_steps for row in lines)
    curve, axis = ("age", "age ") if has_ages else ("curve", "t=")
    shown = {**_curve_columns(lines, curve, axis), "trend": rollout_trend}
    note = "A figure is for the window of steps that ends there."
    if has_ages:
        note += " The age is the number of steps since the last reset."
    return tables.table("Accumulation", rows, lines, shown, [note])


def _long_episode(rows: Rows, lines: list[Row]) -> Table:
    lines = [row for row in lines if row.long_curve_steps]
    shown: tables.Shown = {
        **_curve_columns(lines, "long_curve", "t="),
        "growth": lambda row: tables.times(row.long_growth),
        "trend": partial(long_trend, rows),
    }
    note = "Growth is the error of the last half over that of steps 9 to 16."
    return tables.table("The long episode", rows, lines, shown, [note])


def _dtype(names: str | None) -> str:
    return tables.word(names).replace("bfloat", "bf").replace("float", "fp")


def _yes_or_no(answer: bool | None) -> str:
    return MISSING if answer is None else "yes" if answer else "no"


def _arithmetic(rows: Rows, lines: list[Row]) -> Table:
    shown: tables.Shown = {
        "set to": lambda row: tables.word(row.ran),
        "as set": lambda row: "no" if row.mismatch else MISSING,
        "one-step\nerror": lambda row: number(row.step_rel_error),
        "out": lambda row: _dtype(row.output_dtype),
        "forward\nproducts": lambda row: _dtype(row.forward_dtype),
        "backward\nproducts": lambda row: _dtype(row.backward_dtype),
        "repeat\nnoise": lambda row: number(row.repeat_noise),
        "in\ngradients": lambda row: number(row.grad_repeat_noise),
        "batch\ninvariant": lambda row: _yes_or_no(row.batch_invariant),
    }
    copies = [row for row in rows.report.rows if row.mode != rows.originals[row.key].mode]
    notes = tables.row_notes(rows, (row for row in copies if row.workload == lines[0].workload))
    if any(row.batch_invariant is not None for row in lines):
        notes.append("Batch invariant: a sequence has the same bits alone as in a batch, and step by step.")
    return tables.table("Observed arithmetic", rows, lines, shown, notes)


def _shrink(read: ProductReading) -> str:
    return tables.with_interval(
        read.shrink, read.shrink_ci if (read.shrink_ci or 0) > _NOISY_SHRINK else None
    )


def _products(rows: Rows, lines: list[Row]) -> Table:
    """A line for each product, of which a cell may have many."""
    found = [(row, product_name(name), read) for row in lines for name, read in row.products.items()]
    keys = tables.key_columns(rows, [row for row, _, _ in found]) | {
        "product": [name for _, name, _ in found]
    }
    values = {
        "rounding": [tables.word(read.rounding) for _, _, read in found],
        "bits": [tables.word(read.bits) for _, _, read in found],
        "shrink": [_shrink(read) for _, _, read in found],
    }
    notes = [
        "Bits are those of the mantissa, or of a quantised tensor's range. The shrink is the share by which "
        "a product comes out too small or too large.",
        *_grouped_notes(rows, [(row, name, read.reason) for row, name, read in found if read.reason]),
        *tables.mark_notes(lines),
    ]
    return Table("Products", keys, filled(values), notes)


def _checks(rows: Rows, lines: list[Row]) -> Table:
    def status(check: str, row: Row) -> str:
        found = row.checks.get(check)
        return (
            MISSING if found is None else "informs" if check in row.informing_checks else _CHECK_WORDS[found]
        )

    lines = [row for row in lines if row.checks]
    names = dict.fromkeys(check for row in lines for check in row.checks)
    shown = {check.replace("_", "\n"): partial(status, check) for check in names}
    legend = '"no" is not checked. "informs" is violated, where the workload does not depend on it.'
    notes = [(row, check_name(check), note) for row in lines for check, note in row.check_notes.items()]
    return tables.table("Checks", rows, lines, shown, [legend, *_grouped_notes(rows, notes)])


def _timing(rows: Rows, lines: list[Row]) -> Table:
    def time(which: str, row: Row) -> str:
        ms, spread = getattr(row, f"{which}_ms"), getattr(row, f"{which}_spread")
        return decimal(ms) + ("" if ms is None or spread is None else f" ({spread:.0%})")

    def rate(which: str, row: Row) -> str:
        return number(getattr(row, f"{which}_steps_per_s"))

    def saved_speedup(which: str, row: Row) -> str:
        return tables.times(getattr(row, f"{which}_speedup"))

    def mebibytes(which: str, row: Row) -> str:
        size = getattr(row, f"{which}_peak_bytes")
        return decimal(size and size / 2**20)

    lines = timed(lines)
    figures = {"ms": time, "steps/s": rate, "speed-up": saved_speedup, "MiB": mebibytes}
    shown: dict[str, Callable[[Row], str]] = {
        f"{title}\n{unit}": partial(show, which)
        for which, title in (("forward", "fwd"), ("train", "train"))
        for unit, show in figures.items()
    }
    shown["compile\ns"] = lambda row: MISSING if row.compile_s is None else f"{row.compile_s:.1f}"
    note = "Median time (interquartile spread)."
    if over := listing(row.speedup_over for row in lines if row.speedup_over):
        note += f" Speed-ups are over {over}, as baselines hold them."
    return tables.table("Timing", rows, lines, shown, [note])
