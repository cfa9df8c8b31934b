from dataclasses import replace

import pytest
import torch
from torch import nn

import rnncheck
from rnncheck.config.model import SIZES
from rnncheck.formats.modes import TF32
from rnncheck.formats.rounding import round_to
from tests.policies import QUICK, agent, rows_of


def share(row):
    return row.bias_spread / row.ratio_spread


def rounding_gru(rounding, bits):
    """A user's GRU, which cuts the operands of its recurrent product."""

    def cut(values):
        return round_to(values.detach().contiguous(), replace(TF32, bits=bits), rounding)

    def run(rnn, x, h, resets, mode):
        h, outputs = h[0], []
        for now, reset in zip(x.unbind(1), resets.unbind(1), strict=True):
            h = h * ~reset[:, None]
            ir, iz, new = nn.functional.linear(now, rnn.weight_ih_l0, rnn.bias_ih_l0).chunk(3, 1)
            hr, hz, hn = nn.functional.linear(cut(h), cut(rnn.weight_hh_l0), rnn.bias_hh_l0).chunk(3, 1)
            h = torch.lerp((new + (ir + hr).sigmoid() * hn).tanh(), h, (iz + hz).sigmoid())
            outputs.append(h)
        return torch.stack(outputs, 1), h[None]

    return run


def test_truncation_is_bias_and_rounding_to_nearest_is_not():
    rows = rows_of(modes="ieee,tf32,tf32-rn,bf16")
    assert rows["ieee"].bias_spread == rows["ieee"].ratio_spread < 1e-6
    assert 0.6 < share(rows["tf32"]) <= 1
    assert share(rows["tf32-rn"]) < 0.15 and share(rows["bf16"]) < 0.15
    assert rows["bf16"].ratio_spread > rows["tf32"].ratio_spread


@pytest.mark.slow
@pytest.mark.parametrize(("rounding", "least", "most"), [("nearest", 0, 0.25), ("truncate", 0.8, 1)])
def test_a_format_coarser_than_bf16_gets_a_wider_jitter(rounding, least, most):
    row = rows_of(backends={"mine": rounding_gru(rounding, 4)}, modes="bf16")["bf16"]
    assert least <= share(row) <= most


def test_a_rollout_in_several_calls_gives_the_figure_of_one_call(monkeypatch):
    whole = rows_of(modes="tf32")["tf32"]
    monkeypatch.setattr("rnncheck.audit.preparation.fits_easily", lambda *_, **__: False)
    monkeypatch.setitem(SIZES["cpu"], "steps", 4)
    assert rows_of(modes="tf32")["tf32"].bias_spread == pytest.approx(whole.bias_spread, rel=0.03)


def test_padding_is_not_judged():
    x = torch.randn(8, 32, 8)
    padded = {"x": torch.cat([x, 30 * torch.randn(8, 32, 8)], 1), "lengths": torch.full([8], 32)}
    plain, found = (rows_of(modes="tf32", inputs=inputs)["tf32"] for inputs in ({"x": x}, padded))
    assert found.bias_spread == pytest.approx(plain.bias_spread, rel=0.1)


def test_a_ratio_that_overflows_still_fails_the_limit():
    weights = agent().state_dict() | {"log_std": torch.full([4], -14.0)}
    options = QUICK | {
        "weights": weights,
        "head": "actor",
        "steps": 16,
        "backends": "triton",
        "modes": "tf32",
    }
    report = rnncheck.compare(**options, max_bias_spread=5e-3)
    assert report.rows[0].ratio_spread is None and "overflows" in report.rows[0].reasons["ratio_spread"]
    assert report.gate.status == "fail"


def test_the_limit_passes_rounding_that_a_limit_on_the_spread_fails(device):
    options = QUICK | {"device": str(device), "weights": agent(), "head": "actor", "batch": 16, "steps": 32}
    report = rnncheck.compare(**options, backends="triton", modes="tf32,bf16", max_bias_spread=5e-4)
    assert [(finding.mode, finding.metric) for finding in report.gate.findings] == [("tf32", "bias_spread")]
    assert report.rows[1].ratio_spread > report.rows[0].ratio_spread
