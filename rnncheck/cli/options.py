"""The options that commands share, in groups. Each is declared once, by its parameter's name."""

import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import typer

from rnncheck import catalog
from rnncheck.metrics import LIMITS
from rnncheck.text import flag

Option = tuple[type, str | None, str]
"""The type of its value, what `--help` calls that value, and its help. A list that is given twice adds up."""
Command = Callable[..., None]

MATRIX: dict[str, Option] = {
    "modes": (
        list[str],
        "LIST",
        "ieee (or fp32), tf32, tf32x3 (the default three), tf32-rn, fp16x3, fp16, bf16, int8; "
        "or fast, high-prec, auto.",
    ),
    "backends": (
        list[str],
        "LIST",
        f"{', '.join(catalog.BACKENDS)}; or your own, as package.module:function. "
        "By default those that suit the cell.",
    ),
    "cells": (
        list[str],
        "LIST",
        f"{', '.join(catalog.CELLS)}; or your own, as package.module:name. The first two by default.",
    ),
    "executions": (
        list[str],
        "LIST",
        "eager (the default), autocast, autocast-nocache, compile, compile-casts, func-grad, vmap.",
    ),
    "state_dtypes": (
        list[str],
        "LIST",
        "How the state is stored between steps: fp32, fp16, bf16, or scaled int16, int8, fp8. With -sr, "
        "as in int8-sr, it is rounded stochastically. Or your own, as package.module:function.",
    ),
    "state_every": (int, "N", "Store the state only every N steps, and keep it in fp32 in between."),
    "projection": (str, "MODE", "Another mode for the products around the recurrent kernel."),
}
DRAWN_WORKLOAD: dict[str, Option] = {
    "batch": (int, "N", "Sequences in the batch."),
    "steps": (int, "N", "Steps in the rollout."),
    "input_size": (int, "N", "Features of each input."),
    "hidden": (int, "N", "Hidden units."),
    "layers": (int, "N", "Stacked layers."),
    "bidirectional": (bool, None, "Draw layers that run in both directions."),
    "heads": (int, "N", "Heads of a linear cell. --hidden is each one's values."),
    "key_size": (int, "N", "Size of a linear cell's keys."),
    "key_heads": (int, "N", "Heads of q and k, which groups of the other heads share."),
    "min_log_decay": (float, "X", "A kernel's domain. Drawn gates, checks and corners stay above it."),
    "reset_prob": (float, "P", "Chance of an episode reset at each step."),
    "regime": (str, "NAME", "Synthetic weights: long-memory (unless told), default, slow, chaotic."),
    "draws": (int, "N", "Independent draws behind each interval."),
    "seed": (int, "N", "Seed of all that is drawn."),
}
OWN_WORKLOAD: dict[str, Option] = {
    "weights": (str, "FILE", "Your checkpoint, or a saved recording."),
    "module": (str, "NAME", "Which RNN in it, or all; `rnncheck inspect` lists them."),
    "inputs": (str, "FILE", "Your inputs, with any resets and states."),
    "layout": (str, "NAME", "Axes of the inputs: batch-first or time-major."),
    "time_major": (bool, None, "Short for --layout time-major."),
}
POLICY: dict[str, Option] = {
    "head": (str, "NAME", "The policy's head: package.module:function, or its one linear layer."),
    "collect": (str, '"BACKEND MODE"', "What collects the rollouts, a step at a time. fp32 unless told."),
}
DEVICE: dict[str, Option] = {"device": (str, "NAME", "auto (the default), cpu, cuda or cuda:N.")}
RUN: dict[str, Option] = {
    **DEVICE,
    "no_grad": (bool, None, "Skip the backward pass."),
    "no_long_episode": (bool, None, "Skip the long episode."),
}
EFFORT: dict[str, Option] = {
    "sweep": (bool, None, "Also check a linear cell at the K, V and T where kernels break."),
    "no_timing": (bool, None, "Skip the timing."),
    "workers": (int, "N", "The most processes that compile kernels side by side."),
}
CONFIG: dict[str, Option] = {"config": (str, "FILE", "A TOML config. Flags override it.")}
BUDGET: dict[str, Option] = {
    "error_budget": (float, "X", "Recommend the fastest row within this relative error.")
}
GATE: dict[str, Option] = {
    **{limit: (float, "X", f"Limit on {metric.name} ({metric.label}).") for limit, metric in LIMITS.items()},
    "baseline": (str, "FILE", "An earlier JSON report to hold this one to."),
    "no_baseline": (bool, None, "Ignore the config's baseline, to record one."),
    "baseline_ratio": (float, "X", "How many times the baseline's error is allowed (1.5)."),
    "max_slowdown": (float, "X", "By what factor a speed-up may fall below the baseline's."),
    "require_gpu": (bool, None, "Emulated rows, or no GPU, are inconclusive."),
    **BUDGET,
}
DETAILS: dict[str, Option] = {"details": (bool, None, "Show every table.")}
JSON: dict[str, Option] = {"json": (str, "FILE", "Save everything as JSON. For any output, - is stdout.")}
OUTPUTS: dict[str, Option] = {
    **JSON,
    "csv": (str, "FILE", "Save the rows as CSV."),
    "markdown": (str, "FILE", "Save Markdown, for a job summary."),
    "html": (str, "FILE", "Save one self-contained page with plots."),
    "junit": (str, "FILE", "Save JUnit XML, one test case for each row."),
}

ReportFile = Annotated[str, typer.Argument(metavar="REPORT", help="A report saved with --json.")]


def _parameter(name: str, option: Option) -> inspect.Parameter:
    kind, metavar, text = option
    declared = typer.Option(
        flag(name), min=1 if name == "workers" else None, metavar=metavar, help=text, show_default=False
    )
    annotation: Any = Annotated[kind | None, declared]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def with_options(*groups: Mapping[str, Option]) -> Callable[[Command], Command]:
    """Gives a command these options, which it takes as `**options`. One that is not given is None."""

    def decorate(command: Command) -> Command:
        own = [p for p in inspect.signature(command).parameters.values() if p.kind is not p.VAR_KEYWORD]
        parameters = own + [_parameter(*item) for group in groups for item in group.items()]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate
