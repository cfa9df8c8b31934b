"""Compiled kernels: how they are made, kept and started."""

import threading
import warnings
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from triton.runtime import cache, driver

from rnncheck.kernels import direct, padding, resident, rowwise, single, stationary, streamed, tiles
from rnncheck.kernels.plans import Plan
from rnncheck.kernels.products import INTERPRETED

# Triton 3.6 hashes a kernel differently once another has hashed the functions they share. Hashing all of
# them now, in one order, lets every process find what another has compiled.
if not INTERPRETED:
    for _plan in (rowwise, stationary, streamed, resident, single):
        _ = _plan.forward.cache_key, _plan.backward.cache_key
    for _kernel in (tiles.pack, direct.project, direct.gradients, direct.fold, direct.add_parts):
        _ = _kernel.cache_key
    _ = single.round_operands.cache_key, padding.resize.cache_key


class _Rehearsal(threading.local):
    kernels: dict[Hashable, Callable[[], Any]] | None = None
    """While this thread rehearses, how to compile each kernel that it has asked for."""


_REHEARSAL = _Rehearsal()
_COMPILED: dict[Hashable, Any] = {}
# What Triton's own profiler would be told, and its two callbacks. torch's profiler needs none of them.
_NO_HOOKS = (None, None, None)


def start(
    kernel: Any,
    grid: tuple[int, int, int],
    plan: Plan,
    directions: int,
    buffers: tuple[Any, ...],
    arguments: tuple[Any, ...],
    scalars: tuple[int, ...],
    constants: tuple[Any, ...],
    **options: Any,
) -> None:
    """Launch `kernel(buffers, *arguments, *scalars, *constants)`, with weights for so many `directions`.

    Triton's search for the compiled kernel takes the host longer than the launch, so its answer is kept.
    Every buffer is aligned and no integer is specialised, which leaves it only the key below to go by.
    """
    if grid[0] == 0:
        return
    wide = tuple([value >= 1 << 31 for value in scalars]) if sum(scalars) >= 1 << 31 else ()
    device = buffers[0].get_device()
    tuning = (plan.warps, plan.stages, plan.rounds_ahead, plan.weights_left, *options.values())
    key = (kernel.fn, constants, device, directions, wide, tuning, *map(type, buffers))
    if _REHEARSAL.kernels is None and (compiled := _COMPILED.get(key)):
        where = torch._C._cuda_getCurrentRawStream(device), compiled.function, compiled.packed_metadata
        compiled.run(*grid, *where, *_NO_HOOKS, buffers, *arguments, *scalars, *constants)
        return
    everything = (buffers, *arguments, *scalars, *constants)
    # Outside its debug mode, Triton builds a check of every integer sum only to drop it.
    options |= {"num_warps": plan.warps, "num_stages": plan.stages, "sanitize_overflow": False}
    if _REHEARSAL.kernels is None:
        _COMPILED[key] = kernel[grid](*everything, **options)
    else:
        without_memory = tree_map_only(torch.Tensor, lambda tensor: tensor.new_empty(0), everything)
        _REHEARSAL.kernels[key] = partial(kernel.warmup, *without_memory, grid=grid, **options)


def rehearse(run: Callable[[], object], device: torch.device) -> None:
    """Compile side by side the kernels that `run` would start. It starts none, so its results are void.

    Whatever fails here fails again in the real run, which reports it.
    """

    def fill_cache(build: Callable[[], Any]) -> None:
        with torch.cuda.device(device):
            kernel = build()
            # No thread may keep its launcher. In Triton 3.6, those that load at once can get each other's.
            driver.active.launcher_cls(kernel.src, kernel.metadata)

    # The threads would leave each other's warning filters behind. Once the main thread ends, none can start.
    with warnings.catch_warnings(), suppress(RuntimeError), ThreadPoolExecutor() as threads:
        # Both take long the first time, and every thread would work them out for itself.
        setup = [threads.submit(cache.triton_key), threads.submit(lambda: driver.active)]
        kernels = _REHEARSAL.kernels = {}
        try:
            run()
        finally:
            _REHEARSAL.kernels = None
        wait(setup)
        for build in kernels.values():
            threads.submit(fill_cache, build)
