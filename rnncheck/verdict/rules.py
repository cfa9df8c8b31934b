"""The verdict: the list of its rules, and the one formatter that words what they find.

A rule is a function from `Rows` to `Claim`s, and one line here. It reads the rows' fields, and never blames
a backend by its name.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from string import Formatter
from typing import Any, get_args

from rnncheck.schema.labels import Labels
from rnncheck.schema.report import Conclusion, Report
from rnncheck.schema.row import Row
from rnncheck.text import decimal, factor, grouped, listing, number, percent, span
from rnncheck.verdict import drift, language_model, policy, recommend, serving, soundness
from rnncheck.verdict.rows import Claim, Kind, Rows

Rule = Callable[[Rows], Iterable[Claim]]

RULES: tuple[Rule, ...] = (
    soundness.incomplete,
    soundness.wrong,
    soundness.did_not_run,
    soundness.not_finite,
    soundness.excess,
    soundness.failing_calls,
    soundness.chaos,
    soundness.flips,
    soundness.mismatches,
    soundness.violated_checks,
    soundness.declined_sizes,
    soundness.later_inputs,
    soundness.missing_figures,
    soundness.workload_notes,
    soundness.coverage,
    drift.truncation,
    drift.other_bias,
    drift.no_bias,
    drift.accumulation,
    drift.unusual_roundings,
    drift.weight_cache,
    drift.promotion,
    drift.vmap,
    serving.underflow,
    serving.stochastic_rounding,
    serving.rounded_inputs,
    serving.hard_corners,
    serving.overflow,
    serving.prefill_and_decode,
    serving.streaming,
    serving.ranking,
    serving.invitation,
    policy.own_setting,
    policy.replay,
    policy.reward,
    policy.values,
    policy.scope,
    recommend.next_step,
)

RECOMMENDERS: tuple[Rule, ...] = (
    serving.narrowest_state,
    recommend.within_budget,
    policy.change,
    recommend.without_bias,
)
"""The rules that say what to set, the narrowest question first. Only the first with an answer is heard."""

LANGUAGE_MODEL_RULES: tuple[Rule, ...] = (
    soundness.incomplete,
    soundness.wrong,
    soundness.did_not_run,
    soundness.workload_notes,
    language_model.smallest_state,
    language_model.underflow,
    language_model.uneven_layers,
    language_model.growth,
    language_model.scope,
)
"""The rules of a report whose rows have figures of tokens, and none against float64."""


def conclude(report: Report) -> list[Conclusion]:
    """The verdict on a report's rows: the gravest first, and at most one recommendation."""
    rows = Rows(report)
    recommenders, rules = ((), LANGUAGE_MODEL_RULES) if rows.of_a_language_model else (RECOMMENDERS, RULES)
    answer: list[Claim] = next(filter(None, (list(rule(rows)) for rule in recommenders)), [])
    conclusions = worded([*answer, *(claim for rule in rules for claim in rule(rows))], rows.labels)
    if advice := [each for each in conclusions if each.kind == "recommendation"]:
        conclusions = [_joined(advice, rows.labels), *(each for each in conclusions if each not in advice)]
    return sorted(conclusions, key=lambda conclusion: get_args(Kind).index(conclusion.kind))


def _joined(parts: list[Conclusion], labels: Labels) -> Conclusion:
    """One recommendation, from those for different cells or workloads. Its values are the first one's."""
    if len(parts) == 1:
        return parts[0]
    code = [line for part in parts if part.code for line in (f"# {labels.rows(part.rows)}", *part.code)]
    rows, text = [key for part in parts for key in part.rows], " ".join(part.text for part in parts)
    return parts[0].model_copy(update={"rows": rows, "text": text, "code": code or None})


_SHOW: dict[str, Callable[[float], str]] = {
    "": number,
    "factor": factor,
    "decimal": decimal,
    "percent": percent,
    "steps": "{:,.0f}".format,
}


class _Template(Formatter):
    """Fills in a claim's text."""

    def __init__(self, is_plural: bool) -> None:
        self.is_plural = is_plural

    def get_value(self, key: int | str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        singular, slash, plural = str(key).partition("/")
        return (plural if self.is_plural else singular) if slash else kwargs[str(key)]

    def format_field(self, value: Any, format_spec: str) -> str:
        return span(value, _SHOW[format_spec]) if isinstance(value, list) else str(value)


def _resolved(value: object, labels: Labels) -> Any:
    """A claim's value as words or an integer, which tell claims apart, or as a list of figures to pool."""
    if isinstance(value, int):
        return value
    items: list[Any] = list(value) if isinstance(value, list | tuple) else [value]
    if all(item is None or isinstance(item, float) for item in items):
        return [item for item in items if item is not None]
    if isinstance(items[0], Row):
        return labels.rows(item.key for item in items)
    return listing((str(item).rstrip(".") for item in items), most=4)


def _likeness(claim: Claim, labels: Labels) -> Hashable:
    """All of a claim but its rows and its figures."""
    values = ((name, _resolved(value, labels)) for name, value in claim.values.items())
    words = tuple((name, None if isinstance(value, list) else value) for name, value in values)
    return claim.kind, claim.text, claim.code, words


def _conclusion(alike: list[Claim], labels: Labels) -> Conclusion:
    """Claims of one likeness, as one. Of a range of figures, `values` keeps the one largest in size."""
    first, keys = alike[0], [row.key for claim in alike for row in claim.rows]
    shown, saved = {}, {}
    for name, value in first.values.items():
        shown[name] = saved[name] = _resolved(value, labels)
        if isinstance(shown[name], list):
            shown[name] = [figure for claim in alike for figure in _resolved(claim.values[name], labels)]
            saved[name] = max(shown[name], key=abs, default=None)
    rows = labels.rows(keys)
    if first.text.startswith("{rows}") and rows.startswith("all "):
        rows = "A" + rows[1:]
    text = _Template(len(labels.names(keys)) > 1).format(first.text, rows=rows, **shown)
    code = list(first.code) or None
    return Conclusion(kind=first.kind, rows=list(dict.fromkeys(keys)), text=text, code=code, values=saved)


def worded(claims: Iterable[Claim], labels: Labels) -> list[Conclusion]:
    """The claims as conclusions."""
    groups = grouped(claims, lambda claim: _likeness(claim, labels))
    return [_conclusion(alike, labels) for alike in groups.values()]
