"""The first step of speed.py: compile each contender in a process of its own, and time its first calls."""

import contextlib
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import speed_contenders as contenders
import torch
import triton
from speed_contenders import CELLS, MODES, Calls, Shape

FirstCalls = dict[tuple[Shape, str, str], float]
"""Seconds by shape, cell, and our mode or TorchRL's call. A call that ran out of time is absent."""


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


def _warm_ours(folder: Path, shape: Shape) -> None:
    # torch starts cuBLAS and autograd on first use, whichever layer runs.
    with contenders.cudnn("GRU", Shape(2, 2, 256), tf32=True) as calls:
        calls.train()
    for cell in CELLS:
        for mode in MODES:
            _note_first_call(
                folder, contenders.ours(cell, shape._replace(steps=2), mode).train, shape, cell, mode
            )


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


def _run_workers(folder: Path, jobs: Sequence[tuple[Any, ...]]) -> None:
    """Each starts from an empty cache, and adds it to the one in `folder` at the end."""
    homes = [folder / "-".join(map(str, job)) for job in jobs]
    workers = [
        subprocess.Popen([sys.executable, __file__, home, json.dumps(job)], process_group=0)
        for home, job in zip(homes, jobs, strict=True)
    ]
    try:
        codes = {worker.wait() for worker in workers}
    finally:
        # A worker or its compiler that lived on would disturb whatever is timed next.
        for worker in workers:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)
    if codes - {0, -signal.SIGALRM}:
        sys.exit("a contender failed while warming up: see its traceback above")
    for home in filter(Path.exists, homes):
        shutil.copytree(home, folder, dirs_exist_ok=True)


def warm(folder: Path, ours: Sequence[Shape], torchrl: Sequence[Shape], seconds: float) -> FirstCalls:
    """Leave this process with every kernel in its cache. Our first calls are timed, so few run at once."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    together = max(1, len(os.sched_getaffinity(0)) // 2)
    for first in range(0, len(ours), together):
        _run_workers(folder, list(map(tuple, ours[first : first + together])))
    _run_workers(folder, [(*shape, cell, seconds) for shape in torchrl for cell in CELLS])
    _use_cache(folder)
    notes = map(json.loads, (folder / "first-calls").read_text().splitlines())
    return {(Shape(*shape), cell, name): took for shape, cell, name, took in notes}


def _work(home: Path, job: list[Any]) -> None:
    _use_cache(home)
    shape, for_torchrl = Shape(*job[:3]), job[3:]
    (_warm_torchrl if for_torchrl else _warm_ours)(home, shape, *for_torchrl)


if __name__ == "__main__":
    _work(Path(sys.argv[1]), json.loads(sys.argv[2]))
