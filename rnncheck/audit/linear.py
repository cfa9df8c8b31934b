"""Experiments on a linear cell's row: hard corners, each head's error, and prefill against decode."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import wraps

import numpy as np
import torch
from torch import Tensor

from rnncheck import catalog
from rnncheck.audit.blackbox import BlackBox, ratio, relative_error
from rnncheck.audit.case import Case
from rnncheck.audit.finished import RowContext
from rnncheck.audit.probes.prerounding import InputProbe
from rnncheck.audit.reference import ReferenceSegment
from rnncheck.backends.chunked import CHUNK, chunked
from rnncheck.backends.decoding import decoding
from rnncheck.backends.emulation import ArithmeticModel, emulation
from rnncheck.backends.protocol import Backend, Implementation, Unsupported
from rnncheck.backends.reference import reference, run_plainly
from rnncheck.backends.runner import Result
from rnncheck.backends.user import find_backend
from rnncheck.cells.inputs import LayerInputs
from rnncheck.cells.linear import LinearRecurrence
from rnncheck.cells.network import Network
from rnncheck.errors import summary
from rnncheck.formats.matmul import Product
from rnncheck.formats.modes import EXACT, MODES, TF32_NEAREST, Arithmetic
from rnncheck.schema.figures import ArithmeticFigures, LinearFigures, ProductReading, Section

_CORNER_STEPS = 320
"""More than the longest chunk in use, which is Mamba-2's 256."""
_CORNER_ROWS = 2


@dataclass(frozen=True)
class Corner:
    network: Network
    feed: LayerInputs
    expected: Tensor


def plant_corners(network: Network, batch: int, device: torch.device) -> dict[str, Corner]:
    recurrence, rows = network.recurrence, min(batch, _CORNER_ROWS)
    assert isinstance(recurrence, LinearRecurrence)
    corners = {}
    drawn = recurrence.corners(network.layers[0].params, np.random.default_rng(0), _CORNER_STEPS, rows)
    for name, (layer, inputs) in drawn.items():
        alone = Network((layer,))
        feed = LayerInputs(inputs, alone.initial_state(rows)).rearranged(
            lambda values: values.transpose(0, 1)
        )
        corners[name] = Corner(alone, feed, reference(alone, feed, device).y)
    return corners


def corner_figures(box: BlackBox, corners: dict[str, Corner]) -> LinearFigures:
    errors = {name: relative_error(box.run(c.network, c.feed).y, c.expected) for name, c in corners.items()}
    return LinearFigures(corner_errors={**errors})


class HeadErrors:
    """Summed a segment at a time. It does nothing for a network that is not a linear recurrence."""

    def __init__(self, box: BlackBox, case: Case) -> None:
        network, recurrence = case.network, case.network.recurrence
        self.heads = recurrence.heads if isinstance(recurrence, LinearRecurrence) else 0
        self.directions = network.directions
        self.squares = torch.zeros(3, self.heads, dtype=torch.float64)
        """Of the errors, of the output's own rounding, and of the true outputs."""

    def add(self, segment: ReferenceSegment, result: Result) -> None:
        if not self.heads:
            return
        feed, found, expected = segment.feed, result.y, segment.expected.y
        for sums, outputs in zip(self.squares, (found, expected.to(found.dtype), None), strict=True):
            values = feed.judged(expected if outputs is None else outputs.to(expected) - expected)
            sums += values.square().sum((0, 1)).view(self.directions, self.heads, -1).sum((0, 2)).cpu()

    def figures(self) -> LinearFigures:
        errors, roundings, sizes = self.squares
        if not sizes.any():
            return LinearFigures()
        figures = LinearFigures(output_floor=math.sqrt(ratio(float(roundings.sum()), float(sizes.sum()))))
        if self.heads > 1:
            by_head = torch.where(sizes > 0, errors / sizes, 0.0).sqrt()
            figures.worst_head, figures.worst_head_error = int(by_head.argmax()), float(by_head.max())
        return figures


_RIVALS = (EXACT, TF32_NEAREST, MODES["tf32"].kernel)
_CLEARLY = 0.7
"""The distance to the arithmetic that was set, over that to the nearest rival, that confirms it."""


def model_of(arithmetic: Mapping[str, Arithmetic], implementation: Implementation) -> ArithmeticModel:
    """torch's own 16-bit products round their results too. A kernel keeps those in fp32."""
    is_torchs = arithmetic and not (implementation.third_party or implementation.emulated)
    products = tuple((name, Product.all_in(each)) for name, each in arithmetic.items())
    return ArithmeticModel(products, implementation.dtype if is_torchs else torch.float32, wide_state=True)


def confirmed(box: BlackBox, network: Network, feed: LayerInputs) -> dict[str, ProductReading]:
    """The products that are seen to run as they were set: no other arithmetic comes nearly as close."""
    implementation, found = box.implementation, box.run(network, feed).y

    def distance(arithmetic: Mapping[str, Arithmetic]) -> float:
        rollout = emulation(model_of(arithmetic, implementation), implementation.form)
        emulated = run_plainly(rollout, network, feed, box.request.device, dtype=implementation.dtype)
        return relative_error(found, emulated.y)

    asked, readings = dict(implementation.arithmetic), {}
    as_set = distance(asked)
    for name, arithmetic in asked.items():
        rivals = [distance(asked | {name: each}) for each in _RIVALS if each.seen_as != arithmetic.seen_as]
        if as_set < _CLEARLY * min(rivals):
            rounding, bits = arithmetic.seen_as
            readings[name] = ProductReading(rounding=rounding, bits=bits)
    return readings


_SERVED_STEPS = 4096


@dataclass(frozen=True)
class Server:
    """A row's backend with its other half."""

    prefill: BlackBox
    decode: BlackBox
    partner: str


def server_of(name: str, backend: Backend, box: BlackBox, audited: Collection[str]) -> Server:
    """One with no partner in the catalog prefills in one call, and decodes in a call for each step."""
    entry, request = catalog.BACKENDS.get(name), replace(box.request, state_dtype=None)
    if entry is None or entry.partner is None:
        if box.request.state_dtype:
            return Server(replace(box, implementation=backend(request), request=request), box, name)
        return Server(box, replace(box, implementation=decoding(box.implementation, request, "fp32")), name)
    try:
        other = find_backend(entry.partner)(request)
    except Unsupported as error:
        raise Unsupported(f"its other half is {entry.partner}, where {error}") from None
    if other.emulated and not box.implementation.emulated:
        raise Unsupported(f"its other half is {entry.partner}, which needs a GPU in this mode")
    if other.slow_start and entry.partner not in audited:
        raise Unsupported(f"its other half is {entry.partner}, which tunes for minutes: add it to --backends")
    partner = replace(box, implementation=other, request=request)
    return Server(box, partner, entry.partner) if entry.prefills else Server(partner, box, entry.partner)


def serving_figures(server: Server, network: Network, feed: LayerInputs, expected: Tensor) -> LinearFigures:
    """`expected` are the true outputs of `feed`."""
    if network.bidirectional:
        raise Unsupported("a bidirectional network cannot decode")
    steps = feed.steps if feed.valid is None else int(feed.valid.any(0).flip(0).cumsum(0).count_nonzero())
    if steps < 2:
        raise Unsupported("it takes two steps or more")
    feed, half = feed.window(0, steps), steps // 2
    late = feed.window(half, steps)
    truth = late.judged(expected[:, half:steps])
    prefilled, decoded = (
        late.judged(box.run(network, feed).y[:, half:].to(truth)) for box in (server.prefill, server.decode)
    )
    handed_over = tuple(
        part.to(torch.float32) for part in server.prefill.run(network, feed.window(0, half)).state
    )
    continued = server.decode.run(network, late.starting_from(handed_over)).y
    return LinearFigures(
        prefill_decode_gap=ratio(float((decoded - prefilled).norm()), float(truth.norm())),
        handover_error=relative_error(late.judged(continued), truth),
        served_with=server.partner,
    )


_Stage = Callable[[RowContext], Section | None]


def _measures(field: str) -> Callable[[_Stage], _Stage]:
    """Runs an experiment on linear recurrences alone, and gives its failure as the reason for `field`."""

    def decorate(experiment: _Stage) -> _Stage:
        @wraps(experiment)
        def stage(finished: RowContext) -> Section | None:
            if not isinstance(finished.case.network.recurrence, LinearRecurrence):
                return None
            try:
                return experiment(finished)
            except Unsupported as error:
                return Section(reasons={field: str(error)})
            except (Exception, SystemExit) as error:
                return Section(reasons={field: f"the experiment raised {summary(error)}"})

        return stage

    return decorate


@_measures("corner_errors")
def hard_corners(finished: RowContext) -> Section:
    case, check_inputs = finished.case, finished.check_inputs
    call = check_inputs.keep(
        plant_corners, lambda: plant_corners(case.network, case.record.batch, check_inputs.device)
    )
    return corner_figures(finished.box, call)


@_measures("rounded_inputs")
def rounded_inputs(finished: RowContext) -> Section:
    probe = InputProbe(finished.box, finished.case.network)
    return LinearFigures(rounded_inputs=probe.rounded_inputs(), state_format=probe.state_format())


@_measures("rounded_in_decode")
def rounded_in_decode(finished: RowContext) -> Section | None:
    """A user's function may call another kernel when it is given a single step."""
    box, network = finished.box, finished.case.network
    if not box.implementation.is_function:
        return None
    stepped = replace(box, implementation=decoding(box.implementation, box.request, "fp32"))
    in_prefill, in_decode = (InputProbe(each, network).rounded_inputs() for each in (box, stepped))
    return LinearFigures(rounded_in_decode=dict(sorted(in_decode.items() - in_prefill.items())))


@_measures("prefill_decode_gap")
def prefill_and_decode(finished: RowContext) -> Section:
    server = server_of(finished.row.backend, finished.backend, finished.box, finished.audited)
    first = finished.first
    return serving_figures(server, first.network, first.feed.window(0, _SERVED_STEPS), first.expected.y)


@_measures("products")
def chunk_products(finished: RowContext) -> Section | None:
    box, check_inputs, row = finished.box, finished.check_inputs, finished.row
    if box.implementation.form is not chunked or not box.implementation.arithmetic or row.state_dtype:
        return None
    feed = LayerInputs(check_inputs.inputs(2 * CHUNK), check_inputs.state())
    products = dict(row.products)
    for name, seen in confirmed(box, check_inputs.network, feed).items():
        reason = row.reasons.get(f"products.{name}.shrink")
        products[name] = products[name].model_copy(
            update={"rounding": seen.rounding, "bits": seen.bits, "reason": reason}
        )
    return ArithmeticFigures(products=products)


@_measures("exact_products")
def cure(finished: RowContext) -> Section:
    return LinearFigures(exact_products=finished.box.implementation.exact_products)


LINEAR_STAGES = (hard_corners, rounded_inputs, rounded_in_decode, prefill_and_decode, chunk_products, cure)
