"""Capture of transformers' layers: the recording replays what their own functions returned."""

import numpy as np
import pytest
import torch

import rnncheck
from rnncheck.backends.runner import Runner
from rnncheck.cells.stack import loop, run_stack
from rnncheck.errors import InputError
from rnncheck.loaders.containers import read
from rnncheck.loaders.inputs import load_feed
from rnncheck.loaders.inventory import inventory
from rnncheck.loaders.linear_inputs import linear_network
from tests.linear import distance, requested
from tests.lm.families import small, tokens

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


def captured(model, prompt, module="layers.1", new_tokens=4, **options):
    with rnncheck.capture(model) as recording:
        model.generate(
            prompt, max_new_tokens=new_tokens, min_new_tokens=new_tokens, do_sample=False, **options
        )
    network = linear_network(read(recording), module, None)
    return recording, network, load_feed(recording, network)


@pytest.mark.parametrize(
    ("family", "cell"), [("kimi_linear", "kda"), *((f, "mamba1") for f in ("mamba", "falcon_mamba", "jamba"))]
)
def test_kimi_and_the_mamba_1_families_replay_to_the_state_in_their_cache(family, cell):
    model = small(family)
    with rnncheck.capture(model) as recording:
        output = model.generate(
            tokens(2, 9), max_new_tokens=4, min_new_tokens=4, return_dict_in_generate=True
        )
    cache = next(value for value in output.values() if hasattr(value, "layers"))
    network = linear_network(read(recording), "layers.1", None)
    feed = load_feed(recording, network)
    assert (network.recurrence.name, feed.steps, feed.resets) == (cell, 12, None)
    assert distance(run_stack(loop, network, feed)[1][0][0], cache.layers[1].recurrent_states[0]) < 1e-5


@pytest.mark.parametrize("family", ["zamba", "minimax", "rwkv"])
def test_another_family_is_not_said_to_have_no_recurrence(family):
    refusal = pytest.raises(InputError, match="Other recurrent layers cannot be recorded")
    with refusal, rnncheck.capture(small(family)):
        pass


@pytest.mark.slow
def test_rounding_starts_where_prefill_ended():
    model, _ = mamba2()
    recording, _, feed = captured(model, tokens(2, 200) % 32)
    assert feed.prefill.sum(1).tolist() == [200, 200] and not feed.prefill[:, 200:].any()
    options = {"backends": "loop", "modes": "ieee", "no_timing": True, "no_grad": True, "device": "cpu"}
    (served,) = rnncheck.compare(weights=recording, module="layers.1", state_dtypes="bf16", **options).rows
    (throughout,) = rnncheck.compare(inputs=dict(feed.inputs), state_dtypes="bf16", **options).rows
    assert 3e-4 < served.rel_error < 0.6 * throughout.rel_error  # It is not diluted by the prompt either.


def test_a_text_that_went_through_in_one_call_is_rounded_throughout():
    model, _ = mamba2()
    assert captured(model, tokens(2, 9) % 32, new_tokens=1)[2].prefill is None


@pytest.mark.parametrize("build", [mamba2, qwen3_next])
def test_left_padding_is_not_judged(build):
    mask = torch.arange(9) >= torch.tensor([[4], [0]])
    feed = captured(build()[0], tokens(2, 9) % 32, attention_mask=mask.long())[2]
    assert torch.equal(feed.valid[:, :9], mask) and feed.valid[:, 9:].all()


def test_speculative_decoding_is_refused():
    model, _ = qwen3_next()
    if not hasattr(transformers.Cache, "get_recurrent_states_to_keep"):
        pytest.skip("this transformers cannot undo a recurrent layer's steps")
    with pytest.warns(match="speculative"), pytest.raises(InputError, match="speculative decoding"):
        captured(model, torch.arange(12).view(1, 12) % 4 + 3, new_tokens=8, prompt_lookup_num_tokens=3)


@pytest.mark.parametrize(("build", "is_exact"), [(mamba2, True), (qwen3_next, False)])
def test_the_transformers_row_is_the_arithmetic_of_the_model_in_bf16(build, is_exact):
    (model, layer), outputs = build(), []
    model.bfloat16()
    layer.norm.register_forward_pre_hook(lambda _, given: outputs.append(given[0].reshape(2, 40, 32)))
    _, network, feed = captured(model, tokens(2, 40) % 32, new_tokens=1)
    implementation, request = requested("transformers", "bf16", network, feed)
    found = Runner(implementation, request, network, feed).run().y
    assert found.dtype == outputs[0].dtype and distance(found, outputs[0]) < (1e-6 if is_exact else 3e-4)
    assert implementation.chunk == getattr(layer, "chunk_size", 64)
