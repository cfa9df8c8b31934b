import json
import threading

import pytest
import torch

import rnncheck
from rnncheck.formats import flags
from rnncheck.formats.flags import VARIABLE, resolve
from tests.support import python

CALLERS = [
    "pass",
    "B.fp32_precision = 'ieee'",
    "B.fp32_precision = 'tf32'",
    "B.cudnn.fp32_precision = 'ieee'",
    "B.cuda.matmul.fp32_precision = 'tf32'",
    "B.cudnn.rnn.fp32_precision = 'ieee'",
    "B.cuda.matmul.allow_tf32 = True; B.cudnn.allow_tf32 = False",
    "torch.set_float32_matmul_precision('high')",
    "torch.set_float32_matmul_precision('medium')",
    "torch.set_float32_matmul_precision('high'); B.cuda.matmul.fp32_precision = 'ieee'",
    "B.cudnn.enabled = False",
]

# Each caller runs in a forked child, since some of torch's initial state cannot be set again.
SCRIPT = """
import json, os, sys, torch, rnncheck
from rnncheck.formats.flags import pinned, pinned_cublas
B = torch.backends
NAMES = ["torch.get_float32_matmul_precision()", "B.cuda.matmul.allow_tf32"]
NAMES += ["B.cudnn.allow_tf32", "B.cudnn.enabled"]
NAMES += [f"B{n}.fp32_precision" for n in ("", ".cudnn", ".cuda.matmul", ".cudnn.rnn", ".mkldnn.matmul")]

def attempt(name):
    try:
        return eval(name)
    except RuntimeError:
        return "raises"

def read():
    return {name: attempt(name) for name in NAMES}

def child(caller, pin):
    if os.fork():
        return os.wait()
    exec(caller)
    seen = {"inside": [], "auto": rnncheck.get_recurrent_matmul_precision()}
    for tf32 in (False, True) if pin else ():
        try:
            of_all = pinned(tf32=tf32, third_party=pin == "user")
            with pinned_cublas(tf32=tf32) if pin == "cublas" else of_all:
                seen["inside"].append(read())
                raise KeyError
        except KeyError:
            pass
    seen["after"] = read()
    B.fp32_precision = "tf32" if B.fp32_precision == "ieee" else "ieee"
    seen["later"] = read()
    print(json.dumps([caller, pin, seen]), flush=True)
    os._exit(0)

rnncheck.get_recurrent_matmul_precision
for caller in sys.argv[1:]:
    for pin in ("", "own", "user", "cublas"):
        child(caller, pin)
"""


@pytest.mark.slow
def test_flags_are_pinned_and_come_back_whichever_way_they_were_set():
    done = python("-c", SCRIPT, *CALLERS, CUDA_VISIBLE_DEVICES="")
    seen = {(caller, pin): found for caller, pin, found in map(json.loads, done.stdout.splitlines())}
    assert len(seen) == 4 * len(CALLERS), done.stderr
    for caller in CALLERS:
        untouched, own, third_party, cublas = (seen[caller, pin] for pin in ("", "own", "user", "cublas"))
        assert own["after"] == third_party["after"] == cublas["after"] == untouched["after"], caller
        assert own["later"] == third_party["later"] == cublas["later"] == untouched["later"], caller
        assert [inside["B.cuda.matmul.fp32_precision"] == "tf32" for inside in cublas["inside"]] == [
            False,
            True,
        ]
        assert own["auto"] == "ieee"
        for inside, wanted in zip(own["inside"] + third_party["inside"], ["ieee", "tf32"] * 2, strict=True):
            assert inside["B.cuda.matmul.fp32_precision"] == inside["B.cudnn.rnn.fp32_precision"] == wanted
            assert inside["B.cuda.matmul.allow_tf32"] is (wanted == "tf32")
            assert (inside["B.mkldnn.matmul.fp32_precision"], inside["B.cudnn.enabled"]) == ("ieee", True)
        assert not any("raises" in inside.values() for inside in third_party["inside"]), caller
        for inside in cublas["inside"]:
            assert all(
                untouched["after"][name] == "raises"
                for name in inside
                if inside[name] == "raises" and "cudnn" not in name
            ), caller


@pytest.fixture
def ampere(monkeypatch):
    monkeypatch.setattr(flags, "has_tf32", lambda device: True)
    monkeypatch.delenv(VARIABLE, raising=False)
    with flags.pinned(tf32=False, third_party=True):
        yield
    rnncheck.set_recurrent_matmul_precision(None)


@pytest.mark.parametrize(("level", "mode"), [("highest", "ieee"), ("high", "tf32x3"), ("medium", "tf32")])
def test_auto_follows_torch(ampere, level, mode):
    torch.set_float32_matmul_precision(level)
    assert rnncheck.get_recurrent_matmul_precision() == mode


def test_another_thread_neither_sees_nor_undoes_a_pinned_product(ampere):
    seen = []

    def other():
        seen.append(rnncheck.get_recurrent_matmul_precision())

    def pinning():
        with flags.pinned_cublas(tf32=False):
            seen.append("pinned")

    threads = [threading.Thread(target=job) for job in (other, pinning)]
    with flags.pinned_cublas(tf32=True):
        for thread in threads:
            thread.start()
            thread.join(0.05)
        assert seen == []
    for thread in threads:
        thread.join()
    assert sorted(seen) == ["ieee", "pinned"]


def test_auto_resolves_when_mixed_flags_make_torchs_getter_raise(ampere):
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    assert rnncheck.get_recurrent_matmul_precision() == "tf32x3"


def test_a_precision_that_a_later_torch_may_add_is_not_taken_for_ieee(ampere, monkeypatch):
    """No torch has such a value yet, so one of its getter's answers is renamed."""
    read, write = flags._get, flags._set
    monkeypatch.setattr(flags, "_get", lambda *node: read(*node).replace("tf32", "novel"))
    monkeypatch.setattr(flags, "_set", lambda *names: write(*names[:2], names[2].replace("novel", "tf32")))
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    with flags.pinned_cublas(tf32=False):
        assert torch.backends.cuda.matmul.fp32_precision == "ieee"
    found = flags.effective()
    assert (found["cuda.matmul.fp32_precision"], found["float32_matmul_precision"]) == ("novel", "high")


def test_sums_in_fp16_are_forbidden_for_our_products_alone(request):
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False))
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    with pytest.raises(KeyError), flags.pinned_cublas(tf32=False):
        assert not torch.backends.cuda.matmul.allow_fp16_accumulation
        raise KeyError
    assert torch.backends.cuda.matmul.allow_fp16_accumulation


def test_an_explicit_mode_beats_the_setter_beats_the_variable_beats_torch(ampere, monkeypatch):
    torch.set_float32_matmul_precision("high")
    for unset in ("", " Auto "):
        monkeypatch.setenv(VARIABLE, unset)
        assert rnncheck.get_recurrent_matmul_precision() == "tf32x3"
    monkeypatch.setenv(VARIABLE, " FAST ")
    assert rnncheck.get_recurrent_matmul_precision() == "tf32"
    for clear in (None, "auto"):
        rnncheck.set_recurrent_matmul_precision("ieee")
        assert rnncheck.get_recurrent_matmul_precision() == "ieee"
        assert resolve("bf16", torch.device("cpu")).name == "bf16"
        rnncheck.set_recurrent_matmul_precision(clear)
        assert rnncheck.get_recurrent_matmul_precision() == "tf32"


def test_wrong_names_list_the_right_ones(ampere, monkeypatch):
    with pytest.raises(rnncheck.InputError, match="ieee, tf32, tf32x3"):
        rnncheck.set_recurrent_matmul_precision("tf64")
    monkeypatch.setenv(VARIABLE, "quick")
    with pytest.raises(rnncheck.InputError, match=r"TORCHRL_RNN_PRECISION.*high-prec"):
        rnncheck.get_recurrent_matmul_precision()


@pytest.mark.parametrize(
    ("kind", "capability", "hip", "modes"),
    [
        ("cuda", (8, 0), None, ["tf32", "tf32x3"]),
        ("cuda", (7, 5), None, ["ieee", "ieee"]),
        ("cuda", (9, 4), "6.2", ["ieee", "ieee"]),
        ("cpu", (9, 0), None, ["ieee", "ieee"]),
    ],
)
def test_presets_depend_on_the_device(monkeypatch, kind, capability, hip, modes):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.version, "hip", hip)
    assert [resolve(name, torch.device(kind)).name for name in ("fast", "high-prec")] == modes


@pytest.mark.parametrize("level", ["highest", "high", "medium"])
@pytest.mark.parametrize("choice", [None, "fast", "high-prec", "tf32x3"])
def test_torchrl_resolves_alike(level, choice):
    theirs = pytest.importorskip("torchrl.modules")
    with flags.pinned(tf32=False, third_party=True):
        torch.set_float32_matmul_precision(level)
        answers = []
        for library in (rnncheck, theirs):
            library.set_recurrent_matmul_precision(choice)
            answers.append(library.get_recurrent_matmul_precision())
            library.set_recurrent_matmul_precision(None)
    assert answers[0] == answers[1]
