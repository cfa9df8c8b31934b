"""The swap between torch's modules and ours. Ours are subclasses, so a module need only change its class."""

import gc
import sys
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch.nn.utils import parametrize

from rnncheck.errors import InputError
from rnncheck.formats.modes import float_mode_name
from rnncheck.nn.base import OWN_ATTRIBUTES, Recurrent

Classes = Mapping[Any, type]
"""The class that a module is to have, by the one that it has."""


def to_ours(model: torch.nn.Module, classes: Classes, precision: str, batch_invariant: bool) -> None:
    precision, found = float_mode_name(precision, "precision"), _rnns(model)
    if not found:
        warnings.warn("swap found no torch.nn.GRU, LSTM, GRUCell or LSTMCell in this model.", stacklevel=3)
    for name, rnn in found.items():
        if obstacle := _obstacle(rnn, classes):
            warnings.warn(f"swap left {name} as it is: {obstacle}.", stacklevel=3)
        else:
            _change_class(rnn, classes)
            rnn._configure(precision, batch_invariant)
    for name, module in model.named_modules():
        if (backend := getattr(module, "recurrent_backend", None)) in ("scan", "triton"):
            warnings.warn(
                f"{name or 'the model'} runs sequences in TorchRL's {backend} backend, which never calls "
                "the swapped module. Set its recurrent_backend to 'pad'.",
                stacklevel=3,
            )


def to_torchs(model: torch.nn.Module, classes: Classes) -> None:
    for name, rnn in _rnns(model).items():
        if not isinstance(rnn, Recurrent):
            continue
        if obstacle := _obstacle(rnn, classes):
            warnings.warn(f"unswap left {name} as it is: {obstacle}.", stacklevel=3)
            continue
        _change_class(rnn, classes)
        for attribute in OWN_ATTRIBUTES:
            vars(rnn).pop(attribute, None)
        if isinstance(rnn, torch.nn.RNNBase):
            rnn._init_flat_weights()


def swap_on_load(policy: torch.nn.Module, build: Callable[..., Any], *options: Any) -> None:
    """Has any Stable-Baselines3 algorithm that owns `policy` rebuild it by `build(its class, *options, ...)`.

    `load` makes a new policy from the saved `policy_class`. With no options, that is the plain class again.
    """
    library = sys.modules.get("stable_baselines3.common.base_class")
    if library is None or not isinstance(policy, library.BasePolicy):
        return
    # A policy has no reference to its algorithm.
    for algorithm in gc.get_objects():
        if library.BaseAlgorithm in type(algorithm).__mro__ and vars(algorithm).get("policy") is policy:
            kind = algorithm.policy_class
            if isinstance(kind, partial) and kind.func is build:
                kind = kind.args[0]
            algorithm.policy_class = partial(build, kind, *options) if options else kind


def _rnns(model: torch.nn.Module) -> dict[str, Any]:
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"model must be a torch.nn.Module, such as a policy, but is {type(model).__name__}.")
    modules = model.named_modules()
    return {
        name or "the model": rnn
        for name, rnn in modules
        if isinstance(rnn, torch.nn.RNNBase | torch.nn.RNNCellBase)
    }


def _obstacle(rnn: torch.nn.Module, classes: Classes) -> str | None:
    kind = parametrize.type_before_parametrizations(rnn)
    if kind not in classes:
        return f"its class is {kind.__module__}.{kind.__qualname__}, not a plain GRU or LSTM"
    if "forward" in vars(rnn):
        return "its forward method has been replaced"
    return "it has a projection" if getattr(rnn, "proj_size", 0) else None


def _change_class(rnn: torch.nn.Module, classes: Classes) -> None:
    kind = classes[parametrize.type_before_parametrizations(rnn)]
    if parametrize.is_parametrized(rnn):
        # torch keeps the computed weights as properties of a subclass that it made for this module.
        kind = type(f"Parametrized{kind.__name__}", (kind,), dict(vars(type(rnn))))
    rnn.__class__ = kind
