"""A step loop on a GPU with its launches replayed from a CUDA graph: the same kernels, ten times sooner."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from rnncheck.recurrences.feed import State

_WINDOW = 32

Loop = Callable[[State, State], tuple[Tensor, State]]
"""From a state and time-major sequences to the time-major outputs and the final state. It must not wait for
the GPU."""


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """One for all calls, because torch 2.11 keeps a cuBLAS workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


def replayed(loop: Loop, state: State, sequences: State) -> tuple[Tensor, State]:
    whole_windows = len(sequences[0]) // _WINDOW
    if whole_windows < 4:
        return loop(state, sequences)
    state, window = (
        tuple(part.clone() for part in parts) for parts in (state, [s[:_WINDOW] for s in sequences])
    )
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream(torch.cuda.current_device())
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        loop(state, tuple(part[:1] for part in window))  # cuBLAS sets up a stream on first use.
        graph.capture_begin()
        try:
            y, final = loop(state, window)
            torch._foreach_copy_(state, final)
        finally:
            graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)

    outputs = []
    for start in range(0, whole_windows * _WINDOW, _WINDOW):
        torch._foreach_copy_(window, [sequence[start : start + _WINDOW] for sequence in sequences])
        graph.replay()
        outputs.append(y.clone())
    if len(sequences[0]) % _WINDOW:
        y, state = loop(state, tuple(sequence[whole_windows * _WINDOW :] for sequence in sequences))
        outputs.append(y)
    torch.cuda.current_stream().synchronize()  # Before the graph's memory is given back.
    return torch.cat(outputs), state
