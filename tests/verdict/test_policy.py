import pytest

from tests.reports import TF32, TRUNCATING, found, report, row, settings


def acting(mode, bias, spread=None, **fields):
    spread = bias if spread is None else spread
    figures = {"policy_kl": spread**2 / 2, "ratio_spread": spread, "bias_spread": bias, "policy_part": "rnn"}
    return row(mode=mode, **figures | fields)


def placed(*rows):
    return {each.values["place"]: each for each in report(*rows).verdict if "place" in each.values}


def cures(*rows):
    values = placed(*rows)["harmful"].values
    return values["arithmetic"], values["collection"]


def test_each_row_is_placed_and_the_gravest_comes_first():
    places = placed(acting("ieee", 1e-7), acting("fp16", 8e-3), acting("tf32", 2.5e-2, **TRUNCATING))
    assert [(place, *settings(each)) for place, each in places.items()] == [
        ("harmful", "triton tf32"),
        ("near", "triton fp16"),
        ("below", "triton ieee"),
    ]
    assert {"bias_spread": 2.5e-2, "harmed": 4, "cases": 8}.items() <= places["harmful"].values.items()
    assert ["Two cures" in each.text for each in places.values()] == [True, False, False]


def test_it_never_promises_safety():
    text = placed(acting("ieee", 0.0))["below"].text
    assert "no guarantee" in text and "safe" not in text


def test_both_cures_are_offered_unless_one_is_in_use():
    arithmetic, collection = cures(acting("tf32", 2.5e-2, **TRUNCATING))
    assert arithmetic == "round to nearest" and '--collect "triton tf32"' in collection
    arithmetic, collection = cures(acting("tf32-rn", 3e-2, collected_by="triton tf32-rn", **TF32))
    assert arithmetic.startswith("keep more bits") and "--collect" not in collection


def test_a_bias_that_is_collections_is_blamed_on_it():
    assert cures(acting("ieee", 2e-2, collected_by="triton tf32 (emulated)"))[0].startswith("have both sides")


def test_a_stored_state_is_cured_by_its_storage():
    arithmetic, collection = cures(acting("ieee", 2e-2, state_dtype="bf16"))
    assert arithmetic == "store the state in more bits" and "--collect" not in collection


def test_noise_past_the_study_is_not_called_below_any_harm():
    assert list(placed(acting("bf16", 1e-3, 0.2))) == ["noisy"]


@pytest.mark.parametrize(
    "fields", [{"wrong": "resets are ignored"}, {"dynamics": "chaotic"}, {"bias_spread": None}], ids=str
)
def test_a_row_whose_figures_mean_nothing_is_not_placed(fields):
    assert not placed(acting("ieee", 0.0, **fields))


def test_a_value_head_gets_its_error_and_no_word_on_reward():
    made = report(row(value_error=2e-3, policy_part="rnn"))
    assert [each.values for each in found(made, "policy")] == [{"value_error": 2e-3}]
    assert "update" not in found(made, "remark")[0].text


def test_it_says_what_the_figures_cover():
    (recorded,) = found(report(acting("ieee", 0.0), workload={"inputs": "rollout.npz"}), "remark")
    assert recorded.values["parts"].startswith("the RNN alone") and "drawn" not in recorded.text
    (drawn,) = found(report(acting("ieee", 0.0, policy_part="whole")), "remark")
    assert "the whole policy, on drawn inputs" in drawn.text
