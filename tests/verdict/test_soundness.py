import pytest
import torch

import rnncheck
from rnncheck.render.overview import gate_outcome
from tests.reports import TF32, TRUNCATING, checked, found, judge, long_episode, report, row, settings, timed


@pytest.mark.parametrize(
    ("fields", "kind", "values"),
    [
        ({"wrong": "wrong around resets"}, "wrong", {"fault": "wrong around resets"}),
        ({"status": "error", "reason": "it raised"}, "crashed", {"why": "it raised"}),
        ({"reasons": {"wrong": "it refuses the checks"}}, "crashed", {"why": "it refuses the checks"}),
        ({"status": "nonfinite"}, "not_finite", {}),
        (
            {"not_finite": ["long_rel_error", "long_gain"]},
            "not_finite",
            {"figures": "the long episode's error"},
        ),
        ({"mismatch": "fp16 came out", "output_dtype": "float16"}, "mismatch", {"how": "fp16 came out"}),
        ({"grad_repeat_noise": 2e-7}, "remark", {"gradients": 2e-7}),
        ({"policy_kl": 3e-8, "ratio_spread": 2e-4}, "policy", {"spread": 2e-4}),
        ({"products.hh.rounding": "stochastic"}, "rounding", {"products": "the recurrent product"}),
        ({"products.ih.rounding": "quantised"}, "rounding", {"products": "the input product"}),
        ({"rel_error": 2e-3, "gain": -1e-3}, "biased", {"side": "small", "size": 1e-3}),
        ({"reasons": {"excess": "nothing plain ran"}}, "not_measured", {"why": "nothing plain ran"}),
        ({"flips": 2, "flipped_steps": 0.1}, "remark", {"share": 0.1}),
        (checked(sizes=("held", "it declines K=96")), "not_measured", {"why": "it declines K=96"}),
        ({"excess": 40.0}, "excess", {"excess": 40.0}),
        (
            {"grad_rel_error": None, "reasons": {"grad_rel_error": "it has no backward"}},
            "not_measured",
            {"figure": "gradient error", "why": "it has no backward"},
        ),
    ],
    ids=lambda value: next(iter(value), "") if isinstance(value, dict) else value,
)
def test_a_conclusion_appears_only_with_its_field(fields, kind, values):
    (conclusion,) = found(report(row("scan"), row(**fields)), kind)
    assert settings(conclusion) == ["triton ieee"]
    assert values.items() <= conclusion.values.items()
    assert not found(report(row("scan"), row()), kind)


def test_a_library_that_is_more_exact_than_asked_is_a_remark_and_not_the_lead():
    exact = TF32 | {"products.hh.rounding": "exact", "products.hh.bits": 23, "mismatch": "it keeps fp32"}
    made = report(row("scan"), row("cudnn", "tf32", **exact))
    assert not found(made, "mismatch") and made.verdict[0].kind == "recommendation"
    assert settings(found(made, "remark")[0]) == ["cudnn tf32"]
    for coarser in ({"products.ih.bits": 7}, {"output_dtype": "float16"}):
        assert report(row("scan"), row("cudnn", "tf32", **exact | coarser)).verdict[0].kind == "mismatch"


def test_chaos_blames_no_backend_but_keeps_the_one_step_figures():
    chaos = {"dynamics": "chaotic", "trend": "growing", "policy_kl": 0.3, "excess": 50.0}
    rows = row("triton", "tf32", 0.7, **TRUNCATING, **chaos), row("cudnn", "tf32", 0.5, **TF32, **chaos)
    first, second = report(*rows, workload={"horizon": 212}).verdict
    assert (first.kind, first.values["horizon"]) == ("chaos", 212)
    assert (second.kind, second.values["shrink"], second.values["error"]) == ("biased", 6.8e-4, None)
    assert found(report(row(status="nonfinite", **TRUNCATING, **chaos)), "biased")


def test_a_chaotic_long_episode_is_left_out():
    made = report(row(**long_episode(0.9, 50)), workload={"long_dynamics": "chaotic"})
    assert found(made, "chaos") and found(made, "largest_error")[0].values["error"] == 3e-7


def test_chaos_in_trained_weights_suggests_real_inputs_only_where_they_were_drawn():
    def suggests(**workload):
        return "--inputs" in found(report(row(dynamics="chaotic"), workload=workload), "chaos")[0].text

    assert suggests(regime=None, weights="model.pt")
    assert not suggests(regime=None, weights="model.pt", inputs="speech.npy") and not suggests()


def test_the_override_variable_is_named_where_it_matters():
    environment = {"variables": {"NVIDIA_TF32_OVERRIDE": "0"}}
    assert (
        "NVIDIA_TF32_OVERRIDE=0"
        in found(report(row("cudnn", "tf32"), environment=environment), "remark")[0].text
    )
    assert not found(report(row("cudnn", "ieee"), environment=environment), "remark")


@pytest.mark.parametrize(
    ("workload", "advice"),
    [({}, "--reset-prob 0"), ({"inputs": "x.npz"}, "inputs that have none"), ({"resets": 0}, None)],
)
def test_advice_on_resets_is_given_only_where_it_applies(workload, advice):
    faulty = row("mine", **checked(resets=("violated", "ignored")), wrong="resets are ignored")
    text = found(report(faulty, workload=workload), "wrong")[0].text
    assert [each for each in ("--reset-prob 0", "inputs that have none") if each in text] == [advice] * bool(
        advice
    )


def test_checks_that_were_violated_or_not_made_are_named():
    ignored = checked(initial_state=("violated", "nothing changed"), padding=("not checked", "no lengths"))
    made = report(row("scan", **checked()), row("mine", **ignored, informing_checks=["initial_state"]))
    assert found(made, "violated_check")[0].values == {"checks": "initial state", "note": "nothing changed"}
    assert found(made, "checks")[0].text == "Not checked: padding in mine ieee (--details says why)."

    made = report(row(**checked(resets=("violated", "late"), split=("violated", "")), wrong="a step late"))
    assert found(made, "wrong")[0].values["checks"] == "split and resets"
    assert not found(made, "violated_check") and not found(made, "checks")


def test_the_word_check_means_only_a_check_of_the_computation():
    made = judge(report(row(**checked())), max_rel_error=1e-5, max_gain=1e-5)
    assert found(made, "checks")[0].text == "12 checks of the computation held."
    assert gate_outcome(made)[0] == "PASS: 2 comparisons with a limit or the baseline held."


def test_a_detached_state_is_named():
    absent = checked(state_gradients=("violated", "no gradient passes"))
    made = report(row(**absent, state_grad_error=1.0, informing_checks=["state_gradients"]))
    (conclusion,) = found(made, "violated_check")
    assert conclusion.values == {"note": "no gradient passes", "state_grad_error": 1.0}
    assert "--max-state-grad-error" in conclusion.text


def test_a_workloads_notes_are_passed_on():
    made = report(row(), workload={"notes": ["Dropout was off."]})
    assert found(made, "remark")[0].text == "Note: Dropout was off."


EXCESS = {"excess": 180.0, "excess_figure": "long_rel_error", "excess_from_step": 512}


def test_a_users_backend_is_told_that_it_is_as_accurate_as_its_arithmetic_allows():
    made = report(row("loop", excess=1.0), row("mine", excess=1.4))
    assert (made.verdict[0].kind, settings(made.verdict[0])) == ("accurate", ["mine ieee"])
    assert not found(report(row("mine")), "accurate")
    assert not found(report(row("mine", excess=1.0, not_finite=["long_rel_error"])), "accurate")


def test_excess_names_the_figure_the_factor_the_step_and_the_cause():
    cause = "its state is stored in bf16"
    made = report(row("loop", **timed(9)), row("mine", **EXCESS, excess_cause=cause, **timed(1)))
    assert made.verdict[0].text == (
        "mine ieee is less accurate than its arithmetic allows: the long episode's error is 180 times a "
        f"plain implementation's. It stands out from about step 512. The cause: {cause}."
    )
    assert not found(made, "accurate")
    assert settings(found(made, "recommendation")[0]) == ["loop ieee"]


@pytest.mark.parametrize(
    ("figure", "words"),
    [("worst_head_error", "That is head 2."), ("handover_error", "the same layout and scale")],
)
def test_excess_says_where_to_look(figure, words):
    assert words in report(row("mine", excess=50.0, excess_figure=figure, worst_head=2)).verdict[0].text


@pytest.mark.slow
def test_an_audit_tells_a_right_backend_from_a_narrow_state_and_from_a_late_fault():
    def stepping(change):
        def backend(module, x, state, resets, mode):
            outputs = []
            for t in range(x.shape[1]):
                y, state = change(t, *module(x[:, t : t + 1], state * ~resets[:, t, None]))
                outputs.append(y)
            return torch.cat(outputs, 1), state

        return backend

    backends = {
        "right": stepping(lambda t, y, state: (y, state)),
        "narrow": stepping(lambda t, y, state: (y, state.bfloat16().float())),
        "late": stepping(lambda t, y, state: (y * (1.2 if t >= 256 else 1), state)),
    }
    sizes = {"batch": 2, "steps": 128, "hidden": 8, "draws": 1, "device": "cpu"}
    made = rnncheck.compare(cells="gru", modes="ieee", backends=backends, no_grad=True, timing=False, **sizes)
    wrong, excess, accurate = made.verdict[:3]
    assert (wrong.kind, settings(wrong)) == ("wrong", ["late ieee"]) and "step 257" in wrong.text
    assert (excess.kind, settings(excess)) == ("excess", ["narrow ieee"]) and excess.values["excess"] > 1e3
    assert (accurate.kind, settings(accurate)) == ("accurate", ["right ieee"])


def test_the_users_limit_on_excess_decides():
    assert found(judge(report(row("mine", **EXCESS)), max_excess=200), "accurate")
    assert found(judge(report(row("mine", excess=3.0)), max_excess=2), "excess")


def test_a_built_in_backends_drift_leads_only_if_it_has_no_cause():
    assert report(row("scan"), row("cudnn", **EXCESS)).verdict[0].kind == "excess"
    made = report(row("scan"), row("cudnn", **EXCESS, excess_cause="its sigmoid is biased"))
    assert made.verdict[0].kind == "recommendation" and settings(found(made, "explained_excess")[0]) == [
        "cudnn ieee"
    ]
