"""What a path says about a scan: its format, its name, and the files that hold it."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

PathLike = str | os.PathLike
# What a file is wanted as. None is as LoadImaged gives it.
type Kind = Literal["image", "label"] | None

NIFTI = (".nii", ".nii.gz")
PICTURES = (".png", ".jpg", ".jpeg", ".bmp")
MGH = (".mgz", ".mgh")
TIFF = (".tif", ".tiff")
DETACHED = (".mhd", ".nhdr", ".hdr")
SCAN_SUFFIXES = (*NIFTI, *MGH, ".nrrd", ".mha", *PICTURES, *TIFF, *DETACHED, ".npy")

_DATA_FILE = re.compile(rb"^(?:ElementDataFile *=|data ?file:) *(.+?)\s*$", re.MULTILINE)


def suffix(path: PathLike) -> str:
    """The format's suffix in lower case, or "" if it is none of ours. DICOM is told by content instead."""
    name = os.fspath(path).lower()
    return next((known for known in SCAN_SUFFIXES if name.endswith(known)), "")


def stem(path: PathLike) -> str:
    """The name of a scan's file or folder, without the format's suffix."""
    name = Path(path).name
    return name[: len(name) - len(suffix(name))]


def paths_in(value: Any) -> list[str]:
    """The paths in a value that is a path or a list of paths, as typed; none for any other value."""
    values = value if isinstance(value, list | tuple) else [value]
    return [os.fspath(path) for path in values] if all(isinstance(path, PathLike) for path in values) else []


def first_path(value: Any, otherwise: str = "") -> str:
    """The path by which a scan is named: that of its first channel."""
    return next(iter(paths_in(value)), otherwise)


def names_file(text: str) -> bool:
    """Whether a label given as text is a path, rather than a class such as "benign"."""
    return bool(re.search(r"[/\\]|\.[A-Za-z]\w*$", text)) or os.path.exists(text)


def visible(folder: PathLike) -> list[Path]:
    """A folder's entries in order of name, without the hidden ones that archives carry."""
    return [Path(folder, name) for name in sorted(os.listdir(folder)) if not name.startswith((".", "__MACOSX"))]


def head(path: PathLike, size: int) -> bytes:
    with open(path, "rb") as file:
        return file.read(size)


def is_dicom(path: Path) -> bool:
    if suffix(path) or path.name == "DICOMDIR" or not path.is_file():
        return False
    return path.suffix.lower() == ".dcm" or head(path, 132)[128:] == b"DICM"


def is_scan(path: Path) -> bool:
    return bool(suffix(path)) or is_dicom(path)


def parts(path: PathLike) -> list[Path]:
    """Every file that holds the scan: a folder's slices, a detached header and its data, or just the file."""
    path = Path(path).expanduser()
    if path.is_dir():
        # The fingerprints in released models count a folder's MGH files among its parts.
        return [entry for entry in visible(path) if suffix(entry) in ("", *MGH) and entry.is_file()]
    if path.suffix == ".img":
        return parts(path.with_suffix(".hdr"))
    if suffix(path) == ".hdr":
        names = [f"{stem(path)}.img", f"{stem(path)}.img.gz"]
    elif suffix(path) in DETACHED:
        names = [os.fsdecode(name) for name in _DATA_FILE.findall(path.read_bytes())]
    else:
        names = []
    return [path, *(path.parent / name for name in names if (path.parent / name).is_file())]


def check_exists(path: str) -> None:
    if not os.path.exists(os.path.expanduser(path)):
        raise FileNotFoundError(f"{path} does not exist. Relative paths start from {os.getcwd()}.")


def check_not_inputs(outputs: Iterable[PathLike], inputs: Iterable[str]) -> None:
    """Raise if an output is a file of one of the inputs, under any spelling of its path or through a link."""
    if not (taken := {_inode(path): path for path in map(os.path.expanduser, outputs) if os.path.exists(path)}):
        return
    for source in filter(os.path.exists, map(os.path.expanduser, inputs)):
        # A folder is an input for its slices, and not for a model or a picture that lies among them.
        for part in filter(is_dicom, parts(source)) if os.path.isdir(source) else parts(source):
            if path := taken.get(_inode(part)):
                raise FileExistsError(f"{path} is one of the inputs, which are never replaced. Choose another output.")


def _inode(path: PathLike) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino


def unwrapped(error: BaseException) -> BaseException:
    """The error beneath the wrappers that MONAI's ``Compose`` adds."""
    while isinstance(error, RuntimeError) and error.__cause__ is not None:
        error = error.__cause__
    return error


def root_cause(error: BaseException) -> str:
    """The message beneath MONAI's wrappers, without the source location that ITK puts first."""
    error = unwrapped(error)
    return " ".join(str(error).rpartition("ERROR:")[2].split()).rstrip(".") or type(error).__name__


@contextmanager
def reading(path: PathLike) -> Iterator[None]:
    """Name the file in whatever goes wrong: each library has exceptions of its own for a damaged one."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(
            f"Cannot read {path}: {root_cause(error)}. Replace the file, or leave this scan out."
        ) from error
