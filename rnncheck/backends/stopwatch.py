"""The time and the memory that one call takes."""

import gc
import time
from collections.abc import Callable
from typing import TypeVar

import torch

_Result = TypeVar("_Result")


def clocked(call: Callable[[], _Result], device: torch.device) -> tuple[_Result, float, int | None]:
    """The result, the milliseconds and, on a GPU, the peak of bytes allocated beyond those before."""
    # As in timeit: a collection costs what the whole process holds, not what the call does.
    collecting = gc.isenabled()
    gc.disable()
    try:
        return _clocked(call, device)
    finally:
        if collecting:
            gc.enable()


def _clocked(call: Callable[[], _Result], device: torch.device) -> tuple[_Result, float, int | None]:
    if device.type != "cuda":
        began = time.perf_counter()
        result = call()
        return result, (time.perf_counter() - began) * 1e3, None
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize(device)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    start.record(torch.cuda.current_stream(device))
    result = call()
    end.record(torch.cuda.current_stream(device))
    torch.cuda.synchronize(device)
    return result, start.elapsed_time(end), torch.cuda.max_memory_allocated(device) - before
