"""Read and write through SimpleITK, with arrays as (*spatial, *channels) and affines in RAS."""

import os
from pathlib import Path

import numpy as np
from monai.data.utils import orientation_ras_lps, to_affine_nd
lazy import SimpleITK

from monai_geoaug.geometry.grid import homogeneous


def header(path: str, image_io: str = "") -> SimpleITK.ImageFileReader:
    reader = SimpleITK.ImageFileReader()
    reader.SetFileName(path)
    reader.SetImageIO(image_io)
    reader.ReadImageInformation()
    return reader


def affine_of(image: SimpleITK.Image | SimpleITK.ImageFileReader) -> np.ndarray:
    rank = image.GetDimension()
    linear = np.reshape(image.GetDirection(), (rank, rank)) * image.GetSpacing()
    return orientation_ras_lps(homogeneous(linear[:3, :3], np.array(image.GetOrigin()[:3])))


def unsheared(affine: np.ndarray) -> np.ndarray:
    """An affine as ITK takes a tilted gantry's: the same first slice, and the others as far away along its normal."""
    if len(affine) < 4:
        return affine
    result, normal, step = affine.copy(), np.cross(*affine[:3, :2].T), affine[:3, 2]
    result[:3, 2] = normal * np.copysign(np.linalg.norm(step) / np.linalg.norm(normal), normal @ step)
    return result


def read(path: str, image_io: str = "") -> tuple[np.ndarray, np.ndarray]:
    try:
        image = SimpleITK.ReadImage(path, imageIO=image_io)
    except RuntimeError:
        # The header has been read already, and ITK reports short data as "No such file or directory".
        raise ValueError("its voxel data is missing, truncated or damaged") from None
    array = SimpleITK.GetArrayFromImage(image).T
    return np.moveaxis(array, 0, -1) if array.ndim > image.GetDimension() else array, affine_of(image)


def write(array: np.ndarray, affine: np.ndarray, dims: int, path: Path) -> None:
    image = SimpleITK.GetImageFromArray(array.swapaxes(0, dims - 1), isVector=array.ndim > dims)
    to_lps = orientation_ras_lps(to_affine_nd(dims, affine))
    spacing = np.linalg.norm(to_lps[:-1, :-1], axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetOrigin(to_lps[:-1, -1].tolist())
    image.SetDirection((to_lps[:-1, :-1] / spacing).ravel().tolist())
    try:
        SimpleITK.WriteImage(image, str(path), useCompression=True)
        whole = np.array_equal(read(str(path))[0].ravel(), array.ravel(), equal_nan=True)
    except RuntimeError, ValueError:
        whole = False
    # ITK's writers pass over a full disk, and its readers over a missing tail. One more byte shows if there was room.
    size = path.stat().st_size
    with open(path, "ab") as file:
        file.write(b"\0")
    os.truncate(path, size)
    if not whole:
        raise OSError(f"ITK could not store these {array.dtype} voxels in this format, or the disk is full")
