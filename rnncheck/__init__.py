"""Numerical audits of recurrent networks.

The names in `__all__` are the public interface. Every other module is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rnncheck.errors import InputError
from rnncheck.version import __version__ as __version__

if TYPE_CHECKING:
    import rnncheck.nn as nn
    import rnncheck.testing as testing
    from rnncheck.api import compare
    from rnncheck.backends.kernel import as_backend
    from rnncheck.cells.custom.wrap import as_cell
    from rnncheck.formats.flags import get_recurrent_matmul_precision, set_recurrent_matmul_precision
    from rnncheck.formats.matmul import emulated_dot
    from rnncheck.lm.api import compare_lm
    from rnncheck.policy.on_policy import on_policy
    from rnncheck.recorder.hooks import capture
    from rnncheck.report import Report

__all__ = [
    "InputError",
    "Report",
    "as_backend",
    "as_cell",
    "capture",
    "compare",
    "compare_lm",
    "emulated_dot",
    "get_recurrent_matmul_precision",
    "nn",
    "on_policy",
    "set_recurrent_matmul_precision",
    "testing",
]

# Imported on first use: `--help`, `gate` and `report` must not pay for torch.
_HOMES = {
    "Report": "report",
    "as_backend": "backends.kernel",
    "as_cell": "cells.custom.wrap",
    "capture": "recorder.hooks",
    "compare": "api",
    "compare_lm": "lm.api",
    "emulated_dot": "formats.matmul",
    "get_recurrent_matmul_precision": "formats.flags",
    "on_policy": "policy.on_policy",
    "set_recurrent_matmul_precision": "formats.flags",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"rnncheck.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"rnncheck.{name}")
    raise AttributeError(f"module 'rnncheck' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
