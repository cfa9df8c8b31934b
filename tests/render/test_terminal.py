from pathlib import Path

import pytest

from rnncheck import Report
from rnncheck.metrics import METRICS
from rnncheck.render import terminal
from rnncheck.render.tables import detail_tables, summary_tables
from rnncheck.verdict.rows import Rows
from tests.reports import TRUNCATING, checked, default_audit, judge, long_episode, report, row, timed

SAMPLES = Path(__file__).parents[1] / "samples"
RELEASED = SAMPLES / "report-v1-h100.json"


def all_tables(made):
    rows, name = Rows(made), made.workloads[0].name
    return {table.title: table for table in summary_tables(rows, name) + detail_tables(rows, name)}


def first_table(made):
    return next(iter(all_tables(made).values()))


@pytest.mark.parametrize("made", [judge(default_audit()), Report.load(RELEASED)], ids=["new", "released"])
def test_the_default_audit_fits_one_screen_and_shows_each_computation_once(made):
    lines = terminal.plain(made).splitlines()
    assert len(lines) <= 55
    assert max(map(len, lines)) <= 100
    assert len(first_table(made).cells) == 14
    assert "Shown once, being the same computation as ieee: scan tf32x3 and cudnn tf32x3." in lines
    assert "(continued)" not in terminal.plain(made, 80)


def test_a_gpu_run_reads_as_it_should():
    shown = terminal.plain(Report.load(SAMPLES / "report-v1-checks-h100.json"))
    assert shown == Path(__file__).with_name("default-audit-h100.txt").read_text()


def test_the_main_table_with_excess_still_fits_80_columns():
    made = default_audit()
    made.rows = [each.model_copy(update={"excess": 13.0, "long_levels_off_at": 64}) for each in made.rows]
    assert "expected" in terminal.plain(made, 80) and "(continued)" not in terminal.plain(made, 80)


@pytest.mark.slow
@pytest.mark.parametrize("metric", METRICS.values(), ids=METRICS)
def test_every_metric_is_shown_and_a_headline_one_without_details(metric):
    made = report(row(**timed(1) | {metric.field.replace("*", "h"): 0.0777}))
    shown = terminal.plain(made, details=not metric.headline).partition("Verdict")[0]
    assert any(figure in shown for figure in ("7.8e-2", "0.078x", "7.8%", "0.0777"))


def test_a_figure_that_is_not_finite_says_so():
    table = first_table(report(row(not_finite=["long_rel_error"])))
    assert dict(zip(table.headers, table.cells[0], strict=True))["long error"] == "not finite"


def test_the_header_gives_the_episodes_lengths():
    assert "68 steps (median), up to 812. Long episode: 8192 steps" in str(default_audit())


def test_rows_that_only_look_alike_are_not_folded():
    assert len(first_table(report(row("scan"), row("loop"), row("loop", "tf32", gain=0.0))).cells) == 3


def test_a_copy_in_another_backend_keeps_its_name_and_its_marks():
    copy = row("cudnn", "tf32", emulated=True, upper_bound=True, same_as="scan tf32")
    table = first_table(report(row("scan", "tf32", emulated=True), copy))
    assert [line[:3] for line in table.cells] == [["lstm", "scan*,cudnn*†", "tf32"]]
    assert "† an upper bound" in table.notes[-1]


def test_the_programs_own_setting_is_marked_and_never_folded_away():
    table = first_table(report(row("cudnn"), row("cudnn", "tf32x3", same_as="cudnn ieee", own=True)))
    assert [line[2:4] for line in table.cells] == [["ieee", ""], ["tf32x3", "(yours)"]]


def test_speed_is_against_cudnn_and_otherwise_against_the_first_row():
    def speeds(*rows):
        table = list(all_tables(report(*rows)).values())[1]
        return [line[1].split()[1] for line in table.cells], table.title

    scan, ours = row("scan", **timed(100)), row("triton", **timed(2))
    found, title = speeds(scan, row("cudnn", **timed(20)), row("cudnn", "tf32", **timed(10)), ours)
    assert found == ["(0.1x)", "(0.5x)", "(1.0x)", "(5.0x)"]
    assert "against cudnn tf32" in title
    found, title = speeds(scan, ours)
    assert found == ["(1.0x)", "(50x)"]
    assert "against scan ieee" in title


def test_intervals_say_what_they_cover():
    assert "draws of the weights" in terminal.plain(report(row()), details=True)
    assert "inputs only" in terminal.plain(report(row(), workload={"interval_over": "inputs"}), details=True)


@pytest.mark.parametrize("width", [60, 80, 100])
def test_the_terminal_fits_and_cuts_no_number(width):
    audit = judge(default_audit())
    lines = terminal.plain(audit, width, details=True).splitlines()
    assert max(len(line) for line in lines if not line.startswith("    ")) <= width
    for table in all_tables(audit).values():
        for cells in table.cells:
            names = " ".join(cells[: len(table.keys)]).split()
            own = [line for line in lines if line.split()[: len(names)] == names]
            assert all(any(f" {cell} " in f"{line} " for line in own) for cell in cells[len(table.keys) :])


def test_each_figure_is_under_its_own_heading():
    figures = {
        "rel_error": 1e-3,
        "rel_error_ci": 1e-5,
        "gain": -2e-3,
        "gain_ci": 2e-5,
        "grad_rel_error": 3e-3,
        "excess": 1.5,
    }
    figures |= {"mean_error": 4e-3, "mean_error_ci": None, "worst_row_error": 5e-3, "final_errors.h": 6e-3}
    figures |= {
        "final_errors.c": 7e-3,
        "products.ih.shrink": 8e-3,
        "step_rel_error": 9e-3,
        "stepping_error": 1e-2,
    }
    figures |= {"policy_kl": 2e-2, "ratio_spread": 3e-2, "changed_actions": 4e-2, "bias_spread": 5e-2}
    figures |= {"age_rel_error": [0.1, 0.2, 0.3], "age_gain": [-0.4, -0.5, -0.6], "batch_invariant": False}
    figures |= long_episode(7e-2, 12) | checked(rows=("not checked", "one row")) | {"state_grad_error": 8e-2}
    tables = all_tables(report(row(**TRUNCATING | figures | timed(4, 0.07))))
    expected = {
        "Accumulated bias, against float64": {
            "relative error": "1.0e-3",
            "bias (gain)": "-2.0e-3",
            "times expected": "1.5x",
            "gradient error": "3.0e-3",
            "long error": "7.0e-2",
            "long bias": "-7.0e-3",
            "long trend": "grows 12x",
        },
        "Policy, against fp32 stepping": {
            "KL divergence": "2.0e-2",
            "PPO ratio spread": "3.0e-2",
            "of which bias": "5.0e-2",
            "changed actions": "4%",
        },
        "Throughput for 1024 steps (train is forward with backward)": {
            "lstm forward ms": "4.00",
            "lstm train ms": "12.0",
        },
        "The main figures in full": {"relative error": "1.0e-3±1e-5", "bias (gain)": "-2.0e-3±2e-5"},
        "Drift from float64": {
            "one-step error": "9.0e-3",
            "mean signed error": "4.0e-3",
            "worst row": "5.0e-3",
            "final h": "6.0e-3",
            "final c": "7.0e-3",
            "against stepping": "1.0e-2",
            "state gradient": "8.0e-2",
        },
        "Accumulation": {"error age 8": "1.0e-1", "error age 512": "3.0e-1", "bias age 512": "-6.0e-1"},
        "The long episode": {"error age 8192": "7.0e-2", "growth": "12x"},
        "Observed arithmetic": {"batch invariant": "no"},
        "Checks": {"rows": "no", "initial state": "held"},
        "Timing": {"fwd ms": "4.00 (7%)", "fwd steps/s": "1.6e7", "fwd speed-up": "25x", "train MiB": "1024"},
    }
    for title, wanted in expected.items():
        shown = dict(zip(tables[title].headers, tables[title].cells[0], strict=True))
        assert {name: shown[name] for name in wanted} == wanted
    assert [line[3:] for line in tables["Products"].cells] == [
        ["input", "nearest", "10", "8.0e-3"],
        ["recurrent", "truncate", "10", "-6.8e-4"],
    ]
    assert "rows, in triton ieee: one row." in tables["Checks"].notes


def test_many_workloads_of_few_rows_share_their_tables():
    layers = [(f"layer{n}", backend, ms) for n in range(4) for backend, ms in (("cudnn", 8), ("triton", 2))]
    made = report(*(row(backend, workload=name, **timed(ms)) for name, backend, ms in layers))
    lines = [" ".join(line.split()) for line in str(made).splitlines()]
    assert lines.count("Accumulated bias, against float64") == 1
    assert "layer3 triton ieee 2.00 (4.0x) 6.00 (4.0x)" in lines
    assert terminal.plain(made, details=True).count("Accumulated bias") == 4
