"""Numbers and names as people read them."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

MISSING = "-"

Item = TypeVar("Item")
Shared = TypeVar("Shared", bound=Hashable)
Columns = Mapping[str, Sequence[str]]
"""Cells by their column's name. A line break in a name is where it may wrap."""


class Table(NamedTuple):
    """A table of plain text, which each format escapes and draws."""

    title: str
    keys: Columns
    """The columns that name the rows."""
    values: Columns
    notes: Sequence[str] = ()

    @property
    def headers(self) -> list[str]:
        return [name.replace("\n", " ").strip() for name in (*self.keys, *self.values)]

    @property
    def cells(self) -> list[list[str]]:
        columns = [part[name] for part in (self.keys, self.values) for name in part]
        return [list(line) for line in zip(*columns, strict=True)]


def filled(columns: Columns) -> Columns:
    """The columns that have something to show."""
    return {name: cells for name, cells in columns.items() if any(cell != MISSING for cell in cells)}


def grouped(items: Iterable[Item], by: Callable[[Item], Shared | None]) -> dict[Shared, list[Item]]:
    """Items by what they share, so that it is said once. Those for which `by` gives nothing are left out."""
    groups: dict[Shared, list[Item]] = {}
    for item in items:
        if shared := by(item):
            groups.setdefault(shared, []).append(item)
    return groups


def printable(text: object) -> str:
    """The text on one line, with control characters, which a terminal would obey, shown as escapes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def number(value: float | None, digits: int = 2) -> str:
    """A number such as `7.4e-4`, to `digits` significant digits. None and NaN are `-`."""
    if value is None or math.isnan(value):
        return MISSING
    if value == 0 or math.isinf(value):
        return f"{value + 0.0:g}"
    mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
    return mantissa if int(exponent) == 0 else f"{mantissa}e{int(exponent)}"


def decimal(value: float | None) -> str:
    """A time or a ratio: three significant digits, or all that are before the point."""
    if value is None or math.isnan(value):
        return MISSING
    if not 1e-3 <= abs(value) < 1e7:
        return number(value)
    return f"{value:.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


def factor(ratio: float | None) -> str:
    """A rough ratio: two significant digits, or all that are before the point."""
    if ratio is None or not 1e-3 <= ratio < 1e7:
        return number(ratio)
    return f"{ratio:,.0f}" if ratio >= 9.95 else f"{ratio:.1f}" if ratio >= 0.995 else f"{ratio:.2g}"


def percent(share: float | None) -> str:
    if share is None or math.isnan(share):
        return MISSING
    return f"{share:.0%}" if share >= 0.1 else f"{share * 100:.2g}%"


def size(n: int | None) -> str:
    """A number of bytes, as `13.5 KiB`."""
    if n is None:
        return MISSING
    power = min(max(n.bit_length() - 1, 0) // 10, 3)
    return f"{decimal(n / 1024**power)} {'KMG'[power - 1]}iB" if power else f"{n} B"


def apart(value: float, limit: float) -> tuple[str, str]:
    """Both numbers, with as many digits as it takes to tell them apart."""
    digits = next((n for n in range(3, 17) if number(abs(value), n) != number(limit, n)), 17)
    return number(value, digits), number(limit, digits)


def span(values: Iterable[float | None], show: Callable[[float], str] = number) -> str:
    """A range such as `1.0e-3 to 1.4e-3`, or one number if the ends read alike."""
    known = sorted((value for value in values if value is not None), key=abs)
    if not known:
        return MISSING
    if min(known) < 0 < max(known):
        known.sort()
    return " to ".join(dict.fromkeys([show(known[0]), show(known[-1])]))


def flag(option: str) -> str:
    """An option's name on the command line, such as `--max-gain`."""
    return "--" + option.replace("_", "-")


def count(n: int, noun: str) -> str:
    return f"{n} {noun}{'' if n == 1 else 's'}"


def listing(words: Iterable[str], most: int | None = None) -> str:
    """A list such as `a, b and c`, without repeats. Past `most` of them, it ends in `and 5 more`."""
    items = list(dict.fromkeys(words))
    if most is not None and len(items) > most + 1:
        items = [*items[:most], f"{len(items) - most} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def sentence(text: str) -> str:
    """A note or a reason with one full stop. It may begin with a name, so its case is kept."""
    return text.rstrip(". ") + "."
