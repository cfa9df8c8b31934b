"""The description and the tables of a language model's report."""

from collections.abc import Callable

from rnncheck.schema.report import Report, Workload
from rnncheck.schema.row import Row
from rnncheck.text import MISSING, Table, count, factor, filled, number, percent
from rnncheck.verdict.language_model import size


def description(workload: Workload) -> str:
    model = workload.language_model
    assert model is not None
    text = "text that it sampled" if model.sampled else workload.inputs or "the given tokens"
    perplexity = f" (perplexity {factor(model.perplexity)})" if model.perplexity else ""
    return (
        f"{workload.weights} ({model.family}, {model.parameters:,} parameters, "
        f"{count(workload.layers, 'recurrent layer')}), on {count(workload.batch, 'sequence')} of {text}"
        f"{perplexity}, each with {model.prompt_tokens:,} tokens prefilled and {workload.steps:,} decoded"
    )


def _kl(row: Row) -> str:
    if row.status != "ok":
        return "not finite"
    return number(row.logit_kl) + (f"±{number(row.logit_kl_ci, 1)}" if row.logit_kl_ci else "")


def _table(title: str, rows: list[Row], shown: dict[str, Callable[[Row], str]], *notes: str) -> Table:
    values = filled({name: [show(row) for row in rows] for name, show in shown.items()})
    return Table(title, {"state": [str(row.state_dtype) for row in rows]}, values, notes)


def summary_tables(report: Report) -> list[Table]:
    floor, every = report.workloads[0].floor_kl, report.config.matrix.state_every or 1
    shown: dict[str, Callable[[Row], str]] = {
        "status": lambda row: "wrong" if row.wrong else MISSING,
        "size": lambda row: size(row.state_bytes),
        "KL": _kl,
        "KL over\nthe floor": lambda row: number(row.logit_kl / floor) if floor and row.logit_kl else MISSING,
        "worst\nstep": lambda row: number(row.worst_kl),
        "changed\ntokens": lambda row: percent(row.changed_tokens),
        "perplexity\nchange": lambda row: number(row.perplexity_change),
        "trend": lambda row: row.trend or MISSING,
    }
    title = "Next tokens, against an fp32 state" + f", stored every {every} steps" * (every > 1)
    note = (
        "The size is that of one sequence's states. ± is a 95% interval over the sequences. "
        f"The floor, {number(floor)}, is the KL of running the whole model in bf16."
    )
    return [_table(title, report.rows, shown, note)]


def detail_tables(report: Report) -> list[Table]:
    narrow = [row for row in report.rows if row.state_dtype != "fp32"]
    ends = max((row.kl_curve_steps for row in narrow), default=[])
    by_length = {row.state_dtype: dict(zip(row.kl_curve_steps, row.kl_curve, strict=False)) for row in narrow}
    layers = dict.fromkeys(layer for row in narrow for layer in row.layer_kl)
    worst: dict[str, Callable[[Row], str]] = {
        "99th\npercentile": lambda row: number(row.p99_kl),
        "worst\nstep": lambda row: number(row.worst_kl),
        "in\nsequence": lambda row: str(row.worst_kl_at[0]) if row.worst_kl_at else MISSING,
        "at decoded\nstep": lambda row: str(row.worst_kl_at[1]) if row.worst_kl_at else MISSING,
        "from\nunderflow": lambda row: percent(row.state_underflow),
    }
    tables = [
        Table(
            "KL with one layer narrowed",
            {"layer": list(layers)},
            filled({str(row.state_dtype): [number(row.layer_kl.get(n)) for n in layers] for row in narrow}),
        ),
        Table(
            "KL against decoded length",
            {"up to step": [f"{end:,}" for end in ends]},
            filled({str(name): [number(kl.get(end)) for end in ends] for name, kl in by_length.items()}),
            ["Each figure is the mean over the steps since the line before."],
        ),
        _table("The worst steps", narrow, worst),
    ]
    return [table for table in tables if table.values]
