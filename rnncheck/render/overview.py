"""The lines around the tables and the verdict: what was run, and what the gate made of it."""

from collections.abc import Sequence

from rnncheck import catalog
from rnncheck.schema.figures import LanguageModel
from rnncheck.schema.labels import Labels
from rnncheck.schema.report import Report, Workload
from rnncheck.schema.row import Key
from rnncheck.text import count, factor, grouped, listing, span


def machine(report: Report, details: bool = False) -> str:
    env = report.environment
    versions: dict[str, str | None] = {"torch": env.torch}
    if env.gpu is not None:
        versions |= {"Triton": env.triton, "cuDNN": env.cudnn, "driver": env.driver if details else None}
    parts = [f"{name} {version}" for name, version in versions.items() if version]
    parts += [f"{name}={value}" for name, value in env.variables.items()]
    return f"rnncheck {env.rnncheck} on {env.gpu or env.device}: {', '.join(parts)}"


def cell_name(cell: str) -> str:
    entry = catalog.CELLS.get(cell)
    return (entry and entry.class_name) or cell


def widths(workload: Workload) -> str:
    """A cell's sizes. One with heads is known by those, K and V, and not by its total widths."""
    names = {"key_size": "N"} if workload.has_weights else {"key_size": "K", "value_size": "V"}
    totals = {"I": workload.input_size, "H": workload.hidden} if workload.has_weights else {}
    return " ".join(f"{names.get(name, name)}={size}" for name, size in (totals | workload.sizes).items())


def _description(w: Workload) -> str:
    parts = [
        f"B={w.batch} T={w.steps} {widths(w)}",
        w.layers > 1 and count(w.layers, "layer"),
        w.bidirectional and "bidirectional",
        count(w.resets, "reset"),
        w.regime and f"{w.regime} regime",
        w.weights and f"weights {w.weights}" + (f" ({w.module})" if w.module else ""),
        f"inputs {w.inputs}" if w.inputs else not w.regime and "random inputs",
        w.head and f"head {w.head}",
    ]
    return ", ".join(str(part) for part in parts if part)


def _language_model(workload: Workload, model: LanguageModel) -> str:
    text = "text that it sampled" if model.sampled else workload.inputs or "the given tokens"
    perplexity = f" (perplexity {factor(model.perplexity)})" if model.perplexity else ""
    return (
        f"{workload.weights} ({model.family}, {model.parameters:,} parameters, "
        f"{count(workload.layers, 'recurrent layer')}), on {count(workload.batch, 'sequence')} of {text}"
        f"{perplexity}, each with {model.prompt_tokens:,} tokens prefilled and {workload.steps:,} decoded"
    )


def workloads(report: Report) -> dict[str, str]:
    """A description of each workload, by its name. Cells that are alike in all else share their part."""
    matrix, settings = report.config.matrix, []
    if matrix.projection:
        settings.append(f"projection in {matrix.projection}")
    if (matrix.state_every or 1) > 1:
        settings.append(f"state stored every {matrix.state_every} steps")
    described = {}
    for name, cells in grouped(report.workloads, lambda workload: workload.name).items():
        alike = grouped(cells, _description).items()
        parts = [f"{listing(cell_name(each.cell) for each in group)}, {text}" for text, group in alike]
        model = cells[0].language_model
        described[name] = _language_model(cells[0], model) if model else "; ".join(parts + settings)
    return described


def episodes(report: Report, names: Sequence[str]) -> str:
    """How long the episodes of these workloads are, as far as the report says."""
    group, said = [workload for workload in report.workloads if workload.name in names], []
    if longest := max((workload.longest_episode or 0 for workload in group), default=0):
        median = span((workload.median_episode for workload in group), str)
        said.append(
            f"Episodes: {median} steps" + f" (median), up to {longest}" * (median != str(longest)) + "."
        )
    if having := [workload for workload in group if workload.long_steps]:
        steps = span((workload.long_steps for workload in having), str)
        weights = listing("slow units" if workload.regime else "your weights" for workload in having)
        said.append(f"Long episode: {steps} steps with no reset, on {weights}.")
    return " ".join(said)


def gate_status(report: Report) -> str:
    """`pass`, `fail` or `inconclusive`, or `none` if the gate had nothing to decide."""
    gate = report.gate
    return gate.status if gate and (gate.checks or gate.findings) else "none"


def gate_outcome(report: Report) -> tuple[str, list[str]]:
    """A headline and its details. Every violation has a line of its own; like doubts share one."""
    outcome = report.gate
    if outcome is None:
        return "NOT JUDGED: `rnncheck gate` judges this report.", []
    labels = Labels(report)
    lines = []
    doubts: dict[str, list[Key]] = {}
    for finding in outcome.findings:
        if finding.key is None:
            lines.append(f"{finding.status}: {finding.message}.")
        elif finding.status == "fail":
            lines.append(f"fail: {labels.row(finding.key)}: {finding.message}.")
        else:
            doubts.setdefault(finding.message, []).append(finding.key)
    lines += [f"inconclusive: {labels.rows(keys)}: {message}." for message, keys in doubts.items()]
    if outcome.differences:
        lines += [f"Changed since the baseline: {difference}" for difference in outcome.differences]
    elif report.config.gate.baseline is not None:
        lines.append("The baseline's versions, device and flags are the same as this run's.")

    headlines = {
        "fail": f"FAIL: {count(sum(finding.status == 'fail' for finding in outcome.findings), 'violation')}.",
        "inconclusive": "INCONCLUSIVE: no limit was found broken, but not everything could be judged.",
        "pass": f"PASS: {count(outcome.checks, 'comparison')} with a limit or the baseline held.",
        "none": "NOT GATED: no threshold or baseline was set.",
    }
    return headlines[gate_status(report)], lines + outcome.notes
