"""Our fused Triton kernels."""

import os
from dataclasses import replace
from functools import partial

import torch

from rnncheck.backends.emulation import ArithmeticModel, predicted
from rnncheck.backends.protocol import Implementation, Request, Unsupported
from rnncheck.backends.runner import compiled
from rnncheck.cells.gated import Gates
from rnncheck.cells.stack import run_stack
from rnncheck.errors import summary
from rnncheck.formats.matmul import Product
from rnncheck.formats.modes import UNTRANSFORMED
from rnncheck.kernels import plans

_H100 = plans.Limits(processors=132, shared_bytes=227 << 10)


def _on_tensor_cores(request: Request, cell: Gates) -> bool:
    limits = plans.limits_of(request.device) if request.on_gpu else _H100
    hidden = plans.padded_hidden(request.recurrence.output.size)
    problem = plans.Problem(len(cell.gates), request.batch, hidden, request.mode.kernel, backward=False)
    return plans.choose(problem, limits).kind != "row"


def implement(request: Request) -> Implementation:
    cell = request.need_plain_cell()
    request.need_execution(UNTRANSFORMED, "the kernels have no rules for torch's function transforms")
    ih, hh = request.projection.library, request.mode.kernel
    arithmetic = request.arithmetic(ih, hh)
    if not request.on_gpu:
        # W_hh's gradient is one cuBLAS product after the kernel.
        products = {
            "ih": Product.all_in(ih),
            "hh": Product(data=hh, weights=hh, data_grad=hh, weight_grad=ih),
        }
        found = predicted(request, ArithmeticModel.of(products), arithmetic)
        return replace(found, tensor_cores=_on_tensor_cores(request, cell))
    if torch.version.hip is not None:
        raise Unsupported("the kernels are written for NVIDIA GPUs")
    if os.environ.get("TRITON_INTERPRET", "0") not in ("", "0"):
        raise Unsupported("TRITON_INTERPRET is set, so the kernels would not run on the GPU")
    request.need_hardware(ih, hh)
    try:
        from rnncheck.kernels.layer import kernel_form
    except ImportError as error:
        raise Unsupported(f"Triton is missing: pip install triton ({summary(error)})") from error
    form = partial(compiled(request.execution, kernel_form), mode=request.mode, projection=request.projection)
    rollout = partial(run_stack, form)
    return Implementation(
        rollout,
        arithmetic,
        chunk=None,
        compiles_kernels=not request.execution.compiled,
        tensor_cores=_on_tensor_cores(request, cell),
    )
