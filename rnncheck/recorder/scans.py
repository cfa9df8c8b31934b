"""The calls in which transformers' state-space and delta-rule layers run their recurrence.

Those are plain functions of the layer's Python module, which no hook reaches. So while a capture lasts, each
is replaced there by one that looks at its arguments and passes them on.
"""

import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from rnncheck.cells.mamba1 import Mamba1
from rnncheck.cells.matrix import GATED_DELTA, KDA, MAMBA2, MatrixState, Rule
from rnncheck.cells.protocol import Recurrence
from rnncheck.recorder.calls import Call, NotRecorded, array, whole_rows

FAMILIES = "transformers' Mamba, Mamba-2, gated delta and Kimi delta layers"

_Arguments = Mapping[str, Any]
_Read = tuple[dict[str, Tensor], Tensor | None]
"""A cell's inputs as [B, T, ...], and the state that the call starts from if it is given one."""


def _for_each_head(values: Tensor, heads: int) -> Tensor:
    return values.float().repeat_interleave(heads // values.shape[2], 2)


def _mamba2(
    given: _Arguments, x: Tensor, dt: Tensor, rate: Tensor, k: Tensor, q: Tensor
) -> dict[str, Tensor]:
    """For a `dt` that holds its bias already. The skip connection D is outside the recurrence."""
    dt = (softplus(dt) if given.get("dt_softplus") else dt).clamp(*given.get("dt_limit", (0, None))).float()
    q, k = (_for_each_head(values, x.shape[2]) for values in (q, k))
    return {"q": q, "k": k, "v": x.float() * dt[..., None], "g": dt * rate.float()}


def _biased(given: _Arguments) -> Tensor:
    """`dt` with its bias."""
    dt, bias = given["dt"], given.get("dt_bias")
    return dt if bias is None else dt + bias.to(dt.dtype)


def _mamba2_prefill(given: _Arguments) -> _Read:
    inputs = _mamba2(given, given["hidden_states"], _biased(given), given["A"], given["B"], given["C"])
    state = given.get("initial_states")
    return inputs, None if state is None else state.mT


def _mamba2_decode(given: _Arguments) -> _Read:
    # dt and A come repeated along the axes of a head.
    dt, rate = _biased(given)[:, None, ..., 0], given["A"][:, 0, 0]
    x, k, q = (given[name][:, None] for name in ("hidden_states", "B", "C"))
    return _mamba2(given, x, dt, rate, k, q), given["state"].mT


def _mamba1_prefill(given: _Arguments) -> _Read:
    x, dt, b, c = (given[name].mT for name in ("hidden_states", "dt", "B", "C"))
    bias = given.get("delta_bias")
    dt = dt if bias is None else dt + bias.to(dt.dtype)
    return {"x": x, "dt": softplus(dt) if given.get("delta_softplus") else dt, "B": b, "C": c}, None


def _mamba1_decode(given: _Arguments) -> _Read:
    dt = softplus(_biased(given)) if given.get("dt_softplus") else _biased(given)
    inputs = {"x": given["hidden_states"], "dt": dt, "B": given["B"], "C": given["C"]}
    return {name: values[:, None] for name, values in inputs.items()}, given["state"]


def _gated_delta(given: _Arguments) -> _Read:
    v = given["value"]
    q, k = (_for_each_head(given[name], v.shape[2]) for name in ("query", "key"))
    if given.get("use_qk_l2norm_in_kernel"):
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    inputs = {"q": q * q.shape[-1] ** -0.5, "k": k, "v": v, "g": given["g"], "beta": given["beta"]}
    return inputs, given.get("initial_state")


@dataclass(frozen=True)
class _Function:
    """One of transformers' functions, and how to read a call of it."""

    rule: Rule | None
    """None for Mamba-1, which has no heads."""
    positional: tuple[str, ...]
    """The names of its first parameters. The layers pass the later ones by keyword."""
    read: Callable[[_Arguments], _Read]
    final: Callable[[_Arguments, Any], Tensor | None]
    """The state after the call, from its arguments and its result."""


def _delta_function(rule: Rule) -> _Function:
    return _Function(rule, ("query", "key", "value", "g", "beta"), _gated_delta, lambda _, result: result[1])


FUNCTIONS = {
    "mamba_selective_scan": _Function(
        None,
        ("hidden_states", "dt", "A", "B", "C"),
        _mamba1_prefill,
        lambda _, result: result[1] if isinstance(result, tuple) else None,
    ),
    "mamba_selective_state_update": _Function(
        None, ("state", "hidden_states", "dt", "A", "B", "C"), _mamba1_decode, lambda given, _: given["state"]
    ),
    "mamba2_chunk_scan": _Function(
        MAMBA2,
        ("hidden_states", "dt", "A", "B", "C"),
        _mamba2_prefill,
        lambda _, result: result[1].mT if isinstance(result, tuple) else None,
    ),
    "mamba2_selective_state_update": _Function(
        MAMBA2,
        ("state", "hidden_states", "dt", "A", "B", "C"),
        _mamba2_decode,
        lambda given, _: given["state"].mT,
    ),
    "torch_chunk_gated_delta_rule": _delta_function(GATED_DELTA),
    "torch_recurrent_gated_delta_rule": _delta_function(GATED_DELTA),
    "chunk_kimi_delta_attention": _delta_function(KDA),
    "recurrent_kimi_delta_attention": _delta_function(KDA),
}


def home_of(layer: torch.nn.Module) -> ModuleType | None:
    """The Python module whose functions run its recurrence, if `layer` is one of these layers."""
    if not (hasattr(layer, "layer_idx") and hasattr(getattr(layer, "forget_gate", layer), "A_log")):
        return None
    if hasattr(layer, "n_mamba_heads"):  # Zamba's layer makes a call for each head, with weights of its own.
        return None
    homes = (sys.modules.get(kind.__module__) for kind in type(layer).__mro__)
    return next((home for home in homes if home and FUNCTIONS.keys() & vars(home).keys()), None)


@dataclass(frozen=True)
class LayerCall:
    """The arguments of the layer's own forward, which say what its recurrence is not told."""

    layer: torch.nn.Module
    args: tuple[Any, ...]
    kwargs: _Arguments

    @property
    def rolls_back(self) -> bool:
        """Whether the cache keeps its past, which it does in order to undo steps."""
        given = (*self.args, *self.kwargs.values())
        cached = (layer for cache in given for layer in getattr(cache, "layers", ()))
        return any(getattr(layer, "record_past", False) for layer in cached)

    def padding(self, batch: int, steps: int) -> np.ndarray:
        """Bool [B, T]: the steps that the attention mask leaves out."""
        by_position = dict(zip(inspect.signature(self.layer.forward).parameters, self.args, strict=False))
        mask = {**by_position, **self.kwargs}.get("attention_mask")
        if not (isinstance(mask, Tensor) and mask.ndim == 2):
            return np.zeros((batch, steps), bool)
        return array(mask)[:, -steps:] == 0


@dataclass(frozen=True)
class Scan:
    """One call, with its inputs side by side and its states flat, as those of an RNN are joined.

    Two flags follow each step's inputs: whether it is padding, and whether it is part of a prompt.
    """

    recurrence: Recurrence
    constants: dict[str, np.ndarray]
    """The arrays that are the same in every call: Mamba-1's weight A, or the size of Mamba-2's chunks."""
    call: Call
    _final: Callable[[Any], Tensor | None]

    @classmethod
    def starting(cls, name: str, args: tuple, kwargs: dict[str, Any], around: LayerCall) -> "Scan":
        function = FUNCTIONS[name]
        given = dict(zip(function.positional, args, strict=False)) | kwargs
        if given.get("cu_seqlens") is not None or given.get("seq_idx") is not None:
            raise NotRecorded("they pass packed sequences")
        if around.rolls_back:
            raise NotRecorded("they are part of speculative decoding, which runs steps and then undoes them")
        with torch.no_grad():
            inputs, state = function.read(given)
        batch, steps = next(iter(inputs.values())).shape[:2]
        if not batch * steps:
            raise NotRecorded("their batch is empty")
        recurrence: Recurrence
        if function.rule is None:
            recurrence, constants = Mamba1(*given["A"].shape), {"A": array(given["A"])}
        else:
            heads, key_size = inputs["k"].shape[2:]
            recurrence = MatrixState(function.rule, heads, key_size, inputs["v"].shape[-1])
            chunk_size = getattr(around.layer, "chunk_size", None)
            constants = {"chunk_size": np.array(chunk_size)} if chunk_size else {}
        values = [array(inputs[part.name]).reshape(batch, steps, -1) for part in recurrence.inputs]
        padding = around.padding(batch, steps)
        x = np.concatenate([*values, np.stack([padding, np.full_like(padding, steps > 1)], -1)], -1)
        start = np.zeros((batch, 1, recurrence.state[0].size), np.float32) if state is None else _flat(state)
        begins, lengths = whole_rows(x)
        call = Call(x, begins, start, lengths)
        return cls(recurrence, constants, call, lambda result: function.final(given, result))

    def finished(self, result: Any) -> Call:
        final = self._final(result)
        return self.call if final is None else replace(self.call, final=_flat(final))


def _flat(state: Tensor) -> np.ndarray:
    return array(state).reshape(len(state), 1, -1)


def named_arrays(recurrence: Recurrence, joined: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The arrays of an inputs file, from those of the joined calls."""
    arrays, state = dict(joined), recurrence.state[0]
    *pieces, flags = np.split(arrays.pop("inputs"), np.cumsum([part.size for part in recurrence.inputs]), -1)
    padding, prefill = flags[..., 0] != 0, flags[..., 1] != 0
    arrays["valid"] = arrays["valid"] & ~padding
    # With no decoded step, the text stands in for one that is decoded from its start.
    if prefill.any() and (arrays["valid"] & ~prefill).any():
        arrays["prefill"] = prefill
    for part, values in zip(recurrence.inputs, pieces, strict=True):
        arrays[part.name] = values.reshape(*values.shape[:2], *part.shape)
    for name in arrays.keys() & {f"{state.name}0", f"stored_{state.name}"}:
        arrays[name] = arrays[name].reshape(-1, *state.shape)
    return arrays
