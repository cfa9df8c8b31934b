"""What a check or a later stage of a row is given, and what a check returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from rnncheck.audit.blackbox import SHORT, BlackBox
from rnncheck.audit.case import Case
from rnncheck.audit.checks.calls import CheckCall, CheckInputs
from rnncheck.audit.checks.tolerance import Deviation, Tolerance
from rnncheck.audit.reference import ReferenceSegment
from rnncheck.backends.protocol import Backend, Implementation
from rnncheck.backends.runner import Result
from rnncheck.cells.network import RandomInputs
from rnncheck.schema.figures import CheckStatus
from rnncheck.schema.row import Row

_STANDS_OUT = 2
"""How many times the base trial's error a deviation must be, to point to a cause."""


@dataclass(frozen=True)
class CheckResult:
    """The outcome of one check on one row."""

    status: CheckStatus
    note: str | None = None
    """What was tried and what happened, or why nothing could be told."""
    informs: bool = False
    """Whether the violation is of something that the workload does not use, and so fails nothing."""
    raised: BaseException | None = None
    """The error that kept the check from being made."""
    error: float | None = None
    """The figure that the check measured, if the row reports it."""
    same_bits: bool | None = None
    """Whether the outputs that must stay as they were kept every bit, if the row reports that."""

    @property
    def fails(self) -> bool:
        return self.status == "violated" and not self.informs


HELD = CheckResult("held")
INCONCLUSIVE = CheckResult(
    "not checked", "rounding alone changes so much here that a wrong computation would not be noticed"
)
NO_EFFECT = CheckResult("not checked", "what was planted moves the outputs too little to tell")


def violated(note: str, *, informs: bool = False, error: float | None = None) -> CheckResult:
    return CheckResult("violated", note, informs, error=error)


def not_checked(why: str) -> CheckResult:
    return CheckResult("not checked", why)


def gravest(*outcomes: CheckResult) -> CheckResult:
    """The first outcome that fails, or else the first that informs, or else the first that held."""
    order = {"violated": 0, "held": 1, "not checked": 2}
    return min(outcomes, key=lambda outcome: (order[outcome.status], outcome.informs))


@dataclass(frozen=True)
class Usage:
    """The features that a workload uses. A violated check of any other informs, and does not fail."""

    resets: bool
    stored_states: bool
    carried_state: bool
    padding: bool

    @classmethod
    def of(cls, case: Case, implementation: Implementation) -> "Usage":
        given = case.draws[0].inputs
        # A linear cell is served by prefill and decode, each of which goes on from a cached state.
        in_several_calls = case.streamed or case.network.recurrence.is_linear
        if isinstance(given, RandomInputs):
            resets = given.reset_prob > 0
            return cls(resets, False, resets or in_several_calls, False)
        marks = given.episode_resets() if implementation.takes_lengths else given.resets
        resets = marks is not None and bool(marks.any())
        initial = case.network.initial_state(given.batch)
        starts_elsewhere = not all(a.equal(b) for a, b in zip(given.state, initial, strict=True))
        carried = resets or in_several_calls or starts_elsewhere
        return cls(resets, resets and given.stored is not None, carried, given.lengths is not None)


@dataclass(frozen=True)
class Trial:
    """A call with no resets, the backend's result, and its first wrong step if it has one."""

    call: CheckCall
    found: Result
    deviation: Deviation | None


@dataclass(eq=False)
class CheckContext:
    """One row at one length of call, with the results that its checks share."""

    tolerance: Tolerance
    usage: Usage
    steps: int
    rollout_gradient_error: float

    @property
    def check_inputs(self) -> CheckInputs:
        return self.tolerance.check_inputs

    def _trial(self, *, carried: bool) -> Trial:
        call = self.check_inputs.plain_call(self.steps, carried=carried)
        found = self.tolerance.result(call)
        return Trial(call, found, self.tolerance.output_deviation(call, found))

    @cached_property
    def from_carried_state(self) -> Trial:
        return self._trial(carried=True)

    @property
    def uses_its_state(self) -> bool:
        return self.tolerance.box.takes_state and self.from_carried_state.deviation is None

    @cached_property
    def base(self) -> Trial:
        """The trial that the checks vary: from a carried state, unless the row is wrong from one."""
        return self.from_carried_state if self.uses_its_state else self._trial(carried=False)

    @cached_property
    def error(self) -> float:
        """The error of the base trial at its worst step."""
        return float(self.base.call.step_errors(self.base.found).max())

    @cached_property
    def inconclusive(self) -> bool:
        """Whether the base trial looks right only because rounding could hide any fault."""
        return self.base.deviation is None and self.tolerance.is_inconclusive(self.error)

    def stands_out(self, deviation: Deviation) -> bool:
        """Whether `deviation` is well beyond the base trial's error. A marginal one points to no cause."""
        return not deviation.error < _STANDS_OUT * self.error

    @cached_property
    def held_if_state_matters(self) -> CheckResult:
        """The outcome of a check that found nothing. It counts if a dropped or kept state would show."""
        steps = min(self.steps, SHORT)
        carried, fresh = (self.check_inputs.plain_call(steps, carried=each) for each in (True, False))
        return HELD if carried.step_errors(fresh.expected)[0] > self.tolerance.floor else NO_EFFECT


@dataclass(frozen=True)
class RowContext:
    row: Row
    case: Case
    box: BlackBox
    first: ReferenceSegment
    """The rollout's first call, with float64's answer."""
    check_inputs: CheckInputs
    """The planted inputs. Its `keep` holds whatever all the rows of the case use."""
    backend: Backend
    audited: Sequence[str]
    """The names of all the backends in the audit."""
    sweeps: bool = False
    """Whether the check of sizes was asked for."""
