"""What a row's errors should be in its arithmetic, and by how many times it exceeds that."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import product

from rnncheck import catalog
from rnncheck.audit.blackbox import BlackBox
from rnncheck.audit.case import Case
from rnncheck.audit.causes import DECODING, Excess
from rnncheck.audit.checks.context import RowContext
from rnncheck.audit.checks.tolerance import Tolerance
from rnncheck.audit.linear import hard_corners
from rnncheck.audit.plain import Errors, errors_of, figures_along, largest, nudged, plain_boxes, plain_mode
from rnncheck.audit.reference import FP32_UNIT, Reference
from rnncheck.cells.gated import plain_cell
from rnncheck.errors import summary
from rnncheck.formats.modes import MODES, Mode
from rnncheck.metrics import DEFAULT_MAX_EXCESS
from rnncheck.schema.figures import ExpectedFigures, Section
from rnncheck.schema.row import Row

StandIn = Callable[[BlackBox], Row | None]
"""A function that gives the row which is a plain implementation, so that this need not run twice."""

_IN_EXCESS = (
    "rel_error",
    "grad_rel_error",
    "final_errors",
    "worst_head_error",
    "long_rel_error",
    "decode_error",
    "handover_error",
    "second_prefill_error",
)
"""The metrics whose ratios make `excess`. Hard corners are left out: right forms differ widely there."""

_TINY = 2 * FP32_UNIT
"""No smaller error is expected of anything, since it is within fp32's last bit."""
_MEANINGLESS = 0.25
"""An expected error past which rounding has taken over, so that a ratio to it says nothing."""
_NOTABLE = 2
"""The excess from which its cause and its first step are looked for."""
_ABOVE_BOTH_FORMS = 1.4
"""The ratio from which a narrow state is taken to cost something, and not only to be returned so."""
_WITHOUT_INPUTS = "the ratio leaves out the rounding of the inputs, which any implementation has"

_FEW_VALUES, _SENSITIVE = 128, 10
"""The values in a step and the amplification at which one run's error is largely chance."""
_REDRAWS, _LUCKY, _BEYOND_CHANCE = 4, 2.5, 1000
_JUMP_UNITS, _JUMP_SEEDS, _JUMP = 8, 3, 4


@dataclass(frozen=True)
class _Plain:
    """The plain implementations of one arithmetic, with their figures on a case."""

    boxes: list[BlackBox]
    runs: Sequence[Sequence[Section]]
    unit: float
    """The arithmetic's largest relative error in one rounding."""
    _nudged: dict[tuple[bool, int], Errors] = field(default_factory=dict)

    @property
    def errors(self) -> Errors:
        return largest(errors_of(*run) for run in self.runs)

    def curve(self, name: str) -> list[float]:
        """The largest error in each window of steps, and 0 where there is none."""
        curves = [curve for run in self.runs for section in run if (curve := getattr(section, name, None))]
        return [
            max(e if math.isfinite(e or math.nan) else 0.0 for e in each)
            for each in zip(*curves, strict=True)
        ]

    def redrawn(self, along: Reference) -> Errors:
        """The largest errors of runs in which every rounding falls anew."""
        runs = product(self.boxes, range(_REDRAWS))
        return self._kept(along, 1, [nudged(box, self.unit, seed) for box, seed in runs])

    def pushed(self, along: Reference) -> Errors:
        """The largest errors of runs that are pushed both ways, which takes a value near a kink across it."""
        pushes = product((_JUMP_UNITS * self.unit, -_JUMP_UNITS * self.unit), range(_JUMP_SEEDS))
        return self._kept(along, _JUMP_UNITS, [nudged(self.boxes[-1], *push) for push in pushes])

    def _kept(self, along: Reference, units: int, boxes: list[BlackBox]) -> Errors:
        if (key := (along.is_long, units)) not in self._nudged:
            self._nudged[key] = largest(errors_of(*figures_along(along, box)) for box in boxes)
        return self._nudged[key]


class Expectations:
    """The expected errors of a case. Each arithmetic is run once, when a row first needs it."""

    def __init__(self, references: Sequence[Reference]) -> None:
        self.references = references
        self._plain: dict[Mode, _Plain] = {}

    def figures(self, context: RowContext, tolerance: Tolerance, stand_in: StandIn) -> ExpectedFigures:
        row = context.row
        try:
            plain = self._plain_for(context, stand_in)
            expected = self._allowing_for_chance(row, plain)
            ratios = self._ratios(row, expected)
        except Exception as error:  # Such as a user's cell with an operator that lacks the mode's dtype.
            return ExpectedFigures(reasons={"excess": f"no plain implementation ran ({summary(error)})"})
        shown = [name for name in _measured(row) if name in expected]
        figures = ExpectedFigures(
            expected_error=_or_null(expected["rel_error"]),
            expected={name: _or_null(expected[name]) for name in shown},
        )
        excess = Excess(context, tolerance, self.references, ratios)
        if not row.wrong:
            figures.unexplained = excess.unexplained() | excess.wrong_corners(expected)
        if not ratios:
            figures.reasons = {"excess": "the workload is chaotic in this arithmetic, or is not finite"}
            return figures
        own = _own_ratios(row, excess, plain)
        figure, figures.excess = max([*ratios.items(), *own.items()], key=lambda item: item[1])
        figures.excess_figure = figure
        if figures.excess > _NOTABLE:
            figures.excess_from_step = _first_step(row, figure, figures.excess, plain)
        if figures.excess > _NOTABLE and not (row.wrong or figures.unexplained):
            cause = excess.cause(figure)
            figures.excess_cause = f"{cause} ({_WITHOUT_INPUTS})" if cause and figure in own else cause
        return figures

    def _plain_for(self, context: RowContext, stand_in: StandIn) -> _Plain:
        request = context.box.request
        if (mode := plain_mode(request, context.box.implementation)) not in self._plain:
            boxes = plain_boxes(context.case, mode, request.device)
            runs = [[row] if (row := stand_in(box)) else self._run(box, context) for box in boxes]
            self._plain[mode] = _Plain(boxes, runs, 2.0 ** -(mode.library.format.bits + 1))
        return self._plain[mode]

    def _run(self, box: BlackBox, context: RowContext) -> list[Section]:
        is_linear = context.case.network.recurrence.is_linear
        corners = hard_corners(replace(context, box=box)) if is_linear else None
        sections = [section for along in self.references for section in figures_along(along, box)]
        return [*sections, corners or Section()]

    def _ratios(self, row: Row, expected: Errors) -> dict[str, float]:
        """By figure, the row's error over the expected one, wherever that means something."""
        stable = [along for along in self.references if along.sensitivity.dynamics == "stable"]
        return {
            name: error / max(expected[name], _TINY)
            for name, error in _measured(row).items()
            if name.partition(".")[0] in _IN_EXCESS
            and name not in _of_its_partner(row)
            and any(along.gives(name) for along in stable)
            and error is not None
            and expected.get(name, math.nan) < _MEANINGLESS
        }

    def _allowing_for_chance(self, row: Row, plain: _Plain) -> Errors:
        """The expected errors. Where `row` is far above one that may be small by luck, more runs decide."""
        expected = plain.errors
        # A part, such as a final state, has few values. It is not held to less than the outputs are,
        # unless chaos has made their error, which would then excuse anything in the long episode.
        is_stable = self.references[0].sensitivity.dynamics == "stable"
        parts = (name for name in expected if is_stable and name.partition(".")[0] in _IN_EXCESS)
        expected |= {name: expected["rel_error"] for name in parts if expected[name] < expected["rel_error"]}

        def raise_to(others: Errors, names: Sequence[str], factor: float) -> None:
            expected.update({n: others[n] for n in names if others[n] > factor * max(expected[n], _TINY)})

        for along in () if row.wrong else self.references:
            ratios = {name: ratio for name, ratio in self._ratios(row, expected).items() if along.gives(name)}
            high = [name for name, ratio in ratios.items() if ratio > DEFAULT_MAX_EXCESS / 2]
            if any(ratios[name] < _BEYOND_CHANCE for name in high) and _is_down_to_chance(along):
                raise_to(plain.redrawn(along), high, _LUCKY)
            if jumpy := [name for name in high if _may_jump(name, along.case)]:
                raise_to(plain.pushed(along), jumpy, _JUMP * _JUMP_UNITS)
        return expected


def _own_ratios(row: Row, excess: Excess, plain: _Plain) -> dict[str, float]:
    """The ratios of a 16-bit row that was seen to round a linear cell's state or decay, which must stay fp32.

    Rounding the inputs costs every implementation alike, and in a delta rule that would hide the state's
    cost. So this compares what the row adds to that with what the step loop adds by rounding its outputs.
    """
    if row.state_dtype or not MODES[row.mode].is_16_bit:
        return {}
    high, names = {name for name, ratio in excess.ratios.items() if ratio > _ABOVE_BOTH_FORMS}, set[str]()
    if row.state_format or "decay" in row.rounded_inputs:
        names |= high & {"rel_error", "worst_head_error", "long_rel_error"}
    if (of_decode := high & set(DECODING)) and (
        "decay" in row.rounded_in_decode or excess.decode_state_format
    ):
        names |= of_decode
    step_loop, errors = errors_of(*plain.runs[0]), row.flat()
    floor = max(getattr(section, "output_floor", None) or 0.0 for section in plain.runs[0])
    return {
        name: math.sqrt(errors[name] ** 2 - step_loop[name] ** 2 + floor**2) / floor
        for name in sorted(names)
        if floor
    }


def _may_jump(figure: str, case: Case) -> bool:
    """Whether one rounding can change this figure by a jump.

    A value that lands on the other side of a kink, as of a ReLU, does that to the gradient. In a user's cell,
    a discrete choice can do it to the outputs too.
    """
    recurrence = case.network.recurrence
    is_smooth = plain_cell(recurrence) or recurrence.has_matrix_state
    return case.record.cell not in catalog.CELLS or (figure == "grad_rel_error" and not is_smooth)


def _is_down_to_chance(along: Reference) -> bool:
    record = along.case.record
    return record.batch * record.hidden < _FEW_VALUES or along.sensitivity.amplification > _SENSITIVE


def _of_its_partner(row: Row) -> tuple[str, ...]:
    """The serving figures that show the errors of the other backend in a pair, whose own row is judged."""
    if row.served_with in (None, row.backend):
        return ()
    prefills = catalog.BACKENDS[row.backend].prefills
    return ("decode_error",) if prefills else ("handover_error", "second_prefill_error")


def _measured(row: Row) -> dict[str, float | None]:
    """The row's errors that have an expected one, and as None any figure that is not finite."""
    errors = {
        name: error
        for name, error in row.flat().items()
        if name.partition(".")[0] in (*_IN_EXCESS, "corner_errors") and error is not None
    }
    return errors | dict.fromkeys(row.not_finite)


def _or_null(error: float) -> float | None:
    return error if math.isfinite(error) else None


def _first_step(row: Row, figure: str, excess: float, plain: _Plain) -> int | None:
    """The first step of the window from which the row's outputs stay far above the plain ones."""
    if figure.partition(".")[0] not in ("rel_error", "final_errors", "worst_head_error", "long_rel_error"):
        return None
    prefix = "long_" if figure == "long_rel_error" else ""
    ends, errors = getattr(row, f"{prefix}curve_steps"), getattr(row, f"{prefix}curve_rel_error")
    starts, first = [1, *(end + 1 for end in ends[:-1])], None
    far = max(_NOTABLE, min(excess, DEFAULT_MAX_EXCESS) / 2)
    for start, error, expected in zip(starts, errors, plain.curve(f"{prefix}curve_rel_error"), strict=True):
        if error is not None:
            first = (first or start) if error > far * max(expected, _TINY) else None
    return first
