"""Inside TorchRL and Stable-Baselines3, against the same programs on torch's modules."""

import copy
import importlib
from pathlib import Path

import pytest
import torch

from rnncheck import nn
from rnncheck.formats import flags
from tests.nn.test_modules import cells, devices


@pytest.fixture
def example(monkeypatch):
    pytest.importorskip("sb3_contrib")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module


def torchrl_module(cell, **options):
    modules = pytest.importorskip("torchrl.modules")
    keys = ["h", "c"] if cell == "LSTM" else ["h"]
    names = {"in_keys": ["x", *keys], "out_keys": ["y", *(("next", key) for key in keys)]}
    return getattr(modules, f"{cell}Module")(3, 21, num_layers=2, **names, **options), keys


@devices
@cells
@pytest.mark.parametrize("size", [(4,), (4, 9)], ids=["stepping", "sequence"])
def test_torchrls_modules(cell, size, device):
    theirs, keys = torchrl_module(cell, default_recurrent_mode=len(size) == 2)
    ours = nn.swap(copy.deepcopy(theirs), precision="ieee").to(device)
    values = {"x": torch.randn(*size, 3), "is_init": torch.rand(*size, 1) < 0.3}
    values |= {key: torch.randn(*size, 2, 21) for key in keys}
    data = pytest.importorskip("tensordict").TensorDict(values, size)

    def run(module, data):
        outputs = [module(data.clone())[key] for key in module.out_keys]
        loss = sum(output.sin().sum() for output in outputs)
        return [tensor.cpu() for tensor in (*outputs, *torch.autograd.grad(loss, list(module.parameters())))]

    torch.testing.assert_close(run(ours, data.to(device)), run(theirs, data))


def test_a_torchrl_backend_that_bypasses_the_module_is_named():
    module, _ = torchrl_module("GRU")
    module.recurrent_backend = "scan"
    with pytest.warns(UserWarning, match="recurrent_backend to 'pad'"):
        nn.swap(module)


@devices
def test_the_sb3_policy_trains_as_sb3s_own_with_one_call_per_minibatch(example, device, tmp_path):
    from sb3_contrib import RecurrentPPO

    def train(policy):
        options = {"n_steps": 48, "batch_size": 48, "n_epochs": 1, "seed": 0, "device": device}
        model = RecurrentPPO(policy, "CartPole-v1", policy_kwargs={"lstm_hidden_size": 21}, **options)
        calls = []
        hook = model.policy.lstm_actor.register_forward_hook(lambda lstm, *_: calls.append(lstm.training))
        with flags.pinned(tf32=False):
            model.learn(48)
        hook.remove()
        return model, sum(calls)

    (ours, our_calls), (theirs, their_calls) = (
        train(example("sb3_policy").OneCallLstmPolicy),
        train("MlpLstmPolicy"),
    )
    assert our_calls == 1 < their_calls
    gradients = [[weight.grad for weight in model.policy.parameters()] for model in (ours, theirs)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-6)
    ours.save(tmp_path / "ppo.zip")
    assert type(RecurrentPPO.load(tmp_path / "ppo.zip").policy.lstm_actor) is nn.LSTM
    theirs.set_parameters(str(tmp_path / "ppo.zip"))
    torch.testing.assert_close(theirs.policy.state_dict(), ours.policy.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_a_swapped_sb3_policy_survives_a_resume(tmp_path):
    algorithm = pytest.importorskip("sb3_contrib").RecurrentPPO
    options = {"n_steps": 8, "batch_size": 8, "n_epochs": 1, "policy_kwargs": {"lstm_hidden_size": 5}}
    model, other = (algorithm("MlpLstmPolicy", "CartPole-v1", device="cpu", **options) for _ in range(2))

    def resumed(model):
        model.save(tmp_path / "ppo.zip")
        loaded = algorithm.load(tmp_path / "ppo.zip", env=model.env, device="cpu")
        torch.testing.assert_close(loaded.policy.state_dict(), model.policy.state_dict(), rtol=0, atol=0)
        return loaded

    nn.swap(nn.swap(model.policy), precision="tf32-rn", batch_invariant=True)
    twice = resumed(resumed(model).learn(8))
    for lstm in (twice.policy.lstm_actor, twice.policy.lstm_critic):
        assert (type(lstm), lstm.precision, lstm.batch_invariant) == (nn.LSTM, "tf32-rn", True)
    nn.unswap(twice.policy)
    assert twice.policy_class is other.policy_class is type(other.policy)
    assert type(resumed(twice).policy.lstm_actor) is torch.nn.LSTM


def test_ppo_updates_on_the_bits_that_it_collected(example):
    found = example("ppo_same_bits").train(2, precision="tf32-rn", batch_invariant=True, lstm_hidden_size=37)
    assert found.equal == found.compared == 2 * 128 * 37
