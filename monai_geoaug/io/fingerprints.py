"""Digests by which an image in a pipeline is recognised as a scan that was in a fit.

Model files store these digests, so a change in how they are computed is a change of the model format.
"""

import functools
import hashlib
import os
import stat
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from torch import Tensor

from monai_geoaug.geometry.images import Image, voxels
from monai_geoaug.io import files

_BLOCK, _BLOCKS, _SMALL_FILE = 4096, 16, 2**18
_SAMPLES, _SMALL_IMAGE = 4096, 2**14
_FILES_SAMPLED = 3
_REMEMBERED = 2**16
# Samples with fewer distinct values than this may be mere background, which different scans share.
_VARIED = 32

_Version = tuple[int, int, int, int]


def group_name(value: Any) -> str:
    """A class or an id as text, so that 3, 3.0, ``np.int64(3)``, ``tensor([3])`` and "3" agree."""
    if isinstance(value, Tensor | np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return ",".join(map(group_name, value))
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return str(int(value))
    if isinstance(value, float):
        return f"{value:.7g}"  # A pipeline may have turned it into float32.
    return os.fsdecode(value) if isinstance(value, bytes) else str(value)


def of_id(scan_id: Any) -> str:
    return digest([b"id", os.fsencode(group_name(scan_id))])


def of_path(path: str) -> str | None:
    """The fingerprint of a file's or a DICOM folder's bytes; None if there is none."""
    try:
        return _of_path(os.path.expanduser(path)) if path else None
    except OSError:
        return None


def salted(fingerprint: str, purpose: str) -> str:
    return digest([f"{purpose}:{fingerprint}".encode()])


def digest(chunks: Iterable[Any]) -> str:
    """128 bits of the SHA-256 of some buffers, in hex."""
    state = hashlib.sha256()
    for chunk in chunks:
        state.update(chunk)
    return state.hexdigest()[:32]


@functools.lru_cache(64)
def _spread(length: int, count: int) -> np.ndarray:
    """Positions in golden-ratio steps. An even stride can fall in step with the rows and see only their margins."""
    step = int(length * 0.6180339887498949) | 1
    return np.sort((length // 2 + np.arange(count, dtype=np.int64) * step) % length)


def of_voxels(image: Image) -> str:
    """The fingerprint of an image on the host: of its shape, its values and its affine."""
    if isinstance(image, Tensor):
        values = voxels(image).detach()
        array = (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    else:
        array = image
    sampled = array.flat[_spread(array.size, _SAMPLES)] if array.size > _SMALL_IMAGE else None
    if sampled is None or len(np.unique(sampled.astype("<f4"))) < _VARIED:
        sampled = array
    return digest([b"voxels%a" % (array.shape,), _placement(image), np.ascontiguousarray(sampled, "<f4")])


def _placement(image: Image) -> bytes:
    """The same voxels elsewhere in the world are another scan: where a scan lies in a model is stored in mm."""
    if not isinstance(image, MetaTensor):
        return b""
    affine = image.affine.numpy(force=True).astype("<f4") + 0.0  # Adding zero turns -0.0 into 0.0.
    return b"" if np.array_equal(affine, np.eye(len(affine))) else affine.tobytes()


def _version(status: os.stat_result) -> _Version:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def _of_path(path: str) -> str:
    status = os.stat(path)
    if stat.S_ISREG(status.st_mode):
        version = _version(status)
        if _sampled_parts(path, version) == (1, (path,)):
            return _of_lone_file(path, version)
    elif not stat.S_ISDIR(status.st_mode):
        raise OSError(f"{path} is neither a file nor a folder.")
    count, sampled = _sampled_parts(path, _version(status))
    return digest([b"files%d:" % count, *(_of_file(part, _version(os.stat(part))) for part in sampled)])


@functools.lru_cache(_REMEMBERED)
def _of_lone_file(path: str, version: _Version) -> str:
    """The usual case, which every call of a transform asks for."""
    return digest([b"files1:", _of_file(path, version)])


@functools.lru_cache(_REMEMBERED)
def _sampled_parts(path: str, version: _Version) -> tuple[int, tuple[str, ...]]:
    parts = files.parts(path)
    if not parts:
        raise FileNotFoundError(f"{path} holds no files.")
    chosen = {(len(parts) - 1) * n // (_FILES_SAMPLED - 1) for n in range(_FILES_SAMPLED)}
    return len(parts), tuple(str(parts[n]) for n in sorted(chosen))


@functools.lru_cache(_REMEMBERED)
def _of_file(path: str, version: _Version) -> bytes:
    size = version[0]
    if size > _SMALL_FILE:
        blocks = []
        with open(path, "rb", buffering=0) as file:
            # The first block holds the geometry, and the last a compressed file's checksum of everything.
            for start in (0, *_spread(size - _BLOCK, _BLOCKS - 2), size - _BLOCK):
                file.seek(start)
                blocks.append(file.read(_BLOCK))
        if sum(len(set(block)) >= _VARIED for block in blocks[1:]) >= 3:
            return digest([b"%d:" % size, *blocks]).encode()
    with open(path, "rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.sha256(b"%d:" % size)).hexdigest()[:32].encode()
