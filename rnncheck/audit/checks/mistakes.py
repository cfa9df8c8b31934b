"""Known ways to get a cell wrong. One is named if it fits a row's outputs far better than the cell does."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from rnncheck.audit.blackbox import relative_error
from rnncheck.audit.checks.calls import CheckCall
from rnncheck.audit.checks.tolerance import TOO_MUCH
from rnncheck.backends.reference import run_plainly
from rnncheck.cells.inputs import LayerInputs, State, Tensors
from rnncheck.cells.mistakes import OtherActivation, with_params
from rnncheck.cells.network import Network
from rnncheck.cells.protocol import Form, Layer, Mistakes
from rnncheck.cells.stack import loop, restart_rows, run_stack, unroll

_BETTER, _FAR_BETTER = 2.5, 30
_RESET = " reset"  # No input has this name.
_TRANSPOSED = "its state is transposed (the last two axes are swapped)"


def _hard_sigmoid(slope: float, x: Tensor) -> Tensor:
    return (slope * x + 0.5).clamp(0, 1)


def of_equations(network: Network) -> Mistakes:
    """The cell's own known mistakes, and those that any cell invites."""
    yield from network.recurrence.known_mistakes()
    for slope in (1 / 5, 1 / 6):
        yield "it uses a hard sigmoid", OtherActivation("sigmoid", partial(_hard_sigmoid, slope)).loop
    yield "it uses a hard tanh", OtherActivation("tanh", torch.nn.functional.hardtanh).loop
    yield "it takes exp2 where the cell has exp", OtherActivation("exp", torch.exp2).loop
    for bias in [name for name, values in network.layers[0].params.items() if values.ndim == 1][:8]:
        yield f"it leaves out {bias}", with_params(partial(lambda bias, name, p: p * (name != bias), bias))


def _transposed(state: State) -> State:
    """`state` [N, B, ...] with each square matrix transposed."""
    return tuple(part.mT if part.ndim > 3 and part.shape[-1] == part.shape[-2] else part for part in state)


def of_initial_states(network: Network) -> Mistakes:
    yield _TRANSPOSED, lambda layer, feed: loop(layer, replace(feed, state=_transposed(feed.state)))


def name_final_mistake(found: State, expected: State) -> str | None:
    """The mistake that explains a wrong final state, if one does."""

    def error(state: State) -> float:
        return max(map(relative_error, state, expected))

    return _TRANSPOSED if _FAR_BETTER * error(_transposed(found)) < error(found) else None


def _with_resets(change: Callable[[Tensor], Tensor]) -> Form:
    return lambda layer, feed: loop(
        layer, replace(feed, resets=None if feed.resets is None else change(feed.resets))
    )


def _keeping(part: int, layer: Layer, feed: LayerInputs) -> tuple[Tensor, State]:
    """A loop that resets every part of the state but one."""
    assert feed.resets is not None
    fresh = layer.recurrence.reset_state(feed.batch)
    prepared = layer.recurrence.prepare(layer.params, feed.inputs)

    def step(now: Tensors, state: State) -> tuple[Tensor, State]:
        start = fresh and tuple(new.to(old) for new, old in zip(fresh, state, strict=True))
        reset = list(restart_rows(state, now[_RESET], start))
        reset[part] = state[part]
        return layer.recurrence.step(layer.params, {n: now[n] for n in prepared}, tuple(reset))

    return unroll(step, {**prepared, _RESET: feed.resets[..., None]}, LayerInputs(feed.inputs, feed.state))


def _without(step: int, resets: Tensor) -> Tensor:
    return resets.index_fill(1, torch.tensor([step % resets.shape[1]], device=resets.device), False)


def of_resets(network: Network) -> Mistakes:
    yield "resets are ignored", _with_resets(torch.zeros_like)
    yield "resets come a step late", _with_resets(lambda resets: _without(0, resets.roll(1, 1)))
    yield "resets come a step early", _with_resets(lambda resets: _without(-1, resets.roll(-1, 1)))
    yield "a reset at the first step is ignored", _with_resets(partial(_without, 0))
    yield "a reset at the last step is ignored", _with_resets(partial(_without, -1))
    yield "one row's reset resets every row", _with_resets(lambda resets: resets.any(0).expand_as(resets))
    if len(parts := network.recurrence.state) > 1:
        for index, part in enumerate(parts):
            yield f"{part.name} is not reset", partial(_keeping, index)


def name_mistake(
    kind: Callable[[Network], Mistakes], call: CheckCall, found: Tensor, rounding: float
) -> str | None:
    """The mistake that explains `found`, the row's outputs for `call`, which `rounding` may move anyway."""

    def outputs() -> list[tuple[str, Tensor]]:
        run = partial(run_plainly, network=call.network, feed=call.feed, device=call.device)
        forms = kind(call.network)
        return [(words, run(partial(run_stack, form), dtype=torch.float64).y) for words, form in forms]

    finite = [(words, y) for words, y in call.keep(kind, outputs) if y.isfinite().all()]
    errors = [(relative_error(found, y), words) for words, y in finite]
    error, words = min(errors, key=lambda pair: pair[0], default=(0.0, None))
    as_the_cell = relative_error(found, call.expected.y)
    # Outputs that fit nothing are still relatively nearest to the mistake whose own are largest.
    fits = error < min(max(rounding, as_the_cell / _FAR_BETTER), TOO_MUCH)
    return words if fits and _BETTER * error < as_the_cell else None
