"""How the code is run: eagerly, under autocast, compiled, or under a function transform."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, cast

import torch

from rnncheck.precision.modes import Mode

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Execution:
    name: str
    autocasts: bool = False
    """A 16-bit mode is reached through autocast, instead of by casting the module."""
    weight_cache: bool = True
    compiled: bool = False
    keeps_casts: bool = False
    transform: Literal["grad", "vmap"] | None = None
    autocast_outside: bool = False

    @property
    def needs_16_bits(self) -> bool:
        return self.autocasts and self.transform is None

    def autocast(self, mode: Mode, device: torch.device) -> AbstractContextManager[Any]:
        if not (self.autocasts and mode.is_16_bit):
            return nullcontext()
        dtype = getattr(torch, mode.library.format.dtype)
        return torch.autocast(device.type, dtype, cache_enabled=self.weight_cache)

    def compile(self, function: _Function) -> _Function:
        """`function` through inductor, if this execution compiles. A graph break is an error."""
        if not self.compiled:
            return function
        options: dict[str, Any] = {"emulate_precision_casts": self.keeps_casts}
        return cast(_Function, torch.compile(function, fullgraph=True, dynamic=False, options=options))

    @contextmanager
    def compiler_settings(self) -> Iterator[None]:
        if not self.compiled:
            yield
            return
        from torch._dynamo import config as dynamo
        from torch._inductor import config as inductor

        # Every cell, dtype and shape of an audit compiles the same few functions again.
        with (
            dynamo.patch(recompile_limit=4096, accumulated_recompile_limit=4096),
            inductor.patch(emulate_precision_casts=self.keeps_casts),
        ):
            yield


EXECUTIONS = {
    execution.name: execution
    for execution in (
        Execution("eager"),
        Execution("autocast", autocasts=True),
        Execution("autocast-nocache", autocasts=True, weight_cache=False),
        Execution("compile", compiled=True),
        Execution("compile-casts", compiled=True, keeps_casts=True),
        Execution("func-grad-inside", autocasts=True, transform="grad"),
        Execution("func-grad-outside", autocasts=True, transform="grad", autocast_outside=True),
        Execution("vmap", autocasts=True, transform="vmap"),
    )
}
EAGER = EXECUTIONS["eager"]
UNTRANSFORMED = [name for name, execution in EXECUTIONS.items() if execution.transform is None]
UNCOMPILED = [name for name in UNTRANSFORMED if not EXECUTIONS[name].compiled]
