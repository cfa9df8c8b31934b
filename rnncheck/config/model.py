"""The settings of an audit. `None` means not set, and the audit picks the value."""

from pydantic import BaseModel, ConfigDict, Field

from rnncheck import limits

CELL_NAMES = ("gru", "lstm")
REGIMES = ("default", "long-memory", "chaotic")
BACKEND_NAMES = ("scan", "loop", "cudnn", "triton", "torchrl-pad", "torchrl-scan", "torchrl-triton")
EXECUTION_NAMES = (
    "eager",
    "autocast",
    "autocast-nocache",
    "compile",
    "compile-casts",
    "func-grad-inside",
    "func-grad-outside",
    "vmap",
)


class _Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)


class WorkloadConfig(_Settings):
    name: str | None = None
    batch: int | None = Field(None, ge=1, le=limits.BATCH)
    steps: int | None = Field(None, ge=1, le=limits.STEPS)
    input_size: int | None = Field(None, ge=1, le=limits.INPUT_SIZE)
    hidden: int | None = Field(None, ge=1, le=limits.HIDDEN)
    layers: int | None = Field(None, ge=1, le=limits.LAYERS)
    reset_prob: float | None = Field(None, ge=0, le=1)
    regime: str | None = None
    draws: int | None = Field(None, ge=1, le=limits.DRAWS)
    seed: int = Field(0, ge=0, lt=1 << 63)
    weights: str | None = None
    module: str | None = None
    inputs: str | None = None
    layout: str | None = None
    """`batch-first` or `time-major`."""
    head: str | None = None


class Matrix(_Settings):
    modes: list[str] | None = None
    backends: list[str] | None = None
    cells: list[str] | None = None
    executions: list[str] | None = None
    projection: str | None = None


class Run(_Settings):
    device: str = "auto"
    grad: bool = True
    timing: bool = True


class Gate(_Settings):
    baseline: str | None = None
    require_gpu: bool = False


class Config(_Settings):
    workloads: list[WorkloadConfig] = [WorkloadConfig()]
    matrix: Matrix = Matrix()
    run: Run = Run()
    gate: Gate = Gate()
