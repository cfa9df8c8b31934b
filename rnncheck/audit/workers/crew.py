"""Forked processes that are handed tasks, and take turns on the device.

A process can use CUDA only if it was forked before its parent did. So the crew is forked first of all, and
gets ready while the audit finds out whether it has work for it. It inherits torch, and need not import it.
"""

import multiprocessing
import os
import pickle
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from rnncheck.audit.workers.turns import Turn, Turns

_DONE, _ASIDE = "done", "aside"


class Line:
    """A worker's end of its pipe."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def tell(self, news: Any) -> None:
        self._connection.send(news)

    def wait_for(self, turn: Turn) -> None:
        """Ends the turn that this worker has. It has none when a task begins."""
        self._connection.send(turn)
        self._connection.recv()

    def step_aside(self) -> None:
        """Ends the turn that this worker has, and asks for none."""
        self._connection.send(_ASIDE)


Task = Callable[[Line], None]
"""It is pickled. If it raises, its worker ends without a word, and the news that it owes never comes."""


def _work(connection: Connection, parents_ends: Sequence[Connection], get_ready: Callable[[], None]) -> None:
    for end in parents_ends:  # Or this process would not notice when its parent is killed.
        end.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches all processes, and is the parent's affair.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # The progress bar's thread may have held the locks of the inherited streams.
    sys.stdout = sys.stderr = open(2, "w", buffering=1, closefd=False)  # noqa: SIM115
    try:
        get_ready()
        while True:
            connection.recv()(Line(connection))
            connection.send(_DONE)
    finally:
        os._exit(1)


class Crew:
    def __init__(self) -> None:
        self._workers: dict[Connection, BaseProcess] = {}

    def __len__(self) -> int:
        return len(self._workers)

    def fork(self, get_ready: Callable[[], None]) -> None:
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe()
        with theirs:
            arguments = theirs, [ours, *self._workers], get_ready
            process = context.Process(target=_work, args=arguments, daemon=True)
            process.start()
        self._workers[ours] = process

    def dismiss(self, keep: int = 0) -> None:
        """Keeps those that were forked first. Returns once the dismissed have given their memory back."""
        dismissed = [self._workers.popitem() for _ in range(len(self) - keep)]
        for connection, process in dismissed:
            process.kill()
            connection.close()
        for _, process in dismissed:
            process.join()

    def run(self, tasks: Sequence[Task], at_once: int) -> Iterator[Any]:
        """What the tasks tell, until all have ended."""
        return _Shift(list(self._workers)[:at_once], tasks).news()


class _Shift:
    """Tasks that are under way. Each goes to the first worker that is free."""

    def __init__(self, workers: Sequence[Connection], tasks: Sequence[Task]) -> None:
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
