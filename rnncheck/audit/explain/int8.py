"""`explain` for an int8 row: whether its weights or its activations cost more."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from rnncheck.audit.case import Case
from rnncheck.audit.drift import Drift
from rnncheck.audit.reference import segments
from rnncheck.backends.emulation import QuantisedProducts
from rnncheck.backends.protocol import Implementation, TorchForm
from rnncheck.backends.reference import run_plainly
from rnncheck.cells.inputs import LayerInputs, State
from rnncheck.cells.protocol import Layer
from rnncheck.cells.stack import run_stack
from rnncheck.formats.modes import Quantiser
from rnncheck.formats.rounding import StoredInt8
from rnncheck.schema.explanation import HELPS, Explanation, Score
from rnncheck.schema.row import Row

WEIGHTS, ACTIVATIONS = "weights' rounding", "activations' rounding"
SATURATION = "sums' saturation"
_REDUCED_LEVELS = 64
_REDUCED = "keep the weights to 7 bits (reduce_range=True in ONNX Runtime)"
_BY_ROW = (
    "give each row of a weight its own scale (per_channel=True in ONNX Runtime, "
    "per_channel_dynamic_qconfig in torch)"
)
_IN_FP32 = "leave this RNN out of the quantisation (--modes ieee)"


@dataclass(frozen=True)
class _Variant:
    quantiser: Quantiser
    weights: bool = True
    data: tuple[str, ...] = ()
    """The products whose data is quantised."""

    def run(
        self, form: TorchForm, stored: StoredInt8, layer: Layer, feed: LayerInputs
    ) -> tuple[Tensor, State]:
        return form(layer, feed, QuantisedProducts(self.quantiser, stored, self.weights, self.data))


def _scores(
    variants: list[_Variant], form: TorchForm, case: Case, device: torch.device
) -> dict[_Variant, Score]:
    """All in one pass over the reference, which a long rollout cannot keep."""
    record, stored = case.record, case.network.stored_int8
    drifts = {variant: Drift(record.draws, record.batch, record.steps) for variant in variants}
    carried: dict[_Variant, State] = {}
    for segment in segments(replace(case, known_stable=True), device, grad=False, stepped=False):
        for variant, drift in drifts.items():
            feed = segment.feed_after(carried.get(variant))
            rollout = partial(run_stack, partial(variant.run, form, stored))
            found = run_plainly(rollout, segment.network, feed, device)
            carried[variant] = found.state
            drift.add(segment.draw, segment.start, feed, found.y, segment.expected.y)
    figures = {variant: drift.figures("none") for variant, drift in drifts.items()}
    return {
        variant: Score(each.rel_error or 0.0, each.gain or 0.0, None) for variant, each in figures.items()
    }


def explain_int8(row: Row, implementation: Implementation, case: Case, device: torch.device) -> Explanation:
    quantiser = next((arithmetic.quantiser for arithmetic in implementation.arithmetic.values()), None)
    if quantiser is None:  # A user's backend, whose scheme is not known.
        return Explanation(row)
    recurrence = case.network.recurrence
    whole = _Variant(quantiser, data=tuple(implementation.arithmetic))
    without = {
        WEIGHTS: replace(whole, weights=False),
        ACTIVATIONS: replace(whole, data=()),
        "  the inputs alone": replace(whole, data=recurrence.step_products),
        "  the state alone": replace(whole, data=recurrence.input_products),
    }
    changes = {_BY_ROW: replace(whole, quantiser=replace(quantiser, per_row=True))}
    exact_sums = replace(quantiser, saturates=False)
    if quantiser.saturates:
        without[SATURATION] = replace(whole, quantiser=exact_sums)
        changes[_REDUCED] = replace(whole, quantiser=replace(quantiser, weight_levels=_REDUCED_LEVELS))
    if case.network.stored_int8.weights:  # The reference has these very weights.
        del without[WEIGHTS]
        changes.clear()
    changes[_IN_FP32] = _Variant(exact_sums, weights=False)
    scores = _scores([whole, *without.values(), *changes.values()], implementation.form, case, device)

    total, left = scores[whole], {name: scores[variant] for name, variant in without.items()}
    blamed = min(
        left.keys() & {WEIGHTS, ACTIVATIONS, SATURATION}, key=lambda name: (left[name].rel_error, name)
    )
    tried = ((advice, scores[variant]) for advice, variant in changes.items())
    remedy = next((pair for pair in tried if pair[1].rel_error <= HELPS * total.rel_error), None)
    return Explanation(row, total, left, blamed=blamed, remedy=remedy)
