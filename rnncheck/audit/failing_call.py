"""The inputs file for a kernel that passes every check, and fails in a hard corner or by its excess.

The inputs on which it failed are cut down for as long as an audit of them would still fail.
"""

import math
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rnncheck import atomic
from rnncheck.audit.blackbox import SHORT, BlackBox
from rnncheck.audit.case import Case, Draw
from rnncheck.audit.checks.calls import GROSS
from rnncheck.audit.checks.context import RowContext
from rnncheck.audit.linear import corners_of, server_of
from rnncheck.audit.plain import Errors, errors_of, figures_along, largest, plain_boxes, plain_mode
from rnncheck.audit.reference import FP32_UNIT, Reference
from rnncheck.backends.kernel import KernelBackend
from rnncheck.backends.protocol import Unsupported
from rnncheck.cells.inputs import LayerInputs
from rnncheck.cells.network import Network
from rnncheck.metrics import DEFAULT_MAX_EXCESS
from rnncheck.schema.figures import CheckFigures

_METRICS = ("rel_error", "grad_rel_error", "final_errors", "worst_head_error", "decode_error")
_CLEAR_EXCESS = 4 * DEFAULT_MAX_EXCESS
"""An excess that stays beyond the limit when an audit allows for the luck of a small call."""
_MOST_ROWS = 2


def save_call(network: Network, feed: LayerInputs) -> str:
    """The path of a new inputs file that holds this call. It is in a new folder, so it replaces nothing."""
    inputs = network.recurrence.in_domain(feed.inputs)
    arrays = {**inputs, **network.layers[0].params, "initial_state": feed.state[0][0]}
    arrays |= {} if feed.resets is None else {"resets": feed.resets}
    path = Path(tempfile.mkdtemp(prefix="rnncheck-"), "call.npz")
    with atomic.replacing(path) as file:
        np.savez(file, **{name: values.numpy() for name, values in arrays.items()})  # type: ignore[arg-type]
    return str(path)


@dataclass(frozen=True)
class _Failure:
    """Inputs on which a row failed, and how large an error must be to count as the same failure."""

    network: Network
    feed: LayerInputs
    least_error: float = 0.0
    """Infinite where the results were not finite."""
    least_excess: float = _CLEAR_EXCESS
    grad: bool = True

    def shows_in(self, feed: LayerInputs, context: RowContext) -> bool:
        """Whether the row fails again with `feed` as its workload, beside plain implementations."""
        request, size = context.box.request, {"batch": feed.batch, "steps": feed.steps, "draws": 1}
        case = Case(context.case.record.model_copy(update=size), (Draw(self.network, feed),), feed.steps, 0)
        reference = Reference(case, request.device, grad=request.grad and self.grad)

        def errors(box: BlackBox) -> Errors:
            return errors_of(*figures_along(reference, box))

        found = errors(context.box)
        with suppress(Unsupported):
            server = server_of(context.row.backend, context.backend, context.box, context.audited)
            found["decode_error"] = errors(server.decode)["decode_error"]
        mode = plain_mode(request, context.box.implementation)
        expected = largest(map(errors, plain_boxes(case, mode, request.device)))
        floor = max(expected["rel_error"], 2 * FP32_UNIT)
        return any(
            not error <= max(self.least_error, self.least_excess * max(floor, expected[name]))
            for name, error in found.items()
            if name.partition(".")[0] in _METRICS and math.isfinite(expected.get(name, math.nan))
        )

    def openings(self) -> Iterator[LayerInputs]:
        """Its first rows and steps, the smallest first. Lengths double."""
        whole = LayerInputs(self.feed.inputs, self.feed.layer(0).state, self.feed.resets)
        for doublings in range(max(math.ceil(math.log2(whole.steps / SHORT)), 0) + 1):
            for rows in range(1, min(whole.batch, _MOST_ROWS) + 1):
                yield whole.window(0, SHORT << doublings).rows(rows)


def _failures(context: RowContext) -> Iterator[_Failure]:
    row, case = context.row, context.case
    for name in row.corner_errors:
        overflows = (figure := f"corner_errors.{name}") in row.not_finite
        if overflows or figure in row.unexplained:
            corner = corners_of(context)[name]
            yield _Failure(corner.network, corner.feed, math.inf if overflows else GROSS)
    if row.excess and row.excess > DEFAULT_MAX_EXCESS:
        long = case.long_episode if row.excess_figure == "long_rel_error" else None
        failed = long or case
        feed = failed.draws[0].inputs.window(0, failed.call_steps)
        excess = min(max(row.excess / 2, DEFAULT_MAX_EXCESS), _CLEAR_EXCESS)
        yield _Failure(failed.network.first_layer(), feed, least_excess=excess, grad=long is None)


def failing_call(context: RowContext) -> CheckFigures:
    """The stage that follows the expected errors. A wrong row has its file from the sweep."""
    if not isinstance(context.backend, KernelBackend) or context.row.wrong or context.row.state_dtype:
        return CheckFigures()
    for failure in _failures(context):
        for feed in failure.openings():
            with suppress(Exception):  # A kernel may refuse a size, and the failure stands without a file.
                if failure.shows_in(feed, context):
                    return CheckFigures(failing_call=save_call(failure.network, feed))
    return CheckFigures()
