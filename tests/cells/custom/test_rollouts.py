"""Own cells in the backends, against the user's step run by hand and against the built-in cells."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Independent
from torch.nn import functional
from torch.testing import assert_close

from rnncheck import as_cell
from rnncheck.backends import scan
from rnncheck.backends.emulation import ArithmeticModel, emulation
from rnncheck.backends.forms import step_loop
from rnncheck.backends.protocol import Request, Unsupported
from rnncheck.backends.reference import reference, run_plainly
from rnncheck.backends.runner import Cotangent, Runner
from rnncheck.cells.network import Network, RandomInputs, draw_cotangent
from rnncheck.formats.matmul import Product
from rnncheck.formats.modes import EXECUTIONS, MODES
from rnncheck.loaders.checkpoint import load_network
from tests.cells.custom.steps import STEPS, H, X, plain

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")

CPU = torch.device("cpu")
BATCH, LENGTH = 5, 6


def case(cell):
    network = Network(cell.layers_of(cell.module))
    feed = RandomInputs(cell, network.initial_state(BATCH), LENGTH, 0.3, 0, 0).window(0, LENGTH)
    return network, feed, Cotangent(draw_cotangent((BATCH, LENGTH, network.output_size), 0))


def run(implement, network, feed, cotangent, mode="ieee", execution="eager", device=CPU):
    request = Request(MODES[mode], MODES[mode], device, network, BATCH, True, EXECUTIONS[execution])
    implementation = implement(request)
    return Runner(implementation, request, network, feed).run(
        None if implementation.no_gradients else cotangent
    )


def torch_can_autocast_an_lstm():
    """torch hands it to oneDNN even on a CPU for which oneDNN has no bf16 kernel."""
    try:
        with torch.autocast("cpu", torch.bfloat16):
            nn.LSTM(X, H)(torch.zeros(1, 1, X))
    except RuntimeError:
        return False
    return True


def error(found, truth):
    return float((found - truth).norm() / truth.norm())


def worst_error(result, truth):
    grads = [error(grad, truth.grads[name]) for name, grad in result.grads.items() if truth.grads[name].any()]
    return max([error(result.y, truth.y), *grads])


def numbers(output):
    if isinstance(output, list):
        return output[0].logits
    if isinstance(output, Independent):
        return torch.stack([output.mean, output.stddev], -1)
    if isinstance(output, dict):
        return torch.cat([output["logits"], output["value"][:, None]], 1)
    return torch.view_as_real(output) if output.is_complex() else output


def by_hand(step, example_x, start, feed, row):
    """One row through the user's own step, which starts again from the example's first row at a reset."""
    is_bare = isinstance(start, torch.Tensor)
    start = start[:1] if is_bare else getattr(start, "_make", tuple)(part[:1] for part in start)
    state, outputs = start, []
    for t in range(LENGTH):
        x = {name: values[row : row + 1, t] for name, values in feed.inputs.items()}
        result = step(x if isinstance(example_x, dict) else x["x"], start if feed.resets[row, t] else state)
        has_output = isinstance(result, tuple) and (is_bare or isinstance(result[1], tuple))
        y, state = result if has_output else (result if is_bare else result[0], result)
        outputs.append(numbers(y).flatten())
    return torch.stack(outputs)


@pytest.mark.parametrize("kind", STEPS)
def test_the_reference_is_the_users_step(kind):
    step, x, state = STEPS[kind]()
    network, feed, _ = case(as_cell(step, x, state))
    truth = reference(network, feed, CPU)
    assert truth.y.dtype == torch.float64
    assert_close(truth.y.float(), torch.stack([by_hand(step, x, state, feed, row) for row in range(BATCH)]))


@pytest.mark.parametrize("kind", STEPS)
def test_each_mode_and_execution_has_the_error_of_its_format(kind):
    cell = as_cell(*STEPS[kind]())
    network, feed, cotangent = case(cell)
    truth = reference(network, feed, CPU, cotangent)

    def worst(*row):
        return worst_error(run(step_loop, network, feed, cotangent, *row), truth)

    assert worst("ieee") < 3e-6 and worst("ieee", "func-grad-outside") < 3e-6
    assert (2e-5 < worst("tf32") < 5e-3) == bool(cell.step_products)
    has_lstm = any(isinstance(module, nn.LSTM) for module in cell.module.modules())
    for execution in ("eager", "autocast", "func-grad-inside"):
        if has_lstm and execution != "eager" and not torch_can_autocast_an_lstm():
            with pytest.raises(RuntimeError, match="primitive descriptor"):
                worst("bf16", execution)
            continue
        is_narrow = kind != "complex" and (execution == "eager" or bool(cell.step_products))
        assert (1e-3 < worst("bf16", execution) < 1e-1) == is_narrow


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["closure", "no-weights", "complex", "learned-start", "categorical"])
def test_scan(kind, device):
    network, feed, cotangent = case(as_cell(*STEPS[kind]()))
    result = run(scan.implement, network, feed, cotangent, device=device)
    assert worst_error(result, reference(network, feed, device, cotangent)) < 3e-6
    assert bool(result.grads) == (kind not in ("no-weights", "complex"))


@pytest.mark.parametrize("kind", ["loose-tensors", "no-weights", "learned-start"])
def test_vmap(kind):
    network, feed, cotangent = case(as_cell(*STEPS[kind]()))
    result = run(step_loop, network, feed, cotangent, execution="vmap")
    assert worst_error(result, reference(network, feed, CPU, cotangent)) < 3e-6


@pytest.mark.parametrize(("kind", "parts"), [(nn.GRUCell, 1), (nn.LSTMCell, 2), (nn.RNNCell, 1)])
def test_torchs_cells_equal_the_built_in_ones(kind, parts):
    module = kind(X, H)
    own, feed, cotangent = case(as_cell(*plain(module, parts)))
    built_in = load_network(module)

    def assert_same(compute, tolerance):
        results = [compute(network) for network in (own, built_in)]
        assert_close(*([r.y, *r.state, *r.grads.values()] for r in results), rtol=0, atol=tolerance)

    assert_same(lambda network: reference(network, feed, CPU, cotangent), 1e-13)
    assert_same(lambda network: run(step_loop, network, feed, cotangent, "tf32"), 2e-6)


def test_a_reset_restores_the_example_state_row_by_row():
    start = torch.tensor([[1.0], [2.0]])
    network, feed, _ = case(as_cell(lambda x, h: h + 10, torch.zeros(2, 1), start))
    y = reference(network, feed, CPU).y[..., 0]
    assert feed.resets[:, 1:].any()
    assert torch.equal(
        y[feed.resets], torch.tensor([11.0, 12, 11, 12, 11]).double()[feed.resets.nonzero()[:, 0]]
    )


PRODUCTS = {
    "operator": lambda h, w: h @ w,
    "weight first": lambda h, w: torch.mm(w.T, h.T).T,
    "linear": lambda h, w: functional.linear(input=h, weight=w.T),
    "addmm": lambda h, w: torch.addmm(h, h, w, beta=0),
    "bmm": lambda h, w: h[:, None].bmm(w.expand(len(h), -1, -1))[:, 0],
    "einsum": lambda h, w: torch.einsum("io,...i->...o", w, h),
    "tensordot": lambda h, w: torch.tensordot(h, w, dims=1),
    "convolution": lambda h, w: functional.conv1d(h[..., None], w.T[..., None])[..., 0],
}


@pytest.mark.parametrize("spelling", PRODUCTS)
def test_tf32_rounds_the_operands_however_the_product_is_spelled(spelling):
    def rounded(values):
        """To 11 significant bits."""
        mantissa, exponent = np.frexp(values.double().numpy())
        return torch.from_numpy(np.ldexp(np.round(mantissa * 2**11), exponent - 11))

    weight, product = torch.randn(X, X), PRODUCTS[spelling]
    cell = as_cell(lambda x, h: product(x, weight), torch.zeros(2, X), torch.zeros(2, X))
    network, feed, _ = case(cell)
    assert cell.step_products == ("weight",)
    assert error(run(step_loop, network, feed, None, "tf32").y, rounded(feed.x) @ rounded(weight)) < 2e-7


@pytest.mark.parametrize("kind", ["normed", "no-weights", "scalar-state", "categorical"])
def test_the_model_that_explain_uses_is_near_a_real_bf16_run(kind):
    network, feed, _ = case(as_cell(*STEPS[kind]()))
    products = dict.fromkeys(network.recurrence.step_products, Product.all_in(MODES["bf16"].library))
    model = ArithmeticModel(tuple(products.items()), torch.bfloat16, torch.bfloat16)
    results = run_plainly(emulation(model), network, feed, CPU), run(step_loop, network, feed, None, "bf16")
    emulated, real = (error(result.y, reference(network, feed, CPU).y) for result in results)
    assert emulated == pytest.approx(real, rel=0.25)


def test_a_product_that_is_not_intercepted_is_never_shown_as_emulated():
    def step(x, h):
        return torch.einsum("bi,bj,ij->bj", x, h + 1, torch.ones(X, H).cumsum(0)) + functional.bilinear(
            x, h, torch.ones(H, X, H)
        )

    with pytest.raises(Unsupported, match="not emulated"):
        run(step_loop, *case(as_cell(*plain(step))), "tf32")


CASTS = {
    "float": lambda h: h.float().to(h.dtype),
    "half": lambda h: h.half().type_as(h),
    "to": lambda h: h.to(torch.bfloat16).to(dtype=torch.float32),
    "a new tensor": lambda h: torch.empty(h.shape).copy_(h),
    "a new tensor with a dtype": lambda h: h.new_zeros(h.shape, dtype=torch.float32).add_(h),
}


@pytest.mark.parametrize("cast", CASTS)
def test_the_reference_keeps_a_cast_wide(cast):
    network, feed, _ = case(as_cell(lambda x, h: CASTS[cast](x / 3), torch.zeros(2, X), torch.zeros(2, X)))
    assert torch.equal(reference(network, feed, CPU).y, feed.x.double() / 3)
    assert torch.get_default_dtype() == torch.float32


def test_the_reference_keeps_the_epsilon_of_fp32s_rms_norm():
    norm = nn.RMSNorm(X)
    network, feed, _ = case(as_cell(lambda x, h: norm(1e-4 * x), torch.zeros(2, X), torch.zeros(2, X)))
    assert_close(reference(network, feed, CPU).y.float(), norm(1e-4 * feed.x))


def test_a_state_that_the_step_keeps_in_fp32_stays_so():
    cell = as_cell(lambda x, h: 0.9 * h.float() + x, torch.zeros(2, X), torch.full((2, X), 0.1))
    network, feed, _ = case(cell)
    assert torch.equal(network.place(feed, CPU, torch.bfloat16).state[0], feed.state[0])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("wrap", [torch.jit.script, lambda module: torch.compile(module, backend="eager")])
def test_scripted_and_compiled_modules(wrap):
    module = nn.GRUCell(X, H)
    plain_case, wrapped_case = (case(as_cell(*plain(step))) for step in (module, wrap(module)))
    results = [
        reference(network, plain_case[1], CPU, plain_case[2]) for network, *_ in (plain_case, wrapped_case)
    ]
    assert_close(*([r.y, r.grads] for r in results))
