"""The rules on a policy: what the rows and a recorded program's own setting do to it."""

from collections.abc import Iterator

from rnncheck.metrics import FP32_GRADE
from rnncheck.policy.yardstick import HARM_BEGAN, HARMLESS_NOISE, band_of, place_of
from rnncheck.schema.figures import PolicyPart
from rnncheck.schema.labels import setting
from rnncheck.schema.report import Program, Setting
from rnncheck.schema.row import Pass, Row
from rnncheck.text import grouped
from rnncheck.verdict import snippets
from rnncheck.verdict.recommend import caveat, fit_for_use
from rnncheck.verdict.rows import PASS_WORDS, Claim, Rows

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
    stable = [row for row in ran if rows.report.dynamics_of(row) != "chaotic"]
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


def _study(row: Row) -> dict[str, object]:
    """The values that place a row in the study of reward."""
    place = place_in_study(row)
    band = band_of(row.bias_spread or 0)._asdict() if place == "harmful" else {}
    return {"place": place, "harm_began": HARM_BEGAN, **band}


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
            bias_spread=[row.bias_spread for row in group],
            harmless_noise=HARMLESS_NOISE,
            worst=setting(worst),
            arithmetic=_better_arithmetic(worst),
            collection=_matched_collection(worst),
            **_study(worst),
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


_WORTH_IT = 1.5
"""The speed-up for which a harmless setting is worth leaving."""
_NO_HEAD = " Its head was not recorded, since {no_head}: give --head package.module:function."
_STUDY = {
    "below": " That is harmless by rnncheck's PPO study, where harm began at a bias of {harm_began}.",
    "noisy": " That is more noise than rnncheck's PPO study found harmless, though it has little bias.",
    "near": " That is near the bias of {harm_began} at which rnncheck's PPO study began to lose reward.",
    "harmful": " That can cost reward: at this bias, {harmed} of {cases} cases in rnncheck's PPO study did.",
}


def _words(used: Setting) -> str:
    """`tf32 (cudnn)`, or `fp16 (cudnn, under bfloat16 autocast)`."""
    autocast = used.autocast and f"under {used.autocast} autocast"
    details = filter(None, [used.backend, autocast, "compiled" if used.compiled else None])
    mode = "float64" if used.dtype == "float64" else used.mode.replace("ieee", "fp32")
    return f"{mode} ({', '.join(details)})"


def _as_audited(rows: Rows, row: Row, program: Program) -> Program:
    """`program`, less its collection if the row's figures are against another one."""
    is_replaced = program.collection and program.collection.mode != "ieee" and row.collected_by is None
    if program.training and (rows.report.config.run.collect or (is_replaced and row.status == "ok")):
        return program.model_copy(update={"collection": None, "replay": None})
    return program


def _own_rows(rows: Rows) -> list[tuple[Row, Program]]:
    """The programs' own rows. Where some RNN leads to actions, those that do not are left out."""
    programs = ((row, rows.report.workload_of(row).program) for row in rows.report.rows if row.own)
    own = [(row, _as_audited(rows, row, program)) for row, program in programs if program is not None]
    return [(row, program) for row, program in own if row.policy_kl is not None or program.no_head] or own


def _is_exact(program: Program) -> bool:
    return program.replay is not None and program.replay.result == "same"


def _effect(rows: Rows, row: Row, program: Program) -> str:
    """What the own row shows, as a template."""
    if row.status != "ok" or row.wrong:
        return " Its row has no figures to go by: {reason}."
    if _is_exact(program):
        text = " The RNN gives the same bits in both, so it does not move your PPO ratio."
        return text + " The layers after it were not compared." + _NO_HEAD * bool(program.no_head)
    if row.key not in {each.key for each in rows.stable} | {r.key for r in rows.report.rows if r.same_as}:
        return " The rollout is chaotic, so no figure says what that does."
    subject = "Rounding alone" if program.replay and program.replay.result == "different" else "That"
    if not (program.collection and program.training):
        subject = "Against {collector} stepping, that"
    predicted = " (emulated)" * (row.emulated or "emulated" in (row.collected_by or ""))
    if place := place_in_study(row):
        text = f" {subject} moves your PPO ratio by {{ratio_spread}}{predicted}"
        return text + ", of which {bias_spread} is bias." + _STUDY[place]
    text = f" {subject} moves the RNN's outputs by {{error}}{predicted}."
    if program.no_head:
        return text + _NO_HEAD
    if rows.report.workload_of(row).head is None:
        return text + " For a policy's figures, give --head package.module:function."
    return text


def own_setting(rows: Rows) -> Iterator[Claim]:
    own = _own_rows(rows)
    for row, program in own:
        collection, training = (used and _words(used) for used in (program.collection, program.training))
        text = "You train in {training}." if training else "You run in {collection}."
        if collection and training:
            text = "You collect in {collection} and train in {training}."
        text = "{rnn}: " * (len(own) > 1) + text + _effect(rows, row, program)
        recorded = program.replay and program.replay.ratio_spread
        least, most = sorted((recorded or 0.0, row.ratio_spread or 0.0))
        if recorded and most > max(2 * least, FP32_GRADE):
            # The layers before the RNN count in it, and a library may pick other kernels for other calls.
            text += " In your recorded pass, the RNN and the layers before it moved it by {recorded}."
        if "dropout" in (program.no_head or "") and program.training:
            text += " Dropout in a head moves the ratio by itself."
        if place_in_study(row) and any(used and used.autocast for used in (program.collection, program.own)):
            text += " The head's own rounding comes on top."
        values = {
            "recorded": recorded,
            "rnn": rows.report.workload_of(row).module,
            "collection": collection,
            "training": training,
            "collector": row.collected_by or "fp32",
            "reason": row.wrong or row.reason,
            "ratio_spread": row.ratio_spread,
            "bias_spread": row.bias_spread,
            "error": row.rel_error if row.stepping_error is None else row.stepping_error,
            "no_head": program.no_head,
        }
        yield Claim("own_setting", row, text, (), **values | _study(row))


def replay(rows: Rows) -> Iterator[Claim]:
    """Whether the training pass reproduced collection. RNNs with the same answer share a conclusion."""
    for workload in rows.report.workloads:
        if not (workload.program and (found := workload.program.replay)):
            continue
        own = [row for row in rows.report.rows_of(workload) if row.own]
        text = {
            "same": "Before any update, training reproduces the RNN's outputs to the bit",
            "rounding": "Before any update, training reproduces the RNN's outputs up to rounding, of {gap}",
            "different": "Your training pass does not reproduce collection",
        }[found.result]
        is_one_of_several = sum(bool(other.replay) for other in rows.report.workloads) > 1
        text += " in {rnn}" * (is_one_of_several and found.is_fault) + "." + " {details}." * bool(found.text)
        values = {"result": found.result, "cause": found.cause, "gap": found.gap, "details": found.text}
        rnn = workload.module if found.is_fault else None
        yield Claim("wrong" if found.is_fault else "replay", own, text, (), rnn=rnn, **values)


def _lines(rows: Rows, row: Row, program: Program) -> list[str]:
    """The lines that move an existing program to `row`'s setting."""
    if row.backend == "triton":
        return ["import rnncheck.nn", f'rnncheck.nn.swap(model, precision="{row.mode}")  # before training']
    lines = snippets.for_torch(rows.report, [row])
    if program.own and program.own.autocast and row.execution == "eager" and row.mode not in ("fp16", "bf16"):
        device = program.own.device.partition(":")[0]
        flags = [line for line in lines if not line.startswith("rnn = ") and device == "cuda"]
        unset = f'with torch.autocast("{device}", enabled=False):'
        return [*flags, unset, "    y, state = rnn(x.float(), state)"]
    return lines


def change(rows: Rows) -> Iterator[Claim]:
    """The one change that is worth making to the program, for the RNN that needs it most."""
    own = [(row, program) for row, program in _own_rows(rows) if row.status == "ok" and not row.wrong]
    if not own:
        return
    if any(workload.program and workload.program.fault for workload in rows.report.workloads):
        yield Claim("recommendation", [row for row, _ in own], "Mend the training pass before anything else.")
        return
    mine, program = max(own, key=lambda each: each[0].bias_spread or 0)
    is_safe = (
        _is_exact(program)
        or place_in_study(mine) == "below"
        or (not place_in_study(mine) and mine in fit_for_use(rows))
    )
    found = program.replay
    if is_safe and found and found.result == "rounding" and (found.ratio_spread or 0) > HARMLESS_NOISE:
        text = (
            "Run the layers before the RNN in one precision in both phases: your ratio moves by more than "
            "rnncheck's PPO study found harmless, and the RNN is not the cause."
        )
        yield Claim("recommendation", mine, text)
        return
    which: Pass = "train" if program.training and mine.train_ms else "forward"
    peers = [row for row in fit_for_use(rows) if row.place == mine.place and not row.own]
    peers = [row for row in peers if place_in_study(row) in ("below", None)]
    best = max(peers, key=lambda row: (row.speed(mine, which) or 0, -(row.rel_error or 0)), default=None)
    gain = best and best.speed(mine, which)
    if is_safe and (gain or 0) < _WORTH_IT:
        text = "Change nothing in the RNN"
        text += ": no other setting here is both safe and much faster." if gain else "."
        yield Claim("recommendation", mine, text, setting=setting(mine))
    elif best is not None:
        text = "For speed, switch to {rows}" if is_safe else "Switch to {rows}"
        text += ", whose bias is {bias_spread}" if place_in_study(best) else ", whose error is {error}"
        text += ". Its RNN is {speed:factor} times as fast as yours ({timed})." if gain else "."
        values = {"bias_spread": best.bias_spread, "error": best.rel_error, "timed": PASS_WORDS[which]}
        code = _lines(rows, best, program)
        text += caveat([best])
        yield Claim("recommendation", best, text, code, setting=setting(best), speed=gain, **values)
    elif program.collection and program.collection.mode != "ieee":
        text = "Collect and train in fp32 or another finer mode: no row here is safe against {collection}."
        yield Claim("recommendation", mine, text, collection=_words(program.collection))
