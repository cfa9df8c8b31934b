"""The cells that torch and ONNX have operators for: GRU, LSTM with or without a projection, and Elman's."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rnncheck.cells.inputs import State, Tensors, from_torch, to_torch
from rnncheck.cells.mistakes import with_layer, with_params
from rnncheck.cells.network import Network
from rnncheck.cells.protocol import (
    PLAIN,
    CellFactory,
    Form,
    Layer,
    Mistakes,
    Part,
    Products,
    Recurrence,
    Sizes,
)

PARAMETERS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")
"""The parameters that a layer may have, in torch's order."""

Update = Callable[[Tensor, Tensor, State], State]
"""The next state from x·W_ihᵀ + b_ih, h·W_hhᵀ + b_hh and the present state."""


def _gru(from_input: Tensor, from_state: Tensor, state: State) -> State:
    x_reset, x_update, x_new = from_input.chunk(3, -1)
    h_reset, h_update, h_new = from_state.chunk(3, -1)
    new = torch.tanh(x_new + torch.sigmoid(x_reset + h_reset) * h_new)
    return (new + torch.sigmoid(x_update + h_update) * (state[0] - new),)


def _lstm(from_input: Tensor, from_state: Tensor, state: State) -> State:
    write, forget, new, read = (from_input + from_state).chunk(4, -1)
    c = torch.sigmoid(forget) * state[1] + torch.sigmoid(write) * torch.tanh(new)
    return torch.sigmoid(read) * torch.tanh(c), c


def _elman_tanh(from_input: Tensor, from_state: Tensor, state: State) -> State:
    return (torch.tanh(from_input + from_state),)


def _elman_relu(from_input: Tensor, from_state: Tensor, state: State) -> State:
    return (torch.relu(from_input + from_state),)


# By regime: what is added to the bias of the gate that keeps the state, and the factor on W_hh.
_REGIMES = {"default": (0, 1), "long-memory": (3, 0.5), "chaotic": (0, 12), "slow": (0, 0.5)}
_LONGEST_MEMORY = 4096
_STEADY_HIDDEN = 32


@dataclass(frozen=True)
class Gates(CellFactory):
    """A cell's equations between its products, with the gates in torch's order."""

    name: str
    torch_mode: str
    """torch's word for it, which in lower case names its operator too."""
    gates: tuple[str, ...]
    state_names: tuple[str, ...]
    update: Update
    keep_gate: int | None = None
    """The gate that keeps the old state."""
    write_gate: int | None = None
    """The gate that lets new values in, where that is not simply the other's complement."""

    def draw_layer(self, rng: np.random.Generator, sizes: Sizes, regime: str) -> Layer:
        """torch's own initialisation, changed as the regime says."""
        hidden, rows = sizes.hidden, len(self.gates) * sizes.hidden

        def uniform(*shape: int) -> Tensor:
            return torch.from_numpy((2 * rng.random(shape, dtype=np.float32) - 1) * np.float32(hidden**-0.5))

        w_ih, w_hh = uniform(rows, sizes.input_size), uniform(rows, hidden)
        b_ih, b_hh = uniform(rows), uniform(rows)
        keep_bias, recurrent_scale = _REGIMES[regime]
        by_gate = b_ih.view(-1, hidden)
        if self.keep_gate is not None:
            by_gate[self.keep_gate] += keep_bias
        if self.keep_gate is not None and regime == "slow":
            log_memory = torch.from_numpy(rng.random(hidden, dtype=np.float32)) * math.log(_LONGEST_MEMORY)
            by_gate[self.keep_gate] += log_memory
            if self.write_gate is not None:  # Or a slow unit's cell state would grow until it is chaotic.
                by_gate[self.write_gate] -= log_memory / 2
                recurrent_scale *= min(1.0, hidden / _STEADY_HIDDEN)
        return self.layer(w_ih, w_hh * recurrent_scale, b_ih, b_hh)

    def layer(self, *weights: Tensor) -> Layer:
        """The layer of these weights, given in the order of torch's `all_weights`."""
        names = [*PARAMETERS[: 4 if len(weights) >= 4 else 2], *PARAMETERS[4:] * (len(weights) % 2)]
        hidden = len(weights[0]) // len(self.gates)
        projection = len(weights[-1]) if len(weights) % 2 else 0
        recurrence = Gated(self, weights[0].shape[1], hidden, projection)
        return Layer(recurrence, dict(zip(names, weights, strict=True)))


GRU = Gates("gru", "GRU", ("reset", "update", "new"), ("h",), _gru, keep_gate=1)
LSTM = Gates("lstm", "LSTM", ("input", "forget", "cell", "output"), ("h", "c"), _lstm, 1, write_gate=0)
RNN = Gates("rnn", "RNN_TANH", ("new",), ("h",), _elman_tanh)
RNN_RELU = Gates("rnn-relu", "RNN_RELU", ("new",), ("h",), _elman_relu)
CELLS = {cell.name: cell for cell in (GRU, LSTM, RNN, RNN_RELU)}
BY_TORCH_MODE = {cell.torch_mode: cell for cell in CELLS.values()}


class WithInputProduct(Recurrence):
    """A cell whose step gets `gates`, which is x·W_ihᵀ + b_ih. Its weights are named after its products."""

    input_products = ("ih",)

    def __init__(self, input_size: int, output_size: int, step_products: tuple[str, ...] = ()) -> None:
        self.inputs, self.output = (Part("x", (input_size,)),), Part("y", (output_size,))
        self.step_products = step_products
        self.product_weights = {name: f"weight_{name}" for name in ("ih", *step_products)}
        self.linear_weights = tuple(f"weight_{name}" for name in step_products)

    def prepare(self, params: Tensors, inputs: Tensors, products: Products = PLAIN) -> Tensors:
        return {"gates": products.linear("ih", inputs["x"], params["weight_ih"], params.get("bias_ih"))}

    def step_params(self, params: Tensors) -> Tensors:
        return {name: value for name, value in params.items() if not name.endswith("_ih")}


class Gated(WithInputProduct):
    """An input product, a recurrent product, the gates, and in a projected LSTM a third product."""

    def __init__(self, cell: Gates, input_size: int, hidden: int, projection: int = 0) -> None:
        super().__init__(input_size, projection or hidden, ("hh", "hr") if projection else ("hh",))
        self.name, self.cell, self.hidden, self.projection = cell.name, cell, hidden, projection
        self.state = (Part("h", self.output.shape), *[Part(name, (hidden,)) for name in cell.state_names[1:]])

    @property
    def width(self) -> int:
        return self.hidden

    @property
    def sizes(self) -> Mapping[str, int]:
        return {"projection": self.projection} if self.projection else {}

    def gate_size(self, params: Tensors, input_size: float) -> float:
        from_input, from_state = (params[name].double().square().sum(1) for name in PARAMETERS[:2])
        return float((from_input * input_size**2 + from_state).mean().sqrt())

    def step(
        self, params: Tensors, now: Tensors, state: State, products: Products = PLAIN
    ) -> tuple[Tensor, State]:
        from_state = products.linear("hh", state[0], params["weight_hh"], params.get("bias_hh"))
        state = self.cell.update(now["gates"], from_state, state)
        if self.projection:
            state = (products.linear("hr", state[0], params["weight_hr"]), state[1])
        return state[0], state

    def bindings(self) -> tuple[object, ...]:
        if self.cell not in CELLS.values():
            return ()
        return (self.cell,) if self.projection else (self.cell, OPERATORS[self.cell])

    def known_mistakes(self) -> Mistakes:
        return _gate_mistakes(self.cell)

    def to_module(self, layers: tuple[Layer, ...], bidirectional: bool) -> torch.nn.Module:
        """torch's own module, batch-first. Draws no random numbers."""
        kind, _, nonlinearity = self.cell.torch_mode.partition("_")
        options: dict[str, Any] = {"nonlinearity": nonlinearity.lower()} if nonlinearity else {}
        if self.projection:
            options["proj_size"] = self.projection
        module = getattr(torch.nn, kind)(
            self.inputs[0].size,
            self.hidden,
            len(layers) // (2 if bidirectional else 1),
            bias="bias_ih" in layers[0].params,
            batch_first=True,
            bidirectional=bidirectional,
            device="meta",
            **options,
        )
        # As `to_empty` does, but that imports sympy, for a second or more.
        return module._apply(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu"))

    def layers_of(self, module: Any) -> tuple[Layer, ...]:
        return tuple(self.cell.layer(*weights) for weights in module.all_weights)

    def user_state(self, state: State) -> Any:
        return to_torch(state)

    def from_user(self, outputs: Any, state: Any) -> tuple[Tensor, State]:
        return outputs, from_torch(state)


def _gate_mistakes(cell: Gates) -> Mistakes:
    def with_gates(change: Callable[[Tensor], Tensor], only: str = "") -> Form:
        """`change` gets the gates' rows of each weight and bias, as [gates, hidden, ...]."""

        def changed(name: str, values: Tensor) -> Tensor:
            if name == "weight_hr" or only not in ("", name):
                return values
            return change(values.unflatten(0, (len(cell.gates), -1))).flatten(0, 1)

        return with_params(changed)

    def with_gate(gate: int, change: Callable[[Tensor], Tensor], only: str = "") -> Form:
        return with_gates(lambda rows: rows.select_scatter(change(rows[gate]), 0, gate), only)

    for order in list(permutations(range(len(cell.gates))))[1:]:
        read = ", ".join(cell.gates[order.index(slot)] for slot in range(len(order)))
        words = f"it reads the gates in the order {read}, where torch has {', '.join(cell.gates)}"
        yield words, with_gates(itemgetter(list(order)))
    if (keep := cell.keep_gate) is not None:
        yield f"it takes 1 minus the {cell.gates[keep]} gate", with_gate(keep, torch.neg)
        yield f"it adds 1 to the {cell.gates[keep]} gate's bias", with_gate(keep, lambda b: b + 1, "bias_ih")
    if cell is GRU:
        yield "it applies the reset gate before the recurrent product", with_layer(from_gru)
        without_bias = with_gate(cell.gates.index("new"), torch.zeros_like, "bias_hh")
        yield "it leaves out the candidate's recurrent bias (b_hn, the last third of bias_hh)", without_bias


class ResetFirst(WithInputProduct):
    """The GRU as it was first published, and ONNX's default. A step takes two products:

        new = tanh(x·W_inᵀ + b_in + (reset * h)·W_hnᵀ + b_hn)

    torch's GRU has `reset * (h·W_hnᵀ + b_hn)` there, which ONNX calls `linear_before_reset`.
    """

    name = "gru-reset-first"

    def __init__(self, input_size: int, hidden: int) -> None:
        super().__init__(input_size, hidden, ("hh", "hn"))
        self.state = (Part("h", (hidden,)),)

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

    def bindings(self) -> tuple[object, ...]:
        return (replace(OPERATORS[GRU], resets_first=True),)

    def known_mistakes(self) -> Mistakes:
        return [("it applies the reset gate after the recurrent product", with_layer(to_gru))]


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


class _ResetFirstFactory(CellFactory):
    def draw_layer(self, rng: np.random.Generator, sizes: Sizes, regime: str) -> Layer:
        return from_gru(GRU.draw_layer(rng, sizes, regime))


GRU_RESET_FIRST = _ResetFirstFactory()


def torch_operator(recurrence: Recurrence) -> Any:
    """The operator behind torch's module for `recurrence`, such as `torch.lstm`. None if torch has none."""
    cell = recurrence.binding(Gates)
    return cell and getattr(torch, cell.torch_mode.lower())


def plain_cell(recurrence: Recurrence) -> Gates | None:
    """The cell, if `recurrence` is a GRU or an LSTM with no projection, as most kernels need."""
    cell = recurrence.binding(Gates)
    return cell if cell in (GRU, LSTM) and "projection" not in recurrence.sizes else None


def network_of(rnn: torch.nn.RNNBase, name: str = "") -> Network:
    """A copy of the weights of one of torch's modules."""
    cell = BY_TORCH_MODE[rnn.mode]
    copies = ([w.detach().to("cpu", torch.float32, copy=True) for w in layer] for layer in rnn.all_weights)
    return Network(tuple(cell.layer(*weights) for weights in copies), rnn.bidirectional, name)


@dataclass(frozen=True)
class Operator:
    """A cell's binding to one of ONNX's operators."""

    name: str
    cell: Gates
    gates: tuple[str, ...]
    """The cell's gates, in ONNX's order."""
    activations: tuple[str, ...]
    resets_first: bool = False

    def to_onnx(self, rows: Tensor) -> Tensor:
        """`rows`, whose first axis stacks the gates in torch's order, in ONNX's."""
        return _reordered(rows, self.cell.gates, self.gates)

    def from_onnx(self, rows: Tensor) -> Tensor:
        return _reordered(rows, self.gates, self.cell.gates)


def _reordered(rows: Tensor, given: Sequence[str], wanted: Sequence[str]) -> Tensor:
    if rows.numel() == 1:  # One scale for all the gates.
        return rows
    by_gate = dict(zip(given, rows.tensor_split(len(given)), strict=True))
    return torch.cat([by_gate[gate] for gate in wanted])


OPERATORS = {
    LSTM: Operator("LSTM", LSTM, ("input", "output", "forget", "cell"), ("Sigmoid", "Tanh", "Tanh")),
    GRU: Operator("GRU", GRU, ("update", "reset", "new"), ("Sigmoid", "Tanh")),
    RNN: Operator("RNN", RNN, ("new",), ("Tanh",)),
    RNN_RELU: Operator("RNN", RNN_RELU, ("new",), ("Relu",)),
}
QUANTISED_LSTM = "DynamicQuantizeLSTM"
"""ONNX Runtime's own operator, which `quantize_dynamic` puts in an LSTM's place."""
RUNTIME_DOMAIN = "com.microsoft"
