"""Random layers, run through the kernels and through torch's own cell modules."""

from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import torch

from rnncheck.precision.modes import MODES

MODULES = {"gru": torch.nn.GRUCell, "lstm": torch.nn.LSTMCell}
WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


@dataclass
class Layer:
    cell: str
    leaves: dict[str, torch.Tensor]
    resets: torch.Tensor | None
    cotangents: list[torch.Tensor]


def draw(cell, B, T, H, *, inputs=5, bias=True, resets=0.2, stored=False, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator).to(device)

    parts = "hc" if cell == "lstm" else "h"
    width = (len(parts) + 2) * H
    leaves = {
        "x": normal(B, T, inputs),
        "weight_ih": normal(width, inputs) * inputs**-0.5,
        "weight_hh": normal(width, H) * H**-0.5,
    }
    if bias:
        leaves |= {"bias_ih": normal(width) * 0.3, "bias_hh": normal(width) * 0.3}
    leaves |= {f"initial_{part}": normal(B, H) for part in parts}
    if stored:
        leaves |= {f"stored_{part}": normal(B, T, H) for part in parts}
    marks = (torch.rand(B, T, generator=generator) < resets).to(device) if resets else None
    return Layer(cell, leaves, marks, [normal(B, T, H), *(normal(B, H) for _ in parts)])


def _evaluate(layer, function, dtype, gradients=True):
    leaves = {name: leaf.detach().to(dtype).requires_grad_(gradients) for name, leaf in layer.leaves.items()}

    def named(*prefixes):
        return tuple(leaf for name, leaf in leaves.items() if name.startswith(prefixes))

    weights, stored = named("weight", "bias"), named("stored") or None
    y, final = function(layer.cell, leaves["x"], weights, named("initial"), layer.resets, stored)
    results = dict(zip(("y", "final_h", "final_c"), (y, *final), strict=False))
    if gradients:
        cotangents = [cotangent.to(dtype) for cotangent in layer.cotangents]
        found = torch.autograd.grad((y, *final), list(leaves.values()), cotangents)
        results |= {f"d_{name}": gradient for name, gradient in zip(leaves, found, strict=True)}
    return {name: value.detach() for name, value in results.items()}


def _stepped(cell, x, weights, state, resets, stored):
    module = MODULES[cell](x.shape[-1], state[0].shape[-1], bias=len(weights) == 4, device="meta")
    parameters = dict(zip(WEIGHTS, weights, strict=False))
    outputs = []
    for t, now in enumerate(x.unbind(1)):
        if resets is not None:
            fresh = [part[:, t] for part in stored] if stored else [0.0] * len(state)
            state = tuple(torch.where(resets[:, t, None], a, b) for a, b in zip(fresh, state, strict=True))
        state = torch.func.functional_call(module, parameters, (now, state if cell == "lstm" else state[0]))
        state = state if cell == "lstm" else (state,)
        outputs.append(state[0])
    return torch.stack(outputs, 1), state


def by_torch(layer, dtype=torch.float64, gradients=True):
    return _evaluate(layer, _stepped, dtype, gradients)


@contextmanager
def poisoned():
    """Whatever the kernels allocate starts as NaN, so an element that they skip shows."""

    allocate = torch.Tensor.new_empty

    def new_empty(tensor, shape, **options):
        fresh = allocate(tensor, shape, **options)
        return fresh.fill_(torch.nan) if fresh.is_floating_point() else fresh

    with mock.patch.object(torch.Tensor, "new_empty", new_empty):
        yield


def by_kernels(layer, mode, projection="ieee", gradients=True):
    from rnncheck.kernels.layer import run_layer

    def run(*arguments):
        return run_layer(*arguments, mode=MODES[mode], projection=MODES[projection])

    with poisoned():
        return _evaluate(layer, run, torch.float32, gradients)


def errors(results, truth):
    """Relative error by name. NaN counts as infinite, so that it fails every comparison."""
    found = {}
    for name, value in results.items():
        error = (value.double() - truth[name]).norm() / truth[name].norm().clamp_min(1e-300)
        found[name] = error.nan_to_num(torch.inf).item()
    return found


def limit(mode):
    """The largest relative error of a short rollout: 16 roundings in fp32, or 4 of a narrower operand."""
    _, bits = MODES[mode].kernel.seen_as
    return 2.0**-20 if bits == 23 else 2.0 ** (1 - bits)
