"""Recurrent PPO, and how many of its LSTM's outputs at each first update have the bits of collection.

Collection steps all environments together. The update runs minibatches of padded sequences.
"""

import argparse

import torch
from sb3_contrib import RecurrentPPO
from sb3_policy import OneCallLstmPolicy
from stable_baselines3.common.env_util import make_vec_env

STEPS = 32


class Witness:
    """Keeps the actor's outputs by their observation, and compares those of an update's first minibatch."""

    def __init__(self, lstm: torch.nn.Module) -> None:
        self.collected: dict[bytes, torch.Tensor] = {}
        self.equal = self.compared = 0
        lstm.register_forward_hook(self.look)

    def look(self, lstm: torch.nn.Module, args: tuple, output: tuple) -> None:
        keys = [row.tobytes() for row in args[0].flatten(0, 1).detach().cpu().numpy()]
        outputs = dict(zip(keys, output[0].flatten(0, 1).detach().cpu(), strict=True))
        if not lstm.training:
            self.collected |= outputs
            return
        for key in outputs.keys() & self.collected.keys():  # Padding was never collected.
            self.equal += int((outputs[key] == self.collected[key]).sum())
            self.compared += lstm.hidden_size
        self.collected = {}  # The weights are about to change.


def train(updates: int, envs: int = 8, **options: object) -> Witness:
    model = RecurrentPPO(
        OneCallLstmPolicy,
        make_vec_env("CartPole-v1", envs, seed=0),
        n_steps=STEPS,
        batch_size=envs * STEPS // 2,
        n_epochs=2,
        policy_kwargs=options,
        seed=0,
    )
    witness = Witness(model.policy.lstm_actor)
    model.learn(updates * envs * STEPS)
    return witness


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", default="tf32-rn")
    parser.add_argument("--updates", type=int, default=3)
    parser.add_argument("--envs", type=int, default=8)
    options = parser.parse_args()
    for invariant in (False, True):
        found = train(options.updates, options.envs, precision=options.precision, batch_invariant=invariant)
        print(f"batch_invariant={invariant}: {found.equal:,} of {found.compared:,} outputs are equal")


if __name__ == "__main__":
    main()
