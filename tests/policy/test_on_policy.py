import math

import pytest
import torch
from torch.distributions import Categorical, Normal

from rnncheck.errors import InputError
from rnncheck.policy.on_policy import on_policy

T, B = 64, 32


class Rollout:
    """A recurrent policy, and one window that it collected step by step in fp32."""

    def __init__(self, gain=3.0, std=None, seed=0):
        torch.manual_seed(seed)
        self.cell, self.head, self.std = torch.nn.GRUCell(8, 32), torch.nn.Linear(32, 4, bias=False), std
        self.head.weight.data *= gain
        self.x, self.state = torch.randn(T, B, 8), torch.randn(B, 32).tanh() / 2
        self.resets = torch.rand(T, B) < 0.02
        policy = self.policy(self.outputs())
        self.actions = policy.sample()
        self.collected = self.log_probs(self.outputs())

    def outputs(self, x=None, state=None, resets=None):
        h = self.state if state is None else state
        found = []
        for step, reset in zip(
            self.x if x is None else x, self.resets if resets is None else resets, strict=True
        ):
            h = self.cell(step, h * ~reset[:, None])
            found.append(h)
        return torch.stack(found)

    def policy(self, y):
        out = self.head(y)
        return Categorical(logits=out) if self.std is None else Normal(out.float(), self.std)

    def log_probs(self, y):
        found = self.policy(y).log_prob(self.actions)
        return found if self.std is None else found.sum(-1)

    def judged(self, **changes):
        return on_policy(self.collected, self.log_probs(self.outputs(**changes)))

    def under_autocast(self):
        with torch.autocast("cpu", torch.bfloat16):
            return self.judged()

    def with_swapped_axes(self):
        """Steps that were flattened time-major are read back batch-major."""
        y = self.outputs(x=self.x.reshape(B, T, 8).transpose(0, 1))
        return on_policy(self.collected, self.log_probs(y.transpose(0, 1).reshape(T, B, 32)))


POLICIES = {"young": {"gain": 0.02}, "decided": {"gain": 6.0}, "gaussian": {"gain": 1.0, "std": 0.6}}


@pytest.fixture(params=[(name, seed) for name in POLICIES for seed in range(3)], ids=str)
def rollout(request):
    name, seed = request.param
    return Rollout(**POLICIES[name], seed=seed)


def test_the_figures_are_distances_of_the_ratio_from_one():
    collected = torch.tensor([-1.0, -2.0])
    found = on_policy(collected, collected + torch.tensor([1.3, 0.6]).log())
    assert found.ratio_worst == pytest.approx(0.4, rel=1e-5)
    assert found.ratio_spread == pytest.approx(math.sqrt((0.09 + 0.16) / 2), rel=1e-5)
    assert str(found).startswith("ratio spread 3.5e-01, worst 4.0e-01: ")


def test_another_precision_is_rounding(rollout):
    assert rollout.judged().looks_like == "rounding"
    autocast = rollout.under_autocast()
    assert autocast.ratio_spread > 1e-4
    assert autocast.looks_like == "rounding"
    assert "bug" not in str(autocast)


def test_swapped_axes_are_a_bug(rollout):
    found = rollout.with_swapped_axes()
    assert found.looks_like == "bug"
    assert "swapped" in str(found)


def test_a_stale_state_is_named_on_either_layout(rollout):
    stale = rollout.log_probs(rollout.outputs(state=rollout.outputs()[-1]))
    assert "start of axis 0" in str(on_policy(rollout.collected, stale))
    assert "start of axis 1" in str(on_policy(rollout.collected.T, stale.T))
    assert on_policy(rollout.collected, stale).looks_like == "bug"


def test_missed_resets_are_a_bug():
    rollout = Rollout(gain=6.0)
    assert rollout.judged(resets=torch.zeros(T, B, dtype=torch.bool)).looks_like == "bug"


def test_one_missed_reset_does_not_pass_for_rounding():
    rollout = Rollout(gain=1.0)
    resets = rollout.resets.clone()
    resets[tuple(resets.nonzero()[10])] = False
    found = rollout.judged(resets=resets)
    assert found.ratio_spread < 2e-2 and found.ratio_worst < 0.5
    assert found.looks_like == "unclear" and "missed reset" in str(found)


def test_a_few_wrong_steps_are_a_bug_although_the_spread_is_small():
    collected = -torch.rand(100_000, generator=torch.Generator().manual_seed(0)) * 3
    recomputed = collected.clone()
    recomputed[500:503] += 1
    found = on_policy(collected, recomputed)
    assert found.ratio_spread < 1e-2
    assert found.looks_like == "bug"


@pytest.mark.parametrize(("spread", "worst", "kind"), [(6.6e-3, 0.089, "rounding"), (3.6e-2, 0.089, "bug")])
def test_the_sizes_seen_in_real_training(spread, worst, kind):
    collected = Rollout().collected.detach()
    distance = torch.full_like(collected, spread) * torch.randn_like(collected).sign()
    distance[20, 3] = worst
    assert on_policy(collected, collected + distance.log1p()).looks_like == kind


def test_a_narrow_gaussian_is_not_accused_for_magnifying_rounding():
    rollout = Rollout(std=0.02)
    autocast = rollout.under_autocast()
    assert autocast.ratio_spread > 3.6e-2
    assert autocast.looks_like == "unclear"
    assert rollout.with_swapped_axes().looks_like == "bug"


def test_a_policy_that_grows_sure_is_not_taken_for_a_stale_state():
    torch.manual_seed(0)
    logits = torch.randn(T, B, 4) / 2
    logits[..., 0] += torch.arange(T)[:, None] / 3
    actions = Categorical(logits=logits).sample()
    noisy = logits + 5e-3 * torch.randn_like(logits)
    found = on_policy(*(Categorical(logits=each).log_prob(actions) for each in (logits, noisy)))
    assert found.looks_like == "rounding"


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("sides", [(0,), (1,), (0, 1)])
def test_a_value_that_is_not_finite_never_reads_as_fine(value, sides):
    pair = -torch.ones(2, 100)
    pair[sides, 7] = value
    found = on_policy(*pair)
    assert found.looks_like == "bug"
    assert math.isnan(found.ratio_spread) and math.isnan(found.ratio_worst)
    assert "1 of the 100" in str(found)


def test_a_ratio_that_overflows_is_a_bug():
    assert on_policy(torch.tensor([-1e4, -1.1]), torch.tensor([-1.0, -1.1])).looks_like == "bug"


def test_arrays_and_single_values_are_taken():
    assert on_policy(-torch.ones(3).numpy(), -torch.ones(3)).ratio_spread == 0
    assert on_policy(torch.tensor(-0.7), torch.tensor(-0.701)).looks_like == "rounding"


@pytest.mark.parametrize(
    ("collected", "message"),
    [
        (torch.zeros(4, 1), r"shape \(4, 1\)"),
        (torch.zeros(0), "empty"),
        (torch.zeros(4, dtype=torch.int64), "dtype"),
        (None, "must be a tensor"),
        ([torch.zeros(2), torch.zeros(2)], "must be a tensor"),
    ],
)
def test_bad_input_is_refused(collected, message):
    with pytest.raises(InputError, match=message):
        on_policy(collected, torch.zeros(4))


def test_a_running_normaliser_is_no_rounding_once_the_mode_is_known():
    rollout = Rollout()
    changed = rollout.log_probs(rollout.outputs(x=1.01 * rollout.x + 0.01))
    untold, told = (on_policy(rollout.collected, changed, mode) for mode in (None, "fp32"))
    assert 3e-3 < told.ratio_spread < 2e-2
    assert (untold.looks_like, told.looks_like) == ("rounding", "bug")
    assert "inputs may have changed" in told.reason and "inputs may have changed" in untold.reason
    assert on_policy(rollout.collected, rollout.collected + 1e-6, "fp32").looks_like == "rounding"
    with torch.autocast("cpu", torch.bfloat16):
        narrow = rollout.log_probs(rollout.outputs())
    assert on_policy(rollout.collected, narrow, "bf16").looks_like == "rounding"
    with pytest.raises(InputError, match="preset"):
        on_policy(rollout.collected, changed, "fast")
