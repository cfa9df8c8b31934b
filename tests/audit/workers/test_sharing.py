"""Who may work when, and on what."""

import random

import pytest
import torch

from rnncheck.audit.case import Objects
from rnncheck.audit.plan import lay_out_again, plan_audit
from rnncheck.audit.workers import shares
from rnncheck.audit.workers.turns import Turn, Turns
from rnncheck.config.load import build_config
from rnncheck.errors import InputError
from tests.support import CPU, SMALL


@pytest.mark.parametrize("seed", range(20))
def test_whoever_is_alone_has_no_company_and_everyone_gets_a_turn(seed):
    rng, turns = random.Random(seed), Turns()
    wishes = {worker: rng.choices(list(Turn), k=12) for worker in range(5)}
    held, waiting = {}, set()
    while wishes:
        worker = rng.choice([worker for worker in wishes if worker not in waiting])  # Empty in a deadlock.
        held.pop(worker, None)
        if wishes[worker] and rng.random() > 0.02:
            turns.ask(worker, wishes[worker].pop())
            waiting.add(worker)
        else:
            turns.end(worker)
            del wishes[worker]
        granted = turns.grant()
        assert set(granted) <= waiting
        waiting -= set(granted)
        held |= granted
        assert len(held) == 1 or Turn.ALONE not in held.values()


def test_no_long_work_begins_while_a_worker_is_about_to_be_timed():
    turns = Turns()
    turns.ask("warming up", Turn.BRIEF)
    assert set(turns.grant()) == {"warming up"}
    turns.ask("checking", Turn.SHARED)
    turns.ask("warming up too", Turn.BRIEF)
    assert set(turns.grant()) == {"warming up too"}
    turns.end("warming up too")
    turns.ask("warming up", Turn.ALONE)
    assert turns.grant() == {"warming up": Turn.ALONE}
    turns.end("warming up")
    assert set(turns.grant()) == {"checking"}


def laid_out(**options):
    config = build_config(None, **{**SMALL, "modes": "ieee,tf32", **options})
    return config, plan_audit(config, Objects(), CPU)


@pytest.mark.parametrize(("most", "count"), [(8, 6), (5, 4), (3, 2)])
def test_every_part_of_every_row_is_in_one_share(most, count):
    _, layout = laid_out()
    found, workers = shares.divide(layout, CPU, most)
    assert len(found) == workers == count
    rows = [(case, place) for case, (_, entries) in enumerate(layout.cases) for place in range(len(entries))]
    for part in ("rollouts", "long episodes"):
        with_part = [share for share in found if share.part in (part, "all")]
        assert sorted((share.case, place) for share in with_part for place in share.rows) == rows


def test_there_are_no_more_workers_than_memory_holds(monkeypatch):
    _, layout = laid_out(cells="gru,lstm,rnn")
    monkeypatch.setattr(shares, "_needs", lambda *_: (100, 0))
    for host_bytes, workers in [(1800, 9), (1200, 6), (1000, 3), (400, 2), (399, 0)]:
        monkeypatch.setattr(shares, "host_bytes", lambda host_bytes=host_bytes: host_bytes)
        assert shares.divide(layout, CPU, 9)[1] == workers


def test_a_worker_refuses_weights_that_have_changed_since_the_audit_began(tmp_path):
    path = tmp_path / "rnn.pt"
    torch.save(torch.nn.GRU(8, 16).state_dict(), path)
    config, layout = laid_out(weights=str(path), hidden=None, input_size=None)
    ((case, entries),) = layout.cases
    _, again = lay_out_again(config, 0, case.record, case.census, layout.config.matrix, CPU)
    assert [entry.asked for entry in again] == [entry.asked for entry in entries]
    torch.save(torch.nn.GRU(8, 16).state_dict(), path)
    with pytest.raises(InputError, match="changed"):
        lay_out_again(config, 0, case.record, case.census, layout.config.matrix, CPU)
