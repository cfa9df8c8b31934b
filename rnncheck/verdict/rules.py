"""The verdict: the list of its rules, and the one formatter that words what they find.

A rule is a function from `Rows` to `Claim`s, and one line here. It reads the rows' fields, and never blames
a backend by its name.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from string import Formatter
from typing import Any, get_args

from rnncheck.schema.labels import Labels
from rnncheck.schema.report import Conclusion, Report
from rnncheck.schema.row import Row
from rnncheck.text import decimal, factor, listing, number, percent, span
from rnncheck.verdict import drift, language_model, policy, recommend, serving, soundness
from rnncheck.verdict.rows import Claim, Kind, Rows

Rule = Callable[[Rows], Iterable[Claim]]

RULES: tuple[Rule, ...] = (
    soundness.incomplete,
    soundness.wrong,
    soundness.did_not_run,
    soundness.not_finite,
    soundness.excess,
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

_Value = str | int | list[float]
"""Words, which tell claims apart, or figures, which are pooled."""


class _Template(Formatter):
    def __init__(self, is_plural: bool) -> None:
        self.is_plural = is_plural

    def get_value(self, key: int | str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        singular, slash, plural = str(key).partition("/")
        return (plural if self.is_plural else singular) if slash else kwargs[str(key)]

    def format_field(self, value: Any, format_spec: str) -> str:
        return span(value, _SHOW[format_spec]) if isinstance(value, list) else str(value)


def _resolved(value: object, labels: Labels) -> _Value:
    if isinstance(value, int):
        return value
    items: list[Any] = list(value) if isinstance(value, list | tuple) else [value]
    if all(item is None or isinstance(item, float) for item in items):
        return [item for item in items if item is not None]
    if isinstance(items[0], Row):
        return labels.rows(item.key for item in items)
    return listing((str(item).rstrip(".") for item in items), most=4)


def worded(claims: Iterable[Claim], labels: Labels) -> list[Conclusion]:
    """The claims as conclusions. Of a range of figures, `values` keeps the one that is largest in size."""
    alike: dict[object, list[tuple[Claim, dict[str, _Value]]]] = defaultdict(list)
    for claim in claims:
        values = {name: _resolved(value, labels) for name, value in claim.values.items()}
        words = tuple(None if isinstance(value, list) else value for value in values.values())
        alike[claim.kind, claim.text, claim.code, tuple(values), words].append((claim, values))

    conclusions = []
    for (first, values), *others in alike.values():
        keys = [row.key for row in first.rows]
        for claim, more in others:
            keys += [row.key for row in claim.rows]
            for pooled, figures in zip(values.values(), more.values(), strict=True):
                if isinstance(pooled, list) and isinstance(figures, list):
                    pooled.extend(figures)
        name = labels.rows(keys)
        if first.text.startswith("{rows}") and name.startswith("all "):
            name = "A" + name[1:]
        conclusions.append(
            Conclusion(
                kind=first.kind,
                rows=list(dict.fromkeys(keys)),
                text=_Template(len(labels.names(keys)) > 1).format(first.text, rows=name, **values),
                code=list(first.code) or None,
                values={
                    field: max(value, key=abs, default=None) if isinstance(value, list) else value
                    for field, value in values.items()
                },
            )
        )
    return conclusions
