"""State formats: their round trips against torch's casts and the servers' formula, and their sizes."""

import pytest
import torch

from rnncheck.formats.codecs import STATE_DTYPES, codec_of
from rnncheck.formats.rounding import round_trip

SCALED = {"int16": (torch.int16, 32767), "int8": (torch.int8, 127), "fp8": (torch.float8_e4m3fn, 448)}


def stored(x, name, key_axis=-1):
    return round_trip(x, codec_of(name), key_axis, torch.Generator(x.device).manual_seed(0))


def states(device="cpu"):
    """Heads of sizes from 1e-9 to 1e6."""
    values = torch.randn(3, 6, 16, 24, generator=torch.Generator().manual_seed(0))
    return (values * torch.logspace(-9, 6, 6)[:, None, None]).to(device)


@pytest.mark.parametrize("key_axis", [-1, -2])
@pytest.mark.parametrize("name", SCALED)
def test_a_scaled_format_holds_what_a_servers_cache_does(name, key_axis, device):
    """FlashInfer multiplies by the largest value over the row's, casts, and keeps the reciprocal."""
    x, (dtype, largest) = states(device), SCALED[name]
    encode = largest / x.abs().amax(key_axis, keepdim=True)
    cache = (x * encode if dtype.is_floating_point else (x * encode).round()).to(dtype)
    levels = stored(x, name, key_axis) * encode
    assert ((levels - cache.float()).abs() > 0.01).float().mean() < 0.005  # Near ties may fall either way.
    assert codec_of(name).stored_bytes(x.shape, key_axis) == cache.nbytes + encode.nbytes


@pytest.mark.parametrize("name", ["fp8", "fp8-sr"])
def test_fp8_keeps_every_value_of_torchs_e4m3(name, device):
    values = torch.arange(256, device=device).to(torch.uint8).view(torch.float8_e4m3fn).float()
    values = values[values.isfinite()]
    assert values.max() == 448 and torch.equal(stored(values, name), values)


@pytest.mark.parametrize("name", SCALED)
def test_stochastic_rounding_keeps_the_mean_that_nearest_loses(name):
    largest = SCALED[name][1]
    x = torch.tensor([largest, 17.4, -100.3]).expand(100_000, 3)
    assert (stored(x, f"{name}-sr").double().mean(0) - x[0]).abs().max() < 0.03
    assert (stored(x, name)[0] - x[0])[1:].abs().min() > 0.25


@pytest.mark.parametrize("name", STATE_DTYPES)
def test_zeros_stay_and_what_is_not_finite_is_not_hidden(name):
    found = stored(torch.tensor([[0.0, 0.0], [torch.nan, 1.0], [torch.inf, 1.0], [1e-44, 0.0]]), name)
    assert found[0].tolist() == [0, 0] and not found[1:3, 0].isfinite().any() and found[3].isfinite().all()


@pytest.mark.parametrize("name", ["fp16", "bf16", *SCALED])
def test_the_noise_level_is_that_of_a_round_trip(name):
    x = states()[:, 3]
    assert 0.15 < (stored(x, name) - x).norm() / x.norm() / codec_of(name).noise < 1


def test_a_format_with_full_range_differs_only_outside_the_range():
    full, generator = codec_of("fp16").with_full_range, torch.Generator()
    x = torch.tensor([0.1234567, 1.234567e-9, 1.234567e6])
    found = round_trip(x, full, -1, generator)
    assert stored(x, "fp16").tolist() == [found[0], 0, torch.inf]
    assert torch.allclose(found, x, rtol=2**-11, atol=0)
    assert codec_of("bf16").with_full_range is codec_of("int8").with_full_range is None
