"""A training update in TorchRL and in Stable-Baselines3, before and after the swap.

Run by itself, it also works on a CPU.
"""

import copy
import sys
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path

import torch
from speed_contenders import synchronised

from rnncheck import nn

Update = Callable[[], object]
MODE = "tf32-rn"


def _device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def torchrl_updates(cell: str, batch: int, steps: int, hidden: int) -> list[Update]:
    """Forward, backward and Adam for a module in sequence mode, with TorchRL's default backend."""
    from tensordict import TensorDict
    from torchrl import modules

    keys = ["h", "c"] if cell == "LSTM" else ["h"]
    names = {"in_keys": ["x", *keys], "out_keys": ["y", *(("next", key) for key in keys)]}
    before = getattr(modules, f"{cell}Module")(
        hidden, hidden, device=_device(), default_recurrent_mode=True, **names
    )
    values = {"x": torch.randn(batch, steps, hidden), "is_init": torch.rand(batch, steps, 1) < 0.01}
    values |= {key: torch.zeros(batch, steps, 1, hidden) for key in keys}
    data = TensorDict(values, (batch, steps)).to(_device())

    def update_of(module: torch.nn.Module) -> Update:
        optimizer = torch.optim.Adam(module.parameters())

        def update() -> None:
            optimizer.zero_grad()
            module(data.copy())["y"].square().mean().backward()
            optimizer.step()

        return update

    return [update_of(before), update_of(nn.swap(copy.deepcopy(before), precision=MODE))]


def sb3_updates() -> list[Update]:
    """One minibatch of RecurrentPPO's default size and policy, on Pendulum."""
    from sb3_contrib import RecurrentPPO

    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    from sb3_policy import OneCallLstmPolicy

    policies = {"MlpLstmPolicy": {}, OneCallLstmPolicy: {"precision": MODE}}
    return [
        RecurrentPPO(policy, "Pendulum-v1", n_epochs=1, policy_kwargs=options, seed=0).learn(128).train
        for policy, options in policies.items()
    ]


def cases() -> Iterator[tuple[str, list[Update]]]:
    torch.manual_seed(0)
    if find_spec("torchrl"):
        size = (64, 128, 256) if _device() == "cuda" else (16, 64, 64)
        for cell in ("LSTM", "GRU"):
            yield "TorchRL `{}Module`, B={}, T={}, I=H={}".format(cell, *size), torchrl_updates(cell, *size)
    if find_spec("sb3_contrib"):
        yield "sb3-contrib `RecurrentPPO`, 128 steps, H=256", sb3_updates()


def rows() -> Iterator[dict[str, str]]:
    for name, updates in cases():
        before, after = synchronised(updates)
        yield {
            "Update": name,
            "Before, ms": f"{before:.1f}",
            "After, ms": f"{after:.1f}",
            "Speed-up": f"{before / after:.1f}",
        }


if __name__ == "__main__":
    for row in rows():
        print(*(f"{name}: {value}" for name, value in row.items()), sep="; ", flush=True)
