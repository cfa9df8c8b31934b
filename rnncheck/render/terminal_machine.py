"""`device-info` on a terminal."""

from rich.console import Console

from rnncheck import catalog
from rnncheck.render.terminal import bullets, draw, heading, say
from rnncheck.schema.labels import setting
from rnncheck.schema.machine import Availability, Machine, Probed
from rnncheck.text import MISSING, Table, grouped, listing

_MAIN_FLAGS = ("cuda.matmul.fp32_precision", "cudnn.rnn.fp32_precision")


def _section(console: Console, title: str, lines: dict[str, str | None]) -> None:
    heading(console, title)
    width = max(map(len, lines), default=0) + 2
    for name, value in lines.items():
        say(console, value or "none", first=name.ljust(width), rest=" " * width)


def _cell(entry: Availability) -> str:
    if entry.status != "available":
        return "no" if entry.status == "unavailable" else "emulated"
    return "as fp32" if entry.ran == "fp32" and entry.mode != "ieee" else "yes"


def _backends(entries: list[Availability], details: bool) -> Table:
    columns = {mode: list(map(_cell, group)) for mode, group in grouped(entries, lambda e: e.mode).items()}
    notes = [
        f"{listing(e.backend for e in group)} in {listing(e.mode for e in group)}: {reason}."
        for reason, group in grouped(entries, lambda e: e.reason).items()
        if details and group[0].status == "unavailable"
    ]
    if not details:
        notes.append("--details has the other backends and flags, and the reason for each no.")
    if any(entry.status == "emulated" for entry in entries):
        notes.insert(0, "Emulated: it needs a GPU, so an audit predicts its result on an H100.")
    names = list(dict.fromkeys(entry.backend for entry in entries))
    return Table("Backends and modes", {"backend": names}, columns, notes)


def _rounding(rounding: str | None, bits: int | None) -> str:
    return f"{rounding} {bits}" if bits else rounding or MISSING


def _subject(probe: Probed) -> str:
    """What a probe's remark is about. A reason holds at every size, and a mismatch at the probe's own."""
    size = f" at H={probe.hidden}" + " with resets" * probe.resets
    return setting(probe) if probe.reason else setting(probe) + size


def _probes(probes: list[Probed]) -> Table:
    keys = {
        "": [setting(p) for p in probes],
        "H": [str(p.hidden) for p in probes],
        "resets": [("no", "yes")[p.resets] for p in probes],
    }
    values = {
        "input\nproduct": [_rounding(p.rounding_ih, p.bits_ih) for p in probes],
        "recurrent\nproduct": [_rounding(p.rounding_hh, p.bits_hh) for p in probes],
        "out": [p.output_dtype or MISSING for p in probes],
    }
    notes = ["The number after a rounding is the mantissa bits that it keeps."]
    for remark, group in grouped(probes, lambda p: p.reason or p.mismatch).items():
        notes.append(f"{listing(map(_subject, group))}: {remark}.")
    title = f"Observed arithmetic of an LSTM at B={probes[0].batch}"
    return Table(title, keys, values, notes)


def show(machine: Machine, console: Console, details: bool = False) -> None:
    """One screen, unless `details` asks for every backend, flag and reason."""
    env, main = machine.environment, catalog.CELLS[catalog.DEFAULT_CELLS[0]].backends
    say(console, f"rnncheck {env.rnncheck}, Python {env.python}, {env.platform}", "bold")
    if env.gpu:
        memory = f"{(env.memory_bytes or 0) / 2**30:.1f} GiB"
        say(console, f"{env.device}: {env.gpu}, capability {env.capability}, {memory}")
    else:
        say(console, f"{env.device}: no GPU is used")
    versions = {"torch": env.torch, "Triton": env.triton, "TorchRL": env.torchrl}
    versions |= {"CUDA": env.cuda, "cuDNN": env.cudnn, "driver": env.driver}
    say(console, ", ".join(f"{name} {version}" for name, version in versions.items() if version))
    draw(_backends([each for each in machine.backends if details or each.backend in main], details), console)
    flags = env.flags if details else {name: env.flags[name] for name in _MAIN_FLAGS}
    auto = f"{machine.presets['auto']}, decided by {machine.auto_decided_by}"
    presets = machine.presets if details else {}
    _section(console, "Settings that decide precision", {**flags, **env.variables, **presets, "auto": auto})
    if machine.probes:
        draw(_probes(machine.probes), console)
    if machine.warnings:
        heading(console, "Warnings")
        bullets(console, machine.warnings)
