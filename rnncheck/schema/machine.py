"""What `device-info` finds, as it is saved."""

from typing import Literal

from pydantic import BaseModel

from rnncheck.schema.figures import ObservedRounding
from rnncheck.schema.report import Environment


class Availability(BaseModel):
    backend: str
    mode: str
    status: Literal["available", "emulated", "unavailable"]
    ran: str | None = None
    reason: str | None = None


class Probed(BaseModel):
    """The observed arithmetic of an LSTM, as in a report's row; or the `reason` why there is none."""

    backend: str
    mode: str
    execution: str
    batch: int
    hidden: int
    resets: bool
    rounding_ih: ObservedRounding | None = None
    bits_ih: int | None = None
    rounding_hh: ObservedRounding | None = None
    bits_hh: int | None = None
    output_dtype: str | None = None
    mismatch: str | None = None
    reason: str | None = None


class Machine(BaseModel):
    schema_version: int = 1
    environment: Environment
    backends: list[Availability]
    presets: dict[str, str]
    auto_decided_by: str
    warnings: list[str]
    probes: list[Probed]
