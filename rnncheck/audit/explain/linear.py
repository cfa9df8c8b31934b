"""Attributing a linear recurrence's error to its products, its inputs, its stored state or its outputs.

Rows of any other cell come here too if they have a state dtype.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from rnncheck.audit.linear import model_of
from rnncheck.audit.probes.arithmetic import as_arithmetic
from rnncheck.audit.probes.prerounding import with_rounded
from rnncheck.backends.chunked import chunked, product_names
from rnncheck.backends.decoding import Storage, decode
from rnncheck.backends.emulation import ArithmeticModel, emulation
from rnncheck.backends.protocol import Implementation, TorchForm
from rnncheck.cells.inputs import LayerInputs, State
from rnncheck.cells.matrix import MatrixState
from rnncheck.cells.network import Network
from rnncheck.cells.protocol import Recurrence
from rnncheck.cells.stack import loop
from rnncheck.formats.codecs import STATE_DTYPES
from rnncheck.formats.matmul import Product
from rnncheck.formats.modes import EXACT, MODES, Arithmetic
from rnncheck.schema.explanation import HELPS, Explanation, Score
from rnncheck.schema.figures import INPUT_ROUNDINGS
from rnncheck.schema.row import Row
from rnncheck.text import listing

PRODUCTS, INPUTS = "product rounding", "input rounding"
STATE, OUTPUTS = "state's storage", "output rounding"

_WIDER_STATES = ("fp16", "fp16-sr", "fp32")
"""In the order of their cost."""


@dataclass(frozen=True)
class LinearModel:
    """A `Rollout` on fp32 tensors that rounds where a row does."""

    form: TorchForm
    products: ArithmeticModel
    inputs: tuple[tuple[str, Arithmetic], ...]
    """Each rounded input's name, with its rounding."""
    state: str
    output: torch.dtype

    def __call__(self, network: Network, feed: LayerInputs) -> tuple[Tensor, State]:
        inputs = feed.inputs
        for name, rounding in self.inputs:
            inputs = with_rounded(network.recurrence, inputs, name, rounding)
        rollout = emulation(self.products, self.form)
        if (dtype := STATE_DTYPES[self.state]).is_narrow:
            rollout = partial(decode, rollout, Storage.on(feed.x.device, dtype))
        y, final = rollout(network, replace(feed, inputs=inputs))
        return y.to(self.output), final

    def with_exact_products(self) -> "LinearModel":
        return replace(
            self, products=replace(self.products.with_products(lambda _: Product()), storage=torch.float32)
        )

    def without_inputs(self, *names: str) -> "LinearModel":
        return replace(self, inputs=tuple(pair for pair in self.inputs if pair[0] not in names))


def _models(row: Row, implementation: Implementation, recurrence: Recurrence) -> Iterator[LinearModel]:
    """What the row may be. A user's function may work in steps or in chunks, which no probe tells."""
    mode, state = MODES[row.mode], row.state_dtype or row.state_format or "fp32"
    output = torch.float32 if row.output_dtype == "float64" else getattr(torch, str(row.output_dtype))
    arithmetic = dict(implementation.arithmetic)
    # A stored state looks to the probes like a rounded operand, so they are not asked then.
    for name, reading in {} if row.state_dtype else row.products.items():
        arithmetic[name] = as_arithmetic(reading.rounding, reading.bits, arithmetic[name]) or arithmetic[name]
    forms = [(implementation.form, arithmetic)]
    if isinstance(recurrence, MatrixState):
        names = product_names(recurrence)
        in_chunks = implementation.form is chunked and state == "fp32" and not row.state_dtype
        forms = [(chunked, dict.fromkeys(names, EXACT) | arithmetic) if in_chunks else (loop, {})]
        if implementation.is_function:
            guesses = dict.fromkeys([mode.library, mode.kernel if mode.is_16_bit else MODES["tf32"].kernel])
            forms += [(chunked, dict.fromkeys(names, guess)) for guess in guesses]
    operands = [part.name for part in recurrence.inputs if not part.keep_fp32]
    by_mode = dict.fromkeys(operands if mode.is_16_bit else (), mode.library)
    for form, products in forms:
        # An operand that only enters products is seen to be rounded, and belongs to them.
        seen = {
            name: INPUT_ROUNDINGS[rounding]
            for name, rounding in row.rounded_inputs.items()
            if not (name in operands and INPUT_ROUNDINGS[rounding] in products.values())
        }
        stored = "fp32" if form is chunked else state
        yield LinearModel(
            form, model_of(products, implementation), tuple((by_mode | seen).items()), stored, output
        )


def _without_each_source(model: LinearModel) -> dict[str, LinearModel]:
    variants = {PRODUCTS: model.with_exact_products(), INPUTS: replace(model, inputs=())}
    if len(model.inputs) > 1:
        variants |= {f"  of {name} alone": model.without_inputs(name) for name, _ in model.inputs}
    variants |= {STATE: replace(model, state="fp32"), OUTPUTS: replace(model, output=torch.float32)}
    return {name: variant for name, variant in variants.items() if variant != model}


def _remedies(model: LinearModel, row: Row, implementation: Implementation) -> dict[str, LinearModel]:
    """Cheapest first."""
    steps = {}
    if needless := [name for name, _ in model.inputs if name in row.rounded_inputs]:
        steps[f"keep {listing(needless)} in fp32"] = model.without_inputs(*needless)
    for name in _WIDER_STATES if STATE_DTYPES[model.state].is_narrow else ():
        steps[f"store the state in {name} (--state-dtypes {name})"] = replace(model, state=name)
    exact = model.with_exact_products()
    if not MODES[row.mode].is_16_bit:
        steps[implementation.exact_products or "take the products in fp32"] = exact
    also = f", and {implementation.exact_products}" if implementation.exact_products else ""
    steps[f"run in fp32 (--modes ieee){also}"] = replace(exact, inputs=(), output=torch.float32)
    return {advice: variant for advice, variant in steps.items() if variant != model}


def explain_linear(
    row: Row,
    implementation: Implementation,
    recurrence: Recurrence,
    score: Callable[[LinearModel], Score],
) -> Explanation:
    def misfit(model: LinearModel) -> float:
        errors = score(model).rel_error, row.rel_error or 0.0
        return max(errors) / min(errors) if min(errors) else math.inf

    model = min(_models(row, implementation, recurrence), key=misfit)
    total = score(model)
    left = {name: score(variant) for name, variant in _without_each_source(model).items()}
    candidates = [name for name in (PRODUCTS, INPUTS, STATE, OUTPUTS) if name in left]
    blamed = min(candidates, key=lambda name: left[name].rel_error, default=None)
    tried = ((advice, score(variant)) for advice, variant in _remedies(model, row, implementation).items())
    remedy = next((pair for pair in tried if pair[1].rel_error <= HELPS * total.rel_error), None)
    return Explanation(row, total, left, None, blamed, remedy)
