"""minGRU (Feng et al., 2024): a GRU whose gate and candidate see the input alone.

z = sigmoid(a);   h = (1 - z) * h + z * positive(c),   where a and c are the halves of x·W_ihᵀ + b_ih
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from rnncheck.cells.inputs import State, Tensors
from rnncheck.cells.linear import NEAR_ONE, STEEP, STEEPEST_LOG_DECAY, LinearRecurrence, in_fp32, memories
from rnncheck.cells.protocol import PLAIN, CellFactory, Layer, Part, Products, Sizes


class MinGru(LinearRecurrence):
    name = "min-gru"
    input_products = ("ih",)

    def __init__(self, input_size: int, hidden: int) -> None:
        self.hidden = hidden
        self.inputs = (Part("x", (input_size,)),)
        self.state = (Part("h", (hidden,), keep_fp32=True),)
        self.output = Part("y", (hidden,))
        self.product_weights = {"ih": "weight_ih"}

    def prepare(self, params: Tensors, inputs: Tensors, products: Products = PLAIN) -> Tensors:
        return {"gates": products.linear("ih", inputs["x"], params["weight_ih"], params["bias_ih"])}

    def step(
        self, params: Tensors, now: Tensors, state: State, products: Products = PLAIN
    ) -> tuple[Tensor, State]:
        update, candidate = now["gates"].to(state[0].dtype).chunk(2, -1)
        h = torch.lerp(state[0], _positive(candidate), torch.sigmoid(update))
        return h.to(now["gates"].dtype), (h,)

    def step_params(self, params: Tensors) -> Tensors:
        return {}

    def coefficients(self, gates: Tensor) -> tuple[Tensor, Tensor]:
        """The step as h = keep * h + add."""
        update, candidate = gates.chunk(2, -1)
        return torch.sigmoid(-update), torch.sigmoid(update) * _positive(candidate)

    def log_coefficients(self, gates: Tensor) -> tuple[Tensor, Tensor]:
        update, candidate = gates.chunk(2, -1)
        log_positive = torch.where(
            candidate >= 0, (candidate.clamp(min=0) + 0.5).log(), logsigmoid(candidate)
        )
        return logsigmoid(-update), logsigmoid(update) + log_positive

    def corners(
        self, params: Tensors, rng: np.random.Generator, steps: int, batch: int
    ) -> dict[str, tuple[Layer, Tensors]]:
        def with_update(scale: float, bias: float) -> Layer:
            """Its update gate sees bias + scale * N(0, 1)."""
            weights, biases = params["weight_ih"].clone(), params["bias_ih"].clone()
            weights[: self.hidden] = scale * torch.nn.functional.normalize(weights[: self.hidden])
            biases[: self.hidden] = bias
            return Layer(self, {"weight_ih": weights, "bias_ih": biases})

        inputs = self.draw_inputs(rng, steps, batch, None)
        return {
            NEAR_ONE: (with_update(0.25, -10.5), inputs),
            STEEP: (with_update(-STEEPEST_LOG_DECAY / 2, 0.0), inputs),
        }


def _positive(candidate: Tensor) -> Tensor:
    """The paper's activation, which lets the scan work on logarithms."""
    return torch.where(candidate >= 0, candidate + 0.5, torch.sigmoid(candidate))


class _Cell(CellFactory):
    def draw_layer(self, rng: np.random.Generator, sizes: Sizes, regime: str) -> Layer:
        """A linear layer's own initialisation, with each unit's gate biased to its time constant."""
        bound, rows = sizes.input_size**-0.5, 2 * sizes.hidden
        weight, bias = rng.uniform(-bound, bound, (rows, sizes.input_size)), rng.uniform(-bound, bound, rows)
        bias[: sizes.hidden] -= np.log(memories(sizes.hidden, regime))
        params = {"weight_ih": in_fp32(weight), "bias_ih": in_fp32(bias)}
        return Layer(MinGru(sizes.input_size, sizes.hidden), params)


MIN_GRU = _Cell()
