"""Every plan and mode against float64 on a real GPU, and the ways in which a kernel could hang or race."""

from dataclasses import replace

import pytest
import torch

import rnncheck
from rnncheck.formats import flags
from rnncheck.formats.modes import FLOAT_MODES, MODES
from rnncheck.kernels import plans
from tests.kernels import oracle

pytestmark = pytest.mark.gpu

KINDS = ("row", "stationary", "streamed")
# Most tests share this size, and so their compiled kernels.
SIZE = (19, 7, 53)


def draw(cell, *size, **options):
    return oracle.draw(cell, *(size or SIZE), device="cuda", **options)


def with_plans(modes):
    pairs = [(kind, mode) for kind in KINDS for mode in modes if (kind, mode) != ("stationary", "ieee")]
    return pairs + [("resident", mode) for mode in modes if MODES[mode].kernel.seen_as[0] != "exact"]


def assert_same_bits(found, expected):
    assert [name for name in found if not torch.equal(found[name], expected[name])] == []


@pytest.mark.parametrize("cell", ["gru", "lstm"])
@pytest.mark.parametrize(("kind", "mode"), with_plans(FLOAT_MODES))
def test_every_plan_and_mode_matches_float64(kind, mode, cell):
    layer = draw(cell)
    with plans.forced_plan(kind):
        found = oracle.by_kernels(layer, mode)
        assert_same_bits(oracle.by_kernels(layer, mode, gradients=False), found)
        if cell == "lstm" and MODES[mode].kernel.seen_as[0] != "exact":
            oracle.assert_operand_rounding(draw(cell, 19, 1, 53, resets=0), mode)
    oracle.assert_within(found, oracle.by_torch(layer), oracle.limit(mode))


@pytest.mark.parametrize("cell", ["gru", "lstm"])
@pytest.mark.parametrize("mode", FLOAT_MODES)
def test_a_single_step_and_the_products_around_it_match_float64(mode, cell):
    layer = draw(cell, 19, 1, 53, inputs=70)
    found = oracle.by_kernels(layer, mode, mode)
    assert_same_bits(oracle.by_kernels(layer, mode, mode, gradients=False), found)
    oracle.assert_within(found, oracle.by_torch(layer), oracle.limit(mode))
    if cell == "lstm" and MODES[mode].kernel.seen_as[0] != "exact":
        oracle.assert_operand_rounding(draw(cell, 19, 1, 53, resets=0), mode)


@pytest.mark.parametrize("mode", ["tf32x3", "fp16x3"])
def test_a_step_of_many_narrow_rows(mode):
    oracle.assert_near_fp32(draw("lstm", 4201, 1, 40), mode)


@pytest.mark.parametrize("cell", ["gru", "lstm"])
def test_a_large_step_from_a_state_that_needs_no_gradient(cell):
    from rnncheck.kernels.layer import run_layer

    def run(cell, x, weights, state, resets, stored):
        # Adding it back with a factor of zero gives the oracle a gradient to ask for.
        y, final = run_layer(cell, x, weights, (state[0].detach(), *state[1:]), resets, stored, **modes)
        return y + 0 * state[0][:, None], final

    layer, modes = draw(cell, 1025, 1, 251), {"mode": "tf32-rn", "projection": "tf32-rn"}
    with oracle.poisoned():
        found = oracle.evaluate(layer, run, torch.float32)
    del found["d_initial_h"]
    oracle.assert_within(found, oracle.by_torch(layer), oracle.limit("tf32-rn"))


@pytest.mark.parametrize("mode", ["ieee", "tf32-rn", "fp16", "bf16"])
def test_small_products_round_as_cublas_does(mode):
    """A forced plan leaves them to cuBLAS. Rounding otherwise would put the two about an error apart."""
    layer = draw("gru", 32, 8, 64, inputs=32)
    with plans.forced_plan("row"):
        by_cublas = oracle.by_kernels(layer, "ieee", mode)
    bound = max(oracle.limit("ieee"), oracle.limit(mode) / 32)
    oracle.assert_within(oracle.by_kernels(layer, "ieee", mode), by_cublas, bound)


@pytest.mark.parametrize("cell", ["gru", "lstm"])
@pytest.mark.parametrize("kind", KINDS)
def test_stored_states_without_biases(kind, cell):
    layer = draw(cell, 9, 5, 75, stored=True, bias=False, resets=0.4)
    with plans.forced_plan(kind):
        oracle.assert_near_fp32(layer, "fp16x3")


@pytest.mark.parametrize("mode", ["ieee", "tf32-rn", "fp16x3"])
@pytest.mark.parametrize(
    ("cell", "batch", "hidden"),
    [
        ("gru", 1, 1),
        ("lstm", 70, 127),
        ("lstm", 300, 75),
        ("gru", 150, 250),
        ("gru", 80, 1100),
        ("lstm", 3, 1030),
        ("gru", 70, 600),
        ("lstm", 259, 501),
        ("gru", 4099, 200),
        ("lstm", 2051, 248),
        ("lstm", 40_001, 19),
    ],
)
def test_the_plan_that_a_shape_gets(cell, batch, hidden, mode):
    layer = draw(cell, batch, 5, hidden)
    if mode == "tf32-rn":
        oracle.assert_within(oracle.by_kernels(layer, mode), oracle.by_torch(layer), oracle.limit(mode))
    else:
        oracle.assert_near_fp32(layer, mode)


@pytest.mark.parametrize("mode", ["tf32-rn", "fp16"])
@pytest.mark.parametrize("cell", ["gru", "lstm"])
@pytest.mark.parametrize(
    "size",
    [
        (13, 3, 637),
        (61, 3, 509),
        (125, 3, 381),
        (125, 3, 637),
        (250, 3, 381),
        (509, 3, 1001),
        (2051, 3, 381),
        (1001, 3, 53),
        (250, 1, 382),
        (1301, 1, 382),
        (29, 3, 637),
        (13, 3, 1001),
        (61, 4, 1001),
        (31, 3, 2040),
        (79, 4, 1150),
        (250, 3, 1001),
        (509, 4, 125),
        (1001, 3, 125),
        (125, 1, 381),
        (250, 1, 381),
        (1001, 1, 381),
        (1301, 1, 381),
        (4001, 1, 501),
        (7, 1, 1001),
        (125, 1, 1001),
        (250, 1, 1502),
        (125, 1, 1502),
        (509, 1, 501),
        (1301, 1, 1001),
        (1001, 3, 637),
    ],
    ids=str,
)
def test_tiles_that_round_ahead_share_sums_or_pin_weights(size, cell, mode):
    layer = draw(cell, *size)
    found = oracle.by_kernels(layer, mode, mode)
    assert_same_bits(oracle.by_kernels(layer, mode, mode, gradients=False), found)
    oracle.assert_within(found, oracle.by_torch(layer), oracle.limit(mode))


@pytest.mark.parametrize("mode", ["ieee", "tf32-rn", "fp16", "bf16"])
@pytest.mark.parametrize(
    ("cell", "size", "inputs"),
    [
        ("gru", (131, 17, 60), 68),
        ("lstm", (131, 17, 53), 17),
        ("lstm", (1001, 21, 60), 36),
        ("gru", (1001, 5, 60), 36),
        ("gru", (601, 3, 125), 100),
        ("lstm", (2051, 2, 125), 100),
    ],
    ids=str,
)
def test_many_rows_of_a_narrow_layer(cell, size, inputs, mode):
    layer = draw(cell, *size, inputs=inputs)
    found = oracle.by_kernels(layer, mode, mode)
    assert_same_bits(oracle.by_kernels(layer, mode, mode), found)
    oracle.assert_within(found, oracle.by_torch(layer), oracle.limit(mode))


@pytest.mark.parametrize(("batch", "inputs"), [(64, 17), (64, 32), (64, 64), (300, 17), (300, 32)])
def test_our_products_err_no_more_than_those_of_cublas(batch, inputs):
    """It ignores TF32 at some of these shapes. Only the input product errs here, since the rest is weak."""
    layer = oracle.scaled(draw("lstm", batch, 17, 64, inputs=inputs), weight_hh=0.01)
    truth = oracle.by_torch(layer)
    ours = oracle.errors(oracle.by_kernels(layer, "tf32-rn", "tf32-rn"), truth)
    with plans.forced_plan("row"):
        by_cublas = oracle.errors(oracle.by_kernels(layer, "tf32-rn", "tf32-rn"), truth)
    assert ours["y"] < 1.1 * by_cublas["y"]
    assert max(ours.values()) < 1.25 * max(by_cublas.values())


@pytest.mark.parametrize("extreme", oracle.EXTREMES)
@pytest.mark.parametrize("kind", [*KINDS, "single"])
def test_fp16x3_scales_into_range(kind, extreme):
    with plans.forced_plan(kind):
        oracle.assert_near_fp32(oracle.EXTREMES[extreme](draw("lstm", 19, 1, 53, resets=0)), "fp16x3")


@pytest.mark.parametrize("mode", ["tf32x3", "fp16x3"])
def test_splits_stay_near_fp32_on_long_sums(mode):
    oracle.assert_near_fp32(draw("lstm", 16, 3, 2048), mode)


@pytest.mark.parametrize("mode", ["ieee", "tf32x3", "fp16x3"])
@pytest.mark.parametrize("cell", ["gru", "lstm"])
def test_long_memory_stays_near_fp32(cell, mode):
    layer = oracle.scaled(draw(cell, 16, 400, 256, resets=0.002), weight_hh=0.3)
    layer.leaves["bias_hh"][256:512] += 3
    oracle.assert_near_fp32(layer, mode)


@pytest.mark.parametrize(("kind", "mode"), with_plans(FLOAT_MODES))
def test_the_audit_sees_one_arithmetic_under_every_plan(kind, mode):
    with plans.forced_plan(kind):
        report = rnncheck.compare(
            backends="triton", modes=mode, cells="lstm", batch=19, hidden=53, steps=16, draws=1, timing=False
        )
    (row,) = report.rows
    assert (row.status, row.reason, row.mismatch) == ("ok", None, None)
    rounding, bits = MODES[mode].kernel.seen_as
    # Two parts of 11 significant bits, and the low part's sign, hold 22 stored bits.
    assert (row.products["hh"].rounding, row.products["hh"].bits) == (
        rounding,
        22 if MODES[mode].kernel.products > 1 else bits,
    )
    assert (row.products["ih"].rounding, row.products["ih"].bits) == MODES[mode].library.seen_as


@pytest.mark.parametrize("projection", ["ieee", "tf32", "fp16", "bf16"])
def test_projection_ignores_the_callers_flags_and_autocast(projection):
    layer = draw("gru", 64, 64, 64, inputs=32)
    found = oracle.by_kernels(layer, "ieee", projection)
    with flags.pinned(tf32=projection != "tf32"), torch.autocast("cuda", torch.bfloat16):
        assert_same_bits(oracle.by_kernels(layer, "ieee", projection), found)
    errors = oracle.errors(found, oracle.by_torch(layer))
    for name in ("y", "d_x", "d_weight_ih", "d_weight_hh"):
        assert oracle.limit(projection) / 64 < errors[name] < oracle.limit(projection), name


def test_fp16_ignores_torchs_leave_to_sum_in_fp16(request):
    layer = draw("gru", 64, 64, 64, inputs=32)
    expected = oracle.by_kernels(layer, "fp16", "fp16")
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False))
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    assert_same_bits(oracle.by_kernels(layer, "fp16", "fp16"), expected)


@pytest.mark.parametrize(("kind", "mode"), with_plans(["tf32-rn", "fp16x3", "bf16"]))
def test_nan_and_infinity_stay_in_their_rows_and_end_at_a_reset(kind, mode):
    clean = draw("lstm", resets=1e-9)
    clean.resets[:, 5] = True
    dirty = replace(clean, leaves={name: leaf.clone() for name, leaf in clean.leaves.items()})
    dirty.leaves["x"][0, 1] = torch.nan
    dirty.leaves["x"][1, 1] = torch.inf
    dirty.leaves["initial_h"].view(torch.int32)[2, 0] = -1
    dirty.leaves["initial_h"].view(torch.int32)[3, 0] = 0x7FFFFFFF
    with plans.forced_plan(kind):
        expected, found = oracle.by_kernels(clean, mode), oracle.by_kernels(dirty, mode)
    assert found["y"][:4, 4].isnan().all()
    assert torch.equal(found["y"][:, 5:], expected["y"][:, 5:])
    assert torch.equal(found["y"][4:], expected["y"][4:])
    assert torch.equal(found["d_x"][4:], expected["d_x"][4:])


def test_a_single_step_keeps_nan_in_its_row_and_a_reset_ends_it():
    clean = draw("lstm", 19, 1, 53, inputs=70, resets=1e-9)
    clean.resets[1] = True
    dirty = replace(clean, leaves={name: leaf.clone() for name, leaf in clean.leaves.items()})
    dirty.leaves["initial_h"][:2] = dirty.leaves["initial_c"][:2] = torch.nan
    expected, found = (oracle.by_kernels(layer, "tf32-rn", "tf32-rn") for layer in (clean, dirty))
    assert found["y"][0].isnan().all()
    assert all(torch.equal(found[name][1:], expected[name][1:]) for name in ("y", "d_x", "d_initial_h"))


# Row, stationary, streamed, resident and single, and among them tiles that need `products.await_products`.
BY_PLAN = pytest.mark.parametrize(
    ("size", "mode"),
    [
        ((64, 24, 64), "fp16x3"),
        ((64, 24, 256), "fp16x3"),
        ((256, 6, 512), "fp16x3"),
        ((256, 6, 512), "tf32-rn"),
        ((2048, 3, 256), "tf32-rn"),
        ((2048, 3, 256), "fp16"),
        ((80, 4, 1152), "tf32-rn"),
        ((80, 4, 1152), "fp16"),
        ((32, 8, 640), "fp16"),
        ((128, 8, 512), "fp16"),
        ((16, 8, 1024), "fp16"),
        ((1024, 1, 512), "fp16"),
        ((128, 1, 1024), "tf32-rn"),
        ((256, 1, 1024), "tf32-rn"),
        ((256, 1, 2048), "fp16"),
        ((512, 8, 128), "tf32-rn"),
        ((512, 8, 128), "fp16"),
        ((64, 1, 256), "fp16x3"),
        ((128, 24, 64), "fp16"),
    ],
    ids=str,
)


@BY_PLAN
def test_a_busy_gpu_changes_nothing(size, mode):
    layer = draw("lstm", *size)
    expected = oracle.by_kernels(layer, mode, mode)
    a = torch.randn(4096, 4096, device="cuda")
    noise, *streams = (torch.cuda.Stream() for _ in range(3))
    torch.cuda.synchronize()
    results = []
    for stream in streams * 4:
        with torch.cuda.stream(noise):
            for _ in range(3):
                a @ a
        with torch.cuda.stream(stream):
            results.append(oracle.by_kernels(layer, mode, mode))
    torch.cuda.synchronize()
    for found in results:
        assert_same_bits(found, expected)


@BY_PLAN
def test_a_thousand_repeats_give_equal_bits(size, mode):
    layer = draw("lstm", *size)
    expected = oracle.by_kernels(layer, mode, mode)
    graph, changed = torch.cuda.CUDAGraph(), torch.zeros((), dtype=torch.bool, device="cuda")
    with torch.cuda.graph(graph):
        for name, value in oracle.by_kernels(layer, mode, mode).items():
            changed |= (value != expected[name]).any()
    for _ in range(1000):
        graph.replay()
    assert not changed


def test_the_pass_that_compiles_has_the_bits_and_the_random_numbers_of_any_other(monkeypatch):
    from rnncheck.kernels import passes

    monkeypatch.setattr(passes, "_REHEARSED", set())
    rnn = rnncheck.nn.LSTM(5, 131, 3, dropout=0.5, precision="tf32-rn", device="cuda")
    x = torch.randn(3, 9, 5, device="cuda", requires_grad=True)

    def run():
        torch.manual_seed(0)
        y = rnn(x)[0]
        return [y, *torch.autograd.grad(y.sum(), [x, *rnn.parameters()]), torch.rand(9, device="cuda")]

    assert all(map(torch.equal, run(), run()))
    assert len(passes._REHEARSED) == 2


def test_the_tags_of_messages_wrap_around():
    """They have 13 bits. After a reset past that many steps, the rest is a short rollout of its own."""
    layer = draw("gru", 3, 8200, 53, resets=1e-9)
    layer.resets[:, -12] = True
    tail = replace(
        layer, leaves=layer.leaves | {"x": layer.leaves["x"][:, -12:]}, resets=layer.resets[:, -12:]
    )
    with plans.forced_plan("stationary"):
        found = oracle.by_kernels(layer, "tf32-rn")
    truth = oracle.by_torch(tail, gradients=False)
    oracle.assert_within({"y": found["y"][:, -12:]}, truth, oracle.limit("tf32-rn"))
    assert found["d_x"].isfinite().all()


def test_a_refused_cooperative_launch_falls_back(monkeypatch):
    real = plans.limits_of(torch.device("cuda"))
    monkeypatch.setattr(plans, "limits_of", lambda device: real._replace(processors=100 * real.processors))
    oracle.assert_near_fp32(draw("lstm", 2048, 3, 256), "fp16x3")


def test_offsets_past_two_to_the_31():
    """One test for all plans, as each run takes half of an H100's memory. Only the last steps are judged."""
    from rnncheck.kernels.layer import run_layer

    if torch.cuda.mem_get_info()[0] < 45 << 30:
        pytest.skip("needs 45 GiB of free GPU memory")
    for batch, hidden, mode in (
        (512, 64, "fp16x3"),
        (64, 256, "fp16x3"),
        (4096, 256, "fp16x3"),
        (1024, 128, "fp16"),
    ):
        tail = draw("gru", batch, 4, hidden, resets=1e-9)
        tail.resets[:, 0] = True
        truth = oracle.by_torch(tail)
        weights = [tail.leaves[name] for name in oracle.WEIGHTS]
        # With gradients, it is the buffers of gates that pass 2^31.
        for elements, gradients in ((1 << 31, False), ((1 << 31) // 3, True)):
            steps = elements // (batch * hidden) + 8
            x = torch.randn(batch, steps, 5, device="cuda")
            resets = torch.zeros(batch, steps, dtype=torch.bool, device="cuda")
            x[:, -4:], resets[:, -4:] = tail.leaves["x"], tail.resets
            x.requires_grad_(gradients)
            state = (tail.leaves["initial_h"],)
            y, (h,) = run_layer(
                "gru",
                x,
                weights,
                state,
                resets,
                None,
                mode=mode,
                projection="ieee",
                batch_invariant=mode == "fp16",
            )
            found = {"y": y[:, -4:].detach().clone(), "final_h": h.detach()}
            if gradients:
                found["d_x"] = torch.autograd.grad((y[:, -4:], h), x, tail.cotangents)[0][:, -4:]
            oracle.assert_within(found, truth, oracle.limit(mode))
            del x, y, h, found
            torch.cuda.empty_cache()
