import pytest
import torch

from benchmarks.mutations.kernel import Kernel, straight_through
from rnncheck.audit.explain.blame import explain
from rnncheck.config.load import build_config
from rnncheck.render.terminal_explain import sentences


def _rounded_down(x):
    exact = x.double().sigmoid()
    nearest = exact.float()
    return straight_through(
        x.sigmoid(), torch.where(nearest > exact, nearest.nextafter(nearest * 0), nearest)
    )


rounds_down = Kernel(sigmoid=_rounded_down)


def explained(backend, **options):
    (found,) = explain(build_config(None, backends=backend, modes="ieee", no_grad=True, **options))[1]
    return found, " ".join(sentences(found))


@pytest.mark.slow
@pytest.mark.parametrize("cell", ["gru", "lstm"])
def test_a_sigmoid_that_rounds_down_is_found_and_accounts_for_the_drift(cell):
    found, text = explained(
        "tests.audit.explain.test_sigmoid:rounds_down", cells=cell, steps=512, device="cpu"
    )
    assert found.sigmoid.bias == pytest.approx(-(2.0**-25), rel=0.1)
    assert found.sigmoid.long_rel_error == pytest.approx(found.row.long_rel_error, rel=0.25)
    assert "its sigmoid" in text


def test_torchs_own_sigmoid_is_not_blamed():
    assert "sigmoid" not in explained("loop", cells="lstm", steps=256, device="cpu")[1]


@pytest.mark.gpu
def test_cudnns_ieee_lstm_drifts_by_its_sigmoid():
    found, text = explained("cudnn", cells="lstm", device="cuda")
    print(text)
    assert found.sigmoid.bias < 0 and "its sigmoid" in text
    assert found.sigmoid.long_rel_error == pytest.approx(found.row.long_rel_error, rel=0.3)
