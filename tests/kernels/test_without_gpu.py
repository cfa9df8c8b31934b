"""The kernels in Triton's interpreter, and compiled for cards that are not here."""

import os
import re
import subprocess
import sys
import warnings
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from rnncheck import nn
from rnncheck.kernels import compiled, schedules
from rnncheck.kernels.plans import Limits, forced_plan
from tests.kernels import oracle
from tests.kernels.offline import compiling_for

CARDS = {
    "A100": (80, Limits(108, 166_912)),
    "A10": (86, Limits(72, 101_376)),
    "RTX4090": (89, Limits(128, 101_376)),
    "H100": (90, Limits(132, 232_448)),
    "B200": (100, Limits(148, 232_448, tensor_memory=True)),
}
TENSOR_CORE_OPERANDS = re.compile(
    r"mma\.(?:sync|cta_group)\S*?[.:](tf32|bf16|f16)\b|mma_async\S*?\.(tf32|bf16|f16)\b"
)


@pytest.fixture
def by_cublas(monkeypatch):
    """Saves compiling the products around the recurrence for every case of several steps."""
    monkeypatch.setattr(schedules, "_is_small", lambda problem, rows: rows == problem.batch)
    monkeypatch.setattr(schedules, "_is_narrow", lambda *_: False)
    monkeypatch.setattr(schedules, "of_pass", schedules.of_pass.__wrapped__)


def recurrent(launches):
    return [(grid, kernel) for grid, kernel in launches if kernel.name in ("forward", "backward")]


@pytest.mark.slow
def test_kernels_in_the_interpreter():
    here = Path(__file__).parent
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", str(here / "interpreted.py")],
        cwd=here.parents[1],
        env={**os.environ, "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]


@pytest.mark.parametrize(
    ("card", "cell", "mode", "batch", "steps", "hidden", "operands"),
    [
        ("A100", "gru", "tf32-rn", 64, 2, 32, None),
        ("A100", "lstm", "tf32x3", 8, 2, 256, "tf32"),
        ("A10", "lstm", "tf32x3", 128, 2, 512, "tf32"),
        ("A100", "lstm", "ieee", 1700, 2, 256, None),
        ("A10", "gru", "ieee", 8, 2, 256, None),
        ("RTX4090", "gru", "ieee", 2000, 2, 256, None),
        ("RTX4090", "gru", "bf16", 8, 2, 512, "bf16"),
        ("H100", "gru", "fp16x3", 256, 2, 512, "f16"),
        ("H100", "gru", "tf32-rn", 80, 2, 1152, "tf32"),
        ("H100", "lstm", "tf32-rn", 512, 2, 128, "tf32 f16"),  # A product of zeros pins the weights.
        ("H100", "lstm", "fp16", 80, 2, 1152, "f16"),
        ("H100", "gru", "fp16", 128, 2, 512, "f16"),
        ("H100", "lstm", "fp16", 2048, 2, 128, "f16"),
        ("H100", "gru", "bf16", 16, 2, 650, "bf16"),
        ("H100", "gru", "fp16", 2048, 1, 512, "f16"),
        ("H100", "lstm", "fp16", 2048, 1, 512, "f16"),
        ("H100", "gru", "tf32-rn", 256, 1, 1024, "tf32"),
        ("A10", "lstm", "fp16", 512, 2, 128, "f16"),
        ("A10", "gru", "fp16", 400, 2, 64, "f16"),
        ("A10", "gru", "tf32-rn", 64, 1, 32, "tf32"),
        ("B200", "lstm", "fp16", 8, 2, 136, "f16"),
        ("B200", "lstm", "tf32-rn", 512, 2, 128, None),
        ("B200", "lstm", "fp16x3", 1200, 2, 512, "f16"),
    ],
)
def test_plans_compile_and_fit_the_card(card, cell, mode, batch, steps, hidden, operands, by_cublas):
    capability, limits = CARDS[card]
    with compiling_for(capability, limits) as launches:
        # On Hopper, some plans take the input product too, if it has their format.
        oracle.by_kernels(oracle.draw(cell, batch, steps, hidden), mode, mode if card == "H100" else "ieee")
    assert all(kernel.metadata.shared <= limits.shared_bytes for _, kernel in launches)
    launches = recurrent(launches)
    assert {kernel.name for _, kernel in launches} == {"forward", "backward"}
    for grid, kernel in launches:
        # Programs that wait for each other must all be resident, with 1 KB each for the driver.
        together = (
            -(-grid[0] * grid[1] // limits.processors) if kernel.metadata.launch_cooperative_grid else 1
        )
        assert together * (kernel.metadata.shared + 1024) <= limits.shared_bytes + 1024
        assert together * kernel.metadata.num_warps * 32 * (kernel.metadata.maxnreg or 255) <= 65536
        assert 2 * (kernel.metadata.tmem_size or 0) <= 512
        found = {"".join(match) for match in TENSOR_CORE_OPERANDS.findall(kernel.asm["ptx"])}
        assert found == set((operands or "").split())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "mode", "steps"),
    [
        ("single", "fp16", 1),
        ("row", "ieee", 2),
        ("resident", "fp16", 2),
        ("stationary", "tf32-rn", 2),
        ("streamed", "fp16x3", 2),
    ],
)
def test_every_plan_compiles_for_both_directions(kind, mode, steps, monkeypatch):
    monkeypatch.setattr(nn.base, "_has_tensor_cores", lambda device: True)
    with compiling_for(*CARDS["H100"]) as launches, forced_plan(kind):
        nn.GRU(5, 19, bidirectional=True, precision=mode)(torch.zeros(steps, 3, 5))[0].sum().backward()
    # A launch takes both directions along its grid's third axis, or else there are two.
    for name in ("forward", "backward"):
        assert sum(grid[2] for grid, kernel in launches if kernel.name == name) == 2


@pytest.mark.parametrize(("mode", "batch", "hidden"), [("tf32-rn", 64, 32), ("fp16", 600, 68)])
def test_many_rows_of_a_narrow_layer_need_no_cublas(mode, batch, hidden, monkeypatch):
    layer = oracle.draw("gru", batch, 2400 // batch, hidden, inputs=2 * hidden - 8)
    monkeypatch.delattr(torch, "mm")
    with compiling_for(*CARDS["H100"]) as launches:
        oracle.by_kernels(layer, mode, mode)
    assert [kernel.name for _, kernel in launches][-3:] == ["backward", "gradients", "add_parts"]
    assert all(kernel.metadata.shared <= CARDS["H100"][1].shared_bytes for _, kernel in launches)


def test_the_row_plan_sums_inside_threads(by_cublas):
    """Its layout rests on a hint. Sums that are spread over a warp take hundreds of shuffles.

    A thread holds 16 weights of each gate. A sum in the shape of a tree would fuse only half of them.
    """
    with compiling_for(*CARDS["A100"]) as launches:
        oracle.by_kernels(oracle.draw("gru", 64, 2, 32), "tf32-rn")
    for _, kernel in recurrent(launches):
        assert 0 < kernel.asm["ptx"].count("shfl.sync") <= 16
        assert kernel.asm["ptx"].count("fma.rn.f32") >= 3 * 15


def test_a_split_tile_passes_through_shared_memory_once(by_cublas):
    """The pipeline's buffers start empty. One that is filled from a value would be a second pass."""
    with compiling_for(*CARDS["H100"]) as launches:
        oracle.by_kernels(oracle.draw("gru", 256, 2, 512), "fp16x3")
    codes = [kernel.asm["ttgir"] for _, kernel in recurrent(launches)]
    assert [set(re.findall(r"local_alloc ([:%]).*xf16", code)) for code in codes] == [{":"}] * 2


@pytest.mark.parametrize(("batch", "steps", "hidden"), [(256, 1, 1024), (256, 2, 512)])
def test_a_loop_awaits_its_products_before_it_loads_their_registers_again(batch, steps, hidden, by_cublas):
    with compiling_for(*CARDS["H100"]) as launches:
        oracle.by_kernels(
            oracle.draw("lstm", batch, steps, hidden, inputs=hidden), "tf32-rn", "tf32-rn", False
        )
    ((_, kernel),) = recurrent(launches)
    events = re.findall(r"wgmma.wait_group.sync.aligned 0|local_load .*opIdx = 0", kernel.asm["ttgir"])
    assert events
    assert [event[:5] for event in events] == ["wgmma", "local"] * (len(events) // 2)


def test_a_rehearsal_compiles_what_the_pass_then_starts(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    layer, filters = oracle.draw("gru", 64, 2, 32), list(warnings.filters)
    with compiling_for(*CARDS["A100"]) as launches:
        compiled.rehearse(lambda: oracle.by_kernels(layer, "tf32-rn"), torch.device("cpu"))
        rehearsed = sorted(kernel.hash for _, kernel in launches)
        launches.clear()
        oracle.by_kernels(layer, "tf32-rn")
    assert rehearsed == sorted(kernel.hash for _, kernel in launches)
    assert len(rehearsed) == 4
    assert warnings.filters == filters


def test_a_rehearsal_builds_launchers_but_leaves_loading_them_to_the_caller(monkeypatch):
    """Reading a kernel's `run` keeps its launcher, and threads that do so at once can get each other's."""
    kernel, loading, card = mock.Mock(), mock.PropertyMock(), mock.Mock()
    type(kernel).run = loading
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(compiled.driver, "_active", card)
    compiled.rehearse(lambda: compiled._REHEARSAL.kernels.update(key=lambda: kernel), torch.device("cpu"))
    card.launcher_cls.assert_called_once_with(kernel.src, kernel.metadata)
    loading.assert_not_called()


def test_a_new_batch_or_length_compiles_nothing():
    with compiling_for(*CARDS["A100"]) as launches:
        for batch, steps, gradients in ((64, 16, True), (1, 2, True), (3, 7, False)):
            oracle.by_kernels(oracle.draw("gru", batch, steps, 32), "tf32-rn", gradients=gradients)
    # Each pass has its own kernel, and one for the products around it.
    assert len(launches) == 10
    assert len({id(kernel) for _, kernel in launches}) == 4


def test_a_step_is_one_launch():
    with compiling_for(*CARDS["A10"]) as launches:
        for batch in (64, 1, 7):
            oracle.by_kernels(oracle.draw("gru", batch, 1, 32), "tf32-rn", gradients=False)
    assert len(launches) == 3
    assert len({id(kernel) for _, kernel in launches}) == 1


@pytest.mark.parametrize(("mode", "width"), [("tf32-rn", "1"), ("bf16", "2")])
@pytest.mark.parametrize("kind", ["single", "resident", "stationary", "streamed"])
def test_tensor_cores_take_the_terms_in_their_own_order(kind, mode, width):
    """Batch invariance rests on this. With a wider `kWidth`, Triton deals the terms out in another order."""
    with compiling_for(*CARDS["H100"]) as launches, forced_plan(kind):
        oracle.by_kernels(oracle.draw("gru", 3, 1, 32), mode, mode, gradients=False)
    ((_, kernel),) = recurrent(launches)
    assert set(re.findall(r"kWidth = (\d+)", kernel.asm["ttgir"])) == {width}


def test_a_kept_kernel_is_the_one_that_triton_would_find(monkeypatch, by_cublas):
    keys = []

    class RowSpec(dict):
        def get(self, key):
            keys.append(key)

    monkeypatch.setattr(compiled, "_COMPILED", RowSpec())
    variants = [{}, {"bias": False}, {"stored": True}, {"resets": 0}]
    with compiling_for(*CARDS["A100"]) as launches:
        for size, options in zip([(16, 16), (1, 1), (3, 7), (1, 16)], variants, strict=True):
            oracle.by_kernels(oracle.draw("gru", *size, 32, **options), "tf32-rn")
        for kind in ("stationary", "streamed"):
            for size in ((16, 16), (1, 1), (3, 7)):
                with forced_plan(kind):
                    oracle.by_kernels(oracle.draw("gru", *size, 32), "tf32-rn")
    launches = [kernel for _, kernel in launches]
    pairs = set(zip(keys, map(id, launches), strict=True))
    assert len(pairs) == len(set(keys)) == len(set(map(id, launches))) < len(launches)
    for key, kernel in zip(keys, launches, strict=True):
        # A kept kernel takes its constants by position.
        constants = [value for path, value in sorted(kernel.src.constants.items()) if len(path) == 1]
        # None is an absent buffer.
        assert list(key[1]) == [value for value in constants if value is not None]
