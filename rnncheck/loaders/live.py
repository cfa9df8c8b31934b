"""A module in memory: its weights, what those do not show, and whether it computes torch's equations.

The last is found by running a copy of it in float64.
"""

import copy
import inspect
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parametrize
from torch.utils._pytree import tree_leaves

from rnncheck.cells.custom.interception import in_fp32, kept_wide, undisturbed
from rnncheck.cells.custom.ownership import copied, mode_of_weights
from rnncheck.cells.gated import BY_TORCH_MODE, CELLS, RNN, RNN_RELU, Gates
from rnncheck.cells.inputs import LayerInputs, State, cast, to_torch
from rnncheck.cells.network import Network
from rnncheck.cells.stack import loop, run_stack
from rnncheck.errors import InputError, summary
from rnncheck.formats.modes import MODE_NAMES
from rnncheck.loaders.contents import CELL_BY_GATE_COUNT, Unusable, join, label

Recurrent = torch.nn.RNNBase | torch.nn.RNNCellBase

DROPOUT_OFF = "The module has dropout. It was off for the audit, as it is in eval mode."
_DIFFERS_IN_TRAINING = (
    "In training mode the module computes something else, as it does with dropout. "
    "It was audited as in eval mode, with dropout off."
)
_USE_AS_CELL = "To audit it as it is, use rnncheck.as_cell"

_STEPS = 5
_ROW_SCALES = (0.1, 1.0, 8.0, 200.0)
"""The size of each row's values in a trial. The large rows meet any clipping of the inputs or the state."""
_TOLERANCE = 1e-7
_MOST_OTHER_WEIGHTS = 1 << 22
"""The most weights that a wrapper has besides its RNN's. A larger module is a whole model, and is not run."""


def weights_of(model: torch.nn.Module) -> dict[str, Tensor]:
    """The state dict, with each parametrized weight as the model computes it. Nothing is copied."""
    weights = {
        name: value
        for name, value in model.state_dict().items()
        if isinstance(value, Tensor) and not torch.nn.parameter.is_lazy(value)
    }
    for path, module in model.named_modules(remove_duplicate=False):
        if not parametrize.is_parametrized(module):
            continue
        parts = join(path, "parametrizations.")
        weights = {name: value for name, value in weights.items() if not name.startswith(parts)}
        for name, _ in module.get_submodule("parametrizations").named_children():
            weights[join(path, name)] = weight_of(module, name)
    return weights


def weight_of(module: torch.nn.Module, name: str) -> Tensor:
    if not parametrize.is_parametrized(module, name):
        return getattr(module, name).detach()
    # A copy in eval mode: in training, spectral norm updates its buffers and dropout draws.
    with torch.no_grad():
        return copy.deepcopy(module.get_submodule(f"parametrizations.{name}")).eval()().detach()


def cell_of(rnn: Recurrent) -> Gates:
    """The cell that one of torch's modules says it is."""
    if isinstance(rnn, torch.nn.RNNBase):
        return BY_TORCH_MODE[rnn.mode]
    cell = CELL_BY_GATE_COUNT.get(len(weight_of(rnn, "weight_hh")) // rnn.hidden_size, RNN)
    return RNN_RELU if cell is RNN and getattr(rnn, "nonlinearity", None) == "relu" else cell


def with_cell(network: Network, cell: Gates) -> Network:
    """The same weights in another cell's equations."""
    return replace(network, layers=tuple(cell.layer(*layer.params.values()) for layer in network.layers))


def _own_mode(module: torch.nn.Module) -> str | None:
    is_ours = any(kind.__module__ == "rnncheck.nn" for kind in type(module).__mro__)
    return str(module.precision) if is_ours and module.precision != "auto" else mode_of_weights(module)


def _has_dropout(module: torch.nn.Module) -> bool:
    if isinstance(module, torch.nn.RNNBase) and module.dropout and module.num_layers > 1:
        return True
    return any(
        isinstance(inner, torch.nn.modules.dropout._DropoutNd) and inner.p for inner in module.modules()
    )


@dataclass(frozen=True)
class Traits:
    """The facts about an RNN module that its weights do not show."""

    cell: str
    mode: str | None
    """The precision that the module has of its own."""
    dropout: bool

    def __post_init__(self) -> None:
        if self.cell not in CELLS or self.mode not in (None, *MODE_NAMES):
            raise ValueError(f"unknown cell {self.cell!r} or mode {self.mode!r}")

    @classmethod
    def of(cls, module: torch.nn.Module, cell: Gates) -> "Traits":
        return cls(cell.name, _own_mode(module), _has_dropout(module))

    def given_to(self, network: Network) -> Network:
        """The network with these traits, in place of what was assumed from its weights alone."""
        cell = CELLS[self.cell]
        if cell.gates != CELLS[network.recurrence.name].gates:
            raise InputError(f"the recording is damaged: its weights are not those of its {self.cell} cell.")
        return replace(with_cell(network, cell), mode=self.mode, notes=(DROPOUT_OFF,) * self.dropout)


def checked_by_running(model: torch.nn.Module, network: Network, keys: list[str], chosen: bool) -> Network:
    """The network that was read from `keys` of the model's state dict, with what running the model shows.

    Raises `Unusable` if the model computes something else. If the user has `chosen` this RNN by name, a
    wrapper that changes its state gets a note instead.
    """
    holders = _modules_above(model, keys[0])
    if not holders:
        raise Unusable("no module with a forward holds its weights. Pass the model's state_dict()")
    path, owner = holders.pop()
    attributes = [key.removeprefix(f"{path}.") for key in keys] if path else keys
    with undisturbed(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if cell := _scripted_cell(owner):
            return Traits.of(owner, cell).given_to(network)
        trial = _passing_trial(owner, network, attributes)
        network = Traits.of(owner, CELLS[trial.network.recurrence.name]).given_to(network)
        if not network.notes and not trial.passes_in_training(owner):
            network = replace(network, notes=(_DIFFERS_IN_TRAINING,))
        for outer_path, outer in reversed(holders):
            if _changes_the_state(outer, path.removeprefix(outer_path).lstrip("."), network):
                fault = f"{type(outer).__name__} at {label(outer_path)} changes the RNN's state between steps"
                if not chosen:
                    raise Unusable(f"{fault}. {_USE_AS_CELL}")
                return replace(network, notes=(*network.notes, f"{fault}. That was not audited."))
    return network


def _modules_above(model: torch.nn.Module, key: str) -> list[tuple[str, torch.nn.Module]]:
    """The modules that hold `key` and can be called, the outermost first."""
    return [
        (path, module)
        for path, module in model.named_modules(remove_duplicate=False)
        if (not path or key.startswith(f"{path}."))
        if isinstance(module, torch.jit.ScriptModule) or type(module).forward is not torch.nn.Module.forward
    ]


def _scripted_cell(module: torch.nn.Module) -> Gates | None:
    """The cell of torch's class or ours after scripting or tracing, when Python cannot always call it."""
    homes = ("__torch__.torch.nn.modules.rnn.", "__torch__.rnncheck.nn.")
    if not isinstance(module, torch.jit.ScriptModule) or not module._c.qualified_name.startswith(homes):
        return None
    return BY_TORCH_MODE.get(getattr(module, "mode", module.original_name.removesuffix("Cell")))


def _widened(tensor: Tensor) -> Tensor:
    return cast(in_fp32(tensor), torch.float64)


def _trial_inputs(network: Network, from_zeros: bool) -> LayerInputs:
    generator = torch.Generator().manual_seed(0)
    scales = torch.tensor(_ROW_SCALES, dtype=torch.float64)[:, None]

    def drawn(count: int, width: int) -> Tensor:
        return scales * torch.randn(count, len(scales), width, generator=generator, dtype=torch.float64)

    x = drawn(_STEPS, network.recurrence.inputs[0].size).transpose(0, 1).contiguous()
    state = tuple(drawn(len(network.layers), part.size) for part in network.recurrence.state)
    return LayerInputs({"x": x}, tuple(map(torch.zeros_like, state)) if from_zeros else state)


def _floats(result: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor) and leaf.is_floating_point()]


def _same(found: Tensor, expected: Tensor) -> bool:
    found, expected = found.squeeze().double(), expected.squeeze().double()
    return found.shape == expected.shape and torch.allclose(found, expected, _TOLERANCE, _TOLERANCE)


@dataclass(frozen=True)
class _Convention:
    """One way in which a recurrent module might be called."""

    stepwise: bool
    takes_state: bool
    batch_first: bool = True

    def laid_out(self, sequence: Tensor) -> Tensor:
        if self.stepwise:
            return sequence[:, 0]
        return sequence if self.batch_first else sequence.transpose(0, 1).contiguous()

    def call(self, module: Any, feed: LayerInputs) -> Any:
        x = self.laid_out(feed.x).clone()
        state = [to_torch(tuple((part[0] if self.stepwise else part).clone() for part in feed.state))]
        arguments = [x, *state * self.takes_state]
        if not self.stepwise and not isinstance(module, torch.jit.ScriptModule):
            for place, name in enumerate(inspect.signature(module.forward).parameters):
                if "len" in name and place <= len(arguments):
                    arguments.insert(place, torch.full([feed.batch], feed.steps))
        with kept_wide(from_16_bits=False):
            return module(*arguments)

    def is_answered(self, result: Any, y: Tensor, final: State) -> bool:
        """Whether `result` is the outputs, the final state, or both, and nothing else."""
        found = _floats(result)
        outputs = [self.laid_out(y), y[:, -1], final[0][-1]]
        answers = [final, *((output, *rest) for output in outputs for rest in (final, ()))]
        return any(len(found) == len(answer) and all(map(_same, found, answer)) for answer in answers)


def _conventions(module: torch.nn.Module, network: Network) -> Iterator[_Convention]:
    """The ways to call `module` that are worth a try, the likeliest first."""
    own_layout = bool(getattr(module, "batch_first", False))
    kinds = [(False, own_layout), (False, not own_layout)]
    if len(network.layers) == 1:
        kinds.insert(len(kinds) if isinstance(module, torch.nn.RNNBase) else 0, (True, True))
    for takes_state in (True, False):
        yield from (_Convention(stepwise, takes_state, batch_first) for stepwise, batch_first in kinds)


@dataclass(frozen=True)
class _Trial:
    """A guess at what a module computes and at how it is called."""

    network: Network
    attributes: list[str]
    """The attributes in which the module keeps the network's weights."""
    rounding: float
    """The relative distance allowed between a weight as read and as the module computes it in float64."""
    convention: _Convention

    def passes(self, module: torch.nn.Module) -> bool:
        feed = _trial_inputs(self.network, from_zeros=not self.convention.takes_state)
        length = 1 if self.convention.stepwise else _STEPS
        for start in range(0, _STEPS, length):
            part = feed.window(start, start + length)
            result = self.convention.call(module, part)
            y, final = run_stack(loop, self._in_float64(module), part)
            if not self.convention.is_answered(result, y, final):
                return False
            feed = feed.starting_from(final)
        return True

    def passes_in_training(self, owner: torch.nn.Module) -> bool:
        with suppress(Exception):
            return self.passes(copied(owner, _widened).train())
        return False

    def _in_float64(self, module: torch.nn.Module) -> Network:
        """The network in float64. A weight that the module computes, as in weight norm, keeps its bits."""
        attributes = iter(self.attributes)

        def exact(_: str, weight: Tensor) -> Tensor:
            ours, attribute = weight.double(), next(attributes)
            with suppress(AttributeError):
                theirs = attrgetter(attribute)(module)
                is_computed = attribute not in dict(module.named_parameters())
                if is_computed and (theirs - ours).norm() <= self.rounding * ours.norm():
                    return theirs.double()
            return ours

        return self.network.with_weights(exact)


def _passing_trial(owner: torch.nn.Module, network: Network, attributes: list[str]) -> _Trial:
    gates = CELLS[network.recurrence.name].gates
    candidates = [with_cell(network, cell) for cell in CELLS.values() if cell.gates == gates]
    dtypes = {torch.float32, *(p.dtype for p in owner.parameters() if p.is_floating_point())}
    rounding = 8 * max(torch.finfo(dtype).eps for dtype in dtypes)
    errors, ran = [], False
    for convention in _conventions(owner, network):
        for candidate in candidates:
            trial = _Trial(candidate, attributes, rounding, convention)
            try:
                if trial.passes(copied(owner, _widened).eval()):
                    return trial
                ran = True
            except Exception as error:  # Someone else's forward, called in a way that is only a guess.
                errors.append(error)
    kind, equations = type(owner).__name__, f"torch's {network.recurrence.name.upper()}"
    if ran:
        has_hooks = " with its hooks" if owner._forward_hooks or owner._forward_pre_hooks else ""
        raise Unusable(f"when it is run{has_hooks}, {kind} does not compute {equations}. {_USE_AS_CELL}")
    raise Unusable(
        f"{kind} could not be run to see whether it computes {equations} ({summary(errors[0])}). "
        f"{_USE_AS_CELL}. If you know that it does, pass its state_dict()"
    )


@dataclass(frozen=True)
class _Call:
    """A call of the RNN inside a wrapper."""

    state: list[Tensor]
    results: list[Tensor]


def _changes_the_state(wrapper: torch.nn.Module, inner_path: str, network: Network) -> bool:
    """Whether `wrapper` is seen to alter the state of the RNN in it. One that cannot be called is not."""
    only_forwards = hasattr(wrapper, "_orig_mod") or type(wrapper).__module__.startswith("torch.nn.parallel")
    other_weights = sum(map(Tensor.numel, wrapper.parameters())) - sum(map(Tensor.numel, network.weights()))
    if only_forwards or other_weights > _MOST_OTHER_WEIGHTS:
        return False
    for convention in _conventions(wrapper.get_submodule(inner_path), network):
        with suppress(Exception):  # Someone else's forward, called in a way that is only a guess.
            return _is_seen_to_change(copied(wrapper, _widened).eval(), inner_path, network, convention)
    return False


def _is_seen_to_change(wrapper: Any, inner_path: str, network: Network, convention: _Convention) -> bool:
    calls: list[_Call] = []

    def watch(_: Any, args: tuple, kwargs: dict[str, Any], result: Any) -> None:
        state, results = _floats((args, kwargs))[1:], _floats(result)
        calls.append(_Call([part.clone() for part in state], [value.clone() for value in results]))

    wrapper.get_submodule(inner_path).register_forward_hook(watch, with_kwargs=True)
    feed = _trial_inputs(network, from_zeros=not convention.takes_state)
    returned = _floats(convention.call(wrapper, feed))
    if not convention.takes_state:  # It may keep the state itself, from one call to the next.
        convention.call(wrapper, feed)
    if not calls:
        return False
    at_the_ends = convention.takes_state and _alters_at_the_ends(calls, feed.state, returned)
    return at_the_ends or _alters_between_calls(calls)


def _alters_between_calls(calls: list[_Call]) -> bool:
    """Whether a call starts from a state that is not zeros, the first call's, or one that was returned."""
    known = list(calls[0].state)
    for call in calls:
        if any(part.any() and not _among(part, known) for part in call.state):
            return True
        known += call.results
    return False


def _alters_at_the_ends(calls: list[_Call], given: State, returned: list[Tensor]) -> bool:
    """Whether a wrapper that takes a state and returns one alters it on its way in or out."""
    first, final = calls[0].state, calls[-1].results[-len(given) :]
    like_a_state = [value for value in returned if any(value.shape == part.shape for part in final)]
    if len(first) != len(given) or len(like_a_state) < len(given):
        return False
    passed_in = all(_among(part, list(given)) for part in first)
    return not (passed_in and all(_among(part, like_a_state) for part in final))


def _among(value: Tensor, others: list[Tensor]) -> bool:
    """Whether one of `others` holds the same numbers, in whatever layout."""
    numbers = value.flatten().sort().values
    return any(_same(numbers, other.flatten().sort().values) for other in others)
