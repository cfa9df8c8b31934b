"""python -m benchmarks.reward: train the agents, analyse them, and print the study's tables."""

import argparse
import json
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks.reward.analysis import summarise
from benchmarks.reward.plot import plot
from benchmarks.reward.run import run_all
from benchmarks.reward.tables import tables
from benchmarks.reward.tasks import TASKS, Task


def toy(task: Task) -> Task:
    """Enough to exercise the code, and far too little to learn."""
    return replace(task, iterations=2, rows=2, seeds=2, rounds=1, episode=4, window=4, scored_from=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/reward"), help="a run here is continued")
    parser.add_argument("--seconds", type=float, default=600, help="start no round that would end later")
    parser.add_argument("--toy", action="store_true", help="a tiny run, which a CPU finishes in seconds")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--analyse", action="store_true", help="analyse the run that is already in --out")
    source.add_argument("--summary", type=Path, help="only draw the plot and tables of this summary")
    options = parser.parse_args()

    options.out.mkdir(parents=True, exist_ok=True)
    summary_file = options.summary or options.out / "summary.json"
    if not options.summary and not options.analyse:
        tasks = [toy(task) if options.toy else task for task in TASKS.values()]
        if not run_all(tasks, options.out, options.seconds):
            sys.exit(f"A task failed. The rounds that ended are in {options.out}.")
    if not options.summary:
        summary_file.write_text(json.dumps(summarise(options.out), indent=1) + "\n")
    summary = json.loads(summary_file.read_text())
    plot(summary, options.out / "reward.png")
    print(tables(summary))


if __name__ == "__main__":
    main()
