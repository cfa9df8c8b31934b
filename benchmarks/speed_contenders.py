"""The implementations that speed.py compares, each as a pair of calls, and the clock that times them."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from rnncheck import nn
from rnncheck.formats import flags

CELLS = ("LSTM", "GRU")
MODES = ("tf32-rn", "fp16", "ieee", "fp16x3")
RESET_RATE = 0.01


class Shape(NamedTuple):
    batch: int
    steps: int
    inputs: int
    hidden: int
    layers: int = 1
    bidirectional: bool = False

    def __str__(self) -> str:
        extras = [f"{self.layers} layers"] * (self.layers > 1) + ["both directions"] * self.bidirectional
        return ", ".join([*map(str, self[:4]), *extras])

    def module(self, kind: type, **options: object) -> torch.nn.RNNBase:
        sizes = (self.inputs, self.hidden, self.layers)
        return kind(*sizes, bidirectional=self.bidirectional, device="cuda", **options)


class Calls(NamedTuple):
    forward: Callable[[], object]
    train: Callable[[], object]
    """Forward, then the gradients of x and of all weights."""


def milliseconds(call: Callable[[], object], seconds: float = 0.025) -> float:
    """The median of calls that follow each other without a pause, as in a training loop.

    Short calls are repeated more, in the warm-up too: they are bound by the host, which starts slowly.
    """
    for _ in range(2):
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
    fitting = int(seconds / (time.perf_counter() - start))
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


def synchronised(calls: Sequence[Callable[[], object]], seconds: float = 0.1) -> list[float]:
    """Median milliseconds, with a wait for the GPU after every call. The contenders take turns of five."""
    times: list[list[float]] = [[] for _ in calls]
    end, on_gpu = time.perf_counter() + seconds, torch.cuda.is_available()
    while len(times[0]) < 25 or time.perf_counter() < end:
        for call, found in zip(calls, times, strict=True):
            for _ in range(5):
                start = time.perf_counter()
                call()
                if on_gpu:
                    torch.cuda.synchronize()
                found.append(1e3 * (time.perf_counter() - start))
    return [statistics.median(found[5:]) for found in times]


def _data(shape: Shape, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor, Tensor]:
    """Time-major x, resets and cotangent, the same for every contender."""
    torch.manual_seed(0)
    size, outputs = (shape.steps, shape.batch), shape.hidden * (2 if shape.bidirectional else 1)
    x = torch.randn(*size, shape.inputs, device="cuda").to(dtype).requires_grad_()
    resets = torch.rand(size, device="cuda") < RESET_RATE
    return x, resets, torch.randn(*size, outputs, device="cuda").to(dtype)


def _state(rnn: torch.nn.RNNBase, x: Tensor) -> object:
    parts = (
        torch.randn(2, len(rnn.all_weights), x.shape[1], rnn.hidden_size, device="cuda").tanh().to(x.dtype)
    )
    return tuple(parts) if rnn.mode == "LSTM" else parts[0]


def _calls(run: Callable[[], Tensor], leaves: Sequence[Tensor], cotangent: Tensor) -> Calls:
    return Calls(torch.no_grad()(run), lambda: torch.autograd.grad(run(), leaves, cotangent))


def ours(cell: str, shape: Shape, mode: str, *, with_resets: bool = False, invariant: bool = False) -> Calls:
    x, resets, cotangent = _data(shape)
    rnn = shape.module(getattr(nn, cell), precision=mode, batch_invariant=invariant)
    state, marks = _state(rnn, x), resets if with_resets else None
    return _calls(lambda: rnn(x, state, resets=marks)[0], [x, *rnn.parameters()], cotangent)


@contextmanager
def cudnn(cell: str, shape: Shape, *, tf32: bool, dtype: torch.dtype = torch.float32) -> Iterator[Calls]:
    """Time-major and without resets, which is its best case."""
    x, _, cotangent = _data(shape, dtype)
    rnn = shape.module(getattr(torch.nn, cell), dtype=dtype)
    state = _state(rnn, x)
    with flags.pinned(tf32=tf32):
        yield _calls(lambda: rnn(x, state)[0], [x, *rnn.parameters()], cotangent)


@cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def in_graph(call: Callable[[], object], repeats: int = 1) -> float:
    """Milliseconds in a CUDA graph. A very short call needs `repeats`, or the replay is what is timed."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(_side_stream()):
        call()
        torch.cuda.synchronize()
        graph.capture_begin()
        for _ in range(repeats):
            call()
        graph.capture_end()
    return milliseconds(graph.replay, 0.005) / repeats


@contextmanager
def torchrl(cell: str, shape: Shape, backend: str) -> Iterator[Calls]:
    """In TF32, and batch-first as TorchRL has it."""
    from tensordict import TensorDict
    from torchrl import modules

    x, resets, cotangent = (t.detach().transpose(0, 1).contiguous() for t in _data(shape))
    x.requires_grad_()
    keys = ["h", "c"] if cell == "LSTM" else ["h"]
    module = getattr(modules, f"{cell}Module")(
        input_size=shape.inputs,
        hidden_size=shape.hidden,
        device="cuda",
        in_keys=["x", *keys],
        out_keys=["y", *(("next", key) for key in keys)],
        recurrent_backend=backend,
        recurrent_matmul_precision="tf32",
    )
    states = {key: x.new_zeros(*resets.shape, 1, shape.hidden) for key in keys}
    data = TensorDict({"x": x, "is_init": resets[..., None], **states}, resets.shape)
    with flags.pinned(tf32=True, third_party=True), modules.set_recurrent_mode(True):
        yield _calls(lambda: module(data.copy())["y"], [x, *module.parameters()], cotangent)
