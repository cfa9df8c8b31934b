"""What matters to a model that is served: streaming, and which of its layers rounding hurts most."""

from collections.abc import Iterator

from rnncheck.metrics import FP32_GRADE
from rnncheck.schema.labels import setting
from rnncheck.schema.row import Row
from rnncheck.text import Columns, Statement, Table, count, factor, filled, listing, number, span
from rnncheck.verdict.accumulation import course
from rnncheck.verdict.rows import Rows, grouped


def streaming(rows: Rows) -> Iterator[Statement]:
    # A row with no gap takes one step a call already.
    streamed = [row for row in rows.stable if row.stream_rel_error is not None and row.stream_gap]
    for name, group in grouped(streamed, setting).items():
        worst = max(group, key=lambda row: row.stream_rel_error or 0)
        where = f" in {rows.labels.place(worst.workload, worst.cell)}, where it is largest" * (len(group) > 1)
        text = (
            f"Fed frame by frame, {name} has an error of {number(worst.stream_rel_error)}{where}, against "
            f"{number(worst.rel_error)} in calls of up to {count(worst.whole_call_steps or 0, 'step')}. "
            f"The two differ by {number(worst.stream_gap)}, because the inputs of a call share one scale."
        )
        if growing := [row for row in group if row.stream_trend == "growing"]:
            most = factor(max(row.stream_growth or 0 for row in growing))
            among = f" in {rows.names(growing, 2)}" * (len(group) > 1)
            text += f" The streamed error grows{among}, by up to {most} times as the age goes up fourfold."
        elif all(row.stream_trend == "flat" for row in group):
            text += " The streamed error does not keep growing."
        yield Statement(text)


def _harm(row: Row) -> float:
    """The largest of the errors that a layer may meet when it is served."""
    return max(row.rel_error or 0, row.stream_rel_error or 0)


def _ranked(rows: Rows, layers: list[Row]) -> Statement:
    layers = sorted(layers, key=_harm, reverse=True)
    names = [str(rows.report.workload_of(row).module) for row in layers]
    values: Columns = {
        "error": [number(row.rel_error) for row in layers],
        "frame by\nframe": [number(row.stream_rel_error) for row in layers],
        "with age": [course(row) for row in layers],
    }
    return Statement(
        f"In {setting(layers[0])}, {names[0]} loses most, so it is the first to keep in higher precision. "
        "Each error is that of a layer's own outputs, when no other layer is rounded:",
        table=Table("", {"RNN": names, "cell": [row.cell for row in layers]}, filled(values)),
    )


def ranking(rows: Rows) -> Iterator[Statement]:
    """For several RNNs of one file, in the setting that is furthest from float64."""

    def file_of(row: Row) -> str | None:
        workload = rows.report.workload_of(row)
        return workload.module and workload.weights

    def modules(group: list[Row]) -> list[str]:
        return list(dict.fromkeys(str(rows.report.workload_of(row).module) for row in group))

    for of_file in grouped(rows.named, file_of).values():
        judged = [row for row in of_file if row.rel_error is not None and row in rows.stable]
        comparable = [group for group in grouped(judged, setting).values() if len(modules(group)) > 1]
        if not comparable:
            continue
        coarsest = max(comparable, key=lambda group: max(map(_harm, group)))
        if max(map(_harm, coarsest)) <= FP32_GRADE:
            yield Statement(
                f"All {len(modules(coarsest))} RNNs keep fp32's accuracy in {setting(coarsest[0])}, "
                f"with errors of {span(row.rel_error for row in coarsest)}. To rank them, add:",
                ("--backends torch-cpu --modes int8",),
            )
            continue
        yield _ranked(rows, coarsest)
        if left_out := [name for name in modules(of_file) if name not in modules(coarsest)]:
            yield Statement(f"Not ranked, for want of a figure in that setting: {listing(left_out, 4)}.")
