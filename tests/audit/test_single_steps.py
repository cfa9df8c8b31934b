"""A user's backend for a cell that is not linear, in the calls of one step with which a policy collects."""

import pytest
import torch

import rnncheck
from tests.backends import faults
from tests.support import audit, own_audit


def in_single_steps(change):
    """A right LSTM, but for what `change` does to each part of the state after a call of one step."""

    def backend(rnn, x, state, resets, mode):
        y, final = faults.right(rnn, x, state, resets, mode)
        return y, tuple(map(change, final)) if x.shape[1] == 1 else final

    return backend


def test_a_right_backend_decodes_as_well_as_it_runs():
    report = audit(backends=[faults.right, "loop"], max_excess=5)
    own, built_in = report.rows
    assert report.gate.status == "pass" and 0 < own.decode_error < 2 * own.rel_error
    assert built_in.decode_error is None


def test_a_state_that_is_rounded_only_in_single_steps_fails_with_its_cause():
    report = audit(backends=[in_single_steps(lambda part: part.bfloat16().float())], max_excess=5)
    (row,) = report.rows
    assert report.gate.status == "fail" and row.rel_error < 1e-6 and not row.wrong
    assert (row.excess_figure, row.excess_cause) == ("decode_error", "decode keeps the state in bf16")


def test_a_small_fault_in_single_steps_fails():
    report = audit(backends=[in_single_steps(lambda part: 0.999 * part)], max_excess=5)
    assert (report.gate.status, report.rows[0].excess_figure) == ("fail", "decode_error")


@pytest.mark.parametrize(("rounds", "status"), [(False, "pass"), (True, "fail")])
def test_a_cell_of_tokens_is_decoded_too(rounds, status):
    class Cell(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.gru = torch.nn.Embedding(9, 4), torch.nn.GRUCell(4, 8)

        def forward(self, token, h):
            h = self.gru(self.embedding(token), h)
            return h, h

    def backend(module, tokens, h, resets, mode):
        outputs = []
        for t in range(tokens.shape[1]):
            y, h = module(tokens[:, t], h * ~resets[:, t, None])
            outputs.append(y)
        return torch.stack(outputs, 1), h.half().float() if rounds and len(outputs) == 1 else h

    torch.manual_seed(0)
    cell = rnncheck.as_cell(Cell(), torch.randint(9, (4,)), torch.zeros(4, 8))
    report = own_audit(cells=cell, backends=[backend], batch=4, steps=32, max_excess=5)
    assert (report.rows[0].status, report.gate.status) == ("ok", status)
