import pytest
import torch
from torch.distributions import Beta, Categorical, Independent, Normal

from rnncheck import InputError
from rnncheck.audit.policy import SteppingGap
from rnncheck.audit.policy_head import policy_of
from rnncheck.cells.network import LinearHead
from rnncheck.loaders.checkpoint import load_network
from tests.support import own_audit

NETWORK = load_network(torch.nn.GRU(3, 4))
HEADS = {
    "logits": (lambda y: y, lambda y: Categorical(logits=y)),
    "one logit": (
        LinearHead("pi", torch.ones(1, 4)),
        lambda y: torch.distributions.Bernoulli(logits=y.sum(-1)),
    ),
    "two choices": (
        lambda y: y.view(-1, 2, 2),
        lambda y: Independent(Categorical(logits=y.view(-1, 2, 2)), 1),
    ),
    "gaussian": (
        LinearHead("mu", torch.eye(4), None, torch.zeros(4)),
        lambda y: Independent(Normal(y, 1.0), 1),
    ),
    "beta": (lambda y: Beta(y[:, 0].exp() + 2, y[:, 1].exp() + 2),) * 2,
}


@pytest.mark.parametrize("kind", HEADS)
def test_policy_figures_are_what_sampling_actions_gives(kind):
    head, distribution = HEADS[kind]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        old = torch.randn(1, 20000, 4)
        new = old + 0.05 * torch.randn_like(old)
        gap = SteppingGap(policy_of(head, NETWORK, None))
        gap.add_outputs(new, old, None)
        before, after = distribution(old[0].double()), distribution(new[0].double())
        actions = before.sample((20,))
    log_ratio, found = after.log_prob(actions) - before.log_prob(actions), gap.figures().model_dump()
    assert found["ratio_spread"] == pytest.approx(float(log_ratio.expm1().square().mean().sqrt()), rel=0.05)
    assert found["policy_kl"] == pytest.approx(float((log_ratio.expm1() - log_ratio).mean()), rel=0.05)
    worst_of_each_draw = log_ratio.expm1().abs().amax(1)
    assert 0.7 * worst_of_each_draw.min() < found["ratio_worst"] < 1.3 * worst_of_each_draw.max()
    changed = (before.mode != after.mode).reshape(20000, -1).any(1).double().mean()
    assert found["changed_actions"] == (
        None if kind in ("gaussian", "beta") else pytest.approx(float(changed))
    )


def test_a_named_head_and_a_function_agree_and_can_be_gated():
    model = torch.nn.ModuleDict({"rnn": torch.nn.LSTM(4, 16), "pi": torch.nn.Linear(16, 3)})
    options = {
        "weights": model,
        "batch": 4,
        "steps": 32,
        "backends": "triton",
        "modes": "bf16",
        "no_grad": True,
    }
    named, function = (
        own_audit(**options, head="pi", max_policy_kl=1e-14),
        own_audit(**options, head=model["pi"]),
    )
    assert named.rows[0].policy_kl == pytest.approx(function.rows[0].policy_kl, rel=0.01)
    assert named.gate.exit_code == 1


@pytest.mark.parametrize(
    "head", [LinearHead("pi", torch.ones(2, 9)), torch.nn.Linear(9, 2), lambda y: "left"]
)
def test_a_head_that_does_not_fit_is_refused(head):
    with pytest.raises(InputError, match="head"):
        policy_of(head, NETWORK, None)


def test_the_worst_ratio_is_that_of_the_one_step_that_is_off():
    old = torch.zeros(2, 50, 4)
    new = old.clone()
    new[1, 7] = torch.tensor([1.5, 0.5, 1.5, 0.5]).log()
    gap = SteppingGap(policy_of(lambda y: y, NETWORK, None))
    gap.add_outputs(new, old, None)
    gap.add_outputs(old, old, None)
    assert gap.figures().ratio_worst == pytest.approx(0.5)
    assert gap.figures().ratio_spread == pytest.approx(0.5 / 200**0.5)
