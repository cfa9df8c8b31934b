"""fla's real kernels on a GPU: the time of a cold audit, and the kernels through `as_backend`.

    python -m benchmarks.fla_kernels FOLDER [SECONDS [RUN...]]

The cold audit has the machine to itself until it ends, or for 110 s. The other runs then go side by side,
untuned as in linear_fla.py. Each leaves a report in FOLDER, and a log of where it was every few seconds.
"""

import os
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from importlib import import_module
from pathlib import Path

ALONE, TERMINATED_AFTER = 110, 75
SHORT = "--steps 1024 --draws 1 --no-timing"
OURS = "--backends benchmarks.fla_kernels:{} --max-excess 5 " + SHORT
BOUNDED = f"--cells gated-delta --modes bf16 --min-log-decay -1e4 {OURS.format('gated_delta')}"
COLD = "--cells gated-delta"
TERMINATED = f"--cells gated-delta --hidden 32 --modes bf16 --backends fla-chunk --workers 1 {SHORT}"
UNTUNED = {
    **{
        f"{cell}-{mode}": f"--cells {cell} --modes {mode} {OURS.format(cell.replace('-', '_'))}"
        for cell in ("gated-delta", "rwkv7")
        for mode in ("bf16", "ieee")
    },
    "bounded": f"{BOUNDED} --key-heads 2",
    "sweep": f"{BOUNDED} --sweep",
    "tf32x3": BOUNDED.replace("bf16", "ieee"),
    "rwkv7-sweep": f"--cells rwkv7 --modes bf16 --sweep {OURS.format('rwkv7')}",
    "references": f"--cells gated-delta {OURS.format('reference')}",
    **{
        f"default-{cell}": f"--cells {cell} {SHORT}"
        for cell in ("gated-delta", "mamba2", "gla", "kda", "rwkv7")
    },
}
KERNELS = {
    "gated_delta": ("gated_delta_rule", "chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"),
    "rwkv7": ("rwkv7", "chunk_rwkv7", "fused_recurrent_rwkv7"),
    "reference": (
        "gated_delta_rule.naive",
        "naive_chunk_gated_delta_rule",
        "naive_recurrent_gated_delta_rule",
    ),
}


def __getattr__(name):
    """The backends that the runs name."""
    if name not in KERNELS:
        raise AttributeError(name)
    import rnncheck

    module, prefill, decode = KERNELS[name]
    module = import_module(f"fla.ops.{module}")
    globals()[name] = rnncheck.as_backend(getattr(module, prefill), decode=getattr(module, decode))
    return globals()[name]


def log_the_stack():
    began = time.time()
    while True:
        time.sleep(2)
        frames = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident])
        places = ("/rnncheck/audit/", "/rnncheck/backends/", "autotuner", "/compiler.py")
        names = [frame.name for frame in frames if any(place in frame.filename for place in places)]
        print(f"@{time.time() - began:.0f}", *names[2:], file=sys.stderr, flush=True)


def skip_the_tuning():
    from triton.runtime.autotuner import Autotuner

    from benchmarks.linear_fla import pretended_times

    os.environ["FLA_CACHE_RESULTS"], Autotuner._bench = "0", pretended_times


def compare(tuned, *options):
    """The command, in this process."""
    from rnncheck.cli import main

    threading.Thread(target=log_the_stack, daemon=True).start()
    if tuned == "untuned":
        skip_the_tuning()
        options += ("--workers", "1")
    sys.argv[1:] = ["compare", "--details", *options]
    main()


def show_the_overflow():
    """Whether the chunked gated delta rule stays finite when one step in three has a huge log decay."""
    import torch
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

    q = k = v = torch.full((1, 64, 4, 64), 0.125, device="cuda", dtype=torch.bfloat16)
    for size in (1e4, 1e5, 1e6, 1e7, 1e8):
        g, beta = torch.zeros(1, 64, 4, device="cuda"), torch.ones(1, 64, 4, device="cuda")
        g[:, ::3] = -size * torch.linspace(1, 4, 22, device="cuda")[:, None]
        kernels = (chunk_gated_delta_rule, fused_recurrent_gated_delta_rule)
        print(size, [kernel(q, k, v, g=g, beta=beta)[0].abs().max().item() for kernel in kernels], flush=True)


def show_the_odd_size():
    """The error of the gradient of k at K=33, V=17, against fla's own reference, by tuning candidate."""
    skip_the_tuning()
    import torch
    from fla.ops.gated_delta_rule import chunk_bwd_wy, chunk_gated_delta_rule, naive

    def error(steps, state):
        torch.manual_seed(0)
        q, k = torch.nn.functional.normalize(
            torch.randn(2, 1, steps, 4, 33, device="cuda"), dim=-1
        ).bfloat16()
        v, direction = torch.randn(2, 1, steps, 4, 17, device="cuda").bfloat16()
        g, beta = torch.rand(2, 1, steps, 4, device="cuda")
        k, others = k.clone().requires_grad_(), {"g": -g / 10, "beta": beta, "initial_state": state}
        found, expected = (
            torch.autograd.grad(kernel(q, k, v, **others)[0].float(), k, direction.float())[0].float()
            for kernel in (chunk_gated_delta_rule, naive.naive_recurrent_gated_delta_rule)
        )
        return float((found - expected).norm() / expected.norm())

    tuner = chunk_bwd_wy.chunk_gated_delta_rule_bwd_kernel_wy_dqkg.fn
    for config in chunk_bwd_wy.prune_wy_bwd_configs(tuner.configs, {"K": 33, "V": 17}):
        tuner.configs = [config]
        print(error(17, torch.randn(1, 4, 33, 17, device="cuda")), error(64, None), config, flush=True)


FAULTS = {"overflow": show_the_overflow, "odd-size": show_the_odd_size}


class Run:
    """A process, which is sent SIGTERM at its deadline and is killed 10 s later."""

    def __init__(self, folder, name, arguments, cache, deadline):
        self.name, self.deadline, self.began = name, deadline, time.time()
        with (folder / f"{name}.log").open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-m", __spec__.name, *arguments, "--json", folder / f"{name}.json"],
                stdout=log,
                stderr=log,
                env=os.environ
                | {"TRITON_CACHE_DIR": cache}
                | ({"TRITON_F32_DEFAULT": "tf32x3"} if name == "tf32x3" else {}),
            )
        self.watcher = threading.Thread(target=self.watch)
        self.watcher.start()

    def watch(self):
        stopped = ""
        try:
            self.process.wait(self.deadline - time.time())
        except subprocess.TimeoutExpired:
            self.process.terminate()
            killer = threading.Timer(10, self.process.kill)
            killer.start()
            self.process.wait()
            killer.cancel()
            stopped = f", {time.time() - self.deadline:.1f} s after SIGTERM"
        seconds = time.time() - self.began
        print(f"{self.name}: exit {self.process.returncode} after {seconds:.0f} s{stopped}", flush=True)


def run_all(folder, seconds=280, *names):
    folder, deadline, runs = Path(folder), time.time() + float(seconds), []
    folder.mkdir(parents=True, exist_ok=True)
    commands = {"cold": ["tuned", *COLD.split()], "terminated": ["tuned", *TERMINATED.split()]}
    commands |= {name: ["untuned", *line.split()] for name, line in UNTUNED.items()}
    commands |= {name: [name] for name in FAULTS}
    with tempfile.TemporaryDirectory() as cache:
        for name in names or commands:
            end = min(time.time() + TERMINATED_AFTER, deadline) if name == "terminated" else deadline
            runs.append(Run(folder, name, commands[name], cache, end))
            runs[-1].watcher.join(ALONE if name == "cold" else 0)
        for run in runs:
            run.watcher.join()


if __name__ == "__main__":
    if sys.argv[1] in ("tuned", "untuned"):
        compare(*sys.argv[1:])
    elif sys.argv[1] in FAULTS:
        FAULTS[sys.argv[1]]()
    else:
        run_all(*sys.argv[1:])
