"""The summary as Markdown tables, of which README.md shows the main ones."""

from collections.abc import Iterable, Sequence
from typing import Any

from benchmarks.reward.prediction import FIGURES, REPORTED

Summary = dict[str, Any]


def tables(summary: Summary) -> str:
    parts = (_tasks, _losses, _mismatches, _prediction, _bands, _kernels)
    return "\n\n".join(table for part in parts if (table := part(summary)))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    body = list(rows)
    lines = (header, ["---"] * len(header), *body) if body else ()
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _figure(value: float) -> str:
    return f"{value:.1e}".replace("e-0", "e-").replace("e+00", "") if value else "0"


def _by_arm(summary: Summary) -> dict[str, list[dict[str, Any]]]:
    tasks = list(summary["tasks"].values())
    return {name: [task["arms"][name] for task in tasks] for name in tasks[0]["arms"]}


def _tasks(summary: Summary) -> str:
    def row(name: str, task: dict[str, Any]) -> list[str]:
        seeds = [arm["seeds"] for arm in task["arms"].values()]
        rewards = f"{task['untrained_reward']:.2f}", f"{task['fp32_reward']:.2f}"
        return [f"`{name}`", f"{task['steps']:,}", f"{min(seeds)} to {max(seeds)}", *rewards]

    header = ("Task", "Steps for each agent", "Seeds in an arm", "Reward untrained", "Reward in fp32")
    return _table(header, (row(*item) for item in summary["tasks"].items()))


def _losses(summary: Summary) -> str:
    def cell(arm: dict[str, Any]) -> str:
        text = f"{100 * arm['lost']:+.2f} ± {100 * arm['margin']:.2f}"
        return f"**{text}**" if arm["cost_reward"] else text

    rows = ([f"`{name}`", *map(cell, arms)] for name, arms in _by_arm(summary).items())
    return _table(("Reward lost, %", *summary["tasks"]), rows)


def _mismatches(summary: Summary) -> str:
    def cell(arm: dict[str, Any]) -> str:
        return " / ".join(_figure(arm[name]) for name in REPORTED)

    rows = ([f"`{name}`", *map(cell, arms)] for name, arms in _by_arm(summary).items())
    return _table((" / ".join(f"`{name}`" for name in REPORTED), *summary["tasks"]), rows)


def _prediction(summary: Summary) -> str:
    rows = []
    for label, key in (("fp32 agents", "prediction"), ("The arm's own agents", "prediction_on_own_agents")):
        for name in FIGURES:
            test = summary[key][name]
            saved = " to ".join(f"{100 * end:+.1f}" for end in test.get("error_saved", ()))
            gained = " to ".join(f"{end:+.2f}" for end in test.get("correlation_gained", ()))
            error, correlation = f"{100 * test['error']:.1f}", f"{test['rank_correlation']:.2f}"
            rows.append([label, f"`{name}`", error, saved, correlation, gained])
    header = ("Error, % of reward", "`bias_spread` saves", "Rank correlation", "`bias_spread` gains")
    return _table(("Measured on", "Figure", *header), rows)


def _bands(summary: Summary) -> str:
    def row(band: dict[str, Any]) -> list[str]:
        lost = " to ".join(dict.fromkeys(f"{100 * band[end]:+.1f}" for end in ("least", "most")))
        return [_figure(band["from"]), f"{band['harmed']} of {band['arms']}", lost]

    bands = summary["yardstick"]["bands"] if summary["yardstick"] else []
    return _table(("`bias_spread` from", "Cases that cost reward", "Reward lost, %"), map(row, bands))


def _kernels(summary: Summary) -> str:
    rows = []
    for name, task in summary["tasks"].items():
        for mode, found in task["kernels"].items():
            pairs = ((found[f"kernel_{figure}"], found[f"emulated_{figure}"]) for figure in REPORTED)
            cells = [" / ".join(map(_figure, pair)) for pair in pairs]
            rows.append([name, f"`{mode}`", *cells, _figure(found["between"])])
    columns = (f"`{figure}`, kernel / emulated" for figure in REPORTED)
    return _table(("Task", "Mode", *columns, "Spread between the two"), rows)
