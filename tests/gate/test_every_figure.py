"""Every figure of the metric table is judged, or the table says why it need not be."""

import json
from pathlib import Path

import pytest

from rnncheck import InputError
from rnncheck.metrics import DEFAULT_MAX_EXCESS, METRICS
from rnncheck.schema.figures import Section
from rnncheck.schema.row import Row
from tests.reports import TF32, judge, lost, report, row

SIZE = 1e-4
KEYS = {"final_errors": "h", "shrink": "hh", "corner_errors": "steep decays", "layer_kl": "0"}
FIGURES = {name: metric.field.replace("*", KEYS.get(name, "")) for name, metric in METRICS.items()}
DESCRIBING = ("_ci", "_spread", "_per_s", "_speedup", "growth", "repeat_noise", "compile_s", "output_floor")
DESCRIBING += ("expected_error", "stream_gain", "stream_gap", "flipped_steps")
DESCRIBING += ("overflow_log_decay", "state_underflow")
"""The ends of the numbers that describe a figure or a run, and are no measure of accuracy."""


def saved(name, figure=None, value=None, **fields):
    """Saves a report that has every figure, with one of them spoiled."""
    figures = dict.fromkeys(FIGURES.values(), SIZE) | ({figure: value} if figure else {})
    report(row(**figures, **fields), workload={"long_dynamics": "stable"}).save(name)
    return name


def failed(result):
    findings = json.loads(Path("judged.json").read_text())["gate"]["findings"]
    return result.exit_code, {each["metric"] for each in findings if each["status"] == "fail"}


def test_every_number_of_a_row_is_a_metric_or_describes_one():
    numbers = [name for name, field in Row.model_fields.items() if field.annotation == float | None]
    assert [name for name in numbers if name not in METRICS and not name.endswith(DESCRIBING)] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", METRICS)
def test_a_spoiled_figure_fails_the_baseline_and_its_limit(cli, name):
    metric, figure = METRICS[name], FIGURES[name]
    good, spoiled = saved("good.json"), saved("spoiled.json", figure, 1000 * SIZE)
    assert cli(f"gate {good} --baseline {good}").exit_code == 0
    assert bool(metric.baseline) != bool(metric.no_baseline)
    outcome = failed(cli(f"gate {spoiled} --baseline {good} --json judged.json"))
    assert outcome == ((1, {figure}) if metric.baseline else (0, set()))
    if metric.baseline:
        assert cli(f"gate {saved('missing.json', figure, None)} --baseline {good}").exit_code == 3
    if metric.limit:
        limit = f"--{metric.limit.replace('_', '-')} {2 * SIZE}"
        assert cli(f"gate {good} {limit}").exit_code == 0
        assert failed(cli(f"gate {spoiled} {limit} --json judged.json")) == (1, {figure})


@pytest.mark.parametrize("name", METRICS)
def test_a_figure_that_is_not_finite_fails_unless_a_right_implementations_is_not(name):
    figure = FIGURES[name]

    def status(**fields):
        return judge(report(row(**{figure: None}, not_finite=[figure], **fields))).gate.status

    assert status() == status(expected={figure: SIZE}) == "fail"
    assert status(expected={figure: None}) == "pass"


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_row_lists_the_figures_that_it_could_not_save(value):
    class Spoiled(Section):
        long_rel_error: float = 0.0
        corner_errors: dict[str, float]

    made = Row.of(row(), Spoiled(long_rel_error=value, corner_errors={"steep": value, "flat": SIZE}))
    assert made.not_finite == ["long_rel_error", "corner_errors.steep"] and made.long_rel_error is None


@pytest.mark.parametrize(
    ("limits", "status"),
    [
        ({}, "fail"),
        ({"max_gain": 1}, "fail"),
        ({"max_rel_error": 0.1}, "fail"),
        ({"max_rel_error": 0.5}, "pass"),
    ],
    ids=str,
)
def test_a_gross_error_with_no_cause_is_wrong_unless_the_users_limit_decides(limits, status):
    gross = report(
        row(error=0.2, unexplained={"rel_error": "20% off", "final_errors.h": "20% off at the end"})
    )
    for judged in (judge(gross, **limits), judge(judge(gross), **limits)):
        assert judged.gate.status == status
        assert bool(judged.rows[0].wrong) == ("max_rel_error" not in limits)


def test_a_limit_on_the_outputs_excuses_no_other_fault():
    long = row(long_rel_error=0.3, unexplained={"long_rel_error": "30% off"})
    assert judge(report(long), max_rel_error=0.5).gate.status == "fail"
    assert judge(report(long), max_long_error=0.5).gate.status == "pass"
    checked = row(error=0.2, wrong="resets are ignored", unexplained={"rel_error": "20% off"})
    assert judge(report(checked), max_rel_error=0.5).gate.status == "fail"


def test_the_default_limit_spares_only_a_built_in_backend_that_cannot_run():
    def status(backend):
        return judge(report(row(excess=1), lost(backend, "unsupported")), max_excess=10).gate.status

    assert (status("cudnn"), status("mine")) == ("pass", "inconclusive")


def test_with_other_weights_of_the_users_the_baseline_holds_what_does_not_depend_on_them():
    def audit(weights, **fields):
        return report(row(**{"excess": 1.0} | fields), workload={"regime": None, "weights_hash": weights})

    old = audit("last week's")
    outcome = judge(audit("today's", error=1e-4), old).gate
    assert outcome.status == "pass" and "weights or the inputs have changed" in " ".join(outcome.notes)
    assert judge(audit("today's", excess=2 * DEFAULT_MAX_EXCESS), old).gate.status == "fail"
    assert judge(audit("today's", excess=None), old).gate.status == "inconclusive"
    assert judge(audit("today's", **TF32), old).gate.status == "fail"
    assert judge(audit("today's"), old, max_rel_error=1e-12).gate.status == "fail"
    with pytest.raises(InputError, match="another workload"):
        judge(report(row()), old)
