"""Plant faults that the gate must catch, and run right backends that it must let pass.

    python -m benchmarks.mutations --seeds 0 1000

Each seed is one trial in each suite. It needs no GPU, and exits with 1 after any miss or false alarm.
"""

import argparse
import json
import multiprocessing
import os
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch

from benchmarks.mutations.trials import SUITES, Outcome, run_trial
from rnncheck.metrics import DEFAULT_MAX_EXCESS

Job = tuple[str, int, str]
"""A suite, a seed and the name of a backend."""

_PERCENTILES = (0, 1, 10, 50, 90, 99, 100)


def _jobs(suites: list[str], seeds: range, only: list[str]) -> list[Job]:
    names = {
        suite: [name for name in SUITES[suite] if any(part in name for part in only)] for suite in suites
    }
    return [(suite, seed, each[seed % len(each)]) for seed in seeds for suite, each in names.items() if each]


def _run_job(job: Job) -> Outcome:
    return run_trial(*job)


def _outcomes(jobs: list[Job], processes: int | None, seconds: float | None) -> Iterator[Outcome]:
    """The outcomes as they come, until the time is up."""
    began = time.monotonic()
    with multiprocessing.Pool(processes, torch.set_num_threads, (1,)) as pool:
        results = pool.imap_unordered(_run_job, jobs)
        with suppress(multiprocessing.TimeoutError):
            for _ in jobs:
                yield results.next(seconds and max(began + seconds - time.monotonic(), 0))


def _print_table(header: list[str], rows: list[list[object]]) -> None:
    print()
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")


def _print_counts(outcomes: list[Outcome]) -> None:
    groups = defaultdict(list)
    for each in outcomes:
        kind = SUITES[each.suite][each.name].kind
        groups[each.suite, "all"].append(each)
        if each.suite in ("planted", "right"):
            groups[each.suite, kind].append(each)

    def counts(group: list[Outcome]) -> list[int]:
        problems = sum(bool(each.problem) for each in group)
        inconclusive = sum(each.status == "inconclusive" for each in group)
        wrong = sum(each.by_a_check or each.gross for each in group)
        return [len({each.name for each in group}), len(group), problems, inconclusive, wrong]

    header = ["Suite", "Kind", "Backends", "Trials", "Misses or false alarms", "Inconclusive", "Called wrong"]
    _print_table(header, [[*key, *counts(group)] for key, group in sorted(groups.items())])


def _print_excess(outcomes: list[Outcome]) -> None:
    planted = [each for each in outcomes if each.suite == "planted"]
    groups = {
        "right": [each for each in outcomes if each.suite == "right"],
        "planted": planted,
        "planted, and not called wrong": [each for each in planted if not (each.by_a_check or each.gross)],
    }
    rows: list[list[object]] = []
    for title, group in groups.items():
        if sizes := [each.excess for each in group if each.excess is not None]:
            percentiles = np.percentile(sizes, _PERCENTILES, method="nearest")
            rows.append([title, len(sizes), *(f"{size:.3g}" for size in percentiles)])
    header = [f"`excess`, whose limit is {DEFAULT_MAX_EXCESS:g}", "Trials", *(f"{p}%" for p in _PERCENTILES)]
    _print_table(header, rows)


def _report_problem(outcome: Outcome) -> None:
    word = "false alarm" if outcome.suite in ("right", "unusual") else "miss"
    workload = " ".join(f"{name}={value}" for name, value in outcome.options.items())
    print(word, outcome.name, workload, outcome.problem, f"excess {outcome.excess}", sep=" | ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 1000), metavar=("START", "STOP"))
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=["planted", "right"])
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the names of the backends to run")
    parser.add_argument("--processes", type=int, help="by default one for each core")
    parser.add_argument("--seconds", type=float, help="stop after so long, and sum up what has run")
    parser.add_argument("--out", type=Path, default=os.devnull, help="a file for each trial's line of JSON")
    options = parser.parse_args()

    jobs, outcomes = _jobs(options.suites, range(*options.seeds), options.only), []
    with options.out.open("w") as lines:
        for outcome in _outcomes(jobs, options.processes, options.seconds):
            outcomes.append(outcome)
            print(json.dumps(asdict(outcome)), file=lines, flush=True)
            if outcome.problem:
                _report_problem(outcome)
    _print_counts(outcomes)
    _print_excess(outcomes)
    seconds = sum(each.seconds for each in outcomes)
    print(
        f"\n{len(outcomes)} of {len(jobs)} trials took {seconds:.0f} s of CPU with torch {torch.__version__}."
    )
    sys.exit(not outcomes or any(each.problem for each in outcomes))


if __name__ == "__main__":
    main()
