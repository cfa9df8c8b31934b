"""The modules' ways to run a layer without the kernels: a loop, a batch-invariant loop, and ONNX's nodes."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rnncheck.cells.gated import BY_TORCH_MODE, OPERATORS, torch_operator
from rnncheck.cells.inputs import LayerInputs, State, Stored, to_torch
from rnncheck.cells.protocol import Layer, Products
from rnncheck.cells.stack import Form, loop, restart

# A call of torch's operator costs about as much as this many steps of the loop.
_STEPS_PER_CALL = 4


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    autocasts = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if autocasts else nullcontext()


def loop_form(layer: Layer, feed: LayerInputs) -> tuple[Tensor, State]:
    with without_autocast(feed.x.device):
        return loop(layer, feed)


def torch_form(layer: Layer, feed: LayerInputs) -> tuple[Tensor, State]:
    """torch's own RNN from one reset to the next. It reads the resets, so it cannot be traced."""
    marked = [] if feed.resets is None else feed.resets.any(0).nonzero().flatten().tolist()
    segments = list(pairwise(sorted({0, *marked, feed.steps})))
    if len(segments) * _STEPS_PER_CALL > feed.steps:
        return loop_form(layer, feed)
    operator, weights = torch_operator(layer.recurrence), list(layer.params.values())
    pieces = feed.x.split([stop - start for start, stop in segments], 1)
    outputs, state = [], feed.state
    for (start, _), x in zip(segments, pieces, strict=True):
        if feed.resets is not None:
            state = restart(
                state, feed.resets[None, :, start], feed.stored.at(start) if feed.stored else None
            )
        with without_autocast(x.device):
            y, *final = operator(x, to_torch(state), weights, len(weights) > 2, 1, 0.0, True, False, True)
        outputs.append(y)
        state = tuple(final)
    return torch.cat(outputs, 1), state


def masked_form(
    form: Form, mask: Tensor, reverse_layers: Sequence[Layer], layer: Layer, feed: LayerInputs
) -> tuple[Tensor, State]:
    """A run of `form` on the steps that `mask` [B, T] marks. The others give zeros and keep the state.

    A row's skipped steps are moved to its start, and a reset after them restores its initial state.
    """
    if any(layer is other for other in reverse_layers):
        mask = mask.flip(1)
    order = mask.to(torch.uint8).argsort(dim=1, stable=True)[..., None]
    skipped = (~mask).sum(1, keepdim=True)
    resets = torch.arange(feed.steps, device=mask.device) == skipped
    rows = torch.arange(feed.batch, device=mask.device)[:, None].expand(resets.shape)
    x = torch.where(mask[..., None], feed.x, 0.0).take_along_dim(order, 1)
    y, final = form(layer, LayerInputs({"x": x}, feed.state, resets, Stored(feed.state, rows)))
    y = torch.where(mask[..., None], y.take_along_dim(order.argsort(1), 1), 0.0)
    return y, restart(final, ~mask.any(1)[None], tuple(part.contiguous() for part in feed.state))


# Batch invariance without the kernels: the loop, with its products and its sigmoid replaced.
#
# A BLAS orders its sums by the shapes of the operands. Here the operands are cut into slices so short that
# float64 sums their products exactly, so the order does not matter.


_FLOAT64_BITS = 53


def _slices(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Two float64 matrices that add up to `matrix`, to about 2^-40 of each row's largest entry."""
    bits = (_FLOAT64_BITS - int(matrix.shape[-1]).bit_length()) // 2
    wide = matrix.detach().double()
    peak = wide.abs().amax(-1, keepdim=True).clamp_min(2.0**-200)
    power_above = peak / torch.frexp(peak).mantissa
    coarse, fine = power_above * 2.0**-bits, power_above * 4.0**-bits
    high = (wide / coarse).round() * coarse
    return high, ((wide - high) / fine).round() * fine


def _with_gradient_of(ordinary: Tensor, value: Tensor) -> Tensor:
    return value + (ordinary - ordinary.detach())


class _ExactProducts(Products):
    """Products whose sums are exact, and so the same in any order."""

    def __init__(self) -> None:
        self._weights: dict[str, tuple[Tensor, Tensor]] = {}

    def linear(self, name: str, data: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if name not in self._weights:
            self._weights[name] = _slices(weight)
        (high, low), (weight_high, weight_low) = _slices(data), self._weights[name]
        exact = high @ weight_high.T + (high @ weight_low.T + low @ weight_high.T)
        ordinary = super().linear(name, data, weight)
        # An infinite operand has no slices, and gives the same sum in any order.
        product = torch.where(exact.isfinite(), _with_gradient_of(ordinary, exact.to(data.dtype)), ordinary)
        return product if bias is None else product + bias


class _OneSigmoid(TorchFunctionMode):
    """A mode with one formula for the sigmoid. torch has another for elements that do not fill a vector."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is torch.sigmoid:
            return _with_gradient_of(result, 1 / (1 + torch.exp(-args[0].detach())))
        return result


@torch._disable_dynamo  # A compiler would choose its own formulas, by the shapes.
def invariant_form(layer: Layer, feed: LayerInputs) -> tuple[Tensor, State]:
    with without_autocast(feed.x.device), _OneSigmoid():
        return loop(layer, feed, _ExactProducts())


def onnx_nodes(rnn: Any, weights: list[list[Tensor]], x: Tensor, state: State) -> tuple[Tensor, State]:
    """A module's call as one ONNX node for each layer. x and the output are time-major."""
    operator = OPERATORS[BY_TORCH_MODE[rnn.mode]]
    order = [operator.cell.gates.index(gate) for gate in operator.gates]
    attributes = {"linear_before_reset": 1} if rnn.mode == "GRU" else {}
    directions, direction = (2, "bidirectional") if rnn.bidirectional else (1, "forward")

    def stacked(by_direction: tuple[Tensor, ...]) -> Tensor:
        gates = torch.stack(by_direction).chunk(len(order), 1)
        return torch.cat([gates[index] for index in order], 1)

    finals = []
    for first in range(0, len(weights), directions):
        w_ih, w_hh, *biases = map(stacked, zip(*weights[first : first + directions], strict=True))
        initial = [part[first : first + directions] for part in state]
        y, *final = torch.onnx.ops.symbolic_multi_out(
            rnn.mode,
            [x, w_ih, w_hh, torch.cat(biases, 1) if biases else None, None, *initial],
            {"hidden_size": rnn.hidden_size, "direction": direction, **attributes},
            dtypes=[x.dtype] * (1 + len(initial)),
            shapes=[(x.shape[0], *initial[0].shape), *[part.shape for part in initial]],
        )
        x = y.transpose(1, 2).flatten(2)
        finals.append(final)
    return x, tuple(torch.cat(parts) for parts in zip(*finals, strict=True))
