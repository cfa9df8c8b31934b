"""Which kernels run for a shape, on a device with given limits. Nothing is tuned at run time."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import Any, Literal, NamedTuple

import torch

from rnncheck.formats.modes import FP32, TF32, Arithmetic

Kind = Literal["single", "row", "resident", "stationary", "streamed", "direct"]

_WIDEST_ROW = 128
# Shared memory beside the operands: reductions, changes of layout, and the driver's share.
_SCRATCH = 4096
FP32_CHUNK = 32
"""The terms in each partial sum of our own fp32 input product."""


class Limits(NamedTuple):
    processors: int
    shared_bytes: int
    """The most shared memory that one program may have."""
    tensor_memory: bool = False
    """Whether accumulators live in a memory of their own, which a cooperative launch does not account for."""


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
    rounds_ahead: bool = False
    """Whether operands are rounded once, into memory, so that tensor cores read them past the registers."""
    splits: int = 1
    """In the streamed plan's backward pass, how many programs share the sums of `splits` tiles."""
    pinned: int = 0
    """In the resident plan, how many gates' weights lie in registers. The rest lie in shared memory."""
    held: int = 0
    """In the streamed plan, how many chunks of its weights a program keeps in shared memory."""
    weights_left: bool = False
    """Whether the weights are the left operand, which Hopper wants 64 rows tall."""
    joins_input: bool = False
    """Whether the input product goes on in the recurrent product's sums, which changes their bits."""
    pieces: int = 1
    """In the single plan, the parts in which a tile is finished, to keep within the registers."""
    starts_early: bool = False
    """Whether programs take their places while the operands are rounded. Too few would crowd on some SMs."""
    transposes: bool = False
    """Whether the input product copies its weight into the other order first."""
    span: int = 0
    """For the weights' gradients, how many rows a program sums, where a second launch adds up such parts."""

    def __post_init__(self) -> None:
        # Threads would poll duplicates of a message, and the vote on its arrival counts each word once.
        if self.kind == "stationary" and self.rows * min(self.units, self.chunk) < 32 * self.warps:
            raise ValueError("a stationary tile needs at least one element per thread")

    @property
    def registers(self) -> int:
        """The most registers that a thread may have, if `per_sm` programs are to share an SM's 65,536."""
        return min(255, 65536 // (32 * self.warps * self.per_sm) // 8 * 8)

    @property
    def product_units(self) -> int:
        return self.units * self.splits

    def __str__(self) -> str:
        return "row per program" if self.kind == "row" else f"{self.kind} {self.rows}x{self.units}"


class Problem(NamedTuple):
    gates: int
    batch: int
    hidden: int
    arithmetic: Arithmetic
    backward: bool
    one_step: bool = False
    """Whether the call has one step, and no stored states."""
    invariant: bool = False
    """Whether a row's bits must not depend on `batch` or on `one_step`."""
    needs_product: bool = True
    """Whether to take the recurrent product. One step backward needs it only for the gradient of h."""
    mixed: bool = False
    """Whether the input product may have another format than the recurrent one."""
    directions: int = 1
    inputs: int = 0
    """The input's features."""

    @property
    def has_one_sum(self) -> bool:
        """Whether tensor cores carry one running sum through all terms. ieee and splits add partial sums."""
        return self.arithmetic.format != FP32 and self.arithmetic.products == 1


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def tile_width(size: int) -> int:
    """The width of a tensor-core tile that holds `size` values."""
    return max(32, _power_of_two(size))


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


def padded_hidden(hidden: int, steps: int = 2) -> int:
    """The size that the kernels see. Wide tiles need rows that start on 32-byte boundaries.

    For one step, the copies would cost more than rows on 8-byte boundaries do.
    """
    is_aligned = hidden % 8 == 0 or (hidden % 2 == 0 and steps == 1)
    return hidden if hidden <= _WIDEST_ROW or is_aligned else ceil_div(hidden, 8) * 8


def _is_widest_row(problem: Problem) -> bool:
    return _WIDEST_ROW // 2 < problem.hidden <= _WIDEST_ROW


def _overflows_a_row(problem: Problem) -> bool:
    """Whether an LSTM's weights overflow the row plan's registers, which costs more than messages do."""
    return _is_widest_row(problem) and problem.gates == 4


def is_like_hopper(limits: Limits) -> bool:
    """Whether the GPU has Hopper's shared memory, which the largest tiles need and were measured with."""
    return limits.shared_bytes >= 200 << 10 and not limits.tensor_memory


def _can_round_ahead(problem: Problem, limits: Limits) -> bool:
    return problem.has_one_sum and is_like_hopper(limits)


def _by_bytes(plan: Plan, problem: Problem) -> Plan:
    """`plan`, whose chunk is for TF32, with operands rounded ahead. Twice as many 16-bit terms fit."""
    return replace(plan, chunk=plan.chunk * 4 // _operand_bytes(problem.arithmetic), rounds_ahead=True)


def _programs(plan: Plan, problem: Problem) -> int:
    """The number of programs, if each has one tile."""
    return ceil_div(problem.batch, plan.rows) * ceil_div(problem.hidden, plan.product_units) * plan.splits


def _per_sm(plan: Plan, problem: Problem, limits: Limits) -> float:
    return _programs(plan, problem) / limits.processors


def _is_small_step(problem: Problem) -> bool:
    """Whether it pays to prepare nothing, which makes products slower. Without tensor cores, much slower."""
    largest = 1 << 25 if problem.has_one_sum and not problem.backward else 1 << 23
    return problem.batch * problem.hidden**2 <= largest


def _row(problem: Problem) -> Plan | None:
    width = max(16, _power_of_two(problem.hidden))
    return Plan("row", 1, width, 2, width // 16) if width <= _WIDEST_ROW else None


def _steps_at_any_size(problem: Problem, limits: Limits) -> bool:
    return not problem.backward and not problem.mixed and _can_round_ahead(problem, limits)


def _may_join_input(problem: Problem, limits: Limits) -> bool:
    return _steps_at_any_size(problem, limits) and not problem.invariant


_SMALL_STEP, _SQUARE_STEP = Plan("single", 16, 16, 64, 4, 4), Plan("single", 32, 32, 32, 4, 4)
# Tiles that round ahead x and h alone, from small to large.
_WIDE_STEPS = (
    Plan("single", 64, 16, 32, 4, 6, rounds_ahead=True, weights_left=True),
    Plan("single", 64, 32, 32, 8, 6, rounds_ahead=True, weights_left=True, starts_early=True),
    Plan("single", 128, 32, 32, 8, 6, rounds_ahead=True, weights_left=True, starts_early=True),
)
# Tiles that round everything ahead, each with the most programs per SM for which it is the choice.
_GRU_STEPS = (
    (Plan("single", 64, 16, 32, 4, 4), 1),
    (Plan("single", 64, 32, 32, 4, 4, pieces=2), 2),
    (Plan("single", 128, 32, 32, 8, 3, pieces=2), math.inf),
)
_LSTM_STEPS = (
    (Plan("single", 64, 16, 32, 4, 4), 1.5),
    (Plan("single", 128, 16, 32, 8, 4), 1),
    (Plan("single", 64, 16, 32, 4, 4), 3),
    (Plan("single", 128, 32, 32, 8, 3, pieces=4), math.inf),
)


def _single(problem: Problem, limits: Limits) -> Plan | None:
    if not problem.one_step:
        return None
    if problem.backward:
        return Plan("single", 16, 32, 32, 4, 3)
    if problem.arithmetic.format == FP32:
        return Plan("single", 16, 16, FP32_CHUNK, 4, 4)
    if not _steps_at_any_size(problem, limits):
        return _SMALL_STEP
    narrow = Plan("single", 16, 8, 128 if problem.hidden > 768 else 64, 4, 4)
    for plan in (narrow, _SMALL_STEP, Plan("single", 32, 16, 64, 4, 4)):
        if problem.batch <= plan.rows or _per_sm(plan, problem, limits) <= 1:
            return plan
    return _step_of_many_rows(problem, limits)


def _step_of_many_rows(problem: Problem, limits: Limits) -> Plan:
    """A step that rounds ahead x and h alone, or nothing, or the weights too."""
    is_tf32, terms = problem.arithmetic.format == TF32, problem.inputs + problem.hidden
    wide = next((plan for plan in _WIDE_STEPS if _per_sm(plan, problem, limits) <= 1), _WIDE_STEPS[-1])
    is_smallest, square_fits = wide is _WIDE_STEPS[0], _per_sm(_SQUARE_STEP, problem, limits) <= 1
    # Rounding many weights ahead for few rows does not pay. In 16 bits it halves them, so the bar is higher.
    many_weights = 1.25e6 if is_tf32 else 3e6 if is_smallest else 8e6
    weights_outweigh_rows = (
        problem.gates * problem.hidden * terms > many_weights and terms >= 3 * problem.batch
    )
    if weights_outweigh_rows and (is_smallest or not square_fits):
        return wide
    if square_fits and (is_tf32 or problem.hidden <= _WIDEST_ROW or not is_smallest):
        return _SQUARE_STEP
    return _rounded_step(problem, limits)


def _rounded_step(problem: Problem, limits: Limits) -> Plan:
    """A step that rounds all its operands ahead."""
    tiles = _GRU_STEPS if problem.gates == 3 else _LSTM_STEPS
    plan = next(plan for plan, most in tiles if _per_sm(plan, problem, limits) <= most)
    if plan.rows == 128 and problem.gates == 3 and problem.arithmetic.format == TF32:
        plan = replace(plan, warps=4)  # Only these sums leave four warps enough registers.
    if _may_join_input(problem, limits):
        starts_early = plan.rows == 128 and _per_sm(plan, problem, limits) > 2
        # Joined sums take half the registers, so that one program can multiply while another finishes.
        plan = replace(plan, joins_input=True, per_sm=2, starts_early=starts_early)
    return _by_bytes(plan, problem)


def _resident(problem: Problem, limits: Limits) -> Plan | None:
    width, arithmetic = tile_width(problem.hidden), problem.arithmetic
    if width > _WIDEST_ROW or not problem.has_one_sum:
        return None
    # With W_ih on chip too, a step takes longer. The input product that this saves grows with the batch.
    features, batch = tile_width(problem.inputs), problem.batch * problem.directions
    both_are_wide = min(width, features) == _WIDEST_ROW
    has_room = max(width, features) * _operand_bytes(arithmetic) <= 256  # 128 KB of W_ih at the most.
    pays = batch > (4 if both_are_wide else 2) * limits.processors
    joins = _may_join_input(problem, limits) and has_room and pays
    heights: tuple[int, ...]
    if arithmetic.format == TF32:
        # An LSTM's widest weights fit only with half of them in registers, which leaves room for 8 rows.
        heights, pinned = ((4, 8), 2) if _overflows_a_row(problem) else ((4, 8, 16), 0)
    else:
        heights, pinned = (2, 4, 8, 16), problem.gates
    if joins and not both_are_wide:
        heights = heights[:-1]
    rows = next((rows for rows in heights if batch <= rows * limits.processors), heights[-1])
    if limits.tensor_memory or (rows == 16 and _overflows_a_row(problem)):
        pinned = 2 if joins else 0
    # Pinned weights pass through shared memory too, one gate at a time.
    held = max(problem.gates - pinned, 1) * width * width * _operand_bytes(arithmetic)
    fits = held + problem.gates * width * 4 * rows + _SCRATCH <= limits.shared_bytes
    plan = Plan("resident", rows, width, width, width // 16, pinned=pinned, joins_input=joins)
    # Every program reads all the weights. For the most of them, it pays to halve their bytes first.
    return replace(plan, rounds_ahead=joins and both_are_wide) if fits else None


def _launches(plan: Plan, problem: Problem, limits: Limits) -> float:
    """The number of launches that the stationary plan takes for the batch."""
    teams = limits.processors // ceil_div(problem.hidden, plan.units)
    return ceil_div(problem.batch, teams * plan.rows) if teams else math.inf


def _stationary(problem: Problem, limits: Limits) -> Plan | None:
    # A wide layer takes fewer and longer chunks, which compile in half the time.
    chunk = 64 if problem.hidden <= 512 else 128 if ceil_div(problem.hidden, 128) % 2 else 256
    if problem.hidden <= _WIDEST_ROW and problem.has_one_sum and not problem.backward:
        chunk = 32
    plan = Plan("stationary", 8, 16, chunk, 4)
    columns = ceil_div(problem.hidden, plan.chunk) * plan.chunk
    held = (4 * plan.units + plan.rows) * columns * _operand_bytes(problem.arithmetic)
    fits = (
        held + _SCRATCH <= limits.shared_bytes and ceil_div(problem.hidden, plan.units) <= limits.processors
    )
    if not fits or problem.arithmetic.format == FP32:  # Without tensor cores, the streamed plan is faster.
        return None
    # Backward messages grow as H squared, and the splits' unrolled products take long to compile.
    may_be_wider = not problem.backward and problem.has_one_sum and _launches(plan, problem, limits) == 1
    return plan if problem.hidden <= (1024 if may_be_wider else 512) else None


# Measured on an H100. By how many values of h an SM has to produce per step: the least such number, the
# most programs per SM (one computes while another waits), then (rows, units, chunk, stages) forward
# and backward.
_ONE_PRODUCT = (
    (3000, 2, (64, 32, 32, 4), (64, 32, 32, 6)),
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


# Tiles that round ahead, from small to large. The first to give no SM a second program wins.
_LEFT = partial(Plan, "streamed", weights_left=True)
_HELD_FORWARD = (_LEFT(16, 16, 64, 4), _LEFT(16, 32, 64, 8), _LEFT(32, 16, 64, 4), _LEFT(32, 32, 64, 8))
_HELD_BACKWARD = (
    _LEFT(16, 16, 64, 4, splits=4),
    _LEFT(32, 16, 64, 4, splits=4),
    _LEFT(32, 32, 64, 8, splits=4),
)
_FEW_ROWS_FORWARD = (Plan("streamed", 16, 8, 128, 4, 4), Plan("streamed", 16, 16, 128, 4, 3))
_TF32_FORWARD = (
    Plan("streamed", 64, 8, 64, 4, 6),
    Plan("streamed", 32, 16, 128, 4, 3),
    Plan("streamed", 64, 16, 32, 4, 6),
    Plan("streamed", 128, 16, 32, 8, 8),
)
_16_BIT_FORWARD = (
    _LEFT(32, 16, 64, 4, 5),
    Plan("streamed", 64, 16, 32, 4, 6),
    _LEFT(32, 32, 32, 8, 5, held=6),
    Plan("streamed", 128, 16, 32, 8, 8),
)
_WIDE_BACKWARD = (
    Plan("streamed", 16, 16, 64, 4, 6, splits=4),
    _LEFT(32, 16, 64, 4, 5, splits=4),
    Plan("streamed", 64, 16, 32, 4, 6, splits=4),
)
_TF32_BACKWARD = (*_WIDE_BACKWARD, Plan("streamed", 128, 16, 32, 8, 6, splits=8))
_16_BIT_BACKWARD = (
    *_WIDE_BACKWARD,
    _LEFT(32, 32, 32, 8, 3, splits=4, held=10),
    Plan("streamed", 64, 32, 32, 8, 6, splits=2),
)
_LARGE_FORWARD, _LARGE_BACKWARD = Plan("streamed", 128, 32, 32, 8, 4), Plan("streamed", 64, 64, 32, 8, 5)


def _chunks(plan: Plan, problem: Problem) -> int:
    """How many chunks make up one program's sums in the streamed plan."""
    return ceil_div(problem.hidden * (problem.gates if problem.backward else 1), plan.chunk * plan.splits)


def _all_held(problem: Problem, limits: Limits) -> Plan | None:
    """A plan whose weights all stay on chip. Each step's vectors then arrive at once, through registers."""
    for tile in _HELD_BACKWARD if problem.backward else _HELD_FORWARD:
        plan = _by_bytes(tile, problem)
        chunks, lines = _chunks(plan, problem), plan.product_units * (1 if problem.backward else 4)
        line_bytes = chunks * plan.chunk * _operand_bytes(problem.arithmetic)
        registers = plan.rows * line_bytes // (4 * 32 * plan.warps)
        fits = (lines + plan.rows) * line_bytes + _SCRATCH <= limits.shared_bytes and registers <= 96
        if fits and _per_sm(plan, problem, limits) <= 1 and problem.hidden > _WIDEST_ROW:
            return replace(plan, held=chunks)
    return None


def _wide_tiles(problem: Problem, share: float) -> tuple[Plan, ...]:
    """The tiles for a layer of over 512 units, from small to large."""
    is_tf32 = problem.arithmetic.format == TF32
    if problem.backward:
        return _TF32_BACKWARD if is_tf32 else (*_16_BIT_BACKWARD, _LARGE_BACKWARD)
    tiles = (_FEW_ROWS_FORWARD if share < 200 else ()) + (_TF32_FORWARD if is_tf32 else _16_BIT_FORWARD)
    return (*tiles, _LARGE_FORWARD) if not is_tf32 and problem.hidden > 768 else tiles


def _wide(problem: Problem, limits: Limits, share: float) -> Plan | None:
    """A plan that rounds ahead and streams its weights, for wide layers, and in 16 bits for large batches."""
    is_16_bit, is_wide, is_busy = problem.arithmetic.format != TF32, problem.hidden > 512, share >= 3000
    if not is_wide and not (is_16_bit and is_busy):
        return None
    tiles = _wide_tiles(problem, share) if is_wide else (_LARGE_BACKWARD,) if problem.backward else ()
    for tile in tiles:
        if _per_sm(tile, problem, limits) <= 1:
            plan = _by_bytes(tile, problem)
            return replace(plan, held=min(plan.held, _chunks(plan, problem)))
    if is_16_bit:  # Forward, chunks twice as long take a seventh more time.
        return Plan("streamed", 64, 32, 64 if problem.backward else 32, 4, 4, 2, rounds_ahead=True)
    return _by_bytes(_LARGE_FORWARD, problem) if is_busy and not problem.backward else None


def for_any_batch(arithmetic: Arithmetic, hidden: int) -> Arithmetic:
    """The arithmetic under batch invariance: multiply-adds, for any split that the row plan may take."""
    return Arithmetic(FP32, "nearest") if arithmetic.products > 1 and hidden <= _WIDEST_ROW else arithmetic


def fixed_chunk(problem: Problem) -> int | None:
    """The length of a partial sum, where batch invariance forbids choosing it by the batch."""
    if not problem.invariant or problem.has_one_sum:
        return None
    if row := _row(problem):
        return max(row.units // row.chunk, FP32_CHUNK)  # One thread's share of a sum.
    return FP32_CHUNK if problem.arithmetic.format == FP32 else 64


def _streamed(problem: Problem, limits: Limits) -> Plan:
    arithmetic = problem.arithmetic
    tensor_cores = _THREE_PRODUCTS if arithmetic.products > 1 else _ONE_PRODUCT
    table: Sequence[Any] = _NO_TENSOR_CORES if arithmetic.format == FP32 else tensor_cores
    if limits.tensor_memory and arithmetic.products > 1:
        # The largest tile can take all of it. A second program on that SM would then never start.
        table = table[1:]
    share = problem.batch * problem.hidden / limits.processors
    if _can_round_ahead(problem, limits) and (
        plan := _all_held(problem, limits) or _wide(problem, limits, share)
    ):
        return plan
    fixed = fixed_chunk(problem)
    if fixed and arithmetic.format == FP32 and share >= 1500 and is_like_hopper(limits):
        # The table's tiles are for shorter partial sums, and leave too few registers for these.
        return Plan("streamed", 64, 32, fixed, 8, 3)
    _, most, *tiles = next(entry for entry in table if share >= entry[0])
    rows, units, chunk, stages = tiles[problem.backward]
    width = max(16, _power_of_two(problem.hidden))
    units, chunk = min(units, width), min(chunk, width * (4 if problem.backward else 1))
    chunk = fixed or chunk
    columns = units * (1 if problem.backward else problem.gates)

    def needed() -> int:
        return stages * chunk * (4 * rows + columns * _operand_bytes(arithmetic)) + _SCRATCH

    while needed() > limits.shared_bytes:
        stages, chunk = (stages - 1, chunk) if stages > 3 or chunk == 16 or fixed else (stages, chunk // 2)
    return Plan("streamed", rows, units, chunk, 4, stages, min(most, limits.shared_bytes // needed()))


forced: Kind | Plan | None = None


@contextmanager
def forced_plan(plan: Kind | Plan) -> Iterator[None]:
    """A block, for tests, in which all threads run one kind of plan or one exact plan, or else raise.

    The products around the recurrence then go to cuBLAS at every size.
    """
    global forced
    previous, forced = forced, plan
    try:
        yield
    finally:
        forced = previous


def choose(problem: Problem, limits: Limits) -> Plan:
    if isinstance(forced, Plan):
        return forced if problem.backward else replace(forced, splits=1)
    return _choose(problem, limits, forced)


@lru_cache(maxsize=1024)
def _choose(problem: Problem, limits: Limits, kind: Kind | None) -> Plan:
    options = {
        "single": _single(problem, limits),
        "row": _row(problem),
        "resident": _resident(problem, limits),
        "stationary": _stationary(problem, limits),
        "streamed": _streamed(problem, limits),
    }
    able = {name: plan for name, plan in options.items() if plan}
    if kind is not None:
        if kind not in able:
            raise ValueError(f"the {kind} plan cannot run {problem.arithmetic.label} at H={problem.hidden}")
        return able[kind]
    if problem.invariant:
        able = _with_equal_bits(able, problem, limits)
    return next(iter(able.values())) if len(able) == 1 else _fastest(able, problem, limits)


def _fastest(able: dict[str, Plan], problem: Problem, limits: Limits) -> Plan:
    """The fastest of the `able` plans, as measured on Hopper."""
    single = able.get("single")
    if single and (
        _is_small_step(problem) or _steps_at_any_size(problem, limits) or not problem.needs_product
    ):
        return single
    launches = _launches(able["stationary"], problem, limits) if "stationary" in able else math.inf
    widest, resident = _is_widest_row(problem), able.get("resident")
    rows_per_sm = problem.batch * problem.directions / limits.processors
    if resident and rows_per_sm > (1 if widest else 2):
        return resident
    if resident and widest and resident.pinned == problem.gates and not problem.backward:
        return resident
    if _overflows_a_row(problem) and launches <= (2 if problem.backward else 1 if problem.has_one_sum else 0):
        return able["stationary"]
    if "row" in able and problem.batch <= (4 if widest else 8) * limits.processors:
        return able["row"]
    # Only batch invariance gets here with a resident plan. In TF32 it reads up to 192 KB for each step.
    if resident and not (widest and problem.arithmetic.format == TF32 and launches == 1):
        return resident
    return able["stationary" if launches <= (1 if able["streamed"].held else 3) else "streamed"]


def _with_equal_bits(able: dict[str, Plan], problem: Problem, limits: Limits) -> dict[str, Plan]:
    """The plans that sum in one order, which follows from the arithmetic and H alone.

    One running sum is the same whatever the tiles, and so are partial sums of one length.
    """
    if problem.has_one_sum and not limits.tensor_memory:
        return {name: plan for name, plan in able.items() if name != "row"}
    if row := able.get("row"):
        has_its_order = problem.arithmetic.format == FP32 and row.units // row.chunk == fixed_chunk(problem)
        return {name: able[name] for name in (("row", "streamed") if has_its_order else ("row",))}
    if limits.tensor_memory:
        # Small tiles take other tensor cores there than large ones, so every batch gets the same tile.
        return {"streamed": _streamed(problem._replace(batch=256), limits)}
    return {name: able[name] for name in ("single", "streamed") if name in able}
