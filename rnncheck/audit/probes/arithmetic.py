"""What arithmetic really ran in a row, found by experiment, and how that differs from what was asked."""

import os
import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from unittest import mock

import torch

from rnncheck.audit.blackbox import BlackBox, relative_error
from rnncheck.audit.checks.calls import CheckInputs
from rnncheck.audit.probes.crafted import CraftedWeightProbe, observe_quantised, unknown
from rnncheck.audit.probes.one_step import OneStep
from rnncheck.audit.probes.prerounding import PreRoundingProbe, observe_weight
from rnncheck.backends.emulation import ArithmeticModel, emulation
from rnncheck.backends.protocol import Implementation, Request
from rnncheck.backends.reference import reference, run_plainly
from rnncheck.backends.runner import Cotangent
from rnncheck.cells.gated import Gates, plain_cell
from rnncheck.cells.inputs import LayerInputs
from rnncheck.cells.network import Network
from rnncheck.formats.codecs import codec_of
from rnncheck.formats.matmul import Product
from rnncheck.formats.modes import BF16, EXACT, FP16, FP32, INT8, TF32, Arithmetic
from rnncheck.schema.figures import ProductReading
from rnncheck.schema.labels import product_title

_STATE_HIDES_IT = unknown("the stored state is rounded before this product gets it")
_PREROUNDING_STEPS = 2
_UNEXPLAINED = 30
"""Times the error that the weights' rounding accounts for."""


def as_arithmetic(rounding: str | None, bits: int | None, asked: Arithmetic) -> Arithmetic | None:
    """What emulation should do for a reading. None if it cannot."""
    if (rounding, bits) == asked.seen_as and rounding != "exact":
        return asked
    if rounding == "exact" and bits is not None:
        return asked if asked.products > 1 and bits < FP32.bits else EXACT
    if bits is None or rounding not in ("nearest", "truncate"):
        return None
    format = {TF32.bits: TF32, BF16.bits: BF16}.get(bits) or replace(TF32, name=f"{bits}-bit", bits=bits)
    return Arithmetic(format, "truncate" if rounding == "truncate" else "nearest")


def _prerounding_readings(box: BlackBox, check_inputs: CheckInputs) -> dict[str, ProductReading]:
    network, arithmetic = check_inputs.network.first_layer(), box.implementation.arithmetic

    def probe(steps: int) -> PreRoundingProbe:
        state = tuple(part[:1] for part in check_inputs.state())
        return PreRoundingProbe(box, network, box.like_the_rollout(check_inputs.inputs(steps), state))

    short = probe(min(_PREROUNDING_STEPS, box.steps))
    of_inputs = probe(box.whole_steps) if network.recurrence.input_products else short
    seen = {
        n: observe_weight(of_inputs if n in network.recurrence.input_products else short, n)
        for n in arithmetic
    }
    exact = [name for name, observed in seen.items() if observed.rounding == "exact"]
    if exact and not _accounts_for_the_error(box, network, short.feed, seen):
        reason = "its weight keeps every bit, but the row's error says that something else is rounded"
        seen |= dict.fromkeys(exact, unknown(reason))
    return seen


def _accounts_for_the_error(
    box: BlackBox, network: Network, feed: LayerInputs, seen: Mapping[str, ProductReading]
) -> bool:
    """The pre-rounding probe sees weights alone, and a product might round only its other operand."""
    implementation, device = box.implementation, box.request.device
    if not implementation.third_party:
        return True
    products = {
        name: Product.all_in(as_arithmetic(seen[name].rounding, seen[name].bits, asked) or asked)
        for name, asked in implementation.arithmetic.items()
    }
    rollout = emulation(ArithmeticModel.of(products), implementation.form)
    expected = reference(network, feed, device).y
    emulated_error = relative_error(run_plainly(rollout, network, feed, device).y, expected)
    return relative_error(box.run(network, feed).y, expected) <= _UNEXPLAINED * emulated_error


def _quantised_readings(box: BlackBox, network: Network) -> dict[str, ProductReading]:
    """These come first, since the other probes would take integers for a short mantissa."""
    could_be = box.request.mode.is_quantised or box.implementation.is_function
    cell = network.recurrence.binding(Gates)
    if not could_be or cell is None or "projection" in network.recurrence.sizes:
        return {}
    seen = {name: observe_quantised(box, network, name) for name in box.implementation.arithmetic}
    return {name: observed for name, observed in seen.items() if observed}


def observe(box: BlackBox, check_inputs: CheckInputs) -> dict[str, ProductReading]:
    """How each of the row's products rounds."""
    network, names, state_dtype = check_inputs.network, box.implementation.arithmetic, box.request.state_dtype
    known = _quantised_readings(box, network)
    if state_dtype and codec_of(state_dtype).is_narrow:
        known = {name: _STATE_HIDES_IT for name in names if name in network.recurrence.step_products} | known
    if cell := plain_cell(network.recurrence):
        return {
            name: known.get(name) or CraftedWeightProbe(box, cell, network, name).observe() for name in names
        }
    if known and known.keys() == names.keys():
        return known
    return _prerounding_readings(box, check_inputs) | known


def _telling_length(box: BlackBox, check_inputs: CheckInputs, seen: Mapping[str, ProductReading]) -> int:
    """Short calls are far quicker, and will do if their input products round as the rollout's do."""
    network = check_inputs.network
    if box.whole_steps == box.short_steps or not network.recurrence.input_products:
        return box.short_steps
    short = observe(replace(box, resets=None, steps=box.short_steps), check_inputs)
    agree = all(short[name] == seen[name] for name in network.recurrence.input_products if name in seen)
    return box.short_steps if agree else box.whole_steps


def single_steps(
    box: BlackBox, check_inputs: CheckInputs, seen: Mapping[str, ProductReading]
) -> tuple[float, dict[str, ProductReading]]:
    """The error of single steps, and each product's shrink."""
    implementation = box.implementation
    shape = (implementation.form, tuple(implementation.arithmetic), min(implementation.chunk or 1, box.steps))
    steps = check_inputs.keep(shape, lambda: OneStep(check_inputs, *shape))
    return steps.measure(box, _telling_length(box, check_inputs, seen))


def readings(
    seen: Mapping[str, ProductReading], shrinks: Mapping[str, ProductReading]
) -> dict[str, ProductReading]:
    joined = {}
    for name, observed in seen.items():
        shrink = shrinks.get(name, ProductReading())
        reason = "; ".join(filter(None, [shrink.reason, observed.reason])) or None
        joined[name] = shrink.model_copy(
            update={"rounding": observed.rounding, "bits": observed.bits, "reason": reason}
        )
    return joined


_VERBS = {
    "truncate": "truncates",
    "stochastic": "rounds at random",
    "quantised": "quantises",
    "nearest": "rounds",
}


def mismatch(
    products: Mapping[str, ProductReading],
    output_dtype: str | None,
    implementation: Implementation,
    request: Request,
) -> str | None:
    """How the observed arithmetic differs from what the row was set to."""
    faults, mode = [], request.mode
    for name, reading in products.items():
        asked = implementation.arithmetic[name]
        allowed: set[tuple[str, int | None]] = {asked.seen_as}
        if implementation.third_party:
            # Other people's tf32 may be a kernel's or a library's, and their int8 may have any range.
            allowed |= {a.seen_as for a in (mode.kernel, mode.library) if a.format == asked.format}
            allowed |= {(asked.rounding, reading.bits)} if asked.format == INT8 else set()
        exact = reading.rounding == "exact"
        observed = reading.rounding, FP32.bits if exact else reading.bits
        if reading.rounding in (None, "unknown") or observed in allowed:
            continue
        does = "keeps fp32 operands" if exact else f"{_VERBS[str(reading.rounding)]} to {reading.bits} bits"
        faults.append(f"the {product_title(name)} {does}, where {asked.label} was set")
    if output_dtype in (FP16.dtype, BF16.dtype) and output_dtype != mode.library.format.dtype:
        faults.append(f"{output_dtype} came out, where {mode.name} was asked for")
    return "; ".join(faults) or None


_NAMES = ("mm", "addmm", "bmm", "baddbmm", "_cudnn_rnn", "_cudnn_rnn_backward", "mkldnn_rnn_layer")
_PRODUCTS = {f"aten::{name}" for name in (*_NAMES, "mkldnn_rnn_layer_backward")}


def _innermost(event: Any) -> list[str]:
    """Autocast and vmap record a product once as it was asked for, and again inside as it ran."""
    inner = [dtype for child in event.children for dtype in _innermost(child)]
    if inner or event.name not in _PRODUCTS:
        return inner
    return [str(event.extra_fields.inputs[0].dtype).removeprefix("torch.")]


def _count(box: BlackBox, network: Network, feed: LayerInputs, cotangent: Cotangent | None) -> Counter[str]:
    box.run(network, feed, cotangent)  # Compiling runs products of its own.
    with (
        mock.patch.dict(os.environ, KINETO_LOG_LEVEL="6"),  # Or it logs every start and stop.
        warnings.catch_warnings(action="ignore"),
        torch.autograd.profiler.profile(record_shapes=True) as seen,
    ):
        box.run(network, feed, cotangent)
    events = seen.kineto_results.experimental_event_tree()
    return Counter(dtype for event in events for dtype in _innermost(event))


def product_dtypes(
    box: BlackBox, network: Network, feed: LayerInputs, grad: bool
) -> tuple[str | None, str | None]:
    """The dtypes in which torch ran the products of the forward and of the backward pass, each joined by `+`.

    They are seen through the profiler. That also sees inside compiled code and torch's scan, which a dispatch
    mode would change.
    """
    forward, backward = _count(box, network, feed, None), Counter[str]()
    if grad:
        cotangent = Cotangent(torch.ones(feed.batch, feed.steps, network.output_size))
        backward = _count(box, network, feed, cotangent) - forward
    return "+".join(sorted(forward)) or None, "+".join(sorted(backward)) or None
