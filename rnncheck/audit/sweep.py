"""A linear cell's row at the sizes where kernels break, and the smallest call that shows a fault."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import torch

from rnncheck import catalog
from rnncheck.audit.checks import mistakes
from rnncheck.audit.checks.calls import CheckCall
from rnncheck.audit.checks.context import RowContext
from rnncheck.audit.checks.tolerance import MARGIN
from rnncheck.audit.failing_call import save_call
from rnncheck.audit.reference import TF32_UNIT
from rnncheck.backends.kernel import KernelBackend
from rnncheck.backends.operators import KernelError
from rnncheck.backends.runner import Cotangent, Result
from rnncheck.cells.inputs import LayerInputs
from rnncheck.cells.network import Network, RandomInputs, draw_cotangent, draw_network
from rnncheck.cells.protocol import Sizes
from rnncheck.errors import summary
from rnncheck.schema.figures import CheckFigures, Section
from rnncheck.schema.row import Row
from rnncheck.text import listing

Size = tuple[int, int]
"""K and V."""
Kind = Literal["zeros", "state", "backward", "resets"]
"""A call starts from zeros, or from a state, which may come with a backward pass and then with resets too."""

SIZES = ((7, 13), (33, 17), (64, 64), (32, 128), (128, 64), (128, 128))
_CHUNKS = (16, 32, 64, 128)
LENGTHS = (1, 2, *(chunk + offset for chunk in _CHUNKS for offset in (-1, 0, 1)))
_WHOLE_CHUNKS = 256
_CLEARLY = 3
_LEAST_FAULT, _SURE_FAULT = 1e-4, 0.1


@dataclass(frozen=True)
class _Shape:
    """All that tells one of the sweep's calls from another."""

    size: Size
    steps: int
    kind: Kind
    rows: int = 2

    def __str__(self) -> str:
        more = {"zeros": "", "resets": ", with resets"}.get(self.kind, ", from a state")
        return f"B={self.rows}, T={self.steps}, K={self.size[0]}, V={self.size[1]}{more}"


class _Fault(NamedTuple):
    words: str
    is_marginal: bool = False
    """Whether it is so near its allowance that a shorter or smaller call may pass by chance."""


def _own_size(network: Network) -> Size:
    sizes = network.recurrence.sizes
    return sizes["key_size"], sizes.get("value_size", network.recurrence.width)


def _call(like: Network, shape: _Shape, device: torch.device) -> CheckCall:
    """A call that is the first rows and steps of any larger one of its size and kind."""
    recurrence, (key_size, value_size), longest = like.recurrence, shape.size, _WHOLE_CHUNKS
    key_heads = recurrence.sizes.get("key_heads")
    sizes = Sizes(1, value_size, recurrence.heads, key_size, key_heads, recurrence.repeats)
    network = like.first_layer()
    if shape.size != _own_size(like):
        network = draw_network(catalog.load(catalog.CELLS[recurrence.name]), sizes, 1, "default", 0, 0)
    network = network.bounded(recurrence.steepest_log_decay)
    (state,) = network.initial_state(2)
    state = state if shape.kind == "zeros" else draw_cotangent(state.shape, 0)
    inputs = RandomInputs(network.recurrence, (state,), longest, 0.0, 0, 0).window(0, longest).inputs
    resets = torch.stack([torch.arange(longest) % period == 1 for period in (69, 32)])
    feed = LayerInputs(inputs, (state,), resets if shape.kind == "resets" else None)
    return CheckCall(network, feed.window(0, shape.steps).rows(shape.rows), device)


@dataclass(eq=False)
class _Sweep:
    context: RowContext
    declined: dict[Size, str] = field(default_factory=dict)
    accepted: set[Size] = field(default_factory=set)
    _faults: dict[_Shape, _Fault | None] = field(default_factory=dict)

    def _demands(self, check: str) -> bool:
        row = self.context.row
        return row.checks.get(check) != "not checked" and check not in row.informing_checks

    def call(self, shape: _Shape) -> CheckCall:
        """The call of this shape, which the rows that have the same abilities share."""
        shared, box = self.context.check_inputs, self.context.box
        takes_state, gives_state = box.takes_state, box.gives_state
        has_gradients = box.request.grad and not box.implementation.no_gradients
        backward = has_gradients and shape.kind in ("backward", "resets")
        of_states = backward and self._demands("state_gradients")

        def make() -> CheckCall:
            call = _call(shared.network, shape, shared.device)
            if not takes_state:
                call.feed = call.feed.starting_from(call.network.initial_state(shape.rows))
            if backward:
                y = draw_cotangent((shape.rows, shape.steps, call.network.output_size), 1)
                final = (draw_cotangent(call.feed.state[0].shape, 2),) if of_states and gives_state else ()
                call.cotangent = Cotangent(y, final, of_initial_state=of_states and takes_state)
            return call

        return shared.keep((shape, takes_state, gives_state, backward, of_states), make)

    @property
    def allowed(self) -> float:
        """A multiple of the row's own error. If that is a fault's, then of its mode's rounding."""
        row, rounding = self.context.row, 2.0 ** -(self.context.box.request.mode.library.format.bits + 1)
        usual = max(row.rel_error or 0.0, row.grad_rel_error or 0.0)
        if row.wrong or MARGIN * usual > _SURE_FAULT:
            usual = max(rounding, TF32_UNIT)
        return max(MARGIN * usual, _LEAST_FAULT)

    def result(self, shape: _Shape) -> Result:
        call = self.call(shape)
        return self.context.box.run(call.network, call.feed, call.cotangent)

    def fault(self, shape: _Shape) -> _Fault | None:
        """What is wrong in the call of this shape, if anything is."""
        if shape not in self._faults:
            self._faults[shape] = self._fault(shape)
        return self._faults[shape]

    def _fault(self, shape: _Shape) -> _Fault | None:
        try:
            call, found = self.call(shape), self.result(shape)
        except Exception as error:
            is_refusal = isinstance(error, KernelError) and error.is_refusal
            if not (is_refusal or isinstance(error, AssertionError | NotImplementedError)):
                return _Fault(f"it fails ({summary(error.__cause__ or error)})")
            self.declined.setdefault(shape.size, f"T={shape.steps}: {summary(error.__cause__ or error)}")
            return None
        self.accepted.add(shape.size)
        errors = {"the outputs are": float(call.step_errors(found).max())}
        if self.context.box.gives_state:
            errors["the final state is"] = float(call.final_errors(found))
        for name, error_of_gradient in call.gradient_errors(found.grads).items():
            errors[f"the gradient of {name} is"] = error_of_gradient
        for what, size in errors.items():
            if not size <= self.allowed:
                how = f"off by {size:.1e}" if math.isfinite(size) else "not finite"
                return _Fault(f"{what} {how}", size < _CLEARLY * self.allowed)
        return None

    def shapes(self, size: Size) -> Iterator[_Shape]:
        """The calls at one size, the shortest first."""
        for steps in LENGTHS:
            yield _Shape(size, steps, "backward")
            if steps in (1, 33):  # A call with no backward pass may take other kernels, as decode does.
                yield from (_Shape(size, steps, "zeros"), _Shape(size, steps, "state"))
            if steps in (2, 33, 129) and self._demands("resets"):
                yield _Shape(size, steps, "resets")

    def smallest(self, shape: _Shape) -> _Shape:
        """A call that fails as `shape` does, with as little in it as was found to be needed."""
        kinds: list[Kind] = ["zeros", "state", "backward", shape.kind]
        shape = next(filter(self.fault, (replace(shape, kind=kind) for kind in kinds)))
        shape = next(filter(self.fault, (replace(shape, steps=n + 1) for n in range(shape.steps))))
        return replace(shape, rows=1) if self.fault(replace(shape, rows=1)) else shape

    def known_mistake(self, shape: _Shape) -> str | None:
        """The mistake in the equations, the state or the resets that gives this call's outputs."""
        kind = {"zeros": mistakes.of_equations, "resets": mistakes.of_resets}.get(shape.kind)
        longer = replace(shape, steps=max(shape.steps, 8))  # Several mistakes agree on the first step.
        if not (self.fault(longer) or _Fault("")).words.startswith("the outputs"):
            return None
        found = self.result(longer).y
        return mistakes.name_mistake(
            kind or mistakes.of_initial_states, self.call(longer), found, self.allowed
        )

    def likely_mistake(self, shape: _Shape, sizes: list[Size]) -> str | None:
        """The mistake that the sizes and the lengths at which the row fails point to."""
        failing = [size for size in sizes if self.fault(replace(shape, size=size, rows=2))]
        working = [size for size in sizes if size not in failing and size in self.accepted]
        if working and all(k % 2 or v % 2 for k, v in failing):
            return "it mishandles a K or V that does not fill its last block, as with a missing mask"
        if any(k == v for k, v in working) and all(k != v for k, v in failing) and len(failing) > 1:
            return "it takes K for V somewhere, as in a stride"
        if working:
            places = listing(f"{k} by {v}" for k, v in failing)
            return f"the fault is in a path or a block size that is taken only where K by V is {places}"
        if shape.kind == "resets":
            return None
        if not self.fault(replace(shape, steps=_WHOLE_CHUNKS)):
            is_decode = shape.steps == 1 and not self.fault(replace(shape, steps=2))
            return "its path for one step is wrong" if is_decode else "it mishandles a chunk that is not full"
        if shape.steps - 1 in _CHUNKS:
            return f"it carries the state wrongly from one chunk of {shape.steps - 1} steps to the next"
        return "it has the wrong strides between rows" if shape.rows > 1 else None


def _held_to_its_signature(backend: KernelBackend, context: RowContext) -> Row:
    """A kernel's row, in which whatever the kernel accepts must be right, used by the workload or not."""
    row, spared = context.row, [] if backend.state_gradients else ["state_gradients"]
    failing = [check for check in row.informing_checks if check not in spared]
    wrong = row.wrong or next((row.check_notes[check] for check in failing), None)
    if failing == ["state_gradients"] and not row.wrong:
        wrong = f"{wrong} (if that is meant, give as_backend state_gradients=False)"
    if ignored := backend.ignored(context.box.request):
        cause = f"it accepts {listing(ignored)} and ignores {'them' if ignored[1:] else 'it'}"
        wrong = f"{cause}: {wrong}" if wrong else cause
    informing = [check for check in row.informing_checks if check in spared]
    return row.model_copy(update={"wrong": wrong, "informing_checks": informing})


def sweep(context: RowContext) -> Section | None:
    """The stage for the check of sizes, and for the smallest call that shows a kernel's fault."""
    backend, network = context.backend, context.case.network
    if isinstance(backend, KernelBackend):
        context = replace(context, row=_held_to_its_signature(backend, context))
    row = context.row
    if not (context.sweeps or (row.wrong and isinstance(backend, KernelBackend))):
        return None
    kept = {"wrong", "checks", "check_notes", "informing_checks"}
    figures = CheckFigures(**row.model_dump(include=kept, exclude_none=True))
    if "key_size" not in network.recurrence.sizes or row.state_dtype or context.box.implementation.emulated:
        if context.sweeps:
            figures.checks["sizes"] = "not checked"
            figures.check_notes["sizes"] = "it needs a cell with K and V, no emulation and no state dtype"
        return figures
    run = _Sweep(context)
    sizes = sorted({_own_size(network), *SIZES * context.sweeps}, key=lambda size: (size[0] * size[1], size))
    failing = next((shape for size in sizes for shape in run.shapes(size) if run.fault(shape)), None)
    if failing and (fault := run.fault(shape := run.smallest(failing))):
        mistake = run.known_mistake(shape)
        if not (mistake or fault.is_marginal):
            mistake = run.likely_mistake(shape, sizes)
        figures.failing_call = save_call(run.call(shape).network, run.call(shape).feed)
        wrong = f"with {shape}, {fault.words}"
        if row.wrong:
            wrong = f"{row.wrong}. The smallest call that shows a fault: {wrong}"
        wrong += f". Likely, {mistake}" if mistake and mistake not in wrong else ""
        figures.wrong = f"{wrong}. --inputs {figures.failing_call} repeats that call"
    if context.sweeps:
        was_tried = run.accepted & set(SIZES)
        figures.checks["sizes"] = "violated" if failing else "held" if was_tried else "not checked"
        if declined := [f"K={k}, V={v} ({why})" for (k, v), why in run.declined.items()]:
            figures.check_notes["sizes"] = f"it declines {'; '.join(declined)}"
    return figures
