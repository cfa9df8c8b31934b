from pathlib import Path

from tests.reports import TF32, TRUNCATING, checked, lost, report, row, timed

SAMPLES = Path(__file__).parents[1] / "samples"


def diff(cli, *reports):
    for n, made in enumerate(reports):
        made.save(f"{n}.json")
    result = cli("diff", *(f"{n}.json" for n in range(len(reports))))
    assert result.exit_code == 0, result.output
    return [" ".join(line.split()) for line in result.stdout.splitlines()]


def test_it_sets_figures_side_by_side_and_says_what_differs(cli):
    before = report(row("triton", "tf32", 3e-4, **TF32, **timed(4), **checked()), row("scan"))
    after = report(
        row(
            "triton",
            "tf32",
            9e-4,
            workload="renamed",
            **TRUNCATING,
            **timed(8),
            **checked(rows=("violated", "")),
        ),
        lost("scan", "error", workload="renamed"),
        environment={"torch": "2.14.0"},
        workload={"hidden": 512},
    )
    lines = diff(cli, before, after)
    assert {"torch 2.11.0 2.14.0", "hidden 256 512", "lstm triton tf32 4.00 8.00 12.0 24.0"} <= set(lines)
    assert "lstm triton tf32 3.0e-4 9.0e-4 -3.0e-5 -9.0e-5 6.0e-4 1.8e-3" in lines
    for phrase in (
        "the recurrent product went from nearest 10 to truncate 10",
        "the rows check went from held to violated",
        "rel_error went from 3.0e-4 to 9.0e-4",
        "the forward time is 2.0 times as long",
        "lstm scan ieee, from A to B: it went from ok to error.",
    ):
        assert phrase in " ".join(lines)


def test_the_policys_bias_is_there(cli):
    lines = diff(cli, *(report(row(ratio_spread=2e-2, bias_spread=bias)) for bias in (1e-4, 1.5e-2)))
    assert "lstm triton ieee 2.0e-2 2.0e-2 1.0e-4 1.5e-2" in lines
    assert lines[-1].endswith("bias_spread went from 1.0e-4 to 1.5e-2.")


def test_like_reports_and_reports_with_nothing_in_common(cli):
    lines = diff(cli, *[report(row())] * 3)
    assert {"The environments are the same.", "The workloads are the same."} <= set(lines)
    assert "No row that the reports share changed" in lines[-1]
    assert "share no row" in diff(cli, report(row()), report(row(cell="gru")), report())[-1]


def test_an_emulated_figure_is_marked_beside_a_measured_one(cli):
    assert any("3.0e-7 3.0e-7* " in line for line in diff(cli, report(row()), report(row(emulated=True))))


def test_released_reports_open_and_bad_input_exits_2(cli):
    assert cli("diff", SAMPLES / "report-v1.json", SAMPLES / "report-v1-h100.json").exit_code == 0
    assert cli("diff", SAMPLES / "report-v1.json").exit_code == 2
    assert cli("diff absent.json", SAMPLES / "report-v1.json").exit_code == 2
