"""The command line. Commands import what is slow inside their functions, so that `--help` stays quick."""

import atexit
import gc
import io
import signal
import sys
from typing import Annotated, Any

import typer

import rnncheck
from rnncheck.cli import output
from rnncheck.cli.audits import compare, explain, lm, run
from rnncheck.cli.reports import diff, gate, report
from rnncheck.cli.setup import device_info, init, inspect

_IN_ORDER = (run, compare, explain, lm, gate, report, diff, inspect, device_info, init)
COMMANDS: dict[str, Any] = {command.__name__.replace("_", "-"): command for command in _IN_ORDER}
_JUDGING = ("compare", "lm", "gate")


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"rnncheck {rnncheck.__version__}")
        raise typer.Exit


_CONTEXT = {"help_option_names": ["-h", "--help"], "max_content_width": 100}

# Plain help: typer's rich help takes longer to import than all of `--help` may.
app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings=_CONTEXT,
)


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Audit a recurrent layer's backends and precision modes against float64.

    Exit codes: 0 passed, 1 a limit is violated, 2 bad usage or input, 3 inconclusive, 4 internal error.
    """


for _name, _command in COMMANDS.items():
    # What follows the name of the script to run is the script's, even with no `--` before it.
    _settings = {"allow_interspersed_args": _command is not run}
    app.command(_name, context_settings=_settings)(output.guarded(_command))


def _run() -> None:
    root: Any = typer.main.get_command(app)
    name = sys.argv[1] if len(sys.argv) > 1 else None
    if name in COMMANDS:
        # Straight to the command: typer loads pydantic to parse the root, which doubles the time of its help.
        try:
            root.commands[name](sys.argv[2:], prog_name=f"rnncheck {name}", **_CONTEXT)
        except SystemExit as leaving:
            was_refused = hasattr(leaving.__context__, "format_message")
            # With no `--`, there is no telling which options are those of the script to run.
            if was_refused and (name in _JUDGING or (name == "run" and "--" in sys.argv)):
                output.set_aside_outputs(sys.argv[2:])
            raise
    else:
        root(prog_name="rnncheck")


def main() -> None:
    # At exit, Python would spend a second or more collecting torch's modules.
    atexit.register(gc.freeze)
    gc.set_threshold(100_000)  # And a second more in collections that find nothing, while they are imported.
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # CI's time-out is as Ctrl-C.
    output.open_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # typer writes help and usage errors itself, outside any command. On a closed pipe it exits with 1.
    try:
        _run()
    except (OSError, KeyboardInterrupt) as error:
        sys.exit(output.leave(error))
    except SystemExit as leaving:
        if isinstance(leaving.__context__, BrokenPipeError):
            sys.exit(output.BROKEN_PIPE)
        raise
    finally:
        output.drop_what_cannot_be_written()
