"""Whole audits of the linear cells."""

from functools import partial

import pytest
import torch

import rnncheck
from rnncheck.audit import preparation as memory
from rnncheck.audit.preparation import Footprint, check_fits
from rnncheck.backends.reference import reference
from rnncheck.cells import stack as loops
from rnncheck.cells.protocol import Sizes
from rnncheck.errors import InputError
from rnncheck.schema.row import Row
from rnncheck.verdict.serving import holds_for
from tests.audit.linear.kernels import decoder
from tests.audit.linear.test_cases import QUICK, audit, explained, said
from tests.linear import CPU, awkward, cotangent_for, distance, drawn


@pytest.mark.slow
@pytest.mark.parametrize("cell", ["kda", "min-gru"])
def test_a_cell_needs_no_other_option(cell, cli):
    result = cli(
        f"compare --cells {cell} --steps 40 --hidden 8 --draws 1 --no-timing --details --json r.json"
    )
    assert result.exit_code == 0 and "Hard corners" in result.output
    rows = [row for row in rnncheck.Report.load("r.json").rows if row.status != "unsupported"]
    assert {row.mode for row in rows} == {"ieee", "bf16"} and len({row.backend for row in rows}) >= 3
    for row in rows:
        assert row.status == "ok" and "violated" not in row.checks.values()
        assert row.output_floor < row.rel_error < 1e-2 and None not in row.corner_errors.values()


def test_the_floor_and_the_worst_head_are_what_they_say():
    def kernel(module, x, state, resets, mode):
        y, state = decoder()(module, x, state, resets, mode)
        return (y * torch.tensor([1.0, 1.02])[:, None]).bfloat16(), state

    _, row = audit("mamba2", kernel, modes="bf16")
    assert (row.worst_head, row.worst_head_error) == (1, pytest.approx(0.02, rel=0.05))
    assert row.output_floor == pytest.approx(1.66e-3, rel=0.1)  # Of values spread over many binades.


def test_truncating_products_are_read_blamed_and_cured():
    found = explained("mamba2", "fla-chunk")
    assert {(read.rounding, read.bits) for read in found.row.products.values()} == {("truncate", 10)}
    assert list(found.row.rounded_inputs) == ["q", "k"]  # v is decayed before it is written.
    assert found.blamed == "product rounding" and "TRITON_F32_DEFAULT=tf32x3" in found.remedy[0]


def test_a_product_is_not_read_as_set_where_it_runs_otherwise(monkeypatch):
    def rounding_keys(self, name, function, data, weight):
        return function(data, weight.bfloat16().float() if name == "write" else weight)

    monkeypatch.setattr("rnncheck.backends.forms._InDtype.apply", rounding_keys)
    assert audit("mamba2", "chunk")[1].products["write"].rounding == "unknown"


def test_a_gru_can_have_a_stored_state_too():
    found = explained("gru", "loop", state_dtypes="bf16", heads=None)
    assert found.row.mismatch is None and found.explained and found.blamed == "state's storage"


@pytest.mark.slow
def test_the_example_wraps_a_decode_kernel(device, torch_delta_rule):
    report, *rows = audit(
        "gated-delta",
        "examples.serving_kernel:qwen3_next",
        state_dtypes="fp32,bf16",
        steps=32,
        device=device.type,
    )
    assert report.gate.status == "pass" and rows[0].rel_error < 2e-6 < 1e-3 < rows[1].rel_error
    assert said(report, "recommendation")


def test_an_inputs_file_says_the_cell_and_its_sizes(tmp_path):
    _, feed = drawn("gla", steps=20)
    torch.save(dict(feed.inputs), path := tmp_path / "inputs.pt")
    report = rnncheck.compare(inputs=path, backends="chunk", **QUICK)
    assert (report.rows[0].cell, report.workloads[0].sizes["key_size"]) == ("gla", 4)
    assert report.rows[0].rel_error < 1e-6
    with pytest.raises(InputError, match="--heads cannot be set, since --inputs"):
        rnncheck.compare(inputs=path, heads=2, **QUICK)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cells": "gru", "heads": 2}, "--heads"),
        ({"cells": "gla", "input_size": 2}, "no --input-size"),
        ({"cells": "gla", "layers": 2}, "--layers must be 1"),
        ({"cells": "min-gru", "regime": "chaotic"}, "no chaotic regime"),
        ({"cells": "gla", "backends": "chunk", "state_dtypes": "bf16"}, "one step at a time"),
        ({"cells": "gla", "heads": 1024, "hidden": 8192}, "GiB"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        rnncheck.compare(**QUICK, **options)


def test_a_long_sequence_of_large_states_is_accepted_in_16_gib(monkeypatch):
    monkeypatch.setattr(memory, "host_bytes", lambda: 15.5 * 2**30)
    network, _ = drawn("kda", 1, 1, Sizes(1, hidden=128, heads=8, key_size=128))
    check = partial(check_fits, CPU, Footprint.of(network), steps=32_768, draws=3, grad=True)
    check(batch=1)
    with pytest.raises(InputError, match="GiB"):
        check(batch=2)


def test_the_reference_keeps_few_states_and_gives_the_same_gradients(monkeypatch):
    network, feed = awkward("kda", stored=True)
    state_shape, cotangent = feed.state[0].shape[1:], cotangent_for(network, feed)

    def gradients():
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: kept.append(x.shape) or x, lambda x: kept.append(None) or x
        ):
            grads = reference(network, feed, CPU, cotangent).grads
        return grads, sum(shape[-4:] == state_shape for shape in kept[: kept.index(None)])

    expected, plainly = gradients()
    monkeypatch.setattr(loops, "_STATE_BYTES_TO_KEEP", 0)
    found, checkpointed = gradients()
    assert checkpointed <= 13 < 150 <= plainly
    assert all(distance(found[name], grad) < 1e-13 for name, grad in expected.items())


@pytest.mark.parametrize(
    ("errors", "long_errors", "expected"),
    [
        ([1, 1], [1, 1], (32, True)),
        ([1, 1], [1, 3], (8, False)),
        ([1, 3], [1, 1], (4, False)),
        ([3, 1], [1, 1], (0, False)),
        ([1, None], [1, 1], (4, False)),
    ],
)
def test_a_state_holds_until_any_window_passes_the_budget(errors, long_errors, expected):
    curves = {"age_steps": [4, 8], "long_curve_steps": [8, 32]}
    names = {"workload": "w", "cell": "gla", "backend": "loop", "mode": "ieee", "status": "ok"}
    row = Row(**names, **curves, age_rel_error=errors, long_curve_rel_error=long_errors)
    assert holds_for(row, budget=2) == expected
