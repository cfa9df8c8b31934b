"""What differs between saved reports, on a terminal: their environments, their workloads and their rows."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from rich.console import Console

from rnncheck.gate.baseline import conditions
from rnncheck.metrics import FP32_GRADE, METRICS, Metric
from rnncheck.render import overview, tables
from rnncheck.render.terminal import bullets, draw, heading, say
from rnncheck.schema.labels import check_name, product_title, setting
from rnncheck.schema.report import Report, Workload
from rnncheck.schema.row import Row
from rnncheck.text import MISSING, Table, factor, listing, number
from rnncheck.verdict.rows import Rows

Facts = Mapping[str, object]
Lines = dict[tuple[str, str], list[Row | None]]
"""The same row in each report, by its place and its setting."""

# A workload's other fields are what the audit found, not what it was given.
_FOUND = {"dynamics", "amplification", "horizon", "long_dynamics", "backends", "modes", "notes"}
_FOUND |= {"median_episode", "longest_episode", "floor_kl", "language_model"}
_MOVED = 1.5
"""The factor that counts as a change. Reordering sums moves an error by less."""
_SHOWN_DIGITS_OF_A_HASH = 8
_HEADLINES = [metric for metric in METRICS.values() if metric.headline]


def _letter(n: int) -> str:
    """A report's name: A, B and so on, and then numbers."""
    return chr(ord("A") + n) if n < 26 else str(n + 1)


def _place(reports: Sequence[Report], workload: str, cell: str) -> str:
    """What pairs workloads: a sweep's go by name, and lone ones are paired whatever their names."""
    return f"{workload} {cell}" if any(report.is_sweep for report in reports) else cell


def _differing(facts: Sequence[Facts | None]) -> dict[str, tuple[str, ...]]:
    """Each report's value of the facts that are not the same in all. None is a report that has no say."""
    present = [each for each in facts if each is not None]
    return {
        name: tuple(tables.word(each.get(name) if each else None) for each in facts)
        for name in dict.fromkeys(name for each in present for name in each)
        if len({str(each.get(name)) for each in present}) > 1
    }


def _workload_facts(report: Report, workload: Workload) -> Facts:
    facts = workload.model_dump(exclude=_FOUND | {"name", "cell", "sizes"}) | workload.sizes
    for name in ("weights_hash", "inputs_hash"):
        facts[name] = getattr(workload, name)[:_SHOWN_DIGITS_OF_A_HASH]
    if model := workload.language_model:
        facts |= model.model_dump(include={"family", "prompt_tokens", "sampled"})
    for asked in report.config.workloads:
        if asked.name == workload.name:
            facts |= {"seed": asked.seed, "reset_prob": asked.reset_prob}
    return facts


def _workload_differences(reports: Sequence[Report]) -> dict[str, tuple[str, ...]]:
    """The facts of workloads that differ. A difference that every workload and cell has is given once."""
    by_place: dict[str, list[Facts | None]] = defaultdict(lambda: [None] * len(reports))
    for n, report in enumerate(reports):
        for workload in report.workloads:
            by_place[_place(reports, workload.name, workload.cell)][n] = _workload_facts(report, workload)
    places, differences = defaultdict(list), {}
    for place, facts in by_place.items():
        if None in facts:
            differences[place] = tuple(MISSING if each is None else "audited" for each in facts)
        for difference in _differing(facts).items():
            places[difference].append(place)
    for (name, values), where in places.items():
        differences[name if len(where) == len(by_place) else f"{name} ({listing(where, 3)})"] = values
    return differences


def _paired_rows(reports: Sequence[Report]) -> Lines:
    """The reports' rows side by side. One that is a mere copy in every report is left out."""

    def key(row: Row) -> tuple[str, str]:
        return _place(reports, row.workload, row.cell), setting(row)

    own = dict.fromkeys(key(row) for report in reports for row in Rows(report).named)
    places = [place for place, _ in own]
    by_key = [{key(row): row for row in report.rows} for report in reports]
    ordered = sorted(own, key=lambda name: places.index(name[0]))
    return {name: [rows.get(name) for rows in by_key] for name in ordered}


def _has(row: Row | None, metric: Metric) -> bool:
    return row is not None and (getattr(row, metric.field) is not None or metric.field in row.not_finite)


def _cell(row: Row | None, metric: Metric) -> str:
    if row and (row.wrong or row.status != "ok"):
        return tables.status(row)
    if row and _has(row, metric):
        return tables.figure(metric, metric.field, row) + tables.mark(row)
    return MISSING


def _figures(group: str, lines: Lines) -> Table:
    every_row = [row for line in lines.values() for row in line]
    metrics = [m for m in _HEADLINES if m.group == group and any(_has(row, m) for row in every_row)]
    lines = {name: line for name, line in lines.items() if any(_has(r, m) for r in line for m in metrics)}
    keys = {"": [place for place, _ in lines], "setting": [name for _, name in lines]}
    values = {
        f"{tables.on_two_lines(metric.label)}\n{_letter(n)}": [_cell(row, metric) for row in column]
        for metric in metrics
        for n, column in enumerate(zip(*lines.values(), strict=True))
    }
    shown = (row for row in every_row if row and any(_has(row, metric) for metric in metrics))
    return Table(group, keys, values, tables.mark_notes(shown))


def _observed(row: Row) -> dict[str, str | None]:
    found = {"it": tables.status(row).replace(MISSING, "ok"), "the output": row.output_dtype}
    found |= {f"the {check_name(check)} check": status for check, status in row.checks.items()}
    for name, read in row.products.items():
        has_bits = read.rounding in ("nearest", "truncate") and read.bits
        found[f"the {product_title(name)}"] = f"{read.rounding} {read.bits}" if has_bits else read.rounding
    return found


def _changes(old: Row, new: Row) -> Iterator[str]:
    befores, nows = _observed(old), _observed(new)
    for name, was in befores.items():
        if was and nows.get(name) not in (None, was):
            yield f"{name} went from {was} to {nows[name]}"
    if befores["it"] != "ok" or nows["it"] != "ok":
        return
    for metric in _HEADLINES:
        before, now = getattr(old, metric.field), getattr(new, metric.field)
        if before is not None and metric.field in new.not_finite:
            yield f"{metric.field} is no longer finite"
        if before is None or now is None or max(before, now) <= _MOVED * min(before, now):
            continue
        if metric.unit == "ms" and before and old.timed_steps == new.timed_steps:
            if metric.name not in old.outdated.keys() ^ new.outdated.keys():
                yield f"the {metric.label} time is {factor(now / before)} times as long"
        elif metric.baseline and not metric.signed:
            noise = FP32_GRADE**2 if metric.baseline.squared else FP32_GRADE
            if max(before, now) > noise:
                yield f"{metric.field} went from {number(before)} to {number(now)}"


def _what_changed(lines: Lines) -> Iterator[str]:
    """A sentence for each row that is clearly not what it is in the first report that has it."""
    for name, line in lines.items():
        (first, old), *later = ((n, row) for n, row in enumerate(line) if row is not None)
        for n, new in later:
            if found := listing(_changes(old, new)):
                yield f"{' '.join(name)}, from {_letter(first)} to {_letter(n)}: {found}."


def show(files: Sequence[str], reports: Sequence[Report], console: Console) -> None:
    for n, (file, report) in enumerate(zip(files, reports, strict=True)):
        when = report.created + ", incomplete" * (not report.complete)
        say(console, f"{file} ({when}): {overview.machine(report)}", first=f"{_letter(n)}: ", rest="   ")
    environments = _differing([conditions(report) for report in reports])
    for subject, facts in (("environments", environments), ("workloads", _workload_differences(reports))):
        if facts:
            columns = {_letter(n): column for n, column in enumerate(zip(*facts.values(), strict=True))}
            draw(Table(f"The {subject} differ", {"": list(facts)}, columns), console)
        else:
            console.print()
            say(console, f"The {subject} are the same.")
    lines = _paired_rows(reports)
    for group in dict.fromkeys(metric.group for metric in _HEADLINES):
        if (table := _figures(group, lines)).values:
            draw(table, console)
    heading(console, "What changed")
    is_shared = any(sum(row is not None for row in line) > 1 for line in lines.values())
    nothing = "No row that the reports share changed clearly." if is_shared else "The reports share no row."
    bullets(console, list(_what_changed(lines)) or [nothing])
