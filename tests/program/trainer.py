"""A training script in rsl_rl's shape, with two LSTMs and padded episodes. Each word in argv adds a twist."""

import atexit
import multiprocessing
import os
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

assert "torch" not in sys.modules and __name__ == "__main__"

import torch  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn.utils.rnn import pad_sequence  # noqa: E402

ENVS, STEPS, TWISTS = 4, 10, sys.argv[1:]
torch.manual_seed(0)


class Model(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.rnn, self.state = nn.LSTM(5, 8), (torch.zeros(1, ENVS, 8),) * 2
        self.mlp = nn.Sequential(nn.Linear(8, 8), nn.ELU(), nn.Linear(8, 8), nn.ELU(), nn.Linear(8, outputs))
        self.std = nn.Parameter(torch.full((outputs,), 0.1))

    def step(self, observation, done):
        self.before = [part * ~done[:, None] for part in self.state]
        y, self.state = self.rnn(observation[None], self.before)
        return self.mlp(y.squeeze(0))


def overwrite():
    Path("checkpoint").write_text("overwritten")


def work():
    try:
        time.sleep(60)
    finally:
        overwrite()


def train():
    actor, critic, teacher = Model(3), Model(1), Model(3)
    optimizers = [torch.optim.SGD(model.parameters(), 0.01) for model in (critic, actor)]
    for round_ in range(3):
        observations, dones, states = torch.randn(STEPS, ENVS, 5), torch.rand(STEPS, ENVS) < 0.1, []
        with torch.inference_mode():
            for observation, done in zip(observations, dones, strict=True):
                action = torch.distributions.Normal(actor.step(observation, done), actor.std).sample()
                critic.step(observation, done)
                teacher.step(observation, done)  # It is never trained, so nothing must wait for that.
                states.append((critic.before, actor.before))
        print(round_, action.sum().item().hex(), torch.rand(()).item())
        torch.save((actor.state_dict(), observations, dones, states[0][1]), f"round{round_}.pt")
        cuts = [sorted({0, *column.nonzero()[:, 0].tolist(), STEPS}) for column in dones.T]
        spans = [(env, *span) for env, each in enumerate(cuts) for span in pairwise(each)]
        x = pad_sequence([observations[start:stop, env] for env, start, stop in spans])
        mask = pad_sequence([torch.ones(stop - start, dtype=torch.bool) for _, start, stop in spans])
        for _ in range(2):
            for n, (model, optimizer) in enumerate(zip((critic, actor), optimizers, strict=True)):
                state = [torch.stack([states[t][n][k][:, env] for env, t, _ in spans], 1) for k in (0, 1)]
                y = model.rnn(x, None if "zero" in TWISTS and model is critic else state)[0]
                optimizer.zero_grad()
                model.mlp(y[mask]).square().mean().backward()
                optimizer.step()
            with torch.no_grad():  # As a check of the KL between updates, which is no collection.
                for now in x:
                    actor.rnn(now[None])


if "workers" in TWISTS:
    forked = multiprocessing.get_context("fork").Process(target=work)
    forked.start()
    detached = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"], start_new_session=True)
    Path("processes").write_text(f"{os.getpid()} {forked.pid} {detached.pid}")
if "elsewhere" in TWISTS:
    (child := multiprocessing.get_context("fork").Process(target=train)).start()
    child.join()
else:
    atexit.register(overwrite)
    try:
        train()
    finally:
        overwrite()
