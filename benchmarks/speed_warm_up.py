"""The first step of speed.py: compile every contender in a process of its own, and note how that went."""

import fcntl
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import speed_contenders as contenders
import torch
import triton
from speed_contenders import CELLS, MODES, Calls, Shape

# Triton's cache, and a file for each call that finished compiling.
NOTES = Path(tempfile.gettempdir()) / "rnncheck-speed"


def note(*parts: object) -> Path:
    return NOTES / "-".join(map(str, parts)).replace(", ", "x")


def use_own_cache() -> None:
    """Call this before TorchRL is imported. Its tuning is then cached too, for the process that times it."""
    triton.knobs.cache.dir = str(NOTES / "triton")
    triton.knobs.autotuning.cache = True


def _note_first_call(call: Callable[[], object], path: Path) -> None:
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    path.write_text(str(time.perf_counter() - start))


def first_call_seconds(shape: Shape, cell: str) -> float | None:
    """Our slowest first training call among the modes."""
    paths = [note(shape, cell, mode) for mode in MODES]
    return max(float(path.read_text()) for path in paths) if all(map(Path.exists, paths)) else None


def warm_ours(shape: Shape) -> None:
    # torch starts cuBLAS and autograd on first use, whichever layer runs.
    with contenders.cudnn("GRU", Shape(2, 2, 256), tf32=True) as calls:
        calls.train()
    for cell in CELLS:
        for mode in MODES:
            calls = contenders.ours(cell, shape._replace(steps=2), mode)
            _note_first_call(calls.train, note(shape, cell, mode))


def warm_torchrl(shape: Shape, cell: str) -> None:
    bench = triton.testing.do_bench

    def bench_alone(call: Callable[[], object], **options: Any) -> Any:
        """Workers compile together but tune in turn: on a shared GPU, TorchRL might pick a slow kernel."""
        call()
        with note("turn").open("w") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            return bench(call, **options)

    triton.testing.do_bench = bench_alone
    with contenders.torchrl(cell, shape, "triton") as calls:
        for name, call in zip(Calls._fields, calls, strict=True):
            _note_first_call(call, note(shape, cell, name))


def _run_jobs(script: str, jobs: Sequence[tuple[Shape, str]], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    workers = [
        subprocess.Popen([sys.executable, script, "--job", job, "--shape", str(shape)], process_group=0)
        for shape, job in jobs
    ]
    try:
        while time.monotonic() < deadline and any(worker.poll() is None for worker in workers):
            time.sleep(0.5)
    finally:
        late = [worker for worker in workers if worker.poll() is None]
        for worker in late:
            os.killpg(worker.pid, signal.SIGKILL)
            worker.wait()
    # Otherwise a crash would be reported as a compilation that took too long.
    if any(worker.returncode for worker in workers if worker not in late):
        sys.exit("a contender failed while warming up: see its traceback above")


def warm(
    script: str, main: Sequence[Shape], between: Sequence[Shape], with_torchrl: bool, seconds: float
) -> None:
    """TorchRL comes second, so that it has the CPU to itself for its `seconds`."""
    shutil.rmtree(NOTES, ignore_errors=True)
    NOTES.mkdir()
    # A worker that outlived this process would share the GPU with whatever is timed next.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    _run_jobs(script, [(shape, "ours") for shape in (*main, *between)], math.inf)
    if with_torchrl:
        _run_jobs(script, [(shape, cell) for shape in main for cell in CELLS], seconds)
