"""The few tables that give the answer. The terminal, Markdown and HTML all draw these."""

from functools import partial

from rnncheck.render import tables
from rnncheck.schema.labels import setting
from rnncheck.schema.row import Row
from rnncheck.text import MISSING, Table, decimal, filled, listing, number, percent
from rnncheck.verdict.accumulation import course, long_course
from rnncheck.verdict.rows import Rows, grouped, place_of
from rnncheck.verdict.speed import Pass, speed, timed, yardstick

_PASSES: tuple[Pass, ...] = ("forward", "train")


def summary_tables(rows: Rows, workload: str) -> list[Table]:
    lines = rows.distinct(row for row in rows.named if row.workload == workload)
    made = [_bias(rows, lines), _policy(rows, lines), _throughput(lines)] if lines else []
    return [table for table in made if table.values]


def joint_tables(rows: Rows) -> list[Table]:
    """Those of all the workloads together."""
    lines = rows.distinct(rows.named)
    made = [_bias(rows, lines), _policy(rows, lines), _joint_throughput(rows, timed(lines))]
    return [table for table in made if table.values]


def rollout_trend(row: Row) -> str:
    if row.status != "ok" or row.rel_error is None or row.dynamics == "chaotic":
        return MISSING
    return tables.trend(course(row), None, row.levels_off_at)


def long_trend(rows: Rows, row: Row) -> str:
    if row.long_rel_error is None:
        return MISSING
    if not rows.long_episode_counts(row):
        return "chaotic"
    return tables.trend(long_course(row), row.long_growth, row.long_levels_off_at)


def _bias(rows: Rows, lines: list[Row]) -> Table:
    shown = {
        "status": tables.remark,
        "relative\nerror": lambda row: number(row.rel_error),
        "bias\n(gain)": lambda row: tables.with_interval(row.gain, row.gain_ci),
        "gradient\nerror": lambda row: number(row.grad_rel_error),
    }
    if any(row.long_rel_error is not None for row in lines):
        shown |= {
            "long\nerror": lambda row: number(row.long_rel_error),
            "long\nbias": lambda row: number(row.long_gain),
            "long\ntrend": partial(long_trend, rows),
        }
    else:
        shown["trend"] = rollout_trend
    workloads = {row.workload for row in lines}
    notes = [
        f"A negative bias means that outputs shrink. {tables.interval_note(rows, lines)}".strip(),
        *tables.copy_notes(rows, workloads),
        *tables.row_notes(rows, (row for row in rows.named if row.workload in workloads)),
    ]
    return tables.table("Accumulated bias, against float64", rows, lines, shown, notes)


def _policy(rows: Rows, lines: list[Row]) -> Table:
    lines = [row for row in lines if (row.policy_kl, row.value_error) != (None, None)]
    collectors = listing(row.collected_by or "fp32" for row in lines)
    shown: tables.Shown = {
        "KL\ndivergence": lambda row: number(row.policy_kl),
        "PPO ratio\nspread": lambda row: number(row.ratio_spread),
        "of which\nbias": lambda row: number(row.bias_spread),
        "worst\nratio - 1": lambda row: number(row.ratio_worst),
        "changed\nactions": lambda row: percent(row.changed_actions),
        "value\nerror": lambda row: number(row.value_error),
    }
    return tables.table(f"Policy, against {collectors} stepping", rows, lines, shown)


def _beside(times: list[str], speeds: list[float | None]) -> list[str]:
    """Each time with its speed, padded so that both line up."""
    brackets = [f" ({tables.times(ratio)})" if ratio else "" for ratio in speeds]
    width = max(map(len, brackets))
    return [
        time if time == MISSING else time + text.rjust(width)
        for time, text in zip(times, brackets, strict=True)
    ]


def _throughput(lines: list[Row]) -> Table:
    """A line for each setting, with the cells side by side."""
    measured = timed(lines)
    by_setting = grouped(measured, setting)
    values: dict[str, list[str]] = {}
    yardsticks = {}
    for (_, cell), peers in grouped(measured, place_of).items():
        column = [next((row for row in group if row.cell == cell), None) for group in by_setting.values()]
        over = yardstick(peers) if len(peers) > 1 else None
        if over is not None:
            yardsticks[cell] = setting(over)
        for which in _PASSES:
            times = [decimal(getattr(row, f"{which}_ms", None)) for row in column]
            speeds = [speed(row, over, which) if row else None for row in column]
            values[f"{cell} {which}\nms" + (" (speed)" if any(speeds) else "")] = _beside(times, speeds)
    names = [name + " (wrong)" * any(row.wrong for row in group) for name, group in by_setting.items()]
    title = f"Throughput for {listing(str(row.timed_steps) for row in measured if row.timed_steps)} steps"
    if len(set(yardsticks.values())) > 1:
        title += f", against {listing(f'{name} ({cell})' for cell, name in yardsticks.items())}"
    elif yardsticks:
        title += f", against {listing(yardsticks.values())}"
    if any(row.train_ms for row in measured):
        title += " (train is forward with backward)"
    return Table(title, {"setting": names}, filled(values))


def _joint_throughput(rows: Rows, lines: list[Row]) -> Table:
    yardsticks = {place: yardstick(peers) for place, peers in grouped(lines, place_of).items() if peers[1:]}
    overs = [yardsticks.get(place_of(row)) for row in lines]
    values = {"steps": [tables.word(row.timed_steps) for row in lines]}
    for which in _PASSES:
        values[f"{which}\nms"] = [decimal(getattr(row, f"{which}_ms")) for row in lines]
        values[f"{which}\nspeed"] = [
            tables.times(speed(*pair, which)) for pair in zip(lines, overs, strict=True)
        ]
    values["against"] = [setting(over) if over else MISSING for over in overs]
    return Table("Throughput", tables.key_columns(rows, lines), filled(values))
