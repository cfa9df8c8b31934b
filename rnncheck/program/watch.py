"""The recorder inside the script's process. It decides when to begin, and when the recording is whole."""

import atexit
import gc
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rnncheck.errors import InputError, summary
from rnncheck.loaders.contents import join
from rnncheck.loaders.live import Recurrent
from rnncheck.loaders.recording import Recording
from rnncheck.program import launch
from rnncheck.recorder.calls import Call, NotRecorded, Returned
from rnncheck.recorder.hooks import Owner, Recorder
from rnncheck.recorder.replay import without_recomputation
from rnncheck.recorder.track import CHANGED, Track, call_site, program_stack
from rnncheck.text import count

MAX_BYTES, MAX_RNNS = 256 << 20, 8
"""Each RNN may take `MAX_BYTES` for its rollout, and as much again for each of the two phases."""
_PATIENCE = 1000
"""A script that takes this many optimiser steps beyond `--after` and calls no RNN is taken to have none."""
_MAX_RESTARTS = 16


def _held_by_callers() -> Iterator[tuple[str, Any]]:
    """The variables of the script's functions on the stack, and the attributes of their objects."""
    for frame, _ in program_stack():
        variables = dict(frame.f_locals)
        yield from list(getattr(variables.get("self"), "__dict__", {}).items())
        yield from variables.items()


def _find_owner(rnn: torch.nn.Module) -> tuple[str, torch.nn.Module, str]:
    """The outermost module around `rnn`: the name that the script has for it, itself, and `rnn`'s path."""
    found = [
        ("" if name == "self" else name, model, path)
        for name, value in _held_by_callers()
        if issubclass(type(value), torch.nn.Module)
        for model in [value._modules.get("_orig_mod", value)]  # As it was before torch.compile.
        for path, module in model.named_modules()
        if module is rnn
    ]

    def rank(candidate: tuple[str, torch.nn.Module, str]) -> tuple[int, bool, bool]:
        name, _, path = candidate
        return path.count(".") + bool(path), name[:1].isalpha(), name not in ("model", "module", "net")

    return max(reversed(found), key=rank, default=("rnn", rnn, ""))


def _optimizers() -> list[Any]:
    return [each for each in gc.get_objects() if issubclass(type(each), torch.optim.Optimizer)]


class Watcher(Recorder):
    """A recorder that finds its RNNs as they are called, and keeps one round of collection and training."""

    from_run = True

    def __init__(
        self, folder: str, after: int, keep_running: bool, launcher: int, script: int | None
    ) -> None:
        """`launcher` and `script` are process ids. The latter is None in the script's own children."""
        super().__init__(MAX_BYTES)
        self.folder, self.after, self.keep_running = Path(folder), after, keep_running
        self.launcher, self.script = launcher, script
        self.updates = 0
        self.is_done = self.is_exiting = self.looked_for_optimizer = False
        self.rnn_process: int | None = None
        """This process's id, once it has called an RNN. A fork inherits its parent's."""
        self.sites: set[int] | None = None
        """The lines at which the script collects, if any. Its first round always shows them."""
        self.restart()
        atexit.register(self.at_exit)

    def restart(self) -> None:
        self.tracer.close()
        self.tracks, self.owners, self.linear_layers = {}, {}, {}
        self.began, self.restarts = self.updates, 0
        self.is_on = self.sites is None or self.updates >= self.after
        self.is_waiting = bool(self.sites)
        """Whether it has yet to come back to those lines. A check of the KL between updates is at others."""
        self.was_updated = False
        """Whether an update has followed a training pass."""

    @property
    def is_worker(self) -> bool:
        return os.getpid() != self.script

    def room(self) -> int:
        return MAX_BYTES

    def track(self, rnn: Any) -> Track | None:
        if self.is_worker and self.rnn_process != os.getpid():
            self.write(launch.ELSEWHERE)
        self.rnn_process = os.getpid()
        if self.is_worker or self.is_done or not self.is_on:
            return None
        if id(rnn) not in self.tracks and len(self.tracks) < MAX_RNNS:
            with self.lock, torch._C.DisableTorchFunction():
                prefix, model, path = _find_owner(rnn)
                while join(prefix, path).rstrip(".") in (track.name for track in self.tracks.values()):
                    prefix += "_"
                self.owners[rnn] = Owner(prefix, model)
                self.tracks[id(rnn)] = Track(join(prefix, path).rstrip("."), rnn)
        return self.tracks.get(id(rnn))

    def keep(self, track: Track, rnn: Recurrent, call: Call, returned: Returned) -> None:
        is_elsewhere = self.is_waiting and call_site() not in (self.sites or ())
        if is_elsewhere and self.updates < self.after + _PATIENCE:
            return
        self.is_waiting = False
        is_collecting = call.x.shape[1] == 1 and not torch.is_grad_enabled()
        if self.was_updated and is_collecting:
            return self.end_round()
        try:
            super().keep(track, rnn, call, returned)
        except NotRecorded as reason:
            if str(reason) != CHANGED:
                raise
            if track.phases.training():
                if torch.is_grad_enabled() or is_collecting:  # Otherwise it may be a target network.
                    self.after_training()
            elif (is_collecting and self.updates > self.began) or self.restarts > _MAX_RESTARTS:
                self.end_round()  # It was trained where we cannot see.
            elif call.x.shape[1] == 1 or torch.is_grad_enabled():  # As when a checkpoint is loaded.
                self.restarts += 1
                self.tracer.follow(track.heads)
                self.tracks[id(rnn)] = Track(track.name, rnn)
                super().keep(self.tracks[id(rnn)], rnn, call, returned)
        if track.phases.is_full(with_grad=False) and not self.looked_for_optimizer:
            self.looked_for_optimizer = True
            if not _optimizers():
                self.finish()  # No training is to come, and it may serve for ever.

    def before_update(self, optimizer: Any, *_: Any) -> None:
        with self.lock, torch._C.DisableTorchFunction():
            if self.is_worker:
                if self.rnn_process == os.getpid():
                    self.refuse(launch.IN_ANOTHER_PROCESS)
            elif not self.is_done:
                self.updates += 1
                tracks = self.distinct_tracks()
                if any(track.phases.training() for track in tracks):
                    self.after_training(optimizer)
                elif tracks and all(track.refused for track in tracks):
                    self.finish()
                elif not self.rnn_process and self.updates > self.after + _PATIENCE:
                    late = count(_PATIENCE, "optimiser step")
                    self.refuse(f"{launch.NO_RNN} If it starts to later than {late} in, give --after.")
                elif self.updates == self.after:
                    self.restart()

    def after_training(self, stepping: Any = None) -> None:
        """An update ends the round, unless another optimiser has yet to train an RNN that collected."""
        self.was_updated = True
        waiting = {
            id(weight)
            for rnn in self.owners
            if (phases := self.tracks[id(rnn)].phases).collection() and not phases.training()
            for weight in rnn.parameters()
            if weight.requires_grad
        }
        others = (each for each in _optimizers() if each is not stepping) if waiting else ()
        held = (id(weight) for each in others for group in each.param_groups for weight in group["params"])
        if waiting.isdisjoint(held) or self.updates == self.after:
            self.end_round()

    def end_round(self) -> None:
        collections = (without_recomputation(track.phases.collection()) for track in self.distinct_tracks())
        sites = {call.site for calls in collections for call in calls}
        if not sites and (self.folder / launch.ELSEWHERE).exists():
            self.refuse(launch.IN_ANOTHER_PROCESS)
        elif self.began >= self.after and (sites or not self.sites):
            self.finish()
        else:
            self.sites = self.sites or sites
            self.restart()

    def at_exit(self) -> None:
        if self.is_worker or self.is_done:
            return
        self.is_exiting = True
        if self.began < self.after or self.is_waiting:
            taken = count(self.updates, "optimiser step")
            self.refuse(f"the script ended after {taken}, and no collection began after {self.after}.")
        elif self.tracks:
            self.finish()

    def finish(self) -> None:
        group = torch.distributed
        if group.is_available() and group.is_initialized() and group.get_world_size() > 1:
            return self.refuse(launch.DISTRIBUTED)
        try:
            arrays, notes = Recording(self.arrays)._arrays(), self.notes()
            np.savez(self.folder / launch.RECORDING, **arrays)  # type: ignore[arg-type]
        except Exception as error:
            reason = str(error) if isinstance(error, InputError) else f"recording failed: {summary(error)}"
            return self.refuse(reason)
        self.write(launch.NOTES, "\n".join(notes).replace("max_bytes", f"{MAX_BYTES >> 20} MiB"))
        self.end()

    def refuse(self, reason: str) -> None:
        self.write(launch.REFUSAL, reason)
        self.end()

    def write(self, name: str, text: str = "") -> None:
        with suppress(OSError):  # A worker may outlive the folder.
            (self.folder / name).write_text(text, encoding="utf-8")

    def end(self) -> None:
        """Lets go of everything. Unless the script is to go on, it never returns: the launcher kills it."""
        self.is_done = True
        self.restart()
        if self.is_exiting:
            return
        if self.keep_running:
            return self.write(launch.DONE)
        try:
            for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
                with suppress(Exception):
                    stream.flush()  # type: ignore[union-attr]
            self.write(launch.DONE)
            while self.folder.exists():
                os.kill(self.launcher, 0)
                time.sleep(0.05)
        finally:
            os.killpg(0, signal.SIGKILL)
