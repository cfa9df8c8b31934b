"""Every backend against torch's float64 modules."""

import random
import sys
from functools import partial

import pytest
import torch

from rnncheck.backends import cudnn
from rnncheck.backends.protocol import Request, Unsupported
from rnncheck.backends.reference import reference
from rnncheck.backends.runner import Runner
from rnncheck.backends.user import find_backend, implement_function
from rnncheck.cells.gated import LSTM
from rnncheck.formats.modes import MODES
from tests.backends.faults import right
from tests.support import CPU, assert_matches, audit, case, oracle, python, run

FP32 = 1e-6
CUDNN = 2e-5
"""Its persistent kernels are off by 4e-6 even in fp32."""
LAYOUTS = {
    "plain": {"resets": 0},
    "resets": {},
    "deep-stored": {"layers": 2, "stored": True},
    "both-ways": {"layers": 2, "bidirectional": True, "bias": False, "stored": True},
}
cells = pytest.mark.parametrize("cell", ["gru", "lstm"])


def tolerance(backend, device):
    return CUDNN if device.type == "cuda" and backend in ("cudnn", "torchrl-pad") else FP32


def random_case(seed):
    rng = random.Random(seed)
    sizes = {
        "batch": rng.randint(1, 4),
        "steps": rng.randint(1, 12),
        "hidden": rng.randint(1, 6),
        "layers": rng.randint(1, 3),
    }
    switches = {name: rng.random() < 0.5 for name in ("bidirectional", "bias", "stored")}
    return case(
        rng.choice(["gru", "lstm"]), **sizes, **switches, resets=rng.choice([0, 0.1, 0.5, 1]), seed=seed
    )


@pytest.mark.parametrize("seed", range(25))
def test_the_reference_is_torchs_float64_module(seed, device):
    network, feed, cotangent = random_case(seed)
    assert_matches(reference(network, feed, device, cotangent), oracle(network, feed, cotangent), 1e-12)


@pytest.mark.gpu
@cells
def test_the_reference_is_float64_at_full_size_too(cell):
    network, feed, cotangent = case(cell, batch=64, steps=128, hidden=256, resets=0.01)
    found = reference(network, feed, torch.device("cuda", 0), cotangent)
    assert_matches(found, reference(network, feed, CPU, cotangent), 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("limit", [cudnn.MAX_STEPS, 4])
@pytest.mark.parametrize("seed", range(25))
def test_packing_and_chunking_for_cudnn_change_nothing(seed, limit, monkeypatch):
    monkeypatch.setattr(cudnn, "MAX_STEPS", limit)
    inputs = random_case(seed)
    assert_matches(
        run("loop", *inputs, CPU, rollout=cudnn.rollout, dtype=torch.float64), oracle(*inputs), 1e-12
    )


@pytest.mark.slow
@cells
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("backend", ["scan", "loop", "cudnn", "triton"])
def test_outputs_states_and_gradients(backend, cell, layout, device):
    inputs = case(cell, **LAYOUTS[layout])
    assert_matches(run(backend, *inputs, device), oracle(*inputs), tolerance(backend, device))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["plain", "both-ways"])
@pytest.mark.parametrize("backend", ["scan", "loop", "cudnn"])
@pytest.mark.parametrize(
    "options",
    [{"cell": "rnn"}, {"cell": "rnn", "nonlinearity": "relu"}, {"cell": "lstm", "proj_size": 3}],
    ids=str,
)
def test_elman_and_projected_cells(options, backend, layout, device):
    inputs = case(**options, **LAYOUTS[layout])
    assert_matches(run(backend, *inputs, device), oracle(*inputs), tolerance(backend, device))


@pytest.mark.slow
@cells
@pytest.mark.parametrize("layout", ["plain", "resets", "deep-stored"])
@pytest.mark.parametrize("backend", ["torchrl-pad", "torchrl-scan"])
def test_torchrl_agrees_on_resets_and_stored_states(backend, cell, layout, device):
    pytest.importorskip("torchrl")
    network, feed, _ = inputs = case(cell, **LAYOUTS[layout])
    expected = oracle(*inputs)
    if backend == "torchrl-scan" and layout != "resets":  # Tracing its backward takes seconds.
        expected.grads.clear()
        inputs = network, feed, None
    assert_matches(run(backend, *inputs, device), expected, tolerance(backend, device))


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "cell"), [("torchrl-pad", "lstm"), ("torchrl-scan", "gru")])
def test_torchrl_holds_every_check(backend, cell, device):
    pytest.importorskip("torchrl")
    modes = "ieee" if str(device) == "cpu" else "ieee,tf32"
    for row in audit(backends=backend, cells=cell, modes=modes, device=str(device)).rows:
        assert set(row.checks.values()) == {"held"}, (row.mode, row.check_notes)


@cells
def test_a_users_function_gets_stored_states(cell):
    inputs = case(cell, layers=2, stored=True)
    assert_matches(run(partial(implement_function, right), *inputs, CPU), oracle(*inputs), FP32)


@pytest.mark.parametrize("backend", ["scan", "cudnn", "triton"])
def test_one_row_of_five_steps_with_a_reset_at_three(backend, device):
    network, feed, cotangent = case("lstm", batch=1, steps=5)
    feed.resets[0] = torch.arange(5) == 3
    assert_matches(
        run(backend, network, feed, cotangent, device),
        oracle(network, feed, cotangent),
        tolerance(backend, device),
    )


@pytest.mark.slow
def test_two_compiled_layers_of_scan_have_right_gradients(device):
    inputs = case("gru", layers=2)
    assert_matches(run("scan", *inputs, device, execution="compile"), oracle(*inputs), FP32)


@pytest.mark.slow
def test_scan_floods_no_log():
    done = python(
        "-m",
        "rnncheck",
        "compare",
        "--backends=scan",
        "--modes=ieee",
        "--steps=8",
        "--cells=gru",
        "--device=cpu",
    )
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.gpu
@pytest.mark.parametrize("resets", [0, 1e-5])
def test_cudnn_runs_past_its_longest_sequence(resets):
    network, feed, cotangent = case("gru", batch=2, steps=65536 + 3, resets=resets)
    gpu = torch.device("cuda", 0)
    expected = run("triton", network, feed, cotangent, gpu)
    found = run("cudnn", network, feed, cotangent, gpu)
    torch.testing.assert_close(found.y, expected.y, rtol=0, atol=CUDNN)
    torch.testing.assert_close(found.grads["x"], expected.grads["x"], rtol=0, atol=CUDNN)


def on_a_pretended_gpu(backend, mode):
    request = Request(MODES[mode], MODES[mode], torch.device("cuda", 0), case("gru")[0], 1)
    return find_backend(backend)(request)


@pytest.mark.parametrize(
    ("backend", "mode"), [("scan", "tf32"), ("cudnn", "tf32"), ("cudnn", "bf16"), ("triton", "tf32x3")]
)
def test_an_older_gpu_has_no_tf32_or_bf16(backend, mode, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    with pytest.raises(Unsupported, match=f"has no {mode[:4]}"):
        on_a_pretended_gpu(backend, mode)
    assert not on_a_pretended_gpu("scan", "ieee").emulated


def test_missing_triton_is_a_reason(monkeypatch):
    monkeypatch.setitem(sys.modules, "rnncheck.kernels.layer", None)
    with pytest.raises(Unsupported, match="Triton is missing"):
        on_a_pretended_gpu("triton", "ieee")


def test_torchs_own_kernels_never_pass_for_cudnn():
    assert "cuDNN" in cudnn._why_not(LSTM, False, torch.bfloat16, CPU)


def test_missing_torchrl_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchrl.modules", None)
    missing, other = audit(backends="torchrl-pad,loop").rows
    assert (missing.status, other.status) == ("unsupported", "ok")
    assert "pip install" in missing.reason


@pytest.mark.gpu
@cells
@pytest.mark.parametrize("mode", ["ieee", "tf32"])
def test_an_untimed_scan_is_replayed_with_the_same_bits(cell, mode):
    network, feed, _ = case(cell, batch=16, steps=141, hidden=64, layers=2, stored=True)
    gpu, results = torch.device("cuda", 0), []
    for timed in (True, False):
        request = Request(MODES[mode], MODES[mode], gpu, network, feed.batch, True, timed=timed)
        results.append(Runner(find_backend("scan")(request), request, network, feed).run())
    assert all(map(torch.equal, *((result.y, *result.state) for result in results)))
