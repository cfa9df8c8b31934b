import pytest

from tests.support import assert_matches, case, oracle, run


@pytest.mark.slow
@pytest.mark.parametrize("cell", ["gru", "lstm"])
def test_compiled_scan_trains_with_resets(cell, device):
    inputs = case(cell)
    assert inputs[1].resets.any()
    assert_matches(run("scan", *inputs, device, execution="compile"), oracle(*inputs), 1e-5)
