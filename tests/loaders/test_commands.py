"""The commands that take a user's file: `init --from`, and outputs beside a model's external data."""

import json
import shutil
import tomllib
from pathlib import Path

import pytest
import torch
from torch import nn

from rnncheck.config.load import read_config
from rnncheck.metrics import DEFAULT_MAX_EXCESS
from tests.support import ROOT

QUICK = "--backends loop --modes ieee --no-grad --no-long-episode"


def test_a_checkpoints_config_gates_each_of_its_rnns_from_any_folder(cli):
    odd = 'q"\\\n\x7f # é😀'
    state = {"actor": nn.GRU(2, 3).state_dict(), odd: nn.LSTM(2, 3).state_dict(), **nn.GRU(2, 4).state_dict()}
    for folder in ("runs 'é'", "ci"):
        Path(folder).mkdir()
    torch.save(
        state | {"broken\n": {"w_ih": torch.ones(3, 1), "w_hh": torch.ones(5, 1)}}, "runs 'é'/step 1.pt"
    )
    Path("runs 'é'/latest.pt").symlink_to("step 1.pt")
    result = cli("init ci/gate.toml --from", "runs 'é'/latest.pt")
    assert result.exit_code == 0 and "Left out broken" in result.stderr
    settings = tomllib.loads(Path("ci/gate.toml").read_text("utf-8"))
    assert {workload["weights"] for workload in settings["workloads"]} == {"../runs 'é'/latest.pt"}
    assert settings["gate"]["thresholds"] == [{"max_excess": DEFAULT_MAX_EXCESS}]
    assert cli(f"compare --config ci/gate.toml {QUICK} --steps 8 --json r.json").exit_code == 0
    workloads = json.loads(Path("r.json").read_text())["workloads"]
    found = [(each["module"], each["cell"], each["hidden"]) for each in workloads]
    assert found == [("actor", "gru", 3), (odd, "lstm", 3), (None, "gru", 4)]


def test_a_recordings_config_runs_on_its_inputs(cli):
    shutil.copy(ROOT / "tests/samples/recording_v1.npz", "~week.npz")
    assert cli("init --from ./~week.npz").exit_code == 0
    assert cli(f"compare --config rnncheck.toml {QUICK} --json r.json").exit_code == 0
    (workload,) = json.loads(Path("r.json").read_text())["workloads"]
    assert (workload["batch"], workload["steps"], workload["resets"]) == (3, 7, 3)
    assert read_config("rnncheck.toml").matrix.cells is None


def test_init_writes_nothing_for_a_bad_source_and_spares_a_good_one(cli):
    torch.save({"w_ih": torch.ones(3, 1)}, "half.pt")
    torch.save(nn.GRU(2, 3).state_dict(), "whole.pt")
    before = Path("whole.pt").read_bytes()
    causes = {
        "--from half.pt": "lacks",
        "--from no.pt": "cannot read",
        "whole.pt --force --from whole.pt": "reads",
    }
    for arguments, cause in causes.items():
        result = cli(f"init {arguments}")
        assert result.exit_code == 2 and cause in result.stderr
    assert not Path("rnncheck.toml").exists() and Path("whole.pt").read_bytes() == before


@pytest.mark.parametrize(
    "line",
    [
        "inspect model.onnx --json m.data",
        "init m.data --force --from model.onnx",
        "compare --weights model.onnx --markdown m.data",
        "compare --config c.toml --json m.data",
    ],
)
def test_no_output_replaces_a_models_external_data(cli, tmp_path, line):
    from tests.loaders.onnx.graphs import rnn, save, weights

    save(tmp_path, [rnn()], weights("LSTM"), save_as_external_data=True, location="m.data", size_threshold=0)
    Path("c.toml").write_text('[[workloads]]\nweights = "model.onnx"\n')
    before, result = Path("m.data").read_bytes(), cli(line)
    assert result.exit_code == 2 and "reads that file" in result.stderr
    assert Path("m.data").read_bytes() == before
