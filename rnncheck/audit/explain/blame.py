"""Attributing a row's error, by switching one source of rounding at a time in emulation."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from rnncheck.audit.blackbox import BlackBox, relative_error, worst_gradient
from rnncheck.audit.case import Case, Objects
from rnncheck.audit.drift import Drift
from rnncheck.audit.environment import choose_device, isolated, threads_for
from rnncheck.audit.explain.models import BACKWARD, Model, StepModel, Subject, candidates
from rnncheck.audit.plain import errors_of, figures_along
from rnncheck.audit.plan import Entry, plan_audit
from rnncheck.audit.reference import Reference, ReferenceSegment, segments
from rnncheck.audit.run import Progress, run_plan
from rnncheck.backends.emulation import ArithmeticModel, emulation
from rnncheck.backends.reference import reference, run_plainly
from rnncheck.backends.runner import Result
from rnncheck.cells.gated import Gates, plain_cell
from rnncheck.cells.inputs import LayerInputs, State
from rnncheck.cells.mistakes import OtherActivation
from rnncheck.cells.network import Network
from rnncheck.cells.protocol import Layer
from rnncheck.cells.stack import run_stack
from rnncheck.config.model import Config
from rnncheck.formats.matmul import ARCHITECTURES, Product, TensorCore
from rnncheck.formats.modes import FP32
from rnncheck.report import Report
from rnncheck.schema.explanation import HELPS, Explanation, Score, SigmoidBias, Window
from rnncheck.schema.row import Row

_ACCUMULATOR = "accumulator"

_EDGES = torch.arange(3.0, 11.5, 1.0, dtype=torch.float64)
"""The edges of the gate's ranges, in each of which the bias is taken. Their memories are 20 to 60,000."""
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
    by_row = 1 + torch.rand(batch, 1, 1, generator=generator) / 10
    x = by_row.expand(-1, steps, first.recurrence.inputs[0].size)
    network = Network((Layer(first.recurrence, params),))
    state = tuple(map(torch.ones_like, network.initial_state(batch)))
    kept = box.run(network, LayerInputs({"x": x}, state)).state[-1][0].cpu().double()
    gate_inputs = x[:, 0, :1].double() * weights[cell.keep_gate].double()
    return gate_inputs.flatten(), (kept ** (1 / steps) / gate_inputs.sigmoid() - 1).flatten()


def _long_error(box: BlackBox, case: Case, biases: Tensor) -> float:
    """The long episode's error in float64 with these biases in its sigmoid, and no other error."""
    device = box.request.device
    edges, factors = _EDGES.to(device), 1 + torch.nn.functional.pad(biases, (1, 1)).to(device)

    def sigmoid(x: Tensor) -> Tensor:
        return x.sigmoid() * factors[torch.bucketize(x.contiguous(), edges)]

    biased = box.in_float64(partial(run_stack, OtherActivation("sigmoid", sigmoid).loop))
    return errors_of(*figures_along(Reference(case, device, is_long=True), biased))["long_rel_error"]


def sigmoid_bias(row: Row, box: BlackBox, case: Case) -> SigmoidBias | None:
    """The bias of a sigmoid that makes an fp32 row drift in `case`, its long episode. None if none shows.

    A unit that remembers N steps is multiplied at each of them by a gate near 1. If that gate is too small by
    1e-8 on average, which is a sixth of an fp32 rounding, the unit ends up too small by N times 1e-8.
    """
    cell = plain_cell(case.network.recurrence)
    all_exact = all(reading.rounding == "exact" for reading in row.products.values())
    ran_in_fp32 = all_exact and row.output_dtype == "float32" and not row.emulated
    if cell is None or not ran_in_fp32 or not row.long_rel_error:
        return None
    generator = torch.Generator().manual_seed(0)
    calls = min(math.ceil(_SAMPLES / (case.record.batch * case.record.hidden)), _MOST_CALLS)
    samples = [_gate_errors(box, cell, case.network, generator) for _ in range(calls)]
    gate_inputs, errors = map(torch.cat, zip(*samples, strict=True))
    if not abs(errors.mean()) > _SIGNIFICANT * errors.std() / math.sqrt(len(errors)):
        return None
    ranges = torch.bucketize(gate_inputs, _EDGES)
    biases = torch.stack([errors[ranges == number].mean() for number in range(1, len(_EDGES))]).nan_to_num()
    return SigmoidBias(float(errors.mean()), _long_error(box, case, biases))


# The bit-exact model is thousands of times slower than a matmul, so it gets a corner of the workload.
_WINDOW_ROWS, _WINDOW_STEPS, _WINDOW_PRODUCTS = 4, 128, 1 << 26


def _keeps_nearly_all_bits(model: ArithmeticModel) -> bool:
    """Whether its operands are split to keep 22 bits, so that only the sums set it apart from ieee."""
    operands = [product.data for product in model.products.values()]
    return any(a.products > 1 for a in operands) and all(a.seen_as[0] == "exact" for a in operands)


def _on_tensor_cores(model: ArithmeticModel, core: TensorCore, names: tuple[str, ...]) -> ArithmeticModel:
    """`model` with these forward products summed bit for bit as `core` sums them."""

    def summed(product: Product) -> Product:
        format = product.data.format
        return product if format == FP32 else replace(product, accumulator=(format, core))

    return model.with_products(summed, *names) if names else model


@dataclass
class _Explainer:
    """The explainer of one case's rows, which share their reference and their models' scores."""

    case: Case
    device: torch.device
    grad: bool
    scores: dict[Model, Score] = field(default_factory=dict)
    windows: dict[ArithmeticModel, float] = field(default_factory=dict)

    def _computed(self) -> Iterable[ReferenceSegment]:
        grad = self.grad and not self.case.network.recurrence.is_linear
        return segments(replace(self.case, known_stable=True), self.device, grad=grad, stepped=False)

    @cached_property
    def _kept(self) -> list[ReferenceSegment]:
        return list(self._computed())

    def score(self, models: Iterable[Model]) -> None:
        """Add these to `scores`, in one pass over the reference, which a long rollout cannot keep."""
        record = self.case.record
        drifts = {m: Drift(record.draws, record.batch, record.steps) for m in models if m not in self.scores}
        if not drifts:
            return
        carried: dict[Model, State] = {}
        grad_errors: dict[Model, float] = {}
        for segment in self._computed() if self.case.streamed else self._kept:
            for model, drift in drifts.items():
                feed = segment.feed_after(carried.get(model))
                cotangent = segment.cotangent if model.has_backward else None
                found = run_plainly(model, segment.network, feed, self.device, cotangent)
                carried[model] = found.state
                drift.add(segment.draw, segment.start, feed, found.y, segment.expected.y)
                if found.grads:
                    grad_errors[model] = worst_gradient(found.grads, segment.expected.grads)[1]
        for model, drift in drifts.items():
            figures = drift.figures("none")
            self.scores[model] = Score(figures.rel_error or 0.0, figures.gain or 0.0, grad_errors.get(model))

    def _architecture(self) -> str:
        major = torch.cuda.get_device_capability(self.device)[0] if self.device.type == "cuda" else 9
        return {8: "sm80", 9: "sm90"}.get(major, "sm100")

    def window(self, model: ArithmeticModel, box: BlackBox) -> Window | None:
        """The accumulator's part of the error, or None where no tensor core has a part."""
        arch, implementation, draw = self._architecture(), box.implementation, self.case.draws[0]
        recurrence = draw.network.recurrence
        names = recurrence.input_products + (recurrence.step_products if implementation.tensor_cores else ())
        exact = _on_tensor_cores(model, ARCHITECTURES[arch], names)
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
        implementation = entry.implement()
        if not (models := candidates(Subject(row, implementation, self.case.network))):
            return Explanation(row)

        def misfit(model: Model) -> float:
            errors = self.scores[model].rel_error, row.rel_error or 0.0
            return max(errors) / min(errors) if min(errors) else math.inf

        self.score(models)
        model = min(models, key=misfit)
        found = self._ablation(row, model)
        if not isinstance(model, StepModel):
            return found
        box = self.case.box(implementation, entry.request)
        found = replace(found, window=self.window(model.arithmetic, box))
        if _keeps_nearly_all_bits(model.arithmetic):
            found = replace(found, blamed=_ACCUMULATOR if found.window else None)
        if long := self.case.long_episode:
            box = long.box(entry.implement(long), entry.request_for(long))
            found = replace(found, sigmoid=sigmoid_bias(row, box, long))
        return found

    def _ablation(self, row: Row, model: Model) -> Explanation:
        """What is left without each of the model's sources, and the cheapest change that helps."""
        sources = {name: each for name, each in model.sources().items() if each != model}
        if not self.grad:
            sources.pop(BACKWARD, None)
        self.score(sources.values())
        total, left = self.scores[model], {name: self.scores[each] for name, each in sources.items()}
        whole_sources = [name for name in left if name != BACKWARD and not name.startswith(" ")]
        blamed = min(whole_sources, key=lambda name: left[name].rel_error, default=None)
        for advice, changed in model.remedies(blamed).items():
            self.score([changed])
            if changed != model and self.scores[changed].rel_error <= HELPS * total.rel_error:
                return Explanation(row, total, left, blamed=blamed, remedy=(advice, self.scores[changed]))
        return Explanation(row, total, left, blamed=blamed)


def explain(config: Config, progress: Progress | None = None) -> tuple[Report, list[Explanation]]:
    """Audit `config`, untimed and on one draw unless it asks for more, and explain each row."""
    device = choose_device(config.run.device)
    workloads = [w if w.draws else w.model_copy(update={"draws": 1}) for w in config.workloads]
    untimed = config.run.model_copy(update={"timing": False})
    config = config.model_copy(update={"workloads": workloads, "run": untimed})
    explanations: list[Explanation] = []
    with isolated(device):
        plan = plan_audit(config, Objects(), device)
        report = run_plan(plan, device, progress)
        for case, entries in plan.cases:
            explainer = _Explainer(case, device, config.run.grad)
            for entry in entries:
                if progress is not None:
                    progress(len(explanations), len(report.rows), f"explaining {entry.label}")
                with threads_for(device, case.record):
                    explanations.append(explainer.explain(report.rows[len(explanations)], entry))
    return report, explanations
