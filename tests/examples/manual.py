"""Reading the pages under docs/."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def section(page, heading):
    """The text under a heading of the second level or lower, up to the next one."""
    text = (ROOT / f"docs/{page}.md").read_text("utf-8")
    return re.search(rf"^##+ {re.escape(heading)}\n(.*?)(?=^##|\Z)", text, re.MULTILINE | re.DOTALL)[1]


def code_blocks(text, language):
    blocks = re.findall(rf"```{language}\n(.*?)\n```", text, re.DOTALL)
    assert blocks, f"there is no {language} block"
    return blocks
