"""The settings of an audit. `None` means not set, and the audit picks the value."""

from collections.abc import Callable, Collection, Sequence
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    create_model,
    field_validator,
    model_validator,
)

from rnncheck import catalog, limits
from rnncheck.errors import InputError, unknown_name
from rnncheck.formats.codecs import STATE_DTYPES
from rnncheck.formats.modes import EAGER, EXECUTIONS, MODES, float_mode_name, mode_name
from rnncheck.metrics import LIMITS

SIZES = {
    "cuda": {"batch": 64, "steps": 2048, "hidden": 256},
    "cpu": {"batch": 8, "steps": 1024, "hidden": 32},
}
"""By the type of the device."""
DRAWN = {"input_size": 32, "layers": 1, "reset_prob": 0.01, "regime": "long-memory"}
LAYOUTS = ("batch-first", "time-major")
_SHORTHANDS = {"func-grad": ("func-grad-inside", "func-grad-outside")}

SAVED = "saved"
"""The validation context of a report's config, whose names and keys may be those of another release."""


class UnknownKey(InputError):
    """A key that its table does not have. The key is the message."""


def _one_of(kind: str, known: Collection[str]) -> Callable[[str], str]:
    def spell(text: str) -> str:
        name = text.strip().lower()
        if name not in known:
            raise unknown_name(kind, name, known)
        return name

    return spell


def backend_name(text: str) -> str:
    """Built-in names ignore case. Any other name is a user's own, which `build_config` vouches for."""
    name = text.strip()
    return name.lower() if name.lower() in catalog.BACKENDS else name


def name_or_code(text: str) -> str:
    """A cell's or a state dtype's name, which ignores case, or `package.module:name`, which does not."""
    name = text.strip()
    return name if catalog.names_code(name) else name.lower()


def _state_dtype(text: str) -> str:
    name = name_or_code(text)
    if name not in STATE_DTYPES and not catalog.names_code(name):
        raise unknown_name("state dtype", name, (*STATE_DTYPES, "package.module:function"))
    return name


def _concrete_mode(text: str) -> str:
    name = mode_name(text)
    if name not in MODES:
        raise InputError(
            f"{name!r} is a preset, which means other arithmetic on other machines, so no one limit fits it. "
            f"Name the modes that it may resolve to, from: {', '.join(MODES)}."
        )
    return name


_execution = _one_of("execution", (*EXECUTIONS, *_SHORTHANDS))


def _spelled(spell: Callable[[str], str], text: str, info: ValidationInfo) -> str:
    try:
        return spell(text)
    except InputError:
        if info.context == SAVED:
            return text
        raise


def _name(spell: Callable[[str], str]) -> AfterValidator:
    return AfterValidator(lambda text, info: _spelled(spell, text, info))


def _names(spell: Callable[[str], str]) -> BeforeValidator:
    """A list, or one comma-separated string, as distinct names in their one spelling."""

    def read(value: object, info: ValidationInfo) -> list[str] | None:
        if value is None:
            return None
        parts = value.split(",") if isinstance(value, str) else value
        if not isinstance(parts, list | tuple) or not all(isinstance(part, str) for part in parts):
            raise InputError('expected names, as in "a, b" or ["a", "b"].')
        if spell is not str.strip:  # A workload's name may hold a comma, if it is given in a list.
            parts = [piece for part in parts for piece in part.split(",")]
        names = [_spelled(spell, part, info) for part in parts if part.strip()]
        if not names:
            raise InputError("the list is empty. Give at least one name, or leave it out.")
        return list(dict.fromkeys(full for name in names for full in _SHORTHANDS.get(name, (name,))))

    return BeforeValidator(read)


def _row_name(text: str) -> str:
    words = text.split()
    if len(words) not in (2, 3):
        raise InputError('expected a backend, a mode and perhaps an execution, as in "cudnn tf32".')
    execution = [_one_of("execution", EXECUTIONS)(word) for word in words[2:]]
    return " ".join([backend_name(words[0]), _concrete_mode(words[1]), *execution])


def _listed(value: object) -> object:
    """`[table]` where `[[table]]` was meant is a list of one."""
    return [value] if isinstance(value, dict) else value


Backends = Annotated[list[str] | None, _names(backend_name)]
Cells = Annotated[list[str] | None, _names(name_or_code)]
StateDtypes = Annotated[list[str] | None, _names(_state_dtype)]
Executions = Annotated[list[str] | None, _names(_execution)]
Text = Annotated[str, Field(min_length=1)]
Limit = Annotated[float, Field(ge=0)]


class _Settings(BaseModel):
    """A table of the config. Only that of a saved report may have unknown keys."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, settings: Any, info: ValidationInfo) -> Any:
        if isinstance(settings, dict) and info.context != SAVED:
            for key in settings:
                if key not in cls.model_fields:
                    raise UnknownKey(key)
        return settings

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_truth_as_number(cls, value: Any, info: ValidationInfo) -> Any:
        # pydantic reads `max_gain = true` as 1.0, which would switch that gate off.
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation is not bool:
            raise InputError("this setting takes a value, not true or false.")
        return value


class WorkloadConfig(_Settings):
    name: Text | None = None
    batch: int | None = Field(default=None, ge=1, le=limits.BATCH)
    steps: int | None = Field(default=None, ge=1, le=limits.STEPS)
    input_size: int | None = Field(default=None, ge=1, le=limits.INPUT_SIZE)
    hidden: int | None = Field(default=None, ge=1, le=limits.HIDDEN)
    layers: int | None = Field(default=None, ge=1, le=limits.LAYERS)
    bidirectional: bool = False
    heads: int | None = Field(default=None, ge=1, le=limits.HEADS)
    key_size: int | None = Field(default=None, ge=1, le=limits.HIDDEN)
    key_heads: int | None = Field(default=None, ge=1, le=limits.HEADS)
    min_log_decay: float | None = Field(default=None, ge=-1e30, le=-1e-30)
    reset_prob: float | None = Field(default=None, ge=0, le=1)
    regime: Annotated[str, _name(_one_of("regime", catalog.REGIMES))] | None = None
    draws: int | None = Field(default=None, ge=1, le=limits.DRAWS)
    seed: int = Field(default=0, ge=0, lt=1 << 63)
    weights: Text | None = None
    module: str | None = None
    inputs: Text | None = None
    layout: Annotated[str, _name(_one_of("layout", LAYOUTS))] | None = None
    """`batch-first` or `time-major`."""
    head: str | None = None


class Matrix(_Settings):
    modes: Annotated[list[str] | None, _names(mode_name)] = None
    backends: Backends = None
    cells: Cells = None
    executions: Executions = None
    state_dtypes: StateDtypes = None
    state_every: int | None = Field(default=None, ge=1, le=limits.STEPS)
    projection: Annotated[str, _name(float_mode_name)] | None = None

    def settings(
        self, backends: list[str] | None, modes: list[str] | None
    ) -> list[tuple[str, str, str, str | None]]:
        """Each row's backend, mode, execution and state dtype. A workload may have its own first two."""
        prefilling = [name for name, entry in catalog.BACKENDS.items() if entry.prefills]
        state_dtypes: Sequence[str | None] = self.state_dtypes or (None,)
        return [
            (backend, mode, execution, state_dtype)
            for backend in backends or self.backends or ()
            for mode in modes or self.modes or ()
            for execution in self.executions or [EAGER.name]
            for state_dtype in ([None] if backend in prefilling else state_dtypes)
        ]


class Run(_Settings):
    device: Annotated[str, AfterValidator(lambda text: text.strip().lower())] = "auto"
    grad: bool = True
    timing: bool = True
    long_episode: bool = True
    sweep: bool = False
    collect: Annotated[str, _name(_row_name)] | None = None
    """The backend and mode that collect the rollouts which the policy figures are measured against."""


SELECTORS = ("workload", "cell", "backend", "mode", "execution", "state_dtype")

_Limits: Any = create_model(
    "_Limits",
    __base__=_Settings,
    **dict.fromkeys(LIMITS, (Limit | None, None)),  # type: ignore[call-overload]
)


class Threshold(_Limits):
    """Limits for the rows that every given selector matches."""

    workload: Annotated[list[str] | None, _names(str.strip)] = None
    cell: Cells = None
    backend: Backends = None
    mode: Annotated[list[str] | None, _names(_concrete_mode)] = None
    execution: Executions = None
    state_dtype: StateDtypes = None

    min_forward_speedup: float | None = Field(default=None, gt=0)
    min_train_speedup: float | None = Field(default=None, gt=0)
    speedup_over: Annotated[str, _name(_row_name)] | None = None

    @property
    def selectors(self) -> dict[str, list[str]]:
        return {name: names for name in SELECTORS if (names := getattr(self, name)) is not None}

    @property
    def limits(self) -> dict[str, float]:
        return {name: limit for name in LIMIT_NAMES if (limit := getattr(self, name)) is not None}

    @model_validator(mode="after")
    def _demands_something(self) -> Self:
        if self.model_extra:
            return self
        if not self.limits:
            raise InputError("this threshold sets no limit. Add one, such as max_rel_error.")
        if (self.max_changed_actions or 0) > 1:
            raise InputError("max_changed_actions is a share of the steps, from 0 to 1.")
        if any(name.startswith("min_") for name in self.limits) != (self.speedup_over is not None):
            raise InputError(
                'a speed-up limit and speedup_over (such as "cudnn tf32") go together: give both or neither.'
            )
        return self


LIMIT_NAMES = tuple(name for name in Threshold.model_fields if name.startswith(("max_", "min_")))


class Gate(_Settings):
    thresholds: Annotated[list[Threshold], BeforeValidator(_listed)] = []
    baseline: Text | None = None
    # Reordering sums moves an error by up to 1.2 times; truncating in place of rounding, by 1.8 or more.
    baseline_ratio: float = Field(default=1.5, ge=1)
    baseline_floor: Limit = 2e-6
    max_slowdown: float | None = Field(default=None, ge=1)
    max_timing_spread: Limit = 0.25
    require_gpu: bool = False
    error_budget: Limit | None = None

    @property
    def judges_speed(self) -> bool:
        return self.max_slowdown is not None or any(threshold.speedup_over for threshold in self.thresholds)


class Config(_Settings):
    workloads: Annotated[list[WorkloadConfig], BeforeValidator(_listed), Field(min_length=1)] = [
        WorkloadConfig()
    ]
    matrix: Matrix = Matrix()
    run: Run = Run()
    gate: Gate = Gate()

    @property
    def files(self) -> list[str]:
        """The paths that it names."""
        sources = [path for workload in self.workloads for path in (workload.weights, workload.inputs)]
        return [path for path in (self.gate.baseline, *sources) if path]

    @field_validator("workloads")
    @classmethod
    def _named_apart(cls, workloads: list[WorkloadConfig]) -> list[WorkloadConfig]:
        seen = set()
        for name in (workload.name for workload in workloads if workload.name):
            if name in seen:
                raise InputError(f"two workloads are named {name!r}. Give each its own name.")
            seen.add(name)
        return workloads
