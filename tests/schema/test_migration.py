"""Reports of released versions. Never regenerate the samples: users have their like."""

import json

import pytest

from rnncheck.config.load import build_config
from rnncheck.report import Report
from tests.reports import judge, report, row, timed
from tests.support import ROOT

SAMPLES = ROOT / "tests/samples"
RELEASED = sorted(path.name for path in SAMPLES.glob("report-v*.json"))


def todays_name(field):
    words = field.split("_")
    if words[0] in ("shrink", "rounding", "bits"):
        return f"products.{words[1]}.{'_'.join([words[0], *words[2:]])}"
    return f"final_errors.{words[1]}" if field in ("final_h_error", "final_c_error") else field


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_report_opens_whole_and_passes_against_itself(cli, name):
    saved, loaded = json.loads((SAMPLES / name).read_text()), Report.load(SAMPLES / name)
    for old, new in zip(saved["rows"], loaded.rows, strict=True):
        figures = new.flat() | new.model_dump()
        for field, value in old.items():
            if field == "reasons":
                value = {todays_name(about): why for about, why in value.items()}
            assert figures.get(todays_name(field)) == value, field
    assert loaded.schema_version == 2 and loaded.verdict

    loaded.save("again.json")
    assert Report.load("again.json") == loaded
    assert cli("gate again.json --baseline", SAMPLES / name).exit_code == 0


def test_the_first_config_and_report_still_mean_the_same(cli):
    file, config = SAMPLES / "report-v1.json", build_config(SAMPLES / "config-v1.toml")
    saved = Report.load(file).config
    assert (config.gate, config.run) == (saved.gate, saved.run)
    assert cli("gate", file, "--config", SAMPLES / "config-v1.toml", "--baseline", file).exit_code == 0
    assert cli("gate --max-rel-error 1e-5", file).exit_code == 1


@pytest.mark.parametrize("name", ["report-v1-h100.json", "report-v1-checks-h100.json"])
def test_a_version_1_report_from_an_h100_is_judged_alike(cli, name):
    file = SAMPLES / name
    assert cli("gate --baseline", SAMPLES / "report-v1-h100.json", file).exit_code == 0
    assert cli("gate --require-gpu --max-rel-error 1e-3", file).exit_code == 0
    assert cli("gate --require-gpu --max-gain 1e-4", file).exit_code == 1


def test_what_the_first_release_left_unsaid_is_filled_in():
    first, later = (Report.load(SAMPLES / f"report-v1{name}-h100.json") for name in ("", "-checks"))
    shared = {each.key: each.same_as for each in first.rows if each.same_as}
    assert shared and shared.items() <= {each.key: each.same_as for each in later.rows}.items()
    assert "onnxruntime" in first.environment.unrecorded and "transformers" in later.environment.unrecorded


def test_an_older_baseline_is_not_compared_on_scans_speed_and_says_so():
    outdated = next(each.outdated for each in Report.load(SAMPLES / "report-v1-h100.json").rows)

    def run(scan, triton, **fields):
        return report(row("scan", **timed(scan), **fields), row("cudnn", **timed(10)), row(**timed(triton)))

    old = run(300, 5, outdated=outdated)
    outcome = judge(run(100, 5), old, max_slowdown=1.3).gate
    assert outcome.status == "pass" and "speed of scan" in " ".join(outcome.notes)
    assert judge(run(100, 10), old, max_slowdown=1.3).gate.status == "fail"
    assert judge(run(100, 5), run(300, 5), max_slowdown=1.3).gate.status == "fail"


@pytest.mark.parametrize(
    "damage", [{"rows": 3}, {"rows": [7]}, {"environment": None}, {"gate": {"findings": 1}}]
)
def test_a_damaged_version_1_report_gets_a_message(cli, damage):
    with open("damaged.json", "w") as file:
        json.dump(json.loads((SAMPLES / "report-v1.json").read_text()) | damage, file)
    result = cli("report damaged.json")
    assert result.exit_code == 2 and "is damaged" in result.output
