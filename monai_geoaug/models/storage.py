"""Model files: one safetensors file, with a JSON header, a format version and a checksum."""

import hashlib
import json
import os
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy
from torch import Tensor

from monai_geoaug.io import atomic_path

FORMAT_VERSION = 1
_KEY = "monai_geoaug"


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


def read(path: str | os.PathLike[str]) -> tuple[str, State, str]:
    """A file's kind, state and checksum. The tensors are copies, so the file may be replaced afterwards."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get(_KEY)
            if text is None:
                raise ValueError(f"{path} is a safetensors file, but not a monai_geoaug model.")
            header = json.loads(text)
            if header["format_version"] > FORMAT_VERSION:
                raise ValueError(
                    f"{path} has format version {header['format_version']}, and this release reads up to "
                    f"{FORMAT_VERSION}. Upgrade monai-geoaug."
                )
            names = file.keys()
            state = State(header["config"], {name: file.get_tensor(name).clone() for name in names})
        intact = checksum(header["kind"], state) == header["checksum"]
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(
            f"{path} is truncated, damaged or not a model file ({error}). Restore it or fit again."
        ) from error
    if not intact:
        raise ValueError(f"{path} is damaged: its content does not match its checksum. Restore it or fit again.")
    return header["kind"], state, header["checksum"]
