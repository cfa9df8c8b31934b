import pytest
import torch
from torch.testing import assert_close

import rnncheck
from rnncheck.loaders.checkpoint import load_network
from rnncheck.loaders.inputs import load_feed

modules = pytest.importorskip("torchrl.modules")
tensordict = pytest.importorskip("tensordict")

pytestmark = pytest.mark.filterwarnings("error:rnncheck.capture")

KINDS = ["GRUModule", "LSTMModule"]


def opened(recording):
    network = load_network(recording, None)
    return network, load_feed(recording, network, None)


def batch(module, size, depth, stored=True):
    data = {"x": torch.randn(*size, 3), "is_init": torch.rand(*size, 1) < 0.25}
    if stored:
        data |= {key: torch.randn(*size, depth, 4) for key in module.in_keys[1:-1]}
    return tensordict.TensorDict(data, size)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("options", "size", "stored"),
    [
        ({}, (3, 9), True),
        ({}, (3, 9), False),
        ({}, (20,), True),
        ({}, (2, 2, 9), True),
        ({"bidirectional": True}, (3, 9), True),
        ({"python_based": True}, (3, 9), True),
        ({"recurrent_backend": "scan", "recurrent_recompute": "full"}, (3, 9), True),
        pytest.param({"recurrent_backend": "triton", "device": "cuda"}, (3, 9), True, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_sequences(replay, kind, options, size, stored):
    # The output replaces the input, as it does in many policies.
    module = getattr(modules, kind)(
        3, 4, 2, in_key="x", out_key="x", recurrent_matmul_precision="ieee", **options
    )
    depth = 4 if options.get("bidirectional") else 2
    batches = [batch(module, size, depth, stored).to(options.get("device", "cpu")) for _ in range(2)]
    with modules.set_recurrent_mode(True), rnncheck.capture(module) as recording:
        outputs = [module(data)["x"].reshape(-1, size[-1], 2 * depth).cpu() for data in batches]
    assert_close(replay(*opened(recording)), torch.cat(outputs, 1), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("select", [False, True])
def test_stepping(replay, kind, select):
    module = getattr(modules, kind)(3, 4, 2, in_key="x", out_key="y")
    policy = tensordict.nn.TensorDictSequential(module)
    if select:
        policy.select_out_keys(*module.out_keys)
    steps, state, outputs = batch(module, (5, 12), 2, stored=False), {}, []
    steps["is_init"][:, 0] = False
    with rnncheck.capture(policy) as recording:
        for t in range(12):
            data = policy(steps[:, t].clone().update(state))
            state = data["next"]
            outputs.append(data["y"])
    network, feed = opened(recording)
    assert torch.equal(feed.resets, steps["is_init"][..., 0]) and feed.stored is None
    assert_close(replay(network, feed), torch.stack(outputs, 1))


def test_a_failed_call_does_not_spoil_the_next(replay):
    module = modules.GRUModule(3, 4, in_key="x", out_key="y", default_recurrent_mode=True)
    good = batch(module, (2, 5), 1)
    with rnncheck.capture(module) as recording:
        with pytest.raises((ValueError, RuntimeError), match="dtype"):
            module(good.clone().set("x", good["x"].double()))
        y = module(good)["y"]
    assert_close(replay(*opened(recording)), y)


def test_a_saved_tensordict_opens_whether_or_not_its_class_is_known(tmp_path):
    data = tensordict.TensorDict({"inputs": torch.randn(2, 5, 3), "next": {"done": torch.eye(2, 5)}}, [2, 5])
    torch.save(data, tmp_path / "batch.pt")
    network, known = load_network(torch.nn.GRU(3, 4), None), torch.serialization.get_safe_globals()
    feeds = [load_feed(data, network, None), load_feed(tmp_path / "batch.pt", network, None)]
    torch.serialization.clear_safe_globals()
    try:
        feeds.append(load_feed(tmp_path / "batch.pt", network, None))
    finally:
        torch.serialization.add_safe_globals(known)
    for feed in feeds:
        assert torch.equal(feed.x, data["inputs"])
        assert feed.resets.nonzero().tolist() == [[0, 1], [1, 2]]
