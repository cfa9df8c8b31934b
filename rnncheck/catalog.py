"""Every built-in cell and backend, by name. It imports none of them, so reading it needs no torch.

A new one is a file of its own and one entry here.
"""

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from operator import attrgetter
from typing import Any

from rnncheck.errors import InputError, summary

USUAL_MODES = ("ieee", "tf32", "tf32x3")


@dataclass(frozen=True)
class CellEntry:
    home: str
    """`module:name` of its `CellFactory`, below `rnncheck`."""
    backends: tuple[str, ...]
    """The backends that are audited unless others are asked for."""
    modes: tuple[str, ...] = USUAL_MODES
    class_name: str | None = None
    """The name that it has in `torch.nn`, `rnncheck.nn` and TorchRL, if all of them have it."""
    defaults: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """By device type, the workload options whose defaults differ for this cell."""


_MATRIX_DEFAULTS = {
    "cpu": {"batch": 2, "steps": 1024, "hidden": 32, "reset_prob": 0.0005, "regime": "slow"},
    "cuda": {"batch": 4, "steps": 4096, "hidden": 64, "reset_prob": 0.0002, "regime": "slow"},
}
_MIN_GRU_DEFAULTS = {
    "cpu": {"batch": 4, "steps": 2048, "reset_prob": 0.0002, "regime": "slow"},
    "cuda": {"batch": 16, "steps": 8192, "reset_prob": 0.0001, "regime": "slow"},
}


def _linear_cell(home: str, backends: tuple[str, ...] = ("fla-chunk", "fla-recurrent")) -> CellEntry:
    return CellEntry(home, ("loop", "chunk", *backends), ("ieee", "bf16"), defaults=_MATRIX_DEFAULTS)


CELLS = {
    "gru": CellEntry("cells.gated:GRU", ("scan", "cudnn", "triton"), class_name="GRU"),
    "lstm": CellEntry("cells.gated:LSTM", ("scan", "cudnn", "triton"), class_name="LSTM"),
    "rnn": CellEntry("cells.gated:RNN", ("scan", "cudnn")),
    "rnn-relu": CellEntry("cells.gated:RNN_RELU", ("scan", "cudnn")),
    "gru-reset-first": CellEntry("cells.gated:GRU_RESET_FIRST", ("loop",), ("ieee", "tf32", "bf16")),
    "mamba2": _linear_cell("cells.matrix:MAMBA2"),
    "gla": _linear_cell("cells.matrix:GLA"),
    "gated-delta": _linear_cell("cells.matrix:GATED_DELTA"),
    "kda": _linear_cell("cells.matrix:KDA"),
    "mamba1": _linear_cell("cells.mamba1:MAMBA1", backends=()),
    "rwkv7": _linear_cell("cells.rwkv7:RWKV7"),
    "min-gru": CellEntry(
        "cells.min_gru:MIN_GRU",
        ("loop", "scan", "log-scan"),
        ("ieee", "bf16"),
        defaults=_MIN_GRU_DEFAULTS,
    ),
}
DEFAULT_CELLS = ("gru", "lstm")
CUSTOM_CELL = CellEntry("", ("loop",), ("ieee", "tf32", "bf16"))
"""The defaults of a cell from `as_cell`."""


@dataclass(frozen=True)
class BackendEntry:
    home: str
    """`module:name` of its `Backend`, below `rnncheck`."""
    module: str | None = None
    """How a user builds it in plain torch, with {cell}, {mode} and {dtype} to fill in."""
    remark: str | None = None
    flags: str | None = None
    """The object under `torch.backends` whose TF32 flag it follows. None if it takes the mode itself."""
    in_torchrl: str | None = None
    """The nearest `recurrent_backend` of TorchRL's modules."""
    is_torchrls: bool = False
    collects_with: str | None = None
    """The backend that takes its single steps. TorchRL's collector calls torch's RNN, whatever trains."""
    is_incumbent: bool = False
    """Whether it is what people run today, so speeds are shown against it."""
    has_int8: bool = False
    sample_cell: str = "lstm"
    """A cell that it runs, with which `device-info` tries it."""
    prefills: bool = False
    """Whether it is made for many steps at once, so `--state-dtypes` leaves its rows as they are."""
    partner: str | None = None
    """The backend that decodes what this one prefills, or the other way round."""


_CELL_MODULE = "torch.nn.{cell}Cell(input_size, hidden_size{dtype})"
BACKENDS = {
    "scan": BackendEntry(
        "backends.scan:implement", _CELL_MODULE, "step it with torch's scan", "cuda.matmul", "scan"
    ),
    "loop": BackendEntry(
        "backends.forms:step_loop",
        _CELL_MODULE,
        "step it in a loop",
        "cuda.matmul",
        "scan",
        partner="chunk",
    ),
    "cudnn": BackendEntry(
        "backends.cudnn:implement",
        "torch.nn.{cell}(input_size, hidden_size{dtype})",
        flags="cudnn",
        in_torchrl="pad",
        is_incumbent=True,
    ),
    "triton": BackendEntry(
        "backends.triton:implement",
        'rnncheck.nn.{cell}(input_size, hidden_size, precision="{mode}")',
        in_torchrl="triton",
    ),
    "torchrl-pad": BackendEntry("backends.torchrl:pad", flags="cudnn", in_torchrl="pad", is_torchrls=True),
    "torchrl-scan": BackendEntry(
        "backends.torchrl:scan",
        flags="cuda.matmul",
        in_torchrl="scan",
        is_torchrls=True,
        collects_with="torchrl-pad",
    ),
    "torchrl-triton": BackendEntry(
        "backends.torchrl:triton", in_torchrl="triton", is_torchrls=True, collects_with="torchrl-pad"
    ),
    "torch-cpu": BackendEntry(
        "backends.cpu:torch_cpu",
        "torch.nn.{cell}(input_size, hidden_size{dtype})",
        has_int8=True,
    ),
    "onnxruntime": BackendEntry("backends.cpu:onnx_runtime", has_int8=True),
    "chunk": BackendEntry(
        "backends.forms:chunk",
        flags="cuda.matmul",
        prefills=True,
        partner="loop",
        sample_cell="gated-delta",
    ),
    "log-scan": BackendEntry(
        "backends.forms:log_scan",
        flags="cuda.matmul",
        prefills=True,
        partner="loop",
        sample_cell="min-gru",
    ),
    "fla-chunk": BackendEntry(
        "backends.fla:chunk",
        is_incumbent=True,
        prefills=True,
        partner="fla-recurrent",
        sample_cell="gated-delta",
    ),
    "fla-recurrent": BackendEntry("backends.fla:recurrent", partner="fla-chunk", sample_cell="gated-delta"),
    "transformers": BackendEntry(
        "backends.transformers:implement", flags="cuda.matmul", sample_cell="gated-delta"
    ),
}

REGIMES = ("default", "long-memory", "slow", "chaotic")


def load(entry: CellEntry | BackendEntry) -> Any:
    module, _, name = entry.home.partition(":")
    return getattr(import_module(f"rnncheck.{module}"), name)


def names_code(name: str) -> bool:
    """Whether `name` has the form `package.module:name`."""
    return re.fullmatch(r"[\w.]+:[\w.]+", name) is not None


def load_users(name: str, kind: str) -> Any:
    """The object that `package.module:name` names, looked for in the working directory too."""
    module, _, attribute = name.partition(":")
    sys.path.insert(0, here := os.getcwd())
    try:
        return attrgetter(attribute)(import_module(module))
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot load the {kind} {name!r}: {summary(error)}") from error
    finally:
        sys.path.remove(here)
