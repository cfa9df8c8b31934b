"""`batch_invariant=True`: the same bits in any batch, and however a sequence is cut into calls."""

import random
from itertools import pairwise

import pytest
import torch

from rnncheck import InputError, nn
from rnncheck.cells.inputs import from_torch, to_torch
from rnncheck.formats.modes import FLOAT_MODES
from tests.nn.test_modules import INPUTS, assert_alike, cells, devices, gpu, outcome, pair, random_state


def differences(rnn, batches, steps=9, seed=0):
    """The (rows, cuts) for which any bit differs from one call on the largest batch."""
    draw, device, batch = random.Random(seed), rnn.weight_hh_l0.device, max(batches)
    # Features of many sizes, so that the order of a sum matters.
    x = torch.randn(steps, batch, rnn.input_size, device=device)
    x *= torch.logspace(-3, 0.5, rnn.input_size, device=device)
    resets = torch.rand(steps, batch, device=device) < 0.2
    resets[1:3] = False
    shape = (len(rnn.all_weights), batch, rnn.hidden_size)
    state = [torch.randn(shape, device=device) for _ in range(2 if rnn.mode == "LSTM" else 1)]

    def run(rows, cuts):
        outputs, hx = [], to_torch(tuple(part[:, rows] for part in state))
        for start, stop in pairwise([0, *cuts, steps]):
            marks = resets[start:stop, rows]
            y, hx = rnn(x[start:stop, rows], hx, resets=marks if marks.any() else None)
            outputs.append(y)
        by_row = [part.transpose(0, 1).flatten(1) for part in (torch.cat(outputs), *from_torch(hx))]
        return torch.cat(by_row, 1).detach().view(torch.int32)

    expected, found = run(list(range(batch)), []), []
    for size in batches:
        for cuts in [[]] if rnn.bidirectional else [[], [1, 3], list(range(1, steps))]:
            rows = draw.sample(range(batch), size)
            with torch.no_grad():
                if not torch.equal(run(rows, cuts), expected[rows]):
                    found.append((size, cuts))
    return found


@cells
@pytest.mark.parametrize("options", [{}, {"num_layers": 2, "bias": False}, {"bidirectional": True}], ids=str)
def test_on_a_cpu(cell, options):
    rnn = getattr(nn, cell)(19, 37, **options, batch_invariant=True)
    assert differences(rnn, [1, 3, 40]) == []
    rnn.batch_invariant = False
    assert differences(rnn, [1, 3, 40])


@gpu
@pytest.mark.parametrize("mode", FLOAT_MODES)
@pytest.mark.parametrize(("cell", "hidden"), [("GRU", 100), ("LSTM", 100), ("LSTM", 251)])
def test_under_every_plan_that_a_batch_can_get(cell, hidden, mode):
    rnn = getattr(nn, cell)(hidden, hidden, 2, precision=mode, batch_invariant=True, device="cuda")
    assert differences(rnn, [1, 70, 300, 1000, 4100]) == []


@gpu
@pytest.mark.parametrize(
    ("cell", "hidden", "mode"),
    [
        ("GRU", 19, "bf16"),
        ("GRU", 50, "ieee"),
        ("GRU", 200, "fp16x3"),
        ("GRU", 1100, "tf32-rn"),
        ("LSTM", 1100, "fp16"),
        ("GRU", 302, "fp16"),
        ("GRU", 302, "ieee"),
        ("LSTM", 650, "tf32-rn"),
    ],
)
def test_at_the_ends_of_the_sizes(cell, hidden, mode):
    rnn = getattr(nn, cell)(5, hidden, precision=mode, batch_invariant=True, device="cuda")
    assert differences(rnn, [1, 80, 1300]) == []


@gpu
@pytest.mark.parametrize("hidden", [53, 131, 136])
def test_a_stack_in_one_call_has_the_bits_of_its_layers_one_by_one(hidden):
    """A mask makes it run them one by one."""
    rnn = nn.GRU(5, hidden, 2, bidirectional=True, precision="tf32-rn", batch_invariant=True, device="cuda")
    x = torch.randn(4, 300, 5, device="cuda")
    assert torch.equal(rnn(x)[0], rnn(x, mask=torch.ones_like(x[..., 0]))[0])


@gpu
def test_the_ordinary_plans_do_differ():
    assert differences(nn.GRU(5, 19, precision="bf16", device="cuda"), [1, 80, 1300])


@devices
@cells
def test_outputs_and_gradients_are_still_torchs(cell, device):
    ours, theirs = pair(cell, device, num_layers=2)
    ours.batch_invariant = True
    x, state = torch.randn(6, 3, INPUTS), random_state(ours, 3)
    x[0, 0] *= 1e6  # Gates that saturate, where exp overflows.
    x[1, 1] = 0
    assert_alike(outcome(ours, x, state), outcome(theirs, x, state))


def test_an_infinite_input_saturates_the_gates_on_a_cpu_as_in_torch():
    ours, theirs = pair("LSTM", "cpu")
    ours.batch_invariant = True
    x = torch.randn(3, 2, INPUTS)
    x[1, 0, 0] = torch.inf
    torch.testing.assert_close(ours(x)[0], theirs(x.double())[0].float())


def test_weights_that_would_round_the_state_between_calls_are_refused():
    rnn = nn.GRU(3, 4, batch_invariant=True).bfloat16()
    with pytest.raises(InputError, match="float32 weights"):
        rnn(torch.zeros(2, 1, 3).bfloat16())
