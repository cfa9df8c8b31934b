"""Time rnncheck.nn against cuDNN and TorchRL on this GPU, and print the tables behind benchmarks/README.md.

    python benchmarks/speed.py

It first compiles everything from empty caches, in parallel processes, and gives TorchRL's Triton backend
four minutes for each shape and cell. Then it measures one thing at a time.
"""

import argparse
import json
import os
import sys
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import speed_contenders as contenders
import speed_frameworks as frameworks
import speed_loops as loops
import torch
from speed_contenders import CELLS, MODES, Calls, Shape, milliseconds
from speed_warm_up import FirstCalls, warm

from rnncheck.formats import flags
from rnncheck.kernels.plans import forced_plan

TABLES = ("loops", "around", "long", "frameworks")
MAIN = [(64, 1024, 64), (64, 1024, 128), (64, 1024, 256), (256, 128, 512), (4096, 64, 256)]
BETWEEN = [
    (1, 1024, 256),
    (100, 512, 100),
    (61, 512, 250),
    (128, 256, 384),
    (250, 128, 501),
    (1024, 128, 256),
    (64, 128, 1024),
    (32, 64, 2048),
]

Pair = tuple[float | None, float | None]
"""Forward, and forward with backward."""


def both(calls: Calls) -> Pair:
    return milliseconds(calls.forward), milliseconds(calls.train)


@dataclass
class Result:
    shape: Shape
    cell: str
    times: dict[str, Pair]
    memory: float
    """Peak training memory, ours over cuDNN's."""
    first_call: float | None
    """Seconds of our first training call, in the slowest mode."""


def slowest(first: FirstCalls, shape: Shape, cell: str, modes: Sequence[str]) -> float | None:
    return max(first[shape, cell, mode] for mode in modes) if first else None


def measure(shape: Shape, cell: str, first: FirstCalls, *, in_graph: bool, with_torchrl: bool) -> Result:
    torch.cuda.empty_cache()  # Earlier graphs hold their memory until then.
    times = {mode: both(contenders.ours(cell, shape, mode)) for mode in MODES}
    if in_graph:
        calls = contenders.ours(cell, shape, MODES[0])
        times[f"{MODES[0]}, graph"] = tuple(map(contenders.in_graph, calls))
    memory = float(contenders.peak_bytes(contenders.ours(cell, shape, MODES[0]).train))
    with contenders.cudnn(cell, shape, tf32=False) as calls:
        times["cuDNN ieee"] = both(calls)
    with contenders.cudnn(cell, shape, tf32=True) as calls:
        times["cuDNN tf32"] = both(calls)
        memory /= contenders.peak_bytes(calls.train)
        if in_graph:
            times["cuDNN tf32, graph"] = tuple(map(contenders.in_graph, calls))
    if with_torchrl:
        with contenders.torchrl(cell, shape, "pad") as calls:
            times["TorchRL pad"] = both(calls)
        with contenders.torchrl(cell, shape, "triton") as calls:
            forward, train = (
                milliseconds(call) if (shape, cell, name) in first else None
                for name, call in zip(Calls._fields, calls, strict=True)
            )
        times["TorchRL Triton"] = (forward, train)
    print(
        f"{shape} {cell}:", *(f"{k} {cell_text(v)};" for k, v in times.items()), file=sys.stderr, flush=True
    )
    return Result(shape, cell, times, memory, slowest(first, shape, cell, MODES))


@dataclass
class Ceilings:
    """What this GPU can do, per millisecond."""

    tf32_flops: float
    copied_bytes: float
    steps_alone: float
    """Steps of a tiny layer that fits one SM."""
    steps_exchanging: float
    """Steps of a tiny layer whose two programs exchange h."""

    @classmethod
    def measured(cls) -> "Ceilings":
        a, b = torch.randn(2, 8192, 8192, device="cuda")
        with flags.pinned(tf32=True):
            flops = 2 * 8192**3 / milliseconds(lambda: a @ b.T)
        rates, tiny = [], Shape(8, 8192, 32)
        for plan in ("row", "stationary"):
            with forced_plan(plan):
                rates.append(tiny.steps / milliseconds(contenders.ours("GRU", tiny, MODES[0]).forward))
        return cls(flops, 2 * a.nbytes / milliseconds(lambda: a.copy_(b)), *rates)

    def floors(self, shape: Shape, cell: str) -> dict[str, Pair]:
        """Training does three products for each forward one, and writes and reads what backward needs."""
        gates, tokens = (4 if cell == "LSTM" else 3), shape.batch * shape.steps
        arithmetic = 2 * tokens * gates * shape.hidden * (shape.hidden + shape.inputs) / self.tf32_flops
        ends = 4 * tokens * (shape.hidden + shape.inputs) / self.copied_bytes
        saved = 4 * tokens * (gates + 1) * shape.hidden / self.copied_bytes
        latency = shape.steps / (self.steps_alone if shape.hidden <= 128 else self.steps_exchanging)
        return {
            "arithmetic": (arithmetic, 3 * arithmetic),
            "memory": (ends, 2 * ends + 2 * saved),
            "step latency": (latency, 2 * latency),
        }


def cell_text(pair: Iterable[float | None], unit: str = "") -> str:
    return " / ".join("-" if v is None else f"{v:.{2 if v < 10 else 1}f}{unit}" for v in pair)


def speed_ups(result: Result) -> dict[str, str]:
    times = result.times
    rivals = {"tf32-rn": ["cuDNN tf32"], "fp16x3": ["cuDNN ieee"], "ieee": ["cuDNN ieee"]}
    columns = [(f"`{mode}` against {names[0]}", mode, names) for mode, names in rivals.items()]
    if "TorchRL pad" in times:
        columns.append(("`tf32-rn` against TorchRL's faster", "tf32-rn", ["TorchRL pad", "TorchRL Triton"]))
    row = {}
    for title, mode, names in columns:
        best = [min(filter(None, (times[name][i] for name in names))) for i in (0, 1)]
        row[title] = cell_text([theirs / mine for theirs, mine in zip(best, times[mode], strict=True)], "x")
    return row | {
        "Training memory, of cuDNN's": f"{result.memory:.2f}",
        "First call, s": cell_text([result.first_call]),
    }


def print_rows(title: str, rows: Sequence[dict[str, str]]) -> None:
    if rows:
        print(f"\n### {title}\n")
        for line in (rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)):
            print(f"| {' | '.join(line)} |", flush=True)


def print_table(title: str, results: Sequence[Result], rows: Sequence[dict[str, str]]) -> None:
    pairs = zip(results, rows, strict=True)
    print_rows(title, [{"B, T, H": str(result.shape), "Cell": result.cell, **row} for result, row in pairs])


def report_loops(shapes: Sequence[Shape], first: FirstCalls) -> None:
    against, absolute, invariance = [], [], []
    for shape in shapes:
        for cell in CELLS:
            times, key = loops.measure(shape, cell), {"B, T, I, H": loops.label(shape), "Cell": cell}
            first_call = cell_text([slowest(first, shape, cell, loops.MODES)])
            against.append(key | loops.speed_ups(times) | {"First call, s": first_call})
            print(*against[-1].values(), sep="; ", file=sys.stderr, flush=True)
            absolute.append(key | loops.microseconds(times))
            invariance.append(key | loops.cost_of_invariance(times))
    print_rows("cuDNN's time over ours", against)
    print_rows("Microseconds", absolute)
    print_rows("The time with batch invariance, over the time without", invariance)


def report_long(
    main: Sequence[Shape], between: Sequence[Shape], first: FirstCalls, with_torchrl: bool, save: Path | None
) -> None:
    results = [
        measure(s, cell, first, in_graph=True, with_torchrl=with_torchrl) for s in main for cell in CELLS
    ]
    print_table("Speed-ups", results, [speed_ups(r) for r in results])
    print_table("Milliseconds", results, [{k: cell_text(v) for k, v in r.times.items()} for r in results])
    if with_torchrl:
        print("\nA dash: TorchRL's Triton backend had not finished compiling and tuning in the time allowed.")
    ceilings = Ceilings.measured()
    floors = [{**ceilings.floors(r.shape, r.cell), "`tf32-rn`": r.times["tf32-rn"]} for r in results]
    print_table("Floors, in milliseconds", results, [{k: cell_text(v) for k, v in f.items()} for f in floors])
    print(
        f"\nMeasured ceilings: {ceilings.tf32_flops / 1e9:.0f} TFLOP/s in TF32, "
        f"{ceilings.copied_bytes / 1e9:.2f} TB/s, and per step {1e3 / ceilings.steps_alone:.2f} µs on one SM "
        f"or {1e3 / ceilings.steps_exchanging:.2f} µs across SMs."
    )
    others = [measure(s, cell, first, in_graph=False, with_torchrl=False) for s in between for cell in CELLS]
    print_table("Other shapes", others, [speed_ups(r) for r in others])
    if save:
        save.write_text(json.dumps([vars(result) for result in (*results, *others)]))


def parse_shape(text: str) -> Shape:
    return Shape(*map(int, text.split(",")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("step", nargs="?", choices=["warm", "time"], help="for scripts that call both")
    parser.add_argument("--shape", type=parse_shape, action="append", metavar="B,T,H[,I]", help="only these")
    parser.add_argument("--no-torchrl", action="store_true")
    parser.add_argument("--warm-seconds", type=float, default=240, help="TorchRL's time to compile")
    parser.add_argument("--json", type=Path, help="also save the times here")
    parser.add_argument("--tables", choices=TABLES, action="append", help="only these")
    cores = len(os.sched_getaffinity(0))
    parser.add_argument("--workers", type=int, default=max(1, cores // 2), help="compilations at a time")
    parser.add_argument("--compiled", action="store_true", help="use Triton's cache, and time no first call")
    options = parser.parse_args()
    if not torch.cuda.device_count():
        parser.error("this benchmark needs an NVIDIA GPU")
    if options.step == "warm":
        print("Nothing to do ahead: the run that times also compiles.", file=sys.stderr)
        return

    tables = options.tables or (["long"] if options.shape else TABLES)
    shapes = (options.shape or [Shape(*shape) for shape in MAIN]) if "long" in tables else []
    between = [Shape(*shape) for shape in BETWEEN] if shapes and not options.shape else []
    short = (options.shape or loops.SHAPES) if "loops" in tables else []
    around = loops.AROUND if "around" in tables else []
    with_torchrl = not options.no_torchrl and find_spec("torchrl") is not None
    with tempfile.TemporaryDirectory() as folder:
        first = (
            {}
            if options.compiled
            else warm(
                Path(folder),
                long=[*shapes, *between],
                short=[*short, *around],
                with_frameworks="frameworks" in tables,
                torchrl=shapes if with_torchrl else [],
                seconds=options.warm_seconds,
                together=max(1, options.workers),
            )
        )
        print(
            f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {version('triton')}, "
            f"cuDNN {torch.backends.cudnn.version()}. Each entry is forward / forward with backward."
        )
        report_loops(short, first)
        report_loops(around, first)
        if shapes:
            report_long(shapes, between, first, with_torchrl, options.json)
        if "frameworks" in tables:
            print_rows("Inside frameworks", list(frameworks.rows()))


if __name__ == "__main__":
    main()
