from pathlib import Path

import numpy as np
import pytest
import torch

from rnncheck import InputError, emulated_dot

# d = tl.dot(a, b, c), recorded on an H100 with Triton 3.6.
RECORDED = np.load(Path(__file__).with_name("h100_dots.npz"))
NAMES = sorted({name[:-2] for name in RECORDED})


def recorded(name):
    return [torch.from_numpy(RECORDED[f"{name}_{part}"]) for part in "abcd"]


def differing(found, expected):
    return (found.view(torch.int32) != expected.view(torch.int32)) & ~(found.isnan() & expected.isnan())


@pytest.mark.parametrize("name", NAMES)
def test_every_recorded_h100_result_bit_for_bit(name, device):
    a, b, c, d = (t.to(device) for t in recorded(name))
    assert not differing(emulated_dot(a, b, c, mode=name[:4]), d).any()


def test_the_recording_tells_architectures_and_roundings_apart():
    a, b, c, d = recorded("tf32_mma_k64")
    assert differing(emulated_dot(a, b, c, mode="tf32", arch="sm80"), d).any()
    assert differing(emulated_dot(a, b, c, mode="tf32-rn"), d).any()


@pytest.mark.parametrize(("arch", "kept"), [("sm80", 24), ("sm90", 25), ("sm100", 25)])
def test_terms_are_cut_at_the_published_bit(arch, kept):
    def after_cancelling(bit):
        a, b = torch.tensor([[1.0, -1.0, 2.0**-bit]]), torch.ones(3, 1)
        return float(emulated_dot(a, b, mode="tf32", arch=arch))

    assert after_cancelling(kept) == 2.0**-kept
    assert after_cancelling(kept + 1) == 0


@pytest.mark.parametrize("seed", range(5))
def test_small_integers_are_exact_at_any_shape(seed):
    generator = torch.Generator().manual_seed(seed)
    m, k, n = torch.randint(0, 20, (3,), generator=generator).tolist()
    a, b, c = (torch.randint(-9, 9, s, generator=generator).float() for s in ((2, 1, m, k), (3, k, n), (n,)))
    assert torch.equal(emulated_dot(a, b, c, mode="bf16"), a @ b + c)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((torch.ones(2, 3), torch.ones(2, 3)), {}, "a is .2, 3."),
        ((torch.ones(2, 3), torch.ones(3, 2), torch.ones(5)), {}, "c is .5."),
        ((torch.ones(2, 2).double(), torch.ones(2, 2)), {}, "float32"),
        ((torch.ones(2, 2), torch.ones(2, 2)), {"mode": "tf32x3"}, "single-product"),
        ((torch.ones(2, 2), torch.ones(2, 2)), {"arch": "sm70"}, "sm80, sm90, sm100"),
    ],
)
def test_bad_arguments_are_named(arguments, options, message):
    with pytest.raises(InputError, match=message):
        emulated_dot(*arguments, **{"mode": "tf32", **options})


def awkward(kind, mode, rows):
    generator = torch.Generator().manual_seed(0)
    a, b, c = (torch.randn(s, generator=generator) for s in ((16, rows, 32), (16, 32, 16), (16, rows, 16)))
    tiny, huge = (2.0**-16, 2.0**14) if mode == "fp16" else (2.0**-128, 2.0**63)

    def some(t, share):
        return torch.rand(t.shape, generator=generator) < share

    if kind == "zeros":
        return [t * some(t, 0.15) for t in (a, b, c)]
    if kind == "subnormal operands":
        return a * tiny, b * 2.0**10, c * tiny * some(c, 0.5)
    if kind == "subnormal sums":
        return a * tiny**0.5 / 64, b * tiny**0.5 / 64, c * 2.0**-140 * some(c, 0.5)
    if kind == "underflow":
        return a * tiny**0.5 / 4096, b * tiny**0.5 / 4096, c * 0
    if kind == "cancellation":
        a[..., 1::2], b[:, 1::2] = a[..., ::2], -b[:, ::2] * (1 + 2.0**-6 * some(b[:, ::2], 0.1))
        return a, b, c * 1e-6 * some(c, 0.5)
    if kind == "wide":
        return [t * 2.0 ** torch.randint(-20, 12, t.shape, generator=generator) for t in (a, b, c)]
    if kind == "overflow":
        return a * huge, b * huge, c
    return a.masked_fill(some(a, 0.01), float("inf")), b.masked_fill(some(b, 0.005), float("nan")), c


KINDS = [
    "zeros",
    "subnormal operands",
    "subnormal sums",
    "underflow",
    "cancellation",
    "wide",
    "overflow",
    "not finite",
]


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [16, 64], ids=["mma", "wgmma"])
@pytest.mark.parametrize("mode", ["tf32", "fp16", "bf16"])
def test_fresh_results_from_this_gpu(mode, rows):
    from tests.formats.device_dot import device_dot

    arch = {(8, 0): "sm80", (9, 0): "sm90", (10, 0): "sm100"}.get(torch.cuda.get_device_capability())
    if arch is None:
        pytest.skip("this GPU is not modelled")
    dtype = {"tf32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}[mode]
    misses = {}
    for kind in KINDS:
        a, b, c = awkward(kind, mode, rows)
        found, expected = emulated_dot(a, b, c, mode=mode, arch=arch), device_dot(a, b, c, dtype)
        if (wrong := differing(found, expected)).any():
            misses[kind] = int(wrong.sum()), found[wrong][:3].tolist(), expected[wrong][:3].tolist()
    assert not misses, str(misses)


@pytest.mark.parametrize("mode", ["tf32", "fp16", "bf16"])
@pytest.mark.parametrize(
    ("card", "arch", "other"), [("A100", "sm80", "sm90"), ("L40S", "sm80", "sm90"), ("B200", "sm100", "sm80")]
)
def test_other_cards_published_results_bit_for_bit(card, arch, other, mode, shared):
    data = np.load(shared / "data/other_cards_dots.npz")
    a, b, c, d = (torch.from_numpy(data[f"{card}_{mode}_{part}"]) for part in "abcd")
    found, elsewhere = (
        emulated_dot(a[:, None], b[..., None], c[..., None], mode=mode, arch=each)[:, 0]
        for each in (arch, other)
    )
    assert not differing(found, d).any()
    assert differing(elsewhere, d).any()
