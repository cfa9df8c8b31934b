"""The fastest measured row: within an error budget if there is one, and otherwise with no bias."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rnncheck.config.model import Gate
from rnncheck.gate.thresholds import step_time
from rnncheck.metrics import FP32_GRADE
from rnncheck.policy.yardstick import LIMIT
from rnncheck.schema.labels import setting
from rnncheck.schema.row import Row
from rnncheck.text import MISSING, Columns, Statement, Table, decimal, factor, filled, listing, number, span
from rnncheck.verdict import settings
from rnncheck.verdict.bias import is_biased
from rnncheck.verdict.rows import Rows, grouped, place_of
from rnncheck.verdict.speed import PASS_WORDS, Pass, speed, timed, yardstick

# Rounded weights alone make the long episode's error grow by up to 5 times. A 16-bit state does far more.
_DRIFTS, _HARMLESS = 5, 1e-3


def error_budget(gate: Gate) -> float | None:
    """The budget that was given, or else the tightest limit on rel_error that holds for every row."""
    if gate.error_budget is not None:
        return gate.error_budget
    limits = [t.max_rel_error for t in gate.thresholds if t.max_rel_error is not None and not t.selectors]
    return min(limits, default=None)


@dataclass(frozen=True)
class _Pick:
    """The choice for one workload and cell."""

    row: Row
    which: Pass
    over: Row | None
    in_torchrl: Row | None

    @property
    def speed(self) -> float | None:
        return None if self.over is self.row else speed(self.row, self.over, self.which)


def _trusted(rows: Rows) -> list[Row]:
    gate = rows.report.gate
    failed = {finding.key for finding in gate.findings if finding.status == "fail"} if gate else set()
    return [row for row in rows.stable if row.rel_error is not None and row.key not in failed]


def _holds_steady(rows: Rows, row: Row) -> bool:
    if row.long_rel_error is None:
        return "long_rel_error" not in row.reasons or rows.report.workload_of(row).long_steps is None
    drifts = (row.long_growth or 0) > _DRIFTS and row.long_rel_error > _HARMLESS
    return not (drifts and rows.long_episode_counts(row))


def _fastest(fit: list[Row], which: Pass, over: Row | None) -> _Pick:
    ranked = sorted(fit, key=lambda row: step_time(row, which) or 0)
    return _Pick(ranked[0], which, over, next(filter(settings.is_torchrls, ranked), None))


def _picks(rows: Rows, suits: Callable[[Row], bool]) -> list[_Pick]:
    """For training, and also for the forward pass where a row that cannot train is the fastest in it."""
    by_place = grouped(rows.named, place_of)
    picks = []
    for place, fit in grouped(timed(filter(suits, _trusted(rows))), place_of).items():
        over = yardstick(by_place[place])
        if trainable := [row for row in fit if step_time(row, "train")]:
            picks.append(_fastest(trainable, "train", over))
        forward = _fastest(fit, "forward", over)
        if not step_time(forward.row, "train"):
            picks.append(forward)
    return picks


def _figures(picks: list[_Pick]) -> str:
    """Of picks that share a setting and a pass."""
    passes = PASS_WORDS[picks[0].which]
    if speeds := [pick.speed for pick in picks if pick.speed]:
        over = listing(setting(pick.over) for pick in picks if pick.over and pick.speed)
        text = f"{span(speeds, factor)} times as fast as {over} ({passes})"
    else:
        text = f"{span((getattr(p.row, f'{p.which}_ms') for p in picks), decimal)} ms {passes}"
    return f"{text}, with an error of {span(pick.row.rel_error for pick in picks)}"


def _code(rows: Rows, picks: list[_Pick], with_torchrl: bool) -> tuple[str, ...]:
    first = picks[0]
    workloads = [rows.report.workload_of(pick.row) for pick in picks]
    lines = settings.for_torch(first.row, workloads, rows.report.environment.device.partition(":")[0])
    if with_torchrl:
        lines += settings.for_torchrl(first.row, first.in_torchrl, workloads)
    if lines and first.row.projection:
        lines.append(f"# It ran with the projection in {first.row.projection}, which this does not select.")
    return tuple(lines)


def _table(picks: list[_Pick]) -> Table:
    keys = {
        "workload": [pick.row.workload for pick in picks],
        "cell": [pick.row.cell for pick in picks],
        "setting": [setting(pick.row) for pick in picks],
    }
    values: Columns = {
        "pass": [pick.which for pick in picks],
        "ms": [decimal(getattr(pick.row, f"{pick.which}_ms")) for pick in picks],
        "speed": [f"{factor(pick.speed)}x" if pick.speed else MISSING for pick in picks],
        "against": [setting(pick.over) if pick.over and pick.speed else MISSING for pick in picks],
        "error": [number(pick.row.rel_error) for pick in picks],
        "gradient\nerror": [number(pick.row.grad_rel_error) for pick in picks],
        "long\nerror": [number(pick.row.long_rel_error) for pick in picks],
    }
    return Table("", keys, filled(values))


def _told(rows: Rows, title: str, picks: list[_Pick], with_torchrl: bool) -> Iterator[Statement]:
    by_setting: dict[tuple[str, Pass], list[_Pick]] = {}
    for pick in picks:
        by_setting.setdefault((setting(pick.row), pick.which), []).append(pick)
    is_sweep = len({pick.row.workload for pick in picks}) > 1
    if is_sweep:
        yield Statement(f"{title}, for each workload:", table=_table(picks))
    for group in by_setting.values():
        name, code = rows.names(pick.row for pick in group), _code(rows, group, with_torchrl)
        if not is_sweep:
            yield Statement(f"{title}: {name}, {_figures(group)}.", code)
        elif code:
            yield Statement(f"To select {setting(group[0].row)}:", code)


def _left_out(rows: Rows, picks: list[_Pick]) -> list[tuple[str, str]]:
    picked = {place_of(pick.row) for pick in picks}
    return [place for place in grouped(rows.named, place_of) if place not in picked]


def within_budget(rows: Rows) -> Iterator[Statement]:
    gate = rows.report.config.gate
    if (budget := error_budget(gate)) is None:
        return
    if not timed(rows.named):
        if gate.error_budget is not None:
            yield Statement("No recommendation: it takes measured, timed rows, and this report has none.")
        return
    picks = _picks(rows, lambda row: (row.rel_error or 0) <= budget)
    untimed = " (emulated rows are not timed)" if any(row.emulated for row in rows.named) else ""
    yield from _told(rows, f"Fastest measured within an error of {number(budget)}{untimed}", picks, True)
    chaotic = {(w.name, w.cell) for w in rows.report.workloads if w.dynamics == "chaotic"}
    for place in _left_out(rows, picks):
        why = f"no measured, timed row passes the gate within {number(budget)}"
        why = "the workload is chaotic" if place in chaotic else why
        yield Statement(f"No recommendation for {rows.labels.place(*place)}: {why}.")


def without_bias(rows: Rows, with_torchrl: bool = False) -> Iterator[Statement]:
    """The recommendation that needs no budget."""

    def suits(row: Row) -> bool:
        costs_reward = (row.bias_spread or 0) > LIMIT
        return not (is_biased(rows, row) or costs_reward) and _holds_steady(rows, row)

    by_place = grouped(rows.stable, place_of)
    if error_budget(rows.report.config.gate) is not None or all(len(p) < 2 for p in by_place.values()):
        return
    can_rank = any(len(timed(rows.distinct(peers))) > 1 for peers in by_place.values())
    picks = _picks(rows, suits) if can_rank else []
    if not picks:
        yield from _unranked(rows, list(filter(suits, _trusted(rows))))
        return
    untimed = ", of the rows that are not emulated" if any(row.emulated for row in rows.stable) else ""
    yield from _told(rows, f"Fastest with no bias{untimed}", picks, with_torchrl)

    coarse = {place_of(pick.row) for pick in picks if (pick.row.rel_error or 0) > FP32_GRADE}
    exact = _picks(rows, lambda row: place_of(row) in coarse and (row.rel_error or 0) <= FP32_GRADE)
    exact = [pick for pick in exact if pick not in picks]
    yield from _told(rows, "Fastest with fp32's accuracy", exact, with_torchrl)
    if places := [rows.labels.place(*place) for place in _left_out(rows, picks) if place in by_place]:
        yield Statement(f"No timed row is free of bias and drift in {listing(places, 4)}.")


def _by_mode(rows: Rows, chosen: list[Row]) -> str:
    """The names of `chosen`. A mode stands for its rows where all of several are meant."""
    keys = {row.key for row in chosen}
    by_mode = grouped(rows.named, lambda row: row.mode)
    whole = [mode for mode, group in by_mode.items() if all(row.key in keys for row in group)]
    if len(chosen) < 3 or any(row.mode not in whole for row in chosen):
        return rows.labels.rows(row.key for row in chosen)
    return f"every row in {listing(whole)}" + " (emulated ones included)" * any(r.emulated for r in chosen)


def _unranked(rows: Rows, unbiased: list[Row]) -> Iterator[Statement]:
    """Where there are no times to choose by."""
    if not unbiased:
        yield Statement("No row can be recommended: each is biased, drifts or fails the gate.")
        return
    exact = [row for row in unbiased if (row.rel_error or 0) <= FP32_GRADE]
    title = "No bias, and fp32's accuracy" if exact else "No bias"
    text = f"{title}: {_by_mode(rows, exact or unbiased)}."
    if any(row.emulated for row in unbiased):
        yield Statement(f"{text} A GPU run finds the fastest.")
    elif len(exact or unbiased) < len(rows.stable):
        yield Statement(text)
