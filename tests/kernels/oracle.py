"""Random layers, run through the kernels and through torch's own cell modules."""

from contextlib import contextmanager
from dataclasses import dataclass, replace
from unittest import mock

import torch

from rnncheck.formats.modes import MODES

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


def evaluate(layer, function, dtype, gradients=True):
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
    return evaluate(layer, _stepped, dtype, gradients)


@contextmanager
def poisoned():
    """Whatever the kernels allocate starts as NaN, so an element that they skip shows."""

    allocate = torch.Tensor.new_empty

    def new_empty(tensor, *shape, **options):
        fresh = allocate(tensor, *shape, **options)
        return fresh.fill_(torch.nan) if fresh.is_floating_point() else fresh

    with mock.patch.object(torch.Tensor, "new_empty", new_empty):
        yield


def by_kernels(layer, mode, projection="ieee", gradients=True):
    from rnncheck.kernels.layer import run_layer

    def run(*arguments):
        return run_layer(*arguments, mode=MODES[mode], projection=MODES[projection])

    with poisoned():
        return evaluate(layer, run, torch.float32, gradients)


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


def assert_within(results, truth, bound):
    beyond = {name: error for name, error in errors(results, truth).items() if not error <= bound}
    assert not beyond, f"beyond {bound:.2e}: {beyond}"


def assert_near_fp32(layer, mode):
    """Within three times the error of torch's own fp32 step loop, or of one rounding if that is larger."""
    truth = by_torch(layer)
    found, yardstick = errors(by_kernels(layer, mode), truth), errors(by_torch(layer, torch.float32), truth)
    beyond = {name: (e, yardstick[name]) for name, e in found.items() if e > 3 * max(yardstick[name], 2**-23)}
    assert not beyond, beyond


def scaled(layer, cotangents=1.0, **factors):
    leaves = {name: leaf * factors.get(name, 1.0) for name, leaf in layer.leaves.items()}
    return replace(layer, leaves=leaves, cotangents=[c * cotangents for c in layer.cotangents])


# For one step of an LSTM. Each pair of factors cancels, so the gates stay out of saturation.
EXTREMES = {
    "tiny gradients": lambda layer: scaled(layer, cotangents=1e-8),
    "huge gradients": lambda layer: scaled(layer, cotangents=1e12),
    "huge weights": lambda layer: scaled(layer, weight_hh=1e9, initial_h=1e-9),
    "huge state": lambda layer: scaled(layer, weight_hh=1e-12, initial_h=1e12),
}


def _rounded(values, mode):
    """By the float64 route and by torch's casts, which share nothing with the kernels' bit operations."""
    if mode in ("fp16", "bf16"):
        return values.to(torch.float16 if mode == "fp16" else torch.bfloat16).double()
    mantissa, exponent = values.double().frexp()
    return torch.ldexp((torch.trunc if mode == "tf32" else torch.round)(mantissa * 2048), exponent - 11)


def assert_operand_rounding(layer, mode):
    """One LSTM step of the kernels equals float64 on rounded operands, forward and backward.

    x is the identity, so the gradient of W_ih is the gates' gradient itself. Some operands are exact ties.
    """
    batch = len(layer.leaves["x"])
    leaves = dict(layer.leaves, x=torch.eye(batch).to(layer.leaves["x"])[:, None])
    leaves["weight_ih"] = leaves["bias_ih"][:, None].repeat(1, batch)
    tie = 1 << (22 - MODES[mode].kernel.format.bits)
    for name in ("weight_hh", "initial_h"):
        bits = leaves[name].clone().view(torch.int32)
        bits[:, ::2] = bits[:, ::2] & -2 * tie | tie
        leaves[name] = bits.view(torch.float32)
    found = by_kernels(replace(layer, leaves=leaves), mode)
    seen = {name: _rounded(leaves[name], mode) for name in ("weight_hh", "initial_h")}
    truth = by_torch(replace(layer, leaves=leaves | seen))
    truth["d_initial_h"] = _rounded(found["d_weight_ih"].T, mode) @ seen["weight_hh"]
    assert_within({name: found[name] for name in ("y", "d_initial_h")}, truth, 2 * limit("ieee"))


def opcheck(layer, save):
    from rnncheck.kernels.layer import backward, forward

    leaves = layer.leaves
    stored = [leaf.transpose(0, 1) for name, leaf in leaves.items() if name.startswith("stored")]
    tensors = [leaves["x"].transpose(0, 1), *map(leaves.get, (*WEIGHTS, "initial_h", "initial_c"))]
    tensors.append(torch.stack(stored) if stored else None)
    inputs = [None if tensor is None else tensor.clone().requires_grad_(save) for tensor in tensors]
    arguments = (*inputs, layer.resets, "tf32-rn", "ieee", save)
    torch.library.opcheck(forward, arguments)
    if save:
        with torch.no_grad():
            y, _, _, *buffers = forward(*arguments)
        saved, wanted = [*tensors[:3], layer.resets, *buffers], [tensor is not None for tensor in tensors]
        torch.library.opcheck(backward, (y, layer.cotangents[1:], saved, "tf32-rn", "ieee", wanted))
