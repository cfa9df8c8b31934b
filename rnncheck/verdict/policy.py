"""The rules on what the rows do to a policy, placed against rnncheck's PPO study."""

from collections.abc import Iterator

from rnncheck.gate.judge import dynamics
from rnncheck.policy.yardstick import HARM_BEGAN, HARMLESS_NOISE, band_of, place_of
from rnncheck.schema.figures import PolicyPart
from rnncheck.schema.labels import setting
from rnncheck.schema.row import Row
from rnncheck.verdict.rows import Claim, Rows, grouped

_PARTS: dict[PolicyPart, str] = {
    "rnn": "the RNN alone, not the layers around it",
    "cell": "your cell, but not its head",
    "whole": "the whole policy",
}
_BIAS = "{rows}, with a bias against collection (bias_spread) of {bias_spread}."
_PLACES = {
    "harmful": f"In the range that cost reward: {_BIAS} At the worst row's level, {{harmed}} of {{cases}} "
    "cases in rnncheck's PPO study lost reward, up to {most_lost:percent} of it.",
    "near": f"Near the range that cost reward: {_BIAS} In rnncheck's PPO study, harm began at "
    "{harm_began}.",
    "noisy": "Little bias, but more noise than rnncheck's PPO study found harmless: {rows}, with a "
    "ratio_spread above {harmless_noise}.",
    "below": f"Below any harm seen in rnncheck's PPO study: {_BIAS} Harm began at {{harm_began}}. That is "
    "no guarantee for your task.",
}
_CURES = " Two cures for {worst}: {arithmetic}; or {collection}."


def _acting(rows: Rows) -> list[Row]:
    """The rows with figures of a policy or a value head. A copy counts, since it may collect otherwise."""
    ran = [row for row in rows.report.rows if row.status == "ok" and not row.wrong]
    stable = [row for row in ran if dynamics(rows.report, row) != "chaotic"]
    return [row for row in stable if (row.policy_kl, row.value_error) != (None, None)]


def _collects_itself(row: Row) -> bool:
    return row.collected_by in (setting(row), f"{setting(row)} (emulated)")


def _better_arithmetic(row: Row) -> str:
    roundings = {reading.rounding for reading in row.products.values()} - {"exact"}
    if "truncate" in roundings:
        return "round to nearest"
    if row.collected_by and not _collects_itself(row):
        return "have both sides round to nearest, with more bits if they already do"
    if row.state_dtype is not None:
        return "store the state in more bits"
    if roundings == {"nearest"}:
        return "keep more bits, since it already rounds to nearest"
    return "round to nearest, with more bits if it already does"


def _matched_collection(row: Row) -> str:
    if row.state_dtype is not None:
        return "collect the way you train, with the state stored alike"
    if _collects_itself(row):
        return "collect the way you train, down to the kernel: single steps and sequences differ here"
    return f'collect the way you train (check that with --collect "{setting(row)}")'


def place_in_study(row: Row) -> str | None:
    """The row's place in the study: `harmful`, `near`, `noisy` or `below`. None without a `bias_spread`."""
    if row.bias_spread is None:
        return None
    place = place_of(row.bias_spread)
    is_noisy = row.ratio_spread is None or row.ratio_spread > HARMLESS_NOISE
    return "noisy" if place == "below" and is_noisy else place


def reward(rows: Rows) -> Iterator[Claim]:
    """Where each row's bias against collection stands. The cures are given once, for the worst row."""
    acting = [row for row in _acting(rows) if row.ratio_spread is not None]
    acting.sort(key=lambda row: row.bias_spread or 0, reverse=True)
    for row in acting:
        if row.bias_spread is None:
            text = "PPO's ratio spreads by {spread} in {rows}. No bias_spread says whether that costs reward."
            yield Claim("policy", row, text, spread=row.ratio_spread)
    for place, group in grouped(acting, place_in_study).items():
        worst, is_at_risk = group[0], place in ("harmful", "near")
        yield Claim(
            "harmful" if is_at_risk else "policy",
            group,
            _PLACES[place] + _CURES * (is_at_risk and worst is acting[0]),
            (),
            place=place,
            bias_spread=[row.bias_spread for row in group],
            harm_began=HARM_BEGAN,
            harmless_noise=HARMLESS_NOISE,
            worst=setting(worst),
            arithmetic=_better_arithmetic(worst),
            collection=_matched_collection(worst),
            **(band_of(worst.bias_spread or 0)._asdict() if place == "harmful" else {}),
        )


def values(rows: Rows) -> Iterator[Claim]:
    if valued := [row for row in _acting(rows) if row.value_error is not None]:
        worst = max(valued, key=lambda row: row.value_error or 0)
        text = "The value's relative error against collection is {value_error}"
        text += " at worst, in {rows}." if worst.value_error and valued[1:] else "."
        yield Claim("policy", worst, text, value_error=worst.value_error)


def scope(rows: Rows) -> Iterator[Claim]:
    if acting := _acting(rows):
        is_drawn = any(rows.report.workload_of(row).inputs is None for row in acting)
        text = "The policy's figures cover {parts}," + " on drawn inputs," * is_drawn
        text += " with {collectors} collecting one step at a time."
        is_replayed = any(workload.replay for workload in rows.report.workloads)
        if any(row.policy_kl is not None for row in acting) and not is_replayed:
            text += " They do not judge your update's code: rnncheck run does."
        parts = [_PARTS[row.policy_part or "rnn"] for row in acting]
        collectors = [row.collected_by or "fp32" for row in acting]
        yield Claim("remark", acting, text, parts=parts, collectors=collectors)
