"""Our cells against torch's, and against our own layers."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close

from rnncheck import InputError, nn
from rnncheck.cells.inputs import from_torch, to_torch
from rnncheck.loaders.checkpoint import load_network
from tests.nn.test_modules import cells, devices, gpu


def torchs_cell(cell, **options):
    return getattr(torch.nn, f"{cell}Cell")(3, 21, **options)


def stepped(module, xs, state=None):
    outputs = []
    for x in xs:
        state = module(x, state)
        outputs.append(from_torch(state)[0])
    return torch.stack(outputs), from_torch(state)


@devices
@cells
@pytest.mark.parametrize(("batch", "bias"), [((4,), True), ((4,), False), ((), True)])
def test_outputs_and_gradients_are_those_of_torchs_cell_in_float64(cell, device, batch, bias):
    theirs = torchs_cell(cell, bias=bias)
    ours = nn.swap(copy.deepcopy(theirs), precision="ieee").to(device)
    xs, start = torch.randn(5, *batch, 3), torch.randn(2 if cell == "LSTM" else 1, *batch, 21)

    def outcome(module, **place):
        given = [tensor.to(**place).requires_grad_() for tensor in (xs.clone(), start.clone())]
        y, final = stepped(module, given[0], to_torch(tuple(given[1])))
        grads = torch.autograd.grad(y.sin().sum() + final[-1].sum(), [*given, *module.parameters()])
        return [tensor.cpu().double() for tensor in (y, *final, *grads)]

    expected = outcome(theirs.double(), dtype=torch.float64)
    assert_close(outcome(ours, device=device), expected, rtol=2e-5, atol=2e-5)


@cells
def test_a_cpu_gives_torchs_own_bits_under_autocast_too(cell):
    theirs, xs = torchs_cell(cell), torch.randn(5, 4, 3)
    with torch.autocast("cpu", torch.bfloat16):
        found = stepped(nn.swap(copy.deepcopy(theirs)), xs)
    assert_close(found, stepped(theirs, xs), rtol=0, atol=0)


@devices
@cells
@pytest.mark.parametrize("precision", ["ieee", "tf32-rn"])
def test_a_cell_that_is_tied_to_a_layer_collects_the_bits_that_the_layer_trains_on(cell, device, precision):
    policy = torch.nn.ModuleDict({"layer": getattr(torch.nn, cell)(3, 21), "cell": torchs_cell(cell)})
    for name, _ in list(policy.cell.named_parameters()):
        setattr(policy.cell, name, getattr(policy.layer, f"{name}_l0"))
    nn.swap(policy.to(device), precision=precision, batch_invariant=True)
    xs, optimizer = torch.randn(9, 4, 3, device=device), torch.optim.SGD(policy.parameters(), 0.1)
    for _ in range(2):
        with torch.no_grad():
            collected = stepped(policy.cell, xs)[0]
        trained = policy.layer(xs)[0]
        assert torch.equal(collected, trained)
        trained.sum().backward()
        optimizer.step()
    assert policy.cell.weight_hh is policy.layer.weight_hh_l0


@gpu
@cells
def test_a_cell_computes_in_its_own_precision(cell):
    theirs, xs = torchs_cell(cell).cuda(), torch.randn(5, 4, 3, device="cuda")
    ieee, bf16 = (stepped(nn.swap(copy.deepcopy(theirs), precision=mode), xs)[0] for mode in ("ieee", "bf16"))
    assert 1e-4 < (bf16 - ieee).norm() / ieee.norm() < 2e-2


@devices
@cells
@pytest.mark.filterwarnings("ignore")
def test_a_cell_is_scripted_compiled_pickled_and_read(cell, device):
    ours = getattr(nn, f"{cell}Cell")(3, 21, device=device, precision="ieee")
    xs = torch.randn(3, 4, 3, device=device)
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    for other in (torch.jit.script(ours), compiled, pickle.loads(pickle.dumps(ours))):
        assert_close(stepped(other, xs), stepped(ours, xs))
    network = load_network(ours)
    assert (network.recurrence.name, network.mode) == (cell.lower(), "ieee")


@pytest.mark.parametrize(
    ("x", "hx", "message"),
    [
        ((2, 4, 3), None, "1 or 2 axes"),
        ((4, 5), None, "must have 3 features"),
        ((4, 3), (2, 21), r"shape \(4, 21\), but holds \(2, 21\)"),
    ],
)
def test_bad_calls(x, hx, message):
    with pytest.raises(InputError, match=message):
        nn.GRUCell(3, 21)(torch.ones(x), hx and torch.ones(hx))
