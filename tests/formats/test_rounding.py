import math
from fractions import Fraction

import pytest
import torch

from rnncheck.formats.matmul import Product, RoundedLinear
from rnncheck.formats.modes import BF16, FP16, MODES, TF32
from rnncheck.formats.rounding import operand, round_to


def slowly(value, format, rounding):
    """The definition, in exact arithmetic. Python rounds a Fraction's ties to even."""
    if value == 0 or not math.isfinite(value):
        return value
    unit = Fraction(2) ** (max(math.frexp(value)[1] - 1, format.min_exponent) - format.bits)
    result = (round if rounding == "nearest" else math.trunc)(Fraction(value) / unit) * unit
    return math.copysign(math.inf if abs(result) >= 2 ** (format.max_exponent + 1) else result, value)


@pytest.mark.parametrize(
    ("format", "rounding"),
    [(TF32, "nearest"), (TF32, "truncate"), (BF16, "nearest"), (BF16, "truncate"), (FP16, "nearest")],
)
def test_any_bit_pattern_rounds_by_the_definition(format, rounding):
    bits = torch.randint(-(2**31), 2**31, (3000,), generator=torch.Generator().manual_seed(0)).int()
    dropped = 23 - format.bits
    ties = bits >> dropped << dropped | 1 << (dropped - 1)
    edges = torch.tensor([0, 1, 0x7F7FFFFF, 0x7F800000, 0x7F800001, 0x7FFFFFFF, -1]).int()
    x = torch.cat([bits, ties, edges]).view(torch.float32)
    expected = torch.tensor([slowly(value, format, rounding) for value in x.tolist()])
    torch.testing.assert_close(round_to(x, format, rounding), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("mode", ["tf32x3", "fp16x3"])
@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e20])
def test_a_split_keeps_21_bits_at_any_size(mode, scale):
    x = torch.randn(1000, generator=torch.Generator().manual_seed(0)) * scale
    high, low = operand(x, MODES[mode].kernel)
    assert 0 < ((high.double() + low - x) / x).abs().max() <= 2.0**-21


@pytest.mark.parametrize(
    ("mode", "error", "gain"), [("tf32", 7.7e-4, -7.0e-4), ("tf32-rn", 2.9e-4, 0), ("bf16", 2.3e-3, 0)]
)
def test_forward_and_backward_products_lose_what_the_hardware_does(mode, error, gain):
    generator = torch.Generator().manual_seed(0)
    x, w, g = (torch.randn(256, 256, generator=generator) for _ in range(3))
    y = RoundedLinear(w.requires_grad_(), Product.all_in(MODES[mode].kernel))(x.requires_grad_())
    found = [y.detach(), *torch.autograd.grad(y, [x, w], g)]
    x, w, g = (t.detach().double() for t in (x, w, g))
    for value, truth in zip(found, [x @ w.T, g @ w, g.T @ x], strict=True):
        assert float((value - truth).norm() / truth.norm()) == pytest.approx(error, rel=0.1)
        assert float(((value - truth) * truth).sum() / truth.square().sum()) == pytest.approx(
            gain, abs=error / 15
        )
