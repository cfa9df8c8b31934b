"""What was run, in a line or two."""

from collections import defaultdict

from rnncheck import catalog
from rnncheck.schema.report import Report, Workload
from rnncheck.text import count, listing, span


def machine(report: Report, details: bool = False) -> str:
    env = report.environment
    versions = {"torch": env.torch}
    if env.gpu is not None:
        versions |= {
            "Triton": env.triton or "",
            "cuDNN": env.cudnn or "",
            "driver": details * (env.driver or ""),
        }
    parts = [f"{name} {version}" for name, version in versions.items() if version]
    parts += [f"{name}={value}" for name, value in env.variables.items()]
    return f"rnncheck {env.rnncheck} on {env.gpu or env.device}: {', '.join(parts)}"


def _by_name(report: Report) -> dict[str, list[Workload]]:
    groups = defaultdict(list)
    for workload in report.workloads:
        groups[workload.name].append(workload)
    return groups


def workloads(report: Report) -> dict[str, str]:
    """A description of each workload, by its name."""
    projection = report.config.matrix.projection
    descriptions = {}
    for name, group in _by_name(report).items():
        cells = defaultdict(list)
        for workload in group:
            cells[_describe(workload)].append(cell_name(workload.cell))
        parts = [f"{listing(names)}, {text}" for text, names in cells.items()]
        descriptions[name] = "; ".join(parts + ([f"projection in {projection}"] if projection else []))
    return descriptions


def episodes(report: Report) -> dict[str, str]:
    """How long each workload's episodes are, by its name. Empty for a report that does not say."""
    return {name: episodes_of(group) for name, group in _by_name(report).items()}


def episodes_of(group: list[Workload]) -> str:
    return " ".join([*_usual(group), *_long(group)])


def _usual(group: list[Workload]) -> list[str]:
    if all(workload.median_episode is None for workload in group):
        return []
    median = span((workload.median_episode for workload in group), str)
    longest = max(workload.longest_episode or 0 for workload in group)
    return [f"Episodes: {median} steps" + ("." if median == str(longest) else f" (median), up to {longest}.")]


def _long(group: list[Workload]) -> list[str]:
    if not (having := [workload for workload in group if workload.long_steps]):
        return []
    steps = span((workload.long_steps for workload in having), str)
    weights = listing("slow units" if workload.regime else "your weights" for workload in having)
    return [f"Long episode: {steps} steps with no reset, on {weights}."]


def cell_name(cell: str) -> str:
    entry = catalog.CELLS.get(cell)
    return (entry and entry.class_name) or cell


def _describe(w: Workload) -> str:
    sizes = {"B": w.batch, "T": w.steps, "I": w.input_size, "H": w.hidden, **w.sizes}
    parts = [" ".join(f"{name}={size}" for name, size in sizes.items())]
    if w.layers > 1:
        parts.append(count(w.layers, "layer"))
    if w.bidirectional:
        parts.append("bidirectional")
    parts.append(count(w.resets, "reset"))
    if w.regime:
        parts.append(f"{w.regime} regime")
    if w.weights:
        parts.append(f"weights {w.weights}" + (f" ({w.module})" if w.module else ""))
    if w.inputs:
        parts.append(f"inputs {w.inputs}")
    elif not w.regime:
        parts.append("random inputs")
    if w.head:
        parts.append(f"head {w.head}")
    return ", ".join(parts)
