"""Own cells through `rnncheck.compare`."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import rnncheck
from rnncheck.errors import InputError
from tests.cells.custom.steps import STEPS, Memory, Normed, plain

DRAWN = {"batch": 4, "steps": 24, "reset_prob": 0.1}


def audit(cell, **options):
    sizes = {} if "inputs" in options else DRAWN
    quick = {"modes": "ieee", "timing": False, "long_episode": False, "device": "cpu"}
    return rnncheck.compare(cells=cell, **sizes | quick | options)


def cell_of(kind):
    return rnncheck.as_cell(*STEPS[kind]())


def stepping(start=0.0, after=lambda h: h):
    """A user's backend for a cell of one input and one state part."""

    def backend(module, x, h, resets, mode):
        outputs = []
        for t in range(x.shape[1]):
            h = after(module(x[:, t], torch.where(resets[:, t, None], start, h)))
            outputs.append(h)
        return torch.stack(outputs, 1), h

    return backend


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["closure", "no-weights", "complex", "learned-start", "scalar-state", "categorical"]
)
def test_no_kind_of_cell_is_accused(kind):
    report = audit(cell_of(kind), modes="ieee,tf32,bf16")
    assert report.gate.status == "pass" and str(report)
    for row in report.rows:
        assert row.status == "ok" and set(row.checks.values()) <= {"held", "not checked"}
    assert report.rows[0].rel_error < 1e-6 and report.rows[0].grad_rel_error < 3e-6


def test_a_wrapped_lstm_cell_has_the_built_in_cells_figures():
    module, x = nn.LSTMCell(3, 16), torch.randn(4, 24, 3)
    cell = rnncheck.as_cell(module, x[:, 0], (torch.zeros(4, 16),) * 2)
    options = {"inputs": x, "modes": "tf32", "backends": "loop"}
    own, built_in = audit(cell, **options).rows[0], audit(None, weights=module, **options).rows[0]
    assert (own.rel_error, own.grad_rel_error) == pytest.approx(
        (built_in.rel_error, built_in.grad_rel_error), 0.02
    )
    assert [(p.rounding, p.bits) for p in own.products.values()] == [("nearest", 10)] * 2


def test_the_callers_module_is_left_as_it_was():
    module = Normed()
    before, generator = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    cell = rnncheck.as_cell(module, torch.zeros(1, 3), torch.zeros(1, 4))
    first, again = (audit(cell, modes="bf16").rows[0].rel_error for _ in range(2))
    assert first == again and torch.equal(torch.get_rng_state(), generator)
    assert module.training and all(parameter.grad is None for parameter in module.parameters())
    assert_close(module.state_dict(), before, rtol=0, atol=0)


def test_a_backend_gets_a_copy_of_the_module():
    module, seen = Normed(), []

    def backend(given, *arguments):
        seen.append(given)
        return stepping()(given, *arguments)

    report = audit(rnncheck.as_cell(*plain(module)), backends=backend, max_rel_error=1e-6)
    assert report.gate.status == "pass"
    assert all(type(given) is Normed and given is not module for given in seen)


def test_a_backend_gets_the_inputs_and_the_state_as_the_example_has_them():
    def backend(step, x, state, resets, mode):
        outputs = []
        for t, reset in enumerate(resets.unbind(1)):
            state = Memory(state.matrix * ~reset[:, None, None], state.count * ~reset)
            y, state = step({name: values[:, t] for name, values in x.items()}, state)
            outputs.append(y)
        return torch.stack(outputs, 1), state

    assert audit(cell_of("no-weights"), backends=backend, max_rel_error=1e-6).gate.status == "pass"


def test_a_backend_must_reset_to_the_initial_state():
    module, x, state = STEPS["learned-start"]()
    backends = {"right": stepping(state[0]), "zeros": stepping()}
    right, zeros = audit(rnncheck.as_cell(module, x, state), backends=backends).rows
    assert zeros.wrong and not right.wrong


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["the same", "new"])
def test_a_baseline_catches_a_loss_of_precision(tmp_path, weights):
    cell, baseline = cell_of("closure"), tmp_path / "baseline.json"
    audit(cell, backends={"mine": stepping()}).save(baseline)
    later = cell if weights == "the same" else cell_of("closure")
    statuses = [
        audit(later, backends={"mine": backend}, baseline=baseline).gate.status
        for backend in (stepping(), stepping(after=lambda h: h.half().float()))
    ]
    assert statuses == ["pass", "fail"]


def test_a_state_of_dicts_and_tuples_gives_the_figures_of_its_flat_form():
    lstm, x, zeros = nn.LSTMCell(3, 4), torch.randn(2, 3), torch.zeros(2, 4)

    def flat(x, state):
        h, c = lstm(x, state[1:])
        return h + state[0], (0.5 * state[0] + h, h, c)

    def nested(x, state):
        y, (trace, h, c) = flat(x, (state["trace"], *state["core"]))
        return y, {"core": (h, c), "trace": trace}

    def backend(module, x, state, resets, mode):
        outputs = []
        for now in x.unbind(1):
            y, state = module(now, state)
            outputs.append(y)
        return torch.stack(outputs, 1), state

    options = {"backends": ["loop", backend], "reset_prob": 0, "steps": 8}
    rows = audit(rnncheck.as_cell(nested, x, {"trace": zeros, "core": (zeros, zeros)}), **options).rows
    expected = audit(rnncheck.as_cell(flat, x, (zeros,) * 3), **options | {"backends": "loop"}).rows[0]
    assert [row.status for row in rows] == ["ok"] * 2
    for row in rows:
        assert row.rel_error == expected.rel_error
        assert row.final_errors == dict(
            zip(("trace", "core0", "core1"), expected.final_errors.values(), strict=True)
        )


def test_a_step_that_returns_other_keys_is_refused():
    state = {"h": torch.zeros(1, 3)}
    with pytest.raises(InputError, match=r"the keys \['h'\].*returned \[\{'hidden'"):
        rnncheck.as_cell(lambda x, state: {"hidden": x + state["h"]}, torch.ones(1, 3), state)


@pytest.mark.parametrize("training", [True, False])
def test_eval_is_advised_only_in_training_mode(training):
    layer = nn.Linear(3, 3).train(training)
    with pytest.raises(InputError, match="noise as an input") as refusal:
        rnncheck.as_cell(lambda x, h: layer(h) + torch.randn_like(x), torch.ones(1, 3), torch.ones(1, 3))
    assert (".eval()" in str(refusal.value)) == training


def test_a_shrink_under_a_norm_is_null_with_a_reason():
    class LayerNormGRU(nn.Module):
        def __init__(self):
            super().__init__()
            self.normed, self.bare = nn.Linear(16, 16, bias=False), nn.Linear(3, 16)

        def forward(self, x, h):
            return torch.tanh(0.5 * nn.functional.layer_norm(self.normed(h), [16]) + self.bare(x))

    cell = rnncheck.as_cell(LayerNormGRU(), torch.zeros(1, 3), torch.randn(1, 16))
    normed, bare = audit(cell, modes="tf32").rows[0].products.values()
    assert (normed.rounding, normed.bits, normed.shrink) == ("nearest", 10, None) and "norm" in normed.reason
    assert abs(bare.shrink) < 5e-4


def test_a_shrink_that_would_be_mostly_noise_is_null():
    strong, faint = nn.Linear(3, 16), nn.Linear(16, 16)
    cell = rnncheck.as_cell(
        lambda x, h: torch.tanh(strong(x) + 1e-3 * faint(h)), torch.zeros(1, 3), torch.randn(1, 16)
    )
    products = audit(cell, modes="bf16").rows[0].products
    assert products["faint.weight"].shrink is None and "hardly moves" in products["faint.weight"].reason
    assert abs(products["strong.weight"].shrink) < 2**-8


def test_weights_that_were_drawn_on_a_grid_are_seen_to_be_exact():
    assert [product.rounding for product in audit(cell_of("gru")).rows[0].products.values()] == ["exact"] * 2


def test_chaos_in_a_cell_with_no_weights():
    cell = rnncheck.as_cell(lambda x, h: torch.sin(6 * h + x), torch.zeros(1, 4), torch.zeros(1, 4))
    report = audit(cell, steps=100, reset_prob=0)
    assert (
        report.workloads[0].horizon < 30 and report.rows[0].dynamics == "chaotic" and not report.rows[0].wrong
    )


def test_inputs_from_a_file(tmp_path):
    arrays = {"token": torch.randint(5, (3, 10)), "image": torch.rand(3, 10, 1, 3, 3), "lengths": [10, 4, 7]}
    np.savez(tmp_path / "x.npz", **arrays)
    report = audit(cell_of("categorical"), inputs=tmp_path / "x.npz", max_rel_error=1e-6)
    assert (report.workloads[0].steps, report.gate.status) == (10, "pass")
    with pytest.raises(InputError, match="index out of range"):
        audit(cell_of("categorical"), inputs=arrays | {"token": arrays["token"] + 1})


def test_a_module_in_16_bits_is_audited_so():
    cell = rnncheck.as_cell(*plain(nn.GRUCell(3, 4).bfloat16()))
    assert [row.mode for row in audit(cell, modes=None).rows] == ["bf16"]


@pytest.mark.parametrize("seed", range(4))
def test_a_product_that_only_picks_an_expert_is_not_read_as_rounded(seed):
    torch.manual_seed(seed)
    router, experts = nn.Linear(8, 4), nn.Linear(24, 64)

    def step(x, h):
        each = experts(torch.cat([x, h], -1)).unflatten(-1, (4, 16))
        return each[torch.arange(len(x)), router(x).argmax(-1)].tanh()

    cell = rnncheck.as_cell(step, torch.randn(4, 8), torch.zeros(4, 16))
    (row,) = audit(cell, batch=8, steps=4).rows
    assert [product.rounding for product in row.products.values()] == ["exact", "unknown"]
    assert row.mismatch is None


@pytest.mark.parametrize("decay", [0.95, 0.9, 0.7, 0.999, 0.5])
def test_a_weight_of_one_value_is_read_at_its_products_true_width(decay):
    transition = decay * torch.eye(8)
    cell = rnncheck.as_cell(lambda x, h: h @ transition + x, torch.randn(4, 8), torch.zeros(4, 8))
    (product,) = audit(cell, modes="tf32", steps=4).rows[0].products.values()
    assert (product.rounding, product.bits) == ("nearest", 10)


def test_a_steps_own_autocast_outranks_emulated_tf32():
    layer = nn.Linear(24, 16)

    def step(x, h):
        with torch.autocast(x.device.type, torch.bfloat16):
            return layer(torch.cat([x, h], -1)).float().tanh()

    ieee, tf32 = audit(rnncheck.as_cell(step, torch.randn(4, 8), torch.zeros(4, 16)), modes="ieee,tf32").rows
    assert tf32.status == "ok" and tf32.rel_error == ieee.rel_error > 1e-3


def test_a_step_with_no_bf16_form_is_pointed_to_autocast():
    layer = nn.Linear(8, 8)
    cell = rnncheck.as_cell(lambda x, h: layer(x + h.float()).tanh(), torch.randn(4, 8), torch.zeros(4, 8))
    report = audit(cell, modes="bf16", executions="eager,autocast")
    assert [row.status for row in report.rows] == ["error", "ok"]
    assert "--executions autocast" in " ".join(str(report).split())


def test_a_sparse_weight_is_refused_by_name():
    reservoir = torch.eye(8).to_sparse()
    with pytest.raises(InputError, match="reservoir is sparse"):
        rnncheck.as_cell(lambda x, h: x + (reservoir @ h.T).T, torch.randn(4, 8), torch.zeros(4, 8))
