import json

import pytest

from rnncheck.audit.survey import survey
from tests.support import python


@pytest.mark.slow
def test_with_no_gpu_it_says_what_is_emulated_and_what_overrides_what():
    variables = {"CUDA_VISIBLE_DEVICES": "", "TORCHRL_RNN_PRECISION": " Fast", "NVIDIA_TF32_OVERRIDE": "0"}
    done = python("-m", "rnncheck", "device-info", "--probe", "--json", "-", COLUMNS="80", **variables)
    found = json.loads(done.stdout)
    status = {(entry["backend"], entry["mode"]): entry["status"] for entry in found["backends"]}
    assert [status["scan", "ieee"], status["triton", "tf32"], status["torchrl-triton", "ieee"]] == [
        "available",
        "emulated",
        "unavailable",
    ]
    assert (set(found["presets"].values()), found["auto_decided_by"]) == ({"ieee"}, "TORCHRL_RNN_PRECISION")
    warnings = " ".join(found["warnings"])
    assert all(
        words in warnings
        for words in ("a step loop disagree", "NVIDIA_TF32_OVERRIDE=0 keeps", "makes auto ieee")
    )
    assert {probe["backend"] for probe in found["probes"] if probe["rounding_hh"]} == {"loop"}
    assert "Backends and modes" in done.stderr and max(map(len, done.stderr.splitlines())) <= 80


@pytest.mark.slow
def test_by_default_it_fills_one_screen_and_imports_no_optional_library():
    done = python("-X", "importtime", "-m", "rnncheck", "device-info", COLUMNS="80")
    lines = done.stdout.splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 80
    assert {"scan", "cudnn", "triton", "auto"} <= {line.split()[0] for line in lines if line.strip()}
    assert all(line.startswith("import time:") for line in done.stderr.splitlines())
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert not imported & {"torchrl", "transformers", "fla", "onnxruntime", "torch._dynamo"}


@pytest.mark.gpu
def test_the_probe_finds_each_librarys_habits():
    machine = survey("cuda", probe=True)
    seen = {(p.backend, p.mode, p.hidden, p.resets): (p.rounding_hh, p.bits_hh) for p in machine.probes}
    assert seen["triton", "tf32", 256, True] == ("truncate", 10)
    assert seen["loop", "tf32", 256, False] == seen["cudnn", "tf32", 256, False] == ("nearest", 10)
    assert seen["cudnn", "tf32", 128, False] == seen["cudnn", "ieee", 256, False] == ("exact", 23)
    assert seen["cudnn", "bf16", 256, False] == ("nearest", 10)
    assert machine.environment.driver and machine.presets["fast"] == "tf32"
