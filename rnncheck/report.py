"""`rnncheck.Report`: the saved data, with the ways to load, save and show it."""

from pathlib import Path
from typing import TYPE_CHECKING, Self

from rnncheck.gate import judge
from rnncheck.schema import json_file, report
from rnncheck.schema.labels import setting
from rnncheck.verdict.rules import conclude

if TYPE_CHECKING:
    import pandas as pd


# The renderers are imported on use: pandas and matplotlib take longer to load than a gate takes to run.
class Report(report.Report):
    """An audit's rows, with the gate's outcome and the verdict."""

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a saved JSON report. Raises `InputError` if it is damaged or from a newer schema."""
        loaded = json_file.load(path, cls)
        return loaded if loaded.verdict else loaded.concluded()

    def judged(self, baseline: report.Report | None = None) -> Self:
        """A copy with the outcome of the gate in its config, and the verdict."""
        return judge.judged(self, baseline).concluded()

    def concluded(self) -> Self:
        """A copy with the verdict on its rows as they are now."""
        return self.model_copy(update={"verdict": conclude(self)})

    def save(self, path: str | Path) -> None:
        """Write atomically: CSV, Markdown, HTML or JUnit for .csv, .md, .html or .xml, and otherwise JSON."""
        from rnncheck.render.formats import format_of, render, write

        write(path, render(self, format_of(path)))

    def to_frame(self) -> "pd.DataFrame":
        """One line per row, and one column per row field or per entry of a map, such as `checks.resets`."""
        from rnncheck.render.csv_file import frame_of

        return frame_of(self)

    def metrics(self) -> dict[str, float]:
        """Every figure under a name such as `lstm/triton-tf32/rel_error`, for TensorBoard or W&B.

        The workload's name comes first if there are several. The setting of an emulated row ends in
        `-emulated`. Figures that are null are left out.
        """
        metrics: dict[str, float] = {}
        for row in self.rows:
            words = [*setting(row).split(), *["emulated"] * row.emulated]
            place = "/".join([*[row.workload] * self.is_sweep, row.cell, "-".join(words)])
            metrics |= {f"{place}/{name}": v for name, v in row.flat().items() if isinstance(v, float)}
        return metrics

    def __str__(self) -> str:
        """The tables and the verdict, as the terminal shows them."""
        from rnncheck.render.terminal import plain

        return plain(self)
