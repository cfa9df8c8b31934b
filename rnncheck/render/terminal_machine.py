"""`device-info` on a terminal."""

from collections import defaultdict

from rich.console import Console

from rnncheck import catalog
from rnncheck.render.terminal import bullets, draw, say
from rnncheck.schema.labels import setting
from rnncheck.schema.machine import Availability, Machine, Probed
from rnncheck.text import MISSING, Table, listing

_MAIN_FLAGS = ("cuda.matmul.fp32_precision", "cudnn.rnn.fp32_precision")


def _section(console: Console, title: str, lines: dict[str, str | None]) -> None:
    console.print()
    say(console, title, "bold")
    width = max(map(len, lines), default=0) + 2
    for name, value in lines.items():
        say(console, value or "none", first=name.ljust(width), rest=" " * width)


def _cell(entry: Availability) -> str:
    if entry.status != "available":
        return "no" if entry.status == "unavailable" else "emulated"
    return "as fp32" if entry.ran == "fp32" and entry.mode != "ieee" else "yes"


def _backends(entries: list[Availability], details: bool) -> Table:
    columns, reasons = defaultdict(list), defaultdict(list)
    for entry in entries:
        columns[entry.mode].append(_cell(entry))
        if entry.reason:
            reasons[entry.reason].append(entry)
    notes = [
        f"{listing(e.backend for e in group)} in {listing(e.mode for e in group)}: {reason}."
        for reason, group in reasons.items()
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


def _probes(probes: list[Probed]) -> Table:
    names = [setting(p) for p in probes]
    keys = {
        "": names,
        "H": [str(p.hidden) for p in probes],
        "resets": [("no", "yes")[p.resets] for p in probes],
    }
    values = {
        "input\nproduct": [_rounding(p.rounding_ih, p.bits_ih) for p in probes],
        "recurrent\nproduct": [_rounding(p.rounding_hh, p.bits_hh) for p in probes],
        "out": [p.output_dtype or MISSING for p in probes],
    }
    remarks = defaultdict(list)
    for name, p in zip(names, probes, strict=True):
        if p.reason:
            remarks[p.reason].append(name)
        elif p.mismatch:
            remarks[p.mismatch].append(f"{name} at H={p.hidden}" + " with resets" * p.resets)
    notes = ["The number after a rounding is the mantissa bits that it keeps."]
    notes += [f"{listing(group)}: {remark}." for remark, group in remarks.items()]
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
        console.print()
        say(console, "Warnings", "bold")
        bullets(console, machine.warnings)
