"""A row's observed arithmetic as a model, and the ways to switch parts of that model."""

from dataclasses import replace

import torch

from rnncheck.audit.probes.arithmetic import as_arithmetic
from rnncheck.backends.emulation import ArithmeticModel
from rnncheck.backends.protocol import Implementation
from rnncheck.cells.gated import plain_cell
from rnncheck.cells.protocol import Recurrence
from rnncheck.formats.matmul import Product, TensorCore
from rnncheck.formats.modes import EXACT, EXECUTIONS, FP32, MODES, Arithmetic
from rnncheck.schema.labels import product_title
from rnncheck.schema.row import Row

STORAGE, BACKWARD, ACCUMULATOR = "16-bit storage", "backward products", "accumulator"


def _observed(row: Row, implementation: Implementation) -> dict[str, Arithmetic] | None:
    """Where the probe could not read a product of ours, it is taken to run as it was set."""
    found = {}
    for name, asked in implementation.arithmetic.items():
        reading = row.products[name]
        arithmetic = as_arithmetic(reading.rounding, reading.bits, asked)
        if arithmetic is None and implementation.third_party:
            return None
        found[name] = arithmetic or asked
    return found


def model_of(row: Row, implementation: Implementation, recurrence: Recurrence) -> ArithmeticModel | None:
    """From what the probes saw, which is the forward pass; the backward products are taken to be alike."""
    if recurrence.unseen_product or (seen := _observed(row, implementation)) is None:
        return None
    products = {name: Product.all_in(arithmetic) for name, arithmetic in seen.items()}
    if not implementation.stepwise and recurrence.input_products:
        # A fused kernel leaves its weights' gradients to one large product, like those around it.
        around = seen[recurrence.input_products[0]]
        products = {name: replace(product, weight_grad=around) for name, product in products.items()}
    storage = torch.float32 if row.output_dtype == "float64" else getattr(torch, str(row.output_dtype))
    model, mode, execution = ArithmeticModel.of(products, storage), MODES[row.mode], EXECUTIONS[row.execution]
    if not implementation.stepwise:
        return model
    if mode.is_16_bit and storage == torch.float32 and execution.transform != "vmap":
        narrow = getattr(
            torch, mode.library.format.dtype
        )  # Autocast: 16-bit products and gates, an fp32 state.
        return replace(model, storage=narrow, pointwise=narrow, wide_state=True)
    return replace(model, pointwise=storage)


def _exact_forward(product: Product) -> Product:
    return replace(product, data=EXACT, weights=EXACT)


def _exact_backward(product: Product) -> Product:
    return replace(product, data_grad=EXACT, weight_grad=EXACT)


def _to_nearest(product: Product) -> Product:
    parts = (product.data, product.weights, product.data_grad, product.weight_grad)
    fixed = [replace(a, rounding="nearest") if a.rounding == "truncate" else a for a in parts]
    return Product(fixed[0], fixed[1], fixed[2], fixed[3])


def _in_fp32(model: ArithmeticModel) -> ArithmeticModel:
    return replace(model, storage=torch.float32, pointwise=torch.float32, wide_state=False)


def without_each_source(model: ArithmeticModel, recurrence: Recurrence) -> dict[str, ArithmeticModel]:
    """By the name of each source of rounding that `model` has, the model that lacks it.

    A name that is indented is a part of the source before it.
    """
    variants = {}
    for name in model.products:
        variants[product_title(name)] = model.with_products(_exact_forward, name)
        if recurrence.input_products and recurrence.step_products == (name,):
            variants["  its weights alone"] = model.with_products(lambda p: replace(p, weights=EXACT), name)
            variants["  its state alone"] = model.with_products(lambda p: replace(p, data=EXACT), name)
    variants |= {STORAGE: _in_fp32(model), BACKWARD: model.with_products(_exact_backward)}
    return {name: variant for name, variant in variants.items() if variant != model}


def blamable(model: ArithmeticModel) -> list[str]:
    """The sources that can be blamed for the outputs' error."""
    return [*map(product_title, model.products), STORAGE]


def keeps_nearly_all_bits(model: ArithmeticModel) -> bool:
    """Split operands keep 22 bits, so only the sums can set such a mode apart from ieee."""
    operands = [product.data for product in model.products.values()]
    return any(a.products > 1 for a in operands) and all(a.seen_as[0] == "exact" for a in operands)


def on_tensor_cores(model: ArithmeticModel, core: TensorCore, names: tuple[str, ...]) -> ArithmeticModel:
    """`model` with these forward products summed bit for bit as `core` sums them."""

    def summed(product: Product) -> Product:
        format = product.data.format
        return product if format == FP32 else replace(product, accumulator=(format, core))

    return model.with_products(summed, *names) if names else model


def _in_our_kernels(model: ArithmeticModel, implementation: Implementation) -> dict[str, ArithmeticModel]:
    rounded, split = model.with_products(_to_nearest), MODES["fp16x3"].kernel
    also = " and round the recurrent operands (tf32-rn)" if rounded != model else ""
    steps = {
        "round the operands to nearest first (--backends triton --modes tf32-rn)": rounded,
        "keep the state and the gates in fp32, as --backends triton does": _in_fp32(rounded),
    }
    if implementation.own_projection:
        wide_inputs = _in_fp32(rounded).with_products(lambda _: Product(), "ih")
        steps[f"take the input product in fp32 (--projection ieee){also}"] = wide_inputs
    steps["use three fp16 products (--backends triton --modes fp16x3), or ieee"] = ArithmeticModel.of(
        {"ih": Product(), "hh": Product(data=split, weights=split, data_grad=split)}
    )
    return steps


def _in_any_code(model: ArithmeticModel, blamed: str | None) -> dict[str, ArithmeticModel]:
    steps = {"round the operands to nearest first": model.with_products(_to_nearest)}
    for name in model.products:
        if product_title(name) == blamed:
            steps[f"take the {blamed} in fp32"] = model.with_products(lambda _: Product(), name)
    steps["keep the state and all but the products in fp32"] = _in_fp32(model)
    steps["run in fp32 (--modes ieee)"] = _in_fp32(model).with_products(lambda _: Product())
    return steps


def remedies(
    model: ArithmeticModel, implementation: Implementation, recurrence: Recurrence, blamed: str | None
) -> dict[str, ArithmeticModel]:
    """The changes that a user could make, cheapest first."""
    if model.storage == torch.float32 and all(p.data.seen_as[0] == "exact" for p in model.products.values()):
        return {}
    steps = _in_our_kernels(model, implementation) if plain_cell(recurrence) else _in_any_code(model, blamed)
    distinct: dict[ArithmeticModel, str] = {model: ""}
    for advice, variant in steps.items():
        distinct.setdefault(variant, advice)
    return {advice: variant for variant, advice in distinct.items() if advice}
