"""What `explain` found for each row, as a table and in words."""

from dataclasses import replace

from rich.console import Console

from rnncheck.metrics import FP32_GRADE
from rnncheck.render import overview
from rnncheck.render.terminal import bullets, draw, heading, say
from rnncheck.schema.explanation import HELPS, Explanation, Score
from rnncheck.schema.labels import Labels, product_title
from rnncheck.schema.report import Report
from rnncheck.schema.row import Row
from rnncheck.text import MISSING, Table, number, percent


def share(part: float, whole: float) -> str:
    return percent(part / whole if whole else None)


def _why_not(explanation: Explanation) -> str:
    row = explanation.row
    if row.wrong:
        return f"This is not rounding but a wrong computation: {row.wrong}."
    if row.status != "ok":
        return f"Nothing to explain, as the row is {row.status}: {row.reason}."
    if row.dynamics == "chaotic":
        return (
            "The workload is chaotic: any rounding grows to the size of the outputs, so no source is to "
            f"blame. One step is off by {number(row.step_rel_error)}."
        )
    return "The probes found no rounding that they know, so there is no model to switch."


def _blame(explanation: Explanation, total: Score) -> str:
    window = explanation.window
    if explanation.blamed is None:
        return "The operands keep all or nearly all of their bits: what is left is fp32's own rounding."
    if explanation.blamed not in explanation.left:
        assert window is not None
        left = share(window.without_accumulator, window.with_accumulator)
        return (
            f"The operands keep nearly all of fp32's bits. Removing the {explanation.blamed} leaves {left}."
        )
    truncating = [
        f" The {product_title(name)} truncates its operands, and errs one way by {number(abs(read.shrink))}."
        for name, read in explanation.row.products.items()
        if read.rounding == "truncate" and read.shrink is not None
    ]
    left = share(explanation.left[explanation.blamed].rel_error, total.rel_error)
    return f"The largest source is the {explanation.blamed}: removing it leaves {left}.{''.join(truncating)}"


def _of_the_sigmoid(explanation: Explanation) -> list[str]:
    sigmoid, measured = explanation.sigmoid, explanation.row.long_rel_error
    if sigmoid is None or measured is None or sigmoid.long_rel_error < HELPS * measured:
        return []
    return [
        f"In the long episode the error reaches {number(measured)}, and the cause is its sigmoid. Near 1 "
        f"that comes out too {'small' if sigmoid.bias < 0 else 'large'} by {number(abs(sigmoid.bias))} on "
        "average, and a slow unit is multiplied by it at every step. In float64, that bias alone gives "
        f"{number(sigmoid.long_rel_error)}. No mode changes it, so only another backend helps."
    ]


def sentences(explanation: Explanation) -> list[str]:
    row, total = explanation.row, explanation.total
    if total is None:
        return [_why_not(explanation)]
    said = []
    if window := explanation.window:
        measured = "" if window.measured is None else f" (measured: {number(window.measured)})"
        said.append(
            f"The accumulator, on the first {window.steps} steps of {window.rows} rows: "
            f"{window.arch}'s sums give {number(window.with_accumulator)}{measured}, and fp32 sums "
            f"would leave {number(window.without_accumulator)}."
        )
    if row.emulated:
        said.append("Nothing was measured: this row is itself emulated, for an H100.")
    elif not explanation.explained:
        said.append(
            f"The model does not explain the measurement: it gives {number(total.rel_error)}, against "
            f"{number(row.rel_error)}. Something else is at work, such as approximate activation "
            "functions or other rounding between operations. What follows holds for the model alone."
        )
    elif total.grad_rel_error and (row.grad_rel_error or 0) > max(2 * total.grad_rel_error, FP32_GRADE):
        said.append(
            "The model explains the outputs, but does not explain the gradients: the backward pass loses "
            "more than its operands' rounding accounts for."
        )
    else:
        said.append("The model explains the measurement.")
    said.append(_blame(explanation, total))
    if explanation.remedy is None:
        said.append("No change of mode would help much.")
    else:
        advice, after = explanation.remedy
        said.append(
            f"Cheapest change that helps: {advice}. In emulation that leaves {number(after.rel_error)} "
            f"({share(after.rel_error, total.rel_error)}), with a bias of {number(after.gain)}."
        )
    return [*said, *_of_the_sigmoid(explanation)]


def _table(title: str, explanation: Explanation, total: Score) -> Table:
    row = explanation.row
    lines = {"emulated, all sources": total}
    if not row.emulated and row.rel_error is not None and row.gain is not None:
        lines = {"measured": Score(row.rel_error, row.gain, row.grad_rel_error), **lines}
    wholes = len(lines)
    lines |= {f"- {name}" if name[0] != " " else name: s for name, s in explanation.left.items()}
    scores = list(lines.values())
    values = {
        "relative\nerror": [number(s.rel_error, 3) for s in scores],
        "left": [MISSING] * wholes + [share(s.rel_error, total.rel_error) for s in scores[wholes:]],
        "bias\n(gain)": [number(s.gain) for s in scores],
    }
    if total.grad_rel_error is not None:
        values["gradient\nerror"] = [number(s.grad_rel_error) for s in scores]
    return Table(title, {"": list(lines)}, values)


def _nameless(explanation: Explanation) -> Explanation:
    """The explanation without its row's names, so that equal ones are told once."""
    row: Row = explanation.row.model_copy(
        update=dict.fromkeys(("backend", "mode", "ran", "same_as", "upper_bound", "note", "mismatch"))
    )
    return replace(explanation, row=row)


def show(report: Report, explanations: list[Explanation], console: Console) -> None:
    say(console, overview.machine(report), "bold")
    for name, description in overview.workloads(report).items():
        say(console, f"Workload {name}: {description}")
    legend = "Errors do not add, so each line after a - shows what removing one source would leave."
    say(console, legend, "dim")
    labels, pending = Labels(report), explanations
    while pending:
        first = pending[0]
        title = ", ".join(labels.row(e.row.key) for e in pending if _nameless(e) == _nameless(first))
        pending = [e for e in pending if _nameless(e) != _nameless(first)]
        if first.total is None:
            heading(console, title)
        else:
            draw(_table(title, first, first.total), console)
        bullets(console, sentences(first))
