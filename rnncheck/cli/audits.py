"""The commands that run an audit: `compare`, `run`, `lm` and `explain`."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from rnncheck.cli import options as o
from rnncheck.cli import output
from rnncheck.errors import InputError
from rnncheck.render.formats import STDOUT, OutputFiles, check_outputs
from rnncheck.text import printable

if TYPE_CHECKING:
    from rnncheck.config.model import Config
    from rnncheck.loaders.recording import Recording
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

    with OutputFiles.taken_from(options, *reads) as outputs, ExitStack() as bar:
        outputs.check()
        details = options.pop("details")
        settings = build_config(options.pop("config"), **options)
        outputs.check(*files_read(settings))
        outputs.set_aside()
        if STDOUT in outputs.targets.values():
            output.reserve_stdout()

        def deliver(report: "Report") -> None:
            bar.close()
            terminal.show(report, output.write_outputs(report, outputs), bool(details))

        report = measure(settings, deliver, bar.enter_context(output.progress()))
    assert report.gate is not None
    raise typer.Exit(report.gate.exit_code)


_AUDITED = o.MATRIX | o.DRAWN_WORKLOAD | o.OWN_WORKLOAD
_JUDGED = o.RUN | o.EFFORT | o.CONFIG | o.GATE | o.DETAILS | o.OUTPUTS


@o.with_options(_AUDITED, o.POLICY, _JUDGED)
def compare(**options: Any) -> None:
    """Measure each backend's drift from float64, and gate on it.

    With no GPU, the rows that need one are emulated. Lists are comma-separated.
    """
    from rnncheck.api import audit

    workers = options.pop("workers")
    run_and_exit(options, lambda config, deliver, progress: audit(config, deliver, None, progress, workers))


@o.with_options(_AUDITED, o.RUN, o.CONFIG)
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


_RECORDING: dict[str, o.Option] = {
    "after": (int, "N", "Record the first collection that begins after N optimiser steps."),
    "save": (str, "FILE", "Keep the recording, for compare --weights."),
    "keep_running": (bool, None, "Let the script finish, and audit afterwards."),
    "module": (str, "NAME", "Audit only this RNN."),
}
_Script = Annotated[
    list[str] | None, typer.Argument(metavar="-- SCRIPT [ARGS]...", help="Or -m MODULE.", show_default=False)
]


def _say(note: str) -> None:
    typer.echo(f"rnncheck run: {printable(note)}", err=True)


def _for_recording(config: "Config", recording: "Recording", path: str | None) -> "Config":
    """`config` with the recording as its one workload, by default on the program's device."""
    first, device = config.workloads[0], config.run.device
    if device == "auto":
        devices = [each.own.device for each in recording.programs().values() if each.own]
        device = next((each for each in devices if each.startswith("cuda")), "cpu")
    workload = type(first)(module=first.module, head=first.head, weights=path)
    return config.model_copy(
        update={"workloads": [workload], "run": config.run.model_copy(update={"device": device})}
    )


@o.with_options(_RECORDING, o.POLICY, o.MATRIX, _JUDGED)
def run(script: _Script = None, **options: Any) -> None:
    """Audit your training script, in the setting that it uses.

    The script runs unmodified until it has collected a rollout and made one training pass over it. It is then
    killed, so that it saves nothing. Example: rnncheck run -- train.py --env CartPole-v1
    """
    from rnncheck.api import audit
    from rnncheck.gate.judge import load_baseline
    from rnncheck.program.launch import python_arguments, record

    arguments = python_arguments(script or [])
    after, keep_running, save = options.pop("after") or 0, options.pop("keep_running"), options.pop("save")
    workers = options.pop("workers")
    if after < 0:
        raise InputError("--after must be 0 or more.")
    reads = [path for word in arguments for path in (word, word.partition("=")[2]) if os.path.isfile(path)]

    def measure(config: "Config", deliver: Callable[["Report"], None], progress: Progress) -> "Report":
        load_baseline(config.gate)  # What is wrong with the options is said before the script runs.
        if save is not None:
            check_outputs(save, inputs=[*reads, config_file, config.gate.baseline])
        recording = record(arguments, after, bool(keep_running), save, _say)
        recording.name = Path(arguments[arguments[0] == "-m"]).name
        config = _for_recording(config, recording, save)
        return audit(config, deliver, {} if save else {"weights": recording}, progress, workers)

    config_file = options["config"]
    run_and_exit(options, measure, *reads, save)


_TEXT: dict[str, o.Option] = {
    "text": (str, "FILE", "UTF-8 text to decode. Without it, the model samples its own."),
    "prompt_tokens": (int, "N", "Tokens of each sequence that are prefilled in one call (256)."),
    "steps": (int, "N", "Tokens that are then decoded one at a time (512)."),
    "batch": (int, "N", "Sequences (4, or 8 on a GPU, if the text has as many)."),
    "seed": (int, "N", "Seed of the sampled text."),
}
_STATES: dict[str, o.Option] = {
    "state_dtypes": o.MATRIX["state_dtypes"],
    "state_every": o.MATRIX["state_every"],
    "max_kl": (
        float,
        "X",
        "The KL that a state may cost. Each format in --state-dtypes must be within it. Without that list, "
        "some narrow format must.",
    ),
}
_MODEL: dict[str, o.Option] = {
    "dtype": (str, "NAME", "What the model computes in: fp32 (the default), bf16 or fp16."),
    "trust_remote_code": (bool, None, "Run the code that comes with the model."),
    **o.DEVICE,
}
_GATE = {name: o.GATE[name] for name in ("baseline", "no_baseline", "baseline_ratio", "require_gpu")}


@o.with_options(_TEXT, _STATES, _MODEL, o.CONFIG, _GATE, o.DETAILS, o.OUTPUTS)
def lm(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A model's folder, or its name on the hub.")],
    **options: Any,
) -> None:
    """Find how small a language model's recurrent state can be.

    Decodes text with the cached state stored in each format, and measures what that does to the next tokens.
    """
    from rnncheck.lm.api import audit, files_of, mode_of
    from rnncheck.lm.model import Subject

    text, prompt_tokens = options.pop("text"), options.pop("prompt_tokens")
    is_trusted = bool(options.pop("trust_remote_code"))
    options["modes"] = mode_of(options.pop("dtype"))

    def measure(config: Any, deliver: Any, progress: Any) -> Any:
        return audit(config, Subject(model, None, text, prompt_tokens, is_trusted), deliver, progress)

    run_and_exit(options, measure, text, *files_of(model))
