"""minGRU's steps taken all at once: by an associative scan, or by the paper's sums of logarithms."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from rnncheck.backends.emulation import ArithmeticModel, predicted
from rnncheck.backends.protocol import Implementation, Request, Unsupported, substitution, with_one_mode
from rnncheck.cells.episodes import by_sequence
from rnncheck.cells.inputs import LayerInputs, State, Tensors
from rnncheck.cells.min_gru import MinGru
from rnncheck.cells.protocol import PLAIN, Layer, Products
from rnncheck.cells.stack import run_stack
from rnncheck.formats.matmul import Product
from rnncheck.formats.modes import UNCOMPILED

Scan = Callable[[MinGru, Tensor, Tensor], Tensor]
"""From the gates [B, T, 2H] and the first state [B, H] to every later state."""


def _associative(cell: MinGru, gates: Tensor, state: Tensor) -> Tensor:
    """Each round composes every step with the one `reach` before it, and so doubles what it covers."""
    keep, add = cell.coefficients(gates)
    reach = 1
    while reach < gates.shape[1]:
        add = add + keep * pad(add[:, :-reach], (0, 0, reach, 0))
        keep = keep * pad(keep[:, :-reach], (0, 0, reach, 0), value=1.0)
        reach *= 2
    return keep * state[:, None] + add


def _in_logs(cell: MinGru, gates: Tensor, state: Tensor) -> Tensor:
    log_keep, log_add = cell.log_coefficients(gates)
    decayed = log_keep.cumsum(1)
    # The first state stays out of the logarithms, since it may be zero or negative.
    return (decayed + (log_add - decayed).logcumsumexp(1)).exp() + decayed.exp() * state[:, None]


def _by_chunk(size: int, cell: MinGru, gates: Tensor, state: Tensor) -> Tensor:
    states = []
    for chunk in gates.split(size, 1):
        states.append(_associative(cell, chunk, state))
        state = states[-1][:, -1]
    return torch.cat(states, 1)


def _form(scan: Scan, layer: Layer, feed: LayerInputs, products: Products) -> tuple[Tensor, State]:
    cell = layer.recurrence
    assert isinstance(cell, MinGru)

    def run(inputs: Tensors, state: Tensor) -> tuple[Tensor, Tensor]:
        return scan(cell, inputs["gates"].to(state.dtype), state), state

    prepared = cell.prepare(layer.params, feed.inputs, products)
    states, _ = by_sequence(run, prepared, feed)
    return states.to(prepared["gates"].dtype), (states[None, :, -1],)


def _implement(scan: Scan, identity: Hashable, request: Request) -> Implementation:
    mode, form = request.mode, partial(_form, scan)
    if not isinstance(request.recurrence, MinGru):
        raise Unsupported("it runs only min-gru")
    request.need_execution(UNCOMPILED, "parallel scans are audited eagerly")
    request.need_hardware(mode.library)
    arithmetic = request.arithmetic(mode.library, mode.library)
    if mode.allows_tf32 and not request.on_gpu:
        model = ArithmeticModel.of(dict.fromkeys(arithmetic, Product.all_in(mode.library)))
        found = predicted(request, model, arithmetic, form=form)
    else:
        rollout = partial(run_stack, partial(form, products=PLAIN))
        found = Implementation(
            rollout, arithmetic, request.dtype, mode.allows_tf32, substitution(mode), form=form
        )
    return with_one_mode(replace(found, chunk=None, same_as=(identity, mode.library)), request)


associative = partial(_implement, _associative, "associative scan")
in_logs = partial(_implement, _in_logs, "scan in logarithms")


def in_chunks(request: Request, size: int) -> Implementation:
    return replace(_implement(partial(_by_chunk, size), "scan in chunks", request), chunk=size)
