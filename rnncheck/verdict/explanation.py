"""What `explain` found for a row, in words."""

from rnncheck.schema.explanation import FP32_NOISE, HELPS, Explanation, Score
from rnncheck.schema.labels import product_title
from rnncheck.text import number, percent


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
        f" The {product_title(name)} truncates its operands: a shrink of {number(reading.shrink)}."
        for name, reading in explanation.row.products.items()
        if reading.rounding == "truncate" and reading.shrink is not None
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
    elif (
        row.grad_rel_error
        and total.grad_rel_error
        and row.grad_rel_error > max(2 * total.grad_rel_error, FP32_NOISE)
    ):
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
            f"({share(after.rel_error, total.rel_error)}), with a gain of {number(after.gain)}."
        )
    return [*said, *_of_the_sigmoid(explanation)]
