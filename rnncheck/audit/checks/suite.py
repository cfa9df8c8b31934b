"""The table of checks, and their outcomes on one row. A new check is a function and one line here."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from rnncheck.audit.blackbox import SHORT
from rnncheck.audit.checks import forward, gradients, rollout
from rnncheck.audit.checks.context import INCONCLUSIVE, CheckContext, CheckResult, Usage, gravest, not_checked
from rnncheck.audit.checks.rollout import FlaggedSegments
from rnncheck.audit.checks.tolerance import TOO_MUCH, CannotTell, Refused, Tolerance
from rnncheck.errors import summary
from rnncheck.schema.figures import CheckFigures

_LIKELY_CHUNK, _BRIEF = 64, 2

Feature = Literal["backward", "initial state", "final state"]


@dataclass(frozen=True)
class Check:
    """A check: on calls of its own, and perhaps also on the rollout's."""

    on_own_calls: Callable[[CheckContext], CheckResult]
    on_the_rollout: Callable[[Tolerance, FlaggedSegments], CheckResult] | None = None
    needs: tuple[Feature, ...] = ()
    """What a backend must have for the check to be made."""
    builds_on: tuple[str, ...] = ()
    """The checks whose violation would show in this one too, and so leaves it nothing to tell."""


CHECKS = {
    "equations": Check(forward.equations),
    "causality": Check(forward.causality),
    "rows": Check(forward.rows),
    "initial_state": Check(forward.initial_state, needs=("initial state",)),
    "final_state": Check(forward.final_state, rollout.final_state, needs=("final state",)),
    "resets": Check(forward.resets, builds_on=("causality", "rows")),
    "split": Check(forward.split, needs=("initial state", "final state"), builds_on=("final_state",)),
    "padding": Check(forward.padding, builds_on=("causality", "final_state")),
    "outliers": Check(forward.outliers, rollout.outliers),
    "gradients": Check(gradients.gradients, rollout.gradients, needs=("backward",), builds_on=("equations",)),
    "reset_gradients": Check(
        gradients.reset_gradients, needs=("backward",), builds_on=("equations", "resets", "gradients")
    ),
    "state_gradients": Check(
        gradients.state_gradients, needs=("backward",), builds_on=("equations", "final_state", "gradients")
    ),
}


def _lengths(tolerance: Tolerance) -> list[int]:
    """The lengths of the calls: a few steps, and enough to cross two boundaries of any chunks."""
    chunk = tolerance.box.implementation.chunk or _LIKELY_CHUNK
    return sorted({tolerance.accepted_length(steps) for steps in (SHORT, max(SHORT, 2 * chunk + 3))})


def _in_one_context(check: Check, context: CheckContext) -> CheckResult:
    try:
        return check.on_own_calls(context)
    except CannotTell:
        return INCONCLUSIVE


def _on_own_calls(check: Check, contexts: list[CheckContext]) -> CheckResult:
    outcomes: list[CheckResult] = []
    for context in contexts:
        outcomes.append(_in_one_context(check, context))
        if outcomes[-1].fails:
            break
    outcome, shortest = gravest(*outcomes), outcomes[0]
    if outcome.status == "violated":
        return outcome
    if shortest.note == INCONCLUSIVE.note:
        # A brief call amplifies less. It can show a fault, and is too little to clear the row.
        brief = _in_one_context(check, replace(contexts[0], steps=min(_BRIEF, contexts[0].steps)))
        return brief if brief.status == "violated" else shortest
    told = [each.same_bits for each in outcomes if each.same_bits is not None]
    # Rounding builds up in a longer call, so the error is that of the shortest.
    return replace(outcome, error=shortest.error, same_bits=all(told) if told else None)


def _contained(run: Callable[[], CheckResult]) -> CheckResult:
    """The outcome of `run`. An error costs that check alone."""
    try:
        return run()
    except Refused as refusal:
        return CheckResult("not checked", str(refusal), raised=refusal.__cause__)
    except (Exception, SystemExit) as error:
        return CheckResult("not checked", f"the check raised {summary(error)}", raised=error)


def _outcomes(
    contexts: list[CheckContext], flagged: FlaggedSegments, no_gradients: str | None
) -> dict[str, CheckResult]:
    tolerance, outcomes = contexts[0].tolerance, dict[str, CheckResult]()
    lacks: dict[Feature, str | None] = {
        "backward": no_gradients,
        "initial state": tolerance.box.implementation.no_initial_state,
        "final state": tolerance.box.implementation.no_final_state,
    }
    impossible = {name: why for name, check in CHECKS.items() for need in check.needs if (why := lacks[need])}
    for name, check in CHECKS.items():
        violated = [other for other in check.builds_on if outcomes[other].status == "violated"]
        if name in impossible:
            outcomes[name] = not_checked(impossible[name])
        elif violated:
            outcomes[name] = not_checked(f"the {violated[0]} check is violated")
        else:
            outcomes[name] = _contained(partial(_on_own_calls, check, contexts))
    for name, check in CHECKS.items():
        if check.on_the_rollout and name not in impossible and not any(o.fails for o in outcomes.values()):
            late = _contained(partial(check.on_the_rollout, tolerance, flagged))
            outcomes[name] = outcomes[name] if late.status == "held" else late
    return outcomes


def _may_refuse(name: str, error: BaseException, usage: Usage) -> bool:
    """Whether a backend may refuse this check, because the workload does not use what it checks."""
    unused = {
        "resets": not usage.resets,
        "reset_gradients": not usage.resets,
        "padding": not usage.padding,
        "state_gradients": isinstance(error, NotImplementedError),
    }
    return unused.get(name, False)


def _doubt(outcomes: dict[str, CheckResult], context: CheckContext) -> str | None:
    """Why the row must not pass, though no check is violated."""
    tolerance = context.tolerance
    if tolerance.refusals:
        return f"it refuses the checks: {tolerance.refusals[0]}"
    for name, outcome in outcomes.items():
        if outcome.raised and not _may_refuse(name, outcome.raised, context.usage):
            return f"its {name.replace('_', ' ')} check could not be made: {outcome.note}"
    inconclusive = outcomes["equations"] == INCONCLUSIVE and not tolerance.box.request.mode.is_quantised
    if inconclusive and tolerance.is_too_noisy(context.error) and tolerance.floor < TOO_MUCH:
        return "its outputs are too noisy to tell whether it computes this network"
    return None


def run_checks(
    tolerance: Tolerance, usage: Usage, flagged: FlaggedSegments, no_gradients: str | None
) -> CheckFigures:
    """The outcomes of every check. `no_gradients` says why the backward pass is not checked, if it is not."""
    implementation = tolerance.box.implementation
    contexts = [
        CheckContext(tolerance, usage, steps, flagged.gradient_error) for steps in _lengths(tolerance)
    ]
    outcomes = _outcomes(contexts, flagged, no_gradients)

    batch_invariant = None
    if not implementation.emulated and outcomes["initial_state"].status != "violated":
        with suppress(Refused):  # Such as by a backend that is built for one batch size.
            batch_invariant = rollout.batch_invariant(tolerance, flagged)
    faults = [outcome.note or name for name, outcome in outcomes.items() if outcome.fails]
    state_gradients, reasons = outcomes["state_gradients"], {}
    if state_gradients.error is None and state_gradients.note:
        reasons["state_grad_error"] = state_gradients.note
    if forward.runs_through_padding(contexts[0]):
        reasons["final_errors"] = forward.NO_LENGTHS
    if not faults and (doubt := _doubt(outcomes, contexts[0])):
        reasons["wrong"] = doubt
    return CheckFigures(
        wrong="; ".join(faults[:2]) or None,
        checks={name: outcome.status for name, outcome in outcomes.items()},
        check_notes={name: outcome.note for name, outcome in outcomes.items() if outcome.note},
        informing_checks=[name for name, outcome in outcomes.items() if outcome.informs],
        state_grad_error=state_gradients.error,
        batch_invariant=batch_invariant,
        prefix_invariant=None if implementation.emulated else outcomes["causality"].same_bits,
        reasons=reasons,
    )
