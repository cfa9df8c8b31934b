"""cuDNN, through the operators behind `torch.nn.GRU`, `LSTM` and `RNN`."""

import warnings
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from rnncheck.backends.emulation import ArithmeticModel, predicted
from rnncheck.backends.protocol import Implementation, Request, Unsupported, substitution, with_one_mode
from rnncheck.cells.episodes import Episodes
from rnncheck.cells.gated import Gates, torch_operator
from rnncheck.cells.inputs import LayerInputs, State, to_torch
from rnncheck.cells.network import Network
from rnncheck.cells.stack import in_calls, restart, run_stack
from rnncheck.errors import summary
from rnncheck.formats.flags import pinned
from rnncheck.formats.matmul import Product
from rnncheck.formats.modes import EXACT, UNCOMPILED

MAX_STEPS = 65535
"""cuDNN refuses a longer sequence."""

# Up to these hidden sizes torch gives unpacked input to a persistent kernel, whose recurrent product is
# fp32 whatever the TF32 flag says. They shape the emulation alone: real rows are probed.
_PERSISTENT_FORWARD, _PERSISTENT_BACKWARD = 192, 128


def _call(network: Network, feed: LayerInputs) -> tuple[Tensor, State]:
    """One cuDNN call for all layers, with each episode as a sequence of its own."""
    operator, directions = torch_operator(network.recurrence), network.directions
    has_biases = "bias_ih" in network.layers[0].params
    is_training, dropout = torch.is_grad_enabled(), 0.0
    options = network.weights(), has_biases, network.depth, dropout, is_training, network.bidirectional
    state, resets = feed.state, feed.resets
    if resets is not None:
        forwards = torch.arange(len(network.layers), device=resets.device) % directions == 0
        state = restart(state, resets[:, 0] & forwards[:, None], feed.stored.at(0) if feed.stored else None)
    if resets is None or not resets[:, 1:].any():
        y, *final = operator(feed.x, to_torch(tuple(part.contiguous() for part in state)), *options, True)
        return y, tuple(final)
    episodes = Episodes.split(resets)
    each = to_torch(episodes.initial(state, feed.stored, directions))
    data, *final = operator(episodes.pack(feed.x), episodes.batch_sizes, each, *options)
    return episodes.unpack(data), episodes.final(tuple(final), directions)


def rollout(network: Network, feed: LayerInputs) -> tuple[Tensor, State]:
    with warnings.catch_warnings():
        # Autocast, and a layer run apart from its stack, make cuDNN copy the weights. That is expected.
        warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous")
        warnings.filterwarnings("ignore", "LSTM with projections is not supported with oneDNN")
        if feed.steps <= MAX_STEPS:
            return _call(network, feed)
        in_chunks = partial(in_calls, _call, cuts=range(0, feed.steps, MAX_STEPS))
        if network.bidirectional:  # A state can be carried from chunk to chunk in one direction only.
            return run_stack(lambda layer, part: in_chunks(Network((layer,)), part), network, feed)
        return in_chunks(network, feed)


@cache
@torch.inference_mode(False)
def _why_not(cell: Gates, projects: bool, dtype: torch.dtype, device: torch.device) -> str | None:
    """torch silently runs its own kernels where cuDNN has none, so look at the graph of one small call."""
    if torch.version.hip is not None or not torch.backends.cudnn.is_available():
        return "this torch was built without cuDNN"
    hidden, width = 16, 8 if projects else 16
    rows = len(cell.gates) * hidden
    shapes = [(rows, hidden), (rows, width), *[(width, hidden)] * projects]
    weights = [torch.ones(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]
    network = Network((cell.layer(*weights),))
    feed = network.place(
        LayerInputs({"x": torch.ones(1, 1, hidden)}, network.initial_state(1)), device, dtype
    )
    what = f"{dtype} {cell.name.upper()}"
    try:
        with pinned(tf32=False), warnings.catch_warnings(action="ignore"), torch.enable_grad():
            _, (h, *_) = _call(network, feed)
    except RuntimeError as error:
        return f"cuDNN cannot run a {what} here ({summary(error)})"
    by_cudnn = h.grad_fn is not None and h.grad_fn.name().startswith("CudnnRnn")
    return None if by_cudnn else f"torch does not use cuDNN for a {what} here"


def _model(request: Request) -> ArithmeticModel:
    recurrence = request.recurrence
    product = recurrent = Product.all_in(request.mode.library)
    if request.mode.allows_tf32 and not request.has_resets and "projection" not in recurrence.sizes:
        if recurrence.width <= _PERSISTENT_FORWARD:
            recurrent = replace(recurrent, data=EXACT, weights=EXACT)
        if recurrence.width <= _PERSISTENT_BACKWARD:
            recurrent = replace(recurrent, data_grad=EXACT)
    return ArithmeticModel.of(
        {"ih": product} | dict.fromkeys(recurrence.step_products, recurrent), request.dtype
    )


def implement(request: Request) -> Implementation:
    mode, recurrence = request.mode, request.recurrence
    if (cell := recurrence.binding(Gates)) is None:
        raise Unsupported("cuDNN runs only torch's GRU, LSTM and RNN")
    request.need_execution(
        UNCOMPILED, "cuDNN's RNN is one opaque call, which torch cannot trace or transform"
    )
    arithmetic, notes = request.arithmetic(mode.library, mode.library), substitution(mode)
    if not request.on_gpu:
        notes += (
            "a weaker prediction: cuDNN picks its kernels by shape, and its sigmoid's bias is left out",
        )
        return with_one_mode(predicted(request, _model(request), arithmetic, notes), request)
    request.need_hardware(mode.library)
    if reason := _why_not(cell, "projection" in recurrence.sizes, request.dtype, request.device):
        raise Unsupported(reason)
    real = Implementation(
        rollout,
        arithmetic,
        request.dtype,
        mode.allows_tf32,
        notes,
        chunk=None,
        same_as=("cudnn", mode.library),
    )
    return with_one_mode(real, request)
