"""The rows of one case, which share its float64 reference."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext

import torch

from rnncheck.audit.blackbox import SHORT
from rnncheck.audit.case import Case
from rnncheck.audit.checks.calls import CheckInputs
from rnncheck.audit.checks.context import BLIND
from rnncheck.audit.plan import Entry
from rnncheck.audit.probes.arithmetic import mismatch
from rnncheck.audit.reference import ReferenceSegment, Sensitivity, segments
from rnncheck.audit.rows.computation import Computation
from rnncheck.audit.rows.long_episode import LongEpisode
from rnncheck.audit.rows.measure import DriftAccumulator, failure
from rnncheck.backends.protocol import Implementation
from rnncheck.config.model import Config
from rnncheck.errors import summary
from rnncheck.schema.figures import ArithmeticFigures, Section
from rnncheck.schema.labels import product_title, setting
from rnncheck.schema.report import Workload
from rnncheck.schema.row import Row, RowStatus, WhatRan
from rnncheck.text import listing


class CaseAudit:
    def __init__(
        self,
        case: Case,
        config: Config,
        device: torch.device,
        say: Callable[[str], None],
        alone: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """Within `alone`, no other process of the audit's is at work on the device."""
        self.case, self.config, self.device, self.say, self.alone = case, config, device, say, alone
        self.check_inputs = CheckInputs(case, device)
        self.long = LongEpisode(case.long_episode, device) if case.long_episode else None
        self.sensitivity = Sensitivity()
        self.planned: list[tuple[Entry, Implementation | RowStatus]] = []
        self.computations: dict[Hashable, Computation] = {}
        self.started: set[Hashable] = set()
        self.finished: dict[Hashable, list[Section]] = {}
        self.kept: list[ReferenceSegment] = []
        self.kept_long: list[ReferenceSegment] = []

    @property
    def record(self) -> Workload:
        """With what the reference has shown so far."""
        found = self.sensitivity
        known = {
            "dynamics": found.dynamics,
            "amplification": found.amplification if found.finite and self.computations else None,
            "horizon": found.horizon if found.finite else None,
            "long_dynamics": self.long and self.long.sensitivity.dynamics,
        }
        return self.case.record.model_copy(update=known)

    def prepare(self, entries: list[Entry]) -> None:
        """Plans the rows, and runs their references."""
        planned = [self._plan(entry) for entry in entries]
        try:
            if self.computations:
                self._run_references()
        except RuntimeError as error:  # Out of memory, or an earlier row has left the GPU unusable.
            lost = failure(RuntimeError(f"the float64 reference could not run ({summary(error)})"))
            planned = [lost if isinstance(plan, Implementation) else plan for plan in planned]
        self.planned = list(zip(entries, planned, strict=True))

    def time_all(self) -> None:
        """In one turn alone, for a process that has company. Otherwise each row is timed when it comes."""
        self._start(list(self.computations), in_company=True)

    def rows(self) -> Iterator[Row]:
        for entry, plan in self.planned:
            yield self._row(entry, plan) if isinstance(plan, Implementation) else Row.of(entry.asked, plan)

    def _plan(self, entry: Entry) -> Implementation | RowStatus:
        try:
            implementation = entry.implement()
            if (key := entry.identity(implementation)) not in self.computations:
                self.computations[key] = Computation(
                    entry, implementation, self.config, self.check_inputs, self.long
                )
        except Exception as error:
            return failure(error)
        return implementation

    def _run_references(self) -> None:
        self.say(f"{self.case.record.cell} float64 reference")
        computations = self.computations.values()
        main = segments(self.case, self.device, grad=self.config.run.grad)
        self.kept = self._kept_or_handed(self._watched(main), [each.measurement for each in computations])
        if self.long:
            self.kept_long = self._kept_or_handed(
                self.long.segments(), [c.long_follower for c in computations if c.long_follower]
            )

    def _watched(self, main: Iterable[ReferenceSegment]) -> Iterator[ReferenceSegment]:
        for segment in main:
            self.sensitivity = segment.sensitivity
            yield segment

    def _kept_or_handed(
        self, reference: Iterable[ReferenceSegment], followers: list[DriftAccumulator]
    ) -> list[ReferenceSegment]:
        """The segments that rows have yet to take. A streamed case keeps none: rows take each in turn."""
        if not self.case.streamed:
            return list(reference)
        record = followers[0].case.record
        for segment in reference:
            self.say(f"{record.cell} draw {segment.draw + 1}, step {segment.start:,} of {record.steps:,}")
            with nullcontext() if segment.start else self.alone():  # A draw's first call is timed.
                for follower in followers:
                    follower.take(segment)
            if not segment.last:  # Each replayed loop leaves a pool of memory that nothing else can use.
                torch.cuda.empty_cache()
        return []

    def _start(self, keys: list[Hashable], *, in_company: bool = False) -> None:
        """Warms these computations up, and times them."""
        computations = [self.computations[key] for key in keys]
        self.started.update(keys)
        for computation in computations:
            computation.warm_up(self.kept, in_company=in_company)
        with self.alone():  # Also with nothing to time: the kernels are compiled by then.
            for computation in computations:
                if computation.is_timed:
                    self._say_row(computation.entry, computation.measurement.box.implementation)
                    computation.time()

    def _say_row(self, entry: Entry, implementation: Implementation) -> None:
        self.say(entry.label + (" (compiles and tunes for minutes)" if implementation.slow_start else ""))

    def _row(self, entry: Entry, implementation: Implementation) -> Row:
        self._say_row(entry, implementation)
        computation = self.computations[key := entry.identity(implementation)]
        if key not in self.started:
            self._start([key])
        if key not in self.finished:
            self.finished[key] = computation.finish(self.kept_long, self.sensitivity)
        row = Row.of(entry.asked, *self.finished[key])
        first = None if computation.entry is entry else computation.entry.asked
        notes = [*implementation.notes, *self._notes(row, implementation)]
        if first and not implementation.emulated:
            notes.append(f"the same run as {first.mode}")
        what_ran = WhatRan(
            emulated=implementation.emulated,
            upper_bound=implementation.upper_bound,
            ran=implementation.ran,
            same_as=setting(first) if first else None,
            note="; ".join(notes) or None,
        )
        differs = ArithmeticFigures(
            mismatch=mismatch(row.products, row.output_dtype, implementation, entry.request)
        )
        return Row.of(entry.asked, *self.finished[key], what_ran, differs)

    def _notes(self, row: Row, implementation: Implementation) -> Iterator[str]:
        if row.checks.get("equations") == BLIND.status and (why := row.check_notes.get("equations")):
            yield why
        if implementation.is_function and self.case.draws[0].inputs.window(0, 1).stored:
            yield "called from each reset to the next, to be given the stored states"
        if self.sensitivity.exploded:
            yield f"gradients explode over this rollout, so they were checked on {SHORT} steps only"
        fields = {name: f"products.{name}.shrink" for name in row.products}
        unmeasured = {name: row.reasons[field] for name, field in fields.items() if field in row.reasons}
        if unmeasured and self.case.network.recurrence.product_weights:
            titles = listing(map(product_title, unmeasured), 2)
            verb, why = "has" if len(unmeasured) == 1 else "have", next(iter(unmeasured.values()))
            yield f"the {titles} {verb} no shrink: {why}"
