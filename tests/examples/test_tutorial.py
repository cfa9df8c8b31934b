import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from tests.support import python

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_every_command_of_the_tutorial(cli, tmp_path):
    pytest.importorskip("sb3_contrib")
    for folder in ("examples", "configs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    page = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
    outputs = []
    for line in re.findall(r"```sh\n(.*?)\n```", page, re.DOTALL):
        program, *arguments = shlex.split(line, comments=True)
        if program == "python":
            result = python(*arguments, cwd=tmp_path, OMP_NUM_THREADS="1")
            assert result.returncode == 0, result.stderr
        else:
            result = cli("", *arguments)
            assert result.exit_code == line.endswith("# exits 1"), line + result.output
        outputs.append(result.stdout)

    # A policy that has learned nothing lasts about 22 steps.
    assert int(re.search(r"Episodes last (\d+) steps", outputs[0])[1]) > 35
    rows = json.loads((tmp_path / "report.json").read_text())["rows"]
    spread, bias = ({row["mode"]: row[name] for row in rows} for name in ("ratio_spread", "bias_spread"))
    assert spread["tf32"] > 2 * spread["tf32-rn"] > 0
    assert bias["tf32"] > 0.7 * spread["tf32"] and bias["bf16"] < 0.2 * spread["bf16"]
    assert "Below any harm seen" in outputs[2]
    assert "1 violation" in outputs[5] and "triton tf32 " in outputs[5]
