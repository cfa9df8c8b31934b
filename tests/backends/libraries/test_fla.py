"""fla's kernels on a GPU, and without one the emulation."""

import pytest
import torch

from benchmarks.linear_fla import pretended_times
from rnncheck.backends.fla import FP32_VARIABLE
from rnncheck.backends.protocol import Unsupported
from rnncheck.backends.reference import reference
from rnncheck.cells.protocol import Sizes
from tests.linear import CPU, MATRIX_CELLS, awkward, cotangent_for, distance, drawn, errors, requested, run

REAL = Sizes(input_size=1, hidden=64, heads=4, key_size=64)


def test_with_no_gpu_a_row_is_emulated_or_declined(monkeypatch):
    network, feed = drawn("mamba2")
    chunks = requested("fla-chunk", "ieee", network, feed)[0]
    assert chunks.emulated and chunks.ran == "tf32" and "so tf32 ran" in chunks.notes[0]
    assert requested("fla-recurrent", "bf16", network, feed)[0].emulated
    with pytest.raises(Unsupported, match="needs a GPU"):
        requested("fla-recurrent", "ieee", network, feed)
    with pytest.raises(Unsupported, match="no kernel for min-gru"):
        requested("fla-chunk", "ieee", *drawn("min-gru"))
    monkeypatch.setenv(FP32_VARIABLE, "tf32x3")
    with pytest.raises(Unsupported, match="needs a GPU"):
        requested("fla-chunk", "ieee", network, feed)


# What the test below printed on an H100, with fla-core 0.6.2 and Triton 3.6: in fp32, and in bf16.
ON_AN_H100 = {
    "mamba2": (1.4752e-3, 4.0187e-3),
    "gla": (1.4480e-3, 4.3236e-3),
    "gated-delta": (1.5559e-3, 5.4541e-3),
    "kda": (1.7425e-3, 5.7869e-3),
}


@pytest.mark.slow
@pytest.mark.parametrize("cell", MATRIX_CELLS)
def test_emulated_chunks_err_as_an_h100_did(cell):
    network, feed = drawn(cell, batch=2, steps=1024, sizes=REAL)
    expected = reference(network, feed, CPU).y
    emulated = [distance(run("fla-chunk", mode, network, feed).y, expected) for mode in ("ieee", "bf16")]
    assert emulated == pytest.approx(ON_AN_H100[cell], rel=0.01)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["ieee", "bf16"])
@pytest.mark.parametrize("cell", MATRIX_CELLS)
@pytest.mark.parametrize("backend", ["fla-chunk", "fla-recurrent"])
def test_the_kernels_compute_the_step_and_err_as_emulated(backend, cell, mode, monkeypatch):
    monkeypatch.setenv("FLA_CACHE_RESULTS", "0")
    monkeypatch.setattr("triton.runtime.autotuner.Autotuner._bench", pretended_times)
    pytest.importorskip("fla")
    gpu, is_fine = torch.device("cuda", 0), (backend, mode) == ("fla-recurrent", "ieee")
    network, feed = awkward(cell, stored=True, sizes=REAL)
    has_backward = requested(backend, mode, network, feed, gpu)[0].no_gradients is None
    cotangent = cotangent_for(network, feed) if has_backward else None
    found = errors(run(backend, mode, network, feed, cotangent, gpu), network, feed, cotangent)
    print(backend, cell, mode, found)
    assert all(error < (1e-4 if is_fine else 2e-2) for error in found.values()), found
    if not is_fine:
        network, feed = drawn(cell, batch=2, steps=1024, sizes=REAL)
        expected = reference(network, feed, gpu).y.cpu()
        measured, emulated = (
            distance(run(backend, mode, network, feed, device=device).y.cpu(), expected)
            for device in (gpu, CPU)
        )
        print("measured", measured, "emulated", emulated)
        assert emulated == pytest.approx(measured, rel=0.15)
