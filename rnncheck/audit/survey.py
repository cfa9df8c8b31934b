"""What this machine can run, and what its settings make of that."""

import warnings
from functools import partial

import torch

from rnncheck import catalog
from rnncheck.audit.blackbox import BlackBox
from rnncheck.audit.environment import choose_device, describe, isolated
from rnncheck.audit.probes.arithmetic import mismatch, readings
from rnncheck.audit.probes.crafted import CraftedWeightProbe
from rnncheck.audit.rollout import failure
from rnncheck.audit.run import Progress
from rnncheck.backends.protocol import Request
from rnncheck.backends.user import find_backend
from rnncheck.cells.gated import LSTM
from rnncheck.cells.inputs import LayerInputs
from rnncheck.cells.network import Network, draw_network
from rnncheck.cells.protocol import Sizes
from rnncheck.formats.flags import VARIABLE, auto_choice, has_tf32, resolve
from rnncheck.formats.modes import EXECUTIONS, MODES, PRESETS
from rnncheck.schema.machine import Availability, Machine, Probed
from rnncheck.schema.report import Environment

_BATCH, _INPUT_SIZE, _STEPS = 64, 256, 8


def _network(cell: str, hidden: int) -> Network:
    return draw_network(catalog.load(catalog.CELLS[cell]), Sizes(_INPUT_SIZE, hidden), 1, "default", 0, 0)


def _availability(backend: str, request: Request) -> Availability:
    record = partial(Availability, backend=backend, mode=request.mode.name)
    try:
        found = find_backend(backend)(request)
    except Exception as error:
        return record(status="unavailable", reason=failure(error).reason)
    if found.emulated:
        return record(status="emulated", ran=found.ran, reason="needs a GPU")
    return record(status="available", ran=found.ran)


def _warnings(environment: Environment, auto: str, decided_by: str, device: torch.device) -> list[str]:
    flags, variables, found = environment.flags, environment.variables, []
    matmul, rnn = flags["cuda.matmul.fp32_precision"], flags["cudnn.rnn.fp32_precision"]
    if matmul != rnn:
        where = "" if has_tf32(device) else " on a GPU that has TF32"
        found.append(
            f"cuDNN's RNN is set to {rnn} and matmul to {matmul}, so nn.GRU or nn.LSTM and a step loop "
            f"disagree{where}. torch.backends.cudnn.allow_tf32 sets the first, and "
            "torch.backends.cuda.matmul.allow_tf32 the second."
        )
    if flags["mkldnn.matmul.fp32_precision"] == "bf16":
        found.append("fp32 products on the CPU may run in bf16: the precision 'medium' lowers oneDNN's too.")
    if flags["cudnn.enabled"] != "True":
        found.append("cuDNN is disabled, so nn.GRU and nn.LSTM use torch's own kernels. Audits switch it on.")
    if decided_by == VARIABLE:
        level = flags["float32_matmul_precision"]
        found.append(f"{VARIABLE} makes auto {auto}, whatever torch's matmul precision ({level}) says.")
    elif VARIABLE in variables and decided_by.startswith("set_"):
        found.append(f"{decided_by} overrides {VARIABLE}.")
    for name, value in variables.items():
        effects = _WHEN_OFF if value.lower() in ("0", "false", "off") else _WHEN_ON
        if value and name in effects:
            found.append(f"{name}={value} {effects[name]}.")
    return found


# What each environment variable does, when it is switched off and when it is set otherwise.
_WHEN_OFF = {
    "NVIDIA_TF32_OVERRIDE": "keeps TF32 out of cuBLAS and cuDNN whatever torch says; not of Triton",
    "TRITON_DEFAULT_FP_FUSION": "stops Triton from fusing multiplications with additions",
}
_WHEN_ON = {
    "NVIDIA_TF32_OVERRIDE": "may force TF32 on cuBLAS and cuDNN, also in ieee",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "makes TF32 torch's default for matmul",
    "TRITON_F32_DEFAULT": "sets the precision of every tl.dot that names none",
    "TRITON_INTERPRET": "runs Triton's kernels on the CPU, where input_precision is ignored",
    "CUBLAS_EMULATE_SINGLE_PRECISION": "lets cuBLAS build fp32 products from bf16 ones",
    "CUBLAS_EMULATE_DOUBLE_PRECISION": "lets cuBLAS emulate float64, which the reference relies on",
    "TORCHINDUCTOR_EMULATE_PRECISION_CASTS": "makes compiled code round between operations",
}

# (backend, mode, execution, hidden size, resets): where the arithmetic is known to surprise.
_PROBES = (
    ("loop", "ieee", "eager", 256, False),
    ("loop", "tf32", "eager", 256, False),
    ("loop", "bf16", "autocast", 256, False),
    ("cudnn", "ieee", "eager", 256, False),
    ("cudnn", "tf32", "eager", 128, False),
    ("cudnn", "tf32", "eager", 128, True),
    ("cudnn", "tf32", "eager", 256, False),
    ("cudnn", "bf16", "autocast", 256, False),
    ("triton", "tf32", "eager", 256, True),
)


def _probe(
    backend: str, mode: str, execution: str, hidden: int, resets: bool, device: torch.device
) -> Probed:
    """The arithmetic that an LSTM is seen to run in, for one entry of `_PROBES`."""
    probed = partial(
        Probed, backend=backend, mode=mode, execution=execution, batch=_BATCH, hidden=hidden, resets=resets
    )
    network = _network(LSTM.name, hidden)
    request = Request(MODES[mode], MODES[mode], device, network, _BATCH, resets, EXECUTIONS[execution])
    try:
        implementation = find_backend(backend)(request)
        if implementation.emulated:
            return probed(reason="needs a GPU")
        box = BlackBox(implementation, request, None, _STEPS)
        feed = LayerInputs({"x": torch.ones(_BATCH, _STEPS, _INPUT_SIZE)}, network.initial_state(_BATCH))
        y = box.run(network, feed).y
        seen = {
            name: CraftedWeightProbe(box, LSTM, network, name).observe() for name in implementation.arithmetic
        }
    except Exception as error:
        return probed(reason=failure(error).reason)
    dtype = str(y.dtype).removeprefix("torch.")
    differs = mismatch(readings(seen, {}), dtype, implementation, request)
    figures = {f"{f}_{n}": getattr(each, f) for n, each in seen.items() for f in ("rounding", "bits")}
    return probed(output_dtype=dtype, mismatch=differs, **figures)


def survey(device_name: str, probe: bool, progress: Progress | None = None, *, whole: bool = True) -> Machine:
    """What `device-info` shows. Unless `whole`, only the default backends are tried, to import no others."""
    names = catalog.BACKENDS if whole else catalog.CELLS[catalog.DEFAULT_CELLS[0]].backends
    device = choose_device(device_name)
    environment = describe(device)
    presets = {name: resolve(name, device).name for name in (*PRESETS, "auto")}
    _, decided_by = auto_choice()
    backends: list[Availability] = []
    probes: list[Probed] = []
    with isolated(device), warnings.catch_warnings(action="ignore"):
        for name in names:
            network = _network(catalog.BACKENDS[name].sample_cell, 64)
            for mode in MODES.values():
                backends.append(_availability(name, Request(mode, mode, device, network, _BATCH, True)))
        for case in _PROBES if probe else ():
            if progress is not None:
                progress(len(probes), len(_PROBES), f"probing {case[0]} {case[1]}")
            probes.append(_probe(*case, device))
    return Machine(
        environment=environment,
        backends=backends,
        presets=presets,
        auto_decided_by=decided_by,
        warnings=_warnings(environment, presets["auto"], decided_by, device),
        probes=probes,
    )
