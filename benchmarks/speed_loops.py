"""speed.py's tables for the shapes of real training loops: steps, short windows, stacks, both directions."""

import speed_contenders as contenders
import torch
from speed_contenders import Calls, Shape

SHAPES = [
    Shape(128, 1, 256, inputs=256),
    Shape(4096, 1, 512, inputs=512),
    Shape(2, 128, 128, inputs=512),
    Shape(2048, 16, 128, inputs=128),
    Shape(128, 32, 512, inputs=512),
    Shape(64, 120, 512, inputs=512),
    Shape(512, 100, 128, inputs=64, bidirectional=True),
    Shape(80, 70, 1152, inputs=400, layers=2),
]
AROUND = [
    Shape(256, 1, 384, inputs=128),
    Shape(2000, 1, 256, inputs=256),
    Shape(8, 64, 64, inputs=256),
    Shape(1000, 32, 96, inputs=64),
    Shape(256, 16, 384, inputs=256),
    Shape(32, 80, 640, inputs=256),
    Shape(256, 50, 192, inputs=128, bidirectional=True),
    Shape(64, 35, 650, inputs=650, layers=2),
]
"""A neighbour for each of `SHAPES`."""
MODES = ("tf32-rn", "fp16", "ieee", "fp16x3")

Times = dict[str, tuple[float, ...]]
"""Milliseconds by contender: forward, and forward with backward."""


def label(shape: Shape) -> str:
    extras = [f"{shape.layers} layers"] * (shape.layers > 1) + ["both directions"] * shape.bidirectional
    return ", ".join([*map(str, (shape.batch, shape.steps, shape.inputs, shape.hidden)), *extras])


def ours(cell: str, shape: Shape, mode: str, invariant: bool = False) -> Calls:
    return contenders.ours(cell, shape, mode, with_resets=False, invariant=invariant)


def measure(shape: Shape, cell: str) -> Times:
    def graphed(calls: Calls) -> tuple[float, ...]:
        return tuple(contenders.in_graph(call, 16 if shape.steps == 1 else 1) for call in calls)

    torch.cuda.empty_cache()  # Earlier graphs hold their memory until then.
    with contenders.cudnn(cell, shape, tf32=True) as theirs:
        mine = ours(cell, shape, "tf32-rn")
        rivals = zip(theirs, mine, ours(cell, shape, "tf32-rn", True), strict=True)
        eager = zip(*map(contenders.synchronised, rivals), strict=True)
        times = dict(zip(("cuDNN tf32", "tf32-rn", "tf32-rn, invariant"), eager, strict=True))
        with contenders.on_one_core():
            eager = zip(*map(contenders.synchronised, zip(theirs, mine, strict=True)), strict=True)
            times |= zip(("cuDNN tf32, one core", "tf32-rn, one core"), eager, strict=True)
        times["cuDNN tf32, graph"] = graphed(theirs)
        times["bytes"] = (contenders.peak_bytes(mine.train), contenders.peak_bytes(theirs.train))
    with contenders.cudnn(cell, shape, tf32=True, dtype=torch.float16) as theirs:
        times["cuDNN half, graph"] = graphed(theirs)
    for mode in MODES:
        times[f"{mode}, graph"] = graphed(ours(cell, shape, mode))
        times[f"{mode}, invariant, graph"] = graphed(ours(cell, shape, mode, True))
    return times


def _ratio(times: Times, above: str, below: str) -> str:
    return " / ".join(f"{a / b:.2f}" for a, b in zip(times[above], times[below], strict=True))


def speed_ups(times: Times) -> dict[str, str]:
    return {
        "`tf32-rn`, eager": _ratio(times, "cuDNN tf32", "tf32-rn"),
        "The same, on one core": _ratio(times, "cuDNN tf32, one core", "tf32-rn, one core"),
        "`tf32-rn`, in graphs": _ratio(times, "cuDNN tf32, graph", "tf32-rn, graph"),
        "`fp16` against half, in graphs": _ratio(times, "cuDNN half, graph", "fp16, graph"),
        "Training memory, of cuDNN's": f"{times['bytes'][0] / times['bytes'][1]:.2f}",
    }


def microseconds(times: Times) -> dict[str, str]:
    names = (
        "tf32-rn",
        "cuDNN tf32",
        "tf32-rn, graph",
        "cuDNN tf32, graph",
        "fp16, graph",
        "cuDNN half, graph",
    )
    return {name: " / ".join(f"{1e3 * value:.0f}" for value in times[name]) for name in names}


def cost_of_invariance(times: Times) -> dict[str, str]:
    graphs = {f"`{m}`, in a graph": _ratio(times, f"{m}, invariant, graph", f"{m}, graph") for m in MODES}
    return {"`tf32-rn`, eager": _ratio(times, "tf32-rn, invariant", "tf32-rn"), **graphs}
