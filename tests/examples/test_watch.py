import warnings

import pytest
import torch

pytest.importorskip("sb3_contrib")
events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")

from sb3_contrib import RecurrentPPO  # noqa: E402
from torch.utils.tensorboard import SummaryWriter  # noqa: E402

from examples import watch_loop, watch_sb3  # noqa: E402

BIAS = "rnncheck/lstm/triton-tf32-emulated/bias_spread"


def logged(folder):
    """By tag, what TensorBoard itself reads."""
    (file,) = folder.rglob("events.*")
    log = events.EventAccumulator(str(file)).Reload()
    return {tag: [event.value for event in log.Scalars(tag)] for tag in log.Tags()["scalars"]}


def run_loop(agent, folder, updates):
    with SummaryWriter(folder) as writer:
        watch_loop.train(agent, watch_loop.Collector(watch_loop.cart_poles()), writer, updates, audit_every=2)
    return logged(folder)


def test_the_loop_logs_every_update_and_its_audits(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        curves = run_loop(watch_loop.Agent(4, 2), tmp_path, 3)
    assert len(curves["on_policy/ratio_spread"]) == 3 and max(curves["on_policy/ratio_worst"]) < 1e-5
    assert len(curves["rnncheck/lstm/cudnn-tf32-emulated/bias_spread"]) == 2
    assert min(curves["rnncheck/lstm/cudnn-tf32-emulated/ratio_spread"]) > 0


def test_the_loop_warns_of_an_update_that_swaps_batch_and_time(tmp_path):
    class Swapping(watch_loop.Agent):
        def forward(self, observations, starts, state):
            steps, envs = starts.shape
            return super().forward(observations.reshape(envs, steps, -1).transpose(0, 1), starts, state)

    with pytest.warns(UserWarning, match="looks like a bug.*swapped"):
        run_loop(Swapping(4, 2), tmp_path, 4)


def small_ppo(env, **options):
    sizes = {"lstm_hidden_size": 16, "net_arch": [16]}
    return RecurrentPPO(
        "MlpLstmPolicy",
        env,
        n_steps=48,
        batch_size=48,
        n_epochs=1,
        policy_kwargs=sizes,
        seed=0,
        device="cpu",
        **options,
    )


def watch():
    return watch_sb3.WatchDrift(every=2, backends="triton", modes="tf32", grad=False, device="cpu")


@pytest.mark.slow
@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_the_callback_logs_every_rollout_and_its_audits(env, tmp_path):
    model = small_ppo(env, tensorboard_log=str(tmp_path), verbose=1)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model.learn(3 * 48, callback=watch())
    curves = logged(tmp_path)
    assert len(curves["on_policy/ratio_spread"]) == 3 and max(curves["on_policy/ratio_worst"]) < 1e-5
    assert len(curves[BIAS]) == 2 and min(curves[BIAS]) > 0
    assert not model.policy.lstm_actor._forward_hooks


def test_the_callback_warns_of_training_that_differs_from_collection():
    model = small_ppo("CartPole-v1")
    torch.nn.init.normal_(model.policy.action_net.weight)
    evaluate = model.policy.evaluate_actions
    model.policy.evaluate_actions = lambda observations, *rest: evaluate(observations.roll(1, 0), *rest)
    with pytest.warns(UserWarning, match="looks like a bug"):
        model.learn(48, callback=watch())
