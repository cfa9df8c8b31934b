"""The Triton kernels of fla-core (flash-linear-attention), or with no GPU a model of their arithmetic."""

import os
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torch import Tensor

from rnncheck.backends.emulation import ArithmeticModel, emulation
from rnncheck.backends.operators import Operator, keywords_for
from rnncheck.backends.protocol import Implementation, Request, Unsupported, with_one_mode
from rnncheck.cells.inputs import LayerInputs, State
from rnncheck.cells.linear import READ, FlaOperators
from rnncheck.cells.protocol import Layer, ParallelForm
from rnncheck.cells.stack import Rollout, loop, run_stack
from rnncheck.errors import summary
from rnncheck.formats.flags import has_tf32
from rnncheck.formats.matmul import Product
from rnncheck.formats.modes import EAGER, EXACT, MODES, Arithmetic

FP32_VARIABLE = "TRITON_F32_DEFAULT"
"""What `tl.dot` does with fp32 operands. Triton reads it as it compiles, so it holds for a process."""

_VARIABLES = (FP32_VARIABLE, "FLA_TRIL_PRECISION", "FLA_USE_FAST_OPS", "FLA_DISABLE_BACKEND_DISPATCH")
_TRUNCATING = MODES["tf32"].kernel
_FP32_PRODUCTS = {name: MODES[name].kernel for name in ("tf32", "tf32x3", "ieee")}
_HOW_CALLED = "always called with cu_seqlens, and tuned on short timings unless Triton had the results"
_TOO_FINE = "this row needs a GPU: its error comes from the GPU's own exp and sums, which are not emulated"


def _form(operator: Operator, layer: Layer, feed: LayerInputs) -> tuple[Tensor, State]:
    return operator.run(replace(feed, inputs=layer.recurrence.prepare(layer.params, feed.inputs)))


def _operators(request: Request) -> FlaOperators:
    if (operators := request.recurrence.binding(FlaOperators)) is None:
        raise Unsupported(f"fla has no kernel for {request.recurrence.name}")
    request.need_execution([EAGER.name], "fla's operators are audited eagerly")
    if request.mode.is_16_bit:
        request.need_hardware(request.mode.library)
    return operators


def _on_gpu(request: Request, package: str, prefix: str) -> Implementation:
    if os.environ.get("TRITON_INTERPRET", "0") not in ("", "0"):
        raise Unsupported("TRITON_INTERPRET is set, so the kernels would not run on the GPU")
    try:
        function = getattr(import_module(f"fla.ops.{package}"), prefix + package)
    except (ImportError, AttributeError) as error:
        raise Unsupported(f"needs fla-core: pip install fla-core ({summary(error)})") from error
    operator = Operator(
        function, keywords_for(function, prefix + package, request.recurrence), always_packs=True
    )
    return Implementation(
        partial(run_stack, partial(_form, operator)),
        dtype=request.dtype,
        notes=(_HOW_CALLED, *(f"{name} is {os.environ[name]}" for name in _VARIABLES if name in os.environ)),
        third_party=True,
        compiles_kernels=True,
        slow_start=True,
        same_as=(function, request.dtype),
    )


def _fp32_product(request: Request) -> Arithmetic:
    if request.on_gpu and not has_tf32(request.device):
        return EXACT
    setting = os.environ.get(FP32_VARIABLE) or "tf32"
    if setting not in _FP32_PRODUCTS:
        raise Unsupported(f"{FP32_VARIABLE} is {setting!r}, and not one of {', '.join(_FP32_PRODUCTS)}")
    return _FP32_PRODUCTS[setting]


def _chunk_arithmetic(request: Request, operators: FlaOperators, form: ParallelForm) -> dict[str, Arithmetic]:
    """The arithmetic in which fla-core 0.6.2's forward kernels take each product."""
    of_fp32, is_16_bit = _fp32_product(request), request.mode.is_16_bit
    exact = operators.exact_products + (() if is_16_bit else operators.exact_for_fp32)
    usual = dict.fromkeys(form.products, request.mode.library if is_16_bit else of_fp32)
    return usual | dict.fromkeys(operators.fp32_products, of_fp32) | dict.fromkeys(exact, EXACT)


def _refused_backward(operators: FlaOperators) -> str | None:
    """Why fla raises in backward, where it knows that Triton compiles one of its kernels wrongly."""
    utils: Any = import_module("fla.utils")
    is_affected = utils.IS_NVIDIA_HOPPER and not utils.TRITON_ABOVE_3_7_1 and find_spec("tilelang") is None
    if is_affected and not operators.hopper_backward:
        return "fla refuses this backward pass on Hopper GPUs under a Triton older than 3.7.1"
    return None


def chunk(request: Request) -> Implementation:
    operators = _operators(request)
    form = request.recurrence.forms()["chunk"]
    arithmetic = _chunk_arithmetic(request, operators, form)
    if request.on_gpu:
        found = _on_gpu(request, operators.package, "chunk_")
        found = replace(found, no_gradients=_refused_backward(operators))
    elif not operators.is_emulated:
        raise Unsupported(
            f"this row needs a GPU: fla's chunks for {request.recurrence.name} are not emulated"
        )
    elif request.mode.is_16_bit or arithmetic[READ] == _TRUNCATING:
        model = ArithmeticModel.of({name: Product.all_in(each) for name, each in arithmetic.items()})
        found = replace(_emulated(request, emulation(model, form)), same_as=(model, form, request.dtype))
    else:
        raise Unsupported(_TOO_FINE)
    notes, ran = found.notes, arithmetic[READ]
    if ran != request.mode.kernel:
        notes += (f"its products follow {FP32_VARIABLE} and no flag of torch's, so {ran.label} ran",)
    found = replace(found, arithmetic=arithmetic, notes=notes, form=form, chunk=form.chunk)
    found = replace(found, exact_products=f"set {FP32_VARIABLE}=tf32x3 before Python starts")
    return with_one_mode(found, request)


def recurrent(request: Request) -> Implementation:
    operators = _operators(request)
    if request.on_gpu:
        found = _on_gpu(request, operators.package, "fused_recurrent_")
        if not operators.recurrent_backward:
            found = replace(found, no_gradients="fla's recurrent delta rules have no backward pass")
    elif request.mode.is_16_bit or request.state_dtype not in (None, "fp32"):
        found = _emulated(request, partial(run_stack, loop))
    else:
        raise Unsupported(_TOO_FINE)
    return with_one_mode(found, request)


def _emulated(request: Request, rollout: Rollout) -> Implementation:
    missing = "fla's backward kernels are not emulated"
    return Implementation(rollout, dtype=request.dtype, emulated=True, no_gradients=missing)
