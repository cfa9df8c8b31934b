"""The first step of speed.py: compile each contender in a process of its own, and time its first calls."""

import contextlib
import fcntl
import json
import multiprocessing
import multiprocessing.connection
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import speed_contenders as contenders
import torch
import torch._dynamo  # Our first layer imports it, which every worker would do again.
import triton
from speed_contenders import CELLS, MODES, Calls, Shape

FirstCalls = dict[tuple[Shape, str, str], float]
"""Seconds by shape, cell, and our mode or TorchRL's call. A call that ran out of time is absent."""
Job = tuple[Any, ...]
"""A function, and the arguments that follow its folder."""


def _use_cache(folder: Path) -> None:
    """Call this before TorchRL is imported. Its tuning is then cached too, for the process that times it."""
    triton.knobs.cache.dir = str(folder / "triton")
    triton.knobs.autotuning.cache = True


def _note_first_call(folder: Path, call: Callable[[], object], *key: object) -> None:
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    with (folder.parent / "first-calls").open("a") as notes:
        notes.write(json.dumps([*key, time.perf_counter() - start]) + "\n")


def _start_libraries() -> None:
    """torch starts cuBLAS and autograd on first use, whichever layer runs."""
    weight = torch.randn(8, 8, device="cuda", requires_grad=True)
    (weight @ weight).square().sum().backward()


def _warm_ours(folder: Path, shape: Shape, cell: str) -> None:
    _start_libraries()
    for mode in MODES:
        _note_first_call(folder, contenders.ours(cell, shape, mode).train, shape, cell, mode)
    contenders.ours(cell, shape, "tf32-rn", invariant=True).train()


def _warm_torchrl(folder: Path, shape: Shape, cell: str, seconds: float) -> None:
    """An alarm ends this process after `seconds`, not counting its waits for other workers."""
    bench = triton.testing.do_bench

    def bench_alone(call: Callable[[], object], **options: Any) -> Any:
        """Workers compile together but tune in turn: on a shared GPU, TorchRL might pick a slow kernel."""
        call()
        with (folder.parent / "turn").open("w") as turn:
            left, _ = signal.setitimer(signal.ITIMER_REAL, 0)
            fcntl.flock(turn, fcntl.LOCK_EX)
            signal.setitimer(signal.ITIMER_REAL, left)
            return bench(call, **options)

    triton.testing.do_bench = bench_alone
    with contenders.torchrl(cell, shape, "triton") as calls:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        for name, call in zip(Calls._fields, calls, strict=True):
            _note_first_call(folder, call, shape, cell, name)


def _work(home: Path, job: Job) -> None:
    os.setpgrp()
    _use_cache(home)
    job[0](home, *job[1:])


def _run_workers(folder: Path, jobs: Sequence[Job], together: int) -> None:
    """Each starts from an empty cache, and adds it to the one in `folder` at the end."""
    context, homes = multiprocessing.get_context("fork"), [Path(tempfile.mkdtemp(dir=folder)) for _ in jobs]
    workers = [context.Process(target=_work, args=pair) for pair in zip(homes, jobs, strict=True)]
    try:
        for worker in workers:
            while len(running := multiprocessing.active_children()) >= together:
                multiprocessing.connection.wait([other.sentinel for other in running])
            worker.start()
        for worker in workers:
            worker.join()
    finally:
        # A worker or its compiler that lived on would disturb whatever is timed next.
        for worker in filter(lambda worker: worker.pid, workers):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)
    if {worker.exitcode for worker in workers} - {0, -signal.SIGALRM}:
        sys.exit("a contender failed while warming up: see its traceback above")
    for home in homes:
        shutil.copytree(home, folder, dirs_exist_ok=True)


def warm(
    folder: Path, shapes: Sequence[Shape], torchrl: Sequence[Shape], seconds: float, together: int
) -> FirstCalls:
    """Leave this process with every kernel in its cache. Workers are forks: CUDA must not have started."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    notes = folder / "first-calls"
    notes.touch()
    _run_workers(folder, [(_warm_ours, shape, cell) for shape in shapes for cell in CELLS], together)
    theirs = [(_warm_torchrl, shape, cell, seconds) for shape in torchrl for cell in CELLS]
    _run_workers(folder, theirs, len(theirs))
    _use_cache(folder)
    calls = map(json.loads, notes.read_text().splitlines())
    return {(Shape(*shape), cell, name): took for shape, cell, name, took in calls}
