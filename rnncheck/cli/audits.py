"""The commands that run an audit: `compare` and `explain`."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NoReturn

import typer

from rnncheck.cli import options as o
from rnncheck.cli import output

if TYPE_CHECKING:
    from rnncheck.config.model import Config
    from rnncheck.report import Report

Progress = Callable[[int, int, str], None]
Measure = Callable[["Config", Callable[["Report"], None], Progress], "Report"]
"""Takes the config, a function that delivers the judged report, and a progress callback."""


def run_and_exit(options: dict[str, Any], measure: Measure, *reads: str | None) -> NoReturn:
    """What every command that measures does around `measure`: it reads the config under `options`, guards
    the outputs, writes and shows the report, and exits with the gate's code. `reads` are further inputs."""
    from rnncheck.api import files_read
    from rnncheck.config.load import build_config
    from rnncheck.render import terminal

    with output.take_outputs(options, *reads) as outputs, ExitStack() as bar:
        outputs.check()
        details = options.pop("details")
        settings = build_config(options.pop("config"), **options)
        outputs.check(*files_read(settings))
        outputs.set_aside()
        if output.STDOUT in outputs.targets.values():
            output.reserve_stdout()

        def deliver(report: "Report") -> None:
            bar.close()
            terminal.show(report, output.write_outputs(report, outputs), bool(details))

        report = measure(settings, deliver, bar.enter_context(output.progress()))
    assert report.gate is not None
    raise typer.Exit(report.gate.exit_code)


@o.with_options(
    o.MATRIX,
    o.DRAWN_WORKLOAD,
    o.OWN_WORKLOAD,
    o.POLICY,
    o.RUN,
    o.EFFORT,
    o.CONFIG,
    o.GATE,
    o.DETAILS,
    o.OUTPUTS,
)
def compare(**options: Any) -> None:
    """Measure each backend's drift from float64, and gate on it.

    With no GPU, the rows that need one are emulated. Lists are comma-separated.
    """
    from rnncheck.api import audit

    workers = options.pop("workers")
    run_and_exit(options, lambda config, deliver, progress: audit(config, deliver, None, progress, workers))


@o.with_options(o.MATRIX, o.DRAWN_WORKLOAD, o.OWN_WORKLOAD, o.RUN, o.CONFIG)
def explain(**options: Any) -> None:
    """Say which rounding causes each row's error, and what would help.

    Switches one source at a time in emulation. Uses one draw unless --draws says more.
    """
    from rnncheck.config.load import build_config

    settings = build_config(options.pop("config"), **options)

    from rnncheck.audit.explain.blame import explain
    from rnncheck.render.terminal_explain import show

    with output.progress() as progress:
        report, explanations = explain(settings, progress)
    show(report, explanations, output.console())
