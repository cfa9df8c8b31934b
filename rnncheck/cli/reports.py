"""The commands that read saved reports: `gate`, `report` and `diff`."""

from typing import Annotated, Any

import typer

from rnncheck.cli import options as o
from rnncheck.cli import output
from rnncheck.errors import InputError


def gate(
    file: o.ReportFile,
    config: o.ConfigFile = None,
    max_rel_error: o.MaxRelError = None,
    max_gain: o.MaxGain = None,
    max_grad_error: o.MaxGradError = None,
    max_state_grad_error: o.MaxStateGradError = None,
    max_long_error: o.MaxLongError = None,
    max_policy_kl: o.MaxPolicyKl = None,
    max_ratio_spread: o.MaxRatioSpread = None,
    max_bias_spread: o.MaxBiasSpread = None,
    max_changed_actions: o.MaxChangedActions = None,
    baseline: o.Baseline = None,
    no_baseline: o.NoBaseline = False,
    baseline_ratio: o.BaselineRatio = None,
    max_slowdown: o.MaxSlowdown = None,
    require_gpu: o.RequireGpu = False,
    error_budget: o.ErrorBudget = None,
    json: o.Json = None,
    csv: o.Csv = None,
    markdown: o.Markdown = None,
    html: o.Html = None,
    junit: o.Junit = None,
) -> None:
    """Judge a saved report, without running anything.

    The gate is that of --config, or else the one that the report was saved with. Flags override either.
    """
    options: dict[str, Any] = dict(locals(), require_gpu=require_gpu or None)
    del options["file"], options["config"]

    from rnncheck.config.load import override, read_config
    from rnncheck.gate import judge
    from rnncheck.render import terminal
    from rnncheck.report import Report

    outputs = output.take_outputs(options)
    report = Report.load(file)
    rules = override(report.config if config is None else read_config(config), **options).gate
    output.check_outputs(*outputs.values(), inputs=[file, config, rules.baseline])

    report.config = report.config.model_copy(update={"gate": rules})
    report = judge.judged(report, judge.load_baseline(rules))
    terminal.show_gate(report, output.write_outputs(report, outputs))
    assert report.gate is not None
    raise typer.Exit(report.gate.exit_code)


def report(
    file: o.ReportFile,
    error_budget: o.ErrorBudget = None,
    details: o.Details = False,
    json: o.Json = None,
    csv: o.Csv = None,
    markdown: o.Markdown = None,
    html: o.Html = None,
    junit: o.Junit = None,
) -> None:
    """Show a saved report, or write it in other formats.

    It keeps the gate's outcome that it was saved with, and exits with 0 whatever that was.
    """
    outputs = output.take_outputs(dict(locals()))

    from rnncheck.config.load import override
    from rnncheck.render import terminal
    from rnncheck.report import Report

    output.check_outputs(*outputs.values(), inputs=[file])
    report = Report.load(file)
    report.config = override(report.config, error_budget=error_budget)
    console = output.write_outputs(report, outputs)
    if details or not outputs:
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
