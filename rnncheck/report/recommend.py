"""The fastest measured row within an error budget, and the settings that select it."""

from collections import defaultdict

from rnncheck.config.model import Gate
from rnncheck.precision.modes import MODES, Mode
from rnncheck.report.gate import dynamics
from rnncheck.report.labels import Labels, setting
from rnncheck.report.schema import Report, Row
from rnncheck.report.text import Statement, decimal, listing, number
from rnncheck.report.thresholds import step_time

_TORCHRL_MODES = ("ieee", "tf32", "tf32x3")
_TORCHRL_TWINS = {"cudnn": "pad", "scan": "scan", "loop": "scan", "triton": "triton"}
_AUTOCAST = 'with torch.autocast("{device}", torch.{dtype}{more}): ...'


def error_budget(gate: Gate) -> float | None:
    """The budget that was given, or else the tightest limit on rel_error that holds for every row."""
    if gate.error_budget is not None:
        return gate.error_budget
    limits = [t.max_rel_error for t in gate.thresholds if t.max_rel_error is not None and not t.selectors]
    return min(limits, default=None)


def ranked(report: Report, rows: list[Row], budget: float) -> tuple[list[Row], str]:
    """Those of `rows` that can be recommended, fastest first, and the pass that ranks them."""
    failed = {f.key for f in report.gate.findings if f.status == "fail"} if report.gate else set()
    fit = [
        row
        for row in rows
        if step_time(row, "forward")
        and row.rel_error is not None
        and row.rel_error <= budget
        and not row.wrong
        and row.key not in failed
        and dynamics(report, row) != "chaotic"
    ]
    which = "train" if all(step_time(row, "train") for row in fit) else "forward"
    return sorted(fit, key=lambda row: step_time(row, which) or 0), which


def recommendations(report: Report) -> list[Statement]:
    budget = error_budget(report.config.gate)
    if budget is None:
        return []
    if not any(step_time(row, "forward") for row in report.rows):
        text = "No recommendation: it takes measured, timed rows, and this report has none."
        return [Statement(text)] if report.config.gate.error_budget is not None else []

    labels = Labels(report)
    places = defaultdict(list)
    for row in report.rows:
        places[row.workload, row.cell].append(row)
    picks = defaultdict(list)
    statements = []
    for place, rows in places.items():
        fit, which = ranked(report, rows, budget)
        if fit:
            twin = next((row for row in fit if row.backend.startswith("torchrl-")), None)
            picks[setting(fit[0]), which, twin and setting(twin)].append((fit[0], twin))
        else:
            chaotic = any(dynamics(report, row) == "chaotic" for row in rows)
            why = f"no measured, timed row passes the gate within {number(budget)}"
            why = "the workload is chaotic" if chaotic else why
            statements.append(Statement(f"No recommendation for {labels.place(*place)}: {why}."))

    for (name, which, _), group in picks.items():
        figures = "; ".join(f"{labels.place(r.workload, r.cell)}: {_figures(r, which)}" for r, _ in group)
        what = "forward with backward" if which == "train" else "forward"
        text = f"Fastest measured within an error of {number(budget)}, {what}: {name} ({figures})."
        if any(row.emulated for row in report.rows):
            text += " Emulated rows have no timing and were left out."
        row, twin = group[0]
        if row.projection:
            text += f" It ran with the projection in {row.projection}, which these settings do not select."
        cells = list(dict.fromkeys(r.cell.upper() for r, _ in group))
        device = report.environment.device.partition(":")[0]
        statements.append(Statement(text, tuple(settings(row, twin, cells, device))))
    return statements


def _figures(row: Row, which: str) -> str:
    gradient = "" if row.grad_rel_error is None else f", gradient error {number(row.grad_rel_error)}"
    return f"{decimal(getattr(row, f'{which}_ms'))} ms, error {number(row.rel_error)}{gradient}"


def settings(row: Row, torchrl_row: Row | None, cells: list[str], device: str) -> list[str]:
    """Python for plain torch and for TorchRL. `torchrl_row` is the best of TorchRL's own rows, if any."""
    mode = MODES.get(row.mode)
    backend = row.backend.removeprefix("torchrl-")
    if mode is None or backend not in (*_TORCHRL_TWINS, "pad"):
        return []
    if row is torchrl_row:
        lines = ["# Plain torch has no such backend."]
    else:
        lines = ["# Plain torch", *_torch(backend, mode, cells), *_execution(row, mode, device)]

    if torchrl_row is not None and torchrl_row.mode in MODES:
        title = f"# TorchRL: its fastest row within the budget, {setting(torchrl_row)}"
        own = _torchrl(torchrl_row.backend.removeprefix("torchrl-"), MODES[torchrl_row.mode], cells)
        return [*lines, title, *own, *_execution(torchrl_row, MODES[torchrl_row.mode], device)]
    twin = _TORCHRL_TWINS[backend]
    if twin == "triton" and mode.name not in _TORCHRL_MODES:
        lines.append(f"# TorchRL has no {mode.name}. It has {listing(_TORCHRL_MODES)}; tf32x3 is near fp32.")
        mode = MODES["tf32x3"]
    lines.append(
        f"# TorchRL's nearest, not confirmed here. Check: --backends torchrl-{twin} --modes {mode.name}"
    )
    return lines + _torchrl(twin, mode, cells)


def _flags(backend: str, mode: Mode) -> list[str]:
    # The older flags: they set the newer `fp32_precision` too, while the reverse makes later reads raise.
    owner = "cudnn" if backend in ("cudnn", "pad") else "cuda.matmul"
    return [] if mode.is_16_bit else [f"torch.backends.{owner}.allow_tf32 = {mode.allows_tf32}"]


def _cast(mode: Mode) -> str:
    return f".to(torch.{mode.library.format.dtype})" if mode.is_16_bit else ""


def _torch(backend: str, mode: Mode, cells: list[str]) -> list[str]:
    if backend == "triton":
        return [
            f'rnn = rnncheck.nn.{cell}(input_size, hidden_size, precision="{mode.name}")' for cell in cells
        ]
    kind = "" if backend == "cudnn" else "Cell"
    how = {"scan": "  # its equations, under torch's scan", "loop": "  # in a loop over steps"}.get(
        backend, ""
    )
    made = [f"rnn = torch.nn.{cell}{kind}(input_size, hidden_size){_cast(mode)}{how}" for cell in cells]
    return _flags(backend, mode) + made


def _torchrl(backend: str, mode: Mode, cells: list[str]) -> list[str]:
    modules = " or ".join(f"{cell}Module" for cell in cells)
    if backend == "triton":
        arguments = f'recurrent_backend="triton", recurrent_matmul_precision="{mode.name}"'
        return [f"options = dict({arguments})  # for {modules}"]
    # recurrent_matmul_precision governs only TorchRL's Triton backend. The others follow torch's flags.
    cast = f", then {_cast(mode)}" if mode.is_16_bit else ""
    return [*_flags(backend, mode), f'options = dict(recurrent_backend="{backend}")  # for {modules}{cast}']


def _execution(row: Row, mode: Mode, device: str) -> list[str]:
    if row.execution.startswith("compile"):
        casts = ', options={"emulate_precision_casts": True}' if row.execution == "compile-casts" else ""
        return [f"rnn = torch.compile(rnn{casts})"]
    if row.execution.startswith("autocast") and mode.is_16_bit:
        more = ", cache_enabled=False" if row.execution == "autocast-nocache" else ""
        call = _AUTOCAST.format(device=device, dtype=mode.library.format.dtype, more=more)
        return ["rnn = rnn.float()  # autocast does the casting", call]
    return [] if row.execution == "eager" else [f"# The row ran under the {row.execution} execution."]
