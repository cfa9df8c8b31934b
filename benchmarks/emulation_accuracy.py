"""How well an audit with no GPU predicts the same audit on this GPU.

    python benchmarks/emulation_accuracy.py [--weights FILE --inputs FILE]

Prints the predicted rel_error over the measured one. The step loop's 16-bit rows really run on the CPU.
"""

import argparse
from typing import Any

import torch

import rnncheck

MODES = ["tf32", "tf32-rn", "fp16", "bf16"]
BACKENDS = ["triton", "loop", "cudnn"]
SIZES = {"steps": 256, "draws": 1}
WORKLOADS: dict[str, dict[str, Any]] = {
    "B=64 H=256": {**SIZES, "batch": 64, "hidden": 256},
    "B=16 H=64": {**SIZES, "batch": 16, "hidden": 64},
    "B=16 H=256, no resets": {**SIZES, "batch": 16, "hidden": 256, "reset_prob": 0},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--weights")
    parser.add_argument("--inputs")
    own = {name: path for name, path in vars(parser.parse_args()).items() if path}
    print(torch.cuda.get_device_name(), "\n")
    print(f"| Workload | Cell | Backend | {' | '.join(MODES)} |\n{'|---' * (3 + len(MODES))}|")
    for name, workload in (WORKLOADS | ({"own files": own} if own else {})).items():
        options = {**workload, "modes": MODES, "backends": BACKENDS, "no_grad": True, "no_timing": True}
        predicted, measured = (
            rnncheck.compare(**options, device=device).to_frame().set_index(["cell", "backend", "mode"])
            for device in ("cpu", "cuda")
        )
        for (cell, backend), ratios in (predicted.rel_error / measured.rel_error).groupby(
            level=[0, 1], sort=False
        ):
            print(
                f"| {name} | {cell.upper()} | {backend} | {' | '.join(f'{r:.2f}' for r in ratios)} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
