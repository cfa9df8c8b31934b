"""The code that a verdict prints: the Python that selects a row, and the command that explains one."""

import shlex
from collections.abc import Sequence
from pathlib import PurePath

from rnncheck import catalog
from rnncheck.config.model import DRAWN, SIZES
from rnncheck.formats.modes import EXACT, EXECUTIONS, MODES, TORCHRL_MODES, Mode
from rnncheck.schema.report import Report, Workload
from rnncheck.schema.row import Row
from rnncheck.text import flag
from rnncheck.verdict.rows import how_often

_ONE_THREAD = (
    "import onnxruntime",
    "options = onnxruntime.SessionOptions()",
    "options.intra_op_num_threads = 1",
)
_SESSION = 'session = onnxruntime.InferenceSession("{}", options, ["CPUExecutionProvider"])'

RUNTIME_SETTINGS = {
    ("onnxruntime", "ieee"): (*_ONE_THREAD, _SESSION.format("model.onnx") + "  # in fp32"),
    ("onnxruntime", "int8"): (
        "import onnx",
        "from onnxruntime.quantization import quant_pre_process, quantize_dynamic",
        'onnx.save(onnx.load("model.onnx"), "whole.onnx")  # with any external data inside',
        'quant_pre_process("whole.onnx", "folded.onnx", skip_symbolic_shape=True)',
        'kinds = ["LSTM", "MatMul"]  # MatMul takes a cell that has no node, and other layers too',
        'quantize_dynamic("folded.onnx", "int8.onnx", kinds, extra_options={"EnableSubgraph": True})',
        *_ONE_THREAD,
        _SESSION.format("int8.onnx"),
    ),
    ("torch-cpu", "int8"): (
        "import rnncheck.nn",
        "kinds = {torch.nn.GRU, torch.nn.LSTM, torch.nn.GRUCell, torch.nn.LSTMCell, torch.nn.RNNCell}",
        "parent = torch.nn.Sequential(rnncheck.nn.unswap(model))  # torch quantises only children",
        "model = torch.ao.quantization.quantize_dynamic(parent, kinds, torch.qint8)[0]",
    ),
}
"""The lines that select a runtime's row, by backend and mode."""

_NOT_FOR_EXPLAIN = {"name", "head", "draws"}


def class_name(workload: Workload) -> str | None:
    """`GRU` or `LSTM`, where the class of that name is the whole cell. One with further sizes is not."""
    entry = catalog.CELLS.get(workload.cell)
    return entry.class_name if entry is not None and not workload.sizes else None


def _is_known(row: Row) -> bool:
    return row.mode in MODES and row.is_builtin and row.execution in EXECUTIONS


def is_torchrls(row: Row) -> bool:
    return _is_known(row) and catalog.BACKENDS[row.backend].is_torchrls and row.mode in TORCHRL_MODES


def _flags(library: str | None, mode: Mode) -> list[str]:
    """The lines that allow or forbid TF32 in `library`, which is an object under `torch.backends`."""
    if library is None or mode.is_16_bit:
        return []
    if library == "cuda.matmul":
        # `allow_tf32 = False` after "high" would leave torch's flags at odds, and its getter raising.
        return [f'torch.set_float32_matmul_precision("{"high" if mode.allows_tf32 else "highest"}")']
    # The older flag comes first: setting only the newer one makes later reads of the older one raise.
    lines = [f"torch.backends.{library}.allow_tf32 = {mode.allows_tf32}"]
    if not mode.allows_tf32:  # They would still inherit a tf32 set further up. If they differ, reads raise.
        lines += [f'torch.backends.{library}.{op}.fp32_precision = "ieee"' for op in ("rnn", "conv")]
    return lines


def for_torch(report: Report, rows: Sequence[Row]) -> list[str]:
    """The lines that select the setting which `rows` share."""
    row, workloads = rows[0], [report.workload_of(row) for row in rows]
    if not _is_known(row):
        return []
    entry, mode, execution = catalog.BACKENDS[row.backend], MODES[row.mode], EXECUTIONS[row.execution]
    if entry.is_torchrls:
        return for_torchrl(row.backend, row.mode) if is_torchrls(row) else []
    if mode.is_quantised or (row.backend, row.mode) in RUNTIME_SETTINGS:
        return list(RUNTIME_SETTINGS.get((row.backend, row.mode), ()))
    dtype = f"torch.{mode.library.format.dtype}"
    is_cast = mode.is_16_bit and not execution.autocasts

    lines = _flags(entry.flags, mode)
    cell, *others = classes = list(dict.fromkeys(map(class_name, workloads)))
    if entry.module is not None and None not in classes:
        made = entry.module.format(cell=cell, mode=mode.name, dtype=f", dtype={dtype}" if is_cast else "")
        remarks = "; ".join(filter(None, [*(f"likewise {other}" for other in others), entry.remark]))
        lines.append(f"rnn = {made}" + (f"  # {remarks}" if remarks else ""))
    elif is_cast:
        operands = (
            "the weights and the inputs"
            if any(workload.has_weights for workload in workloads)
            else "q, k and v"
        )
        lines.append(f"# Cast {operands} to {dtype}.")
    if execution.compiled:
        casts = ', options={"emulate_precision_casts": True}' if execution.keeps_casts else ""
        lines.append(f"rnn = torch.compile(rnn{casts})")
    if mode.is_16_bit and execution.autocasts:
        device = report.environment.device.partition(":")[0]
        cache = "" if execution.weight_cache else ", cache_enabled=False"
        lines.append(f'with torch.autocast("{device}", {dtype}{cache}): ...  # call it here')
    if row.state_dtype is not None:
        lines.append(f"# Store the state in {row.state_dtype}{how_often(report) or ' between steps'}.")
    if lines and row.projection:
        lines.append(f"# It ran with the projection in {row.projection}, which this does not select.")
    return lines


def nearest_in_torchrl(report: Report, row: Row) -> tuple[str, str] | None:
    """The backend and mode of TorchRL that are most like the row's, and no less exact."""
    if not _is_known(row) or not class_name(report.workload_of(row)):
        return None
    wanted, mode = catalog.BACKENDS[row.backend].in_torchrl, MODES[row.mode]
    for name, entry in catalog.BACKENDS.items():
        if entry.is_torchrls and entry.in_torchrl == wanted:
            if entry.flags is None:  # In its own kernel, tf32 truncates.
                return name, mode.name if mode.name in TORCHRL_MODES else "tf32x3"
            return name, "ieee" if mode.library == EXACT else "tf32"
    return None


def for_torchrl(backend: str, mode: str) -> list[str]:
    """The lines that set both sides. TorchRL's options reach training only: its collector calls cuDNN."""
    entry = catalog.BACKENDS[backend]
    options = f'recurrent_backend="{entry.in_torchrl}"'
    if entry.flags is None:  # Those that follow torch's flags ignore this option.
        options += f', recurrent_matmul_precision="{mode}"'
    collection = _flags("cudnn", MODES[mode])
    collection[0] += "  # cuDNN collects: set it in every worker too"
    # Its own kernel leaves the input product to cuBLAS.
    training = [] if entry.flags == "cudnn" else _flags("cuda.matmul", MODES[mode])
    return [*collection, *training, f"options = dict({options})  # for its modules"]


def explain_command(report: Report, row: Row) -> str | None:
    """The command that explains `row`, or None if it ran on Python objects that no command can name."""
    ran = report.workload_of(row)
    asked = next((workload for workload in report.config.workloads if workload.name == row.workload), None)
    named = (name for name in report.config.matrix.cells or [row.cell] if name.lower() == row.cell)
    cell = next(named, row.cell)
    if asked is None or not (ran.weights or cell in catalog.CELLS or catalog.names_code(cell)):
        return None
    files = {PurePath(path).name for path in (asked.weights, asked.inputs) if path}
    if {ran.weights, ran.inputs} - {None} - files:
        return None

    device = report.environment.device.partition(":")[0]
    usual = {**SIZES.get(device, {}), **DRAWN}
    if cell in catalog.CELLS and not ran.weights:
        usual |= catalog.CELLS[cell].defaults.get(device, {})
    workload = asked.model_dump(
        exclude=_NOT_FOR_EXPLAIN | set(asked.model_extra or ()), exclude_defaults=True
    )
    options = {
        # Weights tell a GRU from an LSTM, but not tanh from relu.
        "cells": None if ran.weights and class_name(ran) else cell,
        "backends": row.backend,
        "modes": row.mode,
        "state_dtypes": row.state_dtype,
        "state_every": row.state_every,
        "projection": row.projection,
        **{name: value for name, value in workload.items() if value != usual.get(name)},
        "device": None if report.config.run.device == "auto" else report.config.run.device,
        "no_grad": None if report.config.run.grad else True,
    }
    words = ["rnncheck", "explain"]
    for name, value in options.items():
        if value is not None:
            words += [flag(name), *([] if value is True else [str(value)])]
    return shlex.join(words)
