"""Mamba-2, gated linear attention and the gated delta rules: one step with a matrix for each head.

S = exp(g) * S;   u = v, or beta * (v - Sᵀk) in the delta rules;   S = S + k uᵀ;   y = Sᵀq
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rnncheck.cells.inputs import State, Tensors
from rnncheck.cells.linear import (
    CORRELATED,
    NEAR_ONE,
    STEEP,
    STEEPEST_LOG_DECAY,
    LinearRecurrence,
    in_fp32,
    memories,
)
from rnncheck.cells.protocol import PLAIN, CellFactory, Layer, Part, Products, Sizes

_HEADS = 4


@dataclass(frozen=True)
class Rule(CellFactory):
    """How a head decays and how it writes."""

    name: str
    decays_by_key: bool
    """Each row of the state has a decay of its own, instead of one for the head."""
    delta: bool
    """A write first takes out what the state already holds for its key."""

    def draw_layer(self, rng: np.random.Generator, sizes: Sizes, regime: str) -> Layer:
        return self.layer(sizes.heads or _HEADS, sizes.key_size or sizes.hidden, sizes.hidden)

    def layer(self, heads: int, key_size: int, value_size: int) -> Layer:
        return Layer(MatrixState(self, heads, key_size, value_size), {})


MAMBA2 = Rule("mamba2", decays_by_key=False, delta=False)
GLA = Rule("gla", decays_by_key=True, delta=False)
GATED_DELTA = Rule("gated-delta", decays_by_key=False, delta=True)
KDA = Rule("kda", decays_by_key=True, delta=True)
RULES = {rule.name: rule for rule in (MAMBA2, GLA, GATED_DELTA, KDA)}


class MatrixState(LinearRecurrence):
    """It has no weights. Like a decode kernel, its step takes no matrix product."""

    def __init__(self, rule: Rule, heads: int, key_size: int, value_size: int) -> None:
        self.rule, self.heads, self.key_size, self.value_size = rule, heads, key_size, value_size
        self.name = rule.name
        self._gate_shape = (heads, key_size) if rule.decays_by_key else (heads,)
        self.inputs = (
            Part("q", (heads, key_size)),
            Part("k", (heads, key_size)),
            Part("v", (heads, value_size)),
            Part("g", self._gate_shape, keep_fp32=True),
            *[Part("beta", (heads,), keep_fp32=True)] * rule.delta,
        )
        self.state = (Part("S", (heads, key_size, value_size), keep_fp32=True),)
        self.output = Part("y", (heads, value_size))
        self.log_inputs = {"g": "decay"}

    @property
    def sizes(self) -> Mapping[str, int]:
        return {"heads": self.heads, "key_size": self.key_size, "value_size": self.value_size}

    def log_decays(self, inputs: Tensors) -> Tensor:
        """`g` with a last axis for the keys, of size 1 where the head has one decay."""
        return inputs["g"] if self.rule.decays_by_key else inputs["g"].unsqueeze(-1)

    def step(
        self, params: Tensors, now: Tensors, state: State, products: Products = PLAIN
    ) -> tuple[Tensor, State]:
        key, written = now["k"].unsqueeze(-1), now["v"]
        memory = state[0] * self.log_decays(now).exp().unsqueeze(-1)
        if self.rule.delta:
            written = now["beta"].unsqueeze(-1) * (written - (memory * key).sum(-2))
        memory = torch.addcmul(memory, key, written.unsqueeze(-2))
        y = (memory * now["q"].unsqueeze(-1)).sum(-2)
        return y.to(now["v"].dtype), (memory,)

    def draw_inputs(self, rng: np.random.Generator, steps: int, batch: int, regime: str | None) -> Tensors:
        """Unit queries and keys. Each head's gate scatters around a time constant of its own."""

        def normal(*shape: int) -> np.ndarray:
            return rng.standard_normal((steps, batch, *shape), dtype=np.float32)

        rates = 1 / memories(self.heads, regime)
        if self.rule.decays_by_key:
            rates = rates[:, None] * np.geomspace(1, 8, self.key_size)
        inputs = {
            "q": _unit(normal(self.heads, self.key_size)),
            "k": _unit(normal(self.heads, self.key_size)),
            "v": normal(self.heads, self.value_size),
            "g": -rates * np.exp(normal(*self._gate_shape) - 0.5),
        }
        if self.rule.delta:
            inputs["beta"] = 1 / (1 + np.exp(-normal(self.heads)))
        return {name: in_fp32(values) for name, values in inputs.items()}

    def corners(
        self, params: Tensors, rng: np.random.Generator, steps: int, batch: int
    ) -> dict[str, tuple[Layer, Tensors]]:
        usual = self.draw_inputs(rng, steps, batch, None)
        gates = usual["g"].shape
        near_one = in_fp32(-rng.uniform(1e-5, 1e-4, gates))
        # Stretches of steep decays overflow exp(-Σg), and the slow ones after them cancel in Σg.
        in_stretch = (np.arange(steps) // 24 % 2 == 0).reshape(-1, *[1] * (len(gates) - 1))
        is_steep = rng.random(gates) < np.where(in_stretch, 0.9, 0.05)
        steep = np.where(is_steep, STEEPEST_LOG_DECAY * rng.uniform(0.3, 1, gates), -1e-3)
        changes = {NEAR_ONE: {"g": near_one}, STEEP: {"g": in_fp32(steep)}}
        if self.rule.delta:
            shared = _unit(rng.standard_normal(usual["k"].shape[1:]))
            changes[CORRELATED] = {
                "k": in_fp32(_unit(shared + 0.1 * usual["k"].numpy())),
                "beta": in_fp32(rng.uniform(0.98, 1, usual["beta"].shape)),
                "g": near_one,
            }
        return {name: (Layer(self, params), {**usual, **changed}) for name, changed in changes.items()}


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
