"""`rnncheck lm`: its text, its gate, its outputs, and what it refuses."""

import heapq
import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

import rnncheck
from rnncheck.lm import decoding
from rnncheck.lm import model as loading
from tests.lm.families import small, tokens
from tests.reports import found

SHORT = "--prompt-tokens 6 --steps 8 --batch 2 --device cpu"
TEXT = "The state of a recurrent layer is all that it remembers.\nIt is stored between steps.\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A small Mamba-2 with a tokenizer of bytes, and a text beside it."""
    folder = tmp_path_factory.mktemp("model")
    small("mamba2", vocab_size=256, num_hidden_layers=2, initializer_range=0.5).save_pretrained(folder)
    import tokenizers
    import transformers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    (folder / "sample.txt").write_text(TEXT)
    return folder


@pytest.fixture
def lm(cli, folder):
    return lambda options="", model=folder: cli(f"lm {model} --text {folder}/sample.txt {SHORT} {options}")


def saved(name="report.json"):
    return rnncheck.Report.load(name)


def test_max_kl_chooses_among_the_default_formats_and_holds_those_that_are_named(lm, cli):
    assert lm("--json report.json").exit_code == 0
    kl = {row.state_dtype: row.logit_kl for row in saved().rows}
    assert list(kl) == ["fp32", "fp16", "bf16", "int16", "int8", "fp8"]
    limit = (max(kl["fp16"], kl["int16"]) * min(kl["int8"], kl["fp8"])) ** 0.5

    assert lm(f"--max-kl {limit} --json search.json").exit_code == 0 == cli("gate search.json").exit_code
    assert "fp16" in [key.state_dtype for key in found(saved("search.json"), "recommendation")[0].rows]
    assert lm(f"--max-kl {limit} --state-dtypes int8,fp16 --json named.json").exit_code == 1
    assert [(each.state_dtype, each.metric) for each in saved("named.json").gate.findings] == [
        ("int8", "logit_kl")
    ]
    assert lm("--max-kl 1e-30 --json none.json").exit_code == 1
    assert found(saved("none.json"), "recommendation")[0].values["state_dtype"] == "fp32"


def test_a_baseline_holds_a_kl_far_below_the_usual_floor(lm, cli):
    assert lm("--state-dtypes fp32,fp16 --json base.json").exit_code == 0
    assert lm("--state-dtypes fp32,fp16 --baseline base.json").exit_code == 0
    report = json.loads(Path("base.json").read_text())
    before = report["rows"][1]["logit_kl"]
    assert 1e-10 < before < 5e-7
    for kl, code in ((before * 2, 0), (before * 3, 1), (None, 3)):
        report["rows"][1]["logit_kl"] = kl
        Path("now.json").write_text(json.dumps(report))
        assert cli("gate now.json --baseline base.json").exit_code == code
        assert ("logit_kl went from" in cli("diff base.json now.json").output) == (code != 3)
    assert cli("gate now.json --max-kl 1").exit_code == 3
    other = lm("--state-dtypes fp32,fp16 --baseline base.json --prompt-tokens 7")
    assert other.exit_code == 2 and "another workload" in other.output


@pytest.mark.slow
def test_every_output_has_the_figures(lm):
    outputs = "--html page.html --junit junit.xml --csv rows.csv --markdown summary.md"
    assert lm(f"--state-dtypes fp16,int8 --max-kl 0 --details {outputs}").exit_code == 1
    page = Path("page.html").read_text()
    assert page.count("<img") == 2 and "float64" not in page
    assert len(ElementTree.parse("junit.xml").findall(".//failure")) == 2
    assert (
        "layer_kl.1" in Path("rows.csv").read_text() and "KL with one layer" in Path("summary.md").read_text()
    )


def test_a_function_by_name_and_a_text_from_windows_give_the_same_figures(lm):
    Path("mine.py").write_text("def Half(state):\n    return state.half()\n")
    Path("windows.txt").write_bytes(b"\xef\xbb\xbf" + TEXT.replace("\n", "\r\n").encode())
    assert lm("--state-dtypes fp16 --steps 30 --json report.json").exit_code == 0
    assert lm("--state-dtypes mine:Half --steps 30 --text windows.txt --json own.json").exit_code == 0
    assert saved("own.json").workloads[0].inputs_hash == saved().workloads[0].inputs_hash
    assert saved("own.json").rows[0].logit_kl == pytest.approx(saved().rows[0].logit_kl, rel=0.1)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--steps 500", "too short: it has 85 tokens"),
        ("--steps 90000000", "the limit is"),
        ("--text missing.txt", "cannot read the text"),
        ("--prompt-tokens 0", "from 1 up"),
        ("--state-dtypes int4", "unknown state dtype"),
        ("--state-dtypes nowhere:function", "cannot load the state dtype"),
        ("--state-dtypes torch:sum", "must return the state"),
        ("--state-every 0", "--state-every"),
        ("--state-every 9", "cannot exceed"),
        ("--dtype int8", "unknown dtype"),
        ("--config code.toml", "may not run"),
        ("--json {folder}/config.json", "config.json"),
    ],
)
def test_bad_options_get_one_error(lm, folder, options, words):
    Path("code.toml").write_text('[matrix]\nstate_dtypes = ["os:system"]\n')
    result = lm(options.format(folder=folder))
    assert result.exit_code == 2 and words in result.output and (folder / "config.json").exists()


def test_a_folders_code_runs_only_when_asked(lm, folder):
    shutil.copytree(folder, "own")
    Path("own/code.py").write_text("open('ran', 'w').close()\n")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "code.C", "AutoModelForCausalLM": "code.M"}}
    Path("own/config.json").write_text(json.dumps(config))
    result = lm(model="own")
    assert result.exit_code == 2 and "--trust-remote-code" in result.output and not Path("ran").exists()


def test_a_folder_that_lacks_something_is_refused(lm, folder):
    shutil.copytree(folder, "bare", ignore=shutil.ignore_patterns("token*"))
    assert "tokenizer" in (result := lm(model="bare")).output and result.exit_code == 2
    shutil.copytree(folder, "deep")
    config = json.loads((folder / "config.json").read_text())
    config |= {"num_hidden_layers": 3, "layer_types": None}
    Path("deep/config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not None}))
    assert "of the model's weights" in lm(model="deep").output
    assert "no folder" in lm(model="./nowhere").output


def test_a_checkpoint_with_a_vision_tower_gives_its_language_models_figures(tmp_path):
    text = small("qwen3_5_text")
    import transformers

    vision = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16, "out_hidden_size": 32}
    config = transformers.Qwen3_5Config(text_config=text.config.to_dict(), vision_config=vision)
    whole = transformers.Qwen3_5ForConditionalGeneration(config)
    whole.save_pretrained(tmp_path)
    options = {"state_dtypes": "fp8", "max_kl": 1, "device": "cpu"}
    loaded, live = (rnncheck.compare_lm(model, tokens(1, 12), **options) for model in (tmp_path, whole))
    assert (
        loaded.rows[0].logit_kl == pytest.approx(live.rows[0].logit_kl, rel=0.05) and not live.rows[0].wrong
    )


def test_what_does_not_fit_in_memory_is_refused_before_it_is_tried(lm, monkeypatch):
    monkeypatch.setattr(decoding, "host_bytes", lambda: 1000)
    assert "the caches do not fit in memory" in lm().output
    monkeypatch.setattr(loading, "host_bytes", lambda: 1000)
    assert "the model does not fit in memory" in (result := lm()).output and result.exit_code == 2


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (tokens()[0], r"\[B, T\]"),
        (tokens() / 2, r"\[B, T\]"),
        (tokens() + 60, "knows only 64"),
        (tokens(2, 8), "too short"),
    ],
)
def test_bad_tokens_get_one_error(given, words):
    with pytest.raises(rnncheck.InputError, match=words):
        rnncheck.compare_lm(small("mamba2"), given, prompt_tokens=8)


def test_compare_lm_saves_its_report_and_replaces_no_file_that_it_reads(folder, tmp_path):
    options = {"text": folder / "sample.txt", "prompt_tokens": 4, "steps": 2, "batch": 1, "device": "cpu"}
    report = rnncheck.compare_lm(folder, json=tmp_path / "report.json", state_dtypes="int8", **options)
    assert saved(tmp_path / "report.json").rows == report.rows
    with pytest.raises(rnncheck.InputError, match=r"sample\.txt"):
        rnncheck.compare_lm(folder, json=folder / "sample.txt", **options)
    assert (folder / "sample.txt").read_text() == TEXT


def test_a_model_without_a_recurrent_layer_is_refused():
    with pytest.raises(rnncheck.InputError, match="llama has no recurrent layer"):
        rnncheck.compare_lm(small("llama"))
    with pytest.raises(rnncheck.InputError, match="must be transformers'"):
        rnncheck.compare_lm(torch.nn.GRU(2, 2))


@pytest.mark.slow
def test_in_a_trained_model_one_layer_holds_the_damage(shared):
    pytest.importorskip("transformers")
    text = torch.tensor(list(Path(heapq.__file__).read_bytes()[1536 : 1536 + 480]))[None]
    report = rnncheck.compare_lm(
        shared / "data/tiny_qwen3_5", text, prompt_tokens=256, state_dtypes="int8", max_kl=1
    )
    (row,) = report.rows
    assert row.layer_kl["2"] > 0.9 * sum(row.layer_kl.values()) and row.state_bytes == 3 * 4 * 32 * (32 + 4)
