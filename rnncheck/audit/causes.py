"""Why a row is less accurate than its arithmetic allows, and which gross errors no rounding explains."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from rnncheck import catalog
from rnncheck.audit.blackbox import BlackBox
from rnncheck.audit.checks.calls import GROSS, MARGIN, TOO_MUCH, CheckCall
from rnncheck.audit.checks.tolerance import Tolerance, measure_noise
from rnncheck.audit.finished import RowContext
from rnncheck.audit.linear import server_of
from rnncheck.audit.plain import SERVING, Errors, Pass, nudged, plain_boxes, plain_mode
from rnncheck.audit.reference import FP32_UNIT
from rnncheck.backends.protocol import Implementation
from rnncheck.backends.reference import noisy_reference
from rnncheck.cells.inputs import LayerInputs, State
from rnncheck.cells.network import Network
from rnncheck.formats.codecs import codec_of
from rnncheck.formats.modes import BF16, EAGER, FP16, IEEE
from rnncheck.schema.labels import product_title
from rnncheck.text import listing

_LEAST_GROSS, _GROSS_EXCESS = 1e-3, 30
"""An error is gross if it is past both: this size, and so many times the expected one."""
_OVER_THE_NOISE = 8
"""How many times the part that a jitter redraws an error of rounding may be. Truncation's bias stays."""
_COARSER = 4
"""How many times the set rounding a measured one must be, to count as another."""
_PLACES = {
    "rel_error": "of the outputs",
    "long_rel_error": "in the long episode",
    "worst_head_error": "of the worst head",
    "decode_error": "of decode",
    "handover_error": "of decode after a prefill",
    "second_prefill_error": "of a second prefill",
}
_CUDNN = "cuDNN's own sigmoid and tanh are slightly biased"
_LOGARITHMS = "its sums of logarithms lose bits as they grow"


@dataclass(eq=False)
class Suspect:
    """A row whose errors are above the expected ones, and the experiments that may account for that."""

    context: RowContext
    tolerance: Tolerance
    passes: Sequence[Pass]
    _reach: dict[tuple[bool, bool], Errors] = field(default_factory=dict)
    _noise: dict[tuple[bool, bool], float] = field(default_factory=dict)

    def cause(self, figure: str, excess: float) -> str | None:
        """A clause that says what was seen to round more than a plain implementation does."""
        if causes := [*self._asked_for(), *self._probed()]:
            return ", and ".join(causes[:2])
        request, tolerance = self.context.box.request, self._tolerance_for(figure)
        entry = catalog.BACKENDS.get(self.context.row.backend)
        if self.context.row.backend == "log-scan":
            return _LOGARITHMS
        if entry and entry.flags == "cudnn" and request.on_gpu and request.mode.library == IEEE.library:
            return _CUDNN
        where = " in calls of one step" * (tolerance is not self.tolerance)
        if _rounds_coarsely(tolerance):
            return f"something is rounded to about {round(-math.log2(tolerance.unit)) - 1} bits{where}"
        if figure == "grad_rel_error":
            return None
        if excess > _GROSS_EXCESS and self._is_redrawn(figure):
            return "it rounds more coarsely in long calls than in short ones"
        if not any(each.is_usual for each in tolerance.noises) and not request.mode.allows_tf32:
            return f"every step is slightly off{where}, as with approximate activation functions"
        return None

    def _asked_for(self) -> Iterator[str]:
        """The roundings that the user chose, which account for an error of any size."""
        state_dtype, products = self.context.row.state_dtype, self.context.box.implementation.arithmetic
        if state_dtype and codec_of(state_dtype).is_narrow:
            yield f"the state is stored in {state_dtype}, as was asked"
        if any(each.quantiser and each.quantiser.saturates for each in products.values()):
            yield "this CPU's int8 sums saturate in 16 bits"

    def _probed(self) -> Iterator[str]:
        row, box = self.context.row, self.context.box
        bits = plain_mode(box.request, box.implementation).library.format.bits
        if row.state_format:
            yield f"the state is kept in {row.state_format}"
        coarser: dict[str, list[str]] = {}
        for name, as_set in box.implementation.arithmetic.items():
            seen = row.products.get(name)
            rounding, kept = (seen.rounding, seen.bits) if seen and seen.bits else as_set.seen_as
            if rounding != "exact" and kept and (kept < bits or (kept, rounding) == (bits, "truncate")):
                how = {"truncate": "truncated", "quantised": "quantised"}.get(str(rounding), "rounded")
                coarser.setdefault(f"{how} to {kept} bits", []).append(name)
        for how, names in coarser.items():
            title = product_title(names[0]) if len(names) == 1 else "products"
            yield f"the operands of the {title} are {how}"
        inputs = {} if coarser else row.rounded_inputs | row.rounded_in_decode
        for format in dict.fromkeys(inputs.values()):
            names = [name for name in inputs if inputs[name] == format]
            yield f"{listing(names)} {'passes' if len(names) == 1 else 'pass'} through {format}"
        if any(row.output_dtype == each.dtype and each.bits < bits for each in (FP16, BF16)):
            yield f"the outputs are {row.output_dtype}"

    def unexplained(self, ratios: Mapping[str, float]) -> dict[str, str]:
        """The words for each gross error of the forward pass that rounding cannot have made.

        `ratios` are the errors over the expected ones. The checks judge gradients.
        """
        row, errors = self.context.row, self.context.row.flat()
        if self.context.box.implementation.emulated or any(self._asked_for()):
            return {}
        # A backend that is only ever given fresh states has no decoding to be wrong in.
        left_out = ("grad_rel_error", *SERVING * ("initial_state" in row.informing_checks))
        return {
            name: _in_words(name, errors[name], ratio)
            for name, ratio in ratios.items()
            if name not in left_out
            and errors[name] > _LEAST_GROSS
            and ratio > _GROSS_EXCESS
            and not self._is_rounding(name, errors[name])
        }

    def _is_rounding(self, figure: str, error: float) -> bool:
        along, tolerance = self._pass_for(figure), self._tolerance_for(figure)
        if error > TOO_MUCH:
            return False
        if (key := (along.is_long, tolerance is self.tolerance)) not in self._reach:
            self._reach[key] = self._reach_of_its_rounding(along, tolerance)
        # A part of the state has few values, so the outputs stand in where it was spared by chance.
        if error <= max(self._reach[key].get(name, 0.0) for name in (figure, "rel_error")):
            return True
        return self._is_redrawn(figure)

    def _pass_for(self, figure: str) -> Pass:
        return next(along for along in self.passes if along.gives(figure))

    def _tolerance_for(self, figure: str) -> Tolerance:
        return self._of_decode if figure in ("decode_error", "handover_error") else self.tolerance

    @cached_property
    def _of_decode(self) -> Tolerance:
        context, usual = self.context, self.tolerance
        decode = server_of(context.row.backend, context.backend, context.box, context.audited).decode
        bits = round(-math.log2(usual.set_unit)) - 1
        return usual if decode is context.box else Tolerance(decode, usual.check_inputs, bits, usual.dtypes)

    def _reach_of_its_rounding(self, along: Pass, tolerance: Tolerance) -> Errors:
        """How far the rounding that short calls show can take each figure."""
        row, case, request = self.context.row, self.context.case, self.context.box.request
        is_coarse = _rounds_coarsely(tolerance) or any(self._probed())
        rounded = row.rounded_inputs | row.rounded_in_decode
        keeps_fp32 = all(part.keep_fp32 for part in case.network.recurrence.state)
        # Operands' errors do not add up, and a state's do. Only in a linear cell can the probes tell which.
        of_operands = any(self._probed()) and not (row.state_format or "decay" in rounded)
        if keeps_fp32 and of_operands:
            box = plain_boxes(case, IEEE, request.device)[-1]
            box, margin = nudged(box, tolerance.unit, 0), _GROSS_EXCESS
        else:
            unit = tolerance.unit if is_coarse or not keeps_fp32 else 2 * FP32_UNIT
            box, margin = _with_noisy_state(self.context.box, unit), MARGIN
        most = math.inf if is_coarse or tolerance.set_unit > FP32_UNIT else GROSS
        forward = replace(box, implementation=replace(box.implementation, no_gradients="not needed"))
        return {name: min(margin * error, most) for name, error in along.largest_errors([forward]).items()}

    def _is_redrawn(self, figure: str) -> bool:
        """Whether a jitter of the whole call changes much of this error, as it does to roundings alone."""
        along, tolerance = self._pass_for(figure), self._tolerance_for(figure)
        if (key := (along.is_long, tolerance is self.tolerance)) not in self._noise:
            segment, check_inputs = next(iter(along.reference)), tolerance.check_inputs
            call = CheckCall(segment.network, segment.feed, check_inputs.device)
            call.expected = segment.expected
            self._noise[key] = measure_noise(call, tolerance.run, (), check_inputs.gate_size).size
        return self.context.row.flat()[figure] <= _OVER_THE_NOISE * self._noise[key]


def _rounds_coarsely(tolerance: Tolerance) -> bool:
    """Whether short calls have an error beyond the row's setting, and a jitter redraws much of it."""
    noisy = any(not each.is_usual and each.size > each.error / _OVER_THE_NOISE for each in tolerance.noises)
    return noisy and tolerance.unit > _COARSER * tolerance.set_unit


def _with_noisy_state(box: BlackBox, unit: float) -> BlackBox:
    """float64 in the place of `box`, with its weights, its inputs and every state rounded by `unit`."""

    def rollout(network: Network, feed: LayerInputs) -> tuple[Tensor, State]:
        result = noisy_reference(network, feed, box.request.device, unit, None, 0)
        return result.y, result.state

    request = replace(box.request, mode=IEEE, projection=IEEE, execution=EAGER, state_dtype=None)
    return replace(box, implementation=Implementation(rollout, dtype=torch.float64), request=request)


def _in_words(figure: str, error: float, ratio: float) -> str:
    place = _PLACES.get(figure) or f"of the final {figure.partition('.')[2]}"
    return (
        f"the error {place} is {error:.1e}, which is {ratio:,.0f} times a plain implementation's, "
        "and no rounding that was observed explains that"
    )
