"""What one or more rows compute, from its rollout to its last stage."""

from collections.abc import Iterator, Sequence

import torch

from rnncheck.audit.checks.calls import CheckInputs
from rnncheck.audit.finished import RowContext
from rnncheck.audit.plan import Entry
from rnncheck.audit.reference import ReferenceSegment, Sensitivity
from rnncheck.audit.rows.diagnosis import STATE_IGNORED, diagnose, ignores_its_state
from rnncheck.audit.rows.extras import STAGES
from rnncheck.audit.rows.long_episode import LongEpisode, without_figures
from rnncheck.audit.rows.measure import Measurement, failure
from rnncheck.audit.timing import effort_for
from rnncheck.backends.protocol import Implementation
from rnncheck.config.model import Config
from rnncheck.formats.codecs import STATE_DTYPES
from rnncheck.formats.modes import FP16
from rnncheck.schema.figures import Section
from rnncheck.schema.row import Row, RowStatus


class Computation:
    def __init__(
        self,
        entry: Entry,
        implementation: Implementation,
        config: Config,
        check_inputs: CheckInputs,
        long: LongEpisode | None,
    ) -> None:
        """`entry` is the first of its rows."""
        self.entry, self.config, self.check_inputs, self.long = entry, config, check_inputs, long
        self.case = check_inputs.case
        box = self.case.box(implementation, entry.request)
        self.measurement = Measurement(box, self.case)
        self.long_follower = long.follower(entry) if long else None
        self.untaken: Iterator[ReferenceSegment] = iter(())
        """The segments of the rollout that are left."""

    def warm_up(self, main: Sequence[ReferenceSegment], *, in_company: bool) -> None:
        """`main` are the segments that it has yet to take.

        `in_company`, other processes share the device now and will stand still for `time`. So all that can be
        done beforehand is done, and none of it counts as a sample. A step loop's calls are too slow to spare.
        """
        measurement, self.untaken = self.measurement, iter(main)
        if main:
            measurement.warm_up(main[0])
        if main and in_company and measurement.repeats and not measurement.box.implementation.stepwise:
            for segment in self.untaken:
                measurement.take(segment)
            measurement.repeats.forget_samples()

    @property
    def is_timed(self) -> bool:
        return self.config.run.timing and not self.measurement.box.implementation.emulated

    def time(self) -> None:
        self.measurement.time(self.untaken, effort_for(self.config.gate))

    def finish(self, long: Sequence[ReferenceSegment], sensitivity: Sensitivity) -> list[Section]:
        """`long` are the long episode's segments that it has yet to take."""
        try:
            # Nothing is timed from here on, and a step loop that knows it has a quicker way to the same bits.
            box = self.case.box(self.entry.implement(self.case), self.entry.request_for(self.case))
            if box.is_our_step_loop:
                self.measurement.box = box
            for segment in self.untaken:
                self.measurement.take(segment)
            sections = list(self._of_the_rollout())
        except (Exception, SystemExit) as error:
            torch.cuda.empty_cache()
            return [failure(error)]
        try:
            for section in diagnose(box, self.measurement, self.check_inputs, self.config):
                sections.append(section)  # One by one, so that those before a failure are kept.
            sections.append(self._standing(sensitivity))
            row = Row.of(self.entry.asked, *sections)
            sections += self._of_the_long_episode(row, long)
            if row.status == "ok" and (opening := self.measurement.flagged.opening):
                backends = self.entry.backend, self.config.matrix.backends or ()
                finished = RowContext(row, self.case, box, opening[0], self.check_inputs, *backends)
                sections += filter(None, (stage(finished) for stage in STAGES))
        except (Exception, SystemExit) as error:
            # Without its probes the row could hide a wrong computation or a changed rounding.
            reason = f"the rollout ran but a probe did not ({failure(error).reason})"
            sections.append(RowStatus(status="error", reason=reason))
        return sections

    def _of_the_rollout(self) -> Iterator[Section]:
        measurement = self.measurement
        if measurement.error is not None:
            raise measurement.error
        if measurement.repeats is not None:
            yield measurement.repeats.noise
            yield measurement.rerun_figures()
            yield measurement.throughput
        yield measurement.drift.figures(self.case.record.interval_over)
        yield measurement.gradients
        yield from (tally.figures() for tally in measurement.tallies)

    def _of_the_long_episode(self, row: Row, segments: Sequence[ReferenceSegment]) -> list[Section]:
        if self.long is None or self.long_follower is None:
            return []
        if ignores_its_state(row):
            return [without_figures(f"the long episode takes several calls, and {STATE_IGNORED}")]
        for segment in segments:
            self.long_follower.take(segment)
        return [self.long.figures(self.long_follower)]

    def _standing(self, sensitivity: Sensitivity) -> RowStatus:
        if sensitivity.dynamics is None:
            return RowStatus(status="nonfinite", reason="the float64 reference is not finite, or is all zero")
        if (what := self.measurement.not_finite()) is None:
            return RowStatus(status="ok")
        request = self.entry.request
        stored_as = STATE_DTYPES[request.state_dtype].format if request.state_dtype else None
        in_fp16 = FP16 in (request.mode.library.format, stored_as)
        why = ", perhaps from a value outside fp16's range" if in_fp16 else ""
        return RowStatus(status="nonfinite", reason=f"NaN or infinity in the error of {what}{why}")
