import json
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from examples import block_gru, lru
from tests.examples.manual import code_blocks, section

ROOT = Path(__file__).parents[2]
QUICK = "--batch 2 --steps 12 --no-timing --no-long-episode --device cpu --json out.json"


@pytest.fixture
def output(cli, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT)

    def run(line):
        result = cli(f"{line} {QUICK}")
        assert result.exit_code == 0, result.output
        return json.loads((tmp_path / "out.json").read_text())

    return run


@pytest.mark.slow
@pytest.mark.parametrize(("example", "product"), [("block_gru", "gates.weight"), ("lru", "write.weight")])
def test_the_commands_in_the_examples(output, example, product):
    ieee, tf32 = output(f"compare --cells examples.{example}:cell --modes ieee,tf32")["rows"]
    assert ieee["rel_error"] < 2e-6 and 2e-5 < tf32["rel_error"] < 2e-3
    assert tf32["products"][product]["bits"] == 10


def test_explain_names_the_products(cli, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    result = cli(
        "explain --cells examples.lru:cell --backends loop --modes tf32 --batch 2 --steps 12 --device cpu"
    )
    assert result.exit_code == 0 and "write.weight" in result.stdout and "read.weight" in result.stdout


def test_a_block_linear_layer_is_a_block_diagonal_matrix():
    layer, x = block_gru.BlockLinear(3, 4, 5), torch.randn(2, 3, 4)
    assert_close(layer(x).flatten(1), x.flatten(1) @ torch.block_diag(*layer.weight))


def test_the_lru_is_a_convolution_with_powers_of_its_eigenvalues():
    model, x, state = lru.LRU(3, 4), torch.randn(6, 1, 3), torch.zeros(1, 4, dtype=torch.complex64)
    for now in x:
        state = model(now, state)[1]
    eigenvalue = torch.exp(-model.log_decay.exp() + 1j * model.phase)
    written = model.write(x)[..., ::2] + 1j * model.write(x)[..., 1::2]
    powers = eigenvalue ** torch.arange(5, -1, -1)[:, None, None]
    assert_close(state, (powers * written).sum(0) * (1 - eigenvalue.abs() ** 2).sqrt())


def test_the_code_in_the_manual(capsys):
    scope = {}
    for heading in ("Audit your own cell", "Audit your own kernel"):
        (code,) = code_blocks(section("your-model", heading), "python")
        exec(code.replace("steps=64", "steps=12, timing=False, device='cpu'"), scope)
        assert scope["report"].gate.status == "pass"
    assert "normedgru" in capsys.readouterr().out
