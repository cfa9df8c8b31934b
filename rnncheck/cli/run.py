"""The command `run`, which records a training script and audits its RNNs."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rnncheck.cli import options as o
from rnncheck.cli.audits import Progress, run_and_exit
from rnncheck.errors import InputError
from rnncheck.text import printable

if TYPE_CHECKING:
    from rnncheck.config.model import Config
    from rnncheck.loaders.recording import Recording
    from rnncheck.report import Report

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


@o.with_options(_RECORDING, o.POLICY, o.MATRIX, o.RUN, o.EFFORT, o.CONFIG, o.GATE, o.DETAILS, o.OUTPUTS)
def run(script: _Script = None, **options: Any) -> None:
    """Audit your training script, in the setting that it uses.

    The script runs unmodified until it has collected a rollout and made one training pass over it. It is then
    killed, so that it saves nothing. Example: rnncheck run -- train.py --env CartPole-v1
    """
    from rnncheck.api import audit
    from rnncheck.gate.judge import load_baseline
    from rnncheck.program.launch import python_arguments, record
    from rnncheck.render.formats import check_outputs

    arguments = python_arguments(script or [])
    after, keep_running, save = options.pop("after") or 0, options.pop("keep_running"), options.pop("save")
    workers = options.pop("workers")
    if after < 0 or (workers is not None and workers < 1):
        raise InputError("--after must be 0 or more." if after < 0 else "--workers must be 1 or more.")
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
