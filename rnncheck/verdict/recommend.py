"""The rules on what to set, which is the fastest row that is accurate enough, and on what to run next."""

from collections.abc import Iterator

from rnncheck import catalog
from rnncheck.config.model import Gate
from rnncheck.metrics import FP32_GRADE
from rnncheck.policy.yardstick import LIMIT
from rnncheck.schema.labels import setting
from rnncheck.schema.row import Pass, Row
from rnncheck.text import grouped
from rnncheck.verdict import snippets
from rnncheck.verdict.drift import LARGE_ERROR, is_biased
from rnncheck.verdict.rows import PASS_WORDS, Claim, Kind, Rows, by_place, is_incumbent, timed, yardstick
from rnncheck.verdict.soundness import exceeds

# Rounded weights alone make the long episode's error grow by up to 5 times. A 16-bit state does far more.
_DRIFTS, _HARMLESS = 5, 1e-3
_FIGURES = "{pace}, with an error of {error}."
_CUDNN_DRIFTS = (
    " On a GPU, cuDNN's LSTM drifts in long episodes, since its sigmoid is biased. Emulation leaves that "
    "out, so audit it on a GPU first."
)


def error_budget(gate: Gate) -> float | None:
    """The budget that was given, or else the tightest limit on rel_error that holds for every row."""
    if gate.error_budget is not None:
        return gate.error_budget
    limits = [t.max_rel_error for t in gate.thresholds if t.max_rel_error is not None and not t.selectors]
    return min(limits, default=None)


def _is_flattered(row: Row) -> bool:
    """Whether the row is known to be worse on a GPU than emulated: a cuDNN LSTM with fp32's accuracy."""
    entry = catalog.BACKENDS.get(row.backend)
    is_cudnns_lstm = entry is not None and entry.flags == "cudnn" and row.cell == "lstm"
    return row.emulated and is_cudnns_lstm and (row.rel_error or 0) <= FP32_GRADE


def caveat(picks: list[Row]) -> str:
    """The warning that must follow advice to use these rows, if there is one."""
    return _CUDNN_DRIFTS if any(map(_is_flattered, picks)) else ""


def _trusted(rows: Rows) -> list[Row]:
    return [row for row in rows.stable if row.rel_error is not None and row.key not in rows.failed]


def _fastest(fit: list[Row], which: Pass) -> list[Row]:
    """The fastest of `fit` in that pass, for each workload and cell that has one."""
    places = by_place(row for row in timed(fit) if row.step_time(which)).values()
    return [min(peers, key=lambda row: row.step_time(which) or 0) for peers in places]


def _picks(fit: list[Row]) -> list[Row]:
    """The fastest in training, or in the forward pass where nothing trains."""
    return list({row.place: row for row in (*_fastest(fit, "forward"), *_fastest(fit, "train"))}.values())


def _advice(rows: Rows, kind: Kind, picks: list[Row], words: str, **values: object) -> Iterator[Claim]:
    """A claim for each setting among `picks`, with the lines that select it.

    In `words`, `{use}` stands for the advice to use it, and `{pace}` for its speed.
    """
    peers = by_place(rows.named)
    for name, group in grouped(picks, setting).items():
        which: Pass = "train" if all(row.step_time("train") for row in group) else "forward"
        overs = [yardstick(peers[row.place]) or row for row in group]
        speeds = [row.speed(over, which) for row, over in zip(group, overs, strict=True)]
        is_compared = overs != group and None not in speeds
        pace = "{speed:factor} times as fast as {over}" if is_compared else "{ms:decimal} ms"
        use = "use {setting}" if len(group) == len(peers) else "for {places}, use {setting}"
        use += " (emulated)" * group[0].emulated
        text = words.replace("{use}", use).replace("{pace}", f"{pace} ({PASS_WORDS[which]})")
        yield Claim(
            kind,
            group,
            text[0].upper() + text[1:] + caveat(group),
            snippets.for_torch(rows.report, group),
            setting=name,
            places=rows.places(group),
            speed=speeds,
            over=list(map(setting, overs)),
            ms=[getattr(row, f"{which}_ms") for row in group],
            error=[row.rel_error for row in group],
            **values,
        )


def _fastest_of(rows: Rows, fit: list[Row], quality: str, **values: object) -> Iterator[Claim]:
    picks = _picks(fit)
    measured = "measured " * any(row.emulated for row in rows.stable)
    words = f"{{use}}, the fastest {measured}{quality}: {_FIGURES}"
    yield from _advice(rows, "recommendation", picks, words, **values)
    faster = [row for row in _fastest(fit, "forward") if not row.step_time("train") and row not in picks]
    yield from _advice(rows, "alternative", faster, "if you need no gradients, {use}: " + _FIGURES)


def _in_torchrl(rows: Rows, picks: list[Row], fit: list[Row]) -> Iterator[Claim]:
    """The nearest setting of TorchRL, for those who audit its backends or give --error-budget."""
    is_wanted = rows.report.config.gate.error_budget is not None or any(map(snippets.is_torchrls, rows.named))
    if not is_wanted or any(map(snippets.is_torchrls, picks)):
        return
    measured = _picks(list(filter(snippets.is_torchrls, fit)))
    for row in (measured or picks)[:1]:
        if nearest := snippets.nearest_in_torchrl(rows.report, row):
            backend, mode = nearest
            text = "If you use TorchRL, these lines select {backend} {mode}"
            text += "." if measured else ", its nearest. Measure it with --backends {backend} --modes {mode}."
            code = snippets.for_torchrl(backend, mode)
            yield Claim("alternative", measured, text, code, backend=backend, mode=mode)


def _left_out(rows: Rows, picks: list[Row], why: str, **values: object) -> Iterator[Claim]:
    """The claim that some workloads or cells have no pick. Chaos has a claim of its own."""
    picked = {row.place for row in picks}
    if others := [row for row in rows.stable if row.place not in picked]:
        text = f"No recommendation{' for {places}' * bool(picks)}: {why}."
        yield Claim("no_recommendation", others, text, (), places=rows.places(others), **values)


def within_budget(rows: Rows) -> Iterator[Claim]:
    gate = rows.report.config.gate
    if (budget := error_budget(gate)) is None:
        return
    if not timed(rows.stable):
        if gate.error_budget is not None:
            text = "No recommendation: it takes measured, timed rows of a stable workload."
            yield Claim("no_recommendation", (), text)
        return
    fit = [row for row in _trusted(rows) if (row.rel_error or 0) <= budget]
    yield from _fastest_of(rows, fit, "within an error of {budget}", budget=budget)
    yield from _in_torchrl(rows, _picks(fit), fit)
    why = "no measured, timed row passes the gate within an error of {budget}"
    yield from _left_out(rows, _picks(fit), why, budget=budget)


def _is_flawless(rows: Rows, row: Row) -> bool:
    """Whether the row has no bias, no large or runaway error, and no excess."""
    error = rows.worst_error(row)
    drifts = rows.long_episode_counts(row) and (row.long_growth or 0) > _DRIFTS and error > _HARMLESS
    lost_long_episode = "long_rel_error" in row.reasons and rows.report.workload_of(row).long_steps
    costs_reward = (row.bias_spread or 0) > LIMIT
    flaws = (drifts, lost_long_episode, costs_reward, error > LARGE_ERROR, row.not_finite, exceeds(rows, row))
    return not (any(flaws) or is_biased(rows, row))


def fit_for_use(rows: Rows) -> list[Row]:
    """The rows that pass the gate and have no flaw."""
    return [row for row in _trusted(rows) if _is_flawless(rows, row)]


def _most_accurate(rows: Rows, fit: list[Row]) -> list[Row]:
    """The pick where there are no times to compare."""

    def rank(row: Row) -> tuple[float, bool, bool]:
        # Of rows with fp32's accuracy, a measured one comes first, and of those, what people already run.
        # Emulation knows the incumbents least, since their kernels are not ours.
        is_preferred = not is_incumbent(row) if row.emulated else is_incumbent(row)
        return max(row.rel_error or 0, FP32_GRADE), row.emulated, not is_preferred

    return [min(peers, key=rank) for peers in by_place(fit).values()]


def without_bias(rows: Rows) -> Iterator[Claim]:
    """The recommendation that needs no budget, where there is a choice."""
    places = by_place(rows.named).values()
    has_choice = any(sum(row.status != "unsupported" for row in peers) > 1 for peers in places)
    if error_budget(rows.report.config.gate) is not None or not has_choice:
        return
    fit = fit_for_use(rows)
    picks = _picks(fit)
    if picks and any(len(timed(rows.distinct(peers))) > 1 for peers in places):
        yield from _fastest_of(rows, fit, "with no bias")
        coarse = {row.place for row in picks if (row.rel_error or 0) > FP32_GRADE}
        exact = [row for row in fit if row.place in coarse and (row.rel_error or 0) <= FP32_GRADE]
        words = "if you need fp32's accuracy, {use}: " + _FIGURES
        yield from _advice(rows, "alternative", _picks(exact), words)
    else:
        picks = _most_accurate(rows, fit)
        yield from _advice(rows, "recommendation", picks, "{use}, which has no bias and an error of {error}.")
        if any(row.emulated for row in fit):
            text = (
                "If you train on a GPU, choose there: emulated rows are not timed, so speed played no part."
            )
            yield Claim("alternative", (), text)
    yield from _in_torchrl(rows, picks, fit)
    if any(row.rel_error is not None for row in rows.stable):
        yield from _left_out(rows, picks, "each row is biased, errs too much or fails the gate")


def next_step(rows: Rows) -> Iterator[Claim]:
    """How to audit one's own model, and the command that explains the row that most needs it."""
    workloads, text = rows.report.workloads, ""
    if rows.stable and all(workload.regime for workload in workloads):
        text = "These gates and keys are random: give --inputs to audit yours. "
        if any(workload.has_weights for workload in workloads):
            text = "These weights are random: give --weights to audit yours. "

    explainable = [row for row in rows.stable if row.is_builtin and row.execution == "eager"]
    if any(row.state_dtype for row in rows.named):  # The question is about narrow states.
        explainable = [row for row in explainable if row.state_dtype not in (None, "fp32")]
    candidates = [row for row in explainable if rows.worst_error(row) > FP32_GRADE]
    row = max(candidates, key=lambda row: (is_biased(rows, row), rows.worst_error(row)), default=None)
    if row is None:
        if text:
            yield Claim("next_step", (), text.strip())
    elif command := snippets.explain_command(rows.report, row):
        yield Claim("next_step", row, text + "To see which rounding is to blame:", [command])
    elif (program := rows.report.workload_of(row).program) and program.from_run:
        text += "To see which rounding causes the error of {rows}, give --save FILE, and explain that file."
        yield Claim("next_step", row, text)
    else:
        text += (
            "To see which rounding causes the error of {rows}, run rnncheck explain. It takes weights and "
            "inputs as files, and your own cell as --cells package.module:name."
        )
        yield Claim("next_step", row, text)
