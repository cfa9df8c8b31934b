"""Which kernels run for a shape, on a device with given limits. Nothing is tuned at run time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Literal

import torch

from rnncheck.precision.modes import FP32, Arithmetic

Kind = Literal["row", "stationary", "streamed"]


@dataclass(frozen=True)
class Limits:
    processors: int
    shared_bytes: int
    """The most shared memory that one program may have."""


@dataclass(frozen=True)
class Plan:
    kind: Kind
    rows: int
    """Batch rows per program."""
    units: int
    """Hidden units per tile."""
    chunk: int
    """How much of the summed axis one product takes. In the row plan, how many threads share it."""
    warps: int
    stages: int = 1
    per_sm: int = 1

    def __str__(self) -> str:
        return "row per program" if self.kind == "row" else f"{self.kind} {self.rows}x{self.units}"


@dataclass(frozen=True)
class Problem:
    gates: int
    batch: int
    hidden: int
    arithmetic: Arithmetic
    backward: bool


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


@cache
def limits_of(device: torch.device) -> Limits:
    if device.type != "cuda":
        # Triton's interpreter runs one program at a time.
        return Limits(1, 1 << 16)
    card = torch.cuda.get_device_properties(device)
    return Limits(card.multi_processor_count, card.shared_memory_per_block_optin)


def _operand_bytes(arithmetic: Arithmetic) -> int:
    size = 4 if arithmetic.format.dtype == FP32.dtype else 2
    return size * (2 if arithmetic.products > 1 else 1)


def _row(problem: Problem, limits: Limits) -> Plan | None:
    width = max(16, _power_of_two(problem.hidden))
    if width > 128:
        return None
    lanes = 2 if width == 128 else 4
    return Plan("row", 1, width, lanes, width * lanes // 32)


def _stationary(problem: Problem, limits: Limits) -> Plan | None:
    plan = Plan("stationary", 8, 16, 64, 4)
    columns = ceil_div(problem.hidden, plan.chunk) * plan.chunk
    held = (4 * plan.units + plan.rows) * columns * _operand_bytes(problem.arithmetic)
    if problem.arithmetic.format == FP32 or problem.hidden > 512 or held + 8192 > limits.shared_bytes:
        return None
    return plan if ceil_div(problem.hidden, plan.units) <= limits.processors else None


def _streamed(problem: Problem, limits: Limits) -> Plan:
    share = problem.batch * problem.hidden / limits.processors
    if share > 512:
        return Plan("streamed", 64, 16, 32, 4, 3)
    return Plan("streamed", 16, 16, 32, 4, 3)


_forced: Kind | Plan | None = None


@contextmanager
def forced_plan(plan: Kind | Plan) -> Iterator[None]:
    """For tests: run one kind of plan, or one exact plan, in all threads. It is an error if it cannot run."""
    global _forced
    previous, _forced = _forced, plan
    try:
        yield
    finally:
        _forced = previous


def choose(problem: Problem, limits: Limits) -> Plan:
    return _forced if isinstance(_forced, Plan) else _choose(problem, limits, _forced)


@lru_cache(maxsize=256)
def _choose(problem: Problem, limits: Limits, kind: Kind | None) -> Plan:
    row, stationary, streamed = (
        _row(problem, limits),
        _stationary(problem, limits),
        _streamed(problem, limits),
    )
    if kind is not None:
        plan = {"row": row, "stationary": stationary, "streamed": streamed}[kind]
        if plan is None:
            raise ValueError(f"the {kind} plan cannot run {problem.arithmetic.label} at H={problem.hidden}")
        return plan
    if row and problem.batch <= 4 * limits.processors:
        return row
    if stationary:
        programs = ceil_div(problem.batch, stationary.rows) * ceil_div(problem.hidden, stationary.units)
        if programs <= 3 * limits.processors:
            return stationary
    return streamed
