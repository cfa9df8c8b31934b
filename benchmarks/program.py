"""Checks `rnncheck run` on the scripts in programs/: its figure against one computed by hand, and its cost.

    python -m benchmarks.program [--device cuda] ["SCRIPT ARGS"...]

The check runs the script's first collection again, with plain hooks. It steps a 16-bit copy of the actor's
RNN over the same inputs, and puts both outputs through the framework's own head. If the script trains under
autocast, the RNN runs under that instead, and the figure is the one that leads the verdict. A 16-bit
RNN rounds a little otherwise in single steps than in one call, so the two may lie some per cent apart.
"""

import argparse
import contextlib
import copy
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
from torch.distributions import Categorical, Normal
from torch.nn.modules.module import register_module_forward_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

PROGRAMS = Path(__file__).with_name("programs")
DEFAULT = ["with_sb3", "with_torchrl", "with_rsl_rl", "single_file", "single_file --cell gru --autocast"]
CLOCK = time.perf_counter if torch.cuda.is_available() else time.process_time
SHRINK = 1 - 2**-8
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def sb3_head(names, y):
    policy = names["model"].policy.double()
    return Categorical(logits=policy.action_net(policy.mlp_extractor.forward_actor(y)))


def rsl_rl_head(names, y):
    actor = names["runner"].alg.actor.double()
    return Normal(actor.mlp(y), actor.distribution.std_param)


HEADS = {
    "with_sb3": sb3_head,
    "with_rsl_rl": rsl_rl_head,
    "with_torchrl": lambda names, y: Categorical(logits=names["head"].double()(y)),
    "single_file": lambda names, y: Categorical(logits=names["agent"].actor.double()(y)),
}


class Collected(BaseException):
    pass


def run_script(arguments):
    """Runs a script in this process, and returns its variables."""
    names, argv = {"__name__": "__main__"}, sys.argv
    sys.argv = arguments
    try:
        with contextlib.suppress(Collected), contextlib.redirect_stdout(None):
            exec(compile(Path(arguments[0]).read_text(), arguments[0], "exec"), names)
    finally:
        sys.argv = argv
    return names


def first_collection(arguments):
    """The script's variables, the RNN that it calls first, and that one's inputs, states and outputs."""
    calls = []

    def note(module, given, output):
        is_collecting = isinstance(module, torch.nn.RNNBase) and not torch.is_grad_enabled()
        if is_collecting and (not calls or module is calls[0][0]):
            state = given[1] if isinstance(given[1], tuple | list) else [given[1]]
            calls.append((module, given[0].clone(), copy.deepcopy(state), output[0].clone()))

    def stop(*_):
        raise Collected

    with register_module_forward_hook(note), register_optimizer_step_pre_hook(stop):
        names = run_script(arguments)
    return names, calls[0][0], [call[1:] for call in calls]


@torch.no_grad()
def _spread(script, names, rnn, calls, mode):
    other, state, outputs = copy.deepcopy(rnn), None, []
    dtype = DTYPES.get(mode, torch.float32)
    other.to(dtype).flatten_parameters()
    for x, given, _ in calls:
        if state is not None:  # The program has reset the rows in which it gives zeros.
            kept = given[0].any(-1, keepdim=True)
            state = [part * kept for part in (state if isinstance(state, tuple) else [state])]
            state = state if state[1:] else state[0]
        with torch.autocast(x.device.type, torch.bfloat16, enabled=mode == "autocast"):
            y, state = other(x.to(dtype), state)
        outputs.append(SHRINK * y if mode == "shrunk" else y)
    collected = [y for *_, y in calls]
    old, new = (HEADS[script](names, torch.cat(ys).flatten(0, 1).double()) for ys in (collected, outputs))
    if isinstance(old, Normal):
        return ((new.loc - old.loc) / old.scale).square().sum(-1).expm1().mean().sqrt().item()
    return (old.probs * (new.probs / old.probs - 1).square()).sum(-1).mean().sqrt().item()


def shrunk(rnn, x, state, resets, mode):
    """A backend whose outputs are too small by a known factor, so that the figure by hand is exact."""
    outputs = []
    for now, reset in zip(x.split(1, 1), resets.T, strict=True):
        kept = ~reset[:, None]
        y, state = rnn(now, state * kept if torch.is_tensor(state) else [part * kept for part in state])
        outputs.append(y)
    return SHRINK * torch.cat(outputs, 1), state


def by_hand(arguments, mode):
    """The spread of PPO's ratio if the actor's RNN trained in `mode`: bf16, fp16, autocast or shrunk."""
    return _spread(Path(arguments[0]).stem, *first_collection(arguments), mode)


def slowdown(arguments, repeats):
    """The time of one round of collection and training under `run --keep-running`, over its time alone.

    Both run in this process, from the script's first line, so neither counts the imports.
    """
    from rnncheck.program.startup import sitecustomize
    from rnncheck.program.watch import Watcher

    rnns = sys.modules.get(sitecustomize.TORCHRL)

    def seconds(is_recorded):
        with contextlib.ExitStack() as stack:
            if is_recorded:
                folder = stack.enter_context(tempfile.TemporaryDirectory())
                watcher = Watcher(folder, 0, True, os.getpid(), os.getpid())
                stack.enter_context(mock.patch.object(sitecustomize, "watcher", lambda: watcher))
                stack.enter_context(sitecustomize.watch_torch(torch))
                if rnns:
                    sitecustomize.watch_torchrl(rnns)
            began = CLOCK()
            run_script([*arguments, "--rounds", "1"])
            assert not is_recorded or watcher.is_done
            return CLOCK() - began

    return statistics.median(seconds(True) / seconds(False) for _ in range(repeats))


def start_audit(arguments, folder, on_gpu):
    rows = "--backends cudnn --modes fp16" if on_gpu else "--backends torch-cpu --modes bf16"
    options = [*rows.split(), "--no-timing", "--no-grad", "--json", f"{folder}/report.json"]
    with open(f"{folder}/output", "w") as output:
        command = [sys.executable, "-m", "rnncheck", "run", *options, "--", *arguments]
        return subprocess.Popen(command, stdout=output, stderr=output)


def check(arguments, folder, exit_code, expected):
    """Prints the audit's answer beside the figure by hand, and returns whether they agree."""
    if exit_code:
        print(Path(folder, "output").read_text()[-2000:])
        return False
    report = json.loads(Path(folder, "report.json").read_text())
    actor = next(workload for workload in report["workloads"] if workload["head"])
    row = next(
        r
        for r in report["rows"]
        if r["workload"] == actor["name"] and r["own"] == ("--autocast" in arguments)
    )
    for conclusion in report["verdict"][:3]:
        print("   ", conclusion["text"])
    found = row["ratio_spread"]
    print(f"    {row['backend']} {row['mode']} {row['execution']}: {found:.3e}, by hand {expected:.3e}")
    return abs(found / expected - 1) < 0.15 and actor["replay"] != "different"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scripts", nargs="*", default=DEFAULT)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    on_gpu, agree = args.device != "cpu", True
    commands = [
        [str(PROGRAMS / f"{name}.py"), *words, "--device", args.device]
        for name, *words in map(str.split, args.scripts)
    ]
    with contextlib.ExitStack() as stack:
        folders = [stack.enter_context(tempfile.TemporaryDirectory()) for _ in commands]
        audits = (start_audit(*each, on_gpu) for each in zip(commands, folders, strict=True))
        audits = iter(list(audits)) if on_gpu else audits  # A GPU's host has the cores for all at once.
        for script, arguments, folder, audit in zip(args.scripts, commands, folders, audits, strict=True):
            mode = "autocast" if "--autocast" in arguments else "fp16" if on_gpu else "bf16"
            print(script, flush=True)
            expected = by_hand(arguments, mode)
            agree &= check(arguments, folder, audit.wait(), expected)
    print("The figures agree." if agree else "SOME FIGURES DISAGREE.")
    for script, arguments in zip(args.scripts, commands, strict=True):
        print(
            f"{script}: the recorded round takes {slowdown(arguments, args.repeats):.2f} times as long",
            flush=True,
        )
    sys.exit(not agree)


if __name__ == "__main__":
    main()
