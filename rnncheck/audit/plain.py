"""Plain, right implementations in a row's arithmetic, and the errors that they get on a case.

A row's arithmetic is the format of its products' operands, rounded to nearest. In a 16-bit mode, everything
else has that dtype too, as in torch's own modules, except what the cell keeps in fp32. How a library rounds,
and a state dtype that was asked for, are no part of it: those are what a row can be worse for.
"""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from rnncheck.audit.blackbox import BlackBox
from rnncheck.audit.case import Case
from rnncheck.audit.linear import HeadErrors
from rnncheck.audit.probes.arithmetic import mismatch
from rnncheck.audit.reference import Reference
from rnncheck.audit.rollout import DriftAccumulator
from rnncheck.backends.emulation import ArithmeticModel, QuantisedProducts, emulation, predicted
from rnncheck.backends.protocol import Implementation, Request, Unsupported
from rnncheck.backends.reference import perturbed_values, untimed_loop
from rnncheck.backends.user import find_backend
from rnncheck.cells.inputs import LayerInputs, State
from rnncheck.cells.network import Network
from rnncheck.cells.protocol import Layer
from rnncheck.cells.stack import loop, run_stack
from rnncheck.formats.matmul import Product
from rnncheck.formats.modes import EAGER, IEEE, MODES, Mode, Quantiser
from rnncheck.metrics import held_figures
from rnncheck.schema.figures import Section
from rnncheck.schema.row import Row

Errors = dict[str, float]
"""Errors by the figure's name. NaN stands for one that is not finite."""

_PLAIN_MODES = {"fp32": "ieee", "tf32": "tf32-rn", "fp16": "fp16", "bf16": "bf16", "int8": "int8"}
"""By the operands' format, from the finest to the coarsest, the mode that rounds to nearest."""
_PLAIN_INT8 = Quantiser(weight_levels=127, data_bits=7)
"""The scheme of torch's dynamic quantisation, which is coarser than ONNX Runtime's."""
_USUAL_GRADIENT = 30
"""The ratio of the gradients' error to the outputs' that a plain implementation seldom exceeds."""


def plain_mode(request: Request, implementation: Implementation) -> Mode:
    """The arithmetic that a row is held to: its mode's, or its projection's if that is coarser."""
    modes = (request.mode, request.projection) if implementation.own_projection else (request.mode,)
    coarsest = max((mode.library.format.name for mode in modes), key=list(_PLAIN_MODES).index)
    return MODES[_PLAIN_MODES[coarsest]]


def _in_int8(request: Request) -> Implementation:
    recurrence, stored = request.recurrence, request.network.stored_int8

    def form(layer: Layer, feed: LayerInputs) -> tuple[Tensor, State]:
        names = recurrence.input_products + recurrence.step_products
        return loop(layer, feed, QuantisedProducts(_PLAIN_INT8, stored, True, names))

    return Implementation(partial(run_stack, form), no_gradients="int8 has no backward pass")


def _implement(backend: str, request: Request) -> Implementation:
    found, mode = find_backend(backend)(request), request.mode
    if not (mode.allows_tf32 and found.arithmetic) or request.recurrence.unseen_product:
        return found
    # TF32 is emulated at every shape, also on a GPU: cuBLAS skips it at some, and a right kernel need not.
    model = ArithmeticModel.of(dict.fromkeys(found.arithmetic, Product.all_in(mode.library)))
    emulated = predicted(request, model, found.arithmetic, form=found.form)
    if request.on_gpu and found.form is loop:
        return replace(emulated, rollout=emulation(model, partial(untimed_loop, loop)))
    return emulated


def plain_boxes(case: Case, mode: Mode, device: torch.device) -> list[BlackBox]:
    """The step loop in `mode`, and the chunked form too if the cell has one."""
    request = Request(mode, mode, device, case.network, case.record.batch, case.has_resets, timed=False)
    if mode.is_quantised:
        return [case.box(_in_int8(request), replace(request, mode=IEEE, projection=IEEE))]
    implementations = [_implement("loop", request)]
    with suppress(Unsupported):
        implementations.append(_implement("chunk", request))
    return [case.box(implementation, request) for implementation in implementations]


def is_like(box: BlackBox, plain: BlackBox) -> bool:
    """Whether a row's backend is set to compute what this plain implementation does."""
    ours, theirs, request = box.implementation, plain.implementation, box.request
    if request.execution is not EAGER or request.state_dtype:
        return False
    if ours.same_as is not None and ours.same_as == theirs.same_as:
        return True
    return theirs.form is loop and box.is_our_step_loop and ours.arithmetic == theirs.arithmetic != {}


def can_stand_in(row: Row, box: BlackBox) -> bool:
    """Whether such a row was seen to run as it was set. One that may be at fault must not excuse itself."""
    as_set = box.implementation.arithmetic
    if mismatch(row.products, row.output_dtype, box.implementation, box.request):
        return False
    unseen = [name for name in as_set if name not in row.products or row.products[name].bits is None]
    may_skip_tf32 = box.implementation.tf32 and unseen
    usual_gradient = (row.grad_rel_error or 0.0) <= _USUAL_GRADIENT * (row.rel_error or 0.0)
    is_sound = row.status == "ok" and not row.wrong and "wrong" not in row.reasons
    return is_sound and usual_gradient and not may_skip_tf32


def nudged(box: BlackBox, unit: float, seed: int) -> BlackBox:
    """`box` with its weights and inputs moved by up to `unit` first. A negative one moves them oppositely."""

    def rollout(network: Network, feed: LayerInputs) -> tuple[Tensor, State]:
        generator, constants = torch.Generator(feed.x.device).manual_seed(seed), network.recurrence.constants

        def moved(values: Tensor) -> Tensor:
            return perturbed_values(values, unit, generator).to(values.dtype)

        def moved_weight(name: str, weight: Tensor) -> Tensor:
            is_operand = name in network.recurrence.product_weights.values()
            # TF32 rounds no bias, and one that is large would move the results far more than it does.
            stays = name in constants or (box.request.mode.allows_tf32 and not is_operand)
            return weight if stays else moved(weight)

        inputs = {name: moved(values) for name, values in feed.inputs.items()}
        return box.implementation.rollout(network.with_weights(moved_weight), replace(feed, inputs=inputs))

    return replace(box, implementation=replace(box.implementation, rollout=rollout))


def figures_along(reference: Reference, box: BlackBox) -> list[Section]:
    """The figures of `box`, which must take calls with and without resets alike."""
    run = DriftAccumulator(
        box, reference.case, () if reference.is_long else [HeadErrors(reference.case.network)]
    )
    for segment in reference:
        run.run(segment)
    return [run.drift.of_long_episode()] if reference.is_long else list(run.sections())


SERVING = ("decode_error", "handover_error", "second_prefill_error", "prefill_decode_gap")


def errors_of(*sections: Section) -> Errors:
    """The sizes of the figures in these sections, or in one row.

    Those of `SERVING` are the error over the rollout's last half, since a plain implementation computes
    the same in any calls.
    """
    errors = {name: abs(value or 0.0) for name, value in held_figures(*sections).items()}
    for section in sections:
        errors |= dict.fromkeys(getattr(section, "not_finite", ()), math.nan)
        if curve := getattr(section, "curve_rel_error", None):
            late = curve[-1] if math.isfinite(curve[-1] or math.nan) else errors["rel_error"]
            errors |= dict.fromkeys(SERVING, late)
    return {name: error if math.isfinite(error) else math.nan for name, error in errors.items()}


def largest(several: Iterable[Errors]) -> Errors:
    """By figure, the largest error. One that is not finite counts as the largest."""
    found: Errors = {}
    for errors in several:
        for name, error in errors.items():
            if not (math.isnan(found.get(name, 0.0)) or found.get(name, -1.0) >= error):
                found[name] = error
    return found
