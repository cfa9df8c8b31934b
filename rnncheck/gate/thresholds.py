"""Rows against the limits of a config, and the findings that a pass of the gate collects."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import partialmethod
from typing import Literal

from rnncheck.config.model import Gate, Threshold
from rnncheck.errors import InputError
from rnncheck.metrics import LIMITS, METRICS, NEEDS_HEAD, Metric
from rnncheck.schema.labels import setting
from rnncheck.schema.report import Finding, GateResult, Report, Workload
from rnncheck.schema.row import Key, Pass, Row
from rnncheck.text import apart, decimal, listing, percent

Value = float | str | None


@dataclass
class Findings:
    """What one pass of the gate has found so far."""

    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    decided: list[Key] = field(default_factory=list)
    """The row of each comparison that was decided, either way."""
    _skipped: dict[str, list[tuple[str, str]]] = field(default_factory=dict)

    def _add(
        self,
        status: Literal["fail", "inconclusive"],
        key: Key | None,
        message: str,
        metric: str | None = None,
        value: Value = None,
        limit: Value = None,
    ) -> None:
        row = {} if key is None else key._asdict()
        self.findings.append(
            Finding(status=status, message=message, metric=metric, value=value, limit=limit, **row)
        )

    fail = partialmethod(_add, "fail")
    undecided = partialmethod(_add, "inconclusive")

    def skipped(self, key: Key, figure: str, why: str) -> None:
        """Record that a figure is rightly not compared with the baseline."""
        self._skipped.setdefault(why, []).append((key.backend, figure))

    def check(self, key: Key, holds: bool, message: str, metric: str, value: Value, limit: Value) -> None:
        """Record a comparison. `message` is for the case that it does not hold."""
        self.decided.append(key)
        if not holds:
            self.fail(key, message, metric, value, limit)

    def check_speedup(self, which: Pass, value: float, least: float, timed: list[Row], gate: Gate) -> None:
        """Judge a speed-up of the first of the `timed` rows, unless their times are too noisy to tell."""
        key, metric = timed[0].key, f"{which}_speedup"
        spreads = [getattr(row, f"{which}_spread") for row in timed]
        if None in spreads:
            self.undecided(key, f"{metric} cannot be judged: the spread of a time is unknown", metric)
        elif max(spreads) > gate.max_timing_spread or abs(value - least) < value * sum(spreads) / 2:
            found = f"{decimal(value)} against at least {decimal(least)}"
            message = f"timing is too noisy to judge {metric} ({found}, spread up to {percent(max(spreads))})"
            self.undecided(key, message, metric, value, least)
        else:
            message = f"{metric} is {decimal(value)}, below the limit of {decimal(least)}"
            self.check(key, value >= least, message, metric, value, least)

    def close(self, differences: list[str]) -> GateResult:
        """The outcome. `differences` are those between the baseline's environment and this one."""
        distinct = {(finding.key, finding.message): finding for finding in self.findings}
        findings = sorted(distinct.values(), key=lambda finding: finding.status != "fail")
        for why, skipped in self._skipped.items():
            backends, figures = (listing(names, 4) for names in zip(*skipped, strict=True))
            self.notes.append(f"Not compared with the baseline, since {why}: {figures} of {backends}.")
        return GateResult(
            status=findings[0].status if findings else "pass",
            checks=len(self.decided),
            findings=findings,
            notes=list(dict.fromkeys(self.notes)),
            differences=differences,
        )


_PASSES: dict[str, Pass] = {"min_forward_speedup": "forward", "min_train_speedup": "train"}


def _reference(threshold: Threshold, key: Key) -> Key | None:
    """The row that the speed-up of `key` is taken over."""
    if threshold.speedup_over is None:
        return None
    backend, mode, execution = [*threshold.speedup_over.split(), "eager"][:3]
    return key._replace(backend=backend, mode=mode, execution=execution)


def matches(threshold: Threshold, key: Key) -> bool:
    return all(getattr(key, selector) in names for selector, names in threshold.selectors.items())


def limits_on(key: Key, gate: Gate) -> set[str]:
    """The names of the limits that hold for a row."""
    return {name for threshold in gate.thresholds if matches(threshold, key) for name in threshold.limits}


def check_matches(gate: Gate, keys: Collection[Key]) -> None:
    """Refuse a threshold if any name in it picks none of `keys`: a typo must not switch a gate off."""
    for n, threshold in enumerate(gate.thresholds, 1):
        title = f"threshold {n} ({', '.join(threshold.limits)})"
        for selector, names in threshold.selectors.items():
            present = list(dict.fromkeys(getattr(key, selector) or "none" for key in keys))
            for name in names:
                if name not in present:
                    close = get_close_matches(name, present, n=1)
                    hint = f" Did you mean {close[0]!r}?" if close else ""
                    raise InputError(
                        f"{title} matches no row with {selector} {name!r}.{hint} "
                        f"The rows have {listing(present)}: change the threshold or the matrix."
                    )
        picked = [key for key in keys if matches(threshold, key)]
        if not picked:
            raise InputError(f"{title} matches no row: none has all of its selectors together. Drop one.")
        if threshold.speedup_over is not None:
            if any(_reference(threshold, key) not in keys for key in picked):
                raise InputError(
                    f"{title}: speedup_over {threshold.speedup_over!r} matches no row. "
                    f"Choose from: {listing(map(setting, keys), 12)}."
                )
            if all(_reference(threshold, key) == key for key in picked):
                raise InputError(f"{title} takes the speed-up of {threshold.speedup_over!r} over itself.")


def judge(row: Row, report: Report, rows: Mapping[Key, Row], findings: Findings) -> None:
    """Hold a row to every threshold that matches it."""
    gate, workload = report.config.gate, report.workload_of(row)
    # A program's critic has no actions, and is audited beside the actor whose limits these are.
    has_no_actions = workload.head is None or (row.value_error is not None and row.policy_kl is None)
    spared = (
        bool(workload.program)
        and has_no_actions
        and any(other.policy_kl is not None for other in rows.values())
    )
    for threshold in gate.thresholds:
        if not matches(threshold, row.key):
            continue
        over = _reference(threshold, row.key)
        for name, limit in threshold.limits.items():
            if name in LIMITS:
                for metric in METRICS.values():
                    if metric.limit == name and not (spared and metric.needs == NEEDS_HEAD):
                        _judge_size(row, workload, metric, limit, findings)
            elif over is not None and over != row.key:
                _judge_speed(row, rows.get(over), _PASSES[name], limit, gate, findings)


def is_chaotic(metric: Metric, row: Row, workload: Workload) -> bool:
    """Whether chaos in what the metric is measured on makes it meaningless."""
    dynamics = {"rollout": row.dynamics or workload.dynamics, "long episode": workload.long_dynamics}
    return dynamics.get(metric.measured_on) == "chaotic"


def _judge_size(row: Row, workload: Workload, metric: Metric, limit: float, findings: Findings) -> None:
    figures = metric.figures(row) or {metric.name: None}
    for name, value in figures.items():
        if value is None and metric.shares_limit and name not in row.not_finite:
            continue
        if is_chaotic(metric, row, workload):
            findings.undecided(row.key, f"{name} cannot be judged on a chaotic workload", name)
        elif value is None and name in row.not_finite:
            findings.check(row.key, False, f"{name} is not finite", name, None, limit)
        elif value is None:
            why = row.reasons.get(name) or row.reasons.get(metric.name) or metric.needs
            findings.undecided(row.key, ": ".join(filter(None, [f"{name} was not measured", why])), name)
        else:
            found, allowed = apart(value, limit)
            side = "beyond the limit of ±" if metric.signed else "above the limit of "
            worst = {"grad_rel_error": row.worst_grad, "excess": row.excess_figure}.get(name)
            where = f" ({worst})" if worst else ""
            message = f"{name}{where} is {found}, {side}{allowed}"
            findings.check(row.key, abs(value) <= limit, message, name, value, limit)
    if metric.name in row.reasons and None not in figures.values():
        findings.undecided(row.key, f"{metric.name} is incomplete: {row.reasons[metric.name]}", metric.name)


def _judge_speed(
    row: Row, over: Row | None, which: Pass, least: float, gate: Gate, findings: Findings
) -> None:
    if over and (speedup := row.speed(over, which)):
        findings.check_speedup(which, speedup, least, [row, over], gate)
    else:
        metric, untimed = f"{which}_speedup", "the speedup_over row" if row.step_time(which) else "the row"
        findings.undecided(row.key, f"{metric} cannot be judged: {untimed} was not timed", metric)
