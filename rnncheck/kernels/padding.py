"""More hidden units than a layer has, so that wide tiles and cuBLAS find their rows aligned.

Nothing reads the added units, since their columns of every weight are zero. Their rows repeat those of real
units: zeros times an infinite input would be NaN. One launch copies several tensors, either way.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

AT_ONCE = 7  # All that a lone LSTM takes. Each further tensor makes the kernel slower to compile.
LINES, _COLUMNS = tl.constexpr(8), tl.constexpr(256)


class Copy(NamedTuple):
    """A tensor and its new shape. Each of its lines, and each block of lines, gets a new length."""

    source: Tensor
    shape: tuple[int, ...]
    old_columns: int
    new_columns: int
    old_lines: int = 1
    new_lines: int = 1


def of_vectors(tensor: Tensor | None, old: int, new: int) -> Copy | None:
    """For a last axis of one or more runs of `old` values."""
    return (
        None
        if tensor is None
        else Copy(tensor, (*tensor.shape[:-1], tensor.shape[-1] // old * new), old, new)
    )


def of_weight(weight: Tensor | None, old: int, new: int, old_columns: int, new_columns: int) -> Copy | None:
    """For gates of `old` rows each, and rows of one or more runs of `old_columns` values."""
    if weight is None:
        return None
    rows = weight.shape[0] // old * new
    if weight.dim() == 1:
        return Copy(weight, (rows,), 1, 1, old, new)
    runs = weight.shape[1] // old_columns
    return Copy(weight, (rows, runs * new_columns), old_columns, new_columns, runs * old, runs * new)


@triton.jit
def resize(targets: tl.tuple, sources: tl.tuple, sizes: tl.tuple) -> None:
    """Copy one tensor for each index along the grid's second axis.

    `sizes` has its number of lines and the four lengths of its `Copy`. Each n comes as 2n + 1, since Triton
    would compile again for a 1 or a multiple of 16 inside a tuple.
    """
    target, source, size = targets[0], sources[0], sizes[0]
    for index in tl.static_range(1, len(targets)):
        if tl.program_id(1) == index:
            target, source, size = targets[index], sources[index], sizes[index]
    lines, old_columns, new_columns = size[0] // 2, size[1] // 2, size[2] // 2
    old_lines, new_lines = size[3] // 2, size[4] // 2
    if tl.program_id(0) * LINES < lines:
        line = tl.program_id(0) * LINES + tl.arange(0, LINES)[:, None]
        old_line = line // new_lines * old_lines + line % new_lines % old_lines
        for first in range(0, new_columns, _COLUMNS):
            column = first + tl.arange(0, _COLUMNS)[None, :]
            live = (line < lines) & (column < new_columns)
            values = tl.load(
                source + old_line.to(tl.int64) * old_columns + column, live & (column < old_columns), 0.0
            )
            tl.store(target + line.to(tl.int64) * new_columns + column, values, live)
