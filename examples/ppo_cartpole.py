"""An ordinary training script: sb3-contrib's recurrent PPO on CartPole. docs/tutorial.md audits it."""

import gymnasium as gym
import numpy as np
import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env


def hide_velocities(env: gym.Env) -> gym.Env:
    """With positions alone, the policy has to remember where the cart and the pole were."""
    scale = np.array([2.4, 0.1], dtype=np.float32)
    space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    return gym.wrappers.TransformObservation(env, lambda observation: observation[::2] / scale, space)


def main() -> None:
    torch.set_num_threads(1)  # The network is too small to gain from more.
    model = RecurrentPPO(
        "MlpLstmPolicy",
        make_vec_env("CartPole-v1", 16, wrapper_class=hide_velocities),
        n_steps=32,
        batch_size=256,
        n_epochs=8,
        learning_rate=3e-3,
        gamma=0.95,
        policy_kwargs={"lstm_hidden_size": 64},
        seed=0,
    )
    model.learn(100_000)
    model.save("ppo.zip")


if __name__ == "__main__":
    main()
