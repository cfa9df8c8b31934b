"""Forked processes that are handed tasks, and take turns on the device.

A process can use CUDA only if it was forked before its parent did. So the crew is forked first of all, and
gets ready while the audit finds out whether it has work for it. It inherits torch, and need not import it.
"""

import os
import pickle
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from threading import Thread
from typing import Any, NoReturn

from rnncheck.audit.workers.turns import Turn, Turns

_DONE, _ASIDE = "done", "aside"


class Line:
    """A worker's end of its pipe."""

    def __init__(self, connection: Connection, getting_ready: Thread) -> None:
        self._connection, self._getting_ready = connection, getting_ready

    def wait_until_ready(self) -> None:
        """A task may import nothing before this, since the worker's own imports may be under way."""
        self._getting_ready.join()

    def tell(self, news: Any) -> None:
        self._connection.send(news)

    def wait_for(self, turn: Turn) -> None:
        """Ends the turn that this worker has. It has none when a task begins."""
        self._connection.send(turn)
        self._connection.recv()

    def step_aside(self) -> None:
        """Ends the turn that this worker has, and asks for none."""
        self._connection.send(_ASIDE)


Work = Callable[[Line], None]
"""It is pickled. If it raises, its worker ends without a word, and the news that it owes never comes."""


@dataclass(frozen=True)
class _Errand:
    """It needs no turn, and nobody waits for it."""

    run: Callable[[], None]


def _work(
    connection: Connection, parents_ends: Sequence[Connection], get_ready: Callable[[], None]
) -> NoReturn:
    try:
        # Ctrl-C reaches all processes, and is the parent's affair.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for end in parents_ends:  # Or this process would not notice when its parent is killed.
            end.close()
        # The progress bar's thread may have held the locks of the inherited streams.
        sys.stdout = sys.stderr = open(2, "w", buffering=1, closefd=False)  # noqa: SIM115
        getting_ready = Thread(target=get_ready)
        getting_ready.start()
        while True:
            if isinstance(task := connection.recv(), _Errand):
                task.run()
            else:
                task(Line(connection, getting_ready))
                connection.send(_DONE)
    finally:
        os._exit(1)


class Crew:
    def __init__(self) -> None:
        self._workers: dict[Connection, int] = {}
        """Each one's process number, by our end of its pipe."""
        self._dying: list[int] = []

    def __len__(self) -> int:
        return len(self._workers)

    def fork(self, get_ready: Callable[[], None]) -> None:
        ours, theirs = Pipe()
        with theirs:
            if not (process := os.fork()):
                _work(theirs, [ours, *self._workers], get_ready)
        self._workers[ours] = process

    def dismiss(self, keep: int = 0) -> None:
        """Keeps those that were forked first."""
        while len(self) > keep:
            connection, process = self._workers.popitem()
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
            connection.close()
            self._dying.append(process)

    def wait_for_the_dismissed(self) -> None:
        """Until they have given their memory back, which takes a GPU's driver a while."""
        while self._dying:
            with suppress(ChildProcessError):  # As where SIGCHLD is ignored.
                os.waitpid(self._dying.pop(), 0)

    def begin(self, errand: Callable[[], None], count: int) -> None:
        """The first `count` workers each run `errand` now, ahead of any task."""
        for worker in list(self._workers)[:count]:
            _send(worker, _Errand(errand))

    def run(self, tasks: Sequence[Work], at_once: int) -> Iterator[Any]:
        """What the tasks tell, until all have ended."""
        return _Shift(list(self._workers)[:at_once], tasks).news()


class _Shift:
    """Tasks that are under way. Each goes to the first worker that is free."""

    def __init__(self, workers: Sequence[Connection], tasks: Sequence[Work]) -> None:
        self._tasks, self._busy, self._turns = list(tasks), list(workers), Turns[Connection]()
        for worker in workers:
            self._hand_out(worker)

    def _hand_out(self, worker: Connection) -> None:
        self._turns.end(worker)
        if self._tasks:
            _send(worker, self._tasks.pop(0))
        else:
            self._busy.remove(worker)

    def news(self) -> Iterator[Any]:
        """Turns are granted only while this runs."""
        while self._busy:
            ready: Any = wait(self._busy)
            for worker in ready:
                try:
                    message = worker.recv()
                except (EOFError, OSError):
                    self._turns.end(worker)
                    self._busy.remove(worker)
                    continue
                if isinstance(message, Turn):
                    self._turns.ask(worker, message)
                elif message == _ASIDE:
                    self._turns.end(worker)
                elif message == _DONE:
                    self._hand_out(worker)
                else:
                    yield message
            for worker, turn in self._turns.grant().items():
                _send(worker, turn)


def _send(worker: Connection, message: Any) -> None:
    with suppress(OSError):  # That it has died shows when its pipe is read.
        worker.send_bytes(pickle.dumps(message))  # `send` would move tensors into shared memory.


@contextmanager
def forked(beginnings: Sequence[Callable[[], None]]) -> Iterator[Crew]:
    """A worker for each function, which it calls at once. This process must not have used torch yet."""
    crew = Crew()
    try:
        with suppress(OSError):  # A limit on processes leaves a smaller crew.
            for get_ready in beginnings:
                crew.fork(get_ready)
        yield crew
    finally:
        crew.dismiss()
