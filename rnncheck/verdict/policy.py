"""What the rows do to a policy, placed against the study in docs/reward.md."""

from collections.abc import Iterator
from operator import attrgetter

from rnncheck.gate.judge import dynamics
from rnncheck.policy.yardstick import HARM_BEGAN, HARMLESS_NOISE, Place, band_of, place_of
from rnncheck.schema.figures import ObservedRounding, PolicyPart
from rnncheck.schema.labels import Labels, setting
from rnncheck.schema.report import Report
from rnncheck.schema.row import Row
from rnncheck.text import listing, number, percent, span

_PARTS: dict[PolicyPart, str] = {
    "rnn": "the RNN alone, not the layers around it",
    "cell": "your cell, but not its head",
    "whole": "the whole policy",
}


def sentences(report: Report) -> list[str]:
    """The gravest first. Empty unless a row has a policy's or a value head's figures."""
    rows = [
        row
        for row in report.rows
        if row.status == "ok" and not row.wrong and dynamics(report, row) != "chaotic"
        if (row.policy_kl, row.value_error) != (None, None)
    ]
    if not rows:
        return []
    labels = Labels(report)
    return [*_reward(rows, labels), *_unplaced(rows, labels), *_values(rows, labels), _scope(rows, report)]


def _bias(row: Row) -> float:
    return row.bias_spread or 0.0


def _is_noisy(row: Row) -> bool:
    """The study met no unbiased mismatch this large that was harmless."""
    return row.ratio_spread is None or row.ratio_spread > HARMLESS_NOISE


def _at(place: Place, rows: list[Row]) -> list[Row]:
    found = [row for row in rows if row.bias_spread is not None and place_of(row.bias_spread) == place]
    return sorted(found, key=_bias, reverse=True)


def _reward(rows: list[Row], labels: Labels) -> Iterator[str]:
    def names(group: list[Row]) -> str:
        return labels.rows(row.key for row in group)

    harmful, near, below = _at("harmful", rows), _at("near", rows), _at("below", rows)
    quiet, noisy = [row for row in below if not _is_noisy(row)], list(filter(_is_noisy, below))
    if harmful:
        band = band_of(_bias(harmful[0]))
        level = "At the highest of these levels" if band != band_of(_bias(harmful[-1])) else "At that level"
        yield (
            f"In the range that cost reward: {names(harmful)}, with a bias against collection (bias_spread) "
            f"of {span(map(_bias, harmful))}. {level}, {band.harmed} of {band.cases} cases in rnncheck's PPO "
            f"study lost reward, up to {percent(band.most_lost)} of it."
        )
    if near:
        yield (
            f"Near the range that cost reward: {names(near)}, with a bias against collection (bias_spread) "
            f"of {span(map(_bias, near))}. In rnncheck's PPO study, harm began at {number(HARM_BEGAN)}."
        )
    if harmful or near:
        yield _cures((harmful or near)[0], quiet, labels)
    if noisy:
        yield (
            f"Little bias, but more noise than rnncheck's PPO study found harmless: {names(noisy)}, "
            f"with a ratio_spread above {number(HARMLESS_NOISE)}."
        )
    if quiet:
        yield (
            f"Below any harm seen in rnncheck's PPO study: {names(quiet)}. The bias against collection "
            f"(bias_spread) is {span(map(_bias, quiet))}, and harm began at {number(HARM_BEGAN)}. "
            "That is no guarantee for your task."
        )


def _roundings(row: Row) -> set[ObservedRounding]:
    return {reading.rounding or "unknown" for reading in row.products.values()} - {"exact"}


def _better_arithmetic(worst: Row, peers: list[Row], labels: Labels) -> str:
    """`peers` are the rows of the same network that are below any harm."""
    if "truncate" in _roundings(worst):
        cure, peers = "round to nearest", [row for row in peers if _roundings(row) == {"nearest"}]
    elif worst.collected_by not in _own_settings(worst) | {None}:
        return "have both sides round to nearest, with more bits if they already do"
    elif worst.state_dtype is not None:
        cure, peers = "store the state in more bits", [row for row in peers if row.state_dtype == "fp32"]
    elif _roundings(worst) == {"nearest"}:
        cure = "keep more bits, since it already rounds to nearest"
    else:
        cure = "round to nearest, with more bits if it already does"
    if not peers:
        return cure
    example = min(peers, key=lambda row: (row.backend != worst.backend, row.ratio_spread))
    return f"{cure}, as in {labels.row(example.key)}"


def _own_settings(row: Row) -> set[str | None]:
    """What `collected_by` is if the row collects for itself."""
    return {setting(row), f"{setting(row)} (emulated)"}


def _matched_collection(worst: Row) -> str:
    if worst.state_dtype is not None:
        return "collect the way you train, with the state stored alike"
    if worst.collected_by in _own_settings(worst):
        return "collect the way you train, down to the kernel: single steps and sequences differ here"
    return f'collect the way you train (check that with --collect "{setting(worst)}")'


def _cures(worst: Row, quiet: list[Row], labels: Labels) -> str:
    peers = [row for row in quiet if (row.workload, row.cell) == (worst.workload, worst.cell)]
    first, second = _better_arithmetic(worst, peers, labels), _matched_collection(worst)
    return f"Two cures for {setting(worst)}: {first}; or {second}."


def _unplaced(rows: list[Row], labels: Labels) -> Iterator[str]:
    """Reports from before `bias_spread` have such rows too."""
    if rows := [row for row in rows if row.policy_kl is not None and row.bias_spread is None]:
        names = labels.rows(row.key for row in rows)
        yield (
            f"PPO's ratio spreads by {span(row.ratio_spread for row in rows)} in {names}. "
            "There is no bias_spread to say whether that may cost reward."
        )


def _values(rows: list[Row], labels: Labels) -> Iterator[str]:
    if rows := [row for row in rows if row.value_error is not None]:
        worst = max(rows, key=attrgetter("value_error"))
        where = f" at worst, in {labels.row(worst.key)}" if worst.value_error and rows[1:] else ""
        yield f"The value's relative error against collection is {number(worst.value_error)}{where}."


def _scope(rows: list[Row], report: Report) -> str:
    parts = listing(_PARTS[row.policy_part or "rnn"] for row in rows)
    collectors = listing(row.collected_by or "fp32" for row in rows)
    drawn = " on drawn inputs," * any(report.workload_of(row).inputs is None for row in rows)
    scope = f"These figures cover {parts},{drawn} with {collectors} collecting one step at a time."
    if any(row.policy_kl is not None for row in rows):
        scope += " They do not judge your update's code: rnncheck.on_policy does."
    return scope
