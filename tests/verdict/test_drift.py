import pytest

from rnncheck.render.tables import summary_tables
from rnncheck.schema.row import Row
from rnncheck.verdict.drift import Course, long_course
from rnncheck.verdict.rows import Rows
from tests.reports import TF32, TRUNCATING, found, long_episode, report, row, settings


def test_truncation_is_blamed_on_the_row_that_shows_it_whatever_its_name():
    made = report(row("cudnn", "tf32", 1.4e-3, **TRUNCATING), row("triton", "tf32", 4.8e-4, **TF32))
    (biased,) = found(made, "biased")
    assert settings(biased) == ["cudnn tf32"]
    assert {"shrink": 6.8e-4, "error": 1.4e-3, "with_rounding": 4.8e-4}.items() <= biased.values.items()
    assert not found(made, "unbiased") and found(report(row("triton", "tf32", **TF32)), "unbiased")


def test_a_shrinking_product_with_outputs_that_are_too_large_reads_as_no_contradiction():
    (biased,) = found(report(row("triton", "tf32", 2e-4, **TRUNCATING, gain=7e-5)), "biased")
    assert not {"shrinks", "large", "small"} & set(biased.text.split())


def test_tf32_rn_is_offered_only_where_it_applies_and_says_when():
    def text(*rows):
        return found(report(*rows), "biased")[0].text

    assert "If you need TF32's speed, the mode tf32-rn" in text(row("triton", "tf32", **TRUNCATING))
    assert "mode tf32-rn" not in text(row("triton", "tf32", **TRUNCATING), row("triton", "tf32-rn", **TF32))
    assert "tf32-rn" not in text(row("mine", "bf16", **TRUNCATING | {"products.hh.bits": 7}))


def test_a_cells_own_products_are_named():
    products = {f"blocks.{n}.weight": {"rounding": "truncate", "bits": 10} for n in range(9)}
    own = Row(workload="main", cell="dreamer", backend="mine", mode="tf32", status="ok", products=products)
    (biased,) = found(report(own), "biased")
    assert biased.values["products"].endswith("blocks.2.weight and 6 more products")
    assert "tf32-rn" not in biased.text


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"products.hh.shrink": -7e-4}, "recurrent product"), ({"state_dtype": "bf16"}, "bf16")],
)
def test_a_bias_without_truncation_gets_its_likely_cause(fields, cause):
    (biased,) = found(report(row(error=6e-3, gain=2e-3, **fields)), "biased")
    assert biased.values["side"] == "large" and biased.values["cause"].endswith(cause)


def test_a_large_error_is_named_first_even_if_it_is_flat_and_unbiased():
    made = report(row("torch-cpu"), row("torch-cpu", "int8", 0.15))
    assert (made.verdict[0].kind, settings(made.verdict[0])) == ("large_error", ["torch-cpu int8"])
    assert made.verdict[0].text.startswith("The largest error is 15%")
    kinds = [conclusion.kind for conclusion in report(row(error=1e-3)).verdict]
    assert kinds.index("largest_error") < kinds.index("unbiased")


def curve(errors, trend, levels_off_at=None):
    """A row whose long episode has these errors, in units of 1e-4, at steps 16, 32, 64 and so on."""
    return row(
        long_rel_error=errors[-1] * 1e-4,
        long_curve_steps=[16 * 2**n for n in range(len(errors))],
        long_curve_rel_error=[error * 1e-4 for error in errors],
        long_curve_gain=[0.0] * len(errors),
        long_trend=trend,
        long_levels_off_at=levels_off_at,
    )


@pytest.mark.parametrize(
    ("made", "expected", "cell"),
    [
        (curve([1, 2, 4, 8], "growing"), Course("grows", 16, 8), "grows 8.0x"),
        (curve([1, 2, 2, 2], "flat", 32), Course("levels off", 32), "levels off"),
        (curve([1, 1.6, 1.6, 2], "flat", 128), Course("grows", 16, 2), "grows 2.0x"),
        (curve([2, 1, 1.5, 2], "growing"), Course("grows", 32, 2), "grows 2.0x"),
        (curve([1, 1, 1, 1.04], "growing"), Course("flat"), "flat"),
        (curve([1, 1, 1, 200], "growing"), Course("jumps", 64, 200), "jumps 200x"),
        (curve([1, 100, 100, 100], "flat", 32), Course("jumps", 16, 100), "jumps 100x"),
        (curve([0.1, 0.4, 6.4, 160], "growing"), Course("grows", 16, 1600), "grows 1,600x"),
        (curve([0.25, 1, 1, 100], "growing"), Course("jumps", 64, 100), "jumps 100x"),
        (curve([1], None), Course("too short"), "too short"),
    ],
    ids=[
        "steady",
        "level",
        "level only at the end",
        "dip",
        "1.0x",
        "jump",
        "early jump",
        "runaway",
        "late",
        "short",
    ],
)
def test_the_words_fit_the_curve(made, expected, cell):
    assert long_course(made) == pytest.approx(expected)
    (largest,) = found(report(made), "largest_error")
    assert (largest.values["shape"], largest.values["step"]) == expected[:2]
    assert summary_tables(Rows(report(made)), "main")[0].cells[0][-1] == cell


def test_a_flat_rollout_is_not_called_flat_if_its_long_episode_grows():
    made = report(row(error=3e-3, **long_episode(2e-3, 4)))
    assert "shape" not in found(made, "largest_error")[0].values
    assert found(made, "growth")[0].values["times"] == pytest.approx(4)


def test_a_row_with_no_curve_gets_no_word_on_its_course():
    (largest,) = found(report(row(error=1e-3, age_steps=[], age_rel_error=[], age_gain=[])), "largest_error")
    assert largest.text == "The largest error is 1.0e-3, in triton ieee."


def test_the_largest_error_is_followed_by_the_steepest_growth_beyond_fp32():
    rows = row("cudnn", **long_episode(1.8e-5, 106)), row("triton", "tf32", 9e-4, **long_episode(2.3e-3, 9.6))
    made = report(*rows, row("scan", **long_episode(1e-6, 700)))
    (largest,), (growth,) = found(made, "largest_error"), found(made, "growth")
    assert (settings(largest), largest.values["times"]) == (["triton tf32"], pytest.approx(9.6))
    assert (settings(growth), growth.values["times"]) == (["cudnn ieee"], pytest.approx(106))


def bf16(execution, error=1e-2, backend="loop", **fields):
    return row(backend, "bf16", error, execution=execution, **fields)


def on_executions(*rows):
    return [conclusion.values for conclusion in found(report(*rows), "execution")]


def test_the_weight_cache_is_named_only_when_it_costs():
    uncached = bf16("autocast-nocache", grad_hh_error=7e-3)
    assert on_executions(bf16("autocast", grad_hh_error=5e-2), uncached) == [
        {"error": 5e-2, "uncached": 7e-3}
    ]
    assert not on_executions(bf16("autocast", grad_hh_error=8e-3), uncached)


def test_the_weight_cache_is_suspected_where_no_row_ran_without_it():
    spoiled = {"grad_hh_error": 3e-2, "grad_rel_error": 3.4e-2}
    assert on_executions(bf16("autocast", 4e-3, **spoiled)) == [{"error": 3e-2}]
    assert not on_executions(bf16("autocast", 4e-3, **spoiled | {"grad_rel_error": 3e-1}))
    assert not on_executions(bf16("autocast", 2e-2, **spoiled))
    assert not on_executions(bf16("autocast-nocache", 4e-3, **spoiled))
    assert not on_executions(bf16("autocast", 4e-3, "cudnn", **spoiled))


def test_promotion_and_whether_the_casts_option_undid_it():
    rows = bf16("eager", 1.3e-1), bf16("compile", 1.2e-2)
    assert {"error": 1.2e-2, "eager": 1.3e-1, "casts": None}.items() <= on_executions(*rows)[0].items()
    assert on_executions(*rows, bf16("compile-casts", 1.25e-1))[0]["outcome"].startswith("restored")
    assert on_executions(*rows, bf16("compile-casts", 1.2e-2))[0]["outcome"].startswith("did not")
    assert not on_executions(bf16("eager", 1.3e-2), bf16("compile", 1.2e-2))
    assert not on_executions(row(error=9e-7), row(error=1e-7, execution="compile"))


def test_a_dtype_or_an_error_that_changes_under_vmap():
    changed = on_executions(bf16("autocast", output_dtype="bfloat16"), bf16("vmap"))
    assert changed == [{"dtype": "float32", "plain": "bfloat16", "other": "autocast"}]
    assert not on_executions(bf16("eager", output_dtype="bfloat16"), bf16("autocast"), bf16("vmap"))
    assert on_executions(bf16("autocast", 1.4e-2), bf16("vmap", 2.4e-3)) == [
        {"error": 2.4e-3, "plain": 1.4e-2}
    ]
    assert not on_executions(bf16("autocast", 1.4e-2), bf16("vmap", 1.3e-2))
