"""Models of a row's arithmetic. Each can switch off its sources of rounding, and knows its remedies."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from rnncheck.audit import linear
from rnncheck.audit.probes.arithmetic import as_arithmetic
from rnncheck.audit.probes.prerounding import with_rounded
from rnncheck.backends.decoding import Storage, decode
from rnncheck.backends.emulation import ArithmeticModel, QuantisedProducts, emulation
from rnncheck.backends.protocol import Implementation
from rnncheck.cells.gated import plain_cell
from rnncheck.cells.inputs import LayerInputs, State
from rnncheck.cells.network import Network
from rnncheck.cells.protocol import Layer, Recurrence, TorchForm
from rnncheck.cells.stack import loop, run_stack
from rnncheck.formats.codecs import codec_of
from rnncheck.formats.matmul import Product
from rnncheck.formats.modes import EXACT, EXECUTIONS, MODES, Arithmetic, Quantiser
from rnncheck.schema.figures import INPUT_ROUNDINGS
from rnncheck.schema.labels import product_title
from rnncheck.schema.row import Row
from rnncheck.text import listing

BACKWARD = "backward products"


@dataclass(frozen=True)
class Subject:
    """The row that is being explained."""

    row: Row
    implementation: Implementation
    network: Network

    @property
    def recurrence(self) -> Recurrence:
        return self.network.recurrence

    @property
    def output_dtype(self) -> torch.dtype:
        name = str(self.row.output_dtype)
        return torch.float32 if name == "float64" else getattr(torch, name)

    def observed(self, name: str) -> Arithmetic | None:
        """The arithmetic that the probes saw in a product, if they could read it."""
        reading = self.row.products[name]
        return as_arithmetic(reading.rounding, reading.bits, self.implementation.arithmetic[name])


@dataclass(frozen=True)
class Model(ABC):
    """A `Rollout` on fp32 tensors that rounds where a row does. Equal models give equal results."""

    subject: Subject = field(compare=False)
    form: TorchForm

    has_backward = False

    @abstractmethod
    def __call__(self, network: Network, feed: LayerInputs) -> tuple[Tensor, State]: ...

    @abstractmethod
    def sources(self) -> Mapping[str, "Model"]:
        """By source of rounding, the model that lacks it. An indented name is a part of the one before it."""

    @abstractmethod
    def remedies(self, blamed: str | None) -> Mapping[str, "Model"]:
        """The changes that a user could make, cheapest first, each with the model that it leaves."""


def candidates(subject: Subject) -> list[Model]:
    """The models that the row may follow. There are none if its arithmetic is not known."""
    if subject.recurrence.is_linear or subject.row.state_dtype:
        return _linear_models(subject)
    if MODES[subject.row.mode].is_quantised:
        arithmetic, form = subject.implementation.arithmetic, subject.implementation.form
        quantiser = next((each.quantiser for each in arithmetic.values()), None)
        return [Int8Model(subject, form, quantiser, tuple(arithmetic))] if quantiser else []
    return _step_models(subject)


@dataclass(frozen=True)
class StepModel(Model):
    """A cell that takes floating-point products in each step."""

    arithmetic: ArithmeticModel

    has_backward = True

    def __call__(self, network: Network, feed: LayerInputs) -> tuple[Tensor, State]:
        return emulation(self.arithmetic, self.form)(network, feed)

    def _models(self, variants: Mapping[str, ArithmeticModel]) -> dict[str, Model]:
        return {name: replace(self, arithmetic=variant) for name, variant in variants.items()}

    def sources(self) -> Mapping[str, Model]:
        recurrence, variants = self.subject.recurrence, {}

        def exact(parts: tuple[str, ...], *names: str) -> ArithmeticModel:
            return self.arithmetic.with_products(partial(replace, **dict.fromkeys(parts, EXACT)), *names)

        for name in self.arithmetic.products:
            variants[product_title(name)] = exact(("data", "weights"), name)
            if recurrence.input_products and recurrence.step_products == (name,):
                variants["  its weights alone"] = exact(("weights",), name)
                variants["  its state alone"] = exact(("data",), name)
        variants["16-bit storage"] = _in_fp32(self.arithmetic)
        return self._models(variants | {BACKWARD: exact(("data_grad", "weight_grad"))})

    def remedies(self, blamed: str | None) -> Mapping[str, Model]:
        model, subject = self.arithmetic, self.subject
        has_exact_operands = all(product.data.seen_as[0] == "exact" for product in model.products.values())
        if has_exact_operands and model.storage == torch.float32:
            return {}
        if plain_cell(subject.recurrence):
            return self._models(_in_our_kernels(model, subject.implementation))
        return self._models(_in_any_code(model, blamed))


def _step_models(subject: Subject) -> list[Model]:
    """The model of what the probes saw in the forward pass. The backward products are taken to be alike."""
    row, implementation, recurrence = subject.row, subject.implementation, subject.recurrence
    is_unread = implementation.third_party and not all(map(subject.observed, implementation.arithmetic))
    if recurrence.unseen_product or is_unread:
        return []
    seen = {name: subject.observed(name) or asked for name, asked in implementation.arithmetic.items()}
    products = {name: Product.all_in(arithmetic) for name, arithmetic in seen.items()}
    if not implementation.stepwise and recurrence.input_products:
        # A fused kernel leaves its weights' gradients to one large product, like those around it.
        around = seen[recurrence.input_products[0]]
        products = {name: replace(product, weight_grad=around) for name, product in products.items()}
    model, mode = ArithmeticModel.of(products, subject.output_dtype), MODES[row.mode]
    if implementation.stepwise:
        model = replace(model, pointwise=model.storage)
        is_vmap = EXECUTIONS[row.execution].transform == "vmap"
        if mode.is_16_bit and model.storage == torch.float32 and not is_vmap:
            # Autocast has 16-bit products and gates, and an fp32 state.
            narrow = getattr(torch, mode.library.format.dtype)
            model = replace(model, storage=narrow, pointwise=narrow, wide_state=True)
    return [StepModel(subject, implementation.form, model)]


def _to_nearest(product: Product) -> Product:
    parts = (product.data, product.weights, product.data_grad, product.weight_grad)
    fixed = [replace(a, rounding="nearest") if a.rounding == "truncate" else a for a in parts]
    return Product(fixed[0], fixed[1], fixed[2], fixed[3])


def _in_fp32(model: ArithmeticModel) -> ArithmeticModel:
    return replace(model, storage=torch.float32, pointwise=torch.float32, wide_state=False)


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


_WIDER_STATES = ("fp16", "fp16-sr", "fp32")
"""The states to advise, in the order of their cost."""


@dataclass(frozen=True)
class LinearModel(Model):
    """A linear recurrence, or any cell whose state is stored between its steps."""

    products: ArithmeticModel
    inputs: tuple[tuple[str, Arithmetic], ...]
    """Each rounded input's name, with its rounding."""
    state: str
    output: torch.dtype
    state_every: int

    def __call__(self, network: Network, feed: LayerInputs) -> tuple[Tensor, State]:
        inputs = feed.inputs
        for name, rounding in self.inputs:
            inputs = with_rounded(network.recurrence, inputs, name, rounding)
        rollout = emulation(self.products, self.form)
        if (codec := codec_of(self.state)).is_narrow:
            rollout = partial(decode, rollout, Storage.on(feed.x.device, codec, self.state_every))
        y, final = rollout(network, replace(feed, inputs=inputs))
        return y.to(self.output), final

    def with_exact_products(self) -> "LinearModel":
        exact = self.products.with_products(lambda _: Product())
        return replace(self, products=replace(exact, storage=torch.float32))

    def without_inputs(self, *names: str) -> "LinearModel":
        return replace(self, inputs=tuple(pair for pair in self.inputs if pair[0] not in names))

    def sources(self) -> Mapping[str, Model]:
        alone = {f"  of {name} alone": self.without_inputs(name) for name, _ in self.inputs}
        return {
            "product rounding": self.with_exact_products(),
            "input rounding": replace(self, inputs=()),
            **(alone if len(alone) > 1 else {}),
            "state's storage": replace(self, state="fp32"),
            "output rounding": replace(self, output=torch.float32),
        }

    def remedies(self, blamed: str | None) -> Mapping[str, Model]:
        row, cure, steps = self.subject.row, self.subject.implementation.exact_products, {}
        if needless := [name for name, _ in self.inputs if name in row.rounded_inputs]:
            steps[f"keep {listing(needless)} in fp32"] = self.without_inputs(*needless)
        for name in _WIDER_STATES if self.state != "fp32" else ():
            steps[f"store the state in {name} (--state-dtypes {name})"] = replace(self, state=name)
        exact = self.with_exact_products()
        if not MODES[row.mode].is_16_bit:
            steps[cure or "take the products in fp32"] = exact
        also = f", and {cure}" if cure else ""
        return steps | {f"run in fp32 (--modes ieee){also}": replace(exact, inputs=(), output=torch.float32)}


def _linear_models(subject: Subject) -> list[Model]:
    """One model, or several for a user's function, of which no probe tells whether it works in chunks."""
    row, implementation, recurrence = subject.row, subject.implementation, subject.recurrence
    mode, state = MODES[row.mode], row.state_dtype or row.state_format or "fp32"
    arithmetic = dict(implementation.arithmetic)
    if not row.state_dtype:  # A stored state looks to the probes like a rounded operand.
        arithmetic |= {name: subject.observed(name) or arithmetic[name] for name in row.products}
    forms = [(implementation.form, arithmetic, state)]
    if (chunked := recurrence.forms().get("chunk")) and chunked.products:
        if implementation.form == chunked and state == "fp32" and not row.state_dtype:
            forms = [(chunked, dict.fromkeys(chunked.products, EXACT) | arithmetic, state)]
        else:
            forms = [(loop, {}, state)]
        if implementation.is_opaque:
            guesses = dict.fromkeys([mode.library, mode.kernel if mode.is_16_bit else MODES["tf32"].kernel])
            forms += [(chunked, dict.fromkeys(chunked.products, guess), "fp32") for guess in guesses]
    operands = [part.name for part in recurrence.inputs if not part.keep_fp32]
    by_mode = dict.fromkeys(operands if mode.is_16_bit else (), mode.library)
    models: list[Model] = []
    output, state_every = subject.output_dtype, row.state_every or 1
    for form, products, stored in forms:
        # An operand that only enters products is seen to be rounded, and belongs to them.
        seen = {
            name: INPUT_ROUNDINGS[rounding]
            for name, rounding in row.rounded_inputs.items()
            if not (name in operands and INPUT_ROUNDINGS[rounding] in products.values())
        }
        model, inputs = linear.model_of(products, implementation), tuple((by_mode | seen).items())
        models.append(LinearModel(subject, form, model, inputs, stored, output, state_every))
    return models


_REDUCED_LEVELS = 64
_REDUCED = "keep the weights to 7 bits (reduce_range=True in ONNX Runtime)"
_BY_ROW = (
    "give each row of a weight its own scale (per_channel=True in ONNX Runtime, "
    "per_channel_dynamic_qconfig in torch)"
)
_IN_FP32 = "leave this RNN out of the quantisation (--modes ieee)"


@dataclass(frozen=True)
class Int8Model(Model):
    """A runtime's dynamic quantisation."""

    quantiser: Quantiser
    data: tuple[str, ...]
    """The products whose data is quantised."""
    weights: bool = True

    def __call__(self, network: Network, feed: LayerInputs) -> tuple[Tensor, State]:
        def form(layer: Layer, feed: LayerInputs) -> tuple[Tensor, State]:
            stored = self.subject.network.stored_int8
            return self.form(layer, feed, QuantisedProducts(self.quantiser, stored, self.weights, self.data))

        return run_stack(form, network, feed)

    def sources(self) -> Mapping[str, Model]:
        recurrence, of_weights = self.subject.recurrence, {}
        if not self.subject.network.stored_int8.weights:  # Or else the reference has those very weights.
            of_weights["weights' rounding"] = replace(self, weights=False)
        return of_weights | {
            "activations' rounding": replace(self, data=()),
            "  the inputs alone": replace(self, data=recurrence.step_products),
            "  the state alone": replace(self, data=recurrence.input_products),
            "sums' saturation": replace(self, quantiser=replace(self.quantiser, saturates=False)),
        }

    def remedies(self, blamed: str | None) -> Mapping[str, Model]:
        quantiser, steps = self.quantiser, {}
        if not self.subject.network.stored_int8.weights:
            steps[_BY_ROW] = replace(self, quantiser=replace(quantiser, per_row=True))
            if quantiser.saturates:
                steps[_REDUCED] = replace(self, quantiser=replace(quantiser, weight_levels=_REDUCED_LEVELS))
        exact_sums = replace(quantiser, saturates=False)
        return steps | {_IN_FP32: replace(self, quantiser=exact_sums, data=(), weights=False)}
