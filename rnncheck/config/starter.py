"""The configs that `rnncheck init` writes."""

import json
import os
from importlib.resources import files
from pathlib import Path
from typing import Any

from rnncheck.errors import InputError
from rnncheck.text import printable

_DRAWN_INPUTS = """\
# The inputs are drawn, at sizes that are the same on a CPU and a GPU. Real ones say more: record them with
# `rnncheck run --save`, or give `inputs = "rollout.npz"` in place of these two lines.
batch = 16
steps = 512
"""


def starter() -> str:
    return files("rnncheck.config").joinpath("starter.toml").read_text("utf-8")


def starter_for(inventory: dict[str, Any], folder: Path) -> str:
    """The starter config for a file in `folder`, with a workload for each RNN that `inspect` has listed.

    It has no matrix, so the rows are those that suit the file, such as a recorded program's own setting.
    """
    source, rnns = inventory["file"], inventory["rnns"]
    if all(rnn["refused"] for rnn in rnns):
        raise InputError(f"{source}: {_refusal(rnns[0])}")
    weights, tables = _quoted(_relative(source, folder)), []
    for rnn in rnns:
        if rnn["refused"]:
            tables.append(f"# {printable(_refusal(rnn))}\n")
            continue
        table = f"[[workloads]]\nname = {_quoted(rnn['name'] or '(top level)')}\nweights = {weights}\n"
        if len(rnns) > 1:
            table += f"module = {_quoted(rnn['name'])}\n"
        tables.append(table if inventory["recording"] else table + _DRAWN_INPUTS)
    text = starter()
    opening, ending = text[: text.index("\n\n") + 1], text[text.index("[run]") :]
    return "\n".join([opening, *tables, ending])


def _refusal(rnn: dict[str, Any]) -> str:
    return f"{rnn['name'] or 'its RNN'} cannot be audited: {rnn['refused']}."


def _relative(source: str, folder: Path) -> str:
    """The path from `folder`. The file's name is kept, since it may be a link to the latest checkpoint."""
    path = Path(os.path.expanduser(source))
    relative = Path(os.path.relpath(path.parent.resolve() / path.name, folder.resolve())).as_posix()
    return f"./{relative}" if relative.startswith("~") else relative


def _quoted(text: str) -> str:
    """A TOML string. JSON's escapes are TOML's too, and TOML wants one more."""
    if any("\ud800" <= character <= "\udfff" for character in text):
        raise InputError(f"a config is UTF-8 text, and cannot hold the name {printable(text)}. Rename it.")
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
