"""The torch paths of transformers' linear recurrent layers, which run on any device."""

import inspect
from functools import partial
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from rnncheck.backends.protocol import Implementation, Request, Unsupported, substitution, with_one_mode
from rnncheck.cells.episodes import Run, by_sequence
from rnncheck.cells.inputs import LayerInputs, State
from rnncheck.cells.linear import TransformersCall, TransformersPaths
from rnncheck.cells.protocol import Layer
from rnncheck.cells.stack import run_stack
from rnncheck.errors import summary
from rnncheck.formats.modes import EAGER


def _torch_path(module: ModuleType, name: str, call: TransformersCall) -> Run:
    """The function without the wrappers that would hand the call to fla, mamba-ssm or a Hub kernel."""
    function = getattr(module, name)
    if isinstance(function, torch.nn.Module):  # As it is where the package `kernels` is installed.
        function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
    return partial(call, inspect.unwrap(function))


def _form(prefill: Run, decode: Run, layer: Layer, feed: LayerInputs) -> tuple[Tensor, State]:
    """As in the models, a call of one step decodes. Mamba decodes in place, which has no backward pass."""
    run = decode if feed.steps == 1 and not torch.is_grad_enabled() else prefill
    prepared = layer.recurrence.prepare(layer.params, feed.inputs)
    return by_sequence(lambda inputs, state: run({**layer.params, **inputs}, state), prepared, feed)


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
        prefill, decode = _torch_path(module, *paths.prefill), _torch_path(module, *paths.decode)
    except (ImportError, AttributeError, KeyError) as error:
        raise Unsupported(
            f"needs transformers: pip install 'transformers>=5.17' ({summary(error)})"
        ) from error
    form = recurrence.forms()["chunk"]
    found = Implementation(
        partial(run_stack, partial(_form, prefill, decode)),
        {} if mode.is_16_bit else dict.fromkeys(form.products, mode.library),
        request.dtype,
        mode.allows_tf32,
        paths.notes + substitution(mode),
        form=form,
        chunk=paths.chunk,
        third_party=True,
        same_as=("transformers", mode.library),
    )
    return with_one_mode(found, request)
