"""Rows against those of an earlier report."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from rnncheck.config.model import Gate
from rnncheck.errors import InputError
from rnncheck.gate.thresholds import Findings, is_chaotic, limits_on
from rnncheck.metrics import DEFAULT_MAX_EXCESS, METRICS, Metric
from rnncheck.schema.report import Report, Workload
from rnncheck.schema.row import PASSES, Key, Row, depends_on_call_length
from rnncheck.text import apart, decimal, listing, number

_SIZES = ("batch", "steps", "input_size", "hidden", "layers", "bidirectional", "draws")
_IDENTITY = ("cell", *_SIZES, "weights_hash", "inputs_hash")
_OTHER_VALUES = "the weights or the inputs have changed"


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
    """The baseline's rows, under the keys that they have in `report`.

    Workloads are paired by content, so one may be renamed. The user's own weights and inputs may change under
    their name, and then only what does not depend on them is compared. Any other workload is refused.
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
        elif namesake and _is_the_users(namesake) and _is_the_users(new):
            names[new.name, new.cell] = new.name
        elif namesake:
            raise _refusal(namesake, new)
    if report.workloads and not names:
        new = report.workloads[0]
        raise _refusal(min(olds.values(), key=lambda old: len(_differing(old, new))), new)

    rows = {row.key: row for row in baseline.rows if row.place not in names}
    for row in baseline.rows:
        if row.place in names:
            key = row.key._replace(workload=names[row.place])
            outdated = row.outdated | _incomparable(row, olds[row.place], report.workload_of(key))
            rows[key] = row.model_copy(update={"outdated": outdated})
    return rows


def _incomparable(row: Row, old: Workload, new: Workload) -> dict[str, str]:
    """By metric, what has changed in a row's workload so that the figure may rightly differ."""
    held = {name: metric.measured_on for name, metric in METRICS.items() if metric.baseline}
    if _differing(old, new):
        return dict.fromkeys(held, _OTHER_VALUES)
    cut = {
        "rollout": old.call_steps != new.call_steps,
        "long episode": old.long_call_steps != new.long_call_steps,
    }
    if not depends_on_call_length(row.cell, row.backend, row.mode):
        return {}
    return {name: "memory allowed calls of another length" for name, part in held.items() if cut.get(part)}


def _is_the_users(workload: Workload) -> bool:
    if workload.language_model:  # All that it has depends on the weights and the text.
        return False
    return workload.regime is None or workload.inputs is not None


def conditions(report: Report) -> dict[str, object]:
    """The versions, the device and the settings under which all of its rows ran."""
    environment = report.environment
    plain = environment.model_dump(exclude={"flags", "variables", "unrecorded"})
    matrix, run = report.config.matrix, report.config.run
    settings = {"projection": matrix.projection, "state_every": matrix.state_every, "collect": run.collect}
    return plain | environment.flags | environment.variables | settings


def differences(baseline: Report, report: Report) -> list[str]:
    old, new = conditions(baseline), conditions(report)
    unrecorded = [*baseline.environment.unrecorded, *report.environment.unrecorded]
    return [
        f"{name}: {old.get(name) or 'none'} -> {new.get(name) or 'none'}"
        for name in old | new
        if old.get(name) != new.get(name) and name not in unrecorded
    ]


def judge(row: Row, old: Row | None, workload: Workload, gate: Gate, findings: Findings) -> bool:
    """Hold a row to its earlier self. False if the two cannot be compared."""
    if old is None and row.own:
        findings.skipped(row.key, "every figure", "it has no row in the program's own setting")
        return False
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
    return (row.grad_repeat_noise if "grad" in name else row.repeat_noise) or 0.0


def _observed(row: Row) -> dict[str, Any]:
    """The arithmetic that the probes saw, which may change in neither direction."""
    roundings = {f"products.{name}.rounding": read.rounding for name, read in row.products.items()}
    # The bits of a product that rounds by a scale are an estimate.
    counted = {name: read for name, read in row.products.items() if read.rounding != "quantised"}
    bits = {f"products.{name}.bits": read.bits for name, read in counted.items()}
    return roundings | bits | {"output_dtype": row.output_dtype}


def _rounded(row: Row) -> dict[str, str]:
    """What a linear cell's backend was seen to round beyond its mode."""
    names = ("state_format", "rounded_inputs.", "rounded_in_decode.")
    return {name: value for name, value in row.flat().items() if name.startswith(names) and value}


def _outdated(name: str, row: Row, old: Row) -> str | None:
    """Why the two rows' figures of this metric do not mean the same."""
    now, before = row.outdated.get(name), old.outdated.get(name)
    return None if now == before else before or now


@dataclass(frozen=True)
class _Comparison:
    """One row beside its earlier self."""

    row: Row
    old: Row
    workload: Workload
    gate: Gate
    findings: Findings

    def run(self) -> None:
        row, old, findings = self.row, self.old, self.findings
        if old.rel_error is None and old.logit_kl is None:
            message = "the baseline's row has no rel_error: record a new baseline"
            findings.undecided(row.key, message, "rel_error")
        for metric in METRICS.values():
            if metric.baseline:
                self._hold_metric(metric)
        if old.outdated.get("rel_error") == _OTHER_VALUES:
            self._hold_excess()
        self._hold_arithmetic()
        self._hold_checks()

    def _hold_metric(self, metric: Metric) -> None:
        row, old = self.row, self.old
        if why := _outdated(metric.name, row, old):
            if any(before is not None for before in metric.figures(old).values()):
                self.findings.skipped(row.key, metric.name, why)
            return
        for name, before, now in self._pairs(metric.figures):
            if old.reruns and name not in old.reruns:
                self.findings.skipped(row.key, name, "the row differs between runs, and this is of one run")
            elif not any(is_chaotic(metric, each, self.workload) for each in (row, old)):
                self._hold_size(metric, name, before, now)
            elif metric.measured_on == "long episode":
                self.findings.skipped(row.key, name, "the long episode is chaotic")
            elif metric.baseline and metric.baseline.scale is None:  # The others are parts of these.
                self.findings.undecided(row.key, f"{name} cannot be judged on a chaotic workload", name)

    def _hold_excess(self) -> None:
        """Other weights have other errors, and a right implementation's errors change with them."""
        row, before = self.row, self.old.excess
        if limits_on(row.key, self.gate) & {"max_excess", "max_rel_error"}:
            return
        if row.excess is None:
            return self.findings.undecided(row.key, f"{_OTHER_VALUES}, and excess was not measured", "excess")
        limit = max((before or 0.0) * self.gate.baseline_ratio, DEFAULT_MAX_EXCESS)
        message = "excess is {}, and with other weights or inputs the limit is {}".format(
            *apart(row.excess, limit)
        )
        self.findings.check(row.key, row.excess <= limit, message, "excess", row.excess, limit)

    def _hold_arithmetic(self) -> None:
        row, old, findings = self.row, self.old, self.findings
        for name, before, now in self._pairs(_observed):
            if why := _outdated(name, row, old):
                findings.skipped(row.key, name, why)
                continue
            message = f"{name} changed from {before} to {now}"
            findings.check(row.key, now == before, message, name, str(now), str(before))
        if old.output_floor is not None:
            for name, rounding in sorted(_rounded(row).items() - _rounded(old).items()):
                was = _rounded(old).get(name, "not rounded")
                findings.fail(row.key, f"{name} changed from {was} to {rounding}", name, rounding, was)

    def _pairs(self, figures: Callable[[Row], Mapping[str, Any]]) -> Iterator[tuple[str, Any, Any]]:
        """Each figure that both rows have, with its earlier and its present value."""
        key, olds, news = self.row.key, figures(self.old), figures(self.row)
        for name in {**olds, **news}:
            before, now = olds.get(name), news.get(name)
            if before is not None and now is not None:
                yield name, before, now
            elif before is not None and name in self.row.not_finite and self.row.status == "ok":
                self.findings.fail(key, f"{name} is not finite", name, None, before)
            elif before is not None:
                self.findings.undecided(key, f"{name} is in the baseline, but was not measured now", name)
            elif now is not None and name != "rel_error":
                self.findings.skipped(key, name, "the baseline has no such figure")

    def _worst_before(self, name: str, before: float, sign: float = 1.0) -> float:
        """The largest of the baseline's runs. A gain is excused only by one of the same sign."""
        return max(0.0, *(sign * each for each in _runs(self.old, name, before)))

    def _limit(self, metric: Metric, before: float) -> float:
        rule, ratio = metric.baseline, self.gate.baseline_ratio
        assert rule is not None
        if rule.squared:
            return max(before * ratio**2, self.gate.baseline_floor**2)
        scale = self._worst_before(rule.scale, getattr(self.old, rule.scale) or 0.0) if rule.scale else 0.0
        # The values behind a figure are far from independent, so chance is counted generously.
        values = math.prod(getattr(self.workload, size) for size in rule.rests_on)
        deviation = values**-0.5 if rule.rests_on else 0.0
        if metric.signed:  # An unbiased row's gain is near zero, so its error sets the scale.
            limit = max(before * ratio, before + scale * max((ratio - 1) / 2, rule.slack, 4 * deviation))
        else:
            limit = max(before, scale) * ratio * (1 + max(rule.slack, 2 * deviation))
        return max(limit, self.gate.baseline_floor)

    def _hold_size(self, metric: Metric, name: str, before: float, now: float) -> None:
        """Where the baseline differs between runs, the row's runs are held to the worst of the baseline's.

        The row passes if their mean is within the limit, and fails if every one of them is beyond it.
        """
        noise, has_reruns = _noise(self.old, name), name in self.old.reruns
        runs = _runs(self.row, name, now) if noise or has_reruns else [now]
        sign = math.copysign(1.0, fmean(runs))
        sizes, worst = [sign * each for each in runs], self._worst_before(name, before, sign)
        limit = self._limit(metric, worst)
        # A baseline of one run may have been lucky, by as much as two runs differ.
        luck = 0.0 if has_reruns else max(noise, max(sizes) - min(sizes))
        if fmean(sizes) > limit and min(sizes) <= self._limit(metric, worst + luck):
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
    if why := _outdated("forward_ms", row, old):
        return findings.skipped(key, "speed", why)
    comparable = [
        other
        for other in rows
        if other[:2] == key[:2] and other in olds and rows[other].forward_ms and olds[other].forward_ms
        if not _outdated("forward_ms", rows[other], olds[other])
    ]
    if key not in comparable:
        return findings.undecided(key, "speed cannot be judged: the row was not timed in both runs")
    if len(comparable) == 1:
        return findings.undecided(key, "speed cannot be judged: no second row was timed to take a ratio with")
    over = comparable[0]
    for which in PASSES if over != key else ():
        before, now = old.speed(olds[over], which), row.speed(rows[over], which)
        if before and now:
            timed = [row, old, rows[over], olds[over]]
            findings.check_speedup(which, now, before / gate.max_slowdown, timed, gate)
        elif before:
            findings.undecided(key, f"{which}_speedup was not measured in both runs", f"{which}_speedup")
