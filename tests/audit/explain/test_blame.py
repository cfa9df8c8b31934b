import io

import pytest
from rich.console import Console

from rnncheck.audit.explain.blame import explain
from rnncheck.config.load import build_config
from rnncheck.render.terminal_explain import show
from tests.backends import faults
from tests.support import SMALL

# Its state leaks a little at every step, which no rounding of operands accounts for.
leaky = faults.lstm(carry=lambda t: t * (1 - 3e-4))


def explained(**options):
    options = {**SMALL, "cells": "lstm", "hidden": 64, "device": "cpu", **options}
    report, explanations = explain(build_config(None, **options))
    text = io.StringIO()
    show(report, explanations, Console(file=text, width=80))
    return explanations, " ".join(text.getvalue().split())


@pytest.mark.slow
def test_a_tf32_kernel_between_fp32_products_is_blamed(device):
    (found,), text = explained(
        backends="triton",
        modes="tf32",
        projection="ieee",
        steps=4096 if device.type == "cpu" else 256,
        hidden=32,
        no_grad=True,
        device=device.type,
    )
    assert (found.row.products["ih"].rounding, found.blamed) == ("exact", "recurrent product")
    assert found.left["recurrent product"].rel_error < found.total.rel_error / 100
    assert found.explained is (True if device.type == "cuda" else None)
    assert "tf32-rn" in found.remedy[0] and "truncates" in text


def test_a_users_truncating_kernel_is_explained_from_its_probes():
    (found,), text = explained(backends="tests.backends.faults:truncating", modes="tf32")
    assert found.total.rel_error == pytest.approx(found.row.rel_error, rel=0.02)
    assert found.left["backward products"].rel_error == found.total.rel_error
    assert found.left["backward products"].grad_rel_error < found.total.grad_rel_error
    assert "The model explains the measurement" in text and "Cheapest change" in text


def test_it_says_when_the_model_does_not_explain():
    (found,), text = explained(backends="tests.audit.explain.test_blame:leaky", modes="ieee")
    assert found.explained is False
    assert "does not explain the measurement" in text


@pytest.mark.slow
def test_the_accumulator_is_what_a_split_mode_loses(device):
    (found,), _ = explained(
        backends="triton",
        modes="tf32x3",
        hidden=136,
        regime="default",
        input_size=1,
        no_grad=True,
        device=device.type,
    )
    assert found.blamed == "accumulator"
    assert found.window.without_accumulator < found.window.with_accumulator


def test_a_16_bit_loop_loses_most_by_its_storage():
    (found,), _ = explained(backends="loop", modes="bf16", cells="gru")
    assert (found.explained, found.blamed) == (True, "16-bit storage")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"backends": "triton", "regime": "chaotic", "steps": 128, "reset_prob": 0}, "chaotic"),
        ({"backends": "tests.backends.faults:dropped_carry"}, "wrong computation"),
        ({"backends": "cudnn", "executions": "vmap"}, "unsupported"),
    ],
)
def test_nothing_is_blamed_where_rounding_is_not_the_cause(options, words):
    (found,), text = explained(modes="tf32", **options)
    assert found.blamed is None and words in text


def test_autocast_is_explained_and_gets_advice_that_can_be_followed():
    (found,), text = explained(backends="loop", executions="autocast-nocache")
    assert found.total.rel_error == pytest.approx(found.row.rel_error, rel=0.1)
    assert "--projection" not in text
