"""The installed TorchRL's `GRUModule` and `LSTMModule`, in sequence mode."""

from functools import partial
from importlib import import_module

import torch
from torch import Tensor

from rnncheck.backends.protocol import Implementation, Request, Unsupported, substitution, with_one_mode
from rnncheck.backends.scan import quiet_scan
from rnncheck.cells.inputs import LayerInputs, State
from rnncheck.cells.network import Network
from rnncheck.errors import summary
from rnncheck.formats.modes import TORCHRL_MODES, UNCOMPILED

_SLOW_START = "TorchRL's Triton backend compiles for minutes, for each cell, mode and size"


def rollout(backend: str, precision: str, network: Network, feed: LayerInputs) -> tuple[Tensor, State]:
    from tensordict import TensorDict
    from torchrl.modules import GRUModule, LSTMModule, set_recurrent_mode

    cell = network.recurrence
    keys = [part.name for part in cell.state]
    with quiet_scan():
        module = {"gru": GRUModule, "lstm": LSTMModule}[cell.name](
            **{cell.name: network.module},
            in_keys=["x", *keys],
            out_keys=["y", *(("next", key) for key in keys)],
            recurrent_backend=backend,
            recurrent_matmul_precision=precision,
        )
    size = (feed.batch, feed.steps)
    resets = feed.x.new_zeros(size, dtype=torch.bool) if feed.resets is None else feed.resets
    data = {"x": feed.x, "is_init": resets.unsqueeze(-1)}
    stored = feed.stored.of_all_steps() if feed.stored else None
    for index, (key, start) in enumerate(zip(keys, feed.state, strict=True)):
        # TorchRL reads a state at step 0 and at each reset, all from one [B, T, L, H] tensor.
        states = stored[index] if stored else start.new_zeros(*size, *start[:, 0].shape)
        states[:, 0] = torch.where(resets[:, 0, None, None], states[:, 0], start.transpose(0, 1))
        data[key] = states
    with set_recurrent_mode(True), quiet_scan():
        result = module(TensorDict(data, size))
    return result["y"], tuple(result["next", key][:, -1].transpose(0, 1) for key in keys)


def _implement(backend: str, request: Request) -> Implementation:
    mode, fused = request.mode, backend == "triton"
    request.need_plain_cell()
    try:
        import_module("torchrl.modules").set_recurrent_matmul_precision  # noqa: B018
    except (ImportError, AttributeError) as error:
        raise Unsupported(f"needs TorchRL: pip install 'torchrl>=0.15' ({summary(error)})") from error
    if mode.name not in TORCHRL_MODES:
        raise Unsupported(f"TorchRL's only modes are {', '.join(TORCHRL_MODES)}")
    request.need_execution(UNCOMPILED, "TorchRL's modules are audited eagerly")
    if request.network.bidirectional:
        raise Unsupported("TorchRL starts the reverse direction of an episode from another state")
    if not request.on_gpu and (fused or mode.allows_tf32):
        raise Unsupported(
            f"TorchRL's {'Triton backend' if fused else mode.name} needs a GPU, and is not emulated"
        )
    hh = mode.kernel if fused else mode.library
    request.need_hardware(hh)
    found = Implementation(
        partial(rollout, backend, mode.name),
        request.arithmetic(mode.library, hh),
        tf32=mode.allows_tf32,
        notes=(_SLOW_START,) if fused else substitution(mode),
        chunk=None,
        third_party=True,
        slow_start=fused,
    )
    return with_one_mode(found, request)


pad, scan, triton = (partial(_implement, backend) for backend in ("pad", "scan", "triton"))
