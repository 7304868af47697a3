"""Read image files into the layout and the world frame that ``LoadImaged`` gives."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor, NibabelReader, NumpyReader, PILReader
from monai.data.utils import is_no_channel, orientation_ras_lps
from monai.utils import MetaKeys, SpaceKeys
lazy import SimpleITK

from monai_geoaug.geometry.grid import homogeneous
from monai_geoaug.geometry.images import voxels
from monai_geoaug.io import dicom, files
from monai_geoaug.io.headers import check_file


def read_image(path: files.PathLike | Sequence[files.PathLike]) -> MetaTensor:
    """Read a file, a DICOM folder, or a list of files that are the channels of one scan.

    Returns:
        (channels, *spatial), in the file's dtype unless the file scales its intensities, with the metadata that
        ``LoadImaged`` and ``EnsureChannelFirstd`` give.
    """
    paths = files.paths_in(path)
    if not paths:
        raise TypeError(f"Expected a path or a list of paths, not {path!r}.")
    arrays, metas = zip(*map(_read_file, paths), strict=True)
    meta = metas[0]
    for other, array, its in zip(paths[1:], arrays[1:], metas[1:], strict=True):
        if array.shape[1:] != arrays[0].shape[1:] or not np.allclose(its["affine"], meta["affine"], atol=1e-3):
            raise ValueError(
                f"{paths[0]} and {other} are channels of one scan, but their shapes or affines differ. "
                "Resample them onto one grid."
            )
    if len(paths) > 1 and is_no_channel(meta[MetaKeys.ORIGINAL_CHANNEL_DIM]):
        meta[MetaKeys.ORIGINAL_CHANNEL_DIM] = 0
    meta["filename_or_obj"] = os.path.expanduser(paths[0])
    affine = torch.as_tensor(meta.pop("affine"), dtype=torch.float64)
    return MetaTensor(voxels(np.concatenate(arrays) if len(paths) > 1 else arrays[0]), affine=affine, meta=meta)


def file_layout(values: Any, like: MetaTensor) -> Any:
    """Channel-first ``values``, with the channels back where the file of ``like`` has them."""
    axis = like.meta[MetaKeys.ORIGINAL_CHANNEL_DIM]
    return values[0] if is_no_channel(axis) else values.moveaxis(0, axis)


def _read_file(path: str) -> tuple[np.ndarray, dict]:
    check_file(path)
    with files.reading(path):
        array, meta = _decode(os.path.expanduser(path))
        if array.dtype.kind not in "biuf":
            raise ValueError(f"its voxels are {array.dtype}, not real numbers")
    meta.setdefault("affine", np.eye(4))
    axis = meta[MetaKeys.ORIGINAL_CHANNEL_DIM]
    return array[None] if is_no_channel(axis) else np.moveaxis(array, axis, 0), meta


def _decode(path: str) -> tuple[np.ndarray, dict]:
    suffix = files.suffix(path)
    if suffix in files.PICTURES:
        with PILReader().read(path) as picture:  # type: ignore[union-attr]
            return PILReader().get_data(picture)
    if suffix in (*files.NIFTI, ".npy"):
        # A mapped file would kill the process if it were overwritten while in use.
        reader = NumpyReader() if suffix == ".npy" else NibabelReader(mmap=False)
        return reader.get_data(reader.read(path))
    return _decode_with_itk(path)


def _decode_with_itk(path: str) -> tuple[np.ndarray, dict]:
    slices = dicom.series_in(path)[0] if os.path.isdir(path) else [path]
    try:
        image = SimpleITK.ReadImage(slices if len(slices) > 1 else slices[0])
    except RuntimeError:
        if not (files.suffix(path) or files.is_dicom(Path(slices[0]))):
            raise ValueError(f"it is neither DICOM nor one of {', '.join(files.SCAN_SUFFIXES)}") from None
        # The header has been read already, and ITK reports short data as "No such file or directory".
        raise ValueError("its voxel data is missing, truncated or damaged") from None
    array, rank = SimpleITK.GetArrayFromImage(image).T, image.GetDimension()
    if array.ndim > rank:
        array = np.moveaxis(array, 0, -1)
    dims = min(rank, 3)
    linear = np.reshape(image.GetDirection(), (rank, rank)) * image.GetSpacing()
    affine = orientation_ras_lps(homogeneous(linear[:dims, :dims], np.array(image.GetOrigin()[:dims])))
    return array, {
        "spacing": np.array(image.GetSpacing()),
        MetaKeys.AFFINE: affine,
        MetaKeys.ORIGINAL_AFFINE: np.array(affine),
        MetaKeys.SPACE: SpaceKeys.RAS,
        MetaKeys.SPATIAL_SHAPE: np.array(array.shape[:dims]),
        MetaKeys.ORIGINAL_CHANNEL_DIM: -1 if array.ndim > dims else float("nan"),
    }
