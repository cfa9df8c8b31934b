import copy

import pytest
import torch

import rnncheck
from rnncheck import InputError, Report
from rnncheck.formats import flags
from rnncheck.metrics import DEFAULT_MAX_EXCESS
from rnncheck.testing import assert_no_drift

QUICK = {"device": "cpu", "modes": "ieee", "backends": "loop"}
TINY = QUICK | {"cells": "gru", "batch": 2, "steps": 16, "hidden": 8, "draws": 1}


def plain(rnn, x, state, resets, mode):
    return rnn(x, state)


def forgetful(rnn, x, state, resets, mode):
    outputs = [rnn(step, state) for step in x.split(1, 1)]
    return torch.cat([y for y, _ in outputs], 1), outputs[-1][1]


def test_compare_takes_objects_prints_nothing_and_leaves_the_caller_as_it_was(capfd, tmp_path):
    torch.manual_seed(0)
    rnn, head, x = torch.nn.LSTM(3, 8).eval(), torch.nn.Linear(8, 4), torch.randn(2, 16, 3)
    weights = copy.deepcopy(rnn.state_dict())
    with flags.pinned(tf32=True):
        before = flags.effective(), torch.get_rng_state().tolist()
        report = rnncheck.compare(
            **QUICK | {"backends": ["loop", plain, {"Mine": forgetful}]},
            weights=rnn,
            inputs=x,
            layout="batch-first",
            head=head,
            timing=False,
            max_policy_kl=1e-9,
            json=tmp_path / "r.json",
        )
        assert (flags.effective(), torch.get_rng_state().tolist()) == before
    assert capfd.readouterr() == ("", "")
    assert not rnn.training
    assert all(torch.equal(weights[name], p) and p.grad is None for name, p in rnn.named_parameters())

    assert report.to_frame()["backend"].tolist() == ["loop", "plain", "Mine"]
    assert {(f.backend, f.metric) for f in report.gate.findings} == {("Mine", "wrong"), ("Mine", "policy_kl")}
    assert Report.load(tmp_path / "r.json") == report


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_rel_eror": 1}, "Did you mean 'max_rel_error'"),
        ({"json": "-"}, "prints nothing"),
        ({"backends": {"cuDNN": plain}}, "is taken"),
        ({"backends": [plain, plain]}, "is taken"),
        ({"backends": {"my kernel": plain}}, "one word"),
        ({"backends": [3]}, "names and callables"),
    ],
)
def test_bad_options_raise_input_errors(options, message):
    with pytest.raises(InputError, match=message):
        rnncheck.compare(**options)


def test_assert_no_drift_passes_only_a_passing_gate():
    report = assert_no_drift(**TINY, max_rel_error=1e-5)
    assert (report.gate.checks, report.rows[0].forward_ms) == (1, None)
    with pytest.raises(AssertionError, match=r"gru loop ieee: rel_error is .*limit of 1\.00e-12"):
        assert_no_drift(**TINY, max_rel_error=1e-12, grad=False)
    with pytest.raises(AssertionError, match=r"(?s)INCONCLUSIVE.*--no-grad"):
        assert_no_drift(**TINY, max_grad_error=1, no_grad=True)
    (threshold,) = assert_no_drift(**TINY).config.gate.thresholds
    assert threshold.limits == {"max_excess": DEFAULT_MAX_EXCESS}
