"""The backends that run one of a cell's own parallel forms, in plain torch."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from rnncheck.backends.emulation import ArithmeticModel, predicted
from rnncheck.backends.protocol import Implementation, Request, Unsupported, substitution, with_one_mode
from rnncheck.cells.protocol import Bilinear, Products
from rnncheck.cells.stack import run_stack
from rnncheck.formats.matmul import Product
from rnncheck.formats.modes import UNCOMPILED


@dataclass(frozen=True)
class _InDtype(Products):
    """A form's own products, with their operands in one dtype."""

    dtype: torch.dtype

    def apply(self, name: str, function: Bilinear, data: Tensor, weight: Tensor) -> Tensor:
        return function(data.to(self.dtype), weight.to(self.dtype))


def implement(name: str, request: Request) -> Implementation:
    """The implementation of the cell's form of this name."""
    mode, recurrence = request.mode, request.recurrence
    if (form := recurrence.forms().get(name)) is None:
        raise Unsupported(f"{recurrence.name} has no {name} form")
    request.need_execution(UNCOMPILED, "parallel forms are audited eagerly")
    request.need_hardware(mode.library)
    arithmetic = dict.fromkeys(recurrence.input_products + form.products, mode.library)
    if arithmetic and mode.allows_tf32 and not request.on_gpu:
        model = ArithmeticModel.of(dict.fromkeys(arithmetic, Product.all_in(mode.library)))
        found = predicted(request, model, arithmetic, form=form)
    else:
        rollout = partial(run_stack, partial(form, products=_InDtype(request.dtype)))
        found = Implementation(
            rollout, arithmetic, request.dtype, mode.allows_tf32, substitution(mode), form=form
        )
    return with_one_mode(replace(found, chunk=form.chunk, same_as=("parallel", name, mode.library)), request)


chunk, log_scan = partial(implement, "chunk"), partial(implement, "log-scan")
