"""Train a small recurrent PPO policy and capture a rollout of it. docs/tutorial.md goes on from here.

Writes ppo.zip and rollout.npz to the current folder.
"""

import argparse

import gymnasium as gym
import numpy as np
import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env

import rnncheck

ENVS = 16
ROLLOUT_STEPS = 256


def hide_velocities(env: gym.Env) -> gym.Env:
    """With positions alone, the policy has to remember where the cart and the pole were."""
    scale = np.array([2.4, 0.1], dtype=np.float32)
    space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    return gym.wrappers.TransformObservation(env, lambda observation: observation[::2] / scale, space)


def train(steps: int) -> RecurrentPPO:
    model = RecurrentPPO(
        "MlpLstmPolicy",
        make_vec_env("CartPole-v1", ENVS, wrapper_class=hide_velocities),
        n_steps=16,
        batch_size=16 * ENVS,
        n_epochs=8,
        learning_rate=3e-3,
        gamma=0.95,
        # With no layers after the actor's LSTM, action_net alone turns its output into logits.
        policy_kwargs={"lstm_hidden_size": 64, "net_arch": {"pi": [], "vf": [64]}},
        seed=0,
    )
    return model.learn(steps)


def play(model: RecurrentPPO) -> int:
    """An ordinary evaluation loop. Returns the number of episodes that it began."""
    env = model.get_env()
    observations, state, starts = env.reset(), None, np.ones(ENVS, dtype=bool)
    episodes = 0
    for _ in range(ROLLOUT_STEPS):
        episodes += starts.sum()
        actions, state = model.predict(observations, state, starts)
        observations, _, starts, _ = env.step(actions)
    return episodes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train-steps", type=int, default=8192, help="environment steps to train for")
    torch.set_num_threads(1)  # The network is too small to gain from more.

    model = train(parser.parse_args().train_steps)
    model.save("ppo.zip")

    with rnncheck.capture(model.policy) as recording:
        episodes = play(model)
    recording.save("rollout.npz")
    print(f"Saved ppo.zip and rollout.npz. Episodes last {ENVS * ROLLOUT_STEPS / episodes:.0f} steps.")


if __name__ == "__main__":
    main()
