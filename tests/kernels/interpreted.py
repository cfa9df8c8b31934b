"""The kernels in Triton's interpreter. test_without_gpu.py runs this file in a process of its own."""

import copy
from dataclasses import replace

import pytest
import torch
import triton.language as tl

from rnncheck import InputError, nn
from rnncheck.cells.inputs import from_torch
from rnncheck.kernels import padding, plans, schedules
from tests.kernels import interpreter, oracle
from tests.nn.test_modules import assert_alike, outcome

interpreter.install()
# The interpreter's time goes by the number of programs, and padding would start thousands.
padding.LINES = tl.constexpr(128)


@pytest.fixture(autouse=True)
def four_processors(monkeypatch):
    """Few enough that small layers need several launches, and several tiles per program."""
    monkeypatch.setattr(plans, "limits_of", lambda device: plans.Limits(4, 1 << 17))


@pytest.mark.parametrize(
    ("plan", "cell", "mode", "size", "options"),
    [
        ("row", "lstm", "ieee", (2, 4, 21), {"stored": True}),
        ("row", "gru", "tf32x3", (1, 4, 5), {"stored": True}),
        ("row", "gru", "fp16", (2, 1, 1), {"bias": False, "resets": 0}),
        ("resident", "lstm", "tf32-rn", (9, 3, 21), {"stored": True}),
        ("resident", "gru", "fp16", (3, 3, 37), {"resets": 0}),
        ("single", "lstm", "fp16x3", (17, 1, 21), {"resets": 0.5}),
        ("single", "gru", "ieee", (3, 1, 37), {"bias": False, "resets": 0}),
        (None, "gru", "ieee", (3, 6, 21), {"inputs": 35}),
        (None, "lstm", "ieee", (2, 1, 5), {}),
        ("stationary", "lstm", "fp16x3", (17, 3, 21), {"stored": True}),
        ("stationary", "gru", "tf32x3", (3, 3, 21), {}),
        (plans.Plan("streamed", 8, 16, 16, 4), "gru", "fp16x3", (9, 3, 37), {"stored": True}),
        (plans.Plan("streamed", 8, 16, 64, 4), "lstm", "tf32x3", (3, 3, 21), {"stored": True}),
        (plans.Plan("streamed", 8, 64, 256, 4), "gru", "ieee", (2, 2, 131), {}),
        (plans.Plan("streamed", 8, 16, 16, 4, rounds_ahead=True), "lstm", "bf16", (9, 3, 37), {}),
        (plans.Plan("streamed", 8, 8, 16, 4, rounds_ahead=True, splits=4), "gru", "tf32-rn", (9, 3, 21), {}),
        (plans.Plan("streamed", 8, 16, 32, 4, rounds_ahead=True, splits=2), "lstm", "fp16", (3, 3, 37), {}),
        (plans.Plan("single", 64, 16, 16, 4, rounds_ahead=True), "gru", "fp16", (70, 1, 21), {}),
        (
            plans.Plan("single", 64, 16, 16, 4, rounds_ahead=True, joins_input=True, pieces=2),
            "gru",
            "fp16",
            (9, 1, 21),
            {},
        ),
        (
            plans.Plan("single", 64, 16, 16, 4, rounds_ahead=True, joins_input=True, pieces=2),
            "lstm",
            "tf32",
            (9, 1, 21),
            {},
        ),
        (
            plans.Plan("single", 16, 32, 16, 4, rounds_ahead=True, joins_input=True, pieces=4),
            "lstm",
            "tf32",
            (9, 1, 21),
            {},
        ),
        (
            plans.Plan("single", 16, 16, 16, 4, rounds_ahead=True, weights_left=True),
            "gru",
            "bf16",
            (9, 1, 21),
            {},
        ),
        (
            plans.Plan("streamed", 8, 16, 16, 4, rounds_ahead=True, splits=2, held=2, weights_left=True),
            "gru",
            "fp16",
            (3, 3, 37),
            {},
        ),
        ("stationary", "lstm", "fp16", (3, 3, 21), {}),
        (plans.Plan("resident", 4, 32, 32, 2, joins_input=True), "gru", "fp16", (5, 3, 21), {}),
        (
            plans.Plan("resident", 4, 32, 32, 2, rounds_ahead=True, joins_input=True),
            "lstm",
            "fp16",
            (3, 2, 21),
            {},
        ),
        (
            plans.Plan("resident", 4, 32, 32, 2, joins_input=True),
            "lstm",
            "tf32",
            (3, 3, 21),
            {"stored": True},
        ),
    ],
    ids=str,
)
def test_outputs_and_gradients_match_float64(plan, cell, mode, size, options):
    layer = oracle.draw(cell, *size, **options)
    with plans.forced_plan(plan):
        found = oracle.by_kernels(layer, mode, mode if getattr(plan, "joins_input", False) else "ieee")
    oracle.assert_within(found, oracle.by_torch(layer), oracle.limit(mode))


@pytest.mark.parametrize(("cell", "frozen"), [("GRU", ()), ("LSTM", ("weight_ih", "bias_hh"))])
def test_gradients_that_are_summed_in_parts(cell, frozen, monkeypatch):
    monkeypatch.setattr(nn.base, "_has_tensor_cores", lambda device: True)
    monkeypatch.setattr(schedules, "_GRADIENTS", replace(schedules._GRADIENTS, span=64))
    monkeypatch.setattr(schedules, "of_pass", schedules.of_pass.__wrapped__)
    ours, x = getattr(nn, cell)(3, 5, bidirectional=True, precision="ieee"), torch.randn(1, 131, 3)
    for name, weight in ours.named_parameters():
        weight.requires_grad_(not name.startswith(frozen))
    theirs, state = nn.unswap(copy.deepcopy(ours)).double(), torch.randn(2, 2, 131, 5)

    def gradients(rnn, x, state):
        y = rnn(x.requires_grad_(), state[0] if cell == "GRU" else tuple(state))[0]
        leaves = [leaf for leaf in (x, *rnn.parameters()) if leaf.requires_grad]
        return [each.float() for each in torch.autograd.grad(y.square().sum(), leaves)]

    with oracle.poisoned():
        found = gradients(ours, x.clone(), state)
    torch.testing.assert_close(found, gradients(theirs, x.double(), state.double()))


def test_streamed_state_goes_round_two_slots_without_gradients():
    layer = oracle.draw("lstm", 3, 4, 21)
    with plans.forced_plan("streamed"):
        found = oracle.by_kernels(layer, "ieee", gradients=False)
    oracle.assert_within(found, oracle.by_torch(layer), oracle.limit("ieee"))


@pytest.mark.parametrize("mode", ["tf32", "tf32-rn", "fp16", "bf16"])
def test_operands_are_rounded_as_the_mode_says(mode):
    oracle.assert_operand_rounding(oracle.draw("lstm", 2, 1, 16, resets=0), mode)


@pytest.mark.parametrize("extreme", oracle.EXTREMES)
def test_fp16x3_scales_into_range(extreme):
    layer = oracle.EXTREMES[extreme](oracle.draw("lstm", 3, 1, 16, resets=0))
    with plans.forced_plan("stationary"):
        oracle.assert_near_fp32(layer, "fp16x3")


@pytest.mark.parametrize("save", [False, True])
def test_opcheck(save):
    oracle.opcheck(oracle.draw("gru", 1, 1, 3, stored=True), save)


def test_an_export_without_gradients_runs_anywhere_but_has_no_backward(monkeypatch):
    monkeypatch.setattr(nn.base, "_has_tensor_cores", lambda device: True)
    rnn, x = nn.GRU(3, 4), torch.randn(2, 1, 3)
    with torch.no_grad():
        exported = torch.export.export(rnn, (x,)).module()
    y, _ = exported(x)
    assert torch.equal(y, rnn(x)[0])
    with pytest.raises(RuntimeError, match="traced without gradients"):
        y.sum().backward()


def test_module_compiles_whole_and_refuses_double_backward(monkeypatch):
    monkeypatch.setattr(nn.base, "_has_tensor_cores", lambda device: True)
    rnn, x = nn.LSTM(3, 4, precision="bf16"), torch.randn(2, 1, 3, requires_grad=True)
    compiled = torch.compile(rnn, fullgraph=True, backend="aot_eager")
    eager, traced = (torch.autograd.grad(f(x)[0].sum(), [x, *rnn.parameters()]) for f in (rnn, compiled))
    torch.testing.assert_close(traced, eager, rtol=0, atol=0)
    with pytest.raises(NotImplementedError, match="double backward"):
        torch.autograd.grad(rnn(x)[0].sum(), x, create_graph=True)


@pytest.mark.parametrize(("cell", "hidden", "batch_first"), [("LSTM", 5, False), ("GRU", 131, True)])
def test_one_layer_matches_torch_and_owns_its_final_state(cell, hidden, batch_first, monkeypatch):
    monkeypatch.setattr(nn.base, "_has_tensor_cores", lambda device: True)
    theirs = getattr(torch.nn, cell)(3, hidden, batch_first=batch_first)
    ours = getattr(nn, cell)(3, hidden, batch_first=batch_first, precision="ieee")
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn((3, 2, 3) if batch_first else (2, 3, 3))
    state = [torch.randn(1, 3, hidden) for _ in range(2 if cell == "LSTM" else 1)]
    with plans.forced_plan("row" if hidden == 5 else plans.Plan("streamed", 8, 64, 256, 4)):
        assert_alike(outcome(ours, x, state), outcome(theirs.double(), x, state))
        # Truncated backpropagation does this, and torch refuses it on a view.
        assert not any(part.detach_().requires_grad for part in from_torch(ours(x)[1]))


@pytest.mark.parametrize(
    ("plan", "cell", "steps", "hidden", "options"),
    [
        (None, "LSTM", 3, 5, {"num_layers": 2, "bidirectional": True}),
        ("row", "GRU", 3, 5, {"num_layers": 2, "bidirectional": True, "bias": False}),
        ("single", "GRU", 1, 5, {"num_layers": 2, "bidirectional": True}),
        (plans.Plan("streamed", 8, 64, 256, 4), "LSTM", 2, 131, {"num_layers": 2, "bidirectional": True}),
        ("stationary", "GRU", 3, 21, {"bidirectional": True}),
    ],
    ids=str,
)
def test_a_stack_in_one_call_matches_torch(plan, cell, steps, hidden, options, monkeypatch):
    """With resets, for which torch's module runs each episode alone."""
    monkeypatch.setattr(nn.base, "_has_tensor_cores", lambda device: True)
    ours = getattr(nn, cell)(3, hidden, **options, precision="fp16x3" if plan == "stationary" else "ieee")
    theirs = nn.unswap(copy.deepcopy(ours)).double()
    x, resets = torch.randn(steps, 2, 3), torch.zeros(steps, 2, dtype=torch.bool)
    state = [torch.randn(len(ours.all_weights), 2, hidden) for _ in range(2 if cell == "LSTM" else 1)]
    with plans.forced_plan(plan), oracle.poisoned():
        assert_alike(outcome(ours, x, state), outcome(theirs, x, state))
        if steps > 1:
            resets[1] = True
            apart = torch.cat([theirs(x[:1].double())[0], theirs(x[1:].double())[0]])
            with torch.no_grad():
                assert_alike({"y": ours(x, resets=resets)[0]}, {"y": apart})


def test_a_mask_changes_no_bit_of_an_invariant_stack_that_needs_padding(monkeypatch):
    monkeypatch.setattr(nn.base, "_has_tensor_cores", lambda device: True)
    rnn, x = (
        nn.GRU(3, 131, 2, bidirectional=True, precision="ieee", batch_invariant=True),
        torch.randn(1, 1, 3),
    )
    with plans.forced_plan(plans.Plan("streamed", 8, 64, 256, 4)), torch.no_grad():
        assert torch.equal(rnn(x)[0], rnn(x, mask=torch.ones(1, 1))[0])


def test_dropout_and_frozen_layers_in_a_stack(monkeypatch):
    """The layers one by one are the oracle, with the same random numbers between them."""
    monkeypatch.setattr(nn.base, "_has_tensor_cores", lambda device: True)
    ours, x = nn.GRU(3, 4, 3, dropout=0.4, precision="ieee"), torch.randn(2, 2, 3)
    trained = [weight for own in ours.all_weights[1:] for weight in own]
    for weight in ours.all_weights[0]:
        weight.requires_grad_(False)
    torch.manual_seed(1)
    found = ours(x)[0]
    torch.manual_seed(1)
    y = x
    for layer, weights in enumerate(ours.all_weights):
        y = torch.native_dropout(y, 0.4, True)[0] if layer else y
        y = torch.gru(y, torch.zeros(1, 2, 4), weights, True, 1, 0.0, True, False, False)[0]
    torch.testing.assert_close(*((each, torch.autograd.grad(each.sum(), trained)) for each in (found, y)))


def test_a_compiled_module_takes_a_new_batch_and_length(monkeypatch):
    monkeypatch.setattr(nn.base, "_has_tensor_cores", lambda device: True)
    rnn = nn.LSTM(3, 4, precision="ieee")
    compiled = torch.compile(rnn, fullgraph=True, backend="aot_eager", dynamic=True)
    for size in ((2, 5, 3), (3, 2, 3)):
        x = torch.randn(size)
        eager, traced = (torch.autograd.grad(f(x)[0].sum(), rnn.weight_hh_l0) for f in (rnn, compiled))
        torch.testing.assert_close(traced, eager, rtol=0, atol=0)


@pytest.mark.parametrize(
    "derive",
    [
        lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
        lambda f, x: torch.func.jvp(f, (x,), (x,)),
        lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
        lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True, strategy="forward-mode"),
    ],
)
def test_other_derivatives_say_how_to_swap_back(derive, monkeypatch):
    monkeypatch.setattr(nn.base, "_has_tensor_cores", lambda device: True)
    rnn = nn.GRU(3, 4)
    with pytest.raises(NotImplementedError, match="unswap"):
        derive(lambda x: rnn(x)[0], torch.randn(1, 1, 3))


def test_a_precision_set_later_that_the_kernels_lack_is_refused(monkeypatch):
    monkeypatch.setattr(nn.base, "_has_tensor_cores", lambda device: True)
    rnn = nn.GRU(3, 4)
    rnn.precision = "int8"
    with pytest.raises(InputError, match="int8"):
        rnn(torch.randn(1, 1, 3))


def test_a_gradient_that_torch_knows_to_be_zero(monkeypatch):
    monkeypatch.setattr(nn.base, "_has_tensor_cores", lambda device: True)
    rnn = nn.GRU(3, 4)
    y, h = rnn(torch.randn(2, 1, 3))
    (found,) = torch.autograd.grad(y.sgn().sum() + h.sgn().sum(), rnn.weight_hh_l0)
    assert torch.equal(found, torch.zeros(12, 4))
