"""What did not run, what ran otherwise than was asked, and how far the figures can be trusted."""

from collections import defaultdict
from collections.abc import Iterator

from rnncheck.formats.modes import MODES
from rnncheck.gate.judge import planned
from rnncheck.schema.report import Workload
from rnncheck.text import Statement, count, listing, number, sentence
from rnncheck.verdict.rows import Rows, grouped

_NOT_OK = {"unsupported": "Not supported", "error": "Failed to run", "nonfinite": "Not finite"}
_MAIN_FIGURES = {
    "rel_error": "error",
    "grad_rel_error": "gradient error",
    "long_rel_error": "long episode",
    "forward_ms": "time",
    "ratio_spread": "PPO ratio",
}


def incomplete(rows: Rows) -> Iterator[Statement]:
    done = len(rows.report.rows)
    if not rows.report.complete:
        total = len(planned(rows.report))
        yield Statement(f"Incomplete: the audit was interrupted after {done} of {count(total, 'row')}.")
    elif not done:
        yield Statement("The report has no rows.")


def _chaotic_place(rows: Rows, workload: Workload) -> str:
    facts = []
    if workload.amplification is not None:
        facts.append(f"grows {number(workload.amplification)} times")
    if workload.horizon is not None:
        facts.append(f"takes over by step {workload.horizon}")
    place = rows.labels.place(workload.name, workload.cell)
    return f"{place} (one fp32 rounding {listing(facts)})" if facts else place


def chaos(rows: Rows) -> Iterator[Statement]:
    workloads = rows.report.workloads
    if chaotic := [workload for workload in workloads if workload.dynamics == "chaotic"]:
        text = (
            f"Chaos, not drift, in {listing((_chaotic_place(rows, w) for w in chaotic), 4)}. No precision "
            "can follow such a rollout, so its errors and gains blame no backend. The one-step figures "
            "still stand."
        )
        if any(workload.regime is None and workload.inputs is None for workload in chaotic):
            text += (
                " The inputs were drawn at random, and trained weights can be chaotic on those yet stable on "
                "real data: give yours with --inputs."
            )
        yield Statement(text)
    if late := [w for w in workloads if w.long_dynamics == "chaotic" and w.dynamics != "chaotic"]:
        places = listing((rows.labels.place(w.name, w.cell) for w in late), 4)
        hint = " Its inputs are drawn: audit real ones with --inputs." * any(w.regime is None for w in late)
        yield Statement(f"The long episode is chaotic in {places}, so its figures blame no backend.{hint}")


def mismatches(rows: Rows) -> Iterator[Statement]:
    ran = [row for row in rows.report.rows if not row.wrong]
    for mismatch, group in grouped(ran, lambda row: row.mismatch).items():
        yield Statement(f"Not the arithmetic asked for, in {rows.names(group)}: {sentence(mismatch)}")
    environment = rows.report.environment
    wants_tf32 = any(row.mode in MODES and MODES[row.mode].allows_tf32 for row in ran)
    if environment.variables.get("NVIDIA_TF32_OVERRIDE") == "0" and environment.gpu and wants_tf32:
        yield Statement(
            "NVIDIA_TF32_OVERRIDE=0 is set, which turns TF32 off in cuBLAS and cuDNN whatever the "
            "mode. Unset it to audit their TF32."
        )


def not_ok(rows: Rows) -> Iterator[Statement]:
    lost = [row for row in rows.report.rows if row.status != "ok"]
    for (status, reason), group in grouped(lost, lambda row: (row.status, row.reason)).items():
        why = f" ({reason.rstrip('.')})" if reason else ""
        yield Statement(f"{_NOT_OK[status]}: {rows.names(group)}{why}.")


def missing_figures(rows: Rows) -> Iterator[Statement]:
    for field, name in _MAIN_FIGURES.items():
        lacking = [row for row in rows.sound if getattr(row, field) is None and field in row.reasons]
        for reason in dict.fromkeys(row.reasons[field] for row in lacking):
            group = [row for row in lacking if row.reasons[field] == reason]
            yield Statement(f"No figure for the {name} in {rows.unmarked_names(group)}: {sentence(reason)}")


def workload_notes(rows: Rows) -> Iterator[Statement]:
    workloads = rows.report.workloads
    places = defaultdict(list)
    for workload in workloads:
        for note in workload.notes:
            places[note].append(rows.labels.place(workload.name, workload.cell))
    for note, names in places.items():
        where = "" if len(names) == len(workloads) else f" on {listing(names, 3)}"
        yield Statement(f"Note{where}: {sentence(note)}")
