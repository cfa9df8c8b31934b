"""The rules on a language model's states: the smallest that is good enough, and for how long."""

import math
from collections.abc import Iterable, Iterator

from rnncheck.schema.figures import LayerPlan
from rnncheck.schema.report import Report
from rnncheck.schema.row import Row
from rnncheck.text import listing, number, size
from rnncheck.verdict.rows import Claim, Rows, how_often

_UNDER_THE_FLOOR = 0.1
"""The share of `floor_kl` that a state may cost where no limit is given."""
_MOST = 0.75
"""The share of the damage that counts as most of it."""
_NEGLIGIBLE = 1e-10
"""A KL that the rounding of fp32 can cause."""
_SERVER_DTYPES = {"fp16": "float16", "bf16": "bfloat16"}


def _limit(report: Report) -> float | None:
    limits = (threshold.limits.get("max_kl") for threshold in report.config.gate.thresholds)
    return min((limit for limit in limits if limit is not None), default=None)


def kl_budget(report: Report) -> float | None:
    """The KL that a state may cost: the user's limit, or else a tenth of what bf16 costs anyway."""
    limit, floor = _limit(report), report.workloads[0].floor_kl
    return limit if limit is not None or floor is None else _UNDER_THE_FLOOR * floor


def smallest_within(rows: Iterable[Row], budget: float) -> Row | None:
    """The row with the fewest bytes, and then the lowest KL. One of unknown size comes just before fp32."""

    def cost(row: Row) -> tuple[bool, float, float]:
        return row.state_dtype == "fp32", row.state_bytes or math.inf, row.logit_kl or 0.0

    held = (row for row in rows if not row.wrong and row.logit_kl is not None and row.logit_kl <= budget)
    return min(held, key=cost, default=None)


def _server_lines(row: Row) -> list[str]:
    """The options that store a state so. They store it at every step, which costs more than every N."""
    dtype = _SERVER_DTYPES.get(str(row.state_dtype)) if (row.state_every or 1) == 1 else None
    return (
        [f"--mamba-ssm-cache-dtype {dtype}  # vLLM", f"--mamba-ssm-dtype {dtype}  # SGLang"] if dtype else []
    )


def _shown_for(steps: int, is_growing: bool) -> str:
    caveat = " only: its KL is still growing there" if is_growing else ", and no further"
    return f" That is shown for {steps:,} decoded step{'s' * (steps > 1)}{caveat}."


def _plan(report: Report, plan: LayerPlan, within: str) -> Claim:
    dtypes = list(plan.state_dtypes.values())
    rare, usual = sorted(dict.fromkeys(dtypes), key=dtypes.count)
    layers = [layer for layer, dtype in plan.state_dtypes.items() if dtype == rare]
    text = "Store the state of {layers} in {rare}, and the others in {usual}" + how_often(report)
    text += ": {size} for each sequence. A run of that plan has a KL of {kl}, {within}."
    return Claim(
        "recommendation",
        [row for row in report.rows if row.state_dtype in dtypes],
        text + _shown_for(report.workloads[0].steps, plan.growing),
        [f"state_dtypes = {plan.state_dtypes}  # by layer"],
        layers=_layers(layers),
        rare=rare,
        usual=usual,
        size=size(plan.state_bytes),
        kl=plan.logit_kl,
        within=within,
    )


def _one_format(report: Report, row: Row, budget: float, within: str, is_second: bool) -> Claim:
    text = "With one format for all layers, use" if is_second else "Store the state in"
    text += " {state_dtype}" + how_often(report) + ": {size} for each sequence" * bool(row.state_bytes)
    text += ". Its KL is {kl}, {within}."
    if not is_second:
        text += _shown_for(report.workloads[0].steps, row.trend == "growing")
    late, upper = row.kl_curve[-1] if row.kl_curve else None, (row.logit_kl or 0) + (row.logit_kl_ci or 0)
    if late and late > budget:
        text += " Over the last half of the steps it is {late}, which is more than allowed."
    elif upper > budget:
        text += " Its interval reaches {upper}, which is more than allowed: more sequences would settle it."
    return Claim(
        "alternative" if is_second else "recommendation",
        row,
        text,
        _server_lines(row),
        state_dtype=row.state_dtype,
        size=size(row.state_bytes),
        kl=row.logit_kl,
        within=within,
        late=late,
        upper=upper,
    )


def smallest_state(rows: Rows) -> Iterator[Claim]:
    """The one recommendation: a plan by layer if one was confirmed, or else a format."""
    report, model = rows.report, rows.report.workloads[0].language_model
    if model is None or any(row.wrong for row in report.rows):
        return
    if (budget := kl_budget(report)) is None:
        yield Claim("no_recommendation", (), "There is no floor_kl to judge by. Give --max-kl.")
        return
    within = f"within {number(budget)}" + ", a tenth of what bf16 costs anyway" * (_limit(report) is None)
    plan, best = model.plan, smallest_within(report.rows, budget)
    if plan and plan.logit_kl <= budget and plan.state_bytes < ((best and best.state_bytes) or math.inf):
        yield _plan(report, plan, within)
    else:
        plan = None
    if best and best.state_dtype != "fp32":
        yield _one_format(report, best, budget, within, is_second=plan is not None)
    elif plan is None:
        text = "Keep the state in {state_dtype}: no narrower format that was tried is {within}."
        yield Claim("recommendation", [best] if best else (), text, state_dtype="fp32", within=within)


def _layers(layers: list[str]) -> str:
    return f"layer{'s' * (len(layers) > 1)} {listing(layers)}"


def underflow(rows: Rows) -> Iterator[Claim]:
    for row in rows.sound:
        if (row.state_underflow or 0) > _MOST and (row.logit_kl or 0) > _NEGLIGIBLE:
            text = "Underflow causes {share:percent} of the KL of {dtype}: "
            text += "values are too small for its range."
            yield Claim("underflow", row, text, share=row.state_underflow, dtype=row.state_dtype)


def uneven_layers(rows: Rows) -> Iterator[Claim]:
    """The layers that hold most of the damage, if they are at most a third of all."""
    for row in rows.sound:
        by_layer = {layer: kl for layer, kl in row.layer_kl.items() if kl}
        worst, total = sorted(by_layer, key=by_layer.__getitem__, reverse=True), sum(by_layer.values())
        for count in range(1, len(row.layer_kl) // 3 + 1):
            if total > _NEGLIGIBLE and (share := sum(by_layer[n] for n in worst[:count]) / total) >= _MOST:
                text = (
                    "Of the KL that {dtype} causes one layer at a time, {share:percent} comes from {layers}."
                )
                yield Claim(
                    "state", row, text, dtype=row.state_dtype, share=share, layers=_layers(worst[:count])
                )
                break


def growth(rows: Rows) -> Iterator[Claim]:
    growing = [row for row in rows.sound if row.trend == "growing" and (row.logit_kl or 0) > _NEGLIGIBLE]
    if growing:
        text = "The KL is still growing at the last step in {dtypes}. Give as many --steps as you decode."
        yield Claim("growth", growing, text, dtypes=[row.state_dtype for row in growing])
    elif rows.sound and not any(row.trend for row in rows.sound) and any(row.logit_kl for row in rows.sound):
        yield Claim("growth", (), "The run is too short to know whether the KL grows.")


def scope(rows: Rows) -> Iterator[Claim]:
    workload = rows.report.workloads[0]
    if (model := workload.language_model) is None:
        return
    if workload.floor_kl is not None:
        text = "For comparison, running the whole model in bf16 costs a KL of {floor_kl}, with an fp32 state."
        yield Claim("remark", (), text, floor_kl=workload.floor_kl)
    if model.sampled:
        yield Claim("remark", (), "The model sampled this text itself. Give --text to measure on your own.")
    if any(row.mode != "ieee" for row in rows.report.rows):
        text = "In 16 bits any change flips later roundings, so these figures are not the state's alone."
        yield Claim("remark", (), text)
    if rows.sound:
        text = "One call and prefill followed by steps agree in fp32, to a KL of {path_kl}."
        yield Claim("checks", (), text, path_kl=model.path_kl)
