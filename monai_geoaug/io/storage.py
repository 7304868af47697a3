"""Model files: one safetensors file, with a JSON header, a format version and a checksum."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
from torch import Tensor

from monai_geoaug.io import atomic_path

FORMAT_VERSION = 2
"""Version 2 adds fingerprints of the voxels and ``given_template``. A file of version 1 is read as it is."""
_KEY = "monai_geoaug"
_HEADER_ALLOWANCE = 2**22


class State(NamedTuple):
    config: dict[str, Any]
    tensors: dict[str, Tensor]


def _json(content: Any) -> str:
    # Settings from a parameter sweep are often numpy's numbers.
    return json.dumps(content, sort_keys=True, default=np.generic.item)


def checksum(kind: str, state: State) -> str:
    """SHA-256 of the kind, the configuration and each tensor. It is part of the format: never change it."""
    hashed = hashlib.sha256(_json([kind, state.config]).encode())
    for name, tensor in sorted(state.tensors.items()):
        array = tensor.contiguous().numpy()
        hashed.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        hashed.update(array.reshape(-1).view("u1").data)
    return hashed.hexdigest()


def write(path: str | os.PathLike[str], kind: str, state: State) -> None:
    header = {"format_version": FORMAT_VERSION, "kind": kind, "config": state.config, "checksum": checksum(kind, state)}
    # Straight from the model's own memory to the file, so that saving holds no copy of it.
    arrays = {name: tensor.contiguous().numpy() for name, tensor in state.tensors.items()}
    with atomic_path(path) as temporary:
        try:
            safetensors.numpy.save_file(arrays, temporary, {_KEY: _json(header)})
        except safetensors.SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}.") from error


@contextlib.contextmanager
def _parsing(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"{path} is truncated, damaged or not a model file ({error}). Restore it or fit again."
        ) from error


def _check_header_length(path: str | os.PathLike[str]) -> None:
    """Parsed JSON can take many times its length. A true header grows with the scans, but less than the tensors do."""
    with open(path, "rb") as file:
        length, size = int.from_bytes(file.read(8), "little"), os.fstat(file.fileno()).st_size
    if length > size - length + _HEADER_ALLOWANCE:
        raise ValueError(f"it claims a header of {length:,} bytes, and has {size:,} in all")


def read(path: str | os.PathLike[str]) -> tuple[str, State, str]:
    """A file's kind, state and checksum. The tensors are copies, so the file may be replaced afterwards."""
    with _parsing(path):
        _check_header_length(path)
        opened = safetensors.safe_open(path, "pt")
    with opened as file:
        if (text := (file.metadata() or {}).get(_KEY)) is None:
            raise ValueError(f"{path} is a safetensors file, but not a monai_geoaug model.")
        with _parsing(path):
            header = json.loads(text)
            newer = header["format_version"] > FORMAT_VERSION
        if newer:
            raise ValueError(
                f"{path} has format version {header['format_version']}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade monai-geoaug."
            )
        with _parsing(path):
            names = file.keys()
            state = State(header["config"], {name: file.get_tensor(name).clone() for name in names})
            intact = checksum(header["kind"], state) == header["checksum"]
    if not intact:
        raise ValueError(f"{path} is damaged: its content does not match its checksum. Restore it or fit again.")
    return str(header["kind"]), state, header["checksum"]
