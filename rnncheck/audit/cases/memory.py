"""Refusing a workload that cannot fit, before anything is allocated for it."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

import torch

from rnncheck.errors import InputError
from rnncheck.recurrences.network import Network
from rnncheck.recurrences.protocol import Sizes

# float64 values alive for each hidden unit of each step, rounded up from an LSTM's reference rollout.
_VALUES_WITH_GRAD, _VALUES_WITHOUT = 24, 14
_STATES_PER_STEP = 4  # Backward keeps those of √T steps.
_GRAPH_BYTES_PER_STEP = 16_000
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def host_bytes() -> float:
    if not hasattr(os, "sysconf"):
        return float("inf")
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else "max"
    return min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), float(limit.replace("max", "inf")))


def device_bytes(device: torch.device) -> int:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


@dataclass(frozen=True)
class Footprint:
    """A network's sizes, in real numbers."""

    inputs: int
    width: int
    layers: int
    """Each direction counts."""
    weights: int
    state: int = 0

    @classmethod
    def of(cls, network: Network) -> "Footprint":
        recurrence, weights = network.recurrence, sum(weight.numel() for weight in network.weights())
        inputs, state = (sum(part.size for part in parts) for parts in (recurrence.inputs, recurrence.state))
        return cls(inputs, max(recurrence.width, recurrence.output.size), len(network.layers), weights, state)

    @classmethod
    def before_drawing(cls, sizes: Sizes, layers: int) -> "Footprint":
        """That of an LSTM, which has the most weights."""
        weights = 4 * sizes.hidden * (sizes.input_size + sizes.hidden * (2 * layers - 1))
        return cls(sizes.input_size, sizes.hidden, layers, weights)


def needed_bytes(
    device: torch.device, size: Footprint, *, batch: int, steps: int, draws: int, grad: bool
) -> tuple[float, float]:
    """On the host and on the GPU. `steps` are those of one call."""
    values = _VALUES_WITH_GRAD * size.layers if grad else _VALUES_WITHOUT
    per_step = size.width * (values + draws) + size.inputs * (4.5 + draws / 2)  # Draws are kept in fp32.
    states = size.state * size.layers * _STATES_PER_STEP * (math.isqrt(steps) if grad else 1)
    working = 8 * (batch * (steps * per_step + states) + 6 * size.weights)
    graph = grad * steps * size.layers * _GRAPH_BYTES_PER_STEP
    host = 4 * draws * size.weights + 8 * batch * steps * size.inputs + graph
    return (host, working) if device.type == "cuda" else (host + working, 0.0)


def check_fits(
    device: torch.device, size: Footprint, *, batch: int, steps: int, draws: int, grad: bool
) -> None:
    on_host, on_gpu = needed_bytes(device, size, batch=batch, steps=steps, draws=draws, grad=grad)
    needs = [("memory", on_host, host_bytes())]
    if device.type == "cuda":
        needs.append(("GPU memory", on_gpu, device_bytes(device)))
    for kind, needed, available in needs:
        if needed > available:
            also = ", or add --no-grad, which runs any length in constant memory" if grad else ""
            raise InputError(
                f"this workload needs about {needed / 2**30:,.1f} GiB of {kind} for its float64 reference, "
                f"and {available / 2**30:,.1f} GiB are available. Make it smaller{also}."
            )
