"""Training in rounds of fresh seeds. Each task has a process, and they take turns on the device."""

import multiprocessing
import time
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.reward import kernels
from benchmarks.reward.arms import ARMS
from benchmarks.reward.layer import unroll
from benchmarks.reward.mismatch import Subjects, bias_spread, kl_spread, ratio_spread
from benchmarks.reward.ppo import Cohort
from benchmarks.reward.tasks import Task
from rnncheck.formats.modes import BF16

KERNEL_AGENTS = 8


def run_all(tasks: list[Task], folder: Path, seconds: float) -> bool:
    """Whether every task ended well. One that fails does not stop the others."""
    spawning = multiprocessing.get_context("spawn")
    turn, deadline = spawning.Lock(), time.time() + seconds
    workers = [spawning.Process(target=run_task, args=(task, folder, deadline, turn)) for task in tasks]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    return all(worker.exitcode == 0 for worker in workers)


def run_task(task: Task, folder: Path, deadline: float, turn: AbstractContextManager[Any]) -> None:
    """Goes on from the rounds in `folder`, saves each new one, and starts none that would end too late."""
    on_gpu = torch.cuda.is_available()
    torch.set_num_threads(1)
    cohort = Cohort(task, ARMS, torch.device("cuda" if on_gpu else "cpu"))
    path = folder / f"{task.name}.pt"
    raw = _so_far(cohort, path)
    took = 0.0
    for number in range(len(raw["rounds"]), task.rounds):
        with turn:
            began = time.time()
            if began + took > deadline:
                break
            rewards = cohort.train(seed=number)
            took = time.time() - began
        subjects = Subjects.of(cohort.agents, cohort.collect()[0][0])
        raw["rounds"].append(_rewards(rewards) | _mismatches(cohort, subjects))
        raw["devices"].append(torch.cuda.get_device_name() if on_gpu else "CPU")
        _save(raw, path)
        left = deadline - time.time()
        print(f"{task.name}: round {number + 1} took {took:.1f} s, {left:.0f} s left", flush=True)
        if on_gpu and "kernels" not in raw:
            raw["kernels"] = kernels.compare(task, subjects.pick(torch.arange(KERNEL_AGENTS)))
            _save(raw, path)


def _so_far(cohort: Cohort, path: Path) -> dict[str, Any]:
    task = cohort.task
    design = {
        "torch": str(torch.__version__),
        "steps": task.iterations * task.window * task.rows,
        "arms": [arm.name for arm in cohort.arm_of],
    }
    if not path.exists():
        return design | {"rounds": [], "devices": []}
    raw: dict[str, Any] = torch.load(path)
    if any(raw[key] != value for key, value in design.items()):
        raise ValueError(f"{path} is from a run of another size, or under another torch")
    return raw


def _rewards(rewards: Tensor) -> dict[str, Tensor]:
    last_fifth = rewards[-max(1, len(rewards) // 5) :]
    return {"first": rewards[0].clone(), "late": last_fifth.mean(0), "whole": rewards.mean(0)}


def _mismatches(cohort: Cohort, own: Subjects) -> dict[str, Tensor]:
    """Each arm's arithmetic on the fp32 agent of the same seed, and on the agent that it trained."""
    task = cohort.task
    train, collect = (partial(unroll, task.cell, grids) for grids in (cohort.training, cohort.collecting))
    coarsest = [min(arm.recurrent.format.bits, BF16.bits) for arm in cohort.arm_of]
    bits = torch.tensor(coarsest, device=cohort.device).view(-1, 1, 1)
    twins = own.pick(cohort.seed_of)  # The fp32 arm comes first.
    found = {}
    for prefix, subjects in (("", twins), ("own_", own)):
        found[f"{prefix}ratio_spread"] = ratio_spread(task, subjects, train, collect)
        found[f"{prefix}kl_spread"] = kl_spread(task, subjects, train, collect)
        found[f"{prefix}bias_spread"] = bias_spread(task, subjects, train, collect, bits)
    return found


def _save(raw: dict[str, Any], path: Path) -> None:
    unfinished = path.with_suffix(".part")
    torch.save(raw, unfinished)
    unfinished.replace(path)
