"""Run every launch plan at awkward sizes, alone and in a stack, as a target for NVIDIA's compute-sanitizer.

python benchmarks/sanitize.py     # compiles the kernels, which is slow under the sanitizer
compute-sanitizer --tool memcheck --error-exitcode 1 python benchmarks/sanitize.py
compute-sanitizer --tool racecheck --error-exitcode 1 python benchmarks/sanitize.py

Under Triton 3.8, give memcheck `--report-api-errors no`. Its loader tries a function attribute that older
drivers refuse, and then goes on without it.
"""

import os
import sys
from dataclasses import replace

# In torch's pool, an overrun would land in a neighbouring tensor and go unseen.
os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"

import torch

from rnncheck import nn
from rnncheck.kernels.layer import run_layer
from rnncheck.kernels.plans import Plan, forced_plan

LARGE_STEP = Plan("single", 128, 32, 64, 8, 3, 2, rounds_ahead=True, joins_input=True, pieces=2)
CASES = [
    ("lstm", "tf32-rn", 53, "row"),
    ("gru", "fp16x3", 100, "row"),
    ("lstm", "fp16x3", 75, "stationary"),
    ("gru", "tf32", 75, "stationary"),
    ("lstm", "ieee", 75, "streamed"),
    ("gru", "bf16", 75, "streamed"),
    ("lstm", "tf32-rn", 136, Plan("streamed", 64, 32, 32, 4, 4, 2)),
    ("gru", "ieee", 136, Plan("streamed", 32, 32, 16, 4, 3, 4)),
    ("gru", "fp16x3", 136, Plan("streamed", 64, 16, 64, 4, 3, 2)),
    ("lstm", "tf32-rn", 136, Plan("streamed", 32, 16, 64, 4, 6, rounds_ahead=True, splits=4)),
    ("gru", "fp16", 136, Plan("streamed", 128, 16, 64, 8, 6, rounds_ahead=True, splits=8)),
    ("gru", "tf32-rn", 136, Plan("streamed", 16, 16, 64, 4, 6, rounds_ahead=True, splits=4)),
    ("lstm", "tf32-rn", 136, Plan("streamed", 16, 16, 128, 4, 3, rounds_ahead=True)),
    ("lstm", "tf32-rn", 100, "resident"),
    ("lstm", "fp16", 100, "resident"),
    ("gru", "tf32-rn", 53, "resident"),
    ("lstm", "tf32-rn", 75, "single"),
    ("gru", "fp16x3", 75, "single"),
    ("gru", "tf32-rn", 75, Plan("single", 32, 32, 32, 4, 4)),
    ("lstm", "tf32-rn", 75, Plan("single", 64, 16, 32, 4, 4, rounds_ahead=True)),
    ("gru", "fp16", 75, LARGE_STEP),
    ("gru", "fp16", 100, Plan("resident", 8, 128, 128, 8, pinned=3, joins_input=True)),
    ("lstm", "tf32-rn", 53, Plan("resident", 4, 64, 64, 4, joins_input=True)),
    ("lstm", "fp16", 75, replace(LARGE_STEP, pieces=4, starts_early=True)),
    ("lstm", "fp16", 75, "stationary"),
    ("lstm", "fp16", 136, Plan("streamed", 32, 32, 64, 8, 3, rounds_ahead=True, held=1, weights_left=True)),
    (
        "gru",
        "fp16",
        131,
        Plan("streamed", 16, 16, 64, 4, rounds_ahead=True, splits=4, held=2, weights_left=True),
    ),
    ("lstm", "tf32-rn", 75, Plan("single", 16, 8, 64, 4, 4)),
    ("gru", "tf32-rn", 76, Plan("single", 64, 32, 32, 8, 6, rounds_ahead=True, weights_left=True)),
    ("lstm", "fp16", 75, Plan("single", 64, 16, 32, 4, 6, rounds_ahead=True, weights_left=True)),
    ("lstm", "fp16", 136, Plan("streamed", 64, 32, 32, 4, 4, 2, rounds_ahead=True)),
    # With no plan forced, our own kernels stand in for cuBLAS.
    ("gru", "tf32-rn", 53, None),
    # These hold their weights, or are too wide for that, and need padding.
    ("gru", "tf32-rn", 530, None),
    ("lstm", "fp16", 700, None),
    ("gru", "fp16", 1101, None),
    # With a larger batch and input, gradients are summed in parts, and weights are rounded ahead.
    ("gru", "tf32-rn", 20, None, 1201, 40),
    ("lstm", "fp16", 19, None, 401, 5),
    ("gru", "fp16", 68, None, 531, 68),
]
BATCH, STEPS, INPUTS = 11, 3, 5


def leaf(*shape: int) -> torch.Tensor:
    return (0.2 * torch.randn(shape)).cuda().requires_grad_()


def main() -> None:
    """Arguments are indices into CASES. With none, all run."""
    for index in map(int, sys.argv[1:] or range(len(CASES))):
        cell, mode, hidden, plan, *sizes = CASES[index]
        batch, inputs = sizes or (BATCH, INPUTS)
        kind = plan.kind if isinstance(plan, Plan) else plan
        steps = 1 if kind == "single" else STEPS
        parts = 2 if cell == "lstm" else 1
        width = (parts + 2) * hidden
        x = leaf(batch, steps, inputs)
        weights = [leaf(width, inputs), leaf(width, hidden), leaf(width), leaf(width)]
        state = tuple(leaf(batch, hidden) for _ in range(parts))
        stored = tuple(leaf(batch, steps, hidden) for _ in range(parts)) if steps > 1 else None
        resets = (torch.rand(batch, steps) < 0.3).cuda()
        with forced_plan(plan):
            with torch.no_grad():
                run_layer(cell, x, weights, state, resets, stored, mode=mode, projection=mode)
            y, _ = run_layer(cell, x, weights, state, resets, stored, mode=mode, projection=mode)
            y.sum().backward()
            stack = getattr(nn, cell.upper())(inputs, hidden, 2, True, True, 0.0, True, precision=mode).cuda()
            stack(x, resets=resets)[0].sum().backward()
        print(f"{cell} {mode} H={hidden} {plan}: |dx| = {x.grad.norm().item():.3f}", flush=True)


if __name__ == "__main__":
    main()
