"""Our fused Triton kernels."""

import os
from functools import partial

import torch

from rnncheck.backends.emulation import Model, predicted
from rnncheck.backends.execution import UNTRANSFORMED
from rnncheck.backends.protocol import Plan, Request, Unsupported, stacked
from rnncheck.errors import summary
from rnncheck.numerics.matmul import Product


def plan(request: Request) -> Plan:
    request.need_execution(UNTRANSFORMED, "the kernels have no rules for torch's function transforms")
    ih, hh = request.projection.library, request.mode.kernel
    if not request.on_gpu:
        # W_hh's gradient is one cuBLAS product after the kernel.
        model = Model(Product.all_in(ih), Product(data=hh, weights=hh, data_grad=hh, weight_grad=ih))
        return predicted(request, model, ih, hh, ())
    if torch.version.hip is not None:
        raise Unsupported("the kernels are written for NVIDIA GPUs")
    if os.environ.get("TRITON_INTERPRET", "0") not in ("", "0"):
        raise Unsupported("TRITON_INTERPRET is set, so the kernels would not run on the GPU")
    request.need_hardware(ih, hh)
    try:
        from rnncheck.kernels.layer import run_layer
    except ImportError as error:
        raise Unsupported(f"Triton is missing: pip install triton ({summary(error)})") from error
    layer = partial(request.execution.compile(run_layer), mode=request.mode, projection=request.projection)
    return Plan(stacked(layer), ih, hh)
