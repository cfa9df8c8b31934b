"""Running someone else's step with its products handed to us, or with its casts kept at float64."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from rnncheck.cells.gated import CELLS, Gates
from rnncheck.cells.inputs import LayerInputs, cast, from_torch, to_torch
from rnncheck.cells.network import Network
from rnncheck.cells.protocol import PLAIN, Bilinear, Products
from rnncheck.cells.stack import loop, run_stack

# Each rewrite takes a `Products` and then the torch function's own arguments, under torch's names for them.
# A product is passed on under its function's name. It returns NotImplemented for a call that it cannot take.


def _linear(products: Products, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return products.linear("linear", input, weight, bias)


def _of_two(function: Any, products: Products, *arguments: Any, **options: Any) -> Any:
    if len(arguments) < 2:
        return NotImplemented
    left, right, *rest = arguments
    return products.apply("matmul", lambda a, b: function(a, b, *rest, **options), left, right)


def _added(products: Products, *arguments: Tensor, beta: float = 1, alpha: float = 1, **options: Any) -> Any:
    if len(arguments) != 3 or options:
        return NotImplemented
    product = alpha * products.apply("matmul", torch.matmul, *arguments[1:])
    return product + beta * arguments[0] if beta else product


def _einsum(products: Products, equation: Any, *operands: Any) -> Any:
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    if not isinstance(equation, str) or len(operands) != 2:
        return NotImplemented
    given, arrow, kept = equation.replace(" ", "").replace("...", "").partition("->")
    left, right = given.split(",")
    if not (set(left) & set(right)) - set(kept if arrow else ""):
        return NotImplemented  # Nothing is summed, so it is an elementwise product.
    return products.apply("einsum", partial(torch.einsum, equation), *operands)


def _convolution(
    function: Any,
    products: Products,
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    *rest: Any,
    **options: Any,
) -> Tensor:
    result = products.apply("conv", lambda a, b: function(a, b, None, *rest, **options), input, weight)
    return result if bias is None else result + bias.view(-1, *[1] * (weight.ndim - 2))


def _torch_cell(cell: Gates, products: Products, x: Tensor, state: Any, *weights: Tensor | None) -> Any:
    layer = cell.layer(*(weight for weight in weights if weight is not None))
    now = layer.recurrence.prepare(layer.params, {"x": x}, products)
    return to_torch(layer.recurrence.step(layer.params, now, from_torch(state), products)[1])


def _torch_rnn(cell: Gates, products: Products, x: Tensor, state: Any, weights: Any, *options: Any) -> Any:
    if not isinstance(options[0], bool):  # A packed sequence.
        return NotImplemented
    _, depth, dropout, training, bidirectional, batch_first = options
    each = len(weights) // depth // (2 if bidirectional else 1)
    layers = tuple(cell.layer(*weights[start : start + each]) for start in range(0, len(weights), each))
    feed = LayerInputs({"x": x if batch_first else x.transpose(0, 1)}, from_torch(state))
    form = partial(loop, products=products)
    y, final = run_stack(form, Network(layers, bidirectional), feed, dropout if training else 0.0)
    return y if batch_first else y.transpose(0, 1), *final


_OF_TWO = (
    *(getattr(home, name) for home in (torch, Tensor) for name in ("matmul", "mm", "bmm", "inner")),
    *(Tensor.__matmul__, Tensor.__rmatmul__, torch.linalg.matmul, torch.tensordot),
)
_CONVOLUTIONS = [getattr(functional, f"conv{kind}{n}d") for kind in ("", "_transpose") for n in (1, 2, 3)]
_REWRITES: dict[Any, Callable[..., Any]] = {
    functional.linear: _linear,
    torch.einsum: _einsum,
    **{function: partial(_of_two, function) for function in _OF_TWO},
    **dict.fromkeys([torch.addmm, torch.baddbmm, Tensor.addmm, Tensor.baddbmm], _added),
    **{function: partial(_convolution, function) for function in _CONVOLUTIONS},
    **{getattr(torch, f"{c.torch_mode.lower()}_cell"): partial(_torch_cell, c) for c in CELLS.values()},
    **{getattr(torch, c.torch_mode.lower()): partial(_torch_rnn, c) for c in CELLS.values()},
}


class Intercepted(TorchFunctionMode):
    """A mode that hands every product in its block to `products`."""

    def __init__(self, products: Products) -> None:
        super().__init__()
        self.products = products

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = _REWRITES[func](self.products, *args, **kwargs) if func in _REWRITES else NotImplemented
        return func(*args, **kwargs) if result is NotImplemented else result


class Renamed(Products):
    """The products of one step, under the names that a trial found for them: `CustomCell.sites`."""

    def __init__(self, products: Products, sites: tuple[tuple[str, bool], ...]) -> None:
        self.products, self.sites = products, iter(sites)

    def _next_site(self) -> tuple[str, bool]:
        if (site := next(self.sites, None)) is None:
            raise NotImplementedError("the step takes more products on some inputs than on its example")
        return site

    def _products_for(self, data: Tensor) -> Products:
        """The products for `data`: torch's own where the step itself turns autocast on, except in float64."""
        autocasts = torch.is_autocast_enabled(data.device.type) and data.dtype != torch.float64
        return PLAIN if autocasts else self.products

    def linear(self, name: str, data: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._products_for(data).linear(self._next_site()[0], data, weight, bias)

    def apply(self, name: str, function: Bilinear, data: Tensor, weight: Tensor) -> Tensor:
        name, weight_first = self._next_site()
        if weight_first:
            return self._products_for(data).apply(name, lambda a, b: function(b, a), weight, data)
        return self._products_for(data).apply(name, function, data, weight)


_CASTS = {
    Tensor.float: torch.float32,
    Tensor.half: torch.float16,
    Tensor.bfloat16: torch.bfloat16,
    Tensor.cfloat: torch.complex64,  # type: ignore[attr-defined]
}
_WIDER_32 = {torch.float32: torch.float64, torch.complex64: torch.complex128}
_WIDER = _WIDER_32 | {torch.float16: torch.float64, torch.bfloat16: torch.float64}


class _KeptWide(TorchFunctionMode):
    def __init__(self, wider: dict[torch.dtype, torch.dtype]) -> None:
        super().__init__()
        self.wider = wider

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _CASTS.get(func) in self.wider:
            return args[0].to(self.wider[_CASTS[func]])
        if func is functional.rms_norm and kwargs.get("eps") is None:
            # Its default follows the dtype, and float64's would make it another function.
            kwargs = kwargs | {"eps": torch.finfo(torch.float32).eps}
        names_a_dtype = "dtype" in kwargs or any(isinstance(argument, torch.dtype) for argument in args)
        if names_a_dtype and func is not Tensor.view:  # A view reads the bits, which no other dtype has.
            args, kwargs = tree_map_only(torch.dtype, lambda d: self.wider.get(d, d), (args, kwargs))
        return func(*args, **kwargs)


@contextmanager
def kept_wide(*, from_16_bits: bool = True) -> Iterator[None]:
    """A block in which casts and new tensors get float64, in place of fp32 and of 16 bits."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with _KeptWide(_WIDER if from_16_bits else _WIDER_32):
            yield
    finally:
        torch.set_default_dtype(before)


@contextmanager
def undisturbed() -> Iterator[None]:
    """A block for trying someone's code, out of reach of the caller's modes and random generators."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with (
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
        ):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def in_fp32(tensor: Tensor) -> Tensor:
    """An fp32 copy on the CPU. Integers and flags keep their dtype."""
    return cast(tensor.detach().to("cpu", copy=True), torch.float32)
