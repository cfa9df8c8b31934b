import pytest

from rnncheck.audit.cases import census
from rnncheck.audit.cases.case import Objects
from rnncheck.audit.cases.matrix import lay_out
from rnncheck.config.load import build_config
from rnncheck.recurrences.synthetic import BLOCK
from tests.support import CPU


@pytest.mark.parametrize("cell", ["gru", "mamba2"])
def test_drawing_blocks_together_changes_no_hash_and_no_episode(cell, monkeypatch):
    config = build_config(None, cells=cell, batch=2, steps=2 * 8 * BLOCK + 300, hidden=16, draws=2)
    ((together, _),) = lay_out(config, Objects(), CPU).cases
    monkeypatch.setattr(census, "_DRAWN_TOGETHER", BLOCK)
    ((singly, _),) = lay_out(config, Objects(), CPU).cases
    assert together.record == singly.record
    assert together.record.resets > 0
