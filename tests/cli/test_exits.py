"""The surroundings never cost the result, and never pass for a violation or for a bug."""

import errno
import json
import os
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from rnncheck import InputError, Report, api
from rnncheck.errors import summary
from tests.reports import judge, report, row
from tests.support import audit

ROOT = Path(__file__).parents[2]
SAMPLE = ROOT / "tests/samples/report-v1.json"
TINY = "--device cpu --cells gru --modes ieee --batch 2 --steps 16 --hidden 8 --draws 1 --reset-prob 0"
TINY += " --no-timing --no-long-episode"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs a POSIX shell and /dev/full")


def shell(line, cwd=None, **options):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    command = f"exec {sys.executable} -m rnncheck {line}"
    return subprocess.run(command, shell=True, cwd=cwd, env=environment, text=True, timeout=200, **options)


@pytest.fixture
def audit_raises(monkeypatch):
    def plant(error):
        def audit(*_, **__):
            raise error

        monkeypatch.setattr(api, "audit", audit)

    return plant


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (MemoryError(), "out of memory"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "out of memory"),
        (OSError(errno.ENOSPC, "No space left on device", "cache.bin"), "cache.bin: No space left"),
    ],
)
def test_running_out_of_room_is_no_bug(cli, audit_raises, error, message):
    audit_raises(error)
    result = cli("compare")
    assert result.exit_code == 2
    assert message in result.stderr
    assert "bug" not in result.stderr


@pytest.mark.parametrize(
    "error", [KeyboardInterrupt(), MemoryError(), ZeroDivisionError(), InputError("gone")], ids=repr
)
def test_a_run_that_ends_with_no_report_sets_the_earlier_one_aside(cli, audit_raises, error):
    earlier = judge(report(row()), max_rel_error=1)
    earlier.save("r.json")
    audit_raises(error)
    assert "r.json.stale" in cli("compare --json r.json --csv r.csv").stderr
    assert os.listdir() == ["r.json.stale"]
    assert Report.load("r.json.stale") == earlier


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        (f"gate {SAMPLE} >/dev/full", 2, "No space left"),
        (f"report {SAMPLE} --json - >/dev/full", 2, "No space left"),
        (f"gate {SAMPLE} >&- 2>&-", 0, ""),
        ("gate absent.json 2>/dev/full", 2, ""),
        ("gate --no-such-option 2>/dev/full", 2, ""),
    ],
)
def test_a_full_or_closed_stream(line, code, message):
    result = shell(line)
    assert result.returncode == code, result.stderr
    assert message in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("line", "code"), [(f"gate {SAMPLE}", 0), (f"report {SAMPLE} --json -", 141), ("--help", 141)]
)
def test_a_closed_pipe(line, code):
    read, write = os.pipe()
    os.close(read)
    result = shell(line, stdout=write)
    os.close(write)
    assert result.returncode == code
    assert "Traceback" not in result.stderr


@pytest.mark.slow
def test_sigterm_keeps_the_finished_rows_and_stdout_holds_only_the_json(tmp_path):
    (tmp_path / "noisy.py").write_text(
        "import ctypes, os, time\n"
        "def chatty(rnn, x, state, resets, mode):\n"
        "    os.write(1, b'written')\n"
        "    ctypes.CDLL(None).puts(b'buffered until exit')\n"
        "    return rnn(x, state)\n"
        "def stopped(*arguments):\n"
        f"    os.kill(os.getpid(), {signal.SIGTERM:d})\n"
        "    time.sleep(60)\n"
    )
    (tmp_path / "r.xml").write_text("an earlier pass")
    outputs = "--json - --junit r.xml 2>&-"
    result = shell(f"compare {TINY} --backends noisy:chatty,noisy:stopped {outputs}", tmp_path)
    assert result.returncode == 130
    saved = json.loads(result.stdout)
    assert (saved["complete"], [each["status"] for each in saved["rows"]]) == (False, ["ok"])
    assert "interrupted" in (tmp_path / "r.xml").read_text()
    assert (tmp_path / "r.xml.stale").read_text() == "an earlier pass"


def test_interrupted_runs_lose_no_baseline_however_many_there_are(cli):
    def interrupt(*_):
        raise KeyboardInterrupt

    Path("baseline.json").write_text("good")
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            audit(backends=interrupt, json="baseline.json")
    assert Path("baseline.json.stale").read_text() == "good"
    assert cli("gate baseline.json").exit_code == 3


@pytest.mark.parametrize(
    "line",
    ["compare --modes typo", "compare --config gone.toml", "gate gone.json", "compare --html no/x.html"],
)
def test_bad_input_leaves_no_earlier_pass_to_read(cli, line):
    judge(report(row()), max_rel_error=1).save("r.json")
    assert cli(f"{line} --json r.json").exit_code == 2
    assert os.listdir() == ["r.json.stale"]


@pytest.mark.parametrize(
    "line",
    [
        "compare --backends own:f --markdown helper.py",
        "compare --modes typo --baseline r.json --json r.json",
        "compare --config c.toml --json r.json",
        "compare --config c.toml --csv c.toml",
        "gate r.json --json r.json",
    ],
)
def test_a_file_that_is_read_or_imported_is_neither_replaced_nor_moved(cli, line):
    files = {"helper.py": "x = 1", "r.json": "{}", "c.toml": "[gate]\nbaseline = 'r.json'"}
    for name, text in files.items():
        Path(name).write_text(text)
    result = cli(line)
    assert result.exit_code == 2 and "cannot write" in result.stderr
    assert {name: Path(name).read_text() for name in os.listdir()} == files


def test_a_replaced_file_keeps_its_permissions(cli):
    Path("r.csv").touch(0o600)
    assert cli("report --csv r.csv", SAMPLE).exit_code == 0
    assert Path("r.csv").stat().st_mode & 0o777 == 0o600 and Path("r.csv").read_text()


def test_a_config_with_no_gate_does_not_switch_the_saved_one_off(cli):
    judge(report(row()), max_rel_error=1e-12).save("r.json")
    Path("none.toml").write_text("[run]\ntiming = false")
    Path("loose.toml").write_text("[[gate.thresholds]]\nmax_rel_error = 1")
    assert [cli(f"gate r.json --config {name}.toml").exit_code for name in ("none", "loose")] == [1, 0]


@pytest.mark.parametrize("key", ["error_budget = 1e-3", "baseline_ratio = 2", "require_gpu = true"])
def test_nor_does_a_config_whose_gate_has_no_limit(cli, key):
    judge(report(row()), max_rel_error=1e-12).save("r.json")
    Path("c.toml").write_text(f"[gate]\n{key}")
    assert cli("gate r.json --config c.toml --json new.json").exit_code == 1
    assert tomllib.loads(key).items() <= Report.load("new.json").config.gate.model_dump().items()


def test_the_cause_of_an_error_is_kept_where_it_is_on_the_next_line():
    error = RuntimeError("backend='inductor' raised:\n\nValueError: no such carry\nSet TORCH_LOGS for more")
    assert summary(error) == "RuntimeError: backend='inductor' raised: ValueError: no such carry"
    assert summary(AssertionError()) == "AssertionError"


@pytest.mark.parametrize("line", ["--steps many", "--max-rel-eror 1", "--workers 0"])
def test_a_command_line_that_is_refused_leaves_no_earlier_pass_either(tmp_path, line):
    for name in ("r.json", "b.json"):
        (tmp_path / name).write_text("a pass")
    assert shell(f"compare {line} --json=r.json --baseline b.json --csv b.json", tmp_path).returncode == 2
    assert sorted(os.listdir(tmp_path)) == ["b.json", "r.json.stale"]


def test_an_earlier_pass_is_aside_while_a_backend_could_kill_the_process(cli):
    def looks(rnn, x, state, resets, mode):
        seen.update(os.listdir())
        return rnn(x, state)

    seen = set()
    Path("r.json").touch(0o600)
    audit(backends=looks, reset_prob=0, json="r.json", grad=False)
    assert (seen, os.listdir()) == ({"r.json.stale"}, ["r.json"])
    assert Path("r.json").stat().st_mode & 0o777 == 0o600 and Report.load("r.json").complete


@pytest.mark.parametrize(
    "line",
    [
        "compare --config c.toml --json r.json --modes typo",
        "compare --config c.toml --json r.json --steps many",
        "run --after many train.py --csv r.json",
    ],
)
def test_a_run_that_fails_early_moves_no_file_of_its_config_or_its_script(tmp_path, line):
    (tmp_path / "c.toml").write_text("[gate]\nbaseline = 'r.json'")
    (tmp_path / "r.json").touch()
    assert shell(line, tmp_path).returncode == 2
    assert sorted(os.listdir(tmp_path)) == ["c.toml", "r.json"]
