"""The choice of plan, and the checks in front of the kernels."""

import pytest
import torch

from rnncheck.formats.modes import FLOAT_MODES, FP32, MODES
from rnncheck.kernels import plans, schedules
from rnncheck.kernels.plans import Limits, Plan, Problem
from tests.kernels import oracle

H100, A10 = Limits(132, 232_448), Limits(72, 101_376)


@pytest.mark.parametrize(
    ("limits", "mode", "batch", "hidden", "kind"),
    [
        (H100, "tf32", 64, 64, "row"),
        (H100, "tf32", 64, 256, "stationary"),
        (H100, "tf32", 1, 512, "stationary"),
        (H100, "fp16", 16, 640, "stationary"),
        (H100, "fp16", 32, 640, "streamed"),
        (H100, "fp16", 16, 1024, "stationary"),
        (H100, "fp16", 64, 512, "streamed"),
        (H100, "fp16x3", 16, 640, "streamed"),
        (H100, "ieee", 64, 256, "streamed"),
        (H100, "tf32", 4096, 64, "resident"),
        (H100, "fp16", 512, 128, "resident"),
        (A10, "fp16", 512, 128, "resident"),
        (A10, "tf32", 512, 128, "streamed"),
        (H100, "ieee", 4096, 64, "streamed"),
        (H100, "tf32", 4096, 256, "streamed"),
        (H100, "tf32", 1, 4096, "streamed"),
        (A10, "tf32", 1, 512, "streamed"),
        (Limits(8, 232_448), "tf32", 1, 256, "streamed"),
    ],
)
def test_plan_follows_the_shape_and_the_card(limits, mode, batch, hidden, kind):
    assert plans.choose(Problem(4, batch, hidden, MODES[mode].kernel, False), limits).kind == kind


@pytest.mark.parametrize("mode", FLOAT_MODES)
@pytest.mark.parametrize("limits", [H100, A10, Limits(148, 232_448, tensor_memory=True)])
def test_under_batch_invariance_no_batch_changes_the_order_of_a_sum(limits, mode):
    has_partial_sums = MODES[mode].kernel.seen_as[0] == "exact"

    def order(plan):
        if plan.kind == "row":
            return plan.units // plan.chunk
        if limits.tensor_memory and arithmetic.format != FP32:
            return plan
        return plan.chunk if has_partial_sums else "one running sum"

    for hidden in (1, 19, 64, 100, 136, 512, 2048):
        arithmetic = plans.for_any_batch(MODES[mode].kernel, hidden)
        calls = [(3**power, one_step) for power in range(11) for one_step in (False, True)]
        problems = [Problem(4, batch, hidden, arithmetic, False, one_step, True) for batch, one_step in calls]
        assert len({order(plans.choose(problem, limits)) for problem in problems}) == 1


@pytest.mark.parametrize("batch", [64, 600])
@pytest.mark.parametrize(
    ("mode", "rows", "inputs", "hidden", "by_cublas"),
    [
        ("tf32-rn", 4800, 17, 64, True),
        ("tf32-rn", 1920, 32, 64, True),
        ("tf32-rn", 12_000, 16, 8, True),
        ("tf32-rn", 4800, 32, 64, False),
        ("fp16", 4800, 17, 64, False),
    ],
)
def test_cublas_keeps_the_input_products_for_which_it_may_ignore_tf32(
    mode, rows, inputs, hidden, by_cublas, batch
):
    """Ours would err more there, so a baseline that was recorded with cuBLAS's would fail."""
    settings = schedules.Settings(MODES[mode], MODES[mode])
    x, w_hh = (rows // batch, batch, inputs), (4 * hidden, hidden)
    (stage,) = schedules.of_pass(x, w_hh, settings, H100, None, False).stages
    assert (stage.products is None and not stage.plan.joins_input) == by_cublas


def test_a_forced_plan_runs_or_raises_and_does_not_outlive_its_block():
    problem = Problem(4, 64, 256, MODES["tf32"].kernel, False)
    with plans.forced_plan("streamed"):
        assert plans.choose(problem, H100).kind == "streamed"
    with pytest.raises(ValueError, match="cannot run"), plans.forced_plan("row"):
        plans.choose(problem, H100)
    assert plans.choose(problem, H100).kind == "stationary"


def test_a_stationary_tile_with_idle_threads_is_refused():
    with pytest.raises(ValueError, match="one element per thread"):
        Plan("stationary", 4, 32, 128, 8)


@pytest.mark.parametrize("name", ["weight_ih", "bias_hh", "initial_c", "stored_h"])
def test_a_misshapen_argument_never_reaches_a_kernel(name):
    pytest.importorskip("triton")
    layer = oracle.draw("lstm", 2, 3, 4, stored=True)
    layer.leaves[name] = layer.leaves[name][1:]
    with pytest.raises(ValueError, match="must be"):
        oracle.by_kernels(layer, "ieee")


def test_an_empty_batch_has_zero_gradients():
    pytest.importorskip("triton")
    found = oracle.by_kernels(oracle.draw("gru", 0, 3, 4), "ieee")
    assert found["y"].shape == (0, 3, 4)
    assert torch.equal(found["d_weight_hh"], torch.zeros(12, 4))
