"""Calling functions in fresh interpreters that never outlive this process. Imports no torch.

`multiprocessing` would run the caller's script again in each of them, and a fork cannot use CUDA.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from threading import Thread


@contextmanager
def side_by_side(calls: Sequence[Callable[[], object]]) -> Iterator[list[subprocess.Popen[bytes]]]:
    """A running process for each call, which is pickled. Leaving the block ends those that still run."""
    with ExitStack() as stack:
        folder, processes = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        for number, call in enumerate(calls):
            (path := folder / str(number)).write_bytes(pickle.dumps(call))
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                process_group=0,
            )
            processes.append(stack.enter_context(process))
        yield processes


def _end_with_the_parent() -> None:
    """Stdin closes when the parent leaves the block, or dies in any way. The group includes any compilers."""
    os.read(sys.stdin.fileno(), 1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    Thread(target=_end_with_the_parent, daemon=True).start()
    pickle.loads(Path(sys.argv[1]).read_bytes())()
    os._exit(0)  # Unloading torch takes seconds, for which the parent would wait.
