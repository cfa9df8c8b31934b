"""Faults that linear recurrent kernels have had, and what an audit says of each."""

import pytest
import torch

import rnncheck
from rnncheck.audit.explain.blame import explain
from rnncheck.config.load import build_config
from tests.audit.linear.kernels import (
    decoder,
    factored_decay,
    inverse_by_powers,
    prefiller,
    server,
    through_bf16,
)

SMALL = {"batch": 2, "steps": 96, "heads": 2, "hidden": 8, "draws": 1, "reset_prob": 0.02}
QUICK = {"device": "cpu", "modes": "ieee", "no_timing": True, "no_grad": True, "no_long_episode": True}

decay_in_bf16 = decoder(decay=through_bf16)
state_in_bf16 = decoder(store=through_bf16)


def audit(cell, backends, **options):
    report = rnncheck.compare(cells=cell, backends=backends, **SMALL | QUICK | options)
    return report, *report.rows


def explained(cell, backend, **options):
    return explain(build_config(None, cells=cell, backends=backend, **SMALL | QUICK | options))[1][0]


def said(report, kind):
    """The values of each conclusion of that kind."""
    return [conclusion.values for conclusion in report.verdict if conclusion.kind == kind]


def test_correct_kernels_raise_no_alarm():
    report, row = audit("gated-delta", server(prefiller(), decoder()))
    assert report.gate.status == "pass" and "violated" not in row.checks.values()
    assert not (row.rounded_inputs or row.rounded_in_decode or row.state_format)
    assert max(row.prefill_decode_gap, row.handover_error, row.worst_head_error) < 2e-6
    assert max(row.corner_errors.values()) < 2e-5
    assert not said(report, "not_finite") and not said(report, "rounding")


@pytest.mark.slow
def test_a_bf16_state_drifts_from_prefill_with_age_and_is_blamed():
    long = {"steps": 512, "reset_prob": 0.0}
    report, wide, narrow = audit("mamba2", "loop", state_dtypes="fp32,bf16", **long)
    assert (narrow.trend, narrow.wrong, narrow.worst_head) == ("growing", None, 0)
    assert narrow.prefill_decode_gap == pytest.approx(narrow.age_rel_error[-1], rel=0.01)
    assert wide.prefill_decode_gap < 1e-5 and 1e-2 < narrow.handover_error < narrow.prefill_decode_gap
    assert {"dtype": "fp32", "steps": 512}.items() <= said(report, "recommendation")[0].items()
    held = max(
        end for end, error in zip(narrow.age_steps, narrow.age_rel_error, strict=True) if error <= 1e-2
    )
    assert said(report, "state") == [{"lives": f"{held} steps in bf16"}]
    found = explained("mamba2", "loop", state_dtypes="bf16")
    assert found.explained and found.blamed == "state's storage" and "fp16" in found.remedy[0]


def test_a_state_that_a_kernel_rounds_itself_is_found_and_blamed():
    found = explained("mamba2", f"{__name__}:state_in_bf16")
    assert (found.row.state_format, found.row.wrong) == ("bf16", None)
    assert found.explained and found.blamed == "state's storage"


@pytest.mark.slow
def test_stochastic_rounding_stands_beside_nearest():
    report, nearest, stochastic = audit("mamba2", "loop", state_dtypes="fp16,fp16-sr", error_budget=1e-2)
    assert report.gate.status == "pass" and stochastic.repeat_noise and not nearest.repeat_noise
    # Its variance is a sixth of the squared spacing, and nearest's a twelfth.
    assert stochastic.rel_error / nearest.rel_error == pytest.approx(2**0.5, rel=0.15)
    assert said(report, "state")[0]["stochastic"] == stochastic.rel_error
    assert said(report, "recommendation")[0]["dtype"] == "fp16" and not stochastic.rounded_inputs


@pytest.mark.slow
def test_the_probe_names_a_decay_that_passes_through_bf16():
    found = explained("gla", f"{__name__}:decay_in_bf16")
    assert found.row.rounded_inputs == {"decay": "bf16"}
    assert found.explained and found.blamed == "input rounding" and found.remedy[0] == "keep decay in fp32"


@pytest.mark.slow
@pytest.mark.parametrize("state_dtypes", [None, "bf16-sr"])
def test_the_probe_names_a_beta_that_passes_through_bf16_in_decode_alone(state_dtypes):
    kernels = server(prefiller(), decoder(beta=through_bf16))
    report, row = audit("gated-delta", kernels, state_dtypes=state_dtypes, hidden=16)
    assert (row.rounded_inputs if state_dtypes else row.rounded_in_decode) == {"beta": "bf16"}
    assert any("beta passes through bf16" in each.get("inputs", "") for each in said(report, "rounding"))


@pytest.mark.slow
def test_steep_decays_overflow_a_chunk_and_fail_a_baseline(tmp_path):
    slow = {"regime": "long-memory"}
    audit("mamba2", {"mine": prefiller()}, json=tmp_path / "old.json", **slow)
    report, row = audit(
        "mamba2", {"mine": prefiller(decays=factored_decay)}, baseline=tmp_path / "old.json", **slow
    )
    assert row.rel_error < 1e-6 and row.corner_errors["steep decays"] is None
    assert "steep decays" in said(report, "not_finite")[0]["figures"]
    failed = [finding.metric for finding in report.gate.findings if finding.status == "fail"]
    assert "corner_errors.steep decays" in failed


def test_a_cumulative_sum_of_steep_decays_cancels():
    report, stepped, chunked = audit("gla", "loop,chunk")
    assert chunked.corner_errors["steep decays"] > 20 * stepped.corner_errors["steep decays"]
    assert "steep decays" in [each["corner"] for each in said(report, "corner")]


def test_correlated_keys_blow_up_an_inverse():
    report, row = audit("gated-delta", prefiller(inverse=inverse_by_powers), hidden=32)
    assert row.rel_error < 1e-5 and row.corner_errors["correlated keys"] > 0.1
    assert report.gate.status == "fail" and "correlated keys" in row.wrong


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "checks"),
    [
        ({"see": lambda scores: scores.tril() + 1e-3 * scores.triu(1)}, {"causality"}),
        ({"restarts": lambda t: t % 32 == 0}, {"resets"}),
        ({"restarts": lambda t: t % 32 != 0 or t == 0}, {"resets"}),
        ({"start": torch.zeros_like}, {"initial_state", "split"}),
        ({"start": torch.tanh}, {"initial_state", "split"}),
    ],
    ids=[
        "looks ahead",
        "leaks inside a chunk",
        "leaks at a boundary",
        "drops the state",
        "changes the state",
    ],
)
def test_a_fault_of_logic_violates_its_check(fault, checks):
    _, row = audit("mamba2", prefiller(**fault))
    assert checks & {name for name, status in row.checks.items() if status == "violated"}, row.checks


def delta_rule(fault):
    def backend(module, x, state, resets, mode):
        dtype, outputs = torch.bfloat16 if mode == "bf16" else torch.float32, []
        q, k, v = (x[name].to(dtype).float() for name in "qkv")
        for t in range(q.shape[1]):
            before, decay = state * ~resets[:, t, None, None, None], x["g"][:, t, :, None, None].exp()
            decayed = before if fault == "after the write" else before * decay
            held = torch.einsum("bhkv,bhk->bhv", before if fault == "before its decay" else decayed, k[:, t])
            written = x["beta"][:, t, :, None] * (v[:, t] - held)
            state = decayed + k[:, t, :, :, None] * written[:, :, None]
            state = state * decay if fault == "after the write" else state
            y = torch.einsum("bhkv,bhk->bhv", decayed if fault == "before the write" else state, q[:, t])
            outputs.append((y * q.shape[-1] ** -0.5 if fault == "scale=1" else y).to(dtype))
            state = state * 0 if fault == "step 257" and t == 255 else state
        return torch.stack(outputs, 1), state

    return backend


@pytest.mark.parametrize("mode", ["ieee", "bf16"])
@pytest.mark.parametrize(
    "fault", [None, "after the write", "before its decay", "before the write", "scale=1", "step 257"]
)
@pytest.mark.slow
def test_a_mistake_in_the_delta_rule_is_named(fault, mode):
    _, row = audit("gated-delta", delta_rule(fault), modes=mode, steps=300, reset_prob=0.0, hidden=16)
    assert row.wrong is None if fault is None else fault in row.wrong
