"""The answer about the user's own setting, on reports that are made by hand."""

import pytest
import torch

import rnncheck
from rnncheck.schema.report import Program, Replay, Setting
from tests.reports import TF32, found, judge, report, row, settings, timed
from tests.verdict.test_snippets import pasted

FP32 = Setting(backend="cudnn", mode="ieee", device="cuda:0")
AUTOCAST = Setting(backend="cudnn", mode="fp16", device="cuda:0", autocast="bfloat16")


def acting(backend, mode, bias, ms, **fields):
    figures = {"policy_kl": 1e-6, "ratio_spread": 2 * bias, "bias_spread": bias, "collected_by": "cudnn ieee"}
    return row(backend, mode, **figures | timed(ms) | fields)


def answer(*rows, collection=FP32, training=AUTOCAST, replay=None):
    program = Program(collection=collection, training=training, replay=replay)
    return report(*rows, workload={"program": program, "head": "recorded", "regime": None})


@pytest.mark.parametrize(("bias", "place"), [(1e-4, "below"), (8e-3, "near"), (5e-2, "harmful")])
def test_the_own_setting_leads_with_its_place_in_the_study(bias, place):
    lead, *_ = answer(acting("triton", "bf16", 0.2, 5), acting("cudnn", "fp16", bias, 10, own=True)).verdict
    assert (lead.kind, settings(lead)) == ("own_setting", ["cudnn fp16"])
    assert [lead.values[name] for name in ("place", "bias_spread", "ratio_spread")] == [place, bias, 2 * bias]
    assert lead.text.startswith(
        "You collect in fp32 (cudnn) and train in fp16 (cudnn, under bfloat16 autocast)"
    )


@pytest.mark.parametrize(("ms", "chosen"), [(9, "cudnn fp16"), (4, "triton tf32-rn")])
def test_a_harmless_setting_is_left_only_for_much_more_speed(ms, chosen):
    other = acting("triton", "tf32-rn", 1e-5, ms, **TF32)
    (advice,) = found(answer(acting("cudnn", "fp16", 1e-4, 10, own=True), other), "recommendation")
    assert settings(advice) == [chosen] and bool(advice.code) == (ms == 4)
    if advice.code:
        assert advice.values["speed"] == pytest.approx(2.5)
        with pasted(advice.code, model=torch.nn.Sequential(torch.nn.LSTM(3, 4))) as names:
            assert (
                isinstance(names["model"][0], rnncheck.nn.LSTM) and names["model"][0].precision == "tf32-rn"
            )


def test_a_harmful_autocast_is_switched_off_around_the_rnn():
    training = Setting(backend="loop", mode="bf16", execution="autocast", autocast="bfloat16")
    own = acting("loop", "bf16", 5e-2, 10, execution="autocast", own=True)
    made = answer(own, acting("loop", "ieee", 0.0, 20), acting("triton", "bf16", 2e-2, 1), training=training)
    (advice,) = found(made, "recommendation")
    assert settings(advice) == ["loop ieee"] and advice.values["speed"] == pytest.approx(0.5)
    rnn, x = torch.nn.GRU(3, 4), torch.randn(5, 2, 3).bfloat16()
    expected = rnn(x.float())[0]
    with torch.autocast("cpu"), pasted(advice.code, rnn=rnn, x=x, state=None) as names:
        assert torch.equal(names["y"], expected)


def test_what_the_program_itself_shows_outweighs_its_row():
    own = acting("cudnn", "fp16", 5e-2, 10, own=True)
    exact = answer(own, replay=Replay(result="same", steps=64, gap=0))
    assert "same bits" in exact.verdict[0].text and not found(exact, "recommendation")[0].code
    wider = answer(own, replay=Replay(result="rounding", steps=64, gap=1e-2, ratio_spread=0.3))
    assert "moved it by 3.0e-1" in wider.verdict[0].text


def test_a_harmless_rnn_does_not_vouch_for_the_layers_before_it():
    replay = Replay(result="rounding", steps=64, gap=1e-2, ratio_spread=0.3)
    (advice,) = found(answer(acting("cudnn", "fp16", 1e-4, 10, own=True), replay=replay), "recommendation")
    assert "layers before the RNN" in advice.text


def test_another_collector_is_not_passed_off_as_the_programs():
    own = acting("cudnn", "fp16", 1e-4, 10, own=True, collected_by="triton tf32")
    lead = judge(answer(own, replay=Replay(result="same", steps=64)), collect="triton tf32").verdict[0]
    assert "Against triton tf32 stepping, that moves" in lead.text and "You collect" not in lead.text


def test_a_limit_on_the_policy_spares_the_critic_but_not_a_program_with_no_head():
    critic = row("cudnn", "fp16", own=True, workload="critic")
    both = answer(acting("cudnn", "fp16", 1e-4, 10, own=True), critic)
    both.workloads[1].head = None
    assert judge(both, max_bias_spread=5e-3).gate.status == "pass"
    assert judge(answer(critic), max_bias_spread=5e-3).gate.status == "inconclusive"


def test_a_baseline_from_before_the_own_row_still_gates_the_others():
    other = acting("triton", "ieee", 0.0, 5)
    assert (
        judge(answer(other, acting("cudnn", "fp16", 0.0, 9, own=True)), answer(other)).gate.status == "pass"
    )
