"""From a script's command line to its recording."""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from rnncheck.errors import InputError
from rnncheck.program import launch

if TYPE_CHECKING:  # It imports torch, which need not delay the script.
    from rnncheck.loaders.recording import Recording

Say = Callable[[str], None]


def _run_once(
    arguments: list[str], after: int, keep_running: bool, save: str | None, say: Say, **variables: str
) -> "Recording":
    with tempfile.TemporaryDirectory(prefix="rnncheck-") as name:
        folder, exit_code = Path(name), None
        try:
            exit_code = launch.record(arguments, folder, after, keep_running, **variables)
        finally:
            # A recording that was whole before the script failed is still worth keeping.
            if (folder / launch.NOTES).exists() and (exit_code == 0 or (folder / launch.DONE).exists()):
                from rnncheck.loaders.recording import Recording

                recording = Recording.load(folder / launch.RECORDING)
                if save is not None:
                    recording.save(save)
        launch.check_answer(folder, exit_code)
        for note in (folder / launch.NOTES).read_text(encoding="utf-8").splitlines():
            say(note)
    return recording


def record(arguments: list[str], after: int, keep_running: bool, save: str | None, say: Say) -> "Recording":
    """The recording of `python ARGUMENTS`, which is also saved as `save`. `say` is told what was left out.

    A head cannot be followed through compiled code, so such a script is run again without the compiler.
    That run gives the rollout and the head, and the first one the arithmetic and the replay.
    """
    first = _run_once(arguments, after, keep_running, save, say)
    programs = first.programs()
    if keep_running or not any(each.collection and each.collection.compiled for each in programs.values()):
        return first
    say("the script collects under torch.compile. It is run once more without that, to follow its head.")
    with suppress(InputError):
        eager = _run_once(arguments, after, False, None, lambda _: None, TORCHDYNAMO_DISABLE="1")
        if (found := eager.programs()).keys() == programs.keys():
            for name, program in programs.items():
                program.no_head = found[name].no_head
            first = eager.with_programs(programs)
    if save is not None:
        first.save(save)
    return first
