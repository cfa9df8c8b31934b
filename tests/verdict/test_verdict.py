import shlex

import pytest

from rnncheck.config.load import override
from rnncheck.formats.modes import MODES
from rnncheck.schema.row import Row
from rnncheck.verdict.rules import verdict
from tests.reports import TF32, TRUNCATING, checked, default_audit, long_episode, lost, report, row


def said(*rows, **more):
    return "\n".join(statement.text for statement in verdict(report(*rows, **more)))


def bf16(execution, error=1e-2, **fields):
    return row("loop", "bf16", error, execution=execution, **fields)


def test_truncation_is_blamed_on_the_row_that_shows_it_whatever_its_name():
    text = said(row("cudnn", "tf32", 1.4e-3, **TRUNCATING), row("triton", "tf32", 4.8e-4, **TF32))
    assert "Biased: cudnn tf32, where the recurrent product truncates its operands to 10 bits" in text
    assert "shrinks by 6.8e-4" in text
    assert "1.4e-3, against 4.8e-4 with rounding" in text
    assert "tf32-rn" in text
    assert "truncat" not in said(row("triton", "tf32", 4.8e-4, **TF32))
    assert "The mode tf32-rn" not in said(row("triton", "tf32-rn", **TRUNCATING))
    assert "tf32-rn" not in said(row("mine", "bf16", **TRUNCATING | {"products.hh.bits": 7}))


def test_chaos_blames_no_backend_but_keeps_the_one_step_figures():
    chaos = {"dynamics": "chaotic", "trend": "growing", "policy_kl": 0.3}
    rows = row("triton", "tf32", 0.7, **TRUNCATING, **chaos), row("cudnn", "tf32", 0.5, **TF32, **chaos)
    text = said(*rows, workload={"amplification": 3e6, "horizon": 212})
    assert "Chaos, not drift" in text
    assert "step 212" in text
    assert "6.8e-4" in text
    assert "6.8e-4" in said(row(status="nonfinite", **TRUNCATING, **chaos))
    assert not any(word in text for word in ("7.0e-1", "error grows", "KL", "to blame:"))


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        (
            {"wrong": "wrong around resets"},
            "A wrong computation, not drift, in triton ieee: wrong around resets.",
        ),
        ({"mismatch": "float16 came out"}, "in triton ieee: float16 came out"),
        ({"trend": "growing", "growth": 2.5}, "error grows in triton ieee, by up to 2.5 times"),
        ({"grad_repeat_noise": 2e-7}, "differ in triton ieee: gradients by up to 2.0e-7"),
        ({"policy_kl": 3e-8, "ratio_spread": 2e-4}, "ratio spreads by 2.0e-4 in triton ieee"),
        ({"final_errors.c": 0.49}, "the final c is off by 4.9e-1, where the outputs are off by 3.0e-7"),
        ({"worst_row_error": 1e-3}, "the worst row of the batch is off by 1.0e-3"),
        ({"grad_rel_error": 2e-2}, "the gradient of weight_hh_l0 is off by 2.0e-2"),
        (long_episode(1e-3), "the long episode is off by 1.0e-3"),
        ({"rel_error": 3e-4}, "triton ieee is off by 3.0e-4, which is 1000 times as much as lstm scan ieee"),
        ({"products.hh.rounding": "stochastic", "products.hh.bits": 10}, "rounds stochastically to 10 bits"),
        (
            {"rel_error": 2e-3, "gain": -1e-3, "products.hh.shrink": -7e-4},
            "recurrent product has a shrink of -7.0e-4",
        ),
        ({"products.ih.rounding": "quantised"}, "the input product is quantised"),
        ({"rel_error": 6e-2, "gain": 2.3e-2, "state_dtype": "bf16"}, "but the state is stored in bf16"),
        (
            {"grad_rel_error": None, "reasons": {"grad_rel_error": "it has no backward"}},
            "No figure for the gradient error in triton ieee: it has no backward.",
        ),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_finding_appears_only_with_its_field(fields, phrase):
    assert phrase in said(row("scan"), row(**fields))
    assert phrase[:24] not in said(row("scan"), row())


def test_the_override_variable_is_named_where_it_matters():
    environment = {"variables": {"NVIDIA_TF32_OVERRIDE": "0"}}
    assert "NVIDIA_TF32_OVERRIDE=0" in said(row("cudnn", "tf32"), environment=environment)
    assert "NVIDIA_TF32_OVERRIDE" not in said(row("cudnn", "ieee"), environment=environment)


def test_the_weight_cache_is_named_only_when_it_costs():
    uncached = bf16("autocast-nocache", grad_hh_error=7e-3)
    text = said(bf16("autocast", grad_hh_error=5e-2), uncached)
    assert "5.0e-2, against 7.0e-3" in text
    assert "cache_enabled=False" in text
    assert "weight cache" not in said(bf16("autocast", grad_hh_error=8e-3), uncached)


def test_the_weight_cache_is_suspected_when_a_biass_gradient_is_a_little_worse():
    assert "weight cache" in said(bf16("autocast", 5e-3, grad_hh_error=3e-2, grad_rel_error=3.4e-2))
    assert "weight cache" not in said(bf16("autocast", 5e-3, grad_hh_error=3e-2, grad_rel_error=3e-1))


def test_promotion_and_whether_the_casts_option_undid_it():
    rows = bf16("eager", 1.3e-1), bf16("compile", 1.2e-2)
    assert "1.2e-2 in loop bf16 compile, against 1.3e-1 in eager" in said(*rows)
    assert "Test it with" in said(*rows)
    assert "It restored" in said(*rows, bf16("compile-casts", 1.25e-1))
    assert "It did not restore" in said(*rows, bf16("compile-casts", 1.2e-2))
    assert "Compiled" not in said(bf16("eager", 1.3e-2), bf16("compile", 1.2e-2))
    assert "Compiled" not in said(row(error=9e-7), row(error=1e-7, execution="compile"))


def test_a_dtype_that_changes_under_vmap():
    narrow = bf16("autocast", output_dtype="bfloat16")
    assert "float32 under vmap, in loop bf16 vmap, but bfloat16 under autocast" in said(narrow, bf16("vmap"))
    assert "under vmap" not in said(bf16("eager", output_dtype="bfloat16"), bf16("autocast"), bf16("vmap"))


def test_an_error_that_changes_under_vmap_though_the_dtype_does_not():
    assert "2.4e-3 in loop bf16 vmap, against 1.4e-2" in said(bf16("autocast", 1.4e-2), bf16("vmap", 2.4e-3))
    assert "vmap changes" not in said(bf16("autocast", 1.4e-2), bf16("vmap", 1.3e-2))


def test_like_findings_share_a_statement_and_the_default_verdict_is_short():
    rows = [lost("cudnn", "error", mode, cell=cell) for mode in MODES for cell in ("gru", "lstm")]
    assert said(*rows).count("Failed to run") == 1
    assert len(verdict(default_audit())) <= 6


def test_a_whole_backend_is_named_only_if_all_of_its_rows_are_meant():
    failed = [lost("cudnn", "error", mode) for mode in ("ieee", "tf32", "bf16")]
    assert "Failed to run: every row of cudnn (" in said(row(), *failed)
    assert "Failed to run: cudnn ieee, cudnn tf32 and cudnn bf16 (" in said(
        row(), row("cudnn", "fp16"), *failed
    )


def test_the_weight_cache_is_suspected_without_its_twin():
    spoiled = {"grad_hh_error": 3e-2, "grad_rel_error": 3e-2}
    assert "cache_enabled=False" in said(bf16("autocast", 4e-3, **spoiled))
    assert "cache" not in said(bf16("autocast", 2e-2, **spoiled))
    assert "cache" not in said(bf16("autocast-nocache", 4e-3, **spoiled))
    assert "cache" not in said(row("cudnn", "bf16", 4e-3, execution="autocast", **spoiled))


COURSES = {
    "error grows": ("growing", None),
    "rises and then levels off at about step 128": ("flat", 128),
    "is flat": ("flat", None),
    "too short to know": (None, None),
}


@pytest.mark.parametrize("prefix", ["", "long_"])
@pytest.mark.parametrize("phrase", COURSES)
def test_the_courses_of_an_error_are_told_apart(phrase, prefix):
    fields = dict(zip((f"{prefix}trend", f"{prefix}levels_off_at"), COURSES[phrase], strict=True))
    growing = long_episode(4e-7, 3) | {"trend": "growing"}
    lines = said(row(**growing | fields)).splitlines()
    (line,) = (line for line in lines if "episode" in line and ("long episode" in line) == bool(prefix))
    assert [known for known in COURSES if known in line.replace("whether the error grows", "")] == [phrase]


def test_an_error_that_is_flat_everywhere_takes_one_sentence():
    assert said(row(**long_episode(4e-7))).count("is flat") == 1


def test_the_long_episode_names_its_largest_and_its_steepest_growth():
    rows = row("cudnn", **long_episode(1.8e-5, 106)), row("triton", "tf32", 9e-4, **long_episode(2.3e-3, 9.6))
    text = said(*rows, row("scan", **long_episode(1e-6, 7)))
    assert "9.6 times, to 2.3e-3, in lstm triton tf32 and 106 times, to 1.8e-5, in lstm cudnn ieee" in text
    text = said(*rows, workload={"long_dynamics": "chaotic"})
    assert "long episode is chaotic" in text
    assert "2.3e-3" not in text


def test_chaos_in_trained_weights_suspects_drawn_inputs():
    chaotic, trained = row(dynamics="chaotic"), {"regime": None, "weights": "model.pt"}
    assert "--inputs" in said(chaotic, workload=trained)
    assert "--inputs" not in said(chaotic, workload=trained | {"inputs": "speech.npy"})
    assert "--inputs" not in said(chaotic)


def test_checks_that_were_violated_or_not_made_are_named():
    ignored = checked(initial_state=("violated", "nothing changed"), padding=("not checked", "no lengths"))
    text = said(row("scan", **checked()), row("mine", **ignored, informing_checks=["initial_state"]))
    assert "The initial state check is violated in mine ieee: nothing changed." in text
    assert "does not fail" in text
    assert "Not checked: padding in mine ieee" in text
    assert "held" not in text

    text = said(row(**checked(resets=("violated", "late"), split=("violated", "")), wrong="a step late"))
    assert "a step late. Checks violated: split and resets." in text
    assert "does not fail" not in text
    assert "12 checks of the computation held." in said(row(**checked()))


def test_a_detached_state_is_named():
    absent = checked(state_gradients=("violated", "no gradient passes through the final state"))
    text = said(row(**absent, state_grad_error=1.0, informing_checks=["state_gradients"]))
    assert "detached in triton ieee: no gradient passes through the final state." in text
    assert "--max-state-grad-error" in text
    assert "detached" not in said(row(**checked(), state_grad_error=1e-6))


def test_a_workloads_notes_are_passed_on():
    assert "Note: Dropout was off." in said(row(), workload={"notes": ["Dropout was off."]})


def test_a_cells_own_products_and_state_are_named():
    products = {
        f"blocks.{n}.weight": {"rounding": "truncate", "bits": 10, "reason": "a norm"} for n in range(9)
    }
    figures = {"rel_error": 1e-3, "products": products, "final_errors": {"stoch": 0.3}}
    text = said(Row(workload="main", cell="dreamer", backend="mine", mode="tf32", status="ok", **figures))
    assert "blocks.2.weight and 6 more products truncate their operands to 10 bits." in text
    assert "the final stoch is off by 3.0e-1" in text
    assert "tf32-rn" not in text


def test_the_next_command_has_only_the_options_that_it_needs():
    def command(made):
        return shlex.split(verdict(made)[-1].code[0])

    made, usual = default_audit(), shlex.split("rnncheck explain --cells gru --backends triton --modes tf32")
    assert command(made) == [*usual, "--steps", "1024"]
    made.config = override(made.config, steps=2048, reset_prob=0.01, regime="long-memory")
    assert command(made) == usual
    made.config = override(made.config, bidirectional=True, seed=3, no_grad=True)
    assert command(made) == [*usual, "--bidirectional", "--seed", "3", "--no-grad"]


@pytest.mark.parametrize(("cell", "workload"), [("lstm", {"weights": "<LSTM>"}), ("my-cell", {})])
def test_no_command_is_given_for_what_came_from_python(cell, workload):
    statement = verdict(report(row("loop", "tf32", 1e-3, cell=cell, **TF32), workload=workload))[-1]
    assert "rnncheck explain" in statement.text
    assert statement.code == ()
