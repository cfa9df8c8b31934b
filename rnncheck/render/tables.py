"""A report's tables, which the terminal, Markdown and HTML all draw. Columns follow the metric table."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from rnncheck.metrics import METRICS, Metric
from rnncheck.schema.labels import check_name, product_name, setting
from rnncheck.schema.row import PASSES, Key, Pass, Row
from rnncheck.text import (
    MISSING,
    Table,
    decimal,
    factor,
    filled,
    grouped,
    listing,
    number,
    percent,
    sentence,
    size,
)
from rnncheck.verdict.drift import Course, course, long_course
from rnncheck.verdict.rows import Rows, by_place, timed, yardstick

Shown = dict[str, Callable[[Row], str]]
"""The function that gives a row's cell, by the column's name."""

_ROLLOUT, _LONG, _POLICY, _TIME = "Against float64", "The long episode", "The policy", "Time, in ms"
_GROUPS = list(dict.fromkeys(metric.group for metric in METRICS.values()))
_INTERVALS = {"weights": "draws of the weights", "inputs": "the inputs only"}
_CHECK_WORDS = {"held": "held", "violated": "VIOLATED", "not checked": "no"}
_ANSWERS = {None: MISSING, True: "yes", False: "no"}
_NOISY_SHRINK = 2e-4
"""An interval that is shown, since such noise, as from 16-bit outputs, could pass for TF32's truncation."""


# Cells


def word(value: object) -> str:
    return MISSING if value is None else str(value)


def times(ratio: float | None) -> str:
    return MISSING if ratio is None else f"{factor(ratio)}x"


def _with_interval(value: float | None, half_width: float | None) -> str:
    return number(value) + ("" if value is None or half_width is None else f"±{number(half_width, 1)}")


_UNITS: dict[str, Callable[[float | None], str]] = {
    "": number,
    "times": times,
    "share": percent,
    "ms": decimal,
}


def figure(metric: Metric, name: str, row: Row, with_interval: bool = False) -> str:
    """The row's figure of that name, such as `final_errors.h`."""
    value = metric.figures(row).get(name)
    if name in row.not_finite:
        return "not finite"
    if with_interval and (half_width := getattr(row, f"{name}_ci", None)) is not None:
        return _with_interval(value, half_width)
    return _UNITS[metric.unit](value)


def status(row: Row) -> str:
    if row.wrong:
        return "wrong"
    return row.status if row.status != "ok" else "chaotic" if row.dynamics == "chaotic" else MISSING


def _trend(found: Course | None) -> str:
    if found is None:
        return MISSING
    return f"{found.shape} {times(found.times)}" if found.times else found.shape


def _rollout_trend(row: Row) -> str:
    return _trend(course(row)) if status(row) in (MISSING, "wrong") else MISSING


def _long_trend(rows: Rows, row: Row) -> str:
    if row.long_rel_error is None:
        return MISSING
    return _trend(long_course(row)) if rows.long_episode_counts(row) else "chaotic"


def mark(row: Row) -> str:
    return "*" * row.emulated + "†" * row.upper_bound


def remarks(row: Row) -> str:
    return " (yours)" * row.own + " (wrong)" * bool(row.wrong)


def mark_notes(marked: Iterable[Row]) -> list[str]:
    marks = "".join(map(mark, marked))
    notes = ["* emulated: a prediction for an H100, not a measurement."] * ("*" in marks)
    notes += ["† an upper bound."] * ("†" in marks)
    return [" ".join(notes)] if notes else []


# Columns and notes


def on_two_lines(label: str) -> str:
    splits = [f"{label[:n]}\n{label[n + 1 :]}" for n, letter in enumerate(label) if letter == " "]
    return min(splits, key=lambda split: max(map(len, split.split("\n"))), default=label)


def _metric_columns(lines: Sequence[Row], group: str, headline: bool, with_intervals: bool = False) -> Shown:
    """A column for each figure of the group's headline metrics, or of its others. Products have a table."""
    shown: Shown = {}
    for metric in METRICS.values():
        if (metric.group, metric.headline) == (group, headline) and not metric.field.startswith("products."):
            for name in dict.fromkeys(name for row in lines for name in metric.figures(row)):
                label = f"{metric.label} {name.partition('.')[2]}".strip()
                shown[on_two_lines(label)] = partial(figure, metric, name, with_interval=with_intervals)
    return shown


def _key_columns(rows: Rows, lines: Sequence[Row]) -> dict[str, list[str]]:
    if rows.of_a_language_model:
        return {"state": [word(row.state_dtype) for row in lines]}
    is_sweep = len({row.workload for row in lines}) > 1
    keys = {
        **({"workload": [row.workload for row in lines]} if is_sweep else {}),
        "cell": [row.cell for row in lines],
        "backend": [",".join(alias.backend + mark(alias) for alias in rows.aliases(row)) for row in lines],
        "mode": [row.mode for row in lines],
    }
    if any(row.execution != "eager" for row in lines):
        keys["execution"] = [row.execution for row in lines]
    if any(row.state_dtype for row in lines):
        keys["state"] = [word(row.state_dtype) for row in lines]
    if any(row.own for row in lines):
        keys[""] = ["(yours)" * row.own for row in lines]
    return keys


def _table(title: str, rows: Rows, lines: Sequence[Row], shown: Shown, notes: Iterable[str] = ()) -> Table:
    """A line for each of `lines`, which are distinct computations. What has no figure is left out."""
    lines = [row for row in lines if any(show(row) != MISSING for show in shown.values())]
    values = filled({name: [show(row) for row in lines] for name, show in shown.items()})
    marked = [alias for row in lines for alias in rows.aliases(row)]
    return Table(title, _key_columns(rows, lines), values, [*notes, *mark_notes(marked)])


def _notes(rows: Rows, noted: Iterable[tuple[Row, str, str]]) -> list[str]:
    """A table's notes, from (row, subject, words). Rows that say the same of the same things share one."""
    subjects: dict[tuple[Key, str], list[str]] = defaultdict(list)
    for row, about, words in noted:
        subjects[row.key, words].append(about)
    alike: dict[tuple[str, str], list[Key]] = defaultdict(list)
    for (key, words), abouts in subjects.items():
        alike[listing(abouts, 6), words].append(key)
    return [
        f"{about}{', in ' * bool(about)}{rows.labels.rows(keys, marked=False)}: {sentence(words)}"
        for (about, words), keys in alike.items()
    ]


def _copies(rows: Rows, lines: Sequence[Row]) -> list[Row]:
    """The rows that have no line, since they are one of `lines` under a second mode's name."""
    return [row for row in rows.report.rows if row not in rows.named and rows.originals[row.key] in lines]


def _copy_notes(rows: Rows, lines: Sequence[Row]) -> list[str]:
    def stand_in(row: Row) -> str:
        original = rows.originals[row.key]
        has_its_backend = row.backend in [alias.backend for alias in rows.aliases(original)]
        return original.mode if has_its_backend else setting(original)

    return [
        f"Shown once, being the same computation as {name}: {listing(map(setting, copies))}."
        for name, copies in grouped(_copies(rows, lines), stand_in).items()
    ]


def _lines(rows: Rows, workloads: Sequence[str]) -> list[Row]:
    return rows.distinct(row for row in rows.named if row.workload in workloads)


# The summary


def summary_tables(rows: Rows, *workloads: str) -> list[Table]:
    """The few tables that give the answer, with the headline metrics."""
    if rows.of_a_language_model:
        return [_tokens(rows)]
    lines = _lines(rows, workloads)
    collectors = listing(row.collected_by or "fp32" for row in lines if row.policy_part) or "fp32"
    titles = {_POLICY: f"Policy, against {collectors} stepping"}
    others = [
        _table(titles.get(group, group), rows, lines, _metric_columns(lines, group, headline=True))
        for group in _GROUPS
        if group not in (_ROLLOUT, _LONG, _TIME)
    ]
    return [table for table in (_errors(rows, lines), *others, _throughput(lines)) if table.values]


def _errors(rows: Rows, lines: list[Row]) -> Table:
    shown = {
        "status": status,
        **_metric_columns(lines, _ROLLOUT, True),
        **_metric_columns(lines, _LONG, True),
    }
    if any(row.long_rel_error is not None for row in lines):
        shown["long\ntrend"] = partial(_long_trend, rows)
    else:
        shown["trend"] = _rollout_trend
    legend = ["Bias is the share by which outputs come out too large (+) or too small (-)."]
    if any(row.excess is not None for row in lines):
        legend.append("Times expected is the worst error over a plain implementation's in that mode.")
    noted = [(alias, "", note) for row in lines for alias in rows.aliases(row) for note in alias.notes]
    notes = [*legend, *_copy_notes(rows, lines), *_notes(rows, noted)]
    return _table("Accumulated bias, against float64", rows, lines, shown, notes)


def _times_and_speeds(column: list[Row | None], overs: list[Row | None], which: Pass) -> list[str]:
    """Each time with its speed, padded so that both line up."""
    spent = [decimal(getattr(row, f"{which}_ms", None)) for row in column]
    ratios = [row.speed(over, which) if row else None for row, over in zip(column, overs, strict=True)]
    speeds = [f" ({times(ratio)})" if ratio else "" for ratio in ratios]
    width = max(map(len, speeds))
    return [ms if ms == MISSING else ms + text.rjust(width) for ms, text in zip(spent, speeds, strict=True)]


def _throughput(lines: list[Row]) -> Table:
    """A line for each workload and setting, with the cells side by side."""
    measured = timed(lines)
    by_line = grouped(measured, lambda row: (row.workload, setting(row) + remarks(row)))
    compared = {place: peers for place, peers in by_place(measured).items() if len(peers) > 1}
    yardsticks = {place: over for place, peers in compared.items() if (over := yardstick(peers))}
    values = {}
    for cell in dict.fromkeys(row.cell for row in measured):
        column = [next((row for row in group if row.cell == cell), None) for group in by_line.values()]
        overs = [yardsticks.get((workload, cell)) for workload, _ in by_line]
        for which in PASSES:
            values[f"{cell} {which}\nms" + " (speed)" * any(overs)] = _times_and_speeds(column, overs, which)
    title = f"Throughput for {listing(str(row.timed_steps) for row in measured if row.timed_steps)} steps"
    if yardsticks:
        title += f", against {listing(map(setting, yardsticks.values()))}"
    if any(row.train_ms for row in measured):
        title += " (train is forward with backward)"
    keys = {"workload": [workload for workload, _ in by_line], "setting": [name for _, name in by_line]}
    if len(set(keys["workload"])) < 2:
        del keys["workload"]
    return Table(title, keys, filled(values))


# The details


def detail_tables(rows: Rows, workload: str) -> list[Table]:
    """The tables behind `--details`: every other figure of every distinct row."""
    if rows.of_a_language_model:
        return [table for table in _token_details(rows) if table.values]
    lines = _lines(rows, [workload])
    others = [
        _table(group, rows, lines, _metric_columns(lines, group, headline=False))
        for group in _GROUPS
        if group not in (_ROLLOUT, _POLICY)
    ]
    makers = (_intervals, _drift, _by_age, _long_episode, _arithmetic, _products, _checks, _timing)
    made = [make(rows, lines) for make in makers]
    return [table for table in (*made[:4], *others, *made[4:]) if table.values]


def _field(name: str, show: Callable[[Any], str] = word) -> Callable[[Row], str]:
    return lambda row: show(getattr(row, name))


def _intervals(rows: Rows, lines: list[Row]) -> Table:
    shown = _metric_columns(lines, _ROLLOUT, headline=True, with_intervals=True) | {
        "expected\nerror": _field("expected_error", number),
        "output\nfloor": _field("output_floor", number),
        "worst\ngradient": _field("worst_grad"),
        "furthest from\nexpected": _field("excess_figure"),
        "worst head\nis": _field("worst_head"),
    }
    kinds = [rows.report.workload_of(row).interval_over for row in lines if row.gain_ci is not None]
    covered = listing(_INTERVALS[kind] for kind in kinds if kind in _INTERVALS)
    notes = [f"± is a 95% interval over {covered}."] * bool(covered)
    if any(row.output_floor is not None for row in lines):
        notes.append("The floor is what rounding the true outputs to their dtype costs.")
    return _table("The main figures in full", rows, lines, shown, notes)


def _drift(rows: Rows, lines: list[Row]) -> Table:
    shown = _metric_columns(lines, _ROLLOUT, headline=False, with_intervals=True)
    shown |= _metric_columns(lines, _POLICY, headline=False)
    notes = _notes(rows, ((row, field, why) for row in lines for field, why in row.reasons.items()))
    if any(row.corner_errors for row in lines):
        notes.insert(0, "Hard corners are planted gates and keys. No other error includes them.")
    return _table("Drift from float64", rows, lines, shown, notes)


def _curve_columns(lines: list[Row], curve: str) -> Shown:
    """Error and bias in three windows. `curve` is the prefix of a row's fields."""

    def point(field: str, end: int, row: Row) -> str:
        return number(row.curve(curve, field).get(end))

    all_ends = [getattr(row, f"{curve}_steps") for row in lines]
    picked = sorted({ends[max(0, len(ends) - back)] for ends in all_ends if ends for back in (7, 4, 1)})
    return {
        f"{title}\nage {end}": partial(point, field, end)
        for title, field in (("error", "rel_error"), ("bias", "gain"))
        for end in picked
    }


def _by_age(rows: Rows, lines: list[Row]) -> Table:
    note = "The age is the number of steps since the last reset. A figure is for the window that ends there."
    return _table(
        "Accumulation", rows, lines, _curve_columns(lines, "age") | {"trend": _rollout_trend}, [note]
    )


def _long_episode(rows: Rows, lines: list[Row]) -> Table:
    shown: Shown = _curve_columns(lines, "long_curve") | {
        "growth": _field("long_growth", times),
        "trend": partial(_long_trend, rows),
    }
    note = "Growth is the error of the last half over that of steps 9 to 16."
    return _table("The long episode", rows, lines, shown, [note])


def _dtype(names: str | None) -> str:
    return word(names).replace("bfloat", "bf").replace("float", "fp")


def _arithmetic(rows: Rows, lines: list[Row]) -> Table:
    shown: Shown = {
        "set to": _field("ran"),
        "as set": lambda row: "no" if row.mismatch else MISSING,
        "out": _field("output_dtype", _dtype),
        "forward\nproducts": _field("forward_dtype", _dtype),
        "backward\nproducts": _field("backward_dtype", _dtype),
        "repeat\nnoise": _field("repeat_noise", number),
        "in\ngradients": _field("grad_repeat_noise", number),
        "batch\ninvariant": _field("batch_invariant", _ANSWERS.__getitem__),
        "prefix\ninvariant": _field("prefix_invariant", _ANSWERS.__getitem__),
    }
    notes = _notes(rows, ((row, "", note) for row in _copies(rows, lines) for note in row.notes))
    if any(row.batch_invariant is not None for row in lines):
        notes.append("Batch invariant: a sequence has the same bits alone as in a batch, and step by step.")
    if any(row.prefix_invariant is not None for row in lines):
        notes.append("Prefix invariant: earlier outputs keep their bits when later inputs change.")
    return _table("Observed arithmetic", rows, lines, shown, notes)


def _products(rows: Rows, lines: list[Row]) -> Table:
    """A line for each product, of which a cell may have many."""
    found = [(row, product_name(name), read) for row in lines for name, read in row.products.items()]
    keys = _key_columns(rows, [row for row, _, _ in found]) | {"product": [name for _, name, _ in found]}
    readings = [read for _, _, read in found]
    values = {
        "rounding": [word(read.rounding) for read in readings],
        "bits": [word(read.bits) for read in readings],
        "shrink": [
            _with_interval(read.shrink, read.shrink_ci if (read.shrink_ci or 0) > _NOISY_SHRINK else None)
            for read in readings
        ],
    }
    notes = [
        "Bits are those of the mantissa, or of a quantised tensor's range. The shrink is the share by which "
        "a product comes out too small or too large.",
        *_notes(rows, ((row, name, read.reason) for row, name, read in found if read.reason)),
        *mark_notes(lines),
    ]
    return Table("Products", keys, filled(values), notes)


def _checks(rows: Rows, lines: list[Row]) -> Table:
    def outcome(check: str, row: Row) -> str:
        found = _CHECK_WORDS.get(row.checks.get(check, ""), MISSING)
        return "informs" if check in row.informing_checks else found

    names = dict.fromkeys(check for row in lines for check in row.checks)
    shown: Shown = {check.replace("_", "\n"): partial(outcome, check) for check in names}
    legend = '"no" is not checked. "informs" is violated, where the workload does not depend on it.'
    noted = [(row, check_name(check), note) for row in lines for check, note in row.check_notes.items()]
    return _table("Checks", rows, lines, shown, [legend, *_notes(rows, noted)])


def _timing(rows: Rows, lines: list[Row]) -> Table:
    def time(which: str, row: Row) -> str:
        ms, spread = getattr(row, f"{which}_ms"), getattr(row, f"{which}_spread")
        return decimal(ms) + ("" if ms is None or spread is None else f" ({spread:.0%})")

    shown: Shown = {}
    for which, title in (("forward", "fwd"), ("train", "train")):
        shown[f"{title}\nms"] = partial(time, which)
        shown[f"{title}\nsteps/s"] = _field(f"{which}_steps_per_s", number)
        shown[f"{title}\nspeed-up"] = _field(f"{which}_speedup", times)
        shown[f"{title}\nMiB"] = _field(f"{which}_peak_bytes", lambda n: decimal(n and n / 2**20))
    shown["compile\ns"] = lambda row: MISSING if row.compile_s is None else f"{row.compile_s:.1f}"
    note = "Median time (interquartile spread)."
    if over := listing(row.speedup_over for row in lines if row.speedup_over):
        note += f" Speed-ups are over {over}, as baselines hold them."
    return _table("Timing", rows, timed(lines), shown, [note])


# A language model


def _tokens(rows: Rows) -> Table:
    def kl(row: Row) -> str:
        return _with_interval(row.logit_kl, row.logit_kl_ci or None) if row.status == "ok" else "not finite"

    floor, every = rows.report.workloads[0].floor_kl, rows.report.config.matrix.state_every or 1
    shown: Shown = {
        "status": lambda row: "wrong" if row.wrong else MISSING,
        "size": _field("state_bytes", size),
        "KL": kl,
        "KL over\nthe floor": lambda row: number(row.logit_kl / floor) if floor and row.logit_kl else MISSING,
        "worst\nstep": _field("worst_kl", number),
        "changed\ntokens": _field("changed_tokens", percent),
        "perplexity\nchange": _field("perplexity_change", number),
        "trend": _field("trend"),
    }
    title = "Next tokens, against an fp32 state" + f", stored every {every} steps" * (every > 1)
    note = (
        "The size is that of one sequence's states. ± is a 95% interval over the sequences. "
        f"The floor, {number(floor)}, is the KL of running the whole model in bf16."
    )
    return _table(title, rows, rows.named, shown, [note])


def _by_state(title: str, key: str, kls: Mapping[str, Mapping[str, float | None]], *notes: str) -> Table:
    """A column for each state dtype in `kls`, and a line for each key that they have KLs by."""
    names = list(dict.fromkeys(name for by_name in kls.values() for name in by_name))
    values = {dtype: [number(by_name.get(name)) for name in names] for dtype, by_name in kls.items()}
    return Table(title, {key: names}, filled(values), notes)


def _token_details(rows: Rows) -> list[Table]:
    narrow = {str(row.state_dtype): row for row in rows.named if row.state_dtype != "fp32"}
    by_layer = {dtype: row.layer_kl for dtype, row in narrow.items()}
    by_length = {
        dtype: {f"{end:,}": kl for end, kl in row.kl_by_step.items()} for dtype, row in narrow.items()
    }
    worst: Shown = {
        "99th\npercentile": _field("p99_kl", number),
        "worst\nstep": _field("worst_kl", number),
        "in\nsequence": _field("worst_kl_at", lambda at: word(at and at[0])),
        "at decoded\nstep": _field("worst_kl_at", lambda at: word(at and at[1])),
        "from\nunderflow": _field("state_underflow", percent),
    }
    note = "Each figure is the mean over the steps since the line before."
    return [
        _by_state("KL with one layer narrowed", "layer", by_layer),
        _by_state("KL against decoded length", "up to step", by_length, note),
        _table("The worst steps", rows, list(narrow.values()), worst),
    ]
