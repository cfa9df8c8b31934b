"""The implementations that speed.py compares, each as a pair of calls, and the clock that times them."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from rnncheck import nn
from rnncheck.precision import flags

CELLS = ("LSTM", "GRU")
MODES = ("tf32-rn", "fp16x3", "ieee")
INPUT_SIZE = 32
RESET_RATE = 0.01


class Shape(NamedTuple):
    batch: int
    steps: int
    hidden: int

    def __str__(self) -> str:
        return ", ".join(map(str, self))


class Calls(NamedTuple):
    forward: Callable[[], object]
    train: Callable[[], object]
    """Forward, then the gradients of x and of all weights."""


def milliseconds(call: Callable[[], object]) -> float:
    """The median of calls that follow each other without a pause, as in a training loop.

    Short calls are repeated more, in the warm-up too: they are bound by the host, which starts slowly.
    """
    for _ in range(2):
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
    fitting = int(0.05 / (time.perf_counter() - start))
    repeats = min(max(fitting, 5), 100)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for _ in range(min(fitting, repeats)):
        call()
    marks[0].record()
    for mark in marks[1:]:
        call()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(marks[i].elapsed_time(marks[i + 1]) for i in range(repeats))


def peak_bytes(call: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def _data(shape: Shape) -> tuple[Tensor, Tensor, Tensor]:
    """Time-major x, resets and cotangent, the same for every contender."""
    torch.manual_seed(0)
    size = (shape.steps, shape.batch)
    x = torch.randn(*size, INPUT_SIZE, device="cuda", requires_grad=True)
    return x, torch.rand(size, device="cuda") < RESET_RATE, torch.randn(*size, shape.hidden, device="cuda")


def _calls(run: Callable[[], Tensor], leaves: Sequence[Tensor], cotangent: Tensor) -> Calls:
    return Calls(torch.no_grad()(run), lambda: torch.autograd.grad(run(), leaves, cotangent))


def ours(cell: str, shape: Shape, mode: str) -> Calls:
    x, resets, cotangent = _data(shape)
    rnn = getattr(nn, cell)(INPUT_SIZE, shape.hidden, device="cuda", precision=mode)
    return _calls(lambda: rnn(x, resets=resets)[0], [x, *rnn.parameters()], cotangent)


@contextmanager
def cudnn(cell: str, shape: Shape, *, tf32: bool) -> Iterator[Calls]:
    """Time-major and without resets, which is its best case."""
    x, _, cotangent = _data(shape)
    rnn = getattr(torch.nn, cell)(INPUT_SIZE, shape.hidden, device="cuda")
    with flags.pinned(tf32=tf32):
        yield _calls(lambda: rnn(x)[0], [x, *rnn.parameters()], cotangent)


def graphed(call: Callable[[], object]) -> Callable[[], object]:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
    with torch.cuda.graph(graph, stream=stream):
        call()
    return graph.replay


@contextmanager
def torchrl(cell: str, shape: Shape, backend: str) -> Iterator[Calls]:
    """In TF32, and batch-first as TorchRL has it."""
    from tensordict import TensorDict
    from torchrl import modules

    x, resets, cotangent = (t.detach().transpose(0, 1).contiguous() for t in _data(shape))
    x.requires_grad_()
    keys = ["h", "c"] if cell == "LSTM" else ["h"]
    module = getattr(modules, f"{cell}Module")(
        input_size=INPUT_SIZE,
        hidden_size=shape.hidden,
        device="cuda",
        in_keys=["x", *keys],
        out_keys=["y", *(("next", key) for key in keys)],
        recurrent_backend=backend,
        recurrent_matmul_precision="tf32",
    )
    states = {key: x.new_zeros(*resets.shape, 1, shape.hidden) for key in keys}
    data = TensorDict({"x": x, "is_init": resets[..., None], **states}, resets.shape)
    with flags.pinned(tf32=True, foreign=True), modules.set_recurrent_mode(True):
        yield _calls(lambda: module(data.copy())["y"], [x, *module.parameters()], cotangent)
