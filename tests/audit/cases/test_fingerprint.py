import pytest

from rnncheck.audit.case import Objects
from rnncheck.audit.plan import plan_audit
from rnncheck.cells.network import BLOCK
from rnncheck.config.load import build_config
from tests.support import CPU


@pytest.mark.parametrize("cell", ["gru", "mamba2"])
def test_drawing_blocks_together_changes_no_hash_and_no_episode(cell, monkeypatch):
    config = build_config(None, cells=cell, batch=2, steps=2 * 8 * BLOCK + 300, hidden=16, draws=2)
    ((together, _),) = plan_audit(config, Objects(), CPU).cases
    monkeypatch.setattr("rnncheck.audit.case._DRAWN_TOGETHER", BLOCK)
    ((singly, _),) = plan_audit(config, Objects(), CPU).cases
    assert together.record == singly.record
    assert together.record.resets > 0
