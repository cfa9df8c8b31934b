"""The options that commands share. Name each parameter as its flag; the default is None, or False."""

from typing import Annotated, Any

import typer

from rnncheck import catalog


def _option(flag: str, metavar: str | None, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=text, show_default=False)


# Matrix. A list that is given twice adds up.
Modes = Annotated[
    list[str] | None,
    _option(
        "--modes",
        "LIST",
        "ieee (or fp32), tf32, tf32x3 (the default three), tf32-rn, fp16x3, fp16, bf16, int8; "
        "or fast, high-prec, auto.",
    ),
]
Backends = Annotated[
    list[str] | None,
    _option(
        "--backends",
        "LIST",
        f"{', '.join(catalog.BACKENDS)}; or your own, as package.module:function. "
        "By default those that suit the cell.",
    ),
]
Cells = Annotated[
    list[str] | None,
    _option(
        "--cells",
        "LIST",
        f"{', '.join(catalog.CELLS)}; or your own, as package.module:name. The first two by default.",
    ),
]
Executions = Annotated[
    list[str] | None,
    _option(
        "--executions",
        "LIST",
        "eager (the default), autocast, autocast-nocache, compile, compile-casts, func-grad, vmap.",
    ),
]
StateDtypes = Annotated[
    list[str] | None,
    _option(
        "--state-dtypes",
        "LIST",
        "How the state is stored between steps: fp32, fp16, bf16; fp16-sr, bf16-sr round stochastically.",
    ),
]
Projection = Annotated[
    str | None, _option("--projection", "MODE", "Another mode for the products around the recurrent kernel.")
]

# Synthetic workload
Batch = Annotated[int | None, _option("--batch", "N", "Sequences in the batch.")]
Steps = Annotated[int | None, _option("--steps", "N", "Steps in the rollout.")]
InputSize = Annotated[int | None, _option("--input-size", "N", "Features of each input.")]
Hidden = Annotated[int | None, _option("--hidden", "N", "Hidden units.")]
Layers = Annotated[int | None, _option("--layers", "N", "Stacked layers.")]
Bidirectional = Annotated[bool, _option("--bidirectional", None, "Draw layers that run in both directions.")]
Heads = Annotated[
    int | None, _option("--heads", "N", "Heads of a linear cell. --hidden is each one's values.")
]
KeySize = Annotated[int | None, _option("--key-size", "N", "Size of a linear cell's keys.")]
ResetProb = Annotated[float | None, _option("--reset-prob", "P", "Chance of an episode reset at each step.")]
Regime = Annotated[
    str | None,
    _option("--regime", "NAME", "Synthetic weights: long-memory (unless told), default, slow, chaotic."),
]
Draws = Annotated[int | None, _option("--draws", "N", "Independent draws behind each interval.")]
Seed = Annotated[int | None, _option("--seed", "N", "Seed of all that is drawn.")]

# Own workload
Weights = Annotated[str | None, _option("--weights", "FILE", "Your checkpoint, or a saved recording.")]
Module = Annotated[
    str | None, _option("--module", "NAME", "Which RNN in it, or all; `rnncheck inspect` lists them.")
]
Inputs = Annotated[str | None, _option("--inputs", "FILE", "Your inputs, with any resets and states.")]
Layout = Annotated[str | None, _option("--layout", "NAME", "Axes of the inputs: batch-first or time-major.")]
TimeMajor = Annotated[bool, _option("--time-major", None, "Short for --layout time-major.")]
Head = Annotated[
    str | None,
    _option("--head", "NAME", "The policy's last linear layer in the checkpoint, for KL and more."),
]

# Run
Device = Annotated[str | None, _option("--device", "NAME", "auto (the default), cpu, cuda or cuda:N.")]
NoGrad = Annotated[bool, _option("--no-grad", None, "Skip the backward pass.")]
NoTiming = Annotated[bool, _option("--no-timing", None, "Skip the timing.")]
NoLongEpisode = Annotated[bool, _option("--no-long-episode", None, "Skip the long episode.")]
Collect = Annotated[
    str | None,
    _option("--collect", '"BACKEND MODE"', "What collects the rollouts, a step at a time. fp32 unless told."),
]
Workers = Annotated[
    int | None,
    typer.Option(
        "--workers", metavar="N", min=1, max=64, help="The most processes that run rows.", show_default=False
    ),
]
ConfigFile = Annotated[str | None, _option("--config", "FILE", "A TOML config. Flags override it.")]

# Gate
MaxRelError = Annotated[
    float | None, _option("--max-rel-error", "X", "Limit on the outputs' relative error.")
]
MaxGain = Annotated[float | None, _option("--max-gain", "X", "Limit on the size of the gain (the bias).")]
MaxGradError = Annotated[
    float | None, _option("--max-grad-error", "X", "Limit on the worst gradient's error.")
]
MaxStateGradError = Annotated[
    float | None,
    _option(
        "--max-state-grad-error", "X", "Limit on the gradients through the final and of the initial state."
    ),
]
MaxLongError = Annotated[
    float | None, _option("--max-long-error", "X", "Limit on the error late in the long episode.")
]
MaxBiasSpread = Annotated[
    float | None,
    _option("--max-bias-spread", "X", "Limit on the part of the PPO ratio's spread that is bias."),
]
MaxPolicyKl = Annotated[float | None, _option("--max-policy-kl", "X", "Limit on the policy's KL divergence.")]
MaxRatioSpread = Annotated[
    float | None, _option("--max-ratio-spread", "X", "Limit on the PPO ratio's spread.")
]
MaxChangedActions = Annotated[
    float | None, _option("--max-changed-actions", "X", "Limit on the share of changed actions, from 0 to 1.")
]
Baseline = Annotated[str | None, _option("--baseline", "FILE", "An earlier JSON report to hold this one to.")]
NoBaseline = Annotated[bool, _option("--no-baseline", None, "Ignore the config's baseline, to record one.")]
BaselineRatio = Annotated[
    float | None, _option("--baseline-ratio", "X", "How many times the baseline's error is allowed (1.5).")
]
MaxSlowdown = Annotated[
    float | None, _option("--max-slowdown", "X", "By what factor a speed-up may fall below the baseline's.")
]
RequireGpu = Annotated[bool, _option("--require-gpu", None, "Emulated rows, or no GPU, are inconclusive.")]
ErrorBudget = Annotated[
    float | None, _option("--error-budget", "X", "Recommend the fastest row within this relative error.")
]

# Output
Details = Annotated[bool, _option("--details", None, "Show every table.")]
Json = Annotated[
    str | None, _option("--json", "FILE", "Save everything as JSON. For any output, - is stdout.")
]
Csv = Annotated[str | None, _option("--csv", "FILE", "Save the rows as CSV.")]
Markdown = Annotated[str | None, _option("--markdown", "FILE", "Save Markdown, for a job summary.")]
Html = Annotated[str | None, _option("--html", "FILE", "Save one self-contained page with plots.")]
Junit = Annotated[str | None, _option("--junit", "FILE", "Save JUnit XML, one test case for each row.")]

ReportFile = Annotated[str, typer.Argument(metavar="REPORT", help="A report saved with --json.")]
