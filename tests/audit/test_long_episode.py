import pytest
import torch

from benchmarks.mutations.kernel import Kernel
from rnncheck.config.model import SIZES
from tests.support import audit, own_audit


def test_a_bf16_state_drifts_on_slow_units_where_the_usual_workload_is_flat():
    report = audit(
        backends="loop", modes="ieee,bf16", steps=512, reset_prob=0.01, long_episode=True, no_grad=True
    )
    exact, narrow = report.rows
    assert (report.workloads[0].long_steps, narrow.long_curve_steps[-1]) == (2048, 2048)
    assert (narrow.trend, narrow.long_levels_off_at) == ("flat", 512)
    assert narrow.long_growth > 3 and exact.long_rel_error < 1e-5 < 1e-2 < narrow.long_rel_error


def test_on_the_users_weights_it_is_their_audit_at_four_times_the_steps():
    options = {
        "weights": torch.nn.GRU(8, 16),
        "backends": "loop",
        "modes": "bf16",
        "batch": 4,
        "no_grad": True,
    }
    (short,) = own_audit(**options, steps=64, long_episode=True).rows
    (whole,) = own_audit(**options, steps=256, reset_prob=0).rows
    assert (short.long_rel_error, short.long_gain) == pytest.approx(
        (whole.curve_rel_error[-1], whole.curve_gain[-1])
    )
    assert short.long_growth == pytest.approx(whole.curve_rel_error[-1] / whole.curve_rel_error[4])


@pytest.mark.slow
def test_it_moves_no_other_figure_and_only_its_own_limit_judges_it():
    options = {"backends": "loop,triton", "modes": "bf16", "max_rel_error": 1e-2}
    without, with_it = (audit(**options, long_episode=each) for each in (False, True))
    for a, b in zip(without.rows, with_it.rows, strict=True):
        others = {
            n: v for n, v in b.flat().items() if not n.startswith(("long_", "expected.long_", "excess"))
        }
        assert others.items() <= a.flat().items()
    assert without.gate == with_it.gate
    codes = [
        audit(**options, long_episode=each, max_long_error=1e-4).gate.exit_code for each in (True, False)
    ]
    assert codes == [1, 3]


def test_the_users_inputs_have_none():
    report = own_audit(
        weights=torch.nn.GRU(8, 4), inputs=torch.randn(2, 16, 8), backends="loop", long_episode=True
    )
    assert (report.workloads[0].long_steps, report.rows[0].long_rel_error) == (None, None)


def test_a_backend_that_fails_in_it_alone_keeps_its_row():
    def tires(rnn, x, state, resets, mode):
        if rnn.bias_ih_l0.max() > 5:  # Only slow units have such a bias.
            raise RuntimeError("too slow for me")
        return Kernel()(rnn, x, state, resets, mode)

    report = audit(backends=[tires], long_episode=True)
    (row,) = report.rows
    assert (row.status, row.long_rel_error) == ("ok", None)
    assert "too slow for me" in row.reasons["long_rel_error"]
    assert report.gate.exit_code


def test_a_backend_gets_it_and_a_rollout_without_gradients_in_one_call_each(monkeypatch):
    lengths = set()

    def watched(rnn, x, state, resets, mode):
        lengths.add(x.shape[1])
        return rnn(x, state)

    monkeypatch.setitem(SIZES["cpu"], "steps", 64)
    report = audit(backends=[watched], steps=200, reset_prob=0, long_episode=True, no_grad=True)
    assert sorted(lengths)[-2:] == [200, 800]
    assert report.rows[0].rel_error < 1e-6 and report.rows[0].long_rel_error < 1e-5
    assert (report.workloads[0].call_steps, report.workloads[0].long_call_steps) == (None, None)


def test_one_that_would_fill_the_memory_is_cut_and_says_so(monkeypatch):
    monkeypatch.setitem(SIZES["cpu"], "steps", 64)
    monkeypatch.setattr("rnncheck.audit.preparation.host_bytes", lambda: 4_000_000)
    report = audit(backends="loop", steps=64, long_episode=True, no_grad=True)
    (workload,) = report.workloads
    assert (workload.call_steps, workload.long_call_steps) == (None, 128)
    assert "the long episode does not fit" in workload.notes[0] and report.rows[0].long_rel_error < 1e-5


def test_outputs_that_are_not_finite_in_it_alone_fail():
    overflowing = Kernel(sigmoid=lambda x: torch.where(x > 7, torch.nan, x.sigmoid()))
    report = audit(backends={"mine": overflowing}, long_episode=True)
    assert report.rows[0].rel_error < 1e-6 and "long_rel_error" in report.rows[0].not_finite
    assert report.gate.status == "fail"
