"""The long episode: forward only and with no resets, so that error has time to build up."""

import math
from collections.abc import Iterable

import torch

from rnncheck.audit.case import Case
from rnncheck.audit.plan import Entry
from rnncheck.audit.reference import ReferenceSegment, Sensitivity, segments
from rnncheck.audit.rows.measure import DriftAccumulator, failure
from rnncheck.schema.figures import LongEpisodeFigures


def without_figures(why: str) -> LongEpisodeFigures:
    return LongEpisodeFigures(reasons={"long_rel_error": why})


class LongEpisode:
    """One reference for all the rows of a case."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case, self.device = case, device
        self.sensitivity = Sensitivity()

    def follower(self, entry: Entry) -> DriftAccumulator:
        """Backends pick their kernels by whether there are resets, so the row is implemented anew."""
        box = self.case.box(entry.implement(self.case), entry.request_for(self.case))
        return DriftAccumulator(box, self.case)

    def segments(self) -> Iterable[ReferenceSegment]:
        for segment in segments(self.case, self.device, grad=False, stepped=False):
            self.sensitivity = segment.sensitivity
            yield segment

    def figures(self, follower: DriftAccumulator) -> LongEpisodeFigures:
        if follower.error is not None:
            return without_figures(f"the long episode did not run ({failure(follower.error).reason})")
        if self.sensitivity.dynamics is None:
            return without_figures("the long episode's float64 reference is not finite, or is all zero")
        figures = follower.drift.of_long_episode()
        finite = math.isfinite(figures.long_rel_error or 0.0)
        return figures if finite else without_figures("the outputs of the long episode are not finite")
