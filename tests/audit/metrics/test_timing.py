from contextlib import nullcontext
from itertools import count
from types import SimpleNamespace

import pytest
import torch

from rnncheck.audit import run, timing
from rnncheck.backends import runner as stopwatch
from rnncheck.backends.runner import Result
from tests.backends import faults
from tests.support import SMALL, audit


def test_compile_time_stays_out_of_the_samples(monkeypatch):
    now, seen = [0.0], set()

    def compiles_once(rnn, x, state, resets, mode):
        kind = (x.shape, torch.is_grad_enabled())
        now[0] += 0.05 if kind in seen else 7.05
        seen.add(kind)
        return faults.right(rnn, x, state, resets, mode)

    monkeypatch.setattr(stopwatch, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    (row,) = audit(backends=[compiles_once], no_timing=False, draws=2).rows
    assert (row.forward_ms, row.train_ms, row.compile_s) == pytest.approx((50, 50, 14))
    assert row.forward_steps_per_s == pytest.approx(4 * 48 / 0.05)


@pytest.mark.parametrize(("effort", "calls"), [(timing.QUICK, 1), (timing.THOROUGH, 5)])
def test_a_slow_call_is_repeated_only_for_a_speed_gate_and_one_call_has_no_spread(effort, calls):
    found = timing.topped_up(timing.Timing((2500,)), lambda: Result(None, (), ms=2600), effort)
    assert len(found.samples) == calls
    assert (found.spread is None) == (calls == 1)


def test_a_slow_step_loop_takes_a_second_draw_for_its_spread(monkeypatch):
    clock = count(step=3.0)
    monkeypatch.setattr(stopwatch, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    (row,) = audit(backends="loop", no_timing=False, no_grad=True, draws=2).rows
    assert (row.forward_ms, row.forward_spread) == (3000, 0)


def test_nothing_is_timed_while_other_processes_compile(monkeypatch):
    events = []

    def noted(rnn, x, state, resets, mode):
        events.append(x.shape[1])
        return faults.right(rnn, x, state, resets, mode)

    monkeypatch.setattr(
        run, "compiling", lambda jobs, workers, say: nullcontext(lambda: events.append("waited"))
    )
    audit(backends=[noted], no_timing=False)
    assert events.index("waited") < events.index(SMALL["steps"])
