"""`as_backend`: a user's kernel as a backend, with what its signature and a few trial calls show of it."""

import inspect
import re
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rnncheck import catalog
from rnncheck.backends.operators import (
    OPTIONS,
    KernelError,
    Operator,
    keywords_for,
    names_q_k_and_v,
    parameters_of,
    takes_any_keyword,
)
from rnncheck.backends.protocol import Implementation, Request, Unsupported, substitution, with_one_mode
from rnncheck.backends.reference import reference
from rnncheck.cells.inputs import LayerInputs, State, Tensors
from rnncheck.cells.network import RandomInputs
from rnncheck.cells.protocol import Layer
from rnncheck.cells.stack import run_stack
from rnncheck.errors import InputError, summary
from rnncheck.formats.flags import pinned
from rnncheck.formats.modes import EAGER

Function = Callable[..., Any]

_SCALE = 2.0
"""The scale that a kernel is given. It is nobody's default, and halving q undoes it exactly."""
_TRIAL_STEPS = 256
"""A length that the chunks in use divide, for each of a trial's two rows."""
_LARGEST_MULTIPLE = 4096
_NOTICEABLE = 0.01
"""The relative change in the outputs that shows an argument to have an effect."""
_NO_BACKWARD = re.compile("not implemented|no autograd formula|modified by an inplace operation")


def _by_position(function: Function) -> list[str]:
    """A wrapper's leading query, key and value. transformers' hands them to fla, which has other names."""
    inner = getattr(function, "func", function)
    code = getattr(getattr(inner, "forward", inner), "__code__", None)
    is_wrapper = code is not None and code.co_flags & inspect.CO_VARARGS
    leading = list(parameters_of(function))[:3]
    return leading if is_wrapper and leading == ["query", "key", "value"] else []


def _on_copies(function: Function, state_is_optional: bool, by_position: list[str], **arguments: Any) -> Any:
    """A call that may write to its arguments. A state of zeros is left to the default, as models leave it."""
    state = arguments.get("initial_state")
    if state_is_optional and state is not None and not (state.requires_grad or state.any()):
        del arguments["initial_state"]
    copies = {name: x.clone() if isinstance(x, Tensor) else x for name, x in arguments.items()}
    leading = [copies.pop(name) for name in by_position]
    return function(*leading, **copies)


@dataclass(frozen=True)
class _Trial:
    """Two rows of inputs, on which a function is called to see what it does."""

    inputs: Tensors
    state: Tensor
    first_outputs: Tensor
    """The true outputs of the first step, from a state of zeros."""

    @classmethod
    def of(cls, request: Request, steps: int) -> "_Trial":
        network = request.network.first_layer()
        feed = RandomInputs(network.recurrence, network.initial_state(2), steps, 0.0, 0, 0).window(0, steps)
        placed = network.place(feed, request.device, request.dtype)
        return cls(placed.inputs, placed.state[0][0], reference(network, feed.window(0, 1), request.device).y)

    def results(self, operator: Operator) -> tuple[Tensor, Tensor | None]:
        return operator.call(self.inputs, self.state, None)

    def has_effect(self, operator: Operator, option: str) -> bool:
        """Whether `option` changes the results. Raises if the function refuses it."""
        inputs, state, bounds = self.inputs, self.state, None
        changed = replace(operator, options=operator.options | {option})
        if option == "cu_seqlens":
            inputs = {name: x.flatten(0, 1)[None] for name, x in inputs.items()}
            bounds = torch.arange(3, device=state.device) * self.inputs["q"].shape[1]
        if option == "scale":
            changed = replace(changed, scale=2 * _SCALE)
        usual = operator.call(inputs, state[: len(inputs["q"])], None)
        found = changed.call(inputs, state + (option == "initial_state"), bounds)
        usual_shapes, shapes = ([getattr(each, "shape", None) for each in pair] for pair in (usual, found))
        if shapes != usual_shapes:
            return True
        return not (found[0] - usual[0]).float().norm() <= _NOTICEABLE * usual[0].float().norm()

    def own_scale(self, operator: Operator) -> float | None:
        """The `scale` of a function that takes none: 1/√K as in fla, or 1, whichever is nearer."""
        ratio = self.results(operator)[0][:, 0].double().norm() / self.first_outputs.norm()
        return None if ratio < self.inputs["q"].shape[-1] ** -0.25 else 1.0

    @torch.enable_grad()
    def lack_of_gradients(self, operator: Operator) -> str | None:
        """Why the function has no backward pass. A backward pass that crashes is left to fail its row."""
        leaves = {name: x.detach().requires_grad_() for name, x in self.inputs.items()}
        try:
            y = operator.call(leaves, self.state, None)[0]
        except KernelError as error:
            return f"it refuses inputs that need gradients ({summary(error.__cause__ or error)})"
        if not y.requires_grad:
            return "its outputs carry no gradient"
        try:
            torch.autograd.grad(y, list(leaves.values()), torch.ones_like(y), allow_unused=True)
        except Exception as error:
            if isinstance(error, NotImplementedError) or _NO_BACKWARD.search(str(error)):
                return f"it has no backward pass ({summary(error)})"
        return None


def _as_tried(operator: Operator, trial: _Trial, *, takes_more: bool, packs: bool) -> Operator:
    """`operator`, with what a trial shows of its options, its final state and its scale.

    `takes_more` says that it has `**kwargs`, which may pass an option on or swallow it.
    """
    named, ignored = operator.options, []
    for option in OPTIONS if takes_more else ():
        with suppress(KernelError):
            wider = replace(operator, options=operator.options | {option})
            if option == "output_final_state":
                operator = operator if trial.results(wider)[1] is None else wider
            elif option not in named and (packs or option != "cu_seqlens"):
                operator = wider if trial.has_effect(operator, option) else operator
    final = trial.results(operator)[1]
    if final is None and "output_final_state" in named:
        ignored.append("output_final_state")
    elif not operator.options & {"initial_state", "output_final_state"}:  # It may return anything else.
        is_state = final is not None and final.shape in (trial.state.shape, trial.state.mT.shape)
        operator = replace(operator, gives_state=is_state)
    else:
        operator = replace(operator, gives_state=final is not None)
    for option in sorted(named & {"scale", "initial_state", *["cu_seqlens"] * packs}):
        with suppress(KernelError):
            ignored += [] if trial.has_effect(operator, option) else [option]
    if "scale" not in operator.options:
        operator = replace(operator, scale=trial.own_scale(operator))
    return replace(operator, ignored=tuple(ignored))


def _form(
    prefill: Operator, decode: Operator | None, layer: Layer, feed: LayerInputs
) -> tuple[Tensor, State]:
    called = decode if decode and feed.steps == 1 and not torch.is_grad_enabled() else prefill
    if "cu_seqlens" in called.ignored:  # It runs through resets, and could not return each episode's state.
        feed = replace(feed, resets=None, stored=None)
    return called.run(feed)


@dataclass(eq=False)
class KernelBackend:
    """The `Backend` that `as_backend` returns."""

    function: Function
    decode: Function | None
    multiple_of: int
    transposes_state: bool
    head_first: bool
    state_gradients: bool
    _tried: dict[Hashable, tuple[Implementation, list[str]]] = field(default_factory=dict, repr=False)

    @property
    def __name__(self) -> str:
        name = _name(self.function)
        return f"own-{name}" if name.lower() in catalog.BACKENDS else name

    def __call__(self, request: Request) -> Implementation:
        return with_one_mode(self._try(request)[0], request)

    def ignored(self, request: Request) -> list[str]:
        """The parameters that the kernels accept and then ignore."""
        return self._try(request)[1]

    def refusal_of(self, request: Request) -> str | None:
        """The words in which a kernel refuses the request's dtype, if one does."""
        try:
            self._try(request)
        except Exception as error:  # Any other is left for the row to report.
            return error.dtype_refusal if isinstance(error, KernelError) else None
        return None

    def _operator(self, function: Function, request: Request) -> Operator:
        keywords = keywords_for(function, _name(function), request.recurrence)
        parameters = parameters_of(function)
        if "head_first" in parameters:
            function = partial(function, head_first=self.head_first)
        state_is_optional = getattr(parameters.get("initial_state"), "default", 0) is None
        return Operator(
            partial(_on_copies, function, state_is_optional, _by_position(function)),
            keywords,
            frozenset(parameters.keys() & OPTIONS),
            _SCALE,
            transposes_state=self.transposes_state,
            head_first=self.head_first,
        )

    def _try(self, request: Request) -> tuple[Implementation, list[str]]:
        request.need_execution([EAGER.name], "a kernel is audited eagerly")
        if request.mode.is_quantised:
            raise Unsupported("a kernel gets q, k and v in the mode's dtype, which int8 does not have")
        cell = request.recurrence.name, request.recurrence.inputs, request.recurrence.steepest_log_decay
        key = cell, request.mode, request.device, request.grad, request.state_dtype
        if key in self._tried:
            return self._tried[key]
        try:
            with (
                pinned(tf32=request.mode.allows_tf32, third_party=True),
                torch.autograd.set_multithreading_enabled(False),
                torch.no_grad(),
            ):
                return self._tried.setdefault(key, self._implement(request))
        except KernelError as error:
            if request.mode.is_16_bit or not error.is_refusal:
                raise
            raise KernelError(f'if it takes only 16 bits, give modes="bf16": {error}') from error.__cause__

    def _implement(self, request: Request) -> tuple[Implementation, list[str]]:
        operator = replace(self._operator(self.function, request), multiple_of=self.multiple_of)
        decode = None
        if self.decode is not None:
            stepper, step = self._operator(self.decode, request), _Trial.of(request, 1)
            decode = _as_tried(stepper, step, takes_more=takes_any_keyword(self.decode), packs=False)
            if not decode.carries_state:
                raise InputError(
                    f"{_name(self.decode)} cannot decode: it must take initial_state, and return the outputs "
                    "and the final state."
                )
        steps = 1 if request.state_dtype else _TRIAL_STEPS
        trial = _Trial.of(request, steps + -steps % self.multiple_of)
        prefill = _as_tried(operator, trial, takes_more=takes_any_keyword(self.function), packs=steps > 1)
        carrier = decode if decode and request.state_dtype else prefill
        if request.state_dtype and not carrier.carries_state:
            raise Unsupported(
                "a stored state needs a kernel that takes an initial state and returns a final one"
            )
        implementation = Implementation(
            partial(run_stack, partial(_form, prefill, decode)),
            dtype=request.dtype,
            tf32=request.mode.allows_tf32,
            notes=substitution(request.mode),
            chunk=None,
            no_gradients=trial.lack_of_gradients(prefill) if request.grad else None,
            no_initial_state=None if "initial_state" in carrier.options else "it takes no initial_state",
            no_final_state=None if carrier.gives_state else "it returns no final state",
            third_party=True,
        )
        return implementation, list(dict.fromkeys(prefill.ignored + (decode.ignored if decode else ())))


def _name(function: Function) -> str:
    inner = function.func if isinstance(function, partial) else function
    return getattr(inner, "__name__", type(inner).__name__)


def as_backend(
    function: Function,
    decode: Function | None = None,
    multiple_of: int | None = None,
    state_layout: str = "kv",
    head_first: bool = False,
    state_gradients: bool = True,
) -> KernelBackend:
    """A backend made of a kernel in flash-linear-attention's convention, which keeps its own signature.

    `function` takes the cell's inputs, such as `q, k, v, g, beta`, and any of `scale`, `initial_state`,
    `output_final_state` and `cu_seqlens`. It returns `(outputs, final_state)`, or the outputs alone. It gets
    q, k and v in the mode's dtype. Bind any other argument with `functools.partial`.

    `decode` is a second such function, for calls of one step. `multiple_of` is a number that T must be a
    multiple of. `state_layout` is "vk" for a state kept as [V, K]. `head_first` is for inputs and outputs
    that are [B, heads, T, ...]. `state_gradients=False` allows a backward pass that leaves the states out.
    """
    for each in (function, *([] if decode is None else [decode])):
        if not callable(each) or isinstance(each, KernelBackend):
            raise InputError(f"as_backend takes a function, not a {type(each).__name__}.")
        parameters = parameters_of(each)
        by_position = any(parameter.kind is parameter.POSITIONAL_ONLY for parameter in parameters.values())
        if by_position or not (names_q_k_and_v(each) or takes_any_keyword(each)):
            raise InputError(
                f"{_name(each)}({', '.join(parameters)}) does not take q, k and v by name, as a kernel in "
                "flash-linear-attention's convention does. Wrap it in a function that does."
            )
    if multiple_of is not None and (type(multiple_of) is not int or not 0 < multiple_of <= _LARGEST_MULTIPLE):
        raise InputError(f"multiple_of is a whole number from 1 to {_LARGEST_MULTIPLE}, not {multiple_of!r}.")
    if state_layout not in ("kv", "vk"):
        raise InputError(f'state_layout is "kv" or "vk", not {state_layout!r}.')
    return KernelBackend(
        function, decode, multiple_of or 1, state_layout == "vk", head_first, state_gradients
    )
