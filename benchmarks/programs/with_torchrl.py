"""PPO from TorchRL's collector, LSTMModule, GAE and ClipPPOLoss. It knows nothing of rnncheck."""

import argparse

import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.collectors import Collector
from torchrl.envs import GymEnv, InitTracker, SerialEnv, TransformedEnv
from torchrl.modules import MLP, LSTMModule, OneHotCategorical, ProbabilisticActor, set_recurrent_mode
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

parser = argparse.ArgumentParser()
parser.add_argument("--device", default="cpu")
parser.add_argument("--rounds", type=int, default=2)
parser.add_argument("--hidden", type=int, default=128)
parser.add_argument("--steps", type=int, default=64)
args = parser.parse_args()
torch.manual_seed(0)

env = TransformedEnv(SerialEnv(4, lambda: GymEnv("CartPole-v1", device=args.device)), InitTracker())
env.set_seed(0)
encoder = TensorDictModule(MLP(4, 32, num_cells=[32]), ["observation"], ["embedding"])
memory = LSTMModule(32, args.hidden, in_key="embedding", out_key="features")
head = MLP(args.hidden, 2, num_cells=[64, 64])
actor = ProbabilisticActor(
    TensorDictSequential(encoder, memory, TensorDictModule(head, ["features"], ["logits"])),
    in_keys=["logits"],
    distribution_class=OneHotCategorical,
    return_log_prob=True,
).to(args.device)
critic = TensorDictModule(MLP(4, 1, num_cells=[64]), ["observation"], ["state_value"]).to(args.device)
env.append_transform(memory.make_tensordict_primer())

advantage = GAE(gamma=0.99, lmbda=0.95, value_network=critic, device=args.device)
loss = ClipPPOLoss(actor, critic)
optimizer = torch.optim.Adam(loss.parameters(), 1e-3)
frames = 4 * args.steps
for rollout in Collector(env, actor, frames_per_batch=frames, total_frames=args.rounds * frames):
    with torch.no_grad():
        advantage(rollout)
    for _ in range(4):
        for envs in torch.randperm(4).chunk(2):
            with set_recurrent_mode(True):
                losses = loss(rollout[envs])
            optimizer.zero_grad()
            (losses["loss_objective"] + losses["loss_critic"] + losses["loss_entropy"]).backward()
            optimizer.step()
