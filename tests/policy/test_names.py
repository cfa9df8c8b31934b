import pytest

from rnncheck.policy.heads import is_value_head


@pytest.mark.parametrize(
    "name",
    [
        "critic",
        "value_net",
        "policy.value_net",
        "base.critic_linear",
        "actor_critic.critic.2",
        "ValueHead.fc",
        "model/vf",
        "fc_v",
        "baseline",
        "qf1",
    ],
)
def test_a_critic_is_known_by_its_name(name):
    assert is_value_head(name, 1)


@pytest.mark.parametrize(
    "name", ["actor", "actor_critic.mu", "ActorCritic.fc", "critic.action_net", "decoder.conv", "vad", ""]
)
def test_other_heads_are_not_critics(name):
    assert not is_value_head(name, 1)


def test_q_values_pick_actions_and_a_critic_with_many_outputs_does_not():
    assert not is_value_head("q_net", 4)
    assert is_value_head("critic", 51)
