"""The figures of `compare_lm`, against a decode loop that is written out here, and on planted faults."""

import copy

import pytest
import torch
from torch.nn.functional import kl_div

import rnncheck
from rnncheck.lm import decoding
from tests.lm.families import small, tokens
from tests.reports import found

PROMPT = 8


def audit(model, text=None, **options):
    return rnncheck.compare_lm(model, tokens() if text is None else text, prompt_tokens=PROMPT, **options)


def in_int8(axis):
    def store(state):
        scale = (state.abs().amax(axis, keepdim=True) / 127).clamp_min(1e-30)
        return (state / scale).round() * scale

    return store


@torch.no_grad()
def decoded(model, text, store=None, layers=(), every=1):
    """Log-probabilities [B, steps, vocabulary], with `store` applied to these layers' cached states."""
    name, cache = next((k, v) for k, v in model(text[:, :PROMPT], use_cache=True).items() if k != "logits")
    logits = []
    for step, token in enumerate(text[:, PROMPT:].T):
        for layer in layers if step % every == 0 else ():
            state = cache.layers[layer].recurrent_states[0]
            state.copy_(store(state))
        logits.append(model(token[:, None], use_cache=True, **{name: cache}).logits[:, 0])
    return torch.stack(logits, 1).double().log_softmax(-1)


def kl(reference, other):
    return kl_div(other, reference, log_target=True, reduction="none").sum(-1)


def remembering(family="qwen3_5_text"):
    model = small(family, initializer_range=0.3)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data.fill_(-4)
    return model


@pytest.mark.parametrize(
    ("family", "axis", "layers", "every"),
    [("qwen3_5_text", -2, [0, 1, 2], 1), ("mamba2", -1, [0, 1, 2, 3], 3)],
)
def test_the_figures_are_those_of_a_plain_loop(family, axis, layers, every, device):
    model, text = remembering(family).to(device), tokens().to(device)
    report = audit(model, text, state_dtypes="int8,fp32", state_every=every, max_kl=1)
    row, wide = report.rows
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        reference, narrow = decoded(model, text), decoded(model, text, in_int8(axis), layers, every)
        alone = kl(reference, decoded(model, text, in_int8(axis), layers[1:2], every))
    by_step = kl(reference, narrow)
    assert row.logit_kl == pytest.approx(by_step.mean().item(), rel=0.05) and wide.logit_kl == 0
    assert row.worst_kl == pytest.approx(by_step.max().item(), rel=0.05)
    assert by_step[row.worst_kl_at[0], row.worst_kl_at[1] - 1] > 0.9 * by_step.max()
    assert row.kl_curve[-1] == pytest.approx(by_step[:, 8:].mean().item(), rel=0.05)
    assert row.logit_kl_ci == pytest.approx(12.706 * by_step.mean(1).std().item() / 2**0.5, rel=0.3)
    assert list(row.layer_kl) == list(map(str, layers))
    assert row.layer_kl["1"] == pytest.approx(alone.mean().item(), rel=0.05)
    assert report.gate.status == "pass" and report.environment.device == str(device)


def test_a_function_changes_tokens_and_perplexity_as_in_a_plain_loop():
    model, text = remembering(), tokens()
    (row,) = audit(model, state_dtypes=[lambda state: state.mul_(0.5)]).rows
    reference, halved = decoded(model, text), decoded(model, text, lambda state: state / 2, [0, 1, 2])
    gain = (halved - reference)[:, :-1].gather(-1, text[:, PROMPT + 1 :, None]).mean()
    assert row.changed_tokens == (reference.argmax(-1) != halved.argmax(-1)).double().mean() > 0
    assert row.perplexity_change == pytest.approx((-gain).expm1().item(), rel=1e-3)
    assert row.state_bytes is None and len(row.layer_kl) == 3


def test_a_function_is_given_one_trial_at_a_time():
    batches = set()
    audit(remembering(), state_dtypes=[lambda state: batches.add(len(state)) or state.half()])
    assert batches == {2}


def test_the_floor_is_the_kl_of_the_model_in_bf16_after_its_own_scaling_of_logits():
    model, text = small("granitemoehybrid", logits_scaling=4.0), tokens()
    with torch.no_grad():
        whole = [each(text).logits[:, PROMPT:] for each in (model, copy.deepcopy(model).bfloat16())]
    expected = kl(*(logits.double().log_softmax(-1) for logits in whole)).mean().item()
    assert 0.5 < audit(model, state_dtypes="fp32").workloads[0].floor_kl / expected < 2


def test_the_callers_model_and_random_numbers_are_left_as_they_were():
    model = small("mamba2").bfloat16().train()
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    report = audit(model, state_dtypes="int8-sr")
    assert model.training and all(weight.requires_grad for weight in model.parameters())
    assert all(now.dtype == before[n].dtype and now.equal(before[n]) for n, now in model.state_dict().items())
    assert torch.equal(random, torch.get_rng_state())
    assert report.workloads[0].language_model.path_kl < 1e-10  # So it computed in fp32.


def test_the_prompt_is_prefilled_once_however_many_passes_memory_calls_for(monkeypatch):
    model, shapes = remembering(), []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, given: shapes.append(tuple(given[0].shape)))
    together = audit(model, state_dtypes="bf16,int8", max_kl=1)
    assert shapes.count((2 * 6, 1)) == 16  # fp32, the two formats and three layers share each step.
    monkeypatch.setattr(decoding, "_trials_at_once", lambda _: 2)
    shapes.clear()
    apart = audit(model, state_dtypes="bf16,int8", max_kl=1)
    assert shapes.count((2, PROMPT)) == 1 and max(batch for batch, _ in shapes) == 6
    assert apart.rows[1].layer_kl == pytest.approx(together.rows[1].layer_kl, rel=0.05)


def test_one_layer_that_holds_the_damage_gets_a_plan_that_a_plain_loop_confirms():
    model, text = remembering(), tokens()
    for layer in (0, 2):
        model.model.layers[layer].linear_attn.out_proj.weight.data *= 1e-3
    report = audit(model, state_dtypes="fp16,int8", max_kl=2e-6)
    plan = report.workloads[0].language_model.plan
    assert plan.state_dtypes == {"0": "int8", "1": "fp16", "2": "int8"}
    assert plan.state_bytes == 2 * (4 * 6 * 8 + 4 * 4 * 8) + 2 * 4 * 6 * 8
    stores = iter([in_int8(-2), torch.Tensor.half, in_int8(-2)] * 16)
    planned = decoded(model, text, lambda state: next(stores)(state), [0, 1, 2])
    assert plan.logit_kl == pytest.approx(kl(decoded(model, text), planned).mean().item(), rel=0.3)
    assert found(report, "recommendation")[0].values["layers"] == "layer 1"
    assert found(report, "state")[0].values["share"] > 0.99


def scaled_states(scale):
    """A model whose values, and so whose states, are `scale` times as large, with the same logits."""
    model = remembering()
    for layer in model.model.layers[:3]:
        mixer = layer.linear_attn
        mixer.conv1d.weight.data[-mixer.value_dim :] *= scale
        mixer.norm.variance_epsilon = 1e-30
    return model


def test_underflow_is_named():
    report = audit(scaled_states(1e-7), state_dtypes="fp16,bf16,fp8")
    fp16, bf16, _ = report.rows
    assert fp16.logit_kl > 10 * bf16.logit_kl
    assert [key.state_dtype for each in found(report, "underflow") for key in each.rows] == ["fp16"]


@pytest.mark.parametrize("limit", [None, 1.0])
def test_saturation_is_named_and_never_passes(limit):
    report = audit(scaled_states(1e6), state_dtypes="fp16,int16", max_kl=limit)
    fp16, int16 = report.rows
    assert (fp16.status, fp16.logit_kl, int16.status) == ("nonfinite", None, "ok")
    assert "saturates fp16" in fp16.reason and report.gate.status == "fail"


def test_a_decode_path_that_decays_a_little_too_fast_is_wrong(monkeypatch):
    model = remembering()
    from transformers.models.qwen3_5 import modeling_qwen3_5 as home

    right = home.torch_recurrent_gated_delta_rule
    monkeypatch.setattr(
        home, "torch_recurrent_gated_delta_rule", lambda *a, g, **more: right(*a, g=g - 1e-3, **more)
    )
    report = audit(model, state_dtypes="fp32,bf16")
    assert all("one call and prefill followed by steps differ" in row.wrong for row in report.rows)
    assert report.gate.status == "fail" and not found(report, "recommendation")


@pytest.mark.parametrize("hidden_layers", [(0, 1, 2), (1,)])
def test_a_state_that_is_kept_outside_the_cache_never_reads_as_zero(hidden_layers, monkeypatch):
    model = remembering()
    from transformers.models.qwen3_5 import modeling_qwen3_5 as home

    right, calls = home.torch_recurrent_gated_delta_rule, []

    def ignoring(*arguments, initial_state, **more):
        calls.append(None)
        is_hidden = (
            len(calls) - 1
        ) % 3 in hidden_layers  # Then every row goes on from the first row's state.
        state = initial_state[:1].expand_as(initial_state) if is_hidden else initial_state
        return right(*arguments, initial_state=state, **more)

    monkeypatch.setattr(home, "torch_recurrent_gated_delta_rule", ignoring)
    if len(hidden_layers) == 3:
        with pytest.raises(rnncheck.InputError, match="does not change its logits"):
            audit(model, tokens(1), state_dtypes="int8")
    else:
        report = audit(model, tokens(1), state_dtypes="int8")
        assert [kl is None for kl in report.rows[0].layer_kl.values()] == [False, True, False]
        assert "layer 1" in report.workloads[0].notes[0]


def test_a_decode_path_that_drops_its_state_is_wrong_and_has_no_kl(monkeypatch):
    model = remembering()
    from transformers.models.qwen3_5 import modeling_qwen3_5 as home

    right = home.torch_recurrent_gated_delta_rule
    monkeypatch.setattr(
        home,
        "torch_recurrent_gated_delta_rule",
        lambda *a, **more: right(*a, **more | {"initial_state": None}),
    )
    report = audit(model)
    assert all(row.wrong and row.logit_kl is None for row in report.rows) and report.gate.status == "fail"
    assert "differ by a KL" in str(report)


def test_a_single_step_of_a_single_sequence_has_no_interval_trend_or_perplexity():
    report = audit(remembering(), tokens(1, PROMPT + 1), state_dtypes="int8", max_kl=1)
    (row,) = report.rows
    assert row.logit_kl > 0 and row.logit_kl_ci is row.trend is row.perplexity_change is None
    assert report.gate.status == "pass" and found(report, "growth")


@pytest.mark.parametrize(("log_rate", "trend"), [(-4, "growing"), (3, "flat")])
def test_a_kl_that_is_still_growing_is_said_to_be(log_rate, trend):
    model = small("mamba2", num_hidden_layers=1)
    model.backbone.layers[0].mixer.A_log.data.fill_(log_rate)
    model.backbone.layers[0].mixer.dt_bias.data.fill_(-3)
    report = audit(model, tokens(16, PROMPT + 64), state_dtypes=[lambda state: state * 1.01], max_kl=1)
    assert report.rows[0].trend == trend
    assert ("still growing" in found(report, "recommendation")[0].text) == (trend == "growing")


def test_in_bf16_the_paths_are_still_compared_in_fp32(device, torch_delta_rule):
    report = audit(remembering().to(device), state_dtypes="bf16-sr,fp8", dtype="bf16", max_kl=1)
    assert [row.mode for row in report.rows] == ["bf16"] * 2 and report.gate.status == "pass"
    assert report.workloads[0].language_model.path_kl < 1e-9 < report.rows[0].logit_kl


def test_sampled_text_repeats_and_is_said_to_be_sampled(device):
    model, sizes = remembering().to(device), {"prompt_tokens": 4, "steps": 6, "batch": 2, "max_kl": 1}
    first, again, other = (
        rnncheck.compare_lm(model, state_dtypes="fp8-sr", seed=n, **sizes) for n in (0, 0, 1)
    )
    assert first.rows[0].logit_kl == again.rows[0].logit_kl != other.rows[0].logit_kl
    assert first.workloads[0].language_model.sampled and "sampled" in str(first)


def test_a_padding_token_where_decoding_begins_does_not_hide_the_state():
    text = tokens()
    text[0, PROMPT] = 0  # Its embedding is zero, so that step reads nothing from the state.
    assert audit(remembering(), text, state_dtypes="int8", max_kl=1).rows[0].logit_kl > 0
