"""From a case to its rows: the reference, and then each row's rollout, timing, probes and checks."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import torch

from rnncheck.audit.blackbox import SHORT, BlackBox
from rnncheck.audit.case import Case
from rnncheck.audit.checks.calls import CheckInputs
from rnncheck.audit.checks.context import INCONCLUSIVE, RowContext, Usage
from rnncheck.audit.checks.suite import run_checks
from rnncheck.audit.checks.tolerance import Tolerance
from rnncheck.audit.expected import Expectations, StandIn
from rnncheck.audit.failing_call import failing_call
from rnncheck.audit.linear import stages_for
from rnncheck.audit.plain import can_stand_in, is_like
from rnncheck.audit.plan import Entry
from rnncheck.audit.policy import bias_figures
from rnncheck.audit.probes import arithmetic
from rnncheck.audit.reference import Reference
from rnncheck.audit.rollout import DriftAccumulator, RowAccumulator, failure
from rnncheck.audit.sweep import sweep
from rnncheck.audit.timing import QUICK, THOROUGH
from rnncheck.backends.protocol import Implementation, Request
from rnncheck.config.model import Config
from rnncheck.errors import InputError, summary
from rnncheck.formats.codecs import codec_of
from rnncheck.formats.modes import BF16, EAGER, FP16, FP32
from rnncheck.schema.figures import ArithmeticFigures, CheckFigures, LongEpisodeFigures, Section
from rnncheck.schema.labels import product_title, setting
from rnncheck.schema.report import Workload
from rnncheck.schema.row import Row, RowStatus, WhatRan
from rnncheck.text import listing

_STATE_IGNORED = "the backend does not go on from the state that it is given"


@dataclass(frozen=True)
class _Shared:
    """The references and inputs that all the rows of a case use."""

    case: Case
    config: Config
    check_inputs: CheckInputs
    reference: Reference
    long_reference: Reference | None
    expectations: Expectations

    @classmethod
    def of(cls, case: Case, config: Config, device: torch.device) -> "_Shared":
        long = case.long_episode
        reference = Reference(case, device, grad=config.run.grad)
        long_reference = Reference(long, device, is_long=True) if long else None
        expectations = Expectations([each for each in (reference, long_reference) if each])
        return cls(case, config, CheckInputs(case, device), reference, long_reference, expectations)

    @property
    def workload(self) -> Workload:
        """The case's record, with what the references have shown."""
        found, long = self.reference.sensitivity, self.long_reference
        shown = {
            "dynamics": found.dynamics,
            "amplification": found.amplification if found.finite else None,
            "horizon": found.horizon if found.finite else None,
            "long_dynamics": long.sensitivity.dynamics if long else None,
        }
        return self.case.record.model_copy(update=shown)


class _Measured(NamedTuple):
    """A computation's row without its expected errors, and what those need if it has any errors."""

    row: Row
    context: RowContext | None = None
    tolerance: Tolerance | None = None


def audit_case(
    case: Case,
    entries: Sequence[Entry],
    config: Config,
    say: Callable[[str], None],
    wait_for_kernels: Callable[[], None],
) -> Iterator[tuple[Workload, Row]]:
    """The row of each entry in turn, with the case's record.

    Entries that are one computation share a rollout, which runs for the first of them.
    """
    rollouts: dict[Hashable, RowAccumulator] = {}
    planned: list[Implementation | RowStatus] = []
    for entry in entries:
        try:
            implementation = entry.implement()
            if (key := entry.identity(implementation)) not in rollouts:
                rollouts[key] = RowAccumulator(entry, implementation, case, timed=config.run.timing)
            planned.append(implementation)
        except InputError:  # A user's kernel does not fit the cell.
            raise
        except Exception as error:
            planned.append(failure(error))

    workload, streamed = case.record, case.streamed or bool(case.record.long_call_steps)
    try:
        if rollouts:
            say(f"{workload.cell} float64 reference")
            shared = _Shared.of(case, config, entries[0].request.device)
            wait_for_kernels()
            if streamed:  # A reference is too large to keep, so all the rows share one pass over it.
                _roll_out(list(rollouts.values()), shared, say)
            workload = shared.workload
    except RuntimeError as error:  # Out of memory, or an earlier row has left the GPU unusable.
        lost = failure(RuntimeError(f"the float64 reference could not run ({summary(error)})"))
        planned = [lost if isinstance(plan, Implementation) else plan for plan in planned]

    @cache
    def measured(key: Hashable) -> _Measured:
        rollout = rollouts[key]
        say(rollout.entry.label + " (compiles and tunes for minutes)" * rollout.box.implementation.slow_start)
        if not streamed:
            _roll_out([rollout], shared, say)
        return _measure(rollout, shared)

    def stand_in(plain: BlackBox) -> Row | None:
        """The row that is this plain implementation, if there is one. It may be a later one."""
        for key, rollout in rollouts.items():
            if is_like(rollout.box, plain) and can_stand_in(measured(key).row, rollout.box):
                return measured(key).row
        return None

    @cache
    def finished(key: Hashable) -> Row:
        return _with_expected(measured(key), shared.expectations, stand_in)

    for entry, plan in zip(entries, planned, strict=True):
        if isinstance(plan, RowStatus):
            row = Row.of(entry.asked, plan)
        else:
            row = _as_asked(finished(entry.identity(plan)), entry, plan, shared)
        yield workload, row.model_copy(update={"dynamics": workload.dynamics})


def _roll_out(rollouts: Sequence[RowAccumulator], shared: _Shared, say: Callable[[str], None]) -> None:
    """Runs each rollout, and then its long episode, in one pass over each reference."""
    record = shared.case.record
    for segment in shared.reference:
        if shared.case.streamed:
            say(f"{record.cell} draw {segment.draw + 1}, step {segment.start:,} of {record.steps:,}")
        for rollout in rollouts:
            rollout.take(segment)
    for segment in shared.long_reference or ():
        for rollout in rollouts:
            if rollout.long_episode and rollout.error is None:
                rollout.long_episode.take(segment)


def _measure(rollout: RowAccumulator, shared: _Shared) -> _Measured:
    """The row of a rollout that has run: its errors, its speed, and every experiment."""
    entry, case, config = rollout.entry, shared.case, shared.config
    try:
        if rollout.error is not None:
            raise rollout.error
        sections = [entry.asked, *rollout.sections()]
        if config.run.timing and rollout.repeats is not None:
            sections.append(rollout.repeats.timed(THOROUGH if config.gate.judges_speed else QUICK))
    except (Exception, SystemExit) as error:
        torch.cuda.empty_cache()
        return _Measured(Row.of(entry.asked, failure(error)))
    box = rollout.untimed
    tolerance = _tolerance(box, rollout.output_dtype, shared.check_inputs)
    try:
        for section in _checks_and_probes(tolerance, rollout, shared):
            sections.append(section)  # One by one, so that those before a failure are kept.
        sections.append(_status(rollout, entry.request, shared.reference))
        if rollout.long_episode and shared.long_reference:
            sections.append(_long_figures(Row.of(*sections), rollout.long_episode, shared.long_reference))
        row, opening = Row.of(*sections), rollout.flagged.opening
        if opening is None or shared.reference.sensitivity.dynamics is None:
            return _Measured(row)
        audited = config.matrix.backends or ()
        context = RowContext(
            row, case, box, opening[0], shared.check_inputs, entry.backend, audited, config.run.sweep
        )
        # Experiments that only some rows have. Each gives None where it does not apply.
        stages = (bias_figures, *stages_for(context), sweep) if row.status == "ok" else stages_for(context)
        sections += filter(None, (stage(context) for stage in stages))
    except (Exception, SystemExit) as error:
        return _Measured(Row.of(*sections, _failed_probe(error)))
    row = Row.of(*sections)
    return _Measured(row, replace(context, row=row), tolerance)


def _failed_probe(error: BaseException) -> RowStatus:
    """An error, since without its probes the row could hide a wrong computation or a changed rounding."""
    return RowStatus(status="error", reason=f"the rollout ran but a probe did not ({failure(error).reason})")


def _with_expected(measured: _Measured, expectations: Expectations, stand_in: StandIn) -> Row:
    if measured.context is None or measured.tolerance is None:
        return measured.row
    try:
        row = Row.of(measured.row, expectations.figures(measured.context, measured.tolerance, stand_in))
        return Row.of(row, failing_call(replace(measured.context, row=row)))
    except (Exception, SystemExit) as error:
        return Row.of(measured.row, _failed_probe(error))


def _tolerance(box: BlackBox, output_dtype: str | None, check_inputs: CheckInputs) -> Tolerance:
    """The tolerance of the row's setting. The probes have no say, or a misreading would excuse a fault."""
    implementation, request = box.implementation, box.request
    formats = [request.mode.library.format] * request.mode.is_16_bit
    formats += [format for format in (FP16, BF16) if format.dtype == output_dtype]
    codec = codec_of(request.state_dtype or "fp32")
    formats += [codec.format] if request.state_dtype and not codec.scaled_to else []
    bits = [codec.bits, *(format.bits for format in formats)]
    bits += [each.seen_as[1] for each in implementation.arithmetic.values()]
    dtypes = {getattr(torch, format.dtype) for format in formats or [FP32]}
    return Tolerance(box, check_inputs, min(bits), dtypes)


def _checks_and_probes(tolerance: Tolerance, rollout: RowAccumulator, shared: _Shared) -> Iterator[Section]:
    box, case, check_inputs, config = tolerance.box, shared.case, shared.check_inputs, shared.config
    yield ArithmeticFigures(output_dtype=rollout.output_dtype)
    # The checks come first: they go on where a backend refuses a call, and the probes do not.
    no_gradients = box.implementation.no_gradients or (None if config.run.grad else "--no-grad was given")
    checks = run_checks(tolerance, Usage.of(case, box.implementation), rollout.flagged, no_gradients)
    yield checks

    seen = arithmetic.observe(box, check_inputs)
    yield ArithmeticFigures(products=arithmetic.readings(seen, {}))
    if _ignores_its_state(checks) or box.implementation.no_initial_state:
        yield ArithmeticFigures(reasons=dict.fromkeys(("step_rel_error", "shrink"), _STATE_IGNORED))
    else:
        step_error, shrinks = arithmetic.single_steps(box, check_inputs, seen)
        products = arithmetic.readings(seen, shrinks)
        reasons = {f"products.{n}.shrink": each.reason for n, each in shrinks.items() if each.reason}
        yield ArithmeticFigures(step_rel_error=step_error, products=products, reasons=reasons)
    if config.matrix.executions != [EAGER.name] and not box.implementation.emulated:
        feed = box.like_the_rollout(check_inputs.inputs(box.short_steps), check_inputs.state())
        forward, backward = arithmetic.product_dtypes(box, case.network, feed, not no_gradients)
        yield ArithmeticFigures(forward_dtype=forward, backward_dtype=backward)


def _ignores_its_state(checks: CheckFigures) -> bool:
    """Whether the backend drops the state that it is given, which this workload does not depend on."""
    return "initial_state" in checks.informing_checks


def _status(rollout: RowAccumulator, request: Request, reference: Reference) -> RowStatus:
    if reference.sensitivity.dynamics is None:
        return RowStatus(status="nonfinite", reason="the float64 reference is not finite, or is all zero")
    if (what := rollout.not_finite()) is None:
        return RowStatus(status="ok")
    stored_as = codec_of(request.state_dtype).format if request.state_dtype else None
    in_fp16 = FP16 in (request.mode.library.format, stored_as)
    why = ", perhaps from a value outside fp16's range" if in_fp16 else ""
    return RowStatus(status="nonfinite", reason=f"NaN or infinity in the error of {what}{why}")


def _long_figures(row: Row, episode: DriftAccumulator, reference: Reference) -> LongEpisodeFigures:
    if _ignores_its_state(row) and episode.case.streamed:
        why = f"the long episode takes several calls, and {_STATE_IGNORED}"
    elif episode.error is not None:
        why = f"the long episode did not run ({failure(episode.error).reason})"
        return LongEpisodeFigures(reasons={"long_rel_error": why, "wrong": why})
    elif reference.sensitivity.dynamics is None:
        why = "the long episode's float64 reference is not finite, or is all zero"
    elif doubt := episode.flips.doubt:
        why = f"in the long episode, {doubt}"
    else:
        figures = episode.drift.of_long_episode()
        if not math.isfinite(figures.long_rel_error or 0.0):
            figures.reasons = {"long_rel_error": "the outputs of the long episode are not finite"}
        return figures
    return LongEpisodeFigures(reasons={"long_rel_error": why})


def _as_asked(measured: Row, entry: Entry, implementation: Implementation, shared: _Shared) -> Row:
    """The row of `entry`, from that of its computation, which an earlier entry may have run."""
    is_copy = measured.key != entry.asked.key
    notes = [*implementation.notes, *_notes(measured, implementation, shared)]
    if is_copy and not implementation.emulated:
        notes.append(f"the same run as {measured.mode}")
    what_ran = WhatRan(
        emulated=implementation.emulated,
        upper_bound=implementation.upper_bound,
        ran=implementation.ran,
        same_as=setting(measured) if is_copy else None,
        note="; ".join(notes) or None,
    )
    differs = arithmetic.mismatch(measured.products, measured.output_dtype, implementation, entry.request)
    return Row.of(measured, entry.asked, what_ran, ArithmeticFigures(mismatch=differs))


def _notes(row: Row, implementation: Implementation, shared: _Shared) -> Iterator[str]:
    if row.checks.get("equations") == INCONCLUSIVE.status and (why := row.check_notes.get("equations")):
        yield why
    if implementation.is_function and shared.case.draws[0].inputs.window(0, 1).stored:
        yield "called from each reset to the next, to be given the stored states"
    if shared.reference.sensitivity.exploded:
        yield f"gradients explode over this rollout, so they were checked on {SHORT} steps only"
    fields = {name: f"products.{name}.shrink" for name in row.products}
    unmeasured = {name: row.reasons[field] for name, field in fields.items() if field in row.reasons}
    if unmeasured and shared.case.network.recurrence.product_weights:
        titles = listing(map(product_title, unmeasured), 2)
        verb, why = "has" if len(unmeasured) == 1 else "have", next(iter(unmeasured.values()))
        yield f"the {titles} {verb} no shrink: {why}"
