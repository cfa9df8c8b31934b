"""The schedule of a pass: its padding, and for each layer the plans of the recurrence and of its products.

A schedule follows from shapes and settings alone. It is kept, since a small call is bound by the host.
"""

from functools import lru_cache
from typing import NamedTuple

from rnncheck.formats.modes import FP32, TF32, Arithmetic, Mode
from rnncheck.kernels import plans
from rnncheck.kernels.plans import FP32_CHUNK, Kind, Limits, Plan, Problem, ceil_div


class Settings(NamedTuple):
    mode: Mode
    """Its `kernel` is the arithmetic of the recurrent product, forward and backward."""
    projection: Mode
    """Its `library` is that of the input product and of the gradients of x and the weights."""
    invariant: bool = False
    layers: int = 1
    directions: int = 1
    dropout: float = 0.0


class Sizes(NamedTuple):
    inputs: int
    hidden: int


class Stage(NamedTuple):
    """One layer's part of a pass."""

    problem: Problem
    plan: Plan
    products: Plan | None
    """The tile of our own kernel for the input product, or backward for the gradients. None means cuBLAS."""


class Schedule(NamedTuple):
    given: Sizes
    padded: Sizes
    """The sizes that the kernels see."""
    stages: tuple[Stage, ...]
    kernels: int
    """A hash that schedules share if they start the same kernels, whatever their batch and length."""


@lru_cache(maxsize=1024)
def of_pass(
    x: tuple[int, ...],
    w_hh: tuple[int, ...],
    settings: Settings,
    limits: Limits,
    forced: Kind | Plan | None,
    has_stored: bool,
    backward: bool = False,
    wants_h: bool = True,
) -> Schedule:
    """The schedule for an x and a W_hh of these shapes. `forced` is `plans.forced`."""
    (steps, batch, inputs), (width, hidden) = x, w_hh
    given = padded = Sizes(inputs, hidden)
    if (units := plans.padded_hidden(hidden, steps)) != hidden:
        padded = Sizes(ceil_div(inputs, 8) * 8, units)  # Inputs are padded only where all is copied anyway.
    arithmetic, library = settings.mode.kernel, settings.projection.library
    invariant, one_step = settings.invariant and not backward, steps == 1 and not has_stored
    stages = []
    for features in [padded.inputs] + [settings.directions * units] * (settings.layers - 1):
        problem = Problem(
            width // hidden,
            batch,
            units,
            plans.for_any_batch(arithmetic, units) if invariant else arithmetic,
            backward,
            one_step,
            invariant,
            needs_product=wants_h or not one_step,
            mixed=library.format != arithmetic.format,
            directions=settings.directions,
            inputs=features,
        )
        products = _for_gradients(problem, steps) if backward else _for_input(problem, steps, library, limits)
        products = None if forced and not invariant else products
        stages.append(Stage(problem, plans.choose(problem, limits), products))
    kernels = (width, padded, settings._replace(dropout=0.0), backward, *(stage[1:] for stage in stages))
    return Schedule(given, padded, tuple(stages), hash(kernels))


def _is_small(problem: Problem, steps: int, most_rows: int = 1024) -> bool:
    """Whether the products around the recurrence take less time than cuBLAS's calls take the host."""
    rows, weights = steps * problem.batch, problem.gates * problem.hidden * (problem.inputs + problem.hidden)
    return 0 < rows <= most_rows and rows * weights <= 1 << 28


def _for_input(problem: Problem, steps: int, arithmetic: Arithmetic, limits: Limits) -> Plan | None:
    """Every tile has the same chunk, and so the same bits."""
    is_small = _is_small(problem, steps)
    if not is_small and not problem.invariant:
        return None
    per_sm = steps * problem.batch * problem.gates * problem.hidden / limits.processors
    if arithmetic.format == FP32 and per_sm >= 2048 and not is_small:
        return _LARGE_FP32_PRODUCT
    return _LARGE_PRODUCT if per_sm >= 128 * 128 or limits.tensor_memory else _SMALL_PRODUCT


def _for_gradients(problem: Problem, steps: int) -> Plan | None:
    most_rows = 2048 if problem.has_one_sum else 1024
    if problem.gates == 3 and problem.arithmetic.format == TF32 and steps > 1:
        most_rows = 4096  # A GRU's way through cuBLAS is longer, since its gates must be turned.
    if not _is_small(problem, steps, most_rows):
        return None
    return _GRADIENTS if steps * problem.batch <= 1024 else _TALL_GRADIENTS


_SMALL_PRODUCT = Plan("direct", 32, 64, FP32_CHUNK, 4, 4)
_LARGE_FP32_PRODUCT = Plan("direct", 64, 64, FP32_CHUNK, 4, 3, transposes=True)
_LARGE_PRODUCT = Plan("direct", 128, 128, 32, 8, 3)
_GRADIENTS = Plan("direct", 32, 64, 64, 4, 3)
_TALL_GRADIENTS = Plan("direct", 32, 32, 128, 4, 3)
