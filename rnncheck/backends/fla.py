"""The Triton kernels of fla-core (flash-linear-attention), or with no GPU a model of their arithmetic."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torch import Tensor

from rnncheck.backends import chunked
from rnncheck.backends.emulation import ArithmeticModel, emulation
from rnncheck.backends.protocol import Implementation, Request, Unsupported, with_one_mode
from rnncheck.cells.episodes import Sequences
from rnncheck.cells.inputs import LayerInputs, State
from rnncheck.cells.matrix import GATED_DELTA, GLA, KDA, MAMBA2, MatrixState, Rule
from rnncheck.cells.protocol import Layer
from rnncheck.cells.stack import loop, run_stack
from rnncheck.errors import summary
from rnncheck.formats.flags import has_tf32
from rnncheck.formats.matmul import Product
from rnncheck.formats.modes import EAGER, EXACT, MODES, Arithmetic

FP32_VARIABLE = "TRITON_F32_DEFAULT"
"""What `tl.dot` does with fp32 operands. Triton reads it as it compiles, so it holds for a process."""

_VARIABLES = (FP32_VARIABLE, "FLA_TRIL_PRECISION", "FLA_USE_FAST_OPS", "FLA_DISABLE_BACKEND_DISPATCH")
_TRUNCATING = MODES["tf32"].kernel
_FP32_PRODUCTS = {name: MODES[name].kernel for name in ("tf32", "tf32x3", "ieee")}
_TOO_FINE = "this row needs a GPU: its error comes from the GPU's own exp and sums, which are not emulated"


@dataclass(frozen=True)
class _Operators:
    package: str
    """Below `fla.ops`. Its operators are this name after `chunk_` and after `fused_recurrent_`."""
    recurrent_gate: str = "g"
    """The recurrent operator's keyword for the log decay."""


_OPERATORS = {
    MAMBA2: _Operators("simple_gla"),
    GLA: _Operators("gla", recurrent_gate="gk"),
    GATED_DELTA: _Operators("gated_delta_rule"),
    KDA: _Operators("kda"),
}


def packed(operator: Callable[..., Any], gate: str, layer: Layer, feed: LayerInputs) -> tuple[Tensor, State]:
    """One call of `operator` on all episodes, joined into one row.

    Every argument goes by keyword: their order and their defaults differ from one operator to the next.
    """
    sequences = Sequences.of(feed)
    inputs = {gate if name == "g" else name: x.flatten(0, 1)[None] for name, x in feed.inputs.items()}
    y, finals = operator(
        **{name: values.contiguous() for name, values in inputs.items()},
        scale=1.0,
        initial_state=sequences.initial.contiguous(),
        output_final_state=True,
        cu_seqlens=sequences.bounds,
    )
    return y[0].unflatten(0, (feed.batch, feed.steps)), (finals[sequences.last][None],)


def _checked(request: Request) -> MatrixState:
    if not isinstance(request.recurrence, MatrixState):
        raise Unsupported(f"it runs only {', '.join(rule.name for rule in _OPERATORS)}")
    request.need_execution([EAGER.name], "fla's operators are audited eagerly")
    if request.mode.is_16_bit:
        request.need_hardware(request.mode.library)
    return request.recurrence


def _on_gpu(request: Request, rule: Rule, prefix: str, gate: str) -> Implementation:
    package = _OPERATORS[rule].package
    if os.environ.get("TRITON_INTERPRET", "0") not in ("", "0"):
        raise Unsupported("TRITON_INTERPRET is set, so the kernels would not run on the GPU")
    try:
        operator = getattr(import_module(f"fla.ops.{package}"), prefix + package)
    except (ImportError, AttributeError) as error:
        raise Unsupported(f"needs fla-core: pip install 'rnncheck[fla]' ({summary(error)})") from error
    return Implementation(
        partial(run_stack, partial(packed, operator, gate)),
        dtype=request.dtype,
        notes=tuple(f"{name} is {os.environ[name]}" for name in _VARIABLES if name in os.environ),
        third_party=True,
        slow_start=True,
        same_as=(operator, request.dtype),
    )


def _fp32_product(request: Request) -> Arithmetic:
    if request.on_gpu and not has_tf32(request.device):
        return EXACT
    setting = os.environ.get(FP32_VARIABLE) or "tf32"
    if setting not in _FP32_PRODUCTS:
        raise Unsupported(f"{FP32_VARIABLE} is {setting!r}, and not one of {', '.join(_FP32_PRODUCTS)}")
    return _FP32_PRODUCTS[setting]


def _chunk_arithmetic(recurrence: MatrixState, request: Request) -> dict[str, Arithmetic]:
    """As fla-core 0.6.2's forward kernels take each product."""
    of_fp32, rule = _fp32_product(request), recurrence.rule
    usual = request.mode.library if request.mode.is_16_bit else of_fp32
    arithmetic = dict.fromkeys(chunked.product_names(recurrence), usual)
    if rule.decays_by_key:  # The decayed operands stay fp32 whatever the inputs are.
        arithmetic |= {chunked.SCORES: of_fp32, chunked.NEAR_SCORES: EXACT}
    if rule.delta and not rule.decays_by_key and not request.mode.is_16_bit:
        arithmetic[chunked.SOLVED_VALUES] = EXACT
    return arithmetic


def _refused_backward(request: Request, rule: Rule) -> str | None:
    """fla raises where it knows that Triton compiles one of its backward kernels wrongly."""
    utils: Any = import_module("fla.utils")
    is_affected = utils.IS_NVIDIA_HOPPER and not utils.TRITON_ABOVE_3_7_1 and find_spec("tilelang") is None
    if rule == MAMBA2 and is_affected:
        return "fla refuses this backward pass on Hopper GPUs under a Triton older than 3.7.1"
    return None


def _emulated_chunks(request: Request, arithmetic: Mapping[str, Arithmetic]) -> Implementation:
    if not request.mode.is_16_bit and arithmetic[chunked.READ] != _TRUNCATING:
        raise Unsupported(_TOO_FINE)
    model = ArithmeticModel.of({name: Product.all_in(each) for name, each in arithmetic.items()})
    return Implementation(
        emulation(model, chunked.chunked),
        dtype=request.dtype,
        emulated=True,
        no_gradients="fla's backward kernels are not emulated",
        same_as=(model, chunked.chunked, request.dtype),
    )


def chunk(request: Request) -> Implementation:
    recurrence = _checked(request)
    arithmetic = _chunk_arithmetic(recurrence, request)
    if request.on_gpu:
        found = _on_gpu(request, recurrence.rule, "chunk_", "g")
        found = replace(found, no_gradients=_refused_backward(request, recurrence.rule))
    else:
        found = _emulated_chunks(request, arithmetic)
    notes, ran = found.notes, arithmetic[chunked.READ]
    if ran != request.mode.kernel:
        notes += (f"its products follow {FP32_VARIABLE} and no flag of torch's, so {ran.label} ran",)
    found = replace(found, arithmetic=arithmetic, notes=notes, form=chunked.chunked, chunk=chunked.CHUNK)
    found = replace(found, exact_products=f"set {FP32_VARIABLE}=tf32x3 before Python starts")
    return with_one_mode(found, request)


def recurrent(request: Request) -> Implementation:
    rule = _checked(request).rule
    if request.on_gpu:
        found = _on_gpu(request, rule, "fused_recurrent_", _OPERATORS[rule].recurrent_gate)
        missing = "fla's recurrent delta rules have no backward pass" if rule.delta else None
    elif request.mode.is_16_bit or request.state_dtype not in (None, "fp32"):
        found = Implementation(partial(run_stack, loop), dtype=request.dtype, emulated=True)
        missing = "fla's backward kernels are not emulated"
    else:
        raise Unsupported(_TOO_FINE)
    return with_one_mode(replace(found, no_gradients=missing), request)
