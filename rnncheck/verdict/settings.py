"""The Python that selects a row, from what the catalog says of its backend and its cell."""

from collections.abc import Sequence

from rnncheck import catalog
from rnncheck.formats.modes import EXACT, EXECUTIONS, MODES, TORCHRL_MODES, Mode
from rnncheck.schema.labels import setting
from rnncheck.schema.report import Workload
from rnncheck.schema.row import Row
from rnncheck.text import listing
from rnncheck.verdict.runtimes import RUNTIME_SETTINGS


def class_name(workload: Workload) -> str | None:
    """`GRU` or `LSTM`, where the class of that name is the whole cell. One with further sizes is not."""
    entry = catalog.CELLS.get(workload.cell)
    return entry.class_name if entry is not None and not workload.sizes else None


def has_weights(workload: Workload) -> bool:
    """A cell with heads has none: its gates and keys are inputs."""
    return "heads" not in workload.sizes


def _class_names(workloads: Sequence[Workload]) -> list[str]:
    """Empty unless every cell has one."""
    names = list(dict.fromkeys(map(class_name, workloads)))
    return [] if None in names else list(map(str, names))


def _is_known(row: Row) -> bool:
    return row.mode in MODES and row.backend in catalog.BACKENDS and row.execution in EXECUTIONS


def is_torchrls(row: Row) -> bool:
    own = _is_known(row) and catalog.BACKENDS[row.backend].is_torchrls
    return own and row.mode in TORCHRL_MODES and row.execution == "eager"


def _flags(entry: catalog.BackendEntry, mode: Mode) -> list[str]:
    if entry.flags is None or mode.is_16_bit:
        return []
    if entry.flags == "cuda.matmul":
        # `allow_tf32 = False` after "high" would leave torch's flags at odds, and its getter raising.
        return [f'torch.set_float32_matmul_precision("{"high" if mode.allows_tf32 else "highest"}")']
    # The older flag comes first: setting only the newer one makes later reads of the older one raise.
    lines = [f"torch.backends.{entry.flags}.allow_tf32 = {mode.allows_tf32}"]
    if not mode.allows_tf32:  # They would still inherit a tf32 set further up. If they differ, reads raise.
        lines += [f'torch.backends.{entry.flags}.{op}.fp32_precision = "ieee"' for op in ("rnn", "conv")]
    return lines


def for_torch(row: Row, workloads: Sequence[Workload], device: str) -> list[str]:
    """Lines that select `row` for these workloads' cells."""
    if not _is_known(row):
        return []
    entry, mode, execution = catalog.BACKENDS[row.backend], MODES[row.mode], EXECUTIONS[row.execution]
    classes = _class_names(workloads)
    if entry.is_torchrls:
        return _torchrl(entry, mode)
    if mode.is_quantised or (row.backend, row.mode) in RUNTIME_SETTINGS:
        return list(RUNTIME_SETTINGS.get((row.backend, row.mode), ()))
    dtype = f"torch.{mode.library.format.dtype}"
    is_cast = mode.is_16_bit and not execution.autocasts

    lines = _flags(entry, mode)
    remarks = [entry.remark] if entry.remark else []
    has_module = entry.module is not None and bool(classes or "{cell}" not in entry.module)
    if entry.module is not None and has_module:
        cell = classes[0] if classes else ""
        made = entry.module.format(cell=cell, mode=mode.name, dtype=f", dtype={dtype}" if is_cast else "")
        remarks = [f"likewise {other}" for other in classes[1:]] + remarks
        lines.append(f"rnn = {made}" + (f"  # {'; '.join(remarks)}" if remarks else ""))
    elif is_cast:
        operands = "the weights and the inputs" if any(map(has_weights, workloads)) else "q, k and v"
        lines.append(f"# Cast {operands} to {dtype}.")
    if execution.compiled:
        casts = ', options={"emulate_precision_casts": True}' if execution.keeps_casts else ""
        lines.append(f"rnn = torch.compile(rnn{casts})")
    if mode.is_16_bit and execution.autocasts:
        cache = "" if execution.weight_cache else ", cache_enabled=False"
        lines.append(f'with torch.autocast("{device}", {dtype}{cache}): ...  # call it here')
    if row.state_dtype is not None:
        lines.append(f"# Store the state in {row.state_dtype} between steps.")
    return lines


def for_torchrl(row: Row, measured: Row | None, workloads: Sequence[Workload]) -> list[str]:
    """TorchRL's way to `row`. `measured` is the best of TorchRL's own rows, if any was run."""
    if not _class_names(workloads) or not _is_known(row) or is_torchrls(row):
        return []
    if measured is not None:
        lines = [f"# TorchRL, as measured in the row {setting(measured)}"]
        return lines + _torchrl(catalog.BACKENDS[measured.backend], MODES[measured.mode])
    nearest = catalog.BACKENDS[row.backend].in_torchrl
    twins = {name: e for name, e in catalog.BACKENDS.items() if e.is_torchrls and e.in_torchrl == nearest}
    if not twins:
        return []
    ((name, entry),) = twins.items()
    lines, mode = [], MODES[row.mode]
    if mode.name not in TORCHRL_MODES:
        lines.append(f"# TorchRL has no {mode.name}, only {listing(TORCHRL_MODES)}.")
        # Its nearest mode that is no less exact. In its own kernel, tf32 truncates.
        mode = MODES["tf32x3" if entry.flags is None else "ieee" if mode.library == EXACT else "tf32"]
    lines.append(
        f"# TorchRL's nearest is not this row: measure it with --backends {name} --modes {mode.name}"
    )
    return lines + _torchrl(entry, mode)


def _torchrl(entry: catalog.BackendEntry, mode: Mode) -> list[str]:
    options = f'recurrent_backend="{entry.in_torchrl}"'
    if entry.flags is None:  # Those that follow torch's flags ignore this option.
        options += f', recurrent_matmul_precision="{mode.name}"'
    return [*_flags(entry, mode), f"options = dict({options})  # for TorchRL"]
