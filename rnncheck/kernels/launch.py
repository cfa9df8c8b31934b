"""From a plan to kernel launches: grids, scratch memory, and what runs when a launch is refused."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from rnncheck.kernels import plans, rowwise, stationary, streamed, tiles
from rnncheck.kernels.plans import Plan, Problem, ceil_div
from rnncheck.kernels.products import INTERPRETED
from rnncheck.kernels.steps import Backward, Forward
from rnncheck.precision.modes import BF16, FP16

# With teams of one, this needs neither a cooperative launch nor much shared memory.
_LAST_RESORT = Plan("streamed", 16, 16, 32, 4, 2)

# Triton 3.6 hashes a kernel differently once another has hashed the functions they share. Hashing all of
# them now, in one order, lets every process find what another has compiled.
if not INTERPRETED:
    for _plan in (rowwise, stationary, streamed):
        _ = _plan.forward.cache_key, _plan.backward.cache_key
    _ = tiles.pack.cache_key


class _Pass(NamedTuple):
    io: Forward | Backward
    w_hh: Tensor
    problem: Problem
    scalars: tuple[int, ...]


def run(io: Forward | Backward, w_hh: Tensor, problem: Problem, *scalars: int) -> None:
    """Fill the outputs in `io`. `scalars` is (T, save) forward and (T,) backward."""
    if problem.batch == 0:
        return
    work, limits = _Pass(io, w_hh, problem, scalars), plans.limits_of(w_hh.device)
    plan = plans.choose(problem, limits)
    try:
        if plan.kind == "row":
            _row(work, plan)
        else:
            (_stationary if plan.kind == "stationary" else _streamed)(work, plan, limits.processors)
    except (OutOfResources, RuntimeError) as error:
        # A process may own less of the card than it reports, as under MPS. The first launch is the
        # largest, so nothing has run yet.
        if not isinstance(error, OutOfResources) and "cooperative" not in str(error):
            raise
        _streamed(work, _LAST_RESORT, 1)


def _constants(problem: Problem) -> dict[str, Any]:
    arithmetic = problem.arithmetic
    rounding = "split" if arithmetic.products > 1 else arithmetic.rounding
    return {
        "H": problem.hidden,
        "GATES": problem.gates,
        "FORMAT": arithmetic.format.name,
        "ROUNDING": rounding,
    }


_COMPILED: dict[tuple[Any, ...], Any] = {}


def _start(
    kernel: Any,
    grid: tuple[int, int, int],
    work: _Pass,
    arguments: tuple[Any, ...],
    constants: dict[str, Any],
    **options: Any,
) -> None:
    """Launch `kernel(work.io, *arguments, **constants)`, with `constants` in the order of its signature.

    Triton's search for the compiled kernel takes the host longer than the launch, so its answer is kept.
    Every buffer is aligned and no integer is specialised, which leaves it only the key below to go by.
    """
    absent = tuple([buffer is None for buffer in work.io])
    wide = max(work.problem.batch, *work.scalars) >= 1 << 31
    key = (kernel.fn, work.w_hh.device, absent, wide, *constants.values(), *options.values())
    if compiled := _COMPILED.get(key):
        compiled[grid](work.io, *arguments, *constants.values())
    else:
        _COMPILED[key] = kernel[grid](work.io, *arguments, **constants, **options)


def _row(work: _Pass, plan: Plan) -> None:
    problem = work.problem
    strides = (1, problem.hidden) if problem.backward else (problem.hidden, 1)
    _start(
        rowwise.backward if problem.backward else rowwise.forward,
        (problem.batch, 1, 1),
        work,
        (work.w_hh, *strides, problem.batch, *work.scalars),
        _constants(problem) | {"WIDTH": plan.units, "LANES": plan.chunk},
        num_warps=plan.warps,
        num_stages=1,
    )


def _in_teams(
    kernel: Any, weights: tuple[Any, ...], work: _Pass, plan: Plan, *, members: int, teams: int, words: int
) -> None:
    """Launch up to `teams` teams at a time until the batch is done, each with `words` of mail."""
    problem = work.problem
    for first_row in range(0, problem.batch, teams * plan.rows):
        count = min(teams, ceil_div(problem.batch - first_row, plan.rows))
        mail = work.w_hh.new_zeros(count * words, dtype=torch.int64)
        _start(
            kernel,
            (members, count, 1),
            work,
            (*weights, mail, first_row, problem.batch, *work.scalars),
            _constants(problem) | {"ROWS": plan.rows, "UNITS": plan.units, "CHUNK": plan.chunk},
            num_warps=plan.warps,
            num_stages=plan.stages,
            # Without a limit, ptxas saves registers for occupancy, and sends loads out one after another.
            maxnreg=plan.registers,
            launch_cooperative_grid=members > 1,
        )


def _stationary(work: _Pass, plan: Plan, processors: int) -> None:
    problem = work.problem
    members = ceil_div(problem.hidden, plan.units)
    width = ceil_div(problem.hidden, plan.chunk) * plan.chunk if problem.backward else plan.units
    _in_teams(
        stationary.backward if problem.backward else stationary.forward,
        (work.w_hh, problem.hidden) if problem.backward else (work.w_hh,),
        work,
        plan,
        members=members,
        teams=processors * plan.per_sm // members,
        words=2 * members * plan.rows * width,
    )


def _pack(w_hh: Tensor, problem: Problem, plan: Plan) -> tiles.Packed:
    """Forward, each gate is a block. Backward, the one block is W_hh transposed."""
    hidden, arithmetic = problem.hidden, problem.arithmetic
    blocks, depth = (1, problem.gates * hidden) if problem.backward else (problem.gates, hidden)
    grid = (ceil_div(hidden, plan.units), ceil_div(depth, plan.chunk), blocks)
    as_fp32 = INTERPRETED and arithmetic.format == BF16
    dtype = torch.float32 if as_fp32 else getattr(torch, arithmetic.format.dtype)
    high = w_hh.new_empty((*grid, plan.units, plan.chunk), dtype=dtype)
    low = torch.empty_like(high) if arithmetic.products > 1 else None
    peaks = None
    if arithmetic.products > 1 and arithmetic.format == FP16:
        peaks = torch.linalg.vector_norm(w_hh, torch.inf, 0 if problem.backward else 1).view(torch.int32)
    packed = tiles.Packed(high, low, peaks)
    tiles.pack[grid](
        w_hh, packed, problem.backward, **_constants(problem), UNITS=plan.units, CHUNK=plan.chunk
    )
    return packed


def _streamed(work: _Pass, plan: Plan, processors: int) -> None:
    problem = work.problem
    processors *= plan.per_sm
    count = ceil_div(problem.hidden, plan.units)
    room = max(1, processors // ceil_div(problem.batch, plan.rows))
    members = ceil_div(count, ceil_div(count, room))
    _in_teams(
        streamed.backward if problem.backward else streamed.forward,
        (_pack(work.w_hh, problem, plan),),
        work,
        plan,
        members=members,
        # CUDA caps the second axis of a grid.
        teams=processors // members if members > 1 else 65535,
        words=16 + 2 * plan.rows,
    )
