"""An RNN's calls in order, each with its arithmetic, and their division into collection and training."""

import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rnncheck.formats import flags
from rnncheck.formats.modes import mode_of_dtype
from rnncheck.loaders.live import Recurrent
from rnncheck.recorder.calls import Call, Returned
from rnncheck.schema.program import Setting

_SKETCH = 8
_setting = cache(Setting)
_has_tf32 = cache(flags.has_tf32)


def _is_in_compiled_code() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "compile_wrapper":
        frame = frame.f_back
    return frame is not None


def setting_of(rnn: Recurrent, weight: Tensor, y: Tensor, torchrl: Any = None) -> Setting:
    """The arithmetic of the call that has just returned `y`. `torchrl` is the module around `rnn`, if any."""
    device, compiled = y.device, _is_in_compiled_code()
    autocast = str(torch.get_autocast_dtype(device.type)) if torch.is_autocast_enabled(device.type) else None
    matmul_tf32, cudnn_tf32 = (flags._get("cuda", op) == "tf32" for op in ("matmul", "rnn"))
    is_torchs_layer = type(rnn).forward.__module__.startswith("torch.") and isinstance(rnn, torch.nn.RNNBase)
    precision = getattr(rnn, "precision", None) if _is_ours(rnn) else None
    sequences = torchrl.recurrent_backend if torchrl is not None and torchrl.recurrent_mode else "pad"

    # The output says what ran: cuDNN takes fp16 under any autocast, and a cell's fp32 state stays fp32.
    narrow = mode_of_dtype(str(y.dtype))
    through_autocast = None if narrow else autocast and mode_of_dtype(autocast)
    if device.type == "cpu":
        backend = "torch-cpu" if (is_torchs_layer or precision) and not through_autocast else "loop"
    else:
        backend = "cudnn" if is_torchs_layer and torch.backends.cudnn.enabled else "loop"
    allows_tf32 = (cudnn_tf32 if backend == "cudnn" else matmul_tf32) and _has_tf32(device)
    mode = narrow or through_autocast or ("tf32" if allows_tf32 else "ieee")
    execution = "autocast" if through_autocast else "compile" if compiled and backend == "loop" else "eager"
    if precision:  # Our modules obey neither autocast nor torch's flags.
        execution, mode = "eager", "ieee"
        if _has_tf32(device):
            backend, mode = "triton", flags.resolve(precision, device).name
        elif device.type == "cpu":
            backend = "torch-cpu"
    elif sequences == "triton":
        backend, mode = "torchrl-triton", flags.resolve(_torchrls_precision(torchrl), device).name
    elif sequences == "scan" or (sequences == "auto" and compiled):
        backend, execution = "torchrl-scan", "autocast" if through_autocast else "eager"
        mode = narrow or through_autocast or ("tf32" if matmul_tf32 and _has_tf32(device) else "ieee")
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


def _is_ours(rnn: Recurrent) -> bool:
    return type(rnn).forward.__module__.startswith("rnncheck.")


def _torchrls_precision(module: Any) -> str:
    own = module.recurrent_matmul_precision
    return sys.modules["torchrl.modules"].get_recurrent_matmul_precision() if own in (None, "auto") else own


@cache
def _directions(width: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((width, _SKETCH), np.float32)


@dataclass
class Logged:
    """One call, with what it takes to compare it with another."""

    number: int
    """Its number in the `CallJoiner`."""
    setting: Setting
    with_grad: bool
    x: np.ndarray
    y: np.ndarray
    lengths: np.ndarray
    begins: np.ndarray
    sketches: np.ndarray
    """For each episode that `begins`, a few fixed projections of its first state."""
    carried: np.ndarray
    """Bool [B]: the rows that start from the previous call's final state."""
    used: Tensor | None = None
    """Bool [B, T], once a backward pass has come through: the outputs that the loss depends on."""

    @property
    def is_step(self) -> bool:
        return self.x.shape[1] == 1

    def watch(self, returned: Returned) -> None:
        """Has a backward pass fill in `used`, which tells training from collection and from padding."""
        (batch, steps), time_major = self.begins.shape, returned.time_major

        def of_outputs(used: Tensor) -> Tensor:
            if used.numel() != batch * steps:  # It is packed, and so has no padding.
                return used.any().expand(batch, steps)
            return used.reshape(steps, batch).T if time_major else used.reshape(batch, steps)

        def of_state(used: Tensor) -> Tensor:
            return used.reshape(-1, batch).any(0)[:, None].expand(batch, steps)

        def note(arrange: Callable[[Tensor], Tensor], gradient: Tensor | None) -> None:
            if gradient is not None:
                used = arrange((gradient != 0).any(-1))
                self.used = used if self.used is None else self.used | used

        states = [(of_state, h) for h in returned.state[:1] if h is not returned.y]
        for arrange, tensor in [(of_outputs, returned.y), *states]:
            if tensor.requires_grad:
                tensor.register_hook(partial(note, arrange))


class Phases:
    """The calls that one RNN took with one set of weights. Each gradient mode has its own cap."""

    def __init__(self, max_bytes: int) -> None:
        self.calls: list[Logged] = []
        self.room = {False: max_bytes, True: max_bytes}
        self._final: np.ndarray | None = None

    def is_full(self, with_grad: bool) -> bool:
        return self.room[with_grad] <= 0

    def add(self, number: int, call: Call, setting: Setting, with_grad: bool) -> Logged | None:
        if self.is_full(with_grad) or call.y is None:
            return None
        firsts = call.entries[call.begins.nonzero()[1] == 0]
        carried = np.zeros(len(firsts), bool)
        if self._final is not None and self._final.shape == firsts.shape:
            carried = (firsts == self._final).all((1, 2))
        states, self._final = call.entries.reshape(len(call.entries), -1), call.final
        sketches = np.einsum("ew,ws->es", states, _directions(states.shape[1]))  # With no BLAS threads.
        logged = Logged(
            number, setting, with_grad, call.x, call.y, call.lengths, call.begins, sketches, carried
        )
        self.calls.append(logged)
        self.room[with_grad] -= call.x.nbytes + call.y.nbytes + sketches.nbytes + 1024
        return logged

    def training(self) -> list[Logged]:
        """The calls that a backward pass went through. With none, those with gradients after collection."""
        if differentiated := [call for call in self.calls if call.used is not None]:
            return differentiated
        steps = [n for n, call in enumerate(self.calls) if call.is_step and not call.with_grad]
        return [call for call in self.calls[steps[1] :] if call.with_grad] if steps[1:] else []

    def collection(self) -> list[Logged]:
        """The single steps before training. A lone one is a trial of shapes, and no collection."""
        training = self.training()
        end = next((n for n, call in enumerate(self.calls) if training and call is training[0]), None)
        steps = [call for call in self.calls[:end] if call.is_step]
        return steps if steps[1:] else []


def main_batch(calls: list[Logged]) -> int:
    """The rollout's batch size, as against that of an evaluation or of a few calls for value estimates."""
    counts = Counter(len(call.x) for call in calls)
    return max(counts, key=lambda batch: (counts[batch] > 3, batch * counts[batch]))


def usual_setting(calls: list[Logged]) -> Setting | None:
    """The setting of most of the calls."""
    counts = Counter(id(call.setting) for call in calls)
    return max((call.setting for call in calls), key=lambda setting: counts[id(setting)], default=None)
