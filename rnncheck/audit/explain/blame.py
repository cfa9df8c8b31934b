"""Attributing a row's error, by switching one source of rounding at a time in emulation."""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial

import torch
from torch import Tensor

from rnncheck.audit.blackbox import BlackBox, relative_error, worst_gradient
from rnncheck.audit.case import Case, Objects
from rnncheck.audit.drift import Drift
from rnncheck.audit.environment import choose_device, isolated, threads_for
from rnncheck.audit.explain import sources
from rnncheck.audit.explain.int8 import explain_int8
from rnncheck.audit.explain.linear import explain_linear
from rnncheck.audit.plan import Entry, plan_audit
from rnncheck.audit.reference import ReferenceSegment, segments
from rnncheck.audit.run import Progress, run_plan
from rnncheck.backends.emulation import ArithmeticModel, emulation
from rnncheck.backends.protocol import TorchForm
from rnncheck.backends.reference import reference, run_plainly
from rnncheck.backends.runner import Result
from rnncheck.cells.gated import Gates, plain_cell
from rnncheck.cells.inputs import LayerInputs
from rnncheck.cells.linear import LinearRecurrence
from rnncheck.cells.mistakes import OtherActivation
from rnncheck.cells.network import Network
from rnncheck.cells.protocol import Layer
from rnncheck.cells.stack import Rollout, run_stack
from rnncheck.config.model import Config
from rnncheck.formats.matmul import ARCHITECTURES
from rnncheck.report import Report
from rnncheck.schema.explanation import HELPS, Explanation, Score, SigmoidBias, Window
from rnncheck.schema.row import Row

# Whether a biased sigmoid is what makes an fp32 row drift in the long episode.
#
# A unit that remembers N steps is multiplied at each of them by a gate near 1. If that gate is too small by
# 1e-8 on average, which is a sixth of an fp32 rounding, the unit ends up too small by N times 1e-8.


_EDGES = torch.arange(3.0, 11.5, 1.0, dtype=torch.float64)
"""Of the ranges of the gate's input, in each of which the bias is taken. Their memories are 20 to 60,000."""
_SAMPLES, _MOST_CALLS = 1 << 16, 128
_SIGNIFICANT = 5
_SHUT = -128.0


def _gate_errors(
    box: BlackBox, cell: Gates, like: Network, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """The keep gate's inputs and relative errors, read from a state of ones that does nothing but decay."""
    first, batch, steps = like.layers[0], box.request.batch, box.short_steps
    params = {name: torch.zeros_like(weight) for name, weight in first.params.items()}
    weights = params["weight_ih"].unflatten(0, (len(cell.gates), -1))[:, :, 0]
    weights[cell.keep_gate] = 3 + 7 * torch.rand(like.recurrence.width, generator=generator)
    if cell.write_gate is not None:
        weights[cell.write_gate] = _SHUT
    x = (1 + torch.rand(batch, 1, 1, generator=generator) / 10).expand(
        -1, steps, first.recurrence.inputs[0].size
    )
    network = Network((Layer(first.recurrence, params),))
    state = tuple(map(torch.ones_like, network.initial_state(batch)))
    kept = box.run(network, LayerInputs({"x": x}, state)).state[-1][0].cpu().double()
    gate_inputs = x[:, 0, :1].double() * weights[cell.keep_gate].double()
    return gate_inputs.flatten(), (kept ** (1 / steps) / gate_inputs.sigmoid() - 1).flatten()


def _long_error(case: Case, device: torch.device, biases: Tensor) -> float | None:
    """Of float64 with these biases in its sigmoid, and no other error."""
    edges, factors = _EDGES.to(device), 1 + torch.nn.functional.pad(biases, (1, 1)).to(device)
    biased = OtherActivation(
        "sigmoid", lambda x: x.sigmoid() * factors[torch.bucketize(x.contiguous(), edges)]
    )
    drift, carried = Drift(1, case.record.batch, case.record.steps), None
    for segment in segments(case, device, grad=False, stepped=False):
        feed = segment.feed_after(carried)
        found = run_plainly(
            partial(run_stack, biased.loop), segment.network, feed, device, dtype=torch.float64
        )
        drift.add(0, segment.start, feed, found.y, segment.expected.y)
        carried = found.state
    return drift.of_long_episode().long_rel_error


def sigmoid_bias(row: Row, box: BlackBox, case: Case) -> SigmoidBias | None:
    """`case` is the long episode, and `box` is the row's backend for it. None if no bias shows."""
    cell = plain_cell(case.network.recurrence)
    all_exact = all(reading.rounding == "exact" for reading in row.products.values())
    if (
        cell is None
        or row.emulated
        or not all_exact
        or row.output_dtype != "float32"
        or not row.long_rel_error
    ):
        return None
    generator = torch.Generator().manual_seed(0)
    calls = min(math.ceil(_SAMPLES / (case.record.batch * case.record.hidden)), _MOST_CALLS)
    samples = [_gate_errors(box, cell, case.network, generator) for _ in range(calls)]
    gate_inputs, errors = map(torch.cat, zip(*samples, strict=True))
    if not abs(errors.mean()) > _SIGNIFICANT * errors.std() / math.sqrt(len(errors)):
        return None
    ranges = torch.bucketize(gate_inputs, _EDGES)
    biases = torch.stack([errors[ranges == number].mean() for number in range(1, len(_EDGES))]).nan_to_num()
    return SigmoidBias(float(errors.mean()), _long_error(case, box.request.device, biases) or 0.0)


# The bit-exact model is thousands of times slower than a matmul, so it gets a corner of the workload.
_WINDOW_ROWS, _WINDOW_STEPS, _WINDOW_PRODUCTS = 4, 128, 1 << 26


@dataclass
class _Explainer:
    case: Case
    device: torch.device
    grad: bool
    scores: dict[Hashable, Score] = field(default_factory=dict)
    windows: dict[ArithmeticModel, float] = field(default_factory=dict)

    def _computed(self) -> Iterable[ReferenceSegment]:
        return segments(self.case, self.device, grad=self.grad, stepped=False)

    @cached_property
    def _kept(self) -> list[ReferenceSegment]:
        return list(self._computed())

    def score(self, model: ArithmeticModel, form: TorchForm) -> Score:
        return self._score((model, form), emulation(model, form), self.grad)

    def _score(self, key: Hashable, rollout: Rollout, grad: bool) -> Score:
        if key not in self.scores:
            record = self.case.record
            drift, carried, grad_error = Drift(record.draws, record.batch, record.steps), None, None
            for segment in self._computed() if self.case.streamed else self._kept:
                feed, cotangent = segment.feed_after(carried), segment.cotangent if grad else None
                found = run_plainly(rollout, segment.network, feed, self.device, cotangent)
                carried = found.state
                drift.add(segment.draw, segment.start, feed, found.y, segment.expected.y)
                if found.grads:
                    grad_error = worst_gradient(found.grads, segment.expected.grads)[1]
            figures = drift.figures("none")
            assert figures.rel_error is not None and figures.gain is not None
            self.scores[key] = Score(figures.rel_error, figures.gain, grad_error)
        return self.scores[key]

    def _architecture(self) -> str:
        major = torch.cuda.get_device_capability(self.device)[0] if self.device.type == "cuda" else 9
        return {8: "sm80", 9: "sm90"}.get(major, "sm100")

    def window(self, model: ArithmeticModel, box: BlackBox) -> Window | None:
        """The accumulator's share, or None where no tensor core has a part."""
        arch, implementation, draw = self._architecture(), box.implementation, self.case.draws[0]
        recurrence = draw.network.recurrence
        names = recurrence.input_products + (recurrence.step_products if implementation.tensor_cores else ())
        exact = sources.on_tensor_cores(model, ARCHITECTURES[arch], names)
        if exact == model or not (box.request.on_gpu or implementation.emulated):
            return None
        per_step = sum(weight.numel() for weight in draw.network.weights() if weight.ndim > 1)
        rows = min(draw.inputs.batch, _WINDOW_ROWS)
        steps = min(draw.inputs.steps, _WINDOW_STEPS, max(8, _WINDOW_PRODUCTS // (rows * per_step or 1)))
        whole = draw.inputs.window(0, steps).copy(self.device)
        feed = whole.rows(rows)
        expected = feed.judged(reference(draw.network, feed, self.device).y)

        def error(result: Result) -> float:
            return relative_error(feed.judged(result.y[:rows]), expected)

        for variant in (exact, model):
            if variant not in self.windows:
                rollout = emulation(variant, implementation.form)
                self.windows[variant] = error(run_plainly(rollout, draw.network, feed, self.device))
        # The backend gets the whole batch, by which it may choose its kernels.
        measured = None if implementation.emulated else error(box.run(draw.network, whole))
        return Window(rows, steps, arch, measured, self.windows[exact], self.windows[model])

    def explain(self, row: Row, entry: Entry) -> Explanation:
        if row.status != "ok" or row.wrong or row.dynamics != "stable":
            return Explanation(row)
        implementation, recurrence = entry.implement(), self.case.network.recurrence
        if isinstance(recurrence, LinearRecurrence) or row.state_dtype:
            return explain_linear(
                row, implementation, recurrence, lambda each: self._score(each, each, False)
            )
        if entry.request.mode.is_quantised:
            return explain_int8(row, implementation, self.case, self.device)
        if (model := sources.model_of(row, implementation, recurrence)) is None:
            return Explanation(row)
        form, variants = implementation.form, sources.without_each_source(model, recurrence)
        if not self.grad:
            variants.pop(sources.BACKWARD, None)
        total, left = (
            self.score(model, form),
            {name: self.score(each, form) for name, each in variants.items()},
        )
        candidates = [name for name in sources.blamable(model) if name in left]
        blamed = min(candidates, key=lambda name: left[name].rel_error, default=None)
        changes = sources.remedies(model, implementation, recurrence, blamed)
        tried = ((advice, self.score(variant, form)) for advice, variant in changes.items())
        remedy = next((pair for pair in tried if pair[1].rel_error <= HELPS * total.rel_error), None)
        window = self.window(model, self.case.box(implementation, entry.request))
        if sources.keeps_nearly_all_bits(model):
            blamed = sources.ACCUMULATOR if window else None
        sigmoid = None
        if long := self.case.long_episode:
            sigmoid = sigmoid_bias(row, long.box(entry.implement(long), entry.request_for(long)), long)
        return Explanation(row, total, left, window, blamed, remedy, sigmoid)


def explain(config: Config, progress: Progress | None = None) -> tuple[Report, list[Explanation]]:
    """Audit `config`, untimed and on one draw unless it asks for more, and explain each row."""
    device = choose_device(config.run.device)
    workloads = [w if w.draws else w.model_copy(update={"draws": 1}) for w in config.workloads]
    config = config.model_copy(
        update={"workloads": workloads, "run": config.run.model_copy(update={"timing": False})}
    )
    explanations: list[Explanation] = []
    with isolated(device):
        layout = plan_audit(config, Objects(), device)
        report = run_plan(layout, device, progress)
        for case, entries in layout.cases:
            explainer = _Explainer(case, device, config.run.grad)
            for entry in entries:
                if progress is not None:
                    progress(len(explanations), len(report.rows), f"explaining {entry.label}")
                with threads_for(device, case.record):
                    explanations.append(explainer.explain(report.rows[len(explanations)], entry))
    return report, explanations
