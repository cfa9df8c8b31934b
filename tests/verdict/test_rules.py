"""The formatter, the verdict's order, and that every output shows what the report saved."""

import html
import json
import subprocess
import sys

import pytest

from rnncheck import Report
from rnncheck.formats.modes import MODES
from rnncheck.render import formats
from rnncheck.schema.report import Conclusion
from rnncheck.verdict.rows import Claim, Rows
from rnncheck.verdict.rules import worded
from tests.reports import TRUNCATING, default_audit, found, lost, report, row, timed


def say(claims, *rows):
    return worded(claims, Rows(report(*rows)).labels)


def test_claims_that_differ_in_rows_and_figures_alone_become_one():
    rows = row("scan"), row("cudnn"), row("triton")
    text = "{rows} {is/are} off by {error} in {part}."
    figures = zip(rows, (2e-3, -5e-3, 1e-3), "hhc", strict=True)
    both, one = say([Claim("remark", each, text, error=e, part=part) for each, e, part in figures], *rows)
    assert both.text == "scan ieee and cudnn ieee are off by -5.0e-3 to 2.0e-3 in h."
    assert (both.rows, both.values) == ([rows[0].key, rows[1].key], {"error": -5e-3, "part": "h"})
    assert one.text == "triton ieee is off by 1.0e-3 in c."


def test_a_users_braces_stay_text():
    odd = row("mine", wrong="{rows} {0.__class__} {")
    assert "{rows} {0.__class__} {." in found(report(odd), "wrong")[0].text


def test_a_whole_backend_is_named_only_if_all_of_its_rows_are_meant():
    failed = [lost("cudnn", "error", mode) for mode in ("ieee", "tf32", "bf16")]
    assert "Failed to run: all rows of cudnn (" in found(report(row(), *failed), "crashed")[0].text
    (some,) = found(report(row(), row("cudnn", "fp16"), *failed), "crashed")
    assert "Failed to run: cudnn ieee, cudnn tf32 and cudnn bf16 (" in some.text


def test_like_findings_share_a_conclusion():
    rows = [lost("cudnn", "error", mode, cell=cell) for mode in MODES for cell in ("gru", "lstm")]
    (conclusion,) = report(*rows).verdict
    assert conclusion.rows == [each.key for each in rows]


def test_the_gravest_comes_first_and_advice_comes_before_its_reasons():
    rows = row("cudnn", **timed(9)), row("triton", "tf32", 1e-3, **TRUNCATING, **timed(1))
    made = report(*rows, lost("scan", "error"), row("mine", wrong="late"), complete=False)
    kinds = [conclusion.kind for conclusion in made.verdict]
    assert kinds[:5] == ["incomplete", "wrong", "crashed", "recommendation", "biased"]
    assert kinds[-1] == "next_step"


def test_the_saved_verdict_is_plain_data(tmp_path):
    default_audit().save(tmp_path / "r.json")
    first = json.loads((tmp_path / "r.json").read_text())["verdict"][0]
    assert (first["kind"], first["values"]["setting"]) == ("recommendation", "triton tf32x3")
    assert [(key["cell"], key["mode"]) for key in first["rows"]] == [("gru", "tf32x3"), ("lstm", "tf32x3")]
    assert Report.load(tmp_path / "r.json").verdict == default_audit().verdict


@pytest.mark.parametrize("name", ["terminal", "markdown", "html", "junit"])
def test_every_output_shows_the_saved_verdict_and_derives_none(name):
    made = report(lost("cudnn", "error"))
    made.verdict = [Conclusion(kind="later", text="Said by a later version", code=["paste(me)"])]
    shown = str(made) if name == "terminal" else html.unescape(formats.render(made, name))
    assert "Said by a later version" in shown and "paste(me)" in shown
    assert "Failed to run" not in shown


def test_it_needs_no_torch():
    code = "import sys, rnncheck.verdict.rules; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
