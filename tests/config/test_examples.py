"""The shipped configs, the samples of version 1, and the docs' account of them."""

import json
import re
import shlex
from itertools import product
from pathlib import Path

import pytest
import typer

from rnncheck import Report
from rnncheck.cli import app
from rnncheck.config import model
from rnncheck.config.load import build_config
from rnncheck.gate import judge
from rnncheck.metrics import DEFAULT_MAX_EXCESS, LIMITS
from tests.examples.manual import section
from tests.reports import report, row

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "tests/samples"


def judged_under(config, error):
    """A report of all that `config` plans, with every row's error as given for its mode."""
    names = [workload.name for workload in config.workloads]
    rows = [
        row(backend, mode, error(mode), workload=name, bias_spread=error(mode))
        for name, backend, mode in product(names, config.matrix.backends, config.matrix.modes)
    ]
    return judge.judged(report(*rows).model_copy(update={"config": config}))


@pytest.mark.parametrize("file", sorted(ROOT.glob("configs/*.toml")), ids=lambda file: file.name)
def test_a_shipped_config_gates_every_row_that_it_plans(file):
    config = build_config(file)
    assert judged_under(config, lambda mode: 3e-7).gate.status == "pass"
    broken = judged_under(config, lambda mode: 0.9)
    assert {finding.key for finding in broken.gate.findings} == {each.key for each in broken.rows}


def test_the_gpu_gates_limits_depend_on_the_mode():
    found = judged_under(build_config(ROOT / "configs/gpu-gate.toml"), lambda mode: 4e-4).gate.findings
    assert {finding.mode for finding in found} == {"ieee", "tf32x3", "fp16x3"}


@pytest.mark.slow
def test_the_smoke_config_passes(cli):
    result = cli("compare --config", ROOT / "configs/cpu-smoke.toml")
    assert result.exit_code == 0, result.output
    assert "PASS: 16 comparisons" in result.stdout


@pytest.mark.slow
def test_the_starter_passes(cli):
    cli("init")
    result = cli(
        "compare --config rnncheck.toml --device cpu --backends triton --cells lstm --steps 32 --draws 1"
    )
    assert result.exit_code == 0, result.output
    assert "PASS" in result.stdout


def test_the_workflows_commands_parse():
    text = (ROOT / "configs/github-actions.yml").read_text()
    lines = re.findall(r"run: (?:>-\s+)?rnncheck compare (.*?) >>", text, re.DOTALL)
    command = typer.main.get_command(app).commands["compare"]
    parsed = [command.make_context("compare", shlex.split(line)).params for line in lines]
    assert [(p["config"], p["require_gpu"]) for p in parsed] == [
        ("rnncheck.toml", None),
        ("rnncheck.toml", True),
    ]


@pytest.mark.parametrize(
    ("heading", "table"),
    [
        ("`[[workloads]]`", model.WorkloadConfig),
        ("`[matrix]`", model.Matrix),
        ("`[run]`", model.Run),
        ("`[gate]`", model.Gate),
        ("`[[gate.thresholds]]`", model.Threshold),
    ],
)
def test_the_docs_list_exactly_the_keys_that_exist(heading, table):
    """The metrics' limits are in a generated table of their own."""
    lines = section("reference", heading).splitlines()
    first_column = " ".join(line.split("|")[1] for line in lines if line.startswith("|"))
    assert set(re.findall(r"`(\w+)`", first_column)) == set(table.model_fields) - set(LIMITS)


def test_the_configs_in_the_docs_are_valid(tmp_path):
    blocks = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/gate.md").read_text("utf-8"), re.DOTALL)
    assert blocks
    for block in blocks:
        (tmp_path / "c.toml").write_text(block)
        assert build_config(tmp_path / "c.toml").gate.thresholds


def test_a_report_opens_whatever_cells_and_config_keys_it_names(cli):
    saved = json.loads((SAMPLES / "report-v1.json").read_text().replace('"gru"', '"mamba9"'))
    saved["config"]["workloads"][0] |= {"regime": "glacial", "experts": 8}
    saved["config"]["matrix"]["modes"].append("fp4")
    saved["config"]["gate"]["thresholds"] = []
    Path("later.json").write_text(json.dumps(saved))
    assert Report.load("later.json").model_dump()["config"]["workloads"][0]["experts"] == 8
    assert (cli("report later.json").exit_code, cli("gate later.json").exit_code) == (0, 0)
    assert cli("gate later.json --max-rel-error 1e-12").exit_code == 1

    saved["config"]["gate"]["thresholds"] = [{"max_wobble": 1e-3}]
    Path("later.json").write_text(json.dumps(saved))
    judged = cli("gate later.json")
    assert judged.exit_code == 3 and "max_wobble" in judged.output


def test_the_starter_and_the_gates_page_give_the_default_limit():
    (threshold,) = build_config(ROOT / "rnncheck/config/starter.toml").gate.thresholds
    assert (threshold.selectors, threshold.limits) == ({}, {"max_excess": DEFAULT_MAX_EXCESS})
    assert f"excess is above {DEFAULT_MAX_EXCESS:g}." in (ROOT / "docs/gate.md").read_text("utf-8")
