"""rsl_rl's PPO runner on a toy task: an LSTM, three layers, then a Gaussian. It knows nothing of rnncheck."""

import argparse

import torch
from rsl_rl.env import VecEnv
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict

parser = argparse.ArgumentParser()
parser.add_argument("--device", default="cpu")
parser.add_argument("--rounds", type=int, default=2)
parser.add_argument("--hidden", type=int, default=256)
parser.add_argument("--steps", type=int, default=24)
parser.add_argument("--autocast", action="store_true")
parser.add_argument("--normalise", action="store_true")
parser.add_argument("--cell", default="lstm")
args = parser.parse_args()
torch.manual_seed(0)


class Points(VecEnv):
    """Points that are to be steered to the origin."""

    def __init__(self):
        self.num_envs, self.num_actions, self.max_episode_length = 64, 12, 100
        self.device, self.cfg = args.device, {}
        self.episode_length_buf = torch.zeros(self.num_envs, dtype=torch.long, device=self.device)
        self.places = torch.randn(self.num_envs, 12, device=self.device)

    def get_observations(self):
        return TensorDict({"policy": self.places}, [self.num_envs])

    def step(self, actions):
        dones = torch.rand(self.num_envs, device=self.device) < 0.03
        self.places = torch.where(dones[:, None], torch.randn_like(actions), self.places + 0.1 * actions)
        return self.get_observations(), -self.places.norm(dim=1), dones.long(), {}


model = {
    "class_name": "RNNModel",
    "rnn_type": args.cell,
    "rnn_hidden_dim": args.hidden,
    "obs_normalization": args.normalise,
}
config = {
    "num_steps_per_env": args.steps,
    "save_interval": 100,
    "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
    "algorithm": {"class_name": "PPO", "use_mixed_precision": args.autocast},
    "actor": model | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
    "critic": model,
}
runner = OnPolicyRunner(Points(), config, device=args.device)
runner.learn(args.rounds)
