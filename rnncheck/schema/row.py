"""A report's row: one backend in one mode, on one cell's share of a workload."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self, get_origin

from pydantic import AfterValidator, ConfigDict, model_validator

from rnncheck.config.model import backend_name
from rnncheck.schema.figures import (
    ArithmeticFigures,
    CheckFigures,
    DeployedFigures,
    DriftFigures,
    GradientFigures,
    LinearFigures,
    LongEpisodeFigures,
    ObservedRounding,
    PolicyFigures,
    ProductReading,
    RepeatFigures,
    Section,
    Throughput,
)

Status = Literal["ok", "unsupported", "nonfinite", "error"]
Dynamics = Literal["stable", "chaotic"]
Name = Annotated[str, AfterValidator(lambda text: text.strip().lower())]


class Key(NamedTuple):
    """What tells one row from every other."""

    workload: str
    cell: str
    backend: str
    mode: str
    execution: str
    state_dtype: str | None = None


class RowSpec(Section):
    workload: str
    cell: Name
    backend: Annotated[str, AfterValidator(backend_name)]
    mode: Name
    execution: Name = "eager"
    projection: str | None = None
    state_dtype: Name | None = None

    @property
    def key(self) -> Key:
        return Key(self.workload, self.cell, self.backend, self.mode, self.execution, self.state_dtype)


class RowStatus(Section):
    status: Status
    reason: str | None = None
    """Why the status is not `ok`."""
    dynamics: Dynamics | None = None


class WhatRan(Section):
    emulated: bool = False
    upper_bound: bool = False
    """It is emulated with TF32 in products for which cuBLAS or cuDNN may skip it."""
    ran: str | None = None
    """The arithmetic that the backend was set to, e.g. `fp32` for cuDNN at tf32x3."""
    same_as: str | None = None
    """`backend mode` of the earlier row that is the same computation, and was run in this one's place."""
    note: str | None = None
    """What a reader must know to take the row rightly, e.g. that the backend has no such mode."""

    @property
    def notes(self) -> list[str]:
        """Those that `note` joins."""
        return self.note.split("; ") if self.note else []


class _GatedNames(Section):
    """The entries of `products` and `final_errors` that torch's cells have, as fields of their own."""

    final_h_error: float | None = None
    final_c_error: float | None = None
    shrink_ih: float | None = None
    shrink_ih_ci: float | None = None
    shrink_hh: float | None = None
    shrink_hh_ci: float | None = None
    rounding_ih: ObservedRounding | None = None
    rounding_hh: ObservedRounding | None = None
    bits_ih: int | None = None
    bits_hh: int | None = None


_GATED_PRODUCTS, _GATED_PARTS = ("ih", "hh"), ("h", "c")
_PRODUCT_FIELDS = {
    "rounding": "rounding_{}",
    "bits": "bits_{}",
    "shrink": "shrink_{}",
    "shrink_ci": "shrink_{}_ci",
}


def product_field(product: str, figure: str) -> str:
    """The name under which a product's figure appears in findings and in flat rows."""
    return (
        _PRODUCT_FIELDS[figure].format(product)
        if product in _GATED_PRODUCTS
        else f"products.{product}.{figure}"
    )


def final_field(part: str) -> str:
    return f"final_{part}_error" if part in _GATED_PARTS else f"final_errors.{part}"


def error_figures(drift: DriftFigures, gradients: GradientFigures) -> dict[str, float | None]:
    """The figures of one run that a baseline holds, by field."""
    return {
        "rel_error": drift.rel_error,
        "grad_rel_error": gradients.grad_rel_error,
        "grad_hh_error": gradients.grad_hh_error,
        "gain": drift.gain,
        "worst_row_error": drift.worst_row_error,
        **{final_field(part): error for part, error in drift.final_errors.items()},
    }


# pydantic lists the fields of the last base first.
class Row(
    DeployedFigures,
    LinearFigures,
    Throughput,
    PolicyFigures,
    _GatedNames,
    CheckFigures,
    ArithmeticFigures,
    LongEpisodeFigures,
    RepeatFigures,
    GradientFigures,
    DriftFigures,
    WhatRan,
    RowStatus,
    RowSpec,
):
    model_config = ConfigDict(extra="ignore", allow_inf_nan=False)

    @classmethod
    def of(cls, *sections: Section) -> Self:
        """With what each section has set. A figure that is not finite becomes null."""
        fields: dict[str, Any] = {}
        for section in sections:
            reasons = fields.get("reasons", {}) | section.reasons
            fields |= section.model_dump(exclude_unset=True) | {"reasons": reasons}
        return cls.model_validate(_finite(fields))

    @model_validator(mode="after")
    def _agree_with_gated_names(self) -> Self:
        """A field that was given wins over its entry, which older reports lack. The others are filled in."""
        given = self.model_fields_set
        products, final_errors = dict(self.products), dict(self.final_errors)
        for product in _GATED_PRODUCTS:
            fields = {figure: product_field(product, figure) for figure in _PRODUCT_FIELDS}
            figures = {figure: getattr(self, field) for figure, field in fields.items() if field in given}
            if product in products or any(value is not None for value in figures.values()):
                products[product] = products.get(product, ProductReading()).model_copy(update=figures)
                for figure, field in fields.items():
                    setattr(self, field, getattr(products[product], figure))
        if "final_errors" not in given and (self.final_h_error, self.final_c_error) != (None, None):
            final_errors = dict.fromkeys(_GATED_PARTS[: 2 if self.cell == "lstm" else 1])
        for part in _GATED_PARTS:
            field = final_field(part)
            if field in given and (part in final_errors or getattr(self, field) is not None):
                final_errors[part] = getattr(self, field)
            setattr(self, field, final_errors.get(part))
        self.products, self.final_errors = products, final_errors
        return self

    def final_figures(self) -> dict[str, float | None]:
        return {final_field(part): error for part, error in self.final_errors.items()}

    def product_figures(self, figure: str) -> dict[str, Any]:
        """One figure of every product, such as `shrink`, under the names that `product_field` gives."""
        return {product_field(name, figure): getattr(read, figure) for name, read in self.products.items()}

    def flat(self) -> dict[str, Any]:
        """The fields, with one entry such as `checks.resets` for each item of a map."""
        return dict(_flattened("", self.model_dump()))


def flat_columns(rows: Iterable[Row]) -> list[str]:
    """The names in the rows' `flat`: the fields that every row has, and then the entries of their maps."""
    plain = [name for name, field in Row.model_fields.items() if get_origin(field.annotation) is not dict]
    return list(dict.fromkeys([*plain, *(name for row in rows for name in row.flat())]))


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _finite(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _flattened(prefix: str, fields: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _flattened(f"{prefix}{name}.", value)
        else:
            yield prefix + name, value
