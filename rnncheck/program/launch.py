"""From a command line to a recording: starting the script, and stopping it with all its processes."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from rnncheck.errors import InputError

if TYPE_CHECKING:  # It imports torch, which need not delay the script.
    from rnncheck.loaders.recording import Recording

Say = Callable[[str], None]

# The files through which the script's process answers.
RECORDING, REFUSAL, NOTES, DONE, ELSEWHERE = "recording.npz", "refusal", "notes", "done", "elsewhere"

ONE_PROCESS = "Run it so that one process both collects and trains, for example with no rollout workers."
NO_RNN = (
    "the script called no recurrent layer. rnncheck records torch's GRU, LSTM and RNN, their cells, "
    "TorchRL's and rnncheck.nn's. For a cell of your own, or one in TorchScript, use rnncheck.as_cell."
)
IN_ANOTHER_PROCESS = f"the script runs its RNN in another process, which cannot be recorded. {ONE_PROCESS}"
DISTRIBUTED = f"a distributed launch cannot be recorded. {ONE_PROCESS}"
_LAUNCHERS = ("torchrun", "torch.distributed.", "accelerate", "deepspeed", "mpirun", "mpiexec", "srun")


def python_arguments(words: list[str]) -> list[str]:
    """What follows `python` in the command that runs the script. A leading `python` is dropped."""
    if words and Path(words[0]).name.rstrip("0123456789.") == "python":
        words = words[1:]
    if words in ([], ["-m"]):
        raise InputError("give the script after --, as in: rnncheck run -- train.py --env CartPole-v1")
    target = words[1] if words[0] == "-m" else words[0]
    is_launcher = Path(target).name.startswith(_LAUNCHERS) and not target.endswith(".py")
    if is_launcher or os.environ.get("WORLD_SIZE", "1") not in ("", "1"):
        raise InputError(DISTRIBUTED)
    if words[0] != "-m" and not os.path.exists(target):
        raise InputError(f"there is no script {target}. Give a Python file, or -m and a module.")
    if os.name != "posix":
        raise InputError("rnncheck run needs Linux or macOS. Use rnncheck.capture in the script.")
    return words


def _descendants(root: int) -> list[int]:
    """The processes below `root`, as far as /proc shows them."""
    children = defaultdict(list)
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            children[int(stat.read_bytes().rpartition(b")")[2].split()[1])].append(int(stat.parent.name))
    found = list(children[root])
    for process in found:
        found += children[process]
    return found


def _kill(script: subprocess.Popen) -> None:
    """Ends the script's process group, and its descendants outside that, with no `finally` or handler run.

    All are frozen first, so that none can see another go and start to clean up.
    """
    targets = [-script.pid]
    with suppress(OSError):
        os.killpg(script.pid, signal.SIGSTOP)
    targets += _descendants(script.pid) if script.returncode is None else []
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for target in targets:
            with suppress(OSError):
                os.kill(target, number)
    script.wait()


def _run(arguments: list[str], folder: Path, after: int, keep_running: bool, **variables: str) -> int:
    """Runs the script, which leaves its answer in `folder`. Returns its exit code, or 0 if it was stopped."""
    options = {"folder": str(folder), "after": after, "keep_running": keep_running}
    options |= {"launcher": os.getpid(), "python": sys.prefix}
    path = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    variables |= {"RNNCHECK_RUN": json.dumps(options), "PYTHONPATH": os.pathsep.join(filter(None, path))}
    script = subprocess.Popen(
        [sys.executable, *arguments], env=os.environ | variables, start_new_session=True
    )
    hang_up = signal.signal(signal.SIGHUP, signal.default_int_handler)  # The script has no terminal.
    try:
        while script.poll() is None and (keep_running or not (folder / DONE).exists()):
            time.sleep(0.01)
        return script.returncode or 0
    except KeyboardInterrupt:
        if keep_running:  # It is a real run, which may save its work as it always does.
            os.killpg(script.pid, signal.SIGINT)
            script.wait()
        raise
    finally:
        signal.signal(signal.SIGHUP, hang_up)
        if script.returncode is None or not keep_running:
            _kill(script)


def _check_answer(folder: Path, exit_code: int) -> None:
    """Raises the reason why there is nothing to audit, if there is one."""
    if exit_code:
        how = f"exit code {exit_code}" if exit_code > 0 else f"signal {-exit_code}"
        raise InputError(f"the script failed with {how}, so nothing was audited.")
    if (folder / REFUSAL).exists():
        raise InputError((folder / REFUSAL).read_text(encoding="utf-8"))
    if not (folder / RECORDING).exists():
        raise InputError(IN_ANOTHER_PROCESS if (folder / ELSEWHERE).exists() else NO_RNN)


def _record_once(
    arguments: list[str], after: int, keep_running: bool, save: str | None, say: Say, **variables: str
) -> "Recording":
    with tempfile.TemporaryDirectory(prefix="rnncheck-") as name:
        folder, exit_code = Path(name), None
        try:
            exit_code = _run(arguments, folder, after, keep_running, **variables)
        finally:
            # A recording that was whole before the script failed is still worth keeping.
            if (folder / NOTES).exists() and (exit_code == 0 or (folder / DONE).exists()):
                from rnncheck.loaders.recording import Recording

                recording = Recording.load(folder / RECORDING)
                if save is not None:
                    recording.save(save)
        _check_answer(folder, exit_code)
        for note in (folder / NOTES).read_text(encoding="utf-8").splitlines():
            say(note)
    return recording


def record(arguments: list[str], after: int, keep_running: bool, save: str | None, say: Say) -> "Recording":
    """The recording of `python ARGUMENTS`, which is also saved as `save`. `say` is told what was left out.

    A head cannot be followed through compiled code, so such a script is run again without the compiler.
    That run gives the rollout and the head, and the first one the arithmetic and the replay.
    """
    first = _record_once(arguments, after, keep_running, save, say)
    programs = first.programs()
    if keep_running or not any(each.collection and each.collection.compiled for each in programs.values()):
        return first
    say("the script collects under torch.compile. It is run once more without that, to follow its head.")
    with suppress(InputError):
        eager = _record_once(arguments, after, False, None, lambda _: None, TORCHDYNAMO_DISABLE="1")
        if (found := eager.programs()).keys() == programs.keys():
            for name, program in programs.items():
                program.no_head = found[name].no_head
            first = eager.with_programs(programs)
    if save is not None:
        first.save(save)
    return first
