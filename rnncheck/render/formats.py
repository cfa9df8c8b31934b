"""The output formats, and the files that a run writes them to."""

import os
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib import import_module
from importlib.machinery import all_suffixes
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Self

from rnncheck.atomic import replacing
from rnncheck.errors import InputError

if TYPE_CHECKING:
    from rnncheck.schema.report import Report

STDOUT = "-"
FILE_OPTIONS = ("config", "weights", "inputs", "baseline")
"""The options that name a file to read."""

# Option name: (file suffix, module with a `render(report) -> str`). Imported on use: some are slow to load.
FORMATS = {
    "json": (".json", "schema.json_file"),
    "csv": (".csv", "render.csv_file"),
    "markdown": (".md", "render.markdown"),
    "junit": (".xml", "render.junit"),
    "html": (".html", "render.html"),
}


def format_of(path: str | Path) -> str:
    return next((name for name, (end, _) in FORMATS.items() if Path(path).suffix.lower() == end), "json")


def render(report: "Report", name: str) -> str:
    return import_module(f"rnncheck.{FORMATS[name][1]}").render(report)


def write(path: str | Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def save(report: "Report", name: str, path: str | Path) -> None:
    write(path, render(report, name))


def check_outputs(*targets: str | Path | None, inputs: Iterable[str | Path | None] = ()) -> None:
    """Refuse, before any work, a target that cannot be written, is given twice or is among `inputs`."""
    if targets.count(STDOUT) > 1:
        raise InputError("only one output can go to standard output ('-').")
    read = {os.path.realpath(path) for path in inputs if path}
    written = set()
    for target in targets:
        if target is None or target == STDOUT:
            continue
        if not str(target):
            raise InputError("an output's file name is empty.")
        path = Path(os.path.realpath(target))
        if str(path) in read:
            raise InputError(f"cannot write {target}: this command reads that file. Choose another name.")
        if path.name.endswith(tuple(all_suffixes())) and path.exists():
            raise InputError(f"cannot write {target}: it is code, which this command may import.")
        if path in written:
            raise InputError(f"two outputs would go to {target}. Give each its own file.")
        written.add(path)
        try:
            if str(target).endswith(("/", os.sep)) or (path.exists() and not path.is_file()):
                raise InputError(f"cannot write {target}: it is not a regular file.")
            if not path.parent.is_dir():
                raise InputError(f"cannot write {target}: there is no folder {Path(target).parent}.")
            tempfile.TemporaryFile(dir=path.parent).close()
        except OSError as error:
            raise InputError(f"cannot write {target}: {error.strerror}.") from error


class OutputFiles:
    """The outputs of a run, by format. As a context, it lets no earlier run's file pass for this run's.

    If the run ends with no whole report, each earlier file is kept as `NAME.stale`.
    """

    def __init__(self, targets: Mapping[str, str | Path]) -> None:
        self.targets = targets
        self.remarks: list[str] = []
        """Which files were renamed."""
        self._earlier = [Path(target) for target in targets.values() if target != STDOUT]

    def check(self, *inputs: str | Path | None) -> None:
        """Refuse outputs that cannot be written, or are among `inputs`. A refusal moves no file."""
        earlier, self._earlier = self._earlier, []
        check_outputs(*self.targets.values(), inputs=inputs)
        self._earlier = earlier

    def save(self, report: "Report") -> None:
        """Write all but the output that goes to stdout."""
        if not report.complete:
            self._set_aside()
        for name, target in self.targets.items():
            if target != STDOUT:
                save(report, name, target)
                self._earlier = [path for path in self._earlier if path != Path(target)]

    def _set_aside(self) -> None:
        while self._earlier:
            path = self._earlier.pop(0).resolve()
            names = (path.with_name(f"{path.name}.stale{n if n > 1 else ''}") for n in count(1))
            with suppress(OSError):  # There is no earlier file, or its folder is read-only.
                stale = path.replace(next(name for name in names if not name.exists()))
                self.remarks.append(f"{path.name} is an earlier run's, and is now {stale.name}.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self._set_aside()
            for remark in self.remarks:
                error.add_note(remark)
