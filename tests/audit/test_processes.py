"""Ctrl-C and SIGTERM end a run within seconds, and no process outlives it."""

import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from rnncheck import Report
from rnncheck.audit import compiling
from rnncheck.audit.case import Objects
from rnncheck.audit.plan import plan_audit
from rnncheck.audit.processes import side_by_side
from rnncheck.config.load import build_config
from tests.support import CPU, ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# Each worker starts a process of its own, as Triton starts its compilers, and both note their numbers.
WORKERS = """
import subprocess, time
from contextlib import contextmanager
from functools import partial
from rnncheck.audit.processes import side_by_side

calls = [partial(subprocess.run, "echo $PPID $$ >> pids; exec sleep 600", shell=True)] * 2
"""
WAITING = f"""{WORKERS}
with side_by_side(calls) as processes:
    processes[0].wait()
"""
AUDITING = f"""{WORKERS}
from rnncheck.audit import compiling
from rnncheck.cli import main

def endless(*_):
    open("endless", "w").close()
    time.sleep(600)

@contextmanager
def unwaited(_):
    with side_by_side(calls):
        yield []

compiling.side_by_side = unwaited
main()
"""


def soon(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def stopped(folder, number, *arguments, once="pids"):
    """The exit code of a program that gets this signal when its workers run and the file `once` exists."""
    (pids := folder / "pids").touch()
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    # A shell's background job ignores SIGINT, and so would its children.
    heed_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    command = [sys.executable, "-c", *arguments]
    program = subprocess.Popen(command, cwd=folder, env=variables, preexec_fn=heed_sigint)
    try:
        assert soon(lambda: len(pids.read_text().split()) == 4 and (folder / once).exists(), 200)
        assert all(map(is_running, pids.read_text().split()))
        program.send_signal(number)
        code = program.wait(30)
    finally:
        program.kill()
    assert soon(lambda: not any(map(is_running, pids.read_text().split())), 10)
    return code


def test_every_call_runs_in_a_process_of_its_own(tmp_path):
    with side_by_side([partial(os.symlink, "to", tmp_path / name) for name in "ab"]) as processes:
        assert [process.wait() for process in processes] == [0, 0]
    assert sorted(os.listdir(tmp_path)) == ["a", "b"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_a_program_that_is_killed(tmp_path, number):
    assert stopped(tmp_path, number, WAITING) == -number


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_command_ends_at_once_and_keeps_its_finished_rows(tmp_path, number):
    line = (
        "compare --device cpu --cells gru --modes ieee --batch 2 --steps 8 --hidden 4 --draws 1 --no-grad "
        "--no-timing --backends loop,__main__:endless --json r.json"
    )
    assert stopped(tmp_path, number, AUDITING, *line.split(), once="endless") == 130
    (saved,) = tmp_path.glob("r*.json")
    report = Report.load(saved)
    assert (report.complete, [row.status for row in report.rows]) == (False, ["ok"])


@pytest.mark.parametrize(
    ("jobs", "workers", "count"), [(6, 4, 4), (6, 1, 0), (2, 9, 4), (1, 9, 0), (9, 99, 10)]
)
def test_workers_and_the_gpu_s_memory_cap_the_compilers(monkeypatch, jobs, workers, count):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (30 << 30, 0))
    job = SimpleNamespace(request=SimpleNamespace(device=CPU), tunes=False)
    assert compiling._process_count([job] * jobs, workers) == count


@pytest.mark.gpu
def test_on_a_gpu_other_processes_fill_triton_s_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    config = build_config(
        None, cells="gru", backends="triton", modes="ieee,tf32", steps=1, hidden=16, grad=False
    )
    plan = plan_audit(config, Objects(), torch.device("cuda", 0))
    jobs = compiling.missing_kernels(plan)
    with compiling.compiling(list(jobs.values()), 2, print) as wait:
        wait()
    assert (len(jobs), compiling.missing_kernels(plan)) == (2, {})
