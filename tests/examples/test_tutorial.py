import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_every_command_of_the_tutorial(cli, tmp_path):
    pytest.importorskip("sb3_contrib")
    for folder in ("examples", "configs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    page = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
    outputs = []
    for line in re.findall(r"```sh\n(.*?)\n```", page, re.DOTALL):
        result = cli("", *shlex.split(line, comments=True)[1:])
        assert result.exit_code == line.endswith("# exits 1"), line + result.output
        outputs.append(result.stdout)

    assert "You collect in fp32" in outputs[0] and "training reproduces" in outputs[0]
    assert not (tmp_path / "ppo.zip").exists()
    rows = json.loads((tmp_path / "report.json").read_text())["rows"]
    spread, bias = ({row["mode"]: row[name] for row in rows} for name in ("ratio_spread", "bias_spread"))
    assert spread["tf32"] > 2 * spread["tf32-rn"] > 0
    assert bias["tf32"] > 0.7 * spread["tf32"] and bias["bf16"] < 0.2 * spread["bf16"]
    assert "Below any harm seen" in outputs[2]
    assert "1 violation" in outputs[5] and "triton tf32 " in outputs[5]
