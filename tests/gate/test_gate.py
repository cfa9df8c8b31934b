import random

import pytest

from rnncheck import InputError
from rnncheck.config.model import LIMIT_NAMES
from rnncheck.metrics import LIMITS
from rnncheck.render.overview import gate_outcome
from tests.reports import TF32, TRUNCATING, default_audit, judge, lost, report, row, timed

LIMIT = {"max_rel_error": 1e-5}
EVERY_ERROR = {"rel_error", "grad_rel_error", "gain", "worst_row_error", "final_errors.h", "final_errors.c"}
EVERY_ERROR |= {"step_rel_error", "stepping_error"}
CHAOS = {"dynamics": "chaotic"}
FIELDS = [
    ("max_rel_error", "rel_error"),
    ("max_gain", "gain"),
    ("max_excess", "excess"),
    ("max_kl", "logit_kl"),
    ("max_grad_error", "grad_rel_error"),
    ("max_worst_row_error", "worst_row_error"),
    ("max_final_error", "final_errors.h"),
    ("max_final_error", "final_errors.c"),
    ("max_step_error", "step_rel_error"),
    ("max_shrink", "products.ih.shrink"),
    ("max_shrink", "products.hh.shrink"),
    ("max_stepping_error", "stepping_error"),
    ("max_policy_kl", "policy_kl"),
    ("max_ratio_spread", "ratio_spread"),
    ("max_bias_spread", "bias_spread"),
    ("max_state_grad_error", "state_grad_error"),
    ("max_long_error", "long_rel_error"),
    ("max_changed_actions", "changed_actions"),
]


def code(*rows, baseline=None, **options):
    return judge(report(*rows), baseline, **options).gate.exit_code


def words(judged):
    headline, lines = gate_outcome(judged)
    return "\n".join([headline, *lines])


def test_every_limit_in_a_config_is_judged_and_tested():
    assert {name for name in LIMIT_NAMES if name.startswith("max_")} == set(LIMITS) == set(dict(FIELDS))


@pytest.mark.parametrize(("limit", "field"), FIELDS)
def test_a_limit_holds_up_to_its_value_and_never_for_a_missing_figure(limit, field):
    sign = -1 if field.endswith(("gain", "shrink")) else 1
    assert code(row(**{field: sign * 0.01}), **{limit: 0.01}) == 0
    assert code(row(**{field: None}), **{limit: 0.01}) == 3
    (finding,) = judge(report(row(**{field: sign * 0.02})), **{limit: 0.01}).gate.findings
    assert (finding.status, finding.metric, finding.value, finding.limit) == (
        "fail",
        field,
        sign * 0.02,
        0.01,
    )
    one_step = field.startswith(("step_rel", "products", "state_grad", "long"))
    assert code(row(**{field: 0.02}, **CHAOS), **{limit: 0.01}) == (1 if one_step else 3)


def test_a_failure_names_row_metric_value_and_limit_with_enough_digits():
    text = words(judge(report(row("cudnn", "tf32", 1.0004e-3)), max_rel_error=1e-3))
    assert "lstm cudnn tf32: rel_error is 1.0004e-3, above the limit of 1.0000e-3" in text


def test_a_gru_has_no_final_c_to_miss():
    assert code(row(cell="gru", final_errors={"h": 3e-7}), max_final_error=1e-5) == 0


@pytest.mark.parametrize(
    ("other", "ungated", "gated"),
    [
        (lost("cudnn", "error"), 3, 3),
        (lost("cudnn", "unsupported"), 0, 3),
        (lost("cudnn", "nonfinite"), 1, 1),
        (lost("cudnn", "nonfinite", not_finite=["rel_error"], expected={"rel_error": None}), 3, 1),
        (lost("cudnn", "nonfinite", **CHAOS), 3, 3),
        (lost("cudnn", "nonfinite", dynamics=None), 3, 3),
        (row("cudnn", wrong="wrong from step 1"), 1, 1),
        (row("cudnn", wrong="wrong from step 1", **CHAOS), 1, 1),
        (row("cudnn", **CHAOS), 0, 3),
    ],
    ids=lambda value: getattr(value, "status", None),
)
def test_what_each_kind_of_row_means(other, ungated, gated):
    assert code(row(), other) == ungated
    assert code(row(), other, thresholds=[{"backend": "triton", **LIMIT}]) == ungated
    assert code(row(), other, **LIMIT) == gated


def test_one_step_figures_stand_where_chaos_overflows_the_gradients():
    overflowed = {"status": "nonfinite", "grad_rel_error": None, **CHAOS}
    assert code(row(**overflowed, **TRUNCATING), max_shrink=1e-4) == 1
    assert code(row(**overflowed, **TF32), max_shrink=1e-4) == 3
    assert code(row(**overflowed, **TRUNCATING), baseline=report(row(**overflowed, **TF32))) == 1


def test_nothing_passes_by_default():
    assert code() == code(**LIMIT) == code(lost("cudnn", "unsupported")) == 3
    assert judge(report(row(), complete=False)).gate.exit_code == 3
    short = default_audit()
    gone = short.rows.pop(4)
    assert [f.key for f in judge(short, max_rel_error=1).gate.findings] == [gone.key]
    assert judge(short, thresholds=[{"mode": "ieee", **LIMIT}]).gate.status == "pass"


def test_a_violation_outranks_an_inconclusive_row():
    assert code(lost("cudnn", "error"), row(error=1e-3), **LIMIT) == 1


def test_emulated_rows_are_judged_and_said_to_be_unless_a_gpu_is_required():
    rows = row("scan"), row(emulated=True)
    assert "PASS" in (text := words(judge(report(*rows), **LIMIT)))
    assert "1 of the 2 judged rows is emulated" in text
    assert code(*rows, require_gpu=True) == 3
    assert code(row("scan"), row(error=1, emulated=True), require_gpu=True, **LIMIT) == 3
    assert code(row(), require_gpu=True) == 0
    assert judge(report(row(), environment={"device": "cpu"}), require_gpu=True).gate.exit_code == 3


@pytest.mark.parametrize(
    ("threshold", "message"),
    [
        ({"backend": "tritn"}, "Did you mean 'triton'"),
        ({"backend": "triton, cudn"}, "Did you mean 'cudnn'"),
        ({"mode": "bf16"}, "no row with mode 'bf16'"),
        ({"workload": "man"}, "Did you mean 'main'"),
        ({"backend": "cudnn", "mode": "tf32"}, "all of its selectors"),
        ({"min_train_speedup": 2, "speedup_over": "scan ieee"}, "speedup_over 'scan ieee' matches no row"),
        ({"backend": "cudnn", "min_train_speedup": 2, "speedup_over": "cudnn ieee"}, "over itself"),
    ],
    ids=str,
)
def test_a_threshold_that_matches_no_row_is_refused(threshold, message):
    with pytest.raises(InputError, match=message):
        code(row("cudnn"), row("triton", "tf32"), thresholds=[threshold | LIMIT])


def test_random_thresholds_fail_exactly_the_rows_that_break_one():
    rng, audit = random.Random(0), default_audit()
    axes = {
        "cell": ["gru", "lstm"],
        "backend": ["scan", "cudnn", "triton"],
        "mode": ["ieee", "tf32", "tf32x3"],
    }
    for _ in range(60):
        for each in audit.rows:
            each.rel_error = 10 ** rng.uniform(-7, -2)
        rules = [
            (
                {
                    axis: rng.sample(names, rng.randint(1, 2))
                    for axis, names in axes.items()
                    if rng.random() < 0.6
                },
                10 ** rng.uniform(-5, -1),
            )
            for _ in range(rng.randint(1, 3))
        ]
        broken = {
            each.key
            for each in audit.rows
            for picks, limit in rules
            if all(getattr(each, axis) in names for axis, names in picks.items()) and each.rel_error > limit
        }
        outcome = judge(audit, thresholds=[picks | {"max_rel_error": limit} for picks, limit in rules]).gate
        assert {finding.key for finding in outcome.findings} == broken
        assert outcome.exit_code == bool(broken)


@pytest.mark.parametrize(
    ("timing", "expected"),
    [(timed(4), 0), (timed(6), 1), (timed(1, spread=0.4), 3), (timed(5.1, spread=0.1), 3), ({}, 3)],
    ids=["fast", "slow", "noisy", "within-noise-of-limit", "untimed"],
)
def test_a_speedup_is_a_ratio_within_the_run(timing, expected):
    rule = {"min_forward_speedup": 2, "min_train_speedup": 2, "speedup_over": "cuDNN IEEE"}
    assert code(row("cudnn", **timed(10)), row(**timing), thresholds=[rule]) == expected
    assert code(lost("cudnn", "error"), row(**timing), thresholds=[rule]) == 3


@pytest.mark.parametrize(
    ("old", "new", "metrics"),
    [
        (row(error=4e-6), row(error=4.8e-6), set()),
        (row(error=1e-7), row(error=9e-7), set()),
        (row(error=1e-3), row(error=1e-4), set()),
        (
            row(),
            row(error=4.8e-4, **TF32),
            EVERY_ERROR
            | {"products.ih.rounding", "products.hh.rounding", "products.ih.bits", "products.hh.bits"},
        ),
        (
            row(error=4e-4, **TF32),
            row(error=7.2e-4, **TRUNCATING),
            {"rel_error", "grad_rel_error", "products.hh.rounding"},
        ),
        (row(error=1.2e-6), row(error=2e-4), EVERY_ERROR),
        (row(error=4e-4), row(error=4e-4, gain=-3e-4), {"gain"}),
        (row(error=4e-4), row(error=4e-4, worst_row_error=2e-3), {"worst_row_error"}),
        (row(error=4e-4), row(error=4e-4, **{"final_errors.c": 2e-3}), {"final_errors.c"}),
        (row(checks={"resets": "held"}), row(checks={"resets": "violated"}), {"checks.resets"}),
        (row(checks={"resets": "violated"}), row(checks={"resets": "violated"}), set()),
        (row(), row(grad_rel_error=4e-4), {"grad_rel_error"}),
        (row(), row(output_dtype="float16"), {"output_dtype"}),
    ],
    ids=[
        "reordered",
        "under-floor",
        "better",
        "tf32",
        "truncation",
        "lost-product",
        "gain",
        "worst-row",
        "final-state",
        "check",
        "known-violation",
        "backward-only",
        "dtype",
    ],
)
def test_the_baseline_catches_regressions_and_lets_noise_through(old, new, metrics):
    outcome = judge(report(new), report(old)).gate
    assert {finding.metric for finding in outcome.findings} == metrics
    assert outcome.exit_code == bool(metrics)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (row("cudnn"), row("cudnn", emulated=True), 3),
        (row("cudnn", emulated=True), row("cudnn"), 3),
        (row("cudnn", emulated=True), row("cudnn", emulated=True), 0),
        (row("cudnn"), row("cudnn", grad_rel_error=None), 3),
        (row("cudnn", grad_rel_error=None), row("cudnn"), 0),
        (row("cudnn", rel_error=None), row("cudnn"), 3),
        (row("cudnn"), None, 3),
        (None, row("cudnn"), 3),
        (row("cudnn"), lost("cudnn", "unsupported"), 3),
        (row("cudnn"), lost("cudnn", "nonfinite"), 1),
        (row("cudnn", wrong="wrong"), row("cudnn"), 3),
        (lost("cudnn", "error"), lost("cudnn", "error"), 3),
        (lost("cudnn", "unsupported"), lost("cudnn", "unsupported"), 0),
        (row("cudnn", **CHAOS), row("cudnn", rel_error=1, **CHAOS), 3),
        (row("cudnn", **TF32, **CHAOS), row("cudnn", **TRUNCATING, **CHAOS), 1),
    ],
)
def test_rows_that_do_not_pair_up_with_the_baseline(old, new, expected):
    assert code(row(), *filter(None, [new]), baseline=report(row(), *filter(None, [old]))) == expected


def test_the_baseline_must_be_of_the_same_workload_whatever_its_name():
    assert code(row(), baseline=report(row(workload="renamed"))) == 0
    assert code(row(error=1e-3), baseline=report(row(workload="renamed"))) == 1
    for change, message in (
        ({"weights_hash": "other"}, "its weights differ"),
        ({"inputs_hash": "other"}, "its inputs differ"),
        ({"steps": 2048, "inputs_hash": "other"}, "steps 2048 there, 1024 here"),
    ):
        for name in ("main", "renamed"):
            with pytest.raises(InputError, match=message):
                code(row(), baseline=report(row(workload=name), workload=change))
    with pytest.raises(InputError, match="no rows"):
        code(row(), baseline=report())


def test_what_changed_between_the_environments_is_listed():
    old = report(row(), environment={"torch": "2.10.0", "flags": {"cudnn.rnn.fp32_precision": "tf32"}})
    changes = {"flags": {"cudnn.rnn.fp32_precision": "ieee"}, "variables": {"NVIDIA_TF32_OVERRIDE": "0"}}
    assert judge(report(row(), environment=changes), old).gate.differences == [
        "torch: 2.10.0 -> 2.11.0",
        "cudnn.rnn.fp32_precision: tf32 -> ieee",
        "NVIDIA_TF32_OVERRIDE: none -> 0",
    ]


def test_a_version_that_a_baseline_never_recorded_is_not_listed_as_a_change():
    new = report(row(), environment={"onnxruntime": "1.24.0"})
    recorded_as_absent = report(row(), environment={"onnxruntime": None})
    assert judge(new, report(row(), environment={"unrecorded": ["onnxruntime"]})).gate.differences == []
    assert judge(new, recorded_as_absent).gate.differences == ["onnxruntime: none -> 1.24.0"]


def test_the_throughput_gate_is_opt_in_and_ignores_a_slower_host():
    def run(scan, triton, spread=0.01):
        over = ("scan ieee", scan)
        return report(row("scan", **timed(scan, over=over)), row(**timed(triton, spread, over)))

    def outcome(new, **options):
        return judge(new, run(100, 10), **options).gate.exit_code

    assert outcome(run(100, 30)) == 0
    assert outcome(run(100, 30), max_slowdown=1.5) == 1
    assert outcome(run(300, 30), max_slowdown=1.5) == 0
    assert outcome(run(100, 30, spread=0.5), max_slowdown=1.5) == 3
    assert outcome(report(row("scan"), row()), max_slowdown=1.5) == 3
    alone = report(row("scan", **timed(100)))
    assert judge(alone, alone, max_slowdown=1.5).gate.exit_code == 3


def runs_of(name, thousandths, noise=1e-3):
    """A report whose row has these values of one figure, in its first run and its reruns."""
    first, *others = (value * 1e-3 for value in thousandths)
    field = "grad_repeat_noise" if name.startswith("grad") else "repeat_noise"
    return report(row(error=1e-3, **{name: first, field: noise}, reruns={name: others} if others else {}))


@pytest.mark.parametrize("name", ["rel_error", "grad_rel_error"])
@pytest.mark.parametrize(
    ("before", "now", "status"),
    [
        pytest.param([1, 5, 2, 4, 3], [6, 4, 5, 3, 6], "pass", id="a lucky first run before"),
        pytest.param([2, 2, 3, 2, 2], [9, 2, 2, 3, 2], "pass", id="an unlucky first run now"),
        pytest.param([2, 2, 3, 2, 2], [2, 9, 8, 9, 7], "inconclusive", id="a lucky first run now"),
        pytest.param([2, 2, 3, 2, 2], [5, 9, 8, 9, 7], "fail", id="every run worse"),
        pytest.param([2, 2, 3, 2, 2], [5], "fail", id="repeatable now, and worse"),
        pytest.param([2], [2, 3, 2, 4, 2], "pass", id="one run before"),
        pytest.param([2], [4, 8, 5, 9, 6], "inconclusive", id="one run before, which may have been lucky"),
        pytest.param([2], [20, 22, 21, 19, 20], "fail", id="one run before, and far worse now"),
        pytest.param([2], [4], "inconclusive", id="one run of each"),
        pytest.param([2], [5], "fail", id="one run of each, further apart than their noise"),
    ],
)
def test_a_random_row_is_judged_by_all_of_its_runs(name, before, now, status):
    assert judge(runs_of(name, now), baseline=runs_of(name, before)).gate.status == status


@pytest.mark.parametrize("name", ["rel_error", "grad_rel_error"])
def test_new_noise_is_no_excuse_against_a_repeatable_baseline(name):
    assert judge(runs_of(name, [4, 1, 9, 1, 1]), baseline=runs_of(name, [2], noise=0)).gate.status == "fail"


def test_a_random_rows_gain_is_excused_only_by_one_of_its_sign():
    before = runs_of("gain", [0.1, 0.9, -0.1, 0.5, 0.2])
    assert judge(runs_of("gain", [0.8] * 5), baseline=before).gate.status == "pass"
    assert judge(runs_of("gain", [-0.8] * 5), baseline=before).gate.status == "fail"
