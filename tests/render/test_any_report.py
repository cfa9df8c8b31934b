"""Whatever a valid report holds or lacks, it can be shown."""

import io
import random
import re

import pytest
from markupsafe import escape
from matplotlib.figure import Figure
from rich.console import Console

from rnncheck import catalog
from rnncheck.formats.modes import EXECUTIONS, MODES
from rnncheck.render import formats, terminal, terminal_diff
from rnncheck.schema.row import Row
from tests.reports import CHECKS, judge, report

FIGURES = [name for name, field in Row.model_fields.items() if field.annotation == float | None]
ROUNDINGS = ["exact", "nearest", "truncate", "stochastic", "quantised", "unknown", None]


def random_row(rng):
    def figure(signed=False):
        return rng.choice([None, 0.0, *[10 ** rng.uniform(-9, 1) * rng.choice([1, -1][: 1 + signed])] * 3])

    def some(names):
        return rng.sample(names, rng.randint(0, min(len(names), 3)))

    fields = {name: figure(signed="gain" in name or "shrink" in name) for name in FIGURES}
    for curve in ("curve", "age", "long_curve"):
        steps = [2**n for n in range(rng.choice([0, 1, 9]))]
        fields[f"{curve}_steps"] = steps
        fields |= {f"{curve}_{axis}": [figure() for _ in steps] for axis in ("rel_error", "gain")}
    for prefix in ("", "long_"):
        fields[f"{prefix}trend"] = rng.choice(["flat", "growing", None])
        fields[f"{prefix}levels_off_at"] = rng.choice([None, 64])
    return Row(
        workload=rng.choice(["main", "main", "other"]),
        cell=rng.choice(["lstm", "lstm", "gla", "from-the-future"]),
        backend=rng.choice([*catalog.BACKENDS, "mine"]),
        mode=rng.choice([*MODES, "fp4"]),
        execution=rng.choice(["eager"] * 8 + [*EXECUTIONS, "jit"]),
        state_dtype=rng.choice([None] * 6 + ["bf16", "fp8"]),
        status=rng.choice(["ok"] * 6 + ["error", "nonfinite", "unsupported"]),
        dynamics=rng.choice(["stable"] * 4 + ["chaotic", None]),
        emulated=rng.random() < 0.2,
        wrong=rng.choice([None] * 9 + ["wrong"]),
        same_as=rng.choice([None] * 4 + ["loop ieee"]),
        products={
            name: {"rounding": rng.choice(ROUNDINGS), "bits": rng.choice([None, 10]), "shrink": figure(True)}
            for name in some(["ih", "hh", "qk", "mix.weight"])
        },
        final_errors={part: figure() for part in some(["h", "S"])},
        checks={check: rng.choice(["held", "violated", "not checked"]) for check in some(CHECKS)},
        informing_checks=some(CHECKS),
        reasons=dict.fromkeys(some(["long_rel_error", "grad_rel_error"]), "a reason"),
        worst_head=0,
        served_with="loop",
        **fields,
    )


def random_report(rng):
    rows = {row.key: row for row in (random_row(rng) for _ in range(rng.randint(1, 10)))}
    workload = {
        "regime": rng.choice([None, "slow"]),
        "long_dynamics": rng.choice([None, "stable", "chaotic"]),
    }
    return judge(report(*rows.values(), workload=workload), error_budget=rng.choice([None, None, 1e-3]))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_every_format_renders(seed, monkeypatch):
    # Each plot is drawn. Laying it out and saving it is matplotlib's work, and takes most of the time.
    monkeypatch.setattr(Figure, "savefig", lambda figure, file, **_: file.write(b"<svg/>"))
    rng = random.Random(seed)
    first, second = random_report(rng), random_report(rng)
    screen = io.StringIO()
    terminal_diff.show(["a", "b"], [first, second], Console(file=screen, width=100))
    files = [formats.render(second, name) for name in ("markdown", "junit", "html")]
    for text in (screen.getvalue(), terminal.plain(first, details=True), *files):
        assert not {"None", "nan"} & set(text.replace(".", " ").replace(",", " ").split())
    assert all(escape(conclusion.text) in files[-1] for conclusion in second.verdict)


@pytest.mark.parametrize("seed", range(12, 16))
def test_any_verdict_has_at_most_one_recommendation_and_no_gap_in_its_words(seed):
    rng = random.Random(seed)
    for made in (random_report(rng) for _ in range(25)):
        assert [conclusion.kind for conclusion in made.verdict].count("recommendation") <= 1
        for conclusion in made.verdict:
            assert not {"None", "nan", "-"} & set(re.split(r"[ .,:()]", conclusion.text)), conclusion.text
            assert set(conclusion.rows) <= {row.key for row in made.rows}
