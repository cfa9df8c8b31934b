import pytest
from typer.testing import CliRunner

from rnncheck.cli import app


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs a command line in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COLUMNS", raising=False)
    return lambda line, *more: CliRunner().invoke(app, [*line.split(), *map(str, more)])
