"""`capture`, and the recorder of what a model's RNNs are fed, whose forward hooks only look."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, TypeVar
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from rnncheck import limits
from rnncheck.errors import InputError, summary
from rnncheck.loaders.contents import join, label
from rnncheck.loaders.live import Recurrent
from rnncheck.loaders.recording import WEIGHTS, Recording
from rnncheck.recorder import calls, scans
from rnncheck.recorder.calls import Call, NotRecorded, Returned
from rnncheck.recorder.scans import Scan
from rnncheck.recorder.tracing import Trace, Tracer
from rnncheck.recorder.track import CHANGED, FULL, Track, checksum, linear_layers, rnn_weights, setting_of

_Result = TypeVar("_Result")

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

    The recording also has the arithmetic that each RNN ran in, and the head that leads to a distribution.
    If the block trains on what it collected, that pass is kept apart and compared with the collection.

    Of transformers' state-space and delta-rule layers, it records what the recurrence itself is fed.
    """
    if not isinstance(model, torch.nn.Module):
        hint = " Pass its .policy." if hasattr(model, "policy") else ""
        raise InputError(f"capture takes a torch.nn.Module, not {type(model).__name__}.{hint}")
    if not (isinstance(max_bytes, int | float) and 0 < max_bytes <= limits.FILE_BYTES):
        raise InputError(f"max_bytes must be from 1 to {limits.FILE_BYTES:,}, not {max_bytes!r}.")
    recorder = Recorder(int(max_bytes))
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


class Owner(NamedTuple):
    """The model that holds an RNN, and the name that this model has in the recording."""

    name: str
    model: torch.nn.Module


class Recorder:
    """The tracks of a model's RNNs, and the hooks that fill them."""

    from_run = False

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes, self.usable = max_bytes, 1
        """`usable` RNNs share `max_bytes`."""
        self.is_on = True
        self.lock = threading.RLock()
        self.tracer = Tracer()
        self.tracks: dict[int, Track] = {}
        """By the id of the module. Modules that collect and train with the same weights share a track."""
        self.owners: dict[torch.nn.Module, Owner] = {}
        self.linear_layers: dict[str, np.ndarray] = {}
        self.wrapped: dict[tuple[int, int], Call | None] = {}
        """By thread and RNN, the TorchRL call that is under way. The RNN's own calls are then not taken."""
        self.running: dict[int, scans.LayerCall] = {}
        """By thread, the call of one of transformers' layers that is under way."""
        self.finished: dict[str, np.ndarray] = {}

    def attach(self, model: torch.nn.Module, hooks: ExitStack) -> None:
        for name, layer in model.named_modules():
            if isinstance(layer, Recurrent) or scans.home_of(layer):
                self.tracks[id(layer)], self.owners[layer] = Track(name, layer), Owner("", model)
        self.usable = sum(track.refused is None for track in self.tracks.values())
        if not self.usable:
            reasons = "".join(f" {label(track.name)}: {track.refused}." for track in self.tracks.values())
            raise InputError(
                f"the model has no GRU or LSTM that can be recorded, and none of {scans.FAMILIES}. "
                f"Other recurrent layers cannot be recorded.{reasons}"
            )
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
                before = _Hook(self.before_linear)
                hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(_Hook(self.after_linear), always_call=True))
        for home in filter(None, set(map(scans.home_of, model.modules()))):
            for name in scans.FUNCTIONS.keys() & vars(home).keys():
                hooks.enter_context(patch.object(home, name, self.watched(name, getattr(home, name))))

    def stop(self) -> None:
        with self.lock:
            self.tracer.close()
            self.owners, self.is_on = {}, False

    def track(self, rnn: torch.nn.Module) -> Track | None:
        """The RNN's track. A replica that shares the hooks has none, nor has any RNN after the end."""
        return self.tracks.get(id(rnn)) if self.is_on else None

    def distinct_tracks(self) -> list[Track]:
        return list(dict.fromkeys(self.tracks.values()))

    def after_module(self, rnn: Recurrent, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
        if (threading.get_ident(), id(rnn)) not in self.wrapped and (track := self.track(rnn)):
            self.attempt(track, lambda: self.keep(track, rnn, *calls.module_call(rnn, args, kwargs, output)))

    def before_torchrl(self, module: torch.nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        rnn, data = calls.torchrl_inner(module), args[0] if args else kwargs.get("tensordict")
        # Called with plain tensors, the module is seen through its inner RNN.
        if rnn is not None and hasattr(data, "batch_size"):
            track = self.track(rnn)
            call = self.attempt(track, lambda: calls.torchrl_call(module, rnn, data)) if track else None
            self.wrapped[threading.get_ident(), id(rnn)] = call

    def after_torchrl(self, module: torch.nn.Module, _: tuple, output: Any) -> None:
        rnn = calls.torchrl_inner(module)
        call = self.wrapped.pop((threading.get_ident(), id(rnn)), None)
        if rnn is not None and call and output is not None and (track := self.track(rnn)):
            self.attempt(
                track, lambda: self.keep(track, rnn, *calls.torchrl_finished(module, rnn, call, output))
            )

    def before_linear(self, layer: torch.nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        self.running[threading.get_ident()] = scans.LayerCall(layer, args, kwargs)

    def after_linear(self, *_: Any) -> None:
        self.running.pop(threading.get_ident(), None)

    def watched(self, name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        """One of transformers' functions, with its calls shown to this recorder."""
        before, after = torch.compiler.disable(self.before_scan), torch.compiler.disable(self.after_scan)

        def function(*args: Any, **kwargs: Any) -> Any:
            track, scan = before(name, args, kwargs)
            result = original(*args, **kwargs)
            after(track, scan, result)
            return result

        return function

    def before_scan(self, name: str, args: tuple, kwargs: dict[str, Any]) -> tuple[Track | None, Scan | None]:
        around = self.running.get(threading.get_ident())
        if around is None or (track := self.track(around.layer)) is None:
            return None, None
        return track, self.attempt(track, lambda: Scan.starting(name, args, kwargs, around))

    def after_scan(self, track: Track | None, scan: Scan | None, result: Any) -> None:
        if track and scan:
            self.attempt(track, lambda: track.add_scan(scan, scan.finished(result), self.room()))

    def attempt(self, track: Track, work: Callable[[], _Result]) -> _Result | None:
        """`work`'s result. Whatever goes wrong costs the recording a call, and the user's run nothing."""
        with self.lock, torch._C.DisableTorchFunction():
            try:
                if track.refused:
                    raise NotRecorded(track.refused)
                if track.left_out[FULL] and track.phases.is_full(torch.is_grad_enabled()):
                    raise NotRecorded(FULL)
                if torch._C._are_functorch_transforms_active() or torch.jit.is_tracing():
                    raise NotRecorded("they ran under vmap, another torch.func transform or a tracer")
                if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                    raise NotRecorded("they went into a CUDA graph")
                return work()
            except NotRecorded as reason:
                track.left_out[str(reason)] += 1
            except Exception as error:
                track.left_out[f"they could not be read ({summary(error)})"] += 1
            self.tracer.follow(track.heads)
            return None

    def room(self) -> int:
        """The bytes that each RNN may take."""
        return (self.max_bytes - 8 - sum(w.nbytes for w in self.linear_layers.values())) // self.usable

    def begin(self, track: Track, rnn: Recurrent, weights: dict[str, Tensor]) -> None:
        prefix, model = self.owners[rnn]
        if self.from_run or not self.linear_layers:
            layers = linear_layers(model, self.max_bytes // 4)
            self.linear_layers |= {join(prefix, name): weight for name, weight in layers.items()}
        track.layer_names = {
            id(w): join(prefix, name).rpartition(".")[0] for name, w in model.named_parameters()
        }
        track.begin(rnn, weights, self.room())

    def keep(self, track: Track, rnn: Recurrent, call: Call, returned: Returned) -> None:
        weights, with_grad = rnn_weights(rnn), torch.is_grad_enabled()
        if with_grad and not track.has_gradients:
            track = self.tracks[id(rnn)] = self.collector_of(track, weights)
            track.has_gradients = True
        if track.joiner is None:
            self.begin(track, rnn, weights)
        # By value: an update through `.data`, or swapped-in target weights, leave no other trace.
        now = checksum(weights)
        if track.checksums.setdefault(id(rnn), now) != now:
            raise NotRecorded(CHANGED)
        setting = setting_of(rnn, next(iter(weights.values())), returned)
        logged, trace = track.add(call, setting, with_grad), None
        if logged is not None:
            logged.watch(returned)
            if logged.number >= 0 and not setting.compiled and track.heads.wants(len(call.x), logged.site):
                trace = Trace(logged.number, logged.site, returned.y, returned.state)
        self.tracer.follow(track.heads, trace, len(call.x))

    def collector_of(self, track: Track, weights: dict[str, Tensor]) -> Track:
        """The track that collected with these weights, which may be that of a copy, or of a cell."""
        for other in self.distinct_tracks():
            if other.steps_without_gradients() > track.steps_without_gradients() and other.adopt(weights):
                self.tracer.follow(track.heads)
                return other
        return track

    def notes(self) -> list[str]:
        return [note for track in self.distinct_tracks() for note in track.notes()]

    def arrays(self) -> dict[str, np.ndarray]:
        if self.finished:
            return self.finished
        with self.lock:
            self.tracer.close()
            arrays: dict[str, np.ndarray] = {}
            for track in self.distinct_tracks():
                arrays |= track.arrays(self.from_run)
            if not arrays:
                why = " ".join(f"It {note}" for note in self.notes()) or _UNSEEN
                raise InputError(f"the recording is empty. {why}")
            arrays |= {WEIGHTS + name: values for name, values in self.linear_layers.items()}
            self.finished = {} if self.is_on else arrays
            return arrays
