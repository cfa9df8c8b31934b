"""torch's scan operator."""

import logging
import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from copy import copy, deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._higher_order_ops.partitioner import HopGraphMinCutPartitioner
from torch._higher_order_ops.scan import scan, scan_op

from rnncheck.backends.forms import parallel_form, stepwise
from rnncheck.backends.protocol import Implementation, Request
from rnncheck.backends.reference import replayed
from rnncheck.backends.runner import compiled
from rnncheck.cells.gated import torch_operator
from rnncheck.cells.inputs import LayerInputs, State, is_continuous
from rnncheck.cells.protocol import PLAIN, Layer, Products, Recurrence
from rnncheck.cells.stack import restart_rows
from rnncheck.formats.modes import EAGER, UNCOMPILED, UNTRANSFORMED


class _Transposed(Products):
    """For weights that were transposed beforehand. Otherwise scan saves a copy of each at every step."""

    def linear(self, name: str, data: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return data @ weight if bias is None else torch.addmm(bias, data, weight)


@dataclass(frozen=True)
class _Body:
    """A recurrence's step on flat lists of tensors, which is how scan hands them over."""

    recurrence: Recurrence
    input_names: tuple[str, ...]
    param_names: tuple[str, ...]
    products: Products

    def step(self, state: State, now: State, fixed: State) -> tuple[State, Tensor]:
        """`now` is (inputs..., [reset, [index]]), and `fixed` is (parameters..., [stored states...])."""
        inputs, marks = now[: len(self.input_names)], now[len(self.input_names) :]
        params, stored = fixed[: len(self.param_names)], fixed[len(self.param_names) :]
        if marks:
            state = restart_rows(state, marks[0], tuple(part.index_select(0, marks[1]) for part in stored))
        y, new = self.recurrence.step(
            dict(zip(self.param_names, params, strict=True)),
            dict(zip(self.input_names, inputs, strict=True)),
            state,
            self.products,
        )
        carry = tuple(_as_carry(part, old, (*state, *now)) for part, old in zip(new, state, strict=True))
        return carry, y.clone()


def _as_carry(part: Tensor, old: Tensor, operands: State) -> Tensor:
    """A carry must keep its dtype, also under autocast, and its strides, and may alias no operand."""
    part = part.to(old.dtype).contiguous()
    return part.clone() if part._base is not None or any(part is operand for operand in operands) else part


_Scan = Callable[[_Body, State, State, State], tuple[Tensor, State]]


def _eager_scan(body: _Body, state: State, steps: State, fixed: State) -> tuple[Tensor, State]:
    # The operator itself: the `scan` wrapper would start Dynamo, for seconds, to find these same operands.
    carried, scanned = len(state), len(state) + len(steps)

    def combine(*flat: Tensor) -> list[Tensor]:
        new, y = body.step(flat[:carried], flat[carried:scanned], flat[scanned:])
        return [*new, y]

    # scan calls `compile()` on a graph that it only takes apart. That imports Inductor, for seconds.
    with mock.patch.dict(os.environ, TORCHDYNAMO_DISABLE="1"):
        *final, y = scan_op(combine, list(state), list(steps), fixed)
    return y, tuple(final)


_PARTITIONED: dict[Hashable, Any] = {}


def _untimed_scan(body: _Body, state: State, steps: State, fixed: State) -> tuple[Tensor, State]:
    """`_eager_scan` for one of torch's cells, with the same kernels and less waiting for the host."""
    if not torch.is_grad_enabled():
        run = partial(_eager_scan, body, fixed=fixed)
        return replayed(run, state, steps) if state[0].is_cuda else run(state, steps)
    partition = HopGraphMinCutPartitioner.create_partitioned_graph

    # scan traces its step anew in every call, for half a second, and then alters the graphs that it gets.
    def partition_once(combine: Any, operands: State, **options: Any) -> Any:
        layouts = [
            (each.shape, each.stride(), each.dtype, each.device, each.requires_grad) for each in operands
        ]
        if (key := (body.recurrence.name, body.param_names, len(steps), *layouts)) not in _PARTITIONED:
            _PARTITIONED[key] = partition(combine, operands, **options)
        graphs = copy(_PARTITIONED[key])
        graphs.fw_gm, graphs.bw_gm = deepcopy(graphs.fw_gm), deepcopy(graphs.bw_gm)
        return graphs

    with mock.patch.object(HopGraphMinCutPartitioner, "create_partitioned_graph", partition_once):
        return _eager_scan(body, state, steps, fixed)


def _traced_scan(body: _Body, state: State, steps: State, fixed: State) -> tuple[Tensor, State]:
    def combine(carry: State, now: State) -> Any:
        # Inductor's backward pass refuses a carry that the step also saves, as an LSTM's does its c.
        new, y = body.step(carry, now, fixed)
        return tuple(part.clone() for part in new), y

    final, y = scan(combine, state, steps)
    return y, tuple(final)


@contextmanager
def quiet_scan() -> Iterator[None]:
    """torch 2.11 sets this logger to DEBUG, and it then prints every graph."""
    logger = logging.getLogger("torch._higher_order_ops.partitioner")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)


def _time_major(values: Tensor) -> Tensor:
    return values.transpose(0, 1).contiguous()


def _step_products(recurrence: Recurrence) -> Products:
    if recurrence.linear_weights:
        return _Transposed()
    # scan cannot differentiate torch's RNN operators, which any `Products` but `PLAIN` takes apart.
    return Products() if recurrence.calls_rnn_operator else PLAIN


def _form(run: _Scan, layer: Layer, feed: LayerInputs, products: Products) -> tuple[Tensor, State]:
    recurrence = layer.recurrence
    inputs = {name: _time_major(values) for name, values in feed.inputs.items()}
    prepared = recurrence.prepare(layer.params, inputs, products)
    # Copies, since scan refuses operands that share memory, as a module's weights do on a GPU.
    params = {name: value.clone() for name, value in recurrence.step_params(layer.params).items()}
    params |= {name: params[name].T for name in recurrence.linear_weights if name in params}
    steps, fixed = list(prepared.values()), list(params.values())
    if feed.resets is not None:
        steps.append(_time_major(feed.resets.unsqueeze(-1)))
        if feed.stored:
            steps.append(_time_major(feed.stored.index))
            fixed += [part[0].clone() for part in feed.stored.states]
    body = _Body(recurrence, tuple(prepared), tuple(params), _step_products(recurrence))
    state = tuple(part[0].clone() for part in feed.state)
    # On torch 2.11 no gradient flows through a carry whose initial value asks for none.
    for part in state:
        if torch.is_grad_enabled() and is_continuous(part) and not part.requires_grad:
            part.requires_grad_()
    with quiet_scan():
        y, final = run(body, state, tuple(steps), tuple(fixed))
    return y.transpose(0, 1), tuple(part[None] for part in final)


def implement(request: Request) -> Implementation:
    if "scan" in request.recurrence.forms():
        return parallel_form("scan", request)
    execution = request.execution
    request.need_execution(UNTRANSFORMED, "torch's scan operator does not run under function transforms")
    # One graph a layer: two scans in one inductor graph give wrong gradients.
    run = compiled(execution, _traced_scan) if execution.compiled else _eager_scan
    if not request.timed and execution is EAGER and torch_operator(request.recurrence):
        run = _untimed_scan
    found = stepwise(request, "scan", partial(_form, run))
    recurrence = request.recurrence
    is_complex = any(part.dtype.is_complex for part in (*recurrence.inputs, *recurrence.state))
    if is_complex:
        request.need_execution(UNCOMPILED, "inductor does not compile a scan of complex values")
    carries_integers = not all(part.dtype.is_floating_point for part in recurrence.state)
    if not found.emulated and (is_complex or carries_integers):
        why = "torch's scan has no backward pass for complex values or an integer state"
        return replace(found, no_gradients=why)
    return found
