"""What the linear recurrences share: their gates, the steps of a parallel form, and library bindings."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from rnncheck import limits
from rnncheck.cells.inputs import State, Tensors
from rnncheck.cells.protocol import HardInputs, Layer, Products, Recurrence
from rnncheck.errors import InputError

HEADS = 4
CHUNK = 64

LONGEST_MEMORY = 4096
"""The steps that the slowest head takes to decay by a factor of e."""
_SHORTEST_MEMORY = {"default": 1, "slow": 1, "long-memory": 256}

NEAR_ONE, STEEP, HUGE, CORRELATED = "decays near 1", "steep decays", "huge log decays", "correlated keys"
WIPING_STEPS = slice(0, None, 3)
"""The steps that have huge log decays. Those swallow the small ones in any kernel, so no other is judged."""


class LinearRecurrence(Recurrence):
    """A recurrence whose next state is linear in the last, so that its steps can be taken in parallel."""

    is_linear = True
    _gate_limit: float | None = None

    def log_decay_per_gate(self, params: Tensors) -> float:
        """The log decay for a `gate` of 1, where the state decays fastest."""
        return 1.0

    def with_log_decays(self, params: Tensors, inputs: Tensors, log_decays: Tensor) -> Tensors:
        assert self.gate is not None
        gates = log_decays / self.log_decay_per_gate(params)
        return {**inputs, self.gate: gates.expand_as(inputs[self.gate])}

    def bounded(self, params: Tensors, min_log_decay: float) -> Self:
        bounded = copy.copy(self)
        bounded.steepest_log_decay = max(self.steepest_log_decay, min_log_decay)
        # A little inside, so that rounding to fp32 crosses no kernel's own test of the bound.
        bounded._gate_limit = float(
            np.float32((1 - 2**-22) * min_log_decay / self.log_decay_per_gate(params))
        )
        return bounded

    def in_domain(self, inputs: Tensors) -> Tensors:
        if self.gate is None or self._gate_limit is None:
            return inputs
        bound = {"min" if self._gate_limit < 0 else "max": self._gate_limit}
        return {**inputs, self.gate: inputs[self.gate].clamp(**bound)}

    def check_inputs(self, inputs: Tensors) -> None:
        if self.gate is None:
            return
        gates = inputs[self.gate]
        if self.gate in self.log_inputs and (largest := float(gates.max())) > 0:
            is_decay = gates.min() >= 0 and largest <= 1
            hint = (
                "It looks like the decay itself: save its log."
                if is_decay
                else "Save it after its activation."
            )
            raise InputError(
                f"{self.gate} is the natural log of the decay, so it cannot be positive, "
                f"but reaches {largest:.3g}. {hint}"
            )
        if self._gate_limit and (gates / self._gate_limit).max() > 1 + 1e-6:
            raise InputError(
                f"{self.gate} gives log decays below --min-log-decay. Lower that, or leave it out."
            )

    def corners(
        self, params: Tensors, rng: np.random.Generator, steps: int, batch: int
    ) -> dict[str, HardInputs]:
        """The corners of any cell that has a `gate`, and those of `own_corners`."""
        assert self.gate is not None
        usual = self.draw_inputs(rng, steps, batch, None)
        shape = usual[self.gate].shape
        near_one = self.with_log_decays(params, usual, in_fp32(-rng.uniform(1e-5, 1e-4, shape)))
        # Runs of steep decays overflow exp(-Σg), and the slow ones after them cancel in Σg.
        in_run = (np.arange(steps) // 24 % 2 == 0).reshape(-1, *[1] * (len(shape) - 1))
        is_steep = rng.random(shape) < np.where(in_run, 0.9, 0.05)
        log_decays = np.where(is_steep, self.steepest_log_decay * rng.uniform(0.3, 1, shape), -1e-3)
        steep = self.with_log_decays(params, usual, in_fp32(log_decays))
        corners = {NEAR_ONE: near_one, STEEP: steep, **self.own_corners(rng, usual, near_one)}
        return {
            name: HardInputs(Layer(self, params), inputs, WIPING_STEPS if name == HUGE else slice(None))
            for name, inputs in corners.items()
        }

    def own_corners(self, rng: np.random.Generator, usual: Tensors, near_one: Tensors) -> dict[str, Tensors]:
        """More corners' inputs [T, B, ...], made from usual ones or from those with decays near 1."""
        return {}


def memories(count: int, regime: str | None) -> np.ndarray:
    """`count` time constants in steps, from the longest down, evenly spread in their logarithm."""
    if regime is not None and regime not in _SHORTEST_MEMORY:
        raise InputError(
            f"a linear recurrence has no {regime} regime: its regimes are {', '.join(_SHORTEST_MEMORY)}."
        )
    return np.geomspace(LONGEST_MEMORY, _SHORTEST_MEMORY[regime or "default"], count)


def in_fp32(values: np.ndarray) -> Tensor:
    return torch.from_numpy(values.astype(np.float32))


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def nearly_equal(rng: np.random.Generator, keys: Tensor) -> Tensor:
    """Unit keys [T, B, ...] that differ from step to step by only a tenth of these."""
    return in_fp32(unit(unit(rng.standard_normal(keys.shape[1:])) + 0.1 * keys.numpy()))


def head_sizes(arrays: Tensors) -> tuple[int, int, int]:
    """The heads, K and V of an inputs file's q, k and v."""
    for name, last in (("q", "K"), ("k", "K"), ("v", "V")):
        if arrays[name].ndim != 4 or not arrays[name].numel():
            raise InputError(
                f"{name} has shape {list(arrays[name].shape)}, but must be [B, T, heads, {last}]."
            )
    key_size, (heads, value_size) = arrays["q"].shape[3], arrays["v"].shape[2:]
    if heads > limits.HEADS or max(key_size, value_size) > limits.HIDDEN:
        raise InputError(
            f"it has {heads} heads of {key_size} by {value_size}, "
            f"and the limits are {limits.HEADS} and {limits.HIDDEN}."
        )
    return heads, key_size, value_size


# The steps of parallel forms.


def associative_scan(keep: Tensor, add: Tensor, state: Tensor) -> Tensor:
    """Every state [B, T, ...] of h = keep * h + add.

    Each round composes every step with the one `reach` before it, and so doubles what it covers.
    """
    reach, features = 1, (0, 0) * (add.ndim - 2)
    while reach < add.shape[1]:
        add = add + keep * pad(add[:, :-reach], (*features, reach, 0))
        keep = keep * pad(keep[:, :-reach], (*features, reach, 0), value=1.0)
        reach *= 2
    return keep * state[:, None] + add


SCORES, NEAR_SCORES, SOLVED_KEYS, SOLVED_VALUES = "scores", "near scores", "solved keys", "solved values"
RECALL, WRITE, READ, MIX = "recall", "write", "read", "mix"

_NEAR = 16
"""The size of the blocks within which kernels score steps apart from the rest, where decays differ by key."""
_WIPES = -200.0
"""A log decay that leaves nothing of a state. Steeper ones would only swamp the others in a sum."""


@dataclass(frozen=True)
class Chunks:
    """The parts of a chunked form, on tensors [B, heads, chunks, steps in a chunk, features].

    Gates, sums and the state are never narrower than fp32.
    """

    products: Products
    steps: int
    dtype: torch.dtype

    def split(self, values: Tensor) -> Tensor:
        """`values` [B, T, heads, features] in chunks, padded with zeros."""
        size = min(CHUNK, 1 << (self.steps - 1).bit_length())
        by_head = values.to(self.dtype).transpose(1, 2)
        return pad(by_head, (0, 0, 0, -self.steps % size)).unflatten(2, (-1, size))

    def joined(self, chunks: Tensor) -> Tensor:
        return chunks.flatten(2, 3)[:, :, : self.steps].transpose(1, 2)

    def decayed(self, log_decays: Tensor) -> Tensor:
        """The sums of the log decays from the start of each chunk."""
        return self.split(log_decays).clamp(min=_WIPES).cumsum(-2)

    def times(self, name: str, left: Tensor, right: Tensor) -> Tensor:
        return self.products.apply(name, torch.matmul, left, right).to(left.dtype)

    def scores_by_head(self, rows: Tensor, keys: Tensor, decayed: Tensor) -> Tensor:
        """Σ rows[i] · keys[j] · exp(decayed[i] - decayed[j]) where j ≤ i, and zero elsewhere."""
        size = rows.shape[-2]
        later = torch.ones(size, size, dtype=torch.bool, device=rows.device).triu(1)
        return self.times(SCORES, rows, keys.mT) * (decayed - decayed.mT).masked_fill(later, -torch.inf).exp()

    def scores_by_key(self, rows: Tensor, keys: Tensor, decayed: Tensor) -> Tensor:
        """The same for a decay by key. Blocks on the diagonal are joined in pairs until one is left.

        The decay from one block to the next is split where they meet, so no exponent is ever positive.
        """
        blocks = (rows * keys).sum(-1)[..., None, None]
        while blocks.shape[-3] > 1:
            size = blocks.shape[-1]
            (_, late_rows), (early_keys, _), (early, late) = (
                values.unflatten(-2, (-1, 2, size)).unbind(-3) for values in (rows, keys, decayed)
            )
            meeting = late[..., :1, :]
            across = self.times(
                NEAR_SCORES if size < _NEAR else SCORES,
                late_rows * (late - meeting).exp(),
                (early_keys * (meeting - early).exp()).mT,
            )
            first, second = blocks.unflatten(-3, (-1, 2)).unbind(-3)
            blocks = torch.cat([pad(first, (0, size)), torch.cat([across, second], -1)], -2)
        return blocks.squeeze(-3)


def inverse_of_one_plus(lower: Tensor) -> Tensor:
    """(I + L)⁻¹, where L is the part of `lower` below the diagonal."""
    identity = torch.eye(lower.shape[-1], dtype=lower.dtype, device=lower.device)
    return torch.linalg.solve_triangular(lower, identity, upper=False, unitriangular=True)


# Library bindings.


@dataclass(frozen=True)
class FlaOperators:
    """A cell's binding to flash-linear-attention, as fla-core 0.6.2 has it."""

    package: str
    """The package below `fla.ops`, whose operators have this name after `chunk_` and `fused_recurrent_`."""
    fp32_products: tuple[str, ...] = ()
    """The chunked form's products whose operands stay fp32 when the inputs have 16 bits."""
    exact_products: tuple[str, ...] = ()
    """The products that take no tensor core."""
    exact_for_fp32: tuple[str, ...] = ()
    """The products that take none when the inputs are fp32."""
    is_emulated: bool = True
    """Whether our chunked form, in that arithmetic, has been measured to err as the kernels do."""
    recurrent_backward: bool = True
    hopper_backward: bool = True
    """Whether the chunked operator has a backward pass on Hopper GPUs under a Triton older than 3.7.1."""


TransformersCall = Callable[[Callable[..., Any], Tensors, State], tuple[Tensor, State]]
"""A call to one of transformers' functions, on our inputs and weights by name and on our state."""


@dataclass(frozen=True)
class TransformersPaths:
    """A cell's binding to a model in transformers: two functions by name, each with the way to call it.

    A function in fla's convention needs none.
    """

    model: str
    prefill: tuple[str, TransformersCall | None]
    decode: tuple[str, TransformersCall | None]
    chunk: int | None
    notes: tuple[str, ...] = ()
    computed_in_fp32: tuple[str, ...] = ()
    """The cell's inputs that the functions work out for themselves, and so never round to 16 bits."""
