import pytest
import torch
from torch import nn
from torch.nn.functional import linear
from torch.testing import assert_close

from rnncheck.errors import InputError
from rnncheck.loaders.head import load_head


def test_linear_layers_and_pointwise_convolutions():
    model = nn.ModuleDict(
        {
            "pi": nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)),
            "final_conv": nn.Conv1d(4, 2, 1, bias=False),
            "wide_conv": nn.Conv1d(4, 2, 3),
            "norm": nn.LayerNorm(7),
        }
    )
    state, y = {"state_dict": model.state_dict()}, torch.randn(5, 4)
    pi, conv = load_head(state, "pi"), load_head(state, "conv")
    assert_close(linear(y, pi.weight, pi.bias), model["pi"](y))
    assert_close(linear(y, conv.weight, conv.bias), model["final_conv"](y[..., None])[..., 0])
    assert (pi.name, pi.log_std) == ("state_dict.pi", None)
    with pytest.raises(InputError, match=r"Choose from: state_dict.pi, state_dict.final_conv\.$"):
        load_head(state, "norm")


@pytest.mark.parametrize(
    ("head", "noise", "size", "belongs"),
    [
        ("action_net", "log_std", (2,), True),
        ("actor_mean.0", "actor_logstd", (1, 2), True),
        ("agent.mu", "agent.log_sigma", (), True),
        ("actor_critic.mu", "actor_critic.log_std", (2,), True),
        ("dist.fc_mean", "dist.logstd._bias", (2, 1), True),
        ("mu", "log_std.value", (2,), True),
        ("value_net", "log_std", (2,), False),
        ("logits", "obs_std", (2,), False),
        ("first.mu", "second.log_std", (2,), False),
        ("gripper", "log_std", (5,), False),
    ],
)
def test_which_log_std_belongs_to_a_head(head, noise, size, belongs):
    log_std = torch.randn(size)
    found = load_head({head: nn.Linear(4, 2).state_dict(), noise: log_std}, head).log_std
    assert_close(found, log_std.flatten().expand(2) if belongs else None)


@pytest.mark.parametrize(
    ("noise", "message"),
    [
        ({"fc_logstd": nn.Linear(4, 2).state_dict()}, "comes from a layer"),
        ({"log_std": torch.zeros(4, 2)}, "depends on the state"),
        ({"log_std": torch.zeros(4, 1)}, "depends on the state"),
        ({"std": torch.ones(2)}, "or the logarithm"),
        ({"sigma_param": torch.zeros(2, 1)}, "or the logarithm"),
        ({"log_std": torch.zeros(2), "old_log_std": torch.ones(2)}, "any of log_std, old_log_std"),
    ],
)
def test_a_gaussian_that_is_not_one_layer_is_refused(noise, message):
    with pytest.raises(InputError, match=f"{message}.*callable"):
        load_head({"mean": nn.Linear(4, 2).state_dict()} | noise, "mean")
