"""What the rows say, in plain words. Every claim comes from their fields, never from a backend's name."""

from rnncheck.schema.report import Conclusion, Report
from rnncheck.text import Statement
from rnncheck.verdict import (
    accumulation,
    bias,
    caveats,
    checks,
    deployed,
    executions,
    linear,
    outliers,
    policy,
    recommend,
)
from rnncheck.verdict.next_step import next_step
from rnncheck.verdict.rows import Rows


def verdict(report: Report, details: bool = False) -> list[Statement]:
    """The gravest first, and the next step last."""
    rows = Rows(report)
    return [
        *caveats.incomplete(rows),
        *checks.wrong(rows),
        *checks.informing(rows),
        *checks.detached_state(rows),
        *caveats.chaos(rows),
        *caveats.mismatches(rows),
        *outliers.within_a_row(rows),
        *outliers.among_peers(rows),
        *bias.truncation(rows),
        *bias.other_bias(rows),
        *bias.no_bias(rows),
        *bias.unusual_roundings(rows),
        *accumulation.with_age(rows),
        *deployed.streaming(rows),
        *deployed.ranking(rows),
        *map(Statement, linear.sentences(report)),
        *outliers.repeat_noise(rows),
        *executions.weight_cache(rows),
        *executions.promotion(rows),
        *executions.vmap_dtype(rows),
        *executions.vmap_error(rows),
        *map(Statement, policy.sentences(report)),
        *caveats.not_ok(rows),
        *caveats.missing_figures(rows),
        *caveats.workload_notes(rows),
        *checks.coverage(rows),
        *recommend.within_budget(rows),
        *recommend.without_bias(rows, with_torchrl=details),
        *next_step(rows),
    ]


def conclude(report: Report) -> list[Conclusion]:
    """The verdict on a report's rows, as the report saves it."""
    return [
        Conclusion(kind="remark", text=said.text, code=list(said.code) or None) for said in verdict(report)
    ]
