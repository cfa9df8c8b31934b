import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from rnncheck import Report
from rnncheck.audit import run
from rnncheck.gate.judge import planned
from tests.reports import default_audit, judge, report, row

ROOT = Path(__file__).parents[2]
TINY = "--device cpu --cells gru --batch 2 --steps 16 --hidden 8 --draws 1 --no-timing"


def python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, stderr=subprocess.PIPE, text=True, **options
    )


@pytest.fixture
def no_rows(monkeypatch):
    """Fails the command, as a crash, if it gets as far as a rollout."""
    monkeypatch.setattr(run, "audit_case", lambda *_: 1 / 0)


@pytest.mark.slow
def test_compare_writes_every_format_and_gate_agrees_with_it(cli):
    outputs = "--json r.json --csv r.csv --markdown r.md --junit r.xml"
    result = cli(f"compare {TINY} --backends loop,triton --modes IEEE,tf32 --max-rel-error 1e-5 {outputs}")
    assert result.exit_code == 1, result.output
    assert result.stdout.index("Accumulated") < result.stdout.index("Verdict") < result.stdout.index("FAIL")
    assert sorted(os.listdir()) == ["r.csv", "r.json", "r.md", "r.xml"]
    saved = Report.load("r.json")
    assert {(f.backend, f.mode) for f in saved.gate.findings} == {("loop", "tf32"), ("triton", "tf32")}
    assert list(planned(saved)) == [each.key for each in saved.rows]

    (next_step,) = saved.verdict[-1].code
    assert cli(next_step.removeprefix("rnncheck ")).exit_code == 0
    assert "Products" not in result.stdout
    assert "Products" in cli("report r.json --details").stdout

    assert cli("gate r.json").exit_code == 1
    assert cli("gate r.json --max-rel-error 1e-2").exit_code == 0
    assert cli("gate r.json --max-rel-error 1e-2 --require-gpu").exit_code == 3
    assert cli("report r.json").stdout == result.stdout
    assert cli("report r.json --markdown -").stdout_bytes == Path("r.md").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("options", ["--cells gru", "--cells min-gru --regime long-memory --reset-prob 0.01"])
def test_the_next_command_means_the_same_workload(cli, options):
    def workload(line):
        quick = "--draws 1 --no-long-episode --no-timing --json -"
        (found,) = json.loads(cli(f"{line} {quick}").stdout)["workloads"]
        return found

    line = f"compare {options} --device cpu --backends loop --modes bf16 --batch 8 --steps 16 --no-grad"
    assert cli(f"{line} --draws 1 --no-long-episode --no-timing --json r.json").exit_code == 0
    (next_step,) = Report.load("r.json").verdict[-1].code
    assert "--hidden" not in next_step
    assert workload(next_step.replace("rnncheck explain", "compare")) == workload(line)


def test_json_on_stdout_is_alone_there_even_if_a_backend_prints(cli, monkeypatch):
    Path("chatty_backend.py").write_text(
        "def run(rnn, x, state, resets, mode):\n    print('hello')\n    return rnn(x, state)\n"
    )
    result = cli(f"compare {TINY} --modes ieee --reset-prob 0 --backends chatty_backend:run --json -")
    assert result.exit_code == 0, result.output
    assert [each["status"] for each in json.loads(result.stdout)["rows"]] == ["ok"]
    assert "hello" in result.stderr

    Path("r.json").write_text(result.stdout)
    monkeypatch.delitem(sys.modules, "chatty_backend")
    assert cli("report r.json").exit_code == cli("gate r.json").exit_code == 0
    assert "chatty_backend" not in sys.modules


@pytest.mark.slow
def test_a_baseline_passes_a_repeat_and_catches_a_real_change(cli):
    line = f"compare {TINY} --backends triton --modes ieee"
    assert cli(f"{line} --json old.json").exit_code == 0
    assert cli(f"{line} --baseline old.json").exit_code == 0
    result = cli(f"{line} --baseline old.json --projection tf32")
    assert result.exit_code == 1
    assert "products.ih.rounding changed from exact to nearest" in result.stdout
    assert "projection: none -> tf32" in result.stdout


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--json missing/r.json", "there is no folder"),
        ("--html .", "not a regular file"),
        ("--json a --csv ./a", "two outputs"),
        ("--json - --csv -", "only one output"),
        ("--baseline old.json --json old.json", "reads that file"),
        ("--baseline old.json", "another workload"),
        ("--baseline absent.json", "Record one"),
        ("--max-slowdown 2", "needs a baseline"),
        ("--config typo.toml", "Did you mean 'triton'?"),
        ("--max-rel-error nan", "finite"),
        ("--steps 0", "--steps"),
        ("--modes \x1b[2J", "unknown mode"),
    ],
)
def test_bad_input_exits_2_before_anything_runs(cli, no_rows, more, message):
    report(row()).save("old.json")
    Path("typo.toml").write_text("[[gate.thresholds]]\nbackend = 'tritn'\nmax_gain = 1")
    result = cli(f"compare {TINY} --backends loop,triton {more}")
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert result.stderr.removesuffix("\n").isprintable()
    assert sorted(os.listdir()) == ["old.json", "typo.toml"]


@pytest.mark.parametrize("error", [ZeroDivisionError(), EOFError(), SystemExit(1), SystemExit(0)], ids=repr)
def test_a_crash_exits_4(cli, monkeypatch, error):
    def crash(*_, **__):
        raise error

    monkeypatch.setattr(run, "run_audit", crash)
    result = cli("compare")
    assert result.exit_code == 4
    assert "Traceback" in result.stderr


def test_ctrl_c_keeps_the_finished_rows(cli):
    Path("impatient_backend.py").write_text("def run(*arguments):\n    raise KeyboardInterrupt\n")
    result = cli(f"compare {TINY} --modes ieee --backends loop,impatient_backend:run --json r.json")
    assert result.exit_code == 130
    assert "interrupted after 1 of 2 rows" in result.stdout
    saved = Report.load("r.json")
    assert (saved.complete, [each.backend for each in saved.rows]) == (False, ["loop"])
    assert cli("gate r.json --max-rel-error 1").exit_code == 3


def test_a_config_replaces_the_saved_gate_and_flags_override_both(cli):
    judge(default_audit(), max_gain=1e-12).save("r.json")
    Path("c.toml").write_text("[[gate.thresholds]]\nmode = 'ieee'\nmax_rel_error = 1e-6")
    assert cli("gate r.json --max-rel-error 1").exit_code == 1
    assert cli("gate r.json --config c.toml").exit_code == 0
    assert cli("gate r.json --config c.toml --max-rel-error 1e-6 --json new.json").exit_code == 1
    assert Report.load("new.json").gate.findings[0].metric == "rel_error"
    assert "triton tf32x3" in cli("report r.json --error-budget 1e-3 --markdown -").stdout


def test_init_never_replaces_a_file_unasked(cli):
    assert cli("init").exit_code == 0
    Path("rnncheck.toml").write_text("mine")
    assert cli("init").exit_code == 2
    assert Path("rnncheck.toml").read_text() == "mine"
    assert cli("init --force").exit_code == 0
    assert Path("rnncheck.toml").read_text() == cli("init -").stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "spared"),
    [
        ("--help", {"torch", "numpy", "pydantic", "rich"}),
        ("--version", {"torch", "numpy"}),
        ("compare --help", {"torch", "numpy", "pydantic", "rich"}),
        ("gate tests/samples/report-v1.json", {"torch", "numpy", "pandas"}),
        ("report tests/samples/report-v1.json", {"torch", "matplotlib", "pandas"}),
    ],
)
def test_quick_commands_skip_the_slow_imports(line, spared):
    result = python("-X", "importtime", "-m", "rnncheck", *line.split(), stdout=subprocess.DEVNULL)
    assert result.returncode == 0, result.stderr[-500:]
    imported = {entry.rpartition("|")[2].strip() for entry in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & spared
