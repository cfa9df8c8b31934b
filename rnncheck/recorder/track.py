"""All that is recorded of one RNN: its weights, its arithmetic, its calls and its head."""

import sys
import traceback
from collections import Counter
from contextlib import suppress
from functools import cache
from itertools import chain
from types import FrameType

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parametrize

from rnncheck.cells.gated import PARAMETERS
from rnncheck.cells.protocol import Recurrence
from rnncheck.errors import InputError
from rnncheck.formats import flags
from rnncheck.formats.modes import mode_of_dtype
from rnncheck.loaders import recording
from rnncheck.loaders.checkpoint import load_network
from rnncheck.loaders.contents import Contents, Unusable, join, label
from rnncheck.loaders.head import Linear, describes_noise, find_linears, log_std_of
from rnncheck.loaders.live import Recurrent, Traits, cell_of, weight_of, weights_of
from rnncheck.policy.heads import HeadGraph
from rnncheck.recorder import replay, scans
from rnncheck.recorder.calls import Call, CallJoiner, NotRecorded, Returned, array, directions, state_widths
from rnncheck.recorder.replay import Logged
from rnncheck.recorder.tracing import Heads
from rnncheck.schema.report import Program, Setting

_KNOWN_FORWARDS = ("torch.nn.modules.rnn", "torchrl.", "rnncheck.")
_LINEAR = (torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d)
_setting, _has_tf32 = cache(Setting), cache(flags.has_tf32)  # Both are needed at every call.


def refusal(rnn: Recurrent) -> str | None:
    """Why no call of this module can be recorded."""
    if "forward" in vars(rnn) or not type(rnn).forward.__module__.startswith(_KNOWN_FORWARDS):
        return (
            f"{type(rnn).__name__} has its own forward, which may not compute what torch's does. "
            "Audit it with rnncheck.as_cell"
        )
    if parametrize.type_before_parametrizations(rnn).__module__.startswith(_KNOWN_FORWARDS):
        return None
    try:  # A subclass may have replaced what the known forward calls.
        load_network(rnn)
    except InputError as error:
        return str(error).partition("cannot be audited: ")[2].removesuffix(".") or str(error)
    return None


def rnn_weights(rnn: Recurrent) -> dict[str, Tensor]:
    """What the call that has just ended computed with, under torch's names. Nothing is copied."""
    of_a_cell = PARAMETERS[: 4 if rnn.bias else 2]
    names = rnn._flat_weights_names if isinstance(rnn, torch.nn.RNNBase) else of_a_cell
    return {name: weight_of(rnn, name) for name in names}


def checksum(weights: dict[str, Tensor]) -> list[int]:
    """The sum of each weight's bits, which is quicker to take than a comparison with a copy."""
    bits = (w.view(torch.int16 if w.itemsize == 2 else torch.int32) for w in weights.values())
    return torch.stack([part.sum(dtype=torch.int32) for part in bits]).tolist()


def linear_layers(model: torch.nn.Module, max_bytes: int) -> dict[str, np.ndarray]:
    """The linear layers that fit, with any `log_std`. Those that could take an RNN's output go first."""
    noise = {
        key: value
        for key, value in chain(model.named_parameters(), model.named_buffers())
        if describes_noise(key)
    }
    tensors: dict[str, Tensor] = dict(noise)
    widths = set()
    for path, module in model.named_modules():
        if isinstance(module, _LINEAR):
            tensors |= {join(path, name): value for name, value in weights_of(module).items()}
        elif isinstance(module, Recurrent):
            widths.add(state_widths(module)["h"] * directions(module))
    tensors = {key: value for key, value in tensors.items() if not torch.nn.parameter.is_lazy(value)}
    contents = Contents("the model", {key: value for key, value in tensors.items() if not value.is_meta})

    def keys(layer: Linear) -> list[str]:
        return [*layer.weight.values(), *layer.bias.values()]

    def size(names: list[str]) -> int:
        return sum(4 * tensors[key].numel() for key in names)

    layers = find_linears(contents)
    kept = [key for key in noise if key in contents.tensors]
    everything = [*kept, *(key for layer in layers for key in keys(layer))]
    if size(everything) <= max_bytes:
        return {key: array(tensors[key]) for key in everything}
    kept = []
    for layer in sorted(layers, key=lambda layer: (layer.inputs not in widths, size(keys(layer)))):
        # A layer that is not a whole head would pass for one, with its neighbours gone.
        with suppress(Unusable):
            more = [*keys(layer), *filter(None, [log_std_of(contents, layer)])]
            if size(kept + more) <= max_bytes:
                kept += more
    return {key: array(tensors[key]) for key in kept}


def _backend(rnn: Recurrent, returned: Returned, compiled: bool) -> tuple[str, str | None]:
    """The backend that stands for a call, and its precision if it has its own in place of torch's flags."""
    device, torchrl, home = returned.y.device, returned.torchrl, type(rnn).forward.__module__
    if home.startswith("rnncheck."):
        if _has_tf32(device):
            return "triton", str(rnn.precision)
        return "torch-cpu" if returned.y.is_cpu else "loop", "ieee"
    sequences = torchrl.recurrent_backend if torchrl is not None and torchrl.recurrent_mode else None
    if sequences == "triton":
        own, default = torchrl.recurrent_matmul_precision, sys.modules["torchrl.modules"]
        return "torchrl-triton", default.get_recurrent_matmul_precision() if own in (None, "auto") else own
    if sequences == "scan" or (sequences == "auto" and compiled):
        return "torchrl-scan", None
    is_one_operator = home.startswith("torch.") and isinstance(rnn, torch.nn.RNNBase)
    if is_one_operator and returned.y.is_cuda and torch.backends.cudnn.enabled:
        return "cudnn", None
    return "torch-cpu" if is_one_operator and returned.y.is_cpu else "loop", None


def setting_of(rnn: Recurrent, weight: Tensor, returned: Returned) -> Setting:
    """The arithmetic of the call that has just returned."""
    device, kind = returned.y.device, returned.y.device.type
    compiled = any(frame.f_code.co_name == "compile_wrapper" for frame, _ in traceback.walk_stack(None))
    autocast = str(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else None
    matmul_tf32, cudnn_tf32 = (flags._get("cuda", op) == "tf32" for op in ("matmul", "rnn"))
    backend, precision = _backend(rnn, returned, compiled)
    execution = "compile" if compiled and backend == "loop" else "eager"
    if precision:
        mode = flags.resolve(precision, device).name
    elif narrow := mode_of_dtype(str(returned.y.dtype)):  # Under autocast too, where cuDNN may take fp16.
        mode = narrow
    elif autocast:  # Only the products are narrow, and torch takes the steps one by one.
        backend = backend.replace("torch-cpu", "loop")
        mode, execution = str(mode_of_dtype(autocast)), "autocast"
    else:
        mode = "tf32" if (cudnn_tf32 if backend == "cudnn" else matmul_tf32) and _has_tf32(device) else "ieee"
    return _setting(
        backend=backend,
        mode=mode,
        execution=execution,
        device=str(device),
        dtype=str(weight.dtype).removeprefix("torch."),
        autocast=autocast and autocast.removeprefix("torch."),
        matmul_tf32=matmul_tf32,
        cudnn_tf32=cudnn_tf32,
        compiled=compiled,
    )


FULL = "they did not fit whole under max_bytes"
CHANGED = "the weights had changed since the first call"
_MANY_CALLS = 3
_FRAME_STEPS = 4
"""Calls that are no longer than this look like the frames of a stream, not like whole sequences."""
_PROGRAM_BYTES = 128
_SKETCH = 8
_NOT_THE_PROGRAM = ("sitecustomize", "rnncheck.", "torch.")


@cache
def _projection(width: int) -> np.ndarray:
    """The fixed matrix that takes a state to its sketch."""
    return np.random.default_rng(0).standard_normal((width, _SKETCH), np.float32)


def program_stack() -> list[tuple[FrameType, int]]:
    """The callers and their lines, less the recorder's own and torch's."""
    stack = traceback.walk_stack(None)
    return [
        (f, line) for f, line in stack if not f.f_globals.get("__name__", "").startswith(_NOT_THE_PROGRAM)
    ]


def call_site() -> int:
    """A hash of the lines of the program that led here."""
    return hash(tuple((id(frame.f_code), line) for frame, line in program_stack()))


class Phases:
    """The calls that one RNN took with one set of weights. Each gradient mode has its own cap."""

    def __init__(self, max_bytes: int) -> None:
        self.calls: list[Logged] = []
        self.room = {False: max_bytes, True: max_bytes}
        self._final: np.ndarray | None = None

    def is_full(self, with_grad: bool) -> bool:
        return self.room[with_grad] <= 0

    def add(self, number: int, call: Call, setting: Setting, with_grad: bool) -> Logged | None:
        if self.is_full(with_grad) or call.y is None:
            return None
        start, carried = call.start, np.zeros(len(call.x), bool)
        if self._final is not None and self._final.shape == start.shape:
            carried = (start == self._final).all((1, 2))
        states, self._final = call.entries.reshape(len(call.entries), -1), call.final
        sketches = np.einsum("ew,ws->es", states, _projection(states.shape[1]))  # With no BLAS threads.
        steps = call.x, call.y, call.lengths, call.begins
        logged = Logged(number, setting, with_grad, *steps, sketches, carried, call_site())
        self.calls.append(logged)
        self.room[with_grad] -= call.x.nbytes + call.y.nbytes + sketches.nbytes + 1024
        return logged

    def training(self) -> list[Logged]:
        """The calls that a backward pass went through. With none, those with gradients after collection."""
        if differentiated := [call for call in self.calls if call.used is not None]:
            return differentiated
        steps = [n for n, call in enumerate(self.calls) if call.is_step and not call.with_grad]
        return [call for call in self.calls[steps[1] :] if call.with_grad] if steps[1:] else []

    def collection(self) -> list[Logged]:
        """The single steps before training. A lone one is a trial of shapes, and no collection."""
        training = self.training()
        end = next((n for n, call in enumerate(self.calls) if training and call is training[0]), None)
        steps = [call for call in self.calls[:end] if call.is_step]
        return steps if steps[1:] else []


def main_batch(calls: list[Logged]) -> int:
    """The rollout's batch size, as against that of an evaluation or of a few calls for value estimates."""
    counts = Counter(len(call.x) for call in calls)
    return max(counts, key=lambda batch: (counts[batch] > 3, batch * counts[batch]), default=0)


def usual_setting(calls: list[Logged]) -> Setting | None:
    """The setting of most of the calls."""
    counts = Counter(id(call.setting) for call in calls)
    return max((call.setting for call in calls), key=lambda setting: counts[id(setting)], default=None)


class Track:
    """What is known of one RNN."""

    def __init__(self, name: str, layer: torch.nn.Module) -> None:
        self.name = name
        self.refused = refusal(layer) if isinstance(layer, Recurrent) else None
        self.linear: Recurrence | None = None
        """The recurrence of one of transformers' layers, once a call has shown its sizes."""
        self.joiner: CallJoiner | None = None
        self.phases, self.heads = Phases(0), Heads(0)
        self.traits = np.empty(0, np.uint8)
        self.weights: dict[str, np.ndarray] = {}
        self.checksums: dict[int, list[int]] = {}
        """Those of the weights, by the id of each module whose calls go here."""
        self.layer_names: dict[int, str] = {}
        """The model's linear layers, by the ids of their weights."""
        self.left_out: Counter[str] = Counter()
        self.has_gradients = False

    def begin(self, rnn: Recurrent, weights: dict[str, Tensor], max_bytes: int) -> None:
        self.traits = recording.traits_array(Traits.of(rnn, cell_of(rnn)))
        room = max_bytes - self.traits.nbytes - _PROGRAM_BYTES - sum(4 * w.numel() for w in weights.values())
        if room <= 0:
            raise NotRecorded(FULL)
        self.weights = {name: array(weight) for name, weight in weights.items()}
        self.joiner = CallJoiner(state_widths(rnn), directions(rnn) == 2, room)
        self.phases, self.heads = Phases(room), Heads(room // 4)

    def steps_without_gradients(self) -> int:
        return sum(call.is_step and not call.with_grad for call in self.phases.calls)

    def adopt(self, weights: dict[str, Tensor]) -> bool:
        """Takes these weights, if they are its own in another module, or were cast to give its own."""
        if len(weights) != len(self.weights):
            return False
        dtype = getattr(torch, self.phases.calls[0].setting.dtype)
        offered = dict(zip(self.weights, weights.values(), strict=True))
        if not all(np.array_equal(self.weights[name], array(w.to(dtype))) for name, w in offered.items()):
            return False
        self.weights = {name: array(weight) for name, weight in offered.items()}
        return True

    def add(self, call: Call, setting: Setting, with_grad: bool) -> Logged | None:
        """Keeps a call, as far as there is room."""
        joiner = self.joiner
        assert joiner is not None
        number = -1 if self.left_out[FULL] else joiner.calls
        if self.left_out[FULL] or not joiner.add(call, self.heads.bytes):
            # A training pass is only compared, so it need not fit beside its collection.
            self.left_out[FULL] += not (with_grad and self.steps_without_gradients())
        return self.phases.add(number if number < joiner.calls else -1, call, setting, with_grad)

    def add_scan(self, scan: scans.Scan, call: Call, max_bytes: int) -> None:
        """Keeps a call of one of transformers' layers, which has no phases and no head."""
        if self.joiner is None:
            widths = {part.name: part.size for part in scan.recurrence.state}
            self.joiner = CallJoiner(widths, False, max_bytes, by_reset=True)
            self.linear, self.weights = scan.recurrence, scan.constants
        elif not all(np.array_equal(self.weights[name], now) for name, now in scan.constants.items()):
            raise NotRecorded(CHANGED)
        if not self.joiner.add(call):
            raise NotRecorded(FULL)

    def notes(self) -> list[str]:
        name, joiner = label(self.name), self.joiner
        notes = [f"left out {count} call(s) of {name}: {why}." for why, count in (+self.left_out).items()]
        if joiner is None:
            return notes
        are_frames = joiner.calls >= _MANY_CALLS and joiner.longest_call <= _FRAME_STEPS
        if are_frames and not (joiner.has_state or joiner.bidirectional):
            notes.append(
                f"all {joiner.calls} calls of {name} start from zeros and last at most "
                f"{joiner.longest_call} step(s), so the audit will not see error build up over time. "
                "If the loop is meant to remember, pass each call the state that the last one returned."
            )
        if 2 * joiner.restored > joiner.steps and not (self.phases.training() and self.phases.collection()):
            notes.append(
                f"most steps of {name} start from a state that no recorded call ended in. Each is "
                "replayed from that state, so the audit will not see error build up over time."
            )
        return notes

    def arrays(self, from_run: bool) -> dict[str, np.ndarray]:
        """This RNN's part of the recording."""
        joiner, feeds = self.joiner, f"{recording.FEEDS}{self.name}/"
        if joiner is None or not joiner.steps:
            return {}
        if self.linear:
            named = scans.named_arrays(self.linear, joiner.arrays()) | self.weights
            return {feeds + name: values for name, values in named.items()}

        program, head, joiner = self._analysed(joiner)
        program.from_run = from_run
        seen = self.heads.linear_layers
        layers = {name: seen[key] for key, name in self.layer_names.items() if key in seen}
        arrays = recording.head_arrays(self.name, head, layers)
        arrays |= {recording.WEIGHTS + join(self.name, name): w for name, w in self.weights.items()}
        arrays |= {feeds + name: values for name, values in joiner.arrays().items()}
        arrays[recording.TRAITS + self.name] = self.traits
        return arrays | recording.program_arrays(self.name, program)

    def _analysed(self, joiner: CallJoiner) -> tuple[Program, HeadGraph | None, CallJoiner]:
        """How the program ran this RNN, its head, and the calls to audit, which are not training's."""
        collection, training = self.phases.collection(), self.phases.training()
        if training:
            collection = replay.without_recomputation(collection)
        program = Program(training=usual_setting(training))
        program.collection = usual_setting(collection or ([] if training else self.phases.calls))
        is_replayed = bool(collection and training) and not joiner.bidirectional
        steps = collection or [call for call in self.phases.calls if call.is_step]
        batch = main_batch(steps)
        if is_replayed:
            joiner = joiner.only({call.number for call in collection if len(call.x) == batch})
        head, places = None, joiner.places(batch)
        try:
            head = self.heads.graph(batch, places, 10 * replay.tolerance(*(c.setting for c in steps[-1:])))
        except ValueError as reason:
            program.no_head = str(reason)
        if steps and steps[-1].setting.compiled:
            program.no_head = "it runs under torch.compile, where its operations cannot be followed"
        if is_replayed:
            is_whole = not self.phases.is_full(collection[-1].with_grad)
            program.replay = replay.compare_phases(collection, training, is_whole, head, places)
        return program, head, joiner
