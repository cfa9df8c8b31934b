"""The torch paths of transformers' linear recurrent layers, which run on any device."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rnncheck.backends.operators import Operator, keywords_for
from rnncheck.backends.protocol import Implementation, Request, Unsupported, substitution, with_one_mode
from rnncheck.cells.episodes import by_sequence
from rnncheck.cells.inputs import LayerInputs, State
from rnncheck.cells.linear import TransformersCall, TransformersPaths
from rnncheck.cells.protocol import Form, Layer, Recurrence
from rnncheck.cells.stack import run_stack
from rnncheck.errors import summary
from rnncheck.formats.modes import EAGER


def _torch_path(module: ModuleType, name: str) -> Callable[..., Any]:
    """The function without the wrappers that would hand the call to fla, mamba-ssm or a Hub kernel."""
    function = getattr(module, name)
    if isinstance(function, torch.nn.Module):  # As it is where the package `kernels` is installed.
        function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
    return inspect.unwrap(function)


def _as_form(module: ModuleType, recurrence: Recurrence, name: str, call: TransformersCall | None) -> Form:
    function = _torch_path(module, name)
    if call is not None:
        return lambda layer, feed: by_sequence(
            lambda inputs, state: call(function, {**layer.params, **inputs}, state), feed.inputs, feed
        )
    options = frozenset({"initial_state", "output_final_state"})
    operator = Operator(function, keywords_for(function, name, recurrence), options, scale=None)

    def form(layer: Layer, feed: LayerInputs) -> tuple[Tensor, State]:
        y, final = operator.run(feed)
        return y.to(feed.inputs["v"].dtype), final

    return form


def _form(
    prefill: Form, decode: Form, dtypes: Mapping[str, torch.dtype], layer: Layer, feed: LayerInputs
) -> tuple[Tensor, State]:
    """As in the models, a call of one step decodes. Mamba decodes in place, which has no backward pass."""
    form = decode if feed.steps == 1 and not torch.is_grad_enabled() else prefill
    given = {name: values.to(dtypes.get(name, values.dtype)) for name, values in feed.inputs.items()}
    return form(layer, replace(feed, inputs=layer.recurrence.prepare(layer.params, given)))


def implement(request: Request) -> Implementation:
    mode, recurrence = request.mode, request.recurrence
    if (paths := recurrence.binding(TransformersPaths)) is None:
        raise Unsupported(f"no function of transformers' is bound to {recurrence.name}")
    request.need_execution([EAGER.name], "transformers' functions are audited eagerly")
    if mode.allows_tf32 and not request.on_gpu:
        raise Unsupported(f"transformers' {mode.name} needs a GPU, and is not emulated")
    request.need_hardware(mode.library)
    try:
        module = import_module(f"transformers.models.{paths.model}.modeling_{paths.model}")
        prefill, decode = (_as_form(module, recurrence, *path) for path in (paths.prefill, paths.decode))
    except (ImportError, AttributeError, KeyError) as error:
        raise Unsupported(
            f"needs transformers: pip install 'transformers>=5.17' ({summary(error)})"
        ) from error
    form = recurrence.forms()["chunk"]
    # The row is fed fp32, and rounds only what a model in this dtype hands to the functions.
    rounded = {part.name for part in recurrence.inputs if not part.keep_fp32} - set(paths.computed_in_fp32)
    found = Implementation(
        partial(run_stack, partial(_form, prefill, decode, dict.fromkeys(rounded, request.dtype))),
        {} if mode.is_16_bit else dict.fromkeys(form.products, mode.library),
        torch.float32,
        mode.allows_tf32,
        paths.notes + substitution(mode),
        form=form,
        chunk=paths.chunk,
        third_party=True,
        same_as=("transformers", mode.library),
    )
    return with_one_mode(found, request)
