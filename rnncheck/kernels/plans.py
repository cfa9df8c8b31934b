"""Which kernels run for a shape, on a device with given limits. Nothing is tuned at run time."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, Literal

import torch

from rnncheck.precision.modes import FP32, Arithmetic

Kind = Literal["row", "stationary", "streamed"]

_WIDEST_ROW = 128
# Shared memory beside the operands: reductions, changes of layout, and the driver's share.
_SCRATCH = 4096


@dataclass(frozen=True)
class Limits:
    processors: int
    shared_bytes: int
    """The most shared memory that one program may have."""
    tensor_memory: bool = False
    """Accumulators live in a memory of their own, which a cooperative launch does not account for."""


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

    def __post_init__(self) -> None:
        # Threads would poll duplicates of a message, and the vote on its arrival counts each word once.
        if self.kind == "stationary" and self.rows * min(self.units, self.chunk) < 32 * self.warps:
            raise ValueError("a stationary tile needs at least one element per thread")

    @property
    def registers(self) -> int:
        """The most that a thread may have, if `per_sm` programs are to share an SM's 65,536."""
        return min(255, 65536 // (32 * self.warps * self.per_sm) // 8 * 8)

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
    from triton import knobs

    if device.type != "cuda" or knobs.runtime.interpret:
        # Triton's interpreter runs one program at a time, so none may wait for another.
        return Limits(1, 1 << 16)
    card = torch.cuda.get_device_properties(device)
    shared_bytes = card.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Limits(card.multi_processor_count, shared_bytes, tensor_memory=card.major in (10, 11))


def _operand_bytes(arithmetic: Arithmetic) -> int:
    size = 4 if arithmetic.format.dtype == FP32.dtype else 2
    return size * (2 if arithmetic.products > 1 else 1)


def padded_hidden(hidden: int) -> int:
    """The size that the kernels see. Wide tiles need rows that start on 32-byte boundaries."""
    return hidden if hidden <= _WIDEST_ROW else ceil_div(hidden, 8) * 8


def _row(problem: Problem) -> Plan | None:
    width = max(16, _power_of_two(problem.hidden))
    return Plan("row", 1, width, 2, width // 16) if width <= _WIDEST_ROW else None


def _stationary(problem: Problem, limits: Limits) -> Plan | None:
    plan = Plan("stationary", 8, 16, 64, 4)
    columns = ceil_div(problem.hidden, plan.chunk) * plan.chunk
    held = (4 * plan.units + plan.rows) * columns * _operand_bytes(problem.arithmetic)
    fits = (
        held + _SCRATCH <= limits.shared_bytes and ceil_div(problem.hidden, plan.units) <= limits.processors
    )
    # Backward messages grow as H squared. Without tensor cores, the streamed plan is faster.
    return plan if fits and problem.hidden <= 512 and problem.arithmetic.format != FP32 else None


# Measured on an H100. By how many values of h an SM has to produce per step: the least such number, the
# most programs per SM (one computes while another waits), then (rows, units, chunk, stages) forward
# and backward.
_ONE_PRODUCT = (
    (3000, 2, (64, 32, 32, 4), (64, 32, 64, 4)),
    (700, 2, (64, 16, 32, 6), (32, 32, 64, 4)),
    (200, 1, (32, 16, 128, 3), (16, 32, 64, 4)),
    (0, 1, (16, 8, 128, 4), (8, 16, 128, 4)),
)
_THREE_PRODUCTS = (
    (3000, 2, (64, 32, 32, 4), (64, 32, 64, 4)),
    (700, 2, (64, 16, 64, 3), (64, 16, 64, 3)),
    (200, 1, (16, 32, 64, 4), (16, 32, 64, 4)),
    (0, 1, (16, 8, 128, 4), (8, 16, 128, 4)),
)
_NO_TENSOR_CORES = (
    (3000, 4, (32, 32, 16, 3), (32, 64, 32, 3)),
    (700, 2, (16, 32, 32, 3), (32, 32, 64, 3)),
    (200, 1, (16, 32, 32, 4), (32, 16, 64, 3)),
    (0, 1, (8, 16, 64, 4), (8, 16, 64, 4)),
)


def _streamed(problem: Problem, limits: Limits) -> Plan:
    arithmetic = problem.arithmetic
    tensor_cores = _THREE_PRODUCTS if arithmetic.products > 1 else _ONE_PRODUCT
    table: Sequence[Any] = _NO_TENSOR_CORES if arithmetic.format == FP32 else tensor_cores
    if limits.tensor_memory and arithmetic.products > 1:
        # The largest tile can take all of it. A second program on that SM would then never start.
        table = table[1:]
    share = problem.batch * problem.hidden / limits.processors
    _, most, *tiles = next(entry for entry in table if share >= entry[0])
    rows, units, chunk, stages = tiles[problem.backward]
    width = max(16, _power_of_two(problem.hidden))
    units, chunk = min(units, width), min(chunk, width * (4 if problem.backward else 1))
    columns = units * (1 if problem.backward else problem.gates)

    def needed() -> int:
        return stages * chunk * (4 * rows + columns * _operand_bytes(arithmetic)) + _SCRATCH

    while needed() > limits.shared_bytes:
        stages, chunk = (stages - 1, chunk) if stages > 3 or chunk == 16 else (stages, chunk // 2)
    return Plan("streamed", rows, units, chunk, 4, stages, min(most, limits.shared_bytes // needed()))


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
    row, stationary, streamed = _row(problem), _stationary(problem, limits), _streamed(problem, limits)
    if kind is not None:
        plan = {"row": row, "stationary": stationary, "streamed": streamed}[kind]
        if plan is None:
            raise ValueError(f"the {kind} plan cannot run {problem.arithmetic.label} at H={problem.hidden}")
        return plan
    launches = math.inf
    if stationary:
        teams = limits.processors // ceil_div(problem.hidden, stationary.units)
        launches = ceil_div(problem.batch, teams * stationary.rows)
    if row:
        widest = row.units == _WIDEST_ROW
        # An LSTM's weights overflow the registers there, which costs backward more than messages do.
        if stationary and widest and problem.gates == 4 and problem.backward and launches <= 2:
            return stationary
        if problem.batch <= (4 if widest else 8) * limits.processors:
            return row
    return stationary if stationary and launches <= 3 else streamed
