import math
from dataclasses import replace

import pytest
import torch
from torch.distributions import Categorical, Independent, Laplace, Normal

from rnncheck.formats.modes import BF16, TF32
from rnncheck.formats.rounding import round_to
from rnncheck.policy.bias import bias_variance, jitters, mirrored

HEADS = {
    "categorical": lambda out: Categorical(logits=out),
    "masked": lambda out: Categorical(logits=out.masked_fill(torch.arange(4) == 0, -math.inf)),
    "gaussian": lambda out: Independent(Normal(out, 0.5), 1),
    "learned width": lambda out: Normal(0 * out, (out / 4).exp(), validate_args=False),
    "another kind": lambda out: Laplace(out, 0.5),
}


@pytest.fixture(params=HEADS)
def head(request):
    return HEADS[request.param]


@pytest.fixture
def given():
    torch.manual_seed(0)
    weights = [torch.randn(8, 32) / 3, torch.randn(32, 32) / 8, torch.randn(32, 4) / 3]
    return weights, [torch.randn(64, 32, 8), torch.zeros(32, 32)]


def network(head, rounding="exact", format=TF32, shift=0.0):
    def cut(x):
        return round_to(x, format, rounding)

    def run(weights, inputs):
        (w_input, w_state, w_head), (x, h), outputs = weights, inputs, []
        for step in x:
            h = (cut(step) @ cut(w_input) + cut(h) @ cut(w_state)).tanh()
            outputs.append(h)
        return head(torch.cat(outputs).double() @ w_head.double() + shift)

    return run


def bias_spread(train, collect, weights, inputs, bits=BF16.bits):
    draws = torch.Generator().manual_seed(0)
    jittered = jitters(weights, bits, draws, keep_exact=False), jitters(inputs, bits, draws, keep_exact=True)
    runs = ((collect(*given), train(*given)) for given in zip(*jittered, strict=True))
    return float(bias_variance(runs).mean().clamp(min=0).sqrt())


def sampled_ratio_spread(train, collect, given):
    old, new = collect(*given), train(*given)
    actions = old.sample((20,))
    log_ratio = (new.log_prob(actions) - old.log_prob(actions)).reshape(20, old.batch_shape[0], -1).sum(-1)
    return float(log_ratio.expm1().square().mean().sqrt())


def share_of_bias(train, collect, given, **options):
    return bias_spread(train, collect, *given, **options) / sampled_ratio_spread(train, collect, given)


def test_a_fixed_shift_is_all_bias(head, given):
    shifted = network(head, shift=torch.tensor([0, 1e-3, -2e-3, 0]))
    assert share_of_bias(shifted, network(head), given) == pytest.approx(1, abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("format", [TF32, BF16], ids=lambda format: format.name)
def test_truncation_is_mostly_bias_and_nearest_is_not(head, given, format):
    assert 0.75 < share_of_bias(network(head, "truncate", format), network(head), given) < 1.1
    assert share_of_bias(network(head, "nearest", format), network(head), given) < 0.15


def test_a_coarser_format_needs_its_bits(given):
    head = HEADS["gaussian"]
    coarse = network(head, "nearest", replace(TF32, bits=3))
    assert share_of_bias(coarse, network(head), given, bits=3) < 0.2
    assert share_of_bias(coarse, network(head), given) > 0.5


def test_a_bias_that_collection_shares_is_none(head, given):
    assert bias_spread(network(head, "truncate"), network(head, "truncate"), *given) == 0


def test_a_bias_is_found_under_larger_noise(given):
    head, shift = HEADS["gaussian"], torch.tensor([1e-3, 0, 0, 0])
    noisy = network(head, "nearest", BF16, shift)
    assert sampled_ratio_spread(noisy, network(head), given) > 1e-2
    assert bias_spread(noisy, network(head), *given) == pytest.approx(2e-3, rel=0.2)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_run_that_is_not_finite_gives_nan(given, value):
    def head(out):
        return Normal(out, 1.0, validate_args=False)

    assert math.isnan(bias_spread(network(head, shift=value), network(head), *given))


def test_it_repeats_and_leaves_its_arguments_and_torchs_generator_alone(head, given):
    runs = network(head, "truncate"), network(head)
    copies, generator = [tensor.clone() for tensor in given[0]], torch.get_rng_state()
    first = bias_spread(*runs, *given)
    assert torch.equal(torch.get_rng_state(), generator)
    torch.manual_seed(1)
    assert bias_spread(*runs, *given) == first
    assert all(map(torch.equal, copies, given[0]))


def test_nearest_errs_in_opposite_directions_on_a_mirrored_pair():
    values = torch.randn(1000)
    first, second = mirrored(values, BF16.bits, torch.Generator(), keep_exact=False)
    assert ((first / values - 1).abs() < 2**-5).all()
    for format in (BF16, TF32):
        errors = [round_to(copy, format, "nearest") - copy for copy in (first, second)]
        assert errors[0].ne(0).all() and torch.equal(errors[0], -errors[1])


def test_flags_zeros_and_other_dtypes_are_not_jittered():
    for values in (torch.tensor([0, 1, -0.5, math.inf]), torch.tensor([True]), torch.tensor([3])):
        for copy in mirrored(values, BF16.bits, torch.Generator(), keep_exact=True):
            assert torch.equal(copy, values)
