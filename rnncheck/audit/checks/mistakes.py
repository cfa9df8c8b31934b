"""Known ways to get a cell wrong. One is named if it fits a row's outputs far better than the cell does."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import permutations

import torch
from torch import Tensor

from rnncheck.audit.blackbox import relative_error
from rnncheck.audit.checks.calls import TOO_MUCH, CheckCall
from rnncheck.backends.reference import run_plainly
from rnncheck.cells import reset_first
from rnncheck.cells.gated import GRU, Gated, Gates
from rnncheck.cells.inputs import LayerInputs, State, Tensors
from rnncheck.cells.matrix import MatrixState
from rnncheck.cells.mistakes import OtherActivation
from rnncheck.cells.network import Network
from rnncheck.cells.protocol import Layer
from rnncheck.cells.stack import Form, loop, restart_rows, run_stack, unroll

_WrongStep = Callable[[MatrixState, Tensors, State], tuple[Tensor, State]]


def _step_without(cell: MatrixState, now: Tensors, state: State, *names: str) -> tuple[Tensor, State]:
    """Without `k` a step writes nothing, and without `g` nothing decays."""
    return cell.step({}, {**now, **{name: torch.zeros_like(now[name]) for name in names}}, state)


def _decays_last(cell: MatrixState, now: Tensors, state: State) -> tuple[Tensor, State]:
    _, written = _step_without(cell, now, state, "g")
    return _step_without(cell, now, written, "k")


def _reads_first(cell: MatrixState, now: Tensors, state: State) -> tuple[Tensor, State]:
    y, _ = _step_without(cell, now, state, "k")
    return y, cell.step({}, now, state)[1]


def _recalls_undecayed(cell: MatrixState, now: Tensors, state: State) -> tuple[Tensor, State]:
    (decayed,), (written,) = (_step_without(cell, now, state, name)[1] for name in ("k", "g"))
    return _step_without(cell, now, (decayed + written - state[0],), "k", "g")


def _scales_queries(cell: MatrixState, now: Tensors, state: State) -> tuple[Tensor, State]:
    return cell.step({}, {**now, "q": now["q"] * cell.key_size**-0.5}, state)


def of_matrix_state(cell: MatrixState) -> Iterator[tuple[str, Form]]:
    def form(step: _WrongStep, layer: Layer, feed: LayerInputs) -> tuple[Tensor, State]:
        return unroll(partial(step, cell), feed.inputs, feed)

    yield "it decays the state after the write", partial(form, _decays_last)
    yield "it reads the output before the write", partial(form, _reads_first)
    yield "it scales q, which is scaled already (pass scale=1)", partial(form, _scales_queries)
    if cell.rule.delta:
        yield "it takes the delta against the state before its decay", partial(form, _recalls_undecayed)


_BETTER, _FAR_BETTER = 2.5, 30
_RESET = " reset"  # No input has this name.

Mistakes = Iterator[tuple[str, Form]]
"""Each one in words, and the form that makes it."""


def _with_layer(change: Callable[[Layer], Layer]) -> Form:
    return lambda layer, feed: loop(change(layer), feed)


def _with_params(change: Callable[[str, Tensor], Tensor]) -> Form:
    return _with_layer(
        lambda layer: replace(layer, params={n: change(n, p) for n, p in layer.params.items()})
    )


def _with_gates(cell: Gates, change: Callable[[Tensor], Tensor], only: str = "") -> Form:
    """`change` gets the gates' rows of each weight and bias, as [gates, hidden, ...]."""

    def changed(name: str, values: Tensor) -> Tensor:
        if name == "weight_hr" or only not in ("", name):
            return values
        return change(values.unflatten(0, (len(cell.gates), -1))).flatten(0, 1)

    return _with_params(changed)


def _hard_sigmoid(slope: float, x: Tensor) -> Tensor:
    return (slope * x + 0.5).clamp(0, 1)


def _of_gates(cell: Gates) -> Mistakes:
    for order in list(permutations(range(len(cell.gates))))[1:]:
        read = ", ".join(cell.gates[order.index(slot)] for slot in range(len(order)))
        words = f"it reads the gates in the order {read}, where torch has {', '.join(cell.gates)}"
        yield words, _with_gates(cell, partial(lambda order, rows: rows[list(order)], order))
    if (keep := cell.keep_gate) is not None:
        gate, mask = cell.gates[keep], torch.arange(len(cell.gates)) == keep

        def at_keep_gate(change: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
            return torch.stack([change(row) if here else row for here, row in zip(mask, rows, strict=True)])

        yield f"it takes 1 minus the {gate} gate", _with_gates(cell, partial(at_keep_gate, torch.neg))
        plus_one = partial(at_keep_gate, lambda row: row + 1)
        yield f"it adds 1 to the {gate} gate's bias", _with_gates(cell, plus_one, "bias_ih")
    if cell is GRU:
        yield "it applies the reset gate before the recurrent product", _with_layer(reset_first.from_gru)


def of_equations(network: Network) -> Mistakes:
    recurrence = network.recurrence
    if isinstance(recurrence, Gated):
        yield from _of_gates(recurrence.cell)
    if isinstance(recurrence, reset_first.ResetFirst):
        yield "it applies the reset gate after the recurrent product", _with_layer(reset_first.to_gru)
    if isinstance(recurrence, MatrixState):
        yield from of_matrix_state(recurrence)
    for slope in (1 / 5, 1 / 6):
        yield "it uses a hard sigmoid", OtherActivation("sigmoid", partial(_hard_sigmoid, slope)).loop
    yield "it uses a hard tanh", OtherActivation("tanh", torch.nn.functional.hardtanh).loop
    yield "it takes exp2 where the cell has exp", OtherActivation("exp", torch.exp2).loop
    for bias in [name for name, values in network.layers[0].params.items() if values.ndim == 1][:8]:
        yield f"it leaves out {bias}", _with_params(partial(lambda bias, name, p: p * (name != bias), bias))


def _with_resets(change: Callable[[Tensor], Tensor]) -> Form:
    return lambda layer, feed: loop(
        layer, replace(feed, resets=None if feed.resets is None else change(feed.resets))
    )


def _keeping(part: int, layer: Layer, feed: LayerInputs) -> tuple[Tensor, State]:
    """Resets every part of the state but one."""
    assert feed.resets is not None
    fresh = layer.recurrence.reset_state(feed.batch)

    def step(now: Tensors, state: State) -> tuple[Tensor, State]:
        start = fresh and tuple(new.to(old) for new, old in zip(fresh, state, strict=True))
        reset = list(restart_rows(state, now[_RESET], start))
        reset[part] = state[part]
        return layer.recurrence.step(
            layer.params, {n: v for n, v in now.items() if n != _RESET}, tuple(reset)
        )

    prepared = {**layer.recurrence.prepare(layer.params, feed.inputs), _RESET: feed.resets[..., None]}
    return unroll(step, prepared, LayerInputs(feed.inputs, feed.state))


def _without(step: int, resets: Tensor) -> Tensor:
    return resets.index_fill(1, torch.tensor([step % resets.shape[1]], device=resets.device), False)


def of_resets(network: Network) -> Mistakes:
    advice = "to audit without them, give --reset-prob 0 or inputs that have none"
    yield f"resets are ignored ({advice})", _with_resets(torch.zeros_like)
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
    """`found` are the row's outputs for `call`, which may be off by `rounding` anyway."""

    def outputs() -> list[tuple[str, Tensor]]:
        run = partial(run_plainly, network=call.network, feed=call.feed, device=call.device)
        forms = kind(call.network)
        return [(words, run(partial(run_stack, form), dtype=torch.float64).y) for words, form in forms]

    errors = [
        (relative_error(found, y), words) for words, y in call.keep(kind, outputs) if y.isfinite().all()
    ]
    error, words = min(errors, key=lambda pair: pair[0], default=(0.0, None))
    as_the_cell = relative_error(found, call.expected.y)
    # Outputs that fit nothing are still relatively nearest to the mistake whose own are largest.
    fits = error < min(max(rounding, as_the_cell / _FAR_BETTER), TOO_MUCH)
    return words if fits and _BETTER * error < as_the_cell else None
