"""The commands that prepare an audit: `init`, `inspect` and `device-info`."""

import json
import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rnncheck.cli import options as o
from rnncheck.cli import output
from rnncheck.errors import InputError
from rnncheck.render.formats import STDOUT, check_outputs
from rnncheck.text import MISSING, Table, printable

if TYPE_CHECKING:
    from rich.console import Console


def init(
    file: Annotated[str, typer.Argument(metavar="[FILE]", help="Where to; - is stdout.")] = "rnncheck.toml",
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
    source: Annotated[
        str | None,
        typer.Option("--from", metavar="FILE", help="A recording or a checkpoint, whose RNNs it is to gate."),
    ] = None,
) -> None:
    """Write a commented starter config."""
    from rnncheck.config.starter import starter, starter_for

    check_outputs(file)
    if file != STDOUT and os.path.lexists(file) and not force:
        raise InputError(f"{file} exists. Give another name, or --force to replace it.")
    if source is None:
        output.write(file, starter())
    else:
        found = _inventory(source, file)
        output.write(file, starter_for(found, Path(file).parent))
        for rnn in found["rnns"]:
            if rnn["refused"]:
                typer.echo(printable(f"Left out {rnn['name']}: {rnn['refused']}."), err=True)
    if file != STDOUT:
        typer.echo(printable(f"Wrote {file}. Next: rnncheck compare --config {shlex.quote(file)}"))


def inspect(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="A checkpoint, an ONNX or TorchScript file, or a recording.")
    ],
    json_file: Annotated[
        str | None, typer.Option("--json", metavar="FILE", help="Write the list as JSON; - is stdout.")
    ] = None,
) -> None:
    """List the RNNs in a file, and the layers that could be their heads."""
    found = _inventory(file, json_file)
    if json_file is not None:
        output.write(json_file, json.dumps(found, indent=2))
    _show(output.console(stderr=json_file == STDOUT), found)


def _inventory(source: str, target: str | None) -> dict[str, Any]:
    """The list of what `source` holds, unless writing `target` would replace a part of it."""
    from rnncheck.loaders.containers import files_of
    from rnncheck.loaders.inventory import inventory

    check_outputs(target, inputs=files_of(source))
    return inventory(source)


def _show(out: "Console", found: dict[str, Any]) -> None:
    from rnncheck.loaders.contents import label

    usable = [rnn for rnn in found["rnns"] if not rnn["refused"]]
    out.print(printable(found["file"]), soft_wrap=True)
    columns = {"RNN": "name", "cell": "cell", "input": "input_size", "hidden": "hidden", "layers": "layers"}
    columns |= {"directions": "directions", "bias": "bias", "dtype": "dtype"}
    if any(rnn["projection"] for rnn in usable):
        columns["projection"] = "projection"
    _table(out, columns, usable)
    if found["recording"]:
        _table(out, {"Recorded": "name", "batch": "batch", "steps": "steps", "resets": "resets"}, usable)
    inputs = [{**each, "shape": f"[{', '.join(map(str, each['shape']))}]"} for each in found["graph_inputs"]]
    carried = {"Graph input": "name", "shape": "shape", "dtype": "dtype", "carried from": "carried_from"}
    _table(out, carried, inputs)
    heads = [head for head in found["heads"] if not head["refused"]]
    _table(out, {"Head": "name", "input": "inputs", "outputs": "outputs", "read as": "distribution"}, heads)
    out.print()
    for kind, verdict in (("rnns", "cannot be audited"), ("heads", "cannot be a head")):
        for entry in found[kind]:
            if entry["refused"]:
                out.print(printable(f"{label(entry['name'])} {verdict}: {entry['refused']}."))
    if not found["recording"] and any(rnn["cell"] == "rnn" for rnn in usable):
        out.print("An Elman RNN is read as using tanh. If it uses relu, pass --cells rnn-relu.")
    if usable:
        words = ["rnncheck", "compare", "--weights", found["file"]]
        if len(found["rnns"]) > 1:
            words += ["--module", "all" if len(usable) == len(found["rnns"]) else label(usable[0]["name"])]
        out.print(printable(f"Next: {shlex.join(words)}"), soft_wrap=True)


def _table(out: "Console", columns: dict[str, str], entries: list[dict[str, Any]]) -> None:
    """Draw the entries, if there are any. `columns` has their keys by title, and the first names them."""
    from rnncheck.loaders.contents import label
    from rnncheck.render.terminal import draw

    def cell(value: object) -> str:
        if isinstance(value, bool):
            return "yes" if value else "no"
        return MISSING if value is None else label(str(value))

    names, *values = ((title, [cell(entry[key]) for entry in entries]) for title, key in columns.items())
    if entries:  # A name is kept whole, to be copied.
        draw(Table("", dict([names]), dict(values)), out, widest=out.width)


@o.with_options(o.DEVICE, o.DETAILS, o.JSON)
def device_info(
    probe: Annotated[
        bool, typer.Option("--probe", help="Also find out by experiment how each library rounds.")
    ] = False,
    **options: Any,
) -> None:
    """Show the GPU, what can run on it, and the settings that decide its precision."""
    device = (options["device"] or "auto").strip().lower()
    json, details = options["json"], bool(options["details"])
    check_outputs(json)
    if json == STDOUT:
        output.reserve_stdout()

    from rnncheck.audit.survey import survey
    from rnncheck.render.terminal_machine import show

    with output.progress() as progress:
        machine = survey(device, probe, progress, whole=details or json is not None)
    if json is not None:
        output.write(json, machine.model_dump_json(indent=2))
    show(machine, output.console(stderr=json == STDOUT), details)
