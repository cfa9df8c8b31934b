"""The part of docs/your-model.md on deployed models, run as it is written."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from rnncheck.loaders.checkpoint import load_network
from rnncheck.loaders.inputs import load_feed
from rnncheck.loaders.inventory import inventory
from rnncheck.verdict.snippets import RUNTIME_SETTINGS
from tests.deployed import saturates, silero_file
from tests.examples.manual import code_blocks, section
from tests.support import python

onnxruntime = pytest.importorskip("onnxruntime")
ROOT = Path(__file__).parents[2]


def blocks(language):
    return "\n".join(code_blocks(section("your-model", "Audit a deployed model"), language))


def run_commands(cli, folder, speech, minutes, count=None):
    """Their outputs, with another file of speech or another length of stream."""
    silero_file("silero_vad.onnx")
    shutil.copytree(ROOT / "examples", folder / "examples")
    outputs = []
    for program, *arguments in map(shlex.split, blocks("sh").splitlines()[:count]):
        if program == "python":
            result = python(arguments[0], str(speech), minutes or arguments[2], cwd=folder)
            assert result.returncode == 0, result.stderr
        else:
            result = cli("", *arguments)
            assert result.exit_code == 0, result.output
        outputs.append(" ".join(result.stdout.split()))
    return outputs, json.loads((folder / "report.json").read_text())["rows"]


@pytest.mark.slow
def test_ten_minutes_of_speech(cli, tmp_path, shared):
    # Where int8 sums saturate, the page's figures do not hold, and its last command takes minutes.
    count = -1 if saturates("onnxruntime") else None
    outputs, (exact, small) = run_commands(cli, tmp_path, shared / "data/speech.npz", None, count)
    assert "18750 frames" in outputs[0] and "every 8192 frames" in outputs[0]
    assert exact["rel_error"] < 1e-6 and exact["wrong"] is None
    if not saturates("onnxruntime"):
        assert (small["trend"], small["stream_trend"], small["wrong"]) == ("flat", "flat", None)
        assert [small["rel_error"], small["stream_rel_error"]] == pytest.approx([4.1e-2] * 2, rel=0.03)
        assert "largest source is the weights' rounding: removing it leaves 18%" in outputs[3]
        assert "per_channel=True" in outputs[3] and "leaves 1.5e-2" in outputs[3]


@pytest.mark.slow
def test_the_commands_run_without_the_speech(cli, tmp_path):
    np.savez(tmp_path / "noise.npz", inputs=np.random.default_rng(0).random((2, 20, 128), np.float32) / 4)
    outputs, rows = run_commands(cli, tmp_path, tmp_path / "noise.npz", "0.032")
    assert "16k/decoder.rnn" in outputs[1] and "stateN" in outputs[1]
    assert [(row["backend"], row["mode"], row["status"]) for row in rows] == [
        ("onnxruntime", "ieee", "ok"),
        ("onnxruntime", "int8", "ok"),
    ]
    assert "Fed frame by frame" in outputs[2] and "onnxruntime.InferenceSession" in outputs[2]
    assert "weights' rounding" in outputs[3]


def test_audio_becomes_the_graphs_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(blocks("python"), {"np": np, "audio": np.random.default_rng(0).random(512 * 9, np.float32) - 0.5})
    feed = load_feed("audio.npz", load_network(silero_file("silero_vad.onnx"), "16k"))
    assert feed.x.shape == (1, 9, 128) and feed.resets is None


@pytest.mark.parametrize("name", ["silero_vad.onnx", "silero_vad_16k_sequence.onnx"])
def test_the_printed_settings_quantise_the_rnn(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    shutil.copyfile(silero_file(name), "model.onnx")
    for mode in ("ieee", "int8"):
        exec("\n".join(RUNTIME_SETTINGS["onnxruntime", mode]), {"onnxruntime": onnxruntime})
    assert {rnn["dtype"] for rnn in inventory("int8.onnx")["rnns"]} == {"int8"}
