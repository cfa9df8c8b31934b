"""`rnncheck.as_cell`: from a step and an example to a cell that is known to be auditable."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from rnncheck.cells.custom.cell import Convention, CustomCell, family_of, form_of, output_values, tensors_of
from rnncheck.cells.custom.interception import Intercepted, in_fp32, undisturbed
from rnncheck.cells.custom.ownership import Function, WithOutside, as_module, mode_of_weights, owning_copy
from rnncheck.cells.inputs import LayerInputs, State, Tensors, as_real, is_continuous
from rnncheck.cells.network import Network
from rnncheck.cells.protocol import Bilinear, Part, Products
from rnncheck.errors import InputError, summary

_PRODUCT_WORDS = ("convolution", "attention", "rnn", "_trilinear")
_WIDE = (torch.float64, torch.complex128)
_ROUNDINGS = ("round", "floor", "ceil", "trunc", "sign")
_CASTS_ITSELF = "The step itself casts to 16 bits, so every row has that error. The reference has none."


def as_cell(step: Callable[[Any, Any], Any], x: Any, state: Any, *, name: str | None = None) -> CustomCell:
    """Make any module or function a cell, for `rnncheck.compare(cells=...)`.

    `step(x, state)` returns the new state, whose first part is then the output, or `(output, new_state)`.
    `x` is one step's example input, [B, ...] or a dict of such tensors, and inputs are drawn like it.
    `state` is the initial state, which a reset restores: a tensor [B, ...], or tuples and dicts of such.

    The cell holds a copy of the weights as they are now. Raises `InputError` if the step is random,
    changes its arguments or itself, returns a state of other shapes, or cannot be computed in float64.
    """
    if not callable(step) or isinstance(step, type):
        raise InputError(f"as_cell takes a module or a function as its step, not {step!r:.80}.")
    step = getattr(step, "_orig_mod", step)  # Compiling is an execution, which the audit applies itself.
    convention = Convention(isinstance(x, Mapping), form_of(state))
    inputs, parts = _examples(x, convention.parts(state))
    with undisturbed():
        try:
            return _checked(_wrapped(step, inputs, parts, convention, name))
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"the step cannot be run on its example: {summary(error)}") from error


def _examples(x: Any, parts: State) -> tuple[Tensors, State]:
    inputs = dict(x) if isinstance(x, Mapping) else {"x": x}
    for kind, values, wanted in (
        ("x", list(inputs.values()), "a dict"),
        ("state", parts, "a tuple or a dict"),
    ):
        if not values or not all(
            isinstance(value, Tensor) and value.ndim and value.numel() for value in values
        ):
            raise InputError(
                f"{kind} must be a tensor [B, ...] that is not empty, or {wanted} of such tensors."
            )
        if not all(value.isfinite().all() for value in values):
            raise InputError(
                f"the example {kind} holds NaN or infinity. For a mask or the start of a running maximum, "
                "use a large finite number."
            )
    if len(sizes := {len(value) for value in (*inputs.values(), *parts)}) > 1:
        raise InputError(
            f"x and state must have the batch as their first axis, but theirs are {sorted(sizes)}."
        )
    if not all(isinstance(key, str) for key in inputs):
        raise InputError("the keys of x must be strings.")
    if not any(map(is_continuous, parts)):
        raise InputError("the state has no floating-point part, so no rounding can build up in it.")
    with torch.inference_mode(False):
        return {key: in_fp32(value) for key, value in inputs.items()}, tuple(map(in_fp32, parts))


def _part(name: str, example: Tensor) -> Part:
    return Part(name, tuple(example.shape[1:]), example.dtype)


def _wrapped(
    step: Any, inputs: Tensors, state: State, convention: Convention, name: str | None
) -> CustomCell:
    def arguments() -> tuple[Any, Any]:
        now, parts = tree_map_only(Tensor, Tensor.clone, (inputs, state))
        return now if convention.inputs_in_dict else now["x"], convention.state(parts)

    module = owning_copy(step, arguments)
    if sparse := [key for key, value in tensors_of(module).items() if value.layout != torch.strided]:
        raise InputError(f"the step's {sparse[0]} is sparse. Audit it as a dense tensor, from to_dense().")
    result = module(*arguments())
    is_state = [isinstance(part, Tensor) for part in convention.parts(result)] == [True] * len(state)
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    separate = is_pair and not is_state
    output, new = (result[0], convention.parts(result[1])) if separate else (None, convention.parts(result))
    names = tree_leaves(convention.state_form)
    found, wanted = ([_described(part) for part in parts] for parts in (new, state))
    if found != wanted:
        keys = f" and the keys {list(form)}" if isinstance(form := convention.state_form, dict) else ""
        raise InputError(
            f"the step must return its new state, or (output, new_state), with the shapes {wanted}{keys} "
            f"that the example state has. It returned {found}."
        )
    for part, example in zip(new, state, strict=True):
        if (part.is_complex(), is_continuous(part)) != (example.is_complex(), is_continuous(example)):
            raise InputError(
                f"the step turns a {example.dtype} state into {part.dtype}. Give it in that dtype."
            )
    y = output_values(output, 1) if separate else new[0]
    if y.shape[:1] != state[0].shape[:1] or not is_continuous(y):
        raise InputError(
            f"the step's output must be floats of shape [B, ...], not {y.dtype} {list(y.shape)}."
        )
    families = tuple(family_of(leaf) for leaf in tree_leaves(output) if isinstance(leaf, Distribution))
    return CustomCell(
        name=str(name or getattr(step, "__name__", type(step).__name__)).strip("<>_ ").lower() or "cell",
        module=module,
        params=tensors_of(module),
        convention=replace(convention, separate_output=separate, distributions=families),
        example_inputs=inputs,
        example_state=state,
        inputs=tuple(_part(key, value) for key, value in inputs.items()),
        state=tuple(map(_part, names, state)),
        output=_part("y", in_fp32(y)),
        calls_rnn_operator=any(isinstance(inner, torch.nn.RNNBase) for inner in module.modules()),
        mode=mode_of_weights(as_module(step)),
    )


def _described(part: Any) -> Any:
    if isinstance(part, Mapping):
        return {key: _described(value) for key, value in part.items()}
    return list(part.shape) if isinstance(part, Tensor) else type(part).__name__


def _checked(cell: CustomCell) -> CustomCell:
    """The cell, with what trials show of its products and of its state's dtypes."""
    feed = _warmed_up(cell)
    notes = [_CASTS_ITSELF] * _pure_call(cell, feed).has_16_bits
    if any(part.dtype.is_complex for part in (*cell.inputs, *cell.state)):
        notes.append("Complex values keep 32-bit parts in 16-bit rows.")
    in_float64 = _placed(cell, feed, torch.float64)
    _check_width(*in_float64)
    _check_rows(*in_float64)
    now, state = _arguments(feed)
    origins = _Origins(cell.params, [*now.values(), *state])
    products = _NamedProducts(origins, cell.params)
    with origins, Intercepted(products):
        cell.step(cell.params, now, state)
    try:
        kept = _kept_in_fp32(cell, feed)
    except Exception as error:
        kept = set()
        notes.append(
            f"The step does not run with its weights in bf16 ({summary(error)}). "
            "For 16 bits, audit it with --executions autocast."
        )
    parts = tuple(replace(part, keep_fp32=part.keep_fp32 or part.name in kept) for part in cell.state)
    return replace(
        cell,
        state=parts,
        notes=tuple(notes),
        sites=tuple(products.sites),
        unseen_product=origins.unseen,
        makes_choices=origins.makes_choices,
    )


def _arguments(feed: LayerInputs) -> tuple[Tensors, State]:
    now = {name: values[:, 0].clone() for name, values in feed.inputs.items()}
    return now, tuple(part[0].clone() for part in feed.state)


def _results(cell: CustomCell, now: Tensors, state: State) -> list[Tensor]:
    y, new = cell.step(cell.params, now, state)
    return [y, *new]


def _placed(cell: CustomCell, feed: LayerInputs, dtype: torch.dtype) -> tuple[CustomCell, LayerInputs]:
    network = Network(cell.layers_of(cell.module)).placed(feed.x.device, dtype)
    assert isinstance(network.recurrence, CustomCell)
    return network.recurrence, network.place(feed, feed.x.device, dtype)


def _equal(left: Tensor, right: Tensor, tolerance: float = 0.0) -> bool:
    return left.shape == right.shape and torch.allclose(
        left, right.to(left.dtype), tolerance, tolerance, True
    )


def _warmed_up(cell: CustomCell) -> LayerInputs:
    """A step of drawn inputs, and the state that another has left, since zeros would hide faults."""
    batch = 4 if len(cell.example_state[0]) == 3 else 3
    drawn = cell.draw_inputs(np.random.default_rng(0), 2, batch, None)
    inputs = {name: values.transpose(0, 1) for name, values in drawn.items()}
    feed = LayerInputs(inputs, Network(cell.layers_of(cell.module)).initial_state(batch))
    try:
        y, *state = _results(cell, *_arguments(feed))
        shapes = [(batch, *part.shape) for part in (cell.output, *cell.state)]
        if (found := [tuple(values.shape) for values in (y, *state)]) != shapes:
            raise ValueError(f"it returns the shapes {found}, not {shapes}")
    except Exception as error:
        raise InputError(
            f"the step runs on its example, but not on {batch} rows of inputs that are drawn like it: "
            f"{summary(error)}. It must take any batch size, and the example must have typical values."
        ) from error
    warm = tuple(new.to(old.dtype)[None] for new, old in zip(state, feed.state, strict=True))
    return feed.window(1, 2).starting_from(warm)


def _eval_advice(cell: CustomCell, cause: str) -> str:
    modules = [inner for inner in cell.module.modules() if not isinstance(inner, Function | WithOutside)]
    is_training = any(inner.training for inner in modules)
    return f"If that is {cause}, call .eval() on the module first. " if is_training else ""


def _pure_call(cell: CustomCell, feed: LayerInputs) -> "_Operations":
    """The operations of one call. Raises if the step is random, or changes its arguments or itself."""
    now, state = _arguments(feed)
    arguments = {f"its input {name}": values for name, values in now.items()}
    arguments |= {f"its argument {part.name}": values for part, values in zip(cell.state, state, strict=True)}
    own = {f"its own {name}": values for name, values in tensors_of(cell.module).items()}
    before = {what: (values.clone(), values._version) for what, values in (arguments | own).items()}
    with _Operations() as seen:
        _results(cell, now, state)
    if seen.random:
        advice = _eval_advice(cell, "dropout") + "To sample, take the noise as an input, in a dict x."
        raise InputError(f"the step is random ({seen.random}), so it has no one right answer. {advice}")
    own = {f"its own {name}": values for name, values in tensors_of(cell.module).items()}
    for what, values in (arguments | own).items():
        # The version counts writes that change no value, and the values show those that go through `.data`.
        if what not in before or values._version != before[what][1] or not _equal(values, before[what][0]):
            advice = "Have it return new tensors."
            if what in own:
                advice = _eval_advice(cell, "batch norm") + "Keep what changes in the state that it returns."
            raise InputError(f"the step changes {what} in place. {advice}")
    if not all(map(_equal, _results(cell, now, state), _results(cell, now, state))):
        raise InputError(
            "the step is random, or keeps a state of its own: two equal calls gave different results."
        )
    return seen


def _check_width(wide: CustomCell, feed: LayerInputs) -> None:
    now, state = _arguments(feed)
    for values in filter(is_continuous, (*now.values(), *state)):
        values.requires_grad_()
    results, failure = [], None
    with torch.enable_grad():
        with _Operations() as forward:
            try:
                results = _results(wide, now, state)
            except Exception as error:  # As when a narrow value meets a wide one in a product.
                failure = summary(error.__cause__ or error)
        # A step with no backward pass can still be audited with grad=False.
        with suppress(Exception), _Operations() as backward:
            torch.autograd.backward([as_real(values).sum() for values in results if values.requires_grad])
    cause = forward.narrow or failure or (backward.narrow and f"in its backward pass, {backward.narrow}")
    if cause:
        raise InputError(
            f"the step cannot be computed in float64, which the reference needs: {cause}. "
            "Have it follow the dtype of its arguments."
        )


def _check_rows(wide: CustomCell, feed: LayerInputs) -> None:
    together, fewer = (_results(wide, *_arguments(rows)) for rows in (feed, feed.rows(2)))
    if not all(_equal(whole[:2], part, 1e-9) for whole, part in zip(together, fewer, strict=True)):
        raise InputError(
            "the step lets the rows of a batch affect each other, so no row has a right answer of its own. "
            f"{_eval_advice(wide, 'batch norm')}The batch must be the first axis, and batch norm "
            "needs running statistics."
        )


def _kept_in_fp32(cell: CustomCell, feed: LayerInputs) -> set[str]:
    """The parts of the state that the step returns in fp32 when everything else is in 16 bits."""
    narrow, feed = _placed(cell, feed, torch.bfloat16)
    _, *state = _results(narrow, *_arguments(feed))
    return {part.name for part, new in zip(cell.state, state, strict=True) if new.dtype == torch.float32}


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


class _Origins(TorchDispatchMode):
    """A record of the parameters that each value is made from. None stands for an input or the state."""

    def __init__(self, params: Tensors, data: list[Tensor]) -> None:
        super().__init__()
        self.values: list[tuple[Tensor, set[str | None]]] = [(tensor, {None}) for tensor in data]
        self.values += [(tensor, {name}) for name, tensor in params.items()]
        self.inside_product = False
        self.unseen: str | None = None
        self.makes_choices = False

    def of(self, tensor: Tensor) -> set[str | None]:
        return set().union(*(origins for value, origins in self.values if value is tensor))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        is_product = name.endswith("mm") or any(word in name for word in _PRODUCT_WORDS)
        if is_product and not self.inside_product:
            self.unseen = self.unseen or name
        result = func(*args, **(kwargs or {}))
        operands = _tensors((args, kwargs))
        origins = set().union(*map(self.of, operands))
        is_discrete = name in _ROUNDINGS or not all(map(is_continuous, _tensors(result)))
        if is_discrete and any(is_continuous(each) and None in self.of(each) for each in operands):
            self.makes_choices = True
        self.values += [(tensor, origins) for tensor in _tensors(result)]
        return result


class _NamedProducts(Products):
    """The products that a step takes, each named after the parameter that is its operand."""

    def __init__(self, origins: _Origins, params: Tensors) -> None:
        self.origins, self.params = origins, params
        self.sites: list[tuple[str, bool]] = []
        self.nameless: Counter[str] = Counter()

    def _weight_behind(self, operand: Tensor) -> str | None:
        origins = self.origins.of(operand)
        if None in origins:
            return None
        names = [name for name in self.params if name in origins]
        return max(names, key=lambda name: self.params[name].numel(), default=None)

    def linear(self, name: str, data: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.apply(name, lambda a, b: torch.nn.functional.linear(a, b, bias), data, weight)

    def apply(self, name: str, function: Bilinear, data: Tensor, weight: Tensor) -> Tensor:
        first, second = self._weight_behind(data), self._weight_behind(weight)
        if not (first or second):
            self.nameless[name] += 1
        self.sites.append((second or first or f"{name}{self.nameless[name]}", bool(first and not second)))
        self.origins.inside_product = True
        try:
            return function(data, weight)
        finally:
            self.origins.inside_product = False


class _Operations(TorchDispatchMode):
    """A record of the first operation that is random, and of the first that is narrower than float64."""

    random: str | None = None
    narrow: str | None = None
    has_16_bits: bool = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = torch.get_rng_state()
        result = func(*args, **(kwargs or {}))
        has_generator = any(isinstance(leaf, torch.Generator) for leaf in tree_leaves(kwargs))
        if has_generator or not torch.equal(before, torch.get_rng_state()):
            self.random = self.random or func.overloadpacket.__name__
        for tensor in _tensors(result):
            self.has_16_bits |= tensor.dtype in (torch.float16, torch.bfloat16)
            if is_continuous(tensor) and tensor.dtype not in _WIDE:
                self.narrow = self.narrow or f"{func.overloadpacket.__name__} gives {tensor.dtype}"
        return result
