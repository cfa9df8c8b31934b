"""From a plan to kernel launches: grids, scratch memory, and what runs when a launch is refused."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from rnncheck.formats.modes import BF16, FP16, Arithmetic
from rnncheck.kernels import direct, padding, plans, resident, rowwise, single, stationary, streamed, tiles
from rnncheck.kernels.compiled import start
from rnncheck.kernels.plans import Plan, Problem, ceil_div
from rnncheck.kernels.products import INTERPRETED
from rnncheck.kernels.steps import Backward, Forward

# With teams of one, this needs neither a cooperative launch nor much shared memory.
_LAST_RESORT = Plan("streamed", 16, 16, 32, 4, 2)
_COPYING = replace(_LAST_RESORT, warps=8)  # With less for each thread to do, a kernel compiles sooner.
# The tiles in which parts of the gradients are added up.
_FEW_PARTS, _MANY_PARTS = Plan("direct", 16, 128, 1, 4), Plan("direct", 256, 16, 1, 8)


class Source(NamedTuple):
    x: Tensor
    w_ih: tuple[Tensor, ...]
    arithmetic: Arithmetic


class Pass(NamedTuple):
    """The forward or backward pass of one layer, in all its directions."""

    io: Forward | Backward
    problem: Problem
    scalars: tuple[int, ...]
    """The kernel's last scalars: the layer's place in the state, B, T, and in the forward pass `save`."""
    source: Source | None = None
    """The input, for a plan that takes it and not its product."""

    def second_direction(self) -> "Pass":
        return self._replace(scalars=(self.scalars[0] + 1, *self.scalars[1:]))


def _named(arithmetic: Arithmetic) -> tuple[str, str]:
    """The arithmetic's FORMAT and ROUNDING, as `products` takes them."""
    return arithmetic.format.name, "split" if arithmetic.products > 1 else arithmetic.rounding


def _constants(problem: Problem, *tile: Any) -> tuple[Any, ...]:
    return problem.hidden, problem.gates, *_named(problem.arithmetic), *tile


def _operand_dtype(arithmetic: Arithmetic) -> torch.dtype:
    as_fp32 = INTERPRETED and arithmetic.format == BF16
    return torch.float32 if as_fp32 else getattr(torch, arithmetic.format.dtype)


def _tiles(rows: int, columns: int, tile_rows: int, tile_columns: int) -> int:
    return ceil_div(rows, tile_rows) * ceil_div(columns, tile_columns)


def project(io: direct.Projection, problem: Problem, rows: int, arithmetic: Arithmetic, plan: Plan) -> None:
    width, inputs, directions = problem.gates * problem.hidden, problem.inputs, problem.directions
    if plan.transposes:
        io = io._replace(w_ih=tuple([weight.T.contiguous() for weight in io.w_ih]))
    grid = (_tiles(rows, width, plan.rows, plan.units), 1, directions)
    constants = (inputs, width, *_named(arithmetic), plan.rows, plan.units, plan.chunk, plan.transposes)
    start(direct.project, grid, plan, directions, io, (), (rows,), constants)


def gradients(io: direct.Gradients, problem: Problem, rows: int, arithmetic: Arithmetic, plan: Plan) -> None:
    gates, hidden, inputs, directions = problem.gates, problem.hidden, problem.inputs, problem.directions
    width, span = gates * hidden, plan.span or rows
    # With few rows, the sums of x's gradient are the longest, so its tiles are the smallest.
    count, input_rows = ceil_div(rows, span), 64 if plan.span else 16
    dx_end = 0 if io.dx is None else _tiles(span, inputs, input_rows, direct.INPUT_COLUMNS.value)
    ih_end = dx_end + (0 if io.dw_ih is None else _tiles(width, inputs, plan.rows, plan.units))
    hh_end = ih_end + (0 if io.dw_hh is None else _tiles(width, hidden, plan.rows, plan.units))
    grid = (hh_end + ceil_div(4 * hidden, direct.BIAS_TILE.value), count, directions)
    parts, buffers = (
        io.x.new_empty(directions, count, width * (2 + inputs + hidden)) if plan.span else None,
        io,
    )
    if not 0 < dx_end < ih_end < hh_end:  # An unwanted result has no tiles, so an input can stand in for it.
        buffers = io._replace(
            dx=io.x if io.dx is None else io.dx, dw_ih=io.dw_ih or io.w_ih, dw_hh=io.dw_hh or io.w_ih
        )
    tile = (plan.rows, plan.units, plan.chunk, input_rows)
    constants = (math.gcd(inputs, 4), hidden, gates, *_named(arithmetic), *tile)
    scalars = (rows, span, inputs, dx_end, ih_end, hh_end)
    start(direct.gradients, grid, plan, directions, buffers, (parts,), scalars, constants)
    if parts is not None:
        _add_parts(direct.Parts(parts, *io[5:]), width, inputs, _FEW_PARTS)


def _add_parts(io: direct.Parts, width: int, inputs: int, plan: Plan) -> None:
    directions, count, size = io.parts.shape
    grid, constants = (ceil_div(size, plan.units), 1, directions), (width, plan.rows, plan.units)
    start(direct.add_parts, grid, plan, directions, io, (), (count, size, inputs), constants)


def fold(io: direct.Gradients, arithmetic: Arithmetic) -> Tensor:
    """Fill the biases' gradients. The same pass gives those of the gates in the dtype that cuBLAS takes."""
    d_gates, dtype, width = io.d_gates, _operand_dtype(arithmetic), len(io.w_ih[0])
    directions, rows, planes = d_gates.shape
    grid = (ceil_div(rows, direct.FOLD.value), ceil_div(planes, direct.FOLD.value), directions)
    narrow = d_gates.new_empty(*d_gates.shape, dtype=dtype) if arithmetic.format in (FP16, BF16) else None
    parts = d_gates.new_empty(directions, grid[0], 2 * width)
    constants = (planes // 4, 4 * width // planes, arithmetic.format.name)
    start(direct.fold, grid, _LAST_RESORT, directions, (d_gates, narrow, parts), (), (rows,), constants)
    _add_parts(direct.Parts(parts, None, None, io.db_ih, io.db_hh), width, 0, _MANY_PARTS)
    return d_gates if narrow is None else narrow


def resize(copies: Sequence[padding.Copy | None]) -> list[Any]:
    """The tensors in their new shapes. None passes through."""
    results: list[Any] = [copy and copy.source.new_empty(*copy.shape) for copy in copies]
    work = []
    for copy, result in zip(copies, results, strict=True):
        if copy and (lines := result.numel() // copy.new_columns):
            work.append((result, copy.source, tuple([2 * size + 1 for size in (lines, *copy[2:])])))
    for first in range(0, len(work), padding.AT_ONCE):
        group = work[first : first + padding.AT_ONCE]
        # Every launch has as many arguments, so that one compiled kernel serves them all.
        targets, sources, sizes = zip(*group, *group[:1] * (padding.AT_ONCE - len(group)), strict=True)
        most_lines = max(size[0] for size in sizes) // 2
        grid = (ceil_div(most_lines, padding.LINES.value), len(group), 1)
        start(padding.resize, grid, _COPYING, 1, targets, (sources, sizes), (), ())
    return results


def _step(work: Pass, plan: Plan, source: Source) -> None:
    (io, problem, _, _), (x, w_ih, projection) = work, source
    grid = (_tiles(problem.batch, problem.hidden, plan.rows, plan.units), 1, 1)
    of_input = (problem.inputs, *_named(projection), plan.rounds_ahead, plan.joins_input, plan.weights_left)
    constants = _constants(problem, plan.rows, plan.units, plan.chunk, *of_input, plan.units // plan.pieces)
    for direction, w_hh in enumerate(io.w_hh):
        scalars = (work.second_direction() if direction else work).scalars
        operands = single.Operands(x, w_ih[direction], io.initial[0], w_hh)  # type: ignore[union-attr]
        if plan.rounds_ahead:
            operands = _rounded(operands, scalars[0], problem, plan, projection)
        start(
            single.forward,
            grid,
            plan,
            problem.directions,
            io,
            (operands,),
            scalars,
            constants,
            maxnreg=plan.registers,
            launch_pdl=plan.starts_early,
        )


def _rounded(
    operands: single.Operands, layer: int, problem: Problem, plan: Plan, projection: Arithmetic
) -> single.Operands:
    """Copies of x and of one layer's h, and of the weights unless they are the left operand."""
    x, w_ih, _, w_hh = operands
    of_input, of_state = _operand_dtype(projection), _operand_dtype(problem.arithmetic)
    h = x.new_empty(problem.batch, problem.hidden, dtype=of_state)
    if not plan.weights_left:
        w_ih, w_hh = x.new_empty(w_ih.numel(), dtype=of_input), x.new_empty(w_hh.numel(), dtype=of_state)
    rounded = single.Operands(x.new_empty(x.numel(), dtype=of_input), w_ih, h, w_hh)
    sizes = [copy.numel() for copy, given in zip(rounded, operands, strict=True) if copy is not given]
    grid = (sum([ceil_div(size, single.ROUNDED_AT_ONCE.value) for size in sizes]), 1, 1)
    constants = (*_constants(problem), x.shape[2], *_named(projection))
    start(single.round_operands, grid, plan, 1, rounded, (operands,), (layer, problem.batch), constants)
    return rounded


def run(work: Pass, plan: Plan) -> None:
    """Fill the outputs in `work.io`."""
    if work.problem.batch == 0:
        return
    try:
        _RUNNERS[plan.kind](work, plan)
    except (OutOfResources, RuntimeError) as error:
        # A process may own less of the card than it reports, as under MPS. The first launch is the
        # largest, so nothing has run yet.
        if work.source or not (isinstance(error, OutOfResources) or "cooperative" in str(error)):
            raise
        chunk = plans.fixed_chunk(work.problem) or _LAST_RESORT.chunk
        _streamed(work, replace(_LAST_RESORT, chunk=chunk), alone=True)


def _side_by_side(
    kernel: Any, programs: int, work: Pass, plan: Plan, arguments: tuple[Any, ...], *tile: Any, **options: Any
) -> None:
    """Launch programs that share nothing, for all directions at once."""
    io, problem, scalars, _ = work
    grid, constants = (programs, 1, problem.directions), _constants(problem, *tile)
    start(kernel, grid, plan, problem.directions, io, arguments, scalars, constants, **options)


def _single(work: Pass, plan: Plan) -> None:
    if work.source:
        return _step(work, plan, work.source)
    problem = work.problem
    programs = _tiles(problem.batch, problem.hidden, plan.rows, plan.units)
    summed = problem.hidden if problem.needs_product else 0
    _side_by_side(single.backward, programs, work, plan, (summed,), plan.rows, plan.units, plan.chunk)


def _row(work: Pass, plan: Plan) -> None:
    batch, hidden = work.problem.batch, work.problem.hidden
    kernel, strides = (
        (rowwise.backward, (1, hidden)) if work.problem.backward else (rowwise.forward, (hidden, 1))
    )
    _side_by_side(kernel, batch, work, plan, strides, plan.units, plan.chunk)


def _resident(work: Pass, plan: Plan) -> None:
    problem, source = work.problem, work.source
    programs, tile = ceil_div(problem.batch, plan.rows), (plan.rows, plan.units, plan.pinned)
    if problem.backward:
        _side_by_side(
            resident.backward, programs, work, plan, (problem.hidden,), *tile, maxnreg=plan.registers
        )
        return
    of_input = (
        (problem.inputs, plans.tile_width(problem.inputs), source.arithmetic.rounding)
        if source
        else (0, 0, "")
    )
    arguments = source[:2] if source else (None, None)
    if source and plan.rounds_ahead:
        dtype = _operand_dtype(problem.arithmetic)
        w_ih, w_hh = (tuple([w.to(dtype) for w in weights]) for weights in (source.w_ih, work.io.w_hh))
        work, arguments = work._replace(io=work.io._replace(w_hh=w_hh)), (source.x, w_ih)
    _side_by_side(resident.forward, programs, work, plan, arguments, *tile, *of_input, maxnreg=plan.registers)


def _in_teams(
    kernel: Any,
    arguments: tuple[Any, ...],
    work: Pass,
    plan: Plan,
    *,
    members: int,
    teams: int,
    words: int,
    word: torch.dtype = torch.int64,
    directions: int = 1,
    constants: tuple[Any, ...] = (),
) -> None:
    """Launch up to `teams` teams for each direction at a time, each with `words` of mail."""
    problem = work.problem
    for first_row in range(0, problem.batch, teams * plan.rows):
        count = min(teams, ceil_div(problem.batch - first_row, plan.rows))
        mail = work.io.gates.new_zeros(count * directions * words, dtype=word)
        start(
            kernel,
            (members, count, directions),
            plan,
            problem.directions,
            work.io,
            (*arguments, mail),
            (first_row, *work.scalars),
            _constants(problem, plan.rows, plan.units, plan.chunk, *constants),
            # Without a limit, ptxas saves registers for occupancy, and sends loads out one after another.
            maxnreg=plan.registers,
            launch_cooperative_grid=members > 1,
        )


def _stationary(work: Pass, plan: Plan) -> None:
    problem = work.problem
    members = ceil_div(problem.hidden, plan.units)
    teams = plans.limits_of(work.io.gates.device).processors * plan.per_sm // members
    together = problem.directions if problem.directions * ceil_div(problem.batch, plan.rows) <= teams else 1
    width = ceil_div(problem.hidden, plan.chunk) * plan.chunk if problem.backward else plan.units
    for direction in range(0, problem.directions, together):
        _in_teams(
            stationary.backward if problem.backward else stationary.forward,
            (problem.hidden,) if problem.backward else (),
            work.second_direction() if direction else work,
            plan,
            members=members,
            teams=teams,
            words=2 * members * plan.rows * width,
            word=torch.int64 if problem.backward or problem.arithmetic.products > 1 else torch.int32,
            directions=together,
        )


def _pack(w_hh: Tensor, problem: Problem, plan: Plan) -> tiles.Packed:
    """W_hh in tiles. Forward, each gate is a block. Backward, the one block is W_hh transposed."""
    hidden, arithmetic = problem.hidden, problem.arithmetic
    blocks, depth = (1, problem.gates * hidden) if problem.backward else (problem.gates, hidden)
    grid = (ceil_div(hidden, plan.product_units), ceil_div(depth, plan.chunk), blocks)
    high = w_hh.new_empty(*grid, plan.product_units, plan.chunk, dtype=_operand_dtype(arithmetic))
    low = torch.empty_like(high) if arithmetic.products > 1 else None
    peaks = None
    if arithmetic.products > 1 and arithmetic.format == FP16:
        peaks = torch.linalg.vector_norm(w_hh, torch.inf, 0 if problem.backward else 1).view(torch.int32)
    packed = tiles.Packed(high, low, peaks)
    constants = (problem.backward, *_constants(problem, plan.product_units, plan.chunk))
    start(tiles.pack, grid, _LAST_RESORT, 1, packed, (w_hh,), (), constants)
    return packed


def _streamed(work: Pass, plan: Plan, alone: bool = False) -> None:
    problem, like = work.problem, work.io.gates
    processors = 1 if alone else plans.limits_of(like.device).processors * plan.per_sm
    count = ceil_div(problem.hidden, plan.product_units) * plan.splits
    room = max(1, processors // ceil_div(problem.batch, plan.rows))
    members = count if plan.splits > 1 or plan.held else ceil_div(count, ceil_div(count, room))
    relay = shares = None
    if plan.rounds_ahead:
        depth = problem.hidden * (problem.gates if problem.backward else 1)
        relay = like.new_empty(2, problem.batch, depth, dtype=_operand_dtype(problem.arithmetic))
    if plan.splits > 1:
        shares = like.new_empty(plan.splits, problem.batch, problem.hidden)
    constants = (plan.warps, plan.held, plan.weights_left)
    for direction, w_hh in enumerate(work.io.w_hh):
        packed = _pack(w_hh, problem, plan)
        _in_teams(
            streamed.backward if problem.backward else streamed.forward,
            (packed, relay, shares) if problem.backward else (packed, relay),
            work.second_direction() if direction else work,
            plan,
            members=members,
            # CUDA caps the second axis of a grid.
            teams=processors // members if members > 1 else 65535,
            words=16 + 2 * plan.rows,
            constants=(*constants, plan.splits) if problem.backward else constants,
        )


_RUNNERS: dict[str, Any] = {
    "single": _single,
    "row": _row,
    "resident": _resident,
    "stationary": _stationary,
    "streamed": _streamed,
}
