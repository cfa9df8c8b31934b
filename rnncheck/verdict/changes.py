"""What differs between saved reports: their environments, their workloads and their rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from rnncheck.gate.baseline import conditions
from rnncheck.metrics import FP32_GRADE
from rnncheck.schema.labels import product_name, setting
from rnncheck.schema.report import Report, Workload
from rnncheck.schema.row import Key, Row
from rnncheck.text import factor, listing, number
from rnncheck.verdict.checks import check_name
from rnncheck.verdict.rows import Rows

Facts = Mapping[str, str]

# A workload's other fields are what the audit found, not what it was given.
_FOUND = {"dynamics", "amplification", "horizon", "long_dynamics", "backends", "modes", "notes"}
_FOUND |= {"median_episode", "longest_episode"}
_MOVED = 1.5
"""Reordering sums moves an error by less than this factor."""
_SHOWN_DIGITS_OF_A_HASH = 8
_ERRORS = {"rel_error": "error", "grad_rel_error": "gradient error", "long_rel_error": "long episode's error"}
_TIMES = {"forward_ms": "forward time", "train_ms": "training time"}


def letter(n: int) -> str:
    """A, B and so on, and then numbers."""
    return chr(ord("A") + n) if n < 26 else str(n + 1)


def _as_text(facts: Mapping[str, object]) -> dict[str, str]:
    return {name: str(value) for name, value in facts.items() if value is not None}


def environment_facts(report: Report) -> Facts:
    return _as_text(conditions(report))


def _workload_facts(report: Report, workload: Workload) -> Facts:
    facts = workload.model_dump(exclude=_FOUND | {"name", "cell", "sizes"}) | workload.sizes
    for name in ("weights_hash", "inputs_hash"):
        facts[name] = getattr(workload, name)[:_SHOWN_DIGITS_OF_A_HASH]
    for asked in report.config.workloads:
        if asked.name == workload.name:
            facts |= {"seed": asked.seed, "reset_prob": asked.reset_prob}
    return _as_text(facts)


def differing(facts: Sequence[Facts | None]) -> dict[str, list[str | None]]:
    """By name, each report's value, where they are not all the same. None is a report that has no say."""
    present = [each for each in facts if each is not None]
    names = dict.fromkeys(name for each in present for name in each)
    return {
        name: [each.get(name) if each else None for each in facts]
        for name in names
        if len({each.get(name) for each in present}) > 1
    }


@dataclass(frozen=True)
class Paired:
    """Reports side by side. Lone workloads are paired whatever their names, and a sweep's by name."""

    reports: Sequence[Report]

    @property
    def by_name(self) -> bool:
        return any(len({workload.name for workload in report.workloads}) > 1 for report in self.reports)

    def place(self, workload: str, cell: str) -> str:
        return f"{workload} {cell}" if self.by_name else cell

    def workloads(self) -> dict[str, list[Facts | None]]:
        found: dict[str, list[Facts | None]] = {}
        for n, report in enumerate(self.reports):
            for workload in report.workloads:
                line = found.setdefault(self.place(workload.name, workload.cell), [None] * len(self.reports))
                line[n] = _workload_facts(report, workload)
        return found

    def rows(self) -> dict[Key, list[Row | None]]:
        """Each report's row for each key. A row that is a mere copy in every report is left out."""
        found: dict[Key, list[Row | None]] = {}
        own_lines = set()
        for n, report in enumerate(self.reports):
            named = {row.key for row in Rows(report).named}
            for row in report.rows:
                key = row.key if self.by_name else row.key._replace(workload="")
                found.setdefault(key, [None] * len(self.reports))[n] = row
                if row.key in named:
                    own_lines.add(key)
        places = list(dict.fromkeys(key[:2] for key in found))
        keys = sorted((key for key in found if key in own_lines), key=lambda key: places.index(key[:2]))
        return {key: found[key] for key in keys}

    def name(self, key: Key) -> str:
        return f"{self.place(key.workload, key.cell)} {setting(key)}"

    def changes(self) -> list[str]:
        """A sentence for each row that is clearly not what it is in the first report that has it."""
        sentences = []
        for key, line in self.rows().items():
            (first, old), *later = ((n, row) for n, row in enumerate(line) if row is not None)
            for n, new in later:
                if found := listing(_changes(old, new)):
                    sentences.append(f"{self.name(key)}, from {letter(first)} to {letter(n)}: {found}.")
        return sentences


def _state(row: Row) -> str:
    if row.wrong or row.status != "ok":
        return "wrong" if row.wrong else row.status
    return "chaotic" if row.dynamics == "chaotic" else "ok"


def _observed(row: Row) -> dict[str, str]:
    found: dict[str, str] = {f"the {check_name(check)} check": status for check, status in row.checks.items()}
    for name, read in row.products.items():
        if read.rounding is not None:
            has_bits = read.rounding in ("nearest", "truncate") and read.bits
            found[f"the {product_name(name)} product"] = read.rounding + f" {read.bits}" * bool(has_bits)
    return _as_text({**found, "the output": row.output_dtype})


def _moved(before: float | None, now: float | None) -> bool:
    return before is not None and now is not None and max(before, now) > _MOVED * min(before, now)


def _changes(old: Row, new: Row) -> Iterator[str]:
    if _state(old) != _state(new):
        yield f"it went from {_state(old)} to {_state(new)}"
    befores, nows = _observed(old), _observed(new)
    for name in befores:
        if name in nows and befores[name] != nows[name]:
            yield f"{name} went from {befores[name]} to {nows[name]}"
    if _state(old) != "ok" or _state(new) != "ok":
        return
    for field, name in _ERRORS.items():
        before, now = getattr(old, field), getattr(new, field)
        if _moved(before, now) and max(before, now) > FP32_GRADE:
            yield f"the {name} went from {number(before)} to {number(now)}"
    for field, name in _TIMES.items():
        before, now = getattr(old, field), getattr(new, field)
        if before and _moved(before, now) and old.timed_steps == new.timed_steps:
            yield f"the {name} is {factor(now / before)} times as long"
