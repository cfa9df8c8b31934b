"""Capture of transformers' layers: the recording replays what their own functions returned."""

import numpy as np
import pytest
import torch

import rnncheck
from rnncheck.errors import InputError
from rnncheck.loaders.containers import read
from rnncheck.loaders.inputs import load_feed
from rnncheck.loaders.inventory import inventory
from rnncheck.loaders.linear_inputs import linear_network
from tests.linear import distance

transformers = pytest.importorskip("transformers")


def mamba2():
    sizes = {
        "hidden_size": 16,
        "num_heads": 4,
        "head_dim": 8,
        "state_size": 6,
        "n_groups": 2,
        "chunk_size": 8,
    }
    model = transformers.Mamba2ForCausalLM(
        transformers.Mamba2Config(vocab_size=32, num_hidden_layers=2, **sizes)
    )
    layer = model.backbone.layers[1].mixer
    layer.D.data.zero_()
    return model.eval(), layer


def qwen3_next():
    config = transformers.Qwen3NextConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=3,
        layer_types=["linear_attention", "linear_attention", "full_attention"],
        mlp_only_layers=[0, 1, 2],
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=8,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=6,
        linear_value_head_dim=8,
    )
    model = transformers.Qwen3NextForCausalLM(config)
    layer = model.model.layers[1].linear_attn
    layer.A_log.data -= 5  # So that it remembers.
    return model.eval(), layer


def generate(model, **options):
    prompt = torch.arange(22).view(2, 11) + 3
    return model.generate(prompt, max_new_tokens=6, min_new_tokens=6, do_sample=False, **options)


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize(("build", "cell"), [(mamba2, "mamba2"), (qwen3_next, "gated-delta")])
def test_prefill_and_decode_replay_as_one_rollout(build, cell, beams, replay, tmp_path):
    (model, layer), outputs = build(), []
    unwatched = generate(model, num_beams=beams)
    layer.norm.register_forward_pre_hook(
        lambda _, given: outputs.append(given[0].reshape(2 * beams, -1, 4, 8))
    )
    with rnncheck.capture(model) as recording:
        assert torch.equal(generate(model, num_beams=beams), unwatched)
    recording.save(path := tmp_path / "model.npz")
    network = linear_network(read(path), "layers.1", None)
    feed = load_feed(path, network)
    assert (network.recurrence.name, feed.steps) == (cell, 16)
    assert distance(replay(network, feed), torch.cat(outputs, 1)) < 1e-5
    if beams == 1:
        assert feed.resets is None
    else:  # A beam that takes over another's state is reset to it.
        assert feed.stored.states[0].shape[1] == feed.resets.sum() < feed.resets.numel() / 3
    assert [rnn["cell"] for rnn in inventory(path)["rnns"]] == [cell] * 2
    with pytest.raises(InputError, match=r"2 layers.*--module"):
        linear_network(read(path), None, None)


def test_one_layer_can_be_captured_under_a_cap_and_transformers_is_left_as_it_was(tmp_path):
    model, layer = mamba2()
    home = transformers.models.mamba2.modeling_mamba2
    before = dict(vars(home))
    with pytest.warns(match="max_bytes"), rnncheck.capture(layer, max_bytes=8000) as recording:
        generate(model)
    assert vars(home) == before
    recording.save(path := tmp_path / "layer.npz")
    assert 6000 < sum(array.nbytes for array in np.load(path).values()) <= 8000
    assert linear_network(read(path), None, None).recurrence.heads == 4


def test_every_layer_of_a_recording_is_audited():
    model, _ = mamba2()
    with rnncheck.capture(model) as recording:
        generate(model)
    report = rnncheck.compare(
        weights=recording, module="all", backends="transformers", modes="ieee", device="cpu", no_timing=True
    )
    assert [row.workload for row in report.rows] == ["backbone.layers.0.mixer", "backbone.layers.1.mixer"]
    assert all(row.rel_error < 1e-6 and not row.wrong for row in report.rows)
