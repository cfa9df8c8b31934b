"""How long the command takes, beside another version of it on the same machine.

mkdir /tmp/old && git archive bd7c41f rnncheck | tar -x -C /tmp/old
python benchmarks/cost.py /tmp/old cold warm sweep      # with a GPU
python benchmarks/cost.py /tmp/old warm --repeats 15    # without one

Each time is that of a whole process, from its start to its exit. The two versions take turns.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

ROOT = Path(__file__).parents[1].resolve()
DEFAULT_AUDIT = ["--modes", "ieee,tf32,tf32x3"]
AUDITS = {
    "cold": DEFAULT_AUDIT,
    "warm": DEFAULT_AUDIT,
    "sweep": ["--config", str(ROOT / "configs/rl-sweep.toml")],
}
"""All but `warm` begin with empty caches."""
READ_THE_LIBRARIES = """
import torch._dynamo
if torch.cuda.is_available():
    torch.nn.GRU(8, 8).cuda()(torch.ones(2, 8).cuda())
"""
"""Or the first version to run would pay for reading torch, cuBLAS and cuDNN from the disk."""


def seconds(source: Path, arguments: list[str], caches: Path, stem: Path) -> float:
    """Runs the version in `source`, which saves its output and its report at `stem`."""
    variables = {
        name: str(caches / name)
        for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")
    }
    command = [sys.executable, "-m", "rnncheck", "compare", *arguments, "--json", f"{stem}.json"]
    with open(f"{stem}.txt", "w") as output:
        began = time.perf_counter()
        done = subprocess.run(command, cwd=source, env=os.environ | variables, stdout=output)
        if done.returncode != 1:  # 1 is the verdict of a gate.
            done.check_returncode()
        return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("old", type=Path, help="a folder that holds the other version's package")
    parser.add_argument("audits", nargs="+", choices=AUDITS)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--keep", type=Path, help="a folder for the last reports")
    options = parser.parse_args()
    if not (options.old / "rnncheck").is_dir():
        parser.error(f"{options.old} holds no rnncheck folder")
    sources = {"old": options.old.resolve(), "new": ROOT}
    subprocess.run([sys.executable, "-c", READ_THE_LIBRARIES], check=True)

    with tempfile.TemporaryDirectory() as scratch:
        reports, filled = (options.keep or Path(scratch)).resolve(), dict[str, Path]()

        def run(audit: str, version: str) -> float:
            if audit == "warm" and version not in filled:
                run("cold", version)
            caches = filled[version] if audit == "warm" else Path(tempfile.mkdtemp(dir=scratch))
            if audit == "cold":
                filled[version] = caches
            return seconds(sources[version], AUDITS[audit], caches, reports / f"{audit}-{version}")

        for audit in options.audits:
            times: dict[str, list[float]] = {"new": [], "old": []}
            for _, version in product(range(options.repeats), times):
                times[version].append(run(audit, version))
                print(f"  {audit}, {version}: {times[version][-1]:.1f} s", flush=True)
            new, old = map(statistics.median, times.values())
            print(f"{audit}: new {new:.1f} s, old {old:.1f} s, ratio {new / old:.2f}", flush=True)


if __name__ == "__main__":
    main()
