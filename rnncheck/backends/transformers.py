"""The torch paths of transformers' Mamba-2 and Qwen3-Next layers, which run on any device."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rnncheck.backends import chunked
from rnncheck.backends.protocol import Implementation, Request, Unsupported, substitution, with_one_mode
from rnncheck.cells.episodes import by_sequence
from rnncheck.cells.inputs import LayerInputs, State, Tensors
from rnncheck.cells.matrix import GATED_DELTA, MAMBA2, MatrixState
from rnncheck.cells.protocol import Layer
from rnncheck.cells.stack import run_stack
from rnncheck.errors import summary
from rnncheck.formats.modes import EAGER

_Function = Callable[..., Any]
_Call = Callable[[_Function, Tensors, Tensor], tuple[Tensor, Tensor]]

_MAMBA2_CHUNK = 256


# Mamba-2 decays by exp(dt * A) and writes dt * x. With dt = 1, the log decay goes in as an A for each step,
# which the torch paths broadcast. Its state is ours transposed.
def _mamba2_prefill(scan: _Function, inputs: Tensors, state: Tensor) -> tuple[Tensor, Tensor]:
    g, v = inputs["g"], inputs["v"]
    y, final = scan(
        v,
        dt=torch.ones_like(g),
        A=g,
        B=inputs["k"],
        C=inputs["q"],
        chunk_size=min(_MAMBA2_CHUNK, g.shape[1]),
        initial_states=state.mT,
        return_final_states=True,
    )
    return y.to(v.dtype), final.mT


def _mamba2_decode(update: _Function, inputs: Tensors, state: Tensor) -> tuple[Tensor, Tensor]:
    q, k, v, g = (inputs[name][:, 0] for name in "qkvg")
    updated = state.mT.clone(memory_format=torch.contiguous_format)
    y = update(updated, v, dt=torch.ones_like(v), A=g[..., None, None], B=k, C=q)
    return y[:, None], updated.mT


def _gated_delta(rule: _Function, inputs: Tensors, state: Tensor) -> tuple[Tensor, Tensor]:
    # It divides the query by √K. It works in fp32, so undoing that in fp32 adds no rounding to 16 bits.
    query = inputs["q"].float() * inputs["q"].shape[-1] ** 0.5
    y, final = rule(
        query,
        inputs["k"],
        inputs["v"],
        g=inputs["g"],
        beta=inputs["beta"],
        initial_state=state,
        output_final_state=True,
    )
    return y.to(inputs["v"].dtype), final


@dataclass(frozen=True)
class _Paths:
    """A model's two functions by their names, each with the way to call it."""

    model: str
    prefill: tuple[str, _Call]
    decode: tuple[str, _Call]
    chunk: int


_PATHS = {
    MAMBA2: _Paths(
        "mamba2",
        ("mamba2_chunk_scan", _mamba2_prefill),
        ("mamba2_selective_state_update", _mamba2_decode),
        _MAMBA2_CHUNK,
    ),
    GATED_DELTA: _Paths(
        "qwen3_next",
        ("torch_chunk_gated_delta_rule", _gated_delta),
        ("torch_recurrent_gated_delta_rule", _gated_delta),
        64,
    ),
}


def _torch_path(module: ModuleType, name: str, call: _Call) -> _Function:
    """Without the wrappers that would hand the call to fla, mamba-ssm or a kernel from the Hub."""
    function = getattr(module, name)
    if isinstance(function, torch.nn.Module):  # As it is where the package `kernels` is installed.
        function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
    return partial(call, inspect.unwrap(function))


def _form(prefill: _Function, decode: _Function, layer: Layer, feed: LayerInputs) -> tuple[Tensor, State]:
    """As in the models, a call of one step decodes. Mamba-2 decodes in place, which has no backward pass."""
    decodes = feed.steps == 1 and not torch.is_grad_enabled()
    return by_sequence(decode if decodes else prefill, feed.inputs, feed)


def implement(request: Request) -> Implementation:
    mode, recurrence = request.mode, request.recurrence
    if not isinstance(recurrence, MatrixState) or recurrence.rule not in _PATHS:
        raise Unsupported(f"it runs only {' and '.join(rule.name for rule in _PATHS)}")
    request.need_execution([EAGER.name], "transformers' functions are audited eagerly")
    if mode.allows_tf32 and not request.on_gpu:
        raise Unsupported(f"transformers' {mode.name} needs a GPU, and is not emulated")
    request.need_hardware(mode.library)
    paths = _PATHS[recurrence.rule]
    try:
        module = import_module(f"transformers.models.{paths.model}.modeling_{paths.model}")
        prefill, decode = _torch_path(module, *paths.prefill), _torch_path(module, *paths.decode)
    except (ImportError, AttributeError, KeyError) as error:
        raise Unsupported(
            f"needs transformers 5.17 or newer: pip install 'rnncheck[transformers]' ({summary(error)})"
        ) from error
    found = Implementation(
        partial(run_stack, partial(_form, prefill, decode)),
        {} if mode.is_16_bit else dict.fromkeys(chunked.product_names(recurrence), mode.library),
        request.dtype,
        mode.allows_tf32,
        substitution(mode),
        form=chunked.chunked,
        chunk=paths.chunk,
        third_party=True,
        same_as=("transformers", mode.library),
    )
    return with_one_mode(found, request)
