"""Each piece of code that a verdict can print is run here, and must do what the verdict says."""

import warnings
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import rnncheck
from rnncheck import catalog
from rnncheck.formats import flags
from rnncheck.formats.modes import FLOAT_MODES, MODES, TORCHRL_MODES
from rnncheck.verdict.snippets import RUNTIME_SETTINGS
from tests.reports import TF32, found, judge, report, row, timed


def printed(backend, mode, kind="recommendation", workload=None, **fields):
    made = report(row(backend, mode, **timed(1), **fields), workload=workload, environment={"device": "cpu"})
    return found(judge(made, error_budget=1), kind)[0].code


@contextmanager
def pasted(code, opposite_of="ieee", **names):
    """The names that `code` defines. torch's flags start out set against the mode."""
    names = {"torch": torch, "rnncheck": rnncheck, "input_size": 3, "hidden_size": 4} | names
    tf32 = not MODES[opposite_of].allows_tf32
    with flags.pinned(tf32=tf32, third_party=True), warnings.catch_warnings(action="ignore"):
        torch.backends.fp32_precision = "tf32" if tf32 else "ieee"
        exec("\n".join(code), names)
        yield names


def uses_tf32(library):
    return flags.effective()[f"{library}.fp32_precision"] == "tf32"


def relative(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize("mode", ["ieee", "tf32", "tf32x3", "tf32-rn"])
@pytest.mark.parametrize(
    ("backend", "cell", "library"),
    [("cudnn", "lstm", "cudnn.rnn"), ("scan", "gru", "cuda.matmul"), ("chunk", "gla", "cuda.matmul")],
)
def test_the_flag_that_the_backend_reads_is_set(backend, cell, library, mode):
    with pasted(printed(backend, mode, cell=cell), mode):
        assert uses_tf32(library) == MODES[mode].allows_tf32


@pytest.mark.parametrize("mode", ["ieee", "tf32"])
@pytest.mark.parametrize("backend", ["scan", "cudnn", "torchrl-scan"])
@pytest.mark.parametrize("level", ["highest", "high", "medium"])
def test_torchs_getters_still_work_afterwards(backend, mode, level):
    with pasted([f"torch.set_float32_matmul_precision('{level}')", *printed(backend, mode)]):
        torch.get_float32_matmul_precision()
        library = torch.backends.cudnn if backend == "cudnn" else torch.backends.cuda.matmul
        assert library.allow_tf32 == (mode == "tf32")


@pytest.mark.parametrize("cell", ["gru", "lstm"])
@pytest.mark.parametrize("backend", [name for name, entry in catalog.BACKENDS.items() if entry.module])
def test_each_module_is_built_in_each_mode_and_runs(backend, cell):
    for name, mode in FLOAT_MODES.items():
        with pasted(printed(backend, name, cell=cell), name) as names:
            rnn = names["rnn"]
            dtype = next(rnn.parameters()).dtype
            assert type(rnn).__name__.lower().startswith(cell)
            if backend == "triton":
                assert rnn.precision == name
            else:
                assert dtype == getattr(torch, mode.library.format.dtype)
            assert rnn.float()(torch.ones(2, 3))[0].shape[-1] == 4


@pytest.mark.parametrize(("execution", "caches"), [("autocast", True), ("autocast-nocache", False)])
def test_autocast_narrows_the_products_and_not_the_weights(execution, caches):
    call = "seen = (rnn.weight_hh @ rnn.weight_hh.T).dtype, torch.is_autocast_cache_enabled()"
    with pasted(
        [line.replace("...", call) for line in printed("loop", "bf16", execution=execution)]
    ) as names:
        assert names["seen"] == (torch.bfloat16, caches) and names["rnn"].weight_hh.dtype == torch.float32


@pytest.mark.parametrize(("execution", "keeps_casts"), [("compile", False), ("compile-casts", True)])
def test_the_compiled_module_has_inductors_option(execution, keeps_casts):
    with pasted(printed("loop", "bf16", execution=execution)) as names:
        config = names["rnn"].get_compiler_config()
    assert config["emulate_precision_casts"] == keeps_casts


@pytest.mark.parametrize(
    ("cell", "sizes"), [("my-cell", {}), ("rnn-relu", {}), ("lstm", {"projection": 8}), ("gla", {"heads": 4})]
)
def test_no_class_is_pasted_for_a_cell_that_is_not_that_class(cell, sizes):
    code = printed("loop", "tf32", workload={"sizes": sizes}, cell=cell, **TF32)
    assert code == ['torch.set_float32_matmul_precision("high")']


@pytest.mark.parametrize("mode", TORCHRL_MODES)
@pytest.mark.parametrize("backend", ["pad", "scan", "triton"])
def test_torchrls_lines_set_collection_and_training(backend, mode):
    modules = pytest.importorskip("torchrl.modules")
    tensordict = pytest.importorskip("tensordict")
    if backend == "triton":
        pytest.importorskip("triton")
    with pasted(printed(f"torchrl-{backend}", mode), mode) as names:
        module = modules.LSTMModule(3, 4, in_key="x", out_key="y", **names["options"])
        assert module.recurrent_backend == backend
        assert backend != "triton" or module.recurrent_matmul_precision == mode
        assert backend == "pad" or uses_tf32("cuda.matmul") == (mode == "tf32")

        # A collector's step calls torch's own LSTM, which follows cuDNN's flag on a GPU.
        calls = []
        module.lstm.register_forward_pre_hook(
            lambda lstm, _: calls.append((type(lstm), uses_tf32("cudnn.rnn")))
        )
        module(
            tensordict.TensorDict({"x": torch.ones(2, 3), "is_init": torch.ones(2, 1, dtype=torch.bool)}, 2)
        )
    assert calls == [(nn.LSTM, mode == "tf32")]


@pytest.mark.parametrize(("backend", "nearest"), [("cudnn", "pad"), ("scan", "scan"), ("triton", "triton")])
def test_torchrls_nearest_setting_is_no_less_exact(backend, nearest):
    with pasted(printed(backend, "fp16x3", "alternative")) as names:
        assert names["options"]["recurrent_backend"] == nearest
        assert not uses_tf32("cudnn.rnn")


class Wrapped(nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.rnn, self.head = rnn, nn.Linear(8, 8)

    def forward(self, x):
        return (self.head(self.rnn(x)[0]),)


@pytest.mark.parametrize("is_bare", [True, False], ids=["bare", "in a model"])
@pytest.mark.parametrize(
    "kind", [nn.GRU, nn.LSTM, nn.GRUCell, nn.LSTMCell, nn.RNNCell, rnncheck.nn.GRU, rnncheck.nn.LSTM]
)
def test_torchs_int8_lines_quantise_the_rnn_and_nothing_else(kind, is_bare):
    torch.manual_seed(0)
    model, x = kind(8, 8) if is_bare else Wrapped(kind(8, 8)), torch.randn(5, 8)
    if issubclass(kind, nn.RNNBase):
        x = x[:, None]
    expected = model(x)[0].detach()
    with pasted(printed("torch-cpu", "int8"), model=model) as names:
        small = names["model"]
        assert 1e-4 < relative(small(x)[0].detach(), expected) < 5e-2
    assert "quantized" in type(small if is_bare else small.rnn).__module__
    assert is_bare or type(small.head) is nn.Linear


@pytest.mark.slow
def test_onnx_runtimes_lines_run_on_torchs_default_export(tmp_path, monkeypatch):
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    model, x = nn.LSTM(32, 32).eval(), torch.randn(3, 1, 32)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (x,), "model.onnx", input_names=["x"], verbose=False)
    assert (tmp_path / "model.onnx.data").stat().st_size > 0
    for mode, least, most in (("ieee", 0, 1e-6), ("int8", 1e-4, 0.2)):
        with pasted(printed("onnxruntime", mode)) as names:
            y = torch.from_numpy(names["session"].run(None, {"x": x.numpy()})[0])
        assert least <= relative(y, model(x)[0].detach()) < most
    assert "DynamicQuantizeLSTM" in {node.op_type for node in onnx.load("int8.onnx").graph.node}


def test_every_runtimes_lines_are_run_above():
    assert set(RUNTIME_SETTINGS) == {("onnxruntime", "ieee"), ("onnxruntime", "int8"), ("torch-cpu", "int8")}


@pytest.mark.slow
def test_the_options_that_rank_a_files_rnns_do_so(cli):
    torch.save(nn.ModuleDict({name: nn.GRU(4, 4) for name in "ab"}).state_dict(), "model.pt")
    line = "compare --weights model.pt --module all --device cpu --batch 2 --steps 8 --draws 1 --no-grad"

    def ranking(options):
        assert cli(f"{line} --no-timing --no-long-episode --json r.json {options}").exit_code == 0
        return found(rnncheck.Report.load("r.json"), "ranking")[0]

    ranked = ranking(*ranking("--backends torch-cpu --modes ieee").code)
    assert ranked.values["worst"] in "ab" and len(ranked.rows) == 2
