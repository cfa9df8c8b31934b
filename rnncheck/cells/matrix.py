"""Mamba-2, gated linear attention and the gated delta rules: one step with a matrix for each head.

S = exp(g) * S;   u = v, or beta * (v - Sᵀk) in the delta rules;   S = S + k uᵀ;   y = Sᵀq
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rnncheck.cells import linear, mistakes
from rnncheck.cells.episodes import by_sequence
from rnncheck.cells.inputs import LayerInputs, State, Tensors
from rnncheck.cells.linear import FlaOperators, TransformersPaths, in_fp32, unit
from rnncheck.cells.protocol import PLAIN, CellFactory, Layer, Mistakes, ParallelForm, Part, Products, Sizes
from rnncheck.errors import InputError

_LONGEST_CHUNK = 4096
_LARGEST_WRITE = 2.1
"""2, and what rounding a unit key to bf16 can add."""


@dataclass(frozen=True)
class Rule(CellFactory):
    """How a head decays and how it writes."""

    name: str
    decays_by_key: bool
    """Whether each row of the state has a decay of its own, instead of one for the head."""
    delta: bool
    """Whether a write first takes out what the state already holds for its key."""

    options = ("heads", "key_size", "key_heads", "min_log_decay")

    @property
    def arrays(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("q", "k", "v", "g", "beta") if self.delta else ("q", "k", "v", "g")

    def draw_layer(self, rng: np.random.Generator, sizes: Sizes, regime: str) -> Layer:
        heads, key_size = sizes.heads or linear.HEADS, sizes.key_size or sizes.hidden
        if heads % (sizes.key_heads or heads):
            raise InputError(f"--key-heads {sizes.key_heads} does not divide the {heads} heads: set --heads.")
        return Layer(MatrixState(self, heads, key_size, sizes.hidden, sizes.key_heads, sizes.repeats), {})

    def from_arrays(self, arrays: Tensors) -> Layer:
        """The shape of g says whether the rule is this one, or the one with the other kind of decay."""
        heads, key_size, value_size = linear.head_sizes(arrays)
        q, v, g = (list(arrays[name].shape) for name in "qvg")
        if heads % q[2]:
            raise InputError(
                f"q {q} has {q[2]} heads, which do not divide the {heads} of v {v}. "
                "The axes are [B, T, heads, ...]."
            )
        by_head, by_key = [*q[:2], heads], [*q[:2], heads, key_size]
        if g not in (by_head, by_key):
            raise InputError(f"g has shape {g}, but must be {by_head}, or {by_key} for a decay by key.")
        rule = next(r for r in RULES.values() if (r.decays_by_key, r.delta) == (g == by_key, self.delta))
        repeats = max(
            count
            for count in range(1, q[2] + 1)
            if q[2] % count == 0 and all(_repeated(arrays[n], count).equal(arrays[n]) for n in "qk")
        )
        recurrence = MatrixState(rule, heads, key_size, value_size, q[2], repeats)
        if (chunk := arrays.get("chunk_size")) is not None:
            if chunk.numel() != 1 or not 1 <= chunk.item() <= _LONGEST_CHUNK:
                raise InputError(f"chunk_size must be one number, from 1 to {_LONGEST_CHUNK}.")
            recurrence.model_chunk = int(chunk)
        return Layer(recurrence, {})


MAMBA2 = Rule("mamba2", decays_by_key=False, delta=False)
GLA = Rule("gla", decays_by_key=True, delta=False)
GATED_DELTA = Rule("gated-delta", decays_by_key=False, delta=True)
KDA = Rule("kda", decays_by_key=True, delta=True)
RULES = {rule.name: rule for rule in (MAMBA2, GLA, GATED_DELTA, KDA)}


def _repeated(values: Tensor, count: int) -> Tensor:
    """`values` [..., heads, K], with each group of `count` heads set to its first."""
    return values if count == 1 else values[..., ::count, :].repeat_interleave(count, -2)


class MatrixState(linear.LinearRecurrence):
    """A recurrence with no weights, whose step takes no matrix product, as a decode kernel takes none.

    Groups of heads may share q and k. Those then have `key_heads` heads, or come with each head repeated
    `repeats` times.
    """

    gate = "g"
    model_chunk = 256
    """The length of a Mamba-2 model's own chunks: transformers' default, or the recorded one."""

    def __init__(
        self,
        rule: Rule,
        heads: int,
        key_size: int,
        value_size: int,
        key_heads: int | None = None,
        repeats: int = 1,
    ) -> None:
        self.rule, self.heads, self.key_size, self.value_size = rule, heads, key_size, value_size
        self.name, self.key_heads, self.repeats = rule.name, key_heads or heads, repeats
        self._gate_shape = (heads, key_size) if rule.decays_by_key else (heads,)
        self.inputs = (
            Part("q", (self.key_heads, key_size)),
            Part("k", (self.key_heads, key_size)),
            Part("v", (heads, value_size)),
            Part("g", self._gate_shape, keep_fp32=True),
            *[Part("beta", (heads,), keep_fp32=True)] * rule.delta,
        )
        self.state = (Part("S", (heads, key_size, value_size), keep_fp32=True, key_axis=-2),)
        self.output = Part("y", (heads, value_size))
        self.log_inputs = {"g": "decay"}

    @property
    def sizes(self) -> Mapping[str, int]:
        grouped = {"key_heads": self.key_heads} if self.key_heads < self.heads else {}
        return {"heads": self.heads, "key_size": self.key_size, "value_size": self.value_size, **grouped}

    def prepare(self, params: Tensors, inputs: Tensors, products: Products = PLAIN) -> Tensors:
        if (group := self.heads // self.key_heads) == 1:
            return inputs
        return {**inputs, **{name: inputs[name].repeat_interleave(group, -2) for name in "qk"}}

    def _log_decays(self, inputs: Tensors) -> Tensor:
        """`g` with a last axis for the keys, of size 1 where the head has one decay."""
        return inputs["g"] if self.rule.decays_by_key else inputs["g"].unsqueeze(-1)

    def step(
        self, params: Tensors, now: Tensors, state: State, products: Products = PLAIN
    ) -> tuple[Tensor, State]:
        key, written = now["k"].unsqueeze(-1), now["v"]
        memory = state[0] * self._log_decays(now).exp().unsqueeze(-1)
        if self.rule.delta:
            written = now["beta"].unsqueeze(-1) * (written - (memory * key).sum(-2))
        memory = torch.addcmul(memory, key, written.unsqueeze(-2))
        y = (memory * now["q"].unsqueeze(-1)).sum(-2)
        return y.to(now["v"].dtype), (memory,)

    def forms(self) -> Mapping[str, ParallelForm]:
        near = (linear.NEAR_SCORES,) if self.rule.decays_by_key else ()
        delta = (linear.SOLVED_KEYS, linear.SOLVED_VALUES, linear.RECALL) if self.rule.delta else ()
        products = (linear.WRITE, *delta, linear.SCORES, *near, linear.READ, linear.MIX)
        return {"chunk": ParallelForm(self._chunked, products, linear.CHUNK)}

    def _chunked(self, layer: Layer, feed: LayerInputs, products: Products) -> tuple[Tensor, State]:
        """Each episode starts a chunk of its own, as in a kernel that takes packed sequences."""
        return by_sequence(partial(self._in_chunks, products), self.prepare({}, feed.inputs), feed)

    def _in_chunks(self, products: Products, inputs: Tensors, initial: State) -> tuple[Tensor, State]:
        (state,), by_key, narrow = initial, self.rule.decays_by_key, inputs["v"].dtype
        chunks = linear.Chunks(products, inputs["v"].shape[1], state.dtype)
        times, scores = chunks.times, chunks.scores_by_key if by_key else chunks.scores_by_head
        q, k, v = (chunks.split(inputs[name]) for name in "qkv")
        decayed = chunks.decayed(self._log_decays(inputs))
        at_end = decayed[..., -1:, :]
        to_end, kept = (at_end - decayed).exp(), at_end.exp().mT
        recalling: tuple[Tensor, ...] = ()
        if self.rule.delta:  # A chunk's writes are `v - recalling @ state`, at its first state.
            beta = chunks.split(inputs["beta"].unsqueeze(-1))
            inverse = linear.inverse_of_one_plus(beta * scores(k, k, decayed))
            recalling = times(linear.SOLVED_KEYS, inverse, beta * k * decayed.exp()).unbind(2)
            v = times(linear.SOLVED_VALUES, inverse, beta * v).to(narrow).to(state.dtype)

        # A head's one decay is applied outside the products that take q and k, as kernels apply it.
        states, writes = [], []
        each_chunk = zip(k.unbind(2), v.unbind(2), to_end.unbind(2), kept.unbind(2), strict=True)
        for number, (key, written, fading, keep) in enumerate(each_chunk):
            if recalling:
                written = written - times(linear.RECALL, recalling[number], state)
            states.append(state)
            writes.append(written)
            key, written = (key * fading, written) if by_key else (key, written * fading)
            state = keep * state + times(linear.WRITE, key.mT, written)

        if by_key:
            y = times(linear.READ, q * decayed.exp(), torch.stack(states, 2))
        else:
            y = times(linear.READ, q, torch.stack(states, 2)) * decayed.exp()
        y = y + times(linear.MIX, scores(q, k, decayed), torch.stack(writes, 2))
        return chunks.joined(y).to(narrow), (state,)

    def bindings(self) -> tuple[object, ...]:
        own_chunks = (_mamba2_paths(self.model_chunk),) if self.rule == MAMBA2 else ()
        return (*_BINDINGS.get(self.rule, ()), *own_chunks)

    def known_mistakes(self) -> Mistakes:
        yield mistakes.decays_last("g", "k")
        yield mistakes.reads_first("k")
        yield mistakes.scales_queries(self.key_size)
        if self.rule.delta:
            undecayed = mistakes.with_step(_recalls_undecayed)
            yield "it takes the delta against the state before its decay", undecayed
            yield "it clamps beta to 1", mistakes.with_inputs(lambda now: {"beta": now["beta"].clamp(max=1)})
        if (group := self.heads // self.key_heads * self.repeats) > 1:
            tiled = mistakes.with_inputs(
                lambda now: {n: now[n][:, ::group].repeat(1, group, 1) for n in "qk"}
            )
            yield "it tiles the heads of q and k, where neighbouring heads share one", tiled

    def in_domain(self, inputs: Tensors) -> Tensors:
        return {**super().in_domain(inputs), **{name: _repeated(inputs[name], self.repeats) for name in "qk"}}

    def check_inputs(self, inputs: Tensors) -> None:
        super().check_inputs(inputs)
        if not self.rule.delta:
            return
        low, high = float(inputs["beta"].min()), float(inputs["beta"].max())
        if low < 0 or high > 2:  # Some models let a write flip the state's sign.
            raise InputError(
                f"beta runs from {low:.3g} to {high:.3g}, but must lie from 0 to 2. "
                "Save it after its sigmoid."
            )
        writes = inputs["beta"] * self.prepare({}, inputs)["k"].square().sum(-1)
        if (usual := float(writes.median())) > _LARGEST_WRITE:
            raise InputError(
                f"beta times the keys' squared length is typically {usual:.3g}, and past 2 a delta rule's "
                "state explodes. Save q and k after their L2 norm, which kernels often apply inside."
            )

    def draw_inputs(self, rng: np.random.Generator, steps: int, batch: int, regime: str | None) -> Tensors:
        """Unit queries and keys. Each head's gate scatters around a time constant of its own."""

        def normal(*shape: int) -> np.ndarray:
            return rng.standard_normal((steps, batch, *shape), dtype=np.float32)

        rates = 1 / linear.memories(self.heads, regime)
        if self.rule.decays_by_key:
            rates = rates[:, None] * np.geomspace(1, 8, self.key_size)
        inputs = {
            "q": unit(normal(self.key_heads, self.key_size)),
            "k": unit(normal(self.key_heads, self.key_size)),
            "v": normal(self.heads, self.value_size),
            "g": -rates * np.exp(normal(*self._gate_shape) - 0.5),
        }
        if self.rule.delta:
            inputs["beta"] = 1 / (1 + np.exp(-normal(self.heads)))
        return {name: in_fp32(values) for name, values in inputs.items()}

    def own_corners(self, rng: np.random.Generator, usual: Tensors, near_one: Tensors) -> dict[str, Tensors]:
        corners: dict[str, Tensors] = {}
        if self.rule.delta:
            keys, betas = linear.nearly_equal(rng, usual["k"]), rng.uniform(0.98, 1, usual["beta"].shape)
            corners[linear.CORRELATED] = {**near_one, "k": keys, "beta": in_fp32(betas)}
            corners["betas above 1"] = {**usual, "beta": 2 * usual["beta"]}
        # Sums near -1e9 lose their order in a parallel scan, and exp of their difference overflows.
        huge = usual["g"].clone()
        huge[linear.WIPING_STEPS] = in_fp32(-rng.uniform(1e8, 4e8, huge[linear.WIPING_STEPS].shape))
        return corners | {linear.HUGE: {**usual, "g": huge}}


def _recalls_undecayed(layer: Layer, now: Tensors, state: State) -> tuple[Tensor, State]:
    (decayed,), (written,) = (mistakes.step_without(layer, now, state, name)[1] for name in ("k", "g"))
    return mistakes.step_without(layer, now, (decayed + written - state[0],), "k", "g")


# Mamba-2 decays by exp(dt * A) and writes dt * x. With dt = 1, the log decay goes in as an A for each step,
# which transformers' torch paths broadcast. Its state is ours transposed.
def _mamba2_prefill(
    scan: Callable[..., Any], inputs: Tensors, state: State, chunk: int
) -> tuple[Tensor, State]:
    g, v = inputs["g"], inputs["v"]
    y, final = scan(
        v,
        dt=torch.ones_like(g),
        A=g,
        B=inputs["k"],
        C=inputs["q"],
        chunk_size=min(chunk, g.shape[1]),
        initial_states=state[0].mT,
        return_final_states=True,
    )
    return y, (final.mT,)


def _mamba2_decode(update: Callable[..., Any], inputs: Tensors, state: State) -> tuple[Tensor, State]:
    q, k, v, g = (inputs[name][:, 0] for name in "qkvg")
    v = v.to(k.dtype)  # Unlike prefill, decode takes the product dt * x in the model's dtype.
    updated = state[0].mT.clone(memory_format=torch.contiguous_format)
    y = update(updated, v, dt=torch.ones_like(v), A=g[..., None, None], B=k, C=q)
    return y[:, None], (updated.mT,)


def _mamba2_paths(chunk: int) -> TransformersPaths:
    prefill = ("mamba2_chunk_scan", partial(_mamba2_prefill, chunk=chunk))
    decode = ("mamba2_selective_state_update", _mamba2_decode)
    return TransformersPaths("mamba2", prefill, decode, chunk, computed_in_fp32=("v",))


# With a decay by key, fla's decayed operands stay fp32 whatever the inputs are.
_by_key = partial(FlaOperators, fp32_products=(linear.SCORES,), exact_products=(linear.NEAR_SCORES,))
_BINDINGS: dict[Rule, tuple[object, ...]] = {
    MAMBA2: (FlaOperators("simple_gla", hopper_backward=False),),
    GLA: (_by_key("gla"),),
    GATED_DELTA: (
        FlaOperators("gated_delta_rule", exact_for_fp32=(linear.SOLVED_VALUES,), recurrent_backward=False),
        TransformersPaths(
            "qwen3_next",
            ("torch_chunk_gated_delta_rule", None),
            ("torch_recurrent_gated_delta_rule", None),
            64,
            computed_in_fp32=("q", "k"),  # It normalises them itself.
        ),
    ),
    KDA: (_by_key("kda", recurrent_backward=False),),
}
