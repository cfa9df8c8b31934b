"""The plots of the HTML page, which are listed at the end."""

import io
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from rnncheck.formats.modes import MODES
from rnncheck.render.overview import cell_name, widths
from rnncheck.render.tables import mark, mark_notes, remarks
from rnncheck.schema.labels import setting
from rnncheck.schema.row import Row
from rnncheck.text import grouped, number, printable
from rnncheck.verdict.rows import PASS_WORDS, Rows, timed

# Colour tells modes apart, in a palette that suits colour blindness, and marker shape tells the rest.
_PALETTE = ["#0072b2", "#d55e00", "#009e73", "#e69f00", "#56b4e9", "#cc79a7", "#000000", "#7f5a28"]
_COLOURS = dict(zip(MODES, cycle(_PALETTE)))
_MARKERS = "os^Dv<>PX*hp"
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e6e6e6",
    "axes.axisbelow": True,
    "legend.frameon": False,
    "text.parse_math": False,  # A name with a $ in it is not a formula.
    "text.usetex": False,
    "svg.hashsalt": "rnncheck",
}
_LONGEST_NAME = 36
_PANELS_IN_A_LINE = 2
_INCHES_PER_NAME = 0.22

Curve = dict[int, float]
"""Errors, by the step at which their window ends."""
_COINCIDE = 1.12
"""The factor within which curves would be drawn on top of each other."""


def names(rows: Rows, row: Row) -> list[str]:
    """The labels of the row and of its aliases."""
    found = []
    for alias in rows.aliases(row):
        name = printable(alias.state_dtype if rows.of_a_language_model else setting(alias))
        name = "…" + name[1 - _LONGEST_NAME :] if len(name) > _LONGEST_NAME else name
        found.append(name + mark(alias) + remarks(alias))
    return found


def look(rows: Rows, row: Row) -> dict[str, Any]:
    kinds = list(dict.fromkeys((r.backend, r.execution, r.state_dtype) for r in rows.named))
    marker = _MARKERS[kinds.index((row.backend, row.execution, row.state_dtype)) % len(_MARKERS)]
    colour = _COLOURS.get(row.mode, "#777777")
    if rows.of_a_language_model:  # Its rows share their mode.
        colour = _PALETTE[rows.named.index(row) % len(_PALETTE)]
    return {"color": colour, "marker": marker, "markerfacecolor": "white" if row.emulated else colour}


@dataclass(frozen=True)
class Plot:
    """A picture of one workload, with a panel for each cell."""

    title: str
    shows: Callable[[Row], object]
    """Whether a row has something to draw."""
    draw: Callable[[Axes, Rows, list[Row]], None]
    share_y: bool = True

    def __call__(self, rows: Rows, workload: str, image: str = "png") -> bytes | None:
        """The `png` or the `svg`. None if there is nothing to draw."""
        ran = (row for row in rows.distinct(rows.named) if row.workload == workload and row.status == "ok")
        lines = list(filter(self.shows, ran))
        return _picture(self, rows, lines, image) if lines else None


def _picture(plot: Plot, rows: Rows, lines: list[Row], image: str) -> bytes:
    by_cell = grouped(lines, lambda row: row.cell)
    across = min(len(by_cell), _PANELS_IN_A_LINE)
    down = math.ceil(len(by_cell) / across)
    most_names = max(sum(len(names(rows, row)) for row in group) for group in by_cell.values())
    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        height = max(3.8 if plot.share_y else 2.4, 1.2 + _INCHES_PER_NAME * most_names)
        figure = Figure(figsize=(10, height * down), layout="constrained")
        panels = list(figure.subplots(down, across, sharex=True, sharey=plot.share_y, squeeze=False).flat)
        for axes, group in zip(panels, by_cell.values(), strict=False):
            plot.draw(axes, rows, group)
            workload = rows.report.workload_of(group[0])
            title = f"{cell_name(workload.cell)}, B={workload.batch} {widths(workload)}"
            if model := workload.language_model:
                title = f"{model.family}, B={workload.batch}"
            axes.set_title(printable(title), loc="left", fontweight="bold")
            axes.tick_params(labelbottom=True, labelleft=True)
        for axes in panels[len(by_cell) :]:
            axes.remove()
        for axes in figure.axes:
            _name_the_ends(axes)
        for note in mark_notes(alias for row in lines for alias in rows.aliases(row)):
            figure.supxlabel(note, x=0.99, ha="right", fontsize=8)
        file = io.BytesIO()
        metadata = {"Date": None, "Creator": None} if image == "svg" else None
        figure.savefig(file, format=image, dpi=150, metadata=metadata)
    return file.getvalue()


def _name_the_ends(axes: Axes) -> None:
    """Writes the label of each line that has a `gid` beside the panel, clear of the other labels."""
    lines = [line for line in axes.get_lines() if line.get_gid()]
    ends = [tuple(np.asarray(line.get_xydata())[-1]) for line in lines]
    if not lines:
        return
    low, high = map(math.log, axes.get_ylim())
    order = sorted(range(len(lines)), key=lambda n: ends[n][1])
    wanted = [(math.log(ends[n][1]) - low) / (high - low) for n in order]
    sizes = [str(lines[n].get_label()).count("\n") + 1 for n in order]
    line_height = min(0.052, 1 / sum(sizes))
    for n, height in zip(order, spread(wanted, [size * line_height for size in sizes]), strict=True):
        colour = lines[n].get_color()
        leader = {"arrowstyle": "-", "color": colour, "lw": 0.5, "ls": ":", "relpos": (0, 0.5)}
        axes.annotate(
            str(lines[n].get_label()),
            ends[n],
            (1.05, height),
            textcoords="axes fraction",
            va="center",
            color=colour,
            arrowprops=leader,
        )


def spread(wanted: Sequence[float], sizes: Sequence[float]) -> list[float]:
    """Middles between 0 and 1, near the rising `wanted`, at which things of these sizes do not overlap."""
    middles, floor = [], 0.0
    for middle, size in zip(wanted, sizes, strict=True):
        middles.append(max(middle, floor + size / 2))
        floor = middles[-1] + size / 2
    ceiling = 1.0
    for n in reversed(range(len(middles))):
        middles[n] = min(middles[n], ceiling - sizes[n] / 2)
        ceiling = middles[n] - sizes[n] / 2
    return middles


def error_axis(axes: Axes, errors: Sequence[float]) -> None:
    axes.set_yscale("log")
    # Whole decades, so that there are always two ticks to read.
    low, high = (math.floor(math.log10(error)) for error in (min(errors), max(errors)))
    axes.update_datalim([(1, 10.0**low), (1, 10.0 ** (high + 1))], updatex=False)
    axes.autoscale_view()
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: number(value, 1)))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.set_ylabel("relative error against float64")


def log_x(axes: Axes, label: str, base: int) -> None:
    axes.set_xscale("log", base=base)
    show = (lambda value: number(value, 1)) if base == 10 else (lambda value: f"{value:,.10g}")
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: show(value)))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel(label)


def _positive(points: Mapping[int, float | None]) -> Curve:
    """The points that logarithmic axes can show."""
    return {step: error for step, error in points.items() if error and error > 0 and step > 0}


def _kl_curve(row: Row) -> Curve:
    return _positive(row.kl_by_step)


def _kl_axis(axes: Axes, rows: Rows, kls: list[float]) -> None:
    if floor := rows.report.workloads[0].floor_kl:
        axes.axhline(floor, color="#555555", lw=0.8, ls="--")
        place = axes.get_yaxis_transform()
        axes.text(0.01, floor, "the whole model in bf16", transform=place, va="bottom", color="#555555")
    error_axis(axes, [*kls, floor] if floor else kls)
    axes.set_ylabel("KL from an fp32 state")


def _draw_kl_curves(axes: Axes, rows: Rows, lines: list[Row]) -> None:
    _draw_curves(_kl_curve, "decoded steps", axes, rows, lines)
    _kl_axis(axes, rows, [kl for row in lines for kl in _kl_curve(row).values()])


def _scatter(axes: Axes, points: Sequence[tuple[str, float, float, dict[str, Any]]]) -> None:
    """Draws each (label, x, y, style), with a legend beside the panel."""
    for label, x, y, style in points:
        # A leading space, since matplotlib hides a label that starts with an underscore.
        axes.plot([x], [y], ls="", ms=7, alpha=0.75, label=" " + label, **style)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), handletextpad=0)


def _draw_bytes(axes: Axes, rows: Rows, lines: list[Row]) -> None:
    points = [(names(rows, r)[0], r.state_bytes or 0, r.logit_kl or 0.0, look(rows, r)) for r in lines]
    model = rows.report.workloads[0].language_model
    if model and (plan := model.plan) and plan.logit_kl > 0:
        points.append(("plan by layer", plan.state_bytes, plan.logit_kl, {"marker": "*", "color": "k"}))
    _scatter(axes, points)
    axes.set_xlim(left=0)
    axes.set_xlabel("bytes of one sequence's states")
    _kl_axis(axes, rows, [kl for _, _, kl, _ in points])


_POLICY = {
    "ratio_spread": ("spread", "o", "#0072b2", -0.2),
    "bias_spread": ("of which bias", "s", "#d55e00", 0.0),
    "ratio_worst": ("worst", "x", "#555555", 0.2),
}
"""The name, marker and colour of each field, and its offset from the row's line, so that none is hidden."""


def _coincide(first: Curve, second: Curve) -> bool:
    return first.keys() == second.keys() and all(
        abs(math.log(first[step] / second[step])) < math.log(_COINCIDE) for step in first
    )


def bundles(lines: list[Row], curve: Callable[[Row], Curve]) -> list[list[Row]]:
    """Rows whose curves would hide each other, together. Each bundle is drawn once, with all of its names."""
    groups: list[list[Row]] = []
    for row in lines:
        group = next((group for group in groups if _coincide(curve(group[0]), curve(row))), None)
        if group is None:
            groups.append([row])
        else:
            group.append(row)
    return groups


def _draw_curves(curve: Callable[[Row], Curve], label: str, axes: Axes, rows: Rows, lines: list[Row]) -> None:
    for n, bundle in enumerate(bundles(lines, curve)):
        points = curve(bundle[0])
        axes.plot(
            list(points),
            list(points.values()),
            linestyle="--" if bundle[0].emulated else "-",
            lw=1.3,
            ms=4.5,
            markevery=(n % 3, 3) if len(points) > 3 else None,  # Curves that run together stay visible.
            label="\n".join(name for row in bundle for name in names(rows, row)),
            gid=f"curve-{n}",
            **look(rows, bundle[0]),
        )
    log_x(axes, label, 2)
    error_axis(axes, [error for row in lines for error in curve(row).values()])


def _draw_speeds(axes: Axes, rows: Rows, lines: list[Row]) -> None:
    which = "train" if all(row.train_ms for row in lines) else "forward"
    ms = {row.key: getattr(row, f"{which}_ms") for row in lines}
    _scatter(axes, [(", ".join(names(rows, r)), ms[r.key], r.rel_error or 0, look(rows, r)) for r in lines])
    room = [(min(ms.values()) / 2, 1), (max(ms.values()) * 2, 1)]  # For a tick on each side.
    axes.update_datalim(room, updatey=False)
    log_x(axes, f"ms, {PASS_WORDS[which]} (left is faster)", 2)
    error_axis(axes, [row.rel_error for row in lines if row.rel_error])


def _one_row_a_line(axes: Axes, rows: Rows, lines: list[Row]) -> None:
    axes.set_yticks(range(len(lines)), [", ".join(names(rows, row)) for row in lines])
    axes.set_ylim(len(lines) - 0.5, -0.5)


def _draw_gains(axes: Axes, rows: Rows, lines: list[Row]) -> None:
    axes.axvline(0, color="#555555", lw=0.8)
    for n, row in enumerate(lines):
        interval = None if row.gain_ci is None else abs(row.gain_ci)
        axes.errorbar(row.gain or 0.0, n, xerr=interval, capsize=3, ms=5, **look(rows, row))
    _one_row_a_line(axes, rows, lines)
    axes.locator_params(axis="x", nbins=4)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: number(value)))
    axes.set_xlabel("bias (gain): below 0, outputs shrink")


def _draw_policy(axes: Axes, rows: Rows, lines: list[Row]) -> None:
    for field, (name, marker, colour, offset) in _POLICY.items():
        points = [
            (value, n + offset) for n, row in enumerate(lines) if (value := getattr(row, field) or 0) > 0
        ]
        if points:
            axes.plot(*zip(*points, strict=True), ls="", marker=marker, ms=5, color=colour, label=name)
    _one_row_a_line(axes, rows, lines)
    log_x(axes, "distance of the PPO ratio from 1 (no mark: none)", 10)
    if axes.get_lines():
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, columnspacing=0.8, handletextpad=0)


def _against_age(title: str, field: str, label: str) -> Plot:
    def curve(row: Row) -> Curve:
        return _positive(row.curve(field))

    return Plot(f"Error against age, in {title}", curve, partial(_draw_curves, curve, f"age: {label}"))


long_episode = _against_age("the long episode", "long_curve", "steps since the episode began")
error_against_age = _against_age("the workload's episodes", "age", "steps since the last reset")
policy_ratio = Plot("The PPO ratio before any update", lambda row: row.ratio_spread, _draw_policy, False)
error_against_speed = Plot(
    "Error against speed, for measured rows", lambda row: timed([row]) and row.rel_error, _draw_speeds
)
LEADING = (
    long_episode,
    error_against_age,
    Plot("KL against decoded length", _kl_curve, _draw_kl_curves),
    Plot("KL against the state's size", lambda row: row.state_bytes and (row.logit_kl or 0) > 0, _draw_bytes),
)
"""The plots that come before a workload's tables. The `OTHERS` come after."""
OTHERS = (
    policy_ratio,
    Plot("Bias, with 95% intervals where there are any", lambda r: r.gain is not None, _draw_gains, False),
    error_against_speed,
)
