"""RWKV-7 (Peng et al., 2025): a matrix for each head, whose transition is diagonal plus rank one.

S = exp(g) * S + b (aᵀS) + k vᵀ, with the old S in both terms;   y = Sᵀq

In the model, a is minus a unit key, and b is that key times a learning rate from 0 to 1 for each feature.
"""

import math
from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from rnncheck.cells import linear, mistakes
from rnncheck.cells.episodes import by_sequence
from rnncheck.cells.inputs import LayerInputs, State, Tensors
from rnncheck.cells.linear import MIX, READ, RECALL, SOLVED_KEYS, SOLVED_VALUES, WRITE, in_fp32, unit
from rnncheck.cells.protocol import PLAIN, CellFactory, Layer, Mistakes, ParallelForm, Part, Products, Sizes
from rnncheck.errors import InputError

_PRODUCTS = (WRITE, SOLVED_KEYS, SOLVED_VALUES, RECALL, linear.SCORES, linear.NEAR_SCORES, READ, MIX)


class Rwkv7(linear.LinearRecurrence):
    name, gate = "rwkv7", "g"
    # The model's g is this times a sigmoid, and its kernels rely on that.
    steepest_log_decay = -math.exp(-0.5)

    def __init__(self, heads: int, key_size: int, value_size: int) -> None:
        self.heads, self.key_size, self.value_size = heads, key_size, value_size
        self.inputs = tuple(
            Part(name, (heads, value_size if name == "v" else key_size), keep_fp32=name == "g")
            for name in "qkvgab"
        )
        self.state = (Part("S", (heads, key_size, value_size), keep_fp32=True, key_axis=-2),)
        self.output = Part("y", (heads, value_size))
        self.log_inputs = {"g": "decay"}

    @property
    def sizes(self) -> Mapping[str, int]:
        return {"heads": self.heads, "key_size": self.key_size, "value_size": self.value_size}

    def step(
        self, params: Tensors, now: Tensors, state: State, products: Products = PLAIN
    ) -> tuple[Tensor, State]:
        q, k, g, a, b = (now[name].unsqueeze(-1) for name in "qkgab")
        recalled = (state[0] * a).sum(-2, keepdim=True)
        memory = torch.addcmul(state[0] * g.exp() + b * recalled, k, now["v"].unsqueeze(-2))
        return (memory * q).sum(-2).to(now["v"].dtype), (memory,)

    def forms(self) -> Mapping[str, ParallelForm]:
        return {"chunk": ParallelForm(_chunked, _PRODUCTS, linear.CHUNK)}

    def bindings(self) -> tuple[object, ...]:
        return (linear.FlaOperators("rwkv7", is_emulated=False, recurrent_backward=False),)

    def known_mistakes(self) -> Mistakes:
        yield mistakes.decays_last("g", "k", "b")
        yield mistakes.reads_first("k", "b")
        yield mistakes.scales_queries(self.key_size)
        yield "it takes aᵀS from the state after its decay", mistakes.with_step(_recalls_decayed)
        yield mistakes.swaps("a", "b")
        yield "it takes the opposite sign for a", mistakes.with_inputs(lambda now: {"a": -now["a"]})
        twice = mistakes.with_inputs(lambda now: {"g": -now["g"].exp()})
        yield "it decays by exp(-exp(g)), where g is the log decay already", twice

    def check_inputs(self, inputs: Tensors) -> None:
        super().check_inputs(inputs)
        if not -2.1 <= (usual := float((inputs["a"] * inputs["b"]).sum(-1).median())) <= 0.1:
            raise InputError(
                f"a·b is typically {usual:.3g}, and outside -2 to 0 the state explodes. "
                "Save a as minus the unit key, and b as that key times the learning rate."
            )

    def draw_inputs(self, rng: np.random.Generator, steps: int, batch: int, regime: str | None) -> Tensors:
        """Gates as the model forms them, around a time constant for each head and key."""

        def normal(size: int = self.key_size) -> np.ndarray:
            return rng.standard_normal((steps, batch, self.heads, size), dtype=np.float32)

        memories = linear.memories(self.heads, regime)[:, None] / np.geomspace(1, 8, self.key_size)
        keys, learning_rates = unit(normal()), 1 / (1 + np.exp(-normal()))
        removed = unit(keys + 0.3 * unit(normal()))
        inputs = {
            "q": unit(normal()),
            "k": keys * learning_rates,
            "v": normal(self.value_size),
            "g": Rwkv7.steepest_log_decay / (1 + memories * np.exp(-normal())),
            "a": -removed,
            "b": removed * learning_rates,
        }
        return {name: in_fp32(values) for name, values in inputs.items()}

    def own_corners(self, rng: np.random.Generator, usual: Tensors, near_one: Tensors) -> dict[str, Tensors]:
        keys = linear.nearly_equal(rng, usual["a"])
        return {linear.CORRELATED: {**near_one, "k": keys, "a": -keys, "b": 0.99 * keys}}


def _chunked(layer: Layer, feed: LayerInputs, products: Products) -> tuple[Tensor, State]:
    return by_sequence(partial(_in_chunks, products), feed.inputs, feed)


def _in_chunks(products: Products, inputs: Tensors, initial: State) -> tuple[Tensor, State]:
    """Each step writes k vᵀ and b uᵀ, where u = Sᵀa. A chunk's u are found by one triangular solve."""
    (state,) = initial
    chunks = linear.Chunks(products, inputs["v"].shape[1], state.dtype)
    times, scores = chunks.times, chunks.scores_by_key
    q, k, v, a, b = (chunks.split(inputs[name]) for name in "qkvab")
    decayed = chunks.decayed(inputs["g"])

    def a_step_later(values: Tensor) -> Tensor:
        return pad(values, (0, 0, 1, -1))

    # a reads the state that the step before it left.
    next_a = a.roll(-1, -2)
    inverse = linear.inverse_of_one_plus(-a_step_later(scores(next_a, b, decayed)))
    of_state = times(SOLVED_KEYS, inverse, a * a_step_later(decayed).exp())
    of_values = times(SOLVED_VALUES, inverse, times(MIX, a_step_later(scores(next_a, k, decayed)), v))

    at_end = decayed[..., -1:, :]
    to_end = (at_end - decayed).exp()
    states, recalls = [], []
    each_chunk = (of_state, of_values, b * to_end, times(WRITE, (k * to_end).mT, v), at_end.exp().mT)
    for recalling, known, fading_b, written, keep in zip(*(x.unbind(2) for x in each_chunk), strict=True):
        states.append(state)
        recalls.append(known + times(RECALL, recalling, state))
        state = keep * state + written + times(WRITE, fading_b.mT, recalls[-1])

    y = times(READ, q * decayed.exp(), torch.stack(states, 2)) + times(MIX, scores(q, k, decayed), v)
    y = y + times(MIX, scores(q, b, decayed), torch.stack(recalls, 2))
    return chunks.joined(y).to(inputs["v"].dtype), (state,)


def _recalls_decayed(layer: Layer, now: Tensors, state: State) -> tuple[Tensor, State]:
    _, decayed = mistakes.step_without(layer, now, state, "k", "b")
    return mistakes.step_without(layer, now, decayed, "g")


class _Factory(CellFactory):
    options = ("heads", "key_size", "min_log_decay")
    arrays = ("q", "k", "v", "g", "a", "b")

    def draw_layer(self, rng: np.random.Generator, sizes: Sizes, regime: str) -> Layer:
        return Layer(Rwkv7(sizes.heads or linear.HEADS, sizes.key_size or sizes.hidden, sizes.hidden), {})

    def from_arrays(self, arrays: Tensors) -> Layer:
        return Layer(Rwkv7(*linear.head_sizes(arrays)), {})


RWKV7 = _Factory()
