"""From a network's outputs to what a policy makes of them: a distribution over actions, or a value."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Distribution, Normal, kl_divergence

from rnncheck import catalog
from rnncheck.cells.custom.cell import DISCRETE, CustomCell, family_of, output_values, unwrapped
from rnncheck.cells.network import LinearHead, Network
from rnncheck.errors import InputError, summary
from rnncheck.formats.flags import pinned
from rnncheck.policy.heads import HeadGraph, is_value_head, joined_logits
from rnncheck.schema.figures import PolicyPart

OUTPUT = "output"
"""As `--head`, it says that a user's cell is the whole policy."""


@dataclass(frozen=True)
class Policy:
    """What follows a network. Both functions take its outputs [N, features], and answer in float64."""

    part: PolicyPart
    actions: Callable[[Tensor], Distribution] | None = None
    values: Callable[[Tensor], Tensor] | None = None
    recorded: HeadGraph | None = None
    """In place of `actions`. What else flows into it differs from step to step."""

    @property
    def has_actions(self) -> bool:
        return self.actions is not None or self.recorded is not None

    def distribution(self, y: Tensor, valid: Tensor | None, start: int) -> Distribution | None:
        """The policy, a step to a row, on outputs [B, T, H] from step `start`. None if it takes no step."""
        if self.recorded is not None:
            return self.recorded.distribution(y, start)
        steps = valid_steps(y, valid)
        return self.actions(steps) if self.actions is not None and len(steps) else None


def valid_steps(y: Tensor, valid: Tensor | None) -> Tensor:
    """Outputs [B, T, H] as [N, H] in fp32, without padding."""
    return (y.flatten(0, 1) if valid is None else y[valid.to(y.device)]).float()


def _in_float64(found: Tensor | Distribution) -> Distribution:
    """Logits or a distribution in float64. The divergences are near 1e-8, of which fp32 leaves only noise."""
    if isinstance(found, Distribution):
        found = unwrapped(found)
    if isinstance(found, Normal):
        return Normal(found.loc.double(), found.scale.double(), validate_args=False)
    if isinstance(found, Bernoulli):
        logits = found.logits.double()
        found = torch.stack([torch.zeros_like(logits), logits], -1)
    if isinstance(found, Categorical):
        found = found.logits
    if isinstance(found, Distribution):
        return found
    if found.ndim == 1 or found.shape[-1] == 1:
        return _in_float64(Bernoulli(logits=found, validate_args=False))
    return Categorical(logits=found.double(), validate_args=False)


def _of_linear(head: LinearHead, width: int, part: PolicyPart) -> Policy:
    if head.weight.shape[1] != width:
        raise InputError(
            f"the head {head.name!r} takes {head.weight.shape[1]} features, but the RNN gives {width}. "
            "If layers lie between them, give --head package.module:function."
        )

    def linear(y: Tensor) -> Tensor:
        out = y.double() @ head.weight.to(y.device).double().T
        return out if head.bias is None else out + head.bias.to(out)

    def actions(y: Tensor) -> Distribution:
        out = linear(y)
        if head.log_std is None:
            return _in_float64(out)
        return Normal(out, head.log_std.to(out).exp(), validate_args=False)

    is_value = is_value_head(head.name, len(head.weight))
    return Policy(part, values=linear) if is_value else Policy(part, actions)


def _name_in(model: Any, head: Callable[..., Any]) -> str:
    """What a head is called: in the model that holds it, or else as a function or a class."""
    modules = model.named_modules() if isinstance(model, torch.nn.Module) else ()
    own_name = getattr(head, "__name__", type(head).__name__)
    return next((name for name, module in modules if module is head), own_name)


def _of_function(head: Callable[..., Any], width: int, part: PolicyPart, model: Any) -> Policy:
    function = copy.deepcopy(head).float().eval() if isinstance(head, torch.nn.Module) else head
    modules = [module for module in (function, model) if isinstance(module, torch.nn.Module)]
    device = next((p.device for module in modules for p in module.parameters()), torch.device("cpu"))

    def call(y: Tensor) -> Any:
        with torch.no_grad(), pinned(tf32=False, third_party=True):
            return function(y.to(device, torch.float32, copy=True))

    try:
        trial = call(torch.zeros(2, width))
        if isinstance(trial, Tensor) and is_value_head(_name_in(model, head), trial[0].numel()):
            return Policy(part, values=lambda y: call(y).double())
        kl_divergence(_in_float64(trial), _in_float64(trial))
    except Exception as error:
        raise InputError(
            f"the head must take outputs [N, {width}] and return logits or a torch Distribution "
            f"that has a KL divergence ({summary(error)})."
        ) from error
    return Policy(part, lambda y: _in_float64(call(y)))


@dataclass(frozen=True)
class _Output:
    """One of the things that a step returns, and its columns among the step's joined outputs."""

    example: Tensor | Distribution
    start: int
    shape: torch.Size

    def values(self, y: Tensor) -> Tensor:
        return y[:, self.start : self.start + self.shape.numel()].reshape(len(y), *self.shape).double()

    def distribution(self, y: Tensor) -> Distribution:
        if isinstance(self.example, Tensor):
            return _in_float64(self.values(y))
        return _in_float64(family_of(self.example).rebuilt(self.values(y)))


def _joint(choices: list[_Output], y: Tensor) -> Distribution:
    """Several discrete actions as one Categorical of [N, actions, the most options that any has]."""
    each: list[Any] = [choice.distribution(y) for choice in choices]
    logits = [one.logits.reshape(len(y), -1, one.logits.shape[-1]) for one in each]
    return _in_float64(joined_logits(logits))


def _leaves(output: Any) -> list[Tensor | Distribution]:
    if isinstance(output, Mapping | tuple | list):
        items = output.values() if isinstance(output, Mapping) else output
        return [leaf for item in items for leaf in _leaves(item)]
    is_measured = isinstance(output, Distribution) or (output is not None and output.is_floating_point())
    return [output] if is_measured else []


def _outputs_of(cell: CustomCell) -> list[_Output]:
    """What a step returns, in the order in which `output_values` joins it. Empty if it is complex."""
    if not cell.convention.separate_output:
        return []
    with torch.no_grad():
        returned, _ = cell.call(cell.params, cell.example_inputs, cell.example_state)
    outputs, start = [], 0
    for leaf in _leaves(returned):
        outputs.append(_Output(leaf, start, output_values(leaf, 1).shape[1:]))
        start += outputs[-1].shape.numel()
    return outputs if start == cell.output.size else []


def _of_cell(cell: CustomCell, *, asked: bool) -> Policy | None:
    """The policy that a cell's step returns. A tensor is taken for logits only if that was `asked`."""
    outputs = _outputs_of(cell)
    tensors = [output for output in outputs if isinstance(output.example, Tensor)]
    actions = [output for output in outputs if isinstance(output.example, Distribution)]
    if asked and not actions:
        actions = tensors if len(tensors) == 1 else [output for output in tensors if output.shape.numel() > 1]
    families = set(cell.convention.distributions)
    are_choices = len(actions) > 1 and bool(families) and families <= DISCRETE
    if len(actions) != 1 and not are_choices:
        if asked:
            raise InputError(
                f"--head {OUTPUT} needs a step that returns (output, new_state), with one tensor of logits, "
                f"one distribution or several discrete ones in its output. This one has {len(actions)}."
            )
        return None
    distribution = partial(_joint, actions) if are_choices else actions[0].distribution
    scalars = [output for output in tensors if output.shape.numel() == 1 and output is not actions[0]]
    return Policy("whole", distribution, scalars[0].values if len(scalars) == 1 else None)


def policy_of(
    head: LinearHead | HeadGraph | Callable[..., Any] | str | None, network: Network, model: Any
) -> Policy | None:
    """The policy that `head` makes of `network`'s outputs.

    `model` is what the weights came from: a plain function is called on that module's device.
    Only a user's cell takes `output` as its `head`, or can be a policy without one.
    """
    cell = network.recurrence if isinstance(network.recurrence, CustomCell) else None
    if head is None:
        return None if cell is None else _of_cell(cell, asked=False)
    if isinstance(head, HeadGraph):
        return Policy("rnn", recorded=head)
    if isinstance(head, str) and catalog.names_code(head):
        head = catalog.load_users(head, "head")
        if not callable(head):
            raise InputError(f"the head must be a function or a module, not {type(head).__name__}.")
    if isinstance(head, str):
        if cell is None or head != OUTPUT:
            raise InputError(
                f"--head {head} needs --weights. If your cell's output is the policy, say --head {OUTPUT}. "
                "If a head follows it, give --head package.module:function."
            )
        return _of_cell(cell, asked=True)
    if network.bidirectional:
        raise InputError("--head compares with step-by-step collection, which a bidirectional RNN cannot do.")
    part: PolicyPart = "rnn" if cell is None else "cell"
    if isinstance(head, LinearHead):
        return _of_linear(head, network.output_size, part)
    return _of_function(head, network.output_size, part, model)
