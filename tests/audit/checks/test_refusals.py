"""Backends that refuse some calls, or that treat prefill and decode differently."""

from dataclasses import replace

import pytest
import torch

from benchmarks.mutations.kernel import Kernel, rounded
from benchmarks.mutations.linear_kernel import LinearKernel
from tests.support import audit

LINEAR = {"cells": "mamba2", "input_size": None, "heads": 2, "hidden": 8, "reset_prob": 0, "no_grad": True}
WRONG = Kernel(weights=lambda weights, at: [w.roll(16, 0) for w in weights])
WRONG_LATE = Kernel(carry=lambda state, at: state * (at.step != 139))


def one(backend, **options):
    report = audit(backends={"mine": backend}, **options)
    return report.rows[0], report.gate.exit_code


def only_if(takes, backend):
    def picky(rnn, x, state, resets, mode):
        assert takes(resets.shape[1])
        return backend(rnn, x, state, resets, mode)

    return picky


@pytest.mark.parametrize(
    ("takes", "refused"), [(lambda t: t % 16 == 0, 8), (lambda t: t == 48, 8), (lambda t: t > 1, 1)]
)
def test_a_backend_that_refuses_a_length_never_passes_and_is_told_which(takes, refused):
    row, code = one(only_if(takes, Kernel()), no_grad=True)
    assert (code, row.wrong, row.checks["equations"]) == (3, None, "held")
    assert f"T={refused} " in row.reasons["wrong"]


@pytest.mark.parametrize(("backend", "steps"), [(WRONG, 48), (WRONG_LATE, 208)])
def test_refusing_short_calls_hides_no_fault(backend, steps):
    row, code = one(only_if(lambda t: t % 16 == 0, backend), steps=steps, no_grad=True)
    assert code == 1 and "wrong" in row.wrong


@pytest.mark.slow
@pytest.mark.parametrize("in_decode", [False, True])
def test_a_linear_kernel_must_go_on_from_its_cached_state(in_decode):
    def forgetful(module, x, state, resets, mode):
        return LinearKernel()(module, x, state * ((resets.shape[1] == 1) != in_decode), resets, mode)

    row, code = one(forgetful, **LINEAR, steps=16)
    assert code == 1 and row.checks["split" if in_decode else "initial_state"] == "violated"


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["ieee", "bf16"])
def test_later_gates_that_change_earlier_roundings_are_reported_and_fail_nothing(mode):
    def rescaled(x, at):
        scale = 1.5 + x["g"].mean(1, keepdim=True).tanh()
        return x | {"q": rounded(x["q"] * scale, at.bits) / scale}

    options = LINEAR | {"steps": 16, "modes": mode}
    (plain, _), (row, code) = (
        one(each, **options) for each in (LinearKernel(), LinearKernel(inputs=rescaled))
    )
    assert (plain.prefix_invariant, row.prefix_invariant) == (True, False)
    assert (code, row.checks["causality"]) == (0, "held")


def test_bits_that_differ_between_identical_calls_say_nothing_of_later_inputs():
    noisy = replace(Kernel(), outputs=lambda y, at: y * (1 + 1e-7 * torch.randn_like(y)))
    assert one(noisy, steps=8, no_grad=True)[0].prefix_invariant is None
