import pytest

from rnncheck.verdict.serving import holds_for
from tests.reports import TRUNCATING, found, judge, report, row, settings, timed

STEPS = [1, 4, 16, 256, 4096]
HEADS = {"sizes": {"heads": 4, "key_size": 32, "value_size": 16}}


def stored(dtype, *errors, backend="loop", mode="ieee", **fields):
    """A row of a linear cell with these errors at `STEPS`. The last one given goes on to the end."""
    errors = [*errors, *[errors[-1]] * (len(STEPS) - len(errors))]
    curve = {"age_steps": STEPS, "age_rel_error": errors, "age_gain": [0.0] * len(STEPS)}
    return row(
        backend, mode, errors[-1], cell="mamba2", state_dtype=dtype, output_floor=3e-8, **curve | fields
    )


def advised(*rows, **options):
    (recommendation,) = found(judge(report(*rows, workload=HEADS), **options), "recommendation")
    return recommendation


def test_a_question_about_states_gets_its_answer_and_not_the_fastest_row():
    rows = (
        stored("fp32", 1e-7, **timed(9)),
        stored("fp16", 1e-3),
        stored("bf16", 1e-3, 2e-3, 4e-3, 9e-3, 1.9e-2),
    )
    prefills = stored(None, 4e-3, backend="chunk", mode="bf16", **timed(1))
    truncating = stored(None, 1.5e-3, backend="fla-chunk", **TRUNCATING)
    made = report(*rows, prefills, truncating, workload=HEADS)
    assert (made.verdict[0].kind, settings(made.verdict[0])) == ("recommendation", ["loop ieee fp16-state"])
    assert not found(made, "alternative")
    assert found(made, "state")[0].values == {"lives": "256 steps in bf16"}
    assert "--state-dtypes bf16" in made.verdict[-1].code[0]


def test_advice_on_a_state_that_was_seldom_stored_says_how_often():
    rows = stored("fp32", 1e-7, state_every=16), stored("bf16", 3e-3, state_every=16)
    made = report(*rows, workload=HEADS, matrix={"state_every": 16})
    assert made.verdict[0].text.startswith("Store the state in bf16, every 16 steps.")
    assert "--state-dtypes bf16 --state-every 16" in made.verdict[-1].code[0]
    assert "state stored every 16 steps" in " ".join(str(made).partition("Verdict")[0].split())


def test_a_state_is_judged_by_what_it_adds():
    """Each row is over the budget in its first windows, whatever its state."""
    noisy = {"mode": "bf16"}
    wide, narrow = (
        stored("fp32", 0.3, 0.05, 4e-3, **noisy),
        stored("bf16", 0.3, 0.051, 5e-3, 9e-3, 3e-2, **noisy),
    )
    assert holds_for(wide, 1e-2, wide) == (4096, True)
    assert holds_for(narrow, 1e-2, wide) == (256, False)
    assert advised(wide, narrow).values["dtype"] == "fp32"
    assert advised(wide, narrow, error_budget=0.04).values["dtype"] == "bf16"


def test_the_empty_windows_of_a_prompt_are_not_held_against_a_state():
    assert holds_for(stored("fp16", None, None, None, 1e-3, 1e-3), 1e-2) == (4096, True)


def test_without_an_fp32_state_prefill_shows_what_is_not_the_states():
    narrow = stored("fp16", 0.3, 0.05, 4e-3)
    assert advised(narrow, stored(None, 0.3, 0.05, 4e-3, backend="chunk")).values["dtype"] == "fp16"
    assert found(report(narrow), "no_recommendation")


@pytest.mark.parametrize(("fp16", "bf16", "best"), [(1e-3, 6e-3, "fp16"), (8e-3, 6e-3, "bf16")])
def test_states_are_ranked_by_bytes_and_then_by_error(fp16, bf16, best):
    rows = stored("fp32", 1e-7), stored("bf16", bf16), stored("fp16", fp16), stored("mine:store", 1e-6)
    assert advised(*rows).values["dtype"] == best


def test_underflow_is_named_and_fp16_is_not_called_safe():
    wide, lost, narrow = stored("fp32", 1e-7), stored("fp16", 0.12), stored("bf16", 6e-3)
    for rows, best in (
        ((wide, lost, narrow), "bf16"),
        ((wide, stored("fp16", 0.12, state_underflow=0.99)), "fp32"),
    ):
        assert settings(found(report(*rows), "underflow")[0]) == ["loop ieee fp16-state"]
        assert advised(*rows).values["dtype"] == best
    assert not found(report(wide, stored("fp16", 0.12, state_underflow=0.01)), "underflow")
    assert not found(report(wide, stored("fp16", 8e-4), narrow), "underflow")


@pytest.mark.parametrize("fields", [{"status": "nonfinite"}, {"not_finite": ["long_rel_error"]}], ids=str)
def test_a_state_that_overflows_is_not_advised(fields):
    assert advised(stored("fp32", 1e-7), stored("fp16", 1e-4, **fields)).values["dtype"] == "fp32"


def test_a_state_that_fails_the_gate_is_not_advised():
    rows = stored("fp32", 1e-7, excess=1.0), stored("fp16", 1e-3, excess=9e3)
    assert advised(*rows).values["dtype"] == "fp16"
    assert advised(*rows, max_excess=10).values["dtype"] == "fp32"


def test_the_excess_of_a_state_that_was_asked_for_is_not_held_against_the_advice():
    made = report(stored("fp32", 1e-7, excess=1.0), stored("fp16", 1e-3, excess=9e3, excess_cause="as asked"))
    assert not found(made, "excess") and not found(made, "explained_excess")
    assert settings(found(judge(made, max_excess=10), "explained_excess")[0]) == ["loop ieee fp16-state"]


def test_backends_that_need_different_states_share_one_recommendation():
    rows = stored("fp32", 1e-7), stored("bf16", 1e-3)
    others = stored("fp32", 1e-7, backend="mine"), stored("bf16", 5e-2, backend="mine")
    recommendation = advised(*rows, *others)
    assert settings(recommendation) == ["loop ieee bf16-state", "mine ieee fp32-state"]
    assert recommendation.text.endswith("In mine ieee, store the state in fp32.")


def test_stochastic_rounding_stands_beside_nearest():
    (conclusion,) = found(report(stored("fp16", 1e-3), stored("fp16-sr", 1.4e-3)), "state")
    assert conclusion.values == {"dtype": "fp16", "nearest": 1e-3, "stochastic": 1.4e-3}


@pytest.mark.parametrize(
    ("fields", "kind", "values"),
    [
        ({"corner_errors": {"steep decays": 0.2}}, "corner", {"corner": "steep decays", "error": 0.2}),
        (
            {"corner_errors": {"large beta": 0.2}, "corner_mistakes": {"large beta": "it clamps beta"}},
            "excess",
            {"mistake": "it clamps beta", "error": 0.2},
        ),
        ({"overflow_log_decay": -5.6}, "not_finite", {"log_decay": -5.6, "limit": "-5"}),
        ({"rounded_inputs": {"decay": "bf16"}}, "rounding", {"inputs": "decay passes through bf16"}),
        ({"state_format": "bf16"}, "rounding", {"format": "bf16"}),
        ({"prefill_decode_gap": 1e-3, "served_with": "chunk"}, "serving", {"gap": 1e-3, "other": "chunk"}),
        ({"stream_rel_error": 1e-2, "stream_gap": 2e-2}, "serving", {"streamed": 1e-2, "gap": 2e-2}),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else value,
)
def test_a_conclusion_appears_only_with_its_field(fields, kind, values):
    (conclusion,) = found(report(stored(None, 3e-7, **fields)), kind)
    assert values.items() <= conclusion.values.items()
    assert not found(report(stored(None, 3e-7)), kind)


def test_a_linear_cells_header_gives_its_heads_keys_and_values():
    header = str(report(stored(None, 3e-7), workload=HEADS)).splitlines()[1]
    assert "B=64 T=1024 heads=4 K=32 V=16," in header and "H=" not in header
