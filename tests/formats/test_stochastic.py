import pytest
import torch

from rnncheck.formats.modes import BF16, FP16
from rnncheck.formats.rounding import round_stochastically

each_format = pytest.mark.parametrize("format", [FP16, BF16], ids=lambda format: format.name)


def rounded(x, format):
    return round_stochastically(x, format, torch.Generator(x.device).manual_seed(0))


@each_format
def test_every_value_of_the_format_stays(format, device):
    patterns = torch.arange(-(1 << 15), 1 << 15, device=device).to(torch.int16)
    values = patterns.view(getattr(torch, format.dtype)).float()
    torch.testing.assert_close(rounded(values, format), values, rtol=0, atol=0, equal_nan=True)


@each_format
@pytest.mark.parametrize("value", [1.0001, -0.99992, 3.14159, 1000.3, -2e-7, 1e-9])
def test_it_picks_a_neighbour_and_keeps_the_mean(format, value, device):
    found = rounded(torch.full((200_000,), value, device=device), format).double().cpu()
    below, above = found.unique().to(getattr(torch, format.dtype))
    assert below.item() < value < above.item()
    assert abs(int(above.view(torch.int16)) - int(below.view(torch.int16))) == 1
    assert found.mean().item() == pytest.approx(value, abs=0.005 * (above.item() - below.item()))


def test_fp16_overflows():
    assert rounded(torch.tensor([7e4, -7e4]), FP16).tolist() == [torch.inf, -torch.inf]
