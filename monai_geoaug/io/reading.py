"""Read image files into the layout and the world frame that ``LoadImaged`` gives."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor, NibabelReader, NumpyReader
from monai.data.utils import is_no_channel
from monai.utils import MetaKeys, SpaceKeys
from numpy.lib.recfunctions import structured_to_unstructured

from monai_geoaug.geometry.images import voxels
from monai_geoaug.io import files
from monai_geoaug.io.formats import dicom, nrrds, pictures, sitk
from monai_geoaug.io.formats.headers import check_header, check_series, load_header


def read_image(path: files.PathLike | Sequence[files.PathLike], kind: files.Kind = None) -> MetaTensor:
    """Read a file, a DICOM folder, or a list of files that are the channels of one scan.

    Args:
        path: what to read.
        kind: ``"image"`` gives a palette's colours, and ``"label"`` its indices; both keep all 16 bits of a colour.
            By default a picture's values are those of ``LoadImaged``.

    Returns:
        (channels, *spatial), in the file's dtype unless the file scales its intensities, with the metadata that
        ``LoadImaged`` and ``EnsureChannelFirstd`` give.
    """
    paths = files.paths_in(path)
    if not paths:
        raise TypeError(f"Expected a path or a list of paths, not {path!r}.")
    arrays, metas = zip(*(_read_file(each, kind) for each in paths), strict=True)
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


def _read_file(path: str, kind: files.Kind) -> tuple[np.ndarray, dict]:
    files.check_exists(path)
    with files.reading(path):
        array, meta = _decode(os.path.expanduser(path), kind)
        if array.dtype.names:  # NIfTI's RGB.
            array = structured_to_unstructured(array)
        if array.dtype.kind not in "biuf":
            raise ValueError(f"its voxels are {array.dtype}, not real numbers")
    meta.setdefault("affine", np.eye(4))
    # Whatever follows the spatial axes is channels, be it colours, layers, time or several of them.
    dims = len(meta[MetaKeys.SPATIAL_SHAPE])
    meta[MetaKeys.ORIGINAL_CHANNEL_DIM] = -1 if array.ndim > dims else float("nan")
    return np.moveaxis(array.reshape(*array.shape[:dims], -1), -1, 0), meta


def _decode(path: str, kind: files.Kind) -> tuple[np.ndarray, dict]:
    if os.path.isdir(path):
        return _placed(*dicom.read_series(check_series(path)[0]))
    check_header(path)
    suffix = files.suffix(path)
    if suffix in files.NIFTI:
        reader = NibabelReader(mmap=False)  # A mapped file would kill the process if it were overwritten while in use.
        return reader.get_data(reader.read(path))
    if suffix in files.MGH:
        image = load_header(path)
        return _placed(image.dataobj[...].copy(), image.affine)
    if suffix == ".npy":
        array = NumpyReader().read(path)
        if kind == "image" and array.ndim == 3 and {array.shape[0], array.shape[2]} & {2, 3, 4}:
            raise ValueError(f"its shape {array.shape} may have channels or slices. Save it as NIfTI or as a picture")
        return NumpyReader().get_data(array)
    if suffix in files.PICTURES:
        return pictures.read(path, kind)
    if suffix in files.TIFF:
        return _placed(*pictures.read_tiff(path, kind))
    if suffix == ".nrrd":
        return _placed(*nrrds.read(path))
    if files.is_dicom(Path(path)):
        return _placed(*dicom.read_file(path))
    try:
        sitk.header(path)
    except RuntimeError:
        if suffix:
            raise
        raise ValueError(f"it is neither DICOM nor one of {', '.join(files.SCAN_SUFFIXES)}") from None
    return _placed(*sitk.read(path))


def _placed(array: np.ndarray, affine: np.ndarray, dims: int | None = None) -> tuple[np.ndarray, dict]:
    dims = dims or len(affine) - 1
    return array, {
        "spacing": np.linalg.norm(affine[:-1, :dims], axis=0),
        MetaKeys.AFFINE: affine,
        MetaKeys.ORIGINAL_AFFINE: np.array(affine),
        MetaKeys.SPACE: SpaceKeys.RAS,
        MetaKeys.SPATIAL_SHAPE: np.array(array.shape[:dims]),
    }
