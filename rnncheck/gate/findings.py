"""What one pass of the gate has found so far."""

from dataclasses import dataclass, field
from typing import Literal

from rnncheck.schema.report import Finding, GateResult
from rnncheck.schema.row import Key, Row
from rnncheck.text import decimal, listing, percent

Value = float | str | None


@dataclass
class Findings:
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)
    decided: list[Key] = field(default_factory=list)
    """The row of each comparison that was decided, either way."""
    _skipped: dict[str, list[tuple[str, str]]] = field(default_factory=dict)

    def fail(
        self, key: Key | None, message: str, metric: str, value: Value = None, limit: Value = None
    ) -> None:
        self._add("fail", key, message, metric, value, limit)

    def undecided(self, key: Key | None, message: str, metric: str | None = None) -> None:
        self._add("inconclusive", key, message, metric, None, None)

    def skipped(self, key: Key, figure: str, why: str) -> None:
        """Record that a figure is rightly not compared with the baseline."""
        self._skipped.setdefault(why, []).append((key.backend, figure))

    def check(self, key: Key, holds: bool, message: str, metric: str, value: Value, limit: Value) -> None:
        """Record a comparison. `message` is for the case that it does not hold."""
        self.decided.append(key)
        if not holds:
            self.fail(key, message, metric, value, limit)

    def check_speedup(
        self, row: Row, metric: str, value: float, least: float, spreads: list[float | None], most: float
    ) -> None:
        """Judge a ratio of times, unless their `spreads` pass `most` or could turn the answer."""
        known = [spread for spread in spreads if spread is not None]
        if len(known) < len(spreads):
            self.undecided(row.key, f"{metric} cannot be judged: the spread of a time is unknown", metric)
        elif max(known) > most or abs(value - least) < value * sum(known) / 2:
            found = f"{decimal(value)} against at least {decimal(least)}"
            message = f"timing is too noisy to judge {metric} ({found}, spread up to {percent(max(known))})"
            self._add("inconclusive", row.key, message, metric, value, least)
        else:
            message = f"{metric} is {decimal(value)}, below the limit of {decimal(least)}"
            self.check(row.key, value >= least, message, metric, value, least)

    def _add(
        self,
        status: Literal["fail", "inconclusive"],
        key: Key | None,
        message: str,
        metric: str | None,
        value: Value,
        limit: Value,
    ) -> None:
        row = {} if key is None else key._asdict()
        self.findings.append(
            Finding(status=status, message=message, metric=metric, value=value, limit=limit, **row)
        )

    def close(self) -> GateResult:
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
            differences=self.differences,
        )
