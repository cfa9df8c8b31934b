"""sb3-contrib's RecurrentPPO with its default head, two tanh layers. It knows nothing of rnncheck."""

import argparse

from sb3_contrib import RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env

parser = argparse.ArgumentParser()
parser.add_argument("--device", default="cpu")
parser.add_argument("--rounds", type=int, default=2)
parser.add_argument("--hidden", type=int, default=256)
parser.add_argument("--steps", type=int, default=128)
args = parser.parse_args()

model = RecurrentPPO(
    "MlpLstmPolicy",
    make_vec_env("CartPole-v1", 8, seed=0),
    n_steps=args.steps,
    n_epochs=4,
    policy_kwargs={"lstm_hidden_size": args.hidden},
    device=args.device,
    seed=0,
)
model.learn(args.rounds * 8 * args.steps)
