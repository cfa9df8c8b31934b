"""Runs the command line, and says on stderr what its workers did.

python watched.py EVENT ARGUMENTS, where EVENT happens when the first row arrives.
"""

import os
import runpy
import signal
import sys

from rnncheck.audit.workers.crew import Crew

workers = []
EVENTS = {
    "nothing": lambda: None,
    "workers-die": lambda: [os.kill(worker, signal.SIGKILL) for worker in workers],
    "last-share-is-lost": lambda: None,
    "sigterm": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "sigkill": lambda: os.kill(os.getpid(), signal.SIGKILL),
}
event, unwatched = EVENTS[sys.argv.pop(1)], Crew.run


def watch_the_parent():
    from rnncheck.audit import run as audit  # Only now, for there is no fork once torch is imported.
    from rnncheck.audit.rows.case_audit import CaseAudit

    def noted(*arguments):
        print("rows are run again", file=sys.stderr, flush=True)
        return CaseAudit(*arguments)

    audit.CaseAudit = noted


def run(crew, tasks, at_once):
    global event
    workers[:] = crew._workers.values()
    print("workers", *workers, file=sys.stderr, flush=True)
    watch_the_parent()
    if event is EVENTS["last-share-is-lost"]:
        tasks = tasks[:-1]
    for news in unwatched(crew, tasks, at_once):
        if is_row := hasattr(news, "row"):
            print("a worker's row", file=sys.stderr, flush=True)
        if hasattr(news, "figures"):
            print("a worker's long episodes", file=sys.stderr, flush=True)
        yield news
        if is_row:
            event, happening = EVENTS["nothing"], event
            happening()


Crew.run = run
runpy.run_module("rnncheck", run_name="__main__")
