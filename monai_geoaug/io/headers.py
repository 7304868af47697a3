"""Refuse a file by its header, before any voxel is allocated."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from monai.data import PILReader

from monai_geoaug.io import dicom, files

MAX_VOXELS = 2**33
_DEFLATE_RATIO = 1032  # No gzip stream expands by more.


def check_exists(path: str) -> None:
    if not os.path.exists(os.path.expanduser(path)):
        raise FileNotFoundError(f"{path} does not exist. Relative paths start from {os.getcwd()}.")


def check_file(path: str) -> None:
    """Raise if a file is missing, too large or visibly incomplete. A format that we do not read only has to exist."""
    check_exists(path)
    location = os.path.expanduser(path)
    suffix = files.suffix(location)
    with files.reading(path):
        if os.path.isdir(location):
            _check_series(location)
        elif os.path.getsize(location) == 0:
            raise ValueError("it is empty")
        elif suffix in (*files.NIFTI, ".hdr"):
            _check_nifti(nibabel.load(location))
        elif suffix == ".npy":
            _check_npy(location)
        elif suffix in files.PICTURES:
            with PILReader().read(location) as picture:  # type: ignore[union-attr]
                _check_shape(picture.size)
        elif suffix or files.is_dicom(Path(location)):
            _check_itk(location)


def _check_shape(shape: Sequence[int]) -> None:
    if math.prod(map(int, shape)) > MAX_VOXELS:
        raise ValueError(f"its header claims a shape of {tuple(shape)}, above the limit of {MAX_VOXELS:,} voxels")


def _check_length(path: str, offset: int, shape: Sequence[int], dtype: np.dtype) -> None:
    _check_shape(shape)
    needed, size = offset + math.prod(map(int, shape)) * dtype.itemsize, os.path.getsize(path)
    if needed > size * (_DEFLATE_RATIO if path.lower().endswith(".gz") else 1):
        raise ValueError(f"it is truncated, with {size:,} bytes on disk for the {needed:,} that its header describes")


def _check_nifti(image: Any) -> None:
    _check_length(image.file_map["image"].filename, image.dataobj.offset, image.shape, image.get_data_dtype())


def _check_npy(path: str) -> None:
    with open(path, "rb") as file:
        first = np.lib.format.read_magic(file) == (1, 0)
        shape, _, dtype = (np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0)(file)
        _check_length(path, file.tell(), shape, dtype)


def _check_itk(path: str) -> None:
    header = dicom.itk_header(path)
    _check_shape((*header.GetSize(), header.GetNumberOfComponents()))


def _check_series(folder: str) -> None:
    slices = dicom.checked_slices(folder)
    _check_shape((*slices[0].GetSize(), len(slices)))
