import subprocess
import sys

import pytest

from rnncheck.verdict.policy import sentences
from tests.reports import TF32, TRUNCATING, report, row


def acting(mode, bias, spread=None, **fields):
    spread = bias if spread is None else spread
    figures = {"policy_kl": spread**2 / 2, "ratio_spread": spread, "bias_spread": bias, "policy_part": "rnn"}
    return row(mode=mode, **figures | fields)


def said(*rows, **facts):
    return " ".join(sentences(report(*rows, **facts)))


def test_without_a_head_there_is_nothing_to_say():
    assert sentences(report(row())) == []


def test_each_row_is_placed_and_the_gravest_comes_first():
    rows = acting("ieee", 1e-7), acting("fp16", 8e-3), acting("tf32", 2.5e-2, **TRUNCATING)
    harmful, near, _, below, _ = sentences(report(*rows))
    assert harmful.startswith("In the range that cost reward: triton tf32,")
    assert "2.5e-2" in harmful and "4 of 8 cases" in harmful and "up to 7.7%" in harmful
    assert near.startswith("Near the range that cost reward: triton fp16,") and "8.0e-3" in near
    assert below.startswith("Below any harm seen") and "triton ieee." in below


def test_it_never_promises_safety():
    words = said(acting("ieee", 0.0))
    assert "no guarantee" in words and "safe" not in words and "cure" not in words


def test_both_cures_are_offered_with_a_row_that_shows_the_first():
    rows = acting("ieee", 1e-7), acting("tf32", 2.5e-2, **TRUNCATING), acting("tf32-rn", 4e-5, 3e-3, **TF32)
    words = said(*rows)
    assert "round to nearest, as in lstm triton tf32-rn;" in words
    assert 'collect the way you train (check that with --collect "triton tf32")' in words


def test_a_cure_that_is_already_in_use_is_not_offered():
    words = said(acting("tf32-rn", 3e-2, collected_by="triton tf32-rn", **TF32))
    assert "keep more bits" in words and "--collect" not in words
    assert "--collect" in said(acting("tf32", 3e-2, collected_by="triton tf32-rn", **TRUNCATING))


def test_a_bias_that_is_collections_is_blamed_on_it():
    words = said(acting("ieee", 2e-2, collected_by="triton tf32 (emulated)"))
    assert "have both sides round to nearest" in words
    assert "with triton tf32 (emulated) collecting" in words


def test_a_stored_state_is_cured_by_its_storage():
    words = said(acting("ieee", 2e-2, state_dtype="bf16"), acting("ieee", 0.0, state_dtype="fp32"))
    assert "store the state in more bits, as in lstm triton ieee fp32-state" in words
    assert "--collect" not in words


def test_noise_past_the_study_is_not_called_below_any_harm():
    words = said(acting("bf16", 1e-3, 0.2))
    assert "more noise" in words and "Below any harm" not in words


def test_an_older_reports_rows_are_not_placed():
    words = said(row(policy_kl=1e-6, ratio_spread=1.4e-3))
    assert "1.4e-3" in words and "no bias_spread" in words and "Below" not in words


@pytest.mark.parametrize("fields", [{"wrong": "resets are ignored"}, {"dynamics": "chaotic"}])
def test_a_row_whose_figures_mean_nothing_is_not_placed(fields):
    assert said(acting("ieee", 0.0, **fields)) == ""


def test_a_value_head_gets_its_error_and_no_word_on_reward():
    words = said(row(value_error=2e-3, policy_part="rnn"))
    assert "2.0e-3" in words and "harm" not in words and "on_policy" not in words


def test_it_says_what_the_figures_cover():
    recorded = said(acting("ieee", 0.0), workload={"inputs": "rollout.npz"})
    assert "the RNN alone" in recorded and "do not judge your update" in recorded and "drawn" not in recorded
    assert "the whole policy, on drawn inputs" in said(acting("ieee", 0.0, policy_part="whole"))


def test_it_needs_no_torch():
    code = "import sys, rnncheck.verdict.policy; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
