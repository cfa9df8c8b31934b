"""Recurrent PPO in one file, in CleanRL's style: training steps the LSTM as collection does.

It needs only torch, and knows nothing of rnncheck. The task is to recall a cue that an episode began with.
"""

import argparse

import torch
from torch import nn
from torch.distributions import Categorical

parser = argparse.ArgumentParser()
parser.add_argument("--device", default="cpu")
parser.add_argument("--rounds", type=int, default=2)
parser.add_argument("--hidden", type=int, default=128)
parser.add_argument("--steps", type=int, default=128)
parser.add_argument("--autocast", action="store_true", help="train, but do not collect, under autocast")
parser.add_argument("--cell", default="lstm", choices=["lstm", "gru"])
args = parser.parse_args()
ENVS, FEATURES, ACTIONS = 8, 16, 4
torch.manual_seed(0)


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(FEATURES, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU())
        self.memory = {"lstm": nn.LSTM, "gru": nn.GRU}[args.cell](256, args.hidden)
        self.actor, self.critic = nn.Linear(args.hidden, ACTIONS), nn.Linear(args.hidden, 1)

    def forward(self, observations, dones, state):
        outputs = []
        for features, done in zip(self.encoder(observations).float(), dones, strict=True):
            state = [part * (1 - done)[None, :, None] for part in state]
            y, state = self.memory(features[None], state if args.cell == "lstm" else state[0])
            state = state if args.cell == "lstm" else [state]
            outputs.append(y)
        hidden = torch.cat(outputs)
        return Categorical(logits=self.actor(hidden).float()), self.critic(hidden)[..., 0], state


def random(*shape):
    return torch.rand(shape, device=args.device)


agent = Agent().to(args.device)
optimizer = torch.optim.Adam(agent.parameters(), 2.5e-4)
state = [torch.zeros(1, ENVS, args.hidden, device=args.device)] * (2 if args.cell == "lstm" else 1)
done, cue = torch.ones(ENVS, device=args.device), torch.zeros(ENVS, dtype=torch.long, device=args.device)
for _ in range(args.rounds):
    first_state, buffer = state, []
    for _ in range(args.steps):
        cue = torch.where(done > 0, (ACTIONS * random(ENVS)).long(), cue)
        observation = random(ENVS, FEATURES) + nn.functional.one_hot(cue, FEATURES) * done[:, None]
        with torch.no_grad():
            policy, value, state = agent(observation[None], done[None], state)
            action = policy.sample()
        reward = (action[0] == cue).float()
        buffer.append((observation, done, action[0], policy.log_prob(action)[0], reward - value[0], reward))
        done = (random(ENVS) < 0.05).float()
    rollout = [torch.stack(column) for column in zip(*buffer, strict=True)]

    for _ in range(4):
        for envs in torch.randperm(ENVS).chunk(4):
            observations, dones, actions, log_probs, advantages, rewards = (part[:, envs] for part in rollout)
            with torch.autocast(args.device, torch.bfloat16, enabled=args.autocast):
                policy, values, _ = agent(observations, dones, [part[:, envs] for part in first_state])
            ratio = (policy.log_prob(actions) - log_probs).exp()
            gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
            optimizer.zero_grad()
            ((values - rewards).square() - gain - 0.01 * policy.entropy()).mean().backward()
            optimizer.step()
