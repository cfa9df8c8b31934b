"""torch's GRU and LSTM equations after their two products, and the derivatives of those equations."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

State = tuple[Tensor, ...]
"""(h,) or (h, c)."""


class Cell(NamedTuple):
    name: str
    gates: int
    parts: int
    cell_forward: Callable[[Tensor, Tensor, State], State]
    """From the input product, the recurrent product and the state, to the next state."""
    cell_backward: Callable[[Tensor, Tensor, State, State], tuple[Tensor, Tensor, State]]
    """From those and the next state's gradient, to the gradients of the three."""


def _gru_gates(from_input: Tensor, from_state: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    input_reset, input_keep, input_new = from_input.chunk(3, -1)
    state_reset, state_keep, state_new = from_state.chunk(3, -1)
    reset, keep = (input_reset + state_reset).sigmoid(), (input_keep + state_keep).sigmoid()
    return reset, keep, (input_new + reset * state_new).tanh(), state_new


def _gru(from_input: Tensor, from_state: Tensor, state: State) -> State:
    _, keep, new, _ = _gru_gates(from_input, from_state)
    return (new + keep * (state[0] - new),)


def _gru_back(
    from_input: Tensor, from_state: Tensor, state: State, d_next: State
) -> tuple[Tensor, Tensor, State]:
    reset, keep, new, state_new = _gru_gates(from_input, from_state)
    (h,), (dh,) = state, d_next
    d_new = dh * (1 - keep) * (1 - new * new)
    d_reset = d_new * state_new * reset * (1 - reset)
    d_keep = dh * (h - new) * keep * (1 - keep)
    d_input = torch.cat([d_reset, d_keep, d_new], -1)
    return d_input, torch.cat([d_reset, d_keep, d_new * reset], -1), (dh * keep,)


def _lstm_gates(from_input: Tensor, from_state: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    write, keep, new, read = (from_input + from_state).chunk(4, -1)
    return write.sigmoid(), keep.sigmoid(), new.tanh(), read.sigmoid()


def _lstm(from_input: Tensor, from_state: Tensor, state: State) -> State:
    write, keep, new, read = _lstm_gates(from_input, from_state)
    c = keep * state[1] + write * new
    return read * c.tanh(), c


def _lstm_back(
    from_input: Tensor, from_state: Tensor, state: State, d_next: State
) -> tuple[Tensor, Tensor, State]:
    write, keep, new, read = _lstm_gates(from_input, from_state)
    c, dh = state[1], d_next[0]
    squashed = (keep * c + write * new).tanh()
    dc = d_next[1] + dh * read * (1 - squashed * squashed)
    d_write = dc * new * write * (1 - write)
    d_keep = dc * c * keep * (1 - keep)
    d_new = dc * write * (1 - new * new)
    d_read = dh * squashed * read * (1 - read)
    d_gates = torch.cat([d_write, d_keep, d_new, d_read], -1)
    return d_gates, d_gates, (torch.zeros_like(dh), dc * keep)


GRU = Cell("GRU", 3, 1, _gru, _gru_back)
LSTM = Cell("LSTM", 4, 2, _lstm, _lstm_back)
