"""The one line that a kernel's author writes: on right kernels, on partial ones, and on planted faults."""

import re
import tempfile
from functools import partial

import numpy as np
import pytest
import torch

import rnncheck
from rnncheck import as_backend
from rnncheck.audit import sweep
from rnncheck.cells.protocol import Sizes
from rnncheck.testing import assert_no_drift
from tests.backends.operators import altered, chunked, step
from tests.examples.manual import ROOT, code_blocks
from tests.linear import drawn

SMALL = {"steps": 36, "hidden": 6, "key_size": 8, "heads": 2, "draws": 1, "reset_prob": 0.03}
SMALL |= {"device": "cpu", "modes": "ieee", "no_long_episode": True, "timing": False}


@pytest.fixture(autouse=True)
def short_calls_in_a_folder_of_their_own(tmp_path, monkeypatch):
    monkeypatch.setattr("rnncheck.audit.linear._CORNER_STEPS", 34)
    monkeypatch.setattr("rnncheck.backends.kernel._TRIAL_STEPS", 32)
    monkeypatch.setattr("rnncheck.audit.checks.suite._LIKELY_CHUNK", 16)
    monkeypatch.setattr("rnncheck.audit.linear._SERVED_WITHOUT_DECODE", 8)
    monkeypatch.setattr(sweep, "LENGTHS", sweep.LENGTHS[:8])
    monkeypatch.setattr(sweep, "_WHOLE_CHUNKS", 64)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def audit(backend, cells="gated-delta", **options):
    report = rnncheck.compare(cells=cells, backends=backend, max_excess=5, **SMALL | options)
    return report, report.rows[0]


def skipped(row):
    return {name for name, status in row.checks.items() if status == "not checked"}


@pytest.mark.slow
def test_the_manuals_pytest_file_passes(monkeypatch):
    source = code_blocks((ROOT / "docs/test-your-kernel.md").read_text("utf-8"), "python")[0]
    source = source.replace("from my_kernels import", "from tests.backends.operators import")
    small = SMALL | {"modes": None, "key_size": 8}
    monkeypatch.setattr(sweep, "SIZES", ((3, 5),))
    monkeypatch.setattr("rnncheck.testing.assert_no_drift", lambda **given: assert_no_drift(**small | given))
    exec(source, tests := {})
    for name in ("test_no_drift", "test_sizes"):
        tests[name]()


def refuses_fp32(given):
    assert given["q"].dtype != torch.float32
    return {}


def wants_bf16(given):
    if given["q"].dtype != torch.bfloat16:
        raise TypeError("only bf16 is supported")
    return {}


def crashes_in_fp32(given):
    given["q"] @ given["k"].bfloat16().mT
    return {}


def breaks_in_fp32(given):
    if given["q"].dtype == torch.float32:
        raise ValueError("the workspace is too small")
    return {}


def one_line(check, **options):
    backend = as_backend(altered(chunked, before=check), decode=step)
    return assert_no_drift(cells="gated-delta", backends=backend, **SMALL | {"modes": None} | options)


@pytest.mark.parametrize("check", [refuses_fp32, wants_bf16])
def test_a_kernel_that_refuses_fp32_is_audited_in_bf16_and_told_so(check):
    report = one_line(check)
    assert [(row.mode, row.status) for row in report.rows] == [("bf16", "ok")]
    assert any("refuses fp32 inputs" in each.text for each in report.verdict)


@pytest.mark.parametrize(
    ("check", "modes"), [(crashes_in_fp32, None), (breaks_in_fp32, None), (refuses_fp32, "ieee,bf16")]
)
def test_a_crash_in_fp32_never_passes_nor_does_a_refusal_of_a_mode_that_was_asked_for(check, modes):
    with pytest.raises(AssertionError, match=r"ieee.*did not run \(error\)"):
        one_line(check, modes=modes)


def test_the_command_line_names_a_backend_or_a_bare_kernel(cli, tmp_path):
    (tmp_path / "my_delta.py").write_text(
        "import rnncheck\nfrom tests.backends.operators import chunked, step\n"
        "served = rnncheck.as_backend(chunked, decode=step)\n"
    )
    sizes = "--steps 12 --hidden 4 --heads 1 --draws 1 --modes ieee --device cpu --no-grad --no-timing"
    result = cli(
        f"compare --cells gated-delta --backends my_delta:served,my_delta:chunked {sizes} --max-excess 5"
    )
    assert result.exit_code == 0, result.output


STATELESS = ("initial_state", "output_final_state", "cu_seqlens")
GRADIENTS = {"gradients", "reset_gradients", "state_gradients"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "lost"),
    [
        (altered(chunked, after=lambda y, final: (y.detach(), final)), GRADIENTS),
        (altered(chunked, ["initial_state"]), {"initial_state", "split"}),
        (altered(chunked, ["output_final_state"], after=lambda y, final: y), {"final_state", "split"}),
        (altered(chunked, STATELESS), {"initial_state", "final_state", "split", "state_gradients"}),
    ],
    ids=["backward", "initial state", "final state", "outputs alone"],
)
def test_a_kernel_loses_only_the_checks_of_what_it_lacks(kernel, lost):
    report, row = audit(as_backend(kernel))
    assert report.gate.status == "pass" and skipped(row) == lost
    (coverage,) = (each.text for each in report.verdict if each.kind == "checks")
    assert all(name.replace("_", " ") in coverage.partition("Not checked")[2] for name in lost)


def ignoring(option):
    also = {"initial_state": None} if option == "cu_seqlens" else {}
    return altered(
        chunked, before=lambda given: {option: None} | (also if given.get(option) is not None else {})
    )


@pytest.mark.slow
@pytest.mark.parametrize("option", ["scale", "initial_state", "output_final_state", "cu_seqlens"])
def test_an_argument_that_is_accepted_and_ignored_is_caught(option):
    report, row = audit(as_backend(ignoring(option)), no_grad=True, reset_prob=0.0)
    assert report.gate.status == "fail" and row.wrong.startswith(f"it accepts {option} and ignores it")


@pytest.mark.slow
def test_a_backward_pass_that_drops_the_final_states_gradient_fails_unless_that_is_meant():
    kernel = altered(chunked, after=lambda y, final: (y, final.detach()))
    (failed, row), (passed, _) = (audit(as_backend(kernel, state_gradients=each)) for each in (True, False))
    assert (failed.gate.status, passed.gate.status) == ("fail", "pass")
    assert "the final S is detached" in row.wrong and row.failing_call


@pytest.mark.slow
@pytest.mark.parametrize("without", [("initial_state",), STATELESS])
def test_a_wrong_decode_kernel_fails_whatever_its_prefill_lacks(without):
    decode = altered(step, before=lambda given: {"g": given["g"].exp().bfloat16().float().log()})
    report, row = audit(as_backend(altered(chunked, without), decode), no_grad=True)
    assert report.gate.status == "fail" and row.rel_error < 1e-6 < 1e-4 < row.decode_error


def masks_after_exp(given):
    return {"g": given["g"] + torch.where(given["g"] > 0, (-8 * given["g"]).exp(), 0)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prefill", "decode", "words"),
    [
        (
            dict,
            lambda given: {"beta": given["beta"].clamp(max=1)},
            "in decode, it clamps beta to 1",
        ),
        (dict, lambda given: {"g": given["g"] + 0 * (-given["g"]).exp()}, "a step reaches -89"),
        (masks_after_exp, dict, "(?s)steep decays is not finite.*a step reaches -1[12]"),
    ],
    ids=["decode clamps", "decode overflows", "backward overflows"],
)
def test_the_corners_reach_decode_and_the_backward_pass(prefill, decode, words):
    backend = as_backend(altered(chunked, before=prefill), altered(step, before=decode))
    with pytest.raises(AssertionError, match=words):
        assert_no_drift(cells="gated-delta", backends=backend, regime="long-memory", **SMALL | {"heads": 1})


@pytest.mark.slow
def test_a_failure_comes_with_the_smallest_call_which_inputs_repeats():
    backend = as_backend(partial(chunked, carry=torch.zeros_like))
    with pytest.raises(AssertionError, match=r"B=1, T=17, K=8, V=6, .*from one chunk of 16 steps") as failure:
        assert_no_drift(cells="gated-delta", backends=backend, **SMALL)
    path = re.search(r"--inputs (\S+)", str(failure.value))[1]
    assert np.load(path)["q"].shape == (1, 17, 2, 8)
    again = partial(assert_no_drift, inputs=path, modes="ieee", device="cpu")
    again(backends=as_backend(chunked))
    with pytest.raises(AssertionError, match="wrong from step 17"):
        again(backends=backend)


def gates_in_bf16(given):
    return {"g": given["g"].bfloat16().float()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prefill", "decode", "figure"),
    [
        (lambda given: {"beta": given["beta"].clamp(max=1)}, None, "rel_error"),
        (dict, lambda given: {"beta": given["beta"].clamp(max=1)}, "decode_error"),
        (gates_in_bf16, None, "rel_error"),
        (dict, gates_in_bf16, "decode_error"),
    ],
    ids=["a corner", "a corner in decode", "excess", "excess in decode"],
)
def test_a_failure_that_no_check_shows_comes_with_a_call_that_fails_again(prefill, decode, figure):
    backend = as_backend(altered(chunked, before=prefill), decode and altered(step, before=decode))
    with pytest.raises(AssertionError) as failure:
        assert_no_drift(cells="gated-delta", backends=backend, **SMALL)
    assert "The smallest call that shows a fault" not in str(failure.value)
    path = re.search(r"--inputs (\S+)", str(failure.value))[1]
    assert np.load(path)["q"].shape[:2] == (1, 8)
    again = partial(rnncheck.compare, inputs=path, modes="ieee", device="cpu", max_excess=5, timing=False)
    right, report = again(backends=as_backend(chunked, step)), again(backends=backend)
    assert (right.gate.status, right.rows[0].failing_call, report.gate.status) == ("pass", None, "fail")
    # The file's own inputs show it, and not just the corners that every audit plants.
    row = report.rows[0]
    assert figure in row.not_finite or getattr(row, figure) > 5 * row.expected[figure]


def test_steep_decays_at_every_step_accuse_no_chunked_form():
    inputs = dict(drawn("gated-delta", batch=1, steps=8, sizes=Sizes(1, 6, 1))[1].inputs)
    inputs["g"] = inputs["g"] - 15
    report = rnncheck.compare(inputs=inputs, backends="chunk", modes="ieee", device="cpu", timing=False)
    assert report.rows[0].wrong is None


def gradient_at_64(given):
    g = given["g"]
    return {"g": g + 0.02 * (g - g.detach())} if given["k"].shape[-1] == 64 else {}


def even_keys(given):
    return {"k": given["k"] * (torch.arange(size := given["k"].shape[-1]) < size // 2 * 2)}


def square_keys(given):
    return {"scale": given["scale"] * (given["k"].shape[-1] / given["v"].shape[-1]) ** 0.5}


def tail_of_33(given):
    return {"beta": given["beta"] / 2} if given["q"].shape[1] == 33 else {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (
            gradient_at_64,
            r"T=1, K=64, V=64, from a state, the gradient of g .* only where K by V is 64 by 64",
        ),
        (even_keys, "T=1, K=7, V=13, .*a missing mask"),
        (square_keys, "takes K for V"),
        (tail_of_33, "T=33, .*a chunk that is not full"),
    ],
)
def test_the_sweep_finds_a_fault_that_the_workloads_size_hides(fault, words, monkeypatch):
    monkeypatch.setattr(sweep, "SIZES", ((7, 13), (8, 16), (64, 64)))
    report, row = audit(as_backend(altered(chunked, before=fault)), hidden=8, reset_prob=0.0, sweep=True)
    assert [name for name, status in row.checks.items() if status == "violated"] == ["sizes"]
    assert report.gate.status == "fail" and re.search(words, row.wrong), row.wrong


def test_the_sweep_keeps_heads_shared_that_come_repeated(monkeypatch):
    def shared(given):
        return {name: given[name][:, :, ::2].repeat_interleave(2, 2) for name in "qk"}

    monkeypatch.setattr(sweep, "SIZES", ((3, 5),))
    monkeypatch.setattr(sweep, "LENGTHS", (2,))
    inputs = dict(drawn("gated-delta", steps=8, sizes=Sizes(1, 4, 4))[1].inputs)
    backend = as_backend(altered(chunked, before=shared))
    report = assert_no_drift(
        inputs=inputs | shared(inputs), backends=backend, modes="ieee", device="cpu", sweep=True
    )
    assert report.rows[0].checks["sizes"] == "held"


def test_a_size_that_a_kernel_declines_is_named_and_a_crash_fails(monkeypatch):
    def only_even(error, given):
        if given["k"].shape[-1] % 2:
            raise error("odd K")
        return {}

    monkeypatch.setattr(sweep, "SIZES", ((2, 2), (3, 5)))
    monkeypatch.setattr(sweep, "LENGTHS", (1, 2))
    declining, crashing = (
        audit(as_backend(altered(chunked, before=partial(only_even, error))), sweep=True, no_grad=True)
        for error in (AssertionError, IndexError)
    )
    assert declining[0].gate.status == "pass" and "K=3, V=5" in " ".join(c.text for c in declining[0].verdict)
    assert "K=3, V=5, it fails (IndexError: odd K)" in crashing[1].wrong


def test_later_gates_that_change_earlier_bits_are_reported_and_pass():
    def by_the_last_gate(given):
        size = 1 + given["g"][:, -1:, :, None].abs()
        return {"q": given["q"] * size / size}

    report, row = audit(as_backend(altered(chunked, before=by_the_last_gate)), no_grad=True)
    assert report.gate.status == "pass" and row.prefix_invariant is False
    assert any("later inputs change the last bits" in each.text for each in report.verdict)


FLA, MODELS = "fla.ops.{}.naive", "transformers.models.{0}.modeling_{0}"
HEAD_FIRST = {"head_first": True}
OTHERS = [
    ("gated-delta", FLA.format("gated_delta_rule"), "naive_chunk_gated_delta_rule", {}),
    ("gated-delta", FLA.format("gated_delta_rule"), "naive_recurrent_gated_delta_rule", {}),
    ("mamba2", FLA.format("simple_gla"), "naive_chunk_simple_gla", {}),
    ("mamba2", FLA.format("simple_gla"), "naive_recurrent_simple_gla", {}),
    ("mamba2", FLA.format("simple_gla"), "naive_parallel_simple_gla", {}),
    ("gla", FLA.format("gla"), "naive_recurrent_gla", {}),
    ("kda", FLA.format("kda"), "naive_recurrent_kda", {}),
    ("kda", FLA.format("kda"), "naive_chunk_kda", {"multiple_of": 64}),
    ("rwkv7", FLA.format("generalized_delta_rule.dplr"), "dplr_recurrence", HEAD_FIRST),
    ("rwkv7", FLA.format("generalized_delta_rule.dplr"), "dplr_chunkwise", HEAD_FIRST | {"multiple_of": 32}),
    ("gated-delta", MODELS.format("qwen3_next"), "torch_chunk_gated_delta_rule", {}),
    ("gated-delta", MODELS.format("qwen3_next"), "torch_recurrent_gated_delta_rule", {}),
    ("kda", MODELS.format("kimi_linear"), "chunk_kimi_delta_attention", {}),
    ("kda", MODELS.format("kimi_linear"), "recurrent_kimi_delta_attention", {}),
]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("cell", "module", "name", "options"), OTHERS, ids=[each[2] for each in OTHERS])
def test_other_peoples_kernels_pass_as_they_are_and_fail_with_a_fault(cell, module, name, options):
    kernel = getattr(pytest.importorskip(module), name)
    check = partial(assert_no_drift, cells=cell, **SMALL | {"steps": 24})
    if name == "naive_chunk_kda":  # It masks after exp, so its backward pass multiplies infinity by zero.
        with pytest.raises(AssertionError, match=r"gradient of q.*\n.*reaches -2\.7"):
            check(backends=as_backend(kernel, **options))
        check = partial(check, min_log_decay=-1.2)
    check(backends=as_backend(kernel, **options))

    def gate_through_bf16(given):
        return {gate: given[gate].bfloat16().float() for gate in given.keys() & {"g", "gk"}}

    with pytest.raises(AssertionError, match="g passes through bf16"):
        faulty = as_backend(altered(kernel, before=gate_through_bf16), **options)
        check(backends=faulty, no_grad=True)
