"""torch's precision flags, and the presets such as `auto` that follow from them.

torch has two sets. The legacy ones are `allow_tf32` and `set_float32_matmul_precision`. The
`fp32_precision` ones form a tree, in which a node that is "none" inherits from its parent. The getters
return inherited values, and the legacy getters raise when the two sets disagree, so a plain save and
restore changes the caller's state.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch

from rnncheck.errors import unknown_name
from rnncheck.formats.modes import IEEE, MODES, PRESETS, TORCHRL_MODES, Mode, float_mode_name, mode_name

_Node = tuple[str, str]
_get = torch._C._get_fp32_precision_getter
_set = torch._C._set_fp32_precision_setter

_CUDA = ("cuda", "all")
_CUBLAS = ("cuda", "matmul")
_CUDNN = (("cuda", "conv"), ("cuda", "rnn"))
_ONEDNN = (("mkldnn", "matmul"), ("mkldnn", "conv"), ("mkldnn", "rnn"))
_PARENTS = (("generic", "all"), _CUDA, ("mkldnn", "all"))
# torch may add values. Only these are known to mean plain fp32.
_IEEE = ("ieee", "none")
# The flags belong to the process, and autograd runs each GPU's backward pass in a thread of its own.
_TURN = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_TURN.acquire, after_in_parent=_TURN.release, after_in_child=_TURN.release)


@dataclass(frozen=True)
class _Saved:
    nodes: dict[_Node, str]
    """What each node itself holds. Leaves that are in torch's initial state are absent."""
    matmul: str
    cudnn_tf32: bool
    cudnn_enabled: bool

    @property
    def cudnn_is_writable(self) -> bool:
        return all(leaf in self.nodes for leaf in _CUDNN)

    def restore(self, *, cudnn: bool) -> None:
        # The legacy setters write to the leaves, so they go first.
        torch.set_float32_matmul_precision(self.matmul)
        if cudnn:
            torch._C._set_cudnn_allow_tf32(self.cudnn_tf32)
        for node, value in self.nodes.items():
            _set(*node, value)
        torch._C._set_cudnn_enabled(self.cudnn_enabled)


def _dismantle() -> _Saved:
    """Read what each flag itself holds. That takes changing them: the caller must restore the result."""
    nodes = {}
    for parent in _PARENTS:
        nodes[parent] = _get(*parent)
        _set(*parent, "none")
    for leaf in (_CUBLAS, *_CUDNN, *_ONEDNN):
        nodes[leaf] = _get(*leaf)

    _set(*_CUBLAS, "ieee")
    _set(*_ONEDNN[0], "ieee")
    matmul = torch.get_float32_matmul_precision()

    # After 2.11, cuDNN's leaves start as "tf32 unless a parent says otherwise", which no setter can bring
    # back. Such a leaf is never written; it is steered through its parent.
    _set(*_CUDA, "ieee")
    for leaf in _CUDNN:
        if nodes[leaf] == "tf32" and _get(*leaf) == "ieee":
            del nodes[leaf]
        else:
            _set(*leaf, "tf32")
    _set(*_CUDA, "none")
    try:
        cudnn_tf32 = torch._C._get_cudnn_allow_tf32()
    except RuntimeError:  # It disagrees with the leaves, which now say tf32.
        cudnn_tf32 = False
    return _Saved(nodes, matmul, cudnn_tf32, torch._C._get_cudnn_enabled())


@contextmanager
def _readable_cudnn_flag() -> Iterator[None]:
    """Keeps `cudnn.allow_tf32` readable while cuDNN's leaves are steered through their parent."""
    flag, getter = vars(type(torch.backends.cudnn))["allow_tf32"], torch._C._get_cudnn_allow_tf32
    flag.getter = torch._C._get_cudnn_allow_tf32 = lambda: _get(*_CUDNN[1]) == "tf32"
    try:
        yield
    finally:
        flag.getter = torch._C._get_cudnn_allow_tf32 = getter


@contextmanager
def pinned(*, tf32: bool, third_party: bool = False) -> Iterator[None]:
    """Allow or forbid TF32 in cuBLAS and cuDNN, and keep the CPU in fp32, whatever the caller has set.

    `third_party` is for other people's code, which may read or write `cudnn.allow_tf32`. Only if it writes
    that flag do cuDNN's leaves come back as values, since torch's initial state cannot be set.
    """
    saved = _dismantle()
    cudnn = saved.cudnn_is_writable
    value = "tf32" if tf32 else "ieee"
    try:
        torch.set_float32_matmul_precision("high" if tf32 else "highest")
        if cudnn:
            torch._C._set_cudnn_allow_tf32(tf32)
        for node in (_CUDA, _CUBLAS, *_CUDNN):
            if node in saved.nodes:
                _set(*node, value)
        for leaf in _ONEDNN:
            _set(*leaf, "ieee")
        torch._C._set_cudnn_enabled(True)
        with _readable_cudnn_flag() if third_party and not cudnn else nullcontext():
            yield
    finally:
        if third_party and not cudnn:
            written = _dismantle().nodes.keys() - saved.nodes.keys()
            inherits = any(saved.nodes[parent] != "none" for parent in _PARENTS[:2])
            saved.nodes.update(dict.fromkeys(written, "none" if inherits else "tf32"))
        saved.restore(cudnn=saved.cudnn_is_writable)


@contextmanager
def pinned_cublas(*, tf32: bool) -> Iterator[None]:
    """`pinned`, for hot paths that only call cuBLAS. It changes the least that it can. Threads take turns.

    It also forbids sums in fp16, under which torch refuses a product with an fp32 result.
    """
    with _TURN:
        found = _get(*_CUBLAS)
        if torch._C._get_cublas_allow_fp16_accumulation():
            torch._C._set_cublas_allow_fp16_accumulation(False)
            try:
                with pinned_cublas(tf32=tf32):
                    yield
            finally:
                torch._C._set_cublas_allow_fp16_accumulation(True)
        elif found == "tf32" if tf32 else found in _IEEE:
            yield
        elif _get(*_CUDA) == _get(*_PARENTS[2]) == "none" and (level := _legacy_level()):
            # Nothing is inherited, so the getters say what the two leaves of the legacy setter hold.
            on_cpu = _get(*_ONEDNN[0])
            torch.set_float32_matmul_precision("high" if tf32 else "highest")
            _set(*_ONEDNN[0], "ieee")
            try:
                yield
            finally:
                torch.set_float32_matmul_precision(level)
                _set(*_CUBLAS, found)
                _set(*_ONEDNN[0], on_cpu)
        else:
            with pinned(tf32=tf32):
                yield


def _legacy_level() -> str | None:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:
        return None


def matmul_precision() -> str:
    """`torch.get_float32_matmul_precision()`, also where mixed flags make that raise."""
    with _TURN:
        level = _legacy_level() or "highest"
        return "high" if level == "highest" and _get(*_CUBLAS) not in _IEEE else level


def effective() -> dict[str, str]:
    """The settings that decide how torch computes products, by their names under `torch.backends`."""
    leaves = {
        "cuda.matmul": _CUBLAS,
        "cudnn.rnn": _CUDNN[1],
        "mkldnn.matmul": _ONEDNN[0],
        "mkldnn.rnn": _ONEDNN[2],
    }
    switches = (
        "allow_fp16_reduced_precision_reduction",
        "allow_bf16_reduced_precision_reduction",
        "allow_fp16_accumulation",
    )
    return {
        "float32_matmul_precision": matmul_precision(),
        **{f"{name}.fp32_precision": _get(*leaf).replace("none", "ieee") for name, leaf in leaves.items()},
        **{f"cuda.matmul.{name}": str(getattr(torch.backends.cuda.matmul, name)) for name in switches},
        "cudnn.enabled": str(torch.backends.cudnn.enabled),
    }


VARIABLE = "TORCHRL_RNN_PRECISION"
_FROM_TORCH = {"highest": "ieee", "high": "high-prec", "medium": "fast"}
_override: str | None = None


def set_recurrent_matmul_precision(mode: str | None) -> None:
    """Choose what `auto` means in this process. `None` or `"auto"` clears the choice."""
    global _override
    name = "auto" if mode is None else float_mode_name(mode)
    _override = None if name == "auto" else name


def get_recurrent_matmul_precision() -> str:
    """The concrete mode that `auto` stands for now, on the current GPU or, with none, on the CPU."""
    return resolve("auto", torch.device("cuda" if torch.cuda.is_available() else "cpu")).name


def has_tf32(device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.hip is not None:
        return False
    return torch.cuda.get_device_capability(device)[0] >= 8


def auto_choice() -> tuple[str, str]:
    """The mode or preset behind `auto`, and the setting that decided it."""
    if _override is not None:
        return _override, "set_recurrent_matmul_precision()"
    name = os.environ.get(VARIABLE, "").strip().lower() or "auto"
    if name not in (known := (*TORCHRL_MODES, *PRESETS, "auto")):  # TorchRL would raise when it is imported.
        raise unknown_name(f"{VARIABLE} value", name, known)
    if name != "auto":
        return name, VARIABLE
    level = matmul_precision()
    return _FROM_TORCH[level], f"torch's float32 matmul precision ({level})"


def resolve(name: str, device: torch.device) -> Mode:
    name = mode_name(name)
    if name == "auto":
        name, _ = auto_choice()
    if name in PRESETS:
        return MODES[PRESETS[name]] if has_tf32(device) else IEEE
    return MODES[name]
