import shlex

import pytest

from rnncheck.config.load import override
from rnncheck.schema.report import Program, Setting
from tests.reports import (
    TF32,
    TRUNCATING,
    default_audit,
    found,
    judge,
    long_episode,
    report,
    row,
    settings,
    timed,
)


def pick(made):
    """The one recommendation."""
    (recommendation,) = found(made, "recommendation")
    return recommendation


def within(budget, *rows, **options):
    return judge(report(*rows), error_budget=budget, **options)


def test_the_default_audit_leads_with_the_fastest_row_without_bias_set_against_cudnn():
    made = default_audit()
    assert pick(made) == made.verdict[0] and len(made.verdict) <= 6
    assert (settings(pick(made)), pick(made).values["over"]) == (["triton tf32x3"], "cudnn tf32")
    assert pick(made).values["speed"] == pytest.approx(12.3 * 0.8 / (2.91 * 0.9))


@pytest.mark.parametrize(
    "flaw",
    [
        TRUNCATING | {"gain": 0.0},
        {"gain": -3e-4},
        long_episode(1e-3, long_gain=9e-4),
        long_episode(5.6e-3, 12),
        {"rel_error": 0.15},
        {"wrong": "wrong"},
        {"excess": 400.0},
        {"not_finite": ["long_rel_error"]},
        {"bias_spread": 2e-2},
    ],
    ids=["truncates", "shrinks", "late", "drifts", "large", "wrong", "excess", "overflows", "costs reward"],
)
def test_a_faster_row_with_a_flaw_is_passed_over(flaw):
    slow = row("cudnn", **timed(10)), row("scan", **timed(99))
    assert settings(pick(report(*slow, row("triton", "tf32", 4e-4, **timed(1))))) == ["triton tf32"]
    assert settings(pick(report(*slow, row("triton", "tf32", 4e-4, **timed(1) | flaw)))) == ["cudnn ieee"]


def test_any_other_advice_says_when_to_prefer_it():
    forward_only = row("mine", **timed(0.5) | {"train_ms": None})
    made = report(row("cudnn", **timed(10)), row("triton", "bf16", 2e-3, **timed(1)), forward_only)
    assert (settings(pick(made)), pick(made).values["speed"]) == (["triton bf16"], 10)
    assert [each.text.partition(":")[0] for each in found(made, "alternative")] == [
        "If you need no gradients, use mine ieee",
        "If you need fp32's accuracy, use cudnn ieee",
    ]


def test_with_no_gpu_a_measured_row_is_recommended_and_none_is_called_fastest():
    rows = row("cudnn", emulated=True), row("triton", "tf32", 1e-3, emulated=True, **TRUNCATING)
    made = report(*rows, row("scan", error=5e-7, **timed(9)))
    assert pick(made).text.startswith("Use scan ieee, which has no bias")
    assert "fast" not in pick(made).text
    assert made.verdict[1].text.startswith("If you train on a GPU, choose there")


def test_an_emulated_cudnn_lstm_is_the_last_resort_and_comes_with_its_known_drift():
    cudnn, ours = row("cudnn", emulated=True), row("triton", emulated=True)
    assert pick(report(cudnn, ours)).text.startswith("Use triton ieee (emulated), which has no bias")
    coarse = row("cudnn", "tf32", 3e-4, emulated=True, **TF32)
    alone = pick(report(cudnn, coarse))
    assert alone.text.startswith("Use cudnn ieee (emulated), which has no bias")
    assert "sigmoid is biased" in alone.text and "fast" not in alone.text


@pytest.mark.parametrize("fields", [{}, {"emulated": True, "cell": "gru"}], ids=["measured", "gru"])
def test_no_other_cudnn_row_gets_that_warning(fields):
    made = report(row("scan", "tf32", 3e-4, **TF32, **fields), row("cudnn", **fields))
    assert settings(pick(made)) == ["cudnn ieee"] and "sigmoid" not in pick(made).text


def test_a_program_that_is_sent_to_an_emulated_cudnn_lstm_is_warned_too():
    program = Program(training=Setting(backend="triton", mode="tf32"))
    own = row("triton", "tf32", 1e-3, own=True, emulated=True, **TRUNCATING)
    advice = pick(report(own, row("cudnn", emulated=True), workload={"program": program}))
    assert settings(advice) == ["cudnn ieee"] and "sigmoid is biased" in advice.text


def test_a_sweep_has_one_recommendation_with_each_workloads_setting_and_code():
    rows = [
        row(backend, workload=name, **timed(ms))
        for name, times in (("small", (1, 2)), ("wide", (8, 2)))
        for backend, ms in zip(("cudnn", "triton"), times, strict=True)
    ]
    recommendation = pick(report(*rows))
    assert [(key.workload, key.backend) for key in recommendation.rows] == [
        ("small", "cudnn"),
        ("wide", "triton"),
    ]
    assert "For wide lstm, use triton ieee" in recommendation.text
    assert recommendation.code[0] == "# small lstm cudnn ieee"
    assert recommendation.code[-2] == "# wide lstm triton ieee"


@pytest.mark.parametrize(("budget", "best"), [(1e-2, "tf32"), (1e-3, "tf32x3"), (1e-6, "ieee")])
def test_the_fastest_row_within_the_budget_is_recommended(budget, best):
    for option in ("error_budget", "max_rel_error"):
        assert settings(pick(judge(default_audit(), **{option: budget}))) == [f"triton {best}"]


@pytest.mark.parametrize(
    "flaw",
    [{"emulated": True}, {"wrong": "wrong"}, {"dynamics": "chaotic"}, {"status": "error"}, {"gain": 0.5}],
    ids=str,
)
def test_a_faster_row_that_cannot_be_trusted_is_passed_over(flaw):
    made = within(1e-5, row("cudnn", **timed(10)), row(**timed(1) | flaw), max_gain=1e-3)
    assert settings(pick(made)) == ["cudnn ieee"]


@pytest.mark.parametrize(
    ("made", "why"),
    [
        (within(1, row()), "timed rows"),
        (within(1e-9, row(**timed(1))), "within an error of 1.0e-9"),
        (within(1, row(**timed(1), dynamics="chaotic")), "stable workload"),
        (report(row(**TRUNCATING), row("scan", **TRUNCATING)), "biased"),
    ],
    ids=["untimed", "too tight", "chaotic", "all biased"],
)
def test_no_recommendation_says_why(made, why):
    assert why in found(made, "no_recommendation")[0].text and not found(made, "recommendation")


def test_one_row_is_no_choice():
    assert not {"recommendation", "no_recommendation"} & {each.kind for each in report(row()).verdict}


def test_torchrls_setting_is_called_measured_only_for_its_own_rows():
    ours = row("triton", "tf32-rn", **timed(1))
    (nearest,) = found(within(1, ours), "alternative")
    assert (nearest.rows, nearest.values) == ([], {"backend": "torchrl-triton", "mode": "tf32x3"})
    assert "Measure it" in nearest.text
    (measured,) = found(within(1, ours, row("torchrl-pad", "tf32", **timed(9))), "alternative")
    assert settings(measured) == ["torchrl-pad tf32"] and "Measure it" not in measured.text


def test_the_next_command_has_only_the_options_that_it_needs():
    def command(**options):
        made.config = override(made.config, **options)
        return shlex.split(made.concluded().verdict[-1].code[0])

    made, usual = default_audit(), shlex.split("rnncheck explain --cells gru --backends triton --modes tf32")
    assert command() == [*usual, "--steps", "1024"]
    assert command(steps=2048, reset_prob=0.01, regime="long-memory") == usual
    assert command(bidirectional=True, seed=3, no_grad=True) == [
        *usual,
        "--bidirectional",
        "--seed",
        "3",
        "--no-grad",
    ]


@pytest.mark.parametrize(("cell", "workload"), [("lstm", {"weights": "<LSTM>"}), ("my-cell", {})])
def test_no_command_is_given_for_what_came_from_python(cell, workload):
    (step,) = found(report(row("loop", "tf32", 1e-3, cell=cell, **TF32), workload=workload), "next_step")
    assert "rnncheck explain" in step.text and step.code is None
