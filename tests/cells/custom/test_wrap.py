import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from rnncheck import InputError, as_cell
from tests.cells.custom.steps import STEPS, B, H, X, plain

ZEROS = torch.zeros(B, H)


class Counting(nn.Module):
    calls = 0

    def forward(self, x, h):
        self.calls += 1
        return h + self.calls


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.last = torch.zeros(())

    def forward(self, x, h):
        self.last = self.last + x.sum()
        return h + self.last


class NarrowBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        return h.tanh()

    @staticmethod
    def backward(ctx, grad):
        return grad.float().to(grad.dtype)


def through(layer):
    return lambda x, h: layer(x + h)


def counted_outside():
    total = torch.zeros(())
    return lambda x, h: h + total.add_(1)


REFUSED = {
    "dropout": (lambda: through(nn.Dropout(0.5)), r"random \(.*\.eval\(\)"),
    "noise": (lambda: lambda x, h: h * torch.randn_like(h), r"random \(randn_like"),
    "a generator": (lambda: lambda x, h: h + torch.rand(1, generator=torch.Generator()), "random"),
    "numpy's noise": (lambda: lambda x, h: (h + x) * np.random.rand(), "two equal calls"),
    "a counter": (Counting, "keeps a state of its own"),
    "a memory": (Remembering, "keeps a state of its own"),
    "a counter outside": (counted_outside, "changes its own total"),
    "batch norm": (lambda: through(nn.BatchNorm1d(H)), r"changes its own layer\..*eval"),
    "the state in place": (lambda: lambda x, h: h.mul_(0.5), "changes its argument state"),
    "the input's data": (lambda: lambda x, h: h + x.data.mul_(2), "changes its input x"),
    "a narrower state": (lambda: lambda x, h: h[:, 1:], r"shapes \[\[2, 4\]\].*\[\[2, 3\]\]"),
    "three results": (lambda: lambda x, h: (h, h, h), "must return its new state"),
    "nothing": (lambda: lambda x, h: None, "NoneType"),
    "a complex state": (lambda: lambda x, h: h * 1j, "turns a torch.float32 state into torch.complex64"),
    "an integer output": (lambda: lambda x, h: (h.argmax(1), h), "output must be floats"),
    "an unknown output": (lambda: lambda x, h: ("left", h), "output is a str"),
    "a failure": (lambda: nn.GRUCell(X, H), "cannot be run on its example.*input_size"),
    "one batch size": (lambda: lambda x, h: h.view(B, H), "any batch size"),
    "mixed rows": (lambda: lambda x, h: h + x.mean(0), "rows of a batch affect each other"),
    "a cast by name": (
        lambda: lambda x, h: h.type("torch.FloatTensor"),
        "float64.*_to_copy gives torch.float32",
    ),
    "a view of the bits": (lambda: lambda x, h: h.view(torch.int32).view(torch.float32), "float64"),
    "a cast in numpy": (lambda: lambda x, h: torch.from_numpy(h.detach().numpy().astype("f4")), "float64"),
    "a narrow backward": (lambda: lambda x, h: NarrowBackward.apply(h), "in its backward pass"),
    "a class": (lambda: nn.GRUCell, "a module or a function"),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_steps_that_have_no_one_right_answer(kind):
    build, message = REFUSED[kind]
    with pytest.raises(InputError, match=message):
        as_cell(build(), ZEROS, ZEROS)
    assert not ZEROS.any()


@pytest.mark.parametrize(
    ("x", "state", "message"),
    [
        (ZEROS.numpy(), ZEROS, "x must be a tensor"),
        ({}, ZEROS, "x must be a tensor"),
        ({1: ZEROS}, ZEROS, "must be strings"),
        (ZEROS, None, "state must be a tensor"),
        (ZEROS, {"h": None}, "or a tuple or a dict"),
        (ZEROS, ZEROS[None], r"batch as their first axis.*\[1, 2\]"),
        (ZEROS, ZEROS / 0, "NaN"),
        (ZEROS, ZEROS.long(), "no floating-point part"),
    ],
)
def test_bad_examples(x, state, message):
    with pytest.raises(InputError, match=message):
        as_cell(lambda x, h: h, x, state)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: m.forward, lambda m: lambda x, h: m(x, h)])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_cell_and_the_callers_module_share_nothing(wrap, mode):
    module = type("Outer", (nn.Module,), {"forward": lambda self, x, h: self.cell(x, h)})()
    module.cell = nn.utils.weight_norm(nn.GRUCell(X, H), "weight_hh").requires_grad_(False)
    step, x, state = plain(wrap(module))
    expected, computed = module(x, state), module.cell.weight_hh
    generators = random.getstate(), torch.get_rng_state().tolist()
    with mode():
        cell = as_cell(step, x, state)
    assert generators == (random.getstate(), torch.get_rng_state().tolist())
    assert module.cell.weight_hh is computed and not any(p.requires_grad for p in module.parameters())
    for parameter in module.parameters():
        parameter.zero_()
    y = cell.step(cell.params, {"x": x}, (state,))[0]
    assert y.requires_grad
    assert_close(y, expected)


@pytest.mark.parametrize(
    ("kind", "products"),
    [
        ("lstm", ("weight_ih", "weight_hh")),
        ("closure", ("cell.weight_ih", "cell.weight_hh")),
        ("loose-tensors", ("tensor1", "mix")),
        ("tied", ("first.weight",)),
        ("no-weights", ("einsum1",)),
        ("scalar-state", ()),
    ],
)
def test_products_are_named_after_their_weights(kind, products):
    assert as_cell(*STEPS[kind]()).step_products == products


def test_a_module_in_16_bits_has_that_mode():
    module = nn.GRUCell(X, H).bfloat16()
    x, state = torch.zeros(B, X).bfloat16(), ZEROS.bfloat16()
    assert as_cell(module, x, state).mode == as_cell(lambda x, h: module(x, h), x, state).mode == "bf16"
    assert module.weight_hh.dtype == torch.bfloat16 and as_cell(*STEPS["gru"]()).mode is None


def test_a_step_that_is_narrower_or_wider_than_its_mode_says_so():
    assert "casts to 16 bits" in as_cell(lambda x, h: (x + h).half().float(), ZEROS, ZEROS).notes[0]
    assert "Complex" in as_cell(*STEPS["complex"]()).notes[0]
    assert as_cell(*STEPS["normed"]()).notes == ()


def test_inputs_are_drawn_like_the_example():
    example = {
        "blank": torch.zeros(B, 50),
        "wide": 5 + 100 * torch.randn(B, 500),
        "log decay": functional.logsigmoid(torch.randn(B, 50)),
        "mask": torch.tensor([0.0, 1.0]),
        "token": torch.tensor([3, 6]),
        "flag": torch.tensor([True, False]),
    }
    drawn = as_cell(lambda x, h: h / 2, example, ZEROS).draw_inputs(np.random.default_rng(0), 40, 5, None)
    for name, values in drawn.items():
        assert (values.shape, values.dtype) == ((40, 5, *example[name].shape[1:]), example[name].dtype)
    assert [float(drawn[name].std()) for name in ("blank", "wide")] == pytest.approx([1, 100], rel=0.1)
    assert drawn["log decay"].max() < 0
    assert [drawn[name].unique().tolist() for name in ("mask", "token", "flag")] == [
        [0, 1],
        [3, 4, 5, 6],
        [0, 1],
    ]
