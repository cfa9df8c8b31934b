"""The output formats, and the files that a run writes them to."""

import os
import tempfile
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from importlib import import_module
from importlib.machinery import all_suffixes
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from rnncheck.atomic import replacing
from rnncheck.errors import InputError

if TYPE_CHECKING:
    from rnncheck.schema.report import Report

STDOUT = "-"
_FILE_OPTIONS = ("config", "weights", "inputs", "baseline")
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


def _why_it_is_read(target: str | Path, inputs: Iterable[str | Path | None]) -> str | None:
    path = Path(os.path.realpath(target))
    if str(path) in {os.path.realpath(each) for each in inputs if each}:
        return "this command reads that file. Choose another name"
    is_code = path.name.endswith(tuple(all_suffixes())) and os.path.exists(path)
    return "it is code, which this command may import" if is_code else None


def check_outputs(*targets: str | Path | None, inputs: Collection[str | Path | None] = ()) -> None:
    """Refuse, before any work, a target that cannot be written, is given twice or is among `inputs`."""
    if targets.count(STDOUT) > 1:
        raise InputError("only one output can go to standard output ('-').")
    written = set()
    for target in targets:
        if target is None or target == STDOUT:
            continue
        if not str(target):
            raise InputError("an output's file name is empty.")
        path = Path(os.path.realpath(target))
        if why := _why_it_is_read(target, inputs):
            raise InputError(f"cannot write {target}: {why}.")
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

    Each earlier file becomes `NAME.stale` before the run begins, since a kernel may kill the process. It
    stays so unless a whole report replaces it.
    """

    def __init__(
        self, targets: Mapping[str, str | Path], *reads: str | Path | None, options: Mapping[str, object] = {}
    ) -> None:
        """`options` are the run's others, some of which name files to read, as `reads` do."""
        named = (options.get(name) for name in _FILE_OPTIONS)
        self.targets, self._config = targets, options.get("config")
        self._inputs = [*reads, *(path for path in named if isinstance(path, str | Path))]
        self._files = {name: target for name, target in targets.items() if target != STDOUT}
        self._stale: dict[str, Path] = {}
        self._has_begun = False

    @classmethod
    def taken_from(cls, options: dict[str, Any], *reads: str | Path | None) -> Self:
        """The outputs that `options` name, which are removed from it."""
        targets = {name: target for name in FORMATS if (target := options.pop(name, None)) is not None}
        return cls(targets, *reads, options=options)

    def check(self, *inputs: str | Path | None) -> None:
        """Refuse outputs that cannot be written, or that are among the inputs known so far."""
        self._inputs += inputs
        check_outputs(*self.targets.values(), inputs=self._inputs)

    def save(self, report: "Report") -> None:
        """Write all but the output that goes to stdout."""
        for name, target in self._files.items():
            text = render(report, name)
            if report.complete and name in self._stale:  # The new file then gets its permissions.
                earlier = self._stale.pop(name)
                write(earlier, text)
                earlier.replace(os.path.realpath(target))
            else:
                write(target, text)

    def set_aside(self) -> list[str]:
        """Rename the earlier files, unless that was done before. Returns a sentence on each."""
        for name, target in self._files.items() if not self._has_begun else ():
            if os.path.isfile(target) and not _why_it_is_read(target, self._inputs):
                path = Path(target).resolve()
                names = (path.with_name(f"{path.name}.stale{n if n > 1 else ''}") for n in count(1))
                with suppress(OSError):  # Its folder is read-only, and so nothing will be written.
                    self._stale[name] = path.replace(next(each for each in names if not each.exists()))
        self._has_begun = True
        return [
            f"{self._files[n]} was an earlier run's, and is now {p.name}." for n, p in self._stale.items()
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            for remark in self.abandon():
                error.add_note(remark)

    def abandon(self) -> list[str]:
        """`set_aside` for a run that has failed, perhaps before it knew which files its config reads."""
        from rnncheck.config.load import read_config

        if isinstance(self._config, str | Path):
            with suppress(InputError):
                self._inputs += read_config(self._config).files
        return self.set_aside()
