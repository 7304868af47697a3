import shlex
from pathlib import Path

import pytest

from monai_geoaug.cli import main


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run a command line in an empty folder, and return what it printed: its error, if it is meant to fail."""
    monkeypatch.chdir(tmp_path)

    def run(line, *, fails=False):
        try:
            status = main([*shlex.split(line), "--quiet"])
        except SystemExit as stop:
            status = stop.code
        out, error = capsys.readouterr()
        assert bool(status) == fails, error
        if fails:
            assert error.startswith("monai-geoaug: error: ")
            assert error.count("\n") == 1
        return error if fails else out

    return run


@pytest.fixture(scope="session")
def scans(files):
    return Path(files[0]["image"]).parents[1]


@pytest.fixture(scope="session")
def saved(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model.safetensors"
    model.save(path)
    return path


@pytest.fixture(scope="session")
def scans_2d(files_2d):
    return Path(files_2d[0]["image"]).parents[1]
