"""`as_backend`: each kind of signature computes the cell, and a function that does not fit is refused."""

from functools import partial, wraps

import pytest
import torch

import rnncheck
from rnncheck.backends.fla import _form
from rnncheck.backends.operators import KernelError, Operator, keywords_for
from rnncheck.backends.protocol import Request, Unsupported
from rnncheck.backends.reference import run_plainly
from rnncheck.backends.runner import Runner
from rnncheck.cells.protocol import Sizes
from rnncheck.cells.stack import run_stack
from rnncheck.formats.modes import MODES
from tests.backends.operators import altered, chunked, step
from tests.linear import CPU, awkward, cotangent_for, drawn, errors

SIZES = Sizes(1, hidden=6, heads=4, key_size=5, key_heads=2)


@pytest.fixture(autouse=True)
def short_trials(monkeypatch):
    monkeypatch.setattr("rnncheck.backends.kernel._TRIAL_STEPS", 32)


def implemented(backend, network, mode="ieee"):
    request = Request(MODES[mode], MODES[mode], CPU, network, 3)
    return backend(request), request


def in_sixteens(given):
    lengths = given["q"].shape[1] if given.get("cu_seqlens") is None else given["cu_seqlens"]
    assert not torch.as_tensor(lengths % 16).any()
    return {}


def transposed(given):
    return {"initial_state": given["initial_state"].mT} if "initial_state" in given else {}


def heads_first(given):
    return {name: given[name].transpose(1, 2) for name in ("q", "k", "v", "g", "beta")}


def passes_on(q, k, v, g, beta, **options):
    return chunked(q, k, v, g, beta, **options)


def swallows(query, key, value, beta, g, initial_state, output_final_state, **options):
    return chunked(query, key, value, g, beta, None, initial_state, output_final_state)


class Module(torch.nn.Module):
    forward = staticmethod(chunked)


FORMS = {
    "every option": (chunked, {}),
    "no cu_seqlens": (altered(chunked, ["cu_seqlens"]), {}),
    "its own scale": (altered(chunked, ["scale"]), {}),
    "no scale at all": (altered(chunked, ["scale"], lambda given: {"scale": 1.0}), {}),
    "packed multiples": (altered(chunked, before=in_sixteens), {"multiple_of": 16}),
    "split multiples": (altered(chunked, ["cu_seqlens"], in_sixteens), {"multiple_of": 16}),
    "vk": (altered(chunked, (), transposed, lambda y, final: (y, final.mT)), {"state_layout": "vk"}),
    "head first": (
        altered(chunked, (), heads_first, lambda y, final: (y.transpose(1, 2), final)),
        {"head_first": True},
    ),
    "passes keywords on": (passes_on, {}),
    "swallows keywords": (swallows, {}),
    "decorated": (wraps(chunked)(lambda *args, **kwargs: chunked(*args, **kwargs)), {}),
    "handed on under other names": (wraps(swallows)(lambda *args, **kwargs: chunked(*args, **kwargs)), {}),
    "decorated for keywords alone": (wraps(swallows)(lambda **kwargs: swallows(**kwargs)), {}),
    "decorated without wraps": (lambda *args, **kwargs: chunked(*args, **kwargs), {}),
    "partial": (partial(Module(), carry=torch.clone), {}),
    "module": (Module(), {}),
}


@pytest.mark.slow
@pytest.mark.parametrize(("function", "options"), FORMS.values(), ids=FORMS)
def test_each_signature_computes_the_cell(function, options):
    network, feed = awkward("gated-delta", stored=True, sizes=SIZES)
    backend, cotangent = rnncheck.as_backend(function, **options), cotangent_for(network, feed)
    implementation, request = implemented(backend, network)
    assert not (implementation.no_gradients or implementation.no_initial_state or backend.ignored(request))
    found = Runner(implementation, request, network, feed).run(cotangent)
    assert max(errors(found, network, feed, cotangent).values()) < 1e-5


def test_padding_changes_no_bit_and_without_it_the_error_gives_the_length():
    network, feed = drawn("gated-delta", steps=21, sizes=SIZES)
    kernel = altered(chunked, before=in_sixteens)

    def run(multiple_of):
        return Runner(
            *implemented(rnncheck.as_backend(kernel, None, multiple_of), network), network, feed
        ).run()

    assert run(16).y.equal(run(256).y) and run(16).state[0].equal(run(256).state[0])
    with pytest.raises(KernelError, match=r"T=21.*AssertionError.*multiple_of"):
        run(None)


def test_undoing_a_kernels_own_scale_adds_no_rounding():
    network, feed = drawn("gated-delta", steps=40, sizes=SIZES)
    kernel = altered(chunked, ["scale"])
    found = Runner(*implemented(rnncheck.as_backend(kernel), network, "bf16"), network, feed).run()
    given = {name: x.bfloat16() if name in "qkv" else x for name, x in feed.inputs.items()}
    assert found.y.equal((kernel(**given)[0].float() * 5**0.5).flatten(2))


def test_flas_rows_pack_every_call_and_spread_the_keys():
    network, feed = awkward("gated-delta", sizes=SIZES)
    seen = []
    kernel = altered(chunked, before=lambda given: seen.append(given) or {})
    operator = Operator(kernel, keywords_for(kernel, "kernel", network.recurrence), always_packs=True)
    for given in (feed, feed.window(10, 20)):
        found = run_plainly(partial(run_stack, partial(_form, operator)), network, given, CPU)
        assert max(errors(found, network, given).values()) < 1e-5
    packed = [given["cu_seqlens"].tolist() for given in seen]
    assert packed == [[0, 64, 65, 149, 150, 157, 250, 300, 450], [0, 10, 20, 30]]
    assert seen[0]["q"].shape[2] == 4


@pytest.mark.parametrize(("cell", "keyword"), [("gated-delta", "g"), ("kda", "gk")])
def test_a_decay_by_key_goes_in_as_gk(cell, keyword):
    keywords = keywords_for(lambda q, k, v, g=None, gk=None, beta=None: None, "", drawn(cell)[0].recurrence)
    assert keywords["g"] == keyword


class NoBackward(torch.autograd.Function):
    forward = staticmethod(lambda context, y: y.clone())


@pytest.mark.parametrize(
    "after",
    [torch.Tensor.detach, NoBackward.apply, lambda y: torch.from_numpy(y.numpy())],
    ids=["detached", "no backward", "numpy"],
)
def test_a_missing_backward_pass_is_found(after):
    backend = rnncheck.as_backend(altered(chunked, after=lambda y, final: (after(y), final)))
    assert implemented(backend, drawn("gated-delta")[0])[0].no_gradients


def test_a_kernel_with_no_initial_state_is_never_silently_given_one():
    network, feed = awkward("gated-delta")
    backend = rnncheck.as_backend(altered(chunked, ["initial_state"]))
    with pytest.raises(Unsupported, match="takes no initial_state"):
        Runner(*implemented(backend, network), network, feed).run()


def test_a_kernel_that_refuses_fp32_is_told_the_mode_to_give():
    def in_16_bits(given):
        assert given["q"].dtype != torch.float32
        return {}

    backend, network = rnncheck.as_backend(altered(chunked, before=in_16_bits)), drawn("gated-delta")[0]
    assert implemented(backend, network, "bf16")[0].dtype == torch.bfloat16
    with pytest.raises(KernelError, match='modes="bf16"'):
        implemented(backend, network)


def test_a_transposed_state_of_another_shape_names_the_option():
    network, feed = drawn("gated-delta")
    backend = rnncheck.as_backend(FORMS["vk"][0])
    with pytest.raises(KernelError, match="change state_layout"):
        Runner(*implemented(backend, network), network, feed).run()


@pytest.mark.parametrize(
    ("arguments", "cell", "message"),
    [
        ((3,), "gated-delta", "takes a function, not a int"),
        ((lambda x, h: x,), "gated-delta", r"<lambda>\(x, h\) does not take q, k and v"),
        ((chunked, None, 0), "gated-delta", "multiple_of is a whole number"),
        ((chunked, None, True), "gated-delta", "multiple_of is a whole number"),
        ((chunked, None, None, "KV"), "gated-delta", "state_layout is"),
        ((chunked,), "mamba2", "chunked needs beta, which mamba2 does not have"),
        ((chunked,), "rwkv7", "chunked has no parameter a"),
        ((chunked,), "gru", "gru has no q, k and v"),
        ((chunked, altered(step, ["initial_state"])), "gated-delta", "cannot decode"),
    ],
)
def test_a_function_that_does_not_fit_gets_one_error(arguments, cell, message):
    with pytest.raises(rnncheck.InputError, match=message):
        rnncheck.compare(
            cells=cell, backends=rnncheck.as_backend(*arguments), steps=4, hidden=4, device="cpu"
        )
