"""A report's row: one backend in one mode, on one cell's share of a workload."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self, get_origin

from pydantic import AfterValidator, ConfigDict

from rnncheck import catalog
from rnncheck.config.model import backend_name, state_dtype_name
from rnncheck.metrics import metric_of
from rnncheck.schema.figures import (
    ArithmeticFigures,
    CheckFigures,
    DeployedFigures,
    DriftFigures,
    ExpectedFigures,
    GradientFigures,
    LinearFigures,
    LongEpisodeFigures,
    PolicyFigures,
    RepeatFigures,
    Section,
    Throughput,
    TokenFigures,
)

Status = Literal["ok", "unsupported", "nonfinite", "error"]
Dynamics = Literal["stable", "chaotic"]
Name = Annotated[str, AfterValidator(lambda text: text.strip().lower())]


def depends_on_call_length(cell: str, backend: str, mode: str) -> bool:
    """Whether a row's errors may change with where its calls end, as those of a parallel scan or int8 do."""
    is_parallel_scan = backend == "log-scan" or (backend, cell) == ("scan", "min-gru")
    return is_parallel_scan or mode == "int8" or backend not in catalog.BACKENDS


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
    """The row's key, with `cell`, `backend`, `mode`, `execution` and `state_dtype`."""
    cell: Name
    backend: Annotated[str, AfterValidator(backend_name)]
    mode: Name
    execution: Name = "eager"
    projection: str | None = None
    """The mode of the products around the kernel, if it was set apart."""
    state_dtype: Annotated[str, AfterValidator(state_dtype_name)] | None = None
    state_every: int | None = None
    own: bool = False
    """Whether the recorded program trained in this setting, or ran in it if it never trained."""

    @property
    def key(self) -> Key:
        return Key(self.workload, self.cell, self.backend, self.mode, self.execution, self.state_dtype)


class RowStatus(Section):
    status: Status
    """`ok`, `unsupported`, `nonfinite` or `error`."""
    reason: str | None = None
    """Why the status is not `ok`."""
    dynamics: Dynamics | None = None
    """Whether the workload is `stable` or `chaotic`."""
    not_finite: list[str] = []
    """The figures that are null because they were measured as NaN or infinite."""
    outdated: dict[str, str] = {}
    """By metric, why an earlier version's figure cannot be compared with today's."""


class WhatRan(Section):
    emulated: bool = False
    """Whether a model of an H100 ran in place of the hardware."""
    upper_bound: bool = False
    """Whether it is emulated with TF32 in products for which cuBLAS or cuDNN may skip it."""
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


# pydantic lists the fields of the last base first.
class Row(
    TokenFigures,
    DeployedFigures,
    LinearFigures,
    Throughput,
    PolicyFigures,
    CheckFigures,
    ArithmeticFigures,
    LongEpisodeFigures,
    RepeatFigures,
    ExpectedFigures,
    GradientFigures,
    DriftFigures,
    WhatRan,
    RowStatus,
    RowSpec,
):
    model_config = ConfigDict(extra="ignore", allow_inf_nan=False)

    @classmethod
    def of(cls, *sections: Section) -> Self:
        """With what each section has set. A figure that is not finite becomes null, and is listed."""
        fields: dict[str, Any] = {}
        for section in sections:
            reasons = fields.get("reasons", {}) | section.reasons
            fields |= section.model_dump(exclude_unset=True) | {"reasons": reasons}
        not_finite = [
            name
            for name, value in _flattened("", fields)
            if isinstance(value, float) and not math.isfinite(value) and metric_of(name)
        ]
        fields["not_finite"] = list(dict.fromkeys([*fields.get("not_finite", ()), *not_finite]))
        return cls.model_validate(_finite(fields))

    def product_figures(self, figure: str) -> dict[str, Any]:
        """One figure of every product, under names such as `products.hh.bits`."""
        return {f"products.{name}.{figure}": getattr(read, figure) for name, read in self.products.items()}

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
