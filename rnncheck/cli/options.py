"""The options that commands share. Name each parameter as its flag; the default is None, or False."""

from typing import Annotated, Any

import typer


def _option(flag: str, metavar: str | None, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=text, show_default=False)


# Matrix
Modes = Annotated[
    str | None,
    _option(
        "--modes",
        "LIST",
        "ieee, tf32, tf32x3 (the default three), tf32-rn, fp16x3, fp16, bf16; or fast, high-prec, auto.",
    ),
]
Backends = Annotated[
    str | None,
    _option(
        "--backends",
        "LIST",
        "scan, cudnn, triton (the default three), loop, torchrl-pad, torchrl-scan, torchrl-triton; "
        "or your own, as package.module:function.",
    ),
]
Cells = Annotated[str | None, _option("--cells", "LIST", "gru, lstm. Both by default.")]
Executions = Annotated[
    str | None,
    _option(
        "--executions",
        "LIST",
        "eager (the default), autocast, autocast-nocache, compile, compile-casts, func-grad, vmap.",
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
ResetProb = Annotated[float | None, _option("--reset-prob", "P", "Chance of an episode reset at each step.")]
Regime = Annotated[
    str | None, _option("--regime", "NAME", "Synthetic weights: long-memory (unless told), default, chaotic.")
]
Draws = Annotated[int | None, _option("--draws", "N", "Independent draws behind each interval.")]
Seed = Annotated[int | None, _option("--seed", "N", "Seed of all that is drawn.")]

# Own workload
Weights = Annotated[str | None, _option("--weights", "FILE", "Your checkpoint, or a saved recording.")]
Module = Annotated[str | None, _option("--module", "NAME", "Which RNN in it; `rnncheck inspect` lists them.")]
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
ConfigFile = Annotated[str | None, _option("--config", "FILE", "A TOML config. Flags override it.")]

# Gate
MaxRelError = Annotated[
    float | None, _option("--max-rel-error", "X", "Limit on the outputs' relative error.")
]
MaxGain = Annotated[float | None, _option("--max-gain", "X", "Limit on the size of the gain (the bias).")]
MaxGradError = Annotated[
    float | None, _option("--max-grad-error", "X", "Limit on the worst gradient's error.")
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
Json = Annotated[
    str | None, _option("--json", "FILE", "Save everything as JSON. For any output, - is stdout.")
]
Csv = Annotated[str | None, _option("--csv", "FILE", "Save the rows as CSV.")]
Markdown = Annotated[str | None, _option("--markdown", "FILE", "Save Markdown, for a job summary.")]
Html = Annotated[str | None, _option("--html", "FILE", "Save one self-contained page with plots.")]
Junit = Annotated[str | None, _option("--junit", "FILE", "Save JUnit XML, one test case for each row.")]

ReportFile = Annotated[str, typer.Argument(metavar="REPORT", help="A report saved with --json.")]
