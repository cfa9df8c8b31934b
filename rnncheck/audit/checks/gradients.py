"""Checks of the backward pass."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from rnncheck.audit.cases.reference import TF32_UNIT
from rnncheck.audit.checks.bench import Bench
from rnncheck.audit.checks.excess import GROSS
from rnncheck.audit.checks.forward import alternate_rows, early_steps
from rnncheck.audit.checks.material import Planted, towards
from rnncheck.audit.checks.noise import JITTERS
from rnncheck.audit.checks.pairs import Pair
from rnncheck.audit.checks.referee import Referee
from rnncheck.audit.checks.resets import padded, planted_episodes
from rnncheck.audit.checks.verdict import BLIND, HELD, Verdict, gravest, violated
from rnncheck.audit.differences import gradient_errors, ratio, wide, worst, worst_gradient
from rnncheck.backends.runner import Cotangent, Result, initial_name
from rnncheck.recurrences.feed import Feed, along


def _initial_leaves(planted: Planted) -> list[str]:
    return [n for n in map(initial_name, planted.network.recurrence.state) if n in planted.expected.grads]


def wrong_gradient(
    referee: Referee, planted: Planted, found: Result, leaves: list[str] | None = None
) -> str | None:
    """Of `leaves`, or else of all but the initial state."""
    if leaves is None:
        leaves = [name for name in planted.expected.grads if name not in _initial_leaves(planted)]
    if not leaves or (fault := referee.gradient_excess(planted, found, leaves)) is None:
        return None
    return f"wrong gradient of {fault[0]} within {planted.feed.steps} steps: {fault[1]}"


def _shares_scales(bench: Bench) -> bool:
    """Whether larger inputs late in a call change any bit of its early outputs, as a dynamic scale does."""
    planted, early = bench.base.planted, early_steps(bench)
    if planted.network.bidirectional:  # There they rightly do, so any coarse row may have such a scale.
        return bench.referee.unit > TF32_UNIT
    larger = towards(planted.feed, bench.material.altered(planted.feed, early), bench.material.furthest)
    return not bench.referee.run(planted, larger).y[early].equal(bench.base.found.y[early])


def _leaked_share(planted: Planted, found: Result, watched: Tensor) -> float:
    """Gradient that reaches inputs outside `watched` [B, T], or an initial state that should get none."""
    inputs = [wide(found.grads[name]) for name in planted.feed.inputs if name in found.grads]
    leaked = [grad[~watched] for grad in inputs]
    leaked += [wide(found.grads[n])[wide(planted.expected.grads[n]) == 0] for n in _initial_leaves(planted)]
    sizes = (sum(float(part.square().sum()) for part in parts) ** 0.5 for parts in (leaked, inputs))
    return ratio(*sizes) if inputs and all(grad.isfinite().all() for grad in inputs) else 0.0


def _leak(bench: Bench, planted: Planted, found: Result, watched: Tensor) -> str | None:
    if (share := _leaked_share(planted, found, watched)) <= TF32_UNIT:
        return None
    if shares_scales := _shares_scales(bench):
        # What flows through a scale is one sum of rounding errors, which chance can make large once.
        again = planted.jittered(JITTERS[-1])
        share = min(share, _leaked_share(again, bench.referee.run(again), watched))
    excess = Pair(bench.referee, planted).leak(share, shares_scales=shares_scales)
    return f"{share:.1e} of it goes there, where rounding allows {excess.allowed:.1e}" if excess else None


def _watching(bench: Bench, key: tuple[object, ...], planted: Planted, watched: Tensor) -> Planted:
    """With a loss on the `watched` outputs alone."""

    def cotangent() -> Cotangent:
        return Cotangent(bench.material.direction(bench.steps) * watched[..., None], of_initial_state=True)

    return bench.material.plant(("watching", *key), lambda: planted.feed, cotangent)


def _planted_with(bench: Bench, name: object, cotangent: Cotangent) -> Planted:
    key = (name, bench.steps, bench.uses_its_state)
    return bench.material.plant(key, lambda: bench.base.planted.feed, lambda: cotangent)


def gradients(bench: Bench) -> Verdict:
    """The gradients of the weights and of the inputs are right, as training asks for them."""
    if bench.rollouts_gradient_error <= min(bench.referee.floor, GROSS):
        return HELD
    planted = _planted_with(bench, "training", Cotangent(bench.material.direction(bench.steps)))
    if note := wrong_gradient(bench.referee, planted, bench.referee.run(planted)):
        return violated(note)
    return BLIND if bench.blind else HELD


def reset_gradients(bench: Bench) -> Verdict:
    """No gradient crosses a reset, and none within an episode is lost to one."""
    referee = bench.referee
    for episodes in planted_episodes(bench):
        planted = _watching(bench, episodes.key, episodes.planted, episodes.watched)
        found = referee.run(planted)
        if leak := _leak(bench, planted, found, episodes.watched):
            note = f"wrong gradient around resets: a loss on every other episode reaches the rest, and {leak}"
            return violated(note, informs=not bench.usage.resets)
        if wrong := wrong_gradient(referee, planted, found):
            return violated(f"around resets, {wrong}", informs=not bench.usage.resets)
    return BLIND if bench.blind else HELD


def _of_the_initial_state(bench: Bench) -> Verdict:
    """The loss is on the early steps of every other row, so the same call shows a leak into the rest."""
    referee, watched = bench.referee, alternate_rows(bench, 0)
    if not bench.material.network.bidirectional:
        watched = watched & early_steps(bench)
    planted = _watching(bench, ("plain", bench.steps, bench.uses_its_state), bench.base.planted, watched)
    found, leaves = referee.run(planted), _initial_leaves(planted)
    errors = gradient_errors(found.grads, planted.expected.grads)
    error = worst({leaf: errors[leaf] for leaf in leaves})[1]
    absent = [leaf for leaf in leaves if planted.expected.grads[leaf].any() and not found.grads[leaf].any()]
    if leak := _leak(bench, planted, found, watched):
        verdict = violated(
            f"wrong gradient: a loss on some outputs reaches later inputs or other rows, and {leak}"
        )
    elif wrong := wrong_gradient(referee, planted, found, [leaf for leaf in leaves if leaf not in absent]):
        verdict = violated(wrong, informs=not (bench.uses_its_state or bench.usage.carried_state))
    elif absent:
        verdict = violated(
            f"no gradient reaches {' or '.join(absent)}, which is detached or ignored", informs=True
        )
    else:
        verdict = HELD
    return replace(verdict, error=error)


def _through_one_part(bench: Bench, index: int) -> Verdict:
    direction = tuple(d if n == index else None for n, d in enumerate(bench.material.state_direction()))
    if direction[index] is None:
        return HELD
    planted = _planted_with(bench, ("final", index), Cotangent(None, direction))
    found, part = bench.referee.run(planted), planted.network.recurrence.state[index].name
    error = worst(gradient_errors(found.grads, planted.expected.grads))[1]
    if not (wrong := wrong_gradient(bench.referee, planted, found)):
        return replace(HELD, error=error)
    if not any(grad.any() for grad in found.grads.values()):
        return Verdict(
            "violated", f"the final {part} is detached, so no gradient flows through it", True, error=error
        )
    return Verdict("violated", f"through the final {part}, {wrong}", error=error)


def _through_the_final_state(bench: Bench) -> list[Verdict]:
    planted = _planted_with(bench, "final", Cotangent(None, bench.material.state_direction()))
    found = bench.referee.run(planted)
    if wrong_gradient(bench.referee, planted, found):
        return [_through_one_part(bench, index) for index in range(len(planted.feed.state))]
    return [replace(HELD, error=worst(gradient_errors(found.grads, planted.expected.grads))[1])]


def _through_an_ended_state(bench: Bench) -> Verdict:
    """The final state of a padded row, against that of a call which ends where the row does."""
    material, length = bench.material, bench.steps // 2 + 1
    short = torch.arange(material.case.record.batch) % 2 == 0
    direction = tuple(None if d is None else d * along(short[None], d) for d in material.state_direction())
    feed, cotangent = padded(bench, torch.where(short, length, bench.steps)), Cotangent(None, direction)
    window = partial(Feed(feed.inputs, feed.state).window, 0, length)
    ended = material.plant(("ended with a loss", bench.steps), window, lambda: cotangent)
    found = bench.referee.box.run(ended.network, feed, cotangent)
    grads = {name: grad[:, :length] if name in feed.inputs else grad for name, grad in found.grads.items()}
    wrong = wrong_gradient(bench.referee, ended, replace(found, grads=grads))
    verdict = violated(f"through a padded row's final state, {wrong}", informs=not bench.usage.padding)
    return replace(verdict if wrong else HELD, error=worst_gradient(grads, ended.expected.grads)[1])


def state_gradients(bench: Bench) -> Verdict:
    """The gradients through the final state and of the initial state are right. An absent one is named."""
    verdicts = _through_the_final_state(bench)
    if bench.referee.box.implementation.takes_lengths and gravest(*verdicts, HELD).status == "held":
        verdicts.append(_through_an_ended_state(bench))
    verdicts.append(_of_the_initial_state(bench))
    error = float(torch.tensor([verdict.error or 0.0 for verdict in verdicts], dtype=torch.float64).max())
    verdict = gravest(*verdicts)
    return replace(BLIND if bench.blind and verdict.status == "held" else verdict, error=error)
