"""Compile what a call would launch, for a GPU that is not here."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from rnncheck.kernels import plans


@contextmanager
def compiling_for(capability, limits):
    """Launches compile and do not run. Yields the list that collects each (grid, compiled kernel)."""
    launches = []
    run = JITFunction.run

    def compile_only(kernel, *arguments, grid, warmup, **options):
        launches.append((grid, run(kernel, *arguments, grid=grid, warmup=True, **options)))

    card = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    with (
        mock.patch.object(driver, "_active", card),
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.object(plans, "limits_of", lambda device: limits),
    ):
        yield launches
