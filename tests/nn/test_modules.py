"""rnncheck.nn against torch's own modules in float64."""

import copy

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import rnncheck
from rnncheck import InputError, nn
from rnncheck.cells.inputs import from_torch, to_torch
from rnncheck.kernels.plans import forced_plan
from tests.kernels import oracle

INPUTS, HIDDEN = 5, 53
gpu = pytest.mark.gpu
cells = pytest.mark.parametrize("cell", ["GRU", "LSTM"])
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
depths = pytest.mark.parametrize(
    "options", [{}, {"num_layers": 2, "bidirectional": True}], ids=["one", "stack"]
)


def pair(cell, device, precision="ieee", **options):
    torch.manual_seed(0)
    theirs = getattr(torch.nn, cell)(INPUTS, HIDDEN, **options)
    ours = getattr(nn, cell)(INPUTS, HIDDEN, **options, device=device, precision=precision)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs.double()


def random_state(rnn, *batch):
    shape = (len(rnn.all_weights), *batch, HIDDEN)
    return [torch.randn(shape) for _ in range(2 if rnn.mode == "LSTM" else 1)]


def outcome(rnn, x, state, call=None):
    """The outputs and all gradients, on the CPU."""
    x, *state = (t.detach().to(rnn.weight_hh_l0).requires_grad_() for t in (x, *state))
    y, final = (call or rnn)(x, to_torch(tuple(state)) if state else None)
    outputs = [y.data if isinstance(y, PackedSequence) else y, *from_torch(final)]
    leaves = {"x": x, **{f"state{i}": part for i, part in enumerate(state)}, **dict(rnn.named_parameters())}
    gradients = torch.autograd.grad(sum((t + 1).square().sum() for t in outputs), list(leaves.values()))
    named = [*enumerate(outputs), *zip(leaves, gradients, strict=True)]
    return {name: value.detach().cpu() for name, value in named}


def assert_alike(found, truth):
    assert {name: t.shape for name, t in found.items()} == {name: t.shape for name, t in truth.items()}
    oracle.assert_within(found, truth, oracle.limit("ieee"))


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@devices
@cells
@pytest.mark.parametrize(
    ("options", "size", "batch"),
    [
        ({}, (6, 3), None),
        ({"batch_first": True}, (3, 6), (3,)),
        ({"num_layers": 2, "bidirectional": True, "batch_first": True}, (3, 6), (3,)),
        ({"num_layers": 3, "bias": False}, (6, 3), (3,)),
        ({"bidirectional": True, "batch_first": True}, (6,), ()),
    ],
    ids=["no-state", "one-layer", "bidirectional-batch-first", "no-bias", "unbatched"],
)
def test_matches_torch(cell, device, options, size, batch):
    ours, theirs = pair(cell, device, **options)
    x, state = torch.randn(*size, INPUTS), [] if batch is None else random_state(ours, *batch)
    assert_alike(outcome(ours, x, state), outcome(theirs, x, state))


@devices
@cells
def test_packed_sequences(cell, device):
    ours, theirs = pair(cell, device, num_layers=2, bidirectional=True)
    x, state = torch.randn(6, 4, INPUTS), random_state(ours, 4)

    def packed(rnn):
        return lambda x, hx: rnn(pack_padded_sequence(x, [2, 6, 1, 4], enforce_sorted=False), hx)

    assert_alike(outcome(ours, x, state, packed(ours)), outcome(theirs, x, state, packed(theirs)))


@devices
@cells
@depths
def test_a_reset_equals_running_the_episodes_apart(cell, device, options):
    ours, theirs = pair(cell, device, **options)
    x, resets = torch.randn(5, 2, INPUTS), torch.zeros(5, 2, dtype=torch.bool)
    resets[3, 0] = True
    y, _ = ours(x.to(device), resets=resets.to(device))
    split = torch.cat([theirs(episode)[0] for episode in x[:, 0].double().split(3)])
    truth = torch.stack([split, theirs(x[:, 1].double())[0]], 1)
    assert_alike({"y": y.detach().cpu()}, {"y": truth.detach()})


@gpu
@cells
@pytest.mark.parametrize(
    ("mode", "batch", "steps", "hidden"),
    [
        ("fp16", 700, 4, 53),
        ("tf32-rn", 9, 5, 200),
        ("tf32-rn", 70, 40, 200),
        ("tf32-rn", 125, 31, 53),
        ("fp16", 125, 15, 53),
        ("fp16", 125, 4, 381),
        ("fp16x3", 125, 4, 381),
        ("fp16", 1301, 1, 382),
        ("tf32-rn", 1301, 1, 75),
    ],
)
def test_a_stack_under_the_plan_that_it_gets(cell, mode, batch, steps, hidden):
    """Every row has a reset at the same step, so torch's module can run the two episodes apart."""
    ours = getattr(nn, cell)(INPUTS, hidden, 2, bidirectional=True, precision=mode, device="cuda")
    theirs = nn.unswap(copy.deepcopy(ours)).double()
    x = torch.randn(steps, batch, INPUTS)
    state = [torch.randn(4, batch, hidden) for _ in range(2 if cell == "LSTM" else 1)]
    with oracle.poisoned():
        oracle.assert_within(outcome(ours, x, state), outcome(theirs, x, state), oracle.limit(mode))
    if steps > 1:
        resets = (torch.arange(steps, device="cuda") == 2)[:, None].expand(steps, batch)

        def apart(x, _):
            return torch.cat([theirs(x[:2])[0], theirs(x[2:])[0]]), ()

        found = outcome(ours, x, [], lambda x, _: (ours(x, resets=resets)[0], ()))
        oracle.assert_within(found, outcome(theirs, x, [], apart), oracle.limit(mode))


@gpu
def test_dropout_in_a_stack_is_that_of_its_layers_one_by_one():
    ours, x = (
        nn.GRU(3, 4, 2, dropout=0.4, precision="ieee", device="cuda"),
        torch.randn(5, 2, 3, device="cuda"),
    )
    torch.manual_seed(1)
    found = ours(x)[0]
    torch.manual_seed(1)
    masks = torch.nn.functional.dropout(torch.ones(5, 2, 4, device="cuda"), 0.4)
    y, zeros = x.cpu(), torch.zeros(1, 2, 4)
    for factor, weights in zip((1, masks.cpu()), ours.all_weights, strict=True):
        y = torch.gru(y * factor, zeros, [w.cpu() for w in weights], True, 1, 0.0, True, False, False)[0]
    weights = list(ours.parameters())
    torch.testing.assert_close(
        *((each, torch.autograd.grad(each.sum(), weights)) for each in (found.cpu(), y))
    )


def test_dropout_acts_between_layers_and_only_in_training():
    ours, theirs = pair("GRU", "cpu", num_layers=2, dropout=1.0)
    x = torch.randn(4, 2, INPUTS)
    for training in (True, False):
        found, truth = ours.train(training)(x)[0], theirs.train(training)(x.double())[0]
        assert_alike({"y": found.detach()}, {"y": truth.detach()})


@cells
def test_a_seed_gives_torchs_weights_and_a_copy_keeps_the_precision(cell):
    torch.manual_seed(1)
    theirs = getattr(torch.nn, cell)(3, 4, 2, True, False, 0.0, True)
    torch.manual_seed(1)
    ours = copy.deepcopy(getattr(nn, cell)(3, 4, 2, True, False, 0.0, True, precision=" TF32-rn"))
    assert_equal(ours.state_dict(), theirs.state_dict())
    assert repr(ours) == repr(theirs)[:-1] + ", precision='tf32-rn')"


@devices
def test_autocast_changes_nothing(device):
    ours, _ = pair("LSTM", device)
    x = torch.randn(4, 2, INPUTS, device=device).bfloat16()
    with torch.autocast(device, torch.bfloat16):
        found = ours(x)
    assert_equal(found, ours(x.float()))


@devices
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float64, 1e-14), (torch.bfloat16, 2**-8)])
def test_results_have_the_dtype_of_the_weights(device, dtype, bound):
    ours, theirs = pair("GRU", device)
    x = torch.randn(4, 2, INPUTS).to(dtype)
    y, truth = ours.to(dtype)(x.to(device))[0], theirs.to(dtype).double()(x.double())[0]
    assert y.dtype == dtype
    oracle.assert_within({"y": y.detach().cpu()}, {"y": truth.detach()}, bound)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda rnn, x: rnn(x[None]), "2 or 3 axes"),
        (lambda rnn, x: rnn(x[..., 1:]), "5 features"),
        (lambda rnn, x: rnn(x[:0]), "at least one step"),
        (lambda rnn, x: rnn(x.double()), "float64"),
        (lambda rnn, x: rnn(x, torch.zeros(1, 2, HIDDEN)), r"pair \(h, c\)"),
        (lambda rnn, x: rnn(x, (torch.zeros(1, 1, HIDDEN),) * 2), r"shape \(1, 2, 53\)"),
        (lambda rnn, x: rnn(x, resets=x[..., 0].numpy()), "not a tensor"),
        (lambda rnn, x: rnn(x, resets=x[..., 0], mask=x[..., 0]), "with a mask"),
        (lambda rnn, x: rnn(x, resets=x[..., 0].to("meta")), "is on meta"),
        (lambda rnn, x: rnn(x, resets=torch.zeros(2, 4, dtype=torch.bool)), r"shape \(4, 2\)"),
        (lambda rnn, x: rnn(pack_padded_sequence(x, [4, 2]), resets=x[..., 0] > 0), "PackedSequence"),
        (lambda rnn, x: nn.LSTM(3, 4, precision="tf23"), "unknown precision"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call(nn.LSTM(INPUTS, HIDDEN), torch.zeros(4, 2, INPUTS))


def test_shapes_on_the_meta_device():
    y, h = nn.GRU(3, 4, bidirectional=True, device="meta")(torch.zeros(5, 2, 3, device="meta"))
    assert (y.shape, h.shape) == ((5, 2, 8), (2, 2, 4))


def test_projections_are_refused():
    with pytest.raises(NotImplementedError, match="proj_size"):
        nn.LSTM(3, 4, proj_size=2)


@gpu
@cells
@depths
def test_compiles_whole_and_still_follows_the_setter(cell, options):
    ours, _ = pair(cell, "cuda", "auto", **options)
    compiled = torch.compile(ours, fullgraph=True)
    x, state = torch.randn(6, 3, INPUTS), random_state(ours, 3)
    resets = torch.rand(6, 3, device="cuda") < 0.3
    results = {}
    try:
        for mode in ("ieee", "bf16"):
            rnncheck.set_recurrent_matmul_precision(mode)
            results[mode] = outcome(ours, x, state, lambda x, hx: compiled(x, hx, resets=resets))
            assert_alike(results[mode], outcome(ours, x, state, lambda x, hx: ours(x, hx, resets=resets)))
    finally:
        rnncheck.set_recurrent_matmul_precision(None)
    assert oracle.errors(results["bf16"], results["ieee"])[0] > 1e-4


@gpu
@pytest.mark.parametrize("precision", ["ieee", "fp16x3"])
def test_cuda_graph_replays_on_new_inputs(precision):
    rnn = nn.LSTM(INPUTS, 256, device="cuda", precision=precision)
    x = torch.randn(9, 16, INPUTS, device="cuda")

    def step():
        y, _ = rnn(x)
        return y.detach(), torch.autograd.grad(y.square().sum(), list(rnn.parameters()))

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert_equal(replayed, step())


@gpu
def test_a_side_stream_sees_its_own_pending_work():
    ours, _ = pair("LSTM", "cuda")
    x, late = torch.randn(6, 3, INPUTS, device="cuda"), torch.zeros(6, 3, INPUTS, device="cuda")
    expected, stream = ours(x), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        found = ours(late.copy_(x))
    stream.synchronize()
    assert_equal(found, expected)


@gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one():
    ours, theirs = pair("LSTM", "cuda:1")
    x = torch.randn(6, 3, INPUTS)
    assert_alike(outcome(ours, x, []), outcome(theirs, x, []))
    assert torch.cuda.current_device() == 0


@gpu
@pytest.mark.parametrize("kind", ["row", "stationary", "streamed"])
def test_launches_switch_to_the_tensors_device(kind, monkeypatch):
    """For one GPU: torch and Triton are told that the current device is one that does not exist."""
    from triton.runtime import driver

    ours, theirs = pair("LSTM", "cuda:0", "fp16x3")
    x = torch.randn(6, 3, INPUTS)
    truth, absent = outcome(theirs, x, []), torch.cuda.device_count()
    history = [absent]

    def exchange(index):
        history.append(index)
        return history[-2]

    # Triton's goes first: a driver that started after the next line would keep torch's stand-in for good.
    monkeypatch.setattr(driver.active, "get_current_device", lambda: history[-1])
    monkeypatch.setattr(torch.cuda, "current_device", lambda: history[-1])
    monkeypatch.setattr(torch.cuda, "_exchange_device", exchange)
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", exchange)
    with forced_plan(kind):
        assert_alike(outcome(ours, x, []), truth)
    assert (0 in history, history[-1]) == (True, absent)


@gpu
@cells
@pytest.mark.parametrize("save", [False, True])
def test_opcheck(cell, save):
    oracle.opcheck(oracle.draw(cell.lower(), 3, 4, HIDDEN, stored=cell == "GRU", device="cuda"), save)


@gpu
@cells
def test_training_memory_is_near_cudnns(cell):
    x = torch.randn(256, 64, 32, device="cuda")

    def peak(rnn):
        rnn(x)[0].sum().backward()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        rnn(x)[0].square().sum().backward()
        return torch.cuda.max_memory_allocated() - before

    theirs = peak(getattr(torch.nn, cell)(32, 256, device="cuda"))
    assert peak(getattr(nn, cell)(32, 256, device="cuda", precision="fp16x3")) <= 1.2 * theirs
