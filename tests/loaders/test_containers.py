import contextlib
import enum
import io
import itertools
import os
import pickle
import random
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close

from rnncheck import limits
from rnncheck.errors import InputError
from rnncheck.loaders.checkpoint import load_network, module_names
from rnncheck.loaders.inputs import input_width, is_recording


class Calls:
    """Unpickling this calls a function."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("zipped", [True, False])
def test_no_pickle_runs_code(tmp_path, zipped):
    marker, path = tmp_path / "marker", tmp_path / "w.pt"
    for call in [Calls(os.mkdir, str(marker)), Calls(exec, f"open({str(marker)!r}, 'w')")]:
        state = {**nn.GRU(1, 2).state_dict(), "extra": call}
        torch.save(state, path, _use_new_zipfile_serialization=zipped)
        with pytest.raises(InputError, match=r"would run code.*state_dict\(\)"):
            load_network(path, None)
    assert not marker.exists()


def test_an_unknown_function_beside_the_weights_is_not_called(tmp_path):
    marker = tmp_path / "marker.npy"
    torch.save({**nn.GRU(1, 2).state_dict(), "extra": Calls(np.save, str(marker), 1)}, tmp_path / "w.pt")
    assert load_network(tmp_path / "w.pt", None).recurrence.hidden == 2
    assert not marker.exists()


class Role(enum.Enum):
    ACTOR = 1
    CRITIC = 2


@pytest.mark.parametrize(
    "extra",
    [{Role.ACTOR: 0.1}, set(np.arange(3)), {np.int64(3): "cat"}, {Path("best.pt"): 0.3}, {"cell": nn.GRU}],
)
def test_objects_as_keys_and_an_rnns_class_may_lie_beside_the_weights(tmp_path, extra):
    state = nn.GRU(1, 2).state_dict()
    torch.save({"model": state, "config": extra}, tmp_path / "w.pt")
    assert_close(load_network(tmp_path / "w.pt").weights(), list(state.values()), rtol=0, atol=0)


def test_rnns_under_an_enums_members_are_told_apart(tmp_path):
    states = {role: nn.GRU(1, 2).state_dict() for role in Role}
    torch.save(states, tmp_path / "w.pt")
    assert module_names(tmp_path / "w.pt") == ["Role#0", "Role#1"]
    critic = load_network(tmp_path / "w.pt", "Role#1")
    assert_close(critic.weights(), list(states[Role.CRITIC].values()), rtol=0, atol=0)


def test_a_numpy_object_array_is_not_unpickled(tmp_path):
    marker = tmp_path / "marker"
    np.savez(tmp_path / "x.npz", inputs=np.array([Calls(os.mkdir, str(marker))]))
    with pytest.raises(InputError, match="inputs is of type numpy object"):
        input_width(tmp_path / "x.npz")
    assert not marker.exists()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda path: torch.save(nn.GRU(1, 2), path), "pickled module.*state_dict"),
        (lambda path: torch.save({"model": nn.Sequential(nn.GRU(1, 2))}, path), "pickled module"),
        (lambda path: torch.save(nn.Linear(1, 2), path), "pickled module"),
        (lambda path: torch.save(nn.GRU(1, 2).state_dict(), path, pickle_protocol=4), "pickle protocol"),
        (lambda path: path.write_bytes(pickle.dumps({"a": 1})), "plain pickle"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda path: path.write_text("a,b\n1,2\n"), "format is not known"),
        (lambda path: path.touch(), "empty"),
        (lambda path: path.mkdir(), "not a regular file"),
        (lambda path: None, "No such file"),
    ],
)
def test_what_is_not_read(tmp_path, save, message):
    path = tmp_path / "model.pt"
    save(path)
    assert not is_recording(path)
    with pytest.raises(InputError, match=rf"model\.pt: .*{message}"):
        load_network(path, None)


@pytest.mark.parametrize("save", [torch.save, save_file, lambda state, path: np.savez(path, **state)])
def test_a_cut_file_is_refused(tmp_path, save):
    path = tmp_path / "w.npz"
    save(nn.LSTM(3, 4).state_dict(), path)
    whole = path.read_bytes()
    for size in random.Random(0).sample(range(len(whole)), 30):
        path.write_bytes(whole[:size])
        with pytest.raises(InputError, match=r"w\.npz: "):
            load_network(path, None)


@pytest.mark.parametrize("save", [torch.save, lambda state, path: np.savez(path, **state)])
def test_a_flipped_bit_is_refused_or_harmless(tmp_path, save):
    path, state, draw = tmp_path / "w.npz", nn.LSTM(3, 4).state_dict(), random.Random(0)
    save(state, path)
    whole = path.read_bytes()
    refused = 0
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[draw.randrange(len(whole))] ^= 1 << draw.randrange(8)
        path.write_bytes(damaged)
        try:
            assert_close(load_network(path, None).weights(), list(state.values()), rtol=0, atol=0)
        except InputError:
            refused += 1
    assert refused > 100


@pytest.mark.slow
def test_no_flipped_bit_in_an_archives_directory_loses_an_array(tmp_path):
    path, state = tmp_path / "w.npz", nn.GRU(1, 2).state_dict()
    np.savez(path, **state)
    whole = path.read_bytes()
    # The second entry of the directory, after which a lost rest would leave an RNN without biases.
    _, start, stop, _ = (match.start() for match in re.finditer(b"PK\x01\x02", whole))
    for place, bit in itertools.product([*range(start, stop), *range(len(whole) - 22, len(whole))], range(8)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << bit]) + whole[place + 1 :])
        with contextlib.suppress(InputError):
            assert_close(load_network(path).weights(), list(state.values()), rtol=0, atol=0)


def test_what_the_caller_has_allowed_changes_nothing(tmp_path):
    torch.save(
        {"model": nn.GRU(1, 2).state_dict(), "best": np.float64(1), "mean": np.ones(3)}, tmp_path / "w.pt"
    )
    numpys = [np.ones(1).__reduce__()[0], np.float64(1).__reduce__()[0], np.ndarray, np.dtype]
    with torch.serialization.safe_globals(numpys):
        allowed = set(torch.serialization.get_safe_globals())
        for _ in range(12):
            assert load_network(tmp_path / "w.pt").recurrence.hidden == 2
        assert set(torch.serialization.get_safe_globals()) == allowed


def test_a_file_saved_without_checksums(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(nn.GRU(1, 2).state_dict(), tmp_path / "w.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert load_network(tmp_path / "w.pt", None).recurrence.hidden == 2


def test_sizes_are_checked_before_anything_is_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "FILE_BYTES", 100_000)
    big = np.zeros((1, 100_000, 1), np.float32)
    np.save(tmp_path / "file.npy", big)
    np.savez_compressed(tmp_path / "archive.npz", inputs=big)
    torch.save(torch.zeros(1).expand(big.shape), tmp_path / "view.pt")
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": (1 << 50,)}
    )
    (tmp_path / "header.npy").write_bytes(header.getvalue())
    with zipfile.ZipFile(tmp_path / "nested.zip", "w") as outer:
        outer.write(tmp_path / "archive.npz", "policy.pth")
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match=rf"{path.name}: .*the limit is 100,000"):
            input_width(path)


def test_a_small_file_that_names_a_huge_tree(tmp_path):
    tree = [torch.zeros(1)]
    for _ in range(60):
        tree = [tree, tree]
    torch.save(tree, tmp_path / "w.pt")
    with pytest.raises(InputError, match="too many entries"):
        load_network(tmp_path / "w.pt", None)
