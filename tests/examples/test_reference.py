"""The generated parts of docs/reference.md."""

import pytest

from docs import generate
from rnncheck.metrics import LIMITS
from rnncheck.schema.row import Row
from tests.examples.manual import section


def test_the_page_is_up_to_date():
    page = generate.PAGE.read_text("utf-8")
    assert generate.refreshed(page) == page, "run `python docs/generate.py`"


def test_a_changed_table_is_restored():
    page = generate.refreshed(generate.PAGE.read_text("utf-8"))
    stale = page.replace("| `max_gain` |", "| |").replace("- `not_finite`:", "-")
    assert stale != page and generate.refreshed(stale) == page


@pytest.mark.parametrize(("heading", "record"), generate.RECORDS.items())
def test_every_field_is_named(heading, record):
    text = section("reference", heading) + (section("reference", "Metrics") if record is Row else "")
    names = [*record.model_fields, *(LIMITS if record is Row else ())]
    assert [name for name in names if f"`{name}`" not in text and f"`{name}.*`" not in text] == []
