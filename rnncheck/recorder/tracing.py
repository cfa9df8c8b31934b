"""Following an RNN's output through the program's own operations, to its distribution over actions.

A torch function mode looks on from one call of the RNN to the next. It passes every operation on unchanged.
"""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _pop_mode, _push_mode, resolve_name
from torch.utils._device import DeviceContext

from rnncheck.errors import summary
from rnncheck.policy.heads import FAMILIES, REARRANGING, Action, HeadGraph, Node, is_in_place, operation_of

_CONSTRUCTORS = {getattr(torch.distributions, family).__init__.__code__: family for family in FAMILIES}
_DTYPES = {"float", "double", "half", "bfloat16", "bool", "long", "int"}
_CASTS = _DTYPES | {"to", "type", "type_as", "cpu", "cuda", "data"}
_DRAWS = {"multinomial", "normal", "bernoulli", "rand_like", "randn_like", "empty_like"}
_TAKE_WEIGHTS = {"linear", "layer_norm", "batch_norm", "conv1d", "conv2d"}
_HAS_OVERRIDE = torch.overrides.has_torch_function
_MAX_NODES = 2000
_MAX_MISSES = 8
"""After this many calls that lead to no distribution, the RNN is taken to have none."""


def _tensors(argument: Any) -> list[Tensor]:
    if isinstance(argument, list | tuple):
        return [tensor for part in argument for tensor in _tensors(part)]
    return [argument] if isinstance(argument, Tensor) else []


class Trace:
    """The operations that one call's output went through. Tensors are numbered, and that output is 0."""

    def __init__(self, number: int, site: int, y: Tensor, state: tuple[Tensor, ...]) -> None:
        self.number, self.site, self.y = number, site, y.detach().clone()
        self.numbers, self.alive = {id(y): 0}, [y]  # While a tensor is alive, no other gets its id.
        self.dependent, self.rearranged = {0}, {0}
        """The tensors that depend on the output, and those that only hold its values in another layout."""
        self.inputs: dict[int, Tensor] = {}
        """What flows in from elsewhere. `weights` are the numbers of those that stay the same."""
        self.weights: set[int] = set()
        self.nodes: list[tuple[Node, list[int]]] = []
        """Each with the numbers of the tensors that it reads."""
        self.made: dict[int, tuple[str, Any]] = {}
        self.sampled: list[Action] = []
        self.left_torch = False
        h, *others = state or (y,)
        if h is not y and h.numel() == y.numel():
            self._add("torch.Tensor.reshape", (y, list(h.shape)), {}, [h])
        elif h is not y and h[-1].numel() == y.numel():  # The lower layers' states flow in as they were.
            top = y.reshape(h[-1:].shape)
            self._add("torch.Tensor.reshape", (y, list(top.shape)), {}, [top])
            self._add("torch.cat", ([h[:-1], top],), {}, [h])
        for c in others:
            self._add("the LSTM's cell state", (y,), {}, [c])

    def _new(self, tensor: Tensor) -> int:
        self.numbers[id(tensor)] = len(self.alive)
        self.alive.append(tensor)
        return len(self.alive) - 1

    def _number(self, tensor: Tensor, is_weight: bool = False) -> int:
        if id(tensor) not in self.numbers:
            number, is_parameter = self._new(tensor), isinstance(tensor, torch.nn.Parameter)
            self.inputs[number] = tensor if is_parameter else tensor.detach().clone()
            if is_parameter or is_weight:
                self.weights.add(number)
        return self.numbers[id(tensor)]

    def _encoded(self, argument: Any) -> Any:
        match argument:
            case Tensor():
                return {"value": self._number(argument)}
            case None | bool() | int() | float() | str():
                return argument
            case list():
                return list(map(self._encoded, argument))
            case tuple():
                return {"tuple": list(map(self._encoded, argument))}
            case slice():
                return {"slice": self._encoded([argument.start, argument.stop, argument.step])}
            case torch.dtype():
                kind = "float" if argument.is_floating_point else "integer"
                return {"dtype": "bool" if argument is torch.bool else kind}
        # Anything else is a number of numpy's, or says where a result is to lie.
        return {"ellipsis": True} if argument is ... else getattr(argument, "item", lambda: None)()

    def _add(self, function: str, args: tuple, kwargs: dict[str, Any], results: list[Tensor]) -> None:
        operation, tensors = operation_of(function), _tensors((args, tuple(kwargs.values())))
        reads = [self._number(t, n > 0 and operation in _TAKE_WEIGHTS) for n, t in enumerate(tensors)]
        encoded = self._encoded(list(args)), {name: self._encoded(value) for name, value in kwargs.items()}
        node = Node(function, *encoded, list(map(self._new, results)))
        self.nodes.append((node, reads))
        if not self.dependent.isdisjoint(reads):
            self.dependent.update(node.results)
        if operation in REARRANGING and self.rearranged.issuperset(self.dependent.intersection(reads)):
            self.rearranged.update(self.dependent.intersection(node.results))

    def prepare(self, tensors: list[Tensor], in_place: bool) -> bool:
        """Whether an operation on `tensors` belongs here: it reads the output, or else weights alone."""
        if len(self.alive) > _MAX_NODES:
            return False
        numbers = [self.numbers.get(id(tensor)) for tensor in tensors]
        if self.dependent.isdisjoint(numbers):
            if in_place:  # What is known of it is about to be out of date.
                self.numbers.pop(id(tensors[0]), None)
                return False
            pairs = zip(tensors, numbers, strict=True)
            return all(isinstance(t, torch.nn.Parameter) or (n and n not in self.inputs) for t, n in pairs)
        if in_place:
            self._number(tensors[0])
        return True

    def see(self, function: str, args: tuple, kwargs: dict[str, Any], result: Any, in_place: bool) -> None:
        operation, results = operation_of(function), _tensors(args[0] if in_place else result)
        if operation == "multinomial" and args:
            self.sampled.append(Action("Categorical", {"probs": self._number(args[0])}))
        self.left_torch |= operation in ("numpy", "array", "tolist") and not (self.made or self.sampled)
        if not results or operation in _DRAWS or (args and results[-1] is args[0] and not in_place):
            return
        if operation in _CASTS:
            function, args, kwargs = "torch.Tensor.to", (args[0], results[0].dtype), {}
            if self.numbers.get(id(args[0])) in self.rearranged:
                function, args = "torch.Tensor.clone", args[:1]
        self._add(function, args, kwargs, results)

    def actions(self) -> list[Action]:
        """The distinct distributions that depend on the output. Of choices, those that were drawn from."""
        found = list(self.sampled)
        for family, distribution in self.made.values():
            held = vars(distribution)
            names = next((names for names in FAMILIES[family] if held.keys() >= set(names)), ())
            if names and not (family == "Categorical" and self.sampled):
                found.append(Action(family, {name: self._number(held[name]) for name in names}))
        distinct: list[Action] = []
        for action in found:
            is_ours = not self.dependent.isdisjoint(action.parameters.values())
            if is_ours and not any(_equal(self.values(action), self.values(other)) for other in distinct):
                distinct.append(action)
        return distinct

    def values(self, *actions: Action) -> list[Tensor]:
        return [self.alive[number] for action in actions for number in action.parameters.values()]

    def leading_to(self, numbers: set[int]) -> tuple[list[Node], set[int]]:
        """The operations that these tensors come from, and all the tensors that those read."""
        nodes, needed = [], set(numbers)
        for node, reads in reversed(self.nodes):
            if not needed.isdisjoint(node.results):
                nodes.append(node)
                needed.update(reads)
        return nodes[::-1], needed

    def head(self, actions: list[Action]) -> tuple[list[Node], list[Action], dict[int, Tensor], set[int]]:
        """The nodes, actions, inputs and weights that `actions` need, numbered as if nothing else had run."""
        nodes, needed = self.leading_to({n for action in actions for n in action.parameters.values()})
        new = {old: n for n, old in enumerate(sorted(needed.union(*(node.results for node in nodes))))}
        nodes = [
            Node(function, _renumbered(args, new), _renumbered(kwargs, new), [new[n] for n in results])
            for function, args, kwargs, results in nodes
        ]
        actions = [Action(family, {name: new[n] for name, n in given.items()}) for family, given in actions]
        inputs = {new[n]: value for n, value in self.inputs.items() if n in needed}
        return nodes, actions, inputs, {new[n] for n in self.weights & needed}

    def linear_layers(self) -> dict[int, bool]:
        """By the id of its weight, whether each linear layer reads the output itself and feeds no other."""
        linear = [reads for node, reads in self.nodes if operation_of(node.function) == "linear"]
        linear = [reads for reads in linear if reads[0] in self.dependent]
        _, before_one = self.leading_to({data for data, *_ in linear})
        return {
            id(self.alive[weight]): data in self.rearranged and weight not in before_one
            for data, weight, *_ in linear
        }


def _renumbered(argument: Any, numbers: dict[int, int]) -> Any:
    match argument:
        case {"value": int(number)}:
            return {"value": numbers[number]}
        case dict():
            return {name: _renumbered(part, numbers) for name, part in argument.items()}
        case list():
            return [_renumbered(part, numbers) for part in argument]
    return argument


def _equal(first: list[Tensor], second: list[Tensor]) -> bool:
    return len(first) == len(second) and all(map(torch.equal, first, second))


@dataclass
class _Variant:
    """The calls whose heads were the same operations."""

    shape: list[int]
    nodes: list[Node]
    actions: list[Action]
    first: list[Tensor]
    """The first call's output, and then the parameters of its distributions."""
    inputs: dict[int, dict[int, Tensor]] = field(default_factory=dict)
    """By the call's number."""
    is_fixed: bool = False
    """Whether only weights flow in, so that no further call needs to be followed."""


class Heads:
    """What the traces of one RNN have shown."""

    def __init__(self, max_bytes: int) -> None:
        self.variants: dict[int, list[_Variant]] = {}
        """By batch size."""
        self.misses: Counter[int] = Counter()
        """The calls that led to no distribution, by the lines that made them. An evaluation may be greedy."""
        self.linear_layers: dict[int, bool] = {}
        self.max_bytes, self.bytes = max_bytes, 0
        self.trouble: str | None = None

    def wants(self, batch: int, site: int) -> bool:
        variants = self.variants.get(batch, [])
        if self.trouble or self.bytes > self.max_bytes or len(self.misses) > _MAX_MISSES**2:
            return False
        if not variants:
            return self.misses[site] < _MAX_MISSES
        return len(variants) < _MAX_MISSES and not any(variant.is_fixed for variant in variants)

    def add(self, trace: Trace, batch: int) -> None:
        if not self.variants:
            self.linear_layers |= trace.linear_layers()
        if trace.y.numel() != batch * trace.y.shape[-1] or not (actions := trace.actions()):
            self.misses[trace.site] += 1
            return
        computed = [trace.y, *trace.values(*actions)]
        nodes, actions, inputs, weights = trace.head(actions)
        if trace.left_torch and not weights.issuperset(inputs):
            self.trouble = "a part of it may run outside torch"
        variants = self.variants.setdefault(batch, [])
        variant = next((each for each in variants if (each.nodes, each.actions) == (nodes, actions)), None)
        if variant is None:
            first = [value.detach().clone() for value in computed]
            variants.append(variant := _Variant(list(trace.y.shape), nodes, actions, first))
        earlier = next(iter(variant.inputs.values()), {})
        for number, value in inputs.items():
            if earlier and (isinstance(value, torch.nn.Parameter) or torch.equal(value, earlier[number])):
                inputs[number] = earlier[number]
            else:
                inputs[number] = value.detach().clone()
                self.bytes += value.nbytes
        variant.is_fixed = all(n in weights and value is earlier.get(n) for n, value in inputs.items())
        variant.inputs[trace.number] = inputs

    def graph(self, batch: int, places: Mapping[int, tuple[int, int]], tolerance: float) -> HeadGraph | None:
        """The head of the calls in `places`. A `ValueError` says why it cannot be had, if there is one."""
        if self.trouble:
            raise ValueError(self.trouble)
        variants = [each for each in self.variants.get(batch, ()) if each.inputs.keys() & places.keys()]
        if not variants:
            return None
        variant = max(variants, key=lambda each: (each.is_fixed, len(each.inputs)))
        if len(variants) >= _MAX_MISSES:
            raise ValueError("its operations change from step to step")
        calls = list(places) if variant.is_fixed else [call for call in variant.inputs if call in places]
        traced = [next(iter(variant.inputs.values()))]
        traced += [] if variant.is_fixed else [variant.inputs[call] for call in calls]
        constants, varying = {}, {}
        for number, value in traced[0].items():
            if all(inputs[number] is value for inputs in traced):
                constants[number] = value.cpu()
            else:
                varying[number] = torch.stack([inputs[number] for inputs in traced]).cpu()
        at = torch.tensor([places[call] for call in calls])
        definition = variant.shape, variant.nodes, variant.actions, constants
        _check(HeadGraph(*definition, varying, at), variant.first, tolerance)
        return HeadGraph(*definition, {number: value[1:] for number, value in varying.items()}, at)


def _check(graph: HeadGraph, first: list[Tensor], tolerance: float) -> None:
    """Refuses a graph that does not give, on the first call, what the program itself computed."""
    y, *expected = (value.cpu().double() for value in first)
    try:
        found = graph.parameters(y[None], torch.tensor([0]))
        graph.joint(found, graph.batch)
        pairs = zip(found, expected, strict=True)
        agrees = all(torch.allclose(mine[0], theirs, tolerance, tolerance) for mine, theirs in pairs)
    except Exception as error:
        raise ValueError(f"it could not be replayed ({summary(error)})") from error
    if not agrees:
        raise ValueError("replaying its operations does not give what the program computed")


def _has_other_override(args: Iterable[Any]) -> bool:
    """`has_torch_function`, blind to the tracer. Attention would leave its fast path, and change its bits."""
    if torch.compiler.is_compiling() or not isinstance(torch.overrides._get_current_function_mode(), Tracer):
        return _HAS_OVERRIDE(args)
    with torch.overrides._pop_mode_temporarily():
        return _HAS_OVERRIDE(args)


class Tracer(TorchFunctionMode, threading.local):
    """Shows each thread's operations to its open traces. It is on torch's stack only while there are any."""

    def __init__(self) -> None:
        super().__init__()
        self.open: dict[Heads, tuple[Trace, int]] = {}

    def follow(self, heads: Heads, trace: Trace | None = None, batch: int = 0) -> None:
        """Ends the RNN's open trace, and opens `trace` in its place."""
        was_on = bool(self.open)
        if heads in self.open:
            self._guarded(heads, heads.add, *self.open.pop(heads))
        if trace is not None:
            self.open[heads] = trace, batch
        if was_on != bool(self.open):
            torch.overrides.has_torch_function = _has_other_override if self.open else _HAS_OVERRIDE
            self._restack()

    def _restack(self) -> None:
        """Puts this mode on torch's stack, or takes it off.

        The program's own modes stay above it, since each of them pops the top when it ends. Only the mode of
        a default device stays below, where torch expects it.
        """
        modes = [_pop_mode() for _ in range(torch._C._len_torch_function_stack())][::-1]
        below = [mode for mode in modes if isinstance(mode, DeviceContext)]
        above = [mode for mode in modes if mode is not self and mode not in below]
        for mode in (*below, self, *above) if self.open else (*below, *above):
            _push_mode(mode)

    def close(self) -> None:
        with torch._C.DisableTorchFunction():
            for heads in list(self.open):
                self.follow(heads)

    @staticmethod
    def _guarded(heads: Heads, work: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return work(*arguments)
        except Exception as error:
            heads.trouble = f"it could not be followed ({summary(error)})"

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or not (tensors := _tensors((args, tuple(kwargs.values())))):
            return func(*args, **kwargs)
        caller = sys._getframe(1)
        if family := _CONSTRUCTORS.get(caller.f_code):
            for trace, _ in self.open.values():
                trace.made[id(caller.f_locals["self"])] = family, caller.f_locals["self"]
        function = resolve_name(func) or getattr(func, "__name__", "a function")
        in_place = bool(args) and is_in_place(function, kwargs)
        concerned = [
            (heads, trace)
            for heads, (trace, _) in self.open.items()
            if self._guarded(heads, trace.prepare, tensors, in_place)
        ]
        result = func(*args, **kwargs)
        for heads, trace in concerned:
            self._guarded(heads, trace.see, function, args, kwargs, result, in_place)
        return result
