"""Running an implementation: under autocast or the compiler, with torch's flags pinned, and timed."""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar, cast
from unittest import mock

import torch
from torch import Tensor

from rnncheck.backends.protocol import Implementation, Request
from rnncheck.cells.inputs import LayerInputs, State, Stored, Tensors, as_real, is_continuous
from rnncheck.cells.network import Network
from rnncheck.cells.protocol import Part
from rnncheck.cells.stack import Rollout
from rnncheck.formats.flags import pinned
from rnncheck.formats.modes import Execution

_Function = TypeVar("_Function", bound=Callable[..., Any])


def compiled(execution: Execution, function: _Function) -> _Function:
    """`function` through inductor, if this execution compiles. A graph break is an error."""
    if not execution.compiled:
        return function
    options: dict[str, Any] = {"emulate_precision_casts": execution.keeps_casts}
    return cast(_Function, torch.compile(function, fullgraph=True, dynamic=False, options=options))


@contextmanager
def compiler_settings(execution: Execution) -> Iterator[None]:
    if not execution.compiled:
        yield
        return
    from torch._dynamo import config as dynamo
    from torch._inductor import config as inductor

    # Every cell, dtype and shape of an audit compiles the same few functions again.
    with (
        dynamo.patch(recompile_limit=4096, accumulated_recompile_limit=4096),
        inductor.patch(emulate_precision_casts=execution.keeps_casts),
    ):
        yield


def _short_timings() -> AbstractContextManager[Any]:
    """A context in which Triton's autotuner times each candidate for 25 ms, and not for 125."""
    from triton import testing

    return mock.patch.object(testing, "do_bench", partial(testing.do_bench, warmup=5, rep=20))


@dataclass(frozen=True)
class Cotangent:
    """Gradients are those of ⟨outputs, y⟩ + ⟨final state, state⟩."""

    y: Tensor | None
    state: tuple[Tensor | None, ...] = ()
    """Real, with a last axis of 2 for a complex part. None leaves a part out."""
    of_initial_state: bool = False
    """Usually the initial state asks for no gradient, as in training. That is when some backends go wrong."""

    def first(self, steps: int) -> "Cotangent":
        return replace(self, y=None if self.y is None else self.y[:, :steps])


@dataclass(frozen=True)
class Result:
    """What one call to a backend gave."""

    y: Tensor
    """[B, T, features], and real."""
    state: State
    grads: dict[str, Tensor] = field(default_factory=dict)
    """By the name of the parameter, the input or the part of the initial state."""
    ms: float = 0.0
    peak_bytes: int | None = None


def _timed(call: Callable[[], Result], device: torch.device) -> Result:
    """The call's result, with its milliseconds and, on a GPU, its peak of bytes beyond those held before."""
    with ExitStack() as stack:
        if gc.isenabled():  # As in timeit: a collection costs what the process holds, not what the call does.
            stack.callback(gc.enable)
            gc.disable()
        if device.type != "cuda":
            began = time.perf_counter()
            result = call()
            return replace(result, ms=(time.perf_counter() - began) * 1e3)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda.synchronize(device)
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        start.record(torch.cuda.current_stream(device))
        result = call()
        end.record(torch.cuda.current_stream(device))
        torch.cuda.synchronize(device)
        peak_bytes = torch.cuda.max_memory_allocated(device) - before
        return replace(result, ms=start.elapsed_time(end), peak_bytes=peak_bytes)


def initial_name(part: Part) -> str:
    return f"the initial {part.name}"


class _Bound(torch.nn.Module):
    """A rollout as a module, which is what `functional_call` needs."""

    def __init__(self, network: Network, rollout: Rollout) -> None:
        super().__init__()
        self.network, self.rollout = network, rollout
        self.inner: Any = network.module

    def forward(self, feed: LayerInputs) -> tuple[Tensor, State]:
        return self.rollout(self.network.held_by(self.inner), feed)


class Runner:
    """One implementation on its own copy of a network and a feed, so that it can spoil no other.

    A network that is placed already is taken as it is.
    """

    def __init__(
        self, implementation: Implementation, request: Request, network: Network, feed: LayerInputs
    ) -> None:
        self.implementation, self.request = implementation, request
        if not implementation.is_function:
            feed = network.with_reset_states(feed)
        self.network = network if network.module else network.placed(request.device, implementation.dtype)
        self.feed = network.place(feed, request.device, implementation.dtype)
        assert self.network.module is not None
        self._parameters: Tensors = dict(self.network.module.named_parameters())

    def run(self, cotangent: Cotangent | None = None) -> Result:
        """Forward alone, or with a cotangent forward and backward."""
        implementation = self.implementation
        if cotangent is not None:
            cotangent = self._own_copy(cotangent)
        with (
            pinned(tf32=implementation.tf32, third_party=implementation.third_party),
            compiler_settings(self.request.execution),
            torch.set_grad_enabled(cotangent is not None),
            # On a GPU, backward has a thread of its own, which no signal reaches while a kernel is tuned.
            torch.autograd.set_multithreading_enabled(not implementation.third_party),
            _short_timings() if implementation.tunes_kernels else nullcontext(),
        ):
            if not (self.request.timed or implementation.third_party):  # Others may use streams of their own.
                return self._execute(cotangent)
            return _timed(partial(self._execute, cotangent), self.request.device)

    def _own_copy(self, cotangent: Cotangent) -> Cotangent:
        device, copy = self.request.device, self.implementation.third_party

        def moved(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else tensor.to(device, copy=copy)

        return replace(cotangent, y=moved(cotangent.y), state=tuple(map(moved, cotangent.state)))

    def _execute(self, cotangent: Cotangent | None) -> Result:
        if cotangent is None:
            return Result(*self._forward(self.feed))
        if self.request.execution.transform == "grad":
            return self._func_grad(cotangent)
        return self._autograd(cotangent)

    def _autocast(self, wanted: bool = True) -> AbstractContextManager[Any]:
        execution, mode = self.request.execution, self.request.mode
        if not (wanted and execution.autocasts and mode.is_16_bit):
            return nullcontext()
        dtype = getattr(torch, mode.library.format.dtype)
        return torch.autocast(self.request.device.type, dtype, cache_enabled=execution.weight_cache)

    def _forward(self, feed: LayerInputs) -> tuple[Tensor, State]:
        with self._autocast():
            if self.request.execution.transform == "vmap":
                return self._checked(*self._row_by_row(feed))
            return self._checked(*self.implementation.rollout(self.network, feed))

    def _checked(self, y: Tensor, state: State) -> tuple[Tensor, State]:
        """Refuse results that would broadcast against the reference instead of matching it."""
        if isinstance(y, Tensor) and y.ndim >= 2 and (y.ndim != 3 or y.is_complex()):
            y = as_real(y).reshape(*y.shape[:2], -1)
        outputs = (self.feed.batch, self.feed.steps, self.network.output_size)
        wanted = [outputs, *(tuple(part.shape) for part in self.feed.state)]
        found = [tuple(t.shape) if isinstance(t, Tensor) else type(t).__name__ for t in (y, *state)]
        if found != wanted:
            flipped = [outputs, *((*shape[:-2], *shape[:-3:-1]) for shape in wanted[1:])]
            hint = ": the state is transposed" if found == flipped else ""
            raise ValueError(
                f"the outputs and the final state should have the shapes {wanted}, not {found}{hint}"
            )
        return y, state

    def _fed_leaves(self, cotangent: Cotangent) -> dict[str, Tensor]:
        """What the feed holds that is to be differentiated."""
        leaves = dict(self.feed.inputs)
        if cotangent.of_initial_state:
            names = map(initial_name, self.network.recurrence.state)
            leaves |= dict(zip(names, self.feed.state, strict=True))
        return {name: leaf.detach() for name, leaf in leaves.items() if is_continuous(leaf)}

    def _feed_of(self, leaves: Tensors) -> LayerInputs:
        inputs = {name: leaves.get(name, values) for name, values in self.feed.inputs.items()}
        parts = zip(self.network.recurrence.state, self.feed.state, strict=True)
        state = tuple(leaves.get(initial_name(part), values) for part, values in parts)
        # Within the graph, so that heads which share a key also share its gradient.
        return replace(self.feed, inputs=self.network.recurrence.in_domain(inputs), state=state)

    def _named(self, grads: Tensors, fed_grads: Tensors) -> dict[str, Tensor]:
        return {**grads, **{f"input {name}" if name in grads else name: g for name, g in fed_grads.items()}}

    def _autograd(self, cotangent: Cotangent) -> Result:
        fed = {name: leaf.requires_grad_() for name, leaf in self._fed_leaves(cotangent).items()}
        leaves = self._named(self._parameters, fed)
        y, state = self._forward(self._feed_of(fed))
        if cotangent.y is not None and not y.requires_grad:
            raise ValueError("the outputs carry no gradient; audit a forward-only backend with --no-grad")
        grads: Any
        if pairs := [pair for pair in _pairs(y, state, cotangent) if pair[0].requires_grad]:
            outputs, directions = zip(*pairs, strict=True)
            grads = torch.autograd.grad(
                outputs, list(leaves.values()), directions, allow_unused=True, materialize_grads=True
            )
        else:
            grads = map(torch.zeros_like, leaves.values())
        return Result(y.detach(), tuple(s.detach() for s in state), dict(zip(leaves, grads, strict=True)))

    def _func_grad(self, cotangent: Cotangent) -> Result:
        bound = _Bound(self.network, self.implementation.rollout)
        outside = self.request.execution.autocast_outside

        def loss(weights: Tensors, fed: Tensors) -> tuple[Tensor, tuple[Tensor, State]]:
            named = {f"inner.{name}": weight for name, weight in weights.items()}
            with self._autocast(not outside):
                y, state = self._checked(*torch.func.functional_call(bound, named, (self._feed_of(fed),)))
            terms = [(output * direction).sum() for output, direction in _pairs(y, state, cotangent)]
            return sum(terms[1:], terms[0]), (y, state)

        weights = {name: weight.detach() for name, weight in self._parameters.items()}
        with self._autocast(outside):
            grads, (y, state) = torch.func.grad(loss, (0, 1), has_aux=True)(
                weights, self._fed_leaves(cotangent)
            )
        return Result(y, state, self._named(*grads))

    def _row_by_row(self, feed: LayerInputs) -> tuple[Tensor, State]:
        def one(inputs: Tensors, state: State, marks: Tensors) -> tuple[Tensor, State]:
            row = LayerInputs(
                {name: values[None] for name, values in inputs.items()},
                tuple(part[:, None] for part in state),
                marks["resets"][None] if "resets" in marks else None,
                feed.stored and Stored(feed.stored.states, marks["index"][None]),
            )
            y, final = self.implementation.rollout(self.network, row)
            return y[0], tuple(part[:, 0] for part in final)

        marks = {} if feed.resets is None else {"resets": feed.resets}
        marks |= {"index": feed.stored.index} if feed.stored else {}
        return torch.vmap(one, in_dims=(0, 1, 0), out_dims=(0, 1))(dict(feed.inputs), feed.state, marks)


def _pairs(y: Tensor, state: State, cotangent: Cotangent) -> list[tuple[Tensor, Tensor]]:
    """Each result that has a cotangent, with that cotangent in its own dtype."""
    pairs = zip((y, *map(as_real, state)), (cotangent.y, *cotangent.state), strict=False)
    return [(output, direction.to(output)) for output, direction in pairs if direction is not None]
