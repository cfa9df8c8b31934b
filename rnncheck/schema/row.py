"""A report's row: one backend in one mode, on one cell's share of a workload."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self, get_origin

from pydantic import AfterValidator, ConfigDict

from rnncheck import catalog
from rnncheck.config.model import backend_name, name_or_code
from rnncheck.metrics import metric_of
from rnncheck.schema import figures
from rnncheck.schema.figures import Section

Status = Literal["ok", "unsupported", "nonfinite", "error"]
Dynamics = Literal["stable", "chaotic"]
Pass = Literal["forward", "train"]
PASSES: tuple[Pass, ...] = ("forward", "train")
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
    state_dtype: Annotated[str, AfterValidator(name_or_code)] | None = None
    state_every: int | None = None
    own: bool = False
    """Whether the recorded program trained in this setting, or ran in it if it never trained."""

    @property
    def key(self) -> Key:
        return Key(self.workload, self.cell, self.backend, self.mode, self.execution, self.state_dtype)

    @property
    def place(self) -> tuple[str, str]:
        """The workload and the cell, which the rows that can be compared share."""
        return self.workload, self.cell

    @property
    def is_builtin(self) -> bool:
        """Whether the backend is rnncheck's, and not a user's own."""
        return self.backend in catalog.BACKENDS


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
    figures.TokenFigures,
    figures.DeployedFigures,
    figures.LinearFigures,
    figures.Throughput,
    figures.PolicyFigures,
    figures.CheckFigures,
    figures.ArithmeticFigures,
    figures.LongEpisodeFigures,
    figures.RepeatFigures,
    figures.ExpectedFigures,
    figures.GradientFigures,
    figures.DriftFigures,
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

    def curve(self, name: str, figure: str = "rel_error") -> dict[int, float | None]:
        """A figure by the step at which its window ends. `name` is `age` or `long_curve`."""
        return dict(zip(getattr(self, f"{name}_steps"), getattr(self, f"{name}_{figure}"), strict=True))

    def overflows_rightly(self, figure: str) -> bool:
        """Whether a plain, right implementation in the row's arithmetic is not finite in that figure."""
        return figure in self.expected and self.expected[figure] is None

    def step_time(self, which: Pass) -> float | None:
        """Milliseconds per step of that pass, if the row is `ok` and was measured."""
        ms = getattr(self, f"{which}_ms")
        return ms / (self.timed_steps or 1) if ms and self.status == "ok" and not self.emulated else None

    def speed(self, over: "Row | None", which: Pass) -> float | None:
        """How many times as fast as `over` the row is in that pass."""
        own, theirs = self.step_time(which), over and over.step_time(which)
        return theirs / own if own and theirs else None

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
