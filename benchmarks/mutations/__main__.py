"""Plant faults that the gate must catch, and run unusual backends that it must let pass.

    python -m benchmarks.mutations

It needs no GPU, and exits with 1 after any miss or false alarm.
"""

import argparse
import multiprocessing
import sys
from collections import Counter
from itertools import product
from typing import Any

import torch

from benchmarks.mutations.faults import FAULTS
from benchmarks.mutations.trials import MODES, Outcome, miss, outcome
from benchmarks.mutations.unusual import UNUSUAL


def _tell(problem: str | None, *about: object) -> None:
    if problem:
        print(*about, problem, sep=" | ", file=sys.stderr, flush=True)


def _miss(name: str, mode: str, seed: int) -> str | None:
    _tell(problem := miss(name, mode, seed), "miss", name, mode, seed)
    return problem


def _outcome(name: str, seed: int) -> Outcome:
    found = outcome(name, seed)
    _tell(found.false_alarm, "false alarm", name, seed)
    return found


def _faults(pool: Any, names: list[str], seeds: range) -> int:
    jobs = list(product(names, MODES, seeds))
    missed = Counter(
        (FAULTS[name].kind, mode)
        for (name, mode, _), problem in zip(jobs, pool.starmap(_miss, jobs, 1), strict=True)
        if problem
    )
    print(f"| Faults in | Faults | {' | '.join(f'Caught in {mode}' for mode in MODES)} |\n{'|---' * 5}|")
    for kind, count in Counter(FAULTS[name].kind for name in names).items():
        runs = count * len(seeds)
        print(
            f"| {kind} | {count} |",
            *(f"{runs - missed[kind, mode]} of {runs} |" for mode in MODES),
            flush=True,
        )
    return missed.total()


def _unusual(pool: Any, names: list[str], seeds: range) -> int:
    print("\n| A right backend with | Runs | False alarms | Inconclusive |\n|---|---|---|---|")
    total = 0
    for name in names:
        outcomes = pool.starmap(_outcome, product([name], seeds), 1)
        total += (alarms := sum(bool(each.false_alarm) for each in outcomes))
        inconclusive = sum(each.inconclusive for each in outcomes)
        print(f"| {name} | {len(seeds)} | {alarms} | {inconclusive} |", flush=True)
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=10, help="for each fault in each mode")
    parser.add_argument("--runs", type=int, default=100, help="for each unusual backend")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--only", default="", help="a part of the names to run")
    parser.add_argument("--jobs", type=int, help="processes; by default one for each core")
    options = parser.parse_args()
    faults, unusual = ([name for name in names if options.only in name] for names in (FAULTS, UNUSUAL))
    seeds, runs = (range(options.first_seed, options.first_seed + n) for n in (options.seeds, options.runs))
    with multiprocessing.Pool(options.jobs, torch.set_num_threads, (1,)) as pool:
        problems = _faults(pool, faults, seeds) + _unusual(pool, unusual, runs)
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
