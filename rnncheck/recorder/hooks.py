"""Records what a model's RNNs are fed, through forward hooks that only look."""

import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from rnncheck import limits
from rnncheck.cells.matrix import MatrixState
from rnncheck.errors import InputError, summary
from rnncheck.loaders.contents import join, label
from rnncheck.loaders.live import Recurrent, Traits, cell_of
from rnncheck.loaders.recording import FEEDS, TRAITS, WEIGHTS, Recording, traits_array
from rnncheck.recorder import calls, scans, snapshot
from rnncheck.recorder.calls import Call, NotRecorded
from rnncheck.recorder.joining import CallJoiner

_Result = TypeVar("_Result")

_FULL = "they did not fit whole under max_bytes"
_MANY_CALLS = 3
_FRAME_STEPS = 4
"""Calls that are no longer than this look like the frames of a stream, not like whole sequences."""
_UNSEEN = (
    "No call was seen. Call the model inside the `with` block, as model(x) and not as a copy, in another "
    'process or through rnn.forward(x). Run compiled code under torch.compiler.set_stance("force_eager").'
)


@contextmanager
def capture(model: torch.nn.Module, *, max_bytes: int = 512 << 20) -> Iterator[Recording]:
    """Record the weights, inputs and states of each of torch's RNNs that `model` runs inside the block.

        with rnncheck.capture(policy) as recording:
            collect_a_rollout(policy)
        recording.save("rollout.npz")

    The model's results do not change. Each RNN is recorded with the weights of its first call, and
    later calls with other weights are left out. `max_bytes` caps the recording's arrays. Whatever was
    left out is named in a warning when the block ends.

    Of transformers' Mamba-2 and gated delta layers, it records what the recurrence itself is fed.
    """
    if not isinstance(model, torch.nn.Module):
        hint = " Pass its .policy." if hasattr(model, "policy") else ""
        raise InputError(f"capture takes a torch.nn.Module, not {type(model).__name__}.{hint}")
    if not (isinstance(max_bytes, int | float) and 0 < max_bytes <= limits.FILE_BYTES):
        raise InputError(f"max_bytes must be from 1 to {limits.FILE_BYTES:,}, not {max_bytes!r}.")
    recorder = _Recorder(model, int(max_bytes))
    with ExitStack() as hooks:
        hooks.callback(recorder.stop)
        recorder.attach(model, hooks)
        yield Recording(recorder.arrays)
    for note in recorder.notes():
        warnings.warn(f"rnncheck.capture: {note}", stacklevel=3)


class _Hook:
    """A hook that a copy or a pickle of the model does not take along."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = torch.compiler.disable(function)

    def __call__(self, *arguments: Any) -> None:
        self.function(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        # A callable that takes any arguments and returns None, and that loads without rnncheck.
        return getattr, ((), "__init__")


class _Track:
    """What is known about one RNN."""

    def __init__(self, name: str, layer: torch.nn.Module) -> None:
        self.name = name
        self.refused = snapshot.refusal(layer) if isinstance(layer, Recurrent) else None
        self.linear: MatrixState | None = None
        """The recurrence of one of transformers' layers, once a call has shown its sizes."""
        self.joiner: CallJoiner | None = None
        self.traits = np.empty(0, np.uint8)
        self.weights: dict[str, np.ndarray] = {}
        self.on_device: dict[str, Tensor] = {}
        """The same weights, where each call's can be compared with them cheaply."""
        self.left_out: Counter[str] = Counter()
        self.wrapped: dict[int, Call | None] = {}
        """By thread, the TorchRL call that is under way. The inner RNN's own calls are then not taken."""


class _Recorder:
    def __init__(self, model: torch.nn.Module, max_bytes: int) -> None:
        self.model: torch.nn.Module | None = model
        self.max_bytes = max_bytes
        self.lock = threading.RLock()
        self.heads: dict[str, np.ndarray] | None = None
        self.tracks = {
            id(layer): _Track(name, layer)
            for name, layer in model.named_modules()
            if isinstance(layer, Recurrent) or scans.home_of(layer)
        }
        self.running: dict[int, _Track | None] = {}
        """By thread, the layer of transformers' whose forward is under way."""
        self.usable = sum(track.refused is None for track in self.tracks.values())
        if not self.usable:
            reasons = "".join(f" {label(track.name)}: {track.refused}." for track in self.tracks.values())
            raise InputError(
                f"the model has no GRU or LSTM that can be recorded, and no linear recurrence.{reasons}"
            )

    def attach(self, model: torch.nn.Module, hooks: ExitStack) -> None:
        # `prepend` sees the module's own output, before the user's hooks can replace it.
        for module in model.modules():
            if isinstance(module, Recurrent):
                after = _Hook(self.after_module)
                hooks.enter_context(module.register_forward_hook(after, with_kwargs=True, prepend=True))
            elif calls.torchrl_inner(module) is not None:
                before, after = _Hook(self.before_torchrl), _Hook(self.after_torchrl)
                hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(after, prepend=True, always_call=True))
            elif scans.home_of(module):
                hooks.enter_context(module.register_forward_pre_hook(_Hook(self.before_linear)))
                hooks.enter_context(module.register_forward_hook(_Hook(self.after_linear), always_call=True))
        for home in filter(None, set(map(scans.home_of, model.modules()))):
            hooks.enter_context(scans.watched(home, torch.compiler.disable(self.watch_scan)))

    def stop(self) -> None:
        with self.lock:
            self.model = None
            for track in self.tracks.values():
                track.on_device = {}

    def track(self, rnn: torch.nn.Module | None) -> _Track | None:
        """None for a replica that shares the hooks, and for compiled code that calls them after the end."""
        return None if self.model is None else self.tracks.get(id(rnn))

    def after_module(self, rnn: Recurrent, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
        track = self.track(rnn)
        if track and threading.get_ident() not in track.wrapped:
            self.attempt(track, lambda: self.keep(track, rnn, calls.module_call(rnn, args, kwargs, output)))

    def before_torchrl(self, module: torch.nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        rnn, data = calls.torchrl_inner(module), args[0] if args else kwargs.get("tensordict")
        # Called with plain tensors, the module is seen through its inner RNN.
        if rnn is not None and (track := self.track(rnn)) and hasattr(data, "batch_size"):
            call = self.attempt(track, lambda: calls.torchrl_call(module, rnn, data))
            track.wrapped[threading.get_ident()] = call

    def after_torchrl(self, module: torch.nn.Module, _: tuple, output: Any) -> None:
        rnn = calls.torchrl_inner(module)
        if rnn is not None and (track := self.track(rnn)):
            call = track.wrapped.pop(threading.get_ident(), None)
            if call is not None and output is not None:
                self.attempt(
                    track, lambda: self.keep(track, rnn, calls.torchrl_finished(module, rnn, call, output))
                )

    def before_linear(self, layer: torch.nn.Module, *_: Any) -> None:
        self.running[threading.get_ident()] = self.track(layer)

    def after_linear(self, *_: Any) -> None:
        self.running.pop(threading.get_ident(), None)

    def watch_scan(self, read: Callable[[], scans.Scan]) -> Callable[[Any], None]:
        track = self.running.get(threading.get_ident())
        scan = track and self.attempt(track, read)

        def finish(result: Any) -> None:
            if track and scan:
                self.attempt(track, lambda: self.keep_scan(track, scan.recurrence, scan.finished(result)))

        return torch.compiler.disable(finish)

    def attempt(self, track: _Track, work: Callable[[], _Result]) -> _Result | None:
        """Whatever goes wrong here costs the recording a call, and the user's run nothing."""
        with self.lock:
            try:
                if track.refused or track.left_out[_FULL]:
                    raise NotRecorded(track.refused or _FULL)
                if torch._C._are_functorch_transforms_active():
                    raise NotRecorded("they ran under vmap or another torch.func transform")
                if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                    raise NotRecorded("they went into a CUDA graph")
                return work()
            except NotRecorded as reason:
                track.left_out[str(reason)] += 1
            except Exception as error:
                track.left_out[f"they could not be read ({summary(error)})"] += 1
            return None

    def keep(self, track: _Track, rnn: Recurrent, call: Call) -> None:
        weights = snapshot.rnn_weights(rnn)
        if track.joiner is None:
            if self.heads is None and self.model is not None:
                self.heads = snapshot.heads(self.model, self.max_bytes // 4)
            track.traits = traits_array(Traits.of(rnn, cell_of(rnn)))
            spent = 8 + sum(values.nbytes for values in (self.heads or {}).values())
            room = (self.max_bytes - spent) // self.usable - track.traits.nbytes
            room -= sum(4 * w.numel() for w in weights.values())
            if room <= 0:
                raise NotRecorded(_FULL)
            track.weights = {name: calls.array(weight) for name, weight in weights.items()}
            track.on_device = {name: weight.clone() for name, weight in weights.items()}
            track.joiner = CallJoiner(calls.state_widths(rnn), calls.directions(rnn) == 2, room)
        # By value: an update through `.data`, or swapped-in target weights, leave no other trace.
        elif not all(torch.equal(w, track.on_device[name].to(w)) for name, w in weights.items()):
            raise NotRecorded("the weights had changed since the first call")
        if not track.joiner.add(call):
            raise NotRecorded(_FULL)

    def keep_scan(self, track: _Track, recurrence: MatrixState, call: Call) -> None:
        if track.joiner is None:
            spent = 8 + sum(values.nbytes for values in (self.heads or {}).values())
            widths = {part.name: part.size for part in recurrence.state}
            track.joiner = CallJoiner(widths, False, (self.max_bytes - spent) // self.usable, by_reset=True)
            track.linear = recurrence
        if not track.joiner.add(call):
            raise NotRecorded(_FULL)

    def notes(self) -> list[str]:
        notes = []
        for track in self.tracks.values():
            name = label(track.name)
            notes += [f"left out {count} call(s) of {name}: {why}." for why, count in track.left_out.items()]
            if (joiner := track.joiner) is None:
                continue
            are_frames = joiner.calls >= _MANY_CALLS and joiner.longest_call <= _FRAME_STEPS
            if are_frames and not (joiner.has_state or joiner.bidirectional):
                notes.append(
                    f"all {joiner.calls} calls of {name} start from zeros and last at most "
                    f"{joiner.longest_call} step(s), so the audit will not see error build up over time. "
                    "If the loop is meant to remember, pass each call the state that the last one returned."
                )
            if 2 * joiner.restored > joiner.steps:
                notes.append(
                    f"most steps of {name} start from a state that no recorded call ended in. Each is "
                    "replayed from that state, so the audit will not see error build up over time."
                )
        return notes

    def arrays(self) -> dict[str, np.ndarray]:
        with self.lock:
            arrays: dict[str, np.ndarray] = {}
            for track in self.tracks.values():
                if track.joiner and track.joiner.steps and track.linear:
                    named = scans.named_arrays(track.linear, track.joiner.arrays())
                    arrays |= {f"{FEEDS}{track.name}/{name}": values for name, values in named.items()}
                elif track.joiner and track.joiner.steps:
                    arrays |= {WEIGHTS + join(track.name, name): w for name, w in track.weights.items()}
                    arrays |= {f"{FEEDS}{track.name}/{name}": a for name, a in track.joiner.arrays().items()}
                    arrays[TRAITS + track.name] = track.traits
            if not arrays:
                why = " ".join(f"It {note}" for note in self.notes()) or _UNSEEN
                raise InputError(f"the recording is empty. {why}")
            return arrays | {WEIGHTS + name: values for name, values in (self.heads or {}).items()}
