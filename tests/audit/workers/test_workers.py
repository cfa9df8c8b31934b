"""Workers change how long an audit takes, and nothing that it finds."""

import json
import re
import sys
import time
from pathlib import Path

import pytest
import torch

from rnncheck import Report
from rnncheck.schema.figures import Throughput
from tests.support import python

WATCHED = Path(__file__).with_name("watched.py")
SIZES = "--batch 4 --steps 48 --hidden 16 --draws 2 --reset-prob 0.05"
SMALL = f"--device cpu {SIZES} --backends loop,cudnn,triton --modes ieee,tf32"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="there are workers on Linux only")


def with_workers(line, event="nothing", workers=2):
    """The finished process, and how many rows its workers sent."""
    done = python(WATCHED, event, "compare", *line.split(), "--workers", workers, "--json", "-")
    return done, done.stderr.count("a worker's row")


def findings(text):
    """All but the times, of which it says only whether there are any."""
    report, of_time = json.loads(text), {*Throughput.model_fields, "forward_speedup", "train_speedup"}
    rows = [
        {name: value for name, value in row.items() if name not in of_time}
        | {"timed": (bool(row["forward_ms"]), bool(row["train_ms"])), "reasons": row["reasons"]}
        for row in report["rows"]
    ]
    return report["workloads"], report["config"], rows


def alone(cli, line):
    result = cli(f"compare {line} --workers 1 --json -")
    assert result.exit_code == 0, result.stderr
    return findings(result.stdout)


@pytest.fixture
def policy(tmp_path):
    path = tmp_path / "policy.pt"
    torch.save(
        torch.nn.ModuleDict({"rnn": torch.nn.GRU(6, 16), "actor": torch.nn.Linear(16, 3)}).state_dict(), path
    )
    return path


@pytest.mark.parametrize(
    ("line", "workers"),
    [
        (f"{SIZES} --modes ieee,tf32,tf32x3", 6),
        (f"{SIZES} --backends scan,cudnn --modes ieee", 2),
        (f"{SIZES} --cells mamba2,gru --backends loop --modes ieee,bf16 --state-dtypes fp32,bf16-sr", 4),
        ("--weights {policy} --head actor --batch 4 --steps 48 --backends loop,cudnn --modes ieee", 4),
        ("--batch 2 --steps 1100 --hidden 8 --draws 2 --no-grad --backends cudnn --modes ieee,tf32", 4),
        (f"{SIZES} --cells gru --backends loop,chunk --modes ieee", 4),
    ],
    ids=["usual", "whole cases", "linear", "file", "streamed", "unsupported"],
)
def test_workers_find_what_one_process_finds(cli, policy, line, workers):
    line = "--device cpu " + line.format(policy=policy)
    done, sent = with_workers(line, workers=workers)
    assert done.returncode == 0, done.stderr
    assert "run again" not in done.stderr
    assert ("a worker's long episodes" in done.stderr) == (workers > 2)
    assert sent == len(json.loads(done.stdout)["rows"])
    assert findings(done.stdout) == alone(cli, line)


def test_shares_that_keep_their_long_episodes_find_what_one_process_finds(cli):
    line = f"--device cpu {SIZES} --modes ieee,tf32,tf32x3"
    done, sent = with_workers(line, workers=4)  # Enough for each cell's scan, and none to spare.
    assert (done.returncode, sent) == (0, 18), done.stderr
    assert "a worker's long episodes" not in done.stderr
    assert "run again" not in done.stderr
    assert findings(done.stdout) == alone(cli, line)


@pytest.mark.gpu
def test_on_a_gpu_workers_compile_and_run_every_row(cli, tmp_path, monkeypatch):
    line = "--batch 64 --steps 256 --hidden 64 --draws 2 --modes ieee,tf32"
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    done, sent = with_workers(line, workers=10)
    assert done.returncode == 0, done.stderr
    assert (sent, done.stderr.count("a worker's long episodes")) == (12, 2)
    assert "run again" not in done.stderr
    shared, by_one = findings(done.stdout)[2], alone(cli, line)[2]
    for found, expected in zip(shared, by_one, strict=True):
        assert found["checks"] == expected["checks"]
        for name in ("rel_error", "gain", "long_rel_error", "step_rel_error"):
            assert found[name] == pytest.approx(expected[name], rel=1e-6), name


BEGUN_AND_RUN = """
import os
from functools import partial
from rnncheck.audit.workers.crew import forked

def begin():
    os.environ["STARTED"] = "started"

def ask(number, line):
    line.tell(f"{number}-{os.environ.get('STARTED')}")

with forked([lambda: None] * 3) as crew:
    crew.begin(begin, 2)
    print(*sorted(crew.run([partial(ask, n) for n in range(3)], 3)))
"""


def test_the_first_workers_run_their_errand_and_then_the_first_tasks():
    done = python("-c", BEGUN_AND_RUN)
    assert done.stdout.split() == ["0-started", "1-started", "2-None"], done.stderr


def test_the_rows_of_workers_that_die_are_run_all_the_same(cli):
    done, sent = with_workers(SMALL, "workers-die")
    assert done.returncode == 0, done.stderr
    assert 0 < sent < 12
    assert findings(done.stdout) == alone(cli, SMALL)


def test_rows_whose_long_episodes_are_lost_are_run_again(cli):
    done, sent = with_workers(SMALL, "last-share-is-lost", workers=6)
    assert (done.returncode, sent, done.stderr.count("a worker's long episodes")) == (0, 12, 1), done.stderr
    assert done.stderr.count("run again") == 1
    assert findings(done.stdout) == alone(cli, SMALL)


def test_a_share_that_needs_no_reference_does_not_erase_what_another_has_found(cli):
    line = "--device cpu --steps 200 --cells gru --backends loop,chunk --modes ieee --regime chaotic"
    done, sent = with_workers(line, "last-share-is-lost")
    assert (done.returncode, sent) == (0, 1), done.stderr
    assert findings(done.stdout) == alone(cli, line)
    assert findings(done.stdout)[0][0]["dynamics"] == "chaotic"


def test_a_backend_of_the_user_s_runs_in_the_user_s_process():
    done, sent = with_workers(f"--device cpu {SIZES} --backends tests.backends.faults:right --modes ieee")
    assert (done.returncode, sent) == (0, 0), done.stderr


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize(("event", "code"), [("sigterm", 130), ("sigkill", -9)])
def test_no_worker_outlives_its_parent(event, code, tmp_path):
    done, _ = with_workers(SMALL, event)
    assert done.returncode == code
    assert "Traceback" not in done.stderr
    pids = re.search(r"workers (\d+) (\d+)", done.stderr).groups()
    deadline = time.monotonic() + 60
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not any(map(is_running, pids))
    if event == "sigterm":
        (tmp_path / "r.json").write_text(done.stdout)
        report = Report.load(tmp_path / "r.json")
        assert (report.complete, [row.status for row in report.rows]) == (False, ["ok"])
