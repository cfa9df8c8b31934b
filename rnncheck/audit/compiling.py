"""Compiling the rows' GPU kernels side by side, into Triton's cache.

Triton's compiler holds the interpreter's lock for much of its time, so the work goes to other processes.
Whatever fails in one of them, its row compiles for itself.
"""

import hashlib
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from rnncheck.audit.environment import cores
from rnncheck.audit.plan import AuditPlan
from rnncheck.audit.processes import side_by_side
from rnncheck.backends.protocol import Request
from rnncheck.backends.runner import Cotangent, Runner
from rnncheck.backends.user import find_backend
from rnncheck.cells.network import RandomInputs
from rnncheck.schema.row import Key
from rnncheck.version import __version__

_MOST_WORKERS = 16
_GPU_BYTES_PER_WORKER = 3 << 30
_LENGTHS = (1, 8, 131)
"""The lengths of the audit's own calls that get kernels of their own."""
_MOST_ROWS = 4096
"""The most steps times the batch. Longer calls get the same kernels, and would only take more memory."""
_RESET_PROBS = (0.0, 0.5)
"""The two parts of a job, since calls with and without resets have different kernels."""


@dataclass(frozen=True)
class Job:
    """The calls that make one row's backend compile its kernels."""

    backend: str
    request: Request
    steps: int
    grad: bool
    tunes: bool = False
    """Whether its kernels have many candidates for Triton's autotuner, which all the processes share."""

    @property
    def cache(self) -> Any:
        """A place in Triton's cache, for marks that hold the seconds which the job's parts took."""
        import triton
        from triton.runtime.cache import get_cache_manager

        request = self.request
        shapes = [tuple(weight.shape) for weight in request.network.weights()]
        shapes += [part.shape for part in request.recurrence.inputs]
        versions = __version__, triton.__version__, torch.cuda.get_device_name(request.device)
        facts = versions, self.backend, request.mode, request.projection, request.batch, shapes, self.grad
        return get_cache_manager(hashlib.sha256(repr(facts).encode()).hexdigest())

    def run(self, reset_prob: float) -> None:
        began, request = time.perf_counter(), self.request
        implementation, network = find_backend(self.backend)(request), request.network
        state = network.initial_state(request.batch)
        longest = min(self.steps, max(_MOST_ROWS // request.batch, 2))
        for steps in {min(length, longest) for length in ([longest] if self.tunes else _LENGTHS)}:
            feed = RandomInputs(network.recurrence, state, steps, reset_prob, 0, 0).window(0, steps)
            runner = Runner(implementation, request, network, feed)
            y = runner.run().y
            if self.grad and steps > 1 and not implementation.no_gradients:
                runner.run(Cotangent(y))
        self.cache.put(str(time.perf_counter() - began), f"compiled-{reset_prob}", binary=False)

    @property
    def seconds(self) -> float | None:
        """The time that the slower part took. None unless both have run."""
        marks = [self.cache.get_file(f"compiled-{reset_prob}") for reset_prob in _RESET_PROBS]
        return max(float(Path(mark).read_text()) for mark in marks) if all(marks) else None


def missing_kernels(plan: AuditPlan) -> dict[Key, Job]:
    """A job for each row whose kernels are not in Triton's cache."""
    jobs: dict[Key, Job] = {}
    for case, entries in plan.cases:
        for entry in entries:
            with suppress(Exception):  # Its row will say why.
                if entry.request.on_gpu and (found := entry.implement()).compiles_kernels:
                    grad, tunes = plan.config.run.grad, found.tunes_kernels
                    job = Job(entry.asked.backend, entry.request, case.call_steps, grad, tunes)
                    if job.seconds is None:
                        jobs[entry.asked.key] = job
    return jobs


def _process_count(jobs: Sequence[Job], workers: int | None) -> int:
    """The number of processes to start. It is 0 for a single job, which its row compiles as quickly."""
    parts = sum(_MOST_WORKERS if job.tunes else len(_RESET_PROBS) for job in jobs)
    if parts <= len(_RESET_PROBS):
        return 0
    free_bytes = torch.cuda.mem_get_info(jobs[0].request.device)[0]
    allowed = workers or min(_MOST_WORKERS, cores() - 2)
    count = min(allowed, parts, free_bytes // _GPU_BYTES_PER_WORKER)
    return count if count > 1 else 0


def _only_compiling(number: int, count: int) -> AbstractContextManager[Any]:
    """A context in which an autotuned kernel is not launched, and every `count`-th candidate is compiled."""
    from triton.runtime.autotuner import Autotuner

    order: dict[object, int] = {}  # Every process meets the candidates in the same order.

    def run(tuner: Any, *args: Any, **kwargs: Any) -> None:
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        dtypes = tuple(getattr(value, "dtype", None) for value in (*args, *kwargs.values()))
        for config in tuner.prune_configs(kwargs):
            if order.setdefault((tuner, str(config), dtypes), len(order)) % count == number:
                with suppress(Exception):  # The second call builds the launcher, with a C compiler.
                    tuner.fn.run(*args, **kwargs | config.all_kwargs() | {"warmup": True})._init_handles()

    return mock.patch.object(Autotuner, "run", run)


def _compile(jobs: Sequence[Job], number: int, count: int) -> None:
    """The work of one of `count` processes."""
    torch.set_num_threads(1)
    own = list(product(_RESET_PROBS, (job for job in jobs if not job.tunes)))[number::count]
    for reset_prob, job in [*own, *product(_RESET_PROBS, (job for job in jobs if job.tunes))]:
        with (
            suppress(Exception),
            torch.cuda.device(job.request.device),
            _only_compiling(number, count) if job.tunes else nullcontext(),
        ):
            job.run(reset_prob)
            torch.cuda.empty_cache()


@contextmanager
def compiling(
    jobs: Sequence[Job], workers: int | None, say: Callable[[str], None]
) -> Iterator[Callable[[], None]]:
    """Starts `jobs` in at most `workers` processes, and gives the function that waits for them."""
    count = _process_count(jobs, workers)
    with side_by_side([partial(_compile, jobs, number, count) for number in range(count)]) as processes:

        def wait() -> None:
            for process in processes:
                if process.poll() is None:
                    say("compiling kernels")
                    process.wait()

        yield wait
