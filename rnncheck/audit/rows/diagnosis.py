"""The experiments that follow a row's rollout: the probes and the checks."""

from collections.abc import Iterator

import torch

from rnncheck.audit.blackbox import BlackBox
from rnncheck.audit.checks.calls import CheckInputs
from rnncheck.audit.checks.context import Usage
from rnncheck.audit.checks.suite import run_checks
from rnncheck.audit.checks.tolerance import Tolerance
from rnncheck.audit.probes import arithmetic
from rnncheck.audit.probes.arithmetic import product_dtypes
from rnncheck.audit.rows.measure import Measurement
from rnncheck.config.model import Config
from rnncheck.formats.codecs import STATE_DTYPES
from rnncheck.formats.modes import BF16, EAGER, FP16, FP32
from rnncheck.schema.figures import ArithmeticFigures, CheckFigures, Section

STATE_IGNORED = "the backend does not go on from the state that it is given"


def _tolerance(box: BlackBox, measurement: Measurement, check_inputs: CheckInputs) -> Tolerance:
    """The probes' readings have no say: on a wrong backend they could read a few bits, and so excuse it."""
    implementation, request = box.implementation, box.request
    formats = [request.mode.library.format] * request.mode.is_16_bit
    formats += [format for format in (FP16, BF16) if format.dtype == measurement.output_dtype]
    formats += [STATE_DTYPES[request.state_dtype].format] if request.state_dtype else []
    bits = [format.bits for format in (FP32, *formats)]
    bits += [each.seen_as[1] for each in implementation.arithmetic.values()]
    dtypes = {getattr(torch, format.dtype) for format in formats or [FP32]}
    return Tolerance(box, check_inputs, min(bits), dtypes)


def diagnose(
    box: BlackBox, measurement: Measurement, check_inputs: CheckInputs, config: Config
) -> Iterator[Section]:
    """One experiment at a time, so that one which raises loses none before it."""
    case = measurement.case
    yield ArithmeticFigures(output_dtype=measurement.output_dtype)
    seen = arithmetic.observe(box, check_inputs)
    yield ArithmeticFigures(products=arithmetic.readings(seen, {}))

    no_gradients = box.implementation.no_gradients or (None if config.run.grad else "--no-grad was given")
    usage = Usage.of(case, box.implementation)
    checks = run_checks(_tolerance(box, measurement, check_inputs), usage, measurement.flagged, no_gradients)
    yield checks

    if ignores_its_state(checks):
        yield ArithmeticFigures(reasons=dict.fromkeys(("step_rel_error", "shrink"), STATE_IGNORED))
    else:
        step_error, shrinks = arithmetic.single_steps(box, check_inputs, seen)
        products = arithmetic.readings(seen, shrinks)
        reasons = {f"products.{n}.shrink": each.reason for n, each in shrinks.items() if each.reason}
        yield ArithmeticFigures(step_rel_error=step_error, products=products, reasons=reasons)
    if config.matrix.executions != [EAGER.name] and not box.implementation.emulated:
        feed = box.like_the_rollout(check_inputs.inputs(box.short_steps), check_inputs.state())
        forward, backward = product_dtypes(box, case.network, feed, not no_gradients)
        yield ArithmeticFigures(forward_dtype=forward, backward_dtype=backward)


def ignores_its_state(checks: CheckFigures) -> bool:
    """And is no worse for that on this workload."""
    return "initial_state" in checks.informing_checks
