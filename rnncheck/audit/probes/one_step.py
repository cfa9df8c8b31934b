"""Single steps from the reference's own states, where nothing has had time to accumulate or cancel.

A backend that works in chunks is given one chunk instead, since a lone step barely uses its products.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from rnncheck.audit.blackbox import BlackBox, relative_error
from rnncheck.audit.checks.calls import CheckInputs
from rnncheck.backends.reference import perturbed_values, reference, run_plainly
from rnncheck.cells.gated import plain_cell
from rnncheck.cells.inputs import LayerInputs, cast, is_continuous
from rnncheck.cells.network import Network
from rnncheck.cells.protocol import PLAIN, Bilinear, Products, TorchForm
from rnncheck.cells.stack import run_stack
from rnncheck.formats.modes import BF16
from rnncheck.formats.rounding import round_to
from rnncheck.schema.figures import ProductReading

_SAMPLES, _OPENING_STEPS = 8, 256
_NUDGE = 1e-6
_DISTINCT = 0.2
"""The part of a product's effect on the outputs that no other product's scale may be able to mimic."""
_WIDEST_INTERVAL = 4
"""The widest interval of a shrink, in one-step errors. Beyond it lies the other products' noise."""


@dataclass(frozen=True)
class _Changed(Products):
    """Changes the result of one product, before any bias is added."""

    product: str
    change: Callable[[Tensor], Tensor]

    def linear(self, name: str, data: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        result = self.apply(name, torch.nn.functional.linear, data, weight)
        return result if bias is None else result + bias

    def apply(self, name: str, function: Bilinear, data: Tensor, weight: Tensor) -> Tensor:
        return self.change(function(data, weight)) if name == self.product else function(data, weight)


def _pseudo_inverse(basis: Tensor, rtol: float | None = None) -> Tensor:
    """On the CPU, because cuSOLVER refuses a matrix of millions of rows."""
    return torch.linalg.pinv(basis.cpu(), rtol=rtol).to(basis.device)


@dataclass(eq=False)
class _Steps:
    """Short calls to a network of one layer, with float64's answer."""

    network: Network
    feeds: list[LayerInputs]
    form: TorchForm
    names: tuple[str, ...]
    device: torch.device

    def _in_float64(self, products: Products) -> Tensor:
        feeds = self.feeds
        inputs = {name: torch.cat([feed.inputs[name] for feed in feeds]) for name in feeds[0].inputs}
        state = tuple(torch.cat(parts, 1) for parts in zip(*(feed.state for feed in feeds), strict=True))
        rollout = partial(run_stack, lambda layer, feed: self.form(layer, feed, products))
        joined = LayerInputs(inputs, state)
        return run_plainly(rollout, self.network, joined, self.device, dtype=torch.float64).y.flatten()

    @cached_property
    def expected(self) -> Tensor:
        return self._in_float64(PLAIN)

    def _slope(self, product: str) -> Tensor:
        """The outputs' derivative by the product's scale."""

        def scaled(factor: float) -> Tensor:
            return self._in_float64(_Changed(product, lambda result: result * factor))

        return (scaled(1 + _NUDGE) - scaled(1 - _NUDGE)) / (2 * _NUDGE)

    def _noise_response(self, product: str) -> float:
        generator = torch.Generator(self.device).manual_seed(0)
        noise = partial(perturbed_values, unit=_NUDGE * 3**0.5, generator=generator)
        return float((self._in_float64(_Changed(product, noise)) - self.expected).norm()) / _NUDGE

    @cached_property
    def _fit(self) -> tuple[Tensor, dict[str, Tensor], dict[str, str]]:
        """A basis of the slopes, and by product the weights that give its shrink, or why none do."""
        slopes = {name: self._slope(name) for name in self.names}
        live = {n: s for n, s in slopes.items() if _NUDGE * self.expected.norm() < s.norm() < torch.inf}
        responses = {name: self._noise_response(name) for name in self.names}
        basis = torch.stack([slope / slope.norm() for slope in live.values()] or [self.expected * 0], 1)
        # With a tolerance, slopes that cancel each other exactly would be split between them unseen.
        solve = _pseudo_inverse(basis, rtol=0) if live else basis.T
        weights = {name: row / slope.norm() for (name, slope), row in zip(live.items(), solve, strict=False)}
        weights = {name: row for name, row in weights.items() if 1 / row.norm() > _DISTINCT * responses[name]}
        reasons = {
            name: "its scale cannot be seen in the outputs, as under a norm"
            if responses[name] > _NUDGE * self.expected.norm()
            else "it hardly moves one step's outputs"
            for name in self.names
            if name not in weights
        }
        return basis, weights, reasons

    @cached_property
    def _onto_the_basis(self) -> Tensor:
        return _pseudo_inverse(self._fit[0])

    def run(self, box: BlackBox, steps: int) -> Tensor:
        """A single step opens a call of `steps`."""
        if self.feeds[0].steps > 1:
            outputs = [box.run(self.network, feed).y for feed in self.feeds]
        else:
            outputs = box.first_steps(self.network, self.feeds, steps)
        return torch.cat(outputs).flatten().to(self.device, torch.float64)

    def shrinks(self, products: Collection[str], found: Tensor) -> dict[str, ProductReading]:
        """Each product's part in the scalings that best explain the error."""
        if not products:
            return {}
        if not (found.isfinite().all() and self.expected.isfinite().all()):
            return dict.fromkeys(products, ProductReading(reason="single steps are not finite"))
        basis, weights, reasons = self._fit
        error = found - self.expected
        residual = error - basis @ (self._onto_the_basis @ error)
        # `max_shrink` needs a figure for each product of a GRU or an LSTM, however uncertain.
        is_plain = plain_cell(self.network.recurrence) is not None
        widest = torch.inf if is_plain else _WIDEST_INTERVAL * relative_error(found, self.expected)

        def reading(name: str) -> ProductReading:
            if name not in weights:
                return ProductReading(reason=reasons[name])
            interval = 1.96 * float((weights[name] * residual).norm())
            if interval > widest:
                return ProductReading(reason="it hardly moves one step's outputs")
            return ProductReading(shrink=float(weights[name] @ error), shrink_ci=interval)

        return {name: reading(name) for name in products}


def _sampled(network: Network, feed: LayerInputs, span: int, device: torch.device) -> list[LayerInputs]:
    """Calls of `span` steps, each from a state that the reference passes through."""
    stride = max(1, feed.steps // _SAMPLES)
    feeds, state = [], feed.state
    for start in range(0, min(feed.steps, stride * _SAMPLES), stride):
        state = reference(network, feed.window(start, start + stride).starting_from(state), device).state
        steps = (start + stride + torch.arange(span)) % feed.steps
        inputs = {name: values[:, steps].cpu() for name, values in feed.inputs.items()}
        feeds.append(LayerInputs(inputs, tuple(cast(part, torch.float32).cpu() for part in state)))
    return feeds


def _in_bf16(values: Tensor) -> Tensor:
    return round_to(values, BF16, "truncate") if is_continuous(values) else values


class OneStep:
    """Steps of a network's first layer, sampled along the start of a rollout."""

    def __init__(self, shared: CheckInputs, form: TorchForm, names: tuple[str, ...], span: int) -> None:
        """`form` takes the products in `names`, and works on `span` steps at once."""
        network, recurrence, device = shared.network.first_layer(), shared.network.recurrence, shared.device
        opening = shared.case.draws[0].inputs.window(0, _OPENING_STEPS).layer(0)
        feeds = _sampled(network, replace(opening, valid=None, lengths=None), span, device)
        self._real = _Steps(network, feeds, form, names, device)
        self._of_inputs = [name for name in names if name in recurrence.input_products]
        self._of_steps = [name for name in names if name not in recurrence.input_products]

        # The input product is often much the larger, and its rounding noise would drown the recurrent
        # product's shrink. With operands that every format holds exactly, it has none.
        operands = {recurrence.product_weights.get(name) for name in self._of_inputs}
        quiet = network.with_weights(lambda name, weight: _in_bf16(weight) if name in operands else weight)
        feeds = [replace(f, inputs={name: _in_bf16(x) for name, x in f.inputs.items()}) for f in feeds]
        self._quiet = _Steps(quiet, feeds, form, names, device) if self._of_inputs else None

    def measure(self, box: BlackBox, steps: int) -> tuple[float, dict[str, ProductReading]]:
        """The error and the shrinks. In a call of `steps`, the input product rounds as the rollout's."""
        found = self._real.run(box, steps)
        shrinks = self._real.shrinks(self._of_inputs, found)
        if self._quiet is None:
            shrinks |= self._real.shrinks(self._of_steps, found)
        elif self._of_steps:
            shrinks |= self._quiet.shrinks(self._of_steps, self._quiet.run(box, box.short_steps))
        return relative_error(found, self._real.expected), shrinks
