"""The weights and the arithmetic that go into a recording, read from a model while it runs."""

import sys
import traceback
from contextlib import suppress
from functools import cache
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parametrize

from rnncheck.cells.gated import PARAMETERS
from rnncheck.errors import InputError
from rnncheck.formats import flags
from rnncheck.formats.modes import mode_of_dtype
from rnncheck.loaders.checkpoint import load_network
from rnncheck.loaders.contents import Contents, Unusable, join
from rnncheck.loaders.head import Linear, describes_noise, find_linears, log_std_of
from rnncheck.loaders.live import Recurrent, weight_of, weights_of
from rnncheck.recorder.calls import Returned, array, directions, state_widths
from rnncheck.schema.program import Setting

_KNOWN_FORWARDS = ("torch.nn.modules.rnn", "torchrl.", "rnncheck.")
_LINEAR = (torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d)
_setting, _has_tf32 = cache(Setting), cache(flags.has_tf32)  # Both are needed at every call.


def refusal(rnn: Recurrent) -> str | None:
    """Why no call of this module can be recorded."""
    if "forward" in vars(rnn) or not type(rnn).forward.__module__.startswith(_KNOWN_FORWARDS):
        return (
            f"{type(rnn).__name__} has its own forward, which may not compute what torch's does. "
            "Audit it with rnncheck.as_cell"
        )
    if parametrize.type_before_parametrizations(rnn).__module__.startswith(_KNOWN_FORWARDS):
        return None
    try:  # A subclass may have replaced what the known forward calls.
        load_network(rnn)
    except InputError as error:
        return str(error).partition("cannot be audited: ")[2].removesuffix(".") or str(error)
    return None


def rnn_weights(rnn: Recurrent) -> dict[str, Tensor]:
    """What the call that has just ended computed with, under torch's names. Nothing is copied."""
    suffixes = [""]
    if isinstance(rnn, torch.nn.RNNBase):
        ways = ("", "_reverse")[: directions(rnn)]
        suffixes = [f"_l{layer}{way}" for layer in range(rnn.num_layers) for way in ways]
    parameters = [
        *PARAMETERS[: 4 if rnn.bias else 2],
        *(["weight_hr"] if getattr(rnn, "proj_size", 0) else []),
    ]
    names = [name + suffix for suffix in suffixes for name in parameters]
    return {name: weight_of(rnn, name) for name in names}


def checksum(weights: dict[str, Tensor]) -> list[int]:
    """The sum of each weight's bits, which is quicker to take than a comparison with a copy."""
    bits = (w.view(torch.int16 if w.itemsize == 2 else torch.int32) for w in weights.values())
    return torch.stack([part.sum(dtype=torch.int32) for part in bits]).tolist()


def linear_layers(model: torch.nn.Module, max_bytes: int) -> dict[str, np.ndarray]:
    """The linear layers that fit, with any `log_std`. Those that could take an RNN's output go first."""
    noise = {
        key: value
        for key, value in chain(model.named_parameters(), model.named_buffers())
        if describes_noise(key)
    }
    tensors: dict[str, Tensor] = dict(noise)
    widths = set()
    for path, module in model.named_modules():
        if isinstance(module, _LINEAR):
            tensors |= {join(path, name): value for name, value in weights_of(module).items()}
        elif isinstance(module, Recurrent):
            widths.add(state_widths(module)["h"] * directions(module))
    tensors = {key: value for key, value in tensors.items() if not torch.nn.parameter.is_lazy(value)}
    contents = Contents("the model", {key: value for key, value in tensors.items() if not value.is_meta})

    def keys(layer: Linear) -> list[str]:
        return [*layer.weight.values(), *layer.bias.values()]

    def size(names: list[str]) -> int:
        return sum(4 * tensors[key].numel() for key in names)

    layers = find_linears(contents)
    kept = [key for key in noise if key in contents.tensors]
    everything = [*kept, *(key for layer in layers for key in keys(layer))]
    if size(everything) <= max_bytes:
        return {key: array(tensors[key]) for key in everything}
    kept = []
    for layer in sorted(layers, key=lambda layer: (layer.inputs not in widths, size(keys(layer)))):
        # A layer that is not a whole head would pass for one, with its neighbours gone.
        with suppress(Unusable):
            more = [*keys(layer), *filter(None, [log_std_of(contents, layer)])]
            if size(kept + more) <= max_bytes:
                kept += more
    return {key: array(tensors[key]) for key in kept}


def _backend(rnn: Recurrent, returned: Returned, compiled: bool) -> tuple[str, str | None]:
    """The backend that stands for a call, and its precision if it has its own in place of torch's flags."""
    device, torchrl, home = returned.y.device, returned.torchrl, type(rnn).forward.__module__
    if home.startswith("rnncheck."):
        on_gpu = _has_tf32(device)
        return (
            ("triton", str(rnn.precision))
            if on_gpu
            else ("torch-cpu" if returned.y.is_cpu else "loop", "ieee")
        )
    sequences = torchrl.recurrent_backend if torchrl is not None and torchrl.recurrent_mode else None
    if sequences == "triton":
        own, default = torchrl.recurrent_matmul_precision, sys.modules["torchrl.modules"]
        return "torchrl-triton", default.get_recurrent_matmul_precision() if own in (None, "auto") else own
    if sequences == "scan" or (sequences == "auto" and compiled):
        return "torchrl-scan", None
    is_one_operator = home.startswith("torch.") and isinstance(rnn, torch.nn.RNNBase)
    if is_one_operator and returned.y.is_cuda and torch.backends.cudnn.enabled:
        return "cudnn", None
    return "torch-cpu" if is_one_operator and returned.y.is_cpu else "loop", None


def setting_of(rnn: Recurrent, weight: Tensor, returned: Returned) -> Setting:
    """The arithmetic of the call that has just returned."""
    device, kind = returned.y.device, returned.y.device.type
    compiled = any(frame.f_code.co_name == "compile_wrapper" for frame, _ in traceback.walk_stack(None))
    autocast = str(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else None
    matmul_tf32, cudnn_tf32 = (flags._get("cuda", op) == "tf32" for op in ("matmul", "rnn"))
    backend, precision = _backend(rnn, returned, compiled)
    execution = "compile" if compiled and backend == "loop" else "eager"
    if precision:
        mode = flags.resolve(precision, device).name
    elif narrow := mode_of_dtype(str(returned.y.dtype)):  # Under autocast too, where cuDNN may take fp16.
        mode = narrow
    elif autocast:  # Only the products are narrow, and torch takes the steps one by one.
        backend, mode, execution = (
            backend.replace("torch-cpu", "loop"),
            str(mode_of_dtype(autocast)),
            "autocast",
        )
    else:
        mode = "tf32" if (cudnn_tf32 if backend == "cudnn" else matmul_tf32) and _has_tf32(device) else "ieee"
    return _setting(
        backend=backend,
        mode=mode,
        execution=execution,
        device=str(device),
        dtype=str(weight.dtype).removeprefix("torch."),
        autocast=autocast and autocast.removeprefix("torch."),
        matmul_tf32=matmul_tf32,
        cudnn_tf32=cudnn_tf32,
        compiled=compiled,
    )
