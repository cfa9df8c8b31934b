"""Mamba's selective scan (Gu and Dao, 2023): D channels, each with a state of N values.

h = exp(dt A) h + dt x B;   y = h C,   where x and dt are [D], B and C are [N], and the weight A is [D, N]

dt is taken after its softplus. The skip connection and the output gate are outside the recurrence.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from rnncheck import limits
from rnncheck.cells import linear, mistakes
from rnncheck.cells.episodes import by_sequence
from rnncheck.cells.inputs import LayerInputs, State, Tensors
from rnncheck.cells.protocol import PLAIN, CellFactory, Layer, Mistakes, ParallelForm, Part, Products, Sizes
from rnncheck.errors import InputError

_STATE_SIZE = 16


class Mamba1(linear.LinearRecurrence):
    name, gate = "mamba1", "dt"
    weights_are_inputs = True

    def __init__(self, channels: int, state_size: int) -> None:
        self.channels, self.state_size = channels, state_size
        self.inputs = (
            Part("x", (channels,)),
            Part("dt", (channels,), keep_fp32=True),
            Part("B", (state_size,)),
            Part("C", (state_size,)),
        )
        self.state = (Part("h", (channels, state_size), keep_fp32=True),)
        self.output = Part("y", (channels,))

    @property
    def sizes(self) -> Mapping[str, int]:
        return {"key_size": self.state_size}

    def step(
        self, params: Tensors, now: Tensors, state: State, products: Products = PLAIN
    ) -> tuple[Tensor, State]:
        keep, add = _coefficients(params, now)
        h = keep * state[0] + add
        return _read(h, now), (h,)

    def forms(self) -> Mapping[str, ParallelForm]:
        return {"chunk": ParallelForm(_chunked, chunk=linear.CHUNK)}

    def bindings(self) -> tuple[object, ...]:
        prefill, decode = ("mamba_selective_scan", _prefill), ("mamba_selective_state_update", _decode)
        note = f"its prefill takes no initial state, so {self.state_size} steps are put first that write one"
        return (linear.TransformersPaths("mamba", prefill, decode, None, (note,)),)

    def known_mistakes(self) -> Mistakes:
        yield mistakes.reads_first("B")
        twice = mistakes.with_inputs(lambda now: {"dt": softplus(now["dt"])})
        yield "it applies softplus to dt, which has had it already", twice
        yield "it takes A for A_log, and applies -exp to it", mistakes.with_params(lambda _, a: -a.exp())
        yield mistakes.swaps("B", "C")
        yield "it leaves dt out of the write", mistakes.with_inputs(lambda now: {"x": now["x"] / now["dt"]})

    def log_decay_per_gate(self, params: Tensors) -> float:
        return float(params["A"].min())

    def check_inputs(self, inputs: Tensors) -> None:
        if (lowest := float(inputs["dt"].min())) < 0:
            raise InputError(f"dt cannot be negative, but reaches {lowest:.3g}. Save it after its softplus.")
        super().check_inputs(inputs)

    def draw_inputs(self, rng: np.random.Generator, steps: int, batch: int, regime: str | None) -> Tensors:
        """Each channel's dt scatters around a size of its own, and x makes up for that size."""

        def normal(size: int) -> np.ndarray:
            return rng.standard_normal((steps, batch, size), dtype=np.float32)

        memories = linear.memories(self.channels, regime)
        inputs = {
            "x": normal(self.channels) * np.sqrt(memories),
            "dt": np.exp(normal(self.channels) - 0.5) / memories,
            "B": normal(self.state_size),
            "C": normal(self.state_size),
        }
        return {name: linear.in_fp32(values) for name, values in inputs.items()}


def _coefficients(params: Tensors, inputs: Tensors) -> tuple[Tensor, Tensor]:
    """One step or many, as h = keep * h + add."""
    dt = inputs["dt"].unsqueeze(-1)
    return (dt * params["A"]).exp(), dt * inputs["x"].unsqueeze(-1) * inputs["B"].unsqueeze(-2)


def _read(h: Tensor, inputs: Tensors) -> Tensor:
    return (h * inputs["C"].unsqueeze(-2)).sum(-1).to(inputs["x"].dtype)


def _chunked(layer: Layer, feed: LayerInputs, products: Products) -> tuple[Tensor, State]:
    """An associative scan within each chunk, as in Mamba's own kernel."""

    def run(inputs: Tensors, state: State) -> tuple[Tensor, State]:
        (h,), outputs = state, []
        for pieces in zip(*(values.split(linear.CHUNK, 1) for values in inputs.values()), strict=True):
            chunk = dict(zip(inputs, pieces, strict=True))
            states = linear.associative_scan(*_coefficients(layer.params, chunk), h)
            outputs.append(_read(states, chunk))
            h = states[:, -1]
        return torch.cat(outputs, 1), (h,)

    return by_sequence(run, feed.inputs, feed)


_TINY = 2.0**-40
"""A dt too small to decay anything. It is a power of two, so scaling by it is exact."""


def _prefill(scan: Callable[..., Any], inputs: Tensors, state: State) -> tuple[Tensor, State]:
    """transformers' scan starts from zeros. So N steps come first, of which step n writes h[:, n]."""
    (h,), (x, dt, b, c) = state, (inputs[name].mT for name in ("x", "dt", "B", "C"))
    size = h.shape[-1]
    picks = torch.eye(size, device=h.device).expand(len(h), -1, -1)
    after = partial(torch.cat, dim=-1)
    y, final = scan(
        after([torch.ones_like(h, dtype=x.dtype), x]),
        after([h * _TINY, dt]),
        inputs["A"],
        after([picks / _TINY, b.float()]),
        after([picks.to(c.dtype), c]),
        return_last_state=True,
    )
    return y[..., size:].mT, (final,)


def _decode(update: Callable[..., Any], inputs: Tensors, state: State) -> tuple[Tensor, State]:
    x, dt, b, c = (inputs[name][:, 0] for name in ("x", "dt", "B", "C"))
    updated = state[0].clone()
    return update(updated, x, dt, inputs["A"], b, c)[:, None], (updated,)


class _Factory(CellFactory):
    options = ("key_size", "min_log_decay")
    arrays = ("x", "dt", "B", "C", "A")

    def draw_layer(self, rng: np.random.Generator, sizes: Sizes, regime: str) -> Layer:
        """Mamba's own A, which is -1 to -N in each channel, moved a little as training moves it."""
        size = sizes.key_size or _STATE_SIZE
        rates = np.arange(1, size + 1) * np.exp(0.2 * rng.standard_normal((sizes.hidden, size)))
        return Layer(Mamba1(sizes.hidden, size), {"A": linear.in_fp32(-rates)})

    def from_arrays(self, arrays: Tensors) -> Layer:
        rates = arrays["A"]
        if rates.ndim != 2 or not rates.numel() or max(rates.shape) > limits.HIDDEN:
            raise InputError(
                f"A has shape {list(rates.shape)}, but must be [D, N], each up to {limits.HIDDEN}."
            )
        if rates.max() > 0 or not rates.any():
            raise InputError(f"A must be negative, but reaches {rates.max():.3g}. Save -exp(A_log).")
        return Layer(Mamba1(*rates.shape), {"A": rates})


MAMBA1 = _Factory()
