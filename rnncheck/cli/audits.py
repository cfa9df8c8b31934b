"""The commands that run an audit: `compare` and `explain`."""

from contextlib import ExitStack
from typing import Any

import typer

from rnncheck.cli import options as o
from rnncheck.cli import output


def compare(
    modes: o.Modes = None,
    backends: o.Backends = None,
    cells: o.Cells = None,
    executions: o.Executions = None,
    state_dtypes: o.StateDtypes = None,
    projection: o.Projection = None,
    batch: o.Batch = None,
    steps: o.Steps = None,
    input_size: o.InputSize = None,
    hidden: o.Hidden = None,
    layers: o.Layers = None,
    bidirectional: o.Bidirectional = False,
    heads: o.Heads = None,
    key_size: o.KeySize = None,
    reset_prob: o.ResetProb = None,
    regime: o.Regime = None,
    draws: o.Draws = None,
    seed: o.Seed = None,
    weights: o.Weights = None,
    module: o.Module = None,
    inputs: o.Inputs = None,
    layout: o.Layout = None,
    time_major: o.TimeMajor = False,
    head: o.Head = None,
    collect: o.Collect = None,
    device: o.Device = None,
    no_grad: o.NoGrad = False,
    no_timing: o.NoTiming = False,
    no_long_episode: o.NoLongEpisode = False,
    workers: o.Workers = None,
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
    details: o.Details = False,
    json: o.Json = None,
    csv: o.Csv = None,
    markdown: o.Markdown = None,
    html: o.Html = None,
    junit: o.Junit = None,
) -> None:
    """Measure each backend's drift from float64, and gate on it.

    With no GPU, the rows that need one are emulated. Lists are comma-separated.
    """
    options: dict[str, Any] = dict(
        locals(), require_gpu=require_gpu or None, bidirectional=bidirectional or None
    )
    del options["details"], options["workers"]

    from rnncheck.api import audit, files_read
    from rnncheck.config.load import build_config
    from rnncheck.render import terminal
    from rnncheck.report import Report

    outputs = output.take_outputs(options)
    settings = build_config(options.pop("config"), **options)
    output.check_outputs(*outputs.values(), inputs=[config, *files_read(settings)])
    if output.STDOUT in outputs.values():
        output.reserve_stdout()

    with output.no_stale_files(outputs.values()), ExitStack() as bar:

        def deliver(report: Report) -> None:
            bar.close()
            terminal.show(report, output.write_outputs(report, outputs), details)

        report = audit(settings, deliver, progress=bar.enter_context(output.progress()), workers=workers)
    assert report.gate is not None
    raise typer.Exit(report.gate.exit_code)


def explain(
    modes: o.Modes = None,
    backends: o.Backends = None,
    cells: o.Cells = None,
    executions: o.Executions = None,
    state_dtypes: o.StateDtypes = None,
    projection: o.Projection = None,
    batch: o.Batch = None,
    steps: o.Steps = None,
    input_size: o.InputSize = None,
    hidden: o.Hidden = None,
    layers: o.Layers = None,
    bidirectional: o.Bidirectional = False,
    heads: o.Heads = None,
    key_size: o.KeySize = None,
    reset_prob: o.ResetProb = None,
    regime: o.Regime = None,
    draws: o.Draws = None,
    seed: o.Seed = None,
    weights: o.Weights = None,
    module: o.Module = None,
    inputs: o.Inputs = None,
    layout: o.Layout = None,
    time_major: o.TimeMajor = False,
    device: o.Device = None,
    no_grad: o.NoGrad = False,
    no_long_episode: o.NoLongEpisode = False,
    config: o.ConfigFile = None,
) -> None:
    """Say which rounding causes each row's error, and what would help.

    Switches one source at a time in emulation. Uses one draw unless --draws says more.
    """
    options: dict[str, Any] = dict(locals(), bidirectional=bidirectional or None)

    from rnncheck.config.load import build_config

    settings = build_config(options.pop("config"), **options)

    from rnncheck.audit.explain.blame import explain
    from rnncheck.render.terminal_explain import show

    with output.progress() as progress:
        report, explanations = explain(settings, progress)
    show(report, explanations, output.console())
