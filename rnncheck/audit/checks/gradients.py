"""Checks of the backward pass."""

from dataclasses import replace

import torch
from torch import Tensor

from rnncheck.audit.blackbox import gradient_errors, ratio, wide, worst, worst_gradient
from rnncheck.audit.checks.calls import GROSS, CheckCall, interpolate
from rnncheck.audit.checks.context import HELD, INCONCLUSIVE, CheckContext, CheckResult, gravest, violated
from rnncheck.audit.checks.forward import alternate_rows, calls_with_resets, early_steps, padded
from rnncheck.audit.checks.pairs import Pair
from rnncheck.audit.checks.tolerance import JITTERS, Tolerance
from rnncheck.audit.reference import TF32_UNIT
from rnncheck.backends.runner import Cotangent, Result, initial_name
from rnncheck.cells.inputs import along


def _initial_leaves(call: CheckCall) -> list[str]:
    return [n for n in map(initial_name, call.network.recurrence.state) if n in call.expected.grads]


def wrong_gradient(
    tolerance: Tolerance, call: CheckCall, found: Result, leaves: list[str] | None = None
) -> str | None:
    """The note on the worst wrong gradient among `leaves`, by default all but the initial state's."""
    if leaves is None:
        leaves = [name for name in call.expected.grads if name not in _initial_leaves(call)]
    if not leaves or (fault := tolerance.gradient_deviation(call, found, leaves)) is None:
        return None
    return f"wrong gradient of {fault[0]} within {call.feed.steps} steps: {fault[1]}"


def _shares_scales(context: CheckContext) -> bool:
    """Whether larger inputs late in a call change any bit of its early outputs, as a dynamic scale does."""
    call, early = context.base.call, early_steps(context)
    if call.network.bidirectional:  # There they rightly do, so any coarse row may have such a scale.
        return context.tolerance.unit > TF32_UNIT
    other = context.check_inputs.altered(call.feed, early)
    larger = interpolate(call.feed, other, context.check_inputs.largest_scale)
    return not context.tolerance.run(call, larger).y[early].equal(context.base.found.y[early])


def _leaked_fraction(call: CheckCall, found: Result, watched: Tensor) -> float:
    """The fraction of the gradient that reaches inputs outside `watched` [B, T], or a state that has none."""
    inputs = [wide(found.grads[name]) for name in call.feed.inputs if name in found.grads]
    leaked = [grad[~watched] for grad in inputs]
    leaked += [wide(found.grads[n])[wide(call.expected.grads[n]) == 0] for n in _initial_leaves(call)]
    sizes = (sum(float(part.square().sum()) for part in parts) ** 0.5 for parts in (leaked, inputs))
    return ratio(*sizes) if inputs and all(grad.isfinite().all() for grad in inputs) else 0.0


def _leak(context: CheckContext, call: CheckCall, found: Result, watched: Tensor) -> str | None:
    if (leaked := _leaked_fraction(call, found, watched)) <= TF32_UNIT:
        return None
    if shares_scales := _shares_scales(context):
        # What flows through a scale is one sum of rounding errors, which chance can make large once.
        again = call.jittered(JITTERS[-1])
        leaked = min(leaked, _leaked_fraction(again, context.tolerance.run(again), watched))
    deviation = Pair(context.tolerance, call).leak(leaked, shares_scales=shares_scales)
    return (
        f"{leaked:.1e} of it goes there, where rounding allows {deviation.allowed:.1e}" if deviation else None
    )


def _watching(context: CheckContext, call: CheckCall, watched: Tensor) -> CheckCall:
    """`call` with a loss on the `watched` outputs alone. Each call has one such mask."""
    of_outputs = context.check_inputs.output_cotangent(context.steps) * watched[..., None]
    takes_state = context.tolerance.box.takes_state
    cotangent = Cotangent(of_outputs, of_initial_state=takes_state)
    return call.variant(("watching", takes_state), cotangent=cotangent)


def gradients(context: CheckContext) -> CheckResult:
    """The gradients of the weights and of the inputs are right, as training asks for them."""
    if context.rollout_gradient_error <= min(context.tolerance.floor, GROSS):
        return HELD
    cotangent = Cotangent(context.check_inputs.output_cotangent(context.steps))
    call = context.base.call.variant("training", cotangent=cotangent)
    if note := wrong_gradient(context.tolerance, call, context.tolerance.run(call)):
        return violated(note)
    return INCONCLUSIVE if context.inconclusive else HELD


def reset_gradients(context: CheckContext) -> CheckResult:
    """No gradient crosses a reset, and none within an episode is lost to one."""
    tolerance = context.tolerance
    for with_resets, watched in calls_with_resets(context):
        call = _watching(context, with_resets, watched)
        found = tolerance.run(call)
        if leak := _leak(context, call, found, watched):
            note = f"wrong gradient around resets: a loss on every other episode reaches the rest, and {leak}"
            return violated(note, informs=not context.usage.resets)
        if wrong := wrong_gradient(tolerance, call, found):
            return violated(f"around resets, {wrong}", informs=not context.usage.resets)
    return INCONCLUSIVE if context.inconclusive else HELD


def _of_the_initial_state(context: CheckContext) -> CheckResult:
    """The check of the initial state's gradient. Its loss is on some outputs, so it also shows leaks."""
    tolerance, watched = context.tolerance, alternate_rows(context, 0)
    if not context.check_inputs.network.bidirectional:
        watched = watched & early_steps(context)
    call = _watching(context, context.base.call, watched)
    found, leaves = tolerance.run(call), _initial_leaves(call)
    errors = gradient_errors(found.grads, call.expected.grads)
    error = worst({leaf: errors[leaf] for leaf in leaves})[1] if leaves else None
    absent = [leaf for leaf in leaves if call.expected.grads[leaf].any() and not found.grads[leaf].any()]
    if leak := _leak(context, call, found, watched):
        note = f"wrong gradient: a loss on some outputs reaches later inputs or other rows, and {leak}"
        return violated(note, error=error)
    if wrong := wrong_gradient(tolerance, call, found, [leaf for leaf in leaves if leaf not in absent]):
        return violated(
            wrong, informs=not (context.uses_its_state or context.usage.carried_state), error=error
        )
    if absent:
        note = f"no gradient reaches {' or '.join(absent)}, which is detached or ignored"
        return violated(note, informs=True, error=error)
    return replace(HELD, error=error)


def _through_one_part(context: CheckContext, index: int) -> CheckResult:
    direction = tuple(d if n == index else None for n, d in enumerate(context.check_inputs.state_cotangent()))
    if direction[index] is None:
        return HELD
    call = context.base.call.variant(("final", index), cotangent=Cotangent(None, direction))
    found, part = context.tolerance.run(call), call.network.recurrence.state[index].name
    _, error = worst_gradient(found.grads, call.expected.grads)
    if not (wrong := wrong_gradient(context.tolerance, call, found)):
        return replace(HELD, error=error)
    if not any(grad.any() for grad in found.grads.values()):
        note = f"the final {part} is detached, so no gradient flows through it"
        return violated(note, informs=True, error=error)
    return violated(f"through the final {part}, {wrong}", error=error)


def _through_the_final_state(context: CheckContext) -> list[CheckResult]:
    cotangent = Cotangent(None, context.check_inputs.state_cotangent())
    call = context.base.call.variant("final", cotangent=cotangent)
    found = context.tolerance.run(call)
    if wrong_gradient(context.tolerance, call, found):
        return [_through_one_part(context, index) for index in range(len(call.feed.state))]
    return [replace(HELD, error=worst_gradient(found.grads, call.expected.grads)[1])]


def _through_an_ended_state(context: CheckContext) -> CheckResult:
    """The check of gradients through a padded row's final state, against a call that ends with the row."""
    whole, length = context.check_inputs.plain_call(context.steps, carried=False), context.steps // 2 + 1
    short = torch.arange(whole.feed.batch) % 2 == 0
    directions = context.check_inputs.state_cotangent()
    cotangent = Cotangent(None, tuple(None if d is None else d * along(short[None], d) for d in directions))
    ended = whole.variant("ended with a loss", whole.feed.window(0, length), cotangent)
    feed = padded(whole, torch.where(short, length, context.steps))
    found = context.tolerance.run_on(ended.network, feed, cotangent)
    grads = {name: grad[:, :length] if name in feed.inputs else grad for name, grad in found.grads.items()}
    wrong = wrong_gradient(context.tolerance, ended, replace(found, grads=grads))
    outcome = violated(f"through a padded row's final state, {wrong}", informs=not context.usage.padding)
    return replace(outcome if wrong else HELD, error=worst_gradient(grads, ended.expected.grads)[1])


def state_gradients(context: CheckContext) -> CheckResult:
    """The gradients through the final state and of the initial state are right. An absent one is named."""
    implementation = context.tolerance.box.implementation
    if implementation.no_initial_state and implementation.no_final_state:
        return CheckResult("not checked", implementation.no_final_state)
    outcomes = [] if implementation.no_final_state else _through_the_final_state(context)
    if implementation.takes_lengths and outcomes and gravest(*outcomes).status == "held":
        outcomes.append(_through_an_ended_state(context))
    outcomes.append(_of_the_initial_state(context))
    error = float(torch.tensor([outcome.error or 0.0 for outcome in outcomes], dtype=torch.float64).max())
    outcome = gravest(*outcomes)
    is_doubtful = context.inconclusive and outcome.status == "held"
    return replace(INCONCLUSIVE if is_doubtful else outcome, error=error)
