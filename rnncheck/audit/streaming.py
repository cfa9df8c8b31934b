"""An int8 row once more, with one step in each call.

A call's inputs share one scale, so a runtime that is fed frame by frame rounds them otherwise.
"""

import math
from dataclasses import replace
from functools import partial

from rnncheck.audit.blackbox import BlackBox, ratio
from rnncheck.audit.case import Case
from rnncheck.audit.drift import Drift
from rnncheck.audit.reference import ReferenceSegment
from rnncheck.backends.cpu import frame_by_frame
from rnncheck.backends.runner import Result
from rnncheck.cells.inputs import State
from rnncheck.schema.figures import DeployedFigures


class Streaming:
    """Follows a case's segments, which must come in order. It does nothing for a row that is not int8."""

    def __init__(self, box: BlackBox, case: Case) -> None:
        self.case, self.is_quantised = case, box.request.mode.is_quantised
        rollout = partial(frame_by_frame, box.implementation.rollout)
        self.box = replace(box, implementation=replace(box.implementation, rollout=rollout))
        self.drift = Drift(case.record.draws, case.record.batch, case.record.steps)
        self.carried: State | None = None
        self.squared_gap = self.squared_size = 0.0

    def add(self, segment: ReferenceSegment, result: Result) -> None:
        """`result` is what the row gave for this segment in one call."""
        if not self.is_quantised or segment.network.bidirectional:
            return
        feed, expected = segment.feed_after(self.carried), segment.expected.y
        found = self.box.run(segment.network, feed)
        self.carried = found.state
        self.drift.add(segment.draw, segment.start, feed, found.y, expected)
        self.squared_gap += float(feed.judged(found.y.double() - result.y).square().sum())
        self.squared_size += float(feed.judged(expected).square().sum())

    def figures(self) -> DeployedFigures:
        if not self.is_quantised:
            return DeployedFigures()
        if self.carried is None:
            return DeployedFigures(reasons={"stream_rel_error": "a bidirectional RNN cannot be streamed"})
        drift = self.drift.figures("none")
        return DeployedFigures(
            stream_rel_error=drift.rel_error,
            stream_gain=drift.gain,
            stream_gap=math.sqrt(ratio(self.squared_gap, self.squared_size)),
            stream_trend=drift.trend,
            stream_growth=drift.growth,
            stream_curve_rel_error=drift.curve_rel_error,
            whole_call_steps=self.case.call_steps,
        )
