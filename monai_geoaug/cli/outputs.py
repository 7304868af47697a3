"""Find out that a result cannot be written before the work, not after it."""

import os
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from monai_geoaug.io.files import check_not_inputs


def check_outputs(paths: Sequence[Path], inputs: Iterable[str], *, overwrite: bool) -> None:
    """Raise unless all these files can be written without harm. Nothing is created."""
    taken = list(filter(os.path.lexists, paths))
    if folder := next(filter(Path.is_dir, taken), None):
        raise IsADirectoryError(f"{folder} is a folder. Name a file to write.")
    check_not_inputs(taken, inputs)
    if taken and not overwrite:
        more = f", as do {len(taken) - 1} more of the files to write" if len(taken) > 1 else ""
        raise FileExistsError(f"{taken[0]} exists{more}. Pass --overwrite, or choose another output.")
    for folder in {path.parent for path in paths}:
        existing = next(parent for parent in (folder, *folder.absolute().parents) if os.path.lexists(parent))
        try:
            tempfile.TemporaryFile(dir=existing).close()
        except OSError as error:
            raise OSError(f"Cannot write in {existing}: {error.strerror}. Choose another output.") from error
