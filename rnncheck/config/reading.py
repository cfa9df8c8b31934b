"""What configs and reports share on their way in: a size limit, and one message for what is amiss."""

import reprlib
from pathlib import Path

from pydantic import ValidationError

from rnncheck import limits
from rnncheck.errors import InputError


def read_limited(path: str | Path, kind: str) -> bytes:
    try:
        with Path(path).open("rb") as file:
            data = file.read(limits.TEXT_BYTES + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the {kind} {path}: {getattr(error, 'strerror', error)}.") from error
    if len(data) > limits.TEXT_BYTES:
        raise InputError(f"the {kind} {path} is larger than the limit of {limits.TEXT_BYTES >> 20} MiB.")
    return data


def place(location: tuple[int | str, ...]) -> str:
    """`workloads[2].batch`, counting from 1."""
    return "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")


def complaint(error: ValidationError) -> tuple[tuple[int | str, ...], str]:
    """Where the first problem is, and what it is."""
    first = error.errors()[0]
    if first["type"] == "value_error":
        return first["loc"], str(first["ctx"]["error"])
    if first["type"] == "missing":
        return first["loc"], "this field is missing."
    wanted = "should be a table of settings" if first["type"] == "model_type" else first["msg"]
    return first["loc"], f"{wanted.removeprefix('Input ')} (got {reprlib.repr(first['input'])})."
