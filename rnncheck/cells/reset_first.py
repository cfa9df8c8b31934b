"""The GRU as it was first published, and ONNX's default: the reset gate acts before the recurrent product.

    new = tanh(x·W_inᵀ + b_in + (reset * h)·W_hnᵀ + b_hn)

torch's GRU has `reset * (h·W_hnᵀ + b_hn)` there, which ONNX calls `linear_before_reset`.
"""

import numpy as np
import torch
from torch import Tensor

from rnncheck.cells.gated import GRU
from rnncheck.cells.inputs import State, Tensors
from rnncheck.cells.protocol import PLAIN, CellFactory, Layer, Part, Products, Recurrence, Sizes


class ResetFirst(Recurrence):
    """The new value's product has to wait for the reset gate, so a step takes two products."""

    name = "gru-reset-first"
    input_products = ("ih",)
    step_products = ("hh", "hn")
    linear_weights = ("weight_hh", "weight_hn")

    def __init__(self, input_size: int, hidden: int) -> None:
        self.inputs = (Part("x", (input_size,)),)
        self.state = (Part("h", (hidden,)),)
        self.output = Part("y", (hidden,))
        self.product_weights = {name: f"weight_{name}" for name in ("ih", *self.step_products)}

    def prepare(self, params: Tensors, inputs: Tensors, products: Products = PLAIN) -> Tensors:
        return {"gates": products.linear("ih", inputs["x"], params["weight_ih"], params.get("bias_ih"))}

    def step(
        self, params: Tensors, now: Tensors, state: State, products: Products = PLAIN
    ) -> tuple[Tensor, State]:
        (h,) = state
        x_reset, x_update, x_new = now["gates"].chunk(3, -1)
        h_reset, h_update = products.linear("hh", h, params["weight_hh"], params.get("bias_hh")).chunk(2, -1)
        kept = torch.sigmoid(x_reset + h_reset) * h
        new = torch.tanh(x_new + products.linear("hn", kept, params["weight_hn"], params.get("bias_hn")))
        h = new + torch.sigmoid(x_update + h_update) * (h - new)
        return h, (h,)

    def step_params(self, params: Tensors) -> Tensors:
        return {name: value for name, value in params.items() if not name.endswith("_ih")}


def from_gru(layer: Layer) -> Layer:
    """The layer that has the weights of one of torch's GRUs, and resets first."""
    hidden, params = layer.recurrence.output.size, dict(layer.params)
    for kind in ("weight", "bias"):
        if f"{kind}_hh" in params:
            params[f"{kind}_hh"], params[f"{kind}_hn"] = params[f"{kind}_hh"].split([2 * hidden, hidden])
    return Layer(ResetFirst(layer.recurrence.inputs[0].size, hidden), params)


def to_gru(layer: Layer) -> Layer:
    """The inverse of `from_gru`."""
    params = dict(layer.params)
    for kind in ("weight", "bias"):
        if f"{kind}_hn" in params:
            params[f"{kind}_hh"] = torch.cat([params[f"{kind}_hh"], params.pop(f"{kind}_hn")])
    return GRU.layer(*params.values())


class _Cell(CellFactory):
    def draw_layer(self, rng: np.random.Generator, sizes: Sizes, regime: str) -> Layer:
        return from_gru(GRU.draw_layer(rng, sizes, regime))


CELL = _Cell()
