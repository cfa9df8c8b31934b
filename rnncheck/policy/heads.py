"""A policy's head: whether it is a critic's, and the recorded operations that compute it.

A graph is plain data. Running one calls only the tensor operations that `is_replayable` admits, so a
recording never runs code of its own.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.nn.functional import pad

_BOTH = re.compile(r"actor_?critic|policy_?value")
_ACTOR = re.compile(r"actor|action(?!_?value)|policy|logit|(^|_)(pi|mu|mean)\d*($|_)")
_CRITIC = re.compile(r"value|critic|baseline|(^|_)vf?\d*($|_)")
_Q = re.compile(r"(^|_)qf?\d*($|_)")


def role_of(name: str, outputs: int) -> Literal["actor", "critic"] | None:
    """The role that a layer's name gives it. The innermost part of the name that has one decides."""
    for part in reversed(re.split(r"[./]", _BOTH.sub("", name.lower()))):
        if _Q.search(part):
            return "critic" if outputs == 1 else "actor"  # A Q-value for each action picks actions.
        if _CRITIC.search(part):
            return "critic"
        if _ACTOR.search(part):
            return "actor"
    return None


def is_value_head(name: str, outputs: int) -> bool:
    return role_of(name, outputs) == "critic"


FAMILIES: dict[str, list[tuple[str, ...]]] = {
    "Categorical": [("logits",), ("probs",)],
    "Bernoulli": [("logits",), ("probs",)],
    "Normal": [("loc", "scale")],
    "Dirichlet": [("concentration",)],  # A Beta is made of one.
    "MultivariateNormal": [("loc", "scale_tril"), ("loc", "covariance_matrix")],
}
"""torch's distributions that a head may end in, each with the sets of parameters that can define it."""

_REARRANGING = """
    T mT t cat concat concatenate chunk clone contiguous detach flatten getitem movedim narrow permute reshape
    reshape_as select setitem split split_with_sizes squeeze stack swapaxes tensor_split transpose unbind
    unflatten unsqueeze view view_as"""
_COMPUTING = """
    addmm amax amin and argmax baddbmm batch_norm bmm broadcast_tensors broadcast_to celu conv1d conv2d
    copy diag_embed einsum elu expand expand_as fill full_like gather gelu glu group_norm hardswish
    hardtanh iadd idiv imul index_select invert isub layer_norm leaky_relu linear log_sigmoid log_softmax
    logsigmoid logsumexp masked_fill matmul max mean min mish mm norm normalize ones_like or pad prelu
    rdiv relu6 repeat repeat_interleave rms_norm rpow rsub rtruediv selu softmax softplus softsign spmm
    std sum to tril var where zeros_like"""
REARRANGING = frozenset(_REARRANGING.split())
_OPERATIONS = REARRANGING | frozenset(_COMPUTING.split())
_FUNCTION = re.compile(r"torch\.(?:Tensor\.|(?:nn\.)?functional\.|special\.)?(\w+)(?:\.__get__)?")
_LOWEST_LOGIT = -1e4


def operation_of(function: str) -> str:
    """`view` for `torch.Tensor.view`, and `add` for `torch.Tensor.add_`."""
    match = _FUNCTION.fullmatch(function)
    return match[1].strip("_") if match else function


@cache
def is_replayable(function: str) -> bool:
    """Whether a function is one of those listed here, or one that torch calls pointwise."""
    if not _FUNCTION.fullmatch(function):
        return False
    name = operation_of(function)
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if callable(packet) else []
    is_pointwise = any(torch.Tag.pointwise in overload.tags for overload in overloads)
    return name in _OPERATIONS or is_pointwise


def is_in_place(function: str, kwargs: dict[str, Any]) -> bool:
    return bool(re.search(r"[^_]_$|__(setitem|iadd|isub|imul|idiv)__$", function) or kwargs.get("inplace"))


class Node(NamedTuple):
    """One operation. Among its arguments, `{"value": n}` stands for the tensor with that number."""

    function: str
    args: list[Any]
    kwargs: dict[str, Any]
    results: list[int]


class Action(NamedTuple):
    """One distribution, with the number of the tensor that is each of its parameters."""

    family: str
    parameters: dict[str, int]


def _decoded(argument: Any, values: dict[int, Tensor]) -> Any:
    match argument:
        case {"value": number}:
            return values[number]
        case {"slice": parts}:
            return slice(*parts)
        case {"tuple": parts}:
            return tuple(_decoded(parts, values))
        case {"ellipsis": _}:
            return ...
        case {"dtype": name}:
            return {"bool": torch.bool, "integer": torch.int64, "float": torch.float64}[name]
        case list():
            return [_decoded(part, values) for part in argument]
    return argument


def joined_logits(parts: list[Tensor]) -> Tensor:
    """Several choices' logits, each [N, choices, options], padded with impossible options and joined."""
    most = max(part.shape[-1] for part in parts)
    return torch.cat([pad(part, (0, most - part.shape[-1]), value=_LOWEST_LOGIT) for part in parts], 1)


def _widened(value: Tensor, device: torch.device) -> Tensor:
    return value.to(device, torch.float64 if value.is_floating_point() else value.dtype)


@dataclass(frozen=True)
class HeadGraph:
    """The head of one step of the whole batch. Tensor 0 is the RNN's output. It runs in float64."""

    shape: list[int]
    """The shape in which the program got that output."""
    nodes: list[Node]
    actions: list[Action]
    constants: dict[int, Tensor]
    varying: dict[int, Tensor]
    """What else flows in, such as masks or observations. Each has one entry for each of `places`."""
    places: Tensor
    """[calls, 2]: the first row and the step of each call, in the recorded rollout."""
    name = "recorded"

    def __post_init__(self) -> None:
        for function in (node.function for node in self.nodes if not is_replayable(node.function)):
            raise ValueError(f"it calls {function}, which rnncheck does not replay")
        families = {action.family for action in self.actions}
        if len(families) != 1 or not families <= FAMILIES.keys():
            raise ValueError(f"it ends in distributions of several kinds ({', '.join(sorted(families))})")

    @property
    def batch(self) -> int:
        return torch.Size(self.shape[:-1]).numel()

    def _step(self, y: Tensor, varying: dict[int, Tensor], constants: dict[int, Tensor]) -> list[Tensor]:
        values = {0: y.reshape(self.shape), **constants, **varying}
        for node in self.nodes:
            args = _decoded(node.args, values)
            kwargs = {name: _decoded(argument, values) for name, argument in node.kwargs.items()}
            if is_in_place(node.function, kwargs):
                args[0] = args[0].clone()
            result = attrgetter(node.function.removeprefix("torch."))(torch)(*args, **kwargs)
            results = [args[0]] if result is None else [result] if isinstance(result, Tensor) else result
            values.update(zip(node.results, results, strict=True))
        return [values[number] for action in self.actions for number in action.parameters.values()]

    def parameters(self, y: Tensor, calls: Tensor) -> Sequence[Tensor]:
        """The distributions' parameters, each [calls, ...], from the outputs [calls, batch, H]."""
        y = y.double()
        constants = {number: _widened(value, y.device) for number, value in self.constants.items()}
        varying = {number: _widened(value[calls], y.device) for number, value in self.varying.items()}
        try:
            return torch.vmap(lambda *step: self._step(step[0], step[1], constants))(y, varying)
        except RuntimeError:  # vmap cannot index by a mask, for one.
            steps = (
                self._step(now, {number: value[t] for number, value in varying.items()}, constants)
                for t, now in enumerate(y)
            )
            return [torch.stack(each) for each in zip(*steps, strict=True)]

    def distribution(self, y: Tensor, start: int) -> Distribution | None:
        """The policy at the calls that lie among outputs [B, T, H], which begin at step `start`."""
        tops, steps = self.places.T
        calls = ((steps >= start) & (steps < start + y.shape[1])).nonzero()[:, 0]
        if not len(calls):
            return None
        rows = tops[calls, None] + torch.arange(self.batch)
        found = self.parameters(y[rows, steps[calls, None] - start], calls)
        return self.joint(found, rows.numel())

    def joint(self, found: Iterable[Tensor], steps: int) -> Distribution:
        """One distribution of [steps, independent parts] for all the actions."""
        family, tensors = self.actions[0].family, iter(found)
        kind, columns = getattr(torch.distributions, family), dict[str, list[Tensor]]()
        for action in self.actions:
            for name, value in zip(action.parameters, tensors, strict=False):
                event = value.shape[value.ndim - kind.arg_constraints[name].event_dim :]
                value = value.reshape(steps, -1, *event)
                if name == "probs":
                    name, value = "logits", value.logit() if family == "Bernoulli" else value.log()
                columns.setdefault(name, []).append(value)
        if family == "Bernoulli":
            kind = torch.distributions.Categorical
            columns["logits"] = [pad(part[..., None], (1, 0)) for part in columns["logits"]]
        if "logits" in columns:
            finite = [part.clamp(_LOWEST_LOGIT, -_LOWEST_LOGIT) for part in columns["logits"]]
            return kind(logits=joined_logits(finite), validate_args=False)
        return kind(**{name: torch.cat(parts, 1) for name, parts in columns.items()}, validate_args=False)
