"""The machine: choosing a device, describing it, and keeping the caller's state out of an audit."""

import os
import platform
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import metadata
from pathlib import Path

import torch

from rnncheck.errors import InputError
from rnncheck.formats import flags
from rnncheck.schema.report import Environment, Workload
from rnncheck.version import __version__

VARIABLES = (
    "NVIDIA_TF32_OVERRIDE",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "TRITON_F32_DEFAULT",
    "TRITON_INTERPRET",
    "TRITON_DEFAULT_FP_FUSION",
    "CUBLAS_EMULATE_SINGLE_PRECISION",
    "CUBLAS_EMULATE_DOUBLE_PRECISION",
    "CUBLAS_WORKSPACE_CONFIG",
    "TORCHINDUCTOR_EMULATE_PRECISION_CASTS",
    "TORCHRL_RNN_PRECISION",
    "FLA_TRIL_PRECISION",
    "FLA_USE_FAST_OPS",
    "FLA_FLASH_QLA",
    "FLA_DISABLE_BACKEND_DISPATCH",
)
"""The environment variables that change numerics."""

_PARALLEL_STEP = 1 << 21
_CONTAINER_CORES = Path("/sys/fs/cgroup/cpu.max")


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    if not (match := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", name)):
        raise InputError(f"unknown device {name!r}. Choose from: auto, cpu, cuda, cuda:N.")
    if not torch.cuda.is_available():
        raise InputError(
            f"--device {name} was asked for, but torch finds no GPU. Use --device cpu to emulate one."
        )
    index = int(match[1]) if match[1] else torch.cuda.current_device()
    if index >= torch.cuda.device_count():
        raise InputError(f"there is no {name}: the last GPU is cuda:{torch.cuda.device_count() - 1}.")
    return torch.device("cuda", index)


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _driver() -> str | None:
    if not (program := shutil.which("nvidia-smi")):
        return None
    command = [program, "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
        return done.stdout.split()[0]
    except (OSError, subprocess.SubprocessError, IndexError):
        return None


def describe(device: torch.device) -> Environment:
    environment = Environment(
        rnncheck=__version__,
        python=platform.python_version(),
        platform=f"{platform.system()} {platform.machine()}",
        torch=str(torch.__version__),
        triton=_version("triton"),
        torchrl=_version("torchrl"),
        onnxruntime=_version("onnxruntime"),
        fla_core=_version("fla-core"),
        transformers=_version("transformers"),
        quantized_engine=torch.backends.quantized.engine,
        device=str(device),
        flags=flags.effective(),
        variables={name: os.environ[name] for name in VARIABLES if name in os.environ},
    )
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        environment.gpu, environment.memory_bytes = card.name, card.total_memory
        environment.capability = f"{card.major}.{card.minor}"
        environment.cuda, environment.driver = torch.version.cuda, _driver()
        if torch.version.hip is None and (cudnn := torch.backends.cudnn.version()):
            environment.cudnn = f"{cudnn // 10000}.{cudnn // 100 % 100}.{cudnn % 100}"
    return environment


@contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """A block in which torch is as in a fresh process. The caller's settings are put back after it."""
    gpus = [device.index] if device.type == "cuda" else []
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        stack.enter_context(torch.random.fork_rng(devices=gpus))
        torch.default_generator.manual_seed(0)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.autocast("cpu", enabled=False))
        if torch.get_default_device().type != "cpu":  # As a mode, this slows every operation.
            stack.enter_context(torch.device("cpu"))
        if gpus:
            stack.enter_context(torch.cuda.device(device))
            stack.enter_context(torch.autocast("cuda", enabled=False))
            torch.cuda.manual_seed(0)
        yield


def cores() -> int:
    """The number of cores that this process may keep busy."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota, period = _CONTAINER_CORES.read_text().split() if _CONTAINER_CORES.exists() else ("max", "1")
    return allowed if quota == "max" else min(allowed, max(int(quota) // int(period), 1))


@contextmanager
def threads_for(device: torch.device, workload: Workload) -> Iterator[None]:
    """A block with one CPU thread if the steps are small.

    More gain nothing, and on a busy machine they wait on each other at every operation, which makes an
    audit ten or more times slower.
    """
    before = torch.get_num_threads()
    if device.type != "cpu" or workload.batch * workload.hidden**2 < _PARALLEL_STEP:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
