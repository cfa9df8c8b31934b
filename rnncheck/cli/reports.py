"""The commands that read saved reports: `gate`, `report` and `diff`."""

from typing import Annotated, Any

import typer

from rnncheck.cli import options as o
from rnncheck.cli import output
from rnncheck.errors import InputError
from rnncheck.render.formats import OutputFiles


@o.with_options(o.CONFIG, o.GATE, o.OUTPUTS)
def gate(file: o.ReportFile, **options: Any) -> None:
    """Judge a saved report, without running anything.

    The limits are those of --config if it sets any, or else those that the report was saved with. Flags
    override either.
    """
    from rnncheck.config.load import override, read_config
    from rnncheck.gate import judge
    from rnncheck.render import terminal
    from rnncheck.report import Report

    with OutputFiles.taken_from(options, file) as outputs:
        outputs.check()
        report, config = Report.load(file), options.pop("config")
        given = report.config if config is None else read_config(config)
        if config is not None and not given.gate.thresholds and given.gate.baseline is None:
            # A config with no limit must not switch off those that the report was saved with.
            given = override(report.config, **given.gate.model_dump(exclude_defaults=True))
        rules = override(given, **options).gate
        outputs.check(rules.baseline)
        report.config = report.config.model_copy(update={"gate": rules})
        report = report.judged(judge.load_baseline(rules))
        terminal.show_gate(report, output.write_outputs(report, outputs))
    assert report.gate is not None
    raise typer.Exit(report.gate.exit_code)


@o.with_options(o.BUDGET, o.DETAILS, o.OUTPUTS)
def report(file: o.ReportFile, **options: Any) -> None:
    """Show a saved report, or write it in other formats.

    It keeps the gate's outcome that it was saved with, and exits with 0 whatever that was.
    """
    outputs = OutputFiles.taken_from(options, file)
    details = bool(options.pop("details"))

    from rnncheck.config.load import override
    from rnncheck.render import terminal
    from rnncheck.report import Report

    outputs.check()
    report = Report.load(file)
    if options["error_budget"] is not None:
        report.config = override(report.config, **options)
        report = report.concluded()
    console = output.write_outputs(report, outputs)
    if details or not outputs.targets:
        terminal.show(report, console, details)


def diff(
    files: Annotated[list[str], typer.Argument(metavar="REPORT...", help="Two or more, saved with --json.")],
) -> None:
    """Set saved reports side by side, and say what differs.

    It judges nothing, and exits with 0. To hold one report to another, give `gate` a --baseline.
    """
    if len(files) < 2:
        raise InputError("diff takes two or more reports. To show one, use `rnncheck report`.")

    from rnncheck.render.terminal_diff import show
    from rnncheck.report import Report

    show(files, [Report.load(file) for file in files], output.console())
