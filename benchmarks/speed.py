"""Time rnncheck.nn against cuDNN on this GPU, and print the table in benchmarks/README.md.

    python benchmarks/speed.py

It first compiles everything from empty caches, in parallel processes. Then it measures one thing at a time.
"""

import argparse
import os
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import speed_contenders as contenders
import torch
from speed_contenders import CELLS, MODES, Calls, Shape, milliseconds, ours
from speed_warm_up import FirstCalls, warm

from rnncheck.formats import flags
from rnncheck.kernels.plans import forced_plan

SHAPES = [
    # Small layers, whose eager calls are bound by the host.
    Shape(16, 32, 64, 64, layers=2),
    Shape(64, 32, 64, 64, layers=2, bidirectional=True),
    Shape(512, 100, 64, 128, bidirectional=True),
    Shape(256, 32, 32, 64),
    Shape(1000, 32, 64, 96),
    # Single steps.
    Shape(128, 1, 256, 256),
    Shape(256, 1, 1024, 1024),
    Shape(4096, 1, 512, 512),
    # Wide layers, large batches, and a width that needs padding.
    Shape(2048, 16, 128, 128),
    Shape(32, 80, 256, 640),
    Shape(64, 35, 650, 650),
    Shape(16, 64, 256, 1024),
    Shape(256, 32, 256, 1024),
    Shape(80, 70, 400, 1152, layers=2),
    # Long rollouts.
    Shape(64, 1024, 32, 64),
    Shape(64, 1024, 32, 256),
    Shape(4096, 64, 32, 256),
]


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
        rates, tiny = [], Shape(8, 8192, 32, 32)
        for plan in ("row", "stationary"):
            with forced_plan(plan):
                rates.append(tiny.steps / milliseconds(ours("GRU", tiny, "tf32-rn").forward))
        return cls(flops, 2 * a.nbytes / milliseconds(lambda: a.copy_(b)), *rates)

    def floor(self, shape: Shape, cell: str, flops: float) -> float:
        """The least milliseconds of a forward pass: by its arithmetic, its bytes, or its chain of steps."""
        tokens, outputs = shape.batch * shape.steps, shape.hidden * (2 if shape.bidirectional else 1)
        weights = sum(weight.numel() for weight in shape.module(getattr(torch.nn, cell)).parameters())
        moved = 4 * (weights + tokens * (shape.inputs + outputs))
        step_rate = self.steps_alone if shape.hidden <= 128 else self.steps_exchanging
        return max(2 * tokens * weights / flops, moved / self.copied_bytes, shape.steps / step_rate)


def in_graphs(calls: Calls, shape: Shape) -> list[float]:
    torch.cuda.empty_cache()  # Earlier graphs hold their memory until then.
    return [contenders.in_graph(call, 16 if shape.steps == 1 else 1) for call in calls]


def ratios(above: Iterable[float], below: Iterable[float]) -> str:
    return " / ".join(f"{a / b:.2f}" for a, b in zip(above, below, strict=True))


def against_torchrl(shape: Shape, cell: str, first: FirstCalls) -> str:
    """TorchRL's faster time over ours, both with resets. A call that never compiled is left out."""
    with contenders.torchrl(cell, shape, "pad") as calls:
        best = [milliseconds(call) for call in calls]
    with contenders.torchrl(cell, shape, "triton") as calls:
        for index, name in enumerate(Calls._fields):
            if (shape, cell, name) in first:
                best[index] = min(best[index], milliseconds(calls[index]))
    return ratios(best, map(milliseconds, ours(cell, shape, "tf32-rn", with_resets=True)))


def measure(shape: Shape, cell: str, first: FirstCalls, ceilings: Ceilings) -> dict[str, str]:
    mine = ours(cell, shape, "tf32-rn")
    with contenders.cudnn(cell, shape, tf32=True) as theirs:
        eager = zip(*map(contenders.synchronised, zip(theirs, mine, strict=True)), strict=True)
        tf32 = in_graphs(theirs, shape)
        memory = contenders.peak_bytes(mine.train) / contenders.peak_bytes(theirs.train)
    with contenders.cudnn(cell, shape, tf32=True, dtype=torch.float16) as theirs:
        half = in_graphs(theirs, shape)
    with contenders.cudnn(cell, shape, tf32=False) as theirs:
        ieee = in_graphs(theirs, shape)
    times = {mode: in_graphs(ours(cell, shape, mode), shape) for mode in MODES}
    invariant = in_graphs(ours(cell, shape, "tf32-rn", invariant=True), shape)

    def with_floor(mode: str, flops: float) -> str:
        return f"{1e3 * times[mode][0]:.0f} ({1e3 * ceilings.floor(shape, cell, flops):.0f})"

    return {
        "B, T, I, H": str(shape),
        "Cell": cell,
        "`tf32-rn`, eager": ratios(*eager),
        "`tf32-rn`": ratios(tf32, times["tf32-rn"]),
        "`fp16`": ratios(half, times["fp16"]),
        "`ieee`": ratios(ieee, times["ieee"]),
        "`fp16x3`": ratios(ieee, times["fp16x3"]),
        "`tf32-rn`, µs": with_floor("tf32-rn", ceilings.tf32_flops),
        "`fp16`, µs": with_floor("fp16", 2 * ceilings.tf32_flops),
        "Invariant": f"{invariant[0] / times['tf32-rn'][0]:.2f}",
        "Memory": f"{memory:.2f}",
        "First call, s": f"{max(first[shape, cell, mode] for mode in MODES):.1f}",
    }


def print_table(rows: Iterable[dict[str, str]]) -> None:
    for index, row in enumerate(rows):
        header: Sequence[Iterable[str]] = () if index else (row, ["---"] * len(row))
        for line in (*header, row.values()):
            print(f"| {' | '.join(line)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", action="append", metavar="B,T,I,H[,LAYERS[,1]]", help="only these")
    parser.add_argument(
        "--torchrl", type=float, metavar="SECONDS", help="time it too, if it compiles in so long"
    )
    parser.add_argument(
        "--workers", type=int, default=len(os.sched_getaffinity(0)), help="compilations at a time"
    )
    options = parser.parse_args()
    if not torch.cuda.device_count():
        parser.error("this benchmark needs an NVIDIA GPU")
    given = [[int(size) for size in text.split(",")] for text in options.shape or ()]
    shapes = [Shape(*sizes[:5], bidirectional=sizes[5:] == [1]) for sizes in given] or SHAPES
    lone = [shape for shape in shapes if options.torchrl and shape.layers == 1 and not shape.bidirectional]
    with tempfile.TemporaryDirectory() as folder:
        first = warm(Path(folder), shapes, lone, options.torchrl, options.workers)
        ceilings = Ceilings.measured()
        print(
            f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {version('triton')}, "
            f"cuDNN {torch.backends.cudnn.version()}. Ceilings: {ceilings.tf32_flops / 1e9:.0f} TFLOP/s "
            f"in TF32, {ceilings.copied_bytes / 1e9:.2f} TB/s, and per step {1e3 / ceilings.steps_alone:.2f} "
            f"µs on one SM or {1e3 / ceilings.steps_exchanging:.2f} µs across SMs.\n"
        )
        print_table(measure(shape, cell, first, ceilings) for shape in shapes for cell in CELLS)
        print_table(
            {"B, T, I, H": str(shape), "Cell": cell, "Against TorchRL": against_torchrl(shape, cell, first)}
            for shape in lone
            for cell in CELLS
        )


if __name__ == "__main__":
    main()
