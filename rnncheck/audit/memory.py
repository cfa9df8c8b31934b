"""Refusing a workload that cannot fit, before anything is allocated for it."""

import os
from pathlib import Path

import torch

from rnncheck.errors import InputError

# float64 values alive for each hidden unit of each step, rounded up from an LSTM's reference rollout.
_VALUES_WITH_GRAD, _VALUES_WITHOUT = 24, 14
_GRAPH_BYTES_PER_STEP = 16_000
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def _host_bytes() -> float:
    if not hasattr(os, "sysconf"):
        return float("inf")
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else "max"
    return min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), float(limit.replace("max", "inf")))


def _device_bytes(device: torch.device) -> int:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def check_fits(
    device: torch.device,
    *,
    batch: int,
    steps: int,
    width: int,
    hidden: int,
    layers: int,
    draws: int,
    grad: bool,
) -> None:
    """`steps` are those of one call, and `layers` counts each direction."""
    weights = 4 * hidden * (width + hidden * (2 * layers - 1))
    values = _VALUES_WITH_GRAD * layers if grad else _VALUES_WITHOUT
    working = 8 * (batch * steps * (hidden * (values + draws) + width * (4 + draws)) + 6 * weights)
    host = 4 * draws * weights + 8 * batch * steps * width + grad * steps * layers * _GRAPH_BYTES_PER_STEP
    needs = [("memory", host + working * (device.type == "cpu"), _host_bytes())]
    if device.type == "cuda":
        needs.append(("GPU memory", working, _device_bytes(device)))
    for kind, needed, available in needs:
        if needed > available:
            also = ", or add --no-grad, which runs any length in constant memory" if grad else ""
            raise InputError(
                f"this workload needs about {needed / 2**30:,.1f} GiB of {kind} for its float64 reference, "
                f"and {available / 2**30:,.1f} GiB are available. Make it smaller{also}."
            )
