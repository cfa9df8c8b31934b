"""Whether a live module computes torch's equations, found by running a copy of it in float64."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from rnncheck.cells.custom.interception import in_fp32, kept_wide, undisturbed
from rnncheck.cells.custom.ownership import copied
from rnncheck.cells.gated import BY_TORCH_MODE, CELLS, Gates
from rnncheck.cells.inputs import LayerInputs, State, cast, to_torch
from rnncheck.cells.network import Network
from rnncheck.cells.stack import loop, run_stack
from rnncheck.errors import summary
from rnncheck.loaders.contents import Unusable, label
from rnncheck.loaders.live import Traits, with_cell

STEPS = 5
_ROW_SCALES = (0.1, 1.0, 8.0, 200.0)
"""The large rows meet any clipping of the inputs or the state."""
_TOLERANCE = 1e-7


def widened(tensor: Tensor) -> Tensor:
    return cast(in_fp32(tensor), torch.float64)


def probe(network: Network, from_zeros: bool) -> LayerInputs:
    generator = torch.Generator().manual_seed(0)
    scales = torch.tensor(_ROW_SCALES, dtype=torch.float64)[:, None]

    def drawn(count: int, width: int) -> Tensor:
        return scales * torch.randn(count, len(scales), width, generator=generator, dtype=torch.float64)

    x = drawn(STEPS, network.recurrence.inputs[0].size).transpose(0, 1).contiguous()
    state = tuple(drawn(len(network.layers), part.size) for part in network.recurrence.state)
    return LayerInputs({"x": x}, tuple(map(torch.zeros_like, state)) if from_zeros else state)


def floats(result: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor) and leaf.is_floating_point()]


def same(found: Tensor, expected: Tensor) -> bool:
    found, expected = found.squeeze().double(), expected.squeeze().double()
    return found.shape == expected.shape and torch.allclose(found, expected, _TOLERANCE, _TOLERANCE)


@dataclass(frozen=True)
class Convention:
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
        found = floats(result)
        outputs = [self.laid_out(y), y[:, -1], final[0][-1]]
        answers = [final, *((output, *rest) for output in outputs for rest in (final, ()))]
        return any(len(found) == len(answer) and all(map(same, found, answer)) for answer in answers)


def conventions(module: torch.nn.Module, network: Network) -> Iterator[Convention]:
    """The likeliest first."""
    own_layout = bool(getattr(module, "batch_first", False))
    kinds = [(False, own_layout), (False, not own_layout)]
    if len(network.layers) == 1:
        kinds.insert(len(kinds) if isinstance(module, torch.nn.RNNBase) else 0, (True, True))
    for takes_state in (True, False):
        yield from (Convention(stepwise, takes_state, batch_first) for stepwise, batch_first in kinds)


_MOST_OTHER_WEIGHTS = 1 << 22
"""A module with this many more weights than its RNN is a whole model, and is not copied to be run."""


@dataclass(frozen=True)
class _Call:
    """Of the RNN inside the wrapper."""

    state: list[Tensor]
    results: list[Tensor]


def changes_the_state(wrapper: torch.nn.Module, inner_path: str, network: Network) -> bool:
    """Whether `wrapper` is seen to alter the state of the RNN in it. One that cannot be called is not."""
    only_forwards = hasattr(wrapper, "_orig_mod") or type(wrapper).__module__.startswith("torch.nn.parallel")
    other_weights = sum(map(Tensor.numel, wrapper.parameters())) - sum(map(Tensor.numel, network.weights()))
    if only_forwards or other_weights > _MOST_OTHER_WEIGHTS:
        return False
    for convention in conventions(wrapper.get_submodule(inner_path), network):
        with suppress(Exception):  # Someone else's forward, called in a way that is only a guess.
            return _is_seen_to_change(copied(wrapper, widened).eval(), inner_path, network, convention)
    return False


def _is_seen_to_change(wrapper: Any, inner_path: str, network: Network, convention: Convention) -> bool:
    calls: list[_Call] = []

    def watch(_: Any, args: tuple, kwargs: dict[str, Any], result: Any) -> None:
        state, results = floats((args, kwargs))[1:], floats(result)
        calls.append(_Call([part.clone() for part in state], [value.clone() for value in results]))

    wrapper.get_submodule(inner_path).register_forward_hook(watch, with_kwargs=True)
    feed = probe(network, from_zeros=not convention.takes_state)
    returned = floats(convention.call(wrapper, feed))
    if not convention.takes_state:  # It may keep the state itself, from one call to the next.
        convention.call(wrapper, feed)
    if not calls:
        return False
    return _between_calls(calls) or (convention.takes_state and _at_the_ends(calls, feed.state, returned))


def _between_calls(calls: list[_Call]) -> bool:
    """Whether a call starts from a state that is not zeros, the first call's, or one that was returned."""
    known = list(calls[0].state)
    for call in calls:
        if any(part.any() and not _among(part, known) for part in call.state):
            return True
        known += call.results
    return False


def _at_the_ends(calls: list[_Call], given: State, returned: list[Tensor]) -> bool:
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
    return any(same(numbers, other.flatten().sort().values) for other in others)


_USE_AS_CELL = "To audit it as it is, use rnncheck.as_cell"
_DIFFERS_IN_TRAINING = (
    "In training mode the module computes something else, as it does with dropout. "
    "It was audited as in eval mode, with dropout off."
)


def checked_by_running(model: torch.nn.Module, network: Network, keys: list[str], chosen: bool) -> Network:
    """`network`, which was read from `keys` of the model's state dict, with what running it has shown.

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
            if changes_the_state(outer, path.removeprefix(outer_path).lstrip("."), network):
                fault = f"{type(outer).__name__} at {label(outer_path)} changes the RNN's state between steps"
                if not chosen:
                    raise Unusable(f"{fault}. {_USE_AS_CELL}")
                return replace(network, notes=(*network.notes, f"{fault}. That was not audited."))
    return network


def _modules_above(model: torch.nn.Module, key: str) -> list[tuple[str, torch.nn.Module]]:
    """Those that hold `key` and can be called, the outermost first."""

    def has_forward(module: torch.nn.Module) -> bool:
        return (
            isinstance(module, torch.jit.ScriptModule) or type(module).forward is not torch.nn.Module.forward
        )

    return [
        (path, module)
        for path, module in model.named_modules(remove_duplicate=False)
        if (not path or key.startswith(f"{path}.")) and has_forward(module)
    ]


def _scripted_cell(module: torch.nn.Module) -> Gates | None:
    """The cell of one of torch's own classes after scripting or tracing, which Python cannot always call."""
    if (
        not isinstance(module, torch.jit.ScriptModule)
        or ".torch.nn.modules.rnn." not in module._c.qualified_name
    ):
        return None
    return BY_TORCH_MODE.get(getattr(module, "mode", module.original_name.removesuffix("Cell")))


@dataclass(frozen=True)
class _Trial:
    network: Network
    attributes: list[str]
    """Where the module keeps each of the network's weights."""
    rounding: float
    """How far a weight that we have read may lie from the one that is computed in float64."""
    convention: Convention

    def passes(self, module: torch.nn.Module) -> bool:
        feed = probe(self.network, from_zeros=not self.convention.takes_state)
        length = 1 if self.convention.stepwise else STEPS
        for start in range(0, STEPS, length):
            part = feed.window(start, start + length)
            result = self.convention.call(module, part)
            y, final = run_stack(loop, self._in_float64(module), part)
            if not self.convention.is_answered(result, y, final):
                return False
            feed = feed.starting_from(final)
        return True

    def passes_in_training(self, owner: torch.nn.Module) -> bool:
        with suppress(Exception):
            return self.passes(copied(owner, widened).train())
        return False

    def _in_float64(self, module: torch.nn.Module) -> Network:
        """A weight that the module computes, as weight norm does, has more bits there than we have read."""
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
    for convention in conventions(owner, network):
        for candidate in candidates:
            trial = _Trial(candidate, attributes, rounding, convention)
            try:
                if trial.passes(copied(owner, widened).eval()):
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
