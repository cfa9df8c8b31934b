import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributions import (
    Bernoulli,
    Beta,
    Categorical,
    Independent,
    Laplace,
    MultivariateNormal,
    Normal,
    OneHotCategorical,
    TanhTransform,
    TransformedDistribution,
    kl_divergence,
)

import rnncheck
from tests.policies import QUICK, agent, rows_of

OUTPUTS = {
    "categorical": lambda out, value: Categorical(logits=out),
    "gaussian": lambda out, value: Independent(Normal(out, torch.full_like(out, 0.25)), 1),
    "bernoulli": lambda out, value: Bernoulli(logits=out),
    "with a value": lambda out, value: (Categorical(logits=out), value),
    "in a dict": lambda out, value: {"v": value[:, 0], "best": out.argmax(1), "pi": Categorical(logits=out)},
    "logits": lambda out, value: out,
    "logits and a value": lambda out, value: (value, out),
    "two": lambda out, value: (Categorical(logits=out[:, :2]), Normal(out[:, 2:], 1.0)),
    "two choices": lambda out, value: [Categorical(logits=out[..., :3]), Bernoulli(logits=out[..., 3:])],
    "one-hot": lambda out, value: OneHotCategorical(logits=out),
    "beta": lambda out, value: Beta(*(out.float().exp() + 1).chunk(2, -1)),
    "correlated": lambda out, value: MultivariateNormal(out.float(), scale_tril=torch.ones(4, 4).tril()),
    "squashed": lambda out, value: TransformedDistribution(Normal(out, 0.25), TanhTransform()),
    "laplace": lambda out, value: Laplace(out, 1.0),
    "three actions": lambda out, value: Categorical(logits=out[:, :3]),
    "masked": lambda out, value: Categorical(logits=out.masked_fill(torch.arange(4) == 3, -1e8)),
    "masked by infinity": lambda out, value: Categorical(
        logits=out.masked_fill(torch.arange(4) == 3, -torch.inf)
    ),
}


class Whole(nn.Module):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.kind, self.encoder, self.gru = kind, nn.Linear(8, 16), nn.GRUCell(16, 16)
        self.actor, self.critic = nn.Linear(16, 4), nn.Linear(16, 1)

    def forward(self, x, h):
        h = self.gru(self.encoder(x).tanh(), h)
        return OUTPUTS[self.kind](8 * self.actor(h), self.critic(h)), h


def cell_of(kind):
    return rnncheck.as_cell(Whole(kind), torch.randn(8, 8), torch.zeros(8, 16))


def by_hand(kind, x, autocast):
    policy, h, outputs = Whole(kind), torch.zeros(8, 16), []
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        for now in x.unbind(1):
            output, h = policy(now, h)
            outputs.append(output)
    return outputs


def under_autocast(kind, x, **options):
    return rows_of(cells=cell_of(kind), inputs={"x": x}, modes="bf16", executions="autocast", **options)[
        "bf16"
    ]


def test_a_whole_policy_under_autocast_has_the_figures_of_running_it_so():
    x = torch.randn(8, 16, 8)
    (old_values, old_logits), (values, logits) = (
        (torch.stack(each).double() for each in zip(*by_hand("logits and a value", x, autocast), strict=True))
        for autocast in (False, True)
    )
    row = under_autocast("logits and a value", x, head="output")
    expected = kl_divergence(Categorical(logits=old_logits), Categorical(logits=logits)).mean()
    assert row.policy_part == "whole"
    assert row.policy_kl == pytest.approx(float(expected), rel=1e-3)
    assert row.value_error == pytest.approx(float((values - old_values).norm() / old_values.norm()), rel=1e-3)


def test_a_gaussians_mean_and_width_are_not_confused():
    x = torch.randn(8, 16, 8)
    old, new = (torch.stack([step.mean for step in by_hand("gaussian", x, on)]) for on in (False, True))
    expected = ((new.double() - old) / 0.25).square().sum(-1).mean() / 2
    row = under_autocast("gaussian", x)
    assert row.policy_kl == pytest.approx(float(expected), rel=1e-3)
    assert row.changed_actions is None


@pytest.mark.slow
def test_a_distribution_is_found_wherever_the_step_returns_it():
    x = torch.randn(8, 16, 8)
    alone, paired, keyed = (under_autocast(kind, x) for kind in ("categorical", "with a value", "in a dict"))
    assert alone.ratio_spread == paired.ratio_spread == keyed.ratio_spread > 0
    assert alone.value_error is None and paired.value_error == keyed.value_error > 0
    assert under_autocast("bernoulli", x).ratio_spread > 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["two choices", "one-hot", "beta", "correlated", "squashed"])
def test_other_distributions_have_torchs_divergence(kind):
    x, outputs = torch.randn(8, 16, 8), []
    for autocast in (False, True):
        logits = torch.cat(by_hand("logits", x, autocast))
        made = OUTPUTS[kind](logits.double(), None)
        outputs.append(made if isinstance(made, list) else [made])
    expected = sum(kl_divergence(old, new).sum() for old, new in zip(*outputs, strict=True)) / (8 * 16)

    def rounded(module, x, h, resets, mode):
        steps = []
        for t in range(x.shape[1]):
            with torch.autocast("cpu", torch.bfloat16):
                h = module.gru(module.encoder(x[:, t]).tanh(), h * ~resets[:, t, None])
                steps.append(8 * module.actor(h))
        logits = torch.stack(steps, 1).float()
        return OUTPUTS[kind](logits, None), h

    row = rows_of(cells=cell_of(kind), inputs={"x": x}, backends=rounded, modes="bf16")["bf16"]
    assert row.policy_kl == pytest.approx(float(expected), rel=2e-2)
    assert row.policy_part == "whole" and 0 <= row.bias_spread <= row.ratio_spread


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["masked", "masked by infinity"])
def test_a_masked_action_drowns_no_figure(kind):
    x = torch.randn(8, 16, 8)
    masked, absent = under_autocast(kind, x), under_autocast("three actions", x)
    assert masked.ratio_spread == pytest.approx(absent.ratio_spread, rel=1e-6)
    assert masked.rel_error == pytest.approx(absent.rel_error, rel=0.2)


@pytest.mark.slow
def test_a_fault_behind_a_mask_is_caught():
    def stepping(keeps):
        def backend(module, x, h, resets, mode):
            steps = []
            for t in range(x.shape[1]):
                policy, h = module(x[:, t], h * ~resets[:, t, None] * keeps)
                steps.append(policy.logits)
            return torch.stack(steps, 1), h

        return backend

    backends = {"right": stepping(1.0), "leaky": stepping(0.9)}
    right, leaky = rnncheck.compare(
        cells=cell_of("masked"), backends=backends, modes="ieee", steps=16, **QUICK
    ).rows
    assert right.rel_error < 1e-6 and not right.wrong
    assert leaky.rel_error > 1e-2 and leaky.wrong


def test_a_distribution_of_another_family_is_pointed_to_a_head():
    with pytest.raises(rnncheck.InputError, match=r"returns a Laplace.*head="):
        cell_of("laplace")


@pytest.mark.slow
def test_a_tensor_is_taken_for_logits_only_when_that_is_asked():
    x = torch.randn(8, 16, 8)
    assert under_autocast("logits", x).ratio_spread is None
    named, function = (under_autocast("logits", x, head=head) for head in ("output", lambda y: y))
    assert named.ratio_spread == function.ratio_spread > 0
    assert (named.policy_part, function.policy_part) == ("whole", "cell")


@pytest.mark.parametrize(
    ("kind", "head", "message"), [("two", "output", "has 2"), ("logits", "actor", "--head output")]
)
def test_a_head_that_a_cell_lacks_is_refused(kind, head, message):
    with pytest.raises(rnncheck.InputError, match=message):
        rows_of(cells=cell_of(kind), head=head)


def test_a_value_head_has_a_value_error_and_no_actions():
    model, x = agent(), torch.randn(8, 16, 8)
    with torch.no_grad():
        old = model.critic(model.rnn(x.transpose(0, 1))[0])

    def shrunk(rnn, x, h, resets, mode):
        y, h = rnn(x, h)
        return y * (1 - 2**-10), h

    expected = (2**-10 * (old - model.critic.bias)).norm() / old.norm()
    for head in ("critic", model.critic):
        row = rows_of(weights=model, head=head, inputs={"x": x}, backends={"mine": shrunk}, modes="bf16")[
            "bf16"
        ]
        assert row.value_error == pytest.approx(expected.item(), rel=1e-2)
        assert row.changed_actions is row.ratio_spread is row.policy_kl is row.bias_spread is None


def test_a_limit_on_actions_cannot_pass_on_a_value_head():
    options = QUICK | {"weights": agent(), "head": "critic", "steps": 16, "backends": "loop", "modes": "ieee"}
    gate = rnncheck.compare(**options, max_bias_spread=1).gate
    assert gate.status == "inconclusive" and "a value head has no actions" in gate.findings[0].message


@pytest.mark.slow
def test_the_whole_policy_in_the_docs():
    page = (Path(__file__).parents[3] / "docs/auditing.md").read_text(encoding="utf-8")
    names = {"rnncheck": rnncheck, "torch": torch, "nn": nn, "Categorical": Categorical}
    exec(re.search(r"```python\n(class Policy.*?)```", page, re.DOTALL)[1], names)
    assert "cover the whole policy" in " ".join(str(names["report"]).split())
