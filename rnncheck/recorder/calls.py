"""The calls of torch's, TorchRL's and our RNNs, read into one layout.

Everything is copied to numpy at once, where autograd, autocast and inference mode do not reach.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from rnncheck.cells.inputs import from_torch
from rnncheck.loaders.live import Recurrent, cell_of


class NotRecorded(Exception):
    """Why a call is left out of the recording."""


@dataclass(frozen=True)
class Call:
    """One call of an RNN. A state here is [layers · directions, width], with h and c side by side."""

    x: np.ndarray
    """[B, T, I]"""
    begins: np.ndarray
    """Bool [B, T]: where an episode begins, which is at step 0 and at each reset."""
    entries: np.ndarray
    """One state for each episode, in the order of `begins.nonzero()`: what each direction enters it with."""
    lengths: np.ndarray
    """[B]. Later steps are padding."""
    final: np.ndarray | None = None
    """One state for each row, after its last step."""
    y: np.ndarray | None = None
    """[B, T, H]: the outputs."""

    def first(self, steps: int) -> "Call":
        """The first steps alone, of a call that runs in one direction."""
        kept = self.begins.nonzero()[1] < steps
        x = self.x[:, :steps].copy()
        return Call(x, self.begins[:, :steps], self.entries[kept], np.minimum(self.lengths, steps))


class Returned(NamedTuple):
    """The tensors that a call gave to the program."""

    y: Tensor
    state: tuple[Tensor, ...] = ()
    time_major: bool = False
    torchrl: Any = None
    """TorchRL's module, if that was what the program called."""


def array(tensor: Tensor) -> np.ndarray:
    """A copy in fp32."""
    return tensor.detach().to("cpu", torch.float32).numpy().copy()


def directions(rnn: Recurrent) -> int:
    return 2 if getattr(rnn, "bidirectional", False) else 1


def _depth(rnn: Recurrent) -> int:
    return getattr(rnn, "num_layers", 1) * directions(rnn)


def state_widths(rnn: Recurrent) -> dict[str, int]:
    widths = {"h": getattr(rnn, "proj_size", 0) or rnn.hidden_size, "c": rnn.hidden_size}
    return {part: widths[part] for part in cell_of(rnn).state_names}


def _rows(rnn: Recurrent, state: Any) -> np.ndarray:
    """torch's state, of a module or a cell, batched or not, as [B, L·D, W]."""
    parts = [array(part).reshape(_depth(rnn), -1, part.shape[-1]) for part in from_torch(state)]
    return np.concatenate(parts, -1).swapaxes(0, 1)


def _whole_rows(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    begins = np.zeros(x.shape[:2], bool)
    begins[:, 0] = True
    return begins, np.full(len(x), x.shape[1])


def module_call(rnn: Recurrent, args: tuple, kwargs: dict[str, Any], output: Any) -> tuple[Call, Returned]:
    """A finished call of torch's modules or cells, TorchRL's plain ones, or `rnncheck.nn`'s."""
    given = dict(zip(("input", "hx", "mask"), args, strict=False)) | kwargs
    if given.get("mask") is not None:
        raise NotRecorded("they pass a mask")
    sequence = given["input"] if "input" in given else given["x"]
    cell = isinstance(rnn, torch.nn.RNNCellBase)

    def batch_first(values: np.ndarray) -> np.ndarray:
        if cell:
            return values.reshape(-1, 1, values.shape[-1])
        if values.ndim == 2:
            return values[None]
        return values if rnn.batch_first else values.swapaxes(0, 1)

    state = from_torch(output if cell else output[1])
    outputs: Any = state[0] if cell else output[0]
    if isinstance(sequence, PackedSequence):
        with torch.no_grad():
            padded, sizes = pad_packed_sequence(sequence, batch_first=True)
            x, y = array(padded), array(pad_packed_sequence(outputs, batch_first=True)[0])
        returned = Returned(outputs.data, state)
        begins, lengths = _whole_rows(x)[0], sizes.numpy()
    else:
        x, y = batch_first(array(sequence)), batch_first(array(outputs))
        returned = Returned(outputs, state, time_major=not cell and not rnn.batch_first)
        begins, lengths = _whole_rows(x)
    if not x.size:
        raise NotRecorded("their batch is empty")
    final = _rows(rnn, state)
    start = np.zeros_like(final) if given.get("hx") is None else _rows(rnn, given["hx"])
    if given.get("resets") is None:
        return Call(x, begins, start, lengths, final, y), returned

    resets = batch_first(array(given["resets"])[..., None])[..., 0] != 0
    begins |= resets
    rows, steps = begins.nonzero()
    entries = np.zeros((len(rows), *start.shape[1:]), np.float32)
    # `hx` reaches the first episode that each direction meets. A reset at step 0 is behind the reverse one.
    first, last, stride = ~resets[rows, steps], np.append(rows[1:] != rows[:-1], True), directions(rnn)
    entries[first, ::stride] = start[rows[first], ::stride]
    if stride == 2:
        entries[last, 1::2] = start[:, 1::2]
    return Call(x, begins, entries, lengths, final, y), returned


def torchrl_inner(module: torch.nn.Module) -> torch.nn.RNNBase | None:
    """The RNN that holds the weights, if `module` is TorchRL's LSTMModule or GRUModule."""
    for kind in type(module).__mro__:
        if kind.__module__.startswith("torchrl.") and kind.__name__ in ("LSTMModule", "GRUModule"):
            # A subclass with its own forward may feed the RNN anything.
            plain = type(module).forward is getattr(kind, "forward", None)
            return getattr(module, kind.__name__.removesuffix("Module").lower()) if plain else None
    return None


def torchrl_call(module: Any, rnn: torch.nn.RNNBase, data: Any) -> Call:
    """A call that is about to start: the module may overwrite its inputs in the tensordict."""
    steps = data.shape[-1] if module.recurrent_mode else 1
    x = array(data.get(module.in_keys[0])).reshape(-1, steps, rnn.input_size)
    is_init = array(data.get("is_init")).reshape(-1, steps) != 0
    begins, lengths = _whole_rows(x)
    begins |= is_init

    def stored(key: Any, width: int) -> np.ndarray:
        if (part := data.get(key, None)) is None:
            return np.zeros((begins.sum(), _depth(rnn), width), np.float32)
        marks = torch.from_numpy(begins).to(part.device)
        return array(part.detach().reshape(-1, steps, _depth(rnn), width)[marks])

    entries = np.concatenate(list(map(stored, module.in_keys[1:], state_widths(rnn).values())), -1)
    # Stepping resets to zeros. On a sequence, TorchRL resets to the state that is stored for the step.
    if not module.recurrent_mode:
        entries[is_init[:, 0]] = 0
    return Call(x, begins, entries, lengths)


def torchrl_finished(module: Any, rnn: torch.nn.RNNBase, call: Call, data: Any) -> tuple[Call, Returned]:
    shape = (*call.begins.shape, _depth(rnn), -1)
    parts = [array(data.get(key).detach().reshape(shape)[:, -1]) for key in _state_outputs(module, rnn)]
    outputs = data.get(module.out_keys_source[0])
    y = array(outputs).reshape(*call.begins.shape, -1)
    return replace(call, final=np.concatenate(parts, -1), y=y), Returned(outputs, torchrl=module)


def _state_outputs(module: Any, rnn: torch.nn.RNNBase) -> list[Any]:
    # `out_keys` shrinks under `select_out_keys`, while `out_keys_source` stays whole.
    return module.out_keys_source[1 : 3 if rnn.mode == "LSTM" else 2]
