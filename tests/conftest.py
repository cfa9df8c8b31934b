import os
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from rnncheck.cli import app

# Parallel workers would otherwise fight over the cores.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture
def shared():
    """The folder of sample models that is kept outside the repository."""
    folder = Path(os.environ.get("RNNCHECK_SAMPLES", Path(__file__).parents[2] / "shared"))
    if not folder.is_dir():
        pytest.skip("the sample models are not here")
    return folder


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param, 0) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs a command line in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COLUMNS", raising=False)
    return lambda line, *more: CliRunner().invoke(app, [*line.split(), *map(str, more)])


@pytest.fixture
def replay():
    """(network, feed) -> the outputs of every step, as an audit would compute them."""
    from rnncheck.cells.stack import loop, run_stack

    return lambda network, feed: run_stack(loop, network, feed)[0]


@pytest.fixture
def torch_delta_rule(monkeypatch):
    """Keeps transformers' Qwen layers on its own torch functions. On a GPU it would call fla's, in TF32."""
    pytest.importorskip("transformers")
    from rnncheck.backends.transformers import _torch_path

    for family in ("qwen3_next", "qwen3_5"):
        module = import_module(f"transformers.models.{family}.modeling_{family}")
        for name in ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"):
            monkeypatch.setattr(module, name, _torch_path(module, name))
    monkeypatch.delitem(sys.modules, "examples.serving_kernel", raising=False)
