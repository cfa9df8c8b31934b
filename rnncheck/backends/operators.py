"""Calling a function in flash-linear-attention's convention, with resets as packed or separate sequences."""

import inspect
import math
import re
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from rnncheck.backends.protocol import Unsupported
from rnncheck.cells.episodes import Sequences, by_sequence
from rnncheck.cells.inputs import LayerInputs, State, Tensors
from rnncheck.cells.linear import CHUNK
from rnncheck.cells.protocol import Recurrence
from rnncheck.errors import InputError, is_raised_on_purpose, summary

OPTIONS = ("scale", "initial_state", "output_final_state", "cu_seqlens")
_ALIASES = {
    "q": ("q", "query", "r"),
    "k": ("k", "key"),
    "v": ("v", "value"),
    "g": ("g", "gk", "w"),
    "beta": ("beta",),
    "a": ("a", "alpha"),
    "b": ("b", "beta"),
}


_NAMES_A_DTYPE = re.compile(r"float(16|32)|fp(16|32)|bf16|\bhalf\b|16.bit", re.IGNORECASE)


class KernelError(RuntimeError):
    """A call to someone's kernel failed. What the kernel raised, if it did, is the cause."""

    @property
    def is_refusal(self) -> bool:
        """Whether the kernel raised as kernels do to say that a size or a dtype is not theirs."""
        is_stated = isinstance(self.__cause__, AssertionError | NotImplementedError | ValueError)
        return is_stated or type(self.__cause__).__module__.startswith("triton")

    @property
    def dtype_refusal(self) -> str | None:
        """What the kernel raised, if it said that it does not take a dtype. A crash never counts."""
        cause = self.__cause__
        if cause is None or not is_raised_on_purpose(cause):
            return None
        statement = traceback.extract_tb(cause.__traceback__)[-1].line  # A bare `assert` has no message.
        return summary(cause) if _NAMES_A_DTYPE.search(f"{statement} {cause}") else None


def parameters_of(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The parameters of a function, of a module's `forward`, or of a `partial` of either."""
    if isinstance(function, partial):
        function = partial(
            getattr(function.func, "forward", function.func), *function.args, **function.keywords
        )
    try:
        return dict(inspect.signature(getattr(function, "forward", function)).parameters)
    except (TypeError, ValueError):  # Compiled functions may have no signature.
        return {}


def takes_any_keyword(function: Callable[..., Any]) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in parameters_of(function).values())


def names_q_k_and_v(function: Callable[..., Any]) -> bool:
    return all(parameters_of(function).keys() & _ALIASES[name] for name in "qkv")


def keywords_for(function: Callable[..., Any], name: str, recurrence: Recurrence) -> dict[str, str]:
    """The function's keyword for each of the cell's inputs. Raises `InputError` if the two do not fit."""
    shapes = {part.name: part.shape for part in recurrence.inputs}
    if not shapes.keys() <= _ALIASES.keys():
        raise InputError(
            f"{name} is a kernel, and {recurrence.name} has no q, k and v. "
            "Name its cell with --cells: mamba2, gla, gated-delta, kda or rwkv7."
        )
    parameters, keywords = parameters_of(function), {}
    for array, shape in shapes.items():
        # A function that has both g and gk takes a decay by key as gk.
        aliases = ("gk", *_ALIASES["g"]) if array == "g" and len(shape) > 1 else _ALIASES[array]
        unnamed = array if takes_any_keyword(function) and not names_q_k_and_v(function) else None
        if (keyword := next((alias for alias in aliases if alias in parameters), unnamed)) is None:
            raise InputError(
                f"{name} has no parameter {array}, and a kernel for {recurrence.name} takes "
                f"{', '.join(shapes)}. Check --cells."
            )
        keywords[array] = keyword
    for keyword, each in parameters.items():
        is_required = each.default is each.empty and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
        if is_required and keyword not in (*keywords.values(), *OPTIONS):
            raise InputError(
                f"{name} needs {keyword}, which {recurrence.name} does not have. "
                "Check --cells, or bind it with functools.partial."
            )
    return keywords


@dataclass(frozen=True)
class Operator:
    """Such a function, with what it supports. The defaults are those of fla's own operators."""

    function: Callable[..., Any]
    keywords: Mapping[str, str]
    options: frozenset[str] = frozenset(OPTIONS)
    """Those of `OPTIONS` that it is given."""
    scale: float | None = 1.0
    """The factor that it applies to q, which is undone. None stands for 1/√K."""
    gives_state: bool = True
    always_packs: bool = False
    """Whether calls with no resets come with `cu_seqlens` too, which halves the kernels to compile."""
    multiple_of: int = 1
    transposes_state: bool = False
    head_first: bool = False
    ignored: tuple[str, ...] = ()
    """The parameters that it names, and that have no effect."""

    @property
    def carries_state(self) -> bool:
        return "initial_state" in self.options and self.gives_state

    def run(self, feed: LayerInputs) -> tuple[Tensor, State]:
        """The outputs and the final state, with resets packed if it takes that, and else in several calls."""
        packs = self.always_packs or (feed.resets is not None and feed.resets[:, 1:].any())
        if not (packs and "cu_seqlens" in self.options):
            return by_sequence(self._batch, feed.inputs, feed)
        sequences = Sequences.of(feed)
        y, finals = self._packed({n: x.flatten(0, 1) for n, x in feed.inputs.items()}, sequences)
        return y.unflatten(0, (feed.batch, feed.steps)), (finals[sequences.last][None],)

    # Steps of zeros neither decay the state nor write to it, so padding with them changes no result.

    def _batch(self, inputs: Tensors, state: State) -> tuple[Tensor, State]:
        steps = inputs["v"].shape[1]
        if missing := -steps % self.multiple_of:
            inputs = {name: pad(x, (0, 0) * (x.ndim - 2) + (0, missing)) for name, x in inputs.items()}
        y, final = self._checked(inputs, state[0])
        return y[:, :steps], (final,)

    def _packed(self, joined: Tensors, sequences: Sequences) -> tuple[Tensor, Tensor]:
        bounds, places = sequences.bounds, None
        if self.multiple_of > 1:
            lengths = bounds.diff()
            padding_before = pad((-lengths % self.multiple_of).cumsum(0), (1, 0))
            shifts, bounds = padding_before[:-1].repeat_interleave(lengths), bounds + padding_before
            places = torch.arange(len(shifts), device=shifts.device) + shifts
            joined = {
                name: x.new_zeros(int(bounds[-1]), *x.shape[1:]).index_copy(0, places, x)
                for name, x in joined.items()
            }
        y, finals = self._checked({name: x[None] for name, x in joined.items()}, sequences.initial[0], bounds)
        return y[0] if places is None else y[0, places], finals

    def _checked(self, inputs: Tensors, state: Tensor, bounds: Tensor | None = None) -> tuple[Tensor, Tensor]:
        if "initial_state" not in self.options and state.any():
            raise Unsupported("it takes no initial_state, and this workload starts from a state")
        # The scale is undone in q, unless that would round q to 16 bits a second time.
        q = inputs["q"]
        factor = 1 / self.scale if self.scale else q.shape[-1] ** 0.5
        in_q = q.element_size() > 2 or math.log2(factor).is_integer()
        y, final = self.call({**inputs, "q": q * factor} if in_q and factor != 1 else inputs, state, bounds)
        if y.shape != inputs["v"].shape:
            raise KernelError(f"the outputs are {list(y.shape)}, where v is {list(inputs['v'].shape)}")
        if final is None or not self.gives_state:
            final = torch.zeros_like(state)
        elif final.shape != state.shape:
            hint = ": it is transposed, so change state_layout" if final.shape == state.mT.shape else ""
            raise KernelError(f"the final state is {list(final.shape)}, not {list(state.shape)}{hint}")
        return y if in_q else y.float() * factor, final

    def call(self, inputs: Tensors, state: Tensor, bounds: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """One call, with the arguments and the results in our layout. All go by keyword, as orders differ."""

        def heads_moved(values: Tensor) -> Tensor:
            return values.transpose(1, 2) if self.head_first else values

        given = (self.scale, (state.mT if self.transposes_state else state).contiguous(), True, bounds)
        arguments = {name: value for name, value in zip(OPTIONS, given, strict=True) if name in self.options}
        arguments |= {self.keywords[name]: heads_moved(x).contiguous() for name, x in inputs.items()}
        try:
            result = self.function(**arguments)
        except Exception as error:
            batch, steps, _, key_size = inputs["q"].shape
            sizes = f"B={batch}, T={steps}, K={key_size}, V={inputs['v'].shape[-1]}"
            sizes += "" if bounds is None else " and cu_seqlens"
            may_need_padding = self.multiple_of == 1 and (steps % CHUNK or bounds is not None)
            hint = " (if T must be a multiple of a number, give multiple_of)" if may_need_padding else ""
            raise KernelError(f"with {sizes}, the kernel raised {summary(error)}{hint}") from error
        y, final, *_ = (*result, None, None) if isinstance(result, tuple | list) else (result, None)
        if not (isinstance(y, Tensor) and y.ndim == 4 and isinstance(final, Tensor | None)):
            raise KernelError("a kernel must return outputs [B, T, heads, V], alone or with its final state")
        return heads_moved(y), final.mT if self.transposes_state and final is not None else final
