"""The rules on whether the rows ran, compute the right thing, and are as accurate as they can be."""

from collections import defaultdict
from collections.abc import Iterator

from rnncheck import catalog
from rnncheck.formats.modes import MODES
from rnncheck.gate import thresholds
from rnncheck.gate.judge import planned
from rnncheck.metrics import DEFAULT_MAX_EXCESS, metric_of
from rnncheck.schema.figures import CheckStatus
from rnncheck.schema.labels import check_name
from rnncheck.schema.row import Row
from rnncheck.text import count, grouped, listing
from rnncheck.verdict.rows import Claim, Kind, Rows

_DETACHED = 0.5
"""The error above which a gradient counts as absent. An absent one is off by 1."""

_NOT_OK: dict[str, tuple[Kind, str]] = {
    "error": ("crashed", "Failed to run"),
    "nonfinite": ("not_finite", "Not finite"),
    "unsupported": ("not_measured", "Not supported"),
}
_MAIN_FIGURES = ("rel_error", "grad_rel_error", "long_rel_error", "forward_ms", "ratio_spread")
_SERVED_AFTER_PREFILL = ("handover_error", "second_prefill_error")
_FIGURE_NAMES = {
    "rel_error": "error",
    "long_rel_error": "long episode's error",
    "worst_head_error": "worst head's error",
    "handover_error": "error of decode after prefill",
    "second_prefill_error": "error of a second prefill",
    "forward_ms": "time",
}


def figure_name(figure: str) -> str:
    """A figure's name in a sentence, such as `gradient error` or `error of the final c`."""
    metric, (field, _, entry) = metric_of(figure), figure.partition(".")
    if metric is None or not entry:
        return _FIGURE_NAMES.get(field, metric.label if metric else figure)
    return f"error of the {metric.label} {entry}"


def _where_to_look(row: Row) -> str:
    """What the row's worst figure says about the fault's place, as a template."""
    if row.excess_figure in _SERVED_AFTER_PREFILL:
        return " Check that the state is returned and taken in the same layout and scale."
    text = f" That is head {row.worst_head}." * (row.excess_figure == "worst_head_error")
    return text + f" It stands out from about step {row.excess_from_step}." * bool(row.excess_from_step)


def incomplete(rows: Rows) -> Iterator[Claim]:
    done = len(rows.report.rows)
    if not rows.report.complete:
        text = "Incomplete: the audit was interrupted after {done} of {planned}."
        yield Claim("incomplete", (), text, done=done, planned=count(len(planned(rows.report)), "row"))
    elif not done:
        yield Claim("incomplete", (), "The report has no rows.")


def _checks(row: Row, status: CheckStatus) -> list[str]:
    return [check for check, found in row.checks.items() if found == status]


def wrong(rows: Rows) -> Iterator[Claim]:
    """One claim for each backend, whose first fault stands for the rest."""
    for group in grouped(rows.named, lambda row: row.backend if row.wrong else None).values():
        first = group[0]
        violated = [c for row in group for c in _checks(row, "violated") if c not in row.informing_checks]
        text = "A wrong computation, not drift, in {rows}"
        text += ": {fault}." if len({row.wrong for row in group}) == 1 else ". In {first}: {fault}."
        if first.wrong == first.unexplained.get(first.excess_figure or ""):
            text += _where_to_look(first)
        text += " Checks violated: {checks}." * bool(violated)
        workload = rows.report.workload_of(first)
        if "resets" in violated and workload.resets and not first.is_builtin:
            remedy = "inputs that have none" if workload.inputs else "--reset-prob 0"
            text += f" If it is not meant to take resets, give {remedy}."
        checks = listing(map(check_name, violated))
        yield Claim("wrong", group, text, fault=first.wrong, first=first, checks=checks)


def failing_calls(rows: Rows) -> Iterator[Claim]:
    """The file that repeats a failure, unless the words for a wrong computation name it."""
    for row in rows.named:
        if row.failing_call and row.failing_call not in (row.wrong or ""):
            text = "--inputs {path} repeats the smallest call that was found to show this in {rows}."
            yield Claim("excess", row, text, path=row.failing_call)


def did_not_run(rows: Rows) -> Iterator[Claim]:
    for row in rows.report.rows:
        if row.status != "ok":
            kind, words = _NOT_OK[row.status]
            yield Claim(kind, row, words + ": {rows}" + (" ({why})." if row.reason else "."), why=row.reason)
        elif doubt := row.reasons.get("wrong"):
            text = "It is not known whether {rows} compute{s/} the right thing: {why}."
            if not row.is_builtin and row.output_floor is not None:
                text += " If it takes only some lengths, give as_backend its multiple_of."
            yield Claim("crashed", row, text, why=doubt)


def not_finite(rows: Rows) -> Iterator[Claim]:
    """Figures that came out as NaN or infinite, in rows whose rollout is finite."""
    for row in rows.stable:
        workload, found = rows.report.workload_of(row), defaultdict(list)
        for figure in row.not_finite:
            metric = metric_of(figure)
            if metric and not metric.signed and not thresholds.is_chaotic(metric, row, workload):
                found[row.overflows_rightly(figure)].append(f"the {figure_name(figure)}")
        for overflows_too, figures in found.items():
            text = "Not finite in {rows}: {figures}."
            text += " A plain implementation overflows there too: use a wider format." * overflows_too
            yield Claim("not_finite", row, text, figures=figures)


def exceeds(rows: Rows, row: Row) -> bool:
    """Whether the row's excess is beyond its limit: the user's, or else the default."""
    matching = (each for each in rows.report.config.gate.thresholds if thresholds.matches(each, row.key))
    limits = [each.limits["max_excess"] for each in matching if "max_excess" in each.limits]
    return (row.excess or 0) > min(limits, default=DEFAULT_MAX_EXCESS)


def excess(rows: Rows) -> Iterator[Claim]:
    """Whether each of the user's backends is as accurate as its arithmetic allows, and which rows are not."""
    measured = [row for row in rows.stable if row.excess is not None]
    # What a narrow state adds was asked for, and has rules of its own, unless it fails the gate.
    judged = (row for row in measured if row.state_dtype in (None, "fp32") or row.key in rows.failed)
    beyond = [row for row in judged if exceeds(rows, row)]
    for (backend, cause), group in grouped(beyond, lambda row: (row.backend, row.excess_cause)).items():
        worst = max(group, key=lambda row: row.excess or 0)
        text = "{rows} {is/are} less accurate than {its/their} arithmetic allows"
        text += ": the" if len(group) == 1 else ". In {worst}, the"
        text += " {name} is {excess:factor} times a plain implementation's"
        text += "." + _where_to_look(worst)
        text += " The cause: {cause}." if cause else " No rounding that was observed explains that."
        # In a built-in backend, drift with a named cause is a reason for the advice, and no alarm.
        yield Claim(
            "explained_excess" if cause and backend in catalog.BACKENDS else "excess",
            group,
            text,
            worst=worst,
            figure=worst.excess_figure,
            name=figure_name(worst.excess_figure or "error"),
            excess=worst.excess,
            step=worst.excess_from_step,
            cause=cause,
        )
    for row in measured:
        has_overflowed = not all(map(row.overflows_rightly, row.not_finite))
        has_flaw = exceeds(rows, row) or has_overflowed or row.corner_mistakes
        if not row.is_builtin and not has_flaw:
            text = (
                "{rows} {is/are} as accurate as {its/their} arithmetic allows: the worst error is "
                "{excess:factor} times a plain implementation's."
            )
            yield Claim("accurate", row, text, excess=row.excess)


def chaos(rows: Rows) -> Iterator[Claim]:
    workloads = rows.report.workloads
    chaotic = [w for w in workloads if w.dynamics == "chaotic"]
    late = [w for w in workloads if w.long_dynamics == "chaotic" and w.dynamics != "chaotic"]
    horizons = [float(w.horizon) for w in chaotic if w.horizon is not None]
    in_the_rollout = (
        "Chaos, not drift, in {places}: a single fp32 rounding grows until it takes over"
        + ", by step {horizon:steps}" * bool(horizons)
        + ". No precision can follow such a rollout, so only the one-step figures judge a backend."
    )
    in_the_long_episode = "The long episode is chaotic in {places}, so its figures blame no backend."
    for group, text in ((chaotic, in_the_rollout), (late, in_the_long_episode)):
        if any(w.regime is None and w.inputs is None for w in group):
            text += " Trained weights can be chaotic on random inputs alone: give real ones with --inputs."
        if group:
            about = [row for w in group for row in rows.report.rows_of(w)]
            places = [rows.labels.place(w.name, w.cell) for w in group]
            yield Claim("chaos", about, text, places=places, horizon=horizons)


def _is_more_exact(row: Row) -> bool:
    """Whether all that differs from the row's mode is that a product keeps fp32's bits."""
    if (mode := MODES.get(row.mode)) is None:
        return False
    asked = {mode.kernel.seen_as, mode.library.seen_as}
    inexact = [read for read in row.products.values() if read.rounding not in (None, "unknown", "exact")]
    return (
        any(read.rounding == "exact" for read in row.products.values())
        and all((read.rounding, read.bits) in asked for read in inexact)
        and row.output_dtype in (None, "float32", mode.library.format.dtype)
    )


def mismatches(rows: Rows) -> Iterator[Claim]:
    ran = [row for row in rows.report.rows if not row.wrong]
    for row in ran:
        if row.mismatch and _is_more_exact(row):
            yield Claim("remark", row, "{rows} {was/were} more exact than asked: {how}.", how=row.mismatch)
        elif row.mismatch:
            yield Claim("mismatch", row, "Not the arithmetic asked for, in {rows}: {how}.", how=row.mismatch)
    environment = rows.report.environment
    in_tf32 = [row for row in ran if row.mode in MODES and MODES[row.mode].allows_tf32]
    if environment.variables.get("NVIDIA_TF32_OVERRIDE") == "0" and environment.gpu and in_tf32:
        text = "NVIDIA_TF32_OVERRIDE=0 turns TF32 off in cuBLAS and cuDNN. Unset it to audit their TF32."
        yield Claim("remark", in_tf32, text)


def violated_checks(rows: Rows) -> Iterator[Claim]:
    """Violations that fail nothing. The first one's note stands for the rest, which often follow from it."""
    by_checks = defaultdict(list)
    for row in (row for row in rows.named if not row.wrong):
        violated = _checks(row, "violated")
        if "state_gradients" in violated and (row.state_grad_error or 0) > _DETACHED:
            violated.remove("state_gradients")
            text = (
                "The state is detached in {rows}: {note}. Truncated backpropagation does that on purpose, so "
                "it fails only --max-state-grad-error."
            )
            note = row.check_notes.get("state_gradients") or "no gradient passes through it"
            yield Claim("violated_check", row, text, note=note, state_grad_error=row.state_grad_error)
        if violated:
            by_checks[tuple(violated)].append(row)
    for checks, group in by_checks.items():
        why = group[0].check_notes.get(checks[0])
        text = f"The {{checks}} {'checks are' if checks[1:] else 'check is'} violated in {{rows}}"
        text += ": {note}" * bool(why)
        text += ". This workload does not depend on that, so it does not fail the gate."
        yield Claim("violated_check", group, text, checks=listing(map(check_name, checks)), note=why)


def declined_sizes(rows: Rows) -> Iterator[Claim]:
    for row in rows.named:
        if row.checks.get("sizes") == "held" and (why := row.check_notes.get("sizes")):
            yield Claim("not_measured", row, "Not every size was checked in {rows}: {why}.", why=why)


def later_inputs(rows: Rows) -> Iterator[Claim]:
    for row in rows.sound:
        if row.prefix_invariant is False and not row.is_builtin and not row.repeat_noise:
            text = (
                "In {rows}, later inputs change the last bits of earlier outputs. That is rounding, no leak."
            )
            yield Claim("remark", row, text)


def flips(rows: Rows) -> Iterator[Claim]:
    if flipped := [row for row in rows.sound if row.flips]:
        text = (
            "In {rows}, rounding flipped a discrete choice of your cell, such as a sample, that was nearly a "
            "tie. That is not drift, so the errors leave out the steps it changed: up to {share:percent}."
        )
        yield Claim("remark", flipped, text, share=max(row.flipped_steps or 0.0 for row in flipped))


def missing_figures(rows: Rows) -> Iterator[Claim]:
    for row in rows.stable:
        if row.excess is None and "excess" in row.reasons:
            text = "Not known: whether {rows} {is/are} as accurate as {its/their} arithmetic allows ({why})."
            yield Claim("not_measured", row, text, why=row.reasons["excess"])
    for figure in _MAIN_FIGURES:
        for row in rows.sound:
            if getattr(row, figure) is None and figure in row.reasons and figure not in row.not_finite:
                text = "No figure for the {figure} in {rows}: {why}."
                yield Claim("not_measured", row, text, figure=figure_name(figure), why=row.reasons[figure])


def workload_notes(rows: Rows) -> Iterator[Claim]:
    workloads = rows.report.workloads
    for note in dict.fromkeys(note for workload in workloads for note in workload.notes):
        places = [rows.labels.place(w.name, w.cell) for w in workloads if note in w.notes]
        text = "Note: {note}." if len(places) == len(workloads) else "Note on {places}: {note}."
        yield Claim("remark", (), text, note=note, places=places)


def coverage(rows: Rows) -> Iterator[Claim]:
    """Which checks of the computation held, and which were not made."""
    checked = [row for row in rows.named if row.checks]
    held = {check for row in checked for check in _checks(row, "held")}
    is_clean = bool(held) and not any(row.wrong or _checks(row, "violated") for row in rows.named)

    skipped = {row.key: _checks(row, "not checked") for row in checked}
    nowhere = [c for c in next(iter(skipped.values()), ()) if all(c in each for each in skipped.values())]
    gaps = [listing(map(check_name, nowhere))] if nowhere else []
    by_gap = grouped(checked, lambda row: tuple(c for c in skipped[row.key] if c not in nowhere))
    for checks, group in by_gap.items():
        where = rows.labels.rows((row.key for row in group), marked=False)
        gaps.append(f"{listing(map(check_name, checks))} in {where}")

    text = f"{count(len(held), 'check')} of the computation held. " * is_clean
    text += "Not checked: {gaps} (--details says why)." * bool(gaps)
    if text:
        yield Claim("checks", checked, text.strip(), held=len(held), gaps="; ".join(gaps))
