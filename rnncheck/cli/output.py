"""Where commands send what they have to say, and the exit code of every way out."""

import errno
import functools
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from itertools import pairwise, takewhile
from typing import TYPE_CHECKING, Any

import typer

from rnncheck.errors import InputError
from rnncheck.render import formats
from rnncheck.render.formats import STDOUT, OutputFiles
from rnncheck.text import printable

if TYPE_CHECKING:
    from rich.console import Console

    from rnncheck.schema.report import Report

BAD_INPUT = 2
CRASH = 4
INTERRUPTED = 130
BROKEN_PIPE = 141

WIDTH = 100
"""Of the output, where it goes to no terminal."""

_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EROFS, errno.EBADF)


def _is_out_of_memory(error: BaseException) -> bool:
    # torch raises a RuntimeError: a subclass of its own for a GPU, and a plain one for the CPU.
    from_torch = type(error).__name__ == "OutOfMemoryError" or "DefaultCPUAllocator" in str(error)
    return isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM or from_torch


def _lines(text: str) -> str:
    """`printable` for each line of a text."""
    return "\n".join(map(printable, text.split("\n")))


def _way_out(error: BaseException) -> tuple[int, str]:
    """The exit code and the message for an error."""
    if isinstance(error, InputError):
        return BAD_INPUT, _lines(f"Error: {error}")
    if isinstance(error, KeyboardInterrupt):
        return INTERRUPTED, "Interrupted."
    if isinstance(error, BrokenPipeError):
        return BROKEN_PIPE, "Error: the output's reader has gone away."
    if _is_out_of_memory(error):
        return BAD_INPUT, "Error: out of memory. Free some, or lower --batch or --steps, or give --no-grad."
    if isinstance(error, OSError) and error.errno in _CANNOT_WRITE:
        target = printable(error.filename or "the output")
        return BAD_INPUT, f"Error: cannot write {target}: {error.strerror}."
    trace = _lines("".join(traceback.format_exception(error)))
    return CRASH, f"{trace}Internal error: this is a bug in rnncheck, not a finding."


def leave(error: BaseException) -> int:
    """Says what went wrong, if stderr can take it, and returns the exit code."""
    code, message = _way_out(error)
    with suppress(OSError):
        notes = getattr(error, "__notes__", ()) if code != CRASH else ()  # A traceback has them already.
        typer.echo("\n".join([message, *map(printable, notes)]), err=True)
    return code


def guarded(command: Callable[..., None]) -> Callable[..., None]:
    """The command, with every error turned into its message and its exit code."""

    @functools.wraps(command)
    def run(**options: Any) -> None:
        try:
            return command(**options)
        except (typer.Exit, typer.BadParameter):
            raise
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            raise typer.Exit(leave(error)) from None

    return run


def open_closed_streams() -> None:
    """As after `2>&-`. The next file to be opened would get that descriptor, and every warning with it."""
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, open(descriptor, "w" if descriptor else "r", closefd=False))  # noqa: SIM115


def drop_what_cannot_be_written() -> None:
    """Python would try again at exit, and turn the exit code into 120."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def console(stderr: bool = False) -> "Console":
    """A console that takes text as it is: no markup, emoji codes or highlighting."""
    from rich.console import Console

    class Patient(Console):
        def on_broken_pipe(self) -> None:
            # As under `| head`. rich would exit with 1; carry on to the gate's own exit code.
            self.quiet = True
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())

    out = Patient(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not out.is_terminal and "COLUMNS" not in os.environ:
        out.width = WIDTH
    return out


def write(target: str, text: str) -> None:
    """Write a finished document to a file, atomically, or for `-` to standard output."""
    text = text if text.endswith("\n") else text + "\n"
    if target == STDOUT:
        sys.stdout.flush()
        sys.stdout.buffer.write(text.encode())
        sys.stdout.buffer.flush()
    else:
        formats.write(target, text)


def set_aside_outputs(arguments: list[str]) -> None:
    """Set aside the earlier outputs of a command line that was refused. Its other words may name inputs."""
    own = takewhile(lambda argument: argument != "--", ["", *arguments])
    words = [word for argument in own for word in argument.split("=", 1)]
    flags = {f"--{name}": name for name in formats.FORMATS}
    targets = {flags[flag]: word for flag, word in pairwise(words) if flag in flags}
    others = (word for flag, word in pairwise(words) if flag not in flags)
    outputs = OutputFiles(targets, *others, options={"config": dict(pairwise(words)).get("--config")})
    for remark in outputs.abandon():
        typer.echo(printable(remark), err=True)


def write_outputs(report: "Report", outputs: OutputFiles) -> "Console":
    """Write files first, so that a closed pipe costs none. Returns the console that is left for people."""
    outputs.save(report)
    to_stdout = [name for name, target in outputs.targets.items() if target == STDOUT]
    for name in to_stdout:
        write(STDOUT, formats.render(report, name))
    return console(stderr=bool(to_stdout))


def reserve_stdout() -> None:
    """From now on only `sys.stdout` reaches standard output, and descriptor 1 leads to stderr.

    Compiled code and child processes write to the descriptor, and C's buffer may be flushed as late as exit.
    """
    if sys.stdout is sys.__stdout__:
        sys.stdout = open(os.dup(1), "w", encoding="utf-8")  # noqa: SIM115
        os.dup2(2, 1)


@contextmanager
def progress() -> Iterator[Callable[[int, int, str], None]]:
    """A callback (done, total, label) that draws a bar on stderr, if that is a terminal.

    Meanwhile, whatever audited code prints goes to stderr, so that it cannot spoil a report on stdout.
    """
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    columns = BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn()
    bar = Progress(
        *columns,
        TextColumn("{task.description}", markup=False),
        console=console(stderr=True),
        transient=True,
        refresh_per_second=1,  # Drawing competes with the timed rows for the interpreter.
        redirect_stdout=False,
    )
    task = bar.add_task("starting", total=None)

    def update(done: int, total: int, label: str) -> None:
        bar.update(task, completed=done, total=total, description=printable(label), refresh=True)
        if sys.stderr.isatty():  # Not sooner: a script that `run` records has the terminal until now.
            bar.start()

    try:
        with redirect_stdout(sys.stderr):
            yield update
    finally:
        if bar.live.is_started:
            bar.stop()
