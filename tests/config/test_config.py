import random
import re
from pathlib import Path

import pytest

from rnncheck import InputError, limits
from rnncheck.config.load import build_config
from rnncheck.formats.modes import MODES

CLEAN = """
[[workloads]]
name = "a"
hidden = 8
regime = "long-memory"
[[workloads]]
name = "b"
hidden = 16
[matrix]
modes = ["ieee", "tf32"]
backends = ["cudnn"]
[[gate.thresholds]]
mode = ["tf32"]
max_rel_error = 1e-3
max_gain = 1e-4
[[gate.thresholds]]
max_rel_error = 1e-2
"""


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        file = tmp_path / "c.toml"
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return build_config(file, **options)

    return read


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("tf32", "TF32").replace("cudnn", " cuDNN").replace("long-memory", "Long-Memory"),
        CLEAN.replace('["ieee", "tf32"]', '"ieee, tf32, ieee,"').replace('["tf32"]', '"tf32"'),
        CLEAN.replace('["ieee", "tf32"]', '["ieee, tf32"]'),
        CLEAN.replace("1e-3", '"0.001"').replace("= 8", "= 8.0"),
    ],
    ids=["bom", "crlf", "case", "string-list", "list-of-one-string", "numbers"],
)
def test_a_config_as_people_save_it_reads_like_a_clean_one(read, text):
    assert read(text) == read(CLEAN)


def test_any_spelling_of_a_list_gives_its_distinct_names_in_order():
    rng = random.Random(0)
    for _ in range(100):
        names = rng.choices(list(MODES), k=rng.randint(1, 9))
        typed = [" " * rng.randint(0, 2) + rng.choice([str.upper, str.title, str])(name) for name in names]
        given = rng.choice([typed, tuple(typed), " ,".join(typed)])
        assert build_config(None, modes=given).matrix.modes == list(dict.fromkeys(names))


def test_presets_wait_for_the_device_and_func_grad_expands():
    matrix = build_config(None, modes="Fast,auto", executions="func-grad, func-grad-inside,vmap").matrix
    assert matrix.modes == ["fast", "auto"]
    assert matrix.executions == ["func-grad-inside", "func-grad-outside", "vmap"]


def test_options_override_every_workload_and_replace_a_limit_wherever_it_is(read):
    config = read(CLEAN, hidden=4, modes="tf32", max_rel_error=0.5, no_grad=True, seed=None)
    assert [(w.name, w.hidden) for w in config.workloads] == [("a", 4), ("b", 4)]
    assert (config.matrix.modes, config.matrix.backends) == (["tf32"], ["cudnn"])
    assert (config.run.grad, config.run.timing) == (False, True)
    assert [(t.selectors, t.limits) for t in config.gate.thresholds] == [
        ({"mode": ["tf32"]}, {"max_gain": 1e-4}),
        ({}, {"max_rel_error": 0.5}),
    ]


def test_a_limit_of_zero_is_a_limit():
    assert build_config(None, max_gain=0).gate.thresholds[0].limits == {"max_gain": 0}


def test_paths_in_a_file_are_relative_to_it_and_options_are_not(read, tmp_path):
    text = '[workloads]\nweights = "m/w.pt"\ninputs = "x.npz"\n[gate]\nbaseline = "b.json"\nmax_slowdown = 2'
    config = read(text, inputs=Path("y.npz"))
    assert config.workloads[0].weights == str(tmp_path / "m/w.pt")
    assert config.workloads[0].inputs == "y.npz"
    assert config.gate.baseline == str(tmp_path / "b.json")
    cleared = read(text, no_baseline=True).gate
    assert (cleared.baseline, cleared.max_slowdown) == (None, None)


def test_code_is_named_by_options_only(read):
    assert build_config(None, backends="LOOP, my.Kernels:Run").matrix.backends == ["loop", "my.Kernels:Run"]
    with pytest.raises(InputError, match="may not run"):
        read('[matrix]\nbackends = ["my.kernels:run"]')


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[gate.thresholds]]\nmax_rel_eror = 1", "Did you mean 'max_rel_error'?"),
        ("[[gate.thresholds]]\nmax-gain = 1", "Did you mean 'max_gain'?"),
        ("[[gate.thresholds]]\nmodes = 'tf32'\nmax_gain = 1", "Did you mean 'mode'?"),
        ("[gate]\nmax_rel_error = 1", "belongs in [[gate.thresholds]]"),
        ("[[thresholds]]\nmax_rel_error = 1", "belongs in [gate]"),
        ("[workload]\nbatch = 1", "Did you mean 'workloads'?"),
        ("[[gate.thresholds]]\nmode = 'tf32'", "sets no limit"),
        ("[[gate.thresholds]]\nmode = 'fast'\nmax_gain = 1", "is a preset"),
        ("[[gate.thresholds]]\nmode = []\nmax_gain = 1", "the list is empty"),
        ("[[gate.thresholds]]\nmax_gain = nan", "max_gain: should be a finite number"),
        ("[[gate.thresholds]]\nmax_gain = inf", "max_gain: should be a finite number"),
        ("[[gate.thresholds]]\nmax_gain = true", "not true or false"),
        ("[[gate.thresholds]]\nmax_changed_actions = 5", "from 0 to 1"),
        ("[[gate.thresholds]]\nmin_train_speedup = 2", "speedup_over"),
        ("[[workloads]]\n[[workloads]]\nbatch = 0", "workloads[2].batch"),
        ("[[workloads]]\nname = 'a'\n[[workloads]]\nname = 'a'", "two workloads are named 'a'"),
        ("# nothing", "sets nothing"),
        ("workloads = []", "at least 1"),
        ("matrix = 3", "should be a table"),
        ("[matrix]\nbackends = 'tritn'", "Did you mean 'triton'?"),
        ("[matrix]\nmodes = [32]", "expected names"),
        ("[matrix\n", "not valid TOML"),
        ("a = " + "[" * 5000, "not valid TOML"),
        (CLEAN.encode("utf-16"), "Save it as UTF-8"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_config_gets_a_message_with_its_cause(read, text, message):
    with pytest.raises(InputError, match=r"c\.toml.*" + re.escape(message)):
        read(text)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"modes": "tf23"}, "--modes: unknown mode 'tf23'. Did you mean 'tf32'?"),
        ({"hidden": limits.HIDDEN + 1}, f"--hidden: should be less than or equal to {limits.HIDDEN}"),
        ({"max_rel_error": float("nan")}, "--max-rel-error: should be a finite number"),
        ({"max_gain": -1}, "--max-gain: should be greater"),
        ({"backends": "CUDDN"}, "Did you mean 'cudnn'?"),
        ({"baseline": ""}, "--baseline"),
        ({"hiden": 3}, "Did you mean 'hidden'?"),
        ({"time_major": True, "layout": "batch-first"}, "contradicts"),
        ({"no_grad": True, "grad": True}, "contradicts"),
        ({"no_baseline": True, "baseline": "b.json"}, "contradict"),
    ],
    ids=str,
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(InputError, match=re.escape(message)):
        build_config(None, **options)


def test_a_file_past_the_limit_or_absent_is_refused(read, monkeypatch, tmp_path):
    with pytest.raises(InputError, match="cannot read the config"):
        build_config(tmp_path / "absent.toml")
    monkeypatch.setattr(limits, "TEXT_BYTES", len(CLEAN) - 1)
    with pytest.raises(InputError, match="larger than the limit"):
        read(CLEAN)


def test_no_one_letter_slip_in_a_key_goes_unnoticed(read):
    for match in re.finditer(r"^\[*([\w.]+)", CLEAN, re.MULTILINE):
        for at in range(*match.span(1)):
            with pytest.raises(InputError):
                read(CLEAN[:at] + "q" + CLEAN[at + 1 :])


def test_a_config_cannot_name_code_as_its_head(tmp_path):
    (tmp_path / "c.toml").write_text("[[workloads]]\nhead = 'mine:head'")
    with pytest.raises(InputError, match="head names code"):
        build_config(tmp_path / "c.toml")
