"""Rows against those of an earlier report."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from rnncheck.config.model import Gate
from rnncheck.errors import InputError
from rnncheck.gate import linear
from rnncheck.gate.findings import Findings
from rnncheck.schema.labels import setting
from rnncheck.schema.report import Report, Workload
from rnncheck.schema.row import Key, Row, error_figures, product_field
from rnncheck.text import apart, decimal, listing, number

_SIZES = ("batch", "steps", "input_size", "hidden", "layers", "bidirectional", "draws")
_IDENTITY = ("cell", *_SIZES, "weights_hash", "inputs_hash")
_ERRORS = ("rel_error", "grad_rel_error")
_GRADIENTS = ("grad_rel_error", "grad_hh_error")


def _differing(old: Workload, new: Workload) -> list[str]:
    return [name for name in _IDENTITY if getattr(old, name) != getattr(new, name)]


def _refusal(old: Workload, new: Workload) -> InputError:
    names = _differing(old, new)
    sizes = [f"{n} {getattr(old, n)} there, {getattr(new, n)} here" for n in names if not n.endswith("_hash")]
    cause = "; ".join(sizes) or f"its {listing(name.removesuffix('_hash') for name in names)} differ"
    return InputError(
        f"the baseline is of another workload than {new.name!r} ({cause}). "
        "Run the baseline's workload, or record a new baseline."
    )


def rows_of(baseline: Report, report: Report) -> dict[Key, Row]:
    """The baseline's rows, under the keys that they have in `report`. Refuses another workload.

    Workloads are paired by content, so one may be renamed.
    """
    if not baseline.rows:
        raise InputError("the baseline has no rows. Record a new one.")
    olds = {(old.name, old.cell): old for old in baseline.workloads}
    names: dict[tuple[str, str], str] = {}
    for new in report.workloads:
        namesake = olds.get((new.name, new.cell))
        equal = [old for old in (namesake, *olds.values()) if old and not _differing(old, new)]
        if equal:
            names.setdefault((equal[0].name, new.cell), new.name)
        elif namesake:
            raise _refusal(namesake, new)
    if report.workloads and not names:
        new = report.workloads[0]
        raise _refusal(min(olds.values(), key=lambda old: len(_differing(old, new))), new)
    renamed = {
        row.key._replace(workload=names[row.workload, row.cell]): row
        for row in baseline.rows
        if (row.workload, row.cell) in names
    }
    return {row.key: row for row in baseline.rows if (row.workload, row.cell) not in names} | renamed


def conditions(report: Report) -> dict[str, object]:
    """The versions, the device and the settings under which all of its rows ran."""
    environment = report.environment
    plain = environment.model_dump(exclude={"flags", "variables"})
    settings = {"projection": report.config.matrix.projection, "collect": report.config.run.collect}
    return plain | environment.flags | environment.variables | settings


def differences(baseline: Report, report: Report) -> list[str]:
    old, new = conditions(baseline), conditions(report)
    if "onnxruntime" not in baseline.environment.model_fields_set:  # The first reports did not record it.
        del old["onnxruntime"], new["onnxruntime"]
    return [
        f"{name}: {old.get(name) or 'none'} -> {new.get(name) or 'none'}"
        for name in old | new
        if old.get(name) != new.get(name)
    ]


def judge(row: Row, old: Row | None, workload: Workload, gate: Gate, findings: Findings) -> bool:
    """Hold a row to its earlier self. False if the two cannot be compared."""
    if old is None:
        problem = "the baseline has no such row: record a new baseline"
    elif old.wrong or not (old.status == "ok" or (old.status, old.dynamics) == ("nonfinite", "chaotic")):
        problem = f"the baseline's row is {'wrong' if old.wrong else old.status}: record a new baseline"
    elif old.emulated != row.emulated:
        problem = f"the baseline's row was {'emulated' if old.emulated else 'measured'}, and this one is not"
    else:
        _Comparison(row, old, workload, gate, findings).run()
        return True
    findings.undecided(row.key, problem)
    return False


def _runs(row: Row, name: str, value: float) -> list[float]:
    """A figure's `value`, and then its values in the row's reruns."""
    return [value, *(each for each in row.reruns.get(name, ()) if each is not None)]


def _noise(row: Row, name: str) -> float:
    """How far apart two runs are, in the outputs or the gradients that the figure is taken of."""
    return (row.grad_repeat_noise if name in _GRADIENTS else row.repeat_noise) or 0.0


def _observed(row: Row) -> dict[str, Any]:
    # The bits of a product that rounds by a scale are an estimate.
    estimated = [name for name, read in row.products.items() if read.rounding == "quantised"]
    bits = row.product_figures("bits") | dict.fromkeys(product_field(name, "bits") for name in estimated)
    return row.product_figures("rounding") | bits | {"output_dtype": row.output_dtype}


def _scatter(values: int, deviations: int = 4) -> float:
    """By what share chance may move a figure that rests on so many values, which are far from independent."""
    return max(0.25, deviations / math.sqrt(values))


@dataclass(frozen=True)
class _Comparison:
    row: Row
    old: Row
    workload: Workload
    gate: Gate
    findings: Findings

    def run(self) -> None:
        row, old, findings = self.row, self.old, self.findings
        if old.rel_error is None:
            findings.undecided(
                row.key, "the baseline's row has no rel_error: record a new baseline", "rel_error"
            )
        chaotic = "chaotic" in (row.dynamics or self.workload.dynamics, old.dynamics)
        for name, before, now in self._pairs(lambda each: error_figures(each, each)):
            if not chaotic:
                self._hold_size(name, before, now)
            elif name in _ERRORS:
                findings.undecided(row.key, f"{name} cannot be judged on a chaotic workload", name)
        for name, before, now in self._pairs(_observed):
            message = f"{name} changed from {before} to {now}"
            findings.check(row.key, now == before, message, name, str(now), str(before))
        self._hold_checks()
        linear.hold(row, old, self.gate, findings)

    def _pairs(self, figures: Callable[[Row], Mapping[str, Any]]) -> Iterator[tuple[str, Any, Any]]:
        """Each figure that both rows have, with its earlier and its present value."""
        olds, news = figures(self.old), figures(self.row)
        for name in {**olds, **news}:
            before, now = olds.get(name), news.get(name)
            if before is not None and now is not None:
                yield name, before, now
            elif before is not None:
                self.findings.undecided(
                    self.row.key, f"{name} is in the baseline, but was not measured now", name
                )
            elif now is not None and name != "rel_error":
                self.findings.notes.append(f"Where the baseline has no {name}, it was not compared.")

    def _worst_before(self, name: str, before: float, sign: float = 1.0) -> float:
        """Of the baseline's runs. A gain is excused only by one of the same sign."""
        return max(0.0, *(sign * each for each in _runs(self.old, name, before)))

    def _limit(self, name: str, before: float) -> float:
        workload, ratio = self.workload, self.gate.baseline_ratio
        usual = self._worst_before("rel_error", self.old.rel_error or 0.0)
        if name in _ERRORS:
            limit = before * ratio
        elif name == "grad_hh_error":  # It can double unseen behind another gradient's error.
            limit = max(before, usual) * ratio
        elif name == "gain":  # An unbiased row's gain is near zero, so its error sets the scale.
            chance = _scatter(workload.batch * workload.hidden * workload.steps)
            limit = max(before * ratio, before + usual * max((ratio - 1) / 2, chance))
        else:
            values = workload.hidden * (workload.steps if name == "worst_row_error" else workload.batch)
            limit = max(before, usual) * ratio * (1 + _scatter(values, 2))
        return max(limit, self.gate.baseline_floor)

    def _hold_size(self, name: str, before: float, now: float) -> None:
        """Where the baseline differs between runs, the row's runs are held to the worst of the baseline's.

        The row passes if their mean is within the limit, and fails if every one of them is beyond it.
        """
        noise, has_reruns = _noise(self.old, name), name in self.old.reruns
        runs = _runs(self.row, name, now) if noise or has_reruns else [now]
        sign = math.copysign(1.0, fmean(runs))
        sizes, worst = [sign * each for each in runs], self._worst_before(name, before, sign)
        limit = self._limit(name, worst)
        # A baseline of one run may have been lucky, by as much as two runs differ.
        luck = 0.0 if has_reruns else max(noise, max(sizes) - min(sizes))
        if fmean(sizes) > limit and min(sizes) <= self._limit(name, worst + luck):
            found, allowed = apart(fmean(runs), limit)
            message = (
                f"{name} averages {found}, and the baseline's limit is {allowed}, but the row differs so "
                "much between runs that this may be chance"
            )
            advice = "" if has_reruns or len(runs) == 1 else ". Record a new baseline, which keeps every run"
            return self.findings.undecided(self.row.key, message + advice, name)
        found, allowed = apart(now, limit)
        times = f"{decimal(now / before)} times" if now * before > 0 else "up from"
        message = f"{name} is {found}, {times} the baseline's {number(before, 3)}; the limit is {allowed}"
        self.findings.check(self.row.key, fmean(sizes) <= limit, message, name, now, limit)

    def _hold_checks(self) -> None:
        row, findings = self.row, self.findings
        for check, before in self.old.checks.items():
            now, metric = row.checks.get(check, "not checked"), f"checks.{check}"
            if before != "held":
                continue
            message = (
                f"the {check} check held in the baseline, and is now {now}: {row.check_notes.get(check)}"
            )
            if now == "not checked":
                findings.undecided(row.key, message, metric)
            elif now == "violated" and not row.wrong:
                findings.fail(row.key, message, metric, now, before)


def judge_speed(
    key: Key, rows: Mapping[Key, Row], olds: Mapping[Key, Row], gate: Gate, findings: Findings
) -> None:
    """Compare a row's speed-ups, each taken within its own run, so that a slower host does not count."""
    assert gate.max_slowdown is not None
    row, old = rows[key], olds[key]
    if row.speedup_over is None or old.speedup_over is None:
        findings.undecided(key, "speed cannot be judged: the row was not timed in both runs")
        return
    over = [_yardstick(key, timed, row.speedup_over) for timed in (rows, olds)]
    if row.speedup_over != old.speedup_over or None in over:
        findings.undecided(key, "speed cannot be judged: the two runs took speed-ups over different rows")
    elif over[0] is not row:
        for which in ("forward", "train"):
            metric = f"{which}_speedup"
            before, now = getattr(old, metric), getattr(row, metric)
            if before is not None and now is not None:
                spreads = [getattr(timed, f"{which}_spread") for timed in (row, old, *over)]
                least = before / gate.max_slowdown
                findings.check_speedup(row, metric, now, least, spreads, gate.max_timing_spread)
            elif before is not None or which == "forward":
                findings.undecided(key, f"{metric} was not measured in both runs", metric)
    elif not any(other[:2] == key[:2] and other != key and rows[other].forward_ms for other in rows):
        findings.undecided(key, "speed cannot be judged: no second row was timed to take a ratio with")


def _yardstick(key: Key, rows: Mapping[Key, Row], name: str) -> Row | None:
    """The first timed row beside `key`, if it is the one that `name` says."""
    first = next((row for other, row in rows.items() if other[:2] == key[:2] and row.forward_ms), None)
    return first if first and name in (setting(first), f"{first.backend} {first.mode}") else None
