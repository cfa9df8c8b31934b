"""Compiling the rows' GPU kernels side by side, into Triton's cache.

Triton's compiler holds the interpreter's lock for much of its time, so the work goes to processes: the crew,
or where there is none, new interpreters that each run a file of jobs. Whatever fails in one of them, its row
compiles for itself.
"""

import hashlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from threading import Thread
from typing import Any

import torch

from rnncheck.audit.environment import cores
from rnncheck.audit.workers.crew import Crew, Line
from rnncheck.backends.protocol import Request
from rnncheck.backends.runner import Cotangent, Runner
from rnncheck.backends.user import find_backend
from rnncheck.cells.network import RandomInputs
from rnncheck.version import __version__

_MOST_WORKERS = 16
_GPU_BYTES_PER_WORKER = 3 << 30
_LENGTHS = (1, 8, 131)
"""Those of the audit's own calls that get kernels of their own."""
_MOST_ROWS = 4096
"""Steps times the batch. Longer calls get the same kernels, and would only take more memory."""
_RESET_PROBS = (0.0, 0.5)
"""Calls with and without resets have different kernels, so two processes can share a job."""


@dataclass(frozen=True)
class Job:
    backend: str
    request: Request
    steps: int
    grad: bool

    @property
    def cache(self) -> Any:
        """A place in Triton's cache, for marks that hold the seconds which the job's parts took."""
        import triton
        from triton.runtime.cache import get_cache_manager

        request = self.request
        shapes = [tuple(weight.shape) for weight in request.network.weights()]
        versions = __version__, triton.__version__, torch.cuda.get_device_name(request.device)
        facts = versions, self.backend, request.mode, request.projection, request.batch, shapes, self.grad
        return get_cache_manager(hashlib.sha256(repr(facts).encode()).hexdigest())

    def run(self, reset_prob: float) -> None:
        began, request = time.perf_counter(), self.request
        implementation, network = find_backend(self.backend)(request), request.network
        state = network.initial_state(request.batch)
        longest = min(self.steps, max(_MOST_ROWS // request.batch, 2))
        for steps in {min(length, longest) for length in _LENGTHS}:
            feed = RandomInputs(network.recurrence, state, steps, reset_prob, 0, 0).window(0, steps)
            runner = Runner(implementation, request, network, feed)
            y = runner.run().y
            if self.grad and steps > 1:
                runner.run(Cotangent(y))
        self.cache.put(str(time.perf_counter() - began), f"compiled-{reset_prob}", binary=False)

    @property
    def seconds(self) -> float | None:
        """Of the slower part. None unless both have run."""
        marks = [self.cache.get_file(f"compiled-{reset_prob}") for reset_prob in _RESET_PROBS]
        return max(float(Path(mark).read_text()) for mark in marks) if all(marks) else None


def start_hashing_triton() -> None:
    """To look into its cache, Triton hashes its own library once. That takes half a second, and no lock."""
    with suppress(ImportError):
        from triton.runtime.cache import triton_key

        Thread(target=triton_key).start()


def _workers(jobs: list[Job]) -> int:
    free_bytes = torch.cuda.mem_get_info(jobs[0].request.device)[0] if len(jobs) > 1 else 0
    parts = len(jobs) * len(_RESET_PROBS)
    return min(parts, _MOST_WORKERS, cores() - 2, free_bytes // _GPU_BYTES_PER_WORKER)


def _compile(reset_prob: float, job: Job) -> None:
    torch.set_num_threads(1)
    with suppress(Exception), torch.cuda.device(job.request.device):
        job.run(reset_prob)
        torch.cuda.empty_cache()


def _task(reset_prob: float, job: Job, line: Line) -> None:
    line.wait_until_ready()
    _compile(reset_prob, job)


def compile_with(crew: Crew, jobs: list[Job], say: Callable[[str], None]) -> None:
    """Returns when they are done. One alone is left to its row."""
    if (count := _workers(jobs)) > 1:
        say("compiling kernels")
        list(crew.run([partial(_task, *part) for part in product(_RESET_PROBS, jobs)], at_once=count))


@contextmanager
def compiling(jobs: list[Job], say: Callable[[str], None]) -> Iterator[Callable[[], None]]:
    """Starts `jobs`, and gives the function that waits for them. One alone is left to its row."""
    with ExitStack() as stack:
        folder, workers, count = Path(stack.enter_context(tempfile.TemporaryDirectory())), [], _workers(jobs)
        parts = list(product(_RESET_PROBS, jobs))
        for number in range(count if count > 1 else 0):
            torch.save(parts[number::count], path := folder / f"{number}.pt")
            command = [sys.executable, "-c", f"from {__name__} import work; work()", str(path)]
            quiet = subprocess.DEVNULL
            workers.append(
                stack.enter_context(subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet))
            )
            stack.callback(workers[-1].kill)

        def wait() -> None:
            for worker in workers:
                if worker.poll() is None:
                    say("compiling kernels")
                    worker.wait()

        yield wait


def work() -> None:
    for part in torch.load(sys.argv[1], weights_only=False):
        _compile(*part)
    os._exit(0)  # Unloading torch takes seconds, for which the audit would wait.
