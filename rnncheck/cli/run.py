"""The command `run`, which records a training script and audits its RNNs."""

import sys
import tempfile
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


def _record(arguments: list[str], after: int, keep_running: bool, save: str | None) -> "Recording":
    from rnncheck.program import launch

    with tempfile.TemporaryDirectory(prefix="rnncheck-") as name:
        folder, exit_code = Path(name), 0
        try:
            exit_code = launch.record(arguments, folder, after, keep_running)
        finally:
            if (folder / launch.NOTES).exists():  # The recording is whole, whatever became of the script.
                from rnncheck.loaders.recording import Recording

                recording = Recording.load(folder / launch.RECORDING)
                if save is not None:
                    recording.save(save)
        launch.check_answer(folder, exit_code)
        for note in (folder / launch.NOTES).read_text(encoding="utf-8").splitlines():
            sys.stderr.write(f"rnncheck run: {printable(note)}\n")
    return recording


@o.with_options(_RECORDING, o.POLICY, o.MATRIX, o.RUN, o.EFFORT, o.CONFIG, o.GATE, o.DETAILS, o.OUTPUTS)
def run(script: _Script = None, **options: Any) -> None:
    """Audit your training script, in the setting that it uses.

    The script runs unmodified until it has collected a rollout and made one training pass over it. It is then
    killed, so that it saves nothing. Example: rnncheck run -- train.py --env CartPole-v1
    """
    from rnncheck.api import audit
    from rnncheck.gate.judge import load_baseline
    from rnncheck.program.launch import python_arguments
    from rnncheck.render.formats import check_outputs

    arguments = python_arguments(script or [])
    after, keep_running, save = options.pop("after") or 0, options.pop("keep_running"), options.pop("save")
    workers = options.pop("workers")
    if after < 0 or (workers is not None and workers < 1):
        raise InputError("--after must be 0 or more." if after < 0 else "--workers must be 1 or more.")
    reads = [word for word in arguments if Path(word).suffix == ".py"]

    def measure(config: "Config", deliver: Callable[["Report"], None], progress: Progress) -> "Report":
        load_baseline(config.gate)  # What is wrong with the options is said before the script runs.
        if save is not None:
            check_outputs(save, inputs=[*reads, config_file, config.gate.baseline])
        recording = _record(arguments, after, bool(keep_running), save)
        # The recording takes the place of the config's workloads.
        first = config.workloads[0]
        workload = type(first)(module=first.module, head=first.head, weights=save)
        device = recording.device() if config.run.device == "auto" else config.run.device
        run = config.run.model_copy(update={"device": device})
        config = config.model_copy(update={"workloads": [workload], "run": run})
        return audit(config, deliver, {} if save else {"weights": recording}, progress, workers)

    config_file = options["config"]
    run_and_exit(options, measure, *reads, save)
