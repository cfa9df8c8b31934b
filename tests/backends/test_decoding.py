"""A state that is stored between steps."""

from dataclasses import replace

import pytest
import torch

from rnncheck.backends.decoding import Storage, decoding
from rnncheck.backends.protocol import Unsupported
from rnncheck.backends.runner import Runner
from rnncheck.cells.protocol import Part
from rnncheck.errors import InputError
from rnncheck.formats.codecs import codec_of
from tests.linear import awkward, distance, drawn, errors, requested, run


def runner(state_dtype, network, feed, mode="ieee", every=1):
    implementation, request = requested("loop", mode, network, feed)
    request = replace(request, state_every=every)
    return Runner(decoding(implementation, request, state_dtype), request, network, feed)


@pytest.mark.parametrize("cell", ["kda", "min-gru", "gru"])
def test_an_fp32_state_changes_nothing(cell):
    network, feed = awkward(cell, stored=True)
    assert all(error < 1e-6 for error in errors(runner("fp32", network, feed).run(), network, feed).values())


def test_a_bf16_state_is_what_a_bf16_cache_holds():
    network, feed = drawn("mamba2", steps=50)
    cache, outputs = torch.zeros_like(feed.state[0][0], dtype=torch.bfloat16), []
    for q, k, v, g in zip(*(feed.inputs[name].unbind(1) for name in "qkvg"), strict=True):
        state = torch.addcmul(cache * g.exp()[..., None, None], k[..., None], v[..., None, :])
        outputs.append(torch.einsum("bhk,bhkv->bhv", q, state))
        cache.copy_(state)
    found = runner("bf16", network, feed).run()
    assert torch.equal(found.state[0][0], cache.float())
    assert distance(found.y, torch.stack(outputs, 1).flatten(2)) < 1e-6


def test_stochastic_rounding_differs_between_calls_and_repeats_between_audits():
    network, feed = drawn("mamba2", steps=20)
    first, second = runner("bf16-sr", network, feed), runner("bf16-sr", network, feed)
    y = first.run().y
    assert torch.equal(y, second.run().y) and not torch.equal(y, first.run().y)
    assert 1e-3 < distance(y, run("loop", "ieee", network, feed).y) < 2e-2


def test_a_state_that_the_mode_already_rounds_is_not_called_fp32():
    with pytest.raises(Unsupported, match="rounds the state itself"):
        runner("fp32", *drawn("gru"), mode="bf16")


def in_halves(state):
    return state.half()


def by_hand(feed, store):
    """Mamba-2's outputs, with `store(state, steps done)` between the steps."""
    state, outputs = feed.state[0][0], []
    for t, (q, k, v, g) in enumerate(zip(*(feed.inputs[name].unbind(1) for name in "qkvg"), strict=True)):
        state = torch.addcmul(store(state, t) * g.exp()[..., None, None], k[..., None], v[..., None, :])
        outputs.append(torch.einsum("bhk,bhkv->bhv", q, state))
    return torch.stack(outputs, 1).flatten(2)


def in_int8(state):
    scale = (state.abs().amax(-2, keepdim=True) / 127).clamp_min(1e-30)
    return (state / scale).round() * scale


@pytest.mark.parametrize("every", [1, 7])
def test_int8_has_a_scale_for_each_value_row_and_is_stored_every_so_many_steps(every):
    network, feed = drawn("mamba2", steps=30)
    expected = by_hand(feed, lambda state, t: state if t % every else in_int8(state))
    assert distance(runner("int8", network, feed, every=every).run().y, expected) < 1e-6


def test_rounding_starts_where_each_rows_prefill_ends():
    network, feed = drawn("mamba2", steps=30)
    ends = torch.arange(feed.batch) * 3 + 10
    feed = replace(feed, prefill=torch.arange(30) < ends[:, None])

    def store(state, t):
        is_due = (t >= ends) & ((t - ends) % 4 == 0)
        return torch.where(is_due[:, None, None, None], in_int8(state), state)

    assert distance(runner("int8", network, feed, every=4).run().y, by_hand(feed, store)) < 1e-6


def test_a_users_function_is_the_format():
    network, feed = drawn("gated-delta", steps=20)
    own, built_in = (runner(name, network, feed).run().y for name in (f"{__name__}:in_halves", "fp16"))
    assert torch.equal(own, built_in)
    with pytest.raises(InputError, match="must return the state as it is read back"):
        runner("torch:sum", network, feed).run()


def test_a_part_that_must_stay_wide_is_not_narrowed():
    parts, values = (Part("C", (5,)), Part("m", (5,), narrowable=False)), torch.rand(1, 2, 5)
    matrix, stabiliser = Storage.on(values.device, codec_of("bf16"))(parts, (values, values))
    assert torch.equal(matrix, values.bfloat16().float()) and torch.equal(stabiliser, values)
