"""The command, on scripts that run in processes of their own."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

from benchmarks.program import SHRINK, by_hand
from tests.support import ROOT, python

TRAINER = Path(__file__).with_name("trainer.py")
QUICK = "run --backends benchmarks.program:shrunk --modes bf16 --no-timing --no-grad --json report.json"


@pytest.fixture
def run(cli):
    shutil.copy(TRAINER, "train.py")
    Path("checkpoint").write_text("precious")
    return lambda line, *more: cli(f"{QUICK} {line}", *more)


def saved():
    return json.loads(Path("report.json").read_text())


def is_running(process):
    stat = Path(f"/proc/{process}/stat")
    return stat.exists() and stat.read_text().rpartition(")")[2].split()[0] != "Z"


def spread_by_hand(round_):
    """PPO's ratio, if the trainer's actor trained on outputs that are too small."""
    weights, observations, dones, state = torch.load(f"round{round_}.pt")
    mlp = nn.Sequential(nn.Linear(8, 8), nn.ELU(), nn.Linear(8, 8), nn.ELU(), nn.Linear(8, 3))
    model = nn.ModuleDict({"rnn": nn.LSTM(5, 8), "mlp": mlp})
    model.load_state_dict(weights, strict=False)
    outputs = []
    with torch.no_grad():
        for x, done in zip(observations, dones, strict=True):
            y, state = model.rnn(x[None], [part * ~done[:, None] for part in state])
            outputs.append(y)
        means = [mlp.double()(factor * torch.cat(outputs).double()) for factor in (1, SHRINK)]
    return ((means[1] - means[0]) / weights["std"]).square().sum(-1).expm1().mean().sqrt().item()


@pytest.mark.slow
def test_a_script_is_audited_and_stopped_with_nothing_overwritten_or_left_running(run, cli):
    result = run("--after 2 --save r.npz --max-bias-spread 1 -- train.py workers")
    assert result.exit_code == 0, result.output
    assert Path("checkpoint").read_text() == "precious"
    assert Path("round1.pt").exists() and not Path("round2.pt").exists()
    assert not any(map(is_running, Path("processes").read_text().split()))

    report = saved()
    actor, critic, _ = report["workloads"]
    assert (actor["module"], actor["batch"], actor["steps"], actor["head"]) == (
        "actor.rnn",
        4,
        10,
        "recorded",
    )
    assert (critic["module"], critic["head"]) == ("critic.rnn", None)
    assert {actor["replay"], critic["replay"]} <= {"same", "rounding"}
    own, narrow = report["rows"][:2]
    assert (narrow["own"], own["own"], own["backend"], own["mode"]) == (False, True, "torch-cpu", "ieee")
    assert narrow["ratio_spread"] == pytest.approx(spread_by_hand(1), rel=1e-3)
    assert report["verdict"][0]["kind"] == "own_setting"
    assert report["verdict"][0]["text"].startswith("You collect in fp32 (torch-cpu) and train in fp32")

    assert cli(QUICK.replace("run", "compare --weights r.npz", 1)).exit_code == 0
    assert saved()["verdict"][0] == report["verdict"][0]
    assert saved()["rows"][1]["ratio_spread"] == narrow["ratio_spread"]


@pytest.mark.slow
def test_a_script_that_keeps_running_computes_the_same_bits_and_its_critics_fault_fails(run, capfd):
    plain = python("train.py", "zero").stdout
    Path("checkpoint").write_text("precious")
    assert run("--keep-running --after 4 -- -m train zero").exit_code == 1
    assert capfd.readouterr().out == plain and len(plain.splitlines()) == 3
    assert Path("checkpoint").read_text() == "overwritten"
    actor, critic, _ = saved()["workloads"]
    assert actor["replay"] != "different" and critic["program"]["replay"]["cause"] == "zero_state"
    assert "critic.rnn" in saved()["verdict"][0]["text"]


@pytest.mark.slow
def test_an_rnn_in_another_process_is_no_pass(run):
    result = run("-- train.py elsewhere")
    assert result.exit_code == 2 and "another process" in result.stderr
    assert not Path("round1.pt").exists() and not Path("report.json").exists()


def test_a_script_that_fails_keeps_its_own_traceback(run, capfd):
    Path("fails.py").write_text("import sys\nprint(sys.argv)\n1 / 0\n")
    plain = python("fails.py", "--json", "-h")
    result = run("fails.py --json -h")
    assert result.exit_code == 2 and "failed with exit code 1" in result.stderr
    assert capfd.readouterr() == (plain.stdout, plain.stderr)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-- python empty.py", "no recurrent layer"),
        ("-- torchrun --nproc-per-node 2 train.py", "distributed"),
        ("-- -m torch.distributed.run train.py", "distributed"),
        ("-- missing.py", "no script missing.py"),
        ("", "give the script"),
        ("--after -1 -- train.py", "--after"),
        ("--save train.py -- train.py", "cannot write train.py"),
        ("--save report.json -- train.py", "cannot write report.json"),
        ("--save checkpoint -- train.py --resume=checkpoint", "cannot write checkpoint"),
        ("--baseline none.json -- train.py", "no baseline"),
    ],
)
def test_what_cannot_be_recorded_gets_a_clear_answer(run, line, message):
    Path("empty.py").touch()
    result = run(line)
    assert result.exit_code == 2 and message in result.stderr
    assert not Path("round0.pt").exists()


COMPILED = """
import torch
cell, head = torch.nn.GRUCell(3, 4), torch.nn.Linear(4, 2)
def step(x, state):
    state = cell(x, state)
    return head(state.tanh()), state
step, state = torch.compile(step, backend="eager", fullgraph=True), torch.zeros(2, 4)
with torch.no_grad(), torch.autocast("cpu"):
    for x in torch.randn(6, 2, 3):
        logits, state = step(x, state)
        torch.distributions.Categorical(logits=logits.float()).sample()
"""


@pytest.mark.slow
def test_a_compiled_script_that_never_trains(run):
    Path("serve.py").write_text(COMPILED)
    result = run("-- serve.py")
    assert result.exit_code == 0, result.output
    (workload,), own = saved()["workloads"], saved()["rows"][0]
    assert workload["replay"] is None and workload["program"]["collection"]["compiled"]
    assert (own["own"], own["mode"], own["execution"]) == (True, "bf16", "autocast") and own[
        "ratio_spread"
    ] > 0
    assert saved()["verdict"][0]["text"].startswith(
        "You run in bf16 (loop, under bfloat16 autocast, compiled)"
    )


@pytest.mark.slow
@pytest.mark.parametrize(("script", "library"), [("with_sb3", "sb3_contrib"), ("with_torchrl", "torchrl")])
def test_frameworks_give_the_figure_that_is_computed_by_hand(run, script, library):
    pytest.importorskip(library)
    arguments = [str(ROOT / f"benchmarks/programs/{script}.py"), "--hidden", "8", "--steps", "16"]
    result = run("--", *arguments)
    assert result.exit_code == 0, result.output
    assert all(workload["replay"] in ("same", "rounding") for workload in saved()["workloads"])
    assert saved()["rows"][1]["ratio_spread"] == pytest.approx(by_hand(arguments, "shrunk"), rel=1e-3)
