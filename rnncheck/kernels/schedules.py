"""The schedule of a pass: its padding, and for each layer the plans of the recurrence and of its products.

A schedule follows from shapes and settings alone. It is kept, since a small call is bound by the host.
"""

from functools import lru_cache
from typing import NamedTuple

from rnncheck.formats.modes import BF16, FP16, FP32, TF32, Arithmetic, Mode
from rnncheck.kernels import plans
from rnncheck.kernels.plans import FP32_CHUNK, Kind, Limits, Plan, Problem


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
        padded = Sizes(plans.padded_hidden(inputs), units)  # x is padded only where all is copied anyway.
    arithmetic, library = settings.mode.kernel, settings.projection.library
    invariant, one_step = settings.invariant and not backward, steps == 1 and not has_stored
    rows, stages = steps * batch, []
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
        if not one_step and _cublas_may_skip_tf32(problem, rows, library) and not _is_small(problem, rows):
            problem = problem._replace(mixed=True)
        products = (_for_gradients if backward else _for_input)(problem, rows, library, limits)
        products = None if forced and not invariant else products
        stages.append(Stage(problem, plans.choose(problem, limits), products))
    kernels = (width, padded, settings._replace(dropout=0.0), backward, *(stage[1:] for stage in stages))
    return Schedule(given, padded, tuple(stages), hash(kernels))


def _weight_count(problem: Problem) -> int:
    return problem.gates * problem.hidden * (problem.inputs + problem.hidden)


def _is_small(problem: Problem, rows: int) -> bool:
    """Whether the products around the recurrence take less time than cuBLAS's calls take the host."""
    return 0 < rows <= 1024 and rows * _weight_count(problem) <= 1 << 28


def _most_terms(problem: Problem, arithmetic: Arithmetic) -> int:
    """Up to how many rows times weights our products keep up with cuBLAS's, as measured on Hopper."""
    inputs, hidden = problem.inputs, problem.hidden
    if inputs % 4:  # Loads are slow then. In TF32, cuBLAS may also keep x's gradient in fp32, and err less.
        return 0 if arithmetic.format == TF32 else 1 << 27
    if inputs > 2 * hidden:
        return 1 << 28
    if arithmetic.format == FP32 or hidden % 32:
        return 1 << 29
    return 1 << 31 if problem.backward and inputs <= 64 and hidden < 128 else 3 << 28


def _is_narrow(problem: Problem, rows: int, arithmetic: Arithmetic, limits: Limits) -> bool:
    """Whether many rows meet so few weights that our kernels can spare the host cuBLAS's calls at no cost."""
    keeps_up = rows * _weight_count(problem) <= _most_terms(problem, arithmetic)
    return keeps_up and 1024 < rows <= 1 << 16 and plans.is_like_hopper(limits)


def _cublas_may_skip_tf32(problem: Problem, rows: int, arithmetic: Arithmetic) -> bool:
    """Whether its input product may be fp32. It then errs far less than ours, which must not replace it."""
    width = problem.gates * problem.hidden
    is_aligned = problem.inputs % 4 == width % 4 == 0
    return arithmetic.format == TF32 and not (is_aligned and width >= 48 and rows * problem.inputs > 1 << 17)


def _for_input(problem: Problem, rows: int, arithmetic: Arithmetic, limits: Limits) -> Plan | None:
    """The tile of our own input product, or None. Every tile has the same chunk, and so the same bits."""
    is_small = _is_small(problem, rows)
    has_tensor_cores = arithmetic.format != FP32 and not _cublas_may_skip_tf32(problem, rows, arithmetic)
    is_tall = has_tensor_cores and problem.inputs <= 256 and _is_narrow(problem, rows, arithmetic, limits)
    if not (is_small or is_tall or problem.invariant):
        return None
    per_sm = rows * problem.gates * problem.hidden / limits.processors
    if arithmetic.format == FP32 and per_sm >= 2048 and not is_small:
        return _LARGE_FP32_PRODUCT
    if per_sm >= 128 * 128 or limits.tensor_memory:
        return _LARGE_PRODUCT
    return _TALL_PRODUCT if is_tall else _SMALL_PRODUCT


def _for_gradients(problem: Problem, rows: int, arithmetic: Arithmetic, limits: Limits) -> Plan | None:
    """The tile of our own kernel for the gradients, or None."""
    if not _is_narrow(problem, rows, arithmetic, limits):
        return _GRADIENTS if _is_small(problem, rows) else None
    has_wide_loads = problem.inputs % 4 == problem.hidden % 4 == 0
    return _16_BIT_TALL_GRADIENTS if arithmetic.format in (FP16, BF16) and has_wide_loads else _TALL_GRADIENTS


_SMALL_PRODUCT = Plan("direct", 32, 64, FP32_CHUNK, 4, 4)
_TALL_PRODUCT = Plan("direct", 64, 64, 32, 4, 3)
_LARGE_FP32_PRODUCT = Plan("direct", 64, 64, FP32_CHUNK, 4, 3, transposes=True)
_LARGE_PRODUCT = Plan("direct", 128, 128, 32, 8, 3)
_GRADIENTS = Plan("direct", 32, 64, 64, 4, 3)
_TALL_GRADIENTS = Plan("direct", 32, 64, 32, 4, 3, span=512)
_16_BIT_TALL_GRADIENTS = Plan("direct", 64, 64, 32, 4, 3, span=512)
