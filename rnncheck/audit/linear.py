"""Experiments on a linear cell's row: hard corners, each head's error, and prefill against decode.

A user's function for any other cell gets one of them, which is decode.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import wraps

import numpy as np
import torch
from torch import Tensor

from rnncheck import catalog
from rnncheck.audit.blackbox import SHORT, BlackBox, ratio, relative_error
from rnncheck.audit.checks import mistakes
from rnncheck.audit.checks.calls import GROSS, CheckCall
from rnncheck.audit.checks.context import RowContext
from rnncheck.audit.probes import prerounding
from rnncheck.audit.reference import ReferenceSegment
from rnncheck.backends.decoding import Storage, decoding
from rnncheck.backends.emulation import ArithmeticModel, emulation
from rnncheck.backends.kernel import KernelBackend
from rnncheck.backends.operators import KernelError
from rnncheck.backends.protocol import Backend, Implementation, Unsupported
from rnncheck.backends.reference import reference, run_plainly
from rnncheck.backends.runner import Cotangent, Result
from rnncheck.backends.user import find_backend
from rnncheck.cells.custom.flips import Flips
from rnncheck.cells.inputs import LayerInputs, Tensors
from rnncheck.cells.linear import CHUNK, HUGE, NEAR_ONE
from rnncheck.cells.network import Network
from rnncheck.cells.protocol import HardInputs
from rnncheck.errors import summary
from rnncheck.formats.codecs import StateCodec, codec_of
from rnncheck.formats.matmul import Product
from rnncheck.formats.modes import EXACT, MODES, TF32_NEAREST, Arithmetic
from rnncheck.schema.figures import ArithmeticFigures, LinearFigures, Section

_CORNER_STEPS = 320
"""More steps than the longest chunk in use has, which is Mamba-2's 256."""
_CORNER_ROWS = 2
_NAMING_STEPS, _DECODED_STEPS = 16, 32
_TRIED_LOG_DECAYS = [-digits / 10**places for places in range(3, -2, -1) for digits in range(10, 100)]
"""Every log decay of two digits from -0.01 to -990."""
_HUGE_LOG_DECAYS = [-digit * 10.0**power for power in range(3, 9) for digit in range(1, 10)]


@dataclass(frozen=True)
class Corner:
    """A hard corner as a call, with its true outputs."""

    network: Network
    feed: LayerInputs
    expected: Tensor
    judged: slice

    def opening(self, steps: int) -> "Corner":
        return replace(self, feed=self.feed.window(0, steps), expected=self.expected[:, :steps])

    def overflows(self, box: BlackBox, inputs: Tensors, *, backward: bool) -> bool:
        """Whether the outputs, or with `backward` any gradients, are not finite for these inputs."""
        cotangent = Cotangent(torch.ones_like(self.expected)) if backward else None
        found = box.run(self.network, replace(self.feed, inputs=inputs), cotangent)
        return not all(values.isfinite().all() for values in (found.y, *found.grads.values()))


def corners_of(context: RowContext) -> dict[str, Corner]:
    """The cell's hard corners, which all the rows of a case share."""
    network, rows = context.case.network, min(context.case.record.batch, _CORNER_ROWS)

    def as_call(hard: HardInputs) -> Corner:
        alone = Network((hard.layer,))
        feed = LayerInputs(hard.inputs, alone.initial_state(rows)).rearranged(lambda x: x.transpose(0, 1))
        return Corner(alone, feed, reference(alone, feed, context.check_inputs.device).y, hard.judged)

    def plant() -> dict[str, Corner]:
        params, rng = network.layers[0].params, np.random.default_rng(0)
        corners = network.recurrence.corners(params, rng, _CORNER_STEPS, rows)
        return {name: as_call(hard) for name, hard in corners.items()}

    return context.check_inputs.keep(Corner, plant)


def corner_figures(box: BlackBox, corners: dict[str, Corner]) -> LinearFigures:
    """The error in each corner, the known mistake behind a gross one, and where an overflow starts.

    A user's backward pass must be finite there too.
    """
    implementation, errors, named = box.implementation, {}, {}
    backward = implementation.is_opaque and box.request.grad and not implementation.no_gradients
    for name, corner in corners.items():
        y, steps = box.run(corner.network, corner.feed).y, corner.judged
        overflows = backward and corner.overflows(box, corner.feed.inputs, backward=True)
        is_finite = y.isfinite().all() and not overflows
        errors[name] = relative_error(y[:, steps], corner.expected[:, steps]) if is_finite else math.nan
        if errors[name] > GROSS and implementation.third_party:
            opening = CheckCall(corner.network, corner.feed.window(0, _NAMING_STEPS), box.request.device)
            named[name] = mistakes.name_mistake(mistakes.of_equations, opening, y[:, :_NAMING_STEPS], 0.0)
    figures = LinearFigures(
        corner_errors=dict(errors), corner_mistakes={n: words for n, words in named.items() if words}
    )
    if not all(map(math.isfinite, errors.values())):
        figures.overflow_log_decay = overflow_log_decay(box, corners, backward=backward)
    return figures


def overflow_log_decay(box: BlackBox, corners: dict[str, Corner], *, backward: bool) -> float | None:
    """The mildest log decay that makes a result not finite: at every step, or else in the huge corner."""
    slow = corners[NEAR_ONE]
    recurrence, params = slow.network.recurrence, slow.network.layers[0].params

    def at_every_step(log_decay: float) -> bool:
        inputs = recurrence.with_log_decays(params, slow.feed.inputs, torch.tensor(log_decay))
        return slow.overflows(box, inputs, backward=backward)

    def when_bounded(log_decay: float) -> bool:
        inputs = recurrence.bounded(params, log_decay).in_domain(corners[HUGE].feed.inputs)
        return corners[HUGE].overflows(box, inputs, backward=backward)

    if recurrence.gate is None:
        return None
    first = bisect_left(_TRIED_LOG_DECAYS, True, key=at_every_step)
    if first < len(_TRIED_LOG_DECAYS):
        return _TRIED_LOG_DECAYS[first] if first else None
    # There it is down to how sums happen to round, so bisection would not do.
    return next(filter(when_bounded, _HUGE_LOG_DECAYS), None) if HUGE in corners else None


class HeadErrors:
    """The errors of a linear recurrence's heads, summed a segment at a time. Other cells have none."""

    def __init__(self, network: Network) -> None:
        self.heads = network.recurrence.heads if network.recurrence.is_linear else 0
        self.directions = network.directions
        self.squares = torch.zeros(3, self.heads, dtype=torch.float64)
        """The summed squares of the errors, of the output's own rounding, and of the true outputs."""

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
    """A row's products as a model. torch's own 16-bit ones round their results too, unlike a kernel's."""
    is_torchs = arithmetic and not (implementation.third_party or implementation.emulated)
    products = tuple((name, Product.all_in(each)) for name, each in arithmetic.items())
    return ArithmeticModel(products, implementation.dtype if is_torchs else torch.float32, wide_state=True)


def confirmed(box: BlackBox, network: Network, feed: LayerInputs) -> Iterator[str]:
    """The products that are seen to run as they were set: no other arithmetic comes nearly as close."""
    implementation, found = box.implementation, box.run(network, feed).y

    def distance(arithmetic: Mapping[str, Arithmetic]) -> float:
        rollout = emulation(model_of(arithmetic, implementation), implementation.form)
        emulated = run_plainly(rollout, network, feed, box.request.device, dtype=implementation.dtype)
        return relative_error(found, emulated.y)

    asked = dict(implementation.arithmetic)
    as_set = distance(asked)
    for name, arithmetic in asked.items():
        rivals = [distance(asked | {name: each}) for each in _RIVALS if each.seen_as != arithmetic.seen_as]
        if as_set < _CLEARLY * min(rivals):
            yield name


_SERVED_STEPS, _SERVED_WITHOUT_DECODE = 4096, 128
"""A kernel for many steps may be slow to take one, and nobody decodes with it."""


@dataclass(frozen=True)
class Server:
    """A row's backend with its other half."""

    prefill: BlackBox
    decode: BlackBox
    partner: str
    may_only_decode: bool = False
    """Whether the backend was asked only to decode, so that it need not take a longer call."""


def _stepped(box: BlackBox) -> BlackBox:
    """`box`, called for one step at a time with an fp32 state."""
    carrying = replace(box.implementation, no_initial_state=None, no_final_state=None)
    return replace(box, implementation=decoding(carrying, box.request, "fp32"))


def _only_prefills(backend: Backend) -> bool:
    return isinstance(backend, KernelBackend) and backend.decode is None


def _has_decode_kernel(backend: Backend) -> bool:
    return isinstance(backend, KernelBackend) and backend.decode is not None


def server_of(name: str, backend: Backend, box: BlackBox, audited: Collection[str]) -> Server:
    """The row's server. A backend with no partner prefills in one call, and decodes in a call a step."""
    missing = box.implementation.no_initial_state or box.implementation.no_final_state
    if missing and not _has_decode_kernel(backend):
        raise Unsupported(missing)
    entry, request = catalog.BACKENDS.get(name), replace(box.request, state_dtype=None, state_every=1)
    if entry is None or entry.partner is None:
        if box.request.state_dtype:
            try:
                whole = replace(box, implementation=backend(request), request=request)
            except KernelError as error:
                raise Unsupported(f"it takes only one step at a time ({error})") from None
            return Server(whole, box, name, may_only_decode=True)
        return Server(box, _stepped(box), name)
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


def _to_serve(network: Network, feed: LayerInputs) -> LayerInputs:
    """`feed` without the steps at its end that are padding in every row. Raises if it cannot be served."""
    if network.bidirectional:
        raise Unsupported("a bidirectional network cannot decode")
    steps = feed.steps if feed.valid is None else int(feed.valid.any(0).flip(0).cumsum(0).count_nonzero())
    if steps < 2:
        raise Unsupported("it takes two steps or more")
    return feed.window(0, steps)


def serving_figures(server: Server, network: Network, feed: LayerInputs, expected: Tensor) -> LinearFigures:
    """The errors of each way to serve the last half of `feed`, whose true outputs are `expected`."""
    feed = _to_serve(network, feed)
    half = feed.steps // 2
    late = feed.window(half, feed.steps)
    truth = late.judged(expected[:, half : feed.steps])

    def outputs(box: BlackBox, given: LayerInputs) -> Tensor:
        return late.judged(box.run(network, given).y[:, -late.steps :].to(truth))

    decoded = outputs(server.decode, feed)
    figures = LinearFigures(decode_error=relative_error(decoded, truth), served_with=server.partner)
    try:
        prefilled = outputs(server.prefill, feed)
    except Exception as error:
        if not server.may_only_decode:
            raise
        figures.reasons = {"prefill_decode_gap": f"it takes only one step at a time ({summary(error)})"}
        return figures
    figures.prefill_decode_gap = ratio(float((decoded - prefilled).norm()), float(truth.norm()))
    if server.prefill.implementation.no_final_state:
        return figures
    cached = server.prefill.run(network, feed.window(0, half)).state
    resumed = late.starting_from(tuple(part.to(torch.float32) for part in cached))
    figures.handover_error = relative_error(outputs(server.decode, resumed), truth)
    if not server.prefill.implementation.no_initial_state:
        figures.second_prefill_error = relative_error(outputs(server.prefill, resumed), truth)
    return figures


_Stage = Callable[[RowContext], Section | None]


def _measures(field: str, purpose: str) -> Callable[[_Stage], _Stage]:
    """A decorator for the experiment that measures `field`. If that raises, the row cannot pass."""

    def decorate(experiment: _Stage) -> _Stage:
        @wraps(experiment)
        def stage(context: RowContext) -> Section | None:
            try:
                return experiment(context)
            except Unsupported as error:
                return Section(reasons={field: str(error)})
            except (Exception, SystemExit) as error:
                raised = f"raised {summary(error)}"
                doubt = f"{purpose}, the backend {raised}"
                return Section(reasons={field: f"the experiment {raised}", "wrong": doubt})

        return stage

    return decorate


@_measures("corner_errors", "in a hard corner (--min-log-decay bounds the gates)")
def hard_corners(context: RowContext) -> Section:
    """The errors in the hard corners. Where there is a decode kernel, each is the worse of the two."""
    corners, box = corners_of(context), context.box
    figures = corner_figures(box, corners)
    if not (_has_decode_kernel(context.backend) and box.implementation.is_opaque):
        return figures
    openings = {name: corner.opening(_DECODED_STEPS) for name, corner in corners.items()}
    decoded = corner_figures(_stepped(box), openings)
    errors = figures.corner_errors
    for name, error in decoded.corner_errors.items():
        errors[name] = float(np.maximum(errors[name] or 0.0, error or 0.0))  # NaN wins.
    in_decode = {name: f"in decode, {words}" for name, words in decoded.corner_mistakes.items()}
    figures.corner_mistakes = in_decode | figures.corner_mistakes
    figures.overflow_log_decay = figures.overflow_log_decay or decoded.overflow_log_decay
    return figures


@_measures("overflow_log_decay", "on planted decays")
def overflow(context: RowContext) -> Section:
    """The stage for a row whose rollout was not finite, which gets no other."""
    backward = "grad_rel_error" in context.row.not_finite
    log_decay = overflow_log_decay(context.box, corners_of(context), backward=backward)
    return LinearFigures(overflow_log_decay=log_decay)


@_measures("rounded_inputs", "on a probe's inputs")
def rounded_inputs(context: RowContext) -> Section:
    """The formats that the inputs and the state pass through."""
    box, network = context.box, context.case.network
    probe, implementation = prerounding.input_probe(box, network), box.implementation
    in_prefill = prerounding.rounded_inputs(probe)
    figures = LinearFigures(rounded_inputs=in_prefill, state_format=prerounding.state_format(probe))
    # A user's function may call another kernel when it is given a single step.
    if implementation.is_opaque and not _only_prefills(context.backend):
        in_decode = prerounding.rounded_inputs(replace(probe, box=_stepped(box)))
        figures.rounded_in_decode = dict(sorted(in_decode.items() - in_prefill.items()))
    return figures


@_measures("prefill_decode_gap", "in prefill and decode")
def prefill_and_decode(context: RowContext) -> Section:
    server = server_of(context.row.backend, context.backend, context.box, context.audited)
    is_brief = _only_prefills(context.backend) and not context.row.state_dtype
    first, steps = context.first, _SERVED_WITHOUT_DECODE if is_brief else _SERVED_STEPS
    return serving_figures(server, first.network, first.feed.window(0, steps), first.expected.y)


@_measures("decode_error", "in calls of one step")
def decode_alone(context: RowContext) -> Section | None:
    """The error of a user's function in calls of one step, for which it may have a kernel of its own.

    That is how a policy collects. Such a kernel may round its state, which builds up too slowly for a check.
    """
    row, box, first = context.row, context.box, context.first
    cannot_pass = row.wrong or "wrong" in row.reasons
    drops_its_state = {"initial_state", "split"} & set(row.informing_checks)
    if not box.is_users or cannot_pass or drops_its_state:
        return None
    feed, expected = _to_serve(first.network, first.feed.window(0, _SERVED_STEPS)), first.expected
    if feed.steps < first.feed.steps:  # Flips are looked for in the final state too.
        expected = reference(first.network, feed, box.request.device)
    found = _stepped(box).run(first.network, feed)
    judged = Flips().left_out(first.network, feed, found, expected, goes_on=False).judged
    decoded, truth = (judged(result.y)[:, feed.steps // 2 :] for result in (found, expected))
    return LinearFigures(decode_error=relative_error(decoded, truth), served_with=row.backend)


def decoded_state_format(context: RowContext) -> str | None:
    """The 16-bit format in which `decode_alone` gets its states back, unless the mode is 16-bit itself."""
    if context.row.decode_error is None or context.box.request.mode.is_16_bit:
        return None
    network, feed = context.first.network, context.first.feed.window(0, SHORT)
    return prerounding.state_format(prerounding.PreRoundingProbe(_stepped(context.box), network, feed))


@_measures("state_underflow", "when its state was stored")
def state_range(context: RowContext) -> Section | None:
    """One round trip of the true state, in the row's format and in the same bits with fp32's range."""
    codec, first = codec_of(context.row.state_dtype or "fp32"), context.first
    if codec.with_full_range is None:
        return None
    state = tuple(part.float() for part in first.expected.state)

    def squared_error(codec: StateCodec) -> float:
        stored = Storage.on(state[0].device, codec)(first.network.recurrence.state, state)
        return sum(float((a - b).double().square().sum()) for a, b in zip(stored, state, strict=True))

    error, in_range = squared_error(codec), squared_error(codec.with_full_range)
    return LinearFigures(state_underflow=1 - in_range / error if error > in_range else 0.0)


@_measures("products", "on a probe's inputs")
def chunk_products(context: RowContext) -> Section | None:
    """The readings of a chunked form's own products, which have no weight for a probe to round."""
    box, check_inputs, row = context.box, context.check_inputs, context.row
    recurrence = check_inputs.network.recurrence
    of_chunks = box.implementation.arithmetic.keys() - {*recurrence.input_products, *recurrence.step_products}
    if not of_chunks or row.state_dtype:
        return None
    feed = LayerInputs(check_inputs.inputs(2 * CHUNK), check_inputs.state())
    products = dict(row.products)
    for name in confirmed(box, check_inputs.network, feed):
        rounding, bits = box.implementation.arithmetic[name].seen_as
        reason = row.reasons.get(f"products.{name}.shrink")
        reading = {"rounding": rounding, "bits": bits, "reason": reason}
        products[name] = products[name].model_copy(update=reading)
    return ArithmeticFigures(products=products)


def exact_products(context: RowContext) -> Section:
    return LinearFigures(exact_products=context.box.implementation.exact_products)


def stages_for(context: RowContext) -> tuple[_Stage, ...]:
    """The experiments that suit the row's cell, and how its rollout went."""
    is_ok = context.row.status == "ok"
    if not context.case.network.recurrence.is_linear:
        return (decode_alone,) if is_ok else ()
    if not is_ok:
        return (overflow,)
    return hard_corners, rounded_inputs, prefill_and_decode, state_range, chunk_products, exact_products
