import pytest
import torch
from torch.testing import assert_close

import rnncheck
from rnncheck.errors import InputError
from rnncheck.loaders.checkpoint import load_network
from rnncheck.loaders.head import load_head
from rnncheck.loaders.inputs import load_feed

sb3_contrib = pytest.importorskip("sb3_contrib")
env_util = pytest.importorskip("stable_baselines3.common.env_util")


def agent(actor_layers):
    env = env_util.make_vec_env("Pendulum-v1", 3, env_kwargs={"max_episode_steps": 11})
    policy = {"lstm_hidden_size": 8, "net_arch": {"pi": actor_layers, "vf": []}, "log_std_init": -0.5}
    options = {"n_steps": 32, "batch_size": 48, "n_epochs": 2, "seed": 0, "device": "cpu"}
    return sb3_contrib.RecurrentPPO("MlpLstmPolicy", env, policy_kwargs=policy, **options)


def test_a_saved_agent(tmp_path):
    model, path = agent([]), tmp_path / "agent.zip"
    model.save(path)
    with pytest.raises(InputError, match="2 RNNs: lstm_actor, lstm_critic"):
        load_network(path, None)
    for name in ("actor", "critic"):
        expected = getattr(model.policy, f"lstm_{name}").all_weights
        assert_close(load_network(path, name).weights(), expected[0], rtol=0, atol=0)
    assert load_head(path, "action").log_std.tolist() == [-0.5]
    assert load_head(path, "value").log_std is None


def test_a_head_behind_other_layers_is_refused_though_its_width_fits(tmp_path):
    agent([8]).save(tmp_path / "agent.zip")
    with pytest.raises(InputError, match=r"mlp_extractor\.policy_net lies between"):
        load_head(tmp_path / "agent.zip", "action_net")


def test_capturing_learn_gives_the_rollout_that_ppo_trained_on(replay):
    plain = agent([]).learn(96).policy.state_dict()
    model = agent([])
    with pytest.warns(UserWarning, match="weights had changed"), rnncheck.capture(model.policy) as recording:
        model.learn(96)
    assert_close(model.policy.state_dict(), plain, rtol=0, atol=0)

    def collected(name):
        return torch.from_numpy(getattr(model.rollout_buffer, name)).reshape(3, 32)

    def outputs(module, head):
        network = load_network(recording, module)
        feed = load_feed(recording, network, None)
        assert feed.resets[:3, :32].any(0).nonzero().flatten().tolist() == [11, 22]
        return (replay(network, feed) @ head.weight.T + head.bias)[:3, :32, 0]

    action = load_head(recording, "action_net")
    policy = torch.distributions.Normal(outputs("actor", action), action.log_std.exp())
    assert_close(policy.log_prob(collected("actions")), collected("log_probs"))
    assert_close(outputs("critic", load_head(recording, "value_net")), collected("values"))


def test_a_named_head_and_the_policys_own_distribution_agree():
    model = agent([])
    with rnncheck.capture(model.policy) as recording:
        observations, state = model.env.reset(), None
        for _ in range(10):
            actions, state = model.predict(observations, state)
            observations = model.env.step(actions)[0]

    def own(y):
        return model.policy._get_action_dist_from_latent(y).distribution

    options = {"inputs": recording, "backends": "triton", "modes": "bf16", "timing": False, "grad": False}
    named, called = (rnncheck.compare(head=head, **options).rows[0] for head in ("action_net", own))
    assert named.policy_kl > 0
    assert named.policy_kl == pytest.approx(called.policy_kl, rel=0.01, abs=0)
