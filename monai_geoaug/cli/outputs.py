"""Find out that a result cannot be written before the work, not after it."""

import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from monai_geoaug.io.files import is_dicom, parts, paths_in


def files_in(entries: Iterable[Mapping[str, Any]]) -> list[str]:
    """Whatever in a data list may be a path."""
    return [path for entry in entries for value in entry.values() for path in paths_in(value)]


def check_outputs(paths: Iterable[Path], inputs: Iterable[str], *, overwrite: bool) -> None:
    """Raise unless all these files can be written without harm. Nothing is created."""
    paths = list(paths)
    if taken := [path for path in paths if os.path.lexists(path)]:
        given = {_identity(part) for source in inputs for part in _parts(Path(source).expanduser())}
        for path in taken:
            if path.is_dir():
                raise IsADirectoryError(f"{path} is a folder. Name a file to write.")
            if path.exists() and _identity(path) in given:
                raise FileExistsError(f"{path} is one of the inputs, which are never replaced. Choose another output.")
        if not overwrite:
            more = f", as do {len(taken) - 1} more of the files to write" if len(taken) > 1 else ""
            raise FileExistsError(f"{taken[0]} exists{more}. Pass --overwrite, or choose another output.")
    for folder in {path.parent for path in paths}:
        existing = next(parent for parent in (folder, *folder.absolute().parents) if os.path.lexists(parent))
        try:
            tempfile.TemporaryFile(dir=existing).close()
        except OSError as error:
            raise OSError(f"Cannot write in {existing}: {error.strerror}. Choose another output.") from error


def _parts(source: Path) -> list[Path]:
    """A folder is an input for its slices, and not for a model or a picture that lies among them."""
    if not os.path.exists(source):
        return []
    return list(filter(is_dicom, parts(source))) if source.is_dir() else parts(source)


def _identity(path: Path) -> tuple[int, int]:
    """What is the same for a file under any spelling of its path, and through links."""
    status = path.stat()
    return status.st_dev, status.st_ino
