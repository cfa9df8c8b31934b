"""Why a row is less accurate than its arithmetic allows, and which gross errors no rounding explains."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor

from rnncheck import catalog
from rnncheck.audit.blackbox import BlackBox
from rnncheck.audit.checks.calls import GROSS, CheckCall
from rnncheck.audit.checks.context import RowContext
from rnncheck.audit.checks.tolerance import MARGIN, TOO_MUCH, Tolerance, measure_noise
from rnncheck.audit.linear import decoded_state_format, server_of
from rnncheck.audit.plain import SERVING, Errors, errors_of, figures_along, nudged, plain_boxes, plain_mode
from rnncheck.audit.probes.prerounding import input_probe, state_format
from rnncheck.audit.reference import FP32_UNIT, PARTED, TF32_UNIT, Reference
from rnncheck.backends.decoding import decoding
from rnncheck.backends.kernel import KernelBackend
from rnncheck.backends.reference import noisy_reference
from rnncheck.cells.gated import plain_cell
from rnncheck.cells.inputs import LayerInputs, State
from rnncheck.cells.linear import HUGE
from rnncheck.cells.network import Network
from rnncheck.formats.codecs import codec_of
from rnncheck.formats.modes import BF16, FP16, IEEE
from rnncheck.schema.labels import product_title
from rnncheck.text import listing, number

_LEAST_GROSS, _GROSS_EXCESS = 1e-3, 30
"""An error is gross if it is past both: this size, and so many times the expected one."""
_OVER_THE_NOISE = 8
"""How many times the part that a jitter redraws an error of rounding may be. Truncation's bias stays."""
_ROUNDING_IN_A_CORNER = 0.25
"""The error up to which a hard corner is put down to a coarser rounding, where one was seen."""
_COARSER = 4
"""How many times the set rounding a measured one must be, to count as another."""
DECODING = ("decode_error", "handover_error")
"""The figures that a decode kernel's errors are in."""
_PLACES = {
    "rel_error": "of the outputs",
    "long_rel_error": "in the long episode",
    "worst_head_error": "of the worst head",
    "final_errors": "of the final {}",
    "corner_errors": "in the hard corner of {}",
    "decode_error": "of decode",
    "handover_error": "of decode after a prefill",
    "second_prefill_error": "of a second prefill",
}
_PARTICIPLES: dict[str | None, str] = {"truncate": "truncated", "quantised": "quantised"}
_CUDNN = "cuDNN's sigmoid is slightly biased near 1, which adds up in slow units"
_LOGARITHMS = "its sums of logarithms lose bits as they grow"


def _has_narrow_state(context: RowContext) -> bool:
    return codec_of(context.row.state_dtype or "fp32").is_narrow


def _is_users(context: RowContext) -> bool:
    return context.box.implementation.is_function or context.row.backend not in catalog.BACKENDS


def _saturates(context: RowContext) -> bool:
    products = context.box.implementation.arithmetic.values()
    return any(each.quantiser and each.quantiser.saturates for each in products)


def _probed(context: RowContext) -> Iterator[str]:
    """The roundings beyond a plain implementation's that the probes saw, or that a library is known for."""
    row, implementation = context.row, context.box.implementation
    bits = plain_mode(context.box.request, implementation).library.format.bits
    if row.state_format:
        yield f"the state is kept in {row.state_format}"
    products: dict[str, tuple[str | None, int]] = {}
    if not implementation.is_function:
        products |= {name: as_set.seen_as for name, as_set in implementation.arithmetic.items()}
    products |= {name: (seen.rounding, seen.bits) for name, seen in row.products.items() if seen.bits}
    coarser = [
        (rounding, kept)
        for rounding, kept in dict.fromkeys(products.values())
        if rounding != "exact" and (kept < bits or (kept, rounding) == (bits, "truncate"))
    ]
    for rounding, kept in coarser:
        names = [name for name in products if products[name] == (rounding, kept)]
        title = product_title(names[0]) if len(names) == 1 else "products"
        yield f"the operands of the {title} are {_PARTICIPLES.get(rounding, 'rounded')} to {kept} bits"
    inputs = {} if coarser else row.rounded_inputs | row.rounded_in_decode
    for format in dict.fromkeys(inputs.values()):
        names = [name for name in inputs if inputs[name] == format]
        yield f"{listing(names)} {'passes' if len(names) == 1 else 'pass'} through {format}"
    if any(row.output_dtype == each.dtype and each.bits < bits for each in (FP16, BF16)):
        yield f"the outputs are {row.output_dtype}"


@dataclass(eq=False)
class _Rounding:
    """The rounding that experiments find in one way of calling a backend, along one reference."""

    context: RowContext
    tolerance: Tolerance
    reference: Reference

    def explains(self, figure: str, error: float) -> bool:
        # Past this, only a state format does that, or rounding at whose size the workload is chaotic.
        if error > TOO_MUCH and not _has_narrow_state(self.context):
            return self.reference.sensitivity.amplification * self.tolerance.unit > PARTED
        # A part of the state has few values, so the outputs stand in where it was spared by chance.
        within_reach = any(error <= self._reach.get(name, 0.0) for name in (figure, "rel_error"))
        return within_reach or self.is_redrawn(error)

    @property
    def is_coarse(self) -> bool:
        """Whether short calls have an error beyond the row's setting, and a jitter redraws much of it."""
        tolerance = self.tolerance
        unusual = (each for each in tolerance.noises if not each.is_usual)
        is_noise = any(each.error < _OVER_THE_NOISE * each.size for each in unusual)
        return is_noise and tolerance.unit > _COARSER * tolerance.set_unit

    def is_redrawn(self, error: float) -> bool:
        """Whether a jitter of the whole call changes much of this error. It may round in long calls alone."""
        return error <= _OVER_THE_NOISE * self._noise

    @cached_property
    def _noise(self) -> float:
        call, tolerance = CheckCall.of(next(iter(self.reference))), self.tolerance
        return measure_noise(call, tolerance.run, (), tolerance.check_inputs.gate_size).size

    @cached_property
    def _reach(self) -> Errors:
        """How far the errors that short calls show can take each figure."""
        context, tolerance, row = self.context, self.tolerance, self.context.row
        is_probed, is_linear = any(_probed(context)), context.case.network.recurrence.is_linear
        # Operands' errors do not add up, and a state's do. Only in a linear cell can the probes tell which.
        adds_up = row.state_format or "decay" in row.rounded_inputs | row.rounded_in_decode
        plain = plain_boxes(context.case, IEEE, context.box.request.device)
        if row.state_dtype and _has_narrow_state(context):  # The nudge leaves room for TF32 in the kernel.
            request = replace(context.box.request, mode=IEEE, projection=IEEE)
            stored = context.case.box(decoding(plain[0].implementation, request, row.state_dtype), request)
            box, margin = nudged(stored, TF32_UNIT, 0), MARGIN
        elif is_linear and is_probed and not adds_up:
            box, margin = nudged(plain[-1], tolerance.unit, 0), _GROSS_EXCESS
        elif is_linear and not (is_probed or self.is_coarse):  # It has no activation function to approximate.
            box, margin = _with_noisy_state(context.box, 2 * FP32_UNIT), MARGIN
        else:
            box, margin = _with_noisy_state(context.box, tolerance.unit), MARGIN
        # An approximation that is no rounding explains only what is not plainly wrong.
        most = math.inf if is_probed or self.is_coarse or tolerance.set_unit > FP32_UNIT else GROSS
        forward = replace(box, implementation=replace(box.implementation, no_gradients="not needed"))
        errors = errors_of(*figures_along(self.reference, forward))
        return {name: min(margin * error, most) for name, error in errors.items()}


@dataclass(eq=False)
class Excess:
    """A row's errors that are above the expected ones, and what accounts for them."""

    context: RowContext
    tolerance: Tolerance
    references: Sequence[Reference]
    ratios: Mapping[str, float]
    """By figure, the row's error over the expected one."""

    def unexplained(self) -> dict[str, str]:
        """The words for each gross error that rounding cannot have made. The checks judge the gradients."""
        row, errors = self.context.row, self.context.row.flat()
        implementation = self.context.box.implementation
        # Our own loop with a narrow state is what such a row would be held to.
        is_ours = _has_narrow_state(self.context) and not implementation.third_party
        if implementation.emulated or is_ours or _saturates(self.context):
            return {}
        # A backend that is only ever given fresh states has no decoding to be wrong in.
        left_out = ("grad_rel_error", *(SERVING if "initial_state" in row.informing_checks else ()))

        def is_explained(figure: str, error: float) -> bool:
            return any(each.explains(figure, error) for each in self._behind(figure))

        return {
            name: _in_words(name, errors[name], ratio)
            for name, ratio in self.ratios.items()
            if name not in left_out and errors[name] > _LEAST_GROSS and ratio > _GROSS_EXCESS
            if not is_explained(name, errors[name])
        }

    def wrong_corners(self, expected: Errors) -> dict[str, str]:
        """The words for each hard corner in which a user's kernel is grossly off, and a plain one is not."""
        context, found = self.context, {}
        if not _is_users(context) or _has_narrow_state(context):
            return {}
        for name, error in context.row.corner_errors.items():
            figure = f"corner_errors.{name}"
            if name == HUGE or error is None or error <= GROSS:  # Right forms lose the order of huge sums.
                continue
            rounds = any(_probed(context)) or self._whole_calls[0].is_coarse
            ratio = error / max(expected.get(figure, math.nan), FP32_UNIT)
            if ratio > _GROSS_EXCESS and not (rounds and error < _ROUNDING_IN_A_CORNER):
                found[figure] = _in_words(figure, error, ratio, context.row.corner_mistakes.get(name))
        return found

    def cause(self, figure: str) -> str | None:
        """A clause that says why this figure is above a plain implementation's, if that was seen."""
        context, request, ratio = self.context, self.context.box.request, self.ratios[figure]
        in_fp32 = request.mode.library == IEEE.library
        if context.row.backend == "log-scan" and (
            in_fp32 or figure == "grad_rel_error"
        ):  # The worst, by far.
            return _LOGARITHMS
        forward = max((each for name, each in self.ratios.items() if name != "grad_rel_error"), default=0.0)
        if ratio > MARGIN * forward:  # All that is seen of a backend's arithmetic is its forward pass.
            return None
        if _has_narrow_state(context):
            return f"the state is stored in {context.row.state_dtype}, as was asked"
        if _saturates(context):
            return "this CPU's int8 sums saturate in 16 bits"
        if figure in DECODING and not context.row.state_format and self.decode_state_format:
            return f"decode keeps the state in {self.decode_state_format}"
        if seen := list(_probed(context)):
            return ", and ".join(seen[:2])
        entry = catalog.BACKENDS.get(context.row.backend)
        runs_cudnn = entry and entry.flags == "cudnn" and request.on_gpu
        if runs_cudnn and in_fp32 and figure == "long_rel_error" and plain_cell(request.recurrence):
            return _CUDNN
        return next(filter(None, (self._measured_cause(figure, each) for each in self._behind(figure))), None)

    @cached_property
    def decode_state_format(self) -> str | None:
        """The 16-bit format in which a user's decode kernel returns its state, if it has one."""
        context = self.context
        has_no_decode = isinstance(context.backend, KernelBackend) and context.backend.decode is None
        if has_no_decode or not _is_users(context):
            return None
        if not context.case.network.recurrence.is_linear:
            return decoded_state_format(context)
        return state_format(input_probe(self._decode.tolerance.box, context.case.network))

    def _measured_cause(self, figure: str, rounding: _Rounding) -> str | None:
        tolerance = rounding.tolerance
        where = "" if tolerance is self.tolerance else " in calls of one step"
        if rounding.is_coarse:
            return f"something is rounded to about {_bits(tolerance.unit)} bits{where}"
        if tolerance.set_unit == FP32_UNIT and not any(each.is_usual for each in tolerance.noises):
            return f"every step is slightly off{where}, as with approximate activation functions"
        if self.ratios[figure] > _GROSS_EXCESS and rounding.is_redrawn(self.context.row.flat()[figure]):
            return "it rounds more coarsely in long calls than in short ones"
        return None

    def _behind(self, figure: str) -> list[_Rounding]:
        """The ways of calling the backend whose errors are in this figure."""
        whole = [each for each in self._whole_calls if each.reference.gives(figure)]
        if figure == "decode_error":
            return [self._decode]
        return [*whole, self._decode] if figure == "handover_error" else whole

    @cached_property
    def _whole_calls(self) -> list[_Rounding]:
        return [_Rounding(self.context, self.tolerance, each) for each in self.references]

    @cached_property
    def _decode(self) -> _Rounding:
        context, usual = self.context, self.tolerance
        box = server_of(context.row.backend, context.backend, context.box, context.audited).decode
        tolerance = Tolerance(box, usual.check_inputs, _bits(usual.set_unit), usual.dtypes)
        return _Rounding(context, tolerance, self.references[0])


def _bits(unit: float) -> int:
    return round(-math.log2(unit)) - 1


def _with_noisy_state(box: BlackBox, unit: float) -> BlackBox:
    """float64 in the place of `box`, with its weights, its inputs and every state rounded by `unit`."""

    def rollout(network: Network, feed: LayerInputs) -> tuple[Tensor, State]:
        result = noisy_reference(network, feed, box.request.device, unit, None, 0)
        return result.y, result.state

    return box.in_float64(rollout)


def _in_words(figure: str, error: float, ratio: float, mistake: str | None = None) -> str:
    metric, _, part = figure.partition(".")
    place = _PLACES[metric].format(part)
    return f"the error {place} is {number(error)}, which is {ratio:,.0f} times a plain implementation's, " + (
        f"because {mistake}" if mistake else "and no rounding that was observed explains that"
    )
