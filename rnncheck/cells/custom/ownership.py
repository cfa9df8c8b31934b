"""A copy of a step that owns every tensor it reads, so that each can be moved, cast and differentiated."""

import copy
import inspect
from collections.abc import Callable
from contextlib import suppress
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from rnncheck.cells.custom.interception import in_fp32
from rnncheck.cells.inputs import is_continuous
from rnncheck.formats.modes import mode_of_dtype

Step = Callable[[Any, Any], Any]


class _Converted(TorchFunctionMode):
    """A mode that converts each tensor in place of its deep copy, which torch refuses for a computed one."""

    def __init__(self, convert: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.convert = convert

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.convert(args[0]) if func is Tensor.__deepcopy__ else func(*args, **(kwargs or {}))


def copied(module: torch.nn.Module, convert: Callable[[Tensor], Tensor]) -> Any:
    """A deep copy, with `convert` of each tensor. That must return a new tensor with no history."""
    ready: dict[int, Any] = {
        id(p): torch.nn.Parameter(convert(p), p.requires_grad) for p in module.parameters()
    }
    for inner in module.modules():
        if isinstance(inner, torch.jit.ScriptModule):  # It is copied in C++, past the mode.
            with torch.no_grad():
                ready[id(inner)] = copy.deepcopy(inner)._apply(convert)
            for ours, theirs in zip(ready[id(inner)].parameters(), inner.parameters(), strict=True):
                ours.requires_grad_(theirs.requires_grad)
    with _Converted(convert):
        return copy.deepcopy(module, ready)


class _Substituted(TorchFunctionMode):
    """A mode that gives each torch function `substitute` of its tensors, and adds its results to `made`."""

    def __init__(self, substitute: Callable[[Tensor], Tensor], made: list[Tensor] | None = None) -> None:
        super().__init__()
        self.substitute, self.made = substitute, made

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, self.substitute, (args, kwargs or {}))
        result = func(*args, **kwargs)
        if self.made is not None:
            self.made += tree_leaves(result)
        return result


def _variables(step: Step) -> dict[str, Any]:
    """The variables that a function reads from outside itself. A method's object is called `self`."""
    if not (inspect.isfunction(step) or inspect.ismethod(step)):
        return {}
    scopes = inspect.getclosurevars(step)
    return {
        **scopes.globals,
        **scopes.nonlocals,
        **({"self": step.__self__} if inspect.ismethod(step) else {}),
    }


def _rebound(step: Any, modules: dict[str, torch.nn.Module]) -> Step:
    """A copy of `step`, with these modules as the values of its variables of the same names."""
    if not modules:
        return step
    if inspect.ismethod(step):
        return MethodType(_rebound(step.__func__, modules), modules.get("self", step.__self__))
    cells = zip(step.__code__.co_freevars, step.__closure__ or (), strict=True)
    closure = tuple(CellType(modules[name]) if name in modules else cell for name, cell in cells)
    own_globals = {name: modules[name] for name in inspect.getclosurevars(step).globals if name in modules}
    scope = step.__globals__ | own_globals if own_globals else step.__globals__
    function = FunctionType(step.__code__, scope, step.__name__, step.__defaults__, closure)
    function.__kwdefaults__ = step.__kwdefaults__
    return function


class _Shared:
    """A box for what a deep copy must leave as the very same object."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __deepcopy__(self, memo: Any) -> "_Shared":
        return self


def _free_name(module: torch.nn.Module, name: str) -> str:
    return _free_name(module, f"{name}_") if hasattr(module, name) else name


class Function(torch.nn.Module):
    """A function as a module. The modules that it names are its children, and a copy calls its own."""

    def __init__(self, step: Step) -> None:
        super().__init__()
        self._step, self._bound = _Shared(step), _Shared(step)
        self._children: dict[str, str] = {}
        for variable, value in _variables(step).items():
            if isinstance(value, torch.nn.Module):
                self._children[variable] = _free_name(self, variable)
                self.add_module(self._children[variable], value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        modules = {variable: self.get_submodule(name) for variable, name in self._children.items()}
        self._bound = _Shared(_rebound(self._step.value, modules))

    def forward(self, x: Any, state: Any) -> Any:
        return self._bound.value(x, state)


def as_module(step: Step) -> torch.nn.Module:
    return step if isinstance(step, torch.nn.Module) else Function(step)


def mode_of_weights(module: torch.nn.Module) -> str | None:
    """The precision mode of a module whose matrices all have one 16-bit dtype."""
    dtypes = {str(weight.dtype) for weight in module.parameters() if weight.ndim > 1}
    return mode_of_dtype(dtypes.pop()) if len(dtypes) == 1 else None


class WithOutside(torch.nn.Module):
    """A module, with a copy in place of each tensor that it reads from outside itself."""

    def __init__(self, step: torch.nn.Module, outside: list[Tensor], names: dict[int, str]) -> None:
        super().__init__()
        self.step = step
        self._outside = _Shared({})
        for number, tensor in enumerate(outside, 1):
            name = _free_name(self, names.get(id(tensor), f"tensor{number}"))
            self._outside.value[name] = tensor
            if tensor.requires_grad or isinstance(tensor, torch.nn.Parameter):
                self.register_parameter(name, torch.nn.Parameter(in_fp32(tensor), requires_grad=False))
            else:
                self.register_buffer(name, in_fp32(tensor))

    def __getattr__(self, name: str) -> Any:
        """An attribute of this module or of the wrapped one, where a user's backend looks for it."""
        with suppress(AttributeError):
            return super().__getattr__(name)
        return getattr(self.__dict__.get("_modules", {}).get("step"), name)

    def forward(self, x: Any, state: Any) -> Any:
        own = {id(tensor): getattr(self, name) for name, tensor in self._outside.value.items()}
        with _Substituted(lambda tensor: own.get(id(tensor), tensor)):
            return self.step(x, state)


def _loose_tensors(module: torch.nn.Module) -> dict[tuple[torch.nn.Module, str], Tensor]:
    """The tensor attributes that are neither parameters nor buffers, so that `.to` would miss them."""
    attributes = ((inner, name, value) for inner in module.modules() for name, value in vars(inner).items())
    return {(inner, name): value for inner, name, value in attributes if isinstance(value, Tensor)}


def _read_from_outside(module: torch.nn.Module, x: Any, state: Any) -> list[Tensor]:
    """The tensors that one call reads from outside the module. It gets copies, and so changes none."""
    known = [
        *module.parameters(),
        *module.buffers(),
        *_loose_tensors(module).values(),
        *tree_leaves((x, state)),
    ]
    found: dict[int, tuple[Tensor, Tensor]] = {}

    def substitute(tensor: Tensor) -> Tensor:
        if any(tensor is other for other in known):
            return tensor
        return found.setdefault(id(tensor), (tensor, in_fp32(tensor)))[1]

    with _Substituted(substitute, known):
        module(x, state)
    return [tensor for tensor, _ in found.values()]


def owning_copy(step: Step, arguments: Callable[[], tuple[Any, Any]]) -> torch.nn.Module:
    """A copy of `step` as an fp32 module on the CPU. One that reads only its own tensors keeps its class."""
    module = copied(as_module(step), in_fp32)
    loose = _loose_tensors(module)
    first, second = (_read_from_outside(module, *arguments()) for _ in range(2))
    for (inner, name), value in loose.items():
        if vars(inner)[name] is value:  # Or else each call computes it anew, as weight norm does.
            delattr(inner, name)
            inner.register_buffer(name, value, persistent=False)
    # What only one of two calls reads was made during that call, out of our sight.
    if outside := [tensor for tensor in first if any(tensor is other for other in second)]:
        variables = _variables(step.forward if type(step) is type(module) else step)  # type: ignore[attr-defined]
        module = WithOutside(module, outside, {id(value): name for name, value in variables.items()})
    for inner in module.modules():
        for name, parameter in list(inner.named_parameters(recurse=False)):
            if is_continuous(parameter):
                parameter.requires_grad_()
            else:
                delattr(inner, name)
                inner.register_buffer(name, parameter.detach())
    return module
