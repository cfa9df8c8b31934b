"""minGRU (Feng et al., 2024): a GRU whose gate and candidate see the input alone.

z = sigmoid(a);   h = (1 - z) * h + z * positive(c),   where a and c are the halves of x·W_ihᵀ + b_ih
"""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from rnncheck.cells import linear
from rnncheck.cells.episodes import by_sequence
from rnncheck.cells.gated import WithInputProduct
from rnncheck.cells.inputs import LayerInputs, State, Tensors
from rnncheck.cells.protocol import PLAIN, CellFactory, HardInputs, Layer, ParallelForm, Part, Products, Sizes


class MinGru(WithInputProduct, linear.LinearRecurrence):
    name = "min-gru"

    def __init__(self, input_size: int, hidden: int) -> None:
        super().__init__(input_size, hidden)
        self.hidden, self.state = hidden, (Part("h", (hidden,), keep_fp32=True),)

    def step(
        self, params: Tensors, now: Tensors, state: State, products: Products = PLAIN
    ) -> tuple[Tensor, State]:
        update, candidate = now["gates"].to(state[0].dtype).chunk(2, -1)
        h = torch.lerp(state[0], _positive(candidate), torch.sigmoid(update))
        return h.to(now["gates"].dtype), (h,)

    def forms(self) -> Mapping[str, ParallelForm]:
        return _FORMS

    def corners(
        self, params: Tensors, rng: np.random.Generator, steps: int, batch: int
    ) -> dict[str, HardInputs]:
        def with_update(scale: float, bias: float) -> Layer:
            """The layer whose update gate sees bias + scale * N(0, 1)."""
            weights, biases = params["weight_ih"].clone(), params["bias_ih"].clone()
            weights[: self.hidden] = scale * torch.nn.functional.normalize(weights[: self.hidden])
            biases[: self.hidden] = bias
            return Layer(self, {"weight_ih": weights, "bias_ih": biases})

        inputs = self.draw_inputs(rng, steps, batch, None)
        return {
            linear.NEAR_ONE: HardInputs(with_update(0.25, -10.5), inputs),
            linear.STEEP: HardInputs(with_update(-self.steepest_log_decay / 2, 0.0), inputs),
        }


def _positive(candidate: Tensor) -> Tensor:
    """The paper's activation, which lets the scan work on logarithms."""
    return torch.where(candidate >= 0, candidate + 0.5, torch.sigmoid(candidate))


# Each scan takes the gates [B, T, 2H] and the first state [B, H] to every later state.


def _associative(gates: Tensor, state: Tensor) -> Tensor:
    update, candidate = gates.chunk(2, -1)
    keep, add = torch.sigmoid(-update), torch.sigmoid(update) * _positive(candidate)
    return linear.associative_scan(keep, add, state)


def _in_logs(gates: Tensor, state: Tensor) -> Tensor:
    """The paper's scan, by sums of logarithms."""
    update, candidate = gates.chunk(2, -1)
    log_positive = torch.where(candidate >= 0, (candidate.clamp(min=0) + 0.5).log(), logsigmoid(candidate))
    log_keep, log_add = logsigmoid(-update), logsigmoid(update) + log_positive
    decayed = log_keep.cumsum(1)
    # The first state stays out of the logarithms, since it may be zero or negative.
    return (decayed + (log_add - decayed).logcumsumexp(1)).exp() + decayed.exp() * state[:, None]


def _in_chunks(gates: Tensor, state: Tensor) -> Tensor:
    states = []
    for chunk in gates.split(linear.CHUNK, 1):
        states.append(_associative(chunk, state))
        state = states[-1][:, -1]
    return torch.cat(states, 1)


def _scanned(
    scan: Callable[[Tensor, Tensor], Tensor], layer: Layer, feed: LayerInputs, products: Products
) -> tuple[Tensor, State]:
    def run(inputs: Tensors, state: State) -> tuple[Tensor, State]:
        return scan(inputs["gates"].to(state[0].dtype), state[0]), ()

    prepared = layer.recurrence.prepare(layer.params, feed.inputs, products)
    states, _ = by_sequence(run, prepared, feed)
    return states.to(prepared["gates"].dtype), (states[None, :, -1],)


_FORMS = {
    "scan": ParallelForm(partial(_scanned, _associative)),
    "log-scan": ParallelForm(partial(_scanned, _in_logs)),
    "chunk": ParallelForm(partial(_scanned, _in_chunks), chunk=linear.CHUNK),
}


class _Factory(CellFactory):
    def draw_layer(self, rng: np.random.Generator, sizes: Sizes, regime: str) -> Layer:
        """A linear layer's own initialisation, with each unit's gate biased to its time constant."""
        bound, rows = sizes.input_size**-0.5, 2 * sizes.hidden
        weight, bias = rng.uniform(-bound, bound, (rows, sizes.input_size)), rng.uniform(-bound, bound, rows)
        bias[: sizes.hidden] -= np.log(linear.memories(sizes.hidden, regime))
        params = {"weight_ih": linear.in_fp32(weight), "bias_ih": linear.in_fp32(bias)}
        return Layer(MinGru(sizes.input_size, sizes.hidden), params)


MIN_GRU = _Factory()
