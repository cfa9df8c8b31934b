import random
from itertools import pairwise

import pytest

from benchmarks.plot_long_episode import draw
from rnncheck import InputError
from rnncheck.render import plots
from rnncheck.render.plots import spread
from rnncheck.schema.row import Row
from rnncheck.verdict.rows import Rows
from tests.reports import long_episode, report, row


def test_curves_that_would_hide_each_other_are_drawn_once_with_every_name():
    errors = {"scan": 3.0e-4, "cudnn": 3.1e-4, "triton": 9e-4}
    made = report(*(row(backend, "tf32", **long_episode(error)) for backend, error in errors.items()))
    picture = plots.long_episode(Rows(made), "main", "svg").decode()
    assert picture.count('id="curve-') == 2
    assert all(f"{backend} tf32" in picture for backend in errors)


def test_labels_stay_in_order_inside_the_panel_and_apart():
    rng = random.Random(0)
    for _ in range(200):
        sizes = [rng.uniform(0.01, 0.1) for _ in range(rng.randint(1, 10))]
        middles = spread(sorted(rng.choice([0, 0.5, 1, rng.random()]) for _ in sizes), sizes)
        edges = [
            middle + side * size / 2 for middle, size in zip(middles, sizes, strict=True) for side in (-1, 1)
        ]
        assert all(low <= high + 1e-9 for low, high in pairwise([0, *edges, 1]))


def test_the_policy_has_a_plot_if_it_has_figures():
    assert plots.policy_ratio(Rows(report(row())), "main") is None
    made = report(row("scan", ratio_spread=0.0), row(ratio_spread=1e-3, bias_spread=8e-4))
    assert b"of which bias" in plots.policy_ratio(Rows(made), "main", "svg")


def test_the_readmes_plot_is_drawn_from_a_saved_report(tmp_path):
    source, target = tmp_path / "report.json", tmp_path / "plot.png"
    report(row()).save(source)
    with pytest.raises(InputError, match="no long episode"):
        draw(source, target)
    report(row(**long_episode(1e-3, 9))).save(source)
    draw(source, target)
    assert target.read_bytes().startswith(b"\x89PNG")


def test_a_language_model_has_its_two_plots_and_no_others():
    figures = {"workload": "main", "cell": "gla", "backend": "lm", "mode": "ieee", "status": "ok"}
    figures |= {"state_bytes": 512, "logit_kl": 1e-5, "kl_curve_steps": [8, 16], "kl_curve": [1e-6, 1e-5]}
    model = {"family": "mamba2", "parameters": 9, "prompt_tokens": 4, "sampled": False}
    rows = Rows(
        report(Row(**figures, state_dtype="bf16"), workload={"language_model": model, "floor_kl": 1e-4})
    )
    drawn = [image for plot in (*plots.LEADING, *plots.OTHERS) if (image := plot(rows, "main", "svg"))]
    assert len(drawn) == 2 and all(b"the whole model in bf16" in image for image in drawn)
