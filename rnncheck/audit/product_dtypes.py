"""The dtypes in which torch really ran a row's products, seen through the profiler.

The profiler also sees inside compiled code and torch's scan, which a dispatch mode would change.
"""

import warnings
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from rnncheck.audit.blackbox import BlackBox
from rnncheck.workload.feed import Feed
from rnncheck.workload.network import Network

_NAMES = ("mm", "addmm", "bmm", "baddbmm", "_cudnn_rnn", "_cudnn_rnn_backward", "mkldnn_rnn_layer")
_PRODUCTS = {f"aten::{name}" for name in (*_NAMES, "mkldnn_rnn_layer_backward")}
_DTYPES = {"float": "float32", "double": "float64", "c10::Half": "float16", "c10::BFloat16": "bfloat16"}


def _innermost(event: Any) -> list[str]:
    """Autocast and vmap record a product once as it was asked for, and again inside as it ran."""
    inner = [dtype for child in event.children for dtype in _innermost(child)]
    if inner or event.name not in _PRODUCTS:
        return inner
    return [_DTYPES[str(dtype)] for dtype in event.dtypes[:1] if str(dtype) in _DTYPES]


def _count(box: BlackBox, network: Network, feed: Feed, cotangent: Tensor | None) -> Counter[str]:
    box.run(network, feed, cotangent)  # Compiling runs products of its own.
    with (
        warnings.catch_warnings(action="ignore"),
        torch.autograd.profiler.profile(record_shapes=True) as seen,
    ):
        box.run(network, feed, cotangent)
    return Counter(
        dtype for event in seen.function_events if not event.cpu_parent for dtype in _innermost(event)
    )


def product_dtypes(box: BlackBox, network: Network, feed: Feed, grad: bool) -> dict[str, Any]:
    forward = _count(box, network, feed, None)
    counts = {"forward_dtype": forward}
    if grad:
        cotangent = feed.x.new_ones(feed.batch, feed.steps, network.directions * network.hidden)
        counts["backward_dtype"] = _count(box, network, feed, cotangent) - forward
    return {name: "+".join(sorted(count)) or None for name, count in counts.items()}
