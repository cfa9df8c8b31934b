import base64
import csv
import io
import json
import random
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import pandas as pd
import pytest
from markdown_it import MarkdownIt

from rnncheck import InputError, Report
from rnncheck.render import formats, plots, terminal
from rnncheck.text import decimal, number, percent, printable
from rnncheck.verdict.rows import Rows
from tests.reports import TRUNCATING, default_audit, judge, lost, report, row, timed

ODD = [
    '=HYPERLINK("x");=1+1',
    "<script>alert(1)</script><img src=x onerror=y>&amp;",
    "[bold red]x[/] :smile: \x1b[2J\x00\u202e",
    "a|b\n# c `d` *e* _f_ [g](h) ![i](j) </details> ~~k~~ \\",
    "_$\\frac{$ 模型",
    "1. - + www.a.b",
]


def odd_report(text):
    """A report with `text` wherever a user's words can appear."""
    shared = {"workload": text, "note": text, "mismatch": text, "worst_grad": text, "ran": text}
    shared |= {"products": {text: {"rounding": "truncate", "reason": text}}, "final_errors": {text: 1.0}}
    shared |= {"checks": {text: "violated"}, "check_notes": {text: text}, "reasons": {text: text}}
    rows = (
        row(text, "tf32", 1e-3, **TRUNCATING | shared, **timed(1, over=(text, 1))),
        row("triton", "tf32", 1e-3, **TRUNCATING | shared),
        row("cudnn", **shared, wrong=text),
        lost("scan", "error", workload=text, reason=text),
    )
    environment = {"gpu": text, "variables": {text: text}}
    made = report(*rows, workload={"module": text, "head": text, "notes": [text]}, environment=environment)
    made.config = made.config.model_copy(
        update={"workloads": [made.config.workloads[0].model_copy(update={"module": text})]}
    )
    return judge(made, max_grad_error=1e-9, error_budget=1)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def from_markdown(made):
    return Page(MarkdownIt().enable(["table", "strikethrough"]).render(formats.render(made, "markdown")))


def test_numbers_read_back_to_their_digits():
    rng = random.Random(0)
    for _ in range(2000):
        value = rng.choice([-1, 1]) * 10 ** rng.uniform(-12, 9)
        assert float(number(value)) == pytest.approx(value, rel=0.05)
        assert float(decimal(value)) == pytest.approx(value, rel=0.05)
    assert [number(v) for v in (7.42e-4, 9.97e-4, -0.0, 2.5, None)] == ["7.4e-4", "1.0e-3", "0", "2.5", "-"]
    assert [percent(v) for v in (0, 0.0012, 0.5)] == ["0%", "0.12%", "50%"]


@pytest.mark.parametrize("text", ODD, ids=range(len(ODD)))
def test_users_text_stays_text(text):
    made, plain, shown = odd_report(text), odd_report("plain"), printable(text)

    screen = terminal.plain(made, 400, details=True)
    assert f"Workload {shown}:" in screen
    assert all(c.isprintable() for c in screen.replace("\n", ""))

    page = from_markdown(made)
    assert page.tags == from_markdown(plain).tags
    assert f"Workload {shown}" in page.text

    cases = ElementTree.fromstring(formats.render(made, "junit")).findall("*/testcase")
    assert cases[0].get("name") == f"{shown} tf32"

    table = list(csv.DictReader(io.StringIO(formats.render(made, "csv"))))
    assert [line["workload"] for line in table] == [("'" if text[0] == "=" else "") + shown] * 4

    assert json.loads(formats.render(made, "json"))["rows"][0]["backend"] == text


@pytest.mark.slow
def test_the_page_is_self_contained_leads_with_the_verdict_and_keeps_text_as_text():
    text = ODD[1] + ODD[2] + ODD[4]
    page = Page(formats.render(odd_report(text), "html"))
    assert "script" not in page.tags
    assert f"Workload {printable(text)}" in page.text
    assert page.text.index("Verdict") < page.text.index("Error against age") < page.text.index("Accumulated")
    assert len(page.links) == page.tags.count("img") == 3
    for link in page.links:
        kind, _, data = link.partition(",")
        assert kind == "data:image/svg+xml;base64"
        assert ElementTree.fromstring(base64.b64decode(data)).tag.endswith("svg")


def test_emulated_rows_are_marked_in_every_format():
    made = judge(report(row("scan"), row(emulated=True)))
    assert re.search(r"triton\* +ieee", str(made))
    assert "scan*" not in str(made)
    assert "triton*" in from_markdown(made).text
    assert 'name="triton ieee (emulated)"' in formats.render(made, "junit")
    assert pd.read_csv(io.StringIO(formats.render(made, "csv")))["emulated"].tolist() == [False, True]
    assert b"triton ieee*" in plots.error_against_age(Rows(made), "main", "svg")
    assert plots.error_against_age(Rows(made), "main").startswith(b"\x89PNG")
    assert plots.error_against_speed(Rows(made), "main") is None


@pytest.mark.parametrize("name", formats.FORMATS)
@pytest.mark.parametrize(
    "rows", [(), (lost("cudnn", "error"),), (lost("cudnn", "ok"),)], ids=["0", "lost", "bare"]
)
def test_a_report_with_next_to_nothing_renders_and_is_not_green(name, rows):
    made = judge(report(*rows, complete=False), max_rel_error=1)
    assert "INCONCLUSIVE" in str(made)
    marks = {"json": '"complete": false', "csv": "False\n" if rows else '"complete"\n'}
    assert marks.get(name, "interrupted") in formats.render(made, name)


def test_junit_counts_follow_the_gate():
    rows = row("scan"), row("loop", error=1), lost("cudnn", "error"), lost("triton", "unsupported")
    made = judge(report(*rows), thresholds=[{"backend": "scan,loop,cudnn", "max_rel_error": 1e-5}])
    (suite,) = root = ElementTree.fromstring(formats.render(made, "junit"))
    assert set(root.attrib) == {"name", "tests", "failures", "errors", "time"}
    assert [suite.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["5", "1", "1", "1"]
    assert [case[0].tag for case in suite][:4] == ["system-out", "failure", "error", "skipped"]


def test_a_passing_junit_case_lists_every_figure_that_a_limit_can_hold():
    made = judge(report(row(policy_kl=1e-6, ratio_spread=2e-3, bias_spread=1e-3)), max_bias_spread=5e-3)
    (output,) = ElementTree.fromstring(formats.render(made, "junit")).find("*/testcase")
    assert {"bias_spread 1.00e-3", "rel_error 3.00e-7", "final_errors.c 3.00e-7"} <= set(
        output.text.splitlines()
    )


def test_csv_and_the_frame_keep_every_digit_and_sign(tmp_path):
    made = default_audit()
    made.save(tmp_path / "rows.csv")
    read = pd.read_csv(tmp_path / "rows.csv", dtype=str)
    assert (
        list(map(float, read["gain"]))
        == made.to_frame()["gain"].tolist()
        == [each.gain for each in made.rows]
    )
    assert made.to_frame()["policy_kl"].dtype == "float64"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_round_trips_however_it_was_saved_again(tmp_path, encoding):
    made, file = odd_report(ODD[4]), tmp_path / "r.json"
    made.save(file)
    text = json.dumps(json.loads(file.read_text()), ensure_ascii=False, indent=2)
    file.write_text(text, encoding, newline="\r\n")
    assert Report.load(file) == made


def test_built_in_names_in_a_report_ignore_case(tmp_path):
    text = formats.render(default_audit(), "json")
    for name in ("tf32x3", "cudnn", "lstm", "eager"):
        text = re.sub(rf'"{name}"(?!:)', f'"{name.upper()}"', text)
    (tmp_path / "r.json").write_text(text)
    assert Report.load(tmp_path / "r.json").concluded() == default_audit()


def test_a_report_cut_anywhere_is_refused(tmp_path):
    text, file = formats.render(default_audit(), "json"), tmp_path / "r.json"
    for end in [0, *random.Random(0).sample(range(len(text) - 2), 40)]:
        file.write_text(text[:end])
        with pytest.raises(InputError, match="cut short"):
            Report.load(file)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda r: r.update(schema_version=3, rows={}), "Upgrade rnncheck"),
        (lambda r: r.pop("schema_version"), "not an rnncheck report"),
        (lambda r: r.pop("rows"), "rows: this field is missing"),
        (lambda r: r["rows"][1].update(rel_error=float("nan")), r"rows\[2\].rel_error: should be a finite"),
        (lambda r: r["rows"][0].update(status="fine"), r"rows\[1\].status"),
        (lambda r: r["rows"].append(r["rows"][0]), "repeats an earlier row"),
        (lambda r: r["rows"][0].update(workload="other"), "not listed"),
        (lambda r: r["rows"][0]["curve_gain"].pop(), "differ in length"),
    ],
)
def test_a_damaged_report_is_refused_with_its_cause(tmp_path, damage, message):
    fields = default_audit().model_dump(mode="json")
    damage(fields)
    (tmp_path / "r.json").write_text(json.dumps(fields))
    with pytest.raises(InputError, match=message):
        Report.load(tmp_path / "r.json")
