import os
from pathlib import Path

import pytest
import torch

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
