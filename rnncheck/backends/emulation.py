"""Models of a backend's arithmetic, which stand in for a GPU and let `explain` switch roundings off."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear

from rnncheck.backends.protocol import UPPER_BOUND, Implementation, Request, Unsupported
from rnncheck.cells.gated import torch_operator
from rnncheck.cells.inputs import LayerInputs, State, Tensors, cast
from rnncheck.cells.protocol import Bilinear, Layer, Products, Recurrence, TorchForm
from rnncheck.cells.stack import Rollout, loop, run_stack, unroll
from rnncheck.formats.matmul import Product, RoundedLinear, rounded_product
from rnncheck.formats.modes import EAGER, Arithmetic, Quantiser
from rnncheck.formats.rounding import Integers, StoredInt8, lost_to_saturation, quantise_data, quantise_weight


@dataclass(frozen=True)
class ArithmeticModel:
    """The roundings of a row: in each product, and between the products."""

    named_products: tuple[tuple[str, Product], ...]
    storage: torch.dtype = torch.float32
    """The dtype of the biases, of the products' results and of the state."""
    pointwise: torch.dtype = torch.float32
    """The dtype in which each operation of the cell is rounded."""
    wide_state: bool = False
    """Whether the state stays fp32 all the same, and promotes what it meets, as under autocast."""

    @classmethod
    def of(cls, products: Mapping[str, Product], storage: torch.dtype = torch.float32) -> "ArithmeticModel":
        return cls(tuple(products.items()), storage)

    @property
    def products(self) -> dict[str, Product]:
        return dict(self.named_products)

    def with_products(self, change: Callable[[Product], Product], *names: str) -> "ArithmeticModel":
        """With `change` applied to the products that are named, or to all of them."""
        changed = ((n, change(p) if n in names or not names else p) for n, p in self.named_products)
        return replace(self, named_products=tuple(changed))

    def stored(self, value: Tensor, dtype: torch.dtype) -> Tensor:
        """`value` after it has been kept in `storage`, as `dtype`."""
        return value if self.storage == torch.float32 else cast(cast(value, self.storage), dtype)


class RoundedProducts(Products):
    """Products in a model's arithmetic. A weight is rounded once for all the steps."""

    def __init__(self, model: ArithmeticModel) -> None:
        self.model, self.products = model, model.products
        self.linears: dict[str, RoundedLinear] = {}

    def linear(self, name: str, data: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if name not in self.linears or self.linears[name].weight is not weight:
            self.linears[name] = RoundedLinear(weight, self.products[name])
        bias = None if bias is None else self.model.stored(bias, torch.float32)
        return self.model.stored(self.linears[name](cast(data, torch.float32), bias), self.model.pointwise)

    def apply(self, name: str, function: Bilinear, data: Tensor, weight: Tensor) -> Tensor:
        operands = cast(data, torch.float32), cast(weight, torch.float32)
        return self.model.stored(
            rounded_product(function, *operands, self.products[name]), self.model.pointwise
        )


def _narrow_loop(
    model: ArithmeticModel, layer: Layer, feed: LayerInputs, products: Products
) -> tuple[Tensor, State]:
    """`loop`, with the state kept in 16 bits between the steps."""
    recurrence = layer.recurrence
    operands = set(recurrence.product_weights.values())
    params = {n: p if n in operands else model.stored(p, model.pointwise) for n, p in layer.params.items()}

    def stored(state: State, dtype: torch.dtype) -> State:
        parts = zip(recurrence.state, state, strict=True)
        return tuple(values if part.keep_fp32 else model.stored(values, dtype) for part, values in parts)

    def step(now: Tensors, state: State) -> tuple[Tensor, State]:
        y, state = recurrence.step(params, now, stored(state, model.pointwise), products)
        kept = stored(state, torch.float32)
        return kept[0] if y is state[0] else y, kept

    inputs = dict(feed.inputs)
    if not recurrence.input_products:  # No product rounds them before the step computes with them.
        inputs |= {
            p.name: model.stored(inputs[p.name], model.pointwise)
            for p in recurrence.inputs
            if not p.keep_fp32
        }
    y, final = unroll(step, recurrence.prepare(params, inputs, products), feed, look_ahead=True)
    return cast(y, model.storage), final


def is_built_in(recurrence: Recurrence) -> bool:
    """Whether the step is known to keep no tensor between calls, and never to wait for the GPU."""
    return recurrence.is_linear or torch_operator(recurrence) is not None


def quick_loop(layer: Layer, feed: LayerInputs, products: Products) -> tuple[Tensor, State]:
    """`loop`, for rows that are not timed. Inference mode takes a third off the time of a small step."""
    # A user's cell may keep tensors between calls, and those from inference mode have no gradients.
    if torch.is_grad_enabled() or not is_built_in(layer.recurrence):
        return loop(layer, feed, products, look_ahead=True)
    with torch.inference_mode():
        y, final = loop(layer, feed, products, look_ahead=True)
    return y.clone(), tuple(part.clone() for part in final)


def emulation(model: ArithmeticModel, form: TorchForm = loop) -> Rollout:
    """The rollout that computes `form` in the arithmetic of `model`."""
    if form is loop:
        is_narrow = model.storage != torch.float32 and not model.wide_state
        form = partial(_narrow_loop, model) if is_narrow else quick_loop
    return partial(run_stack, lambda layer, feed: form(layer, feed, RoundedProducts(model)))


def predicted(
    request: Request,
    model: ArithmeticModel,
    arithmetic: Mapping[str, Arithmetic],
    notes: tuple[str, ...] = (),
    form: TorchForm = loop,
) -> Implementation:
    """The implementation of a row that needs a GPU where there is none."""
    request.need_execution([EAGER.name], "this row needs a GPU, and only eager execution is emulated")
    if operation := request.recurrence.unseen_product:
        raise Unsupported(
            f"this row needs a GPU: the step takes a product in {operation}, which is not emulated"
        )
    if request.mode.allows_tf32 or request.projection.allows_tf32:
        notes += (UPPER_BOUND,)
    rollout = emulation(model, form)
    return Implementation(rollout, arithmetic, notes=notes, emulated=True, form=form, same_as=(model, form))


@dataclass
class QuantisedProducts(Products):
    """One layer's int8 products. Sums are in fp32, where a runtime's are exact."""

    quantiser: Quantiser
    stored: StoredInt8
    weights: bool
    data: tuple[str, ...]
    """The products whose data is quantised."""
    spans: Tensors = field(default_factory=dict)
    """By product, values that its data's scale must reach too."""
    _packed: dict[str, tuple[Integers, Tensor]] = field(default_factory=dict, init=False)

    def linear(self, name: str, data: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if name not in self._packed:
            integers = quantise_weight(weight, self.quantiser, self.stored)
            self._packed[name] = integers, integers.real().to(weight) if self.weights else weight
        integers, weight = self._packed[name]
        if name not in self.data and not self.quantiser.saturates:
            return linear(data, weight, bias)
        levels = quantise_data(data, self.quantiser, self.spans.get(name))
        result = linear(levels.real().view(data.shape) if name in self.data else data, weight, bias)
        if self.quantiser.saturates:
            return result + lost_to_saturation(levels, integers).view(result.shape)
        return result
