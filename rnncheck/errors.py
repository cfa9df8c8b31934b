"""The error that users are meant to read."""

import dis
from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Bad usage or input. The message names the cause and, where there is one, the fix."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is not among `known`, with the nearest match."""
    choices = list(known)
    close = get_close_matches(name, choices, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return InputError(f"unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices)}.")


def summary(error: BaseException) -> str:
    """Someone else's exception in one line."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    # A line that ends in a colon announces the cause, which is on the next.
    first = next((n for n, line in enumerate(lines) if not line.endswith(":")), len(lines))
    return ": ".join(filter(None, [type(error).__name__, " ".join(lines[: first + 1])[:300]]))


def is_raised_on_purpose(error: BaseException) -> bool:
    """Whether an `assert` or a `raise` statement outside torch and Triton made this error."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    assert last is not None
    is_raise = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    package = last.tb_frame.f_globals.get("__name__", "").partition(".")[0]
    return is_raise and package not in ("torch", "triton")
