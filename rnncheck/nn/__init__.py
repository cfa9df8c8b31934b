"""Drop-in GRU and LSTM modules on the fused kernels, with episode resets and a choice of precision."""

import gc
import sys
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.utils import parametrize
from torch.nn.utils.rnn import PackedSequence

from rnncheck.errors import InputError
from rnncheck.formats.modes import float_mode_name
from rnncheck.nn.base import OWN_ATTRIBUTES, Cell, Layers, Recurrent, renamed

__all__ = ["GRU", "LSTM", "GRUCell", "LSTMCell", "swap", "unswap"]

_Model = TypeVar("_Model", bound=torch.nn.Module)


class GRU(Layers, torch.nn.GRU):  # type: ignore[misc]
    """A `torch.nn.GRU` with the same arguments, state dict and call, plus resets and a choice of arithmetic.

    `precision` is a mode or a preset. It alone decides the arithmetic: autocast and torch's TF32 flags
    do not, except that `auto` may follow them. The state is kept in fp32, and results have the dtype of
    the weights. Without Triton and an NVIDIA GPU of compute capability 8.0 or more, in float64, and once
    it is scripted or exported to ONNX, the module runs on torch's operators and `precision` has no effect.

    With `batch_invariant`, a row's outputs and state have the same bits whatever the batch around it, and
    however its sequence is cut into calls.
    """

    def forward(  # type: ignore[override]
        self,
        input: Tensor | PackedSequence | None = None,
        hx: Tensor | None = None,
        *unused: None,
        resets: Tensor | None = None,
        mask: Tensor | None = None,
        x: Tensor | PackedSequence | None = None,
    ) -> tuple[Any, Tensor]:
        """Returns (output, h_n). `x` is another name for `input`.

        `resets` and `mask` hold 0 and 1 in any dtype, and are laid out like the input without its last axis.
        A reset at step t zeroes the state before that step. The reverse direction is cut at the same
        boundary, between t and t-1. A step whose mask is 0 is skipped, and its output is zero.
        """
        y, final = self._run(input, x, hx, resets, mask, unused)
        return y, final[0]

    @torch.jit.export
    def forward_scripted(self, input: Tensor, hx: Tensor | None = None) -> tuple[Tensor, Tensor]:
        y, final = self._run_scripted(input, None if hx is None else [hx])
        return y, final[0]


class LSTM(Layers, torch.nn.LSTM):  # type: ignore[misc]
    """A `torch.nn.LSTM` without projections. The further arguments are those of `GRU`."""

    def forward(  # type: ignore[override]
        self,
        input: Tensor | PackedSequence | None = None,
        hx: tuple[Tensor, Tensor] | None = None,
        *unused: None,
        resets: Tensor | None = None,
        mask: Tensor | None = None,
        x: Tensor | PackedSequence | None = None,
    ) -> tuple[Any, tuple[Tensor, Tensor]]:
        """Returns (output, (h_n, c_n)). A reset zeroes both h and c."""
        y, final = self._run(input, x, hx, resets, mask, unused)
        return y, (final[0], final[1])

    @torch.jit.export
    def forward_scripted(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        y, final = self._run_scripted(input, None if hx is None else [hx[0], hx[1]])
        return y, (final[0], final[1])


class GRUCell(Cell, torch.nn.GRUCell):
    """A `torch.nn.GRUCell` that computes one step of `GRU`, with its `precision` and `batch_invariant`."""

    mode = "GRU"
    _torchs_forward = renamed(torch.nn.GRUCell.forward, "_torchs_forward")

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        # TorchScript compiles only the branch that it takes.
        return self._torchs_forward(input, hx) if torch.jit.is_scripting() else self._step(input, hx)


class LSTMCell(Cell, torch.nn.LSTMCell):
    """A `torch.nn.LSTMCell` that computes one step of `LSTM`, with the same further arguments."""

    mode = "LSTM"
    _torchs_forward = renamed(torch.nn.LSTMCell.forward, "_torchs_forward")

    def forward(self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        return self._torchs_forward(input, hx) if torch.jit.is_scripting() else self._step(input, hx)


_TORCHS = {GRU: torch.nn.GRU, LSTM: torch.nn.LSTM, GRUCell: torch.nn.GRUCell, LSTMCell: torch.nn.LSTMCell}
_OURS = {kind: ours for ours, torchs in _TORCHS.items() for kind in (ours, torchs)}


def swap(model: _Model, *, precision: str = "auto", batch_invariant: bool = False) -> _Model:
    """Turn every `torch.nn.GRU`, `LSTM`, `GRUCell` and `LSTMCell` in `model` into ours, and return `model`.

    The modules stay the same objects, with the same Parameters and hooks, so optimizers, tied weights and
    checkpoints keep working. Those that are ours already take the new options. A warning names any that must
    stay. A Stable-Baselines3 policy is swapped again when its algorithm is saved and loaded.
    """
    precision, found = float_mode_name(precision, "precision"), _rnns(model)
    if not found:
        warnings.warn("swap found no torch.nn.GRU, LSTM, GRUCell or LSTMCell in this model.", stacklevel=2)
    for name, rnn in found.items():
        if obstacle := _obstacle(rnn, _OURS):
            warnings.warn(f"swap left {name} as it is: {obstacle}.", stacklevel=2)
        else:
            _change_class(rnn, _OURS)
            rnn._configure(precision, batch_invariant)
    for name, module in model.named_modules():
        if (backend := getattr(module, "recurrent_backend", None)) in ("scan", "triton"):
            warnings.warn(
                f"{name or 'the model'} runs sequences in TorchRL's {backend} backend, which never calls "
                "the swapped module. Set its recurrent_backend to 'pad'.",
                stacklevel=2,
            )
    _swap_on_load(model, precision, batch_invariant)
    return model


def unswap(model: _Model) -> _Model:
    """Turn our modules in `model` into torch's, in place, and return `model`."""
    for name, rnn in _rnns(model).items():
        if not isinstance(rnn, Recurrent):
            continue
        if obstacle := _obstacle(rnn, _TORCHS):
            warnings.warn(f"unswap left {name} as it is: {obstacle}.", stacklevel=2)
            continue
        _change_class(rnn, _TORCHS)
        for attribute in OWN_ATTRIBUTES:
            vars(rnn).pop(attribute, None)
        if isinstance(rnn, torch.nn.RNNBase):
            rnn._init_flat_weights()
    _swap_on_load(model)
    return model


def _swapped_policy(kind: Any, precision: str, batch_invariant: bool, /, *args: Any, **kwargs: Any) -> Any:
    """A new policy of this class, swapped. Saved Stable-Baselines3 models call this function by its name."""
    return swap(kind(*args, **kwargs), precision=precision, batch_invariant=batch_invariant)


def _swap_on_load(policy: torch.nn.Module, *options: Any) -> None:
    """Has any Stable-Baselines3 algorithm that owns `policy` swap it with these options when loaded.

    `load` makes a new policy from the saved `policy_class`. With no options, that is the plain class again.
    """
    library = sys.modules.get("stable_baselines3.common.base_class")
    if library is None or not isinstance(policy, library.BasePolicy):
        return
    # A policy has no reference to its algorithm.
    for algorithm in gc.get_objects():
        if library.BaseAlgorithm in type(algorithm).__mro__ and vars(algorithm).get("policy") is policy:
            kind = algorithm.policy_class
            if isinstance(kind, partial) and kind.func is _swapped_policy:
                kind = kind.args[0]
            algorithm.policy_class = partial(_swapped_policy, kind, *options) if options else kind


def _rnns(model: torch.nn.Module) -> dict[str, Any]:
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"model must be a torch.nn.Module, such as a policy, but is {type(model).__name__}.")
    modules = model.named_modules()
    return {
        name or "the model": rnn
        for name, rnn in modules
        if isinstance(rnn, torch.nn.RNNBase | torch.nn.RNNCellBase)
    }


def _obstacle(rnn: torch.nn.Module, classes: Mapping[Any, type]) -> str | None:
    kind = parametrize.type_before_parametrizations(rnn)
    if kind not in classes:
        return f"its class is {kind.__module__}.{kind.__qualname__}, not a plain GRU or LSTM"
    if "forward" in vars(rnn):
        return "its forward method has been replaced"
    return "it has a projection" if getattr(rnn, "proj_size", 0) else None


def _change_class(rnn: torch.nn.Module, classes: Mapping[Any, type]) -> None:
    """Ours are subclasses of torch's, so a swap need only change a module's class."""
    kind = classes[parametrize.type_before_parametrizations(rnn)]
    if parametrize.is_parametrized(rnn):
        # torch keeps the computed weights as properties of a subclass that it made for this module.
        kind = type(f"Parametrized{kind.__name__}", (kind,), dict(vars(type(rnn))))
    rnn.__class__ = kind
