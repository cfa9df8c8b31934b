"""Kernels with a domain of their own, and what the corners and the serving experiments find."""

from dataclasses import replace

import pytest
import torch

import rnncheck
from rnncheck.audit.checks.calls import CheckCall
from rnncheck.audit.checks.mistakes import name_mistake, of_equations
from rnncheck.backends import fla
from rnncheck.backends.forms import step_loop
from rnncheck.cells.protocol import Sizes
from rnncheck.errors import InputError
from tests.audit.linear.kernels import CHUNK, decoder, factored_decay, prefiller, server, through_bf16
from tests.audit.linear.test_cases import QUICK, audit
from tests.linear import CPU, drawn

BRIEF = {"steps": 24, "reset_prob": 0.0}


def with_inputs(change, kernel=decoder()):  # noqa: B008
    return lambda module, x, *rest: kernel(module, x | change(x), *rest)


def shared(x):
    return {name: x[name][:, :, ::2].repeat_interleave(2, 2) for name in "qk"}


@pytest.mark.slow
def test_heads_that_come_repeated_stay_shared_in_every_call_and_gradient():
    inputs = dict(drawn("gated-delta", steps=24, sizes=Sizes(1, 4, 4))[1].inputs)

    def kernel(x):
        assert all(x[name].equal(values) for name, values in shared(x).items())
        return shared(x)

    report = rnncheck.compare(
        inputs=inputs | shared(inputs), backends=with_inputs(kernel), **QUICK | {"no_grad": False}
    )
    assert report.gate.status == "pass" and report.rows[0].grad_rel_error < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("tiles", [False, True])
def test_key_heads_reach_a_kernel_as_they_are(tiles):
    def spread(x):
        assert x["q"].shape[2] == x["k"].shape[2] == 2
        return {n: x[n].repeat(1, 1, 2, 1) if tiles else x[n].repeat_interleave(2, 2) for n in "qk"}

    _, chunked, row = audit("mamba2", ["chunk", with_inputs(spread)], heads=4, key_heads=2, **BRIEF)
    assert chunked.rel_error < 1e-6
    assert "it tiles the heads" in row.wrong if tiles else row.wrong is None


@pytest.mark.slow
@pytest.mark.parametrize("cell", ["kda", "rwkv7", "mamba1"])
def test_no_call_leaves_the_domain(cell, monkeypatch):
    recurrence, seen = type(drawn(cell)[0].recurrence), []
    step = recurrence.step

    def watched(self, params, now, state, *products):
        log_decays = now["dt"][..., None] * params["A"] if cell == "mamba1" else now["g"]
        seen.append(log_decays.detach().min()) if log_decays.dtype == torch.float32 else None
        return step(self, params, now, state, *products)

    monkeypatch.setattr(recurrence, "step", watched)
    report, _ = audit(cell, "loop", min_log_decay=-0.3, heads=None, no_grad=False, **BRIEF)
    assert report.gate.status == "pass" and -0.3 <= min(seen) < -0.29


def test_inputs_outside_the_domain_are_refused():
    with pytest.raises(InputError, match="below --min-log-decay"):
        rnncheck.compare(inputs=dict(drawn("gla")[1].inputs), min_log_decay=-0.3, **QUICK)


@pytest.mark.parametrize("regime", ["long-memory", "slow"])
def test_a_kernel_is_told_where_it_overflows(regime):
    def steeper(x):
        return {"g": x["g"] * (4 if regime == "slow" else 1)}

    _, row = audit(
        "mamba2", with_inputs(steeper, prefiller(decays=factored_decay)), regime=regime, reset_prob=0.0
    )
    assert row.status == ("nonfinite" if regime == "slow" else "ok")
    largest_exponent = 88.7 / (4 if regime == "slow" else 1)
    assert row.overflow_log_decay == pytest.approx(-largest_exponent / CHUNK, rel=0.04)


def test_a_kernel_that_overflows_passes_within_its_domain():
    report, row = audit("mamba2", prefiller(decays=factored_decay), min_log_decay=-2, reset_prob=0.0)
    assert report.gate.status == "pass" and max(row.corner_errors.values()) < 1e-4


@pytest.mark.slow
def test_sums_that_lose_their_order_overflow_in_one_corner(monkeypatch):
    def in_a_tree(values, axis):
        for reach in (1, 2, 4, 8, 16):
            values = values + torch.nn.functional.pad(values, (reach, 0))[..., :-reach]
        return values

    def kernel(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "cumsum", in_a_tree)
            return prefiller()(*arguments)

    report, row = audit("mamba2", kernel, **BRIEF)
    assert row.not_finite == ["corner_errors.huge log decays"] and report.gate.status == "fail"
    assert -1e9 < row.overflow_log_decay < -1e6
    bounded, _ = audit("mamba2", kernel, min_log_decay=row.overflow_log_decay / 10, **BRIEF)
    assert bounded.gate.status == "pass"
    # In a library's row it is told, and fails nothing.
    library = row.model_copy(update={"backend": "fla-chunk"})
    matrix = report.config.matrix.model_copy(update={"backends": ["fla-chunk"]})
    config = report.config.model_copy(update={"matrix": matrix})
    gate = report.model_copy(update={"rows": [library], "config": config}).judged(None).gate
    assert gate.status == "pass" and "fla-chunk overflows" in gate.notes[0]


def test_a_clamped_beta_is_named():
    _, row = audit("gated-delta", decoder(beta=lambda beta: beta.clamp(max=1)), **BRIEF)
    assert row.rel_error < 1e-6 and row.corner_mistakes == {"betas above 1": "it clamps beta to 1"}


@pytest.mark.slow
@pytest.mark.parametrize(("given", "returned"), [(True, True), (True, False), (False, True)])
def test_a_transposed_state_is_named(given, returned):
    def kernel(module, x, state, *rest):
        y, state = decoder()(module, x, state.mT if given else state, *rest)
        return y, state.mT if returned else state

    assert "transposed" in audit("mamba2", kernel, steps=24)[1].wrong


def test_a_limit_holds_decode():
    report, row = audit(
        "mamba2", server(prefiller(), decoder(store=through_bf16)), max_rel_error=1e-5, **BRIEF
    )
    assert max(row.rel_error, row.second_prefill_error) < 1e-6 and row.decode_error > 1e-3
    assert report.gate.status == "fail"


def test_a_prefill_that_drops_its_cached_state_is_measured():
    report, row = audit(
        "mamba2", server(prefiller(start=torch.zeros_like), decoder()), max_rel_error=1e-5, **BRIEF
    )
    assert row.second_prefill_error > 0.1 and report.gate.status == "fail"


def test_a_decode_that_is_not_finite_is_listed():
    _, row = audit("mamba2", server(prefiller(), decoder(store=lambda state: state * torch.nan)), **BRIEF)
    assert "decode_error" in row.not_finite


def test_a_backend_that_raises_in_an_experiment_does_not_pass():
    def bounded(x):
        assert x["g"].min() > -1e6, "out of range"
        return {}

    report, row = audit("mamba2", with_inputs(bounded), **BRIEF)
    assert report.gate.status != "pass" and "out of range" in row.reasons["wrong"]


@pytest.mark.parametrize("cell", ["gru", "gru-reset-first", "kda", "rwkv7", "mamba1"])
def test_each_known_mistake_is_named_as_itself(cell):
    network, feed = drawn(cell, batch=4, steps=8)
    call = CheckCall(network, feed, CPU)
    for words, form in network.recurrence.known_mistakes():
        if "clamps beta" not in words:  # It takes a corner's betas.
            found = form(network.layers[0], feed)[0].flatten(2)
            assert name_mistake(of_equations, call, found, 1e-6) == words


def test_a_gru_without_the_candidates_recurrent_bias_is_named():
    def gru(rnn, x, state, resets, mode):
        kept = torch.arange(len(rnn.bias_hh_l0)) < 2 * rnn.hidden_size
        return torch.func.functional_call(rnn, {"bias_hh_l0": rnn.bias_hh_l0 * kept}, (x, state))

    assert "candidate's recurrent bias" in audit("gru", gru, heads=None, hidden=16, **BRIEF)[1].wrong


def test_a_function_gets_mambas_rates_with_its_inputs_and_in_fp32():
    def kernel(module, x, h, resets, mode):
        outputs = []
        for t in range(resets.shape[1]):
            dt, h = x["dt"][:, t, :, None], h * ~resets[:, t, None, None]
            h = (dt * x["A"]).exp() * h + dt * x["x"][:, t, :, None] * x["B"][:, t, None]
            outputs.append(h @ x["C"][:, t, :, None])
        return torch.cat(outputs, -1).mT, h

    report, row = audit("mamba1", kernel, heads=None, steps=24, no_grad=False)
    assert report.gate.status == "pass" and row.grad_rel_error < 1e-5
    assert drawn("mamba1")[0].placed(CPU, torch.bfloat16).weights()[0].dtype == torch.float32


def test_a_decode_row_is_not_charged_with_the_errors_of_its_prefill(monkeypatch):
    """As on a GPU, where fla's chunks take TF32 products and its recurrent kernel takes none."""
    coarse = fla.chunk

    def chunk(request):
        return replace(coarse(request), emulated=False)

    monkeypatch.setattr(fla, "chunk", chunk)
    monkeypatch.setattr(fla, "recurrent", step_loop)
    report, prefill, decode = audit("mamba2", "fla-chunk,fla-recurrent", steps=96, reset_prob=0.0)
    assert decode.second_prefill_error == prefill.second_prefill_error > 1e-3
    assert report.gate.status == "pass" and decode.excess < 2 and prefill.excess > 100
