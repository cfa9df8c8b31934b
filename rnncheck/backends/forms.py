"""The backends that run a cell in plain torch: the step loop, and the cell's own parallel forms."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from rnncheck.backends.emulation import ArithmeticModel, predicted
from rnncheck.backends.protocol import Implementation, Request, Unsupported, substitution, with_one_mode
from rnncheck.backends.reference import untimed_loop
from rnncheck.backends.runner import compiled
from rnncheck.cells.inputs import LayerInputs, State, Tensors
from rnncheck.cells.protocol import PLAIN, Bilinear, Layer, Products, TorchForm
from rnncheck.cells.stack import checkpointed_loop, loop, run_stack, unroll
from rnncheck.formats.flags import pinned_cublas
from rnncheck.formats.matmul import Product
from rnncheck.formats.modes import EAGER, EXACT, TF32, UNCOMPILED, Execution


class _PinnedLinear(torch.autograd.Function):
    """A linear layer with a TF32 setting of its own, in backward too."""

    @staticmethod
    def forward(ctx: Any, tf32: bool, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.tf32, ctx.has_bias = tf32, bias is not None
        with pinned_cublas(tf32=tf32):
            return linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        rows = grad.flatten(0, -2)
        with pinned_cublas(tf32=ctx.tf32):
            return None, grad @ weight, rows.T @ x.flatten(0, -2), rows.sum(0) if ctx.has_bias else None


class _Projection(Products):
    """Gives the products in `names` a TF32 setting of their own."""

    def __init__(self, names: tuple[str, ...], tf32: bool) -> None:
        self.names, self.tf32 = names, tf32

    def linear(self, name: str, data: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if name in self.names:
            return _PinnedLinear.apply(self.tf32, data, weight, bias)
        return linear(data, weight, bias)


def _input_products(request: Request, name: str) -> Products:
    mode, projection, names = request.mode, request.projection, request.recurrence.input_products
    if not names or projection.library == mode.library:
        return PLAIN
    if mode.is_16_bit or projection.is_16_bit:
        raise Unsupported(f"{name} runs in one dtype, so it cannot mix {projection.name} with {mode.name}")
    request.need_execution([EAGER.name], "--projection switches torch's flags, which only eager code obeys")
    return _Projection(names, projection.allows_tf32)


def stepwise(request: Request, name: str, form: TorchForm) -> Implementation:
    """The implementation of `form`, which calls the cell's step. With no GPU, its TF32 is emulated."""
    mode, recurrence = request.mode, request.recurrence
    products = _input_products(request, name)
    arithmetic = request.arithmetic(request.projection.library, mode.library)
    request.need_hardware(mode.library, *arithmetic.values())
    uses_tf32 = any(each.format == TF32 for each in arithmetic.values())
    if not request.on_gpu and (uses_tf32 or (mode.allows_tf32 and recurrence.unseen_product)):
        # One row at a time is a matrix-vector product, for which cuBLAS takes no tensor core.
        by_vector = request.batch == 1 and bool(recurrence.linear_weights)
        taken = request.arithmetic(request.projection.library, EXACT if by_vector else mode.library)
        model = ArithmeticModel.of({product: Product.all_in(each) for product, each in taken.items()})
        found = predicted(request, model, arithmetic, substitution(mode))
    else:
        found = Implementation(
            partial(run_stack, lambda layer, feed: form(layer, feed, products)),
            arithmetic,
            request.dtype,
            mode.allows_tf32,
            substitution(mode),
            same_as=(name, mode.library, *arithmetic.values()),
        )
    separable = request.execution is EAGER and not mode.is_16_bit
    found = replace(found, stepwise=not request.execution.compiled, own_projection=separable)
    return found if recurrence.input_products else with_one_mode(found, request)


def _step(layer: Layer, now: Tensors, state: State) -> tuple[Tensor, State]:
    return layer.recurrence.step(layer.params, now, state)


def _compiled_loop(
    execution: Execution, layer: Layer, feed: LayerInputs, products: Products
) -> tuple[Tensor, State]:
    """Only the step is compiled: the whole loop would be unrolled T times."""
    compiled_step = compiled(execution, _step)

    def step(now: Tensors, state: State) -> tuple[Tensor, State]:
        # A slice's strides depend on T, and every new T would compile again.
        return compiled_step(layer, {name: values.contiguous() for name, values in now.items()}, state)

    return unroll(step, layer.recurrence.prepare(layer.params, feed.inputs, products), feed)


def step_loop(request: Request) -> Implementation:
    execution = request.execution
    if execution is not EAGER:
        return stepwise(request, "loop", partial(_compiled_loop, execution) if execution.compiled else loop)
    form = checkpointed_loop if request.recurrence.has_matrix_state else loop
    return stepwise(request, "loop", form if request.timed else partial(untimed_loop, form))


@dataclass(frozen=True)
class _InDtype(Products):
    """A form's own products, with their operands in one dtype."""

    dtype: torch.dtype

    def apply(self, name: str, function: Bilinear, data: Tensor, weight: Tensor) -> Tensor:
        return function(data.to(self.dtype), weight.to(self.dtype))


def parallel_form(name: str, request: Request) -> Implementation:
    """The implementation of the cell's form of this name."""
    mode, recurrence = request.mode, request.recurrence
    if (form := recurrence.forms().get(name)) is None:
        raise Unsupported(f"{recurrence.name} has no {name} form")
    request.need_execution(UNCOMPILED, "parallel forms are audited eagerly")
    request.need_hardware(mode.library)
    arithmetic = dict.fromkeys(recurrence.input_products + form.products, mode.library)
    if arithmetic and mode.allows_tf32 and not request.on_gpu:
        model = ArithmeticModel.of(dict.fromkeys(arithmetic, Product.all_in(mode.library)))
        found = predicted(request, model, arithmetic, form=form)
    else:
        rollout = partial(run_stack, partial(form, products=_InDtype(request.dtype)))
        found = Implementation(
            rollout, arithmetic, request.dtype, mode.allows_tf32, substitution(mode), form=form
        )
    return with_one_mode(replace(found, chunk=form.chunk, same_as=("parallel", name, mode.library)), request)


chunk, log_scan = partial(parallel_form, "chunk"), partial(parallel_form, "log-scan")
